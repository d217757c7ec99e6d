"""`Device`, the interface that every backend implements, the arrays on devices, and the lookup of devices by name."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import TypeAlias

import numpy as np

from wengert.core.executable import Executable, ExecutableFactory
from wengert.core.ir.program import Program
from wengert.core.op import Interpreter
from wengert.core.sizes.numbers import UndecidedSizeError
from wengert.core.sizes.polynomials import SymbolValues
from wengert.core.values import ArrayType, Tracer, Value, WrapperTracer, type_of
from wengert.utils.interrupts import import_uninterrupted
from wengert.utils.source_info import warn


class Device:
    """A place where tensors are stored and computed. `wg.devices()` lists the devices of this machine."""

    # A backend implements `_compile`, `_upload`, `_download` and `_wait`. The names are private because users hold
    # devices too.

    _interpreter: Interpreter  # Runs the ops on this device's arrays. The CPU has none, as it uses NumPy arrays.
    _members: tuple[Device, ...] = ()  # The devices of a mesh, in row-major order. Any other device has none.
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

    def _compile_call(self, program: Program, on_host: Sequence[bool], updates: Mapping[int, int]) -> Executable:
        """Like `_compile`, but the inputs that `on_host` flags are NumPy arrays. This matters only to accelerators."""
        return self._compile(program, updates)

    def _compile_for_all_sizes(self, program: Program, updates: Mapping[int, int]) -> ExecutableFactory | None:
        """Compile a program with symbolic sizes, or return None to have it compiled for each set of sizes instead."""
        return None

    def _upload(self, array: np.ndarray) -> Value:
        """Return a NumPy array as a value on this device."""
        raise NotImplementedError

    def _download(self, x: DeviceArray) -> np.ndarray:
        """Return an array of this device as a NumPy array."""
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
        executable: Executable = import_uninterrupted(_CPU_BACKEND).CPUProgram(program, updates)(SymbolValues())
        return executable

    def _compile_for_all_sizes(self, program: Program, updates: Mapping[int, int]) -> ExecutableFactory | None:
        try:
            factory: ExecutableFactory = import_uninterrupted(_CPU_BACKEND).CPUProgram(program, updates)
        except UndecidedSizeError as error:
            warn(f"jit: a program with symbolic sizes is compiled for each shape, because {error} to generate its code")
            return None
        return factory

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

    def as_bounded_size(self) -> int:
        return self.as_size()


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
    storage = x.storage()
    return None if storage is None else device_of(storage)


def _find_webgpu_devices() -> list[Device]:
    if importlib.util.find_spec("wgpu") is None:
        raise RuntimeError("WebGPU is not installed; run `pip install 'wengert[gpu]'`")
    found: list[Device] = import_uninterrupted("wengert.backends.webgpu.device").list_devices()
    if not found:
        raise RuntimeError(
            "WebGPU finds no adapter; install your GPU's Vulkan, Metal or DirectX 12 driver (on Debian, "
            "`apt-get install libvulkan1 mesa-vulkan-drivers`)"
        )
    return found


def _find_xla_devices() -> list[Device]:
    if importlib.util.find_spec("jax") is None:
        raise RuntimeError("XLA is not installed; run `pip install 'wengert[xla]'`")
    found: list[Device] = import_uninterrupted("wengert.backends.xla.discovery").list_devices()
    return found


def _find_xla_devices_of_kind(kind: str) -> list[Device]:
    return [device for device in _find_xla_devices() if device.name.startswith(kind)]


def _find_tpus() -> list[Device]:
    found = _find_xla_devices_of_kind("tpu")
    if not found:
        raise RuntimeError("XLA finds no TPU; run `pip install 'jax[tpu]'`, and check JAX_PLATFORMS")
    return found


@cache
def _find_gpus() -> list[Device]:
    """Return XLA's GPUs if there are any, and otherwise WebGPU's."""
    try:
        found = _find_xla_devices_of_kind("gpu") if importlib.util.find_spec("jax") else []
    except RuntimeError as error:
        warn(f'"gpu" means WebGPU, because {error}')
        found = []
    try:
        return found or _find_webgpu_devices()
    except RuntimeError as error:
        raise RuntimeError(f"{error}. For a CUDA GPU, run `pip install 'wengert[xla]' 'jax[cuda13]'`") from None


# Each function returns the devices of one kind, or raises a `RuntimeError` that says how to get them.
_KINDS: dict[str, Callable[[], list[Device]]] = {
    "cpu": lambda: [CPU],
    "gpu": _find_gpus,
    "tpu": _find_tpus,
    "webgpu": _find_webgpu_devices,
    "xla": _find_xla_devices,
}


def devices(kind: str | None = None, /) -> list[Device]:
    """Return the devices of this machine. Within each kind, the best device comes first.

    Args:
        kind: "cpu", "webgpu", "xla", "tpu", or "gpu", which means XLA's GPUs if there are any and otherwise WebGPU's.
            By default, the devices of all kinds are returned, starting with the CPU.

    Raises:
        RuntimeError: If there is no device of this kind. The message says what to install.

    >>> wg.devices("cpu")
    [cpu]
    """
    if kind is None:
        found: list[Device] = [CPU]
        for find in (_find_xla_devices, _find_webgpu_devices):
            with suppress(RuntimeError, OSError, ImportError):
                found += find()
        return found
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"devices: the kinds of device are {', '.join(map(repr, _KINDS))}, not {kind!r}")
    return list(_KINDS[kind]())


def as_device(device: object, caller: str) -> Device:
    """Convert a user's `device` argument. "gpu" means the first GPU, "gpu:1" the second, and so on for each kind."""
    if isinstance(device, Device):
        return device
    kind, _, number = device.partition(":") if isinstance(device, str) else ("", "", "")
    if kind not in _KINDS or not (number or "0").isdecimal():
        remedy = 'use "cpu", "gpu" or one of wg.devices()'
        if isinstance(device, AbstractContextManager):  # In PyTorch, `device("cpu")` returns a device.
            raise TypeError(f"{caller}: wg.device(...) is a scope for a `with` block, not a device; {remedy}")
        if isinstance(device, np.dtype):
            remedy = f"for a dtype use astype, as in x.astype(wg.{device})"
        raise ValueError(f"{caller}: there is no device {device!r}; {remedy}")
    index, found = int(number or 0), devices(kind)
    if index >= len(found):
        raise ValueError(f"{caller}: there is no device {device!r}, only {found}")
    return found[index]


def mixed_devices_error(caller: str, first: Device, second: Device) -> ValueError:
    return ValueError(
        f"{caller}: one tensor is on {first.name} and another on {second.name}; move one with .to({second.name!r})"
    )
