"""Passing a tensor to NumPy, SciPy, PyTorch or `math` never drops a gradient silently."""

import cmath
import json
import logging
import math
import statistics
from math import exp, isnan

import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.signal
import scipy.sparse
import scipy.special
import scipy.stats

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.derivatives import numerical_gradient
from tests.support.heavy import torch
from tests.support.jit import eager_and_jit

POINT = np.array([0.3, 0.7, 1.1])


def by_backward(f):
    x = wg.Variable(POINT)
    f(x).backward()
    return x.grad


def by_tape(f):
    x = wg.asarray(POINT)
    with wg.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.gradient(y, x)


STYLES = {
    "backward": by_backward,
    "tape": by_tape,
    "grad": lambda f: wg.grad(f)(POINT),
    "forward mode": lambda f: wg.jacfwd(f)(POINT),
}


def assigned(x):
    out = np.zeros(3)
    out[1] = x[0]
    return out


def added_in_place(x):
    out = np.zeros(3)
    out += x
    return out


def written_by(write):
    return lambda x: (write(out := np.zeros(3), x), out)[1]


WITHOUT_DERIVATIVE = [
    assigned,
    added_in_place,
    written_by(np.copyto),
    written_by(lambda out, x: np.add.at(out, [0, 1, 1], x)),
    written_by(lambda out, x: np.nancumsum(x, None, None, out)),
    written_by(lambda out, x: out.fill(x[0])),
    np.asarray,
    np.from_dlpack,
    np.vectorize(math.sin),
    np.frompyfunc(math.sin, 1, 1),
    lambda x: [*map(math.sin, x)],
    lambda x: sum(map(math.sin, x)),
    lambda x: wg.linalg.vector_norm(POINT, ord=x[2]),
    lambda x: wg.var(POINT, correction=x[0]),
    lambda x: np.array([x[0], 1.0]),
    lambda x: np.float64(x[0]),
    lambda x: np.fromiter(x, float),
    lambda x: np.full(2, x[0]),
    np.emath.sqrt,
    lambda x: np.polynomial.Polynomial([1, 2])(x),
    lambda x: math.sin(x[0]),
    lambda x: exp(x[0] if len(x) else x[1]),
    lambda x: math.sqrt(float(len(x)) * x[0]),
    lambda x: cmath.exp(x[0]).real,
    lambda x: wg.arange(x[0], 2),
    math.fsum,
    statistics.fmean,
    scipy.special.j0,
    scipy.stats.norm.logpdf,
    scipy.integrate.simpson,
    scipy.interpolate.CubicSpline([0, 1, 2], [0, 1, 4]),
    lambda x: scipy.integrate.quad(math.sin, 0, x[0])[0],
    lambda x: scipy.linalg.expm(wg.linalg.outer(x, x)),
    lambda x: scipy.signal.lfilter([1, 2], [1], x),
    lambda x: scipy.sparse.eye_array(3).tocsr() @ x,
]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("leave", WITHOUT_DERIVATIVE)
def test_a_gradient_that_would_be_lost_raises(style, leave):
    with pytest.raises((TypeError, ValueError)) as caught:  # NumPy wraps the error of an item assignment
        STYLES[style](lambda x: (x * x).sum() + wg.sum(leave(x)))
    assert ".numpy()" in str(caught.value.__cause__ or caught.value)


def test_a_refused_write_leaves_the_array_alone():
    out = np.zeros(3)
    with pytest.raises(TypeError, match="in-place"):
        out += wg.Variable(POINT)
    assert_close(out, np.zeros(3))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["erf", "gammaln", "psi", "log_ndtr"])
def test_scipy_ufuncs_with_a_wengert_counterpart_are_differentiated(style, name):
    f = lambda x: getattr(scipy.special, name)(x).sum()
    assert_close(STYLES[style](f), numerical_gradient(f, POINT))


@pytest.mark.parametrize("style", ["backward", "tape", "grad"])
def test_a_result_without_derivative_may_be_read_and_compared(style):
    def f(x):
        roots = np.cbrt(x)
        assert_close(roots, np.cbrt(POINT))
        return wg.where(roots > 0.8, x, 0).sum() * np.allclose(x, x) + roots.detach().sum()

    assert_close(STYLES[style](f), [0, 1, 1])


@eager_and_jit
def test_the_math_module_drops_no_gradient_under_jit(wrap):
    w = wg.Variable(0.5)
    with pytest.raises(TypeError, match=r"\.item\(\)"):
        wrap(lambda: (w * math.sin(w)).backward())()


