"""Emits one step of a nest's loops: its expressions, loads and stores, on vectors along the last loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from wengert.backends.cpu import instructions
from wengert.backends.cpu.builder import INT, Function, Register, Variable, vector
from wengert.backends.cpu.instructions import in_memory, operate
from wengert.backends.cpu.mathlib import POLYNOMIALS
from wengert.compiler.kernels import Access, LoopNest, access_of
from wengert.core.ir.scalar import Expr, rewrite, select, walk

_BRANCHES = ("either", "shortcut")


class Body:
    """`counters` has the present value of each loop that is open. The `streamed` results skip the cache."""

    def __init__(
        self,
        f: Function,
        nest: LoopNest,
        is_scalar: bool,
        base: Callable[[Access], Register],
        counters: dict[int, Register],
        streamed: Sequence[Access],
    ) -> None:
        self.f, self.base, self.counters, self.streamed = f, base, counters, streamed
        roots = rewrite(nest.roots(), _expanded)
        roots = roots if is_scalar else rewrite(roots, _without_branches)
        self.stores, self.nodes = nest.with_roots(roots), walk(roots, _always_needed)
        self.last = max((axis for axis in range(len(nest.shape)) if axis not in counters), default=None)
        self.uniform: set[Expr] = set()  # the nodes that are the same in every lane
        self.steady: set[Expr] = set()  # those of them that no store of this nest can change
        written = {access.buffer for access in nest.writes()}
        for node in walk(roots):
            if self.uniform.issuperset(node.args) and not ((access := access_of(node)) and self.stride(access)):
                self.uniform.add(node)
                if self.steady.issuperset(node.args) and not (access and access.buffer in written):
                    self.steady.add(node)

    def stride(self, access: Access) -> int:
        return 0 if self.last is None else access.strides[self.last]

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
        if access in self.streamed and (value.lanes * dtype.itemsize) % 16 == 0:  # no narrower store can skip the cache
            first.stream(value)
        elif stride == 1:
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
