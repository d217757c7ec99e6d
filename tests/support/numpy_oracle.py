"""Runs one call with NumPy and with `wengert.numpy`, and compares the results or the errors."""

import warnings

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same

_ERRORS = (TypeError, IndexError, ValueError, OverflowError)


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


def expressions(*texts):
    """Return a decorator that runs a test on each line of `texts`."""
    return pytest.mark.parametrize("expression", [line.strip() for text in texts for line in text.strip().splitlines()])


def _evaluate(expression, module):
    x = module.array([[1.5, -2.25, 3.0], [0.5, 4.0, -6.75]])
    n = module.array([[3, -1, 0], [2, 5, 4]])
    z = module.array([[1 + 2j, 1 - 1j, -3j], [1 + 1j, 2 - 5j, -3j]])
    with warnings.catch_warnings(action="ignore"):
        return eval(expression, {"np": module, "x": x, "n": n, "z": z})


def assert_same_outcome(expression):
    """Assert equal results, or errors of one class. The array `x` is real, `n` is integer and `z` is complex."""
    try:
        expected = _evaluate(expression, np)
    except _ERRORS as error:
        with pytest.raises(next(cls for cls in _ERRORS if isinstance(error, cls))):
            _evaluate(expression, wnp)
        return
    actual = _evaluate(expression, wnp)
    assert_same(actual, expected, epsilons=4)
    for ours, theirs in zip(wg.tree.leaves(actual), wg.tree.leaves(expected), strict=True):
        assert isinstance(ours, np.generic) == isinstance(theirs, np.generic), "only one result is a scalar"
