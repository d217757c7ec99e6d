"""A stable merge sort, in which each element finds its own place by bisection."""

import math
from collections.abc import Iterator

import numpy as np

from wengert.backends.webgpu.shader import THREADS, Dispatch, Limits, Shader
from wengert.compiler.kernels import Buffer, SortStep
from wengert.core.dtypes import int32, int64


def dispatches(step: SortStep, limits: Limits) -> Iterator[Dispatch]:
    """Each merges pairs of sorted runs of positions. The last must write the result."""
    size, passes = step.rows * step.length, max((step.length - 1).bit_length(), 1)
    targets = [step.out.buffer, Buffer(int64, size)]
    for n in range(passes):
        source, target = targets[(passes - n) % 2] if n else None, targets[(passes - n - 1) % 2]
        yield _merge(step, 1 << n, source, target, limits)


def _merge(step: SortStep, run_length: int, source: Buffer | None, target: Buffer, limits: Limits) -> Dispatch:
    shader, length = Shader(limits), step.length
    element, run = (
        shader.let(f"group * {THREADS} + thread"),
        shader.load(Buffer(int32, 1, np.array([run_length], int32)), "0i"),
    )

    def entry(place: str) -> tuple[str, str]:
        position = shader.load(source, f"{row} + {place}") if source else shader.let(f"widen_signed({place})")
        return position, shader.load(step.keys.buffer, f"{row} + i32({position}.x)")

    with shader.block(f"if {element} < {step.rows * length}"):
        place, row = shader.let(f"{element} % {length}"), shader.let(f"{element} / {length} * {length}")
        own, (position, key) = shader.let(f"{place} & -{run}"), entry(place)
        other = shader.let(f"min({own} ^ {run}, {length})")
        low, high = shader.let(other, "var"), shader.let(f"min({other} + {run}, {length})", "var")
        with shader.block(f"while {low} < {high}"):
            middle = shader.let(f"{low} + ({high} - {low}) / 2")
            _, rival = entry(middle)
            is_before = f"less_i64({rival}, {key}) || ({other} < {own} && equal_u64({rival}, {key}))"
            shader.do(f"if {is_before} {{ {low} = {middle} + 1; }} else {{ {high} = {middle}; }}")
        shader.store(target, f"{row} + min({own}, {other}) + {place} - {own} + {low} - {other}", position)
    return shader.dispatch(math.ceil(step.rows * length / THREADS))
