"""Devices. There is one: the CPU."""

from typing import TypeAlias


class Device:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()


CPU = Device("cpu")
DeviceLike: TypeAlias = Device | str | None


def check_device(device: object, caller: str) -> None:
    if device is not None and device is not CPU and not (isinstance(device, str) and device == "cpu"):
        raise ValueError(f'{caller}: there is no device {device!r}; use "cpu"')


def devices(kind: str | None = None, /) -> list[Device]:
    """The devices that are present, or those of one kind.

    >>> wg.devices()
    [cpu]
    """
    check_device(kind, "devices")
    return [CPU]
