"""Runs a module without lasting effects, so that `Module.build` can create its weights and change nothing else."""

from contextlib import AbstractContextManager

from wengert.core.values import Level
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import enter_transform

_TRANSFORM_NAME = "build"


def dry_run() -> AbstractContextManager[None]:
    """Return a scope whose writes to existing tensors, including the state of the random stream, are discarded.

    The scope is a transform's frame that is never committed. Weights that are created inside it survive, because a
    layer creates them in the frame in which it was constructed.
    """
    outer = thread_state.frame
    mode = outer.mode._replace(inlining=True, transform=_TRANSFORM_NAME)
    return enter_transform(Frame(outer, Level(_TRANSFORM_NAME), mode))


def is_dry_run() -> bool:
    """Return whether the innermost running transform is `Module.build`."""
    return thread_state.frame.mode.transform == _TRANSFORM_NAME
