"""The matrix product in tiles, whose factors a workgroup first copies to its shared memory."""

import itertools
import math
from collections.abc import Iterator

from wengert.backends.webgpu import nests
from wengert.backends.webgpu.shader import Dispatch, Limits, Shader
from wengert.compiler.kernels import Axes, Buffer, LoopNest, MatmulStep, Store, dense_access, load

_SIDE = 16  # threads along each side of a tile, and the depth that is copied at a time
_DEEPEST = 2048  # part of a product. More would lose terms, and leave one with a small result to few threads
_MOST_PARTIAL = 1 << 24  # elements of all parts, beyond which they get deeper
_LOOPS_ALLOW = 1 << 15  # the depth that they never exceed


def dispatches(step: MatmulStep, limits: Limits) -> Iterator[Dispatch]:
    size = math.prod(step.shape)
    parts = max(min(math.ceil(step.depth / _DEEPEST), _MOST_PARTIAL // size), math.ceil(step.depth / _LOOPS_ALLOW))
    out = Buffer(step.out.buffer.dtype, parts * size) if parts > 1 else step.out.buffer
    yield _tiled(step, out, parts, limits)
    if parts > 1:
        total = Buffer(out.dtype, size) if step.adds else step.out.buffer
        fold = Store(dense_access(total, (1, size)), load(dense_access(out, (parts, size))), "add")
        yield from nests.dispatches(LoopNest((parts, size), [fold], frozenset([0])), limits)
        if step.adds:
            old, new = (dense_access(x, (size,)) for x in (step.out.buffer, total))
            yield from nests.dispatches(LoopNest((size,), [Store(old, load(old) + load(new))]), limits)


def _tiled(step: MatmulStep, out: Buffer, parts: int, limits: Limits) -> Dispatch:
    (*stack, m, n), k, shader = step.shape, step.depth, Shader(limits)
    rows, depth = step.folds or ([(m, step.a.strides[-2])], [(k, step.a.strides[-1])])
    deep = math.ceil(k / parts / _SIDE) * _SIDE
    tall, wide = (min(math.ceil(size / _SIDE), 4) for size in (m, n))  # the results of one thread
    grid = [parts, math.prod(stack), math.ceil(m / tall / _SIDE), math.ceil(n / wide / _SIDE)]
    part, product, down, across = (name for _, name in sorted(shader.unravel("group", dict(enumerate(grid))).items()))
    in_stack = shader.unravel(product, dict(enumerate(stack)))
    a, b = (shader.let(shader.position(x, in_stack)) for x in (step.a, step.b))
    x, y = shader.let(f"thread % {_SIDE}"), shader.let(f"thread / {_SIDE}")
    own_rows = [shader.let(f"({down} * {tall} + {i}) * {_SIDE} + {y}") for i in range(tall)]
    own_columns = [shader.let(f"({across} * {wide} + {j}) * {_SIDE} + {x}") for j in range(wide)]
    lefts, rights = (shader.shared("f32", count * _SIDE * _SIDE) for count in (tall, wide))
    sums = {(i, j): shader.let("0f", "var") for i, j in itertools.product(range(tall), range(wide))}

    def offset(index: str, axes: Axes) -> str:
        counters = shader.unravel(index, {n: size for n, (size, _) in enumerate(axes)})
        return shader.let(" + ".join(f"{counters[n]} * {stride}" for n, (_, stride) in enumerate(axes)))

    row_starts, stop = [offset(row, rows) for row in own_rows], shader.let(f"min({k}, ({part} + 1) * {deep})")
    with shader.block(f"for (var start = {part} * {deep}; start < {stop}; start += {_SIDE})"):
        # Indices past an edge wrap around. Only those past the depth matter, and give zeros on both sides.
        along, under = offset(f"start + {x}", depth), offset(f"start + {y}", [(k, step.b.strides[-2])])
        for i, row in enumerate(row_starts):
            term = shader.load(step.a.buffer, f"{a} + {row} + {along}")
            shader.do(f"{lefts}[{i * _SIDE**2} + thread] = select(0f, {term}, start + {x} < {k});")
        for j, column in enumerate(own_columns):
            term = shader.load(step.b.buffer, f"{b} + {under} + min({column}, {n - 1}) * {step.b.strides[-1]}")
            shader.do(f"{rights}[{j * _SIDE**2} + thread] = select(0f, {term}, start + {y} < {k});")
        shader.do("workgroupBarrier();")
        with shader.block(f"for (var inner = 0; inner < {_SIDE}; inner++)"):
            left = [shader.let(f"{lefts}[{i * _SIDE**2} + {y} * {_SIDE} + inner]") for i in range(tall)]
            right = [shader.let(f"{rights}[{j * _SIDE**2} + inner * {_SIDE} + {x}]") for j in range(wide)]
            shader.do(*[f"{total} += {left[i]} * {right[j]};" for (i, j), total in sums.items()])
        shader.do("workgroupBarrier();")
    for (i, j), total in sums.items():
        with shader.block(f"if {own_rows[i]} < {m} && {own_columns[j]} < {n}"):
            at = shader.let(f"(({part} * {grid[1]} + {product}) * {m} + {own_rows[i]}) * {n} + {own_columns[j]}")
            shader.store(out, at, f"{total} + {shader.load(out, at)}" if step.adds and parts == 1 else total)
    return shader.dispatch(math.prod(grid))
