"""Devices, and the arrays that lie on one other than the CPU."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TypeAlias, cast

import numpy as np

from wengert.core.values import ArrayType, Level, Tracer, Value


class Device:
    """Where tensors are kept and computed. `wg.devices()` lists them."""

    _level: Level  # runs the ops on its arrays
    _members: tuple[Device, ...] = ()  # of a mesh

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def _keeper(self) -> Device:
        """Where a lasting tensor is made. On a mesh, its copies would each get their own gradient."""
        return self._members[0] if self._members else self

    def _upload(self, array: np.ndarray) -> Value:
        return array

    def _download(self, x: Placed) -> np.ndarray:
        raise NotImplementedError

    def _wait(self) -> None:
        """Until all work is done. It raises the error of a check that has failed."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return as_device, (self.name, "pickle")


class Placed(Tracer):
    """An array on a device. Its level lies below all transforms, and a NumPy array that it meets is a constant."""

    __slots__ = ("device", "memory")

    def __init__(self, device: Device, memory: object, type: ArrayType) -> None:
        self.device, self.memory, self.level = device, memory, device._level
        self.shape, self.dtype = type

    def lower(self) -> Value:
        return self.device._download(self)

    def lies_on(self) -> Device:
        return self.device


class Sharded(Placed):
    """An array that came from a mesh and still has a part on each device: some of its rows, or a copy.

    It counts as lying on the first, and its rows are brought together there when an op needs them.
    """

    __slots__ = ("is_cut", "mesh", "parts")

    def __init__(self, mesh: Device, parts: tuple[Placed, ...], is_cut: bool) -> None:
        (first, *_), self.mesh, self.parts, self.is_cut = parts, mesh, parts, is_cut
        shape = (len(parts) * first.shape[0], *first.shape[1:]) if is_cut else first.shape
        super().__init__(first.device, first.memory, ArrayType(shape, first.dtype))
        if is_cut:
            del self.memory

    def lower(self) -> Value:
        return np.concat([np.asarray(part.lower()) for part in self.parts]) if self.is_cut else super().lower()

    def __getattr__(self, name: str) -> object:
        if name != "memory":
            raise AttributeError(name)
        self.memory = cast("Placed", self.device._upload(np.asarray(self.lower()))).memory
        return self.memory


CPU = Device("cpu")
DeviceLike: TypeAlias = Device | str | None
in_use: set[Device] = set()  # the others that have been used. While there is none, no op asks where its operands are
_KINDS = ("cpu", "gpu", "webgpu")


def device_of(x: Value) -> Device | None:
    """None inside a trace, whose program runs wherever its inputs are."""
    return x.lies_on() if isinstance(x, Tracer) else CPU


def _webgpu() -> list[Device]:
    if importlib.util.find_spec("wgpu") is None:
        raise RuntimeError("GPUs need WebGPU; run `pip install 'wengert[gpu]'`")
    found: list[Device] = importlib.import_module("wengert.backends.webgpu.device").found()
    if not found:
        raise RuntimeError(
            "WebGPU finds no adapter; install your GPU's Vulkan, Metal or DirectX 12 driver (on Debian, "
            "`apt-get install libvulkan1 mesa-vulkan-drivers`)"
        )
    return found


def devices(kind: str | None = None, /) -> list[Device]:
    """All devices that are present, or those of one kind, which raises if there is none.

    The kinds are "cpu", "webgpu", and "gpu" for the best way to a GPU. The best device comes first.

    >>> wg.devices("cpu")
    [cpu]
    """
    if kind is None:
        try:
            return [CPU, *_webgpu()]
        except (RuntimeError, OSError, ImportError):
            return [CPU]
    if kind not in _KINDS:
        raise ValueError(f"devices: the kinds of device are {', '.join(map(repr, _KINDS))}, not {kind!r}")
    return [CPU] if kind == "cpu" else list(_webgpu())


def as_device(device: object, caller: str) -> Device:
    """A kind stands for its first device, and "gpu:1" for the second."""
    if isinstance(device, Device):
        return device
    kind, _, number = device.partition(":") if isinstance(device, str) else ("", "", "")
    if kind not in _KINDS or not (number or "0").isdecimal():
        raise ValueError(f'{caller}: there is no device {device!r}; use "cpu", "gpu" or one of wg.devices()')
    if int(number or 0) >= len(found := devices(kind)):
        raise ValueError(f"{caller}: there is no device {device!r}, only {found}")
    return found[int(number or 0)]


def mixed(caller: str, first: Device, second: Device) -> ValueError:
    return ValueError(
        f"{caller}: one tensor is on {first.name} and another on {second.name}; move one with .to({second.name!r})"
    )
