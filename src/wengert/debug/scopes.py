"""Where the tools may be used, and how a watcher is put in place."""

from collections.abc import Iterator
from contextlib import contextmanager

from wengert.core import debug_hooks
from wengert.tensors.frames import here
from wengert.tensors.scopes import changed


def require_top_level(caller: str) -> None:
    if (level := here.frame.level) is not None:
        raise RuntimeError(f"{caller}: it cannot be used inside {level.name}; put it around the outermost call")


@contextmanager
def watched(watcher: debug_hooks.Watcher, caller: str) -> Iterator[None]:
    """Compiled functions are traced anew under a watcher, since a usual trace does not know the user's lines."""
    require_top_level(caller)
    with (
        debug_hooks.watched_by(*debug_hooks.thread.watchers, watcher),
        changed(lambda mode: mode._replace(watchers=(*mode.watchers, caller))),
    ):
        yield
