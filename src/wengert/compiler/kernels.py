"""The kernel IR: a plan is a list of steps that read and write flat buffers.

The main kind of step is a loop nest that loads elements, evaluates scalar expressions, and stores or reduces the
results. The others are matrix products, sorts, range checks, calls into Python, while loops, conditionals, bindings of
symbols, and the pushes and pops of tapes (the stacks on which loops save values for the backward pass).

This IR adds two opcodes to the scalar expressions. Both have an `Access` as their `detail`:

- `load` reads the element that the access addresses. If it has an operand, that operand is a *dynamic offset*: a number
  of elements that is computed at run time and added to the element's position. This is how a gather is expressed.
- `position` is the position that the access computes, as an int64. It expresses `arange`, loop counters and
  the values of symbolic sizes.

Any extent, offset or stride may be a symbolic `Size`, whose symbols are abstract. `==` then means "provably equal", and
a pass must be right for every value, including extents of 0 and 1. Choices that affect only speed use `estimate`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from wengert.core.dtypes import DType, int64
from wengert.core.ir.analysis import Dataflow
from wengert.core.ir.scalar import COMPARISONS, Expr, rewrite, walk
from wengert.core.op import MultiOp
from wengert.core.shapes import Shape, row_major_strides
from wengert.core.sizes.numbers import provably_at_most
from wengert.core.sizes.polynomials import Symbol
from wengert.core.values import ArrayType
from wengert.ops.gathering import BoundsCheck
from wengert.ops.tape import LoopTape
from wengert.utils.locks import CachedProperty
from wengert.utils.source_info import SourceLocation

Axes: TypeAlias = list[tuple[int, int]]  # The size and the stride of each axis.

# Opcodes that take about one instruction. The others divide, or are functions of the math library.
_CHEAP_OPCODES = COMPARISONS.union(
    ("add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "where", "cast", "bitcast", "fma"),
    ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift"),
    ("real", "imag", "complex", "floor", "ceil", "trunc", "rint", "copysign", "position", "load"),
)
_EXPENSIVE_OPCODE_COST = 16


@dataclass(eq=False)
class Buffer:
    """A flat array of `size` elements: an input, an output, a constant or a temporary. Buffers compare by identity."""

    dtype: DType
    size: int
    data: np.ndarray | None = None  # The elements, if the buffer is a constant.
    location: SourceLocation | None = None  # The source location of the op whose result the buffer holds.

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


NO_BUFFER = Buffer(int64, 0)  # A placeholder in the access of a `position` node, which reads no memory.


class Access(NamedTuple):
    """The element of `buffer` at `offset` plus the sum of each loop's counter times that loop's stride.

    The offset and the strides count elements. A loop with a single iteration has stride 0, so that two accesses to the
    same elements compare equal.
    """

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]

    def with_strides(self, strides: Iterable[int]) -> Access:
        """Return an access with the same buffer and offset, and these `strides`."""
        return Access(self.buffer, self.offset, tuple(strides))


def dense_access(buffer: Buffer, shape: Shape) -> Access:
    """Return the access that treats `buffer` as a row-major array of this `shape`."""
    strides = row_major_strides(shape)
    return Access(buffer, 0, tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)))


def index_range(offset: int, strides: Sequence[int], shape: Shape) -> tuple[int, int] | None:
    """Return the lowest and the highest position that loops over a nonempty `shape` reach from `offset`.

    Return None if the sign of a symbolic stride is not known.
    """
    lowest = highest = offset
    for stride, size in zip(strides, shape, strict=True):
        if provably_at_most(0, stride):
            highest += stride * (size - 1)
        elif provably_at_most(stride, 0):
            lowest += stride * (size - 1)
        else:
            return None
    return lowest, highest


def collapse_axes(shape: Shape, strides: Sequence[int]) -> Axes:
    """Return the fewest axes that visit the same elements in the same order."""
    axes: Axes = []
    for size, stride in zip(shape, strides, strict=True):
        if size in (0, 1):
            continue
        if axes and axes[-1][1] == size * stride:
            size *= axes.pop()[0]
        axes.append((size, stride))
    return axes


def load(access: Access, dynamic_offset: Expr | None = None) -> Expr:
    """Return a node that reads the element of `access`, or the element `dynamic_offset` positions further."""
    return Expr("load", () if dynamic_offset is None else (dynamic_offset,), access.buffer.dtype, access)


def access_of(node: Expr) -> Access | None:
    """Return the access of a `load` or `position` node, and None for any other node."""
    return node.detail if isinstance(node.detail, Access) else None


def accesses_in(nodes: Iterable[Expr]) -> list[Access]:
    """Return the accesses of the `load` and `position` nodes among `nodes`."""
    return [node.detail for node in nodes if isinstance(node.detail, Access)]


def map_accesses(roots: list[Expr], translate: Callable[[Access], Access]) -> list[Expr]:
    """Return the expressions with `translate` applied to each access in them."""

    def translate_node(node: Expr) -> Expr:
        access = access_of(node)
        return node if access is None else Expr(node.opcode, node.args, node.dtype, translate(access))

    return rewrite(roots, translate_node)


def cost(nodes: Iterable[Expr]) -> int:
    """Estimate the number of instructions that `nodes` take."""
    return sum(
        1 if node.opcode in _CHEAP_OPCODES else _EXPENSIVE_OPCODE_COST for node in nodes if node.opcode != "constant"
    )


def reduction_identity(combine: str, dtype: DType) -> np.ndarray:
    """Return the initial value of a reduction whose opcode `combine` is "add", "minimum" or "maximum"."""
    if combine == "add":
        return np.zeros((), dtype)
    if dtype.kind == "b":
        return np.array(combine == "minimum", dtype)
    lowest, highest = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-math.inf, math.inf)
    return np.array(highest if combine == "minimum" else lowest, dtype)


class Store(NamedTuple):
    """A write of `value` to the element of `access`, in each iteration of a nest.

    Attributes:
        combine: If given, the store is a reduction: this opcode combines the values over the nest's reduced loops.
        dynamic_offset: If given, an int64 that is added to the element's position at run time, as in a scatter.
    """

    access: Access
    value: Expr
    combine: str | None = None
    dynamic_offset: Expr | None = None


@dataclass(eq=False, frozen=True)
class LoopNest:
    """Nested loops, one for each axis of `shape`, whose body performs `stores`.

    The iterations may run in any order or in parallel, except along a loop in which a store's dynamic offset varies.

    Attributes:
        reduced: The loops over which the stores that have a `combine` reduce.
        is_sole_writer: Whether no other step writes the buffers that this nest writes. Only such a nest may be moved
            or fused, because it cannot overwrite anything that another step still has to read.
    """

    shape: Shape
    stores: list[Store]
    reduced: frozenset[int] = frozenset()
    is_sole_writer: bool = True

    @property
    def size(self) -> int:
        """The total number of iterations."""
        return math.prod(self.shape)

    @property
    def is_ordered(self) -> bool:
        """Whether a store has a dynamic offset. Two iterations may then write the same element, so order matters."""
        return any(store.dynamic_offset is not None for store in self.stores)

    def is_parallel_axis(self, axis: int) -> bool:
        """Return whether the iterations of this loop write different elements, whatever the dynamic offsets are."""
        offset_nodes = walk(store.dynamic_offset for store in self.stores if store.dynamic_offset is not None)
        offset_varies = any(access.strides[axis] for access in accesses_in(offset_nodes))
        return bool(self.stores[0].access.strides[axis]) and not offset_varies

    def roots(self) -> list[Expr]:
        """Return the expressions that the stores evaluate: each store's value, and then any dynamic offset."""
        return [root for store in self.stores for root in (store.value, store.dynamic_offset) if root is not None]

    @CachedProperty
    def nodes(self) -> Sequence[Expr]:
        """All nodes of the nest's expressions, each after its operands."""
        return walk(self.roots())

    def reads(self) -> list[Access]:
        return [access for node in self.nodes if node.opcode == "load" and (access := access_of(node))]

    def writes(self) -> list[Access]:
        return [store.access for store in self.stores]

    def accesses(self) -> list[Access]:
        """Return the accesses of all stores, loads and `position` nodes."""
        return [*self.writes(), *accesses_in(self.nodes)]

    def with_roots(self, roots: Iterable[Expr]) -> list[Store]:
        """Return the stores with their expressions replaced by `roots`, which are ordered as in `self.roots()`."""
        new_roots = iter(roots)
        return [
            store._replace(
                value=next(new_roots), dynamic_offset=None if store.dynamic_offset is None else next(new_roots)
            )
            for store in self.stores
        ]

    def reindexed(self, shape: Shape, reduced: Iterable[int], translate: Callable[[Access], Access]) -> LoopNest:
        """Return a nest that does the same work in loops over `shape`. `translate` adapts each access to them."""
        stores = self.with_roots(map_accesses(self.roots(), translate))
        stores = [store._replace(access=translate(store.access)) for store in stores]
        return LoopNest(shape, stores, frozenset(reduced), self.is_sole_writer)


