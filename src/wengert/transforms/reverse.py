"""The public functions of reverse mode: `grad`, `value_and_grad`, `vjp`, `gradients`, `stop_gradient` and `watch`.

`grad` and `vjp` build a private autograd graph of the function with a new `Recorder`. `gradients` uses the *history*
that tensors already have: the autograd graph that leads to them. All three run the backward pass in
`interpreters/reverse.py`. A `FlatTree` is a flattened argument or result, whose tensors are its `cells`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from wengert import tree as trees
from wengert.core import tree
from wengert.core.dtypes import kind
from wengert.core.tree import Tree
from wengert.core.values import Value
from wengert.core.world import job
from wengert.interpreters.graph import Node, NodeFilter
from wengert.interpreters.recording import Recorder, detached
from wengert.interpreters.reverse import backpropagate
from wengert.ops.cotangents import to_dense
from wengert.ops.linear import broadcast_scalar
from wengert.ops.shaping import reshape
from wengert.tensors import history
from wengert.tensors.frames import thread_state
from wengert.tensors.gradient_sources import sources
from wengert.tensors.operands import ArrayLike, is_array_like
from wengert.tensors.tape import GradientTape, flatten_tensors, unflatten_gradients
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.calling import ArgNums, FlatTree, normalize_argnums, run_differentiated, wraps
from wengert.utils.arguments import require_callable
from wengert.utils.habit_hooks import explains_arguments
from wengert.utils.source_info import api_boundary

T = TypeVar("T")


@dataclass(eq=False, repr=False, slots=True)
class RecordedCall:
    """One run of a function, as `record_call` has recorded it.

    Attributes:
        inputs: The arguments with respect to which the vjp is taken.
        input_nodes: The graph's node for each tensor in `inputs`.
        outputs: The function's result as it was inside the transform, which gives the structure and the shapes.
        output_nodes: The graph's node for each tensor in `outputs`, or None if the tensor depends on no input.
        result: The function's result, for the caller.
        aux: The auxiliary result, or None without `has_aux`.
    """

    inputs: list[FlatTree]
    input_nodes: list[Node]
    outputs: FlatTree
    output_nodes: list[Node | None]
    result: object
    aux: object

    def flat_vjp(self, seeds: Sequence[Value], frees: NodeFilter | None = None) -> tuple[object, ...]:
        """Return the cotangent of each of `inputs`, given a flat list with the cotangent of each output.

        The nodes for which `frees` is true release their saved values.
        """
        cotangents = backpropagate(list(zip(self.output_nodes, seeds, strict=True)), self.input_nodes, frees)
        pairs = zip(cotangents, self.input_nodes, strict=True)
        gradients = [broadcast_scalar(node.shape, 0, node.dtype) if g is None else to_dense(g) for g, node in pairs]
        history.report_to_debug_hooks("a gradient", gradients)
        values = iter(gradients) if thread_state.frame.mode.recording else map(detached, gradients)
        # If the function computes with `wengert.numpy`, the gradient of a Python number is 64-bit, as in NumPy.
        follows_numpy = any(output._follows_numpy for output in self.outputs.cells)
        results = tuple(
            leaves.with_values([next(values) for _ in leaves.cells], follows_numpy) for leaves in self.inputs
        )
        if job.world.size > 1:  # Averaging a gradient over the ranks needs to know which weight it belongs to.
            sources.record(tree.flatten(results)[0], [x for leaves in self.inputs for x in leaves.leaves])
        return results

    @api_boundary
    def tree_vjp(self, cotangent: object) -> tuple[object, ...]:
        """Like `flat_vjp`, for a cotangent with the structure of the result."""
        caller = self.outputs.caller
        parts = tree.flatten_up_to(
            self.outputs.structure, cotangent, f"{caller}: the cotangent does not match the result"
        )
        seeds = [_as_seed(cell, part, caller) for cell, part in zip(self.outputs.cells, parts, strict=True)]
        return self.flat_vjp(seeds)

    @api_boundary
    def pullback(self, cotangent: object) -> tuple[object, ...]:
        """Return a tuple with the cotangent of each argument, given the cotangent of the result."""
        return tuple(map(FlatTree.align_gradient, self.inputs, self.tree_vjp(cotangent)))


def record_call(
    caller: str,
    f: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    positions: Sequence[int],
    has_aux: bool,
) -> RecordedCall:
    """Run `f` once, and record what its vjp with respect to the arguments at `positions` needs."""
    inputs = [FlatTree(args[n], caller, f"argument {n}").require_floats() for n in positions]
    input_nodes: list[Node] = []
    level = Recorder(caller)

    def track(is_constant: bool, value: Value) -> Value:
        # A constant leaf, such as a running statistic, gets a node that nothing uses, so its gradient is zero.
        tracked = level.track(value)
        input_nodes.append(tracked.node)
        return value if is_constant else tracked

    def call(trees: list[object]) -> object:
        replaced = dict(zip(positions, trees, strict=True))
        return f(*[replaced.get(n, arg) for n, arg in enumerate(args)], **kwargs)

    outputs, values, aux, commit = run_differentiated(level, call, inputs, track, has_aux)
    history.report_to_debug_hooks(f"the result of {caller}'s function", values)
    commit()  # This applies the function's writes to the caller's tensors and containers.
    output_nodes = [level.node_of(value) for value in values]
    result = outputs.with_values([level.unwrap(value) for value in values])
    return RecordedCall(inputs, input_nodes, outputs, output_nodes, result, aux)


def _as_seed(output: Tensor, cotangent: object, caller: str) -> Value:
    """Check and convert the cotangent that the user gave for `output`. None stands for zeros."""
    if cotangent is None:
        cotangent = broadcast_scalar(output.shape, 0, output.dtype)
    return history.as_cotangent(output, cotangent, caller)


def _value_aux_and_grad(
    caller: str, f: Callable[..., object], argnums: ArgNums, has_aux: bool
) -> Callable[..., tuple[object, object, object]]:
    def run(*args: object, **kwargs: object) -> tuple[object, object, object]:
        call = record_call(caller, f, args, kwargs, normalize_argnums(argnums, len(args), caller), has_aux)
        loss = call.result
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"{caller}: the function must return one scalar, not {call.outputs.structure}; "
                "to return more, give the loss first in a pair and pass has_aux=True"
            )
        if loss.shape or kind(loss.dtype) != "f":
            raise TypeError(
                f"{caller}: the function must return a float scalar, not {loss.dtype} of shape {loss.shape}; "
                "sum it, or use jacrev for a Jacobian"
            )
        seed = reshape(history.ones_cotangent(loss), ())
        grads = call.flat_vjp([seed], frees=lambda _: True)
        # If `f` added leaves to an argument, the gradient gets zeros for them, so that the two trees still match.
        grads = tuple(map(FlatTree.align_gradient, call.inputs, grads))
        return loss, call.aux, grads if isinstance(argnums, Sequence) else grads[0]

    return run


@explains_arguments
def grad(f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """Return a function that takes the arguments of `f`, and computes the gradient of `f`.

    The gradient has the structure, shapes and dtypes of its argument. It is taken only through that argument: if `f`
    also closes over the same tensor, that use counts as a constant. No `.grad` attribute changes.

    Args:
        f: A function that returns a float scalar. It may use Python's control flow.
        argnums: The position of the argument to differentiate with respect to, which must be a float tensor or number,
            or a tree of them. A tuple of positions gives a tuple of gradients.
        has_aux: Whether `f` returns a pair `(loss, aux)`. The new function then returns `(gradient, aux)`.

    >>> wg.grad(lambda x: x**3)(2.0)
    Tensor(12., dtype=float32)
    >>> wg.grad(lambda params, x: (params["w"] * x).sum())({"w": wg.ones(2)}, wg.tensor([3.0, 4.0]))
    {'w': Tensor([3., 4.], dtype=float32)}
    """
    return named_grad("grad", f, argnums, has_aux)


def named_grad(
    caller: str, f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., Tree]:
    """Like `grad`, with `caller` as the name in error messages."""
    run = _value_aux_and_grad(caller, f, argnums, has_aux)

    @wraps(f, caller)
    @api_boundary
    def gradient(*args: object, **kwargs: object) -> object:
        _, aux, grads = run(*args, **kwargs)
        return (grads, aux) if has_aux else grads

    return gradient


@explains_arguments
def value_and_grad(
    f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., tuple[Tree, Tree]]:
    """Like `grad`, but the new function returns `(value, gradient)`, from a single run of `f`.

    Args:
        f: A function that returns a float scalar.
        argnums: The position of the argument to differentiate with respect to. A tuple of positions gives a tuple of
            gradients.
        has_aux: Whether `f` returns a pair `(value, aux)`. The new function then returns `((value, aux), gradient)`.

    >>> wg.value_and_grad(lambda x: x**3)(2.0)
    (Tensor(8., dtype=float32), Tensor(12., dtype=float32))
    """
    run = _value_aux_and_grad("value_and_grad", f, argnums, has_aux)

    @wraps(f, "value_and_grad")
    @api_boundary
    def value_and_gradient(*args: object, **kwargs: object) -> tuple[object, object]:
        value, aux, grads = run(*args, **kwargs)
        return (value, aux) if has_aux else value, grads

    return value_and_gradient


@api_boundary
def vjp(
    f: Callable[..., object], *primals: object, argnums: ArgNums | None = None, has_aux: bool = False
) -> tuple[Tree, ...]:
    """Evaluate `f(*primals)`, and return the result with a function that computes vector-Jacobian products.

    Args:
        f: The function. It returns a tensor or a tree of tensors.
        *primals: The arguments of `f`.
        argnums: The positions of the arguments to differentiate with respect to, by default all. Each of these must be
            a float tensor or number, or a tree of them.
        has_aux: Whether `f` returns a pair `(result, aux)`, of which only `result` is differentiated.

    Returns:
        `(result, pullback)`, or with `has_aux` `(result, pullback, aux)`. `pullback` takes a cotangent with the
        structure and shapes of `result`, and returns a tuple with the cotangent of each differentiated argument. It can
        be called any number of times.

    >>> y, pullback = wg.vjp(wg.sin, wg.zeros(2))
    >>> pullback(wg.tensor([1.0, 5.0]))
    (Tensor([1., 5.], dtype=float32),)
    """
    require_callable(f, "vjp")
    positions = range(len(primals)) if argnums is None else normalize_argnums(argnums, len(primals), "vjp")
    call = record_call("vjp", f, primals, {}, positions, has_aux)
    return (call.result, call.pullback, call.aux) if has_aux else (call.result, call.pullback)


@api_boundary
@explains_arguments
def gradients(y: object, xs: object, v: object = None, retain_graph: bool = False, create_graph: bool = False) -> Tree:
    """Return the gradients of `y` with respect to `xs`, like `torch.autograd.grad`. No `.grad` attribute changes.

    Args:
        y: A tensor with history. For a tree of tensors, the gradients of all leaves are summed.
        xs: The tensors to differentiate with respect to: one tensor, a list, or any other tree.
        v: The cotangent of `y`, with the structure and shapes of `y`. A tensor with one element needs no cotangent.
        retain_graph: Whether to keep the values that the backward pass uses, so that another pass can follow.
        create_graph: Whether the gradients get history, so that they can be differentiated. It implies `retain_graph`.

    Returns:
        A tuple of gradients if `xs` is a tensor or a list, and otherwise a tree like `xs`. The gradient is None for a
        tensor that `y` does not depend on.

    >>> x = wg.tensor([1.0, 2.0], requires_grad=True)
    >>> wg.gradients((x * x).sum(), x)
    (Tensor([2., 4.], dtype=float32),)
    """
    outputs, structure = flatten_tensors(y, "gradients", "y")
    cotangents = (
        [None] * len(outputs) if v is None else tree.flatten_up_to(structure, v, "gradients: v does not match y")
    )
    if isinstance(xs, Tensor):
        xs = (xs,)
    elif isinstance(xs, list):
        xs = tuple(xs)
    inputs, structure = flatten_tensors(xs, "gradients", "xs")
    return unflatten_gradients(
        structure, inputs, history.gradients(outputs, cotangents, inputs, retain_graph, create_graph)
    )


def stop_gradient(x: T) -> T:
    """Return `x` as a constant for every derivative, in forward and reverse mode. This is `detach()` for trees.

    Args:
        x: A tensor or a tree. Leaves that are not tensors are returned unchanged.

    >>> wg.grad(lambda x: x * wg.stop_gradient(x))(3.0)
    Tensor(3., dtype=float32)
    """
    return trees.map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, x)


def watch(x: ArrayLike, tape: GradientTape | None = None) -> Tensor:
    """Return a tensor with the values of `x`, with respect to which gradients can be taken. `x` is not changed.

    Args:
        x: A tensor, an array or a number.
        tape: A tape that is to watch the tensor.

    Returns:
        `x` as a tensor, if a `tape` is given or if `x` is already tracked. Otherwise a new leaf that requires grad.

    >>> x = wg.watch(wg.tensor(3.0))
    >>> wg.gradients(x * x, x)
    (Tensor(6., dtype=float32),)
    """
    if not is_array_like(x):
        raise ValueError(f"watch: expected a tensor, an array or a number, not {type(x).__name__}")
    if not isinstance(tape, GradientTape | None):
        raise TypeError(f"watch: tape must be a GradientTape, not {type(tape).__name__}")
    tensor = as_tensor(x, "watch")
    if tape is not None:
        tape.watch(tensor)
    frame = thread_state.frame
    if frame.node_of(tensor) is not None or tape is not None:
        return tensor
    return tensor._new_like(frame.read(tensor), frame.tag).requires_grad_()
