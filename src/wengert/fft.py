"""Discrete Fourier transforms, with the names and the conventions of `numpy.fft`.

The transforms keep the precision of their input, so float32 gives complex64. All of them are differentiable.
"""

from __future__ import annotations

import math

from wengert.arrays.arranging import pad, roll
from wengert.arrays.creation import asarray
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import moveaxis
from wengert.core.devices import DeviceLike
from wengert.core.dtypes import DTypeLike, complex_of, float64
from wengert.core.shapes import Ints, as_axes, as_axis, as_ints, as_positive_int, checked_shape
from wengert.ops import elementwise as ew
from wengert.ops.fourier import FFT, IRFFT, RFFT, Fourier
from wengert.ops.ordering import iota
from wengert.ops.pointwise import cast
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.operands import ArrayLike, result_dtype, to_value
from wengert.tensors.placement import place
from wengert.tensors.promotion import as_inexact
from wengert.tensors.scalar_arguments import check_real
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap
from wengert.utils.arguments import as_choice
from wengert.utils.habit_hooks import explain_missing_names, explains_arguments

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Norm = str | None
# For each `norm`, the forward transform divides by the number of points raised to this power.
_FORWARD_EXPONENTS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def _transform_axis(op: Fourier, x: Tensor, axis: int, length: int) -> Tensor:
    """Crop or zero-pad `x` to `length` along `axis`, and apply `op`, which transforms the last axis, along `axis`."""
    x = moveaxis(x, axis, -1)[..., :length]
    x = pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])
    x = x if isinstance(op, RFFT) else x.astype(complex_of(x.dtype))
    return moveaxis(wrap(op(to_value(x, "fft"))[0]), -1, axis)


def _axes_and_lengths(name: str, x: Tensor, sizes: Ints | None, axes: Axes, to_real: bool) -> list[tuple[int, int]]:
    """Return each axis to transform, paired with the length of its transform.

    With `to_real`, the last of these axes holds only half a spectrum, so its default length is about twice its size.
    """
    requested = None if sizes is None else as_ints(sizes, name, "the length")
    if axes is None:
        count = x.ndim if requested is None else len(requested)
        dims = [as_axis(axis, x.ndim, name) for axis in range(-count, 0)]
    else:
        dims = [as_axis(axis, x.ndim, name) for axis in as_ints(axes, name, "axes")]
    if requested is None:
        lengths = [x.shape[dim] for dim in dims]
        if to_real and dims:
            lengths[-1] = 2 * (lengths[-1] - 1)
    elif len(requested) == len(dims):
        lengths = [x.shape[dim] if n == -1 else n for dim, n in zip(dims, requested, strict=True)]
    else:
        raise ValueError(f"{name}: s {sizes} must have one length for each of the axes {axes}")
    if any(length < 1 for length in lengths):
        raise ValueError(
            f"{name}: a transform needs at least one point, but shape {x.shape} gives the lengths {lengths}"
        )
    return list(zip(dims, lengths, strict=True))


