"""The elementwise and reduction kernels of `eager`. Each works on a batch of matrices whose sizes come at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from wengert.backends.cpu import instructions
from wengert.backends.cpu.accumulators import Accumulator, accumulator_dtype, identity_vector
from wengert.backends.cpu.builder import POINTER, Function, Register, kernel_function, vector
from wengert.backends.cpu.loops import LoopNestEmitter
from wengert.compiler.kernels import Access, Buffer, LoopNest, Store
from wengert.core.dtypes import DType

_ROWS_AT_ONCE = 4  # A reduction adds this many rows to its partial results before it stores them again.


class ElementwisePartition(NamedTuple):
    """A split of the rows of all matrices into tasks. A task has either several whole rows or a segment of one row."""

    rows: int
    columns: int
    rows_per_task: int
    segment_columns: int
    segments_per_row: int

    @property
    def tasks(self) -> int:
        return math.ceil(self.rows / self.rows_per_task) * self.segments_per_row


def partition_elementwise(rows: int, columns: int, vector_width: int, wanted_tasks: int) -> ElementwisePartition:
    wanted_segments = max(wanted_tasks // rows, 1)
    segment_columns = math.ceil(columns / vector_width / wanted_segments) * vector_width
    # The last segment also takes the remainder. A segment shorter than a vector would overlap another task's segment.
    segments_per_row = max(columns // segment_columns, 1)
    return ElementwisePartition(rows, columns, math.ceil(rows / wanted_tasks), segment_columns, segments_per_row)


def elementwise_kernel(store: Store, buffers: Sequence[Buffer], vector_width: int, streams: bool) -> Function:
    """Return a kernel that performs `store` for each element. A row must have at least `vector_width` elements.

    The kernel's arguments are a pointer for each buffer, the byte stride between the matrices of each buffer, the byte
    stride between the rows of each buffer, the number of rows in a matrix, and an `ElementwisePartition`. With
    `streams`, the result bypasses the cache.
    """
    f = kernel_function("elementwise")
    arguments, task, _ = f.parameters
    count = len(buffers)
    pointers = [arguments.load_word(n, POINTER) for n in range(count)]
    matrix_strides = [arguments.load_word(count + n) for n in range(count)]
    row_strides = [arguments.load_word(2 * count + n) for n in range(count)]
    rows_per_matrix, rows, columns, rows_per_task, segment_columns, segments_per_row = (
        arguments.load_word(3 * count + n) for n in range(6)
    )
    first_row = task // segments_per_row * rows_per_task
    segment = task % segments_per_row
    segment_end = f.select((segment + 1).equals(segments_per_row), columns, (segment + 1) * segment_columns)
    with f.loop(first_row, f.minimum(first_row + rows_per_task, rows)) as row:
        matrix, row_in_matrix = row // rows_per_matrix, row % rows_per_matrix
        row_addresses = {
            buffer: pointers[n] + matrix * matrix_strides[n] + row_in_matrix * row_strides[n]
            for n, buffer in enumerate(buffers)
        }
        with f.loop(segment * segment_columns, segment_end, vector_width) as column:
            column = f.minimum(column, segment_end - vector_width)  # The last vector overlaps the previous vector.

            def base_address(access: Access) -> Register:
                return row_addresses[access.buffer] + column * (access.strides[0] * access.buffer.dtype.itemsize)

            one_vector = LoopNest((vector_width,), [store])
            LoopNestEmitter(
                f, one_vector, vector_width, base_address, streamed=[store.access] if streams else []
            ).emit()
    if streams:
        f.fence()
    f.ret(0)
    return f


class DynamicReductionEmitter:
    """Emits into `f` a kernel that reduces a dense array of shape `(matrices, rows, columns)` over its rows.

    A task reduces one chunk of the rows, in each of several matrices. The output has the shape
    `(chunks, matrices, columns)` and the accumulator's dtype, and the caller combines the chunks.

    The kernel's arguments are the input, the output, the three sizes, the number of rows in a chunk, and the number of
    matrices for each task.
    """

    def __init__(self, combine: str, dtype: DType, vector_width: int) -> None:
        self.f = f = kernel_function("reduce")
        self.combine = combine
        self.dtype = dtype
        self.out_dtype = accumulator_dtype(combine, dtype)
        self.vector_width = vector_width
        arguments, task, _ = f.parameters
        x, out = (arguments.load_word(n, POINTER) for n in range(2))
        matrices, rows, columns, rows_per_chunk, matrices_per_task = (arguments.load_word(n) for n in range(2, 7))
        chunks = (rows + rows_per_chunk - 1) // rows_per_chunk
        first_matrix = task // chunks * matrices_per_task
        chunk = task % chunks
        chunk_rows = f.minimum(rows_per_chunk, rows - chunk * rows_per_chunk)
        with f.loop(first_matrix, f.minimum(first_matrix + matrices_per_task, matrices)) as matrix:
            source = x + (matrix * rows + chunk * rows_per_chunk) * columns * dtype.itemsize
            destination = out + (chunk * matrices + matrix) * columns * self.out_dtype.itemsize
            with f.when(columns.equals(1)):
                self._reduce_single_column(source, destination, chunk_rows)
            with f.when(columns > 1):
                self._reduce_vector_columns(source, destination, chunk_rows, columns)
                self._reduce_remaining_columns(source, destination, chunk_rows, columns)
        f.ret(0)

    def _new_accumulator(self) -> Accumulator:
        return Accumulator(self.f, self.combine, self.out_dtype, self.out_dtype, self.vector_width)

    def _load(self, address: Register) -> Register:
        return address.load(vector(instructions.register_type(self.dtype), self.vector_width))

    def _load_padded(self, address: Register, count: Register) -> Register:
        """Load `count` elements, and fill the rest of the vector with the reduction's identity element."""
        padding = identity_vector(self.f, self.combine, self.dtype, self.vector_width)
        return instructions.masked_load(self.f, address, padding, count)

    def _reduce_single_column(self, source: Register, destination: Register, rows: Register) -> None:
        """Reduce a matrix with one column. That column is contiguous, so the vectors run along it."""
        itemsize = self.dtype.itemsize
        accumulator = self._new_accumulator()
        remainder_start = rows - rows % self.vector_width
        with self.f.loop(0, remainder_start, self.vector_width) as row:
            accumulator.accumulate(self._load(source + row * itemsize), self.dtype)
        remainder = self._load_padded(source + remainder_start * itemsize, rows - remainder_start)
        accumulator.accumulate(remainder, self.dtype)
        destination.store(accumulator.result(1))

    def _reduce_vector_columns(
        self, source: Register, destination: Register, rows: Register, columns: Register
    ) -> None:
        """Reduce the columns that fill whole vectors. The partial results stay in memory, so rows are read in order."""
        f = self.f
        vector_columns = columns - columns % self.vector_width
        spacing = rows // _ROWS_AT_ONCE  # The distance between the rows that are read together.

        def add_rows(row_indices: Sequence[Register]) -> None:
            with f.loop(0, vector_columns, self.vector_width) as column:
                accumulator = self._new_accumulator()
                address = destination + column * self.out_dtype.itemsize
                if row_indices:
                    accumulator.load_from(address)
                for row in row_indices:
                    terms = self._load(source + (row * columns + column) * self.dtype.itemsize)
                    accumulator.accumulate(terms, self.dtype)
                accumulator.store_to(address)

        with f.when(vector_columns > 0):
            add_rows([])  # This fills the destination with the identity element.
            with f.loop(0, spacing) as row:
                add_rows([row + spacing * n for n in range(_ROWS_AT_ONCE)])
            with f.loop(spacing * _ROWS_AT_ONCE, rows) as row:
                add_rows([row])

    def _reduce_remaining_columns(
        self, source: Register, destination: Register, rows: Register, columns: Register
    ) -> None:
        f = self.f
        accumulator = self._new_accumulator()
        remaining = columns % self.vector_width
        with f.when(remaining > 0):
            with f.loop(0, rows) as row:
                terms = self._load_padded(source + ((row + 1) * columns - remaining) * self.dtype.itemsize, remaining)
                accumulator.accumulate(terms, self.dtype)
            address = destination + (columns - remaining) * self.out_dtype.itemsize
            instructions.masked_store(f, address, accumulator.partial_results.get(), remaining)
