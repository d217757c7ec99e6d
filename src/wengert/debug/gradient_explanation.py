"""`explain_gradient`, which says why a gradient is missing or zero.

The autograd graph cannot tell why a gradient is missing, because it ends exactly where the gradient is cut. So the loss
is computed under an extra interpreter, beneath reverse mode, that tracks every value which depends on the variable,
also through `detach`, casts and comparisons. Each step that loses the derivative is noted as a *cut*. During the
backward pass, a *debug hook*, which is called around each derivative rule, notes the rules that turn a nonzero
cotangent into zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wengert.core import debug_hooks
from wengert.core.cotangent_types import Cotangent, DeferredCotangent
from wengert.core.dtypes import DType, is_inexact
from wengert.core.op import Interpreter, MultiOp, Op
from wengert.core.values import Value, WrapperTracer
from wengert.debug.hook_scope import check_outside_transforms
from wengert.interpreters.graph import MultiOutputCotangent, Node, ancestors
from wengert.interpreters.recording import detached
from wengert.interpreters.reverse import backpropagate
from wengert.ops import elementwise as ew
from wengert.ops.cotangents import to_dense
from wengert.ops.pointwise import Cast
from wengert.tensors import functionalization, history
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.reading import concrete_array
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import SourceLocation, api_boundary

_CONVERSION_NAMES = {"__float__": "float()", "__int__": "int()", "__complex__": "complex()", "__array__": "numpy"}
_DISPLAY_FUNCTIONS = ("__repr__", "__format__", "print")  # These read a value, but compute nothing from it.
_ZERO_DERIVATIVE_REASONS = {
    "relu": "is dead: none of its inputs is positive",
    "where": "selects none of the elements that depend on the variable",
    "multiply": "multiplies the gradient by zeros",
    "matmul": "multiplies the gradient by zeros",
}
_UNDER_NO_GRAD = "the value is used under no_grad"
_MAX_FINDINGS = 8


class GradientFinding(NamedTuple):
    """One reason why a gradient is lost, and the source location of the op that is responsible."""

    reason: str
    location: SourceLocation


@dataclass(eq=False)
class DependencyNode:
    """A value that depends on the variable, whether differentiably or not.

    Attributes:
        parents: The nodes of the operands that depend on the variable.
        is_differentiable: Whether some path from the variable to this value has a derivative.
        cut: Why the derivative is lost, if an operand is differentiable and this value is not.
    """

    parents: Sequence[DependencyNode]
    is_differentiable: bool
    cut: GradientFinding | None = None


class DependencyTracer(WrapperTracer):
    """A concrete value together with its `DependencyNode`."""

    __slots__ = ("dependency",)
    level: DependencyInterpreter

    def __init__(self, level: DependencyInterpreter, value: Value, dependency: DependencyNode) -> None:
        self.level = level
        self.value = value
        self.dependency = dependency
        self.shape = value.shape
        self.dtype = value.dtype

    def lower(self) -> Value:
        """Return the value, and note that the user's code has converted it to Python or NumPy data."""
        location = debug_hooks.location_of("")
        function = location.public_function
        if not self.level.closed and function not in _DISPLAY_FUNCTIONS:
            cut = None
            if self.dependency.is_differentiable:
                conversion = _CONVERSION_NAMES.get(function, function.strip("_"))
                cut = GradientFinding(f"{conversion} takes the values out of a tensor, without their history", location)
            self.level.conversions.append(DependencyNode([self.dependency], False, cut))
        return self.value


class DependencyInterpreter(Interpreter):
    """Evaluates ops, and builds the graph of the values that depend on the variable."""

    def __init__(self) -> None:
        super().__init__("explain_gradient")
        self.conversions: list[DependencyNode] = []  # the values that became Python or NumPy data, where tracking ends

    def dependency_of(self, x: Value) -> DependencyNode | None:
        return x.dependency if isinstance(x, DependencyTracer) and x.level is self else None

    def _unwrap(self, args: Sequence[Value]) -> list[Value]:
        return [x.value if isinstance(x, DependencyTracer) and x.level is self else x for x in args]

    def _wrap_result(self, op: Op | MultiOp, args: Sequence[Value], result: Value) -> Value:
        parents = {n: node for n, node in enumerate(map(self.dependency_of, args)) if node is not None}
        differentiable_args = [n for n, node in parents.items() if node.is_differentiable]
        is_differentiable = is_inexact(result.dtype) and any(_has_derivative(op, n) for n in differentiable_args)
        cut = _describe_cut(op, result.dtype) if differentiable_args and not is_differentiable else None
        return DependencyTracer(self, result, DependencyNode(list(parents.values()), is_differentiable, cut))

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        return self._wrap_result(op, args, op(*self._unwrap(args)))

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        return [self._wrap_result(op, args, result) for result in op(*self._unwrap(args))]


