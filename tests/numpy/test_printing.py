"""`wengert.numpy` formats arrays as NumPy does, and says that tensors do not trap floating-point errors."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp


@pytest.mark.parametrize(
    "text",
    [
        lambda np, x: np.array_repr(x, precision=2),
        lambda np, x: np.array_str(x, 10, suppress_small=True),
        lambda np, x: np.array2string(x, separator=",", formatter={"float_kind": "{:.1f}".format}),
        lambda np, x: np.array2string(x, threshold=1, edgeitems=1, sign="+"),
        lambda np, x: np.format_float_positional(np.float32(x[1])),
        lambda np, x: np.format_float_scientific(x[1], 3, exp_digits=1),
        lambda np, x: str(x),
    ],
)
def test_text_is_numpy_s(text):
    with wnp.printoptions(precision=3):
        assert text(wnp, wnp.arange(4) / 3) == text(np, wnp.arange(4) / 3) == text(np, np.arange(4) / 3)


def test_formatting_works_under_transforms():
    texts = []

    def f(x):
        texts.append(wnp.array_str(x))
        return x.sum()

    wg.grad(f)(wnp.ones(2))
    wg.jit(f)(wnp.ones(2))
    assert texts[0] == "[1. 1.]"
    assert "inside jit" in texts[1]


def test_error_settings_are_numpy_s_and_trapping_warns():
    with wnp.errstate(divide="ignore"):
        assert wnp.seterr(over="ignore")["divide"] == np.geterr()["over"] == "ignore"
        with pytest.warns(RuntimeWarning, match="only to NumPy's own arrays"):
            wnp.seterr(all="raise")
        assert 1 / wnp.zeros(1) == np.inf
