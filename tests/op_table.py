"""One row for each op and each way of using it. `test_ops.py` runs every check on every row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.special

import wengert as wg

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

# Each case gives the shapes of the arguments. The first is the one that is differentiated and batched.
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
    pointwise: bool = False  # it is also tried on NaN, inf and the ends of each dtype's range


def unary(name, reference=None, dtypes=INEXACT, domain=(-3, 3)):
    ours = getattr(wg, name, None) or getattr(wg.nn, name)
    return Row(name, ours, reference or getattr(np, name), UNARY, dtypes, domain, pointwise=True)


def binary(name, dtypes=ALL):
    return Row(name, getattr(wg, name), getattr(np, name), BINARY, dtypes, pointwise=True)


def both(name, call, cases, dtypes=SOME, domain=(-3, 3), tolerance=100):
    """A row whose `call(library, *args)` is spelled the same for NumPy."""
    return Row(name, lambda *args: call(wg, *args), lambda *args: call(np, *args), cases, dtypes, domain, tolerance)


def reductions(name, dtypes, cases=CUBES_OR_EMPTY, axes=(None, 0, -1, (0, 2), ())):
    for axis in axes:
        keepdims = axis in (0, (0, 2))
        call = lambda xp, x, axis=axis, keepdims=keepdims: getattr(xp, name)(x, axis=axis, keepdims=keepdims)
        yield both(f"{name} over {axis}", call, cases, dtypes if axis in (None, 0) else FLOATS, domain=(-1.5, 1.5))


def written(xp, x, index, value):
    x = x.copy() if xp is np else x.clone()
    x[index] = value
    return x


def indexings(label, index, cases=CUBES[:2]):
    yield both(f"getitem {label}", lambda xp, x: x[index], cases)
    shapes = [[shape, np.empty(shape)[index].shape] for (shape,) in cases]
    yield both(f"setitem {label}", lambda xp, x, value: written(xp, x, index, value), shapes)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def floor_divide(x, y):
    return np.where(np.isinf(x), x / y, x // y) if x.dtype.kind == "f" else x // y


def cross_entropy(x):
    return -np.log(softmax(x, -1)[np.arange(len(x)), np.arange(len(x)) % 3]).mean()


def from_positions(xp, x, y):
    """Indices that depend on an argument, so that they are batched and traced too."""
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
    *[binary(name, BITS) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")],
    *[binary(name, INTEGERS) for name in ("bitwise_left_shift", "bitwise_right_shift")],
    binary("divide", INEXACT),
    Row("pow", wg.pow, np.pow, BINARY, INEXACT, domain=(0.2, 3), pointwise=True),
    Row("pow of integers", wg.pow, np.pow, BINARY[:2], ("uint8", "int32"), domain=(0, 9)),
    *[
        both(f"pow to {n}", lambda xp, x, n=n: x**n, UNARY[:2], ("int64", *FLOATS), (-2.1, 1.5))
        for n in (0, 1, 2, 3, 4, 7)
    ],
    *[both(f"pow to {n}", lambda xp, x, n=n: x**n, UNARY[:2], FLOATS, (0.2, 3)) for n in (0.5, -1, -2.5)],
    both("pow of a number", lambda xp, x: 2.5**x, UNARY, FLOATS),
    both("where", lambda xp, x, y: xp.where(x.real > y.real, x, y), BINARY),
    both("where with a number", lambda xp, x: xp.where(x > 0, 2, x), UNARY, REALS),
    both("clip", lambda xp, x, y: xp.clip(x, y, 2), BINARY, ("int32", *FLOATS)),
    both("clip from below", lambda xp, x: xp.clip(x, 1, None), UNARY, FLOATS),
    both("clip from above", lambda xp, x: xp.clip(x, None, 1), UNARY, FLOATS),
    *[both(f"astype {to}", lambda xp, x, to=to: xp.astype(x, to), UNARY[3:4], ORDERED, (0, 99)) for to in BITS],
    both("astype float64", lambda xp, x: xp.astype(x, "float64"), UNARY, ORDERED),
    both("astype complex128", lambda xp, x: xp.astype(x, "complex128"), UNARY, ALL),
    both("astype float32", lambda xp, x: xp.astype(x, "float32"), UNARY, (*BITS, "float32")),
    *reductions("sum", ALL),
    *reductions("prod", SOME),
    *reductions("any", SOME),
    *reductions("all", SOME),
    *reductions("mean", INEXACT),
    *reductions("var", INEXACT),
    *reductions("std", INEXACT),
    *reductions("max", ORDERED, CUBES),
    *reductions("min", ORDERED, CUBES),
    *reductions("argmax", SOME_ORDERED, CUBES, (None, 0, -1)),
    *reductions("argmin", SOME_ORDERED, CUBES, (None, 0, -1)),
    both("var corrected", lambda xp, x: xp.var(x, axis=1, correction=1), CUBES[:2], FLOATS),
    both("reshape", lambda xp, x: xp.reshape(x, (x.shape[2], x.shape[0] * x.shape[1])), CUBES_OR_EMPTY),
    both("reshape transposed", lambda xp, x: xp.reshape(x.T, -1), CUBES),
    both("flatten", lambda xp, x: x.flatten(), CUBES_OR_EMPTY),
    both("squeeze", lambda xp, x: xp.squeeze(x, 1), [[(3, 1, 2)], [(1, 1)], [(0, 1)]]),
    both("expand_dims", lambda xp, x: xp.expand_dims(x, (0, -1)), UNARY),
    both("permute_dims", lambda xp, x: xp.permute_dims(x, (1, 2, 0)), CUBES_OR_EMPTY),
    both("moveaxis", lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)), CUBES_OR_EMPTY),
    both("matrix_transpose", lambda xp, x: xp.matrix_transpose(x), CUBES_OR_EMPTY),
    both("flip", lambda xp, x: xp.flip(x, (0, 2)), CUBES_OR_EMPTY),
    both("broadcast_to", lambda xp, x: xp.broadcast_to(x, (2, 3, 170)), [[(3, 1)], [()], [(170,)]]),
    both("concat", lambda xp, x, y: xp.concat([x, y, x], axis=1), [[(2, 3), (2, 1)], [(3, 37), (3, 0)]]),
    both("concat flat", lambda xp, x, y: xp.concat([x, y], axis=None), BINARY),
    both("stack", lambda xp, x, y: xp.stack([x, y, x], axis=-1), [[(2, 3)] * 2, [()] * 2, [(0,)] * 2, [(67,)] * 2]),
    both("unstack", lambda xp, x: xp.unstack(x, axis=1)[-1], CUBES),
    *indexings("by an element", np.s_[1, -1, 2]),
    *indexings("by slices", np.s_[1:, ::2, -2::-1]),
    *indexings("with new axes", np.s_[None, -1, ..., None, 1:3]),
    *indexings("of nothing", np.s_[:, 2:2]),
    *indexings("by repeats", np.s_[[1, 0, 1, -1], ..., ::-1]),
    *indexings("by arrays apart", np.s_[1, :, [[0], [3]]]),
    *indexings("by arrays together", np.s_[:, [[0], [2]], [1, 1, 3]]),
    *indexings("by a mask", np.s_[:, np.array([True, False, True])], CUBES[:1]),
    both("getitem by positions", from_positions, [[(2, 3, 4), (2, 5)], [(3, 5, 37), (2,)]], FLOATS),
    both(
        "setitem by positions",
        lambda xp, x, y: written(xp, x, xp.argmax(y, axis=0), y[0, :, None]),
        [[(2, 3), (2, 5)], [(4, 37), (3, 9)]],
        FLOATS,
    ),
    both("getitem overlapping", lambda xp, x: x[1:] * x[:-1] + x[[0, 0]].sum() * x[[[1]]], [[(4,)], [(67,)]], FLOATS),
    both("matmul", lambda xp, x, y: xp.matmul(x, y), [*PRODUCTS, [(2, 1, 9, 8), (3, 8, 11)]]),
    both("matmul of stacks", lambda xp, x, y: x @ y, [[(2, 1, 2, 3), (3, 3, 2)]], FLOATS),
    both("matmul with a vector", lambda xp, x, y: x @ y, [[(3,), (2, 3, 2)]], FLOATS),
    both("dot", lambda xp, x, y: xp.dot(x, y), [*PRODUCTS, [(), (3,)]]),
    both("dot of vectors", lambda xp, x, y: xp.dot(x, y), [[(3,), (3,)]], FLOATS),
    both("full", lambda xp, x: xp.full((2, 3), x), [[()], [(3,)]]),
    both("full_like", lambda xp, x, y: xp.full_like(x, y), [[(2, 3), ()]]),
    both("linspace", lambda xp, x, y: xp.linspace(x, y, 5), [[(), ()], [(3,), (2, 1)]], FLOATS),
    both("asarray", lambda xp, x, y: xp.asarray([[x, y], [y, y]]), [[(2,), (2,)], [(), ()]]),
    Row("tensor", wg.tensor, np.array, UNARY),
    Row("softmax", wg.nn.softmax, lambda x: softmax(x, -1), CUBES_OR_EMPTY, FLOATS),
    Row("softmax over 0", lambda x: wg.nn.softmax(x, axis=0), lambda x: softmax(x, 0), CUBES_OR_EMPTY, FLOATS),
    Row("log_softmax", wg.nn.log_softmax, lambda x: np.log(softmax(x, -1)), CUBES_OR_EMPTY, FLOATS),
    Row(
        "cross_entropy",
        lambda x: wg.nn.cross_entropy(x, np.arange(len(x)) % 3),
        cross_entropy,
        [[(4, 3)], [(9, 37)]],
        FLOATS,
    ),
]


def hermitian(xp, x):
    return x + xp.conj(x.mT)


def regular(xp, x):
    """A matrix that is far from singular."""
    return x + 8 * xp.eye(*x.shape[-2:], dtype=x.dtype)


def joined(xp, *parts):
    return xp.concat([xp.reshape(part, -1) for part in parts])


def linalg(name, call, cases, dtypes=INEXACT):
    return both(name, call, cases, dtypes, (-1, 1), tolerance=2000)


def from_scipy(name, domain):
    reference = lambda *xs: getattr(scipy.special, name)(*[x.astype(float) for x in xs]).astype(xs[0].dtype)
    cases = BINARY if name == "xlogy" else UNARY
    return Row(f"{name} from {domain[0]}", getattr(wg.special, name), reference, cases, FLOATS, domain)


def eigen(xp, x):
    """What does not depend on the phases of the eigenvectors."""
    w, v = xp.linalg.eigh(hermitian(xp, x))
    return (v * xp.exp(w)[..., None, :]) @ xp.conj(v.mT)


def singular(xp, x, full):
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


def added(x, index, parts):
    np.add.at(x := x.copy(), index, parts)
    return x


def start(xp, y):
    """0 or 1, from values, so that it is traced and batched."""
    return xp.argmax(y[:2])


SQUARES = [[(3, 3)], [(2, 1, 4, 4)], [(0, 2, 2)], [(1, 1)], [(0, 0)]]
OBLONGS = [[(4, 2)], [(2, 2, 4)], [(3, 3)], [(0, 3, 2)]]
SYSTEMS = [[(3, 3), (3, 2)], [(2, 3, 3), (3,)], [(3, 3), (2, 3, 1)], [(0, 0), (0, 2)]]
LINES = [[(2, 5)], [(3, 1)], [(0, 3)], [(3, 0)], [(2, 3, 67)]]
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
    *[from_scipy(name, (-4, 4)) for name in ("erf", "erfc", "log_ndtr")],
    *[from_scipy(name, domain) for name in ("gammaln", "digamma") for domain in ((0.2, 14), (-2.8, -2.2))],
    from_scipy("log_ndtr", (-19, -17)),
    from_scipy("erfinv", (-0.95, 0.95)),
    from_scipy("logit", (0.05, 0.95)),
    from_scipy("xlogy", (0.2, 3)),
    # Arranging
    both("broadcast_arrays", lambda xp, x, y: xp.stack(xp.broadcast_arrays(x, y)), BINARY),
    both("meshgrid", lambda xp, x, y: xp.stack(xp.meshgrid(x, y, x)), [[(2,), (3,)], [(0,), (1,)]]),
    both("repeat", lambda xp, x: xp.repeat(x, 2, axis=1), CUBES_OR_EMPTY),
    both("repeat unevenly", lambda xp, x: xp.repeat(x, [2, 0, 1], axis=1), CUBES[:1]),
    both("tile", lambda xp, x: xp.tile(x, (2, 1, 3)), UNARY),
    both("roll", lambda xp, x: xp.roll(x, (1, -6), axis=(0, 2)), CUBES_OR_EMPTY),
    both("roll flat", lambda xp, x: xp.roll(x, 4), UNARY),
    both("tril", lambda xp, x: xp.tril(x, k=-1), CUBES_OR_EMPTY),
    both("triu", lambda xp, x: xp.triu(x, k=1), CUBES_OR_EMPTY),
    both("split", lambda xp, x: joined(xp, *xp.split(x, [1, 3], axis=2)[::-1], xp.split(x, len(x))[-1]), CUBES),
    both("pad", lambda xp, x: xp.pad(x, [(1, 0), (0, 0), (2, 3)], constant_values=(1, 0)), CUBES_OR_EMPTY),
    *[
        both(f"pad by {mode}", lambda xp, x, mode=mode: xp.pad(x, (1, 5), mode), LINES[:2])
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ],
    # Positions
    *indexings("by a bool", np.s_[1, True, ..., [0, 2]]),
    both("setitem by a traced mask", lambda xp, x, y: written(xp, x, x > 0, y), [[(2, 3), ()], [(67,), ()]], FLOATS),
    both("take", lambda xp, x: xp.take(x, [[2, -1], [0, 0]], axis=1), CUBES[:2]),
    both(
        "take_along_axis", lambda xp, x, y: xp.take_along_axis(x, xp.argsort(y, axis=0)[:, :1], axis=0), PAIRS, FLOATS
    ),
    Row(
        "scatter_add",
        lambda x, y: wg.scatter_add(x, [2, 0, 2], y, axis=1),
        lambda x, y: added(x, np.s_[:, [2, 0, 2]], y),
        [[(2, 4), (2, 3)], [(3, 3, 37), (37,)]],
    ),
    Row(
        "scatter_add along",
        lambda x, y: wg.scatter_add(x, [[1, 0, 1], [1, 1, 0]], y),
        lambda x, y: added(x, ([[1, 0, 1], [1, 1, 0]], [0, 1, 2]), y),
        PAIRS[:1],
    ),
    Row(
        "segment_sum",
        lambda x: wg.segment_sum(x, [2, 0, 2], 4),
        lambda x: added(np.zeros_like(x, shape=(4, *x.shape[1:])), [2, 0, 2], x),
        [[(3, 2)], [(3,)], [(3, 0)]],
        INEXACT,
    ),
    Row(
        "dynamic_slice",
        lambda x, y: wg.dynamic_slice(x, [start(wg, y), 1, start(wg, y) - 4], (1, 2, 3)),
        lambda x, y: x[start(np, y) :, 1:, start(np, y) - 4 :][:1, :2, :3],
        [[(2, 3, 4), (2,)], [(3, 5, 37), (3,)]],
        FLOATS,
    ),
    Row(
        "dynamic_update_slice",
        lambda x, y: wg.dynamic_update_slice(x, y[None], (1, start(wg, y))),
        lambda x, y: written(np, x, np.s_[1, start(np, y) : start(np, y) + len(y)], y),
        [[(2, 4), (3,)], [(3, 67), (37,)]],
        FLOATS,
    ),
    # Order
    both("sort", lambda xp, x: xp.sort(x, axis=-1), LINES, ORDERED),
    both("argsort", lambda xp, x: xp.argsort(x, axis=0, stable=True), [[(67, 3)], *LINES], ORDERED),
    Row(
        "argsort descending",
        lambda x: wg.argsort(x, descending=True),
        lambda x: np.argsort(-x, stable=True),
        LINES,
        ("int8", *FLOATS),
    ),
    Row("top_k", lambda x: wg.top_k(x, 2, axis=1).values, lambda x: np.sort(x, 1)[:, :-3:-1], CUBES[:2], SOME_ORDERED),
    *[
        both(
            f"searchsorted {side}",
            lambda xp, x, y, side=side: xp.searchsorted(xp.sort(x), y, side=side),
            [[(5,), (2, 3)], [(0,), (2,)], [(1,), ()], [(67,), (37,)]],
            SOME_ORDERED,
        )
        for side in ("left", "right")
    ],
    both(
        "isin",
        lambda xp, x, y: xp.isin(xp.round(x), xp.round(y) * 2),
        [[(2, 3), (4,)], [(9,), (67,)], [(3,), (0,)]],
        ("int8", *INEXACT),
    ),
    *reductions("count_nonzero", SOME, axes=(None, 0)),
    *reductions("median", FLOATS, CUBES, (None, 0, -1, (0, 2))),
    both(
        "quantile",
        lambda xp, x, q: xp.quantile(x, q, axis=1),
        [[(2, 5), (3,)], [(3, 1), ()], [(3, 67), (2,)]],
        ("float64",),
        (0.1, 0.9),
    ),
    # Sequences and sums
    both("nansum", lambda xp, x: xp.nansum(xp.sqrt(x), axis=1), LINES, FLOATS),
    both("nanmean", lambda xp, x: xp.nanmean(xp.sqrt(x)), LINES, FLOATS),
    Row("logsumexp", lambda x: wg.logsumexp(x, 1), lambda x: np.log(np.exp(x).sum(1)), LINES, INEXACT),
    *[
        both(
            f"{name} along {axis}",
            lambda xp, x, name=name, axis=axis: getattr(xp, name)(x, axis=axis, include_initial=axis < 0),
            LINES,
            SOME,
            (-1.5, 1.5),
        )
        for name in ("cumulative_sum", "cumulative_prod")
        for axis in (0, -1)
    ],
    both("diff", lambda xp, x, y: xp.diff(x, n=2, axis=0, append=y), PAIRS),
    both(
        "interp",
        lambda xp, x, y, z: xp.interp(x, xp.sort(y), z),
        [[(7,), (4,), (4,)], [(2, 3), (1,), (1,)], [(67,), (37,), (37,)]],
        ("float64",),
    ),
    *[
        both(
            f"convolve {mode}",
            lambda xp, x, y, mode=mode: xp.convolve(x, y, mode),
            [[(5,), (2,)], [(3,), (4,)], [(1,), (1,)], [(67,), (37,)]],
            ("int64", *INEXACT),
        )
        for mode in ("full", "same", "valid")
    ],
    *[
        both(f"einsum {text}", lambda xp, *xs, text=text: xp.einsum(text, *xs), [shapes], ("int64", *INEXACT), (-1, 1))
        for text, shapes in EINSUMS.items()
    ],
    both(
        "tensordot",
        lambda xp, x, y: xp.tensordot(x, y, axes=([2, 0], [0, 1])),
        [[(2, 3, 4), (4, 2, 2)], [(0, 1, 2), (2, 0)]],
    ),
    both("vecdot", lambda xp, x, y: xp.vecdot(x, y), [[(2, 3), (3,)], [(0,), (0,)], [(4, 1, 67), (2, 67)]]),
    # Linear algebra
    linalg("cholesky", lambda xp, x: xp.linalg.cholesky(regular(xp, hermitian(xp, x))), SQUARES),
    linalg("cholesky upper", lambda xp, x: xp.linalg.cholesky(regular(xp, hermitian(xp, x)), upper=True), SQUARES[:1]),
    linalg("eigh", eigen, SQUARES),
    linalg("eigvalsh", lambda xp, x: xp.linalg.eigvalsh(hermitian(xp, x)), SQUARES),
    linalg("eig", lambda xp, x: as_complex(xp, joined(xp, *xp.linalg.eig(x))), SQUARES),
    linalg("eigvals", lambda xp, x: as_complex(xp, xp.linalg.eigvals(x)), SQUARES),
    *[
        linalg(f"svd of {case[0]}, {full}", lambda xp, x, full=full: singular(xp, x, full), [case])
        for case in OBLONGS
        for full in (False, True)
    ],
    *[
        linalg(f"qr of {case[0]}", lambda xp, x: joined(xp, *xp.linalg.qr(x), complete_qr(xp, x)), [case])
        for case in OBLONGS
    ],
    *[linalg(f"pinv of {case[0]}", lambda xp, x: xp.linalg.pinv(regular(xp, x)), [case]) for case in OBLONGS],
    linalg("svdvals", lambda xp, x: xp.linalg.svdvals(x), OBLONGS),
    linalg("matrix_rank", lambda xp, x: xp.linalg.matrix_rank(xp.concat([x, x], axis=-1)), OBLONGS),
    linalg("solve", lambda xp, x, y: xp.linalg.solve(regular(xp, x), y), SYSTEMS),
    linalg("inv", lambda xp, x: xp.linalg.inv(regular(xp, x)), SQUARES),
    linalg("det", lambda xp, x: xp.linalg.det(x), SQUARES),
    linalg("slogdet", lambda xp, x: joined(xp, *xp.linalg.slogdet(regular(xp, x))), SQUARES),
    *[
        linalg(f"matrix_power {n}", lambda xp, x, n=n: xp.linalg.matrix_power(regular(xp, x) / 8, n), SQUARES)
        for n in (0, 5, -2)
    ],
    Row(
        "solve_triangular",
        lambda x, y: wg.linalg.solve_triangular(regular(wg, x), y),
        lambda x, y: np.linalg.solve(np.triu(regular(np, x)), y),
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
    linalg(
        "lstsq",
        lambda xp, x, y: joined(xp, *xp.linalg.lstsq(regular(xp, x), y)[:2]),
        [[(4, 2), (4,)], [(5, 3), (5, 2)]],
    ),
    Row("expm", wg.linalg.expm, scipy.linalg.expm, SQUARES, INEXACT, (-1, 1), tolerance=2000),
    Row("expm with squarings", wg.linalg.expm, scipy.linalg.expm, SQUARES[:2], INEXACT, (-3, 0.5), tolerance=2000),
    linalg("cross", lambda xp, x, y: xp.linalg.cross(x, y, axis=-2), [[(3, 2), (3, 1)], [(0, 3, 1), (3, 1)]]),
    linalg("outer", lambda xp, x, y: xp.linalg.outer(x, y), [[(2,), (3,)], [(0,), (67,)]]),
    both("diagonal", lambda xp, x: xp.linalg.diagonal(x, offset=1), CUBES_OR_EMPTY),
    both("trace", lambda xp, x: xp.linalg.trace(x, offset=-1), CUBES_OR_EMPTY),
    *[
        linalg(f"vector_norm {p}", lambda xp, x, p=p: xp.linalg.vector_norm(x, axis=(0, 2), ord=p), CUBES[::2])
        for p in (2, 0, 1, 3, 0.5, -1, np.inf, -np.inf)
    ],
    *[
        linalg(f"matrix_norm {p}", lambda xp, x, p=p: xp.linalg.matrix_norm(x, ord=p, keepdims=True), CUBES)
        for p in ("fro", "nuc", 2, -2, 1, -1, np.inf)
    ],
    linalg("norm", lambda xp, x: xp.linalg.norm(x) + xp.linalg.norm(x, 1, (2, 0)) * xp.linalg.norm(x, 3, 2)[0], CUBES),
    # Fourier transforms
    *[
        both(
            f"{name} {n} {norm}",
            lambda xp, x, name=name, n=n, norm=norm: getattr(xp.fft, name)(x, n=n, axis=1, norm=norm),
            [[(2, 5)], [(0, 4)], [(1, 37, 2)]],
            FLOATS if name in ("rfft", "ihfft") else INEXACT,
        )
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
        for n, norm in ((None, "backward"), (3, "ortho"), (12, "forward"))
    ],
    *[
        both(
            name,
            lambda xp, x, name=name: getattr(xp.fft, name)(x, s=(3, 5), axes=(2, 0)),
            CUBES[:2],
            FLOATS if name == "rfftn" else INEXACT,
        )
        for name in ("fftn", "ifftn", "rfftn", "irfftn")
    ],
    *[
        both(name, lambda xp, x, name=name: getattr(xp.fft, name)(x), CUBES_OR_EMPTY)
        for name in ("fftshift", "ifftshift")
    ],
    *[
        both(name, lambda xp, x, name=name: getattr(xp.fft, name)(5, d=x), [[()]], ("float64",), (1, 2))
        for name in ("fftfreq", "rfftfreq")
    ],
]

# Public names that are not ops on tensors, and the primitives that only these reach. Each has tests of its own.


def network(name, call, reference, cases, domain=(-1.5, 1.5)):
    """A row of `nn`. `reference` takes PyTorch's tensors."""

    def on_arrays(*args):
        import torch  # slow, and few rows need it

        return reference(torch.nn.functional, *map(torch.tensor, args)).numpy()

    return Row(name, lambda *args: call(getattr(wg.nn, name.split()[0]), *args), on_arrays, cases, FLOATS, domain, 300)


