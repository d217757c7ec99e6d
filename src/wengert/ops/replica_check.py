"""The check that ranks hold equal arrays, by two numbers for each array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import float64, is_inexact, working
from wengert.core.values import Value
from wengert.core.world import Link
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
        flat = cast(flat, working(flat.dtype) if is_inexact(flat.dtype) else float64)
        flat = where(ew.isfinite(flat), flat, 1)
        numbers += [flat * probe(flat.shape, flat.dtype, flat), flat * flat]
    totals = [reshape(cast(reductions.total(x, None, False), float64), (1,)) for x in numbers]
    return [reshape(concat(totals, 0), (len(arrays), 2))]


@dataclass(frozen=True)
class Compare(Exchange):
    """Raises on all ranks unless their `fingerprints` agree. The intent's details name the arrays."""

    sizes: tuple[int, ...]
    tolerances: tuple[float, ...]
    remedy: str

    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        projections, squares = x.reshape(len(x), 2, -1).transpose(1, 2, 0)  # an enclosing map has put its axis last
        own = np.stack([projections, np.sqrt(squares)])
        mean = link.total(np.ascontiguousarray(own)) / self.world.size
        # An array that passes through zero keeps the rounding errors of its past, so the others set a least scale.
        least = min(1, (mean[1] / np.sqrt(np.maximum(self.sizes, 1))).max())
        differs = abs(own - mean) > np.maximum(mean[1], least) * self.tolerances
        if (found := link.total(differs.any((0, 1)))).any():
            name = self.intent.details[found.argmax()]
            raise RuntimeError(f"{self.intent.what}: the ranks hold different values of {name}; {self.remedy}")
        return x
