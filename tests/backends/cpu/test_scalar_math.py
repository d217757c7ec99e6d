"""The elementary functions of scalar code in loops, against NumPy in extended precision."""

import numpy as np
import pytest

import wengert as wg

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 1e-40, 1e-25, 1e25, 1e308, 709.7, -745, -1e10]


def one_at_a_time(function, x):
    return wg.jit(lambda x: wg.scan(lambda count, element: (count + 1, function(element)), 0, x)[1])(x).numpy()


def samples():
    rng = np.random.default_rng(0)
    signed = rng.standard_normal(20_000)
    near_zeros = np.pi / 2 * rng.integers(-1000, 1000, 20_000) + signed * 10 ** rng.uniform(-17, -1, 20_000)
    return np.concatenate([SPECIAL, 1 + signed / 50, signed, 300 * signed, np.exp(100 * signed), near_zeros])


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="the oracle needs extended precision")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "max_ulps"),
    [("exp", 0.6), ("log", 0.6), ("sin", 2), ("cos", 2), (-1.5, 2.5), (2.5, 2.5), (-2, 2), (7, 5), (-12, 12)],
)
def test_accuracy_and_special_values(name, max_ulps, dtype):
    function, oracle = (getattr(xp, name) if isinstance(name, str) else lambda x: x**name for xp in (wg, np))
    with np.errstate(all="ignore"):
        x = samples().astype(dtype)
        found, exact = one_at_a_time(function, x), oracle(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
    is_special = ~np.isfinite(rounded) | (rounded == 0)
    np.testing.assert_array_equal(found[is_special], rounded[is_special])
    np.testing.assert_array_equal(np.signbit(found[rounded == 0]), np.signbit(rounded[rounded == 0]))
    errors = abs(found[~is_special] - exact[~is_special]) / np.spacing(abs(rounded[~is_special]))
    assert errors.max() <= max_ulps


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_an_extremum_is_nan_if_either_operand_is(name):
    pairs = np.array([(a, b) for a in (1.0, 2.0, np.nan) for b in (1.5, np.nan)])
    found = one_at_a_time(lambda pair: getattr(wg, name)(pair[0], pair[1]), pairs)
    np.testing.assert_array_equal(found, getattr(np, name)(*pairs.T))
