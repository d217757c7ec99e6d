"""The packages that only `make test-all` installs, and the way to keep a test out of `make test`.

A test that needs one of these packages, or that is slow, is marked `pytest.mark.heavy`. Its file takes the package
from here, where the import happens on first use, so that pytest can collect the file without the package. A test
that uses a missing package fails with an `ImportError`; it is never skipped.
"""

import importlib

import pytest


class LazyModule:
    """A module that is imported when one of its public attributes is first read."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest and doctest look for such attributes on every global while collecting
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


torch = LazyModule("torch")
functional = LazyModule("torch.nn.functional")
safetensors_torch = LazyModule("safetensors.torch")
huggingface_hub = LazyModule("huggingface_hub")
jax = LazyModule("jax")


def heavy_case(*values, id=None):
    """Return one case of a parametrized test, which only `make test-all` runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.heavy)


def sample_cases(values, every):
    """Return the cases of a slow parametrized test, of which `make test` runs only one in `every`."""
    return [heavy_case(value) if n % every else value for n, value in enumerate(values)]
