"""Kernels over a stack of matrices whose sizes come at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from wengert.backends.cpu import instructions
from wengert.backends.cpu.accumulators import Total, neutral, total_dtype
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, vector
from wengert.backends.cpu.loops import Loops
from wengert.compiler.kernels import Access, Buffer, LoopNest, Store
from wengert.core.dtypes import DType

_ROWS_AT_ONCE = 4


def sharing(rows: int, length: int, lanes: int, wanted: int) -> tuple[tuple[int, ...], int]:
    """The last arguments of `elementwise`, and its tasks: each has some rows, or a piece of one."""
    height, pieces = math.ceil(rows / wanted), max(wanted // rows, 1)
    width = math.ceil(length / lanes / pieces) * lanes
    pieces = max(length // width, 1)  # the last takes what is left, so that no two write the same element
    return (rows, length, height, width, pieces), math.ceil(rows / height) * pieces


def elementwise(store: Store, buffers: Sequence[Buffer], lanes: int, streams: bool) -> Function:
    """A row is at least one vector long.

    It takes a pointer for each buffer, the bytes between the matrices of each and between their rows, the rows of one
    matrix, and what `sharing` gives for the rows of all.
    """
    f, count = Function("sweep", INT, [POINTER, INT, INT]), len(buffers)
    arguments, task, _ = f.parameters
    pointers = [(arguments + 8 * n).load(POINTER) for n in range(count)]
    *steps, period, rows, length, height, width, pieces = (
        (arguments + 8 * n).load() for n in range(count, 3 * count + 6)
    )
    top, piece = task // pieces * height, task % pieces
    stop = f.select((piece + 1).equals(pieces), length, (piece + 1) * width)
    with f.loop(top, f.least(top + height, rows)) as row:
        matrix, within = row // period, row % period
        starts = {x: pointers[n] + matrix * steps[n] + within * steps[count + n] for n, x in enumerate(buffers)}
        with f.loop(piece * width, stop, lanes) as column:
            at = f.least(column, stop - lanes)  # the last vector overlaps the one before it

            def base(access: Access) -> Register:
                return starts[access.buffer] + at * (access.strides[0] * access.buffer.dtype.itemsize)

            Loops(f, LoopNest((lanes,), [store]), lanes, base, {}, {}, [store.access] * streams).run()
    if streams:
        f.fence()
    f.give(0)
    return f


class Folds:
    """Folds the rows of each matrix in a stack, which a task does for a `chunk` of the rows of a `group` of matrices.

    It takes the stack, room for the totals of each chunk, the three sizes, `chunk` and `group`.
    """

    def __init__(self, combine: str, dtype: DType, lanes: int) -> None:
        self.f = f = Function("folds", INT, [POINTER, INT, INT])
        self.combine, self.dtype, self.wide, self.lanes = combine, dtype, total_dtype(combine, dtype), lanes
        arguments, task, _ = f.parameters
        x, out = ((arguments + at).load(POINTER) for at in (0, 8))
        count, rows, length, chunk, group = ((arguments + 8 * n).load() for n in range(2, 7))
        parts = (rows + chunk - 1) // chunk
        first, part = task // parts * group, task % parts
        height = f.least(chunk, rows - part * chunk)
        with f.loop(first, f.least(first + group, count)) as matrix:
            source = x + (matrix * rows + part * chunk) * length * dtype.itemsize
            target = out + (part * count + matrix) * length * self.wide.itemsize
            with f.when(length.equals(1)):
                self.column(source, target, height)
            with f.when(length > 1):
                self.wide_columns(source, target, height, length)
                self.last_columns(source, target, height, length)
        f.give(0)

    def total(self) -> Total:
        return Total(self.f, self.combine, self.wide, self.wide, self.lanes)

    def some(self, place: Register, count: Register) -> Register:
        return instructions.load_first(self.f, place, neutral(self.f, self.combine, self.dtype, self.lanes), count)

    def load(self, place: Register) -> Register:
        return place.load(vector(instructions.element(self.dtype), self.lanes))

    def column(self, source: Register, target: Register, height: Register) -> None:
        f, total, size, even = self.f, self.total(), self.dtype.itemsize, height - height % self.lanes
        with f.loop(0, even, self.lanes) as row:
            total.take(self.load(source + row * size), self.dtype)
        total.take(self.some(source + even * size, height - even), self.dtype)
        target.store(total.result(1))

    def wide_columns(self, source: Register, target: Register, height: Register, length: Register) -> None:
        """Those that fill vectors. Their totals are in memory, so that each row is read in order."""
        f, even, share = self.f, length - length % self.lanes, height // _ROWS_AT_ONCE

        def take(rows: Sequence[Register]) -> None:
            with f.loop(0, even, self.lanes) as column:
                total, place = self.total(), target + column * self.wide.itemsize
                if rows:
                    total.variable.set(place.load(total.variable.type))
                for row in rows:
                    total.take(self.load(source + (row * length + column) * self.dtype.itemsize), self.dtype)
                place.store(total.variable.get())

        with f.when(even > 0):
            take([])
            with f.loop(0, share) as row:
                take([row + share * n for n in range(_ROWS_AT_ONCE)])
            with f.loop(share * _ROWS_AT_ONCE, height) as row:
                take([row])

    def last_columns(self, source: Register, target: Register, height: Register, length: Register) -> None:
        f, total, left = self.f, self.total(), length % self.lanes
        with f.when(left > 0):
            with f.loop(0, height) as row:
                total.take(self.some(source + ((row + 1) * length - left) * self.dtype.itemsize, left), self.dtype)
            instructions.store_first(f, target + (length - left) * self.wide.itemsize, total.variable.get(), left)
