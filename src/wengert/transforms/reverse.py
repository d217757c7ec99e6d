"""Reverse mode as functions: `grad`, `vjp`, `gradients` and `watch`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
from wengert.tensors.tape import GradientTape, gradient_tree, tensors_of
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.calling import ArgNums, Leaves, positions, run_differentiated, wraps
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary

T = TypeVar("T")


class Linearized:
    """One run of a function, recorded so that it can be pulled back to the arguments at `chosen`."""

    def __init__(
        self,
        caller: str,
        f: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        chosen: Sequence[int],
        has_aux: bool,
    ) -> None:
        self.inputs = [Leaves(args[n], caller, f"argument {n}").require_floats() for n in chosen]
        self.sources: list[Node] = []
        level = Recorder(caller)

        def track(is_constant: bool, value: Value) -> Value:
            tracked = level.track(value)
            self.sources.append(tracked.node)
            return value if is_constant else tracked

        def call(trees: list[object]) -> object:
            replaced = dict(zip(chosen, trees, strict=True))
            return f(*[replaced.get(n, arg) for n, arg in enumerate(args)], **kwargs)

        self.outputs, values, self.aux, commit = run_differentiated(level, call, self.inputs, track, has_aux)
        history.deliver(f"the result of {caller}'s function", values)
        commit()
        self.ends = [level.node_of(value) for value in values]
        self.result = self.outputs.with_values([level.unwrap(value) for value in values])

    def pull(self, seeds: Sequence[Value], frees: NodeFilter | None = None) -> tuple[object, ...]:
        found = backpropagate(list(zip(self.ends, seeds, strict=True)), self.sources, frees)
        pairs = zip(found, self.sources, strict=True)
        gradients = [broadcast_scalar(node.shape, 0, node.dtype) if g is None else to_dense(g) for g, node in pairs]
        history.deliver("a gradient", gradients)
        values = iter(gradients) if thread_state.frame.mode.recording else map(detached, gradients)
        results = tuple(leaves.with_values([next(values) for _ in leaves.cells]) for leaves in self.inputs)
        if job.world.size > 1:
            sources.note(tree.flatten(results)[0], [x for leaves in self.inputs for x in leaves.leaves])
        return results

    @api_boundary
    def pull_tree(self, cotangent: object) -> tuple[object, ...]:
        """The arguments' cotangents, for one that has the result's structure."""
        caller = self.outputs.caller
        parts = tree.subtrees(self.outputs.structure, cotangent, f"{caller}: the cotangent does not match the result")
        return self.pull([_seed(cell, part, caller) for cell, part in zip(self.outputs.cells, parts, strict=True)])

    @api_boundary
    def pull_paired(self, cotangent: object) -> tuple[object, ...]:
        """Like `pull_tree`, in the structures that the arguments have after the function's writes."""
        return tuple(map(Leaves.paired, self.inputs, self.pull_tree(cotangent)))


def _seed(cell: Tensor, cotangent: object, caller: str) -> Value:
    return history.seed_for(
        cell, broadcast_scalar(cell.shape, 0, cell.dtype) if cotangent is None else cotangent, caller
    )


def _value_and_grad(
    caller: str, f: Callable[..., object], argnums: ArgNums, has_aux: bool
) -> Callable[..., tuple[object, object, object]]:
    def run(*args: object, **kwargs: object) -> tuple[object, object, object]:
        linear = Linearized(caller, f, args, kwargs, positions(argnums, len(args), caller), has_aux)
        loss = linear.result
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"{caller}: the function must return one scalar, not {linear.outputs.structure}; "
                "to return more, give the loss first in a pair and pass has_aux=True"
            )
        if loss.shape or kind(loss.dtype) != "f":
            raise TypeError(
                f"{caller}: the function must return a float scalar, not {loss.dtype} of shape {loss.shape}; "
                "sum it, or use jacrev for a Jacobian"
            )
        grads = tuple(
            map(Leaves.paired, linear.inputs, linear.pull([reshape(history.ones_for(loss), ())], frees=lambda _: True))
        )
        return loss, linear.aux, grads if isinstance(argnums, Sequence) else grads[0]

    return run


