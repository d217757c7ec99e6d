"""Which tensors may meet in an op, and where new ones go."""

from collections.abc import Iterable

from wengert.core import devices
from wengert.core.devices import CPU, Device, DeviceLike, as_device, device_of
from wengert.core.dtypes import uint32
from wengert.core.values import Value
from wengert.ops.transfer import move
from wengert.tensors.cell import Cell, root_of
from wengert.tensors.frames import here


def roams(x: Value) -> bool:
    """One number, or keys, may stay on the host whatever it meets."""
    return device_of(x) is CPU and (not x.shape or (x.shape[-1] == 2 and x.dtype == uint32))


def common_device(caller: str, operands: Iterable[object]) -> Device | None:
    """That of the tensors among them and of the scope, which must be one."""
    frame = here.frame
    found = scope = frame.mode.device
    if scope is not None and scope._members:  # a mesh takes copies from anywhere
        return scope
    for x in () if frame.mode.is_tracing else operands:  # where the values on the host are constants
        if isinstance(x, Cell) and not roams(root_of(x)._value) and (device := device_of(frame.peek(x))) is not None:
            if scope is not None and device is not scope:
                raise ValueError(
                    f"{caller}: a tensor is on {device.name}, but wg.device has chosen {scope.name}; move it with "
                    f".to({scope.name!r})"
                )
            if found is not None and device is not found:
                raise devices.mixed(caller, *sorted([found, device], key=lambda x: x is not CPU))
            found = device
    return found


def placed(x: Value, device: DeviceLike, caller: str) -> Value:
    """A new tensor's value, on `device` or else that of the scope. In a trace it is a constant of the program."""
    mode = here.frame.mode
    target = mode.device if device is None else as_device(device, caller)
    return x if mode.is_tracing else move(x, target)
