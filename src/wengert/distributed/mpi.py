"""The communicator between the processes of a job. This is the only file that imports MPI.

Each process is a *rank*. Before a collective, the ranks compare its *signature*, which describes the call. They also
compare two things that this process has recorded in `job` since the last collective. One is the order in which it read
sharded data. The other is a *fingerprint* (a few summary numbers) of each tensor that must be equal on all ranks.
An `AverageRequest` asks for the mean of a layer's running statistics, if every rank asks with the same key.
"""

from __future__ import annotations

import hashlib
import math
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from mpi4py import MPI

from wengert.backends.cpu.allocator import array_factory
from wengert.core.values import type_of
from wengert.core.world import AverageRequest, CollectiveSignature, Communicator, ShardOrders, job
from wengert.distributed.consistency import PROGRAM_END, check_ranks_agree

T = TypeVar("T")
_MAX_MESSAGE_BYTES = 1 << 30  # a count is a 32-bit integer in Open MPI, and in any MPI before version 4
_SPIN_SECONDS = 0.05  # how long a rank polls for the others to arrive before it starts to sleep between polls
_SLEEP_SECONDS = 0.001
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))

# The buffers of unfinished requests. MPI holds no reference to them, and may go on writing after Ctrl-C ends a wait.
_buffers_in_flight: list[Sequence[np.ndarray]] = []


def _wait(requests: Sequence[MPI.Request], *buffers: np.ndarray, spin_seconds: float = math.inf) -> None:
    """Poll until the requests are complete, with a sleep between the polls once `spin_seconds` have passed.

    MPI's own wait would not notice Ctrl-C, and would not give up the core to another rank that shares it.
    """
    _buffers_in_flight.append(buffers)
    start = time.monotonic()
    while not MPI.Request.Testall(requests):
        if time.monotonic() - start < spin_seconds:
            _yield_core()
        else:
            time.sleep(_SLEEP_SECONDS)
    _buffers_in_flight.pop()


def _empty_like(x: np.ndarray) -> np.ndarray:
    """Return an array from the allocator's pool. Touching fresh pages would cost several times more than a message."""
    return array_factory(type_of(x))()


