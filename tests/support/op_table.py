"""The op table: one row for each array function and each way of calling it, with a reference implementation.

ops/test_op_table.py checks the values, derivatives, batching and compiled code of every row. The tests of the XLA and
WebGPU backends run the same rows. In the lambdas, `xp` is the library: `wg` or `np`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.special

import wengert as wg
import wengert.numpy as wnp
from tests.support.heavy import torch

FLOATS = ("float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
COMPLEX = ("complex64", "complex128")
INEXACT = FLOATS + COMPLEX
REALS = FLOATS + INTEGERS
NUMBERS = REALS + COMPLEX
BITS = ("bool", *INTEGERS)
ORDERED = ("bool", *REALS)
ALL = ("bool", *NUMBERS)
# Ops that only move elements treat all dtypes of one width alike.
SOME_ORDERED = ("float32", "float64", "bool", "int8", "int64")
SOME = (*SOME_ORDERED, "complex128")

# Each case gives the shapes of the arguments. The tests of derivatives use the first case.
UNARY = [[(2, 3)], [()], [(0, 3)], [(67,)], [(5, 1, 19)]]
BINARY = [[(2, 3), (3,)], [(), ()], [(0, 3), (1, 3)], [(67,), (67,)], [(5, 1, 19), (4, 1)], [(), (9,)]]
CUBES = [[(2, 3, 4)], [(3, 5, 37)], [(1, 1, 1)]]
CUBES_OR_EMPTY = [*CUBES, [(0, 3, 4)], [(2, 0, 4)]]


@dataclass
class Row:
    name: str  # the public function, then a label for the variant
    ours: Callable
    reference: Callable
    cases: list
    dtypes: tuple = SOME
    domain: tuple = (-3, 3)
    tolerance: int = 100  # in units of the dtype's epsilon
    pointwise: bool = False  # if so, the op is also tested on NaN, inf and the ends of each dtype's range
    needs_torch: bool = False  # the reference is computed by PyTorch


def unary(name, reference=None, dtypes=INEXACT, domain=(-3, 3)):
    ours = getattr(wg, name, None) or getattr(wg.nn, name)
    return Row(name, ours, reference or getattr(np, name), UNARY, dtypes, domain, pointwise=True)


def binary(name, dtypes=ALL):
    return Row(name, getattr(wg, name), getattr(np, name), BINARY, dtypes, pointwise=True)


def ufunc_row(name, cases, dtypes):
    """Return a row for a ufunc of `wengert.numpy` that has a primitive of its own."""
    return Row(name, getattr(wnp, name), getattr(np, name), cases, dtypes, pointwise=True)


def frexp_and_back(xp, x):
    mantissa, exponent = xp.frexp(x)
    return xp.ldexp(mantissa, exponent - 2)


def numpy_row(name, call, cases, dtypes=SOME, domain=(-3, 3), tolerance=100):
    """Return a row for a `call(xp, *args)` that works with both wengert and NumPy."""
    return Row(name, lambda *args: call(wg, *args), lambda *args: call(np, *args), cases, dtypes, domain, tolerance)


def reduction_rows(name, dtypes, cases=CUBES_OR_EMPTY, axes=(None, 0, -1, (0, 2), ())):
    for axis in axes:
        keepdims = axis in (0, (0, 2))
        call = lambda xp, x, axis=axis, keepdims=keepdims: getattr(xp, name)(x, axis=axis, keepdims=keepdims)
        yield numpy_row(f"{name} over {axis}", call, cases, dtypes if axis in (None, 0) else FLOATS, domain=(-1.5, 1.5))


def with_item_set(xp, x, index, value):
    x = x.copy() if xp is np else x.clone()
    x[index] = value
    return x


def indexing_rows(label, index, cases=CUBES[:2]):
    yield numpy_row(f"getitem {label}", lambda xp, x: x[index], cases)
    shapes = [[shape, np.empty(shape)[index].shape] for (shape,) in cases]
    yield numpy_row(f"setitem {label}", lambda xp, x, value: with_item_set(xp, x, index, value), shapes)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def floor_divide(x, y):
    return np.where(np.isinf(x), x / y, x // y) if x.dtype.kind == "f" else x // y


def cross_entropy(x):
    return -np.log(softmax(x, -1)[np.arange(len(x)), np.arange(len(x)) % 3]).mean()


def index_by_values(xp, x, y):
    """Index `x` with indices computed from `y`, so that the indices are batched and traced too."""
    return x[xp.argmax(y, axis=0), :, xp.argmin(y, axis=0) - 2]


PRODUCTS = [
    [(2, 3), (3, 4)], [(5,), (5,)], [(7, 5), (5,)], [(5,), (5, 3)], [(2, 3, 4), (4, 5)], [(3, 4), (2, 4, 5)],
    [(2, 13, 9), (2, 9, 21)], [(0, 3), (3, 2)], [(2, 0), (0, 3)], [(37, 29), (29, 41)], [(3, 4), (2, 4, 17)],
]  # fmt: skip

ROWS = [
    *[unary(name) for name in ("exp", "expm1", "sin", "cos", "atan", "sinh", "cosh", "tanh")],
    *[unary(name, domain=(0.2, 3)) for name in ("sqrt", "reciprocal", "log", "log1p", "log2", "log10")],
    *[unary(name, domain=(-0.9, 0.9)) for name in ("tan", "asin", "acos")],
    *[
        unary(name, dtypes=NUMBERS)
        for name in ("negative", "positive", "sign", "square", "round", "real", "imag", "conj")
    ],
    *[unary(name, dtypes=ALL) for name in ("abs", "isnan", "isinf", "isfinite")],
    *[unary(name, dtypes=ORDERED) for name in ("floor", "ceil", "trunc")],
    unary("asinh"),
    unary("acosh", domain=(1.2, 3)),
    unary("atanh", domain=(-0.9, 0.9)),
    unary("signbit", dtypes=FLOATS),
    *[binary(name, FLOATS) for name in ("atan2", "hypot", "copysign", "nextafter", "logaddexp")],
    unary("logical_not", dtypes=ALL),
    unary("bitwise_invert", dtypes=BITS),
    unary("relu", lambda x: np.where(x <= 0, 0, x), dtypes=REALS),
    unary("sigmoid", lambda x: np.exp(-np.logaddexp(0, -x.astype(float))).astype(x.dtype), FLOATS),
    *[binary(name) for name in ("add", "multiply", "equal", "not_equal", "logical_and", "logical_or", "logical_xor")],
    *[binary(name, ORDERED) for name in ("maximum", "minimum", "less", "less_equal", "greater", "greater_equal")],
    binary("remainder", REALS),
    Row("floor_divide", wg.floor_divide, floor_divide, BINARY, REALS, pointwise=True),
    binary("subtract", NUMBERS),
    ufunc_row("cbrt", UNARY, FLOATS),
    ufunc_row("fmod", BINARY, REALS),
    ufunc_row("bitwise_count", UNARY, INTEGERS),
    Row("ldexp", lambda x: frexp_and_back(wnp, x), lambda x: frexp_and_back(np, x), UNARY, FLOATS, pointwise=True),
    *[binary(name, BITS) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")],
    *[binary(name, INTEGERS) for name in ("bitwise_left_shift", "bitwise_right_shift")],
    binary("divide", INEXACT),
    Row("pow", wg.pow, np.pow, BINARY, INEXACT, domain=(0.2, 3), pointwise=True),
    Row("pow of integers", wg.pow, np.pow, BINARY[:2], ("uint8", "int32"), domain=(0, 9)),
    *[
        numpy_row(f"pow to {n}", lambda xp, x, n=n: x**n, UNARY[:2], ("int64", *FLOATS), (-2.1, 1.5))
        for n in (0, 1, 2, 3, 4, 7)
    ],
    *[numpy_row(f"pow to {n}", lambda xp, x, n=n: x**n, UNARY[:2], FLOATS, (0.2, 3)) for n in (0.5, -1, -2.5)],
    numpy_row("pow of a number", lambda xp, x: 2.5**x, UNARY, FLOATS),
    numpy_row("where", lambda xp, x, y: xp.where(x.real > y.real, x, y), BINARY),
    numpy_row("where with a number", lambda xp, x: xp.where(x > 0, 2, x), UNARY, REALS),
    numpy_row("clip", lambda xp, x, y: xp.clip(x, y, 2), BINARY, ("int32", *FLOATS)),
    numpy_row("clip from below", lambda xp, x: xp.clip(x, 1, None), UNARY, FLOATS),
    numpy_row("clip from above", lambda xp, x: xp.clip(x, None, 1), UNARY, FLOATS),
    unary("nan_to_num", dtypes=SOME),
    numpy_row(
        "nan_to_num with replacements",
        lambda xp, x, y: xp.nan_to_num(xp.where(x > 1, np.inf, xp.where(x < 0, np.nan, x)), nan=y, posinf=7),
        BINARY[:2],
        FLOATS,
    ),
    binary("isclose", (*INEXACT, "bool", "int8")),
    numpy_row("isclose with tolerances", lambda xp, x, y: xp.isclose(x, y, 0.4, 0.9, equal_nan=True), BINARY),
    numpy_row("allclose", lambda xp, x: xp.asarray(xp.allclose(x, x + (x.real > 2), atol=0.1)), UNARY),
    *[numpy_row(f"astype {to}", lambda xp, x, to=to: xp.astype(x, to), UNARY[3:4], ORDERED, (0, 99)) for to in BITS],
    numpy_row("astype float64", lambda xp, x: xp.astype(x, "float64"), UNARY, ORDERED),
    numpy_row("astype complex128", lambda xp, x: xp.astype(x, "complex128"), UNARY, ALL),
    numpy_row("astype float32", lambda xp, x: xp.astype(x, "float32"), UNARY, (*BITS, "float32")),
    *reduction_rows("sum", ALL),
    *reduction_rows("prod", SOME),
    *reduction_rows("any", SOME),
    *reduction_rows("all", SOME),
    *reduction_rows("mean", INEXACT),
    *reduction_rows("var", INEXACT),
    *reduction_rows("std", INEXACT),
    *reduction_rows("max", ORDERED, CUBES),
    *reduction_rows("min", ORDERED, CUBES),
    *reduction_rows("argmax", SOME_ORDERED, CUBES, (None, 0, -1)),
    *reduction_rows("argmin", SOME_ORDERED, CUBES, (None, 0, -1)),
    numpy_row("var corrected", lambda xp, x: xp.var(x, axis=1, correction=1), CUBES[:2], FLOATS),
    numpy_row("reshape", lambda xp, x: xp.reshape(x, (x.shape[2], x.shape[0] * x.shape[1])), CUBES_OR_EMPTY),
    numpy_row("reshape transposed", lambda xp, x: xp.reshape(x.T, -1), CUBES),
    numpy_row("flatten", lambda xp, x: x.flatten(), CUBES_OR_EMPTY),
    numpy_row("squeeze", lambda xp, x: xp.squeeze(x, 1), [[(3, 1, 2)], [(1, 1)], [(0, 1)]]),
    numpy_row("expand_dims", lambda xp, x: xp.expand_dims(x, (0, -1)), UNARY),
    numpy_row("permute_dims", lambda xp, x: xp.permute_dims(x, (1, 2, 0)), CUBES_OR_EMPTY),
    numpy_row("moveaxis", lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)), CUBES_OR_EMPTY),
    numpy_row("matrix_transpose", lambda xp, x: xp.matrix_transpose(x), CUBES_OR_EMPTY),
    numpy_row("flip", lambda xp, x: xp.flip(x, (0, 2)), CUBES_OR_EMPTY),
    numpy_row("broadcast_to", lambda xp, x: xp.broadcast_to(x, (2, 3, 170)), [[(3, 1)], [()], [(170,)]]),
    numpy_row("concat", lambda xp, x, y: xp.concat([x, y, x], axis=1), [[(2, 3), (2, 1)], [(3, 37), (3, 0)]]),
    numpy_row("concat flat", lambda xp, x, y: xp.concat([x, y], axis=None), BINARY),
    numpy_row(
        "stack", lambda xp, x, y: xp.stack([x, y, x], axis=-1), [[(2, 3)] * 2, [()] * 2, [(0,)] * 2, [(67,)] * 2]
    ),
    numpy_row("unstack", lambda xp, x: xp.unstack(x, axis=1)[-1], CUBES),
    *indexing_rows("by an element", np.s_[1, -1, 2]),
    *indexing_rows("by slices", np.s_[1:, ::2, -2::-1]),
    *indexing_rows("with new axes", np.s_[None, -1, ..., None, 1:3]),
    *indexing_rows("of nothing", np.s_[:, 2:2]),
    *indexing_rows("by repeats", np.s_[[1, 0, 1, -1], ..., ::-1]),
    *indexing_rows("by arrays apart", np.s_[1, :, [[0], [3]]]),
    *indexing_rows("by arrays together", np.s_[:, [[0], [2]], [1, 1, 3]]),
    *indexing_rows("by a mask", np.s_[:, np.array([True, False, True])], CUBES[:1]),
    numpy_row("getitem by positions", index_by_values, [[(2, 3, 4), (2, 5)], [(3, 5, 37), (2,)]], FLOATS),
    numpy_row(
        "setitem by positions",
        lambda xp, x, y: with_item_set(xp, x, xp.argmax(y, axis=0), y[0, :, None]),
        [[(2, 3), (2, 5)], [(4, 37), (3, 9)]],
        FLOATS,
    ),
    numpy_row(
        "getitem overlapping", lambda xp, x: x[1:] * x[:-1] + x[[0, 0]].sum() * x[[[1]]], [[(4,)], [(67,)]], FLOATS
    ),
    numpy_row("matmul", lambda xp, x, y: xp.matmul(x, y), [*PRODUCTS, [(2, 1, 9, 8), (3, 8, 11)]]),
    numpy_row("matmul of stacks", lambda xp, x, y: x @ y, [[(2, 1, 2, 3), (3, 3, 2)]], FLOATS),
    numpy_row("matmul with a vector", lambda xp, x, y: x @ y, [[(3,), (2, 3, 2)]], FLOATS),
    numpy_row("dot", lambda xp, x, y: xp.dot(x, y), [*PRODUCTS, [(), (3,)]]),
    numpy_row("dot of vectors", lambda xp, x, y: xp.dot(x, y), [[(3,), (3,)]], FLOATS),
    numpy_row("full", lambda xp, x: xp.full((2, 3), x), [[()], [(3,)]]),
    numpy_row("full_like", lambda xp, x, y: xp.full_like(x, y), [[(2, 3), ()]]),
    numpy_row("linspace", lambda xp, x, y: xp.linspace(x, y, 5), [[(), ()], [(3,), (2, 1)]], FLOATS),
    numpy_row("asarray", lambda xp, x, y: xp.asarray([[x, y], [y, y]]), [[(2,), (2,)], [(), ()]]),
    Row("tensor", wg.tensor, np.array, UNARY),
    Row("softmax", wg.nn.softmax, lambda x: softmax(x, -1), CUBES_OR_EMPTY, FLOATS),
    Row("softmax over 0", lambda x: wg.nn.softmax(x, axis=0), lambda x: softmax(x, 0), CUBES_OR_EMPTY, FLOATS),
    Row("log_softmax", wg.nn.log_softmax, lambda x: np.log(softmax(x, -1)), CUBES_OR_EMPTY, FLOATS),
    Row(
        "cross_entropy",
        lambda x: wg.nn.cross_entropy(x, wg.arange(x.shape[0], device=x.device) % 3),
        cross_entropy,
        [[(4, 3)], [(9, 37)]],
        FLOATS,
    ),
]


def hermitian(xp, x):
    return x + xp.conj(x.mT)


def well_conditioned(xp, x):
    """Return a matrix that is far from singular."""
    return x + 8 * xp.eye(*x.shape[-2:], dtype=x.dtype)


def joined(xp, *parts):
    return xp.concat([xp.reshape(part, -1) for part in parts])


def linalg_row(name, call, cases, dtypes=INEXACT):
    return numpy_row(name, call, cases, dtypes, (-1, 1), tolerance=2000)


def special_row(name, domain):
    reference = lambda *xs: getattr(scipy.special, name)(*[x.astype(float) for x in xs]).astype(xs[0].dtype)
    cases = BINARY if name in ("xlogy", "xlog1py", "rel_entr", "betaln", "gammainc", "gammaincc") else UNARY
    cases = [[(2, 3), (3,), (2, 1)], [(), (), ()], [(0, 3), (1, 3), ()], [(67,)] * 3] if name == "betainc" else cases
    return Row(f"{name} from {domain[0]}", getattr(wg.special, name), reference, cases, FLOATS, domain)


def tetragamma(x):
    return scipy.special.polygamma(2, x.astype(float)).astype(x.dtype)


def multigammaln(a):
    return scipy.special.multigammaln(a.astype(float), 3).astype(a.dtype)


def eigh_invariants(xp, x):
    """Return a function of the eigendecomposition that does not depend on the phases of the eigenvectors."""
    w, v = xp.linalg.eigh(hermitian(xp, x))
    return (v * xp.exp(w)[..., None, :]) @ xp.conj(v.mT)


def svd_invariants(xp, x, full):
    u, s, vh = xp.linalg.svd(x, full_matrices=full)
    k = s.shape[-1]
    beyond = u[..., k:] @ xp.conj(u[..., k:].mT), xp.conj(vh[..., k:, :].mT) @ vh[..., k:, :]
    return joined(xp, (u[..., :k] * xp.exp(s)[..., None, :]) @ vh[..., :k, :], abs(u[..., :k]), *beyond)


def complete_qr(xp, x):
    q, r = xp.linalg.qr(x, mode="complete")
    k = min(x.shape[-2:])
    return joined(xp, q[..., :k], r, q[..., k:] @ xp.conj(q[..., k:].mT))


def as_complex(xp, x):
    return xp.astype(x, xp.result_type(x.dtype, xp.complex64))


def with_items_added(x, index, parts):
    np.add.at(x := x.copy(), index, parts)
    return x


def traced_start(xp, y):
    """Return 0 or 1 depending on the values of `y`, so that the index is traced and batched."""
    return xp.argmax(y[:2])


SQUARES = [[(3, 3)], [(2, 1, 4, 4)], [(0, 2, 2)], [(1, 1)], [(0, 0)]]
OBLONGS = [[(4, 2)], [(2, 2, 4)], [(3, 3)], [(0, 3, 2)]]
SYSTEMS = [[(3, 3), (3, 2)], [(2, 3, 3), (3,)], [(3, 3), (2, 3, 1)], [(0, 0), (0, 2)]]
SEQUENCES = [[(2, 5)], [(3, 1)], [(0, 3)], [(3, 0)], [(2, 3, 67)]]
PAIRS = [[(2, 3), (2, 3)], [(5, 37), (5, 37)]]
EINSUMS = {
    "ij,jk": [(2, 3), (3, 4)],
    "bij,bjk->kbi": [(2, 2, 3), (2, 3, 4)],
    "iji->j": [(3, 2, 3)],
    "i,j": [(2,), (3,)],
    "...a,a...->...": [(2, 1, 3), (3, 4)],
    "ab,bc,cd,da": [(2, 3), (3, 2), (2, 4), (4, 2)],
    "ij,ij->i": [(2, 1), (1, 3)],
    "Ba,->aB": [(2, 3), ()],
    "ij,jk,kl->il": [(2, 0), (0, 3), (3, 2)],
}

ROWS += [
    *[special_row(name, (-4, 4)) for name in ("erf", "erfc", "ndtr", "log_ndtr", "expit", "log_expit")],
    *[special_row(name, domain) for name in ("gammaln", "digamma") for domain in ((0.2, 14), (-2.8, -2.2))],
    *[special_row(name, (-4, 4)) for name in ("i0", "i1")],
    *[special_row(name, (-30, 30)) for name in ("i0e", "i1e")],
    special_row("log_ndtr", (-19, -17)),
    special_row("erfinv", (-0.95, 0.95)),
    special_row("logit", (0.05, 0.95)),
    *[special_row(name, (0.05, 0.95)) for name in ("ndtri", "betainc")],
    *[special_row(name, (0.2, 3)) for name in ("xlogy", "xlog1py", "entr", "rel_entr", "gamma", "gammainc")],
    *[special_row(name, (0.2, 20)) for name in ("betaln", "gammaincc")],
    special_row("erfcx", (-1, 12)),
    Row("polygamma", lambda x: wg.special.polygamma(2, x), tetragamma, UNARY, FLOATS, (1, 9)),
    Row("multigammaln", lambda a: wg.special.multigammaln(a, 3), multigammaln, UNARY, FLOATS, (1.2, 9)),
    # Arranging
    numpy_row("broadcast_arrays", lambda xp, x, y: xp.stack(xp.broadcast_arrays(x, y)), BINARY),
    numpy_row("meshgrid", lambda xp, x, y: xp.stack(xp.meshgrid(x, y, x)), [[(2,), (3,)], [(0,), (1,)]]),
    numpy_row("repeat", lambda xp, x: xp.repeat(x, 2, axis=1), CUBES_OR_EMPTY),
    numpy_row("repeat unevenly", lambda xp, x: xp.repeat(x, [2, 0, 1], axis=1), CUBES[:1]),
    numpy_row("tile", lambda xp, x: xp.tile(x, (2, 1, 3)), UNARY),
    numpy_row("roll", lambda xp, x: xp.roll(x, (1, -6), axis=(0, 2)), CUBES_OR_EMPTY),
    numpy_row("roll flat", lambda xp, x: xp.roll(x, 4), UNARY),
    numpy_row("tril", lambda xp, x: xp.tril(x, k=-1), CUBES_OR_EMPTY),
    numpy_row("triu", lambda xp, x: xp.triu(x, k=1), CUBES_OR_EMPTY),
    numpy_row("split", lambda xp, x: joined(xp, *xp.split(x, [1, 3], axis=2)[::-1], xp.split(x, len(x))[-1]), CUBES),
    numpy_row("pad", lambda xp, x: xp.pad(x, [(1, 0), (0, 0), (2, 3)], constant_values=(1, 0)), CUBES_OR_EMPTY),
    *[
        numpy_row(f"pad by {mode}", lambda xp, x, mode=mode: xp.pad(x, (1, 5), mode), SEQUENCES[:2])
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ],
    # Positions
    *indexing_rows("by a bool", np.s_[1, True, ..., [0, 2]]),
    numpy_row(
        "setitem by a traced mask", lambda xp, x, y: with_item_set(xp, x, x > 0, y), [[(2, 3), ()], [(67,), ()]], FLOATS
    ),
    numpy_row("take", lambda xp, x: xp.take(x, [[2, -1], [0, 0]], axis=1), CUBES[:2]),
    numpy_row(
        "take_along_axis", lambda xp, x, y: xp.take_along_axis(x, xp.argsort(y, axis=0)[:, :1], axis=0), PAIRS, FLOATS
    ),
    Row(
        "scatter_add",
        lambda x, y: wg.scatter_add(x, [2, 0, 2], y, axis=1),
        lambda x, y: with_items_added(x, np.s_[:, [2, 0, 2]], y),
        [[(2, 4), (2, 3)], [(3, 3, 37), (37,)]],
    ),
    Row(
        "scatter_add along",
        lambda x, y: wg.scatter_add(x, [[1, 0, 1], [1, 1, 0]], y),
        lambda x, y: with_items_added(x, ([[1, 0, 1], [1, 1, 0]], [0, 1, 2]), y),
        PAIRS[:1],
    ),
    Row(
        "segment_sum",
        lambda x: wg.segment_sum(x, [2, 0, 2], 4),
        lambda x: with_items_added(np.zeros_like(x, shape=(4, *x.shape[1:])), [2, 0, 2], x),
        [[(3, 2)], [(3,)], [(3, 0)]],
        INEXACT,
    ),
    Row(
        "dynamic_slice",
        lambda x, y: wg.dynamic_slice(x, [traced_start(wg, y), 1, traced_start(wg, y) - 4], (1, 2, 3)),
        lambda x, y: x[traced_start(np, y) :, 1:, traced_start(np, y) - 4 :][:1, :2, :3],
        [[(2, 3, 4), (2,)], [(3, 5, 37), (3,)]],
        FLOATS,
    ),
    Row(
        "dynamic_update_slice",
        lambda x, y: wg.dynamic_update_slice(x, y[None], (1, traced_start(wg, y))),
        lambda x, y: with_item_set(np, x, np.s_[1, traced_start(np, y) : traced_start(np, y) + len(y)], y),
        [[(2, 4), (3,)], [(3, 67), (37,)]],
        FLOATS,
    ),
    # Order
    numpy_row("sort", lambda xp, x: xp.sort(x, axis=-1), SEQUENCES, ORDERED),
    numpy_row("argsort", lambda xp, x: xp.argsort(x, axis=0, stable=True), [[(67, 3)], *SEQUENCES], ORDERED),
    Row(
        "argsort descending",
        lambda x: wg.argsort(x, descending=True),
        lambda x: np.argsort(-x, stable=True),
        SEQUENCES,
        ("int8", *FLOATS),
    ),
    Row("top_k", lambda x: wg.top_k(x, 2, axis=1).values, lambda x: np.sort(x, 1)[:, :-3:-1], CUBES[:2], SOME_ORDERED),
    *[
        numpy_row(
            f"searchsorted {side}",
            lambda xp, x, y, side=side: xp.searchsorted(xp.sort(x), y, side=side),
            [[(5,), (2, 3)], [(0,), (2,)], [(1,), ()], [(67,), (37,)]],
            SOME_ORDERED,
        )
        for side in ("left", "right")
    ],
    numpy_row(
        "isin",
        lambda xp, x, y: xp.isin(xp.round(x), xp.round(y) * 2),
        [[(2, 3), (4,)], [(9,), (67,)], [(3,), (0,)]],
        ("int8", *INEXACT),
    ),
    *reduction_rows("count_nonzero", SOME, axes=(None, 0)),
    *reduction_rows("median", FLOATS, CUBES, (None, 0, -1, (0, 2))),
    numpy_row(
        "quantile",
        lambda xp, x, q: xp.quantile(x, q, axis=1),
        [[(2, 5), (3,)], [(3, 1), ()], [(3, 67), (2,)]],
        ("float64",),
        (0.1, 0.9),
    ),
    # Sequences and sums
    numpy_row("nansum", lambda xp, x: xp.nansum(xp.sqrt(x), axis=1), SEQUENCES, FLOATS),
    numpy_row("nanmean", lambda xp, x: xp.nanmean(xp.sqrt(x)), SEQUENCES, FLOATS),
    Row("logsumexp", lambda x: wg.logsumexp(x, 1), lambda x: np.log(np.exp(x).sum(1)), SEQUENCES, INEXACT),
    *[
        numpy_row(
            f"{name} along {axis}",
            lambda xp, x, name=name, axis=axis: getattr(xp, name)(x, axis=axis, include_initial=axis < 0),
            SEQUENCES,
            SOME,
            (-1.5, 1.5),
        )
        for name in ("cumulative_sum", "cumulative_prod")
        for axis in (0, -1)
    ],
    numpy_row("diff", lambda xp, x, y: xp.diff(x, n=2, axis=0, append=y), PAIRS),
    numpy_row(
        "interp",
        lambda xp, x, y, z: xp.interp(x, xp.sort(y), z),
        [[(7,), (4,), (4,)], [(2, 3), (1,), (1,)], [(67,), (37,), (37,)]],
        ("float64",),
    ),
    *[
        numpy_row(
            f"convolve {mode}",
            lambda xp, x, y, mode=mode: xp.convolve(x, y, mode),
            [[(5,), (2,)], [(3,), (4,)], [(1,), (1,)], [(67,), (37,)]],
            ("int64", *INEXACT),
        )
        for mode in ("full", "same", "valid")
    ],
    *[
        numpy_row(
            f"einsum {text}", lambda xp, *xs, text=text: xp.einsum(text, *xs), [shapes], ("int64", *INEXACT), (-1, 1)
        )
        for text, shapes in EINSUMS.items()
    ],
    numpy_row(
        "tensordot",
        lambda xp, x, y: xp.tensordot(x, y, axes=([2, 0], [0, 1])),
        [[(2, 3, 4), (4, 2, 2)], [(0, 1, 2), (2, 0)]],
    ),
    numpy_row("vecdot", lambda xp, x, y: xp.vecdot(x, y), [[(2, 3), (3,)], [(0,), (0,)], [(4, 1, 67), (2, 67)]]),
    # Linear algebra
    linalg_row("cholesky", lambda xp, x: xp.linalg.cholesky(well_conditioned(xp, hermitian(xp, x))), SQUARES),
    linalg_row(
        "cholesky upper",
        lambda xp, x: xp.linalg.cholesky(well_conditioned(xp, hermitian(xp, x)), upper=True),
        SQUARES[:1],
    ),
    linalg_row("eigh", eigh_invariants, SQUARES),
    linalg_row("eigvalsh", lambda xp, x: xp.linalg.eigvalsh(hermitian(xp, x)), SQUARES),
    linalg_row("eig", lambda xp, x: as_complex(xp, joined(xp, *xp.linalg.eig(x))), SQUARES),
    linalg_row("eigvals", lambda xp, x: as_complex(xp, xp.linalg.eigvals(x)), SQUARES),
    *[
        linalg_row(f"svd of {case[0]}, {full}", lambda xp, x, full=full: svd_invariants(xp, x, full), [case])
        for case in OBLONGS
        for full in (False, True)
    ],
    *[
        linalg_row(f"qr of {case[0]}", lambda xp, x: joined(xp, *xp.linalg.qr(x), complete_qr(xp, x)), [case])
        for case in OBLONGS
    ],
    *[
        linalg_row(f"pinv of {case[0]}", lambda xp, x: xp.linalg.pinv(well_conditioned(xp, x)), [case])
        for case in OBLONGS
    ],
    linalg_row("svdvals", lambda xp, x: xp.linalg.svdvals(x), OBLONGS),
    linalg_row("matrix_rank", lambda xp, x: xp.linalg.matrix_rank(xp.concat([x, x], axis=-1)), OBLONGS),
    linalg_row("solve", lambda xp, x, y: xp.linalg.solve(well_conditioned(xp, x), y), SYSTEMS),
    linalg_row("inv", lambda xp, x: xp.linalg.inv(well_conditioned(xp, x)), SQUARES),
    linalg_row("det", lambda xp, x: xp.linalg.det(x), SQUARES),
    linalg_row("slogdet", lambda xp, x: joined(xp, *xp.linalg.slogdet(well_conditioned(xp, x))), SQUARES),
    *[
        linalg_row(
            f"matrix_power {n}", lambda xp, x, n=n: xp.linalg.matrix_power(well_conditioned(xp, x) / 8, n), SQUARES
        )
        for n in (0, 5, -2)
    ],
    Row(
        "solve_triangular",
        lambda x, y: wg.linalg.solve_triangular(well_conditioned(wg, x), y),
        lambda x, y: np.linalg.solve(np.triu(well_conditioned(np, x)), y),
        [*SYSTEMS, [(131, 131), (131,)]],
        INEXACT,
        (-1, 1),
    ),
    Row(
        "solve_triangular lower",
        lambda x, y: wg.linalg.solve_triangular(x, y, lower=True, unit_diagonal=True),
        lambda x, y: np.linalg.solve(np.tril(x, -1) + np.eye(x.shape[-1], dtype=x.dtype), y),
        SYSTEMS,
        INEXACT,
        (-1, 1),
    ),
    linalg_row(
        "lstsq",
        lambda xp, x, y: joined(xp, *xp.linalg.lstsq(well_conditioned(xp, x), y)[:2]),
        [[(4, 2), (4,)], [(5, 3), (5, 2)]],
    ),
    Row("expm", wg.linalg.expm, scipy.linalg.expm, SQUARES, INEXACT, (-1, 1), tolerance=2000),
    Row("expm with squarings", wg.linalg.expm, scipy.linalg.expm, SQUARES[:2], INEXACT, (-3, 0.5), tolerance=2000),
    linalg_row("cross", lambda xp, x, y: xp.linalg.cross(x, y, axis=-2), [[(3, 2), (3, 1)], [(0, 3, 1), (3, 1)]]),
    linalg_row("outer", lambda xp, x, y: xp.linalg.outer(x, y), [[(2,), (3,)], [(0,), (67,)]]),
    numpy_row("diagonal", lambda xp, x: xp.linalg.diagonal(x, offset=1), CUBES_OR_EMPTY),
    numpy_row("trace", lambda xp, x: xp.linalg.trace(x, offset=-1), CUBES_OR_EMPTY),
    *[
        linalg_row(f"vector_norm {p}", lambda xp, x, p=p: xp.linalg.vector_norm(x, axis=(0, 2), ord=p), CUBES[::2])
        for p in (2, 0, 1, 3, 0.5, -1, np.inf, -np.inf)
    ],
    *[
        linalg_row(f"matrix_norm {p}", lambda xp, x, p=p: xp.linalg.matrix_norm(x, ord=p, keepdims=True), CUBES)
        for p in ("fro", "nuc", 2, -2, 1, -1, np.inf)
    ],
    linalg_row(
        "norm", lambda xp, x: xp.linalg.norm(x) + xp.linalg.norm(x, 1, (2, 0)) * xp.linalg.norm(x, 3, 2)[0], CUBES
    ),
    # Fourier transforms
    *[
        numpy_row(
            f"{name} {n} {norm}",
            lambda xp, x, name=name, n=n, norm=norm: getattr(xp.fft, name)(x, n=n, axis=1, norm=norm),
            [[(2, 5)], [(0, 4)], [(1, 37, 2)]],
            FLOATS if name in ("rfft", "ihfft") else INEXACT,
        )
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
        for n, norm in ((None, "backward"), (3, "ortho"), (12, "forward"))
    ],
    *[
        numpy_row(
            name,
            lambda xp, x, name=name: getattr(xp.fft, name)(x, s=(3, 5), axes=(2, 0)),
            CUBES[:2],
            FLOATS if name == "rfftn" else INEXACT,
        )
        for name in ("fftn", "ifftn", "rfftn", "irfftn")
    ],
    *[
        numpy_row(name, lambda xp, x, name=name: getattr(xp.fft, name)(x), CUBES_OR_EMPTY)
        for name in ("fftshift", "ifftshift")
    ],
    *[
        numpy_row(name, lambda xp, x, name=name: getattr(xp.fft, name)(5, d=x), [[()]], ("float64",), (1, 2))
        for name in ("fftfreq", "rfftfreq")
    ],
]


def nn_row(name, call, reference, cases, domain=(-1.5, 1.5)):
    """Return a row for a function of `wg.nn`. `reference` takes `torch.nn.functional` and PyTorch tensors."""

    def on_arrays(*args):
        return reference(torch.nn.functional, *map(torch.tensor, args)).numpy()

    ours = lambda *args: call(getattr(wg.nn, name.split()[0]), *args)
    return Row(name, ours, on_arrays, cases, FLOATS, domain, tolerance=300, needs_torch=True)


def channels_first(f, x, *rest):
    """Call PyTorch's `f`, which expects the channels on axis 1, on an `x` that has them last."""
    return f(x.movedim(-1, 1), *rest).movedim(1, -1)


