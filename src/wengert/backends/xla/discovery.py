"""XLA's devices, if a version of JAX is installed that `pjrt` is known to work with."""

import re
from importlib.metadata import version

from wengert.core.devices import Device
from wengert.utils.interrupts import import_uninterrupted

_OLDEST, _NEWEST = "0.10.2", "0.12"  # of jaxlib


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def found() -> list[Device]:
    try:
        installed = version("jaxlib")
        if _numbers(installed) < _numbers(_OLDEST) or _numbers(installed)[:2] > _numbers(_NEWEST):
            raise ImportError(f"it needs a jaxlib from {_OLDEST} to {_NEWEST}, not {installed}")
        devices: list[Device] = import_uninterrupted("wengert.backends.xla.device").found()
    except ImportError as error:
        raise RuntimeError(f"XLA cannot start: {error}; run `pip install 'wengert[xla]'`") from None
    return devices
