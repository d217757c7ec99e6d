"""Runs one call with NumPy and with `wengert.numpy`, and compares the results or the errors."""

import warnings

import numpy as np
import pytest

import wengert.numpy as wnp
from tests.support.assertions import assert_same


def assert_like_numpy(call, epsilons=100):
    """Assert that `call(np)` gives the same values, shapes and dtypes with both modules. Only NumPy may warn."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = call(np)
    assert_same(call(wnp), expected, epsilons=epsilons)


def assert_raises_like_numpy(name, call):
    """Assert that `call(f)` raises the same class for both functions `name`, and that wengert's message names it."""
    with pytest.raises(Exception, match=r"\w") as expected:
        call(getattr(np, name))
    with pytest.raises(expected.type, match=f"^{name}: "):
        call(getattr(wnp, name))
