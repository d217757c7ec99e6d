"""Access to the devices other than the CPU."""

import importlib
import os

import pytest

import wengert as wg


def webgpu_device():
    """Return the first WebGPU device. Without a driver, skip the test, except in CI."""
    importlib.import_module("wgpu")  # a missing package is an error everywhere
    try:
        return wg.devices("webgpu")[0]
    except RuntimeError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
