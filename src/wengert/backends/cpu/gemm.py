"""The matrix product: one function for each dtype, which takes sizes and strides at run time.

A task is a run of tiles of the result. For each stretch of the inner axis it packs the tile's part of B into panels
that stay in the second-level cache. It then takes six rows of A at a time, which stay in the first, across all the
panels, with the sums in registers.

The inner axis of A is a list of runs, and its rows may come from a table. So the windows of a convolution are read
where they lie in the image.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import instructions, machine
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, Variable, vector
from wengert.backends.cpu.machine import Library, Target
from wengert.compiler.kernels import Axes, Product
from wengert.core.dtypes import DType, float32, int64

ROWS = 6
DEPTH = 288  # the longest stretch of the inner axis
_TILE_BYTES = 1024  # the widest row of a tile
_AHEAD = 4  # rows of B that are asked for before they are packed
_TASK_WORK = 1 << 18  # multiplications

# For each thread: the panels of B, then six rows of A with a vector's room to spare.
SCRATCH = DEPTH * (_TILE_BYTES + ROWS * 8) + 64


class Arguments(NamedTuple):
    """What the function takes after its seven pointers. Strides are in bytes."""

    m: int
    n: int
    k: int
    a_row: int  # or 0 with a table of rows
    a_column: int  # within a run
    run: int
    b_row: int
    b_column: int
    tile_rows: int
    tile_columns: int
    stretch: int
    tiles: int
    tiles_per_task: int


class Job(NamedTuple):
    function: int
    tasks: int
    tables: Sequence[np.ndarray]  # of offsets in bytes: A and B for each product, A's rows, and A's runs
    numbers: Arguments


def job(step: Product, target: Target, threads: int) -> Job:
    """Only the depth and its runs decide the order of the additions."""
    (*stack, m, n), k, dtype = step.shape, step.depth, step.out.buffer.dtype
    rows, (*outer, (run, a_column)) = step.folds or ([(m, step.a.strides[-2])], [(k, step.a.strides[-1])])
    if outer:
        piece = next(size for size in range(min(run, DEPTH), 0, -1) if run % size == 0)
        stretch = math.ceil(k // piece / math.ceil(k // piece / (DEPTH // piece))) * piece
    else:
        piece = stretch = math.ceil(k / math.ceil(k / DEPTH))
    runs = _offsets([*outer, (math.ceil(run / piece), piece * a_column)])
    pairs = np.stack([_offsets(list(zip(stack, x.strides, strict=False))) for x in (step.a, step.b)], axis=1)
    a_row, table = (rows[0][1], runs[:1]) if len(rows) == 1 and rows[0][1] else (0, _offsets(rows))
    lanes = target.vector_bytes // dtype.itemsize
    vectors = min(_most_vectors(target), 1 << (math.ceil(n / lanes) - 1).bit_length())
    height, width, tiles, per_task = _tiling(len(pairs), (m, n, k), vectors * lanes, dtype, threads)
    a_row, a_column, b_row, b_column = (x * dtype.itemsize for x in (a_row, a_column, *step.b.strides[-2:]))
    numbers = Arguments(m, n, k, a_row, a_column, piece, b_row, b_column, height, width, stretch, tiles, per_task)
    tables = [x * dtype.itemsize for x in (pairs, table, runs)]
    return Job(_library(dtype, vectors, target)["gemm"], math.ceil(tiles / per_task), tables, numbers)


def _offsets(axes: Axes) -> np.ndarray:
    offsets = np.zeros(1, int64)
    for size, stride in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return offsets


def _most_vectors(target: Target) -> int:
    return 4 if target.vector_registers >= 32 else 2


def usual(target: Target) -> Library:
    """The function that most products use."""
    return _library(float32, _most_vectors(target), target)


@cache
def _library(dtype: DType, vectors: int, target: Target) -> Library:
    return machine.load([Gemm("gemm", dtype, vectors, target).f])


def _tiling(count: int, sizes: tuple[int, int, int], width: int, dtype: DType, threads: int) -> tuple[int, ...]:
    """For `count` products: the rows and columns of a tile, the number of tiles, and how many make a task."""
    m, n, k = sizes
    work = count * m * n * k
    workers = threads if work >= 2 * _TASK_WORK else 1
    down, across = 1, math.ceil(n * dtype.itemsize / _TILE_BYTES)
    while (tiles := count * down * across) % workers and tiles < 8 * workers:
        if n / across >= max(2 * width, m / down / 4):  # a cut between columns packs nothing twice
            across += 1
        elif m / down >= 2 * ROWS:
            down += 1
        else:
            break
    rows, columns = math.ceil(m / down / ROWS) * ROWS, math.ceil(n / across / width) * width
    tiles = count * math.ceil(m / rows) * math.ceil(n / columns)
    per_task = tiles if workers == 1 else max(1, min(_TASK_WORK * tiles // work, tiles // workers))
    return rows, columns, tiles, per_task


class Block(NamedTuple):
    """Six rows of A, for one stretch."""

    start: Register
    offsets: Sequence[Register]
    runs: Register  # points to the offset of each
    run: Register
    column: Register


class Gemm:
    """Emits `i64 (ptr arguments, i64 task, i64 thread)`.

    The pointers are to A, B, the result, the scratch, and the tables of a `Job`.
    """

    def __init__(self, name: str, dtype: DType, vectors: int, target: Target) -> None:
        self.f = f = Function(name, INT, [POINTER, INT, INT])
        self.dtype, self.size, self.element = dtype, dtype.itemsize, instructions.element(dtype)
        self.lanes = target.vector_bytes // self.size
        self.width = vectors * self.lanes
        self.vector = vector(self.element, self.lanes)
        arguments, task, thread = f.parameters
        a, b, out, scratch, offsets, rows_of_a, self.runs = ((arguments + 8 * n).load(POINTER) for n in range(7))
        self.given = given = {name: (arguments + 8 * n).load() for n, name in enumerate(Arguments._fields, 7)}
        self.no_offset = f.reserve(INT)
        self.no_offset.store(0)
        self.panels = scratch + thread * SCRATCH
        m, n, rows, columns = given["m"], given["n"], given["tile_rows"], given["tile_columns"]
        down, across = (m + rows - 1) // rows, (n + columns - 1) // columns
        first = task * given["tiles_per_task"]
        with f.loop(first, f.least(first + given["tiles_per_task"], given["tiles"])) as tile:
            product, top, left = tile // (down * across), tile // across % down * rows, tile % across * columns
            self.tile(
                a + (offsets + product * 16).load() + top * given["a_row"],
                rows_of_a + top * 8,
                b + (offsets + product * 16 + 8).load() + left * given["b_column"],
                out + ((product * m + top) * n + left) * self.size,
                f.least(rows, m - top),
                f.least(columns, n - left),
            )
        f.give(0)

    def tile(self, a: Register, table: Register, b: Register, out: Register, rows: Register, columns: Register) -> None:
        f, given = self.f, self.given
        with f.loop(0, given["k"], given["stretch"]) as start:
            depth = f.least(given["stretch"], given["k"] - start)
            self.pack_b(b + start * given["b_row"], depth, columns)
            runs = self.runs + start // given["run"] * 8
            with f.loop(0, rows, ROWS) as top:
                height = f.least(ROWS, rows - top)
                # Past the end, the last row is repeated.
                offsets = [self.row_offset(table, top + f.least(n, height - 1)) for n in range(ROWS)]
                block = self.packed(Block(a, offsets, runs, given["run"], given["a_column"]), depth)
                with f.loop(0, columns, self.width) as left:
                    corner = out + (top * given["n"] + left) * self.size
                    sums = self.multiply(block, self.panels + left * depth * self.size, depth, corner)
                    self.write(sums, corner, height, f.least(self.width, columns - left), start > 0)

    def row_offset(self, table: Register, row: Register) -> Register:
        pitch = self.given["a_row"]
        return row * pitch + self.f.select(pitch.equals(0), table + row * 8, self.no_offset).load()

    @contextmanager
    def along(self, block: Block, depth: Register, step: int) -> Iterator[tuple[Register, Register]]:
        """A loop over the inner axis, with its counter times `step`, and where the block's column is."""
        f, entry = self.f, Variable(self.f, block.runs)
        with f.loop(0, depth * step, block.run * step) as first:
            at = Variable(f, block.start + entry.get().load())
            entry.set(entry.get() + 8)
            with f.loop(first, f.least(first + block.run * step, depth * step), step) as k:
                yield k, at.get()
                at.set(at.get() + block.column)

    def pack_b(self, b: Register, depth: Register, columns: Register) -> None:
        """Copy B into panels of `width` columns, row after row, with zeros past its last column."""
        f, size, width = self.f, self.size, self.width
        row, column = self.given["b_row"], self.given["b_column"]
        full = columns - columns % width
        by_rows, by_columns = column.equals(size), row.equals(size) & column.differs(size)

        def place(k: Register, left: Register) -> Register:
            return self.panels + (left * depth + k * width) * size

        with f.when(by_rows), f.loop(0, depth) as k, f.loop(0, full, width) as left:
            f.prefetch(b + (k + _AHEAD) * row + left * size)
            place(k, left).store((b + k * row + left * size).load(vector(self.element, width)))
        blocks = depth - depth % self.lanes
        with f.when(by_columns), f.loop(0, full, self.lanes) as j, f.loop(0, blocks, self.lanes) as k:
            block = [(b + (j + n) * column + k * size).load(self.vector) for n in range(self.lanes)]
            corner = place(k, j - j % width) + j % width * size
            for n, line in enumerate(self.transposed(block)):
                (corner + n * width * size).store(line)
        with f.loop(0, columns, width) as left:
            done = f.select(left < full, f.select(by_rows, depth, f.select(by_columns, blocks, 0)), 0)
            with f.loop(done, depth) as k:
                line = place(k, left)
                line.store(instructions.constant(f, 0, self.dtype, width))
                with f.loop(0, f.least(width, columns - left)) as j:
                    (line + j * size).store((b + k * row + (left + j) * column).load(self.element))

    def transposed(self, lines: list[Register]) -> list[Register]:
        """Swaps the off-diagonal blocks of ever larger squares."""
        n, span = len(lines), 1
        while span < n:
            upper = [j + n - span if j & span else j for j in range(n)]
            lower = [j + n if j & span else j + span for j in range(n)]
            lines = [self.f.shuffle(lines[i & ~span], lines[i | span], lower if i & span else upper) for i in range(n)]
            span *= 2
        return lines

    def packed(self, block: Block, depth: Register) -> Block:
        """The rows of a transposed A lie side by side and its columns far apart, so it is copied first."""
        f, size, room = self.f, self.size, self.panels + DEPTH * _TILE_BYTES
        first, *others = block.offsets
        packs = reduce(and_, [(offset - first).equals(n * size) for n, offset in enumerate(others, 1)])
        with f.when(packs), self.along(block, depth, ROWS * size) as (k, at):
            (room + k).store((at + first).load(vector(self.element, ROWS)))
        return Block(
            f.select(packs, room, block.start + first),
            [f.value(0), *[offset - first for offset in others]],
            f.select(packs, self.no_offset, block.runs),
            f.select(packs, depth, block.run),
            f.select(packs, ROWS * size, block.column),
        )

    def multiply(self, block: Block, panel: Register, depth: Register, out: Register) -> list[list[Register]]:
        f, vectors = self.f, range(self.width // self.lanes)
        sums = [
            [Variable(f, instructions.constant(f, 0, self.dtype, self.lanes)) for _ in vectors] for _ in range(ROWS)
        ]
        for n in range(ROWS):
            f.prefetch(out + self.given["n"] * (n * self.size))
        with self.along(block, depth, self.width * self.size) as (k, at):
            line = [(panel + k + n * self.lanes * self.size).load(self.vector) for n in vectors]
            for offset, row in zip(block.offsets, sums, strict=True):
                factor = f.splat((at + offset).load(self.element), self.lanes)
                for part, total in zip(line, row, strict=True):
                    total.set(
                        f.call(self.vector, f"llvm.fmuladd.{instructions.suffix(part)}", factor, part, total.get())
                    )
        return [[total.get() for total in row] for row in sums]

    def write(
        self, sums: list[list[Register]], out: Register, height: Register, width: Register, adds: Register
    ) -> None:
        """Store the sums or add them to the result. A block at the edge goes through the stack."""
        f, size, pitch = self.f, self.size, self.given["n"] * self.size
        whole, spare = height.equals(ROWS) & width.equals(self.width), f.reserve(f"[{ROWS * self.width * size} x i8]")
        corner, stride = f.select(whole, out, spare), f.select(whole, pitch, self.width * size)
        places = [corner + stride * i + n * self.lanes * size for i, row in enumerate(sums) for n in range(len(row))]
        totals = [Variable(f, total) for row in sums for total in row]
        with f.when(whole & adds):
            for place, total in zip(places, totals, strict=True):
                total.set(total.get().apply("fadd", place.load(self.vector)))
        for place, total in zip(places, totals, strict=True):
            place.store(total.get())
        even = width - width % self.lanes
        with f.unless(whole), f.loop(0, height) as i:
            for start, stop, lanes in ((f.value(0), even, self.lanes), (even, width, 1)):
                with f.loop(start, stop, lanes) as j:
                    type, place = vector(self.element, lanes), out + i * pitch + j * size
                    value = (spare + (i * self.width + j) * size).load(type)
                    place.store(f.select(adds, value.apply("fadd", place.load(type)), value))
