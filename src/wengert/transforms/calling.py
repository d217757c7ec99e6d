"""What the eager transforms share: running a user's function in a frame, and taking its results back out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np

from wengert.arrays.creation import zeros_like
from wengert.core import tree
from wengert.core.devices import CPU, device_of, in_use
from wengert.core.dtypes import is_inexact
from wengert.core.shapes import as_ints
from wengert.core.values import Level, Value
from wengert.interpreters.forward import JVPInterpreter
from wengert.interpreters.recording import Recorder
from wengert.ops.transfer import move
from wengert.tensors import functionalization
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.number import as_cell
from wengert.tensors.operands import is_array
from wengert.tensors.tensor import Tensor
from wengert.transforms.container_copies import Copies, array_writer
from wengert.utils.arguments import require_callable
from wengert.utils.locks import CachedProperty

F = TypeVar("F", bound=Callable[..., object])
ArgNums = int | Sequence[int]


def wraps(f: object, caller: str) -> Callable[[F], F]:
    """Check that `f` is a function, and give its name and docstring to the transformed one."""
    return cast("Callable[[F], F]", functools.wraps(require_callable(f, caller), updated=()))


def positions(argnums: ArgNums, count: int, caller: str) -> list[int]:
    wanted = as_ints(argnums, caller, "argnums")
    if getattr(argnums, "ndim", 0):
        raise TypeError(f"{caller}: argnums must be an integer or a tuple of them, not {argnums!r}")
    if any(not -count <= position < count for position in wanted):
        raise TypeError(f"{caller}: argnums is {argnums}, but the call has {count} positional arguments")
    found = [position % count for position in wanted]
    if len(set(found)) < len(found):
        raise ValueError(f"{caller}: argnums {argnums} names an argument twice")
    return found


class Leaves:
    """A tree taken apart, with its arrays and numbers as tensors. `what` is its name in messages."""

    def __init__(self, data: object, caller: str, what: str, strict: bool = True) -> None:
        self.caller, self.what, self.data = caller, what, data
        self.leaves, self.structure = tree.flatten(data)
        self.has_changed = False  # whether the user's function changed a container in its copy of the argument
        self.positions = [n for n, leaf in enumerate(self.leaves) if is_array(leaf)]
        if strict and len(self.positions) < len(self.leaves):
            n = next(n for n, leaf in enumerate(self.leaves) if not is_array(leaf))
            raise TypeError(
                f"{caller}: {self.name(n)} must be a tensor or a number, not {type(self.leaves[n]).__name__}"
            )
        if not strict:  # what is only passed along keeps its Python numbers
            self.positions = [n for n in self.positions if isinstance(self.leaves[n], Tensor)]
        self.cells = [as_cell(self.leaves[n], caller) for n in self.positions]

    def name(self, position: int) -> str:
        return self.what + self.structure.paths()[position]

    @CachedProperty
    def constants(self) -> list[bool]:
        """For each cell, whether its tree keeps derivatives from it, as a module does from its state."""
        flags = self.structure.constants()
        return [flags[position] for position in self.positions]

    def require_floats(self) -> Leaves:
        for position, cell, is_constant in zip(self.positions, self.cells, self.constants, strict=True):
            if not (is_inexact(cell.dtype) or is_constant):
                raise TypeError(
                    f"{self.caller}: {self.name(position)} has dtype {cell.dtype}, but only floats have derivatives; "
                    "write 1.0 for 1, or convert with astype"
                )
        return self

    def with_cells(self, cells: Sequence[object]) -> object:
        leaves = list(self.leaves)
        for position, cell in zip(self.positions, cells, strict=True):
            leaves[position] = cell
        return tree.build(self.structure, iter(leaves))

    def with_values(self, values: Sequence[Value]) -> object:
        """The tree with new tensors of these values, in the running frame."""
        home = thread_state.frame.tag
        if (
            in_use and not thread_state.frame.mode.is_tracing
        ):  # a derivative that is constant has been worked out on the host
            homes = [device_of(cell._value) for cell in self.cells]
            values = [move(x, at) if device_of(x) is CPU else x for x, at in zip(values, homes, strict=True)]
        return self.with_cells([cell._like(value, home) for cell, value in zip(self.cells, values, strict=True)])

    def paired(self, gradient: object) -> object:
        """`gradient` in the structure that the tree has since the function changed it, with zeros for new leaves."""
        if not self.has_changed:
            return gradient
        leaves, structure = tree.flatten(self.data)
        now = dict(zip(structure.paths(), leaves, strict=True))
        rows = zip(self.structure.paths(), self.leaves, tree.flatten(gradient)[0], self.constants, strict=True)
        found = {}
        for path, leaf, part, is_constant in rows:
            if now.get(path) is leaf:
                found[path] = part
            elif not is_constant:  # the tree has lost a leaf that the caller wants the gradient of
                return gradient
        new = {path: zeros_like(x) if is_array(x) else x for path, x in now.items() if path not in found}
        return tree.build(structure, map((found | new).__getitem__, now))

    def exported(self, frame: Frame) -> list[Value]:
        return [frame.recorder.unwrap(frame.read(cell)) for cell in self.cells]


class Passing:
    """Builds the arguments of a differentiated call, and writes the function's changes back to the caller."""

    def __init__(self, caller: str) -> None:
        self.copies, self._writers = Copies(caller), list[Commit]()

    def argument(self, leaves: Leaves, twins: Sequence[object]) -> object:
        """The tree that the function gets."""
        given = leaves.with_cells(twins)
        if leaves.structure is not tree.LEAF:
            self.copies.add(leaves, leaves.data, given)
        if np.ndarray in map(type, leaves.leaves):
            self._writers.append(array_writer(leaves.caller, leaves.leaves, leaves.cells))
        return given

    def finish(self, frame: Frame, level: Recorder | JVPInterpreter) -> Commit:
        commits = [finish(frame, lambda _, value: level.unwrap(value)), *self._writers]
        if changed := self.copies.changed():
            commits.append(self.copies.collect())
            for pair in changed:
                cast("Leaves", pair.argument).has_changed = True
        return lambda: [commit() for commit in commits]


def differentiating(level: Level) -> Frame:
    """A frame for a transform that takes derivatives, which no outer `no_grad` switches off."""
    outer = thread_state.frame
    return Frame(outer, level, outer.mode._replace(recording=True, differentiator=level.name, transform=level.name))


def split_aux(result: object, has_aux: bool, caller: str) -> tuple[object, Leaves]:
    if not has_aux:
        return result, Leaves(None, caller, "aux")
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{caller}: with has_aux=True the function must return a pair, not {tree.flatten(result)[1]}")
    return result[0], Leaves(result[1], caller, "aux", strict=False)


def finish(frame: Frame, unwrap: Callable[[int, Value], Value]) -> Commit:
    """Collect a frame's changes to outside cells while it is open. The result commits them once it has closed."""
    found, values = functionalization.changes(frame)
    values = list(map(unwrap, [change.position for change in found if functionalization.carries_value(change)], values))

    def commit() -> None:
        if found and frame.level is not None:
            cells = [loan.original for loan in frame.captures.values()]
            functionalization.refuse_overlap(cells, found, frame.level.name)
            functionalization.check(thread_state.frame, cells, found)
            functionalization.commit(thread_state.frame, cells, found, values)

    return commit
