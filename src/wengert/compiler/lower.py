"""Lowers a program to steps, fusing as it goes.

Each variable is a scalar expression whose loads are strided like the variable's own axes. An elementwise op extends the
expression, a reshape or a slice changes the strides, and only what must be in memory becomes a loop nest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wengert.compiler.accumulate import accumulate
from wengert.compiler.demand import Demand
from wengert.compiler.kernels import (
    NOWHERE,
    Access,
    Buffer,
    HostCall,
    Nest,
    Plan,
    Product,
    Repeat,
    Sort,
    Step,
    Store,
    Strided,
    Verify,
    access_of,
    cost,
    dense_access,
    load,
    remap,
    restride,
    runs_of,
)
from wengert.core.dtypes import accumulation_dtype, compute_dtype, float64, int64, is_inexact, uint64
from wengert.core.ir import scalar
from wengert.core.ir.program import Atom, Equation, Literal, Program
from wengert.core.ir.scalar import Expr, literal, select, walk
from wengert.core.op import MultiOp
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType
from wengert.interpreters.control.loop import Loop
from wengert.ops.broadcasting import Broadcast, Reduction
from wengert.ops.contraction import AddProduct, Matmul
from wengert.ops.convolution import Folded, Windows
from wengert.ops.correlation import Correlate
from wengert.ops.cumulative import Cumulative
from wengert.ops.effects import Effect
from wengert.ops.extrema import ArgExtremum
from wengert.ops.gathering import Check, Gather, Scatter, ScatterAdd
from wengert.ops.ordering import ArgSort, Count
from wengert.ops.pointwise import Elementwise
from wengert.ops.routine import Routine
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.slicing import Assemble, Slice, Update, Window
from wengert.utils.source_info import SourceLocation

_DEEPEST = 48  # expression; the code generator's time grows faster than a kernel's length
_CHEAP = 10  # the cost up to which computing an element again beats storing it
_MEMORY = 3  # what a load costs beyond its instruction


class Lazy(NamedTuple):
    expr: Expr
    shape: Shape

    @property
    def access(self) -> Access | None:
        """Where it is, if it is just a view of memory."""
        return access_of(self.expr) if self.expr.opcode == "load" and not self.expr.args else None

    def moved(self, shape: Shape, move: Callable[[Access], Access]) -> Lazy:
        return Lazy(remap([self.expr], move)[0], shape)

    def broadcast(self, shape: Shape, trailing: int = 0) -> Lazy:
        """Repeated to `shape`, of which the last `trailing` axes are new."""
        if self.shape == shape:
            return self
        before = (0,) * (len(shape) - trailing - len(self.shape))
        return self.moved(shape, lambda access: access.restrided(before + access.strides + (0,) * trailing))


def lower(program: Program) -> Plan:
    inputs = [Buffer(var.type.dtype, var.type.size) for var in program.inputs]
    lowering = Lowering(
        program, [_view(buffer, var.type.shape) for buffer, var in zip(inputs, program.inputs, strict=True)]
    )
    return Plan(inputs, lowering.outputs, lowering.steps)


class Lowering:
    def __init__(self, program: Program, inputs: Sequence[Lazy], carry: Sequence[Buffer] = ()) -> None:
        """The `carry` of a loop's body may be overwritten, and is where its outputs end up."""
        program = accumulate(program, len(carry))
        self.demand = Demand(program)
        self.steps: list[Step] = []
        self.temporaries: set[Buffer] = set(carry)
        self.values: dict[Atom, Lazy] = dict(zip(program.inputs, inputs, strict=True))
        self.readers: defaultdict[Buffer, list[Atom]] = defaultdict(list)  # whose expression loads from each buffer
        for buffer, var in zip(carry, program.inputs, strict=False):
            self.readers[buffer].append(var)
        self.place: SourceLocation | None = None
        for self.position, equation in enumerate(program.equations):
            self.place = equation.location
            found = self.lower_multi(equation) if isinstance(equation.op, MultiOp) else [self.lower(equation)]
            for result, value in zip(equation.results, found, strict=True):
                is_costly = result in self.demand.repeated and _cost(value) > _CHEAP
                if is_costly or result in self.demand.stored or value.expr.depth > _DEEPEST:
                    value = self.in_memory(value)
                self.values[result] = value
                for buffer in _sources(value):
                    self.readers[buffer].append(result)
        results, self.place = [self.read(atom) for atom in program.outputs], None
        self.outputs = self.carried_on(results, carry) if carry else list(map(self.owned, results))
        for buffer, atom in zip(self.outputs, program.outputs, strict=True):
            buffer.place = buffer.place or atom.location

    def carried_on(self, results: Sequence[Lazy], carry: Sequence[Buffer]) -> list[Buffer]:
        """Every new value is complete before any old one is overwritten."""
        changed = [(old, new) for old, new in zip(carry, results, strict=True) if self.whole_temporary(new) is not old]
        self.temporaries -= set(carry)
        for old, new in [(old, self.whole_temporary(new) or self.copied(new)) for old, new in changed]:
            self.write(dense_access(old, (old.size,)), _view(new, (new.size,)))
        return list(carry)

    def read(self, atom: Atom) -> Lazy:
        if isinstance(atom, Literal) and atom not in self.values:
            shape, dtype = atom.type
            if not shape:
                return Lazy(literal(atom.value, dtype), ())
            self.values[atom] = _view(
                Buffer(dtype, atom.type.size, np.require(atom.value, requirements=("C", "A"))), shape
            )
        return self.values[atom]

    def lower(self, equation: Equation) -> Lazy:
        op, atoms, (result,) = equation
        args, shape = [self.read(atom) for atom in atoms], result.type.shape
        if not result.type.size:
            return Lazy(literal(0, result.type.dtype), shape)
        match op:
            case Elementwise():
                return Lazy(op.expression(*[x.broadcast(shape).expr for x in args]), shape)
            case Broadcast():
                return args[0].broadcast(shape)
            case Transpose():
                return args[0].moved(shape, lambda access: access.restrided(access.strides[axis] for axis in op.axes))
            case Slice():
                return args[0].moved(shape, lambda access: _windowed(access, op.window))
            case Windows():
                x = self.strided(args[0])
                return Lazy(load(x.restrided(op.strides(x.strides, shape))), shape)
            case Reshape():
                return self.reshaped(args[0], shape)
            case ArgExtremum():
                return self.reshaped(self.first_extremum(op, args[0]), shape)
            case Reduction():
                return self.reshaped(self.reduced(args[0], op.axes, op.combine), shape)
            case Matmul():
                a, b = map(self.strided, args)
                out = self.allocate(result.type)
                self.steps.append(Product(shape, args[0].shape[-1], a, b, dense_access(out, shape)))
                return _view(out, shape)
            case AddProduct():
                out, (a, b) = self.writable(atoms), map(self.strided, map(self.read, atoms[1:]))
                self.steps.append(Product(shape, args[1].shape[-1], a, b, dense_access(out, shape), adds=True))
                return _view(out, shape)
            case Folded():
                (a, b), sizes = map(self.strided, args), args[0].shape
                out, cut = self.allocate(result.type), 1 + op.rows
                rows, depth = (
                    runs_of(sizes[part], a.strides[part]) or [(1, 0)] for part in (slice(1, cut), slice(cut, None))
                )
                self.steps.append(Product(shape, args[1].shape[1], a, b, dense_access(out, shape), (rows, depth)))
                return _view(out, shape)
            case Assemble():
                return self.assembled(op, args, result.type)
            case Update():
                target = self.writable(atoms)
                self.write(_windowed(dense_access(target, shape), op.window), self.read(atoms[1]))
                return _view(target, shape)
            case Gather():
                place, shift = _indexed(self.strided(args[0]), args[0].shape, args[1:], shape)
                return Lazy(load(place, shift), shape)
            case Scatter():
                target = self.writable(atoms)
                parts, *indices = map(self.read, atoms[1:])
                place, shift = _indexed(dense_access(target, shape), shape, indices, parts.shape)
                self.write(place, parts, shift, add=isinstance(op, ScatterAdd))
                return _view(target, shape)
            case Check():
                ends = [self.reduced(args[0], range(len(shape)), way) for way in ("minimum", "maximum")]
                least, greatest = (dense_access(self.copied(self.reshaped(end, ())), ()) for end in ends)
                self.steps.append(Verify(least, greatest, op))
                return args[0]
            case Count():
                return Lazy(_position(dense_access(NOWHERE, shape).strides), shape)
            case Cumulative():
                return self.running(args[0], op.combine)
            case ArgSort():
                keys = dense_access(self.copied(Lazy(_sort_key(args[0].expr), shape), fresh=False), shape)
                spare, out = self.allocate(ArrayType((2, *shape), int64)), self.allocate(result.type)
                self.steps.append(
                    Sort(math.prod(shape[:-1]), shape[-1], keys, Access(spare, 0, ()), Access(out, 0, ()))
                )
                return _view(out, shape)
            case Correlate():
                (x, w), joint = map(self.strided, args), (*shape, args[1].shape[-1])
                sliding = x.restrided([*x.strides[:-1], *[x.strides[-1] * (n > 1) for n in joint[-2:]]])
                terms = load(sliding) * load(w.restrided([*w.strides[:-1], 0, w.strides[-1]]))
                return self.reshaped(self.reduced(Lazy(terms, joint), [len(shape)], "add"), shape)
        raise AssertionError(f"no lowering for {op.name}")

    def lower_multi(self, equation: Equation) -> list[Lazy]:
        op, atoms, results = equation
        args = [self.read(atom) for atom in atoms]
        if isinstance(op, Loop):
            carry = [self.copied(x, fresh=False) for x in args[: op.carried]]
            views = [_view(buffer, var.type.shape) for buffer, var in zip(carry, results, strict=True)]
            body = Lowering(op.body, [*views, *map(self.in_memory, args[op.carried :])], carry)
            self.steps.append(Repeat(carry, body.steps, op.rounds))
            return views
        assert isinstance(op, Routine | Effect)
        given = [Strided(self.strided(x), atom.type) for x, atom in zip(args, atoms, strict=True)]
        made = [Strided(dense_access(self.allocate(var.type), var.type.shape), var.type) for var in results]
        self.steps.append(HostCall(op, given, made))
        return [Lazy(load(access), type.shape) for access, type in made]

    # Memory

    def allocate(self, type: ArrayType) -> Buffer:
        buffer = Buffer(type.dtype, type.size, place=self.place)
        self.temporaries.add(buffer)
        return buffer

    def copied(self, x: Lazy, fresh: bool = True) -> Buffer:
        buffer = self.allocate(ArrayType(x.shape, x.expr.dtype))
        if buffer.size:
            self.steps.append(Nest(x.shape, [Store(dense_access(buffer, x.shape), x.expr)], fresh=fresh))
        return buffer

    def in_memory(self, x: Lazy) -> Lazy:
        return x if x.access else _view(self.copied(x), x.shape)

    def strided(self, x: Lazy) -> Access:
        access = self.in_memory(x).access
        assert access is not None
        return access

    def whole_temporary(self, x: Lazy) -> Buffer | None:
        access = x.access
        if access and access.buffer in self.temporaries and access.buffer.size == math.prod(x.shape):
            return access.buffer if access == dense_access(access.buffer, x.shape) else None
        return None

    def owned(self, x: Lazy) -> Buffer:
        """A buffer with the elements of `x` in order, which no other output has."""
        buffer = self.whole_temporary(x) or self.copied(x)
        self.temporaries.remove(buffer)
        return buffer

    def writable(self, atoms: Sequence[Atom]) -> Buffer:
        """A buffer with the elements of the first atom, to be overwritten. A chain of updates keeps using the same.

        Whatever has yet to read the old elements is computed first, unless that is more work than a copy.
        """
        first, last_use = atoms[0], self.demand.last_use
        x = self.read(first)
        if last_use[first] == self.position and first not in atoms[1:] and (buffer := self.whole_temporary(x)):
            live = [
                atom for atom in self.readers[buffer] if atom is not first and last_use.get(atom, 0) >= self.position
            ]
            if sum(atom.type.size for atom in live) < buffer.size:
                for atom in live:
                    self.values[atom] = _view(saved := self.copied(self.values[atom]), atom.type.shape)
                    self.readers[saved].append(atom)
                del self.readers[buffer]
                return buffer
        return self.copied(x, fresh=False)

    def write(self, place: Access, x: Lazy, shift: Expr | None = None, add: bool = False) -> None:
        if math.prod(x.shape):
            value = load(place, shift) + x.expr if add else x.expr
            self.steps.append(Nest(x.shape, [Store(place, value, shift=shift)], fresh=False))

    # Ops

    def reshaped(self, x: Lazy, shape: Shape) -> Lazy:
        if x.shape == shape:
            return x
        found = {a.strides: restride(a.strides, x.shape, shape) for a in map(access_of, walk([x.expr])) if a}
        strides = {old: new for old, new in found.items() if new is not None}
        if len(strides) < len(found):
            return _view(self.copied(x), shape)
        return x.moved(shape, lambda access: access.restrided(strides[access.strides]))

    def reduced(self, x: Lazy, axes: Sequence[int], combine: str) -> Lazy:
        """The fold, with the axes kept at size 1."""
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if not math.prod(x.shape):
            return Lazy(literal(0, x.expr.dtype), kept)
        if kept == x.shape:
            return x
        dtype, x = x.expr.dtype, Lazy(x.expr.cast(compute_dtype(x.expr.dtype)), x.shape)
        out = self.allocate(ArrayType(kept, x.expr.dtype))
        reduced = frozenset(axis for axis in axes if x.shape[axis] > 1)
        self.steps.append(Nest(x.shape, [Store(dense_access(out, kept), x.expr, combine)], reduced))
        return Lazy(_view(out, kept).expr.cast(dtype), kept)

    def running(self, x: Lazy, combine: str) -> Lazy:
        """Each element along the last axis, combined with those before it."""
        dtype, (*rows, n) = x.expr.dtype, x.shape
        out = self.copied(Lazy(x.expr.cast(accumulation_dtype(dtype)), x.shape), fresh=False)
        before = Access(out, 0, (*dense_access(out, x.shape).strides[:-1], 0))
        here, step = before._replace(offset=1), _position((*[0] * len(rows), int(n > 2)))
        self.write(here, Lazy(scalar.call(combine, load(before, step), load(here, step)), (*rows, n - 1)), step)
        return Lazy(_view(out, x.shape).expr.cast(dtype), x.shape)

    def first_extremum(self, op: ArgExtremum, x: Lazy) -> Lazy:
        x, (axis,) = self.in_memory(x), op.axes  # both passes must see the very same numbers
        best = self.reduced(x, op.axes, op.combine).broadcast(x.shape)
        position = _position(tuple(int(n == axis and size > 1) for n, size in enumerate(x.shape)))
        found = select(scalar.equal(x.expr, best.expr) | scalar.isnan(x.expr), position, x.shape[axis])
        return self.reduced(Lazy(found, x.shape), op.axes, "minimum")

    def assembled(self, op: Assemble, parts: Sequence[Lazy], type: ArrayType) -> Lazy:
        out = self.allocate(type) if op.tiles else self.copied(Lazy(literal(0, type.dtype), op.shape), fresh=False)
        for window, part in zip(op.windows, parts, strict=True):
            self.write(_windowed(dense_access(out, op.shape), window), part, add=not op.tiles)
        return _view(out, op.shape)


