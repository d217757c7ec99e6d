"""Renders an argsort as a stable merge sort, in which each element finds its merged position by binary search.

A *dispatch* is one launch of a shader. The code passes WGSL expressions around as strings. The keys and the indices are
int64, which a shader holds as a pair of 32-bit words whose `.x` is the low word.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from wengert.backends.webgpu.shader import THREADS, Dispatch, Limits, Shader
from wengert.compiler.kernels import Buffer, SortStep
from wengert.core.dtypes import int64


def dispatches(step: SortStep, limits: Limits) -> Iterator[Dispatch]:
    """Yield a dispatch for each merge pass. The passes alternate between two buffers, and end in the output."""
    pass_count = max((step.length - 1).bit_length(), 1)
    buffers = [step.out.buffer, Buffer(int64, step.rows * step.length)]
    source = None
    for n in range(pass_count):
        target = buffers[(pass_count - n - 1) % 2]
        yield _render_merge(step, 1 << n, source, target, limits)
        source = target


def _render_merge(step: SortStep, run_length: int, source: Buffer | None, target: Buffer, limits: Limits) -> Dispatch:
    """Return a dispatch that merges pairs of sorted runs of indices. A `source` of None stands for 0, 1, 2, ..."""
    shader = Shader(limits)
    length = step.length
    element = shader.global_thread_index()
    run = shader.load_parameter(run_length)

    def load_index_and_key(column: str) -> tuple[str, str]:
        index = shader.load(source, f"{row_start} + {column}") if source else shader.let(f"widen_signed({column})")
        return index, shader.load(step.keys.buffer, f"{row_start} + i32({index}.x)")

    with shader.block(f"if {element} < {step.rows * length}"):
        column = shader.let(f"{element} % {length}")
        row_start = shader.let(f"{element} / {length} * {length}")
        # `run` is a power of two, so `& -run` rounds down to the start of a run, and `^ run` gives the paired run.
        own_start = shader.let(f"{column} & -{run}")
        index, key = load_index_and_key(column)
        other_start = shader.let(f"min({own_start} ^ {run}, {length})")

        # Count the elements of the other run that precede this element. Among equal keys, the earlier run comes first.
        low = shader.let(other_start, "var")
        high = shader.let(f"min({other_start} + {run}, {length})", "var")
        with shader.block(f"while {low} < {high}"):
            middle = shader.let(f"{low} + ({high} - {low}) / 2")
            _, other_key = load_index_and_key(middle)
            precedes = f"less_i64({other_key}, {key}) || ({other_start} < {own_start} && equal_u64({other_key}, {key}))"
            shader.emit(f"if {precedes} {{ {low} = {middle} + 1; }} else {{ {high} = {middle}; }}")
        rank = f"{column} - {own_start} + {low} - {other_start}"
        shader.store(target, f"{row_start} + min({own_start}, {other_start}) + {rank}", index)
    return shader.dispatch(math.ceil(step.rows * length / THREADS))
