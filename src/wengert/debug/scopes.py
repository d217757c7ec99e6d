"""Where the tools may be used, and how a watcher is put in place."""

from collections.abc import Iterator
from contextlib import contextmanager

from wengert.api.scopes import changed
from wengert.core import watching
from wengert.tensors.frames import here


def require_top_level(caller: str) -> None:
    if (level := here.frame.level) is not None:
        raise RuntimeError(f"{caller}: it cannot be used inside {level.name}; put it around the outermost call")


@contextmanager
def watched(watcher: watching.Watcher, caller: str) -> Iterator[None]:
    """Compiled functions are traced anew under a watcher, since a usual trace does not know the user's lines."""
    require_top_level(caller)
    with (
        watching.watched_by(*watching.thread.watchers, watcher),
        changed(lambda mode: mode._replace(watchers=(*mode.watchers, caller))),
    ):
        yield
