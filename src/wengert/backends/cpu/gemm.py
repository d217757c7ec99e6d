"""Plans a matrix product (GEMM): chooses its tiles and tasks, and computes the arguments of the `gemm_kernel`.

The product is `A @ B`, and its *depth* is the length of the contracted axis. The docstring of `gemm_kernel` defines
tiles, slabs, panels, blocks, runs and chunks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import processors, toolchain
from wengert.backends.cpu.gemm_kernel import (
    BLOCK_ROWS,
    MAX_SLAB_DEPTH,
    MAX_TILE_ROW_BYTES,
    PARTIAL_RESULT_BYTES,
    SCRATCH_BYTES_PER_THREAD,
    TALL_TILE_ROWS,
    GemmArguments,
    GemmEmitter,
    chunk_sum_kernel,
    clearing_kernel,
)
from wengert.backends.cpu.toolchain import Library, Target
from wengert.compiler.kernels import MatmulStep
from wengert.core.dtypes import DType, float32, int64
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import Size, provably_at_most

_MIN_TASK_MULTIPLICATIONS = 1 << 18
_TILES_PER_THREAD = 8  # With several tiles for each thread, a slow thread delays the other threads less.
_MIN_CHUNK_DEPTH = 2048
_MAX_CHUNKS = 16  # Summed over all products of a batch.
_NO_OFFSET = np.zeros(1, int64)


class GemmCall(NamedTuple):
    """The kernel for one product, and its arguments other than the pointers to A, B, the result and scratch memory.

    Attributes:
        function: The kernel that multiplies, which runs `tasks` times.
        offset_tables: Three concatenated tables of byte offsets. The first locates A and B for each product in the
            batch, the second the rows of A, and the third the runs of A.
        planned_arguments: The addresses of the three tables, and then the `GemmArguments`.
    """

    function: int
    tasks: int
    offset_tables: np.ndarray
    planned_arguments: Sequence[int]


class Product(NamedTuple):
    """The sizes and strides of a `MatmulStep`, which alone decide how the product is computed."""

    dtype: DType
    shape: Shape
    depth: int
    a_strides: tuple[int, ...]
    b_strides: tuple[int, ...]
    row_axes: tuple[tuple[int, int], ...]
    depth_axes: tuple[tuple[int, int], ...]
    accumulates: bool

    @classmethod
    def of(cls, step: MatmulStep) -> Product:
        a, b = step.a.strides, step.b.strides
        row_axes, depth_axes = step.merged_axes or ([(step.shape[-2], a[-2])], [(step.depth, a[-1])])
        dtype = step.out.buffer.dtype
        return cls(dtype, step.shape, step.depth, a, b, tuple(row_axes), tuple(depth_axes), step.accumulates)


PLANNED_WORD_COUNT = 5 + len(GemmArguments._fields)  # The `function`, `tasks` and `planned_arguments` of a `GemmCall`.


def scratch_bytes() -> int:
    return PARTIAL_RESULT_BYTES + processors.max_threads() * SCRATCH_BYTES_PER_THREAD


def sum_function_for(product: Product, target: Target) -> int | None:
    """Return the kernel that adds up the chunks, or None if the depth is always too small to be cut into chunks.

    That kernel runs once after the product's tasks, with the same arguments.
    """
    is_shallow = provably_at_most(product.depth, 2 * _MIN_CHUNK_DEPTH - 1)
    return None if is_shallow else _load_chunk_sum_kernel(product.dtype, target)["sum"]


def load_kernels(product: Product, target: Target) -> None:
    """Load the kernels that a product with symbolic sizes may need, so that no later size has to compile one."""
    columns = product.shape[-1]
    for vectors in (1, 2, 4) if type(columns) is Size else ():
        _load_kernel(product.dtype, min(vectors, _max_panel_vectors(target)), target)


def plan_call(product: Product, target: Target, threads: int) -> GemmCall:
    """Return the call that computes `product`, whose sizes are known.

    The order of the additions depends only on the sizes, so `threads` never changes how a result is rounded.
    """
    dtype, (*batch_shape, m, n), k, a_strides, b_strides, row_axes, depth_axes, accumulates = product
    result_bytes = math.prod(product.shape) * dtype.itemsize
    if not k or not result_bytes:
        zeros = GemmArguments._make([0] * len(GemmArguments._fields))
        arguments = zeros._replace(result_bytes=result_bytes, accumulates=accumulates)
        return GemmCall(_load_clearing_kernel()["clear"], 1, _NO_OFFSET, (0, 0, 0, *arguments))
    *outer_depth_axes, (inner_size, a_column_stride) = depth_axes

    # Cut the contraction into chunks, and those into slabs of nearly equal depth. Each consists of whole runs. A run is
    # a stretch of evenly spaced elements of A. `gemm_kernel` describes chunks, slabs, panels and tiles.
    min_chunk_depth = math.ceil(k / _count_chunks(product))
    if outer_depth_axes:
        run_length = next(size for size in range(min(inner_size, MAX_SLAB_DEPTH), 0, -1) if inner_size % size == 0)
    else:
        run_length = _balanced_part_size(min_chunk_depth, MAX_SLAB_DEPTH)
    runs_per_chunk = math.ceil(min_chunk_depth / run_length)
    slab_depth = _balanced_part_size(runs_per_chunk, MAX_SLAB_DEPTH // run_length) * run_length
    chunk_depth = runs_per_chunk * run_length
    chunk_count = math.ceil(k / chunk_depth)
    run_offsets = _offsets([*outer_depth_axes, (math.ceil(inner_size / run_length), run_length * a_column_stride)])

    # A row stride of 0 tells the kernel to use the table of row offsets, so broadcast rows need that table too.
    has_single_nonzero_stride = len(row_axes) == 1 and row_axes[0][1] != 0
    if has_single_nonzero_stride:
        a_row_stride, row_offsets = row_axes[0][1], _NO_OFFSET  # The kernel does not read this table.
    else:
        a_row_stride, row_offsets = 0, _offsets(row_axes)
    a_offsets, b_offsets = (_offsets(list(zip(batch_shape, x, strict=False))) for x in (a_strides, b_strides))
    batch_offsets = np.array([a_offsets, b_offsets]).T.ravel()

    vector_width = target.vector_bytes // dtype.itemsize
    # A narrow result gets a narrow panel, whose width in vectors is rounded up to a power of two.
    panel_vectors = min(_max_panel_vectors(target), 1 << (math.ceil(n / vector_width) - 1).bit_length())
    matrix_count = len(a_offsets) * chunk_count
    tiling = _choose_tiling(matrix_count, (m, n, chunk_depth), panel_vectors * vector_width, dtype, threads)
    integer_arguments = GemmArguments(
        m=m,
        n=n,
        k=k,
        a_row_stride=a_row_stride * dtype.itemsize,
        a_column_stride=a_column_stride * dtype.itemsize,
        run_length=run_length,
        b_row_stride=b_strides[-2] * dtype.itemsize,
        b_column_stride=b_strides[-1] * dtype.itemsize,
        tile_rows=tiling.tile_rows,
        tile_columns=tiling.tile_columns,
        slab_depth=slab_depth,
        chunk_depth=chunk_depth,
        chunk_count=chunk_count,
        result_bytes=result_bytes,
        tile_count=tiling.tile_count,
        tiles_per_task=tiling.tiles_per_task,
        accumulates=accumulates,
    )
    offset_tables = np.concatenate([batch_offsets, row_offsets, run_offsets]) * dtype.itemsize
    addresses = itertools.accumulate([batch_offsets.nbytes, row_offsets.nbytes], initial=offset_tables.ctypes.data)
    tasks = math.ceil(tiling.tile_count / tiling.tiles_per_task)
    function = _load_kernel(dtype, panel_vectors, target)["gemm"]
    return GemmCall(function, tasks, offset_tables, (*addresses, *integer_arguments))


def _count_chunks(product: Product) -> int:
    """Return the number of chunks for the contraction. A power of two divides evenly among most counts of threads."""
    *batch_shape, rows, columns = product.shape
    limit = min(
        product.depth // max(_MIN_CHUNK_DEPTH, 4 * rows, 4 * columns),  # A shallower product has enough tiles.
        _MAX_CHUNKS // math.prod(batch_shape),
        1 + PARTIAL_RESULT_BYTES // (math.prod(product.shape) * product.dtype.itemsize),
    )
    return 1 << max(limit.bit_length() - 1, 0)


def _balanced_part_size(total: int, max_size: int) -> int:
    """Return the smallest size that splits `total` into as few parts as `max_size` does."""
    return math.ceil(total / math.ceil(total / max_size))


def _offsets(axes: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return the offset of every element of `axes`, in row-major order."""
    offsets = _NO_OFFSET
    for size, stride in axes:
        if size != 1:
            offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return offsets


