"""Where the tools may be used, and how a watcher is put in place."""

from collections.abc import Iterator
from contextlib import contextmanager

from wengert.core import debug_hooks
from wengert.tensors.frames import thread_state
from wengert.tensors.scopes import override_mode


def require_top_level(caller: str) -> None:
    if (level := thread_state.frame.level) is not None:
        raise RuntimeError(f"{caller}: it cannot be used inside {level.name}; put it around the outermost call")


@contextmanager
def watched(watcher: debug_hooks.DebugHook, caller: str) -> Iterator[None]:
    """Compiled functions are traced anew under a watcher, since a usual trace does not know the user's lines."""
    require_top_level(caller)
    with (
        debug_hooks.using_hooks(*debug_hooks.thread.hooks, watcher),
        override_mode(lambda mode: mode._replace(debug_hooks=(*mode.debug_hooks, caller))),
    ):
        yield
