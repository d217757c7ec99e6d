"""The steps of the random programs in `dynamic_programs`.

A step is a function from `Operands` to a tensor of moderate values in the operands' dtype. Its random choices depend on
ranks but never on sizes, so that it is the same computation at every size, and it reads no size as a Python int.
"""

import math
import random
from typing import NamedTuple

import numpy as np

import wengert as wg
from wengert.core.sizes.numbers import bounds

MAX_ELEMENTS = 300_000
MAX_LOOP_STEPS = 130  # Eager code runs each step of a loop in Python.
EXACT_DTYPES = [wg.bool, wg.int8, wg.uint8, wg.int16, wg.uint32, wg.int64, wg.float16, wg.bfloat16, wg.float32]


class UnsuitableError(Exception):
    """The step does not apply to these operands."""


class Operands(NamedTuple):
    """`y` broadcasts to `x`, and `z` has any shape. `number` is a small natural number, which `jit` traces."""

    rng: random.Random
    x: wg.Tensor
    y: wg.Tensor
    z: wg.Tensor
    number: int

    def axis(self):
        require(self.x.ndim)
        return self.rng.randrange(self.x.ndim)

    def filled_axis(self):
        """Return an axis that is not empty."""
        axis = self.axis()
        require(bounds(self.x.shape[axis])[1] > 0)
        return axis

    def axes(self):
        first = self.axis()
        return tuple(axis for axis in range(self.x.ndim) if self.rng.random() < 0.3 or axis == first)


def require(condition):
    if not condition:
        raise UnsuitableError


def require_at_most(size, limit):
    """Eager code has checked the limit, so a symbolic size passes without a guard."""
    require(bounds(size)[0] <= limit)


def along(axis, index):
    return (*[slice(None)] * axis, index)


def average(x, axis=None, keepdims=False):
    """Like the mean, but 0 for no elements."""
    axes = range(x.ndim) if axis is None else axis
    return x.sum(axis, keepdims=keepdims) / (math.prod(x.shape[n] for n in axes) + 1)


def positions(shape):
    return wg.arange(math.prod(shape)).reshape(shape)


def scrambled(o, shape):
    """Return integers from 0 to 100 that depend on the traced number, and on no rounding."""
    return (positions(shape) * o.rng.randrange(1, 101) + o.number * 37) % 101


def jittered(o):
    """Return `x` with its elements apart from each other and from round numbers, where rounding could flip a choice."""
    return o.x + wg.sin(positions(o.x.shape).astype(o.x.dtype) * o.rng.uniform(1, 2) + 1)


def weights(o, *shape):
    return wg.asarray(np.random.default_rng(o.rng.randrange(99)).standard_normal(shape), dtype=o.x.dtype)


# Steps that only move or select elements, and so take any dtype


