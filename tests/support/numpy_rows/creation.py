"""Rows for the functions that create arrays, ranges and grids."""

import array
import collections
import fractions

import numpy

from tests.support.numpy_rows import NUMERIC, USUAL, NumPyRow

ANY = [[(2, 3)], [()], [(0, 3)]]
ENDS = [[(2,), (3, 1)], [(), ()]]
NONE = [[]]
ONCE = ("float64",)
WITH_COMPLEX = (*NUMERIC, "complex128")
WITHOUT_ROWS = [
    *("finfo", "can_cast", "result_type", "promote_types", "issubdtype", "isdtype", "min_scalar_type", "isscalar"),
    *("iterable", "iscomplexobj", "isrealobj", "array_repr", "array_str", "array2string", "errstate", "seterr"),
    *("format_float_positional", "format_float_scientific"),
]


def constant(name, call):
    return NumPyRow(name, call, NONE, ONCE)


def exact(name, call):
    return NumPyRow(name, call, NONE, ONCE, tolerance=0)


UNARY = "array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite require copy zeros_like ones_like"
ROWS = [
    *[NumPyRow(name, lambda np, x, name=name: getattr(np, name)(x), ANY) for name in UNARY.split()],
    NumPyRow("array nested", lambda np, x: np.array([[x[0], 1], (2.5, x[1] * x[0])], ndmin=3), [[(2,)]], NUMERIC),
    NumPyRow("array dtype", lambda np, x: np.array([x, x], complex), ANY),
    NumPyRow("array deque", lambda np, x, y: np.array(collections.deque([x, y])), [[(2,), (2,)]]),
    constant("array numbers", lambda np: [np.array(x) for x in (1, [], [True, 2], [1j], range(2), [2**63], [[], []])]),
    constant("array parsed", lambda np: np.array(["1.5", None, fractions.Fraction(1, 3)], float)),
    constant("array buffer", lambda np: [np.array(array.array("h", [1, 2])), np.array(bytearray(b"ab"))]),
    NumPyRow("astype", lambda np, x: np.astype(x, np.complex128), ANY),
    NumPyRow("float64", lambda np, x: np.float64(x), ANY),
    constant("empty", lambda np: np.empty((2, 0), np.int8)),
    NumPyRow("empty_like", lambda np, x: np.empty_like(x, shape=(0, 2)), ANY),
    constant("zeros", lambda np: [np.zeros(2), np.zeros((), int), np.zeros(np.array([1, 2]), "f4", "F")]),
    constant("ones", lambda np: [np.ones(2), np.ones([2, 1], bool), np.ones(1, complex)]),
    NumPyRow("full", lambda np, x: np.full((2, 3), x), [[(3,)], [()], [(1, 2, 1)]]),
    constant("full number", lambda np: [np.full(2, 7), np.full(2, 0.1), np.full(2, 2.7, int), np.full(1, True)]),
    NumPyRow("full_like", lambda np, x, y: np.full_like(x, y), [[(2, 3), (3,)]]),
    constant("full_like list", lambda np: [np.full_like([1, 2], 0.5), np.full_like([1, 2], 0.1, float, shape=3)]),
    constant("eye", lambda np: [np.eye(2), np.eye(2, 3, 1, int), np.eye(3, k=-5), np.eye(0)]),
    constant("identity", lambda np: [np.identity(2), np.identity(1, bool)]),
    NumPyRow("fromfunction", lambda np, x: np.fromfunction(lambda i, j, a: i * a + j, (2, 3), a=x), [[()]]),
    NumPyRow("fromiter", lambda np, x: np.fromiter((y * y for y in x), float, 2), [[(3,)]], NUMERIC),
    constant("fromiter pairs", lambda np: np.fromiter(zip(range(3), range(3), strict=True), np.dtype((int, 2)))),
    constant("frombuffer", lambda np: np.frombuffer(b"\1\2\3\4\5", np.uint8, 3, 1)),
    constant("fromstring", lambda np: [np.fromstring("1, 2.5", sep=","), np.fromstring("1 2 3", int, 2, sep=" ")]),
    constant("from_dlpack", lambda np: np.from_dlpack(numpy.arange(3))),
    exact("arange", lambda np: [np.arange(3), np.arange(1, 2, 0.1), np.arange(5, 0, -2), np.arange(stop=0)]),
    exact("arange dtype", lambda np: [np.arange(-3, 3, 0.5, int), np.arange(0.1, 9, 0.7, np.float32)]),
    exact("arange scalars", lambda np: [np.arange(np.int8(3)), np.arange(np.float32(0.1), np.float32(3), step=0.3)]),
    NumPyRow(
        "arange ends", lambda np, x, y: np.arange(x, x + 3.5 * y, y), [[(), ()]], ONCE, (1, 2), has_fixed_size=False
    ),
    NumPyRow("linspace", lambda np, x, y: np.linspace(x, y, 4, axis=-1), ENDS, (*WITH_COMPLEX, "bool")),
    NumPyRow("linspace step", lambda np, x: np.linspace(x, 5, 3, False, True), ANY, NUMERIC),
    NumPyRow("linspace short", lambda np, x: [np.linspace(x, 5, n) for n in (0, 1, 2)], ANY, NUMERIC),
    exact("linspace rounding", lambda np: [np.linspace(0.1, 7.3), np.linspace(-5, 5, 7, dtype=int)]),
    exact("linspace subnormal", lambda np: np.linspace(0, 2e-323, 10)),
    NumPyRow("logspace", lambda np, x, y: np.logspace(x, y, 3, False, 2, axis=1 - (not x.ndim)), ENDS, NUMERIC),
    NumPyRow("logspace bases", lambda np, x: np.logspace(1, 2, 3, base=x, axis=-1), ANY, NUMERIC, (1, 3)),
    NumPyRow("geomspace", lambda np, x, y: np.geomspace(-x, -y, 4, axis=-1), ENDS, WITH_COMPLEX, (1, 3)),
    constant("geomspace options", lambda np: [np.geomspace(1, 256, 8, False, int), np.geomspace(1j, -1, 1)]),
    NumPyRow("meshgrid", lambda np, x, y: np.meshgrid(x, y, [1, 2]), [[(2,), (3,)], [(), (2, 2)], [(0,), (1,)]]),
    NumPyRow("meshgrid sparse", lambda np, x, y: np.meshgrid(x, y, sparse=True, indexing="ij"), [[(2,), (3,)]]),
    exact("mgrid", lambda np: [np.mgrid[:2, 1:6:2], np.mgrid[-1:1:7j], np.mgrid[0:1:0.3, 2:3:1j], np.mgrid[:3,]]),
    NumPyRow("mgrid ends", lambda np, x, y: np.mgrid[x:y:3j, :2], [[(), ()]], ("float64", "float32")),
    exact("ogrid", lambda np: [np.ogrid[:2, 0:1:4j], np.ogrid[1:4], np.ogrid[3:0:-1, :0]]),
    NumPyRow("r_", lambda np, x: np.r_[x, 0, x[0], [1, 2]], [[(3,)]], USUAL),
    NumPyRow("r_ numbers", lambda np, x: np.r_[1, x, 2], [[(3,)], [()]], USUAL),
    NumPyRow("r_ slices", lambda np, x: np.r_[x:1:4j, :3, 1:2:0.5], [[()]], NUMERIC),
    NumPyRow(
        "r_ directives",
        lambda np, x: [np.r_[d, x, x] for d in ("-1", "0,2", "1,2,0", "0,4,1", "2,4,-2")],
        [[(2,)], [(2, 3)], [()]],
        ONCE,
    ),
    NumPyRow("c_", lambda np, x, y: np.c_[x, y, :2], [[(2,), (2, 3)]]),
    NumPyRow("ix_", lambda np, x: x[np.ix_([1, 0], [True, False, True])], [[(2, 3)]]),
    constant("ix_ empty", lambda np: np.ix_([], range(2))),
    constant("indices", lambda np: [np.indices((2, 3)), np.indices((2, 1), float, sparse=True), np.indices(())]),
    NumPyRow("ndenumerate", lambda np, x: [y * sum(index) for index, y in np.ndenumerate(x)], [[(2, 2)]], NUMERIC),
    constant("diag_indices", lambda np: np.diag_indices(2, 3)),
    NumPyRow("diag_indices_from", lambda np, x: x[np.diag_indices_from(x)], [[(2, 2)], [(2, 2, 2)]]),
    constant("tril_indices", lambda np: [np.tril_indices(3), np.tril_indices(2, -1, 4), np.tril_indices(0)]),
    constant("triu_indices", lambda np: [np.triu_indices(3), np.triu_indices(2, 1, 4)]),
    NumPyRow("tril_indices_from", lambda np, x: x[np.tril_indices_from(x, 1)], [[(2, 3)]]),
    NumPyRow("triu_indices_from", lambda np, x: x[np.triu_indices_from(x, 1)], [[(2, 3)]]),
    constant("mask_indices", lambda np: np.mask_indices(3, lambda x, k: x * np.eye(3, k=k), 1)),
]
