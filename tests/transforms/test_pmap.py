"""`pmap` and the collectives on the CPU and on XLA, compared with JAX, NumPy and finite differences."""

import functools

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.collectives import COLLECTIVES, PARTIAL, RING, each_collective
from tests.support.derivatives import numerical_gradient
from tests.support.heavy import heavy_case, jax, sample_cases
from tests.support.inputs import normal

X = normal(4, 4, 8)


def on_xla(f, axis_name=None, **options):
    return wg.pmap(f, axis_name, devices=wg.devices("xla"), **options)


each_pmap = pytest.mark.parametrize("pmap", [wg.pmap, heavy_case(on_xla)])
each_map = pytest.mark.parametrize("over", [wg.pmap, wg.vmap, heavy_case(on_xla)])


def in_jax(f, x):
    with jax.enable_x64():
        return np.asarray(jax.vmap(lambda x: f(jax.lax, x, "i"), axis_name="i")(x))


@pytest.mark.heavy
@each_map
@each_collective
def test_values(over, f):
    assert_same(over(lambda x: f(wg, x, "i"), axis_name="i")(X), in_jax(f, X))


@pytest.mark.heavy
@each_collective
@each_pmap
def test_two_axes_are_numbered_as_one(pmap, f):
    found = pmap(wg.vmap(lambda x: f(wg, x, ("a", "b")), axis_name="b"), "a")(X.reshape(2, 2, 4, 8))
    assert_same(found.reshape(4, *found.shape[2:]), in_jax(f, X))


@pytest.mark.heavy
@each_collective
@each_pmap
def test_an_operand_that_all_shards_share(pmap, f):
    found = pmap(lambda _, x: f(wg, x, "i"), "i", in_axes=(0, None))(X, X[0])
    assert_same(found, in_jax(f, X[[0] * 4]))


@pytest.mark.heavy
@each_collective
@each_pmap
def test_other_maps_inside_and_around(pmap, f):
    x, g = normal(3, 4, 4, 8), lambda x: f(wg, x, "i")
    expected = np.stack([in_jax(f, part) for part in x])
    assert_same(wg.vmap(pmap(g, "i"))(x), expected)
    assert_same(pmap(wg.vmap(g), "i", in_axes=1, out_axes=1)(x), expected)


@each_pmap
@pytest.mark.parametrize("f", sample_cases(COLLECTIVES.values(), every=2), ids=COLLECTIVES)
def test_derivatives_are_those_of_the_sum_over_all_shards(pmap, f):
    shard = lambda x: wg.sin(f(wg, x * x, "i") * x[0, 0]).sum()
    whole = lambda x: pmap(shard, "i")(x).sum()
    compiled, v = wg.jit(lambda x: wg.pmap(shard, "i")(x).sum()), normal(*X.shape, seed=1)
    expected = numerical_gradient(compiled, X)
    assert_close(wg.grad(whole)(X), expected, 1e-5)
    assert_close(pmap(wg.grad(shard), "i")(X), expected, 1e-5)
    assert_close(wg.jvp(whole, (X,), (v,))[1], (expected * v).sum(), 1e-5)
    assert_close(pmap(lambda x, v: wg.jvp(shard, (x,), (v,))[1], "i")(X, v).sum(), (expected * v).sum(), 1e-5)
    gradient = pmap(wg.grad(shard), "i")
    hessian_times_v = (gradient(X + 1e-6 * v) - gradient(X - 1e-6 * v)) / 2e-6
    assert_close(pmap(wg.grad(lambda x, v: (wg.grad(shard)(x) * v).sum()), "i")(X, v), hessian_times_v, 1e-4)


def through_custom_rule(g, x):
    f = wg.custom_jvp(g)
    f.defjvp(lambda primals, tangents: wg.jvp(g, primals, tangents))
    return f(x)


