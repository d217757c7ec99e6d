"""Renders a float32 matrix product as a tiled shader.

A workgroup (a thread block, in CUDA's terms) is a square of threads that computes one tile of the result. The length of
the contracted axis is the *depth*. The workgroup moves along that axis, and copies a thin slice (a *slab*) of each
operand to shared memory before it multiplies the slabs. A long contracted axis is split among several workgroups
("split-K"), and a reduction then sums their partial products.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from wengert.backends.webgpu import nests
from wengert.backends.webgpu.shader import Dispatch, Limits, Shader
from wengert.compiler.kernels import Axes, Buffer, LoopNest, MatmulStep, Store, dense_access, load

_SIDE = 16  # The number of threads along each side of a workgroup, and the depth of a slab.
_MAX_THREAD_TILE = 4  # One thread computes at most this many rows, and as many columns.
# A split's depth is its share of the contracted axis.
# A deeper split would lose small terms to rounding, and would use too few threads if the result is small.
_PREFERRED_SPLIT_DEPTH = 2048
_MAX_PARTIAL_ELEMENTS = 1 << 24  # Splits get deeper if their partial products would have more elements than this.
_MAX_SPLIT_DEPTH = 1 << 15  # No split is deeper, because some drivers limit the loop iterations of a thread.


def dispatches(step: MatmulStep, limits: Limits) -> Iterator[Dispatch]:
    """Yield the dispatches that compute the product, in order."""
    size = math.prod(step.shape)
    preferred_splits = min(math.ceil(step.depth / _PREFERRED_SPLIT_DEPTH), _MAX_PARTIAL_ELEMENTS // size)
    splits = max(preferred_splits, math.ceil(step.depth / _MAX_SPLIT_DEPTH))
    out = Buffer(step.out.buffer.dtype, splits * size) if splits > 1 else step.out.buffer
    yield _render_tiles(step, out, splits, limits)
    if splits > 1:
        total = Buffer(out.dtype, size) if step.accumulates else step.out.buffer
        sum_splits = Store(dense_access(total, (1, size)), load(dense_access(out, (splits, size))), "add")
        yield from nests.dispatches(LoopNest((splits, size), [sum_splits], frozenset([0])), limits)
        if step.accumulates:  # The product is added to the output's contents, instead of overwriting them.
            target, product = (dense_access(buffer, (size,)) for buffer in (step.out.buffer, total))
            yield from nests.dispatches(LoopNest((size,), [Store(target, load(target) + load(product))]), limits)


def _emit_offset(shader: Shader, index: str, axes: Axes) -> str:
    """Emit the offset in memory of the element at the flat `index` into `axes`. An index past the end wraps around."""
    counters = shader.unravel(index, {axis: size for axis, (size, _) in enumerate(axes)})
    return shader.let(" + ".join(f"{counters[axis]} * {stride}" for axis, (_, stride) in enumerate(axes)))


def _render_tiles(step: MatmulStep, out: Buffer, splits: int, limits: Limits) -> Dispatch:
    """Return the dispatch that writes the partial product of each split to `out`, as `(splits, *step.shape)`."""
    *batch_shape, m, n = step.shape
    k = step.depth
    batch_size = math.prod(batch_shape)
    # Both are lists of (size, stride). For a convolution, several axes of `a` together make up its rows or its depth.
    a_row_axes, a_depth_axes = step.merged_axes or ([(m, step.a.strides[-2])], [(k, step.a.strides[-1])])
    split_depth = math.ceil(k / splits / _SIDE) * _SIDE
    thread_rows, thread_columns = (min(math.ceil(size / _SIDE), _MAX_THREAD_TILE) for size in (m, n))
    grid = [splits, batch_size, math.ceil(m / thread_rows / _SIDE), math.ceil(n / thread_columns / _SIDE)]

    # Find the tile of this workgroup, and the rows and columns of this thread.
    shader = Shader(limits)
    grid_counters = shader.unravel("group", dict(enumerate(grid)))
    split, batch, tile_row, tile_column = (grid_counters[axis] for axis in range(len(grid)))
    batch_counters = shader.unravel(batch, dict(enumerate(batch_shape)))
    a_start, b_start = (shader.let(shader.position(access, batch_counters)) for access in (step.a, step.b))
    x, y = shader.let(f"thread % {_SIDE}"), shader.let(f"thread / {_SIDE}")
    rows = [shader.let(f"({tile_row} * {thread_rows} + {i}) * {_SIDE} + {y}") for i in range(thread_rows)]
    columns = [shader.let(f"({tile_column} * {thread_columns} + {j}) * {_SIDE} + {x}") for j in range(thread_columns)]

    a_slab, b_slab = (shader.shared_array("f32", count * _SIDE**2) for count in (thread_rows, thread_columns))
    accumulators = {ij: shader.let("0f", "var") for ij in itertools.product(range(thread_rows), range(thread_columns))}
    row_offsets = [_emit_offset(shader, row, a_row_axes) for row in rows]
    stop = shader.let(f"min({k}, ({split} + 1) * {split_depth})")
    with shader.block(f"for (var start = {split} * {split_depth}; start < {stop}; start += {_SIDE})"):
        # Copy the slabs. A row or column past the edge reads valid memory, and its results are never stored. Terms past
        # the depth would reach the result, so they are zero in both slabs.
        a_offset = _emit_offset(shader, f"start + {x}", a_depth_axes)
        b_offset = _emit_offset(shader, f"start + {y}", [(k, step.b.strides[-2])])
        for i, row_offset in enumerate(row_offsets):
            element = shader.load(step.a.buffer, f"{a_start} + {row_offset} + {a_offset}")
            shader.emit(f"{a_slab}[{i * _SIDE**2} + thread] = select(0f, {element}, start + {x} < {k});")
        for j, column in enumerate(columns):
            column_offset = f"min({column}, {n - 1}) * {step.b.strides[-1]}"
            element = shader.load(step.b.buffer, f"{b_start} + {b_offset} + {column_offset}")
            shader.emit(f"{b_slab}[{j * _SIDE**2} + thread] = select(0f, {element}, start + {y} < {k});")
        shader.emit("workgroupBarrier();")

        # Multiply the slabs.
        with shader.block(f"for (var inner = 0; inner < {_SIDE}; inner++)"):
            a = [shader.let(f"{a_slab}[{i * _SIDE**2} + {y} * {_SIDE} + inner]") for i in range(thread_rows)]
            b = [shader.let(f"{b_slab}[{j * _SIDE**2} + inner * {_SIDE} + {x}]") for j in range(thread_columns)]
            shader.emit(*[f"{accumulator} += {a[i]} * {b[j]};" for (i, j), accumulator in accumulators.items()])
        shader.emit("workgroupBarrier();")

    adds_to_out = step.accumulates and splits == 1
    for (i, j), accumulator in accumulators.items():
        with shader.block(f"if {rows[i]} < {m} && {columns[j]} < {n}"):
            position = shader.let(f"(({split} * {batch_size} + {batch}) * {m} + {rows[i]}) * {n} + {columns[j]}")
            shader.store(out, position, f"{accumulator} + {shader.load(out, position)}" if adds_to_out else accumulator)
    return shader.dispatch(math.prod(grid))
