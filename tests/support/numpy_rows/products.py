"""Rows for the products, and for calculus, polynomials and windows."""

import numpy
import pytest

from tests.support.numpy_rows import NUMERIC, USUAL, NumPyRow

WITHOUT_ROWS = ["einsum_path"]
ALL = (*USUAL, "complex128")
NUMBERS = (*NUMERIC, "complex128")
DOUBLES = ("float64", "complex128")
PAIR = [[(4,), (2,)], [(2,), (5,)], [(1,), (1,)]]
STEPS = numpy.arange(5) * 7.0  # Adding these to a row's arguments makes them increase.


def row(name, cases, *args, dtypes=ALL, tolerance=100, **kwargs):
    """Return a row that calls the function `name` on the arrays, followed by `args` and `kwargs`."""

    def call(np, *arrays):
        return getattr(np, name.split()[0])(*arrays, *args, **kwargs)

    return NumPyRow(name, call, cases, dtypes, tolerance=tolerance)


def einsum_row(subscripts, *shapes):
    return NumPyRow(f"einsum {subscripts}", lambda np, *xs: np.einsum(subscripts, *xs), [shapes], ALL)


def matvec(np, a, x):
    return np.matvec(a, x) if hasattr(np, "matvec") else (a @ x[..., None])[..., 0]  # NumPy 2.1 lacks it.


def vecmat(np, x, a):
    return np.vecmat(x, a) if hasattr(np, "vecmat") else (x.conj()[..., None, :] @ a)[..., 0, :]


def plane_cross(np, x, y):
    with pytest.warns(DeprecationWarning, match="[Vv]ectors"):
        return np.cross(x, y)


def polyfit_row(label, shape, **options):
    def call(np, x, y, w):
        return np.polyfit(x / 9 + STEPS / 7, y, 2, w=w + 4, **options)

    return NumPyRow(f"polyfit {label}", call, [[(5,), shape, (5,)]], ("float64", "int64"), tolerance=10_000)


