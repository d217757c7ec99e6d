"""The global stream of keys."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, Self, TypeVar, cast

import numpy as np

from wengert.core.dtypes import uint32
from wengert.core.values import Value
from wengert.core.world import Axis
from wengert.ops.gathering import gather
from wengert.random import keys
from wengert.tensors.cell import TOP, FrameTag
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.key import KeyTensor
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.restorable import assignment
from wengert.tensors.tensor import Tensor
from wengert.utils.locks import Lock

T = TypeVar("T")
R = TypeVar("R")
_advancing = Lock()


class Stream(KeyTensor):
    """The key from which the next ones are split. Like any captured tensor, it is live under `jit`."""

    __slots__ = ()

    def _for_each_lane(self, axis: Axis) -> Tensor:
        everyones = keys.split(shared_key(), axis.size)
        return everyones if axis.world.size == 1 else _key_tensor(gather(to_value(everyones, "pmap"), [axis.own()]))


class GlobalStream(Stream):
    """The stream of all threads.

    A transform reads the key at its start and writes the next at its end. Another thread that reads the same key in
    between is given a different key instead, so that no thread has to wait.
    """

    __slots__ = ()
    _claimed: ClassVar[object] = None  # the latest value that a thread has read
    _handed_out: ClassVar[dict[Frame, np.ndarray]] = {}  # in place of that value, by the reader
    _detours: ClassVar[Iterator[int]] = itertools.count(1)

    def _claim(self, value: Value) -> Value:
        if not isinstance(value, np.ndarray):
            return value
        with _advancing.current:
            reader = thread_state.frame.stack()[-1]  # each thread has a top frame of its own, and so has each callback
            if value is self._value and value is not GlobalStream._claimed:
                GlobalStream._claimed, GlobalStream._handed_out = value, {reader: value}
            handed_out = self._handed_out if value is self._claimed else {}
            if reader not in handed_out:  # Threefry's results for keys that differ at all are independent
                handed_out[reader] = value ^ np.array([0x9E3779B9, next(self._detours) & 0xFFFFFFFF], uint32)
            return handed_out[reader]

    def _proxy(self, value: Value, home: FrameTag) -> Self:
        return cast("Self", Stream._new(self._claim(value), home))


class Salt(KeyTensor):
    """What sets a rank's keys apart. All ranks keep the same stream, so one checkpoint serves any number of them."""

    __slots__ = ()

    def _for_each_lane(self, axis: Axis) -> Tensor | None:
        """A shard draws the same numbers whichever rank it is on."""
        return None if axis.world.size == 1 else _key_tensor(np.zeros((axis.lanes, 2), uint32))


class Side:
    """A stream for work whose draws must not depend on when, or in which thread, it is done.

    With `is_shared`, they do not depend on the rank either.
    """

    def __init__(self, is_shared: bool = False) -> None:
        self.cell, self.lock, self.is_shared = Stream._new(np.zeros(2, uint32), TOP), Lock(), is_shared

    def call(self, seed: int, f: Callable[[T], R], argument: T) -> R:
        return self._call_from(_key_of(seed), f, argument)[0]

    def iterate(self, seed: int, generate: Callable[[], Iterable[T]]) -> Iterator[T]:
        """The elements of `generate()`, whose draws go on from one element to the next."""
        held, key = self._call_from(_key_of(seed), lambda f: [iter(f())], generate)
        advance = lambda held: list(itertools.islice(held[0], 1))
        try:
            while True:
                found, key = self._call_from(key, advance, held)
                if not found:
                    return
                yield found[0]
        finally:
            # A generator that is dropped inside a scope, such as `no_grad`, brings back the mode that has this stream.
            self._call_from(key, list.clear, held)

    def _call_from(self, key: Value, f: Callable[[T], R], argument: T) -> tuple[R, Value]:
        """The result, and the key that the stream has come to."""
        frame = thread_state.frame
        before = frame.mode
        with self.lock.current:
            outer, self.cell._value = self.cell._value, key
            frame.set_mode(before._replace(stream=self))
            try:
                return f(argument), self.cell._value
            finally:
                self.cell._value = outer
                frame.set_mode(frame.mode._replace(stream=before.stream))


def _key_tensor(value: Value) -> Tensor:
    return KeyTensor._new(value, thread_state.frame.tag)


def _key_of(seed: int) -> np.ndarray:
    return np.array([seed >> 32 & 0xFFFFFFFF, seed & 0xFFFFFFFF], uint32)


def _entropy() -> np.ndarray:
    return np.frombuffer(os.urandom(8), uint32).copy()


_stream = GlobalStream._new(_entropy(), TOP)
_salt = Salt._new(np.zeros(2, uint32), TOP)
_seeded = threading.Event()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _seeded.is_set() or _stream.assign(_entropy()))


def _current() -> Stream:
    side = thread_state.frame.mode.stream
    return side.cell if isinstance(side, Side) else _stream


def seed(seed: ArrayLike, /) -> None:
    """Restart the stream. Until this is called, each process starts it from the system's entropy.

    In a function that a data set calls, this restarts that function's own stream.
    """
    _current().assign(keys.key(seed))
    if _current() is _stream:
        _seeded.set()


def join(key: Tensor, rank: int) -> None:
    """Go on from `key`, which all ranks are given. Rank 0 draws as a process on its own does."""
    _stream.assign(key)
    _salt.assign(keys.fold_in(keys.key(0), rank) if rank else 0)


def next_key() -> Tensor:
    """A new key from the stream. Each example of `vmap`, each shard and each rank gets its own."""
    side = thread_state.frame.mode.stream
    return shared_key() if isinstance(side, Side) and side.is_shared else KeyTensor.of(shared_key() ^ _salt, "next_key")


def shared_key() -> Tensor:
    """A new key that is the same on all ranks."""
    stream = _current()
    is_direct = thread_state.frame.parent is None  # then a twin, which claims the key, must be made here
    with _advancing.current:
        following, key = keys.split(stream._proxy(stream._value, TOP) if is_direct else stream)
        stream.assign(following)
    return key


def cell() -> Tensor:
    return _stream


def state() -> Tensor:
    return _stream.clone()


def prepare_load(saved: Tensor | None, where: str) -> list[Commit]:
    if saved is None:
        raise ValueError(f"{where}: the saved state lacks the random stream")
    return [assignment(_stream, saved, "the random stream", where), _seeded.set]
