"""Small eager ops, large eager ops and compiled code agree at the edges of casts, powers and statistics."""

import math
from fractions import Fraction

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.devices import webgpu_device
from tests.support.heavy import heavy_case
from tests.support.inputs import normal

inf, nan = math.inf, math.nan


def runner(way):
    """Return a function that applies `f` in the named way to arrays that have one row per test case."""

    def run(f, *arrays):
        if way == "large":
            return f(*[wg.asarray(np.resize(x, (40_000, *x.shape[1:]))) for x in arrays]).numpy()[: len(arrays[0])]
        device = webgpu_device() if way == "webgpu" else "xla" if way == "xla" else "cpu"
        return (f if way == "small" else wg.jit(f))(*[wg.asarray(x, device=device) for x in arrays]).numpy()

    return run


def on_backends(*names):
    cases = [heavy_case(runner(name)) if name in ("xla", "webgpu") else runner(name) for name in names]
    return pytest.mark.parametrize("run", cases, ids=names)


on_the_cpu, everywhere = on_backends("small", "large", "jit"), on_backends("small", "large", "jit", "xla", "webgpu")


@everywhere
@pytest.mark.parametrize(("half", "bits"), [("float16", 10), ("bfloat16", 7)])
def test_float64_is_rounded_to_half_precision_once(run, half, bits):
    step, nudge = 2.0**-bits, 2.0**-40
    x = np.array([1 + step / 2 + nudge, 1 + step / 2, 1 + 1.5 * step - nudge, 1 + 1.5 * step, 1e300, 1e-300, inf, nan])
    expected = np.array([1 + step, 1, 1 + step, 1 + 2 * step, inf, 0, inf, nan])
    np.testing.assert_array_equal(run(lambda x: x.astype(half), np.r_[x, -x]).astype(float), np.r_[expected, -expected])


