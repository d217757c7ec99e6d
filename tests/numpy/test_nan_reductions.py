"""The edge cases, errors and gradients of the reductions that skip NaN."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy

NAN, INF = np.nan, np.inf
HOLES = np.array([[1, NAN, 3, 0], [NAN, NAN, NAN, NAN], [NAN, 2, NAN, NAN]])
DIFFERENTIABLE = ["nansum", "nanprod", "nanmax", "nanmin", "nanmean", "nanvar", "nanstd", "nancumsum", "nancumprod"]


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "nanmedian"])
def test_slices_without_numbers_match_numpy(name):
    assert_like_numpy(lambda np: [getattr(np, name)(HOLES, 1), getattr(np, name)(NAN)])


@pytest.mark.parametrize(
    "call",
    [
        lambda np: [np.nanmax([NAN, -INF]), np.nanmin([1, NAN, INF]), np.nansum([INF, NAN]), np.nanmean([])],
        lambda np: [np.nanmax(HOLES, 1, initial=start, where=HOLES != 3) for start in (NAN, 1.5)],
        lambda np: [np.nanvar(HOLES, 1, ddof=3), np.nanvar([1, 2], ddof=2), np.nanstd(HOLES, 1, correction=1)],
        lambda np: np.nanvar(HOLES.astype("float32"), 1, mean=HOLES[:, :1] * 2),
        lambda np: [np.nanmean(HOLES, dtype="float32"), np.nansum(HOLES, dtype=int), np.nanmean([1, 2], dtype=int)],
        lambda np: [np.nanargmax(HOLES, keepdims=True), np.nanargmin(HOLES[:0], 1), np.nanargmax(2.0, 0)],
    ],
)
def test_edge_cases_match_numpy(call):
    assert_like_numpy(call)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("nanargmax", lambda f: f(HOLES, 1)),
        ("nanargmin", lambda f: f([])),
        ("nanmax", lambda f: f([])),
        ("nanmin", lambda f: f(HOLES, where=HOLES > 0)),
        ("nanmean", lambda f: f(HOLES, dtype=int)),
        ("nanstd", lambda f: f(HOLES, 1, out=np.zeros(3, int))),
        ("nansum", lambda f: f(HOLES, 2)),
    ],
)
def test_errors_match_numpy(name, call):
    assert_raises_like_numpy(lambda np: call(getattr(np, name)), match=f"^{name}: ")


def test_compiled_code_raises_for_a_slice_without_numbers():
    compiled = wg.jit(wnp.nanargmax)
    assert compiled(HOLES[0]) == 2
    with pytest.raises(ValueError, match="no element other than NaN"):
        compiled(HOLES[1])


@pytest.mark.parametrize("jacobian", [wg.jacfwd, wg.jacrev])
@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "nanmedian", "nanquantile"])
def test_nan_gets_a_gradient_of_zero(name, jacobian):
    args = [0.3] if name == "nanquantile" else []
    derivatives = jacobian(lambda x: getattr(wnp, name)(x, *args, axis=1))(HOLES).numpy()
    assert np.isfinite(derivatives).all()
    assert not derivatives[..., np.isnan(HOLES)].any()