def _has_derivative(op: Op | MultiOp, operand: int) -> bool:
    """Return whether `op` is differentiable in this operand. For a `MultiOp`, the answer is always True."""
    return not isinstance(op, Op) or op.vjp_reads(operand) is not None


def _describe_cut(op: Op | MultiOp, result_dtype: DType) -> GradientFinding:
    """Say why the result of `op` has no derivative, in terms of the function that the user called."""
    location = debug_hooks.location_of(op.name)
    function = location.public_function
    if op is not ew.stop_gradient:
        subject = f"the conversion to {result_dtype}" if isinstance(op, Cast) else location.description
        reason = f"{subject} has no derivative"
    elif function in ("detach", "stop_gradient"):
        reason = f"{function} cuts the graph"
    elif not thread_state.frame.mode.recording:
        reason = _UNDER_NO_GRAD
    elif function.startswith("assign"):
        reason = f"{function} records no history"
    elif function in ("__init__", "tensor", "asarray"):
        reason = "a new leaf is made from the value, which drops its history"
    else:
        reason = f"{function} drops the value's history"
    return GradientFinding(reason, location)


class DependencyFrame(Frame):
    """The frame in which the loss is computed. Its writes are discarded, so no tensor outside it changes.

    Attributes:
        variable: The variable's node in the autograd graph.
        outer_nodes: For each captured tensor that depends on the variable, this maps the autograd node of the
            tensor's proxy to the tensor's node outside the frame.
    """

    def __init__(self, interpreter: DependencyInterpreter, variable: Node) -> None:
        # These two settings make jitted functions run as plain Python, as under `no_jit`.
        super().__init__(thread_state.frame, interpreter, thread_state.frame.mode._replace(inlining=True, eager=True))
        self.interpreter = interpreter
        self.variable = variable
        self.outer_nodes: dict[Node, Node] = {}
        self.usable_tapes.add(self)  # See `_has_recorded`.

    def _has_recorded(self, node: Node) -> bool:
        """Act as an open tape that has recorded every node, so a backward pass inside the loss frees no residuals."""
        return True

    def _start_tracking(self, value: Value) -> Value:
        return DependencyTracer(self.interpreter, detached(value), DependencyNode((), is_differentiable=True))

    def capture(self, cell: Cell) -> Cell:
        """Return the proxy of a cell from outside. Its value is tracked only if it depends on the variable."""
        outer = self.outside().resolve(cell)
        if id(outer) not in self.proxies:
            outer_node = self.outside().node_of(outer)
            if outer_node is None or self.variable not in ancestors([outer_node]):
                self.proxies[id(outer)] = self.make_proxy(outer, detached)
            else:
                proxy = self.proxies[id(outer)] = self.make_proxy(outer, self._start_tracking)
                proxy_node = self.node_of(proxy)
                if proxy_node is not None:
                    self.outer_nodes[proxy_node] = outer_node
        return self.proxies[id(outer)]


def _is_zero(cotangent: Cotangent) -> bool:
    parts = cotangent.by_output.values() if isinstance(cotangent, MultiOutputCotangent) else [cotangent]
    return not any(concrete_array(to_dense(part)).any() for part in parts)


class ZeroDerivativeHook(debug_hooks.DebugHook):
    """Notes each derivative rule that gets a nonzero cotangent and returns zeros for an operand."""

    def __init__(self) -> None:
        self.findings: list[GradientFinding] = []

    def on_differentiate(self, incoming: Sequence[Cotangent], run: debug_hooks.Derivation) -> Sequence[Cotangent]:
        outgoing = run()
        if thread_state.frame.parent is not None:  # The loss function is taking a derivative of its own.
            return outgoing
        has_elements = all(isinstance(x, DeferredCotangent) or to_dense(x).size for x in outgoing)
        if has_elements and any(map(_is_zero, outgoing)) and not all(map(_is_zero, incoming)):
            location = debug_hooks.location_of("")
            op_description = location._replace(is_derivative=False).description
            reason = _ZERO_DERIVATIVE_REASONS.get(location.op, "is flat at all of its inputs")
            self.findings.append(GradientFinding(f"{op_description} {reason}", location))
        return outgoing


def _find_cuts(end_nodes: Iterable[DependencyNode], on_all_paths: bool = False) -> list[GradientFinding]:
    """Return the cuts among `end_nodes` and their ancestors.

    The search stops at values that still have a derivative, unless `on_all_paths` is set.
    """
    visited = dict.fromkeys(end_nodes)
    stack = list(visited)
    while stack:
        for parent in stack.pop().parents:
            if parent not in visited and (on_all_paths or not parent.is_differentiable):
                visited[parent] = None
                stack.append(parent)
    return [node.cut for node in visited if node.cut is not None]