def torch_kernel(w):
    """Return a convolution's weight in PyTorch's layout."""
    return w.movedim((-1, -2), (0, 1))


def torch_recurrent_cell(_, x, h, u, w):
    return torch.lstm_cell(x, (h, h / 2), u.T, w.T)[1] if w.shape[1] == 4 * len(w) else torch.gru_cell(x, h, u.T, w.T)


CALL_DIRECTLY = lambda f, *args: f(*args)
ROWS += [
    *[
        nn_row(name, CALL_DIRECTLY, lambda f, x, name=name: getattr(f, name.replace("log_", "log"))(x), UNARY, (-6, 6))
        for name in ("leaky_relu", "elu", "selu", "gelu", "silu", "softplus", "log_sigmoid")
    ],
    nn_row("gelu by tanh", lambda f, x: f(x, True), lambda f, x: f.gelu(x, approximate="tanh"), UNARY, (-6, 6)),
    *[
        nn_row(
            name, CALL_DIRECTLY, lambda f, x, y, name=name: getattr(f, name)(x, y), [[(2, 3), (2, 3)], [(), ()]], domain
        )
        for name, domain in {
            "mse_loss": (-2, 2),
            "huber_loss": (-2, 2),
            "binary_cross_entropy": (0.1, 0.9),
            "binary_cross_entropy_with_logits": (0.1, 0.9),
        }.items()
    ],
    nn_row("dense", CALL_DIRECTLY, lambda f, x, w, b: f.linear(x, w.T, b), [[(2, 4, 3), (3, 5), (5,)]]),
    nn_row("embedding", lambda f, w: f([[2, 0], [2, 1]], w), lambda f, w: w[[[2, 0], [2, 1]], :], [[(3, 4)]]),
    nn_row("layer_norm", CALL_DIRECTLY, lambda f, x, w, b: f.layer_norm(x, (5,), w, b), [[(2, 3, 5), (5,), (5,)]]),
    nn_row("rms_norm", CALL_DIRECTLY, lambda f, x, w: f.rms_norm(x, (5,), w, 1e-6), [[(2, 3, 5), (5,)]]),
    nn_row(
        "group_norm",
        lambda f, x, w: f(x, 2, w),
        lambda f, x, w: channels_first(f.group_norm, x, 2, w),
        [[(2, 3, 4), (4,)]],
    ),
    nn_row(
        "batch_norm",
        CALL_DIRECTLY,
        lambda f, *xs: channels_first(f.batch_norm, *xs),
        [[(2, 3, 4), (4,), (4,), (4,)]],
        (0.5, 2),
    ),
    nn_row(
        "conv1d",
        lambda f, x, w, b: f(x, w, b, padding="same", dilation=2),
        lambda f, x, w, b: channels_first(f.conv1d, x, torch_kernel(w), b, 1, "same", 2),
        [[(2, 6, 2), (3, 2, 3), (3,)], [(0, 6, 2), (3, 2, 3), (3,)], [(3, 40, 9), (5, 9, 17), (17,)]],
    ),
    nn_row(
        "conv2d",
        lambda f, x, w: f(x, w, stride=(2, 1), padding=1, groups=2),
        lambda f, x, w: channels_first(f.conv2d, x, torch_kernel(w), None, (2, 1), 1, 1, 2),
        [[(2, 4, 3, 4), (3, 2, 2, 2)], [(1, 5, 5, 2), (1, 1, 1, 2)], [(2, 9, 8, 6), (3, 3, 3, 20)]],
    ),
    nn_row(
        "conv_transpose1d",
        lambda f, x, w: f(x, w, stride=3, padding=1, output_padding=2),
        lambda f, x, w: channels_first(f.conv_transpose1d, x, torch_kernel(w), None, 3, 1, 2),
        [[(2, 4, 2), (4, 3, 2)]],
    ),
    nn_row(
        "conv_transpose2d",
        lambda f, x, w: f(x, w, stride=2, dilation=(1, 2), groups=2),
        lambda f, x, w: channels_first(f.conv_transpose2d, x, torch_kernel(w), None, 2, 0, 0, 2, (1, 2)),
        [[(1, 2, 3, 4), (2, 2, 3, 4)]],
    ),
    nn_row("max_pool1d", lambda f, x: f(x, 2), lambda f, x: channels_first(f.max_pool1d, x, 2), [[(2, 7, 3)]]),
    nn_row("avg_pool1d", lambda f, x: f(x, 3), lambda f, x: channels_first(f.avg_pool1d, x, 3), [[(2, 7, 3)]]),
    nn_row(
        "max_pool2d",
        lambda f, x: f(x, 3, stride=2, padding=1),
        lambda f, x: channels_first(f.max_pool2d, x, 3, 2, 1),
        [[(2, 5, 4, 2)], [(1, 9, 9, 19)]],
    ),
    nn_row(
        "avg_pool2d",
        lambda f, x: f(x, 3, stride=1, padding="same"),
        lambda f, x: channels_first(f.avg_pool2d, x, 3, 1, 1, False, False),
        [[(2, 5, 4, 2)]],
    ),
    nn_row(
        "scaled_dot_product_attention",
        lambda f, *xs: f(*xs, causal=True),
        lambda f, *xs: f.scaled_dot_product_attention(*xs, is_causal=True),
        [[(2, 3, 4), (2, 3, 4), (2, 3, 2)]],
    ),
    nn_row(
        "lstm_cell",
        lambda f, x, h, *ws: f(x, (h, h / 2), *ws)[1][1],
        torch_recurrent_cell,
        [[(2, 3), (2, 2), (3, 8), (2, 8)]],
    ),
    nn_row("gru_cell", lambda f, *xs: f(*xs)[0], torch_recurrent_cell, [[(2, 3), (2, 2), (3, 6), (2, 6)]]),
    Row("one_hot", lambda i: wg.nn.one_hot(i, 3), lambda i: np.eye(3, dtype="f")[i], UNARY, INTEGERS, (0, 3)),
]

