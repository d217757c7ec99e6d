"""Helpers for testing a function under `jit`."""

import pytest

import wengert as wg
from tests.support.heavy import heavy_case

eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])
# For a test that is slow to compile: `make test` runs only the eager case.
eager_and_heavy_jit = pytest.mark.parametrize("wrap", [lambda f: f, heavy_case(wg.jit)], ids=["eager", "jit"])


def count_calls(f):
    """Wrap `f` so that each call adds an item to the list `.calls`. Under `jit`, this counts the traces."""

    def counting(*args, **kwargs):
        counting.calls.append(None)
        return f(*args, **kwargs)

    counting.calls = []
    return counting