@dataclass(eq=False)
class Kernel:
    """Nests that share their first loop, over rows: for each row, they run one after the other.

    Attributes:
        locals: The buffers that only this kernel uses, of which it keeps only the current row. Each maps to the
            number of elements in a row.
        scratch: The other buffers that only this kernel uses, whose rows are too long for the stack or have a symbolic
            length. A backend may use any of their rows for the current row.
    """

    nests: list[LoopNest]
    locals: dict[Buffer, int] = field(default_factory=dict)
    scratch: set[Buffer] = field(default_factory=set)

    def reads(self) -> list[Access]:
        return [access for nest in self.nests for access in nest.reads() if access.buffer not in self.locals]

    def writes(self) -> list[Access]:
        return [access for nest in self.nests for access in nest.writes() if access.buffer not in self.locals]


@dataclass(eq=False)
class MatmulStep:
    """A batched matrix product: `out[..., i, j]` is the sum over `k` of `a[..., i, k] * b[..., k, j]`.

    Attributes:
        shape: The shape of `out`.
        depth: The length of the contracted axis `k`.
        merged_axes: If given, the axes of `a` that together make up `i`, and those that make up `k`. Of `a.strides`,
            only the batch axis is then used. A convolution reads its windows in this way without copying them.
        accumulates: Whether the product is added to the contents of `out`, instead of overwriting them.
    """

    shape: Shape
    depth: int
    a: Access
    b: Access
    out: Access
    merged_axes: tuple[Axes, Axes] | None = None
    accumulates: bool = False

    def reads(self) -> list[Access]:
        return [self.a, self.b, self.out] if self.accumulates else [self.a, self.b]

    def writes(self) -> list[Access]:
        return [self.out]


