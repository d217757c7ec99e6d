"""Rows for `numpy.linalg` and `numpy.fft`."""

import math
from operator import attrgetter

import numpy

import wengert.numpy
from tests.support.numpy_rows import NumPyRow

DTYPES = ("float64", "float32", "int8", "complex128")
REAL = DTYPES[:3]
SQUARE = [[(3, 3)], [(2, 2, 2)], [(0, 0)]]
OBLONG = [[(3, 2)], [(2, 2, 3)]]
SIGNAL = [[(2, 5)], [(4,)]]
IMAGE = [[(2, 3, 4)]]


def row(name, cases, *args, dtypes=DTYPES, prepare=lambda x: x, finish=lambda x: x, **kwargs):
    """Return a row that calls `name` on the arrays, the first after `prepare`, followed by `args` and `kwargs`."""

    def call(np, first, *others):
        return finish(attrgetter(name.split()[0])(np)(prepare(first), *others, *args, **kwargs))

    return NumPyRow(name, call, cases, dtypes, tolerance=1000)


def dominant(a):
    """Return `a` with a large diagonal, which makes it invertible, and makes either triangle positive definite."""
    np = numpy if isinstance(a, numpy.ndarray) else wengert.numpy  # NumPy itself would pin a symbolic size.
    return a + np.diag(12 + 9 * np.arange(a.shape[-1])).astype(a.dtype)


def without_phases(factors):
    return [abs(x) for x in factors]


def square_of_four(a):
    return dominant(a).reshape(2, 2, 4)


ROWS = [
    row("linalg.solve", [[(3, 3), (3,)], [(2, 3, 3), (3, 2)], [(0, 0), (0,)], [(2, 2), (2, 0)]], prepare=dominant),
    row("linalg.inv", SQUARE, prepare=dominant),
    row("linalg.tensorsolve", [[(4, 4), (2, 2)]], prepare=square_of_four),
    row("linalg.tensorsolve axes", [[(4, 4), (4,)]], axes=(1, 0), prepare=square_of_four),
    row("linalg.tensorinv", [[(4, 4)]], prepare=square_of_four),
    row("linalg.pinv", OBLONG),
    row("linalg.pinv empty", [[(0, 2)]], dtypes=REAL[:2]),
    row("linalg.pinv hermitian", SQUARE[:2], hermitian=True, rtol=1e-9, prepare=dominant),
    row("linalg.lstsq", [[(4, 2), (4,)], [(4, 2), (4, 3)], [(2, 3), (2,)], [(0, 2), (0,)], [(2, 0), (2,)]]),
    row("linalg.det", SQUARE),
    row("linalg.slogdet", SQUARE, prepare=dominant),
    *[row(f"linalg.matrix_power {n}", SQUARE, n) for n in (0, 2)],
    row("linalg.matrix_power negative", SQUARE, -3, prepare=dominant),
    row("linalg.cholesky", SQUARE, prepare=dominant),
    row("linalg.cholesky upper", SQUARE, upper=True, prepare=dominant),
    *[row(f"linalg.qr {mode}", OBLONG[::-1], mode) for mode in ("reduced", "complete", "r")],
    row("linalg.eigh", SQUARE),
    row("linalg.eigh upper", SQUARE, "u", prepare=dominant, finish=without_phases),
    row("linalg.eigvalsh", SQUARE, "U"),
    row("linalg.eig", SQUARE, prepare=dominant),
    row("linalg.eigvals", SQUARE, prepare=dominant),
    row("linalg.eigvals complex", [[(2, 2)]], prepare=lambda a: a + numpy.array([[0, 9], [-9, 0]], a.dtype)),
    row("linalg.svd", OBLONG, False, dtypes=REAL),
    row("linalg.svd complex", SQUARE, dtypes=DTYPES[3:], finish=without_phases),
    row("linalg.svd hermitian", SQUARE[:2], hermitian=True, dtypes=("float64", "float32", "complex128")),
    row("linalg.svd values", SQUARE, compute_uv=False, hermitian=True),
    row("linalg.svdvals", OBLONG),
    row("linalg.norm", [[(2, 3, 2)], [()], [(0,)]], keepdims=True),
    *[row(f"linalg.norm vector {order}", OBLONG, order, -1) for order in (0, 1, 3, -math.inf)],
    *[row(f"linalg.norm matrix {order}", OBLONG, order, (1, 0), True) for order in ("f", "nuc", -1, 2, math.inf)],
    row("linalg.vector_norm", IMAGE, axis=(0, 2), ord=1),
    row("linalg.matrix_norm", OBLONG),
    *[row(f"linalg.cond {order}", SQUARE[:2], order, prepare=dominant) for order in (None, -2, 1, "fro")],
    row("linalg.matrix_rank", OBLONG),
    row("linalg.matrix_rank tol", OBLONG[1:], [1.5, 2.5]),
    row("linalg.matrix_rank rtol", SQUARE[:2], hermitian=True, rtol=0.45),
    NumPyRow("linalg.multi_dot", lambda np, *xs: np.linalg.multi_dot(xs), [[(2,), (2, 3), (3, 1), (1, 4)], [(2,)] * 2]),
    row("linalg.matmul", [[(2, 3), (3,)]]),
    row("linalg.vecdot", [[(3, 2), (3, 1)]], axis=0),
    row("linalg.tensordot", [[(2, 3), (3, 2)]], axes=1),
    row("linalg.outer", [[(2,), (3,)]]),
    row("linalg.cross", [[(3, 2), (3, 1)]], axis=0),
    row("linalg.diagonal", OBLONG, offset=1),
    row("linalg.trace", OBLONG, offset=-1),
    row("linalg.matrix_transpose", OBLONG),
    *[row(f"fft.{name}", SIGNAL) for name in ("fft", "ifft", "irfft", "hfft", "fftshift", "ifftshift")],
    *[row(f"fft.{name}", SIGNAL, 3, 0, "ortho", dtypes=REAL) for name in ("rfft", "ihfft")],
    *[row(f"fft.{name}", IMAGE) for name in ("fft2", "ifft2", "irfft2")],
    *[row(f"fft.{name}", IMAGE, (3, -1), (2, 0), "forward") for name in ("fftn", "ifftn", "irfftn")],
    row("fft.fftn repeated", IMAGE, (2, 5), (1, 1)),
    row("fft.rfft2", IMAGE, dtypes=REAL),
    row("fft.rfftn", IMAGE, (3, 2, 5), (0, 2, 1), dtypes=REAL),
    NumPyRow("fft.fftfreq", lambda np, d: [np.fft.fftfreq(n, d) for n in (1, 4, 5)], [[()]], REAL, (1, 3), 1),
    NumPyRow("fft.rfftfreq", lambda np, d: [np.fft.rfftfreq(n, d) for n in (1, 4, 5)], [[()]], REAL, (1, 3), 1),
]
