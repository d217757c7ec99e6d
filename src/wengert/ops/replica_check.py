"""The check that ranks hold equal arrays, by two numbers for each array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import DType, compute_dtype, float64, float_info, is_inexact
from wengert.core.values import Value
from wengert.core.world import Replicas, job
from wengert.ops import elementwise as ew, reductions
from wengert.ops.exchange import Exchange
from wengert.ops.pointwise import cast, imag, real, where
from wengert.ops.probes import probe
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat


def fingerprints(arrays: Sequence[Value]) -> list[Value]:
    """One matrix with a row for each array: its projection on a fixed direction, and its squared norm.

    Unlike a checksum, these hardly change with the last bits, in which different processors may round differently.
    """
    numbers = []
    for x in arrays:
        flat = reshape(x, (x.size,))
        flat = concat([real(flat), imag(flat)], 0) if x.dtype.kind == "c" else flat
        flat = cast(flat, compute_dtype(flat.dtype) if is_inexact(flat.dtype) else float64)
        flat = where(ew.isfinite(flat), flat, 1)
        numbers += [flat * probe(flat.shape, flat.dtype, flat), flat * flat]
    totals = [reshape(cast(reductions.total(x, None, False), float64), (1,)) for x in numbers]
    return [reshape(concat(totals, 0), (len(arrays), 2))]


@dataclass(frozen=True)
class Report(Exchange):
    """Leaves `fingerprints` for the ranks to compare when they next meet. It sends nothing itself."""

    replicas: Replicas

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        job.fingerprints[self.replicas] = np.array(args[0])
        return list(args)


def _tolerance(dtype: DType) -> float:
    """About a hundred roundings in float32."""
    return math.pow(float(float_info(dtype if is_inexact(dtype) else float64).eps), 0.7)


@np.errstate(all="ignore")
def first_difference(replicas: Replicas, reports: Sequence[np.ndarray]) -> str | None:
    """The name of a tensor whose fingerprints, one from each rank, differ by more than rounding."""
    # An enclosing map has put its axis last.
    projections, squares = np.stack(reports).reshape(len(reports), len(replicas.names), 2, -1).transpose(2, 0, 3, 1)
    numbers = np.stack([projections, np.sqrt(squares)], 1)
    mean = numbers.mean(0)
    # An array that passes through zero keeps the rounding errors of its past, so the others set a least scale.
    least = min(1, (mean[1] / np.sqrt([max(x.size, 1) for x in replicas.types])).max())
    bounds = np.maximum(mean[1], least) * [_tolerance(x.dtype) for x in replicas.types]
    differs = (abs(numbers - mean) > bounds).any((0, 1, 2))
    return replicas.names[differs.argmax()] if differs.any() else None
