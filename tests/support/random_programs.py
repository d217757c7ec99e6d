"""Seeded random programs that mix broadcasting, views, reductions, products, joins and writes."""

import math
import random

import numpy as np

import wengert as wg
from tests.support.assertions import assert_close, assert_same

SIZES = [1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64, 100, 257]
MAX_SIZE = 150_000  # enough elements for a kernel to use threads and two-stage reductions


def random_shape(rng):
    while math.prod(shape := tuple(rng.choices(SIZES, k=rng.choice([0, 1, 2, 2, 2, 3, 3, 4])))) > MAX_SIZE:
        pass
    return shape


def random_index(rng, shape):
    def part(size):
        start, stop = sorted(rng.choices(range(size + 1), k=2))
        choices = [slice(None), slice(None), slice(start, stop + 1), slice(None, None, rng.choice([-1, 2, -3]))]
        return rng.choice([*choices, rng.randrange(size)] if size else choices)

    return tuple(map(part, shape))


def broadcast_partner(rng, x, pool):
    """Return a tensor from the pool that broadcasts with `x` to at most `MAX_SIZE` elements."""
    for y in rng.sample(pool, len(pool)):
        try:
            if math.prod(np.broadcast_shapes(x.shape, y.shape)) <= MAX_SIZE:
                return y
        except ValueError:
            continue
    raise AssertionError("x is in the pool, and broadcasts with itself")


def apply_random_op(rng, pool):
    """Apply a random op to tensors from `pool`, and return the result."""
    x = rng.choice(pool[-3:] if rng.random() < 0.7 else pool)
    kind = rng.choice(
        ["unary", "binary", "binary", "where", "reduce", "normalize", "slice", "transpose", "reshape", "more"]
    )
    if kind == "more":
        kind = rng.choice(["matmul", "matmul", "concat", "write", "gather", "scatter", "cumulative", "complex", "fft"])
    axis = rng.randrange(x.ndim) if x.ndim else None
    if kind == "unary" or (not x.size and kind not in ("binary", "transpose")):
        return rng.choice([wg.sin, wg.tanh, wg.negative, wg.nn.sigmoid, lambda x: x * 0.5 + 1, lambda x: x * x / 4])(x)
    if kind == "binary" or not x.ndim:
        return rng.choice([wg.add, wg.subtract, lambda x, y: x * wg.cos(y)])(x, broadcast_partner(rng, x, pool))
    if kind == "where":
        mask = np.random.default_rng(rng.randrange(99)).random(x.shape[axis:]) < 0.5
        return wg.where(mask, x, broadcast_partner(rng, x, pool))
    if kind == "reduce":
        axes = tuple(n for n in range(x.ndim) if n == axis or rng.random() < 0.3)
        return rng.choice([wg.mean, wg.mean, wg.var])(x, axis=axes, keepdims=rng.random() < 0.5)
    if kind == "normalize":
        return rng.choice([wg.nn.softmax(x, axis), wg.nn.log_softmax(x), x - x.mean(-1, keepdims=True)])
    if kind == "slice":
        return x[random_index(rng, x.shape)]
    if kind == "transpose":
        return wg.permute_dims(x, rng.sample(range(x.ndim), x.ndim))
    if kind == "reshape":
        first = rng.choice([n for n in SIZES if x.size % n == 0])
        return x.reshape(rng.choice([(first, -1), (-1, first), (-1, 1, x.shape[-1])]))
    if kind == "matmul":
        right_factors = [
            y for y in pool if y.ndim == 2 and y.shape[0] == x.shape[-1] and x.size // len(y) * y.shape[1] < MAX_SIZE
        ]
        if right_factors:
            return x @ rng.choice(right_factors) / x.shape[-1]
        if x.ndim < 2 or x.size // x.shape[-1] * x.shape[-2] > MAX_SIZE:
            return wg.flip(x, axis)
        return x @ wg.sin(x).mT / x.shape[-1]
    if kind == "cumulative":
        return (
            wg.cumulative_sum(x, axis=axis) / x.shape[axis]
            if rng.random() < 0.7
            else wg.cumulative_prod(wg.cos(x), axis)
        )
    if kind == "complex":
        return (wg.exp(1j * x) / (2 + 1j * broadcast_partner(rng, x, pool))).mean(axis - x.ndim).imag
    if kind == "fft":
        return wg.fft.irfft(wg.fft.rfft(x, axis=axis) * 0.5j, x.shape[axis], axis)
    if kind == "concat":
        return (
            wg.concat([x[(*[slice(None)] * axis, slice(None, None, 2))], wg.tanh(x)], axis) if x.size < MAX_SIZE else -x
        )
    picks = (*[slice(None)] * axis, rng.choices(range(-x.shape[axis], x.shape[axis]), k=rng.choice([1, 3, 9])))
    if kind == "gather":
        return x[picks] if x.size < MAX_SIZE else -x
    index = random_index(rng, x.shape) if kind == "write" else picks
    changed = x.clone()
    changed[index] = wg.sin(x[index]) + x[index].sum() / max(x[index].size, 1)
    return changed


def random_program(seed):
    """Return a random function of float64 tensors, and arguments for it."""
    rng = random.Random(seed)
    shape = random_shape(rng)
    shapes = [shape, shape[rng.randrange(len(shape) + 1) :], (*shape[-1:], rng.choice(SIZES))]
    args = [wg.asarray(np.random.default_rng([seed, n]).standard_normal(shape)) for n, shape in enumerate(shapes)]

    def f(*xs):
        rng, pool = random.Random(seed), list(xs)
        for _ in range(rng.randrange(2, 16)):
            pool.append(apply_random_op(rng, pool))
        return [pool[-1], *rng.sample(pool, 2)]

    return f, args


def check_random_program(seed):
    """Assert that a random program has the same values and gradients with and without `jit`."""
    f, args = random_program(seed)
    loss = lambda *xs: sum(wg.sin(y).sum() for y in f(*xs))
    assert_same(wg.jit(f)(*args), f(*args), 1e-9)
    expected = wg.grad(loss, (0, 1, 2))(*args)
    compiled = wg.jit(wg.grad(loss, (0, 1, 2))) if seed % 2 else wg.grad(wg.jit(loss), (0, 1, 2))
    for actual_grad, expected_grad in zip(compiled(*args), expected, strict=True):
        scale = max(1, np.abs(expected_grad.numpy()).max(initial=0))
        assert_close(actual_grad / scale, expected_grad / scale, 1e-9)
