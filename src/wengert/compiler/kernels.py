"""The kernel IR: loop nests that load from buffers, do scalar math, and store or reduce into buffers.

It adds two opcodes to scalar expressions, both with an `Access` as their detail: `load`, whose operand, if it has one,
is added to the position; and `position`, which is the position itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from wengert.core.dtypes import DType, int64
from wengert.core.ir.scalar import COMPARISONS, Expr, rewrite, walk
from wengert.core.op import MultiOp
from wengert.core.shapes import Shape, row_major_strides
from wengert.core.values import ArrayType
from wengert.ops.gathering import Check
from wengert.utils.locks import CachedProperty
from wengert.utils.source_info import SourceLocation

Axes: TypeAlias = list[tuple[int, int]]  # each as its size and its stride

# Opcodes that take about one instruction. The others divide, or are functions of the math library.
LIGHT = COMPARISONS.union(
    ("add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "where", "cast", "bitcast", "fma"),
    ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift"),
    ("real", "imag", "complex", "floor", "ceil", "trunc", "rint", "copysign", "position", "load"),
)


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: int
    data: np.ndarray | None = None  # of a constant
    place: SourceLocation | None = None  # of the op whose result it holds

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


NOWHERE = Buffer(int64, 0)  # the buffer of a `position`


class Access(NamedTuple):
    """The element of `buffer` at `offset` plus each loop's counter times its stride. A single step has stride 0."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]

    def restrided(self, strides: Iterable[int]) -> Access:
        return Access(self.buffer, self.offset, tuple(strides))


def dense_access(buffer: Buffer, shape: Shape) -> Access:
    return Access(buffer, 0, tuple(0 if n == 1 else s for n, s in zip(shape, row_major_strides(shape), strict=True)))


def runs_of(shape: Shape, strides: Sequence[int]) -> Axes:
    """The fewest axes that walk the same elements."""
    runs: Axes = []
    for size, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride and size > 1:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    return runs