@dataclass(eq=False)
class BoundsCheckStep:
    """Ends the run with the error of `check`, unless the integers at `least` and `greatest` are within its bounds."""

    least: Access
    greatest: Access
    check: BoundsCheck

    def reads(self) -> list[Access]:
        return [self.least, self.greatest]

    def writes(self) -> list[Access]:
        return []


@dataclass(eq=False)
class SortStep:
    """A stable argsort of each row of the int64 `keys`, written to `out`.

    The sort overwrites `keys`, and also `scratch`, which is twice as large.
    """

    rows: int
    length: int
    keys: Access
    scratch: Access
    out: Access

    def reads(self) -> list[Access]:
        return [self.keys]

    def writes(self) -> list[Access]:
        return [self.keys, self.scratch, self.out]


class StridedView(NamedTuple):
    """An array of this `type` that is a strided view of a buffer."""

    access: Access
    type: ArrayType


@dataclass(eq=False)
class HostCall:
    """A call from compiled code into Python, which evaluates `op`: a callback, a LAPACK routine or an FFT."""

    op: MultiOp
    args: list[StridedView]
    results: list[StridedView]

    def reads(self) -> list[Access]:
        return [x.access for x in self.args]

    def writes(self) -> list[Access]:
        return [x.access for x in self.results]


