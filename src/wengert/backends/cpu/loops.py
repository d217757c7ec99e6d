"""Emits the loops of a nest.

The last loop runs on vectors. What is left over at its end runs once more, on a shorter vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from wengert.backends.cpu import schedule
from wengert.backends.cpu.accumulators import SHORT, Total, total_dtype
from wengert.backends.cpu.body import Body
from wengert.backends.cpu.builder import Function, Operand, Register
from wengert.compiler.kernels import Access, LoopNest, Store
from wengert.core.ir.scalar import Expr

Bounds = dict[int, tuple[Operand, Operand]]  # of the loops that run only in part


class Loops:
    """Emits one nest: its free loops outside, and inside them its reduced loops with their running totals."""

    def __init__(
        self,
        f: Function,
        nest: LoopNest,
        lanes: int,
        base: Callable[[Access], Register],
        bounds: Bounds,
        counters: dict[int, Register],
        streamed: Sequence[Access] = (),
    ) -> None:
        self.f, self.nest, self.lanes, self.bounds, self.counters = f, nest, lanes, bounds, counters
        self.body = Body(f, nest, lanes == 1, base, counters, streamed)
        self.last = self.body.last
        axes = [axis for axis in range(len(nest.shape)) if axis not in counters]
        self.free, self.reduced = ([axis for axis in axes if (axis in nest.reduced) == on] for on in (False, True))
        self.folds = [store for store in self.body.stores if store.combine]
        self.terms = math.prod(nest.shape[axis] for axis in self.reduced)
        self.hoisted: dict[Expr, Register] = {}
        self.ahead: Sequence[tuple[Access, int]] = ()

    def run(self, ahead: Sequence[tuple[Access, int]] = ()) -> None:
        """Along the way it fetches into the cache what lies so many bytes beyond each access `ahead`."""
        self.ahead = ahead
        if self.last in self.free and schedule.sums_by_rows(self.nest):
            self.loop(self.free[:-1], 1, self.reduce_by_rows)
        elif self.free and schedule.folds_abreast(self.nest):
            self.loop(self.free[:-1], 1, self.reduce_abreast)
        else:
            self.loop(self.free, 1, self.reduce)

    def range_of(self, axis: int) -> tuple[Operand, Operand]:
        return self.bounds.get(axis, (0, self.nest.shape[axis]))

    def loop(self, axes: Sequence[int], lanes: int, body: Callable[[int], None]) -> None:
        """Emit `body` inside the loops `axes`. It is told how many lanes it has."""
        if not axes:
            body(lanes)
            return
        f, axis, extent = self.f, axes[0], self.nest.shape[axes[0]]
        (start, stop), step = self.range_of(axis), self.lanes if axis == self.last else 1
        if axis == self.last and len(self.counters) == len(self.nest.shape) - 1:
            self.hoisted = self.body.evaluate([node for node in self.body.nodes if node in self.body.steady], 1, {})
        even = extent - extent % step
        if even:
            with f.loop(start, stop if even == extent else f.least(stop, even), step) as self.counters[axis]:
                self.loop(axes[1:], step if axis == self.last else lanes, body)
        if even < extent:
            with f.when(f.value(stop).equals(extent)):
                self.counters[axis] = f.value(even)
                self.loop(axes[1:], extent - even, body)
        self.counters.pop(axis)

    def total(self, store: Store, terms: int, lanes: int) -> Total:
        combine, dtype = str(store.combine), store.value.dtype
        return Total(self.f, combine, total_dtype(combine, dtype, terms), dtype, lanes)

    def totals(self, lanes: int) -> list[Total]:
        """For `lanes` results. Where the last loop is reduced, a vector's terms are first folded among themselves."""
        if self.last not in self.reduced:
            return [self.total(store, self.terms, lanes) for store in self.folds]
        steps = math.ceil(self.nest.shape[-1] / self.lanes) * self.terms // self.nest.shape[-1]

        def in_one_register(store: Store) -> Total:
            """Of the four that a step has at most. Float64 needs twice the room."""
            is_widened = total_dtype(str(store.combine), store.value.dtype, steps) != store.value.dtype
            return self.total(store, steps, max(self.lanes // (8 if is_widened else 4), min(self.lanes, 4)))

        return list(map(in_one_register, self.folds))

    def reduce(self, lanes: int) -> None:
        totals = self.totals(lanes)
        self.loop(self.reduced, lanes, partial(self.step, totals))
        self.finish(totals, lanes)

    def reduce_abreast(self, _: int) -> None:
        """Folds several rows at once. Memory then has more requests in flight, and what they share is loaded once."""
        f, axis, count = self.f, self.free[-1], schedule.abreast(self.nest)
        start, stop = map(f.value, self.range_of(axis))
        share = (stop - start + (count - 1)) // count
        with f.loop(start, start + share) as first:
            rows = [(f.least(first + share * n, stop - 1), self.totals(1)) for n in range(count)]

            def for_each_row(emit: Callable[[list[Total], int], None], lanes: int) -> None:
                for row, totals in rows:
                    self.counters[axis] = row
                    emit(totals, lanes)
                del self.counters[axis]

            self.loop(self.reduced, 1, partial(for_each_row, self.step))
            for_each_row(self.finish, 1)

    def reduce_by_rows(self, _: int) -> None:
        """Keeps the totals of a block of columns on the stack, and adds a few rows at a time.

        Those lie far apart, so that each goes on where one of the step before ended, as the prefetcher expects.
        """
        f, last, outer_bounds, (*others, inner) = self.f, self.free[-1], self.bounds, self.reduced
        (start, stop), rows, count = self.range_of(last), self.nest.shape[inner], schedule.abreast(self.nest)
        rooms = [f.reserve(f"[{min(self.nest.shape[last], schedule.COLUMNS)} x i64]") for _ in self.folds]

        def place(room: Register, total: Total) -> Register:
            return room + (self.counters[last] - left) * total.dtype.itemsize

        def keep(totals: Sequence[Total]) -> None:
            for room, total in zip(rooms, totals, strict=True):
                place(room, total).store(total.variable.get())

        def kept(lanes: int) -> list[Total]:
            totals = self.totals(lanes)
            for room, total in zip(rooms, totals, strict=True):
                total.variable.set(place(room, total).load(total.variable.type))
            return totals

        def add_rows(numbers: Sequence[Register], lanes: int) -> None:
            parts = [self.total(store, SHORT, lanes) for store in self.folds]
            for row in numbers:
                self.counters[inner] = row
                self.step(parts, lanes)
            del self.counters[inner]
            totals = kept(lanes)
            for total, part in zip(totals, parts, strict=True):
                total.take(part.variable.get(), part.dtype)
            keep(totals)

        def all_rows(_: int) -> None:
            share = rows // count
            with f.loop(0, share) as first:
                self.loop([last], 1, partial(add_rows, [first + share * n for n in range(count)]))
            if rows % count:
                with f.loop(share * count, rows) as row:
                    self.loop([last], 1, partial(add_rows, [row]))

        with f.loop(start, stop, schedule.COLUMNS) as left:
            self.bounds = outer_bounds | {last: (left, f.least(left + schedule.COLUMNS, stop))}
            self.loop([last], 1, lambda lanes: keep(self.totals(lanes)))
            self.loop(others, 1, all_rows)
            self.loop([last], 1, lambda lanes: self.finish(kept(lanes), lanes))
        self.bounds = outer_bounds

    def step(self, totals: Sequence[Total], lanes: int) -> None:
        body = self.body
        values = body.evaluate(body.nodes, lanes, dict(self.hoisted))
        for access, distance in self.ahead:
            for line in range(0, lanes * access.buffer.dtype.itemsize, 64):
                self.f.prefetch(body.address(access, None) + (distance + line))
        for store in body.stores:
            if store.combine is None:
                shift = None if store.shift is None else values[store.shift]
                body.store(store.access, body.spread(values[store.value], lanes), shift)
        for store, total in zip(self.folds, totals, strict=True):
            total.take(body.spread(values[store.value], lanes), store.value.dtype)

    def finish(self, totals: Sequence[Total], lanes: int) -> None:
        for store, total in zip(self.folds, totals, strict=True):
            self.body.store(store.access, total.result(lanes), None)