@everywhere
@pytest.mark.parametrize(("dtype", "power"), [("int32", 30), ("uint32", 31), ("int64", 62), ("uint64", 63)])
def test_integers_are_rounded_to_bfloat16_once(run, dtype, power):
    base, step = 2**power, 2 ** (power - 7)
    x = np.array([base + step // 2 + 1, base + step // 2, base + 3 * step // 2 - 1, 3], dtype)
    for sign in (1, -1) if x.dtype.kind == "i" else (1,):
        found = run(lambda x: x.astype(wg.bfloat16), x * sign).astype(float) * sign
        assert found.tolist() == [base + step, base, base + step, 3]


@everywhere
@pytest.mark.parametrize("source", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("int8", [2, -2, 127, 127, 127, 0, 127, -128, -128]),
        ("uint8", [2, 0, 255, 255, 255, 0, 255, 0, 0]),
        ("int32", [2, -2, 300, 2**31 - 1, 2**31 - 1, 0, 2**31 - 1, -(2**31), -(2**31)]),
        ("uint32", [2, 0, 300, 2**32 - 1, 2**32 - 1, 0, 2**32 - 1, 0, 0]),
        ("int64", [2, -2, 300, 5 * 2**30, 2**63 - 1, 0, 2**63 - 1, -(2**63), -(2**31)]),
        ("uint64", [2, 0, 300, 5 * 2**30, 3 * 2**62, 0, 2**64 - 1, 0, 0]),
    ],
)
def test_a_float_that_does_not_fit_saturates_everywhere(run, source, target, expected):
    x = np.array([2.75, -2.75, 300, 5 * 2.0**30, 3 * 2.0**62, nan, inf, -inf, -(2.0**31)]).astype(getattr(wg, source))
    assert run(lambda x: x.astype(target), x).tolist() == expected


@everywhere
@pytest.mark.parametrize(
    "root", [lambda x: x**0.5, lambda x: x ** wg.full_like(x, 0.5), lambda x: wg.jit(wg.pow)(x, 0.5)]
)
def test_the_power_one_half_follows_ieee_754(run, root):
    found = run(root, np.float32([-0.0, -inf, inf, 4, -4]))
    assert_close(found, [0, inf, inf, 2, nan])
    assert not np.signbit(found[0])


@on_the_cpu
@pytest.mark.parametrize("n", [-2, -1, 0, 2, 4, 5])
def test_whole_powers_of_complex_numbers_are_exact(run, n):
    z = np.array([1j, -1, 1 + 1j, -2j])
    for power in (lambda z: z**n, lambda z: z ** wg.full_like(z, n)):
        assert run(power, z).tolist() == [complex(x) ** n for x in z]


def exact_variance(row):
    numbers = [Fraction(float(x)) for x in row]
    return sum((x - sum(numbers) / len(row)) ** 2 for x in numbers) / len(row)


@on_the_cpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
class TestStatisticsThatFit:
    def test_means(self, run, dtype):
        info = np.finfo(dtype)
        x = np.array([[1, 1, 1], [0.9, 0.9, -0.9], [-0.5, -0.6, -0.7], [inf, 1, 1], [1, 1, nan]], dtype) * info.max
        x = np.r_[x, np.full((1, 3), info.smallest_subnormal)]
        for mean, with_nan in ((wg.mean, nan), (wg.nanmean, 1)):
            found = run(lambda x, mean=mean: mean(x, 1), x)
            assert_close(found[:-1] / info.max, [1, 0.3, -0.6, inf, with_nan])
            assert found[-1] == info.smallest_subnormal

    def test_equal_numbers_have_zero_variance(self, run, dtype):
        x = np.array([0.1, 12345.678, 0.9 * np.finfo(dtype).max], dtype)[:, None].repeat(77, 1)
        assert not run(lambda x: x.var(1) + x.std(1), x).any()

    def test_variances_and_standard_deviations(self, run, dtype):
        largest, eps = float(np.finfo(dtype).max), float(np.finfo(dtype).eps)
        x = np.array([[2 * largest**0.5, 0, 0, 0, 0], 1 / eps + np.array([0, 1, 1, 0, 1])], dtype)
        np.testing.assert_allclose(run(lambda x: x.var(1), x), [float(exact_variance(row)) for row in x], 4 * eps)
        signs = np.array([[1, -1, -1, -1, -1]], dtype)
        assert_close(run(lambda x: x.std(1), signs * largest) / largest, [0.8])
        assert_close(run(wg.grad(lambda x: x.std(1).sum()), signs * largest), (signs + 0.6) / 4)
        assert run(lambda x: x.var(1), signs * largest) == inf

    def test_the_gradient_of_a_variance_beside_a_large_offset(self, run, dtype):
        x = np.array([[0, 1, 1]], dtype)
        assert_close(run(wg.grad(lambda x: x.var(1).sum()), x + 1 / np.finfo(dtype).eps), (x - 2 / 3) * 2 / 3)


@on_the_cpu
def test_complex_statistics_at_a_large_scale(run):
    z = normal(2, 5) + 1j * normal(2, 5, seed=1) + 5
    assert_close(run(lambda z: z.mean(1) + z.std(1), np.complex64(z * 4e37)) / 4e37, z.mean(1) + z.std(1), 1e-5)


@on_the_cpu
def test_interpolation_is_accurate_beside_a_much_larger_value(run):
    x, xp, fp = np.float32([3, 2.9999, 0, 1]), np.float32([0, 3]), np.float32([1e8, 1])
    np.testing.assert_allclose(run(lambda x: wg.interp(x, xp, fp), x), np.interp(x, xp, fp), 1e-6)
    rows = np.float32([[-1e8, 1]])
    np.testing.assert_allclose(run(lambda x: wg.quantile(x, 1 - 1e-7, 1), rows), [-9], 1e-6)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: x * 1e25 * 1e25, 1e-30),
        (lambda x: x + 1e8 - 1e8, 1),
        (lambda x: 1e8 - x - 1e8, 1),
        (lambda x: x / (x + 1) / (x + 2), 1e30),
        (lambda x: x / (x / (x * x)), 1e19),
        (lambda x: wg.log(wg.exp(x)), 100),
        (lambda x: wg.sqrt(x * x), 1e30),
        (lambda x: wg.stack([x, x, x]).var(0), 3e38),
        (lambda x: wg.stack([x, -x, -x]).std(0), 3e38),
        (lambda x: wg.stack([x, x, x]).mean(0), 3e38),
    ],
)
def test_xla_computes_a_formula_as_it_is_written(f, x):
    np.testing.assert_allclose(runner("xla")(f, np.float32([x, x])), runner("small")(f, np.float32([x, x])), 1e-6)
