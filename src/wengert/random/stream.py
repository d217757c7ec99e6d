"""The global random stream, which supplies keys to code that takes none, such as dropout and weight initialization.

A stream is a tensor that holds a key. Each draw splits that key into two, keeps one key, and hands out the other. So
transforms treat the stream like any other tensor that a function captures and writes, and a jitted function draws new
numbers on every call.
"""

from __future__ import annotations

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
from wengert.tensors.cell import TOP_LEVEL_TAG, FrameTag
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.key import KeyTensor
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.restorable import prepare_assignment
from wengert.tensors.tensor import Tensor
from wengert.transforms.named_axes import local_indices
from wengert.utils.locks import Lock

T = TypeVar("T")
R = TypeVar("R")
_advance_lock = Lock()  # Held while a stream's key is read and replaced.


class Stream(KeyTensor):
    """A tensor that holds the key from which a stream's next keys are split."""

    __slots__ = ()

    def _per_example_values(self, axis: Axis) -> Tensor:
        """Split off a separate stream for each of this rank's batch elements or shards along `axis`."""
        all_keys = keys.split(shared_key(), axis.size)
        if axis.world.size == 1:
            return all_keys
        return _key_tensor(gather(to_value(all_keys, "pmap"), [local_indices(axis)]))


class GlobalStream(Stream):
    """The stream that all threads share.

    A transform reads the key when it starts, and writes the advanced key when it ends. Another thread that reads the
    key in between would draw the same numbers. So the first reader of a key *claims* it, and every other reader gets
    that key with some bits flipped. No thread has to wait.
    """

    __slots__ = ()
    _claimed_key: ClassVar[object] = None  # The most recent key that any thread has read.
    _key_by_reader: ClassVar[dict[Frame, np.ndarray]] = {}  # The key that each reader of `_claimed_key` was given.
    _perturbations: ClassVar[Iterator[int]] = itertools.count(1)

    def _claim(self, value: Value) -> Value:
        """Return the key `value` to its first reader, and a different perturbation of it to each other reader."""
        if not isinstance(value, np.ndarray):
            return value
        with _advance_lock.current:
            reader = thread_state.frame.stack()[-1]  # Each thread, and each callback, has its own outermost frame.
            if value is self._value and value is not GlobalStream._claimed_key:
                GlobalStream._claimed_key, GlobalStream._key_by_reader = value, {reader: value}
            key_by_reader = self._key_by_reader if value is self._claimed_key else {}
            if reader not in key_by_reader:
                # Any perturbation will do, because Threefry gives independent results for keys that differ at all.
                key_by_reader[reader] = value ^ np.array([0x9E3779B9, next(self._perturbations) & 0xFFFFFFFF], uint32)
            return key_by_reader[reader]

    def _new_proxy(self, value: Value, tag: FrameTag) -> Self:
        return cast("Self", Stream._new(self._claim(value), tag))


class RankSalt(KeyTensor):
    """A value that `next_key` XORs into each key, so that each rank draws different numbers.

    The stream itself stays the same on all ranks, so a checkpoint can be loaded by any number of ranks.
    """

    __slots__ = ()

    def _per_example_values(self, axis: Axis) -> Tensor | None:
        """Use a salt of 0 along a mapped axis that spans ranks, so that a shard's numbers do not depend on its rank."""
        return None if axis.world.size == 1 else _key_tensor(np.zeros((axis.local_size, 2), uint32))


class LocalStream:
    """A separately seeded stream, which replaces the global stream while a dataset calls a user's function.

    The function's draws then depend only on the seed, and not on when or in which thread the function runs.

    Args:
        is_shared: Whether all ranks draw the same numbers. Otherwise `next_key` makes the keys differ between ranks.
    """

    def __init__(self, is_shared: bool = False) -> None:
        self.cell = Stream._new(np.zeros(2, uint32), TOP_LEVEL_TAG)
        self.lock = Lock()
        self.is_shared = is_shared

    def call(self, seed: int, f: Callable[[T], R], argument: T) -> R:
        """Return `f(argument)`, with its draws taken from a stream that starts at `seed`."""
        return self._call_from(_seed_to_key(seed), f, argument)[0]

    def iterate(self, seed: int, generate: Callable[[], Iterable[T]]) -> Iterator[T]:
        """Yield the elements of `generate()`, with all their draws taken from one stream that starts at `seed`."""
        # This list has the only reference to the iterator, so clearing the list finalizes the iterator.
        holder, key = self._call_from(_seed_to_key(seed), lambda f: [iter(f())], generate)
        take_one = lambda holder: list(itertools.islice(holder[0], 1))
        try:
            while True:
                elements, key = self._call_from(key, take_one, holder)
                if not elements:
                    return
                yield elements[0]
        finally:
            # Finalizing a generator that is suspended in a scope, such as `no_grad`, restores the mode from before the
            # scope, which would leave this stream active. So finalize inside `_call_from`, which switches back to the
            # caller's stream when it returns.
            self._call_from(key, list.clear, holder)

    def _call_from(self, key: Value, f: Callable[[T], R], argument: T) -> tuple[R, Value]:
        """Call `f(argument)` with this stream active and set to `key`. Return the result and the advanced key."""
        frame = thread_state.frame
        outer_mode = frame.mode
        with self.lock.current:
            outer_key, self.cell._value = self.cell._value, key
            frame.set_mode(outer_mode._replace(stream=self))
            try:
                return f(argument), self.cell._value
            finally:
                self.cell._value = outer_key
                frame.set_mode(frame.mode._replace(stream=outer_mode.stream))


