"""The samplers match JAX's, work under every transform, and are unbiased in the cases where JAX's are not."""

import math

import numpy as np
import pytest
import scipy.special
import scipy.stats

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.derivatives import numerical_gradient
from tests.support.heavy import heavy_case, jax, sample_cases
from tests.support.inputs import normal
from tests.support.jit import eager_and_heavy_jit, eager_and_jit
from wengert.random import integers

WEIGHTS = np.float32([1, 0, 3, 2, 0.5])
# Each function takes `r`, which is `wg.random` or `jax.random`, and a key `k`.
DRAWS = {
    "key": lambda r, k: r.key(2**31 - 5),
    "split": lambda r, k: r.split(k, (2, 3)),
    "fold_in": lambda r, k: r.fold_in(k, 77),
    **{f"uniform {d}": lambda r, k, d=d: r.uniform(k, (3, 67), d, -2, 6) for d in ("float32", "float64")},
    **{f"normal {d}": lambda r, k, d=d: r.normal(k, (999,), d) for d in ("float32", "float64", "complex64")},
    "normal of many": lambda r, k: r.normal(k, (300, 301), "float32"),
    "normal of one": lambda r, k: r.normal(k, (), "float32"),
    "normal of none": lambda r, k: r.normal(k, (0, 2), "float32"),
    "truncated_normal": lambda r, k: r.truncated_normal(k, -1, np.float32([0, 2, np.inf]), (50, 3), "float32"),
    "exponential": lambda r, k: r.exponential(k, (99,), "float32"),
    "bernoulli": lambda r, k: r.bernoulli(k, np.float32([0.1, 0.7]), (99, 2)),
    **{
        f"randint {d}": lambda r, k, d=d: r.randint(k, (99,), 3, 128, d)
        for d in ("int8", "int32", "uint32", "int64", "uint64")
    },
    "randint of wide ranges": lambda r, k: r.randint(k, (99, 3), -5, np.int32([2**16, 10**6, 2**30]) - 5, "int32"),
    "categorical": lambda r, k: r.categorical(k, normal(4, 3, dtype=np.float32), 0, (9, 3)),
    "permutation": lambda r, k: r.permutation(k, 2000),
    "permutation of rows": lambda r, k: r.permutation(k, normal(2, 9), 1),
    "choice without repeats": lambda r, k: r.choice(k, normal(9, 2), (2, 2), False),
    "choice by weight": lambda r, k: r.choice(k, 5, (99,), True, WEIGHTS),
    "choice by weight without repeats": lambda r, k: r.choice(k, 5, (3,), False, WEIGHTS),
    **{
        f"gamma {d}": lambda r, k, d=d: r.gamma(k, np.array([0.2, 1, 1.3, 40], d), (150, 4), d)
        for d in ("float32", "float64")
    },
}


def to_numpy(x):
    is_jax_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_jax_key else x)


def test_every_sampler_is_in_the_table():
    assert set(wg.random.__all__) - {name.split()[0] for name in DRAWS} == {"seed", "next_key"}


@pytest.mark.heavy
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_jax(name):
    with jax.enable_x64():
        expected = to_numpy(DRAWS[name](jax.random, jax.random.key(2**40 + 7)))
    actual = to_numpy(DRAWS[name](wg.random, wg.random.key(2**40 + 7)))
    assert actual.dtype.kind == expected.dtype.kind
    tolerance = 0 if actual.dtype.kind in "iub" else {2: 2e-2, 4: 2e-5}.get(actual.real.itemsize, 1e-11)
    assert_close(actual.astype(complex), expected.astype(complex), tolerance)


@pytest.mark.heavy
def test_integers_without_a_dtype_are_those_of_jax_in_32_bits():
    key, jax_key = wg.random.key(3), jax.random.key(3)
    expected = np.asarray(jax.random.randint(jax_key, (50,), -5, 1000), np.int64)
    assert_same(
        [wg.random.randint(key, (50,), -5, 1000), wg.jit(wg.random.randint, 1)(key, (50,), -5, 1000)], [expected] * 2
    )
    assert_close(wg.random.choice(key, 7, (50,)), jax.random.choice(jax_key, 7, (50,)))
    assert wg.random.randint(key, (50,), 0, 2**50).max() > 2**40


