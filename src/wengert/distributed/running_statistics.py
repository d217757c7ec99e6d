"""Averages the running statistics of layers outside the model whose gradients are averaged, such as a frozen backbone.

Such a layer may have run on only some ranks, or be a different layer on each, so an ordinary all-reduce could hang or
mix unrelated numbers. Instead, each rank files an `AverageRequest` whose key is the fingerprint (a few numbers that
summarize the values) of the weights in and around the layer. The consistency check, which the ranks run before each
collective, then averages only the requests whose keys all ranks have.

A *rank* is one process, and `job` holds its pending requests. `RequestAverage` and `CollectAverage` are subclasses of
`Exchange`, an op with side effects, so that their `perform` methods run in every call of a jitted function too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import float64
from wengert.core.world import AverageRequest, CollectiveSignature, job
from wengert.interpreters.recording import detached
from wengert.ops.exchange import Exchange
from wengert.ops.pointwise import cast
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat, slice_axis
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.replicas import fingerprints_of

_SIGNATURE = CollectiveSignature("the averaging of running statistics")


@dataclass(frozen=True)
class RequestAverage(Exchange):
    """Files a request, and sends nothing itself. Its argument and result are the key followed by the values."""

    key_size: int

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        key, values = np.split(np.array(args[0]), [self.key_size])
        job.average_requests.append(AverageRequest(key.tobytes(), values))
        return list(args)


@dataclass(frozen=True)
class CollectAverage(Exchange):
    """Takes the result of `RequestAverage`, and replaces its values with their mean if the ranks have computed one."""

    request_index: int  # among this rank's requests

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        result = np.array(args[0])
        mean = job.averages.pop(self.request_index, None)
        if mean is not None:
            result[-len(mean) :] = mean
        return [result]


def request_average(request_index: int, statistics: Sequence[Tensor], weights: Sequence[Tensor]) -> Callable[[], None]:
    """Ask for `statistics` to be averaged in the next collective, if every rank asks with the same `weights`.

    Returns a function to call after that collective, which assigns the means to `statistics`.
    """
    key = fingerprints_of(weights)
    parts = [key, *(cast(detached(thread_state.frame.read(x)), float64) for x in statistics)]
    vector = concat([reshape(x, (x.size,)) for x in parts], 0)
    request = RequestAverage(job.world, _SIGNATURE, key.size).apply(vector)

    def assign_means() -> None:
        result = CollectAverage(job.world, _SIGNATURE, request_index).apply(request)
        start = key.size
        for x in statistics:
            mean = reshape(slice_axis(result, 0, start, start + x.size), x.shape)
            x.assign(wrap(cast(mean, x.dtype)))
            start += x.size

    return assign_means
