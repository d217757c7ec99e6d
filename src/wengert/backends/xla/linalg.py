"""Rules for the library routines that StableHLO has ops for: FFTs, Cholesky factorization and triangular solves.

Each `render_` function writes one op as StableHLO. An `Hlo` is a tracer for a StableHLO value. Its `level` is the
object that writes the StableHLO text, so applying an ordinary op to an `Hlo` emits the code for that op.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from wengert.backends.xla.writer import Hlo, ints_attribute
from wengert.core.values import Value, type_of
from wengert.ops.decompositions import Cholesky, Solve
from wengert.ops.elementwise import equal, isfinite
from wengert.ops.fourier import FFT, IRFFT, Fourier
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import imag, make_complex, real, where
from wengert.ops.reductions import reduce_all


def render_fft(op: Fourier, x: Hlo) -> Sequence[Value]:
    (result_type,) = op.infer([type_of(x)])
    length = (result_type if isinstance(op, IRFFT) else x).shape[-1]
    fft_type = f"#stablehlo<fft_type {op.describe().upper()}>"
    y = x.emit("fft", result_type=result_type, fft_type=fft_type, fft_length=ints_attribute([length]))
    # StableHLO divides an inverse transform by its length, but wengert's ops are unnormalized.
    if isinstance(op, FFT) and op.inverse:
        return [make_complex(real(y) * length, imag(y) * length)]
    return [y * length if isinstance(op, IRFFT) else y]


def _diagonal_offsets(a: Value) -> Value:
    """Return `column - row` for each position in the matrices `a`."""
    # `Iota(shape)(a)` is an `arange` of that shape. The tracer `a` only makes the op render as StableHLO.
    return Iota(a.shape[-1:])(a) - Iota((a.shape[-2], 1))(a)


def _nan_unless_valid(is_valid: Value, x: Value) -> Value:
    """Fill each matrix of `x` with NaN, unless its matrix in `is_valid` is true everywhere."""
    nan = np.array(complex(np.nan, np.nan) if x.dtype.kind == "c" else np.nan, x.dtype)
    return where(reduce_all(is_valid, (-2, -1), True), x, nan)


def _is_finite(x: Value) -> Value:
    return isfinite(real(x)) & isfinite(imag(x))


def render_cholesky(op: Cholesky, a: Hlo) -> Sequence[Value]:
    offsets = _diagonal_offsets(a)
    lower = where(offsets <= 0, a.emit("cholesky", lower="true"), 0)  # StableHLO leaves the upper triangle undefined.
    is_finite = _is_finite(a) & _is_finite(lower)
    is_positive_if_diagonal = ~equal(offsets, 0) | (real(lower) > 0)
    return [_nan_unless_valid(is_finite & is_positive_if_diagonal, lower)]


def render_triangular_solve(op: Solve, a: Hlo, b: Hlo) -> Sequence[Value]:
    x = a.emit(
        "triangular_solve",
        b,
        result_type=type_of(b),
        lower="true" if op.form == "lower" else "false",
        left_side="true",
        unit_diagonal="false",
        transpose_a="#stablehlo<transpose NO_TRANSPOSE>",
    )
    is_finite = _is_finite(a)
    is_zero_pivot = equal(_diagonal_offsets(a), 0) & equal(a, 0)
    return [_nan_unless_valid(is_finite & ~is_zero_pivot, x)]
