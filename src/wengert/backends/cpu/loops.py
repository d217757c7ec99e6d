"""Renders a kernel as an LLVM function `i64 (ptr arguments, i64 task, i64 thread)`.

The last loop of each nest runs on vectors. What is left over at its end runs once more, on a shorter vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import cast

import numpy as np

from wengert.backends.cpu import instructions, schedule
from wengert.backends.cpu.builder import INT, POINTER, Function, Operand, Register, Variable, vector
from wengert.backends.cpu.instructions import in_memory, operate
from wengert.backends.cpu.machine import Target
from wengert.backends.cpu.mathlib import POLYNOMIALS
from wengert.compiler.kernels import Access, Buffer, Kernel, Nest, Repeat, Store, access_of, buffers
from wengert.core.dtypes import DType, Scalar, float32, float64
from wengert.core.scalar import Expr, rewrite, select, walk

_TIGHT_KERNELS = 64
_FEW = 8  # elements
_BRANCHES = ("either", "shortcut")
Pointer = tuple[Buffer, int]  # a buffer and an offset in elements


def pointers(kernel: Kernel) -> list[Pointer]:
    """The kernel's arguments. Offsets are not in the code, so kernels on different slices can share it."""
    return list(dict.fromkeys((access.buffer, access.offset) for access in (*kernel.writes(), *kernel.reads())))


def identity(kernel: Kernel) -> Hashable:
    """Equal for kernels that render to the same code."""
    places: dict[Hashable, int] = {pointer: n for n, pointer in enumerate(pointers(kernel))}
    local = {buffer: (n, size) for n, (buffer, size) in enumerate(kernel.locals.items())}

    def describe(access: Access) -> Hashable:
        place = places.get((access.buffer, access.offset), (local.get(access.buffer), access.offset))
        return place, access.strides

    key: list[Hashable] = []
    for nest in kernel.nests:
        numbers: dict[Expr | None, int] = {None: -1}
        for node in nest.nodes():
            numbers[node], access = len(numbers), access_of(node)
            key.append(
                (node.opcode, node.dtype, describe(access) if access else node.detail, *map(numbers.get, node.args))
            )
        key += [(describe(x.access), numbers[x.value], x.combine, numbers[x.shift]) for x in nest.stores]
        key.append((nest.shape, nest.reduced))
    return tuple(key)


def render(kernel: Kernel, name: str, target: Target) -> tuple[Function, int]:
    """The function, and the number of tasks that make up the kernel."""
    f = Function(name, INT, [POINTER, INT, INT])
    arguments, task, _ = f.parameters
    bases = {pointer: (arguments + 8 * n).load(POINTER) for n, pointer in enumerate(pointers(kernel))}
    if _is_copy(kernel):  # as before an indexed write, which then costs little where it is made in place
        target_base, source_base = bases.values()
        with f.when(target_base.equals(source_base)):
            f.give(0)
    bounds: dict[int, tuple[Operand, Operand]] = {}
    if (split := schedule.split(kernel, target)) is not None:
        start = task * split.chunk
        bounds[split.axis] = start, f.least(start + split.chunk, kernel.nests[0].shape[split.axis])
    _emit(f, kernel, target, lambda access: bases[access.buffer, access.offset], bounds)
    f.give(0)
    return f, 1 if split is None else split.tasks


def _is_copy(kernel: Kernel) -> bool:
    (access, value, combine, shift), *others = [store for nest in kernel.nests for store in nest.stores]
    source = access_of(value) if value.opcode == "load" and not value.args else None
    is_plain = not others and combine is None and shift is None and len(pointers(kernel)) == 2
    return is_plain and source is not None and source.strides == access.strides


def is_tight(loop: Repeat, target: Target) -> bool:
    """Whether the loop's body is a few small kernels, which cost less than going through the table would."""
    is_small = all(isinstance(step, Kernel) and schedule.split(step, target) is None for step in loop.body)
    return is_small and len(loop.body) <= _TIGHT_KERNELS


def loop_buffers(loop: Repeat) -> list[Buffer]:
    return list(dict.fromkeys(buffers(loop)))


