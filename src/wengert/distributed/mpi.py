"""The link between ranks. Only this file knows MPI."""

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

from wengert.backends.cpu.allocator import maker
from wengert.core.values import type_of
from wengert.core.world import Intent, Offer, Orders, job
from wengert.distributed.disagreement import ENDED, require_agreement

T = TypeVar("T")
_AWAKE, _NAP = 0.05, 0.001  # seconds: how long a rank waits awake, and how long it then sleeps at a time
LONGEST = 1 << 30  # bytes of one message: before MPI 4, as in Open MPI, a count is a 32-bit integer
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


_in_flight: list[Sequence[np.ndarray]] = []  # MPI holds no reference, and may go on writing after an interrupted wait


def _wait(requests: Sequence[MPI.Request], *buffers: np.ndarray, patience: float = math.inf) -> None:
    """MPI's own waiting would keep a core from a rank that shares it, and would not notice Ctrl-C."""
    _in_flight.append(buffers)
    start = time.monotonic()
    while not MPI.Request.Testall(requests):
        if time.monotonic() - start < patience:
            _give_way()
        else:
            time.sleep(_NAP)
    _in_flight.pop()


def _like(x: np.ndarray) -> np.ndarray:
    """From the pool: fresh pages would cost several times what the message does."""
    return maker(type_of(x))()


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


@lru_cache(1024)
def _digest(intent: Intent) -> int:
    return _hashed(repr(intent).encode())


def _numbered(offers: Sequence[Offer]) -> list[bytes]:
    """A different key for each offer. Copies of one model are told apart by their order."""
    counts, keys = Counter[bytes](), []
    for key, values in offers:
        counts[key] += 1
        keys.append(key + repr((values.shape, counts[key])).encode())
    return keys


def _bytes(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1).view(np.uint8)


def _pieces(flat: np.ndarray) -> list[np.ndarray]:
    """Views that each fit one message."""
    step = LONGEST // flat.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]


class MPILink:
    def __init__(self) -> None:
        self.comm = MPI.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank, self.size = self.comm.Get_rank(), self.comm.Get_size()

    def meet(self, intent: Intent) -> None:
        if job.orders.latest:
            # Before the end some ranks may have made further passes of their own, so any pass may be the common one.
            orders = sorted(job.orders.all) if intent == ENDED else job.orders.latest.items()
            intent, job.orders = intent._replace(orders=tuple(orders)), Orders()
        offers, job.offers = job.offers, []
        keys = _numbered(offers) if offers else []
        reports, job.fingerprints = job.fingerprints, {}
        # With its negative, one maximum over the ranks gives both the greatest digest and the least.
        digest = _digest(intent) ^ _hashed(b"".join(x.tobytes() for x in reports.values()) + b"".join(keys))
        ends = np.array([digest, -digest], np.int64)
        _wait([self.comm.Iallreduce(MPI.IN_PLACE, ends, MPI.MAX)], ends, patience=_AWAKE)
        if ends[0] != -ends[1]:
            ranks = self.comm.allgather((intent, reports, keys))
            require_agreement([rank[:2] for rank in ranks])
            common = set(keys).intersection(*(rank[2] for rank in ranks))
        else:
            common = set(keys)
        if offers:
            positions = sorted((n for n, key in enumerate(keys) if key in common), key=keys.__getitem__)
            job.means = dict(zip(positions, self._means([offers[n].values for n in positions]), strict=True))

    def _means(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not arrays:
            return []
        joint = self.total(np.concatenate([x.reshape(-1) for x in arrays])) / self.size
        parts = np.split(joint, np.cumsum([x.size for x in arrays[:-1]], dtype=np.int64))
        return [part.reshape(x.shape) for part, x in zip(parts, arrays, strict=True)]

    def total(self, x: np.ndarray) -> np.ndarray:
        result, op = _like(x), MPI.LOR if x.dtype.kind == "b" else MPI.SUM
        for own, total in zip(_pieces(x.reshape(-1)), _pieces(result.reshape(-1)), strict=True):
            _wait([self.comm.Iallreduce(own, total, op)], x, result)
        return result

    def swap(self, x: np.ndarray) -> np.ndarray:
        result, requests = _like(x), list[MPI.Request]()
        for shift in range(self.size):  # so that not all send to the same rank first
            sender, receiver = (self.rank - shift) % self.size, (self.rank + shift) % self.size
            requests += self._receiving(result[sender, ...], sender) + self._sending(x[receiver, ...], receiver)
        _wait(requests, x, result)
        return result

    def route(self, x: np.ndarray, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
        result, requests = _like(x), list[MPI.Request]()
        result.fill(0)
        for source, target in pairs:  # messages between two ranks arrive in the order in which they were sent
            (sender, row), (receiver, place) = divmod(source, len(x)), divmod(target, len(x))
            if receiver == self.rank:
                requests += self._receiving(result[place, ...], sender)
            if sender == self.rank:
                requests += self._sending(x[row, ...], receiver)
        _wait(requests, x, result)
        return result

    def _sending(self, x: np.ndarray, receiver: int) -> list[MPI.Request]:
        return [self.comm.Isend(piece, receiver) for piece in _pieces(_bytes(x))]

    def _receiving(self, x: np.ndarray, sender: int) -> list[MPI.Request]:
        return [self.comm.Irecv(piece, sender) for piece in _pieces(_bytes(x))]

    def share(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        types = self.comm.bcast({name: (x.shape, x.dtype) for name, x in arrays.items()})
        shared = {
            name: np.empty(*type) if self.rank else np.asarray(arrays[name], order="C") for name, type in types.items()
        }
        for x in shared.values():
            for piece in _pieces(_bytes(x)):
                _wait([self.comm.Ibcast(piece)], x)
        return shared

    def on_this_host(self, own: T) -> list[T]:
        """What each rank here has passed."""
        host = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        assert isinstance(host, MPI.Intracomm)
        found: list[T] = host.allgather(own)
        host.Free()
        return found

    @property
    def is_open(self) -> bool:
        """False once the user has shut MPI down."""
        return not MPI.Is_finalized()

    def abort(self, status: int) -> None:
        MPI.COMM_WORLD.Abort(status)
