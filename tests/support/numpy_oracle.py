"""Runs one case with NumPy and with `wengert.numpy`, and compares the results or the errors.

A case is a function that takes the module, or an expression in which `np` is the module. An expression may also name
the arrays in `ARRAYS`, of which each run gets fresh copies.
"""

import re
import warnings

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same

ARRAYS = {
    "v": np.arange(1.0, 6),  # a vector
    "m": np.arange(12).reshape(3, 4),  # a matrix
    "c": np.arange(24.0).reshape(2, 3, 4),  # a cube
    "x": np.array([[1.5, -2.25, 3.0], [0.5, 4.0, -6.75]]),  # real numbers of both signs
    "n": np.array([[3, -1, 0], [2, 5, 4]]),  # integers
    "z": np.array([[1 + 2j, 1 - 1j, -3j], [1 + 1j, 2 - 5j, -3j]]),  # complex numbers with ties
}
# A `NameError` or an `AttributeError` is a mistake in the case, so it is not among these.
_ERRORS = (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError)


def expressions(*texts):
    """Return a decorator that runs a test on each line of `texts`."""
    return pytest.mark.parametrize("expression", [line.strip() for text in texts for line in text.strip().splitlines()])


def _run(case, module):
    """Return the result of `case`, and the arrays that it names."""
    if callable(case):
        return case(module), []
    words = set(re.findall(r"\w+", case))
    arrays = {name: module.array(x) for name, x in ARRAYS.items() if name in words}
    return eval(case, {"np": module, **arrays}), list(arrays.values())


def _run_quietly(case, module):
    with warnings.catch_warnings(action="ignore"):
        return _run(case, module)


def assert_like_numpy(case, epsilons=100):
    """Assert equal values, shapes and dtypes, and scalars where NumPy has them. Only NumPy may warn.

    For an expression, a write to the result must also reach the named arrays exactly if it does in NumPy.
    """
    _compare(_run(case, wnp), _run_quietly(case, np), epsilons)


def _compare(ours, theirs, epsilons):
    (actual, actual_arrays), (expected, expected_arrays) = ours, theirs
    if wg.tree.leaves(expected):
        assert_same(actual, expected, epsilons=epsilons)
    if type(expected) in (list, tuple):
        assert type(actual) is type(expected)
    pairs = list(zip(wg.tree.leaves(actual), wg.tree.leaves(expected), strict=True))
    for a, b in pairs:
        if isinstance(b, np.generic | np.ndarray):
            assert isinstance(a, np.generic) == isinstance(b, np.generic), "only one result is a scalar"
    if expected_arrays:
        for a, b in pairs[:1]:
            if isinstance(b, np.ndarray) and b.flags.writeable:
                a[...] = b[...] = 99
        assert_same(actual_arrays, expected_arrays, epsilons=epsilons)


def _public_class(error):
    """Return the class of `error`, or its nearest base class if NumPy keeps it private."""
    return next(cls for cls in type(error).__mro__ if "._" not in cls.__module__)


def assert_raises_like_numpy(case, match=None):
    """Assert errors of the same class. `match` is a pattern for wengert's message."""
    with pytest.raises(_ERRORS) as expected:
        _run_quietly(case, np)
    with pytest.raises(_public_class(expected.value), match=match):
        _run_quietly(case, wnp)


def assert_same_outcome(case, epsilons=4):
    """Assert errors of the same class if NumPy raises, and otherwise what `assert_like_numpy` does, warnings aside."""
    try:
        expected = _run_quietly(case, np)
    except _ERRORS:
        assert_raises_like_numpy(case)
    else:
        _compare(_run_quietly(case, wnp), expected, epsilons)
