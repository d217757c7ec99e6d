"""Discrete Fourier transforms along the last axis. None of them normalizes its result, not even the inverses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import complex_of, constant, real_of
from wengert.core.values import ArrayType, Value
from wengert.ops.cotangents import resolve, to_dense
from wengert.ops.elementwise import remainder
from wengert.ops.linear import broadcast_scalar
from wengert.ops.matrices import any_selected
from wengert.ops.ordering import iota
from wengert.ops.pointwise import real, where
from wengert.ops.routine import Routine
from wengert.ops.slicing import concat


class Fourier(Routine):
    """The base class of the Fourier transforms, which are linear and so only need to define a transpose."""

    __slots__ = ()

    def tangents(
        self, args: Sequence[Value], results: Sequence[Value], tangents: Sequence[Value | None]
    ) -> list[Value | None]:
        return [x if x is None else self(x)[0] for x in tangents]

    def transpose(self, g: Value, size: int) -> Value:
        """Apply the adjoint transform to `g`. `size` is the length of the last axis of the op's operand."""
        raise NotImplementedError

    def cotangents(self, args: Sequence[Value], results: Sequence[Value], g: Cotangent) -> Sequence[Cotangent]:
        """Transpose the transform, and pass on the mask of `g` if it has one.

        The mask marks the elements of the result that `where` or an index has selected, and keeps NaN derivatives of
        the others out of the gradient. Each element depends on its whole row, so one selected element selects the row.
        """
        g = resolve(g, with_mask=True)
        value = self.transpose(to_dense(g), args[0].shape[-1])
        return [MaskedCotangent(value, any_selected(g, -1)) if isinstance(g, MaskedCotangent) else value]


@dataclass(slots=True, unsafe_hash=True)
class FFT(Fourier):
    """The complex transform, or its inverse if `inverse` is set. The result has the operand's shape."""

    inverse: bool

    def describe(self) -> str:
        return "ifft" if self.inverse else "fft"

    def evaluate(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.fft.ifft(args[0], norm="forward") if self.inverse else np.fft.fft(args[0])]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args)

    def transpose(self, g: Value, size: int) -> Value:
        return FFT(not self.inverse)(g)[0]


@dataclass(slots=True, unsafe_hash=True)
class RFFT(Fourier):
    """The transform of real input: `(..., n)` gives the `(..., n // 2 + 1)` terms of non-negative frequency."""

    def evaluate(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.fft.rfft(args[0])]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        ((shape, dtype),) = args
        return [ArrayType((*shape[:-1], shape[-1] // 2 + 1), complex_of(dtype))]

    def transpose(self, g: Value, size: int) -> Value:
        zeros = broadcast_scalar((*g.shape[:-1], size - g.shape[-1]), 0, g.dtype)
        return real(FFT(inverse=True)(concat([g, zeros], g.ndim - 1))[0])


@dataclass(slots=True, unsafe_hash=True)
class IRFFT(Fourier):
    """The inverse of `RFFT`: the terms of non-negative frequency give a real result of shape `(..., n)`."""

    n: int

    def evaluate(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.fft.irfft(args[0], self.n, norm="forward")]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        ((shape, dtype),) = args
        return [ArrayType((*shape[:-1], self.n), real_of(dtype))]

    def transpose(self, g: Value, size: int) -> Value:
        (spectrum,) = RFFT()(g)
        # Each term except those at frequency 0 and n / 2 also stands for its mirror image, and so counts twice.
        is_mirrored = remainder(2 * iota((self.n // 2 + 1,)), self.n) > 0
        return spectrum * where(is_mirrored, constant(2, spectrum.dtype), 1)