@pytest.mark.parametrize(
    "inside",
    [
        lambda g, x: wg.jit(g)(x),
        lambda g, x: wg.remat(g)(x),
        through_custom_rule,
        lambda g, x: wg.scan(lambda _, x: (None, g(x)), None, x[None])[1][0],
        lambda g, x: wg.cond(wg.psum(1, "i") == 4, g, lambda x: -g(x), x),
        lambda g, x: wg.cond(x[0, 0] < 99, g, lambda x: -g(x), x),
        lambda g, x: wg.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, g(s[1])), (0, x))[1],
    ],
    ids=["jit", "remat", "custom_jvp", "scan", "shared cond", "own cond", "while_loop"],
)
@each_map
def test_inside_other_transforms(over, inside):
    g = lambda x: wg.ppermute(x * wg.psum(x, "i"), "i", RING) * wg.axis_index("i")
    by_hand = lambda x: np.roll(x * x.sum(0), 1, 0) * np.arange(4)[:, None, None]
    assert_same(over(lambda x: inside(g, x), axis_name="i")(X), by_hand(X))
    expected = numerical_gradient(lambda x: np.sin(by_hand(x)).sum(), X)
    assert_close(over(wg.grad(lambda x: wg.sin(inside(g, x)).sum()), axis_name="i")(X), expected, 1e-5)


def test_a_jitted_function_sees_the_index_of_each_map_that_calls_it():
    index = wg.jit(lambda: wg.axis_index("i"))
    for size in (3, 3, 3, 5):
        assert wg.vmap(lambda _: index(), axis_name="i")(wg.ones(size)).tolist() == list(range(size))
    assert "2 signatures" in index.explain()


@each_pmap
def test_a_shard_that_ppermute_sends_nothing_gets_zeros(pmap):
    x = np.array([1.0, np.nan, 3, 4])
    assert_close(pmap(lambda x: wg.ppermute(x, "i", PARTIAL), "i")(x), [0, 0, 1, 4])
    assert_close(pmap(pmap(lambda x: wg.ppermute(x, ("a", "b"), PARTIAL), "b"), "a")(x.reshape(2, 2)), [[0, 0], [1, 4]])
    assert_close(pmap(lambda x: wg.ppermute(x, "i", []), "i")(x), [0, 0, 0, 0])


@each_pmap
def test_tied_maxima_share_the_derivative(pmap):
    assert_close(pmap(wg.grad(lambda x: wg.pmax(x, "i")), "i")(np.array([2.0, 1, 2, 0])), [2, 0, 2, 0])


@each_pmap
def test_elements_that_no_shard_selects_do_not_affect_the_gradient(pmap):
    f = lambda x: wg.psum(wg.sqrt(x), "i")[0]
    x = np.array([[1.0, -1], [4, -1]])
    assert_close(pmap(wg.grad(f), "i")(x), [[1, 0], [0.5, 0]])
    assert_close(wg.grad(lambda x: pmap(f, "i")(x).sum())(x), [[1, 0], [0.5, 0]])


@each_pmap
def test_dtypes(pmap):
    f = lambda x: [
        wg.psum(x > 0, "i"),
        wg.pmean(x, "i"),
        wg.pmax(x, "i"),
        wg.psum(1, "i"),
        wg.pmean(x.astype("e"), "i"),
    ]
    found = pmap(f, "i", out_axes=None)(np.full(1000, 100, np.int8))
    assert_same(found, [np.int64(1000), np.float32(100), np.int8(100), np.int64(1000), np.float16(100)])


@each_pmap
def test_python_may_branch_on_a_value_that_all_shards_share(pmap):
    f = pmap(lambda x: x if wg.psum(x, "i") > 0 else -x, "i")
    assert [f(wg.tensor(x)).tolist() for x in ([3, -1], [1, -3])] == [[3, -1], [-1, 3]]


