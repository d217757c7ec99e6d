"""The methods that a tensor shares with NumPy's arrays and with PyTorch's tensors."""

import numpy as np
import pytest
import scipy.special

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_close, assert_same
from tests.support.inputs import normal

READS = """
    x.copy(); x.ravel(); x.ravel("F"); x.flatten("F"); x.reshape(4, 3, order="F"); x.flat[5]; x.transpose();
    x.transpose(1, 0); x[None].transpose((2, 0, 1)); x[None].swapaxes(0, -1); x.dot(x.T); x.clip(0, 1); x.clip(max=0);
    x.cumsum(); x.cumprod(1); x.round(1); x.diagonal(1); x.trace(); x.repeat(2, 0); x.take([0, 5]); x.argsort(0);
    x.compress([True, False, True], 0); (x > 0).nonzero(); (x > 0).astype(int).choose([x, -x]); x.conjugate();
    x[0].cumsum().clip(0).searchsorted(9); x.std(ddof=1); x.var(0, ddof=2); x.mean(0, "float32"); x.sum(1, "float32");
    x.sum(where=x > 0); x.max(initial=9); x.astype("float64", copy=False); x.itemsize; x.nbytes
"""
WRITES = """
    x.fill(2); x.sort(0); x.put([0, 7], [1, 2]); x.ravel()[3] = 7; x.flat[::5] = 0; x.flat = 1; x.swapaxes(0, 1)[0] = 9
"""


@pytest.mark.parametrize("convert", [wg.asarray, wnp.asarray])
@pytest.mark.parametrize("code", [code.strip() for code in READS.split(";")])
def test_a_method_gives_what_numpys_gives(code, convert):
    x = normal(3, 4).astype(np.float64)
    assert_same(eval(code, {"x": convert(x)}), eval(code, {"x": x}))


@pytest.mark.parametrize("code", WRITES.strip().split("; "))
def test_a_method_writes_what_numpys_writes(code):
    array = normal(3, 4)
    tensor = wg.asarray(array)
    exec(code, {"x": array})
    exec(code, {"x": tensor})
    assert_same(tensor, array)


def test_the_methods_of_a_plain_tensor_keep_its_rules():
    counts = wg.arange(3)
    results = [counts.cumsum() / 2, counts.clip(0, 0.5), wg.ones(3).dot(counts), counts.exp(), counts.std(ddof=1)]
    assert {x.dtype for x in results} == {wg.float32}


def test_a_copy_is_independent_and_differentiable():
    x = wg.Variable([1.0, 2.0])
    y = x.copy()
    y[0] = 5
    y.sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, 2], [0, 1])


@pytest.mark.parametrize(("shape", "axes"), [((2, 3), (0, 1)), ((2, 3), (-2, -1)), ((2, 3, 4), (1, 2))])
def test_pytorchs_transpose_is_not_taken_for_numpys(shape, axes):
    with pytest.raises(ValueError, match="swapaxes"):
        wg.ones(shape).transpose(*axes)


def test_both_names_of_the_correction_are_refused_together():
    with pytest.raises(ValueError, match="only one"):
        wg.ones(3).var(correction=1, ddof=1)


UNARY = {
    **{
        name: getattr(np, name)
        for name in ["abs", "sign", "square", "sqrt", "reciprocal", "floor", "ceil", "trunc", "exp", "expm1", "log"]
    },
    **{
        name: getattr(np, name)
        for name in ["log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"]
    },
    **{name: getattr(np, name) for name in ["asinh", "atanh", "isfinite", "isinf", "isnan"]},
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": scipy.special.expit,
    "erf": scipy.special.erf,
}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.pow}
BINARY |= {"maximum": np.maximum, "minimum": np.minimum}


def test_the_elementwise_methods():
    x, y = np.array([0.2, 0.7]), np.array([0.5, 0.4])
    for name, reference in UNARY.items():
        assert_same(getattr(wg.asarray(x), name)(), reference(x))
    for name, reference in BINARY.items():
        assert_same(getattr(wg.asarray(x), name)(y), reference(x, y))
    assert_close(wg.asarray(1 + x).acosh(), np.acosh(1 + x))
