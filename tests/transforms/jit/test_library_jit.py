"""A library function says which axes vary, and one trace then serves all sizes of those axes."""

import numpy as np

import wengert as wg
from wengert.core.sizes.numbers import is_symbolic
from wengert.transforms.jit.compiled import library_jit


def test_only_the_declared_axes_are_dynamic_and_only_after_the_first_shape():
    traced = []

    def project(scale, parts, weight):
        traced.append([not is_symbolic([size]) for x in (*parts, weight) for size in x.shape])
        return scale * (parts[0] + parts[1]) @ weight

    compiled = library_jit(project, "project", 0, {1: slice(-1)})
    for width in (3, 4):
        for rows in (5, 6, 5, 7, 20):
            x, weight = np.arange(rows * width, dtype=np.float32).reshape(rows, width), np.ones((width, 2), np.float32)
            np.testing.assert_allclose(compiled(2, [wg.asarray(x), wg.asarray(x)], weight).numpy(), 4 * x @ weight)
    assert traced == [[True] * 6, [False, True, False, True, True, True]] * 2
