"""A lock and a cached property that are safe to use after `fork`.

A child process inherits its parent's locks, but not the other threads. A lock that one of those threads held at the
time of the fork would stay held in the child forever.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar, cast

S = TypeVar("S")
T = TypeVar("T")


class Lock:
    """A reentrant lock that is replaced in a forked child. Use it as `with lock.current:`."""

    def __init__(self) -> None:
        self.current = threading.RLock()
        _locks.add(self)


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _replace_locks() -> None:
    for lock in _locks:
        lock.current = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)


class CachedProperty(Generic[S, T]):
    """Like `functools.cached_property`, but without the lock that it has in Python 3.11.

    Several threads may compute the value at the same time. All of them then get the value that was stored first.
    """

    def __init__(self, compute: Callable[[S], T]) -> None:
        self.compute = compute

    def __get__(self, instance: S | None, owner: type[S]) -> T:
        if instance is None:
            return cast("T", self)
        value: T = vars(instance).setdefault(self.compute.__name__, self.compute(instance))
        return value
