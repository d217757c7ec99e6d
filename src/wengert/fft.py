"""Discrete Fourier transforms.

`n` or `s` first cuts or zero-pads the input. `norm` says which direction divides by the length: "backward", "forward",
or with "ortho" each by its root.
"""

import math

import numpy as np

from wengert.arrays.arranging import pad, roll
from wengert.arrays.creation import asarray
from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import moveaxis
from wengert.core.devices import DeviceLike
from wengert.core.dtypes import DTypeLike, complex_of
from wengert.core.shapes import Ints, as_axes, as_axis, as_ints, as_positive_int, checked_shape
from wengert.ops.fourier import FFT, IRFFT, RFFT, Fourier
from wengert.tensors.number import as_cell
from wengert.tensors.operands import ArrayLike, result_dtype, to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.scalar_arguments import real
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap
from wengert.utils.arguments import as_choice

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
_DIVISIONS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}  # the power of the length, in the forward direction


def _along(op: Fourier, x: Tensor, axis: int, length: int) -> Tensor:
    x = moveaxis(x, axis, -1)[..., :length]
    x = pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])
    x = x if isinstance(op, RFFT) else x.astype(complex_of(x.dtype))
    return moveaxis(wrap(op(to_value(x, "fft"))[0]), -1, axis)


def _lengths(name: str, x: Tensor, sizes: Ints | None, axes: Axes, from_half: bool) -> list[tuple[int, int]]:
    """Each axis with the length of its transform."""
    given = None if sizes is None else as_ints(sizes, name, "the length")
    chosen = range(-(x.ndim if given is None else len(given)), 0) if axes is None else as_ints(axes, name, "axes")
    found = [as_axis(axis, x.ndim, name) for axis in chosen]
    if given is not None and len(given) != len(found):
        raise ValueError(f"{name}: s {sizes} must have one length for each of axes {axes}")
    lengths = [x.shape[axis] if n == -1 else n for axis, n in zip(found, given or [-1] * len(found), strict=True)]
    if from_half and given is None and found:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if min(lengths, default=1) < 1:
        raise ValueError(
            f"{name}: a transform needs at least one point, but shape {x.shape} gives the lengths {lengths}"
        )
    return list(zip(found, lengths, strict=True))


@rounded_once
def _transform(name: str, x: ArrayLike, sizes: Ints | None, axes: Axes, norm: Norm) -> Tensor:
    """The name says which: "i" for the inverse, "r" for real samples, "h" for a real spectrum."""
    x, inverse = as_inexact(x, name), name.startswith("i")
    from_real, to_real = name.startswith(("r", "ih")), name.startswith(("ir", "h"))
    as_choice("backward" if norm is None else norm, ("backward", "ortho", "forward"), name, "norm")
    if from_real and x.dtype.kind == "c":
        raise TypeError(f"{name}: the input must be real, not {x.dtype}; use fft")
    plan = _lengths(name, x, sizes, axes, to_real)
    divisor = math.prod(n for _, n in plan) ** (1 - _DIVISIONS[norm] if inverse else _DIVISIONS[norm])
    x = x.conj() if name == "hfft" else x
    if (from_real or to_real) and not plan:
        raise ValueError(f"{name}: name at least one axis of shape {x.shape}")
    if from_real:
        x = _along(RFFT(), x, *plan.pop())
    for axis, n in plan[:-1] if to_real else plan:
        x = _along(FFT(inverse), x, axis, n)
    if to_real:
        axis, n = plan[-1]
        x = _along(IRFFT(n), x, axis, n // 2 + 1)
    x = x.conj() if name == "ihfft" else x
    return x.clone() if divisor == 1 else x / divisor


def fft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform along one axis."""
    return _transform("fft", x, None if n is None else [n], [axis], norm)


def ifft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _transform("ifft", x, None if n is None else [n], [axis], norm)


def rfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform of real numbers, without the negative frequencies."""
    return _transform("rfft", x, None if n is None else [n], [axis], norm)


def irfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`. `n` is the length of the result, by default an even one."""
    return _transform("irfft", x, None if n is None else [n], [axis], norm)


def hfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real transform of a signal with Hermitian symmetry, from half of it."""
    return _transform("hfft", x, None if n is None else [n], [axis], norm)


def ihfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return _transform("ihfft", x, None if n is None else [n], [axis], norm)


def fftn(x: ArrayLike, /, s: Ints | None = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The transform along several axes, by default all."""
    return _transform("fftn", x, s, axes, norm)


def ifftn(x: ArrayLike, /, s: Ints | None = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _transform("ifftn", x, s, axes, norm)


def rfftn(x: ArrayLike, /, s: Ints | None = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    return _transform("rfftn", x, s, axes, norm)


def irfftn(x: ArrayLike, /, s: Ints | None = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfftn`."""
    return _transform("irfftn", x, s, axes, norm)


def _frequencies(name: str, n: int, d: ArrayLike, dtype: DTypeLike | None, device: DeviceLike) -> Tensor:
    (count,), d = checked_shape((as_positive_int(n, name, "n"),), name), real(d, name, "d")
    cycles = np.arange(count // 2 + 1) if name == "rfftfreq" else (np.arange(count) + count // 2) % count - count // 2
    return asarray(
        cycles / count / as_cell(d, name), result_dtype(name, (d, 0.0)) if dtype is None else dtype, device=device
    )


def fftfreq(n: int, /, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike = None) -> Tensor:
    """The frequencies of `fft` for `n` samples that lie `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, /, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike = None) -> Tensor:
    """The frequencies of `rfft` for `n` samples that lie `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shift(name: str, x: ArrayLike, axes: Axes, direction: int) -> Tensor:
    x = as_tensor(x, name)
    chosen = as_axes(axes, x.ndim, name, "axes")
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)


def fftshift(x: ArrayLike, /, axes: Axes = None) -> Tensor:
    """A spectrum with its zero frequency moved to the middle."""
    return _shift("fftshift", x, axes, 1)


def ifftshift(x: ArrayLike, /, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shift("ifftshift", x, axes, -1)
