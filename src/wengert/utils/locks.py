"""What threads share, in forms that survive a fork."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar, cast

S = TypeVar("S")
T = TypeVar("T")


class Lock:
    """Reentrant. A child process gets a new one, since the thread that held it does not exist there."""

    def __init__(self) -> None:
        self.current = threading.RLock()
        _locks.add(self)


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _renew() -> None:
    for lock in _locks:
        lock.current = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)


class CachedProperty(Generic[S, T]):
    """Python 3.11's `cached_property` has a lock that a child can inherit held. Here the first result to come wins."""

    def __init__(self, compute: Callable[[S], T]) -> None:
        self.compute = compute

    def __get__(self, instance: S | None, owner: type[S]) -> T:
        if instance is None:
            return cast("T", self)
        found: T = vars(instance).setdefault(self.compute.__name__, self.compute(instance))
        return found
