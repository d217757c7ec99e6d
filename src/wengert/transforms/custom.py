"""Functions with derivative rules of the user's own."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Generic, ParamSpec, TypeVar, cast

import numpy as np

from wengert import tree as trees
from wengert.core import tree
from wengert.core.op import highest_level
from wengert.core.tree import Tree
from wengert.core.values import Level, Value
from wengert.core.world import Axis
from wengert.interpreters.control.custom import Custom, Rules
from wengert.interpreters.control.flat_transforms import FlatFunction
from wengert.ops.linear import zeros_like
from wengert.tensors.cell import Cell, ViewOp, root_of
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import entered
from wengert.tensors.operands import is_array, to_value
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms import collectives
from wengert.transforms.calling import Leaves, wraps
from wengert.transforms.container_copies import Copies
from wengert.transforms.jit.bindings import Bindings, Watched
from wengert.transforms.jit.tracing import tracing_frames
from wengert.transforms.named_axes import index_cell
from wengert.utils.arguments import require_callable
from wengert.utils.lists import split_list
from wengert.utils.source_info import api_boundary

P = ParamSpec("P")
T = TypeVar("T")


class SealedFrame(Frame):
    """A rule may run long after the call, and inside other transforms. It sees captured tensors as the call did."""

    def __init__(self, name: str, captured: Sequence[Cell], values: Sequence[Value], axes: tuple[Axis, ...]) -> None:
        outer = thread_state.frame
        super().__init__(outer, Level(name), outer.mode._replace(recording=True, transform=name, axes=axes))
        self.name, self.read_cells = name, set[int]()
        self.proxies = {id(cell): cell._proxy(value, self.tag) for cell, value in zip(captured, values, strict=True)}

    def resolve(self, cell: Cell) -> Cell:
        """A captured cell may belong to a trace that has ended."""
        return self.capture(cell) if id(cell) in self.proxies else super().resolve(cell)

    def capture(self, cell: Cell) -> Cell:
        if id(cell) not in self.proxies:
            raise RuntimeError(f"{self.name}: it reaches a tensor that it does not name; pass that as an argument")
        self.read_cells.add(id(cell))
        return self.proxies[id(cell)]

    def put(self, cell: Cell, part: Value, tracked: bool, step: ViewOp | None = None) -> None:
        if id(root_of(self.resolve(cell))) in map(id, self.proxies.values()):
            raise RuntimeError(f"{self.name}: it cannot write to a tensor from outside; return the values instead")
        super().put(cell, part, tracked, step)


class Invocation:
    """One call of a function with custom rules, with each of them as a function on values."""

    def __init__(self, owner: WithRules[P, T], args: tuple[object, ...]) -> None:
        self.owner, self.name = owner, getattr(owner.__wrapped__, "__name__", "the function")
        leaves, structure = tree.flatten(args)
        args = tree.unflatten(structure, [as_tensor(x, self.name) if isinstance(x, np.ndarray) else x for x in leaves])
        self.inputs = Leaves(args, self.name, "argument ", strict=False)
        roots = {"f": owner, **{f"argument {n}": x for n, x in enumerate(leaves) if not is_array(x)}}
        bindings, self.axes = Bindings(roots), thread_state.frame.mode.axes
        for frame in tracing_frames():  # a rule may run after the trace has ended, and then takes arrays as constants
            frame.assumptions.arrays.guard_contents()
        self.captured = bindings.tensors
        if self.axes and bindings.mentions_any(collectives.ALL):
            self.captured += [index_cell(axis.name) for axis in self.axes if axis.name is not None]
        self.arity, self.read_cells = len(self.inputs.cells), set[int]()
        self.outputs: Leaves | None = None

    def rules(self) -> Rules:
        push, forward = self.push if self.owner._jvp else None, self.forward if self.owner._vjp else None
        return Rules(self.name, self.arity, self.primal, push, forward, self.refuse)

    def _run(self, values: Sequence[Value], body: Callable[[Tree], list[Value]], is_primal: bool = True) -> list[Value]:
        own, captured = split_list(values, self.arity, len(self.captured))[:2]
        frame = SealedFrame(self.name, self.captured, captured, self.axes)
        with entered(frame), self.unchanged(self.inputs.with_values(own)) as args:
            found = [frame.recorder.unwrap(value) for value in body(args)]
        self.read_cells |= frame.read_cells if is_primal else set()
        return found

    @contextmanager
    def unchanged(self, args: Tree) -> Iterator[Tree]:
        """The function and its rules get copies of the containers among the arguments, and may run more than once."""
        copies = Copies(self.name)
        copies.add(None, self.inputs.data, args)
        yield args
        if copies.changed:
            raise RuntimeError(
                f"{self.name}: a function with custom rules cannot change a list, dict or module among its arguments; "
                "return the new values instead"
            )

    def _results(self, result: object) -> list[Value]:
        """The first run of the function or a rule decides what the result is like."""
        self.outputs = self.outputs or Leaves(result, self.name, "the result")
        return self._like(self.outputs, result, "value")

    def _like(self, model: Leaves, given: object, kind: str) -> list[Value]:
        """The values of `given`, which a rule has returned for `model`. None stands for zeros."""
        absent = given is None and kind != "value"
        parts = (
            [None] * len(model.leaves)
            if absent
            else tree.subtrees(
                model.structure, given, f"{self.name}: a rule's {kind} does not match {model.what.strip()}"
            )
        )
        values = []
        for position, cell in zip(model.positions, model.cells, strict=True):
            part = parts[position]
            values.append(zeros_like(cell._value) if part is None else to_value(part, self.name, cell._value.dtype))
            if values[-1].shape != cell.shape:
                raise ValueError(
                    f"{self.name}: {model.name(position)} has shape {cell.shape}, "
                    f"but a rule's {kind} for it has {values[-1].shape}"
                )
        return values

    def _pair(self, result: object, rule: str) -> tuple[object, object]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{self.name}: {rule} must return a pair, not {reprlib.repr(result)}")
        return result[0], result[1]

    def primal(self, values: list[Value]) -> list[Value]:
        return self._run(values, lambda args: self._results(self.owner.__wrapped__(*args)))

    def push(self, values: list[Value]) -> list[Value]:
        def body(args: Tree) -> list[Value]:
            assert self.owner._jvp is not None
            leaves, structure = tree.flatten(self.inputs.with_values(values[len(values) - self.arity :]))
            tangents = [x if isinstance(x, Tensor) else 0.0 if is_array(x) else None for x in leaves]
            result, slope = self._pair(self.owner._jvp(args, tree.unflatten(structure, tangents)), "the rule of defjvp")
            results = self._results(result)
            return results + self._like(cast("Leaves", self.outputs), slope, "tangent")

        return self._run(values, body)

    def forward(self, values: list[Value]) -> tuple[list[Value], list[Value], FlatFunction]:
        assert self.owner._vjp is not None
        (there, back), kept = self.owner._vjp, list[Leaves]()

        def body(args: Tree) -> list[Value]:
            result, residuals = self._pair(there(*args), "the forward rule of defvjp")
            kept.append(Leaves(residuals, self.name, "residuals", strict=False))
            return self._results(result) + list(map(thread_state.frame.read, kept[0].cells))

        def backward(values: list[Value]) -> list[Value]:
            _, residuals, seeds = split_list(values, self.arity + len(self.captured), len(kept[0].cells))

            def pull(args: Tree) -> list[Value]:
                found = back(kept[0].with_values(residuals), cast("Leaves", self.outputs).with_values(seeds))
                if not isinstance(found, tuple | list) or len(found) != len(args):
                    raise TypeError(
                        f"{self.name}: the backward rule must return a tuple of {len(args)} gradients, "
                        f"not {tree.flatten(found)[1]}"
                    )
                filled = [
                    trees.map(lambda _: None, arg) if part is None else part
                    for part, arg in zip(found, args, strict=True)
                ]
                return self._like(self.inputs, tuple(filled), "gradient")

            return self._run(values, pull, is_primal=False)

        found = self._run(values, body)
        results, residuals = split_list(found, len(found) - len(kept[0].cells))
        return results, residuals, backward

    def refuse(self, differentiated: Sequence[bool]) -> None:
        for cell, is_wanted in zip(self.captured, differentiated[self.arity :], strict=True):
            if is_wanted and id(cell) in self.read_cells:
                raise TypeError(
                    f"{self.name}: its rules give no derivative for a {cell.shape} tensor that it closes over; "
                    "pass that as an argument, or detach() it outside"
                )


class WithRules(Watched, Generic[P, T]):
    """A function whose derivatives come from the rules that it is given, in every style and under every transform."""

    __wrapped__: Callable[..., T]

    def __init__(self, f: Callable[P, T], caller: str) -> None:
        wraps(f, caller)(self)
        self._jvp: Callable[[Tree, Tree], object] | None = None
        self._vjp: tuple[Callable[..., object], Callable[[Tree, Tree], object]] | None = None
        if isinstance(f, WithRules):
            self.__wrapped__, self._jvp, self._vjp = f.__wrapped__, f._jvp, f._vjp

    def defjvp(self, rule: Callable[[Tree, Tree], object]) -> Callable[[Tree, Tree], object]:
        """`rule(primals, tangents)` returns the result and its tangent. Without `defvjp` it serves reverse mode too."""
        require_callable(rule, "defjvp", "rule")
        self._jvp = rule
        return rule

    def defvjp(self, fwd: Callable[..., object], bwd: Callable[[Tree, Tree], object]) -> None:
        """`fwd(*args)` returns the result and residuals; `bwd(residuals, g)` a gradient or None for each argument."""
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
        call = Invocation(self, bound.args)
        values = list(map(thread_state.frame.read, call.inputs.cells))
        if highest_level(values) is None:  # no argument has a derivative for the rules to give
            with call.unchanged(call.inputs.with_cells(call.inputs.cells)) as given:
                return self.__wrapped__(*given)
        results = Custom(call.rules())(*values, *map(thread_state.frame.read, call.captured))
        return cast("T", cast("Leaves", call.outputs).with_values(results))


def custom_vjp(f: Callable[P, T]) -> WithRules[P, T]:
    """`f`, ready to be given its own reverse-mode rule with `defvjp`, and a forward-mode one with `defjvp`.

    >>> clipped = wg.custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda _, g: (wg.clip(g, -1, 1),))
    >>> wg.grad(lambda x: 7 * clipped(x))(2.0)
    Tensor(1., dtype=float32)
    """
    return WithRules(f, "custom_vjp")


def custom_jvp(f: Callable[P, T]) -> WithRules[P, T]:
    """`f`, ready to be given its own rule with `defjvp`, which serves both modes."""
    return WithRules(f, "custom_jvp")
