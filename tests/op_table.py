"""One row for each op and each way of using it. `test_ops.py` runs every check on every row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import wengert as wg

FLOATS = ("float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
NUMBERS = FLOATS + INTEGERS
BITS = ("bool", *INTEGERS)
ALL = ("bool", *NUMBERS)
# Ops that only move elements treat all dtypes of one width alike.
SOME = ("float32", "float64", "bool", "int8", "int64")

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
    pointwise: bool = False  # it is also tried on NaN, inf and the ends of each dtype's range


def unary(name, reference=None, dtypes=FLOATS, domain=(-3, 3)):
    ours = getattr(wg, name, None) or getattr(wg.nn, name)
    return Row(name, ours, reference or getattr(np, name), UNARY, dtypes, domain, pointwise=True)


def binary(name, dtypes=ALL):
    return Row(name, getattr(wg, name), getattr(np, name), BINARY, dtypes, pointwise=True)


def both(name, call, cases, dtypes=SOME, domain=(-3, 3)):
    """A row whose `call(library, *args)` is spelled the same for NumPy."""
    return Row(name, lambda *args: call(wg, *args), lambda *args: call(np, *args), cases, dtypes, domain)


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
    *[unary(name, dtypes=NUMBERS) for name in ("negative", "positive", "sign", "square", "round")],
    *[unary(name, dtypes=ALL) for name in ("abs", "floor", "ceil", "trunc", "isnan", "isinf", "isfinite")],
    unary("logical_not", dtypes=ALL),
    unary("bitwise_invert", dtypes=BITS),
    unary("relu", lambda x: np.where(x <= 0, 0, x), dtypes=NUMBERS),
    unary("sigmoid", lambda x: np.exp(-np.logaddexp(0, -x.astype(float))).astype(x.dtype)),
    *[binary(name) for name in ("add", "multiply", "maximum", "minimum", "logical_and", "logical_or", "logical_xor")],
    *[binary(name) for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")],
    *[binary(name, NUMBERS) for name in ("subtract", "floor_divide", "remainder")],
    *[binary(name, BITS) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")],
    *[binary(name, INTEGERS) for name in ("bitwise_left_shift", "bitwise_right_shift")],
    binary("divide", FLOATS),
    Row("pow", wg.pow, np.pow, BINARY, FLOATS, domain=(0.2, 3), pointwise=True),
    Row("pow of integers", wg.pow, np.pow, BINARY[:2], ("uint8", "int32"), domain=(0, 9)),
    *[
        both(f"pow to {n}", lambda xp, x, n=n: x**n, UNARY[:2], ("int64", *FLOATS), (-2.1, 1.5))
        for n in (0, 1, 2, 3, 4, 7)
    ],
    *[both(f"pow to {n}", lambda xp, x, n=n: x**n, UNARY[:2], FLOATS, (0.2, 3)) for n in (0.5, -1, -2.5)],
    both("pow of a number", lambda xp, x: 2.5**x, UNARY, FLOATS),
    both("where", lambda xp, x, y: xp.where(x > y, x, y), BINARY),
    both("where with a number", lambda xp, x: xp.where(x > 0, 2, x), UNARY, NUMBERS),
    both("clip", lambda xp, x, y: xp.clip(x, y, 2), BINARY, ("int32", *FLOATS)),
    both("clip from below", lambda xp, x: xp.clip(x, 1, None), UNARY, FLOATS),
    both("clip from above", lambda xp, x: xp.clip(x, None, 1), UNARY, FLOATS),
    *[both(f"astype {to}", lambda xp, x, to=to: xp.astype(x, to), UNARY[3:4], ALL, (0, 99)) for to in BITS],
    both("astype float64", lambda xp, x: xp.astype(x, "float64"), UNARY, ALL),
    both("astype float32", lambda xp, x: xp.astype(x, "float32"), UNARY, (*BITS, "float32")),
    *reductions("sum", ALL),
    *reductions("prod", SOME),
    *reductions("any", SOME),
    *reductions("all", SOME),
    *reductions("mean", FLOATS),
    *reductions("var", FLOATS),
    *reductions("std", FLOATS),
    *reductions("max", ALL, CUBES),
    *reductions("min", ALL, CUBES),
    *reductions("argmax", SOME, CUBES, (None, 0, -1)),
    *reductions("argmin", SOME, CUBES, (None, 0, -1)),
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

# Public names that are not ops on tensors, and the primitives that only these reach. Each has tests of its own.
NOT_OPS = {
    *("zeros", "ones", "empty", "zeros_like", "ones_like", "empty_like", "arange", "eye"),
    *("grad", "value_and_grad", "vjp", "jvp", "jacfwd", "jacrev", "hessian", "gradients", "watch"),
    *("jit", "make_program", "vmap", "psum", "pmean", "no_grad", "default_dtype", "reassign"),
}