@pytest.mark.parametrize("name", sample_cases(DRAWS, every=3))
def test_draws_compile_and_batch(name):
    draw, keys = lambda key: DRAWS[name](wg.random, key), wg.random.split(wg.random.key(1), 3)
    expected = wg.stack([draw(key) for key in keys]).astype(wg.complex128)
    for batched in (wg.vmap(draw), wg.jit(wg.vmap(draw)), wg.vmap(wg.jit(draw))):
        assert_close(batched(keys).astype(wg.complex128), expected, 2e-5)


@eager_and_heavy_jit
@pytest.mark.parametrize(
    "draw",
    [
        lambda k, p: wg.random.uniform(k, (5,), wg.float64, p[0], p[1]),
        lambda k, p: wg.random.truncated_normal(k, p[0], p[1], (5,), wg.float64),
        lambda k, p: wg.random.truncated_normal(k, p[0] + 9, p[1] + 9, (5,), wg.float64),
        lambda k, p: wg.random.permutation(k, p) * np.arange(2),
    ],
)
def test_parameters_are_differentiable(wrap, draw):
    f, p = lambda p: wg.sin(draw(wg.random.key(0), wg.asarray(p))).sum(), np.array([-0.5, 1.5])
    assert_close(wrap(wg.grad(f))(p), numerical_gradient(f, p))
    assert_close(wrap(wg.hessian(f))(p)[0], numerical_gradient(lambda p: wg.grad(f)(p)[0], p), 1e-5)


@eager_and_jit
@pytest.mark.parametrize("a", [heavy_case(0.02), 0.3, heavy_case(1.0), 2.5, heavy_case(60.0), heavy_case(1e4)])
@pytest.mark.heavy
def test_the_derivative_of_gamma_is_that_of_its_quantile_function(wrap, a):
    draw = lambda a: wg.random.gamma(wg.random.key(0), a, (300,), wg.float64)
    quantiles, h = scipy.special.gammainc(a, draw(a).numpy()), 1e-4 * a
    logs = [np.log(scipy.special.gammaincinv(a + step, quantiles)) for step in (-h, 0, h)]
    first = lambda a: wg.jvp(lambda a: wg.log(draw(a)), (a,), (1.0,))[1]
    np.testing.assert_allclose(wrap(first)(a), (logs[2] - logs[0]) / (2 * h), rtol=1e-6)
    second = wrap(lambda a: wg.jvp(first, (a,), (1.0,))[1])(a)
    np.testing.assert_allclose(second, (logs[2] - 2 * logs[1] + logs[0]) / h**2, rtol=1e-3)


def test_gamma_terminates_for_any_parameter():
    assert_close(
        wg.jit(wg.random.gamma)(wg.random.key(0), wg.tensor([math.nan, -1, math.inf, 0])),
        [math.nan, math.nan, math.inf, 0],
    )


@pytest.mark.parametrize(("lower", "upper"), [(1.6, math.inf), (3.1, 3.2), (6, math.inf), (-41, -40), (-math.inf, -8)])
def test_truncated_normal_far_in_a_tail(lower, upper):
    key = wg.random.key(0)
    expected = scipy.stats.truncnorm.ppf(wg.random.uniform(key, (500,)).numpy().astype(float), lower, upper)
    assert_close(wg.random.truncated_normal(key, lower, upper, (500,)), expected, 1e-3)


def sample_as_float64(wrap, draw, *args, seed=0):
    return wrap(draw)(wg.random.key(seed), *args).numpy().astype(float)


def assert_follows_cdf(samples, cdf):
    assert scipy.stats.kstest(samples, cdf).pvalue > 1e-3


def key_with_extreme_sample(end):
    """Return a key whose first float32 uniform sample is the closest possible to `end`, which is 0 or 1."""
    key = wg.random.key({0: 45625922, 1: 42685832}[end])  # these seeds come from a search
    assert wg.random.uniform(key).item() == end * (1 - 2.0**-23)
    return key


