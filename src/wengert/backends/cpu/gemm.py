"""The matrix product: one function for each dtype, which takes sizes and strides at run time.

A task is a run of tiles of the result. For each stretch of the inner axis it packs the tile's part of B into panels
that stay in the second-level cache. It then takes six rows of A at a time, which stay in the first, across all the
panels, with the sums in registers.

The inner axis of A is a list of runs, and its rows may come from a table. So the windows of a convolution are read
where they lie in the image.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import instructions, machine
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, Variable, vector
from wengert.backends.cpu.machine import Library, Target
from wengert.compiler.kernels import Axes, MatmulStep
from wengert.core.dtypes import DType, float32, int64

ROWS = 6
DEPTH = 576  # the longest stretch of the inner axis
_TILE_BYTES = 512  # the widest row of a tile
_TALL = 384  # rows of a tile, beside which packing B costs next to nothing
_UNROLL = 4
_GROUP = 8  # blocks of a transposed A that are packed together, so that each cache line is fetched once
_AHEAD = 6  # steps of the inner axis that are asked for before they are packed
_LINE = 64  # bytes
_TASK_WORK = 1 << 18  # multiplications

_BLOCK_BYTES = DEPTH * ROWS * 8 + _LINE
SCRATCH = DEPTH * _TILE_BYTES + _GROUP * _BLOCK_BYTES  # for each thread: the panels of B, then blocks of A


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
    adds: bool


class Job(NamedTuple):
    function: int
    tasks: int
    tables: Sequence[np.ndarray]  # of offsets in bytes: A and B for each product, A's rows, and A's runs
    numbers: Arguments


def job(step: MatmulStep, target: Target, threads: int) -> Job:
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
    numbers = Arguments(
        m, n, k, a_row, a_column, piece, b_row, b_column, height, width, stretch, tiles, per_task, step.adds
    )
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


@machine.once
def _library(dtype: DType, vectors: int, target: Target) -> Library:
    return machine.load([Gemm("gemm", dtype, vectors, target).f])


def _tiling(
    count: int, sizes: tuple[int, int, int], width: int, dtype: DType, threads: int
) -> tuple[int, int, int, int]:
    """For `count` products: the rows and columns of a tile, the number of tiles, and how many make a task."""
    m, n, k = sizes
    work = count * m * n * k
    workers = threads if work >= 2 * _TASK_WORK else 1
    down, across = 1, math.ceil(n * dtype.itemsize / _TILE_BYTES)
    if workers > 1:  # with more tiles than threads, a slow one holds up the others less
        down = max(1, min(m // _TALL, 8 * workers // (count * across)))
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


class Shelf(NamedTuple):
    """The packed blocks of A that have yet to be used."""

    first: Variable
    left: Variable


class Strip(NamedTuple):
    """Some columns of the B that is packed next, which a block asks for while it computes."""

    start: Register
    pitch: Register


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
        self.strip = max(self.width * self.size // 2, _LINE)  # bytes
        self.zeros = instructions.constant(f, 0, dtype, self.width)
        arguments, task, thread = f.parameters
        a, b, out, scratch, offsets, rows_of_a, self.runs = ((arguments + 8 * n).load(POINTER) for n in range(7))
        self.given = given = {name: (arguments + 8 * n).load() for n, name in enumerate(Arguments._fields, 7)}
        self.no_offset = f.reserve(INT)
        self.no_offset.store(0)
        self.panels = scratch + thread * SCRATCH
        self.blocks = self.panels + DEPTH * _TILE_BYTES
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
        f, given, pitch = self.f, self.given, self.given["n"] * self.size
        with f.loop(0, given["k"], given["stretch"]) as start:
            depth = f.least(given["stretch"], given["k"] - start)
            self.pack_b(b + start * given["b_row"], depth, columns)
            runs, adds = self.runs + start // given["run"] * 8, (start | given["adds"]).differs(0)
            is_last, row_bytes = (start + depth).equals(given["k"]), columns * self.size
            coming = f.select(is_last, b + row_bytes, b + (start + depth) * given["b_row"])
            waits_for_b = given["b_column"].equals(self.size) & (rows < _TALL // 2)
            asked = Variable(f, f.select(waits_for_b, 0, row_bytes))
            shelf = Shelf(Variable(f, self.blocks), Variable(f, 0))
            with f.loop(0, rows, ROWS) as top:
                # Past the end, the last row is computed and stored again.
                numbers = [f.least(top + n, rows - 1) for n in range(ROWS)]
                lying = Block(a, [self.row_offset(table, n) for n in numbers], runs, given["run"], given["a_column"])
                block = self.packed(lying, depth, shelf, (rows - top) // ROWS)
                with f.loop(0, columns, self.width) as left:
                    places = [out + n * pitch + left * self.size for n in numbers]
                    for place in places:
                        f.prefetch(place)
                    strip = Strip(coming + asked.get(), f.select(asked.get() < row_bytes, given["b_row"], 0))
                    asked.set(f.least(asked.get() + self.strip, row_bytes))
                    sums = self.multiply(block, self.panels + left * depth * self.size, depth, strip)
                    self.write(sums, places, columns - left, adds)

    def row_offset(self, table: Register, row: Register) -> Register:
        pitch = self.given["a_row"]
        return row * pitch + self.f.select(pitch.equals(0), table + row * 8, self.no_offset).load()

    def along(self, block: Block, depth: Register, unroll: int, body: Callable[[Register], None]) -> None:
        """Emit `body` for each step of the inner axis. It is told where the block's column is."""
        f, entry = self.f, Variable(self.f, block.runs)
        with f.loop(0, depth, block.run) as first:
            at, left = Variable(f, block.start + entry.get().load()), f.least(block.run, depth - first)
            entry.set(entry.get() + 8)
            for times, count in [(unroll, left // unroll), (1, left % unroll)] if unroll > 1 else [(1, left)]:
                with f.loop(0, count):
                    for _ in range(times):
                        body(at.get())
                        at.set(at.get() + block.column)

    def pack_b(self, b: Register, depth: Register, columns: Register) -> None:
        """Copy B into panels of `width` columns, row after row. What lies past its last column is never stored."""
        f, size, width, lanes = self.f, self.size, self.width, self.lanes
        row, column, line = self.given["b_row"], self.given["b_column"], vector(self.element, self.width)
        full, padded = columns - columns % width, (columns + (width - 1)) // width * width
        by_rows = column.equals(size)
        by_columns = row.equals(size) & column.differs(size) & (depth > lanes - 1)

        def place(k: Register, j: Register) -> Register:
            return self.panels + ((j - j % width) * depth + k * width + j % width) * size

        def start_of(j: Register) -> Register:
            return b + f.least(j, columns - 1) * column

        with f.when(by_rows), f.loop(0, depth) as k:
            with f.loop(0, full, width) as left:
                for ahead in range(0, width * size, _LINE):
                    f.prefetch(b + (k + _AHEAD) * row + left * size + ahead)
                (self.panels + (left * depth + k * width) * size).store((b + k * row + left * size).load(line))
            with f.when(full < columns):
                place(k, full).store(instructions.load_first(f, b + k * row + full * size, self.zeros, columns - full))
        with f.when(by_columns), f.loop(0, padded, lanes) as j:
            starts = [start_of(j + n) for n in range(lanes)]
            with f.loop(0, depth, lanes) as k:
                k = f.least(k, depth - lanes)  # the last square overlaps the one before it
                corner = place(k, j)
                for n, part in enumerate(self.transposed([(x + k * size).load(self.vector) for x in starts])):
                    (corner + n * width * size).store(part)
        with f.unless(by_rows | by_columns), f.loop(0, padded) as j:
            source, target = start_of(j), place(f.value(0), j)
            with f.loop(0, depth) as k:
                (target + k * (width * size)).store((source + k * row).load(self.element))

    def transposed(self, lines: list[Register]) -> list[Register]:
        """Swaps the off-diagonal blocks of ever larger squares."""
        n, span = len(lines), 1
        while span < n:
            upper = [j + n - span if j & span else j for j in range(n)]
            lower = [j + n if j & span else j + span for j in range(n)]
            lines = [self.f.shuffle(lines[i & ~span], lines[i | span], lower if i & span else upper) for i in range(n)]
            span *= 2
        return lines

    def packed(self, block: Block, depth: Register, shelf: Shelf, whole_blocks: Register) -> Block:
        """The rows of a transposed A lie side by side and its columns far apart, so it is copied first."""
        f, size, (first, *others) = self.f, self.size, block.offsets
        packs = self.given["a_row"].equals(size) & (whole_blocks > 0)
        with f.when(packs & shelf.left.get().equals(0)):
            count = f.least(whole_blocks, _GROUP)
            target = Variable(f, self.blocks)

            def copy(at: Register) -> None:
                with f.loop(0, count) as n:
                    source = at + first + n * (ROWS * size)
                    f.prefetch(source + block.column * _AHEAD)
                    (target.get() + n * _BLOCK_BYTES).store(source.load(vector(self.element, ROWS)))
                target.set(target.get() + ROWS * size)

            self.along(block, depth, 1, copy)
            shelf.first.set(self.blocks)
            shelf.left.set(count)
        room = shelf.first.get()
        shelf.first.set(room + _BLOCK_BYTES)
        shelf.left.set(shelf.left.get() - packs.convert("zext", INT))
        return Block(
            f.select(packs, room, block.start + first),
            [f.value(0), *[offset - first for offset in others]],
            f.select(packs, self.no_offset, block.runs),
            f.select(packs, depth, block.run),
            f.select(packs, ROWS * size, block.column),
        )

    def multiply(self, block: Block, panel: Register, depth: Register, strip: Strip) -> list[list[Variable]]:
        f, starts = self.f, range(0, self.width * self.size, self.lanes * self.size)
        sums = [[Variable(f, instructions.constant(f, 0, self.dtype, self.lanes)) for _ in starts] for _ in range(ROWS)]
        cursor, wanted = Variable(f, panel), Variable(f, strip.start)

        def step(at: Register) -> None:
            line = [(cursor.get() + start).load(self.vector) for start in starts]
            cursor.set(cursor.get() + self.width * self.size)
            for ahead in range(0, self.strip, _LINE):
                f.prefetch(wanted.get() + ahead, level=2)
            wanted.set(wanted.get() + strip.pitch)
            for offset, row in zip(block.offsets, sums, strict=True):
                factor = f.splat((at + offset).load(self.element), self.lanes)
                for part, total in zip(line, row, strict=True):
                    total.set(instructions.multiply_add(f, factor, part, total.get()))

        self.along(block, depth, _UNROLL, step)
        return sums

    def write(self, sums: list[list[Variable]], rows: list[Register], room: Register, adds: Register) -> None:
        """Store the sums or add them to the result, where that has `room` for so many more columns.

        At its edge they go through the stack. Rows may repeat, so all are read before any is written.
        """
        f, size, line = self.f, self.size, vector(self.element, self.width)
        spare, is_edge = f.reserve(f"[{ROWS} x {line}]"), room < self.width
        spares = [spare + n * self.width * size for n in range(ROWS)]
        targets = [f.select(is_edge, *pair) for pair in zip(spares, rows, strict=True)]
        places = [
            (x + n * self.lanes * size, y) for x, row in zip(targets, sums, strict=True) for n, y in enumerate(row)
        ]
        with f.when(adds):
            with f.when(is_edge, is_rare=True):
                for place, row in zip(spares, rows, strict=True):
                    place.store(instructions.load_first(f, row, self.zeros, room))
            for place, total in places:
                total.set(total.get().apply("fadd", place.load(self.vector)))
        for place, total in places:
            place.store(total.get())
        with f.when(is_edge, is_rare=True), f.loop(0, room, self.lanes) as j:
            for place, row in zip(spares, rows, strict=True):
                instructions.store_first(f, row + j * size, (place + j * size).load(self.vector), room - j)
