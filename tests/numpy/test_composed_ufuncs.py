"""The accuracy of the ufuncs that `wg` lacks, over the whole range of each dtype."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.heavy import heavy_case
from tests.support.op_cases import extreme_values

FLOATS = ["float16", "float32", "float64"]
EAGER_AND_COMPILED = pytest.mark.parametrize("transform", [lambda f: f, heavy_case(wg.jit)], ids=["eager", "jit"])


def assert_matches(name, transform, *args, ulps=0):
    """Assert that a ufunc agrees with NumPy's, also in the signs of zeros."""
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*args)
    actual = transform(lambda *xs: getattr(wnp, name)(*xs))(*map(wnp.asarray, args))
    for ours, theirs in zip(map(np.asarray, wg.tree.leaves(actual)), wg.tree.leaves(expected), strict=True):
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs, strict=True)
            continue
        np.testing.assert_allclose(ours, theirs, rtol=ulps * np.finfo(theirs.dtype).eps, strict=True, err_msg=name)
        np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]), err_msg=name)


@EAGER_AND_COMPILED
@pytest.mark.parametrize("dtype", FLOATS)
def test_extreme_floats(dtype, transform):
    with np.errstate(over="ignore"):
        x = extreme_values(dtype)
    for name in ("fabs", "reciprocal", "deg2rad", "rad2deg", "modf", "frexp", "spacing"):
        assert_matches(name, transform, x)
    for name in ("cbrt", "exp2"):
        assert_matches(name, transform, x, ulps=2)
    for name in ("fmod", "heaviside"):
        assert_matches(name, transform, *np.meshgrid(x, x))
    for name in ("divmod", "float_power", "logaddexp2"):
        assert_matches(name, transform, *np.meshgrid(x, x), ulps=8)
    exponents = np.array([0, 1, 24, 127, 149, 150, 276, 1023, 1074, 1075, 2097, 2**40])
    assert_matches("ldexp", transform, *np.meshgrid(x, [*exponents, *-exponents]))


@EAGER_AND_COMPILED
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64"])
def test_extreme_integers(dtype, transform):
    # Neighboring Fibonacci numbers take Euclid's algorithm the most steps.
    a, b = 1, 1
    while a + b <= np.iinfo(dtype).max:
        a, b = b, a + b
    x = np.concat([extreme_values(dtype), np.array([a, b], dtype)])
    assert_matches("bitwise_count", transform, x)
    for name in ("fmod", "divmod", "gcd", "lcm"):
        assert_matches(name, transform, *np.meshgrid(x, x))


def test_compiled_cube_roots_of_cubes_are_exact():
    """Eager code calls `np.cbrt`, whose last bit depends on the processor."""
    n = wnp.arange(-200.0, 200.0)
    assert wnp.array_equal(wg.jit(lambda x: wnp.cbrt(x))(n**3), n)


@EAGER_AND_COMPILED
def test_exact_results_are_exact(transform):
    n = wnp.arange(-200.0, 200.0)
    assert wnp.array_equal(transform(lambda x: wnp.exp2(x))(n), wnp.ldexp(1.0, n.astype(int)))
    assert wnp.array_equal(transform(lambda x: wnp.logaddexp2(x, x))(n), n + 1)


@EAGER_AND_COMPILED
def test_nextafter_of_every_float16(transform):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for direction in (np.inf, -np.inf, 1, np.nan):
        assert_matches("nextafter", transform, x, np.float16(direction))


def test_derivatives_at_zeros_and_ties():
    zero = wnp.zeros(())
    assert wg.grad(lambda x: wnp.fmod(x, 2))(zero) == 1
    assert wg.grad(lambda x: wnp.modf(x)[0])(zero) == 1
    assert wg.grad(lambda x: wnp.ldexp(x, 3))(zero) == 8
    assert wg.grad(lambda x: wnp.fmax(x, 0) + wnp.fmin(x, wnp.nan))(zero) == 1.5
    assert wnp.isclose(wg.grad(wg.grad(lambda x: wnp.logaddexp2(x, 0)))(zero), np.log(2) / 4)
