"""The product that skips rows, against NumPy's product of the rows that are selected."""

import numpy as np
import pytest

import wengert as wg
from tests.support.heavy import heavy_case
from wengert.arrays.masked_matmul import masked_matmul

WIDTH = 128


@pytest.mark.parametrize(
    ("dynamic", "shapes"),
    [
        (False, [(32,)]),
        heavy_case(False, [(7, 59)]),
        heavy_case(True, [(40,), (2,), (3,), (4,), (500,)]),
        heavy_case(True, [(7, 59), (2, 2), (3, 64), (31, 19)]),
    ],
)
def test_values_and_gradients_for_any_number_of_selected_rows(dynamic, shapes):
    rng, traces = np.random.default_rng(0), []
    weight = rng.normal(size=(WIDTH, WIDTH + 3))
    variable = wg.Variable(weight)

    @wg.jit(dynamic=dynamic)
    def run(x, mask, g):
        traces.append(1)
        y, pullback = wg.vjp(lambda x, weight: masked_matmul(x, weight, mask), x, variable)
        return y, *pullback(g)

    for shape in shapes:
        rows = int(np.prod(shape))
        for count in {min(n, rows) for n in (0, 1, 2, rows // 2, rows // 2 + 1, rows - 1, rows)}:
            mask = (rng.permutation(rows) < count).reshape(*shape, 1)
            x, g = (rng.normal(size=(*shape, width)) * mask for width in weight.shape)
            with wg.no_grad():
                results = run(np.where(mask, x, np.nan), mask, np.where(mask, g, np.nan))
            expected = x @ weight, g @ weight.T, x.reshape(rows, -1).T @ g.reshape(rows, -1)
            for ours, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(ours.numpy(), wanted, atol=1e-10)
    assert len(traces) == 1
    assert "repeat" in run.explain()
