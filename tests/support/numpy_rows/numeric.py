"""Rows for the elementwise functions that are not ufuncs, and for the comparisons of whole arrays."""

from tests.support.numpy_rows import NUMERIC, USUAL, NumPyRow
from tests.support.numpy_rows.elementwise import BINARY, UNARY, ufunc_rows

WITH_COMPLEX = (*USUAL, "complex128")

ROWS = [
    *ufunc_rows("round around real imag angle iscomplex isreal nan_to_num", UNARY, WITH_COMPLEX),
    *ufunc_rows("sinc", UNARY, WITH_COMPLEX),
    *ufunc_rows("fix i0 real_if_close", UNARY),
    *ufunc_rows("isclose allclose array_equal array_equiv", [[(3,), (3,)], *BINARY], WITH_COMPLEX),
    NumPyRow("clip", lambda np, x, y: np.clip(x, y, 2), BINARY),
    NumPyRow("clip by keyword", lambda np, x: [np.clip(x, min=0.5), np.clip(x, None, 1)], UNARY),
    NumPyRow("round to decimals", lambda np, x: [np.round(x, 1), np.round(x, -1)], UNARY, NUMERIC, (-99, 99)),
    NumPyRow("angle in degrees", lambda np, z: np.angle(z, deg=True), UNARY, ("complex128", "complex64")),
    NumPyRow("unwrap", lambda np, x: np.unwrap(x), [[(2, 4)], [(1,)], [(0,)]], NUMERIC, (-9, 9)),
    NumPyRow("unwrap with a period", lambda np, x: np.unwrap(x, 3, 0, period=4), [[(5, 2)]], NUMERIC, (-9, 9)),
    NumPyRow("isposinf", lambda np, x: np.isposinf(x / np.trunc(x)), UNARY),
    NumPyRow("isneginf", lambda np, x: np.isneginf(x / np.trunc(x)), UNARY),
    NumPyRow(
        "nan_to_num with replacements",
        lambda np, x: np.nan_to_num(np.sqrt(x + 2) / np.trunc(x), nan=1, posinf=2, neginf=3),
        [[(9,)]],
        is_smooth=False,
    ),
    NumPyRow("isclose with tolerances", lambda np, x, y: np.isclose(x, y, 0.4, [0.1, 0.9, 2.1]), BINARY),
    NumPyRow("packbits", lambda np, x: np.packbits(x), [[(3, 5)], [()], [(0,)]], ("int64", "bool")),
    NumPyRow("packbits along an axis", lambda np, x: np.packbits(x, 0, "little"), [[(11, 2)], [(8, 0)]], ("bool",)),
    NumPyRow("unpackbits", lambda np, x: np.unpackbits(x), UNARY, ("uint8",), (0, 256)),
    NumPyRow(
        "unpackbits with a count",
        lambda np, x: [np.unpackbits(x, 0, count, "little") for count in (3, -3, 19)],
        UNARY[:1],
        ("uint8",),
        (0, 256),
    ),
]
