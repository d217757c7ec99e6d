"""Kernels over a matrix whose sizes come at run time. A row is at least one vector long."""

from __future__ import annotations

import math
from collections.abc import Sequence

from wengert.backends.cpu import instructions
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, vector
from wengert.backends.cpu.loops import Loops
from wengert.compiler.kernels import Access, Buffer, Nest, Store
from wengert.core.dtypes import DType, float64

_ROWS_AT_ONCE = 4


def sharing(rows: int, length: int, lanes: int, wanted: int) -> tuple[tuple[int, ...], int]:
    """The last arguments of `elementwise`, and its tasks: each has some rows, or a piece of one."""
    height, pieces = math.ceil(rows / wanted), max(wanted // rows, 1)
    width = math.ceil(length / lanes / pieces) * lanes
    pieces = max(length // width, 1)  # the last takes what is left, so that no two write the same element
    return (rows, length, height, width, pieces), math.ceil(rows / height) * pieces


def elementwise(store: Store, buffers: Sequence[Buffer], lanes: int, streams: bool) -> Function:
    """Takes a pointer for each buffer, the bytes between the rows of each, and what `sharing` gives."""
    f, count = Function("sweep", INT, [POINTER, INT, INT]), len(buffers)
    arguments, task, _ = f.parameters
    pointers = [(arguments + 8 * n).load(POINTER) for n in range(count)]
    *pitches, rows, length, height, width, pieces = ((arguments + 8 * n).load() for n in range(count, 2 * count + 5))
    top, piece = task // pieces * height, task % pieces
    stop = f.select((piece + 1).equals(pieces), length, (piece + 1) * width)
    with f.loop(top, f.least(top + height, rows)) as row:
        starts = {x: pointer + row * pitch for x, pointer, pitch in zip(buffers, pointers, pitches, strict=True)}
        with f.loop(piece * width, stop, lanes) as column:
            at = f.least(column, stop - lanes)  # the last vector overlaps the one before it

            def base(access: Access) -> Register:
                return starts[access.buffer] + at * (access.strides[0] * access.buffer.dtype.itemsize)

            Loops(f, Nest((lanes,), [store]), lanes, base, {}, {}, [store.access] * streams).run()
    if streams:
        f.fence()
    f.give(0)
    return f


def column_sums(dtype: DType, lanes: int) -> Function:
    """Takes the matrix, a float64 row for each task, the two sizes, and the rows of a task."""
    f, size = Function("sums", INT, [POINTER, INT, INT]), dtype.itemsize
    arguments, task, _ = f.parameters
    x, totals = ((arguments + at).load(POINTER) for at in (0, 8))
    rows, length, chunk = ((arguments + at).load() for at in (16, 24, 32))
    own, top, even = totals + task * length * 8, task * chunk, length - length % lanes
    bottom = f.least(top + chunk, rows)

    def add(row: Register, count: int) -> None:
        for start, stop, step in ((f.value(0), even, lanes), (even, length, 1)):
            with f.loop(start, stop, step) as column:
                total = (own + column * 8).load(vector("double", step))
                for n in range(count):
                    term = (x + ((row + n) * length + column) * size).load(vector(instructions.element(dtype), step))
                    total = total.apply("fadd", instructions.cast(f, term, dtype, float64))
                (own + column * 8).store(total)

    with f.loop(0, length) as column:
        (own + column * 8).store(0)
    rest = bottom - (bottom - top) % _ROWS_AT_ONCE
    with f.loop(top, rest, _ROWS_AT_ONCE) as row:
        add(row, _ROWS_AT_ONCE)
    with f.loop(rest, bottom) as row:
        add(row, 1)
    f.give(0)
    return f
