"""Emits the body of a loop nest: its expressions, loads and stores, vectorized along the innermost loop.

Every value is a vector. A value that is *uniform*, which means equal in all SIMD lanes, is computed with a single
lane and broadcast where it is needed. The `dynamic_offset` of a gather or scatter is a vector of element counts, which
are computed at run time and added to the positions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import cast

from wengert.backends.cpu import instructions, scalar_math
from wengert.backends.cpu.builder import CACHE_LINE_BYTES, INT, Function, Operand, Register, StackSlot, vector
from wengert.backends.cpu.instructions import memory_type, operate, register_type
from wengert.backends.cpu.mathlib import POLYNOMIALS
from wengert.compiler.kernels import Access, LoopNest, access_of
from wengert.core.ir.scalar import Expr, rewrite, select, walk
from wengert.core.sizes.numbers import Size

BaseAddress = Callable[[Access], Register]  # Returns the address of an access's element when all counters are 0.
SizeOperands = Mapping[int, Register]  # The register that holds each symbolic size.
# The stores that bypass the cache. A store that maps to a bit mask does so only where `address & mask` is 0.
StreamedWrites = Mapping[Access, Register | None]

_BRANCHING_OPCODES = ("branch", "fast_path")  # `mathlib` describes these opcodes.
_MIN_STREAMING_STORE_BYTES = 16  # The size of the narrowest vector that a streaming store can write.


class LoopBodyEmitter:
    """Emits one iteration of `nest`, at the current values of the loop counters.

    Attributes:
        counters: The counter of each open loop, by axis. The caller updates this dict as it opens and closes loops.
        streamed: The stores that bypass the cache.
        active_lanes: In the last iterations of a loop with a symbolic extent, the number of SIMD lanes that have an
            element, which is at least 1. The other lanes must not touch memory. The caller sets this attribute.
        row_addresses: While the innermost loop is emitted, the addresses that accesses have when its counter is 0. The
            caller sets this attribute.
        stores: The stores of the nest, with the elementary functions expanded into polynomials.
        nodes: The nodes that every iteration evaluates, each after its operands.
        vector_axis: The innermost loop, or None if the caller has already supplied a counter for every axis.
        uniform: The nodes that are equal in all lanes.
        invariant: The uniform nodes that no store of the nest can change, which can be hoisted out of the innermost
            loop.
    """

    def __init__(
        self,
        f: Function,
        nest: LoopNest,
        is_scalar: bool,
        base_address: BaseAddress,
        counters: dict[int, Register],
        streamed: StreamedWrites,
        sizes: SizeOperands,
        is_inline: bool,
    ) -> None:
        self.sizes = sizes
        self.active_lanes: Register | None = None
        self.row_addresses: dict[Access, Register] = {}
        self.f = f
        self.base_address = base_address
        self.counters = counters
        self.streamed = streamed
        roots = rewrite(nest.roots(), scalar_math.expand) if is_scalar and is_inline else nest.roots()
        roots = rewrite(roots, _expand_elementary_function)
        if not is_scalar:
            roots = rewrite(roots, _remove_branch)
        self.stores = nest.with_roots(roots)
        self.nodes = walk(roots, _unconditional_operands)
        self.vector_axis = max((axis for axis in range(len(nest.shape)) if axis not in counters), default=None)

        self.uniform: set[Expr] = set()
        self.invariant: set[Expr] = set()
        written = {access.buffer for access in nest.writes()}
        for node in walk(roots):
            access = access_of(node)
            differs_between_lanes = access is not None and self._lane_stride(access) != 0
            reads_written_buffer = access is not None and access.buffer in written
            if self.uniform.issuperset(node.args) and not differs_between_lanes:
                self.uniform.add(node)
                if self.invariant.issuperset(node.args) and not reads_written_buffer:
                    self.invariant.add(node)

    def operand(self, size: int) -> Operand:
        """Return an extent, an offset or a stride, which may be symbolic, as an operand."""
        return self.sizes[size] if type(size) is Size else size

    # Expressions

    def broadcast(self, x: Register, vector_width: int) -> Register:
        """Return `x` with `vector_width` SIMD lanes. `x` has either that many lanes or a single lane."""
        return x if x.vector_width == vector_width else self.f.splat(x, vector_width)

    def evaluate(self, nodes: Sequence[Expr], vector_width: int, values: dict[Expr, Register]) -> dict[Expr, Register]:
        """Emit the `nodes` that are not yet in `values`, add their registers to `values`, and return that dict."""
        for node in nodes:
            if node in values:
                continue
            if node.opcode in _BRANCHING_OPCODES:
                values[node] = self._emit_branch(node, values)
            else:
                args = [values[arg] for arg in node.args]
                values[node] = self._emit_node(node, 1 if node in self.uniform else vector_width, args)
        return values

    def _emit_branch(self, node: Expr, values: dict[Expr, Register]) -> Register:
        condition, if_true, if_false = node.args

        def emit_side(root: Expr) -> Register:
            # Registers that are defined in a branch are not valid outside it, so they go into a copy of `values`.
            return self.evaluate(walk([root], _unconditional_operands), 1, dict(values))[root]

        return self.f.if_else(values[condition], lambda: emit_side(if_true), lambda: emit_side(if_false))

    def _emit_node(self, node: Expr, vector_width: int, args: list[Register]) -> Register:
        f, dtype = self.f, node.dtype
        if (number := node.number) is not None:
            return instructions.constant(f, number, dtype, 1)
        if (access := access_of(node)) is not None:
            if node.opcode == "load":
                return self._load(access, vector_width, args[0] if args else None)
            # A `position` node reads no memory. Its value is the element index that its access computes.
            first_position = f.splat(self._loop_offset(access) + self.operand(access.offset), vector_width)
            stride = self.operand(self._lane_stride(access))
            if isinstance(stride, int):
                return first_position + f.integer_vector(INT, [stride * lane for lane in range(vector_width)])
            return first_position + f.splat(stride, vector_width) * f.integer_vector(INT, range(vector_width))
        args = [self.broadcast(arg, vector_width) for arg in args]
        match node.opcode:
            case "cast":
                return instructions.cast(f, args[0], node.args[0].dtype, dtype)
            case "bitcast":
                return args[0].convert("bitcast", vector(register_type(dtype), vector_width))
            case "lookup":
                return instructions.lookup(f, cast("tuple[float, ...]", node.detail), args[0])
            case "complex_library":
                name, part = cast("tuple[str, int]", node.detail)
                return instructions.complex_call(f, name, part, args)
            case "library_fallback":
                needs_fallback, *operands, approximation = args
                result = StackSlot(f, approximation)
                in_any_lane = needs_fallback.convert("bitcast", f"i{vector_width}").not_equals(0)
                with f.when(in_any_lane, unlikely=True):
                    fallback = instructions.library_call(f, str(node.detail), operands)
                    result.set(f.select(needs_fallback, fallback, approximation))
                return result.get()
        return operate(f, node.opcode, node.args[-1].dtype, args)

    # Memory

    def _lane_stride(self, access: Access) -> int:
        """Return the distance, in elements, between the elements of neighboring lanes."""
        return 0 if self.vector_axis is None else access.strides[self.vector_axis]

    def _loop_offset(self, access: Access) -> Register:
        """Return the sum of each open loop's counter times its stride."""
        strides = access.strides
        terms = [counter * self.operand(strides[axis]) for axis, counter in self.counters.items() if strides[axis]]
        return sum(terms[1:], terms[0]) if terms else self.f.value(0)

    def address(self, access: Access, dynamic_offset: Register | None) -> Register:
        """Return the address of the first lane's element. It includes `dynamic_offset` only if that is uniform."""
        if access in self.row_addresses and self.vector_axis is not None:
            start, stride = self.row_addresses[access], self._lane_stride(access)
            offset = self.counters[self.vector_axis] * self.operand(stride)
        else:
            offset = self._loop_offset(access)
            start = self.base_address(access)
        if dynamic_offset is not None and dynamic_offset.vector_width == 1:
            offset = offset + dynamic_offset
        return start + offset * access.buffer.dtype.itemsize

    def _lane_address(self, first_address: Register, access: Access, lane: int) -> Register:
        stride = self.f.value(self.operand(self._lane_stride(access)))
        return first_address + stride * (lane * access.buffer.dtype.itemsize) if lane else first_address

    def _load(self, access: Access, vector_width: int, dynamic_offset: Register | None) -> Register:
        f, dtype = self.f, access.buffer.dtype
        type = vector(memory_type(dtype), vector_width)
        stride = self._lane_stride(access)
        first_address = self.address(access, dynamic_offset)
        lane_offsets = dynamic_offset if dynamic_offset is not None and dynamic_offset.vector_width > 1 else None
        is_partial = self.active_lanes is not None and vector_width > 1
        if vector_width == 1 or (stride == 1 and lane_offsets is None and not is_partial):
            value = first_address.load(type)
        elif stride == 1 and lane_offsets is None and self.active_lanes is not None:
            value = instructions.masked_load(f, first_address, f.constant(type, "zeroinitializer"), self.active_lanes)
        elif stride == -1 and lane_offsets is None and not is_partial:
            last_address = first_address + (1 - vector_width) * dtype.itemsize
            value = f.shuffle(last_address.load(type), None, range(vector_width)[::-1])
        else:
            value = f.constant(type, "poison")
            addresses: list[Register] = []
            for lane in range(vector_width):
                address = self._lane_address(first_address, access, lane)
                if lane_offsets is not None:
                    address = address + f.extract_lane(lane_offsets, lane) * dtype.itemsize
                if lane and self.active_lanes is not None:  # A lane past the end reads the first lane's element.
                    address = f.select(self.active_lanes > lane, address, addresses[0])
                addresses.append(address)
                value = f.insert_lane(value, lane, address.load(value.element_type))
        if dtype.kind == "b":
            return value.apply("icmp ne", f.constant(type, "zeroinitializer"), vector("i1", vector_width))
        return value

    def store(self, access: Access, value: Register, dynamic_offset: Register | None) -> None:
        f, dtype, active_lanes = self.f, access.buffer.dtype, self.active_lanes
        stride = self._lane_stride(access)
        first_address = self.address(access, dynamic_offset)
        if dtype.kind == "b":
            value = value.convert("zext", vector("i8", value.vector_width))
        vector_bytes, address_mask = value.vector_width * dtype.itemsize, self.streamed.get(access)
        if stride == 1 and active_lanes is not None:
            instructions.masked_store(f, first_address, value, active_lanes)
        elif address_mask is not None and vector_bytes % CACHE_LINE_BYTES == 0:
            streams = (first_address.convert("ptrtoint", INT) & address_mask).equals(0)
            f.branch(streams, lambda: first_address.stream(value), lambda: first_address.store(value))
        elif address_mask is None and access in self.streamed and vector_bytes % _MIN_STREAMING_STORE_BYTES == 0:
            first_address.stream(value)
        elif stride == 1:
            first_address.store(value)
        else:
            for lane in range(value.vector_width):
                with f.when(active_lanes > lane) if lane and active_lanes is not None else nullcontext():
                    self._lane_address(first_address, access, lane).store(f.extract_lane(value, lane))


def _expand_elementary_function(node: Expr) -> Expr:
    return POLYNOMIALS[node.opcode](*node.args) if node.opcode in POLYNOMIALS else node


def _remove_branch(node: Expr) -> Expr:
    """Replace a branching node with an equivalent for vector code, whose lanes cannot take different branches."""
    if node.opcode == "fast_path":
        return node.args[2]  # The general case.
    return select(*node.args) if node.opcode == "branch" else node


def _unconditional_operands(node: Expr) -> Sequence[Expr]:
    """Return the operands that are always evaluated, which for a branching node is only its condition."""
    return node.args[:1] if node.opcode in _BRANCHING_OPCODES else node.args
