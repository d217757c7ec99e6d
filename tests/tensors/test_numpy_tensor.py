"""Tensors from `wengert.numpy` keep NumPy's rules for dtypes, and leave those of `wg` alone."""

import collections
import copy
import itertools
import numbers
import operator
import pickle

import numpy as np
import pytest
import scipy.sparse

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same

DTYPES = ["bool", "int8", "uint8", "int64", "uint64", "float16", "float32", "float64", "complex64"]
OPERATORS = [
    operator.add,
    operator.mul,
    operator.truediv,
    operator.floordiv,
    operator.pow,
    operator.eq,
    operator.matmul,
]


def outcome(f, *args):
    try:
        with np.errstate(all="ignore"):
            return f(*args)
    except (TypeError, ValueError):
        return None


@pytest.mark.parametrize("f", OPERATORS, ids=lambda f: f.__name__)
def test_an_operator_promotes_as_in_numpy(f):
    arrays = [np.array([1, 3], dtype) for dtype in DTYPES]
    for a, b in itertools.product(arrays, [*arrays, True, 3, 0.1, 2j, [1, 2], [0.1, 2], np.float32(2)]):
        as_tensor = wnp.asarray(b) if isinstance(b, np.ndarray) else b
        for x, y in [(wnp.asarray(a), as_tensor), (wnp.asarray(a), b)]:
            for expected, actual in [(outcome(f, a, b), outcome(f, x, y)), (outcome(f, b, a), outcome(f, y, x))]:
                assert (actual is None) == (expected is None), (a, b)
                if expected is not None and a.dtype != bool:  # NumPy's `bools ** 3` takes a shortcut to int8.
                    assert_same(actual, expected, 1e-2)


@pytest.mark.parametrize(
    "derive",
    [
        lambda n: n + 1,
        lambda n: -n,
        lambda n: n[1:],
        lambda n: n[1],
        lambda n: n[[0, 2]],
        lambda n: n.reshape(3, 1).T,
        lambda n: n.astype("int32").copy(),
        lambda n: n.sum(),
        lambda n: n.cumsum(),
        lambda n: n.argmax(),
        lambda n: n @ n,
        lambda n: n * 0.5 > 0,
        lambda n: copy.deepcopy(n),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, wg.jit, wg.remat], ids=["eager", "jit", "remat"])
def test_the_rules_pass_to_whatever_is_computed(derive, transform):
    divided = lambda n: derive(n) / 3
    assert_same(transform(divided)(wnp.arange(3)), divided(np.arange(3)))
    assert_same(transform(derive)(wnp.arange(3)) / 3, divided(np.arange(3)))
    assert transform(divided)(wg.arange(3)).dtype == wg.float32


def test_the_rules_hold_under_every_transform():
    counts, thirds = wnp.arange(3), np.arange(3) / 3
    assert_same(wg.vmap(lambda n: n / 3)(counts), thirds)
    assert_same(wg.scan(lambda total, n: (total + n, n / 3), 0, counts)[1], thirds)
    assert_same(wg.fori_loop(0, 3, lambda i, total: total + counts[i], 0) / 9, np.float64(1 / 3))
    assert_same(wg.fori_loop(0, 1, lambda i, total: total + counts, wg.zeros(3, wg.int64)) / 3, thirds)
    assert_same(wg.cond(counts[0] == 0, lambda: counts, lambda: -counts) / 3, thirds)
    assert_same(wg.jit(lambda step, n: step * n)(1 / 3, counts), thirds)
    for jacobian in (wg.jacrev, wg.jacfwd):
        assert ((jacobian(wnp.sin)(wnp.ones(1)) > 0) * 0.1).dtype == wg.float64
    assert_same(wg.grad(lambda x: ((x > 0) * 0.1 * x).sum())(wnp.ones(1)), np.array([0.1]), 1e-16)


def test_a_jitted_function_tells_the_two_kinds_of_tensor_apart():
    f = wg.jit(lambda n: n / 3)
    arguments = [wg.arange(3)] * 3 + [wnp.arange(3)] * 3 + [wg.arange(3)]
    assert [f(n).dtype for n in arguments] == [wg.float32] * 3 + [wg.float64] * 3 + [wg.float32]


def test_a_mask_from_numpy_does_not_widen_a_model():
    weights, mask = wg.Variable([1.0, 2.0]), wnp.arange(2)
    for result in (weights * mask, mask * weights, weights @ mask, mask @ weights, weights.mul(mask) * mask):
        assert result.dtype == wg.float32


def test_float64_from_wg_takes_on_the_rules():
    weights, x = wg.Variable(np.ones(2)), wnp.ones(2)
    for result in (weights * x, x * weights, weights @ x, x @ weights):
        assert ((result > 0) * 0.1).dtype == wg.float64


def test_a_pickle_keeps_the_rules():
    array, scalar = pickle.loads(pickle.dumps((wnp.arange(3), wnp.arange(3)[1])))
    assert_same(array / 3, np.arange(3) / 3)
    assert {1: "found"}[scalar] == "found"


