"""Taking a cell's values out to Python and NumPy."""

import numpy as np

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import DeviceArray
from wengert.core.dtypes import bool_
from wengert.core.op import no_fp_warnings
from wengert.core.values import Tracer, Value, WrapperTracer, concretize, strip_closed_tracers, type_of, unwrapped
from wengert.interpreters.staging import StagingInterpreter, StagingTracer
from wengert.ops.pointwise import cast
from wengert.ops.transfer import Sharded
from wengert.tensors.cell import Cell, shared_part
from wengert.tensors.frames import thread_state


def concrete(value: Value) -> np.ndarray:
    """The array beneath all tracers. Raises under a transform in which there is none."""
    while isinstance(value, Tracer):
        value = value.lower()
    return np.asarray(value)


def shared_values(cell: Cell) -> np.ndarray | None:
    """The values of a tensor at the top level that shares another library's memory, without copying them."""
    frame = thread_state.frame
    return shared_part(cell) if frame.parent is None and not frame.watched else None


def to_numpy(cell: Cell) -> np.ndarray:
    if active_hooks:
        debug_hooks.on_output("NumPy", [thread_state.frame.read_with_history(cell)])
    return _array(cell)


def _array(cell: Cell) -> np.ndarray:
    array = shared_values(cell)
    array = concrete(thread_state.frame.read_with_history(cell)) if array is None else array
    # A view counts as a holder of the array, so the tensor's next write will go to a copy.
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


def truth(cell: Cell) -> bool:
    """Under `jit` only the outcome is guarded, not the number."""
    _require_one_element(cell, "bool", "use any() or all()")
    value = thread_state.frame.read_with_history(cell)
    return bool(concretize(cast(value, bool_) if isinstance(value, Tracer) else value))


def formatted(cell: Cell, spec: str) -> str:
    """One number is formatted as that, unless it is not known yet and no format asks for it."""
    if spec:
        return format(only_element(cell, "format"), spec)
    value = unwrapped(thread_state.frame.read_with_history(cell))
    return str(
        cell if value.shape or (isinstance(value, Tracer) and not isinstance(value, DeviceArray)) else _array(cell)
    )


def show(cell: Cell, kind: str, *extra: str) -> str:
    frame = thread_state.frame
    value = frame.read_with_history(cell)
    node = frame.recorder.node_of(value)
    notes = [f"dtype={cell._weak_dtype or value.dtype}", *extra]
    if node is not None:
        notes.append(f"grad_fn={node}" if node.parents else "requires_grad=True")
    value = unwrapped(value)
    if isinstance(value, DeviceArray):
        notes.insert(1, f"device={value.device.name!r}")
    if isinstance(value, Tracer) and not isinstance(value, DeviceArray):
        body = f"<{type_of(value)} inside {value.level.name}>"
    else:
        body = np.array2string(_array(cell), separator=", ", prefix=f"{kind}(")
        notes[:0] = [f"shape={value.shape}"] if not value.size or "..." in body else []
    return f"{kind}({', '.join([body, *notes])})"


def known(cell: Cell, caller: str, remedy: str = "use wg.where instead") -> np.ndarray:
    """The values, for a function whose result's size depends on them."""
    value = strip_closed_tracers(thread_state.frame.read_with_history(cell))
    while isinstance(value, WrapperTracer):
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
    return concrete(value)


def wait_for(cell: Cell) -> None:
    value = unwrapped(thread_state.frame.read_with_history(cell))
    for part in value.parts if isinstance(value, Sharded) else [value] if isinstance(value, DeviceArray) else []:
        part.device._wait(part)
