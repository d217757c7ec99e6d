"""The compiled program that gives the entries of a sparse Jacobian."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat as endlessly

import numpy as np
from scipy.sparse import csr_array

from wengert.core.dtypes import DType, compute_dtype, int32, int64, promote
from wengert.core.ir.program import Program
from wengert.core.op import MaskedCotangent, NoDerivativeError
from wengert.core.values import Value, type_of
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.flat_transforms import jvp_flat, split_list, vjp_flat, vjp_flat_dense, vmap_flat
from wengert.interpreters.control.scan import scan
from wengert.interpreters.staging import trace_to_program
from wengert.ops.cotangents import dense
from wengert.ops.elementwise import equal, isnan
from wengert.ops.gathering import gather
from wengert.ops.ordering import Count
from wengert.ops.pointwise import cast
from wengert.ops.reductions import any_true
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat
from wengert.sparsity.colouring import colours, row_colours
from wengert.sparsity.patterns import Fact, Finder, Known

_BATCH = 16  # products at a time, which bounds the memory
_FRACTION = 30  # bits of a slope


def _forward(f: Program, values: list[Value]) -> list[Value]:
    """The last value is the tangent of the first."""
    *args, tangent = values
    return jvp_flat(f.replay, args, [tangent, *[None] * len(args[1:])], [True])[1]


def _backward(f: Program, values: list[Value]) -> list[Value]:
    *args, cotangent = values
    return vjp_flat_dense(f.replay, args, [True, *[False] * len(args[1:])], [cotangent])


def _narrowed(x: np.ndarray) -> np.ndarray:
    return x.astype(np.min_scalar_type(-int(abs(x).max(initial=0)) - 1))


class Ramp:
    """Integers as their distances from a straight line. Those of a banded matrix then take a byte each to read."""

    def __init__(self, x: np.ndarray) -> None:
        self.slope = (int(x[-1]) << _FRACTION) // max(len(x) - 1, 1) if len(x) else 0
        self.distances = _narrowed(x - (np.arange(len(x)) * self.slope >> _FRACTION))

    def restored(self, distances: Value) -> Value:
        return cast(Count(distances.shape)(distances) * self.slope >> _FRACTION, int32) + cast(distances, int32)


class Entries:
    """Of the Jacobian of a program's one output by its first input.

    Attributes:
        relied_on: The other inputs whose values have gone into the pattern, by position.
    """

    def __init__(self, f: Program, arrays: Sequence[np.ndarray]) -> None:
        self.f, self.types = f, [var.type for var in f.inputs]
        self.x, self.y = self.types[0], f.outputs[0].type
        pattern, has_forward_mode = self._pattern(arrays)
        pattern.sort_indices()
        self.colours = colours(pattern, has_forward_mode)
        rows, columns = np.repeat(np.arange(self.y.size), np.diff(pattern.indptr)), pattern.indices
        by_column, by_row = (x.astype(int64) for x in (self.colours.columns[columns], self.colours.rows[rows]))
        forward = math.prod(_batches(self.colours.columns)) * self.y.size  # the products lie in one row, these first
        places = np.where(by_row < 0, by_column * self.y.size + rows, forward + by_row * self.x.size + columns)
        self.ramps = [Ramp(columns), Ramp(pattern.indptr)]
        self.tables = [*map(_narrowed, (*self.colours, places)), *[ramp.distances for ramp in self.ramps]]
        self.call = Call(trace_to_program(self._compute, [*self.types, *map(type_of, self.tables)]))

    def _pattern(self, arrays: Sequence[np.ndarray]) -> tuple[csr_array[np.bool_], bool]:
        try:
            linear = trace_to_program(partial(_forward, self.f), [*self.types, self.x])
            has_forward_mode = True
        except NoDerivativeError:
            linear, has_forward_mode = trace_to_program(partial(_backward, self.f), [*self.types, self.y]), False
        known: list[Fact] = [Known(x, frozenset([n]), x.dtype.kind in "fc") for n, x in enumerate(arrays)]
        finder = Finder(set())
        found = finder.pattern(linear.pruned(), [None, *known[1:], None], [*[False] * len(known), True])
        self.relied_on = {n: arrays[n].copy() for n in finder.relied_on}
        return found if has_forward_mode else csr_array(found.T), has_forward_mode

    def holds_for(self, arrays: Sequence[np.ndarray]) -> bool:
        return all(np.array_equal(arrays[n], old, equal_nan=True) for n, old in self.relied_on.items())

    def _compute(self, values: list[Value]) -> list[Value]:
        """The matrix gets index arrays of its own, since SciPy changes them in place. A kernel writes them fastest."""
        args, (columns, rows, places), distances = split_list(values, len(self.types), 3)
        dtype = compute_dtype(promote(self.x.dtype, self.y.dtype))
        sides = (_forward, columns, self.colours.columns, self.x), (_backward, rows, self.colours.rows, self.y)
        products = [
            cast(_products(partial(mode, self.f), args, reshape(table, seed.shape), _batches(known), seed.dtype), dtype)
            for mode, table, known, seed in sides
            if (known >= 0).any()
        ]
        if not products:
            self.f.replay(args)  # for its guards
        data = gather(concat(products, 0), [cast(places, int64)]) if products else np.zeros(0, dtype)
        return [any_true(isnan(data), None, False), data, *map(Ramp.restored, self.ramps, distances)]

    def __call__(self, arrays: Sequence[np.ndarray]) -> csr_array[np.floating]:
        has_nan, *parts = self.call(*arrays, *self.tables)
        # SciPy would copy an array whose base is much longer, as a block of pooled bytes is.
        data, columns, starts = (np.asarray(np.asarray(x).data) for x in parts)
        found = csr_array((data, columns, starts), (self.y.size, self.x.size))
        found.has_canonical_format = True
        if has_nan:
            with suppress(NoDerivativeError):
                self._mend(found, arrays)
        return found

    def _mend(self, found: csr_array[np.floating], arrays: Sequence[np.ndarray]) -> None:
        """A product multiplies an infinite entry by the zeros of its seed, which turns other entries into NaN.

        Reverse mode with a mask leaves out what is not selected, so the rows that have a NaN are computed again that
        way. Those whose value is itself NaN have no derivative to find.
        """
        rows = np.repeat(np.arange(self.y.size), np.diff(found.indptr))
        is_defined = ~np.isnan(np.asarray(self.f.replay(arrays)[0])).ravel()
        is_spoiled = np.isnan(found.data) & is_defined[rows]
        spoiled, colour_of = np.unique(rows[is_spoiled]), np.full(self.y.size, -1)
        pattern = csr_array(found[spoiled]).astype(np.bool_)  # its stored zeros stay entries
        colour_of[spoiled] = row_colours(pattern)
        for colour in range(colour_of.max() + 1):
            mask = (colour_of == colour).reshape(self.y.shape)
            seed = MaskedCotangent(mask.astype(self.y.dtype), mask)
            (g,) = vjp_flat(self.f.replay, arrays, [True, *[False] * len(arrays[1:])], [seed])
            assert g is not None
            entries = is_spoiled & mask.ravel()[rows]
            found.data[entries] = np.asarray(dense(g)).ravel()[found.indices[entries]]


def _batches(colours: np.ndarray) -> tuple[int, int]:
    """How many there are, and the products in each."""
    count = int(colours.max(initial=-1)) + 1
    batches = math.ceil(count / _BATCH)
    return batches, math.ceil(count / max(batches, 1))


def _products(
    product: Callable[[list[Value]], list[Value]],
    args: list[Value],
    colours: Value,
    batches: tuple[int, int],
    dtype: DType,
) -> Value:
    """For each colour, the product with a 1 at each place that has it; all in one row."""

    def of_one(values: list[Value]) -> list[Value]:
        colour, table, *rest = values
        return product([*rest, cast(equal(cast(table, int32), colour), dtype)])

    def of_batch(values: list[Value]) -> list[Value]:
        return vmap_flat(of_one, values, [True, *[False] * len(values[1:])], (None, batches[1]), endlessly(True))

    numbers = np.arange(math.prod(batches), dtype=int32).reshape(batches)
    is_one = batches[0] == 1
    (found,) = (
        of_batch([numbers[0], colours, *args])
        if is_one
        else scan(of_batch, [], [numbers], [colours, *args], batches[0], False)
    )
    return reshape(found, (found.size,))