ROWS = [
    row("dot", [[(2, 3), (2, 3, 2)], [(3,), (3,)], [(), (2,)], [(2, 0), (0, 2)]]),
    row("vdot", [[(2, 3), (3, 2)], [(), ()], [(0,), (0,)]]),
    row("inner", [[(2, 3), (2, 2, 3)], [(3,), (3,)], [(), (2, 3)]]),
    row("outer", [[(2, 2), (3,)], [(), (0,)]]),
    row("matmul", [[(2, 2, 3), (3, 2)], [(3,), (3,)], [(3,), (2, 3, 1)]]),
    row("matmul axes", [[(3, 2, 4), (3, 4, 5)]], axes=[(1, 0), (0, 2), (2, 0)]),
    row("matmul dtype", [[(2, 3), (3,)]], dtypes=USUAL, dtype="float64"),
    row("vecdot", [[(2, 3), (3,)], [(0,), (0,)]]),
    row("vecdot axis", [[(3, 2), (3, 1)]], axis=0, keepdims=True),
    row("vecdot axes", [[(3, 2), (2, 3)]], axes=[0, 1]),
    NumPyRow("matvec", matvec, [[(2, 3), (4, 3)], [(2, 2, 3), (3,)]], ALL),
    NumPyRow("vecmat", vecmat, [[(4, 3), (3, 2)], [(3,), (2, 3, 2)]], ALL),
    row("tensordot", [[(2, 3, 2), (3, 2, 2)], [(2, 2), (2, 2)]]),
    row("tensordot pairs", [[(2, 3, 4), (3, 2)]], ([0, -2], [1, 0])),
    einsum_row("ij,jk,k", (2, 3), (3, 2), (2,)),
    einsum_row("...ii->...", (2, 3, 3)),
    einsum_row("iji->ji", (2, 3, 2)),
    einsum_row("ijii->ij", (2, 3, 2, 2)),
    NumPyRow("einsum sublists", lambda np, x, y: np.einsum(x, [..., 30], y, [30, 1], [1, ...]), [[(2, 3), (3, 4)]]),
    NumPyRow("einsum implicit sublist", lambda np, x: np.einsum(x, [27, 3]), [[(2, 3)]]),
    row("kron", [[(2, 3), (2,)], [(), (2,)], [(), ()], [(0, 2), (1, 2, 2)]]),
    row("cross", [[(2, 3), (3,)]], dtypes=NUMBERS),
    row("cross axes", [[(3, 2), (2, 3)]], 0, 1, 0, dtypes=NUMBERS),
    NumPyRow("cross plane", plane_cross, [[(4, 2), (3,)], [(2,), (2,)]], NUMERIC),
    row("diff", [[(2, 4)], [(1,)], [(0,)]], 2),
    row("diff edges", [[(2, 3)]], axis=0, prepend=0, append=[[1, 2, 3]]),
    row("ediff1d", [[(2, 2), (2,), ()], [(0,), (), (1, 1)], [(1,)]], dtypes=NUMBERS),
    row("gradient", [[(3, 4)], [(2,)]], dtypes=NUMBERS),
    row("gradient step", [[(3, 4)]], 0.5, axis=-1, edge_order=2, dtypes=NUMBERS),
    NumPyRow("gradient positions", lambda np, f, x: np.gradient(f, x + STEPS, 2), [[(5, 2), (5,)]], NUMERIC),
    NumPyRow("gradient edges", lambda np, f, x: np.gradient(f, x + STEPS, edge_order=2), [[(5,), (5,)]], NUMERIC),
    row("trapezoid", [[(2, 4)], [(1,)], [(0,)]], dx=0.5),
    row("trapezoid positions", [[(4, 2), (4,)], [(4, 2), (4, 2)]], axis=0, dtypes=NUMBERS),
    row("interp", [[(2, 3)], [()], [(0,)]], [-2, 0, 1], [1, 5, 2], -1, 7, dtypes=USUAL),
    NumPyRow("interp complex", lambda np, x, xp, y: np.interp(x * 5, xp + STEPS, y * 1j), [[(4,), (5,), (5,)]]),
    row("interp period", [[(4,), (3,), (3,)]], period=-2.5, dtypes=("float64", "float32")),
    *[row(f"{name} {mode}", PAIR, mode) for name in ("convolve", "correlate") for mode in ("full", "same", "valid")],
    row("poly", [[(3,)], [(0,)], [(3, 3)]], dtypes=NUMBERS, tolerance=1000),
    NumPyRow("poly conjugates", lambda np, x: np.poly([x + 1j, 2, x - 1j]), [[()]], ("float64",)),
    row("polyval", [[(3,), (2, 2)], [(3, 2), ()], [(0,), (2,)]]),
    row("polyadd", [*PAIR, [(), (2,)]]),
    row("polysub", PAIR, dtypes=NUMBERS),
    row("polymul", [*PAIR, [(), (2,)]]),
    NumPyRow("polydiv", lambda np, u, v: np.polydiv(u, v), [[(5,), (3,)], *PAIR], (*DOUBLES, "int64"), (1, 3)),
    row("polyder", [[(4,)], [(1,)]], 2),
    row("polyint", [[(3,)], [(0,)]], 2),
    NumPyRow("polyint constants", lambda np, p, k: np.polyint(p, 2, k), [[(3,), (2,)], [(3,), ()]], NUMBERS),
    NumPyRow("roots", lambda np, p: np.roots(p), [[(4,)], [(2,)], [(1,)]], NUMBERS, (1, 3), tolerance=1000),
    polyfit_row("plain", (5,)),
    polyfit_row("full", (5, 2), full=True),
    polyfit_row("cov", (5, 2), cov=True),
    polyfit_row("unscaled", (5,), cov="unscaled", rcond=1e-10),
    *[
        NumPyRow(name, lambda np, name=name: [getattr(np, name)(n) for n in (-1, 0, 1, 2, 5, 6.0)], [[]], ("float64",))
        for name in ("bartlett", "blackman", "hamming", "hanning")
    ],
    NumPyRow("kaiser", lambda np, beta: [np.kaiser(n, beta) for n in (0, 1, 5)], [[()]], ("float64", "int64")),
]
