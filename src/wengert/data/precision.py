"""Keeps large Python floats, such as timestamps, from being rounded to float32 when they become a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from wengert.core.dtypes import float32, float64
from wengert.tensors.scopes import default_dtype
from wengert.tensors.tensor import Tensor

_LOSES_TENTHS = 2.0**20  # From this magnitude on, float32 cannot tell tenths apart.
_LOSES_INTEGERS = 2.0**24  # From this magnitude on, it cannot tell whole numbers apart.


def convert_without_rounding(convert: Callable[[], Tensor], inputs: Sequence[object]) -> Tensor:
    """Return `convert()`, which makes a tensor of `inputs`. Use float64 if float32 would round a large Python float."""
    narrow = convert()
    if narrow.dtype != float32:
        return narrow
    if all(isinstance(x, np.ndarray) for x in inputs) or any(isinstance(x, Tensor) for x in inputs):
        return narrow  # The dtype came from the inputs, not from the default.
    is_large = abs(narrow.numpy()) >= _LOSES_TENTHS
    if not is_large.any():
        return narrow
    with default_dtype(float64):
        wide = convert()
    exact = wide.numpy()
    # A timestamp that happens to fit float32 counts as rounded too, so that all batches get the same dtype.
    is_rounded = (exact != narrow.numpy()) | (abs(exact) >= _LOSES_INTEGERS)
    return wide if (is_large & is_rounded & np.isfinite(exact)).any() else narrow
