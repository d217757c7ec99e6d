"""Renders a kernel of the kernel IR as an LLVM function, or into the function of a loop or a conditional."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext

from wengert.backends.cpu import schedule
from wengert.backends.cpu.builder import (
    CACHE_LINE_BYTES,
    POINTER,
    Function,
    Register,
    kernel_function,
)
from wengert.backends.cpu.loop_body import BaseAddress, SizeOperands, StreamedWrites
from wengert.backends.cpu.loops import Bounds, LoopNestEmitter
from wengert.backends.cpu.toolchain import Target
from wengert.compiler.kernels import Access, Buffer, Kernel, LoopNest, access_of
from wengert.core.ir.scalar import Expr
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import Size, estimate

Pointer = tuple[Buffer, int]  # A buffer, and an offset into it in elements.


def pointer_arguments(kernel: Kernel) -> list[Pointer]:
    """Return the first arguments of the kernel's function. The `integer_arguments` follow them.

    Offsets are part of the arguments and not of the code, so kernels that work on different slices can share code.
    """
    return list(dict.fromkeys((access.buffer, access.offset) for access in (*kernel.writes(), *kernel.reads())))


def integer_arguments(kernel: Kernel, split: schedule.TaskSplit | None) -> list[int]:
    """Return the kernel's symbolic sizes, followed by `split.axis` and `split.chunk` if the split is symbolic."""
    has_symbolic_split = split is not None and type(split.tasks) is Size
    return [*schedule.kernel_sizes(kernel), *(split[:2] if split and has_symbolic_split else ())]


def cache_key(kernel: Kernel) -> Hashable:
    """Return a key that is equal for kernels that render to the same code."""
    argument_numbers: dict[Hashable, int] = {pointer: n for n, pointer in enumerate(pointer_arguments(kernel))}
    local_keys = {buffer: (n, size) for n, (buffer, size) in enumerate(kernel.locals.items())}
    # The code depends on a symbolic size only through the size's estimate.
    size_keys: dict[int, Hashable] = {size: (n, estimate(size)) for n, size in enumerate(schedule.kernel_sizes(kernel))}

    def sizes_key(sizes: Sequence[int]) -> Hashable:
        return tuple([size_keys.get(size, size) for size in sizes]) if size_keys else sizes

    def access_key(access: Access) -> Hashable:
        local_key = (local_keys.get(access.buffer), size_keys.get(access.offset, access.offset))
        pointer_key = argument_numbers.get((access.buffer, access.offset), local_key)
        return pointer_key, sizes_key(access.strides), access.buffer in kernel.scratch

    key: list[Hashable] = []
    for nest in kernel.nests:
        node_numbers: dict[Expr | None, int] = {None: -1}  # None is the dynamic offset of a store that has none.
        for node in nest.nodes:
            node_numbers[node] = len(node_numbers)
            access = access_of(node)
            detail = access_key(access) if access else node.detail
            key.append((node.opcode, node.dtype, detail, *map(node_numbers.get, node.args)))
        for store in nest.stores:
            key.append(
                (access_key(store.access), node_numbers[store.value], store.combine, node_numbers[store.dynamic_offset])
            )
        key.append((sizes_key(nest.shape), estimate(nest.size), nest.reduced))
    return tuple(key)


def render_kernel(
    kernel: Kernel,
    name: str,
    target: Target,
    may_stream: bool = False,
    max_width: int = schedule.MAX_VECTOR_WIDTH,
    overlaps: bool = False,
) -> Function:
    """Return the kernel's function.

    Args:
        may_stream: Whether large results bypass the cache.
        max_width: A power of two that limits the vector width of a kernel with a single nest.
        overlaps: Whether the last vector of a row overlaps the previous vector, which takes less code and time than a
            remainder. Every row must have at least `max_width` elements, and the kernel must be a single nest that
            neither reduces nor reads memory that it writes.
    """
    f = kernel_function(name)
    arguments, task, _ = f.parameters
    addresses = {pointer: arguments.load_word(n, POINTER) for n, pointer in enumerate(pointer_arguments(kernel))}
    if _is_copy(kernel):
        # An indexed write starts with a copy of its operand. If the write is done in place, the copy can be skipped.
        destination, source = addresses.values()
        with f.when(destination.equals(source)):
            f.ret(0)
    split = schedule.split_into_tasks(kernel, target)
    integers = integer_arguments(kernel, split)
    sizes = {size: arguments.load_word(n) for n, size in enumerate(integers, len(addresses))}
    bounds = {} if split is None else _task_bounds(f, task, split, kernel.nests[0].shape, sizes)
    streamed = {
        access: _streaming_mask(f, kernel.nests[0], access, sizes) if sizes else None
        for access in (schedule.streamed_writes(kernel, target) if may_stream else ())
    }

    def base_address(access: Access) -> Register:
        return addresses[access.buffer, access.offset]

    _emit_kernel(f, kernel, target, base_address, sizes, bounds, streamed, max_width, overlaps)
    for mask in dict.fromkeys(streamed.values()):
        with nullcontext() if mask is None else f.when(mask > 0):
            f.fence()
    f.ret(0)
    return f


