"""`custom_jvp` and `custom_vjp`, which give a function the user's own derivative rules.

The user's function and rules take trees of tensors. This file wraps them as functions on flat lists of values, and
applies the `Custom` op of `interpreters/control/custom.py`, which carries the rules through every transform.

A *cell* is a tensor, seen as a mutable holder of an immutable array, its *value*. A *frame* is the scope in which a
transform runs a function. The function gets a stand-in, a *proxy*, for each cell from outside the frame.
"""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Generic, ParamSpec, TypeVar, cast

import numpy as np

from wengert import tree as trees
from wengert.core import tree
from wengert.core.op import highest_level
from wengert.core.tree import Tree
from wengert.core.values import Level, Value
from wengert.core.world import Axis
from wengert.interpreters.control.custom import Custom, CustomRules
from wengert.interpreters.control.flat_transforms import FlatFunction
from wengert.ops.linear import zeros_like
from wengert.ops.views import ViewOp
from wengert.tensors.cell import Cell, root_of
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import enter_transform
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.operands import is_array, to_value
from wengert.tensors.tensor import Tensor
from wengert.transforms import collectives
from wengert.transforms.calling import FlatTree, wraps
from wengert.transforms.container_copies import ContainerCopies
from wengert.transforms.jit.bindings import Bindings, Guarded
from wengert.transforms.jit.tracing import tracing_frames
from wengert.transforms.named_axes import index_cell
from wengert.utils.arguments import require_callable
from wengert.utils.habit_hooks import explains_arguments
from wengert.utils.lists import split_list
from wengert.utils.source_info import api_boundary

P = ParamSpec("P")
T = TypeVar("T")


class RuleFrame(Frame):
    """The frame in which a rule runs. Of the outside tensors, it can read only `captured`, which hold `values` here.

    A rule may run long after the call, and inside other transforms, so it must not read the tensors' current values.

    Attributes:
        read_ids: The ids of the captured tensors that have been read.
    """

    def __init__(self, name: str, captured: Sequence[Cell], values: Sequence[Value], axes: tuple[Axis, ...]) -> None:
        outer = thread_state.frame
        super().__init__(outer, Level(name), outer.mode._replace(recording=True, transform=name, axes=axes))
        self.name = name
        self.read_ids: set[int] = set()
        self.proxies = {
            id(cell): cell._new_proxy(value, self.tag) for cell, value in zip(captured, values, strict=True)
        }

    def resolve(self, cell: Cell) -> Cell:
        # A captured cell may belong to a trace that has ended, and the base class would raise for such a cell.
        return self.capture(cell) if id(cell) in self.proxies else super().resolve(cell)

    def capture(self, cell: Cell) -> Cell:
        if id(cell) not in self.proxies:
            raise RuntimeError(
                f"{self.name}: the function or a rule uses a tensor that was not found among the variables and "
                "attributes that its code names; pass that tensor as an argument"
            )
        self.read_ids.add(id(cell))
        return self.proxies[id(cell)]

    def put(self, cell: Cell, part: Value, tracked: bool, view_op: ViewOp | None = None) -> None:
        if id(root_of(self.resolve(cell))) in map(id, self.proxies.values()):
            raise RuntimeError(
                f"{self.name}: a function with custom rules cannot write to a tensor from outside; return the values"
            )
        super().put(cell, part, tracked, view_op)


