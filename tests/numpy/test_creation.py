"""The creation functions, ranges and grids of `wengert.numpy` copy, share and raise where NumPy's do."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same


@pytest.mark.parametrize(
    "call",
    [
        lambda np, x: np.array(x),
        lambda np, x: np.array(x, copy=None, ndmin=3),
        lambda np, x: np.array(x, copy=False),
        lambda np, x: np.asarray(x[0]),
        lambda np, x: np.asarray(x[0, 0]),
        lambda np, x: np.asarray(x, np.float32),
        lambda np, x: np.asarray(x, copy=True),
        lambda np, x: np.ascontiguousarray(x),
        lambda np, x: np.ascontiguousarray(x.T),
        lambda np, x: np.asfortranarray(x),
        lambda np, x: np.require(x, requirements="CW"),
        lambda np, x: np.require(x[0], requirements=["OWNDATA"]),
        lambda np, x: np.copy(x),
        lambda np, x: np.copy(x[0, 0]),
        lambda np, x: np.astype(x, float),
        lambda np, x: np.astype(x, float, copy=False),
        lambda np, x: np.from_dlpack(x, copy=True),
        lambda np, x: np.full((2, 3), x),
        lambda np, x: np.full((), x[0, 0]),
        lambda np, x: np.zeros_like(x[0, 0]),
        lambda np, x: np.meshgrid(x[0], x[1])[0],
        lambda np, x: np.meshgrid(x[0], x[1], sparse=True, copy=False)[1],
        lambda np, x: np.r_[x],
        lambda np, x: np.c_[x[0]],
        lambda np, x: np.mgrid[:2, :2],
        lambda np, x: np.linspace(x, x, 1),
    ],
)
def test_a_write_to_the_result_reaches_the_argument_as_in_numpy(call):
    def run(np):
        x = np.arange(6.0).reshape(2, 3).copy()
        result = call(np, x)
        result[...] += 1
        return x, result

    assert_same(run(wnp), run(np))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda np: np.array([[1], [1, 2]]), "ragged"),
        (lambda np: np.array([1], copy=False), "copy=None"),
        (lambda np: np.asarray(np.ones(2), int, copy=False), "copy=None"),
        (lambda np: np.array([300], np.uint8), "300"),
        (lambda np: np.array([1j], float), "complex"),
        (lambda np: np.zeros(2, order="X"), "order"),
        (lambda np: np.zeros(-1), "negative"),
        (lambda np: np.zeros(2.0), "integer"),
        (lambda np: np.zeros(2, 3), "tuple"),
        (lambda np: np.full(2, [1, 2, 3]), "broadcast"),
        (lambda np: np.full(2, 300, np.uint8), "300"),
        (lambda np: np.asarray_chkfinite([1, np.inf]), "infinity"),
        (lambda np: np.require([1], requirements="CF"), "both"),
        (lambda np: np.require([1], requirements="X"), "requirements"),
        (lambda np: np.astype([1], float), "np.array"),
        (lambda np: np.fromiter(range(2), int, 3), "only 2"),
        (lambda np: np.fromiter([[1, 2]], float), "shape"),
        (lambda np: np.arange(), "stop"),
        (lambda np: np.arange(0, 1, 0), "zero"),
        (lambda np: np.linspace(0, 1, -1), "negative"),
        (lambda np: np.linspace(0, 1, 2.0), "integer"),
        (lambda np: np.linspace(0, 1, axis=1), "axis"),
        (lambda np: np.geomspace(0, 1), "zero"),
        (lambda np: np.meshgrid([1], indexing="yx"), "indexing"),
        (lambda np: np.r_[1, "0"], "first"),
        (lambda np: np.r_["0,x", 1], "three integers"),
        (lambda np: np.ix_([[1]]), "vector"),
        (lambda np: np.diag_indices_from(np.ones((2, 3))), "one size"),
        (lambda np: np.tril_indices_from(np.ones(2)), "matrix"),
    ],
)
def test_bad_input_raises_numpy_s_error(call, message):
    with pytest.raises((TypeError, ValueError, ArithmeticError, KeyError)) as expected:
        call(np)
    with pytest.raises(expected.type, match=message):
        call(wnp)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wnp.array(["a"]), "not strings"),
        (lambda: wnp.array([1, None]), "not objects"),
        (lambda: wnp.zeros(2, object), "not objects"),
        (lambda: wnp.arange(3, dtype="M8[D]"), "not dates"),
        (lambda: wnp.array(np.ma.masked_array([1])), "mask"),
        (lambda: wnp.r_["r", 1, 2], "matrix"),
    ],
)
def test_data_that_is_out_of_scope_raises_by_name(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(("f", "bad"), [(wnp.asarray_chkfinite, np.nan), (lambda x: wnp.geomspace(x, 2, 3), 0.0)])
def test_a_compiled_function_checks_the_values_of_each_call(f, bad):
    compiled = wg.jit(f)
    compiled(wnp.ones(2))
    with pytest.raises(ValueError, match=r"NaN|zero"):
        compiled(wnp.array([1.0, bad]))


def test_memory_is_shared_on_request():
    source, buffer = np.zeros(2), bytearray(2)
    wnp.asarray(source)[0] = 1
    wnp.asarray(source, copy=False)[1] = 2
    wnp.frombuffer(buffer, wnp.uint8)[0] = 3
    assert (source.tolist(), buffer[0]) == ([0, 2], 3)
    assert wnp.frombuffer(b"\0\1", ">u2").tolist() == [1]


def test_python_numbers_keep_their_precision_under_jit():
    def f(np, x, n):
        return (
            np.array([x, n]),
            np.full(n, x),
            np.arange(0, 1, x),
            np.linspace(0, x, n),
            np.r_[x, :n],
            np.mgrid[:n, 0:1:x],
        )

    compiled = wg.jit(lambda x, n: f(wnp, x, n))
    for x, n in [(0.1, 3), (0.3, 2)]:
        assert_same(compiled(x, n), f(np, x, n), epsilons=2)


def test_arange_is_differentiable_through_jit():
    assert wg.grad(wg.jit(lambda step: wnp.arange(0, 1, step).sum()))(wnp.float64(0.3)) == 6


def test_numpy_s_own_creation_functions_keep_the_gradient():
    assert wg.grad(lambda x: np.linspace(0, x, 3).sum() + np.copy(x) + np.full_like(x, x))(wnp.float64(2)) == 3.5
