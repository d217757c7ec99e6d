"""Seeded random programs that mix broadcasting, views, reductions, products, joins and writes."""

import math
import random

import numpy as np

import wengert as wg

SIZES = [1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64, 100, 257]
LARGEST = 150_000  # elements: enough for threads and two-stage reductions


def random_shape(rng):
    while math.prod(shape := tuple(rng.choices(SIZES, k=rng.choice([0, 1, 2, 2, 2, 3, 3, 4])))) > LARGEST:
        pass
    return shape


def random_index(rng, shape):
    def part(size):
        start, stop = sorted(rng.choices(range(size + 1), k=2))
        choices = [slice(None), slice(None), slice(start, stop + 1), slice(None, None, rng.choice([-1, 2, -3]))]
        return rng.choice([*choices, rng.randrange(size)] if size else choices)

    return tuple(map(part, shape))


def partner(rng, x, pool):
    """A tensor from the pool that broadcasts with `x` to a moderate size."""
    for y in rng.sample(pool, len(pool)):
        try:
            if math.prod(np.broadcast_shapes(x.shape, y.shape)) <= LARGEST:
                return y
        except ValueError:
            continue
    raise AssertionError("x is in the pool, and fits itself")


def step(rng, pool):
    x = rng.choice(pool[-3:] if rng.random() < 0.7 else pool)
    kind = rng.choice(["unary", "binary", "binary", "where", "reduce", "normalise", "slice", "move", "reshape", "more"])
    if kind == "more":
        kind = rng.choice(["matmul", "matmul", "concat", "write", "gather", "scatter", "running", "complex", "host"])
    axis = rng.randrange(x.ndim) if x.ndim else None
    if kind == "unary" or (not x.size and kind not in ("binary", "move")):
        return rng.choice([wg.sin, wg.tanh, wg.negative, wg.nn.sigmoid, lambda x: x * 0.5 + 1, lambda x: x * x / 4])(x)
    if kind == "binary" or not x.ndim:
        return rng.choice([wg.add, wg.subtract, lambda x, y: x * wg.cos(y)])(x, partner(rng, x, pool))
    if kind == "where":
        mask = np.random.default_rng(rng.randrange(99)).random(x.shape[axis:]) < 0.5
        return wg.where(mask, x, partner(rng, x, pool))
    if kind == "reduce":
        axes = tuple(n for n in range(x.ndim) if n == axis or rng.random() < 0.3)
        return rng.choice([wg.mean, wg.mean, wg.var])(x, axis=axes, keepdims=rng.random() < 0.5)
    if kind == "normalise":
        return rng.choice([wg.nn.softmax(x, axis), wg.nn.log_softmax(x), x - x.mean(-1, keepdims=True)])
    if kind == "slice":
        return x[random_index(rng, x.shape)]
    if kind == "move":
        return wg.permute_dims(x, rng.sample(range(x.ndim), x.ndim))
    if kind == "reshape":
        first = rng.choice([n for n in SIZES if x.size % n == 0])
        return x.reshape(rng.choice([(first, -1), (-1, first), (-1, 1, x.shape[-1])]))
    if kind == "matmul":
        fitting = [
            y for y in pool if y.ndim == 2 and y.shape[0] == x.shape[-1] and x.size // len(y) * y.shape[1] < LARGEST
        ]
        if fitting:
            return x @ rng.choice(fitting) / x.shape[-1]
        if x.ndim < 2 or x.size // x.shape[-1] * x.shape[-2] > LARGEST:
            return wg.flip(x, axis)
        return x @ wg.sin(x).mT / x.shape[-1]
    if kind == "running":
        return (
            wg.cumulative_sum(x, axis=axis) / x.shape[axis]
            if rng.random() < 0.7
            else wg.cumulative_prod(wg.cos(x), axis)
        )
    if kind == "complex":
        return (wg.exp(1j * x) / (2 + 1j * partner(rng, x, pool))).mean(axis - x.ndim).imag
    if kind == "host":
        return wg.fft.irfft(wg.fft.rfft(x, axis=axis) * 0.5j, x.shape[axis], axis)
    if kind == "concat":
        return (
            wg.concat([x[(*[slice(None)] * axis, slice(None, None, 2))], wg.tanh(x)], axis) if x.size < LARGEST else -x
        )
    picks = (*[slice(None)] * axis, rng.choices(range(-x.shape[axis], x.shape[axis]), k=rng.choice([1, 3, 9])))
    if kind == "gather":
        return x[picks] if x.size < LARGEST else -x
    index, changed = random_index(rng, x.shape) if kind == "write" else picks, x.clone()
    changed[index] = wg.sin(x[index]) + x[index].sum() / max(x[index].size, 1)
    return changed


def random_program(seed):
    """A function of float64 tensors, and its arguments."""
    rng = random.Random(seed)
    shape = random_shape(rng)
    shapes = [shape, shape[rng.randrange(len(shape) + 1) :], (*shape[-1:], rng.choice(SIZES))]
    args = [wg.asarray(np.random.default_rng([seed, n]).standard_normal(shape)) for n, shape in enumerate(shapes)]

    def f(*xs):
        rng, pool = random.Random(seed), list(xs)
        for _ in range(rng.randrange(2, 16)):
            pool.append(step(rng, pool))
        return [pool[-1], *rng.sample(pool, 2)]

    return f, args