def _streaming_mask(f: Function, nest: LoopNest, write: Access, sizes: SizeOperands) -> Register:
    """Decide at run time what `schedule.streamed_writes` decides for static sizes.

    Return the bits that must be 0 in the address of a streaming store. If `write` should not stream, that is all bits.
    """

    def value_of(size: int) -> Register:
        return f.value(sizes.get(size, size))

    def bytes_touched(access: Access) -> Register:
        total = f.value(access.buffer.dtype.itemsize)
        for extent, stride in zip(nest.shape, access.strides, strict=True):
            total = total * f.select(value_of(stride).equals(0), 1, value_of(extent))
        return total

    written = bytes_touched(write)
    reads = {access.buffer: access for access in nest.reads()}.values()
    read = sum(map(bytes_touched, reads), f.value(0))
    streams = written + f.minimum(read, written * 2) > schedule.LAST_LEVEL_CACHE_BYTES
    # If rows shared cache lines, streaming and ordinary stores would meet in those lines, which is very slow.
    for stride in write.strides[:-1]:
        streams = streams & (value_of(stride) * write.buffer.dtype.itemsize % CACHE_LINE_BYTES).equals(0)
    return f.select(streams, CACHE_LINE_BYTES - 1, -1)


def _task_bounds(f: Function, task: Register, split: schedule.TaskSplit, shape: Shape, sizes: SizeOperands) -> Bounds:
    """Return the part of each loop that `task` runs, for the loops that may be split."""
    chunk = sizes.get(split.chunk, split.chunk)
    start = task * chunk
    bounds: Bounds = {}
    for axis in split.candidate_axes:
        extent = sizes.get(shape[axis], shape[axis])
        bounds[axis] = start, f.minimum(start + chunk, extent)
        if len(split.candidate_axes) > 1:
            is_split = sizes[split.axis].equals(axis)
            bounds[axis] = f.select(is_split, start, 0), f.select(is_split, bounds[axis][1], extent)
    return bounds


def _is_copy(kernel: Kernel) -> bool:
    """Return whether the kernel only copies one buffer to another buffer with the same strides."""
    store, *other_stores = [store for nest in kernel.nests for store in nest.stores]
    reduces_or_scatters = store.combine is not None or store.dynamic_offset is not None
    if other_stores or reduces_or_scatters or len(pointer_arguments(kernel)) != 2:
        return False
    is_plain_load = store.value.opcode == "load" and not store.value.args  # A load with an operand is a gather.
    source = access_of(store.value) if is_plain_load else None
    return source is not None and source.strides == store.access.strides


def emit_inline_kernel(
    f: Function, kernel: Kernel, target: Target, base_address: BaseAddress, sizes: SizeOperands
) -> None:
    """Emit the whole kernel into `f`, as a single task."""
    _emit_kernel(f, kernel, target, base_address, sizes, is_inline=True)


def _element_address(buffer_address: Register, access: Access, sizes: SizeOperands) -> Register:
    return buffer_address + sizes.get(access.offset, access.offset) * access.buffer.dtype.itemsize


def _emit_kernel(
    f: Function,
    kernel: Kernel,
    target: Target,
    nonlocal_address: BaseAddress,
    sizes: SizeOperands,
    bounds: Bounds | None = None,
    streamed: StreamedWrites | None = None,
    max_width: int = schedule.MAX_VECTOR_WIDTH,
    overlaps: bool = False,
    is_inline: bool = False,
) -> None:
    """Emit the kernel's nests. Its local buffers, which hold one row each, go on the stack.

    In a buffer of `kernel.scratch`, a task reuses its first row for all its rows, so that the memory stays in cache.
    Without `bounds`, which limit the loops to one task's share, the whole kernel is emitted.
    """
    local_addresses = {
        buffer: f.alloca(f"[{size * buffer.dtype.itemsize} x i8]") for buffer, size in kernel.locals.items()
    }

    first = kernel.nests[0]

    def base_address(access: Access) -> Register:
        if access.buffer in local_addresses:
            return _element_address(local_addresses[access.buffer], access, sizes)
        if access.buffer in kernel.scratch:
            return nonlocal_address(access) + scratch_offsets[access.buffer]
        return nonlocal_address(access)

    def drop_row_stride_if_private(access: Access) -> Access:
        is_private = access.buffer in kernel.locals or access.buffer in kernel.scratch
        return access.with_strides((0, *access.strides[1:])) if is_private else access

    if len(kernel.nests) == 1:
        vector_width = min(schedule.vector_width(first, target), max_width)
        LoopNestEmitter(
            f,
            first,
            vector_width,
            base_address,
            bounds=bounds,
            streamed=streamed,
            sizes=sizes,
            overlaps=overlaps,
            is_inline=is_inline,
        ).emit()
        return
    # The nest that computes most also prefetches, so that the other nests do not wait for memory.
    costliest_nest, row_prefetches = schedule.prefetches(kernel, streamed or ())
    first_row, end_row = bounds[0] if bounds and 0 in bounds else (0, sizes.get(first.shape[0], first.shape[0]))
    scratch_offsets = {
        buffer: f.value(first_row) * sizes.get(strides[0], strides[0]) * buffer.dtype.itemsize
        for buffer, _, strides in kernel.writes()
        if buffer in kernel.scratch
    }
    with f.loop(first_row, end_row) as row:
        for nest in kernel.nests:
            vector_width = schedule.vector_width(nest, target) if len(nest.shape) > 1 else 1
            prefetches = row_prefetches if nest is costliest_nest else ()
            row_nest = nest.reindexed(nest.shape, nest.reduced, drop_row_stride_if_private)
            LoopNestEmitter(
                f,
                row_nest,
                vector_width,
                base_address,
                counters={0: row},
                streamed=streamed,
                prefetches=prefetches,
                sizes=sizes,
                is_inline=is_inline,
            ).emit()
