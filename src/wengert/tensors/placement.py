"""Which tensors may meet in an op, and where new ones go."""

from collections.abc import Iterable

import numpy as np

from wengert.core import devices
from wengert.core.devices import CPU, Device, DeviceLike, as_device, device_of
from wengert.core.dtypes import uint32
from wengert.core.values import Value
from wengert.ops.transfer import move
from wengert.tensors.cell import Cell, root_of
from wengert.tensors.frames import thread_state


def is_host_scalar(x: Value) -> bool:
    """One number, even if it is repeated, or keys, may stay on the host whatever they meet."""
    is_repeated = isinstance(x, np.ndarray) and x.size > 1 and not any(x.strides)
    return device_of(x) is CPU and (not x.shape or is_repeated or (x.shape[-1] == 2 and x.dtype == uint32))


def common_device(caller: str, operands: Iterable[object]) -> Device | None:
    """That of the tensors among them and of the scope, which must be one."""
    frame = thread_state.frame
    found = scope = frame.mode.device
    if scope is not None and scope._members:  # a mesh takes copies from anywhere
        return scope
    for x in () if frame.mode.is_tracing else operands:  # where the values on the host are constants
        if isinstance(x, Cell) and (device := device_of(value := root_of(x)._value)) is not None:
            if device is CPU and is_host_scalar(value):
                continue
            if scope is not None and device is not scope:
                raise ValueError(
                    f"{caller}: a tensor is on {device.name}, but the scope or compiled function is on {scope.name}; "
                    f"move it with .to({scope.name!r})"
                )
            if found is not None and device is not found:
                raise devices.mixed_devices_error(caller, *sorted([found, device], key=lambda x: x is not CPU))
            found = device
    return found


def placed(x: Value, device: DeviceLike, caller: str) -> Value:
    """A new tensor's value, on `device` or else that of the scope. In a trace it is a constant of the program."""
    mode = thread_state.frame.mode
    target = mode.device if device is None else as_device(device, caller)
    if not mode.is_tracing:
        return move(x, target and target._keeper)
    if device is not None and target is not (mode.device or CPU) and not (target is CPU and is_host_scalar(x)):
        raise elsewhere(caller, as_device(device, caller))
    return x


def elsewhere(caller: str, target: Device) -> ValueError:
    return ValueError(
        f"{caller}: a compiled function runs on one device, and this one is traced for "
        f"{(thread_state.frame.mode.device or CPU).name}; do that outside, or call it inside wg.device({target.name!r})"
    )
