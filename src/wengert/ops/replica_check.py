"""The check that tensors are equal on all ranks, without sending the tensors.

Each tensor is reduced to a *fingerprint* of two numbers. The fingerprints are stored in `job`, the process's
distributed state. The ranks compare them in the consistency check that starts their next collective.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import DType, compute_dtype, float64, float_info, is_inexact
from wengert.core.values import Value
from wengert.core.world import ReplicatedTensors, job
from wengert.ops import elementwise as ew, reductions
from wengert.ops.exchange import Exchange
from wengert.ops.pointwise import cast, imag, real, where
from wengert.ops.probes import probe
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat


def compute_fingerprints(arrays: Sequence[Value]) -> list[Value]:
    """Return `[matrix]`, in which row `i` holds the projection of `arrays[i]` on a fixed vector, and its squared norm.

    Unlike a checksum, these numbers barely change with an array's last bits, which processors may round differently.
    """
    summands = []
    for x in arrays:
        flat = reshape(x, (x.size,))
        if x.dtype.kind == "c":
            flat = concat([real(flat), imag(flat)], 0)
        flat = cast(flat, compute_dtype(flat.dtype) if is_inexact(flat.dtype) else float64)
        flat = where(ew.isfinite(flat), flat, 1)  # one NaN or infinity must not hide the other elements
        summands += [flat * probe(flat.shape, flat.dtype, flat), flat * flat]
    totals = [reshape(cast(reductions.reduce_sum(x, None, False), float64), (1,)) for x in summands]
    return [reshape(concat(totals, 0), (len(arrays), 2))]


@dataclass(frozen=True)
class RegisterFingerprints(Exchange):
    """Stores its argument, the fingerprints of `tensors`, for the next consistency check. It sends nothing itself."""

    tensors: ReplicatedTensors

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        job.fingerprints[self.tensors] = np.array(args[0])
        return list(args)


def _tolerance(dtype: DType) -> float:
    """Return the relative difference that rounding can explain. For float32, it is about 100 times the epsilon."""
    return math.pow(float(float_info(dtype if is_inexact(dtype) else float64).eps), 0.7)


@np.errstate(all="ignore")
def first_unequal_tensor(tensors: ReplicatedTensors, by_rank: Sequence[np.ndarray]) -> str | None:
    """Return the name of the first tensor whose fingerprints differ between the ranks by more than rounding."""
    # The last axis is the batch of any enclosing `vmap`.
    fingerprints = np.stack(by_rank).reshape(len(by_rank), len(tensors.names), 2, -1)
    projections, squared_norms = fingerprints.transpose(2, 0, 3, 1)
    numbers = np.stack([projections, np.sqrt(squared_norms)], 1)  # of shape (rank, 2, batch, tensor)
    mean = numbers.mean(0)
    norms = mean[1]
    # A tensor that is near zero still carries rounding errors from when it was larger. So the tolerance is relative to
    # the tensor's norm or to `min_scale`, whichever is larger.
    root_mean_squares = norms / np.sqrt([max(x.size, 1) for x in tensors.types])
    min_scale = min(1, root_mean_squares.max())
    bounds = np.maximum(norms, min_scale) * [_tolerance(x.dtype) for x in tensors.types]
    differs = (abs(numbers - mean) > bounds).any((0, 1, 2))
    return tensors.names[differs.argmax()] if differs.any() else None
