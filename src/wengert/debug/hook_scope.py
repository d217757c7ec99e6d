"""Installs a debug hook for a block, and checks that a debugging tool is not used inside a transform.

A *debug hook* is an object that is called for each op, derivative rule and compiled kernel. The *mode* holds the
thread's current settings, such as whether `no_grad` is active.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from wengert.core import debug_hooks
from wengert.tensors.frames import Mode, thread_state
from wengert.tensors.scopes import override_mode


def check_outside_transforms(caller: str) -> None:
    """Raise if a transform such as `jit` or `grad` is running."""
    level = thread_state.frame.level
    if level is not None:
        raise RuntimeError(f"{caller}: it cannot be used inside {level.name}; put it around the outermost call")


@contextmanager
def install_hook(hook: debug_hooks.DebugHook, caller: str) -> Iterator[None]:
    """Add `hook` to this thread's debug hooks for the block.

    The tool's name also goes into the mode, which is part of `jit`'s cache key. So jitted functions are traced again in
    the block, and this time the trace records source locations, which an ordinary trace leaves out.
    """
    check_outside_transforms(caller)

    def add_hook(mode: Mode) -> Mode:
        detects_nans = mode.detects_nans or hook.detects_nans
        return mode._replace(debug_hooks=(*mode.debug_hooks, caller), detects_nans=detects_nans)

    with debug_hooks.using_hooks(*debug_hooks.thread.hooks, hook), override_mode(add_hook):
        yield