class CustomCall:
    """One call of a function with custom rules. It provides the function and its rules as functions on flat values.

    The list that each flat function takes starts with the `arity` tensors among the arguments, followed by `captured`.

    Attributes:
        captured: The tensors that the function or its rules close over.
        outputs: The result of the first run of the function or of a rule. Later runs must match its structure.
    """

    def __init__(self, function: CustomFunction[P, T], args: tuple[object, ...]) -> None:
        self.function = function
        self.name = getattr(function.__wrapped__, "__name__", "the function")
        self.axes = thread_state.frame.mode.axes
        leaves, structure = tree.flatten(args)
        args = tree.unflatten(
            structure, [as_tensor_or_number(x, self.name) if isinstance(x, np.ndarray) else x for x in leaves]
        )
        self.inputs = FlatTree(args, self.name, "argument ", strict=False)
        self.arity = len(self.inputs.cells)
        self.outputs: FlatTree | None = None
        self._forward_read_ids: set[int] = set()  # The ids of the captured tensors that the result may depend on.

        static_leaves = {f"argument {n}": x for n, x in enumerate(leaves) if not is_array(x)}
        # `Bindings` follows the names in the code of the function and its rules, to find what they close over.
        bindings = Bindings({"f": function, **static_leaves})
        # A rule may run after an enclosing trace has ended, and then takes captured NumPy arrays as constants. So
        # `jit` must trace again if their contents change.
        for frame in tracing_frames():
            frame.assumptions.arrays.guard_contents()
        self.captured = bindings.tensors
        # Collectives read the axis indices. Capturing an index makes the results batched, so do that only if needed.
        if self.axes and bindings.mentions_any(collectives.ALL):
            self.captured += [index_cell(axis.name) for axis in self.axes if axis.name is not None]

    def rules(self) -> CustomRules:
        jvp = self._jvp if self.function._jvp else None
        vjp_forward = self._vjp_forward if self.function._vjp else None
        return CustomRules(
            self.name, self.arity, self._primal, jvp, vjp_forward, self._check_captured_not_differentiated
        )

    def _run(
        self, values: Sequence[Value], body: Callable[[Tree], list[Value]], is_forward: bool = True
    ) -> list[Value]:
        """Rebuild the arguments from the start of `values`, and call `body` on them in a `RuleFrame`."""
        arg_values, captured_values, _ = split_list(values, self.arity, len(self.captured))
        frame = RuleFrame(self.name, self.captured, captured_values, self.axes)
        with enter_transform(frame), self.forbidding_changes(self.inputs.with_values(arg_values)) as args:
            results = [frame.recorder.unwrap(value) for value in body(args)]
        if is_forward:
            self._forward_read_ids |= frame.read_ids
        return results

    @contextmanager
    def forbidding_changes(self, args: Tree) -> Iterator[Tree]:
        """Yield `args`, and raise if the block changes a container in them.

        The function and its rules get copies of the containers and may run more than once, so a change would be lost.
        """
        copies = ContainerCopies(self.name)
        copies.add(None, self.inputs.data, args)
        yield args
        if copies.changed:
            raise RuntimeError(
                f"{self.name}: a function with custom rules cannot change a list, dict or module among its arguments; "
                "return the new values instead"
            )

    def _flatten_result(self, result: object) -> list[Value]:
        self.outputs = self.outputs or FlatTree(result, self.name, "the result")
        return self._flatten_like(self.outputs, result, "value")

    def _flatten_like(self, expected: FlatTree, returned: object, kind: str) -> list[Value]:
        """Flatten a tree that a rule has `returned`, and check it against `expected`. None stands for zeros.

        `kind` is "value", "tangent" or "gradient".
        """
        parts: Sequence[object]
        if returned is None and kind != "value":
            parts = [None] * len(expected.leaves)
        else:
            mismatch = f"{self.name}: a rule's {kind} does not match {expected.label.strip()}"
            parts = tree.flatten_up_to(expected.structure, returned, mismatch)
        values = []
        for position, cell in zip(expected.positions, expected.cells, strict=True):
            part = parts[position]
            value = zeros_like(cell._value) if part is None else to_value(part, self.name, cell._value.dtype)
            if value.shape != cell.shape:
                raise ValueError(
                    f"{self.name}: {expected.name(position)} has shape {cell.shape}, "
                    f"but a rule's {kind} for it has {value.shape}"
                )
            values.append(value)
        return values

    def _require_pair(self, result: object, rule: str) -> tuple[object, object]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{self.name}: {rule} must return a pair, not {reprlib.repr(result)}")
        return result[0], result[1]

    def _primal(self, values: list[Value]) -> list[Value]:
        return self._run(values, lambda args: self._flatten_result(self.function.__wrapped__(*args)))

    def _jvp(self, values: list[Value]) -> list[Value]:
        """Run the jvp rule. `values` ends with the arguments' tangents. Return the results, and then their tangents."""

        def body(args: Tree) -> list[Value]:
            assert self.function._jvp is not None
            leaves, structure = tree.flatten(self.inputs.with_values(values[len(values) - self.arity :]))
            tangents = tree.unflatten(structure, map(_as_tangent_leaf, leaves))
            result, tangent = self._require_pair(self.function._jvp(args, tangents), "the rule of defjvp")
            results = self._flatten_result(result)
            return results + self._flatten_like(cast("FlatTree", self.outputs), tangent, "tangent")

        return self._run(values, body)

    def _vjp_forward(self, values: list[Value]) -> tuple[list[Value], list[Value], FlatFunction]:
        """Run the forward rule of `defvjp`. Return the results, the residuals and the flat backward rule."""
        assert self.function._vjp is not None
        forward_rule, backward_rule = self.function._vjp
        saved: list[FlatTree] = []  # `body` puts the tree of residuals here.

        def body(args: Tree) -> list[Value]:
            result, residuals = self._require_pair(forward_rule(*args), "the forward rule of defvjp")
            saved.append(FlatTree(residuals, self.name, "residuals", strict=False))
            return self._flatten_result(result) + list(map(thread_state.frame.read, saved[0].cells))

        outputs = self._run(values, body)
        (residuals,) = saved
        results, residual_values = split_list(outputs, len(outputs) - len(residuals.cells))
        return results, residual_values, partial(self._vjp_backward, backward_rule, residuals)

    def _vjp_backward(
        self, rule: Callable[[Tree, Tree], object], residuals: FlatTree, values: list[Value]
    ) -> list[Value]:
        """Run the backward rule. `values` ends with the residuals and the results' cotangents."""
        _, residual_values, cotangents = split_list(values, self.arity + len(self.captured), len(residuals.cells))

        def body(args: Tree) -> list[Value]:
            outputs = cast("FlatTree", self.outputs)
            gradients = rule(residuals.with_values(residual_values), outputs.with_values(cotangents))
            if not isinstance(gradients, tuple | list) or len(gradients) != len(args):
                raise TypeError(
                    f"{self.name}: the backward rule must return a tuple of {len(args)} gradients, "
                    f"not {tree.flatten(gradients)[1]}"
                )
            # None for a whole argument stands for None at each of its leaves.
            pairs = zip(gradients, args, strict=True)
            expanded = tuple(trees.map(lambda _: None, arg) if g is None else g for g, arg in pairs)
            return self._flatten_like(self.inputs, expanded, "gradient")

        return self._run(values, body, is_forward=False)

    def _check_captured_not_differentiated(self, differentiated: Sequence[bool]) -> None:
        """Raise if a derivative is wanted with respect to a captured tensor that the result may depend on."""
        for cell, is_differentiated in zip(self.captured, differentiated[self.arity :], strict=True):
            if is_differentiated and id(cell) in self._forward_read_ids:
                raise TypeError(
                    f"{self.name}: its rules give no derivative for a {cell.shape} tensor that it closes over; "
                    "pass that as an argument, or detach() it outside"
                )