class TestScalars:
    def test_an_augmented_assignment_makes_a_new_scalar(self):
        total = best = wnp.ones(2).sum()
        total += 1
        assert (total, best) == (3, 2)

    def test_an_array_without_axes_is_changed_in_place(self):
        total = alias = wnp.zeros(())
        total += 1
        assert alias == 1

    def test_a_parameter_is_changed_in_place(self):
        rate = alias = wnp.ones(2).sum().requires_grad_()
        with wg.no_grad():
            rate -= 1
        assert rate is alias

    def test_it_hashes_by_value(self):
        assert collections.Counter(wnp.array([2, 5, 2])) == {2: 2, 5: 1}

    def test_isinstance_answers_as_for_numpy(self):
        for x, cls in itertools.product([[0.5], [1], [True]], [float, int, np.floating, np.integer, np.generic]):
            assert isinstance(wnp.array(x)[0], cls) == isinstance(np.array(x)[0], cls)

    def test_it_serves_as_a_python_number(self):
        n = wnp.array([2.4])[0]
        assert [0] * round(n) == [0, 0]
        assert f"{n} {n:.2f} {round(n, 1)}" == "2.4 2.40 2.4"


def test_print_shows_what_numpy_shows():
    assert str(wnp.eye(2)) == str(np.eye(2))


VIEWS = "m; m[1:]; m[1]; m[:, :2]; m[::2]; m[:, 1]; m.T; m.T[1]; m[::-1]; m[:, None]; m[1:][:, ::2].T; m[:, 4:]; m.T.T"
VIEWS += "; m.real; m[:, 1:].imag; m.reshape(2, 2, 4)[:, :1]; m.reshape(2, 2, 4)[..., ::2]; m[1, 2:3]"
RESHAPES = "v.ravel(); v.ravel('F'); v.reshape(-1); v.reshape(1, *v.shape); v.flat"
RESHAPES += "; v.reshape(min(v.size, 2), -1, order='F')"


@pytest.mark.parametrize("view", VIEWS.split("; "))
@pytest.mark.parametrize("reshape", RESHAPES.split("; "))
def test_a_reshape_is_a_view_only_where_it_is_in_numpy(view, reshape):
    def written(xp):
        names = {"m": xp.arange(16.0).reshape(4, 4) * (1 + 1j)}
        exec(f"v = {view}\nif v.size: {reshape}[:] = -1", names)
        return names["m"]

    assert_same(written(wnp), written(np))


def test_reshape_can_refuse_to_copy():
    with pytest.raises(ValueError, match="copy is False"):
        wnp.reshape(wnp.eye(2).T, 4, copy=False)


def keeps_the_old_value(s):
    t = s
    t += 1
    return s * t


def test_under_vmap_the_elements_of_a_vector_are_scalars():
    for x in (wnp.array([2.0, 3.0]), np.array([2.0, 3.0])):
        assert wg.vmap(keeps_the_old_value)(x).tolist() == [6, 12]
        assert wg.vmap(wg.grad(keeps_the_old_value))(x).tolist() == [5, 7]
        assert x.tolist() == [2, 3]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: keeps_the_old_value(x.sum()),
        lambda x: ((x > 0.5) * 0.1 * x).sum() + (x > 0.3).mean(),
        lambda x: {0: 1.0, 1: 2.0}[x.argmax()] * x.sum(),
        lambda x: ((x > 0.5) * 0.1 * x).sum() * isinstance(x, np.ndarray | wg.Tensor),
    ],
)
def test_numpys_own_float64_arguments_keep_numpys_rules(f):
    x = np.array([0.4, 0.9, 0.1])
    for transformed in (wg.jit(f), lambda x: wg.value_and_grad(f)(x)[0], lambda x: wg.jvp(f, (x,), (x,))[0]):
        assert_same(transformed(x), f(x), 1e-15)
    assert wg.grad(keeps_the_old_value)(np.float64(2)) == 5


def test_numpys_own_batches_do_not_widen_a_model():
    assert wg.jit(lambda pixels: pixels / 255)(np.ones(2, np.uint8)).dtype == wg.float32


def test_the_gradient_of_a_numpy_program_at_a_python_float_is_float64():
    for gradient in (wg.grad(wnp.exp), wg.jit(wg.grad(wnp.exp)), wg.grad(wg.grad(wnp.exp))):
        assert_same(gradient(100.0), np.exp(100.0))
    assert wg.grad(wg.exp)(1.0).dtype == wg.float32


def test_a_scalar_is_a_number_to_pythons_tests():
    count = wnp.arange(3)[2]
    assert isinstance(count, numbers.Integral)
    assert not isinstance(count / 1, numbers.Integral)
    assert ("#" * count, (count / 1).is_integer(), (count / 4).is_integer()) == ("##", True, False)


def test_a_product_gives_way_to_a_sparse_matrix():
    assert_same(wnp.ones(2) @ scipy.sparse.eye_array(2).tocsr(), np.ones(2))


def test_item_takes_an_index():
    x = wnp.arange(6).reshape(2, 3)
    assert (x.item(4), x.item(1, 0)) == (4, 3)


def test_round_of_a_scalar_is_pythons():
    assert round(wnp.float64(1e30)) == round(1e30)
    with pytest.raises(ValueError, match="NaN"):
        round(wnp.float64("nan"))


def test_a_scalar_argument_of_jit_is_a_number():
    f = lambda x: x * isinstance(x, numbers.Real)
    assert [wg.jit(f)(x).item() for x in (np.float32(2), np.float64(2), np.int64(2))] == [2, 2, 2]


def test_a_broadcast_is_copied_by_ravel():
    flat = wnp.broadcast_to(wnp.arange(2), (2, 2)).ravel()
    flat[0] = 9
    assert flat.tolist() == [9, 1, 0, 1]