def restride(strides: tuple[int, ...], old: Shape, new: Shape) -> tuple[int, ...] | None:
    """The strides that walk the same elements in the new shape, if there are any."""
    runs = runs_of(old, strides)
    found = []
    for size in reversed(new):
        if size == 1:
            found.append(0)
            continue
        count, stride = runs.pop()
        if count % size:
            return None
        found.append(stride)
        if count > size:
            runs.append((count // size, stride * size))
    return tuple(reversed(found))


def load(access: Access, shift: Expr | None = None) -> Expr:
    return Expr("load", () if shift is None else (shift,), access.buffer.dtype, access)


def access_of(node: Expr) -> Access | None:
    return node.detail if isinstance(node.detail, Access) else None


def remap(roots: list[Expr], move: Callable[[Access], Access]) -> list[Expr]:
    """The expressions in other loops, into which `move` translates each access."""

    def change(node: Expr) -> Expr:
        access = access_of(node)
        return node if access is None else Expr(node.opcode, node.args, node.dtype, move(access))

    return rewrite(roots, change)


def cost(nodes: Iterable[Expr]) -> int:
    """A rough count of instructions."""
    return sum(0 if node.opcode == "constant" else 1 if node.opcode in LIGHT else 16 for node in nodes)


def neutral(combine: str, dtype: DType) -> np.ndarray:
    """What a fold starts from."""
    if combine == "add":
        return np.zeros((), dtype)
    ends = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-math.inf, math.inf)
    return np.array(combine == "minimum" if dtype.kind == "b" else ends[combine == "minimum"], dtype)


class Store(NamedTuple):
    """Writes `value`, `shift` elements further if that is given; or with `combine`, its fold over the reduced loops."""

    access: Access
    value: Expr
    combine: str | None = None
    shift: Expr | None = None


@dataclass(eq=False, frozen=True)
class Nest:
    """Loops over `shape`. They may run in any order and at once, except those along which a store's shift varies.

    A nest is `fresh` if it alone writes its buffers, so that moving it cannot overwrite what another step reads.
    """

    shape: Shape
    stores: list[Store]
    reduced: frozenset[int] = frozenset()
    fresh: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_ordered(self) -> bool:
        return any(store.shift is not None for store in self.stores)

    def is_apart(self, axis: int) -> bool:
        """Whether, whatever the indices of an ordered nest are, no two steps of this loop write the same element."""
        shifts = walk(store.shift for store in self.stores if store.shift is not None)
        return bool(self.writes()[0].strides[axis]) and not any(x.strides[axis] for x in map(access_of, shifts) if x)

    def roots(self) -> list[Expr]:
        return [root for store in self.stores for root in (store.value, store.shift) if root is not None]

    @CachedProperty
    def nodes(self) -> Sequence[Expr]:
        return walk(self.roots())

    def reads(self) -> list[Access]:
        return [access for node in self.nodes if node.opcode == "load" and (access := access_of(node))]

    def writes(self) -> list[Access]:
        return [store.access for store in self.stores]

    def accesses(self) -> list[Access]:
        return [*self.writes(), *filter(None, map(access_of, self.nodes))]

    def with_roots(self, roots: Iterable[Expr]) -> list[Store]:
        new = iter(roots)
        return [store._replace(value=next(new), shift=store.shift and next(new)) for store in self.stores]

    def moved(self, shape: Shape, reduced: Iterable[int], move: Callable[[Access], Access]) -> Nest:
        """The same work in other loops."""
        stores = [store._replace(access=move(store.access)) for store in self.with_roots(remap(self.roots(), move))]
        return Nest(shape, stores, frozenset(reduced), self.fresh)


@dataclass(eq=False)
class Kernel:
    """Nests that share their first loop, and run one after the other in each step of it.

    `locals` are the buffers that live for only one such step, with the number of elements that each then holds.
    """

    nests: list[Nest]
    locals: dict[Buffer, int] = field(default_factory=dict)

    def reads(self) -> list[Access]:
        return [access for nest in self.nests for access in nest.reads() if access.buffer not in self.locals]

    def writes(self) -> list[Access]:
        return [access for nest in self.nests for access in nest.writes() if access.buffer not in self.locals]


@dataclass(eq=False)
class Product:
    """`out[..., i, j] = sum(a[..., i, k] * b[..., k, j])` for `shape = (..., i, j)` and `k` up to `depth`.

    With `folds`, `i` and `k` each stand for several axes of `a`, whose own strides are then only those of the stack.
    If it `adds`, the sums are added to what `out` holds.
    """

    shape: Shape
    depth: int
    a: Access
    b: Access
    out: Access
    folds: tuple[Axes, Axes] | None = None
    adds: bool = False

    def reads(self) -> list[Access]:
        return [self.a, self.b, *[self.out] * self.adds]

    def writes(self) -> list[Access]:
        return [self.out]


@dataclass(eq=False)
class Verify:
    """Ends the run with the error of `check`, unless the two stored numbers are within its bounds."""

    least: Access
    greatest: Access
    check: Check

    def reads(self) -> list[Access]:
        return [self.least, self.greatest]

    def writes(self) -> list[Access]:
        return []


@dataclass(eq=False)
class Sort:
    """Writes to `out` the positions that sort each row of int64 `keys`, stably. It overwrites `keys` and `spare`."""

    rows: int
    length: int
    keys: Access
    spare: Access
    out: Access

    def reads(self) -> list[Access]:
        return [self.keys]

    def writes(self) -> list[Access]:
        return [self.keys, self.spare, self.out]


class Strided(NamedTuple):
    access: Access
    type: ArrayType


@dataclass(eq=False)
class HostCall:
    """Leaves compiled code to evaluate `op`."""

    op: MultiOp
    args: list[Strided]
    results: list[Strided]

    def reads(self) -> list[Access]:
        return [x.access for x in self.args]

    def writes(self) -> list[Access]:
        return [x.access for x in self.results]


@dataclass(eq=False)
class Repeat:
    """Runs `body` while the bool in the first buffer of `carry` holds. The body ends by overwriting the carry."""

    carry: list[Buffer]
    body: list[Step]
    rounds: int | None = None  # if that is known

    def reads(self) -> list[Access]:
        return [*[Access(buffer, 0, ()) for buffer in self.carry], *[x for step in self.body for x in step.reads()]]

    def writes(self) -> list[Access]:
        return [*[Access(buffer, 0, ()) for buffer in self.carry], *[x for step in self.body for x in step.writes()]]


Step: TypeAlias = Nest | Kernel | Product | Verify | Sort | HostCall | Repeat


@dataclass
class Plan:
    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Step]


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps, and after each loop those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from flattened(step.body)


def buffers(step: Step) -> Iterator[Buffer]:
    return (access.buffer for access in (*step.reads(), *step.writes()))


def is_observable(step: Step) -> bool:
    """Whether it must run even if nothing reads what it writes."""
    return any(isinstance(x, Verify) or (isinstance(x, HostCall) and x.op.has_effects) for x in flattened([step]))
