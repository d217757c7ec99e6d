"""Rows for the functions that call a function of the user."""

from tests.support.numpy_rows import NUMERIC, NumPyRow

CUBE = [[(2, 3, 2)]]
PAIR = [[(2, 1), (2,)], [(), ()]]


def branching(x, y):
    return x * y if x > y else x - y


ROWS = [
    NumPyRow("apply_along_axis", lambda np, x: np.apply_along_axis(lambda v: v[:2, None] * v, 1, x), CUBE),
    NumPyRow("apply_along_axis loop", lambda np, x: np.apply_along_axis(lambda v: sum(v), 0, x), CUBE, NUMERIC[:3]),
    NumPyRow("apply_over_axes", lambda np, x: np.apply_over_axes(lambda x, axis: x.sum(axis), x, (0, -1)), CUBE),
    NumPyRow(
        "piecewise",
        lambda np, x: np.piecewise(x, [x > 0, x > 2], [lambda x: np.sqrt(x) * 3, 7, np.negative]),
        [[(3, 4)], [()], [(0, 2)]],
        NUMERIC,
    ),
    NumPyRow("vectorize", lambda np, x, y: np.vectorize(lambda a, b: (a * b, a - b))(x, y), PAIR, NUMERIC),
    NumPyRow("vectorize branch", lambda np, x, y: np.vectorize(branching)(x, y), PAIR, NUMERIC, has_fixed_size=False),
    NumPyRow(
        "vectorize signature",
        lambda np, x, y: np.vectorize(lambda a, b: a @ b, signature="(m,n),(n)->(m)")(x, y),
        [[(2, 3, 2), (2, 1, 2)]],
    ),
    NumPyRow("frompyfunc", lambda np, x, y: np.frompyfunc(lambda a, b: a * b, 2, 1)(x, y).astype(float), PAIR[:1]),
]
