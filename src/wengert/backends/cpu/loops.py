"""Emits the loops of a nest around the body that `loop_body` emits.

The *free* loops, which are not reduced, go outside. The reduced loops go inside them, with an accumulator for each
reduction. The nest's last axis is vectorized, and its remainder runs as one more iteration on a shorter vector. If
that axis has a symbolic extent, the remainder runs in a second loop, on masked vectors. There are two exceptions. With
`overlaps`, the last vector is moved back so that it ends with the row. With `is_inline`, the remainder runs on ever
narrower vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

from wengert.backends.cpu import instructions, schedule
from wengert.backends.cpu.accumulators import MAX_FLOAT32_TERMS, Accumulator, accumulator_dtype, identity_vector
from wengert.backends.cpu.builder import CACHE_LINE_BYTES, Function, Operand, Register
from wengert.backends.cpu.loop_body import BaseAddress, LoopBodyEmitter, SizeOperands, StreamedWrites
from wengert.compiler.kernels import LoopNest, Store
from wengert.core.ir.scalar import Expr
from wengert.core.sizes.numbers import Size, is_symbolic

Bounds = dict[int, tuple[Operand, Operand]]  # The start and the stop of each loop that covers only part of its axis.
_EmitIteration = Callable[[Register, int], None]  # Takes the counter of a loop, and the width of its vectors.

_MAX_MASKED_WIDTH = 16
_NARROW_WIDTH = 4


class LoopNestEmitter:
    """Emits one loop nest into `f`.

    Args:
        vector_width: The number of iterations of the last axis that run at once, each in a SIMD lane.
        bounds: The part of each axis that this task covers. By default, a loop covers its whole axis.
        counters: The counters of the loops that the caller has already opened, by axis.
        streamed: The stores that bypass the cache.
        prefetches: The memory to prefetch in each iteration.
        sizes: The registers of the nest's symbolic sizes.
        overlaps: Whether a row ends with a whole vector, which may repeat iterations of the previous vector.
        is_inline: Whether the nest is inlined into a compiled while loop or conditional. Its rows are then often short.
    """

    def __init__(
        self,
        f: Function,
        nest: LoopNest,
        vector_width: int,
        base_address: BaseAddress,
        *,
        bounds: Bounds | None = None,
        counters: dict[int, Register] | None = None,
        streamed: StreamedWrites | None = None,
        prefetches: Sequence[schedule.Prefetch] = (),
        sizes: SizeOperands | None = None,
        overlaps: bool = False,
        is_inline: bool = False,
    ) -> None:
        self.f = f
        self.nest = nest
        self.vector_width = vector_width
        self.bounds = bounds or {}
        self.counters = counters = dict(counters or {})
        self.prefetches = prefetches
        self.overlaps = overlaps
        self.is_inline = is_inline
        self.body = LoopBodyEmitter(
            f, nest, vector_width == 1, base_address, counters, streamed or {}, sizes or {}, is_inline
        )
        self.vector_axis = self.body.vector_axis
        axes = [axis for axis in range(len(nest.shape)) if axis not in counters]
        self.free_axes = [axis for axis in axes if axis not in nest.reduced]
        self.reduced_axes = [axis for axis in axes if axis in nest.reduced]
        self.reductions = [store for store in self.body.stores if store.combine]
        reduced_extents = [nest.shape[axis] for axis in self.reduced_axes]
        self.terms_per_result = math.inf if is_symbolic(reduced_extents) else math.prod(reduced_extents)
        self.hoisted: dict[Expr, Register] = {}  # The invariant nodes, computed just outside the innermost loop.

    def emit(self) -> None:
        if self.vector_axis in self.free_axes and schedule.is_long_column_reduction(self.nest):
            self._emit_loops(self.free_axes[:-1], 1, self._emit_column_reduction)
        elif self.free_axes and schedule.is_memory_bound_row_reduction(self.nest):
            self._emit_loops(self.free_axes[:-1], 1, self._emit_interleaved_row_reductions)
        else:
            self._emit_loops(self.free_axes, 1, self._emit_reduced_loops)

    def _bounds_of(self, axis: int) -> tuple[Operand, Operand]:
        return self.bounds.get(axis, (0, self.body.operand(self.nest.shape[axis])))

    def _emit_loops(self, axes: Sequence[int], vector_width: int, emit_body: Callable[[int], None]) -> None:
        """Emit the loops over `axes` around `emit_body`, which is called with the width of its vectors.

        That width is `vector_width`, unless the vectorized axis is among `axes`.
        """
        if not axes:
            emit_body(vector_width)
            return
        f = self.f
        axis, *inner_axes = axes
        size = self.nest.shape[axis]
        start, stop = self._bounds_of(axis)
        is_vectorized = axis == self.vector_axis
        step = self.vector_width if is_vectorized else 1

        def emit_iteration(counter: Register, width: int) -> None:
            self.counters[axis] = counter
            self._emit_loops(inner_axes, width if is_vectorized else vector_width, emit_body)
            del self.counters[axis]

        # Even the hoisted loads must not run if the loop is empty, because their buffers may then be empty too.
        with f.when(f.value(start) < stop) if is_vectorized and type(size) is Size else nullcontext():
            if is_vectorized and len(self.counters) == len(self.nest.shape) - 1:  # All other loops are open.
                invariant_nodes = [node for node in self.body.nodes if node in self.body.invariant]
                self.hoisted = self.body.evaluate(invariant_nodes, 1, {})
                # LLVM does not reliably move multiplications by symbolic strides out of the loop.
                self.body.row_addresses = {
                    access: self.body.address(access, None)
                    for access in (*self.nest.writes(), *self.nest.reads())
                    if access.strides[axis] and is_symbolic(access.strides[:axis])
                }
            if step == 1:
                with f.loop(start, stop) as counter:
                    emit_iteration(counter, 1)
            elif self.overlaps:
                last_start = f.value(self.body.operand(size)) - step
                with f.loop(start, stop, step) as counter:
                    emit_iteration(f.minimum(counter, last_start), step)
            elif type(size) is Size and self.is_inline:
                self._emit_loops_of_narrowing_vectors(f.value(start), f.value(stop), emit_iteration)
            elif type(size) is Size:
                self._emit_vector_loop_with_masked_remainder(f.value(start), f.value(stop), emit_iteration)
            else:
                self._emit_vector_loop(start, stop, size, emit_iteration)
        self.body.row_addresses = {}

    def _emit_vector_loop(self, start: Operand, stop: Operand, size: int, emit_iteration: _EmitIteration) -> None:
        f, step = self.f, self.vector_width
        remainder = size % step
        remainder_start = size - remainder
        if remainder_start:
            with f.loop(start, f.minimum(stop, remainder_start) if remainder else stop, step) as counter:
                emit_iteration(counter, step)
        if remainder:
            with f.when(f.value(stop).equals(size)):  # Only the task that reaches the end of the axis has a remainder.
                emit_iteration(f.value(remainder_start), remainder)

    def _emit_vector_loop_with_masked_remainder(
        self, start: Register, stop: Register, emit_iteration: _EmitIteration
    ) -> None:
        f, step = self.f, self.vector_width
        remainder_start = stop - (stop - start) % step
        with f.loop(start, remainder_start, step) as counter:
            emit_iteration(counter, step)
        masked_width = min(step, _MAX_MASKED_WIDTH)
        with f.loop(remainder_start, stop, masked_width) as counter:
            self.body.active_lanes = stop - counter
            emit_iteration(counter, masked_width)
            self.body.active_lanes = None

    def _emit_loops_of_narrowing_vectors(self, start: Register, stop: Register, emit_iteration: _EmitIteration) -> None:
        """Cover a short row without masks.

        Masked stores are slow on AMD processors, and a vector load has to wait if an element of it was just stored.
        """
        for width in dict.fromkeys([self.vector_width, min(self.vector_width, _NARROW_WIDTH), 1]):
            end = stop - (stop - start) % width
            with self.f.loop(start, end, width) as counter:
                emit_iteration(counter, width)
            start = end

    def _new_accumulator(self, store: Store, terms: float, vector_width: int) -> Accumulator:
        combine, dtype = str(store.combine), store.value.dtype
        return Accumulator(self.f, combine, accumulator_dtype(combine, dtype, terms), dtype, vector_width)

    def _new_accumulators(self, result_width: int) -> list[Accumulator]:
        """Return an accumulator for each reduction of the nest, which computes `result_width` results at once."""
        if self.vector_axis not in self.reduced_axes:
            return [self._new_accumulator(store, self.terms_per_result, result_width) for store in self.reductions]

        # All SIMD lanes contribute to the same result. An iteration spans up to 4 registers, whose terms are combined
        # with each other first, so that the accumulator needs only one register: a quarter of the vector width, or an
        # eighth if float32 terms are widened to float64. A short vector keeps up to 4 lanes.
        row_length, iterations = self.nest.shape[-1], self.terms_per_result
        if iterations < math.inf:
            iterations = math.ceil(row_length / self.vector_width) * iterations // row_length
        accumulators = []
        for store in self.reductions:
            is_widened = accumulator_dtype(str(store.combine), store.value.dtype, iterations) != store.value.dtype
            vector_width = max(self.vector_width // (8 if is_widened else 4), min(self.vector_width, 4))
            accumulators.append(self._new_accumulator(store, iterations, vector_width))
        return accumulators

    def _emit_reduced_loops(self, vector_width: int) -> None:
        """Emit everything inside the free loops. For a nest without reductions, that is a single iteration."""
        accumulators = self._new_accumulators(vector_width)
        self._emit_loops(self.reduced_axes, vector_width, partial(self._emit_iteration, accumulators))
        self._store_results(accumulators, vector_width)

    def _emit_interleaved_row_reductions(self, _vector_width: int) -> None:
        """Emit the last free loop and the reduced loops, so that several rows are reduced at once.

        More loads are then in flight, and an operand that the rows share is loaded only once.
        """
        f, row_axis = self.f, self.free_axes[-1]
        rows_at_once = schedule.rows_at_once(self.nest)
        start, stop = map(f.value, self._bounds_of(row_axis))
        spacing = (stop - start + (rows_at_once - 1)) // rows_at_once
        with f.loop(start, start + spacing) as first_row:
            # A row past the end is clamped, so the last row may be computed and stored more than once.
            rows = [
                (f.minimum(first_row + spacing * n, stop - 1), self._new_accumulators(1)) for n in range(rows_at_once)
            ]

            def for_each_row(emit: Callable[[list[Accumulator], int], None], vector_width: int) -> None:
                for row, accumulators in rows:
                    self.counters[row_axis] = row
                    emit(accumulators, vector_width)
                del self.counters[row_axis]

            self._emit_loops(self.reduced_axes, 1, partial(for_each_row, self._emit_iteration))
            for_each_row(self._store_results, 1)

    def _emit_column_reduction(self, _vector_width: int) -> None:
        """Emit the last free loop, over columns, inside the reduced loops, so that memory is read along rows.

        The partial results of a block of columns are kept on the stack, and a few rows at a time are added to them.
        With 100 rows and four at a time, the passes read rows 0, 25, 50, 75, then rows 1, 26, 51, 76, and so on. That
        makes four sequential streams, which the hardware prefetcher detects.
        """
        f, column_axis = self.f, self.free_axes[-1]
        *outer_reduced_axes, row_axis = self.reduced_axes
        columns = self.nest.shape[column_axis]
        block_columns = schedule.COLUMN_BLOCK if type(columns) is Size else min(columns, schedule.COLUMN_BLOCK)
        stack_buffers = [f.alloca(f"[{block_columns} x i64]") for _ in self.reductions]

        def for_each_column(emit_body: Callable[[int], None]) -> None:
            self._emit_loops([column_axis], 1, emit_body)

        def stack_address(buffer: Register, accumulator: Accumulator) -> Register:
            return buffer + (self.counters[column_axis] - block_start) * accumulator.dtype.itemsize

        def spill(accumulators: Sequence[Accumulator]) -> None:
            for buffer, accumulator in zip(stack_buffers, accumulators, strict=True):
                accumulator.store_to(stack_address(buffer, accumulator))

        def reload(vector_width: int) -> list[Accumulator]:
            accumulators = self._new_accumulators(vector_width)
            for buffer, accumulator in zip(stack_buffers, accumulators, strict=True):
                accumulator.load_from(stack_address(buffer, accumulator))
            return accumulators

        def add_rows(rows: Sequence[Register], vector_width: int) -> None:
            subtotals = [self._new_accumulator(store, MAX_FLOAT32_TERMS, vector_width) for store in self.reductions]
            for row in rows:
                self.counters[row_axis] = row
                self._emit_iteration(subtotals, vector_width)
            del self.counters[row_axis]
            accumulators = reload(vector_width)
            for accumulator, subtotal in zip(accumulators, subtotals, strict=True):
                accumulator.accumulate(subtotal.partial_results.get(), subtotal.dtype)
            spill(accumulators)

        def add_all_rows(_vector_width: int) -> None:
            row_count = self.body.operand(self.nest.shape[row_axis])
            rows_at_once = schedule.rows_at_once(self.nest)
            spacing = row_count // rows_at_once
            with f.loop(0, spacing) as first_row:
                for_each_column(partial(add_rows, [first_row + spacing * n for n in range(rows_at_once)]))
            if rows_at_once > 1 and (isinstance(row_count, Register) or row_count % rows_at_once):
                with f.loop(spacing * rows_at_once, row_count) as row:
                    for_each_column(partial(add_rows, [row]))

        outer_bounds = self.bounds
        start, stop = self._bounds_of(column_axis)
        with f.loop(start, stop, schedule.COLUMN_BLOCK) as block_start:
            block_stop = f.minimum(block_start + schedule.COLUMN_BLOCK, stop)
            self.bounds = outer_bounds | {column_axis: (block_start, block_stop)}
            for_each_column(lambda vector_width: spill(self._new_accumulators(vector_width)))
            self._emit_loops(outer_reduced_axes, 1, add_all_rows)
            for_each_column(lambda vector_width: self._store_results(reload(vector_width), vector_width))
        self.bounds = outer_bounds

    def _emit_iteration(self, accumulators: Sequence[Accumulator], vector_width: int) -> None:
        """Emit the nest's expressions and plain stores, and add the terms of its reductions to `accumulators`."""
        body = self.body
        values = body.evaluate(body.nodes, vector_width, dict(self.hoisted))
        for access, distance in self.prefetches:
            itemsize = access.buffer.dtype.itemsize
            ahead = body.address(access, None) + body.operand(distance) * itemsize
            for offset in range(0, vector_width * itemsize, CACHE_LINE_BYTES):
                self.f.prefetch(ahead + offset)
        for store in body.stores:
            if store.combine is None:
                dynamic_offset = None if store.dynamic_offset is None else values[store.dynamic_offset]
                body.store(store.access, body.broadcast(values[store.value], vector_width), dynamic_offset)
        for store, accumulator in zip(self.reductions, accumulators, strict=True):
            terms, dtype = body.broadcast(values[store.value], vector_width), store.value.dtype
            if body.active_lanes is not None and self.vector_axis in self.reduced_axes:
                is_active = instructions.prefix_mask(self.f, body.active_lanes, vector_width)
                terms = self.f.select(
                    is_active, terms, identity_vector(self.f, accumulator.combine, dtype, vector_width)
                )
            accumulator.accumulate(terms, dtype)

    def _store_results(self, accumulators: Sequence[Accumulator], vector_width: int) -> None:
        for store, accumulator in zip(self.reductions, accumulators, strict=True):
            self.body.store(store.access, accumulator.result(vector_width), None)