@each_pmap
def test_a_training_loop_keeps_its_weights_shared(pmap):
    x, w = normal(4, 5, 3), wg.Variable(normal(3, seed=1))
    expected, optimizer = w.numpy(), wg.optim.SGD(w, lr=0.1)

    def step(_, batch):
        optimizer.step(wg.pmean(wg.grad(lambda w: ((batch @ w) ** 2).mean())(w), "i"))
        return None, None

    pmap(lambda x: wg.scan(step, None, x[:, None]), "i")(x)
    for n in range(5):
        expected = expected - 0.1 * 2 * x[:, n].T @ (x[:, n] @ expected) / 4
    assert_close(w, expected)


@each_pmap
def test_backward_reaches_the_variables_that_pmap_captures(pmap):
    w = wg.Variable(2.0)
    pmap(lambda x: x * w)(wg.arange(4.0)).sum().backward()
    assert w.grad == 6


@each_pmap
def test_each_shard_and_each_call_draws_its_own_numbers(pmap):
    draw = pmap(lambda _: wg.random.normal(wg.random.next_key()))
    assert len({*draw(wg.ones(5)).tolist(), *draw(wg.ones(5)).tolist()}) == 10


@each_map
@pytest.mark.parametrize(
    "f",
    [
        lambda x: wg.cond(x > 1, lambda: wg.psum(x, "i"), lambda: x),
        lambda x: wg.while_loop(lambda y: y < 2, lambda y: y + wg.pmax(1, "i"), x),
    ],
    ids=["cond", "while_loop"],
)
def test_a_collective_that_only_some_shards_reach_raises(over, f):
    with pytest.raises(RuntimeError, match="of the 3 shards have taken"):
        over(f, axis_name="i")(wg.arange(3))


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (lambda x: wg.axis_index("j"), NameError, "'j'.*'i'"),
        (lambda x: wg.psum(x, ["i"]), TypeError, "tuple"),
        (lambda x: wg.psum(x, ("i", "i")), ValueError, "twice"),
        (lambda x: wg.all_to_all(x, "i", 1, 0), ValueError, r"axis 1 of shape \(4, 8\).*tiled"),
        (lambda x: wg.all_to_all(x[:3], "i", 0, 0, tiled=True), ValueError, "multiple"),
        (lambda x: wg.all_gather(x, "i", axis=3), ValueError, "all_gather.*axis"),
        (lambda x: wg.ppermute(x, "i", [(0, 1), (2, 1)]), ValueError, "target"),
        (lambda x: wg.ppermute(x, "i", [(4, 1)]), ValueError, "source.*0 to 3"),
        (lambda x: wg.ppermute(x, "i", [0, 1]), TypeError, "pairs"),
        (lambda x: wg.pmap(wg.sin, "i")(x), ValueError, "taken"),
        (lambda x: wg.pmap(wg.sin, devices=["abacus"]), ValueError, "abacus"),
        (lambda x: wg.pmap(wg.sin, devices=2), TypeError, "devices"),
    ],
)
def test_errors(f, error, words):
    with pytest.raises(error, match=words):
        wg.pmap(f, "i")(X)


@each_pmap
def test_a_custom_rule_may_use_a_collective_that_its_function_does_not(pmap):
    copied = wg.custom_vjp(lambda x: x)
    copied.defvjp(lambda x: (x, None), lambda _, g: (wg.psum(g, "i"),))
    shard, x = lambda x: copied(x) ** 2, np.arange(3.0)
    assert_close(pmap(wg.grad(shard), "i")(x), [6, 6, 6])
    assert_close(wg.grad(lambda x: pmap(shard, "i")(x).sum())(x), [6, 6, 6])


def test_python_can_use_the_number_of_shards_anywhere():
    def shift(x, _):
        size = wg.psum(1, "i")
        return wg.ppermute(x, "i", [(n, (n + 1) % size) for n in range(size)]), None

    assert wg.vmap(lambda x: wg.scan(shift, x, length=2)[0], axis_name="i")(wg.arange(3)).tolist() == [1, 2, 0]


def test_a_decorator_between_two_maps_is_kept():
    inner = wg.pmap(wg.negative)
    assert wg.pmap(functools.wraps(inner)(lambda x: 100 * inner(x)))(wg.ones((1, 1))).item() == -100
