"""Taking a cell's values out to Python and NumPy."""

import numpy as np

from wengert.core import debug_hooks
from wengert.core.debug_hooks import watchers
from wengert.core.devices import Placed
from wengert.core.dtypes import bool_
from wengert.core.op import quiet
from wengert.core.values import Tracer, Value, Wrapper, observe, settle, type_of, unwrapped
from wengert.interpreters.staging import Staged, Stager
from wengert.ops.pointwise import cast
from wengert.ops.transfer import Sharded
from wengert.tensors.cell import Cell, shared_part
from wengert.tensors.frames import here


def concrete(value: Value) -> np.ndarray:
    """The array beneath all tracers. Raises under a transform in which there is none."""
    while isinstance(value, Tracer):
        value = value.lower()
    return np.asarray(value)


def shared_values(cell: Cell) -> np.ndarray | None:
    """The values of a tensor at the top level that shares another library's memory, without copying them."""
    frame = here.frame
    return shared_part(cell) if frame.parent is None and not frame.watched else None


def to_numpy(cell: Cell) -> np.ndarray:
    if watchers:
        debug_hooks.deliver("NumPy", [here.frame.peek(cell)])
    return _array(cell)


def _array(cell: Cell) -> np.ndarray:
    array = shared_values(cell)
    array = concrete(here.frame.peek(cell)) if array is None else array
    # A view counts as a holder of the array, so the tensor's next write will go to a copy.
    view: np.ndarray = array.view() if cell._weak is None else quiet().run(array.astype, cell._weak)
    view.flags.writeable = False
    return view


def _require_one_element(cell: Cell, caller: str, remedy: str) -> None:
    if cell._value.size != 1:
        raise ValueError(f"{caller}: a tensor of shape {cell._value.shape} is not one number; {remedy}")


def only_element(cell: Cell, caller: str) -> float:
    _require_one_element(cell, caller, "index it, or use tolist()")
    if watchers:
        debug_hooks.deliver(f"{caller}()", [here.frame.peek(cell)])
    number: float = observe(here.frame.peek(cell)).item()
    return number


def truth(cell: Cell) -> bool:
    """Under `jit` only the outcome is guarded, not the number."""
    _require_one_element(cell, "bool", "use any() or all()")
    value = here.frame.peek(cell)
    return bool(observe(cast(value, bool_) if isinstance(value, Tracer) else value))


def formatted(cell: Cell, spec: str) -> str:
    """One number is formatted as that, unless it is not known yet and no format asks for it."""
    if spec:
        return format(only_element(cell, "format"), spec)
    value = unwrapped(here.frame.peek(cell))
    return str(cell if value.shape or (isinstance(value, Tracer) and not isinstance(value, Placed)) else _array(cell))


def show(cell: Cell, kind: str, *extra: str) -> str:
    frame = here.frame
    value = frame.peek(cell)
    node = frame.recorder.node_of(value)
    notes = [f"dtype={cell._weak or value.dtype}", *extra]
    if node is not None:
        notes.append(f"grad_fn={node}" if node.parents else "requires_grad=True")
    value = unwrapped(value)
    if isinstance(value, Placed):
        notes.insert(1, f"device={value.device.name!r}")
    if isinstance(value, Tracer) and not isinstance(value, Placed):
        body = f"<{type_of(value)} inside {value.level.name}>"
    else:
        body = np.array2string(_array(cell), separator=", ", prefix=f"{kind}(")
        notes[:0] = [f"shape={value.shape}"] if not value.size or "..." in body else []
    return f"{kind}({', '.join([body, *notes])})"


def known(cell: Cell, caller: str, remedy: str = "use wg.where instead") -> np.ndarray:
    """The values, for a function whose result's size depends on them."""
    value = settle(here.frame.peek(cell))
    while isinstance(value, Wrapper):
        value = settle(value.value)
    if isinstance(value, Staged) and value.size == 1:
        return observe(value)
    if isinstance(value, Staged) and isinstance(value.level, Stager) and (array := value.level.fold(value)) is not None:
        return array
    if isinstance(value, Tracer) and not isinstance(value, Placed):
        raise TypeError(f"{caller}: inside {value.level.name} the result's size must not depend on values; {remedy}")
    return concrete(value)


def wait_for(cell: Cell) -> None:
    value = unwrapped(here.frame.peek(cell))
    for part in value.parts if isinstance(value, Sharded) else [value] if isinstance(value, Placed) else []:
        part.device._wait(part)
