"""The edge cases, errors and gradients of the reductions in `wengert.numpy`."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy

NAN, INF = np.nan, np.inf
MATRIX = np.array([[1.5, -2.5, 4.0], [0.5, 8.0, 8.0]])


@pytest.mark.parametrize(
    "call",
    [
        lambda np: [f(2.5, axis=0) for f in (np.sum, np.prod, np.max, np.any, np.argmin, np.cumsum)],
        lambda np: [f(MATRIX, axis=()) for f in (np.sum, np.min, np.all, np.mean, np.std)],
        lambda np: [np.sum([]), np.prod([]), np.max([], initial=3), np.all([]), np.cumsum([]), np.mean([])],
        lambda np: [np.sum(range(5)), np.sum([[1, 2.5]], 1), np.max(3), np.mean([True, False]), np.max(1j)],
        lambda np: [np.sum(MATRIX, dtype=int), np.mean(MATRIX, dtype=int), np.cumsum(MATRIX, dtype=bool)],
        lambda np: [np.sum([10], initial=2.5), np.sum(MATRIX, where=False), np.min([6], initial=None)],
        lambda np: [np.var([1, 2], ddof=2), np.var([1, 1], ddof=3), np.std([1.0], ddof=1), np.var([1, 2], ddof=0.5)],
        lambda np: [f(MATRIX, 1, where=[[False], [True]]) for f in (np.mean, np.var, np.std)],
        lambda np: [f(MATRIX.astype("float16"), where=MATRIX > 1) for f in (np.sum, np.mean, np.var)],
        lambda np: np.std(MATRIX.astype("float32"), 1, mean=MATRIX.mean(1, keepdims=True)),
        lambda np: [f([1 + 1j, 1 + 3j, 1 + 2j, 1 + 0j]) for f in (np.max, np.min, np.argmax, np.argmin)],
        lambda np: [f([5, complex(1, NAN), NAN]) for f in (np.argmax, np.argmin)],
        lambda np: [f(MATRIX, 0, out=MATRIX[0].astype(int)) for f in (np.max, np.mean, np.any)],
        lambda np: np.cumsum(MATRIX, 1, out=MATRIX.astype("float32")),
        lambda np: [np.cumulative_sum(3), np.cumulative_prod([], include_initial=True)],
    ],
)
def test_edge_cases_match_numpy(call):
    assert_like_numpy(call)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("sum", lambda f: f(MATRIX, 2, initial=1)),
        ("sum", lambda f: f(MATRIX, where=[True, False])),
        ("sum", lambda f: f(MATRIX, where=MATRIX)),
        ("sum", lambda f: f(MATRIX, 0, out=np.zeros(2))),
        ("sum", lambda f: f(MATRIX, 0, out=[0, 0, 0])),
        ("mean", lambda f: f(2.0, 0)),
        ("max", lambda f: f([])),
        ("min", lambda f: f(MATRIX, where=MATRIX > 0)),
        ("argmax", lambda f: f([])),
        ("ptp", lambda f: f([True, False])),
        ("var", lambda f: f(MATRIX, ddof=1, correction=1)),
        ("cumsum", lambda f: f(MATRIX, 2)),
        ("cumulative_sum", lambda f: f(MATRIX)),
    ],
)
def test_errors_match_numpy(name, call):
    assert_raises_like_numpy(lambda np: call(getattr(np, name)), match=f"^{name}: ")


@pytest.mark.parametrize("f", [wnp.sum, wnp.prod, wnp.max, wnp.mean, wnp.cumsum])
def test_a_result_is_never_a_view(f):
    x = wnp.add(0, [[1.0, 2.0]])
    f(x, 0)[...] = 7
    assert x.tolist() == [[1, 2]]


@pytest.mark.parametrize("jacobian", [wg.jacfwd, wg.jacrev])
@pytest.mark.parametrize("f", [wnp.sum, wnp.prod, wnp.mean, wnp.var, wnp.std])
def test_an_excluded_element_gets_no_gradient(f, jacobian):
    x = wg.tensor(np.array([[1, INF, 3], [NAN, 2, 2]]))
    mask = np.array([[True, False, True], [False, False, False]])
    assert not jacobian(lambda x: f(x, 1, where=mask))(x).numpy()[:, ~mask].any()


def test_masked_std_has_gradient_zero_at_equal_elements():
    assert wg.grad(lambda x: wnp.std(x, where=x < 5))(wg.tensor([2.0, 2.0, 9.0])).tolist() == [0, 0, 0]


def test_methods_pass_their_options_on():
    x = wg.tensor([1.0, 3.0, 8.0])
    assert (x.sum(where=x < 5, initial=1).item(), x.var(where=x < 5, ddof=1).item()) == (5, 2)
    assert x.cumsum().tolist() == [1, 4, 12]