def grad(f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """The function that computes the gradient of `f`, which returns a float scalar.

    Args:
        f: The function. Python control flow in it is followed as it runs.
        argnums: The argument to differentiate by, a tree of floats; or a tuple of them, for a tuple of gradients.
        has_aux: `f` returns `(loss, aux)`, and the new function `(gradient, aux)`.

    >>> wg.grad(lambda x: x**3)(2.0)
    Tensor(12., dtype=float32)
    """
    return gradient_of("grad", f, argnums, has_aux)


def gradient_of(
    caller: str, f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., Tree]:
    run = _value_and_grad(caller, f, argnums, has_aux)

    @wraps(f, caller)
    @api_boundary
    def gradient(*args: object, **kwargs: object) -> object:
        _, aux, grads = run(*args, **kwargs)
        return (grads, aux) if has_aux else grads

    return gradient


def value_and_grad(
    f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., tuple[Tree, Tree]]:
    """Like `grad`, but the new function returns `(value, gradient)`, or with `has_aux` `((value, aux), gradient)`."""
    run = _value_and_grad("value_and_grad", f, argnums, has_aux)

    @wraps(f, "value_and_grad")
    @api_boundary
    def both(*args: object, **kwargs: object) -> tuple[object, object]:
        value, aux, grads = run(*args, **kwargs)
        return (value, aux) if has_aux else value, grads

    return both


@api_boundary
def vjp(
    f: Callable[..., object], *primals: object, argnums: ArgNums | None = None, has_aux: bool = False
) -> tuple[Tree, ...]:
    """Run `f`, and return its result and a function from a cotangent of that to a tuple with those of the arguments.

    `argnums` chooses the arguments, by default all. With `has_aux`, `f` returns a pair whose second part is returned
    third. The function may be called any number of times.

    >>> y, pull = wg.vjp(wg.sin, wg.zeros(2))
    >>> pull(wg.tensor([1.0, 5.0]))
    (Tensor([1., 5.], dtype=float32),)
    """
    require_callable(f, "vjp")
    chosen = range(len(primals)) if argnums is None else positions(argnums, len(primals), "vjp")
    linear = Linearized("vjp", f, primals, {}, chosen, has_aux)
    return (linear.result, linear.pull_paired, linear.aux) if has_aux else (linear.result, linear.pull_paired)


@api_boundary
def gradients(y: object, xs: object, v: object = None, retain_graph: bool = False, create_graph: bool = False) -> Tree:
    """The gradients of `y` by the tensors `xs`, with None for one that `y` does not depend on. No `.grad` changes.

    Args:
        y: A tensor with history, or a tree of them whose gradients are summed.
        xs: A tensor or a list of them, which give a tuple; or another tree, which gives its like.
        v: The cotangent of `y`. A tensor of one element needs none.
        retain_graph: Keep the values that the pass used, so that another can follow.
        create_graph: Give the gradients history, so that they can be differentiated. It implies `retain_graph`.
    """
    outputs, structure = tensors_of(y, "gradients", "y")
    cotangents = [None] * len(outputs) if v is None else tree.subtrees(structure, v, "gradients: v does not match y")
    xs = (xs,) if isinstance(xs, Tensor) else tuple(xs) if isinstance(xs, list) else xs
    inputs, structure = tensors_of(xs, "gradients", "xs")
    return gradient_tree(structure, inputs, history.gradients(outputs, cotangents, inputs, retain_graph, create_graph))


def stop_gradient(x: T) -> T:
    """The tree `x` with each tensor detached."""
    return trees.map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, x)


def watch(x: ArrayLike, tape: GradientTape | None = None) -> Tensor:
    """A tensor with the values of `x` by which one can differentiate. `x` itself is not changed.

    That is `x` if it is tracked already, or if a `tape` is given, which then watches it; otherwise a new leaf.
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
    return tensor._like(frame.read(tensor), frame.tag).requires_grad_()