@dataclass(eq=False)
class WhileLoop:
    """A loop that runs `body` while the bool in the first buffer of `carry` is true. The body updates the carry."""

    carry: list[Buffer]
    body: list[Step]
    trip_count: int | None = None  # The number of iterations, if it is known at compile time.
    alternates: bool = False  # Whether the body is unrolled twice, to swap buffers. See `alternation.py`.

    def reads(self) -> list[Access]:
        return self._carry_accesses() + [access for step in self.body for access in step.reads()]

    def writes(self) -> list[Access]:
        return self._carry_accesses() + [access for step in self.body for access in step.writes()]

    def _carry_accesses(self) -> list[Access]:
        return [Access(buffer, 0, ()) for buffer in self.carry]


@dataclass(eq=False)
class Conditional:
    """Runs the one of `branches` that the int64 at `index` selects. All branches leave their results in `results`."""

    index: Access
    branches: list[list[Step]]
    results: list[Buffer]

    def reads(self) -> list[Access]:
        return [self.index, *[access for steps in self.branches for step in steps for access in step.reads()]]

    def writes(self) -> list[Access]:
        return [access for steps in self.branches for step in steps for access in step.writes()]


@dataclass(eq=False)
class BindSize:
    """Gives `symbol` the value of the int64 at `value`, for the following steps of the same list and those inside them.

    Extents, offsets, strides and the sizes of buffers may then depend on the symbol. Memory is planned for `capacity`,
    the symbol's greatest value.
    """

    symbol: Symbol
    capacity: int
    value: Access

    def reads(self) -> list[Access]:
        return [self.value]

    def writes(self) -> list[Access]:
        return []


@dataclass(eq=False)
class TapeStep:
    """Pushes a record to `tape` or pops one, and places `buffers` one after the other in that record.

    These buffers live in the tape's memory. The steps after a push fill them, and the steps after a pop read them.
    """

    tape: LoopTape
    buffers: list[Buffer]
    is_push: bool

    def reads(self) -> list[Access]:
        return []

    def writes(self) -> list[Access]:
        return [Access(buffer, 0, ()) for buffer in self.buffers]


# Every step has the methods `reads` and `writes`. Fusion wraps each nest in a kernel, so backends see no bare nests.
Step: TypeAlias = (
    LoopNest
    | Kernel
    | MatmulStep
    | BoundsCheckStep
    | SortStep
    | HostCall
    | WhileLoop
    | Conditional
    | BindSize
    | TapeStep
)

STEP_DATAFLOW: Dataflow[Step, Buffer] = Dataflow(
    reads=lambda step: [access.buffer for access in step.reads()],
    writes=lambda step: [access.buffer for access in step.writes()],
)


@dataclass
class Plan:
    """A program in the kernel IR: `steps` run in order, and fill the `outputs` from the `inputs`."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Step]


def bodies_of(step: Step) -> list[list[Step]]:
    """Return the lists of steps inside a loop or a conditional. Other steps have none."""
    return [step.body] if isinstance(step, WhileLoop) else step.branches if isinstance(step, Conditional) else []


def walk_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield the steps in order, with each loop or conditional followed by the steps inside it."""
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from walk_steps(body)


def buffers_of(step: Step) -> Iterator[Buffer]:
    """Yield the buffers that `step` reads or writes. A buffer may come more than once."""
    return (access.buffer for access in (*step.reads(), *step.writes()))


def own_buffers(step: Step) -> list[Buffer]:
    """Return the buffers that `step` itself uses, without those that only the steps inside it use."""
    if isinstance(step, Conditional):
        return [step.index.buffer, *step.results]
    return list(step.carry if isinstance(step, WhileLoop) else buffers_of(step))


def tape_buffers(steps: Iterable[Step]) -> set[Buffer]:
    """Return the buffers that lie in the records of tapes, at any depth of `steps`."""
    return {buffer for step in walk_steps(steps) if isinstance(step, TapeStep) for buffer in step.buffers}


def is_observable(step: Step) -> bool:
    """Return whether `step` must run even if no step reads the buffers that it writes."""
    return isinstance(step, BindSize) or any(
        isinstance(x, BoundsCheckStep | TapeStep) or (isinstance(x, HostCall) and x.op.has_effects)
        for x in walk_steps([step])
    )
