"""Evaluates one expression with NumPy and with `wengert.numpy` as `np`, and compares the outcomes."""

import warnings

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from wengert.tensors.numpy_tensor import NumPyScalar


def _with_numpy(expression):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return eval(expression, {"np": np})


def assert_same_as_numpy(expression):
    """Assert equal values, shapes and dtypes, and that each of NumPy's scalars is a scalar here too."""
    actual, expected = eval(expression, {"np": wnp}), _with_numpy(expression)
    assert_same(actual, expected)
    for ours, theirs in zip(wg.tree.leaves(actual), wg.tree.leaves(expected), strict=True):
        assert type(ours) is NumPyScalar or not isinstance(theirs, np.generic)


def assert_raises_like_numpy(expression):
    with pytest.raises((ValueError, TypeError, IndexError)) as expected:
        _with_numpy(expression)
    with pytest.raises(expected.type):
        eval(expression, {"np": wnp})