def _as_tangent_leaf(leaf: object) -> object:
    """Return the tangent for a leaf: a tensor as it is, 0.0 for a static number, and None for other static leaves."""
    if isinstance(leaf, Tensor):
        return leaf
    return 0.0 if is_array(leaf) else None


class CustomFunction(Guarded, Generic[P, T]):
    """A function with custom derivative rules, as `custom_jvp` and `custom_vjp` return it.

    `.backward()`, tapes and all transforms use the rules. One function can have both kinds of rule. The function and
    its rules may read tensors that they close over, but cannot write to them or give derivatives with respect to them.
    """

    __wrapped__: Callable[..., T]

    def __init__(self, f: Callable[P, T], caller: str) -> None:
        wraps(f, caller)(self)
        self._jvp: Callable[[Tree, Tree], object] | None = None
        self._vjp: tuple[Callable[..., object], Callable[[Tree, Tree], object]] | None = None
        if isinstance(f, CustomFunction):
            self.__wrapped__, self._jvp, self._vjp = f.__wrapped__, f._jvp, f._vjp

    def defjvp(self, rule: Callable[[Tree, Tree], object]) -> Callable[[Tree, Tree], object]:
        """Set the forward-mode rule, and return it, so that this method works as a decorator.

        Unless `defvjp` is called too, reverse mode transposes this rule.

        Args:
            rule: Called as `rule(primals, tangents)`, with the tuple of arguments and the tuple of their tangents. It
                returns `(result, result_tangent)`, where `result_tangent` is linear in `tangents`.
        """
        require_callable(rule, "defjvp", "rule")
        self._jvp = rule
        return rule

    def defvjp(self, fwd: Callable[..., object], bwd: Callable[[Tree, Tree], object]) -> None:
        """Set the reverse-mode rule.

        Args:
            fwd: Takes the function's arguments, and returns `(result, residuals)`. `residuals` is any tree.
            bwd: Called as `bwd(residuals, cotangent)`, where `cotangent` has the structure and shapes of the result. It
                returns a tuple with a gradient for each argument. None stands for zeros.
        """
        require_callable(fwd, "defvjp", "fwd")
        require_callable(bwd, "defvjp", "bwd")
        self._vjp = fwd, bwd

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., T]:
        return self if instance is None else MethodType(self, instance)

    @api_boundary
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._jvp is None and self._vjp is None:
            raise TypeError(f"{getattr(self, '__name__', 'the function')} has no rule yet; call defvjp or defjvp first")
        bound = inspect.signature(self.__wrapped__).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"rules take their arguments by position, so {list(bound.kwargs)} cannot be keyword-only")
        call = CustomCall(self, bound.args)
        values = list(map(thread_state.frame.read, call.inputs.cells))
        if highest_level(values) is None:  # No argument is traced, so the rules can never be needed.
            with call.forbidding_changes(call.inputs.with_cells(call.inputs.cells)) as copied_args:
                return self.__wrapped__(*copied_args)
        results = Custom(call.rules())(*values, *map(thread_state.frame.read, call.captured))
        return cast("T", cast("FlatTree", call.outputs).with_values(results))


