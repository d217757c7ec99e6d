"""Computes the entries of a sparse Jacobian with one compiled program.

The sparsity *pattern* says which entries can be nonzero. Columns that have no nonzero row in common get the same
*color*, so that one jvp gives all their entries. Rows are colored likewise for vjps, and -1 means no color. The program
runs a jvp for each color of the columns and a vjp for each color of the rows, and gathers the nonzero entries from
these *products* in CSR order. A *seed* is the tangent or cotangent that goes into one product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat

import numpy as np
from scipy.sparse import csr_array

from wengert.core.cotangent_types import MaskedCotangent
from wengert.core.dtypes import DType, compute_dtype, int32, int64, promote
from wengert.core.ir.program import Program
from wengert.core.op import NoDerivativeError
from wengert.core.values import Value, type_of
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.flat_transforms import instantiate_zeros, jvp_flat, vmap_flat
from wengert.interpreters.control.scan import scan
from wengert.interpreters.recording import vjp_flat
from wengert.interpreters.staging import trace_to_program
from wengert.ops.cotangents import to_dense
from wengert.ops.elementwise import equal, isnan
from wengert.ops.gathering import gather
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import cast
from wengert.ops.reductions import reduce_any
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat
from wengert.sparsity.coloring import color_jacobian, color_rows
from wengert.sparsity.patterns import AbstractValue, KnownArray, PatternFinder
from wengert.utils.lists import split_list

_MAX_BATCH_SIZE = 16  # the number of products that run at once, which bounds the memory use
_SLOPE_FRACTION_BITS = 30  # The slope of the line in `CompressedIndices` is a fixed-point number.


def _jvp(f: Program, values: list[Value]) -> list[Value]:
    """Return the jvp of `f` with respect to its first input. `values` holds the inputs followed by the tangent."""
    *args, tangent = values
    return jvp_flat(f.replay, args, [tangent, *[None] * len(args[1:])], [True])[1]


def _vjp(f: Program, values: list[Value]) -> list[Value]:
    """Return the vjp of `f` with respect to its first input. `values` holds the inputs followed by the cotangent."""
    *args, cotangent = values
    wanted = [True, *[False] * len(args[1:])]
    return instantiate_zeros(vjp_flat(f.replay, args, wanted, [cotangent]), args, wanted)


def _to_smallest_int(x: np.ndarray) -> np.ndarray:
    """Convert `x` to the narrowest signed integer dtype that holds its values."""
    return x.astype(np.min_scalar_type(-int(abs(x).max(initial=0)) - 1))


class CompressedIndices:
    """An array of indices, stored as offsets from a straight line through 0 and the last index.

    The CSR indices of a banded matrix stay close to such a line, so each offset fits in a byte and is quick to read.
    """

    def __init__(self, indices: np.ndarray) -> None:
        count = len(indices)
        self.slope = (int(indices[-1]) << _SLOPE_FRACTION_BITS) // max(count - 1, 1) if count else 0
        line = (np.arange(count) * self.slope) >> _SLOPE_FRACTION_BITS
        self.offsets = _to_smallest_int(indices - line)

    def decompress(self, offsets: Value) -> Value:
        """Return the int32 indices. `offsets` is the tracer that stands for `self.offsets` in the program."""
        line = (Iota(offsets.shape)(offsets) * self.slope) >> _SLOPE_FRACTION_BITS
        return cast(line, int32) + cast(offsets, int32)


class JacobianEvaluator:
    """Evaluates the sparse Jacobian of a program's only output with respect to its first input.

    Args:
        f: The program.
        arrays: A value for each input. The pattern does not depend on the first, but may depend on the others.

    Attributes:
        inputs_relied_on: A copy of each input whose value the pattern depends on, by position.
        tables: The arrays that the compiled program takes after the inputs of `f`: the colors of the columns and of
            the rows, the position of each entry among the products, and the offsets of the two CSR index arrays.
    """

    def __init__(self, f: Program, arrays: Sequence[np.ndarray]) -> None:
        self.f = f
        self.input_types = [var.type for var in f.inputs]
        self.x_type = self.input_types[0]
        self.y_type = f.outputs[0].type
        pattern, has_forward_mode = self._find_pattern(arrays)
        pattern.sort_indices()
        self.coloring = color_jacobian(pattern, has_forward_mode)
        self.csr_indices = [CompressedIndices(pattern.indices), CompressedIndices(pattern.indptr)]
        self.tables = [_to_smallest_int(x) for x in (*self.coloring, self._entry_positions(pattern))]
        self.tables += [indices.offsets for indices in self.csr_indices]
        self.call = Call(
            trace_to_program(self._compute, [*self.input_types, *map(type_of, self.tables)]), label="sparse_jacobian"
        )

    def _find_pattern(self, arrays: Sequence[np.ndarray]) -> tuple[csr_array[np.bool_], bool]:
        """Return the sparsity pattern, and whether `f` has a forward mode. Also set `inputs_relied_on`."""
        try:
            linear = trace_to_program(partial(_jvp, self.f), [*self.input_types, self.x_type])
            has_forward_mode = True
        except NoDerivativeError:
            linear = trace_to_program(partial(_vjp, self.f), [*self.input_types, self.y_type])
            has_forward_mode = False
        # The pattern may rely on the values of a `KnownArray`: on its zeros, or on its elements as indices. It avoids
        # relying on a float or complex input, because such inputs tend to change between calls.
        known: list[AbstractValue] = [
            KnownArray(x, frozenset([n]), depends_on_float_input=x.dtype.kind in "fc") for n, x in enumerate(arrays)
        ]
        args = [None, *known[1:], None]  # The pattern must hold for any first input and any seed.
        is_linear = [*[False] * len(arrays), True]
        finder = PatternFinder(set())
        pattern = finder.pattern(linear.pruned(), args, is_linear)
        self.inputs_relied_on = {n: arrays[n].copy() for n in finder.inputs_relied_on}
        return pattern if has_forward_mode else csr_array(pattern.T), has_forward_mode

    def _entry_positions(self, pattern: csr_array[np.bool_]) -> np.ndarray:
        """Return the position of each entry in the flat concatenation of all jvps followed by all vjps."""
        rows = np.repeat(np.arange(self.y_type.size), np.diff(pattern.indptr))
        columns = pattern.indices
        column_colors = self.coloring.columns[columns].astype(int64)
        row_colors = self.coloring.rows[rows].astype(int64)
        vjps_start = math.prod(_batch_layout(self.coloring.columns)) * self.y_type.size
        in_jvps = column_colors * self.y_type.size + rows
        in_vjps = vjps_start + row_colors * self.x_type.size + columns
        positions: np.ndarray = np.where(row_colors < 0, in_jvps, in_vjps)
        return positions

    def holds_for(self, arrays: Sequence[np.ndarray]) -> bool:
        """Return whether the pattern is still valid for these inputs."""
        return all(np.array_equal(arrays[n], old, equal_nan=True) for n, old in self.inputs_relied_on.items())

    def _compute(self, values: list[Value]) -> list[Value]:
        """Return whether any entry is NaN, and the three CSR arrays. This is the function that is compiled.

        Each returned matrix needs its own index arrays, because SciPy changes them in place. Computing them in the
        compiled program is the fastest way to make those copies.
        """
        args, (column_colors, row_colors, positions), offsets = split_list(values, len(self.input_types), 3)
        dtype = compute_dtype(promote(self.x_type.dtype, self.y_type.dtype))
        products = []
        for mode, traced_colors, colors, seed_type in (
            (_jvp, column_colors, self.coloring.columns, self.x_type),
            (_vjp, row_colors, self.coloring.rows, self.y_type),
        ):
            if (colors >= 0).any():
                seed_colors = reshape(traced_colors, seed_type.shape)
                flat = _products(partial(mode, self.f), args, seed_colors, _batch_layout(colors), seed_type.dtype)
                products.append(cast(flat, dtype))
        if not products:
            self.f.replay(args)  # the run-time checks in `f` must run even if its Jacobian is all zeros
        data = gather(concat(products, 0), [cast(positions, int64)]) if products else np.zeros(0, dtype)
        has_nan = reduce_any(isnan(data), None, False)
        return [has_nan, data, *map(CompressedIndices.decompress, self.csr_indices, offsets)]

    def __call__(self, arrays: Sequence[np.ndarray]) -> csr_array[np.floating]:
        has_nan, *csr_arrays = self.call(*arrays, *self.tables)
        # SciPy copies an array whose `base` is much longer than itself, as a block from the memory pool is. Going
        # through a memoryview hides the base.
        data, indices, indptr = (np.asarray(np.asarray(x).data) for x in csr_arrays)
        jacobian = csr_array((data, indices, indptr), (self.y_type.size, self.x_type.size))
        jacobian.has_canonical_format = True
        if has_nan:
            with suppress(NoDerivativeError):
                self._recompute_nans(jacobian, arrays)
        return jacobian

    def _recompute_nans(self, jacobian: csr_array[np.floating], arrays: Sequence[np.ndarray]) -> None:
        """Compute the NaN entries of `jacobian` again, in place, with masked vjps.

        A product computes `inf * 0` where an infinite entry meets a zero of the seed, and that NaN spreads to other
        entries. A masked cotangent skips the rows outside its mask instead of multiplying them by 0. Rows where `f`
        itself is NaN are left alone.
        """
        rows = np.repeat(np.arange(self.y_type.size), np.diff(jacobian.indptr))
        is_defined = ~np.isnan(np.asarray(self.f.replay(arrays)[0])).ravel()
        needs_repair = np.isnan(jacobian.data) & is_defined[rows]
        rows_to_repair = np.unique(rows[needs_repair])
        pattern = csr_array(jacobian[rows_to_repair]).astype(np.bool_)  # stored zeros stay in the pattern
        row_colors = np.full(self.y_type.size, -1)
        row_colors[rows_to_repair] = color_rows(pattern)
        for color in range(row_colors.max() + 1):
            mask = (row_colors == color).reshape(self.y_type.shape)
            seed = MaskedCotangent(mask.astype(self.y_type.dtype), mask)
            (g,) = vjp_flat(self.f.replay, arrays, [True, *[False] * len(arrays[1:])], [seed])
            assert g is not None
            entries = needs_repair & mask.ravel()[rows]
            jacobian.data[entries] = np.asarray(to_dense(g)).ravel()[jacobian.indices[entries]]


def _batch_layout(colors: np.ndarray) -> tuple[int, int]:
    """Return the number of batches and the batch size with which to run one product for each color."""
    color_count = int(colors.max(initial=-1)) + 1
    batch_count = math.ceil(color_count / _MAX_BATCH_SIZE)
    return batch_count, math.ceil(color_count / max(batch_count, 1))


def _products(
    product: Callable[[list[Value]], list[Value]],
    args: list[Value],
    seed_colors: Value,
    layout: tuple[int, int],
    dtype: DType,
) -> Value:
    """Run `product`, a jvp or vjp, once for each color, and return the results flattened and concatenated.

    The seed for a color is 1 where `seed_colors` has that color, and 0 elsewhere. `layout` is from `_batch_layout`.
    """
    batch_count, batch_size = layout

    def run_color(values: list[Value]) -> list[Value]:
        color, seed_colors, *args = values
        seed = cast(equal(cast(seed_colors, int32), color), dtype)
        return product([*args, seed])

    def run_batch(values: list[Value]) -> list[Value]:
        return vmap_flat(run_color, values, [True, *[False] * len(values[1:])], (None, batch_size), repeat(True))

    colors = np.arange(batch_count * batch_size, dtype=int32).reshape(layout)
    if batch_count == 1:
        (results,) = run_batch([colors[0], seed_colors, *args])
    else:
        (results,) = scan(run_batch, [], [colors], [seed_colors, *args], batch_count, False)
    return reshape(results, (results.size,))
