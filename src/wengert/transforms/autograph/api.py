"""`autograph`."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from wengert.interpreters.batching import BatchInterpreter
from wengert.tensors.frames import thread_state
from wengert.transforms.autograph import runtime
from wengert.transforms.calling import wraps
from wengert.transforms.jit import control_plan
from wengert.utils.source_info import api_boundary

P = ParamSpec("P")
T = TypeVar("T")


def autograph(f: Callable[P, T]) -> Callable[P, T]:
    """Return a version of `f` whose Python loops and branches are compiled."""

    @wraps(f, "autograph")
    @api_boundary
    def converted(*args: P.args, **kwargs: P.kwargs) -> T:
        frame = thread_state.frame
        if not frame.mode.is_tracing and not any(isinstance(x.level, BatchInterpreter) for x in frame.stack()):
            return f(*args, **kwargs)
        with control_plan.following(control_plan.current.plan or control_plan.ControlPlan()):
            return runtime.callee(f)(*args, **kwargs)

    return converted