def _view(buffer: Buffer, shape: Shape) -> Lazy:
    return Lazy(load(dense_access(buffer, shape)), shape)


def _position(strides: tuple[int, ...]) -> Expr:
    return Expr("position", (), int64, Access(NOWHERE, 0, strides))


def _sort_key(x: Expr) -> Expr:
    """An int64 that is ordered as `x` is, with the zeros equal and NaN last."""
    if x.dtype == uint64:
        return x.cast(int64) ^ -(2**63)
    if not is_inexact(x.dtype):
        return x.cast(int64)
    bits = (x.cast(float64) + 0).bitcast(int64)
    return select(scalar.isnan(x), 2**63 - 1, select(bits < 0, bits ^ (2**63 - 1), bits))


def _sources(x: Lazy) -> set[Buffer]:
    return {access.buffer for access in map(access_of, walk([x.expr])) if access}


def _cost(x: Lazy) -> int:
    nodes, size = walk([x.expr]), math.prod(x.shape)
    streams = [a for a in map(access_of, nodes) if a and a.buffer.size >= size]
    return cost(nodes) + _MEMORY * len(streams)


def _windowed(access: Access, window: Window) -> Access:
    pairs = list(zip(window, access.strides, strict=True))
    offset = sum(stride * (run if isinstance(run, int) else run.start) for run, stride in pairs)
    strides = tuple(stride * run.step if len(run) > 1 else 0 for run, stride in pairs if isinstance(run, range))
    return Access(access.buffer, access.offset + offset, strides)


def _indexed(x: Access, sizes: Shape, indices: Sequence[Lazy], shape: Shape) -> tuple[Access, Expr]:
    """The access and the shift with which loops over `shape` reach the elements of `x` that `indices` pick."""
    rest = x.strides[len(indices) :]
    positions = [index.broadcast(shape, trailing=len(rest)).expr for index in indices]
    first, *others = [
        select(i < 0, i + size, i) * step for i, size, step in zip(positions, sizes, x.strides, strict=False)
    ]
    return x.restrided((0,) * (len(shape) - len(rest)) + rest), sum(others, first)
