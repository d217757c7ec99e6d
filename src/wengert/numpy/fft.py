"""The transforms of `wg.fft`, with NumPy's names for the arguments and NumPy's dtypes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import SupportsIndex, TypeAlias

from wengert import fft as fourier
from wengert.arrays.creation import arange
from wengert.core.devices import DeviceLike
from wengert.core.shapes import as_axis, as_ints, as_positive_int
from wengert.fft import Norm
from wengert.numpy.arguments import as_array, as_inexact
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.methods import Out
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Axes, Tensor

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Lengths: TypeAlias = Sequence[int | None] | None


def _transform_one_axis(transform: Callable[..., Tensor], a: ArrayLike, n: int | None, axis: int, norm: Norm) -> Tensor:
    caller = transform.__name__
    return transform(as_inexact(a, caller), None if n is None else as_positive_int(n, caller, "n"), axis, norm)


def _transform_axes(transform: Callable[..., Tensor], a: ArrayLike, s: Lengths, axes: Axes, norm: Norm) -> Tensor:
    caller = transform.__name__
    x = as_inexact(a, caller)
    if s is None:
        return transform(x, None, axes, norm)
    lengths = list(s)
    dims = [as_axis(n, x.ndim, caller) for n in as_ints(range(-len(s), 0) if axes is None else axes, caller, "axes")]
    if len(lengths) != len(dims):
        raise ValueError(f"{caller}: s {s} must have one length for each of the axes {axes}")
    if transform is fourier.irfftn and lengths and lengths[-1] is None:
        lengths[-1] = 2 * (x.shape[dims[-1]] - 1)
    passes = [(-1 if length is None else length, dim) for length, dim in zip(lengths, dims, strict=True)]
    # If an axis is repeated with different lengths, the order matters. NumPy takes the axes in reverse, except in
    # `irfftn`. For `rfftn`, the last axis gets the real transform, so that axis stays last.
    if transform is not fourier.irfftn:
        passes = passes[-2::-1] + passes[-1:] if transform is fourier.rfftn else passes[::-1]
    return transform(x, [length for length, _ in passes], [dim for _, dim in passes], norm)


@numpy_function
def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the discrete Fourier transform along `axis`, which is first cropped or padded with zeros to length `n`."""
    return _transform_one_axis(fourier.fft, a, n, axis, norm)


@numpy_function
def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the inverse of `fft`."""
    return _transform_one_axis(fourier.ifft, a, n, axis, norm)


@numpy_function
def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the `n // 2 + 1` terms of the Fourier transform of a real signal whose frequencies are not negative."""
    return _transform_one_axis(fourier.rfft, a, n, axis, norm)


@numpy_function
def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the inverse of `rfft`: a real signal of length `n`, by default `2 * (a.shape[axis] - 1)`."""
    return _transform_one_axis(fourier.irfft, a, n, axis, norm)


@numpy_function
def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the real spectrum, of length `n`, of the signal with Hermitian symmetry whose first half is `a`."""
    return _transform_one_axis(fourier.hfft, a, n, axis, norm)


@numpy_function
def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the inverse of `hfft`."""
    return _transform_one_axis(fourier.ihfft, a, n, axis, norm)


@numpy_function
def fftn(a: ArrayLike, s: Lengths = None, axes: Axes = None, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the Fourier transform along `axes`, by default all, which are cropped or padded to the lengths `s`."""
    return _transform_axes(fourier.fftn, a, s, axes, norm)


@numpy_function
def ifftn(a: ArrayLike, s: Lengths = None, axes: Axes = None, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the inverse of `fftn`."""
    return _transform_axes(fourier.ifftn, a, s, axes, norm)


@numpy_function
def rfftn(a: ArrayLike, s: Lengths = None, axes: Axes = None, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the Fourier transform of a real signal: `rfft` along the last of `axes`, and `fft` along the others."""
    return _transform_axes(fourier.rfftn, a, s, axes, norm)


@numpy_function
def irfftn(a: ArrayLike, s: Lengths = None, axes: Axes = None, norm: Norm = None, out: Out = None) -> Tensor:
    """Return the inverse of `rfftn`: a real signal with the lengths `s` along `axes`."""
    return _transform_axes(fourier.irfftn, a, s, axes, norm)


@numpy_function
def fft2(a: ArrayLike, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = None, out: Out = None) -> Tensor:
    """Return `fftn`, by default along the last two axes."""
    return _transform_axes(fourier.fftn, a, s, axes, norm)


@numpy_function
def ifft2(a: ArrayLike, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = None, out: Out = None) -> Tensor:
    """Return `ifftn`, by default along the last two axes."""
    return _transform_axes(fourier.ifftn, a, s, axes, norm)


@numpy_function
def rfft2(a: ArrayLike, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = None, out: Out = None) -> Tensor:
    """Return `rfftn`, by default along the last two axes."""
    return _transform_axes(fourier.rfftn, a, s, axes, norm)


@numpy_function
def irfft2(a: ArrayLike, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = None, out: Out = None) -> Tensor:
    """Return `irfftn`, by default along the last two axes."""
    return _transform_axes(fourier.irfftn, a, s, axes, norm)


def _sample_count(n: object, caller: str) -> int:
    if not isinstance(n, SupportsIndex):
        raise ValueError(f"{caller}: n must be an integer, not {n!r}")
    return as_positive_int(n, caller, "n")


def _frequencies(cycles: Tensor, count: int, d: ArrayLike, caller: str) -> Tensor:
    # This is NumPy's exact formula, because users compare frequencies with ==. `wg.fft.fftfreq` rounds differently.
    return as_array(cycles, caller) * (1.0 / (count * as_array(d, caller)))


@numpy_function
def fftfreq(n: int, d: ArrayLike = 1.0, device: DeviceLike = None) -> Tensor:
    """Return the frequency of each term of `fft`, for `n` samples with spacing `d`."""
    count = _sample_count(n, "fftfreq")
    return _frequencies(fourier.ifftshift(arange(count, device=device) - count // 2), count, d, "fftfreq")


@numpy_function
def rfftfreq(n: int, d: ArrayLike = 1.0, device: DeviceLike = None) -> Tensor:
    """Return the frequency of each term of `rfft`, for `n` samples with spacing `d`."""
    count = _sample_count(n, "rfftfreq")
    return _frequencies(arange(count // 2 + 1, device=device), count, d, "rfftfreq")


@numpy_function
def fftshift(x: ArrayLike, axes: Axes = None) -> Tensor:
    """Return a spectrum rolled so that its zero frequency is in the middle of `axes`, by default all."""
    return fourier.fftshift(as_array(x, "fftshift"), axes)


@numpy_function
def ifftshift(x: ArrayLike, axes: Axes = None) -> Tensor:
    """Return the inverse of `fftshift`."""
    return fourier.ifftshift(as_array(x, "ifftshift"), axes)