# Public functions that have no row, and the primitives that only those functions use. They are tested elsewhere.
NOT_OPS = {
    *("zeros", "ones", "empty", "zeros_like", "ones_like", "empty_like", "arange", "eye", "from_dlpack"),
    *("finfo", "iinfo", "isdtype", "result_type", "can_cast", "broadcast_shapes", "__array_namespace_info__"),
    *("grad", "value_and_grad", "vjp", "jvp", "jacfwd", "jacrev", "hessian", "gradients", "watch"),
    *(
        "jit",
        "make_program",
        "vmap",
        "psum",
        "pmean",
        "no_grad",
        "remat",
        "autograph",
        "custom_vjp",
        "custom_jvp",
        "stop_gradient",
        "scan",
        "cond",
        "switch",
        "while_loop",
        "fori_loop",
        "no_jit",
        "callback",
        "bits",
        "default_dtype",
        "reassign",
    ),
}
# These are tested in arrays/test_data_dependent_shapes.py.
NOT_OPS |= {"nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"}
# The primitives of `wg.random` are tested in random/.
NOT_OPS |= {"count", "threefry", "unit_float", "bernoulli_margin", "gamma_sample"}
# Only `jit` creates guards. They are tested in transforms/jit/test_python_semantics.py.
NOT_OPS |= {"guard"}
# Only symbolic sizes need these ops. They are tested in ops/test_symbolic_op_table.py.
NOT_OPS |= {"linearrecurrence", "sizevalue", "fill", "definesize", "boundedsize", "sizecheck", "from_bits"}
# The op of the incomplete gamma and beta functions has the name of each function, and expands into these ops.
NOT_OPS |= {"distributionfunction", "exp_remainder", "power_of_zero"}
NOT_OPS |= {"foldedmatmul", "addproduct"}  # what a convolution becomes in the compiler
# Collectives need a named axis. They are tested in transforms/test_pmap.py and in distributed/.
NOT_OPS |= {"pmap", "pmax", "pmin", "all_gather", "all_to_all", "ppermute", "axis_index", "allgather", "alltoall"}
NOT_OPS |= {"root", "sparse_jacobian", "sparse_hessian"}
NOT_OPS |= {"set_default_dtype", "devices", "device", "shard", "unshard"}
NOT_OPS |= {"assertzero"}  # the derivative of a callback, in transforms/test_callback.py
NOT_OPS |= {"dropout", "save", "load", "latest_checkpoint"}
NOT_OPS |= {"maskedmatmul"}  # part of the recurrent layers, in arrays/test_masked_matmul.py
NOT_OPS |= {"viewupdate"}  # an eager write with history, in tensors/test_small_writes.py
NOT_OPS |= {"undifferentiable"}  # a NumPy function that we lack, in tensors/test_conversions.py
