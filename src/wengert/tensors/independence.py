"""The test that the examples of a batch do not depend on each other."""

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

_FACTORS = np.array([1, -1, 1 / 2, -1 / 2, 1 / 4, -1 / 4, 1 / 8, -1 / 8])  # scaling by these does not round
_MESSAGE = (
    "batch_jacobian: the examples depend on each other, as they do through a BatchNorm that is training; use jacobian, "
    "or call the model's eval() first"
)


class Independence:
    """If examples are independent, scaling the cotangent of each scales its own gradient and changes no other.

    The first row of factors is all ones. Each further row takes one digit of the examples' numbers, so that any two
    examples get different factors in some row.
    """

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        numbers, base = np.arange(shape[0]), len(_FACTORS)
        places = itertools.takewhile(lambda place: place < shape[0], (base**n for n in itertools.count()))
        self.factors = _FACTORS[np.stack([0 * numbers, *[numbers // place % base for place in places]])]

    def _scaled(self, x: Value, ndim: int) -> Value:
        return x * self.factors.reshape(*self.factors.shape, *[1] * (ndim - 1)).astype(x.dtype)

    def seeds(self) -> Value:
        """A batch of cotangents for the target."""
        return self._scaled(cast(probe(self.shape, float32, self.factors) / 2, self.dtype), len(self.shape))

    def check(self, gradients: Value) -> None:
        """Raises unless the gradients for `seeds` are those of independent examples."""
        if not gradients.size:
            return
        sizes = ew.abs_(gradients)
        largest = reductions.extremum(where(ew.isfinite(sizes), sizes, 0), Max, None, False)
        errors = ew.abs_(gradients - self._scaled(slice_axis(gradients, 0, 0, 1), gradients.ndim - 1))
        # Terms that cancel, such as a shared maximum that is subtracted for stability, leave their rounding errors.
        coarsest = max(map(float_info, (self.dtype, gradients.dtype)), key=lambda info: float(info.eps))
        allowed = largest * float(coarsest.eps) ** (2 / 3) + float(coarsest.tiny)
        raise_if_any(reductions.reduce_any(ew.isfinite(errors) & (errors > allowed), None, False), ValueError, _MESSAGE)
