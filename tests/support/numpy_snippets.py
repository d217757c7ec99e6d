"""Runs a line of code with NumPy and with `wengert.numpy`, and compares what the two return or raise."""

import warnings

import numpy as np
import pytest

import wengert.numpy as wnp
from tests.support.assertions import assert_same


def run(code, module):
    """Evaluate `code`, in which `np` is `module`, and `v`, `m` and `c` are a vector, a matrix and a cube."""
    arrays = {"v": np.arange(1.0, 6), "m": np.arange(12).reshape(3, 4), "c": np.arange(24.0).reshape(2, 3, 4)}
    names = {"np": module, **{name: module.array(x) for name, x in arrays.items()}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return eval(code, names), [names[name] for name in arrays]


def assert_matches_numpy(code):
    """Assert equal results, and that a write to the result reaches an argument exactly if it does in NumPy."""
    (actual, actual_arguments), (expected, expected_arguments) = run(code, wnp), run(code, np)
    if expected is not None:
        assert_same(actual, expected)
    if isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        actual, expected = actual[0], expected[0]
    if isinstance(expected, np.ndarray) and expected.flags.writeable:
        actual[...] = expected[...] = 99
    assert_same(actual_arguments, expected_arguments)


def assert_raises_like_numpy(code):
    with pytest.raises((TypeError, ValueError, IndexError)) as expected:
        run(code, np)
    with pytest.raises(expected.type):
        run(code, wnp)
