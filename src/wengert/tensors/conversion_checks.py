"""Keeps a tensor from turning into NumPy data or a Python float where that would silently drop its gradient.

A conversion that only displays or tests the values is allowed. Python does not say why it converts an object, so the
reason is inferred from the call stack and its bytecode. That is slow, and is done only if there is a gradient to lose.
"""

from __future__ import annotations

import math
import sys
from itertools import takewhile
from types import FrameType

from wengert.core.dtypes import is_inexact
from wengert.interpreters.forward import JVPTracer
from wengert.interpreters.recording import GradTracer
from wengert.interpreters.staging import StagingTracer
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.utils import bytecode
from wengert.utils.packages import callers, is_library, module_of, package_of

EXPLICIT_DETACH_METHODS = ".numpy(), .item() or .detach()"
_PLOTTING_MODULES = ("matplotlib.", "mpl_toolkits.", "seaborn.", "plotly.", "_plotly_utils.")
# These modules only display or compare values.
_VIEWER_MODULES = (*_PLOTTING_MODULES, "json.", "numpy.testing.", "_pytest.python_api.", "_pytest.approx.")
# In these packages, even an explicit `float(x)` is a step of a computation.
_NUMERICAL_LIBRARIES = ("numpy", "scipy", "sklearn", "statistics", "wengert")
_MATH_PREDICATES = (math.isnan, math.isinf, math.isfinite, math.isclose)


def differentiating_transform(cell: Cell) -> str | None:
    """Return the name of a running transform, such as `grad` or `jvp`, that differentiates through `cell`, or None."""
    frame = thread_state.frame
    if frame.mode.differentiator is None:
        return None
    frames = frame.stack()
    value = frame.read(cell)
    # These levels record for `.backward()` and tapes. Any other differentiating level belongs to a transform.
    history_recorders = [outer.recorder for outer in frames]
    while isinstance(value, GradTracer | JVPTracer):
        if not (value.level.closed or value.level in history_recorders):
            return value.level.name
        value = value.value
    if isinstance(value, StagingTracer) and is_inexact(value.dtype):
        # A trace does not know which of its inputs an enclosing transform differentiates, so assume all of them.
        return next((outer.mode.differentiator for outer in frames if outer.level is value.level), None)
    return None


def is_differentiated(cell: Cell) -> bool:
    """Return whether `.backward()`, a tape or a transform may take a derivative through `cell`."""
    frame = thread_state.frame
    # A plain value can gain history when it is read: inside a transform, or while a tape watches any tensor.
    may_have_history = frame.mode.recording and (type(cell._value) is GradTracer or frame.parent or frame.watched)
    if may_have_history and type(frame.read(cell)) is GradTracer:
        return True
    return differentiating_transform(cell) is not None


def lost_gradient_error(cell: Cell, conversion: str) -> TypeError:
    transform = differentiating_transform(cell)
    where = f"inside {transform}" if transform else "of a tensor with history"
    return TypeError(
        f"{conversion} {where} would silently drop its gradient; use wengert's functions instead of those of math, "
        f"NumPy or SciPy, or call {EXPLICIT_DETACH_METHODS} first if a constant is what you want"
    )


def is_called_by_viewer() -> bool:
    """Return whether a plotting or testing library is the caller, directly or through other libraries."""
    return any(f"{name}.".startswith(_VIEWER_MODULES) for name in takewhile(is_library, map(module_of, callers())))


def check_conversion(cell: Cell, conversion: str) -> None:
    """Raise if `cell` has a gradient to lose, unless its values are only going to be displayed or tested."""
    if is_differentiated(cell) and not is_called_by_viewer():
        raise lost_gradient_error(cell, conversion)


def check_outside_transforms(cell: Cell, conversion: str) -> None:
    """Raise inside `grad` or `jvp`. Elsewhere, users expect this conversion to drop the history of `cell`."""
    if differentiating_transform(cell) is not None:
        raise lost_gradient_error(cell, conversion)


def check_number_conversion(cell: Cell, number_type: type) -> None:
    """Check a conversion to `number_type`. Call this directly from `__float__` or `__complex__`.

    Python calls those methods for an explicit `float(x)`, but also implicitly, for `math.sin(x)` and `array[i] = x`.
    """
    if not is_differentiated(cell):
        return
    caller = sys._getframe(2)
    # This lists the called function and the globals in its arguments: `list(map(float, xs))` gives [list, map, float].
    call = bytecode.running_call(caller)
    is_formatting = bytecode.running_operator(caller) in ("%", "%=")
    if is_formatting or _calls_any_of(call, _MATH_PREDICATES):
        return
    if not _is_explicit(caller, call, number_type):
        check_conversion(cell, f"an implicit conversion to {number_type.__name__}")
    elif not is_called_by_viewer():
        check_outside_transforms(cell, f"{number_type.__name__}()")


def _calls_any_of(call: list[object], functions: tuple[object, ...]) -> bool:
    return bool(call) and any(call[0] is function for function in functions)


def _is_explicit(caller: FrameType, call: list[object], number_type: type) -> bool:
    """Return whether the caller has written `float(x)`, `max(xs, key=float)` or `map(float, xs)`."""
    if package_of(module_of(caller)) in _NUMERICAL_LIBRARIES:
        return False
    if call and call[0] is number_type:
        return True
    if _calls_any_of(call, (min, max, sorted)):
        return bytecode.last_argument(caller) is number_type
    if list(map(id, call[1:3])) == [id(map), id(number_type)]:
        return True
    # Python calls the mapped function wherever the items are consumed, which may be in a comprehension's own frame.
    is_anonymous = caller.f_code.co_name.startswith("<")  # Such as "<listcomp>" or "<genexpr>".
    frames = [caller, caller.f_back] if is_anonymous and caller.f_back else [caller]
    mapped_names = next(filter(None, (bytecode.first_arguments(frame.f_code, "map") for frame in frames)), set())
    return bytecode.is_iterating(caller) and mapped_names == {number_type.__name__}
