"""Finds XLA's devices, after checking that `pjrt.py`, which calls JAX's unstable APIs, supports the installed JAX."""

from __future__ import annotations

import re
from importlib.metadata import version

from wengert.core.devices import Device
from wengert.utils.interrupts import import_uninterrupted

_OLDEST_JAXLIB = "0.10.2"
_NEWEST_JAXLIB = "0.12"  # Any patch release of this version is accepted.


def _parse_version(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def list_devices() -> list[Device]:
    """Return XLA's devices, or raise a `RuntimeError` that says what to install."""
    try:
        installed = version("jaxlib")
        numbers = _parse_version(installed)
        if numbers < _parse_version(_OLDEST_JAXLIB) or numbers[:2] > _parse_version(_NEWEST_JAXLIB):
            raise ImportError(f"wengert needs a jaxlib from {_OLDEST_JAXLIB} to {_NEWEST_JAXLIB}, not {installed}")
        devices: list[Device] = import_uninterrupted("wengert.backends.xla.device").list_devices()
    except ImportError as error:
        raise RuntimeError(f"XLA cannot start: {error}; run `pip install 'wengert[xla]'`") from None
    return devices
