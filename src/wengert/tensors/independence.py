"""The check in `GradientTape.batch_jacobian` that the examples of a batch do not depend on each other."""

from __future__ import annotations

import itertools

import numpy as np

from wengert.core.dtypes import DType, float32, float_info
from wengert.core.shapes import Shape
from wengert.core.values import Value
from wengert.ops import elementwise as ew, reductions
from wengert.ops.extrema import Max
from wengert.ops.gathering import raise_if_any
from wengert.ops.pointwise import cast, where
from wengert.ops.probes import probe
from wengert.ops.slicing import slice_axis

_FACTORS = np.array([1, -1, 1 / 2, -1 / 2, 1 / 4, -1 / 4, 1 / 8, -1 / 8])  # Scaling by these factors is exact.
_MESSAGE = (
    "batch_jacobian: the examples depend on each other, as they do through a BatchNorm that is training; use jacobian, "
    "or call the model's eval() first"
)


class IndependenceCheck:
    """Tests independence with a few extra cotangents, whose number is logarithmic in the batch size.

    If the examples are independent, scaling one example's cotangent scales its gradient and changes no other gradient.
    Each row of `factors` has one factor for each example. The first row is all ones. Each further row picks its factors
    by one base-8 digit of the examples' indices, so any two examples get different factors in some row.
    """

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype
        batch_size = shape[0]
        indices = np.arange(batch_size)
        base = len(_FACTORS)
        place_values = itertools.takewhile(lambda place: place < batch_size, (base**n for n in itertools.count()))
        digits = [indices // place % base for place in place_values]
        self.factors = _FACTORS[np.stack([np.zeros_like(indices), *digits])]

    def _scale_examples(self, x: Value, ndim: int) -> Value:
        """Multiply `x`, a batch with `ndim` axes, by each row of factors, and stack the results."""
        return x * self.factors.reshape(*self.factors.shape, *[1] * (ndim - 1)).astype(x.dtype)

    def cotangents(self) -> Value:
        """Return one cotangent of the target for each row of factors, stacked."""
        # `probe` gives fixed pseudo-random numbers with magnitudes from 1 to 2, so dependencies are unlikely to cancel.
        unscaled = cast(probe(self.shape, float32, self.factors) / 2, self.dtype)
        return self._scale_examples(unscaled, len(self.shape))

    def check(self, gradients: Value) -> None:
        """Raise unless the gradients for `cotangents` are scaled copies of the first gradient."""
        if not gradients.size:
            return
        magnitudes = ew.abs_(gradients)
        largest = reductions.extremum(where(ew.isfinite(magnitudes), magnitudes, 0), Max, None, False)
        expected = self._scale_examples(slice_axis(gradients, 0, 0, 1), gradients.ndim - 1)
        errors = ew.abs_(gradients - expected)
        # Terms that cancel, such as a shared maximum that is subtracted for stability, leave their rounding errors.
        coarsest = max(map(float_info, (self.dtype, gradients.dtype)), key=lambda info: float(info.eps))
        tolerance = largest * float(coarsest.eps) ** (2 / 3) + float(coarsest.tiny)
        is_dependent = reductions.reduce_any(ew.isfinite(errors) & (errors > tolerance), None, False)
        raise_if_any(is_dependent, ValueError, _MESSAGE)