@eager_and_jit
class TestBias:
    @pytest.mark.parametrize(
        ("low", "high", "dtype"),
        [
            (0, 3 * 2**29, None),
            (-(2**31), 2**30, wg.int32),
            (7, 2**32 - 2**30, wg.uint32),
            (-(2**62), 2**63 - 1, None),
            (0, 3 * 2**61, wg.uint64),
        ],
    )
    @pytest.mark.heavy
    def test_randint_over_a_wide_range(self, wrap, low, high, dtype):
        draw = lambda key, low, high: wg.random.randint(key, (20_000,), low, high, dtype)
        assert_follows_cdf(
            sample_as_float64(wrap, draw, low, high), scipy.stats.uniform(float(low), float(high - low)).cdf
        )

    @pytest.mark.parametrize(
        ("low", "high", "dtype"),
        [(0, 0, wg.uint64), (-9, -3, wg.uint64), (0, np.uint64(2**63 + 9), wg.int64), (0, 257, wg.uint8)],
    )
    def test_randint_refuses_bounds_that_would_wrap(self, wrap, low, high, dtype):
        with pytest.raises(ValueError, match="must fit"):
            wrap(lambda key, *bounds: wg.random.randint(key, (), *bounds, dtype))(wg.random.key(0), low, high)

    @pytest.mark.parametrize("dtype", [wg.float16, wg.bfloat16])
    @pytest.mark.parametrize(
        "draw",
        [
            lambda key, d: wg.random.uniform(key, (9999,), d),
            lambda key, d: wg.random.uniform(key, (9999,), d, -60000, 60000) / 60000,
            lambda key, d: wg.random.normal(key, (9999,), d),
            lambda key, d: wg.random.exponential(key, (9999,), d),
            lambda key, d: wg.random.truncated_normal(key, -1, math.inf, (9999,), d),
        ],
    )
    @pytest.mark.heavy
    def test_half_precision_is_float32_rounded(self, wrap, draw, dtype):
        actual, exact = (sample_as_float64(wrap, lambda key, d=d: draw(key, d)) for d in (dtype, wg.float32))
        np.testing.assert_allclose(actual, exact, rtol=2**-6, atol=1e-7)
        assert abs((actual - exact).mean()) < 1e-4

    @pytest.mark.parametrize(
        ("low", "high", "dtype"),
        [(0, 1, wg.bfloat16), (3, 4, wg.float16), (-9001, -9000, wg.float32), (1e15, 1e15 + 1, wg.float64)],
    )
    @pytest.mark.heavy
    def test_bounds_that_are_excluded(self, wrap, low, high, dtype):
        actual = sample_as_float64(
            wrap, lambda key, *bounds: wg.random.uniform(key, (9999,), dtype, *bounds), low, high
        )
        assert low <= actual.min() <= actual.max() < high
        actual = sample_as_float64(wrap, lambda key: wg.random.truncated_normal(key, low, high, (9999,), dtype))
        assert low < actual.min() <= actual.max() < high

    def test_uniform_over_an_empty_interval_and_one_whose_width_overflows(self, wrap):
        draw = lambda key, *bounds: wg.random.uniform(key, (999,), wg.float32, *bounds)
        assert_close(sample_as_float64(wrap, draw, 2.0, 2.0), np.full(999, 2))
        assert_follows_cdf(sample_as_float64(wrap, draw, -3e38, 3e38), scipy.stats.uniform(-3e38, 6e38).cdf)

    def test_probabilities_below_the_spacing_of_float32_draws(self, wrap):
        lowest, probabilities = key_with_extreme_sample(0), np.float32([0, 1e-12, 2**-23, 1])
        assert wrap(wg.vmap(wg.random.bernoulli, (None, 0)))(lowest, probabilities).tolist() == [
            False,
            False,
            True,
            True,
        ]
        assert wrap(wg.random.bernoulli)(key_with_extreme_sample(1), 1.0)
        assert wrap(lambda key, p: wg.random.choice(key, 2, p=p))(lowest, np.float32([1, 2**-25])) == 1
        assert wrap(wg.random.categorical)(lowest, np.float32([0, -np.inf])) == 0
        assert wrap(wg.random.categorical)(key_with_extreme_sample(1), np.float32([-18, 0])) == 0

    @pytest.mark.parametrize("scale", [1e-45, 1e38])
    def test_weights_of_any_scale(self, wrap, scale):
        indices = sample_as_float64(
            wrap, lambda key, p: wg.random.choice(key, 4, (4000,), p=p), np.float32(scale) * np.float32([0, 3, 3, 2])
        )
        assert_close(np.bincount(indices.astype(int)) / 4000, [0, 3 / 8, 3 / 8, 1 / 4], 0.02)

    def test_infinite_logits_share_equally(self, wrap):
        draw = lambda key, logits: wg.random.categorical(key, logits, shape=(4000,))
        assert_close(
            np.bincount(sample_as_float64(wrap, draw, np.float32([np.inf, 9, np.inf])).astype(int)) / 4000,
            [0.5, 0, 0.5],
            0.02,
        )

    @pytest.mark.heavy
    def test_truncated_normal_at_its_extremes(self, wrap):
        draw = wrap(lambda key, *bounds: wg.random.truncated_normal(key, *bounds))
        assert -8 < draw(key_with_extreme_sample(0), -math.inf, -4.0) < -6
        assert wg.isfinite(draw(key_with_extreme_sample(1), 1.6, math.inf))
        assert_close(
            wrap(lambda key: wg.random.truncated_normal(key, 1e200, math.inf, (), wg.float64))(wg.random.key(0)), 1e200
        )


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_two_words_are_scaled_exactly(dtype):
    width = 8 * np.dtype(dtype).itemsize
    words = np.random.default_rng(0).integers(2**width, size=(3, 500), dtype=dtype)
    words[:, 0] = 2**width - 1
    expected = [((high << width) + low) * span >> 2 * width for high, low, span in words.T.tolist()]
    assert integers._scale_fraction(*wg.asarray(words)).tolist() == expected


