"""Random numbers: one table of draws against JAX and under every transform, then what JAX cannot vouch for."""

import math

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from support import close, eager_and_jit, normal, same, slope

import wengert as wg

WEIGHTS = np.float32([1, 0, 3, 2, 0.5])
# Each takes the module `random` of either library, and a key.
DRAWS = {
    "key": lambda r, k: r.key(2**31 - 5),
    "split": lambda r, k: r.split(k, (2, 3)),
    "fold_in": lambda r, k: r.fold_in(k, 77),
    **{
        f"uniform {d}": lambda r, k, d=d: r.uniform(k, (3, 67), d, -2, 6)
        for d in ("float16", "bfloat16", "float32", "float64")
    },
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
    "randint of a wide range": lambda r, k: r.randint(k, (99, 2), np.int32([-(2**31), 5]), 2**31 - 1, "int32"),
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


def plain(x):
    x = (
        jax.random.key_data(x)
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        else x
    )
    return np.asarray(x)


def test_every_function_has_a_draw():
    assert set(wg.random.__all__) - {name.split()[0] for name in DRAWS} == {"seed", "next_key"}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_jax(name):
    with jax.enable_x64():
        expected = plain(DRAWS[name](jax.random, jax.random.key(2**40 + 7)))
    actual = plain(DRAWS[name](wg.random, wg.random.key(2**40 + 7)))
    assert actual.dtype.kind == expected.dtype.kind
    close(
        actual.astype(complex),
        expected.astype(complex),
        {2: 2e-2, 4: 2e-5}.get(actual.real.itemsize, 1e-11) * (actual.dtype.kind not in "iub"),
    )


def test_integers_without_a_dtype_are_those_of_jax_in_32_bits():
    key, theirs = wg.random.key(3), jax.random.key(3)
    expected = np.asarray(jax.random.randint(theirs, (50,), -5, 1000), np.int64)
    same([wg.random.randint(key, (50,), -5, 1000), wg.jit(wg.random.randint, 1)(key, (50,), -5, 1000)], [expected] * 2)
    close(wg.random.choice(key, 7, (50,)), jax.random.choice(theirs, 7, (50,)))
    assert wg.random.randint(key, (50,), 0, 2**50).max() > 2**40


@pytest.mark.parametrize("name", DRAWS)
def test_draws_compile_and_batch(name):
    draw, keys = lambda key: DRAWS[name](wg.random, key), wg.random.split(wg.random.key(1), 3)
    expected = wg.stack([draw(key) for key in keys]).astype(wg.complex128)
    for batched in (wg.vmap(draw), wg.jit(wg.vmap(draw)), wg.vmap(wg.jit(draw))):
        close(batched(keys).astype(wg.complex128), expected, 2e-5)


@eager_and_jit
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
    close(wrap(wg.grad(f))(p), slope(f, p))
    close(wrap(wg.hessian(f))(p)[0], slope(lambda p: wg.grad(f)(p)[0], p), 1e-5)


@eager_and_jit
@pytest.mark.parametrize("a", [0.02, 0.3, 1.0, 2.5, 60.0, 1e4])
def test_gamma_moves_as_its_quantiles_do(wrap, a):
    draw = lambda a: wg.random.gamma(wg.random.key(0), a, (300,), wg.float64)
    quantiles, h = scipy.special.gammainc(a, draw(a).numpy()), 1e-4 * a
    logs = [np.log(scipy.special.gammaincinv(a + step, quantiles)) for step in (-h, 0, h)]
    first = lambda a: wg.jvp(lambda a: wg.log(draw(a)), (a,), (1.0,))[1]
    np.testing.assert_allclose(wrap(first)(a), (logs[2] - logs[0]) / (2 * h), rtol=1e-6)
    second = wrap(lambda a: wg.jvp(first, (a,), (1.0,))[1])(a)
    np.testing.assert_allclose(second, (logs[2] - 2 * logs[1] + logs[0]) / h**2, rtol=1e-3)


def test_gamma_ends_for_any_parameter():
    close(
        wg.jit(wg.random.gamma)(wg.random.key(0), wg.tensor([math.nan, -1, math.inf, 0])),
        [math.nan, math.nan, math.inf, 0],
    )


@pytest.mark.parametrize(("lower", "upper"), [(2.5, math.inf), (3.1, 3.2), (6, math.inf), (-41, -40), (-math.inf, -8)])
def test_truncated_normal_far_in_a_tail(lower, upper):
    key = wg.random.key(0)
    expected = scipy.stats.truncnorm.ppf(wg.random.uniform(key, (500,)).numpy().astype(float), lower, upper)
    close(wg.random.truncated_normal(key, lower, upper, (500,)), expected, 1e-3)


class TestStream:
    def draws(self, wrap):
        wg.random.seed(5)
        draw = wrap(lambda x: x + wg.random.normal(wg.random.next_key()))
        return wg.stack([draw(wg.zeros(4)) for _ in range(3)])

    @pytest.mark.parametrize("wrap", [wg.jit, lambda f: lambda x: wg.jvp(f, (x,), (x,))[0]])
    def test_it_advances_under_transforms_as_it_does_eagerly(self, wrap):
        same(self.draws(wrap), self.draws(lambda f: f))
        assert wg.unique_values(self.draws(wrap)).size == 3

    def test_each_example_gets_its_own_key(self):
        expected = self.draws(wg.vmap)
        assert wg.unique_values(expected).size == 12
        same(self.draws(lambda f: wg.jit(wg.vmap(f))), expected)
        same(self.draws(lambda f: wg.vmap(wg.jit(f))), expected)
        assert (
            wg.unique_values(wg.vmap(wg.vmap(lambda _: wg.random.uniform(wg.random.next_key())))(wg.ones((3, 3)))).size
            == 9
        )

    def test_the_columns_of_a_jacobian_share_one_draw(self):
        jacobian = wg.jacfwd(lambda x: x * wg.random.normal(wg.random.next_key()))(wg.ones(3))
        assert wg.unique_values(wg.linalg.diagonal(jacobian)).size == 1