def _key_tensor(value: Value) -> Tensor:
    return KeyTensor._new(value, thread_state.frame.tag)


def _seed_to_key(seed: int) -> np.ndarray:
    """Like `keys.key`, but in plain NumPy, because a dataset needs a key for each element."""
    return np.array([seed >> 32 & 0xFFFFFFFF, seed & 0xFFFFFFFF], uint32)


def _key_from_entropy() -> np.ndarray:
    return np.frombuffer(os.urandom(8), uint32).copy()


_global_stream = GlobalStream._new(_key_from_entropy(), TOP_LEVEL_TAG)
_rank_salt = RankSalt._new(np.zeros(2, uint32), TOP_LEVEL_TAG)
_seeded = threading.Event()  # Set once the user has seeded the global stream, or loaded it from a checkpoint.


def _reseed_after_fork() -> None:
    """Keep forked processes from all drawing the same numbers, unless the user has chosen the seed."""
    if not _seeded.is_set():
        _global_stream.assign(_key_from_entropy())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_after_fork)


def _active_stream() -> Stream:
    override = thread_state.frame.mode.stream
    return override.cell if isinstance(override, LocalStream) else _global_stream


def seed(seed: ArrayLike, /) -> None:
    """Seed the global random stream, which `next_key`, dropout, weight initialization and shuffling draw from.

    Until this is called, each process seeds the stream from the operating system's entropy. A function that a dataset
    calls, as in `Dataset.map`, has a stream of its own. Inside such a function, `seed` seeds that stream instead.

    Args:
        seed: An integer that fits in 64 bits, or an integer tensor of shape `()`.

    >>> wg.random.seed(0)
    >>> first = wg.random.next_key()
    >>> wg.random.seed(0)
    >>> wg.random.next_key().tolist() == first.tolist()
    True
    """
    stream = _active_stream()
    stream.assign(keys.key(seed))
    if stream is _global_stream:
        _seeded.set()


def set_up_rank(key: Tensor, rank: int) -> None:
    """Set up the stream for one rank of a job. All ranks pass the same `key`, and each gets a different salt.

    Rank 0 has no salt, so it draws the same numbers as a single process does.
    """
    _global_stream.assign(key)
    _rank_salt.assign(keys.fold_in(keys.key(0), rank) if rank else 0)


def next_key() -> Tensor:
    """Return a new key from the global random stream, and advance the stream. `seed` makes the keys reproducible.

    This works inside transforms. A jitted function gets a new key on every call, and so does each batch element of
    `vmap`, each shard of `pmap` and each rank of a job.

    Returns:
        A uint32 tensor of shape `(2,)`.

    >>> noise = wg.jit(lambda: wg.random.normal(wg.random.next_key(), (3,)))
    >>> noise().tolist() == noise().tolist()
    False
    """
    override = thread_state.frame.mode.stream
    if isinstance(override, LocalStream) and override.is_shared:
        return shared_key()
    return KeyTensor.of(shared_key() ^ _rank_salt, "next_key")


def shared_key() -> Tensor:
    """Like `next_key`, but the key is the same on all ranks."""
    stream = _active_stream()
    # Making a proxy of the global stream claims its key, so that no other thread draws the same numbers. A transform
    # makes that proxy when it captures the stream, but eager code has to make the proxy here.
    is_outside_transforms = thread_state.frame.parent is None
    with _advance_lock.current:
        current_key = stream._new_proxy(stream._value, TOP_LEVEL_TAG) if is_outside_transforms else stream
        advanced_key, key = keys.split(current_key)
        stream.assign(advanced_key)
    return key


def key_tensor() -> Tensor:
    """Return the tensor that holds the global stream's key. Writing to the tensor changes the stream."""
    return _global_stream


def state() -> Tensor:
    """Return a copy of the global stream's key, for a checkpoint."""
    return _global_stream.clone()


def prepare_load(saved: Tensor | None, where: str) -> list[Commit]:
    """Validate a saved `state()`, and return the actions that restore it. Error messages start with `where`."""
    if saved is None:
        raise ValueError(f"{where}: the saved state lacks the random stream")
    return [prepare_assignment(_global_stream, saved, "the random stream", where), _seeded.set]