@computes_half_in_float32
def _transform(name: str, x: ArrayLike, sizes: Ints | None, axes: Axes, norm: Norm) -> Tensor:
    """Compute the transform of the public function `name`.

    The prefix of the name selects the transform: "i" is the inverse, "r" means a real signal, and "h" a real spectrum.
    """
    x = as_inexact(x, name)
    inverse = name.startswith("i")
    from_real = name.startswith(("r", "ih"))
    to_real = name.startswith(("ir", "h"))
    as_choice("backward" if norm is None else norm, ("backward", "ortho", "forward"), name, "norm")
    if from_real and x.dtype.kind == "c":
        raise TypeError(f"{name}: the input must be real, not {x.dtype}; use fft")
    plan = _axes_and_lengths(name, x, sizes, axes, to_real)
    if (from_real or to_real) and not plan:
        raise ValueError(f"{name}: pass at least one axis of shape {x.shape} to transform")
    exponent = 1 - _FORWARD_EXPONENTS[norm] if inverse else _FORWARD_EXPONENTS[norm]
    divisor = math.prod(n for _, n in plan) ** exponent

    # Up to scaling, `hfft` is `irfft` of the conjugate, and `ihfft` is the conjugate of `rfft`.
    if name == "hfft":
        x = x.conj()
    # The real transform is along the last axis of the plan. It runs first for a real input, and last for a real result.
    if from_real:
        x = _transform_axis(RFFT(), x, *plan[-1])
    complex_plan = plan[:-1] if from_real or to_real else plan
    for axis, n in complex_plan:
        x = _transform_axis(FFT(inverse), x, axis, n)
    if to_real:
        axis, n = plan[-1]
        x = _transform_axis(IRFFT(n), x, axis, n // 2 + 1)
    if name == "ihfft":
        x = x.conj()
    return x.clone() if divisor == 1 else x / divisor


@explains_arguments
def fft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the discrete Fourier transform of `x` along one axis. The result is complex.

    Args:
        x: The real or complex signal.
        n: The length of the transform, by default the size of `axis`. The input is cropped or zero-padded to it.
        axis: The axis to transform.
        norm: Which direction is scaled. With "backward", the inverse transform divides by `n`. With "forward", the
            forward transform does. With "ortho", both divide by `sqrt(n)`.

    >>> wg.fft.fft(wg.tensor([1.0, 0.0, 1.0, 0.0]))
    Tensor([2.+0.j, 0.+0.j, 2.+0.j, 0.+0.j], dtype=complex64)
    """
    return _transform("fft", x, None if n is None else [n], [axis], norm)


@explains_arguments
def ifft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse discrete Fourier transform along one axis. The arguments are those of `fft`.

    >>> wg.fft.ifft(wg.fft.fft(wg.tensor([1.0, 2.0])))
    Tensor([1.+0.j, 2.+0.j], dtype=complex64)
    """
    return _transform("ifft", x, None if n is None else [n], [axis], norm)


@explains_arguments
def rfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the Fourier transform of a real signal, without the redundant negative frequencies.

    The arguments are those of `fft`. The result has `n // 2 + 1` elements along `axis`.

    >>> wg.fft.rfft(wg.tensor([1.0, 0.0, 1.0, 0.0]))
    Tensor([2.+0.j, 0.+0.j, 2.+0.j], dtype=complex64)
    """
    return _transform("rfft", x, None if n is None else [n], [axis], norm)


@explains_arguments
def irfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `rfft`, which is a real signal.

    `n` is the length of the result, by default `2 * (x.shape[axis] - 1)`. So you must pass `n` to recover a signal of
    odd length. `axis` and `norm` are as in `fft`.

    >>> wg.fft.irfft(wg.fft.rfft(wg.tensor([1.0, 2.0, 3.0])), n=3)
    Tensor([1., 2., 3.], dtype=float32)
    """
    return _transform("irfft", x, None if n is None else [n], [axis], norm)


def hfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the Fourier transform, which is real, of a signal with Hermitian symmetry. `x` is half of that signal.

    `n` is the length of the result, by default `2 * (x.shape[axis] - 1)`. `axis` and `norm` are as in `fft`.
    """
    return _transform("hfft", x, None if n is None else [n], [axis], norm)


def ihfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `hfft`: half of the Hermitian signal whose spectrum is the real `x`.

    The arguments are those of `fft`. The result has `n // 2 + 1` elements along `axis`.
    """
    return _transform("ihfft", x, None if n is None else [n], [axis], norm)


@explains_arguments
def fftn(x: ArrayLike, /, s: Ints | None = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """Return the discrete Fourier transform of `x` along several axes. For NumPy's `fft2`, pass `axes=(-2, -1)`.

    Args:
        x: The real or complex signal.
        s: The length of the transform along each axis, to which the input is cropped or zero-padded. A length of -1
            keeps the size of its axis.
        axes: The axes to transform. The default is the last `len(s)` axes, or all axes if `s` is not given.
        norm: Which direction is scaled, as in `fft`, where `n` is the product of the lengths.

    >>> wg.fft.fftn(wg.ones((2, 3, 3)), s=(4, 4)).shape
    (2, 4, 4)
    """
    return _transform("fftn", x, s, axes, norm)


@explains_arguments
def ifftn(x: ArrayLike, /, s: Ints | None = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """Return the inverse discrete Fourier transform along several axes. The arguments are those of `fftn`."""
    return _transform("ifftn", x, s, axes, norm)


@explains_arguments
def rfftn(x: ArrayLike, /, s: Ints | None = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """Return the Fourier transform of a real signal along several axes. The arguments are those of `fftn`.

    This is `rfft` along the last of `axes`, which shortens that axis to `s[-1] // 2 + 1`, and `fft` along the others.

    >>> wg.fft.rfftn(wg.ones((4, 6))).shape
    (4, 4)
    """
    return _transform("rfftn", x, s, axes, norm)


@explains_arguments
def irfftn(x: ArrayLike, /, s: Ints | None = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `rfftn`, which is a real signal.

    `s` gives the sizes of the result along `axes`. As in `irfft`, you must pass it if the last size is odd.
    """
    return _transform("irfftn", x, s, axes, norm)


def _frequencies(name: str, n: int, d: ArrayLike, dtype: DTypeLike | None, device: DeviceLike) -> Tensor:
    """Compute `fftfreq` or `rfftfreq`, according to `name`."""
    count = as_positive_int(n, name, "n")
    checked_shape((count,), name)
    spacing = check_real(d, name, "d")
    half = count // 2
    # `rfftfreq` counts from 0 to `half`. `fftfreq` counts up from 0, wraps around to `-half`, and ends at -1.
    cycles = (
        iota((half + 1,))
        if name == "rfftfreq"
        else ew.subtract(ew.remainder(ew.add(iota((count,)), half), count), half)
    )
    fractions = wrap(
        place(ew.divide(cast(cycles, float64), count), spacing.device if isinstance(spacing, Tensor) else None)
    )
    frequencies = fractions / as_tensor_or_number(spacing, name)
    return asarray(frequencies, result_dtype(name, [spacing], inexact=True) if dtype is None else dtype, device=device)


def fftfreq(n: int, /, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike = None) -> Tensor:
    """Return the frequency of each element of `fft`, for `n` samples with spacing `d`, in cycles per unit of `d`.

    >>> wg.fft.fftfreq(4, d=0.25)
    Tensor([ 0.,  1., -2., -1.], dtype=float32)
    """
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, /, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike = None) -> Tensor:
    """Return the frequency of each element of `rfft`, for `n` samples with spacing `d`, in cycles per unit of `d`.

    >>> wg.fft.rfftfreq(4, d=0.25)
    Tensor([0., 1., 2.], dtype=float32)
    """
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shift(name: str, x: ArrayLike, axes: Axes, direction: int) -> Tensor:
    """Roll `x` by half its size along `axes`: forward if `direction` is 1, and backward if it is -1."""
    x = as_tensor(x, name)
    dims = as_axes(axes, x.ndim, name, "axes")
    return roll(x, [direction * (x.shape[axis] // 2) for axis in dims], dims)


@explains_arguments
def fftshift(x: ArrayLike, /, axes: Axes = None) -> Tensor:
    """Roll a spectrum so that its zero frequency is in the middle, along `axes` or by default along every axis.

    >>> wg.fft.fftshift(wg.tensor([0, 1, -2, -1]))
    Tensor([-2, -1,  0,  1], dtype=int64)
    """
    return _shift("fftshift", x, axes, 1)


@explains_arguments
def ifftshift(x: ArrayLike, /, axes: Axes = None) -> Tensor:
    """Undo `fftshift`. The two functions differ only along axes of odd size."""
    return _shift("ifftshift", x, axes, -1)


explain_missing_names(__name__)