class GradientExplanation(str):
    """A string that the interactive prompt shows without quotes and escapes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _format_explanation(summary: str, findings: Sequence[GradientFinding] = ()) -> GradientExplanation:
    lines = [f"- {reason}{',' if location.file else ''}{location.message_suffix()}" for reason, location in findings]
    lines = list(dict.fromkeys(lines))
    if len(lines) > _MAX_FINDINGS:
        lines = [*lines[:_MAX_FINDINGS], f"- and {len(lines) - _MAX_FINDINGS} more"]
    return GradientExplanation("\n".join([summary, *lines]))


@api_boundary
def explain_gradient(loss_fn: Callable[[], object], variable: Tensor) -> str:
    """Run `loss_fn()` and its backward pass, and explain why the gradient of `variable` is missing or zero.

    The function runs as under `no_jit`. No tensor, no `.grad` and no random stream is changed.

    Args:
        loss_fn: A function without arguments that computes the loss.
        variable: The tensor with respect to which the loss is differentiated.

    Returns:
        A text that says whether the gradient is missing, zero, NaN or fine, and names the ops and source lines at which
        it is lost.

    >>> w = wg.Variable([1.2, 3.4], name="w")
    >>> wg.debug.explain_gradient(lambda: wg.round(w).sum(), w)  # doctest: +ELLIPSIS
    The gradient with respect to w is zero:
    - round is flat at all of its inputs, at ...
    """
    require_callable(loss_fn, "explain_gradient", "loss_fn")
    check_outside_transforms("explain_gradient")
    if not isinstance(variable, Tensor):
        raise TypeError(f"explain_gradient: variable must be one tensor, not {type(variable).__name__}")
    name = (isinstance(variable, Variable) and variable.name) or f"the tensor of shape {variable.shape}"
    no_gradient = f"There is no gradient with respect to {name}"
    variable_node = thread_state.frame.node_of(variable)
    if variable_node is None:
        if not is_inexact(variable.dtype):
            return _format_explanation(f"{no_gradient}: it is {variable.dtype}, and only floats have gradients.")
        remedy = "make it a trainable Variable, or call requires_grad_() on it"
        return _format_explanation(f"{no_gradient}: it does not require grad; {remedy}.")
    if not thread_state.frame.mode.recording:
        return _format_explanation(f"{no_gradient}: this call is under no_grad.")

    interpreter = DependencyInterpreter()
    frame = DependencyFrame(interpreter, variable_node)
    zero_derivatives = ZeroDerivativeHook()
    with debug_hooks.using_hooks(zero_derivatives):
        with functionalization.enter_transform(frame):
            loss = as_tensor_or_number(loss_fn(), "explain_gradient: the result of loss_fn")
            loss_node = frame.node_of(loss)
            loss_dependency = interpreter.dependency_of(functionalization.export_value(frame, loss))
        # The backward pass has two steps: from the loss to the captured tensors, and from there to the variable.
        cotangents = backpropagate([(loss_node, history.ones_cotangent(loss))], list(frame.outer_nodes))
        seeds = [(node, g) for node, g in zip(frame.outer_nodes.values(), cotangents, strict=True) if g is not None]
        (gradient,) = backpropagate(seeds, [variable_node])

    end_nodes = [loss_dependency] if loss_dependency else []
    if gradient is not None:
        cuts = _find_cuts(end_nodes, on_all_paths=True)
        return _describe_gradient(concrete_array(to_dense(gradient)), name, zero_derivatives.findings, cuts)
    cuts = _find_cuts(end_nodes) or _find_cuts(interpreter.conversions)
    if cuts:
        return _format_explanation(f"{no_gradient}, because on the way to the loss:", cuts)
    if loss_dependency is not None:
        reason = "the loss is computed from a copy of it, which is a leaf of its own."
    elif frame.outer_nodes:
        reason = "it is used, but the loss is not computed from the result."
    else:
        reason = "it was never used. A tensor that was detached or copied from it earlier does not count as a use."
    return _format_explanation(f"{no_gradient}: {reason}")


def _describe_gradient(
    gradient: np.ndarray, name: str, zero_derivatives: list[GradientFinding], cuts: list[GradientFinding]
) -> GradientExplanation:
    """Describe a gradient that exists, but may be NaN, zero, or cut on some of its paths."""
    subject = f"The gradient with respect to {name}"
    if np.isnan(gradient).any():
        return _format_explanation(f"{subject} has NaN in it; wg.debug.detect_nans() says where that comes from.")
    # Comparisons and the like cut some path in most models, so only the cuts that may be mistakes are listed.
    suspicious = ("detach", "stop_gradient", "astype")
    cuts = [cut for cut in cuts if cut.location.public_function in suspicious or cut.reason == _UNDER_NO_GRAD]
    if not gradient.any():
        summary = f"{subject} is zero:"
        if not zero_derivatives:
            summary += " its terms cancel (as at a minimum), underflow, or are empty."
        return _format_explanation(summary, zero_derivatives + cuts)
    summary = (
        f"{subject} exists: {np.count_nonzero(gradient)} of {gradient.size} elements are not zero, "
        f"the largest {abs(gradient).max():.3g}."
    )
    if cuts:
        summary += " But on some paths to the loss:"
    return _format_explanation(summary, cuts)