def test_reading_a_number_on_purpose(caplog):
    loss, number = wg.Variable(1.25) * 2, float
    found = [
        float(loss),
        number(loss),
        float(loss if loss > 0 else -loss),
        float(loss > 9 or loss),
        float(sum([loss / 2 for _ in range(2)])),
        *[float(x) for x in [loss]],
        sum(map(float, [loss])),
        *map(float, [loss]),
        *[x for x in map(float, [loss]) if x],
        float(max([loss], key=float)),
        json.loads(json.dumps(loss, default=float)),
        complex(loss).real,
    ]
    assert found == [2.5] * 12
    assert (int(loss), math.floor(loss), math.ceil(loss)) == (2, 2, 3)
    assert (math.isfinite(loss), isnan(loss), math.isclose(loss, 2.5, rel_tol=1e-3)) == (True, False, True)
    logging.getLogger().warning("%.2f", loss)
    assert (caplog.messages, "%g" % loss) == (["2.50"], "2.5")  # noqa: UP031
    np.testing.assert_array_equal(loss, 2.5)
    with wg.no_grad():
        assert math.sqrt(loss) == np.sqrt(np.asarray(loss, float)) == 2.5**0.5


def test_inside_grad_formatting_works_but_float_raises():
    assert wg.grad(lambda x: x * len("%.1f" % x))(2.0) == 3  # noqa: UP031
    with pytest.raises(TypeError, match="inside grad"):
        wg.grad(lambda x: x * float(x))(2.0)


@eager_and_jit
@pytest.mark.parametrize(
    "call",
    ["np.mean(n)", "np.std(n)", "np.median(n)", "np.sqrt(n)", "np.divide(n, 3)", "np.multiply(n, 0.1)", "np.add(n, x)",
     "np.dot(x, n)", "np.concatenate([n, x])", "np.where(n > 0, n, x)", "np.where(n > 0, 0.1, 0.2)",
     "np.take(x, n % 2)", "np.linalg.norm(n)", "np.fft.fft(n)", "np.percentile(n, 30)", "np.einsum('i,i', n, x)",
     "np.interp(n, [0, 2e8], [0.1, 0.7])", "np.linspace(n[0], n[1], 4)", "np.less(x * 0 + 1e8, n)"],
)  # fmt: skip
def test_numpy_functions_keep_numpys_precision(wrap, call):
    f = lambda n, x: eval(call, {"np": np, "n": n, "x": x})
    n, x = np.array([100_000_001, 100_000_004]), np.float32([0.5, 2])
    assert_same(wrap(f)(wg.asarray(n), wg.asarray(x)), f(n, x))


def test_an_operator_has_one_dtype_whichever_side_the_array_is_on():
    n, x = np.arange(1, 3), wg.ones(2)
    assert {y.dtype for y in (n * x, x * n, n / wg.asarray(n), wg.asarray(n) / n)} == {wg.float32}


@eager_and_jit
@pytest.mark.parametrize("name", ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"])
def test_signed_and_unsigned_integers_compare_exactly(wrap, name):
    unsigned, signed = [0, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1], [-(2**63), -1, 0, 2**53, 2**63 - 1]
    a, b = np.array(unsigned, np.uint64)[:, None], np.array(signed)
    for x, y in [(a, b), (b, a)]:
        expected = getattr(np, name)(x.astype(object), y.astype(object))
        assert wrap(getattr(wg, name))(x, y).tolist() == expected.tolist()
    for number in (*signed, 2**64, -(2**64)):
        expected = getattr(np, name)(a.astype(object), number)
        assert wrap(getattr(wg, name))(a, number).tolist() == expected.tolist()


@pytest.mark.heavy
class TestPyTorch:
    def test_bfloat16_shares_memory_both_ways(self):
        theirs = torch.tensor([1.5, -2], dtype=torch.bfloat16)
        ours = wg.from_dlpack(theirs)
        back = torch.from_dlpack(ours)
        ours[0] = 3
        assert (ours.dtype, back.dtype, theirs.tolist(), back.tolist()) == (wg.bfloat16, theirs.dtype, [3, -2], [3, -2])

    @pytest.mark.parametrize("convert", [wg.tensor, wg.asarray, wg.from_dlpack, wg.Variable, lambda x: wg.ones(()) * x])
    def test_a_pytorch_parameter_can_be_converted(self, convert):
        for dtype in (torch.float32, torch.bfloat16):
            weight = torch.nn.Parameter(torch.arange(4, dtype=dtype).reshape(2, 2).T)
            assert torch.from_dlpack(convert(weight)).tolist() == [[0, 2], [1, 3]]
            assert convert(weight.T).tolist() == [[0, 1], [2, 3]]

    def test_a_tensor_as_an_argument_of_a_compiled_function(self):
        x, f = torch.ones(2), wg.jit(lambda x: wg.ones(2) * x)
        assert [f(x).tolist(), f(x.add_(1)).tolist(), f(x * 3).tolist()] == [[1, 1], [2, 2], [6, 6]]

    def test_a_computed_tensor_of_either_library_keeps_its_history_or_raises(self):
        with pytest.raises(TypeError, match="detach"):
            torch.from_dlpack(wg.Variable([1.0]) * 2)
        with pytest.raises(BufferError, match="detach"):
            wg.asarray(torch.ones(1, requires_grad=True) * 2)


def test_converting_a_float_array_to_an_integer_tensor_saturates():
    assert wg.tensor(np.float32([3e9, -3e9, np.nan, 1.5]), wg.int32).tolist() == [2**31 - 1, -(2**31), 0, 1]