def render_tight(loop: Repeat, name: str, target: Target) -> Function:
    """Runs the loop, but for at most as many rounds as its last argument says. Small arrays stay in registers."""
    f, used = Function(name, INT, [POINTER, INT, INT]), loop_buffers(loop)
    homes = {buffer: (f.parameters[0] + 8 * n).load(POINTER) for n, buffer in enumerate(used)}
    small = {buffer: vector(in_memory(buffer.dtype), buffer.size) for buffer in used if 0 < buffer.size <= _FEW}
    places = homes | {buffer: f.reserve(type) for buffer, type in small.items()}
    for buffer, type in small.items():
        places[buffer].store(homes[buffer].load(type))
    rounds = Variable(f, (f.parameters[0] + 8 * len(used)).load())
    with f.forever() as leave:
        for kernel in loop.body:
            assert isinstance(kernel, Kernel)
            _emit(f, kernel, target, lambda x: places[x.buffer] + x.offset * x.buffer.dtype.itemsize, {})
        rounds.set(rounds.get() - 1)
        with f.when(rounds.get().equals(0) | places[loop.carry[0]].load("i8").equals(0)):
            leave()
    for buffer in loop.carry:
        if buffer in small:
            homes[buffer].store(places[buffer].load(small[buffer]))
    f.give(0)
    return f


def _emit(
    f: Function,
    kernel: Kernel,
    target: Target,
    outside: Callable[[Access], Register],
    bounds: dict[int, tuple[Operand, Operand]],
) -> None:
    rooms = {buffer: f.reserve(f"[{size * buffer.dtype.itemsize} x i8]") for buffer, size in kernel.locals.items()}
    first = kernel.nests[0]

    def base(access: Access) -> Register:
        if access.buffer in rooms:
            return rooms[access.buffer] + access.offset * access.buffer.dtype.itemsize
        return outside(access)

    def within_row(access: Access) -> Access:
        return access.restrided((0, *access.strides[1:])) if access.buffer in rooms else access

    if len(kernel.nests) == 1:
        Loops(f, first, schedule.lanes(first, target), base, bounds, {}).run()
        return
    with f.loop(*bounds.get(0, (0, first.shape[0]))) as row:
        busiest, wanted = schedule.ahead(kernel)
        for nest in kernel.nests:
            lanes = schedule.lanes(nest, target) if len(nest.shape) > 1 else 1
            loops = Loops(f, nest.moved(nest.shape, nest.reduced, within_row), lanes, base, {}, {0: row})
            loops.run(wanted if nest is busiest else ())


