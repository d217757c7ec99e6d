"""FFTs, Cholesky factors and triangular systems."""

from collections.abc import Sequence

import numpy as np

from wengert.backends.xla.text import Hlo, integers
from wengert.core.values import Value, type_of
from wengert.ops.decompositions import Cholesky, Solve
from wengert.ops.elementwise import equal, isfinite
from wengert.ops.fourier import FFT, IRFFT, Fourier
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import imag, make_complex, real, where
from wengert.ops.reductions import reduce_all


def spectrum(op: Fourier, x: Hlo) -> Sequence[Value]:
    (type,), kind = op.infer([type_of(x)]), op.describe().upper()
    length = (type if isinstance(op, IRFFT) else x).shape[-1]
    y = x.then("fft", gives=type, fft_type=f"#stablehlo<fft_type {kind}>", fft_length=integers([length]))
    if isinstance(op, FFT) and op.inverse:  # StableHLO scales the inverses, and our ops do not
        return [make_complex(real(y) * length, imag(y) * length)]
    return [y * length if isinstance(op, IRFFT) else y]


def _offsets(a: Value) -> Value:
    return Iota(a.shape[-1:])(a) - Iota((a.shape[-2], 1))(a)


def _or_nan(is_sound: Value, x: Value) -> Value:
    """NaN for each matrix of which some element is not sound."""
    nan = np.array(complex(np.nan, np.nan) if x.dtype.kind == "c" else np.nan, x.dtype)
    return where(reduce_all(is_sound, (-2, -1), True), x, nan)


def _is_finite(x: Value) -> Value:
    return isfinite(real(x)) & isfinite(imag(x))


def cholesky(op: Cholesky, a: Hlo) -> Sequence[Value]:
    above = _offsets(a)
    lower = where(above <= 0, a.then("cholesky", lower="true"), 0)
    return [_or_nan(_is_finite(a) & _is_finite(lower) & (~equal(above, 0) | (real(lower) > 0)), lower)]


def triangular(op: Solve, a: Hlo, b: Hlo) -> Sequence[Value]:
    options = {"left_side": "true", "unit_diagonal": "false", "transpose_a": "#stablehlo<transpose NO_TRANSPOSE>"}
    x = a.then("triangular_solve", b, gives=type_of(b), lower=str(op.form == "lower").lower(), **options)
    return [_or_nan(_is_finite(a) & ~(equal(_offsets(a), 0) & equal(a, 0)), x)]
