"""The matrix product: one function for each dtype, which takes sizes and strides at run time.

A task is a run of tiles of the result. For each stretch of the inner axis it packs the tile's part of B into panels
that stay in the second-level cache. It then takes six rows of A at a time, which stay in the first, across all the
panels, with the sums in registers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from wengert.backends.cpu import instructions
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, Variable, vector
from wengert.backends.cpu.machine import Target
from wengert.core.dtypes import DType

ROWS = 6
DEPTH = 288  # the longest stretch of the inner axis
_TILE_BYTES = 1024  # the widest row of a tile
_TASK_WORK = 1 << 18  # multiplications

# For each thread: the panels of B, then six rows of A with a vector's room to spare.
SCRATCH = DEPTH * (_TILE_BYTES + ROWS * 8) + 64


class Arguments(NamedTuple):
    """What the function takes after its five pointers. Strides are in bytes."""

    m: int
    n: int
    k: int
    a_row: int
    a_column: int
    b_row: int
    b_column: int
    tile_rows: int
    tile_columns: int
    stretch: int
    tiles: int
    tiles_per_task: int


def panel_width(dtype: DType, target: Target) -> int:
    return target.vector_bytes // dtype.itemsize * (4 if target.vector_registers >= 32 else 2)


def tiling(
    count: int, sizes: tuple[int, int, int], strides: list[int], dtype: DType, target: Target, threads: int
) -> tuple[Arguments, int]:
    """The arguments for `count` products, and the number of tasks. Only `k` decides the order of the additions."""
    m, n, k = sizes
    width, work = panel_width(dtype, target), count * m * n * k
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
    stretch = math.ceil(k / math.ceil(k / DEPTH))
    a_row, a_column, b_row, b_column = (stride * dtype.itemsize for stride in strides)
    arguments = Arguments(m, n, k, a_row, a_column, b_row, b_column, rows, columns, stretch, tiles, per_task)
    return arguments, math.ceil(tiles / per_task)


class Gemm:
    """Emits `i64 (ptr arguments, i64 task, i64 thread)`.

    The pointers are to A, B, the result, the scratch, and a table with the offsets in A and B of each product.
    """

    def __init__(self, name: str, dtype: DType, target: Target) -> None:
        self.f = f = Function(name, INT, [POINTER, INT, INT])
        self.dtype, self.size, self.element = dtype, dtype.itemsize, instructions.element(dtype)
        self.lanes, self.width = target.vector_bytes // self.size, panel_width(dtype, target)
        self.vector = vector(self.element, self.lanes)
        arguments, task, thread = f.parameters
        a, b, out, scratch, offsets = ((arguments + 8 * n).load(POINTER) for n in range(5))
        self.given = given = {name: (arguments + 8 * n).load() for n, name in enumerate(Arguments._fields, 5)}
        self.panels = scratch + thread * SCRATCH
        m, n, rows, columns = given["m"], given["n"], given["tile_rows"], given["tile_columns"]
        down, across = (m + rows - 1) // rows, (n + columns - 1) // columns
        first = task * given["tiles_per_task"]
        with f.loop(first, f.least(first + given["tiles_per_task"], given["tiles"])) as tile:
            product, top, left = tile // (down * across), tile // across % down * rows, tile % across * columns
            self.tile(
                a + (offsets + product * 16).load() + top * given["a_row"],
                b + (offsets + product * 16 + 8).load() + left * given["b_column"],
                out + ((product * m + top) * n + left) * self.size,
                f.least(rows, m - top),
                f.least(columns, n - left),
            )
        f.give(0)

    def tile(self, a: Register, b: Register, out: Register, rows: Register, columns: Register) -> None:
        f, given = self.f, self.given
        with f.loop(0, given["k"], given["stretch"]) as start:
            depth = f.least(given["stretch"], given["k"] - start)
            self.pack_b(b + start * given["b_row"], depth, columns)
            with f.loop(0, rows, ROWS) as top:
                height = f.least(ROWS, rows - top)
                first, row, column = self.rows_of_a(a + top * given["a_row"] + start * given["a_column"], depth, height)
                offsets = [f.least(n, height - 1) * row for n in range(ROWS)]  # past the end, repeat the last row
                with f.loop(0, columns, self.width) as left:
                    corner = out + (top * given["n"] + left) * self.size
                    sums = self.multiply(first, offsets, column, self.panels + left * depth * self.size, depth, corner)
                    self.write(sums, corner, height, f.least(self.width, columns - left), start > 0)

    def pack_b(self, b: Register, depth: Register, columns: Register) -> None:
        """Copy B into panels of `width` columns, row after row, with zeros past its last column."""
        f, size, width = self.f, self.size, self.width
        row, column = self.given["b_row"], self.given["b_column"]
        full = columns - columns % width
        by_rows, by_columns = column.equals(size), row.equals(size) & column.differs(size)

        def place(k: Register, left: Register) -> Register:
            return self.panels + (left * depth + k * width) * size

        with f.when(by_rows), f.loop(0, depth) as k, f.loop(0, full, width) as left:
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

    def rows_of_a(self, a: Register, depth: Register, height: Register) -> list[Register]:
        """Where to read six rows, and their two strides. A transposed A has them far apart, and is packed first."""
        f, size, row, column = self.f, self.size, self.given["a_row"], self.given["a_column"]
        packs, packed = row.equals(size) & height.equals(ROWS), self.panels + DEPTH * _TILE_BYTES
        with f.when(packs), f.loop(0, depth) as k:
            (packed + k * (ROWS * size)).store((a + k * column).load(vector(self.element, ROWS)))
        return [f.select(packs, packed, a), row, f.select(packs, ROWS * size, column)]

    def multiply(
        self, a: Register, offsets: list[Register], column: Register, panel: Register, depth: Register, out: Register
    ) -> list[list[Register]]:
        f, vectors = self.f, range(self.width // self.lanes)
        sums = [[Variable(f, instructions.constant(f, 0, self.dtype, self.lanes)) for _ in vectors] for _ in offsets]
        keep, data = f.constant("i32", "3"), f.constant("i32", "1")
        for n in range(ROWS):
            f.call("void", "llvm.prefetch.p0", out + self.given["n"] * (n * self.size), data, keep, data)
        at, step = Variable(f, a), self.width * self.size
        with f.loop(0, depth * step, step) as k:
            line = [(panel + k + n * self.lanes * self.size).load(self.vector) for n in vectors]
            for offset, row in zip(offsets, sums, strict=True):
                factor = f.splat((at.get() + offset).load(self.element), self.lanes)
                for part, total in zip(line, row, strict=True):
                    total.set(
                        f.call(self.vector, f"llvm.fmuladd.{instructions.suffix(part)}", factor, part, total.get())
                    )
            at.set(at.get() + column)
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
        with f.unless(whole), f.loop(0, height) as i, f.loop(0, width) as j:
            place, value = out + i * pitch + j * size, (spare + (i * self.width + j) * size).load(self.element)
            place.store(f.select(adds, value.apply("fadd", place.load(self.element)), value))