def first(f, x, *rest):
    """With the channels where PyTorch has them."""
    return f(x.movedim(-1, 1), *rest).movedim(1, -1)


def kernel(w):
    return w.movedim((-1, -2), (0, 1))


def gated_step(_, x, h, u, w):
    import torch

    return torch.lstm_cell(x, (h, h / 2), u.T, w.T)[1] if w.shape[1] == 4 * len(w) else torch.gru_cell(x, h, u.T, w.T)


PLAIN = lambda f, *args: f(*args)
ROWS += [
    *[
        network(name, PLAIN, lambda f, x, name=name: getattr(f, name.replace("log_", "log"))(x), UNARY, (-6, 6))
        for name in ("leaky_relu", "elu", "selu", "gelu", "silu", "softplus", "log_sigmoid")
    ],
    network("gelu by tanh", lambda f, x: f(x, True), lambda f, x: f.gelu(x, approximate="tanh"), UNARY, (-6, 6)),
    *[
        network(name, PLAIN, lambda f, x, y, name=name: getattr(f, name)(x, y), [[(2, 3), (2, 3)], [(), ()]], domain)
        for name, domain in {
            "mse_loss": (-2, 2),
            "huber_loss": (-2, 2),
            "binary_cross_entropy": (0.1, 0.9),
            "binary_cross_entropy_with_logits": (0.1, 0.9),
        }.items()
    ],
    network("dense", PLAIN, lambda f, x, w, b: f.linear(x, w.T, b), [[(2, 4, 3), (3, 5), (5,)]]),
    network("embedding", lambda f, w: f([[2, 0], [2, 1]], w), lambda f, w: w[[[2, 0], [2, 1]], :], [[(3, 4)]]),
    network("layer_norm", PLAIN, lambda f, x, w, b: f.layer_norm(x, (5,), w, b), [[(2, 3, 5), (5,), (5,)]]),
    network("rms_norm", PLAIN, lambda f, x, w: f.rms_norm(x, (5,), w, 1e-6), [[(2, 3, 5), (5,)]]),
    network(
        "group_norm", lambda f, x, w: f(x, 2, w), lambda f, x, w: first(f.group_norm, x, 2, w), [[(2, 3, 4), (4,)]]
    ),
    network("batch_norm", PLAIN, lambda f, *xs: first(f.batch_norm, *xs), [[(2, 3, 4), (4,), (4,), (4,)]], (0.5, 2)),
    network(
        "conv1d",
        lambda f, x, w, b: f(x, w, b, padding="same", dilation=2),
        lambda f, x, w, b: first(f.conv1d, x, kernel(w), b, 1, "same", 2),
        [[(2, 6, 2), (3, 2, 3), (3,)], [(0, 6, 2), (3, 2, 3), (3,)], [(3, 40, 9), (5, 9, 17), (17,)]],
    ),
    network(
        "conv2d",
        lambda f, x, w: f(x, w, stride=(2, 1), padding=1, groups=2),
        lambda f, x, w: first(f.conv2d, x, kernel(w), None, (2, 1), 1, 1, 2),
        [[(2, 4, 3, 4), (3, 2, 2, 2)], [(1, 5, 5, 2), (1, 1, 1, 2)], [(2, 9, 8, 6), (3, 3, 3, 20)]],
    ),
    network(
        "conv_transpose1d",
        lambda f, x, w: f(x, w, stride=3, padding=1, output_padding=2),
        lambda f, x, w: first(f.conv_transpose1d, x, kernel(w), None, 3, 1, 2),
        [[(2, 4, 2), (4, 3, 2)]],
    ),
    network(
        "conv_transpose2d",
        lambda f, x, w: f(x, w, stride=2, dilation=(1, 2), groups=2),
        lambda f, x, w: first(f.conv_transpose2d, x, kernel(w), None, 2, 0, 0, 2, (1, 2)),
        [[(1, 2, 3, 4), (2, 2, 3, 4)]],
    ),
    network("max_pool1d", lambda f, x: f(x, 2), lambda f, x: first(f.max_pool1d, x, 2), [[(2, 7, 3)]]),
    network("avg_pool1d", lambda f, x: f(x, 3), lambda f, x: first(f.avg_pool1d, x, 3), [[(2, 7, 3)]]),
    network(
        "max_pool2d",
        lambda f, x: f(x, 3, stride=2, padding=1),
        lambda f, x: first(f.max_pool2d, x, 3, 2, 1),
        [[(2, 5, 4, 2)], [(1, 9, 9, 19)]],
    ),
    network(
        "avg_pool2d",
        lambda f, x: f(x, 3, stride=1, padding="same"),
        lambda f, x: first(f.avg_pool2d, x, 3, 1, 1, False, False),
        [[(2, 5, 4, 2)]],
    ),
    network(
        "scaled_dot_product_attention",
        lambda f, *xs: f(*xs, causal=True),
        lambda f, *xs: f.scaled_dot_product_attention(*xs, is_causal=True),
        [[(2, 3, 4), (2, 3, 4), (2, 3, 2)]],
    ),
    network(
        "lstm_cell", lambda f, x, h, *ws: f(x, (h, h / 2), *ws)[1][1], gated_step, [[(2, 3), (2, 2), (3, 8), (2, 8)]]
    ),
    network("gru_cell", lambda f, *xs: f(*xs)[0], gated_step, [[(2, 3), (2, 2), (3, 6), (2, 6)]]),
    Row("one_hot", lambda i: wg.nn.one_hot(i, 3), lambda i: np.eye(3, dtype="f")[i], UNARY, INTEGERS, (0, 3)),
]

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
# Those whose result has a size that depends on values are in test_arrays.py. The random ones have a table of their own.
NOT_OPS |= {"nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"}
NOT_OPS |= {"count", "threefry", "unit_float", "unit_margin", "gamma_sample"}
# Only jit's own tracing makes guards, and test_jit_python.py takes every path through them.
NOT_OPS |= {"guard"}
NOT_OPS |= {"folded", "addproduct"}  # what a convolution becomes in the compiler
# Collectives need an open axis, and are in test_parallel.py. What goes between ranks is in test_distributed.py.
NOT_OPS |= {"pmap", "pmax", "pmin", "all_gather", "all_to_all", "ppermute", "axis_index", "allgather", "alltoall"}
NOT_OPS |= {"root", "sparse_jacobian", "sparse_hessian"}
NOT_OPS |= {"devices", "device", "spread", "collect"}
NOT_OPS |= {"onlyzero"}  # the derivative of a callback, in test_callback.py
NOT_OPS |= {"dropout", "save", "load", "latest_checkpoint"}
NOT_OPS |= {"undifferentiable"}  # a NumPy function that we lack, in test_conversions.py