@explains_arguments
def custom_vjp(f: Callable[P, T]) -> CustomFunction[P, T]:
    """Wrap `f` so that its reverse-mode derivative comes from a rule of your own. Set the rule with `defvjp`.

    Forward mode raises, unless you also set a rule with `defjvp`.

    Args:
        f: The function. Its arguments and result may be trees. It cannot have keyword-only parameters.

    This identity function clips the gradient that passes through it:

    >>> clipped = wg.custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda _, g: (wg.clip(g, -1, 1),))
    >>> wg.grad(lambda x: 7 * clipped(x))(2.0)
    Tensor(1., dtype=float32)
    """
    return CustomFunction(f, "custom_vjp")


@explains_arguments
def custom_jvp(f: Callable[P, T]) -> CustomFunction[P, T]:
    """Wrap `f` so that its derivatives, in both modes, come from a rule of your own. Set the rule with `defjvp`.

    Args:
        f: The function. Its arguments and result may be trees. It cannot have keyword-only parameters.

    This function rounds, but has the derivative of the identity:

    >>> rounded = wg.custom_jvp(lambda x: wg.round(x))
    >>> @rounded.defjvp
    ... def rounded_jvp(primals, tangents):
    ...     return rounded(*primals), tangents[0]
    >>> wg.value_and_grad(rounded)(wg.tensor(0.7))
    (Tensor(1., dtype=float32), Tensor(1., dtype=float32))
    """
    return CustomFunction(f, "custom_jvp")