class Loops:
    """Emits one nest: its free loops outside, and inside them its reduced loops with their running totals."""

    def __init__(
        self,
        f: Function,
        nest: Nest,
        lanes: int,
        base: Callable[[Access], Register],
        bounds: dict[int, tuple[Operand, Operand]],
        counters: dict[int, Register],
    ) -> None:
        self.f, self.nest, self.lanes, self.base, self.bounds, self.counters = f, nest, lanes, base, bounds, counters
        roots = rewrite(nest.roots(), _expanded)
        roots = roots if lanes == 1 else rewrite(roots, _without_branches)
        self.stores, self.nodes = nest.with_roots(roots), walk(roots, _always_needed)
        self.axes = [axis for axis in range(len(nest.shape)) if axis not in counters]
        self.last = self.axes[-1] if self.axes else None
        self.uniform: set[Expr] = set()  # the nodes that are the same in every lane
        self.steady: set[Expr] = set()  # those of them that no store of this nest can change
        written = {access.buffer for access in nest.writes()}
        for node in walk(roots):
            if self.uniform.issuperset(node.args) and not ((access := access_of(node)) and self.stride(access)):
                self.uniform.add(node)
                if self.steady.issuperset(node.args) and not (access and access.buffer in written):
                    self.steady.add(node)
        self.folds = [(store, _total_dtype(store)) for store in self.stores if store.combine]
        self.hoisted: dict[Expr, Register] = {}

    def stride(self, access: Access) -> int:
        return 0 if self.last is None else access.strides[self.last]

    def run(self, ahead: Sequence[tuple[Access, int]] = ()) -> None:
        """Along the way it fetches into the cache what lies so many bytes beyond each access `ahead`."""
        self.ahead = ahead
        free = [axis for axis in self.axes if axis not in self.nest.reduced]
        if self.last in free and schedule.sums_by_rows(self.nest, self.lanes):
            self.loop(free[:-1], 1, self.reduce_by_rows)
        else:
            self.loop(free, 1, self.reduce)

    def loop(self, axes: Sequence[int], lanes: int, body: Callable[[int], None]) -> None:
        """Emit `body` inside the loops `axes`. It is told how many lanes it has."""
        if not axes:
            body(lanes)
            return
        f, axis, extent = self.f, axes[0], self.nest.shape[axes[0]]
        start, stop = self.bounds.get(axis, (0, extent))
        step = self.lanes if axis == self.last else 1
        if axis == self.last and (axis in self.nest.reduced or not self.nest.reduced):
            self.hoisted = self.evaluate([node for node in self.nodes if node in self.steady], 1, {})
        even = extent - extent % step
        if even:
            with f.loop(start, stop if even == extent else f.least(stop, even), step) as self.counters[axis]:
                self.loop(axes[1:], step if axis == self.last else lanes, body)
        if even < extent:
            with f.when(f.value(stop).equals(extent)):
                self.counters[axis] = f.value(even)
                self.loop(axes[1:], extent - even, body)
        self.counters.pop(axis)

    def reduce(self, lanes: int) -> None:
        across = self.last in self.nest.reduced
        totals = [Variable(self.f, start) for start in self.neutrals(self.lanes if across else lanes)]
        self.loop([axis for axis in self.axes if axis in self.nest.reduced], lanes, partial(self.step, totals))
        self.finish([total.get() for total in totals], across)

    def reduce_by_rows(self, _: int) -> None:
        """Keeps the totals of a block of columns on the stack, and adds a few rows at a time, which lie in order."""
        f, last, outer_bounds = self.f, self.axes[-1], self.bounds
        *others, inner = [axis for axis in self.axes if axis in self.nest.reduced]
        rooms = [f.reserve(f"[{schedule.COLUMNS * dtype.itemsize} x i8]") for _, dtype in self.folds]
        start, stop = outer_bounds.get(last, (0, self.nest.shape[last]))

        def places() -> list[Register]:
            return [
                room + (self.counters[last] - left) * x.itemsize for room, (_, x) in zip(rooms, self.folds, strict=True)
            ]

        def keep(values: Sequence[Register]) -> None:
            for place, value in zip(places(), values, strict=True):
                place.store(value)

        def kept(lanes: int) -> list[Register]:
            return [place.load(like.type) for place, like in zip(places(), self.neutrals(lanes), strict=True)]

        def add_rows(lanes: int) -> None:
            totals = [Variable(f, value) for value in kept(lanes)]
            self.loop([inner], lanes, partial(self.step, totals))
            keep([total.get() for total in totals])

        def all_rows(_: int) -> None:
            with f.loop(0, self.nest.shape[inner], schedule.ROWS) as top:
                self.bounds[inner] = top, f.least(top + schedule.ROWS, self.nest.shape[inner])
                self.loop([last], 1, add_rows)

        with f.loop(start, stop, schedule.COLUMNS) as left:
            self.bounds = outer_bounds | {last: (left, f.least(left + schedule.COLUMNS, stop))}
            self.loop([last], 1, lambda lanes: keep(self.neutrals(lanes)))
            self.loop(others, 1, all_rows)
            self.loop([last], 1, lambda lanes: self.finish(kept(lanes), across=False))
        self.bounds = outer_bounds

    def neutrals(self, lanes: int) -> list[Register]:
        return [instructions.constant(self.f, _neutral(store, dtype), dtype, lanes) for store, dtype in self.folds]

    def step(self, totals: Sequence[Variable], lanes: int) -> None:
        f, values = self.f, self.evaluate(self.nodes, lanes, dict(self.hoisted))
        for access, distance in self.ahead:
            for line in range(0, lanes * access.buffer.dtype.itemsize, 64):
                f.prefetch(self.address(access, None) + (distance + line))
        for store in self.stores:
            if store.combine is None:
                shift = None if store.shift is None else values[store.shift]
                self.store(store.access, self.spread(values[store.value], lanes), shift)
        for (store, dtype), padding, total in zip(self.folds, self.neutrals(lanes), totals, strict=True):
            term = instructions.cast(f, self.spread(values[store.value], lanes), store.value.dtype, dtype)
            if lanes < (before := total.get()).lanes:
                term = f.shuffle(term, padding, [min(lane, lanes) for lane in range(before.lanes)])
            total.set(operate(f, str(store.combine), dtype, [before, term]))

    def finish(self, totals: Sequence[Register], across: bool) -> None:
        f = self.f
        for (store, dtype), value in zip(self.folds, totals, strict=True):
            while across and (half := value.lanes // 2):
                halves = [f.shuffle(value, None, range(at, at + half)) for at in (0, half)]
                value = operate(f, str(store.combine), dtype, halves)
            self.store(store.access, instructions.cast(f, value, dtype, store.value.dtype), None)

    # Expressions

    def spread(self, x: Register, lanes: int) -> Register:
        if x.lanes == lanes:
            return x
        if x.name.startswith("splat"):
            return self.f.constant(vector(x.element, lanes), x.name)
        return self.f.shuffle(x, None, [0] * lanes)

    def evaluate(self, nodes: Sequence[Expr], lanes: int, values: dict[Expr, Register]) -> dict[Expr, Register]:
        for node in nodes:
            if node in values:
                continue
            if node.opcode in _BRANCHES:
                values[node] = self.branch(node, values)
            else:
                values[node] = self.compute(node, 1 if node in self.uniform else lanes, [values[x] for x in node.args])
        return values

    def branch(self, node: Expr, values: dict[Expr, Register]) -> Register:
        condition, if_true, if_false = node.args

        def side(x: Expr) -> Register:
            return self.evaluate(walk([x], _always_needed), 1, dict(values))[x]

        return self.f.choose(self.f.lane(values[condition], 0), lambda: side(if_true), lambda: side(if_false))

    def compute(self, node: Expr, lanes: int, args: list[Register]) -> Register:
        f, dtype = self.f, node.dtype
        if (number := node.number) is not None:
            return instructions.constant(f, number, dtype, 1)
        if (access := access_of(node)) is not None:
            if node.opcode == "load":
                return self.load(access, lanes, args[0] if args else None)
            return f.splat(self.position(access) + access.offset, lanes) + self.ramp(self.stride(access), lanes)
        args = [self.spread(arg, lanes) for arg in args]
        match node.opcode:
            case "cast":
                return instructions.cast(f, args[0], node.args[0].dtype, dtype)
            case "bitcast":
                return args[0].convert("bitcast", vector(instructions.element(dtype), lanes))
            case "complex_library":
                name, part = cast("tuple[str, int]", node.detail)
                return instructions.complex_call(f, name, part, args)
            case "rarely":
                condition, x, usual = args
                result = Variable(f, usual)
                with f.when(condition.convert("bitcast", f"i{lanes}").differs(0), is_rare=True):
                    result.set(f.select(condition, instructions.library_call(f, str(node.detail), [x]), usual))
                return result.get()
        return operate(f, node.opcode, node.args[-1].dtype, args)

    # Memory

    def position(self, access: Access) -> Register:
        terms = [counter * access.strides[axis] for axis, counter in self.counters.items() if access.strides[axis]]
        return sum(terms[1:], terms[0]) if terms else self.f.value(0)

    def ramp(self, stride: int, lanes: int) -> Register:
        return self.f.constant(vector(INT, lanes), f"<{', '.join(f'i64 {stride * lane}' for lane in range(lanes))}>")

    def address(self, access: Access, shift: Register | None) -> Register:
        """Of the first lane. A shift that differs by lane is left out."""
        position = self.position(access)
        if shift is not None and shift.lanes == 1:
            position = position + self.f.lane(shift, 0)
        return self.base(access) + position * access.buffer.dtype.itemsize

    def load(self, access: Access, lanes: int, shift: Register | None) -> Register:
        f, dtype, stride = self.f, access.buffer.dtype, self.stride(access)
        type, size, first = vector(in_memory(dtype), lanes), dtype.itemsize, self.address(access, shift)
        varies = shift is not None and shift.lanes > 1
        if lanes == 1 or (stride == 1 and not varies):
            value = first.load(type)
        elif stride == -1 and not varies:
            value = f.shuffle((first + (1 - lanes) * size).load(type), None, range(lanes)[::-1])
        else:
            value = f.constant(type, "poison")
            for lane in range(lanes):
                place = first + lane * stride * size
                place = place + f.lane(shift, lane) * size if shift is not None and varies else place
                value = f.with_lane(value, lane, place.load(value.element))
        if dtype.kind == "b":
            return value.apply("icmp ne", f.constant(type, "zeroinitializer"), vector("i1", lanes))
        return value

    def store(self, access: Access, value: Register, shift: Register | None) -> None:
        f, dtype, stride, first = self.f, access.buffer.dtype, self.stride(access), self.address(access, shift)
        if dtype.kind == "b":
            value = value.convert("zext", vector("i8", value.lanes))
        if stride == 1:
            first.store(value)
        else:
            for lane in range(value.lanes):
                (first + lane * stride * dtype.itemsize).store(f.lane(value, lane))


def _expanded(node: Expr) -> Expr:
    return POLYNOMIALS[node.opcode](*node.args) if node.opcode in POLYNOMIALS else node


def _without_branches(node: Expr) -> Expr:
    return node.args[2] if node.opcode == "shortcut" else select(*node.args) if node.opcode == "either" else node


def _always_needed(node: Expr) -> Sequence[Expr]:
    return node.args[:1] if node.opcode in _BRANCHES else node.args


def _total_dtype(store: Store) -> DType:
    """A long sum would lose its later terms in float32."""
    return float64 if store.combine == "add" and store.value.dtype == float32 else store.value.dtype


def _neutral(store: Store, dtype: DType) -> Scalar:
    if store.combine == "add":
        return 0
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return int(limits.min if store.combine == "maximum" else limits.max)
    if dtype.kind == "b":
        return store.combine == "minimum"
    return -math.inf if store.combine == "maximum" else math.inf
