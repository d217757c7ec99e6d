"""Runs one call with NumPy and with `wengert.numpy`, and requires the same result or the same class of error."""

import warnings

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import to_numpy


def assert_like_numpy(call):
    """Compare `call(np)` for both libraries exactly, including shapes and dtypes."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = call(np)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        with pytest.raises(type(error)):
            call(wnp)
        return
    for ours, theirs in zip(wg.tree.leaves(call(wnp)), wg.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(to_numpy(ours), np.asarray(theirs), strict=True)
