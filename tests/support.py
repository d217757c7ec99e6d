"""Assertions and oracles that the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import wengert as wg

eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@wg.no_grad
def plain(x):
    """A tensor with or without history, or a list of them, as a NumPy array."""
    return np.asarray(x)


def close(actual, expected, tol=1e-6):
    """The same shape and, within `tol`, the same values. NaN equals only NaN."""
    actual, expected = plain(actual), plain(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol)


def same(actual, expected, tol=None, epsilons=100):
    """Two trees with the same dtypes and, up to the rounding of those, the same values."""
    for a, b in zip(wg.tree.leaves(actual), wg.tree.leaves(expected), strict=True):
        a, b = plain(a), plain(b)
        assert a.dtype == b.dtype
        if a.dtype.kind in "fc":
            close(a, b, tol or epsilons * np.finfo(a.dtype).eps)
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def slope(f, x, step=1e-6):
    """The gradient of a scalar function of a float64 array, by central differences."""
    x = np.asarray(x)
    basis = np.eye(x.size).reshape(x.size, *x.shape) * step
    return np.reshape([(float(f(x + e)) - float(f(x - e))) / (2 * step) for e in basis], x.shape)


def python(source, **env):
    """What a program prints in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env={**os.environ, **env})
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def mpiexec(ranks, *args, **options):
    """Runs Python as an MPI job. This launcher opens no listener."""
    command = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", ranks, sys.executable, *args]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def gpu():
    """In CI a missing adapter is a failure."""
    try:
        return wg.devices("webgpu")[0]
    except RuntimeError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
