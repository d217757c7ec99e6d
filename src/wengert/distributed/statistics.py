"""Averages the running statistics of layers outside the averaged model, such as a frozen backbone's.

Not every rank need have run such a layer, and it may be a rank's own. So each rank offers the statistics under a
fingerprint of the weights around them, and the next meeting averages only the offers that all ranks have made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import float64
from wengert.core.world import Intent, Offer, job
from wengert.interpreters.recording import detached
from wengert.ops.exchange import Exchange
from wengert.ops.pointwise import cast
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat, slice_axis
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.replicas import fingerprints_of

_INTENT = Intent("the averaging of running statistics")


@dataclass(frozen=True)
class Give(Exchange):
    """Leaves an offer for the next meeting, and sends nothing itself. The argument starts with the fingerprint."""

    fingerprint_size: int

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        fingerprint, values = np.split(np.array(args[0]), [self.fingerprint_size])
        job.offers.append(Offer(fingerprint.tobytes(), values))
        return list(args)


@dataclass(frozen=True)
class Take(Exchange):
    """The argument of a `Give`, with the mean in place of the values if the last meeting has taken one."""

    position: int  # among this rank's offers

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        result = np.array(args[0])
        if (mean := job.means.pop(self.position, None)) is not None:
            result[-len(mean) :] = mean
        return [result]


def offer(position: int, statistics: Sequence[Tensor], weights: Sequence[Tensor]) -> Callable[[], None]:
    """Returns the function that assigns the means, to be called after the next collective."""
    fingerprint = fingerprints_of(weights)
    parts = [fingerprint, *(cast(detached(thread_state.frame.read(x)), float64) for x in statistics)]
    given = Give(job.world, _INTENT, fingerprint.size).apply(concat([reshape(x, (x.size,)) for x in parts], 0))

    def assign() -> None:
        taken, start = Take(job.world, _INTENT, position).apply(given), fingerprint.size
        for x in statistics:
            x.assign(wrap(cast(reshape(slice_axis(taken, 0, start, start + x.size), x.shape), x.dtype)))
            start += x.size

    return assign