def sliced(o):
    def part(n):
        with_step = slice(o.rng.choice([None, 1]), None, o.rng.choice([-1, 2, 3, -2]))
        halves = [slice(n // 2), slice(n // 2, None), slice(n // 3, n - n // 3)]
        return o.rng.choice([slice(None), slice(None), with_step, with_step, slice(1, None), slice(-2), *halves])

    return o.x[tuple(map(part, o.x.shape))]


def shortened(o):
    """Leave 0 or 1 elements of the shortest dynamic axes."""
    return o.x[tuple(o.rng.choice([slice(None), slice(1, None), slice(2, None), slice(n // 3)]) for n in o.x.shape)]


def indexed(o):
    axis = o.filled_axis()
    return o.x[along(axis, o.rng.choice([0, -1, o.x.shape[axis] // 2, o.number % o.x.shape[axis]]))]


def transposed(o):
    return wg.permute_dims(o.x, o.rng.sample(range(o.x.ndim), o.x.ndim))


def reshaped(o):
    x, axis = o.x, o.axis()
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    match o.rng.randrange(4):
        case 0:
            return x.reshape(math.prod(before), n * math.prod(after))
        case 1:
            return x.reshape(x.shape[::-1])
        case 2:
            group = o.rng.choice([2, 3, 8])
            return x[along(axis, slice(n // group * group))].reshape(*before, n // group, group, *after)
    return x.reshape(-1)


def joined(o):
    axis, other = o.axis(), wg.broadcast_to(o.y, o.x.shape)
    if o.rng.random() < 0.3:
        return wg.stack([o.x, other], axis)
    return wg.concat(o.rng.sample([o.x, other[along(axis, slice(None, None, 2))], wg.flip(o.x, axis)], 2), axis)


def padded(o):
    axis = o.axis()
    widths = [o.rng.choice([0, 1, 3, o.x.shape[axis] // 2]) for _ in range(2)]
    return wg.pad(o.x, [widths if n == axis else (0, 0) for n in range(o.x.ndim)])


def rolled(o):
    return wg.roll(o.x, o.rng.choice([1, -1]), axis=o.filled_axis())


def repeated(o):
    return wg.repeat(o.x, 2, axis=o.axis()) if o.rng.random() < 0.5 else wg.tile(o.x, (2,))


def triangle(o):
    require(o.x.ndim >= 2)
    return o.rng.choice([wg.tril, wg.triu])(o.x, k=o.rng.choice([-1, 0, 2]))


def selected(o):
    return wg.where(scrambled(o, o.x.shape[o.axis() :]) < 50, o.x, o.y)


def random_indices(o, size):
    count = o.rng.choice([1, 3, 9, size, size // 2, *o.z.shape[:1]])
    require_at_most(count * o.x.size, MAX_ELEMENTS * bounds(size)[1])
    return scrambled(o, (count,)) * 997 % (2 * size) - size


def gathered(o):
    axis = o.filled_axis()
    if o.rng.random() < 0.3:
        return wg.take_along_axis(o.x, scrambled(o, o.x.shape) % o.x.shape[axis], axis=axis)
    return o.x[along(axis, random_indices(o, o.x.shape[axis]))]


def written(o):
    x, seed = o.x.clone(), o.rng.random()
    part = lambda x: sliced(o._replace(rng=random.Random(seed), x=x))
    require(x.ndim)
    part(x)[...] = wg.flip(part(wg.broadcast_to(o.y, x.shape)), o.axis())
    return x


def scattered(o):
    x, axis = o.x.clone(), o.filled_axis()
    index = along(axis, random_indices(o, x.shape[axis]))
    x[index] = wg.flip(wg.broadcast_to(o.y, x.shape))[index]
    return x


MOVES = [sliced, shortened, indexed, transposed, reshaped, joined, padded, rolled, repeated, triangle, selected]
MOVES += [gathered, written, scattered]


# Steps that are smooth functions of their operands


def unary(o):
    functions = [wg.sin, wg.tanh, wg.nn.sigmoid, wg.nn.gelu, lambda x: x * 0.5 + 1, lambda x: wg.log1p(x * x)]
    return o.rng.choice(functions)(o.x)


def binary(o):
    return o.rng.choice([wg.add, wg.subtract, lambda x, y: x * wg.cos(y), lambda x, y: x / (1 + y * y)])(o.x, o.y)


def outer(o):
    require(o.z.ndim)
    require_at_most(o.x.size * o.z.shape[0], MAX_ELEMENTS)
    column = average(o.z, tuple(range(1, o.z.ndim)))
    return o.x[..., None] * wg.cos(column)


def with_sizes(o):
    n = o.x.shape[axis := o.axis()]
    ramp = wg.arange(n, dtype=o.x.dtype).reshape(n, *[1] * (o.x.ndim - axis - 1))
    return o.x * (n // 2 / (n + 1)) + ramp / (n + 1) + n % 3


def reduced(o):
    return average(o.x, o.axes(), keepdims=o.rng.random() < 0.5)


def moments(o):
    return o.rng.choice([wg.mean, wg.var])(o.x, axis=o.filled_axis(), keepdims=o.rng.random() < 0.5)


def normalized(o):
    axis = o.filled_axis()
    centered = lambda x, axis: x - x.mean(axis, keepdims=True)
    return o.rng.choice([wg.nn.softmax, wg.nn.log_softmax, centered])(o.x, axis)


def product(a, b):
    require_at_most(math.prod(a.shape[:-1]) * b.shape[-1], MAX_ELEMENTS)
    return wg.tanh(a @ b / (a.shape[-1] + 1) ** 0.5)


def matmul(o):
    """Multiply by a matrix with a dynamic number of columns."""
    require(o.x.ndim and o.z.ndim)
    depth, columns = o.x.shape[-1], o.z.shape[-1]
    require_at_most(depth * columns, MAX_ELEMENTS)
    left, right = average(o.x, tuple(range(o.x.ndim - 1))), average(o.z, tuple(range(o.z.ndim - 1)))
    if o.rng.random() < 0.5:
        return product(o.x, wg.sin(left[:, None] + right + scrambled(o, (depth, columns))))
    return product(o.x, wg.sin(right[:, None] + left + scrambled(o, (columns, depth))).T)


def gram(o):
    require(o.x.ndim >= 2)
    other = wg.broadcast_to(o.y, o.x.shape) if o.rng.random() < 0.5 else wg.sin(o.x)
    return product(o.x, other.mT) if o.rng.random() < 0.5 else product(o.x.mT, other)


def dense(o):
    """Multiply by static weights, which is a product with a dynamic number of rows."""
    depth, columns = o.rng.choice([1, 3, 8, 20]), o.rng.choice([1, 2, 7, 16, 40])
    require_at_most(o.x.size * depth, MAX_ELEMENTS)
    return product(wg.sin(o.x[..., None] * weights(o, depth)), weights(o, depth, columns))


def convolved(o):
    require(o.x.ndim in (2, 3))
    require(bounds(o.x.size)[1] > 0)
    require_at_most(o.x.size * 5, MAX_ELEMENTS)
    convolve, window = (wg.nn.conv1d, [3]) if o.x.ndim == 2 else (wg.nn.conv2d, [3, 2])
    images = wg.stack([o.x, wg.cos(o.x)], -1)
    kernel = weights(o, *window, 2, o.rng.choice([1, 5])) / 3
    return convolve(images, kernel, stride=o.rng.choice([1, 2]), padding="same")


def cumulative(o):
    axis = o.axis()
    if o.rng.random() < 0.7:
        return wg.cumulative_sum(o.x, axis=axis, include_initial=o.rng.random() < 0.3) / (o.x.shape[axis] + 1)
    return wg.cumulative_prod(wg.cos(o.x), axis=axis)


def segment_sums(o):
    require(o.x.ndim and bounds(n := o.x.shape[0])[1] > 0)
    return wg.tanh(wg.scatter_add(o.x, scrambled(o, (n,)) * 997 % n, wg.sin(o.x + o.y) / (1 + n // 101)))


def through_complex(o):
    z = o.rng.choice(MOVES)(o._replace(x=wg.exp(1j * o.x) / (2 + 1j * o.y), y=o.y * 1j))
    return (average(z, (0,)) if z.ndim and o.rng.random() < 0.5 else z * z).imag


def fourier(o):
    axis = o.filled_axis()
    return wg.fft.ifft(wg.fft.fft(o.x, axis=axis) * (0.5 + 0.5j), axis=axis).real


SMOOTH = [unary, binary, binary, outer, with_sizes, reduced, reduced, moments, normalized, matmul, gram, dense]
SMOOTH += [convolved, cumulative, segment_sums, through_complex, fourier]


# Steps that jump. They need float64, in which rounding hardly ever decides on which side of a jump a value lies.


def extremum(o):
    return o.rng.choice([wg.max, wg.min])(jittered(o), axis=o.filled_axis(), keepdims=o.rng.random() < 0.5)


def arg_extremum(o):
    axis = o.filled_axis()
    return wg.take_along_axis(o.x, o.rng.choice([wg.argmax, wg.argmin])(jittered(o), axis=axis, keepdims=True), axis)


def ordered(o):
    return wg.sort(jittered(o), axis=o.axis(), descending=o.rng.random() < 0.5)


def in_another_dtype(o):
    """Compute on small whole numbers, for which every dtype is exact, or rounds only the result of a sum."""
    dtype = o.rng.choice(EXACT_DTYPES)
    whole = lambda x: wg.floor(2 + 1.9 * wg.sin(jittered(o._replace(x=x)) * 5)).astype(wg.int8).astype(dtype)
    o = o._replace(x=whole(o.x), y=whole(o.y))
    x = o.rng.choice(MOVES)(o)
    o = o._replace(x=x)
    functions = [
        lambda: x,
        lambda: wg.maximum(x, wg.flip(x)),
        lambda: x * wg.flip(x),
        lambda: 7 // (x.astype(wg.int8) + 1) if dtype == wg.bool else 7 // (x + 1),
        lambda: x.sum(o.axes()),
        lambda: x.max(o.filled_axis()),
        lambda: wg.argmin(x, axis=o.filled_axis()),
        lambda: o.rng.choice([wg.any, wg.all])(x > 0, axis=o.axes()),
        lambda: wg.argsort(x, axis=o.axis()),
        lambda: wg.cumulative_sum(x, axis=o.axis()),
        lambda: (x[..., None, :] @ x[..., None]) if x.ndim else x,
    ]
    return wg.sin(wg.minimum(o.rng.choice(functions)().astype(wg.float64), 1e6))


JUMPS = [extremum, arg_extremum, ordered, in_another_dtype, in_another_dtype, in_another_dtype]


# Steps whose sizes are computed from data. The sizes are often 0 or 1.


def random_mask(o, shape):
    return scrambled(o, shape) < o.rng.choice([3, 10, 50, 90])


def masked(o):
    axis = o.axis()
    if o.rng.random() < 0.5:
        return o.x[random_mask(o, o.x.shape[: axis + 1])]
    return o.x[along(axis, random_mask(o, o.x.shape[axis : axis + 1]))]


def masked_write(o):
    x, mask = o.x.clone(), random_mask(o, o.x.shape[: o.axis() + 1])
    x[mask] = wg.sin(x[mask]) + average(x[mask])
    return x


def nonzero_positions(o):
    axis = o.axis()
    return wg.sin(wg.nonzero(random_mask(o, o.x.shape))[axis].astype(o.x.dtype)) + average(o.x)


def traced_slice(o):
    n = o.number
    return o.x[along(o.axis(), o.rng.choice([slice(n), slice(n, None), slice(n, n + 2), slice(1, 2 * n, 2)]))]


def traced_write(o):
    x, index = o.x.clone(), along(o.axis(), slice(o.number, o.number + o.rng.choice([1, 4])))
    x[index] = wg.cos(x[index])
    return x


COMPUTED_SIZES = [masked, masked, masked_write, nonzero_positions, traced_slice, traced_write]


# Steps that apply control flow or a transform to another step


def random_body(o):
    """Return a function of `x` and a scalar, whose result has the shape of `x`."""
    step, seed = o.rng.choice(MOVES + SMOOTH), o.rng.random()

    def body(x, scalar):
        result = step(o._replace(rng=random.Random(seed), x=x, y=wg.cos(x) * scalar))
        return wg.tanh(result + scalar if step in SAME_SHAPE else x * scalar + average(wg.sin(result)))

    return body


def optional_body(o):
    """Return a body that suits `x`. Eager code may never run it, but `jit` traces it all the same."""
    body = random_body(o)
    body(o.x, 0.5)
    return body


def scanned(o):
    xs, body = wg.moveaxis(o.x, o.axis(), 0), random_body(o)
    require_at_most(xs.shape[0], MAX_LOOP_STEPS)
    body(average(xs, (0,)), 0.5)  # As in `optional_body`, because `xs` may be empty.
    step = lambda carry, x: (body(carry / 2 + x, 0.5), carry * x)
    last, ys = wg.scan(step, average(xs, (0,)), xs, reverse=o.rng.random() < 0.5)
    return ys + last


def counted_loop(o):
    body, count = optional_body(o), o.rng.choice([2, o.number % 3, o.x.shape[o.axis()] % 4])
    return wg.fori_loop(0, count, lambda i, x: body(x, wg.cos(average(o.z) + i)), o.x)


def conditional_loop(o):
    body, scalar = optional_body(o), average(o.z)
    return wg.while_loop(lambda s: s[0] < o.number % 3, lambda s: (s[0] + 1, body(s[1], scalar)), (0, o.x))[1]


def branched(o):
    return wg.cond(o.number % 2 == 0, optional_body(o), optional_body(o), o.x, average(o.z))


def mapped(o):
    return wg.vmap(random_body(o), (o.axis(), None))(o.x, average(o.z))


def differentiated(o):
    body, scalar = random_body(o), average(o.z)
    if o.rng.random() < 0.5:
        return wg.tanh(wg.jvp(body, (o.x, scalar), (wg.cos(o.x), scalar))[1])
    return wg.tanh(wg.grad(lambda x: wg.sin(body(x, scalar)).sum())(o.x))


def rematerialized(o):
    return wg.remat(random_body(o))(o.x, average(o.z))


SAME_SHAPE = [rolled, triangle, selected, written, scattered, unary, binary, with_sizes, normalized, segment_sums]
NESTED = [scanned, counted_loop, conditional_loop, branched, mapped, differentiated, rematerialized]
STEPS = {step.__name__: step for step in MOVES + SMOOTH + JUMPS + COMPUTED_SIZES + NESTED}


def names_for(dtype, has_computed_sizes):
    """Return the names of the steps that a program may use, each as often as it should be drawn."""
    steps = MOVES + SMOOTH + NESTED + JUMPS * (dtype is np.float64) + COMPUTED_SIZES * has_computed_sizes
    return [step.__name__ for step in steps]
