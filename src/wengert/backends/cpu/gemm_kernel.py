"""Emits the kernel for the matrix product `A @ B`, which takes all sizes and strides at run time.

The blocking follows GotoBLAS and BLIS. A task computes some *tiles* of the result, and for each tile:

1. The contracted axis is cut into *slabs*.
2. For each slab, the tile's columns of B are packed into *panels*, a few vectors wide, which stay in the L2 cache.
3. A *block* of six rows of A, which stays in the L1 cache, is multiplied with each panel in turn. This microkernel
   keeps its accumulators in registers.

The contracted axis of A consists of *runs* of evenly spaced elements. A table gives the offset of each run, and another
table may give the offset of each row. A convolution can therefore read its windows from the image without a copy.

A small result has too few tiles for the threads, so a long contracted axis is first cut into *chunks* ("split-K").
The first chunk's product goes to the result, and the others go to scratch memory, from where a second kernel adds them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from wengert.backends.cpu import instructions
from wengert.backends.cpu.builder import (
    CACHE_LINE_BYTES,
    INT,
    POINTER,
    Function,
    Register,
    StackSlot,
    kernel_function,
    vector,
)
from wengert.backends.cpu.toolchain import Target
from wengert.core.dtypes import DType

BLOCK_ROWS = 6
MAX_SLAB_DEPTH = 576
MAX_TILE_ROW_BYTES = 512
TALL_TILE_ROWS = 384  # In a tile with this many rows, packing B takes a negligible share of the time.

_UNROLL = 4
_BLOCKS_PACKED_TOGETHER = 8  # Neighboring blocks of a transposed A share cache lines, which are then fetched only once.
_PACKING_PREFETCH_DISTANCE = 6  # In steps along the contracted axis.

# The scratch memory starts with the partial results of the chunks. Then, for each thread, it holds the panels of B and
# the packed blocks of A.
PARTIAL_RESULT_BYTES = 2 << 20
_PANELS_BYTES = MAX_SLAB_DEPTH * MAX_TILE_ROW_BYTES
_PACKED_BLOCK_BYTES = MAX_SLAB_DEPTH * BLOCK_ROWS * 8 + CACHE_LINE_BYTES
SCRATCH_BYTES_PER_THREAD = _PANELS_BYTES + _BLOCKS_PACKED_TOGETHER * _PACKED_BLOCK_BYTES


class GemmArguments(NamedTuple):
    """The kernel's integer arguments, which follow its seven pointers. A is `m` by `k`, and B is `k` by `n`.

    Strides are in bytes.
    """

    m: int
    n: int
    k: int
    a_row_stride: int  # 0 means that the table of row offsets is used.
    a_column_stride: int  # Within a run.
    run_length: int
    b_row_stride: int
    b_column_stride: int
    tile_rows: int
    tile_columns: int
    slab_depth: int
    chunk_depth: int
    chunk_count: int
    result_bytes: int
    tile_count: int
    tiles_per_task: int
    accumulates: bool  # Whether the product is added to the contents of the result.


class _Chunk(NamedTuple):
    """A range of the contracted axis, and whether its product is added to the contents of its result."""

    start: Register
    stop: Register
    accumulates: Register


class _RowBlock(NamedTuple):
    """The layout of one block of A within one slab, either in A itself or in a packed copy."""

    base: Register
    row_offsets: Sequence[Register]
    run_table: Register  # Points to the offset of the slab's first run.
    run_length: Register
    column_stride: Register


class _PackedBlockQueue(NamedTuple):
    """The blocks of A that are packed but not yet used."""

    next_address: StackSlot
    length: StackSlot


class _PrefetchStrip(NamedTuple):
    """A few columns of the part of B that is packed next, which the microkernel prefetches while it computes."""

    start: Register
    row_stride: Register  # 0 if there is nothing to prefetch.


def _load_integer_arguments(arguments: Register) -> dict[str, Register]:
    return {field: arguments.load_word(n) for n, field in enumerate(GemmArguments._fields, 7)}


def clearing_kernel() -> Function:
    """Return the kernel for a product with no terms, which takes the same arguments and zeroes the result."""
    f = kernel_function("clear")
    arguments = f.parameters[0]
    out, args = arguments.load_word(2, POINTER), _load_integer_arguments(arguments)
    with f.when(args["accumulates"].equals(0)), f.loop(0, args["result_bytes"]) as offset:
        (out + offset).store(f.constant("i8", "0"))
    f.ret(0)
    return f


def chunk_sum_kernel(dtype: DType, target: Target) -> Function:
    """Return the kernel that adds the partial results of the chunks to the result. It takes the same arguments."""
    f = kernel_function("sum")
    arguments = f.parameters[0]
    out, partial_results = arguments.load_word(2, POINTER), arguments.load_word(3, POINTER)
    args = _load_integer_arguments(arguments)
    result_bytes = args["result_bytes"]
    zero = instructions.constant(f, 0, dtype, target.vector_bytes // dtype.itemsize)
    with f.when(args["chunk_count"] > 1), f.loop(0, result_bytes, target.vector_bytes) as offset:
        count = (result_bytes - offset) // dtype.itemsize
        total = StackSlot(f, instructions.masked_load(f, out + offset, zero, count))
        with f.loop(0, args["chunk_count"] - 1) as chunk:
            term = instructions.masked_load(f, partial_results + chunk * result_bytes + offset, zero, count)
            total.set(total.get().apply("fadd", term))
        instructions.masked_store(f, out + offset, total.get(), count)
    f.ret(0)
    return f


class GemmEmitter:
    """Emits the kernel into `f`, with panels that are `panel_vectors` vector registers wide.

    The kernel's arguments are pointers to A, B, the result, the scratch memory and the three `GemmCall.offset_tables`,
    and then the `GemmArguments`.
    """

    def __init__(self, name: str, dtype: DType, panel_vectors: int, target: Target) -> None:
        self.f = f = kernel_function(name)
        self.dtype = dtype
        self.itemsize = dtype.itemsize
        self.vector_width = target.vector_bytes // self.itemsize
        self.panel_width = panel_vectors * self.vector_width
        self.strip_bytes = max(self.panel_width * self.itemsize // 2, CACHE_LINE_BYTES)
        self.element_type = instructions.register_type(dtype)
        self.vector_type = vector(self.element_type, self.vector_width)
        self.panel_row_type = vector(self.element_type, self.panel_width)
        self.zero_panel_row = instructions.constant(f, 0, dtype, self.panel_width)

        arguments, task, thread = f.parameters
        pointers = [arguments.load_word(n, POINTER) for n in range(7)]
        a, b, out, scratch, batch_table, row_table, self.run_table = pointers
        self.args = args = _load_integer_arguments(arguments)
        self.zero_table = f.alloca(INT)  # A table of offsets whose only entry is 0.
        self.zero_table.store(0)
        self.panels = scratch + PARTIAL_RESULT_BYTES + thread * SCRATCH_BYTES_PER_THREAD
        self.packed_blocks = self.panels + _PANELS_BYTES

        m, n, tile_rows, tile_columns = args["m"], args["n"], args["tile_rows"], args["tile_columns"]
        tiles_down = (m + tile_rows - 1) // tile_rows
        tiles_across = (n + tile_columns - 1) // tile_columns
        first_tile = task * args["tiles_per_task"]
        with f.loop(first_tile, f.minimum(first_tile + args["tiles_per_task"], args["tile_count"])) as tile:
            matrix_index = tile // (tiles_down * tiles_across)
            batch_index, chunk = matrix_index // args["chunk_count"], matrix_index % args["chunk_count"]
            top = tile // tiles_across % tiles_down * tile_rows
            left = tile % tiles_across * tile_columns
            batch_entry = batch_table + batch_index * 16  # An entry is two words: the offsets of A and of B.
            is_first_chunk = chunk.equals(0)
            result = f.select(is_first_chunk, out, scratch + (chunk - 1) * args["result_bytes"])
            start = chunk * args["chunk_depth"]
            self._emit_tile(
                a=a + batch_entry.load_word(0) + top * args["a_row_stride"],
                row_table=row_table + top * 8,
                b=b + batch_entry.load_word(1) + left * args["b_column_stride"],
                out=result + ((batch_index * m + top) * n + left) * self.itemsize,
                rows=f.minimum(tile_rows, m - top),
                columns=f.minimum(tile_columns, n - left),
                chunk=_Chunk(
                    start=start,
                    stop=f.minimum(start + args["chunk_depth"], args["k"]),
                    accumulates=is_first_chunk & args["accumulates"].not_equals(0),
                ),
            )
        f.ret(0)

    def _emit_tile(
        self,
        a: Register,
        row_table: Register,
        b: Register,
        out: Register,
        rows: Register,
        columns: Register,
        chunk: _Chunk,
    ) -> None:
        """Emit the computation of one tile. The pointers are to the tile's first row and first column."""
        f, args, itemsize = self.f, self.args, self.itemsize
        out_row_stride = args["n"] * itemsize
        with f.loop(chunk.start, chunk.stop, args["slab_depth"]) as slab_start:
            depth = f.minimum(args["slab_depth"], chunk.stop - slab_start)
            self._pack_b(b + slab_start * args["b_row_stride"], depth, columns)
            run_table = self.run_table + slab_start // args["run_length"] * 8
            accumulates = chunk.accumulates | (slab_start > chunk.start)  # Every slab but the first adds.

            # A tile with few rows would spend much of its time waiting for B to load. So it prefetches the next slab
            # of B or, during its last slab, the first slab of the next tile.
            is_last_slab = (slab_start + depth).equals(chunk.stop)
            row_bytes = columns * itemsize
            next_b = f.select(is_last_slab, b + row_bytes, b + (slab_start + depth) * args["b_row_stride"])
            prefetches_b = args["b_column_stride"].equals(itemsize) & (rows < TALL_TILE_ROWS // 2)
            prefetched_bytes = StackSlot(f, f.select(prefetches_b, 0, row_bytes))  # Of each row of `next_b`.

            queue = _PackedBlockQueue(StackSlot(f, self.packed_blocks), StackSlot(f, 0))
            with f.loop(0, rows, BLOCK_ROWS) as top:
                # A row past the end is clamped, so the last row may be computed and stored more than once.
                block_rows = [f.minimum(top + n, rows - 1) for n in range(BLOCK_ROWS)]
                row_offsets = [self._row_offset(row_table, row) for row in block_rows]
                block = _RowBlock(a, row_offsets, run_table, args["run_length"], args["a_column_stride"])
                block = self._pack_a_if_transposed(block, depth, queue, full_blocks_left=(rows - top) // BLOCK_ROWS)
                with f.loop(0, columns, self.panel_width) as left:
                    out_rows = [out + row * out_row_stride + left * itemsize for row in block_rows]
                    for out_row in out_rows:
                        f.prefetch(out_row)
                    strip = _PrefetchStrip(
                        start=next_b + prefetched_bytes.get(),
                        row_stride=f.select(prefetched_bytes.get() < row_bytes, args["b_row_stride"], 0),
                    )
                    prefetched_bytes.set(f.minimum(prefetched_bytes.get() + self.strip_bytes, row_bytes))
                    panel = self.panels + left * depth * itemsize
                    accumulators = self._emit_microkernel(block, panel, depth, strip)
                    self._store_results(accumulators, out_rows, columns - left, accumulates)

    def _row_offset(self, row_table: Register, row: Register) -> Register:
        """Return the byte offset of a row of A, from the row stride or, if that stride is 0, from `row_table`."""
        stride = self.args["a_row_stride"]
        return row * stride + self.f.select(stride.equals(0), row_table + row * 8, self.zero_table).load()

    def _for_each_column(
        self, block: _RowBlock, depth: Register, unroll: int, emit_body: Callable[[Register], None]
    ) -> None:
        """Emit loops over the columns of `block`. `emit_body` gets a column's address, without any row offset."""
        f = self.f
        run_entry = StackSlot(f, block.run_table)
        with f.loop(0, depth, block.run_length) as run_start:
            column = StackSlot(f, block.base + run_entry.get().load())
            length = f.minimum(block.run_length, depth - run_start)
            run_entry.set(run_entry.get() + 8)
            loops = [(unroll, length // unroll), (1, length % unroll)] if unroll > 1 else [(1, length)]
            for columns_per_iteration, iterations in loops:
                with f.loop(0, iterations):
                    for _ in range(columns_per_iteration):
                        emit_body(column.get())
                        column.set(column.get() + block.column_stride)

    def _pack_b(self, b: Register, depth: Register, columns: Register) -> None:
        """Copy a slab of B into row-major panels. The padding of the last panel never reaches the result."""
        f, itemsize, width, vector_width = self.f, self.itemsize, self.panel_width, self.vector_width
        row_stride, column_stride = self.args["b_row_stride"], self.args["b_column_stride"]
        full_panel_columns = columns - columns % width
        padded_columns = (columns + (width - 1)) // width * width
        is_row_major = column_stride.equals(itemsize)
        is_column_major = row_stride.equals(itemsize) & column_stride.not_equals(itemsize) & (depth > vector_width - 1)

        def packed_address(k: Register, j: Register) -> Register:
            return self.panels + ((j - j % width) * depth + k * width + j % width) * itemsize

        def column_address(j: Register) -> Register:
            return b + f.minimum(j, columns - 1) * column_stride

        # Contiguous rows are copied one panel row at a time.
        with f.when(is_row_major), f.loop(0, depth) as k:
            with f.loop(0, full_panel_columns, width) as j:
                for offset in range(0, width * itemsize, CACHE_LINE_BYTES):
                    f.prefetch(b + (k + _PACKING_PREFETCH_DISTANCE) * row_stride + j * itemsize + offset)
                destination = self.panels + (j * depth + k * width) * itemsize
                destination.store((b + k * row_stride + j * itemsize).load(self.panel_row_type))
            with f.when(full_panel_columns < columns):
                destination = packed_address(k, full_panel_columns)
                source = b + k * row_stride + full_panel_columns * itemsize
                destination.store(
                    instructions.masked_load(f, source, self.zero_panel_row, columns - full_panel_columns)
                )

        # Contiguous columns are transposed in registers, in squares of `vector_width` by `vector_width`.
        with f.when(is_column_major), f.loop(0, padded_columns, vector_width) as j:
            sources = [column_address(j + n) for n in range(vector_width)]
            with f.loop(0, depth, vector_width) as k:
                k = f.minimum(k, depth - vector_width)  # The last square overlaps the previous square.
                destination = packed_address(k, j)
                square = [(source + k * itemsize).load(self.vector_type) for source in sources]
                for n, row in enumerate(self._transpose(square)):
                    (destination + n * width * itemsize).store(row)

        # Any other layout is copied one element at a time.
        with f.unless(is_row_major | is_column_major), f.loop(0, padded_columns) as j:
            source = column_address(j)
            destination = packed_address(f.value(0), j)
            with f.loop(0, depth) as k:
                (destination + k * (width * itemsize)).store((source + k * row_stride).load(self.element_type))

    def _transpose(self, rows: list[Register]) -> list[Register]:
        """Transpose a square of vectors, by swapping the off-diagonal quarters of ever larger subsquares."""
        n = len(rows)
        span = 1
        while span < n:
            upper = [j + n - span if j & span else j for j in range(n)]
            lower = [j + n if j & span else j + span for j in range(n)]
            rows = [self.f.shuffle(rows[i & ~span], rows[i | span], lower if i & span else upper) for i in range(n)]
            span *= 2
        return rows

    def _pack_a_if_transposed(
        self, block: _RowBlock, depth: Register, queue: _PackedBlockQueue, full_blocks_left: Register
    ) -> _RowBlock:
        """Return `block`, or a packed copy if A is column-major, because a block's columns then lie far apart."""
        f, itemsize = self.f, self.itemsize
        first_row_offset, *other_row_offsets = block.row_offsets
        column_bytes = BLOCK_ROWS * itemsize
        is_packed = self.args["a_row_stride"].equals(itemsize) & (full_blocks_left > 0)
        with f.when(is_packed & queue.length.get().equals(0)):
            block_count = f.minimum(full_blocks_left, _BLOCKS_PACKED_TOGETHER)
            cursor = StackSlot(f, self.packed_blocks)

            def pack_column(column: Register) -> None:
                with f.loop(0, block_count) as n:
                    source = column + first_row_offset + n * column_bytes
                    f.prefetch(source + block.column_stride * _PACKING_PREFETCH_DISTANCE)
                    destination = cursor.get() + n * _PACKED_BLOCK_BYTES
                    destination.store(source.load(vector(self.element_type, BLOCK_ROWS)))
                cursor.set(cursor.get() + column_bytes)

            self._for_each_column(block, depth, 1, pack_column)
            queue.next_address.set(self.packed_blocks)
            queue.length.set(block_count)

        packed_address = queue.next_address.get()
        queue.next_address.set(packed_address + _PACKED_BLOCK_BYTES)
        queue.length.set(queue.length.get() - is_packed.convert("zext", INT))
        # Relative to the first row, the rows have the same offsets in a packed block as in a column-major A.
        return _RowBlock(
            base=f.select(is_packed, packed_address, block.base + first_row_offset),
            row_offsets=[f.value(0), *[offset - first_row_offset for offset in other_row_offsets]],
            run_table=f.select(is_packed, self.zero_table, block.run_table),
            run_length=f.select(is_packed, depth, block.run_length),
            column_stride=f.select(is_packed, column_bytes, block.column_stride),
        )

    def _emit_microkernel(
        self, block: _RowBlock, panel: Register, depth: Register, strip: _PrefetchStrip
    ) -> list[list[StackSlot]]:
        """Multiply a block with a panel, and return the accumulators: for each row of the block, a few vectors."""
        f = self.f
        panel_row_bytes = self.panel_width * self.itemsize
        vector_offsets = range(0, panel_row_bytes, self.vector_width * self.itemsize)
        zero = instructions.constant(f, 0, self.dtype, self.vector_width)
        accumulators = [[StackSlot(f, zero) for _ in vector_offsets] for _ in range(BLOCK_ROWS)]
        panel_cursor = StackSlot(f, panel)
        prefetch_cursor = StackSlot(f, strip.start)

        def add_outer_product(a_column: Register) -> None:
            b_vectors = [(panel_cursor.get() + offset).load(self.vector_type) for offset in vector_offsets]
            panel_cursor.set(panel_cursor.get() + panel_row_bytes)
            for offset in range(0, self.strip_bytes, CACHE_LINE_BYTES):
                f.prefetch(prefetch_cursor.get() + offset, cache_level=2)
            prefetch_cursor.set(prefetch_cursor.get() + strip.row_stride)
            for row_offset, row_accumulators in zip(block.row_offsets, accumulators, strict=True):
                a_element = f.splat((a_column + row_offset).load(self.element_type), self.vector_width)
                for b_vector, accumulator in zip(b_vectors, row_accumulators, strict=True):
                    accumulator.set(instructions.multiply_add(f, a_element, b_vector, accumulator.get()))

        self._for_each_column(block, depth, _UNROLL, add_outer_product)
        return accumulators

    def _store_results(
        self,
        accumulators: list[list[StackSlot]],
        out_rows: list[Register],
        columns_left: Register,
        accumulates: Register,
    ) -> None:
        """Write the accumulators to `out_rows`, or add them to the values there if `accumulates` is true.

        At the right edge of the result, where less than a panel is left, the values pass through a buffer on the stack.
        The last row may repeat in `out_rows`, so all rows are read before any row is written.
        """
        f, itemsize = self.f, self.itemsize
        edge_buffer = f.alloca(f"[{BLOCK_ROWS} x {self.panel_row_type}]")
        is_edge = columns_left < self.panel_width
        edge_rows = [edge_buffer + n * self.panel_width * itemsize for n in range(BLOCK_ROWS)]
        row_pairs = list(zip(edge_rows, out_rows, strict=True))
        destination_rows = [f.select(is_edge, edge_row, out_row) for edge_row, out_row in row_pairs]
        destinations = [
            (row + n * self.vector_width * itemsize, accumulator)
            for row, row_accumulators in zip(destination_rows, accumulators, strict=True)
            for n, accumulator in enumerate(row_accumulators)
        ]
        with f.when(accumulates):
            with f.when(is_edge, unlikely=True):
                for edge_row, out_row in row_pairs:
                    edge_row.store(instructions.masked_load(f, out_row, self.zero_panel_row, columns_left))
            for address, accumulator in destinations:
                accumulator.set(accumulator.get().apply("fadd", address.load(self.vector_type)))
        for address, accumulator in destinations:
            address.store(accumulator.get())
        with f.when(is_edge, unlikely=True), f.loop(0, columns_left, self.vector_width) as j:
            for edge_row, out_row in row_pairs:
                address = out_row + j * itemsize
                values = (edge_row + j * itemsize).load(self.vector_type)
                instructions.masked_store(f, address, values, columns_left - j)
