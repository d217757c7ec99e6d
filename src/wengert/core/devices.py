"""Devices, and the arrays that lie on one other than the CPU."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeAlias

import numpy as np

from wengert.core.values import ArrayType, Level, Tracer, Value, type_of
from wengert.utils.interrupts import import_uninterrupted
from wengert.utils.source_info import warn


class Device:
    """Where tensors are kept and computed. `wg.devices()` lists them."""

    _level: Level  # runs the ops on its arrays
    _members: tuple[Device, ...] = ()  # of a mesh, in row-major order
    _sizes: tuple[int, ...] = ()  # of a mesh's axes

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def _keeper(self) -> Device:
        """Where a lasting tensor is made. On a mesh, its copies would each get their own gradient."""
        return self._members[0] if self._members else self

    def _upload(self, array: np.ndarray) -> Value:
        return array

    def _download(self, x: DeviceArray) -> np.ndarray:
        raise NotImplementedError

    def _receive(self, x: Value) -> Value:
        """An array of the host or of any device, here."""
        if isinstance(x, DeviceArray) and x.device is self:
            return DeviceArray(self, x.memory, type_of(x))
        return self._upload(np.asarray(x.lower() if isinstance(x, DeviceArray) else x))

    def _wait(self, x: DeviceArray) -> None:
        """Until `x` is computed. It raises the error of a check that has failed."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return as_device, (self.name, "pickle")


class DeviceArray(Tracer):
    """An array on a device. Its level lies below all transforms, and a NumPy array that it meets is a constant."""

    __slots__ = ("device", "memory")

    def __init__(self, device: Device, memory: object, type: ArrayType) -> None:
        self.device, self.memory, self.level = device, memory, device._level
        self.shape, self.dtype = type

    def lower(self) -> Value:
        return self.device._download(self)

    def get_device(self) -> Device:
        return self.device


CPU = Device("cpu")
DeviceLike: TypeAlias = Device | str | None
in_use: set[Device] = set()  # the others that have been used. While there is none, no op asks where its operands are


def device_of(x: Value) -> Device | None:
    """None inside a trace, whose program runs wherever its inputs are."""
    return x.get_device() if isinstance(x, Tracer) else CPU


def _webgpu() -> list[Device]:
    if importlib.util.find_spec("wgpu") is None:
        raise RuntimeError("WebGPU is not installed; run `pip install 'wengert[gpu]'`")
    found: list[Device] = import_uninterrupted("wengert.backends.webgpu.device").found()
    if not found:
        raise RuntimeError(
            "WebGPU finds no adapter; install your GPU's Vulkan, Metal or DirectX 12 driver (on Debian, "
            "`apt-get install libvulkan1 mesa-vulkan-drivers`)"
        )
    return found


def _xla() -> list[Device]:
    if importlib.util.find_spec("jax") is None:
        raise RuntimeError("XLA is not installed; run `pip install 'wengert[xla]'`")
    found: list[Device] = import_uninterrupted("wengert.backends.xla.discovery").found()
    return found


def _tpus() -> list[Device]:
    if not (found := [device for device in _xla() if device.name.startswith("tpu")]):
        raise RuntimeError("XLA finds no TPU; run `pip install 'jax[tpu]'`, and check JAX_PLATFORMS")
    return found


@cache
def _best_gpus() -> list[Device]:
    try:
        found = (
            [device for device in _xla() if device.name.startswith("gpu")] if importlib.util.find_spec("jax") else []
        )
    except RuntimeError as error:
        warn(f'"gpu" means WebGPU, because {error}')
        found = []
    try:
        return found or _webgpu()
    except RuntimeError as error:
        raise RuntimeError(f"{error}. For a CUDA GPU, run `pip install 'wengert[xla]' 'jax[cuda13]'`") from None


_KINDS: dict[str, Callable[[], list[Device]]] = {
    "cpu": lambda: [CPU],
    "gpu": _best_gpus,
    "tpu": _tpus,
    "webgpu": _webgpu,
    "xla": _xla,
}


def devices(kind: str | None = None, /) -> list[Device]:
    """All devices that are present, or those of one kind, which raises if there is none.

    The kinds are "cpu", "webgpu", "xla", "tpu", and "gpu" for XLA's GPUs or else WebGPU's. The best device comes first.

    >>> wg.devices("cpu")
    [cpu]
    """
    if kind is None:
        found = [CPU]
        for find in (_xla, _webgpu):
            with suppress(RuntimeError, OSError, ImportError):
                found += find()
        return found
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"devices: the kinds of device are {', '.join(map(repr, _KINDS))}, not {kind!r}")
    return list(_KINDS[kind]())


def as_device(device: object, caller: str) -> Device:
    """A kind stands for its first device, and "gpu:1" for the second."""
    if isinstance(device, Device):
        return device
    kind, _, number = device.partition(":") if isinstance(device, str) else ("", "", "")
    if kind not in _KINDS or not (number or "0").isdecimal():
        remedy = "for a dtype use astype" if isinstance(device, np.dtype) else 'use "cpu", "gpu" or one of wg.devices()'
        raise ValueError(f"{caller}: there is no device {device!r}; {remedy}")
    if int(number or 0) >= len(found := devices(kind)):
        raise ValueError(f"{caller}: there is no device {device!r}, only {found}")
    return found[int(number or 0)]


def mixed_devices_error(caller: str, first: Device, second: Device) -> ValueError:
    return ValueError(
        f"{caller}: one tensor is on {first.name} and another on {second.name}; move one with .to({second.name!r})"
    )