@pytest.mark.parametrize(
    "draw",
    [
        lambda key, count: wg.random.categorical(key, wg.zeros(count), dtype=wg.int8),
        lambda key, count: wg.random.permutation(key, count, dtype=wg.int8),
        lambda key, count: wg.random.choice(key, count, dtype=wg.int8),
    ],
)
def test_sampled_indices_must_fit_their_dtype(draw):
    assert draw(wg.random.key(0), 128).min() >= 0
    with pytest.raises(ValueError, match="wider dtype"):
        draw(wg.random.key(0), 129)


def test_a_mask_is_drawn_in_the_loop_that_applies_it():
    drop = wg.jit(lambda key, x: wg.where(wg.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0))
    drop(wg.random.key(0), wg.ones(777))
    assert drop.explain().count("loop [777]") == 1


class TestStream:
    def draws(self, wrap):
        wg.random.seed(5)
        draw = wrap(lambda x: x + wg.random.normal(wg.random.next_key()))
        return wg.stack([draw(wg.zeros(4)) for _ in range(3)])

    @pytest.mark.parametrize("wrap", [wg.jit, lambda f: lambda x: wg.jvp(f, (x,), (x,))[0]])
    def test_the_stream_advances_under_transforms_as_it_does_eagerly(self, wrap):
        assert_same(self.draws(wrap), self.draws(lambda f: f))
        assert wg.unique_values(self.draws(wrap)).size == 3

    def test_each_batch_element_gets_its_own_key(self):
        expected = self.draws(wg.vmap)
        assert wg.unique_values(expected).size == 12
        assert_same(self.draws(lambda f: wg.jit(wg.vmap(f))), expected)
        assert_same(self.draws(lambda f: wg.vmap(wg.jit(f))), expected)
        assert (
            wg.unique_values(wg.vmap(wg.vmap(lambda _: wg.random.uniform(wg.random.next_key())))(wg.ones((3, 3)))).size
            == 9
        )

    def test_the_columns_of_a_jacobian_share_one_draw(self):
        jacobian = wg.jacfwd(lambda x: x * wg.random.normal(wg.random.next_key()))(wg.ones(3))
        assert wg.unique_values(wg.linalg.diagonal(jacobian)).size == 1
