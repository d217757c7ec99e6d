"""Which devices the operands of an op may be on, and on which device a new tensor goes.

The tensors in an op must share a device, which must also be the device of an enclosing `wg.device` scope. CPU scalars,
broadcast scalars and random keys may mix with any device.

A *mesh* is a group of devices that acts as one device. Its `_members` are those devices, and its `_primary` is the
first of them. Any other device has no members, and is its own `_primary`.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from wengert.core.devices import CPU, Device, DeviceLike, as_device, device_of, mixed_devices_error
from wengert.core.values import Value
from wengert.ops.transfer import move
from wengert.tensors.cell import Cell, ViewInfo, root_of
from wengert.tensors.frames import thread_state


def is_host_scalar(x: Value) -> bool:
    """Return whether `x` is one number on the CPU, perhaps broadcast to a larger shape."""
    if x.shape:
        return isinstance(x, np.ndarray) and x.size > 1 and not any(x.strides)
    return device_of(x) is CPU


def common_device(caller: str, operands: Iterable[object]) -> Device | None:
    """Return the device that the tensors among `operands` and the scope share, or None if nothing decides it."""
    frame = thread_state.frame
    common = scope = frame.device
    # Inside a trace, values on the host are constants of the program. A mesh copies its operands from any device.
    if (frame.parent is not None and frame.mode.is_tracing) or (scope is not None and scope._members):
        return scope
    for x in operands:
        if not isinstance(x, Cell):
            continue
        # A view's cached value may be out of date, so the device is that of the tensor that it views.
        value = root_of(x)._value if type(x._tag) is ViewInfo else x._value
        device = device_of(value)
        if device is common or device is None or (device is CPU and (x._is_key or is_host_scalar(value))):
            continue
        if scope is not None:
            raise ValueError(
                f"{caller}: a tensor is on {device.name}, but the scope or compiled function is on {scope.name}; "
                f"move it with .to({scope.name!r})"
            )
        if common is not None:
            # The message suggests moving to the second device, which should not be the CPU.
            raise mixed_devices_error(caller, *((device, common) if device is CPU else (common, device)))
        common = device
    return common


def place(value: Value, device: Device | None = None) -> Value:
    """Move a value that wengert has created to the device where it belongs. All such values follow this rule.

    `device` is the device of the tensors that the value was made for, if there are any. Otherwise the value goes to the
    device of the enclosing `wg.device` scope, or stays where it is. Inside a trace nothing moves, because the value
    becomes a constant of a program, and the program runs wherever its inputs are.
    """
    mode = thread_state.frame.mode
    if device is None and mode.device is not None:
        device = mode.device._primary
    return value if device is None or mode.is_tracing else move(value, device)


def place_as_requested(value: Value, device: DeviceLike, caller: str) -> Value:
    """Like `place`, for the `device` argument of a creation function. Inside a trace, another device raises."""
    if device is None:
        return place(value)
    target, mode = as_device(device, caller), thread_state.frame.mode
    if mode.is_tracing and target is not (mode.device or CPU) and not (target is CPU and is_host_scalar(value)):
        raise other_device_error(caller, target)
    return place(value, target._primary)


def other_device_error(caller: str, target: Device) -> ValueError:
    traced_for = thread_state.frame.mode.device or CPU
    return ValueError(
        f"{caller}: a compiled function runs on one device, and this one is traced for {traced_for.name}; "
        f"do that outside, or call it inside wg.device({target.name!r})"
    )