def _hash_bytes(data: bytes) -> int:
    """Return a hash that is the same in every process. It has 56 bits, so that it and its negation fit an int64."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


@lru_cache(1024)
def _hash_signature(signature: CollectiveSignature) -> int:
    return _hash_bytes(repr(signature).encode())


def _unique_keys(requests: Sequence[AverageRequest]) -> list[bytes]:
    """Return a distinct key for each request. Copies of a model have equal keys, so equal keys get numbered."""
    counts = Counter[bytes]()
    keys = []
    for key, values in requests:
        counts[key] += 1
        keys.append(key + repr((values.shape, counts[key])).encode())
    return keys


def _as_bytes(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1).view(np.uint8)


def _chunks(flat: np.ndarray) -> list[np.ndarray]:
    """Split a vector into views that each fit one message."""
    length = _MAX_MESSAGE_BYTES // flat.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


class MPICommunicator(Communicator):
    """The communicator for all processes of an MPI job. The base class says what each collective does."""

    def __init__(self) -> None:
        self.comm = MPI.COMM_WORLD.Dup()  # a duplicate, so that our messages never match the user's own
        self.rank, self.size = self.comm.Get_rank(), self.comm.Get_size()

    def check_consistency(self, signature: CollectiveSignature) -> None:
        """Compare the signature between the ranks, along with the data orders and fingerprints that `job` holds.

        This also computes the averages that all ranks have requested (see `running_statistics.py`).
        If the ranks agree bit for bit, the comparison is a single all-reduce of two numbers.
        """
        if job.orders.latest:
            # A sharded dataset has been read, and the ranks must have shuffled it alike. After their last collective,
            # some ranks may run more epochs than others, so the final check accepts a match with any epoch's order.
            orders = sorted(job.orders.all) if signature == PROGRAM_END else job.orders.latest.items()
            signature = signature._replace(shard_orders=tuple(orders))
            job.orders = ShardOrders()
        requests, job.average_requests = job.average_requests, []
        fingerprints, job.fingerprints = job.fingerprints, {}
        keys = _unique_keys(requests) if requests else []
        common_keys = set(keys)
        pending_data = b"".join(x.tobytes() for x in fingerprints.values()) + b"".join(keys)
        if not self._is_equal_on_all_ranks(_hash_signature(signature) ^ _hash_bytes(pending_data)):
            gathered = self.comm.allgather((signature, fingerprints, keys))
            all_signatures, all_fingerprints, all_keys = zip(*gathered, strict=True)
            check_ranks_agree(all_signatures, all_fingerprints)
            common_keys.intersection_update(*all_keys)
        if requests:
            # Sorting by key puts the values in the same order on all ranks.
            indices = sorted((n for n, key in enumerate(keys) if key in common_keys), key=keys.__getitem__)
            means = self._means_over_ranks([requests[n].values for n in indices])
            job.averages = dict(zip(indices, means, strict=True))

    def _is_equal_on_all_ranks(self, number: int) -> bool:
        # One maximum over the ranks gives both the largest number and, from the negations, the smallest.
        extremes = np.array([number, -number], np.int64)
        _wait([self.comm.Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX)], extremes, spin_seconds=_SPIN_SECONDS)
        return bool(extremes[0] == -extremes[1])

    def _means_over_ranks(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the mean of each array over the ranks, using one all-reduce for all of them."""
        if not arrays:
            return []
        flat_mean = self.all_reduce_sum(np.concatenate([x.reshape(-1) for x in arrays])) / self.size
        parts = np.split(flat_mean, np.cumsum([x.size for x in arrays[:-1]], dtype=np.int64))
        return [part.reshape(x.shape) for part, x in zip(parts, arrays, strict=True)]

    def all_reduce_sum(self, x: np.ndarray) -> np.ndarray:
        result = _empty_like(x)
        op = MPI.LOR if x.dtype.kind == "b" else MPI.SUM
        for chunk, result_chunk in zip(_chunks(x.reshape(-1)), _chunks(result.reshape(-1)), strict=True):
            _wait([self.comm.Iallreduce(chunk, result_chunk, op)], x, result)
        return result

    def all_to_all(self, x: np.ndarray) -> np.ndarray:
        result = _empty_like(x)
        requests: list[MPI.Request] = []
        for shift in range(self.size):  # each rank starts from itself, so that they do not all send to rank 0 first
            sender, receiver = (self.rank - shift) % self.size, (self.rank + shift) % self.size
            requests += self._start_receive(result[sender, ...], sender)
            requests += self._start_send(x[receiver, ...], receiver)
        _wait(requests, x, result)
        return result

    def permute(self, x: np.ndarray, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
        result = _empty_like(x)
        result.fill(0)
        requests: list[MPI.Request] = []
        for source, target in pairs:  # no tags are needed, since MPI keeps the messages between two ranks in order
            sender, source_row = divmod(source, len(x))
            receiver, target_row = divmod(target, len(x))
            if receiver == self.rank:
                requests += self._start_receive(result[target_row, ...], sender)
            if sender == self.rank:
                requests += self._start_send(x[source_row, ...], receiver)
        _wait(requests, x, result)
        return result

    def _start_send(self, x: np.ndarray, receiver: int) -> list[MPI.Request]:
        return [self.comm.Isend(chunk, receiver) for chunk in _chunks(_as_bytes(x))]

    def _start_receive(self, buffer: np.ndarray, sender: int) -> list[MPI.Request]:
        return [self.comm.Irecv(chunk, sender) for chunk in _chunks(_as_bytes(buffer))]

    def broadcast(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        types = self.comm.bcast({name: (x.shape, x.dtype) for name, x in arrays.items()})
        buffers = {
            name: np.asarray(arrays[name], order="C") if self.rank == 0 else np.empty(shape, dtype)
            for name, (shape, dtype) in types.items()
        }
        for buffer in buffers.values():
            for chunk in _chunks(_as_bytes(buffer)):
                _wait([self.comm.Ibcast(chunk)], buffer)
        return buffers

    def all_gather_on_host(self, value: T) -> list[T]:
        """Return the `value` of each rank that runs on the same host as this one."""
        host_comm = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        assert isinstance(host_comm, MPI.Intracomm)
        values: list[T] = host_comm.allgather(value)
        host_comm.Free()
        return values

    @property
    def is_finalized(self) -> bool:
        """Whether the user's code has shut MPI down."""
        return MPI.Is_finalized()

    def abort(self, status: int) -> None:
        """Kill all processes of the job."""
        MPI.COMM_WORLD.Abort(status)
