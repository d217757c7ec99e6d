"""Devices, which are the interface that every backend implements, and the arrays that live on them."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import TypeAlias

import numpy as np

from wengert.core.executable import Executable
from wengert.core.ir.program import Program
from wengert.core.op import Interpreter
from wengert.core.values import ArrayType, Tracer, Value, WrapperTracer, type_of
from wengert.utils.interrupts import import_uninterrupted
from wengert.utils.source_info import warn


class Device:
    """A place where tensors are stored and computed. `wg.devices()` lists the devices of this machine."""

    # A backend implements `_compile`, `_upload`, `_download` and `_wait`. The names are private because users hold
    # devices too.

    _interpreter: Interpreter  # Runs the ops on this device's arrays. The CPU has none, as it uses NumPy arrays.
    _members: tuple[Device, ...] = ()  # The devices of a mesh, in row-major order.
    _sizes: tuple[int, ...] = ()  # The sizes of a mesh's axes.

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def _primary(self) -> Device:
        """The device on which new tensors are created: this one, or the first member of a mesh.

        A tensor that was created on the mesh itself would have a copy on each member, each with its own gradient.
        """
        return self._members[0] if self._members else self

    def _compile(self, program: Program, updates: Mapping[int, int]) -> Executable:
        """Compile `program` for inputs that are all on this device.

        `updates` maps the position of an output to the position of the input that the output will replace. Only those
        inputs may be donated.
        """
        raise NotImplementedError

    def _upload(self, array: np.ndarray) -> Value:
        """Return a NumPy array as a value on this device."""
        raise NotImplementedError

    def _download(self, x: DeviceArray) -> np.ndarray:
        raise NotImplementedError

    def _wait(self, x: DeviceArray) -> None:
        """Block until `x` is computed, and raise the error of any run-time check that has failed."""

    def _receive(self, x: Value) -> Value:
        """Return a NumPy array, or an array from any device, as a value on this device."""
        if isinstance(x, DeviceArray) and x.device is self:
            return DeviceArray(self, x.memory, type_of(x))
        return self._upload(np.asarray(x.lower() if isinstance(x, DeviceArray) else x))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return as_device, (self.name, "pickle")


class HostDevice(Device):
    """The CPU, whose arrays are NumPy's. Its backend is imported on first use, to keep `import wengert` quick."""

    def _compile(self, program: Program, updates: Mapping[int, int]) -> Executable:
        executable: Executable = import_uninterrupted(_CPU_BACKEND).CPUExecutable(program, updates)
        return executable

    def _upload(self, array: np.ndarray) -> Value:
        return array

    def _warm_up(self) -> None:
        """Compile the runtime code that all programs share."""
        import_uninterrupted(_CPU_BACKEND).warm_up()


class DeviceArray(Tracer):
    """An array on a device other than the CPU.

    Its level lies below all transforms, so no derivative or batching rule needs to know about devices. That level
    treats a NumPy operand as a constant, and uploads it.
    """

    __slots__ = ("device", "memory")

    def __init__(self, device: Device, memory: object, type: ArrayType) -> None:
        self.device = device
        self.memory = memory  # The backend's own handle.
        self.level = device._interpreter
        self.shape, self.dtype = type

    def lower(self) -> Value:
        return self.device._download(self)


_CPU_BACKEND = "wengert.backends.cpu.executable"
CPU = HostDevice("cpu")
DeviceLike: TypeAlias = Device | str | None


def device_of(x: Value) -> Device | None:
    """Return the device that stores `x`. A traced value has none, because its program runs wherever its inputs are."""
    while isinstance(x, WrapperTracer):
        x = x.value
    if not isinstance(x, Tracer):
        return CPU
    if isinstance(x, DeviceArray):
        return x.device
    return None if (storage := x.storage()) is None else device_of(storage)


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
        found: list[Device] = [CPU]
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
