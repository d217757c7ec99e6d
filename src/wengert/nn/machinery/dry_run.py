"""Runs a module without lasting effects, so that `Module.build` can create its weights and change nothing else."""

from contextlib import AbstractContextManager

from wengert.core.values import Level
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import enter_transform


def dry_run() -> AbstractContextManager[None]:
    """Return a scope whose writes to existing tensors, including the state of the random stream, are discarded.

    The scope is a transform's frame, so writes go to proxies, but the proxies are never copied back to the originals.
    Weights that are created inside the scope survive, because a layer creates them in the frame in which it was
    constructed.
    """
    outer = thread_state.frame
    # With `inlining`, jitted functions run as plain Python.
    mode = outer.mode._replace(inlining=True, transform="build", dry_run=True)
    return enter_transform(Frame(outer, Level("build"), mode))


def is_dry_run() -> bool:
    """Return whether `Module.build` is running, perhaps with other transforms inside it."""
    return thread_state.frame.mode.dry_run