def _max_panel_vectors(target: Target) -> int:
    """Return the width of the widest panel, in vectors, for which the accumulators of a block fit in registers."""
    return 4 if target.vector_registers >= 32 else 2


def load_common_kernel(target: Target) -> Library:
    """Load the kernel that most products use."""
    return _load_kernel(float32, _max_panel_vectors(target), target)


@toolchain.locked_cache
def _load_kernel(dtype: DType, panel_vectors: int, target: Target) -> Library:
    return toolchain.load([GemmEmitter("gemm", dtype, panel_vectors, target).f])


@toolchain.locked_cache
def _load_clearing_kernel() -> Library:
    return toolchain.load([clearing_kernel()])


@toolchain.locked_cache
def _load_chunk_sum_kernel(dtype: DType, target: Target) -> Library:
    return toolchain.load([chunk_sum_kernel(dtype, target)])


class _GemmTiling(NamedTuple):
    tile_rows: int
    tile_columns: int
    tile_count: int  # For the whole batch.
    tiles_per_task: int


def _choose_tiling(
    batch_size: int, sizes: tuple[int, int, int], panel_width: int, dtype: DType, threads: int
) -> _GemmTiling:
    m, n, k = sizes
    multiplications = batch_size * m * n * k
    if multiplications < 2 * _MIN_TASK_MULTIPLICATIONS:
        threads = 1
    tiles_across = math.ceil(n * dtype.itemsize / MAX_TILE_ROW_BYTES)
    tiles_down = 1
    if threads > 1:
        tiles_down = max(1, min(m // TALL_TILE_ROWS, _TILES_PER_THREAD * threads // (batch_size * tiles_across)))

    # Split further until the tiles divide evenly among the threads, or are so many that it hardly matters.
    while (tile_count := batch_size * tiles_down * tiles_across) % threads and tile_count < _TILES_PER_THREAD * threads:
        # Prefer to split the columns, because tiles that lie above each other pack the same part of B.
        if n / tiles_across >= max(2 * panel_width, m / tiles_down / 4):
            tiles_across += 1
        elif m / tiles_down >= 2 * BLOCK_ROWS:
            tiles_down += 1
        else:
            break

    tile_rows = math.ceil(m / tiles_down / BLOCK_ROWS) * BLOCK_ROWS
    tile_columns = math.ceil(n / tiles_across / panel_width) * panel_width
    tile_count = batch_size * math.ceil(m / tile_rows) * math.ceil(n / tile_columns)
    if threads == 1:
        tiles_per_task = tile_count
    else:
        tiles_per_task = max(1, min(_MIN_TASK_MULTIPLICATIONS * tile_count // multiplications, tile_count // threads))
    return _GemmTiling(tile_rows, tile_columns, tile_count, tiles_per_task)
