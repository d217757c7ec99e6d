"""Converts a cell's value to a NumPy array, a Python number or text, and waits for values on a device."""

from __future__ import annotations

import numpy as np

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import DeviceArray
from wengert.core.dtypes import bool_
from wengert.core.op import no_fp_warnings
from wengert.core.values import Tracer, Value, WrapperTracer, concretize, strip_closed_tracers, type_of, unwrapped
from wengert.interpreters.staging import StagingInterpreter, StagingTracer
from wengert.ops.pointwise import cast
from wengert.ops.transfer import ShardedArray
from wengert.ops.views import is_small_view_of_written_array
from wengert.tensors.cell import Cell, shared_part
from wengert.tensors.frames import thread_state


def concrete_array(value: Value) -> np.ndarray:
    """Return the NumPy array beneath all tracers. Raise if a transform, such as `jit`, has no concrete array."""
    while isinstance(value, Tracer):
        value = value.lower()
    return np.asarray(value)


def shared_values(cell: Cell) -> np.ndarray | None:
    """Return the memory that `cell` shares with another library through DLPack.

    Return None if it shares none, if a transform is running, or if a tape watches any tensor.
    """
    frame = thread_state.frame
    return shared_part(cell) if frame.parent is None and not frame.watched else None


def to_numpy(cell: Cell) -> np.ndarray:
    if active_hooks:  # A `wg.debug` tool, such as the NaN detector, inspects the values that leave wengert.
        debug_hooks.on_output("NumPy", [thread_state.frame.read_with_history(cell)])
    return _read_only_array(cell)


def _read_only_array(cell: Cell) -> np.ndarray:
    array = shared_values(cell)
    if array is None:
        array = concrete_array(thread_state.frame.read_with_history(cell))
        array = array.copy() if is_small_view_of_written_array(array) else array
    # A cell overwrites its array only if nothing else refers to it. So while this view lives, a write goes to a copy.
    view: np.ndarray = (
        array.view() if cell._weak_dtype is None else no_fp_warnings().run(array.astype, cell._weak_dtype)
    )
    view.flags.writeable = False
    return view


def _require_one_element(cell: Cell, caller: str, remedy: str) -> None:
    if cell._value.size != 1:
        raise ValueError(f"{caller}: a tensor of shape {cell._value.shape} is not one number; {remedy}")


def only_element(cell: Cell, caller: str) -> float:
    _require_one_element(cell, caller, "index it, or use tolist()")
    if active_hooks:
        debug_hooks.on_output(f"{caller}()", [thread_state.frame.read_with_history(cell)])
    number: float = concretize(thread_state.frame.read_with_history(cell)).item()
    return number


def to_bool(cell: Cell) -> bool:
    """Implement `bool(cell)`. The cast comes first, so that `jit` guards the truth value and not the number."""
    _require_one_element(cell, "bool", "use any() or all()")
    value = thread_state.frame.read_with_history(cell)
    return bool(concretize(cast(value, bool_) if isinstance(value, Tracer) else value))


def format_cell(cell: Cell, spec: str) -> str:
    """Implement `format(cell, spec)`. A scalar is formatted as a number, except a traced scalar without a `spec`."""
    if spec:
        return format(only_element(cell, "format"), spec)
    value = unwrapped(thread_state.frame.read_with_history(cell))
    # An array on an accelerator is a `Tracer` too, but its values can be read.
    is_traced = isinstance(value, Tracer) and not isinstance(value, DeviceArray)
    return str(cell if value.shape or is_traced else _read_only_array(cell))


def format_repr(cell: Cell, class_name: str, *extra_fields: str) -> str:
    """Return the `repr` of a tensor. `extra_fields` follow the dtype and the device."""
    frame = thread_state.frame
    value = frame.read_with_history(cell)
    node = frame.recorder.node_of(value)
    fields = [f"dtype={cell._weak_dtype or value.dtype}", *extra_fields]
    if node is not None:
        fields.append(f"grad_fn={node}" if node.parents else "requires_grad=True")
    value = unwrapped(value)
    if isinstance(value, DeviceArray):
        fields.insert(1, f"device={value.device.name!r}")
    if isinstance(value, Tracer) and not isinstance(value, DeviceArray):
        body = f"<{type_of(value)} inside {value.level.name}>"
    else:
        body = np.array2string(_read_only_array(cell), separator=", ", prefix=f"{class_name}(")
        if not value.size or "..." in body:  # The printed elements do not reveal the shape.
            fields.insert(0, f"shape={value.shape}")
    return f"{class_name}({', '.join([body, *fields])})"


def is_traced(cell: Cell) -> bool:
    """Return whether `cell` stands for values that cannot be read now, as it does under `jit` or `vmap`."""
    value = unwrapped(thread_state.frame.read_with_history(cell))
    return isinstance(value, Tracer) and not isinstance(value, DeviceArray)


def static_values(cell: Cell, caller: str, remedy: str = "use wg.where instead") -> np.ndarray:
    """Return the values of `cell`, for a function whose result's shape depends on them.

    Inside a trace, a single number is read and guarded, so that a new value is retraced. A larger array must be
    computable from constants.
    """
    value = strip_closed_tracers(thread_state.frame.read_with_history(cell))
    while isinstance(value, WrapperTracer):  # Such a tracer, as `grad` and `jvp` use, wraps the actual value.
        value = strip_closed_tracers(value.value)
    if isinstance(value, StagingTracer) and value.size == 1:
        return concretize(value)
    if (
        isinstance(value, StagingTracer)
        and isinstance(value.level, StagingInterpreter)
        and (array := value.level.constant_fold(value)) is not None
    ):
        return array
    if isinstance(value, Tracer) and not isinstance(value, DeviceArray):
        raise TypeError(f"{caller}: inside {value.level.name} the result's size must not depend on values; {remedy}")
    return concrete_array(value)


def wait_for(cell: Cell) -> None:
    value = unwrapped(thread_state.frame.read_with_history(cell))
    if isinstance(value, ShardedArray):
        for shard in value.shards:
            shard.device._wait(shard)
    elif isinstance(value, DeviceArray):
        value.device._wait(value)
