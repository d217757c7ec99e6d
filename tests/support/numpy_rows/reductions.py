"""Rows for the reductions and the running totals."""

from tests.support.numpy_rows import NUMERIC, USUAL, NumPyRow

CUBE = [[(2, 3, 4)]]
ANY_SHAPE = [[(2, 3)], [()]]
WITH_EMPTY = [*ANY_SHAPE, [(0, 3)]]
WITH_COMPLEX = (*USUAL, "complex128")
MASK = [True, False, True, True]


def rows(names, label="", cases=CUBE, dtypes=USUAL, **options):
    for name in names.split():
        call = lambda np, x, name=name: getattr(np, name)(x, **options)
        yield NumPyRow(f"{name} {label}".strip(), call, cases, dtypes)


def into_out(np, x):
    out = x[0].astype("int32")
    assert np.sum(x, 0, None, out) is out
    return out


ROWS = [
    *rows("sum prod any all mean var std cumsum cumprod", "", WITH_EMPTY, (*WITH_COMPLEX, "uint8")),
    *rows("max min amax amin argmax argmin", "", ANY_SHAPE, WITH_COMPLEX),
    *rows("ptp", "", ANY_SHAPE, (*NUMERIC, "complex128")),
    *rows("sum prod any all mean var std max min", "axes", dtypes=WITH_COMPLEX, axis=(2, 0), keepdims=True),
    *rows("argmax argmin", "axis", dtypes=WITH_COMPLEX, axis=-2, keepdims=True),
    *rows("cumsum cumprod", "axis", axis=1),
    *rows("cumulative_sum cumulative_prod", "", [[(2, 3)], [(2, 0)]], axis=1, include_initial=True),
    *rows("sum prod max min", "initial where", dtypes=WITH_COMPLEX, axis=(0, 2), initial=1, where=MASK),
    *rows("any all mean", "where", dtypes=WITH_COMPLEX, axis=2, where=MASK),
    *rows("var std", "where", dtypes=WITH_COMPLEX, axis=(0, 2), where=MASK, correction=1),
    *rows("sum prod mean var std cumsum", "dtype", dtypes=("float32", "int8", "bool"), axis=1, dtype="float64"),
    *rows("sum prod mean var cumsum cumprod", "integer dtype", dtypes=("int64", "bool"), axis=1, dtype="int8"),
    NumPyRow("var mean", lambda np, x, m: np.var(x, 1, mean=m, ddof=1), [[(2, 3), (2, 1)]], NUMERIC),
    NumPyRow("max traced initial", lambda np, x, y: np.max(x, 1, initial=y, where=x < 1), [[(4, 3), ()]]),
    NumPyRow("sum out", into_out, CUBE, ("int64", "int8")),
]
