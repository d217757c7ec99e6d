"""Random programs from the op table, with control flow and nested transforms, compiled and eager.

Set `WENGERT_PROGRAMS=20000 WENGERT_SEED=1` for a long run, of about 40 minutes.
"""

import math
import os
from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, seed, settings, strategies as st

import wengert as wg
from tests.support.inputs import normal
from tests.support.op_table import ROWS

TABLE = {row.name: row for row in ROWS}
POINTWISE = [row.name for row in ROWS if row.pointwise]
EXACT_DTYPES = ("float64", "float64", "float64", "complex128", "int64", "int8", "uint32", "bool")

numbers = st.integers(0, 999)
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 8, 17, 0, 33]), max_size=3).map(tuple)


def steps(depth):
    """A step is its name, a number that decides its operands and details, and for some the blocks inside it."""
    kinds = [st.tuples(st.sampled_from(names), numbers) for names in (list(TABLE), POINTWISE, list(SIMPLE))]
    if not depth:
        return st.one_of(kinds)
    inner = st.lists(steps(depth - 1), min_size=1, max_size=2)
    return st.one_of(*kinds, *[st.tuples(st.sampled_from(list(names)), numbers, inner) for names in (FLOW, TRANSFORMS)])


def fitted(x, shape):
    """The elements of `x`, thinned out or repeated to `shape`."""
    size, flat = math.prod(shape), x.reshape(-1)
    if not x.size or not size:
        return wg.zeros(shape, dtype=wg.float64) + x.sum()
    flat = (
        flat[:: x.size // size] if x.size >= size else wg.broadcast_to(flat, (size // x.size + 1, x.size)).reshape(-1)
    )
    return flat[:size].reshape(shape)


def squashed(x):
    """Between -1 and 1."""
    return 2 * x / (1 + x * x)


def tamed(y):
    """Any result as float64 of moderate size, so that rounding errors do not grow from step to step."""
    y = y.real + y.imag / 2 if y.dtype.kind == "c" else y.astype(wg.float64)
    y = wg.where(wg.isfinite(y), y, 0.5)
    return squashed(y / 3) * 2


def apply_row(row, rng, x, y):
    case, (low, high) = row.cases[rng.integers(len(row.cases))], row.domain
    args = [x, *[y] * (len(case) - 1)]
    if row.pointwise:
        case = [args[0].shape, *[args[0].shape[rng.integers(3) :] for _ in case[1:]]]
    dtype = rng.choice([name for name in EXACT_DTYPES if name in row.dtypes] or row.dtypes)
    low = max(low, 0) if dtype.startswith("u") else low

    def operand(x, shape):
        # The noise keeps values apart from each other and from integers, where an op may jump.
        wave = lambda: squashed(fitted(x, shape) + rng.uniform(-3, 3, shape))
        inside = low + (high - low) * (0.5 + 0.45 * wave())
        if dtype == "bool":
            return wave() > 0
        return inside + 1j * wave() if dtype == "complex128" else inside.astype(dtype)

    results = wg.tree.leaves(row.ours(*map(operand, args, case)))
    return tamed(results[rng.integers(len(results))])


def sliced(rng, x, y):
    part = lambda n: [slice(None), slice(None, None, -1), slice(n // 3, None, 2), *[n // 2] * (n > 0)]
    return x[tuple(choices[rng.integers(len(choices))] for choices in map(part, x.shape))]


def written(rng, x, y):
    x = x.clone()
    view = sliced(rng, x, y)
    view *= fitted(y, view.shape)
    return x


def picked(rng, x, y):
    return x.reshape(-1)[wg.argmax(y.reshape(-1) + rng.normal(size=y.size)) % x.size] if x.size and y.size else x


SIMPLE = {
    "slicing": sliced,
    "writing": written,
    "picking": picked,
    "permuting": lambda rng, x, y: wg.permute_dims(x, rng.permutation(x.ndim).tolist()),
    "broadcasting": lambda rng, x, y: x[..., None] * fitted(y, (3,)) if x.size < 2000 else x,
    "adding": lambda rng, x, y: x + fitted(y, tuple(n if rng.random() < 0.6 else 1 for n in x.shape)),
    "summing": lambda rng, x, y: tamed(
        x.sum([n for n in range(x.ndim) if rng.random() < 0.5], keepdims=rng.random() < 0.5)
    ),
}


def sign(rng, x):
    return wg.sin(x.sum() + rng.uniform(0, 6)) > 0


def scanned(rng, f, x, y):
    def step(carry, element):
        new = f(carry, element)
        return new, new.sum() * element

    last, ys = wg.scan(step, x, fitted(y, (rng.integers(4), 2)), reverse=rng.random() < 0.5)
    return last + tamed(ys.sum())


def repeated(rng, f, x, y):
    steps = 1 + sign(rng, y).astype(wg.int64) * 2
    return wg.while_loop(lambda state: state[0] < steps, lambda state: (state[0] + 1, f(state[1], y)), (0, x))[1]


def with_state(rng, f, x, y):
    total = wg.zeros_like(x)
    last = wg.fori_loop(0, 2, lambda i, x: f(total.__iadd__(x * i), y), x)
    return last + total


def guarded(rng, f, x, y):
    flag = sign(rng, y)
    try:
        is_taken = bool(flag)
    except TypeError:  # inside vmap or a traced body
        return wg.cond(flag, f, lambda x, y: -x, x, y)
    return f(x, y) if is_taken else -x


# `f(x, y)` has the shape of `x`.
FLOW = {
    "scan": scanned,
    "while_loop": repeated,
    "fori_loop": with_state,
    "cond": lambda rng, f, x, y: wg.cond(sign(rng, y), f, lambda x, y: x / 2, x, y),
    "switch": lambda rng, f, x, y: wg.switch(sign(rng, x) + 1 * sign(rng, y), [wg.cos, lambda x: f(x, y), wg.sin], x),
    "remat": lambda rng, f, x, y: wg.remat(f)(x, y),
    "if": guarded,
}


def taped(rng, f, x, y):
    with wg.GradientTape() as tape:
        tape.watch(x)
        total = squashed(f(x, y) + x).sum()
    return tape.gradient(total, x)


TRANSFORMS = {
    "grad": lambda rng, f, x, y: wg.grad(lambda x, y: squashed(f(x, y)).sum(), int(rng.integers(2)))(x, y),
    "jvp": lambda rng, f, x, y: wg.jvp(f, (x, y), (1 + x, 1 - y))[1],
    "vjp": lambda rng, f, x, y: wg.vjp(lambda x: f(x, y), x)[1](1 + x)[0],
    "tape": taped,
    "vmap": lambda rng, f, x, y: wg.vmap(f, (-1, None))(x, y) if x.ndim else f(x, y),
    "vmap of the other": lambda rng, f, x, y: wg.vmap(f, (None, 0))(x, fitted(y, (2, 3))),
    "jit": lambda rng, f, x, y: wg.jit(f)(x, y),
}


def looked_up(block):
    """With functions for the names, so that jit need not watch the whole table for rebinding."""
    known = {name: partial(apply_row, row) for name, row in TABLE.items()} | SIMPLE | FLOW | TRANSFORMS
    return [(known[name], number, *map(looked_up, inner)) for name, number, *inner in block]


def run(block, *args):
    pool = list(args)
    for step, number, *inner in block:
        rng = np.random.default_rng(number)
        x, y, z = pool[-1], *[pool[rng.integers(len(pool))] for _ in range(2)]
        f = lambda x, y, inner=inner, z=z: fitted(run(*inner, z, y, x), x.shape)
        pool.append(tamed(step(rng, f, x, y)) if inner else step(rng, x, y))
    return pool[-1] + tamed(pool[-2].sum())


def distance(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    a, b = actual.numpy(), expected.numpy()
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(abs(a - b), nan=1) / (1 + abs(b))).max(
        initial=0
    )


AROUND = {
    "nothing": lambda f: f,
    "grad": lambda f: wg.grad(lambda x, y: squashed(f(x, y)).sum()),
    "jvp": lambda f: lambda x, y: wg.jvp(f, (x, y), (y.sum() + x, y))[1],
}


@pytest.mark.heavy
@seed(int(os.environ.get("WENGERT_SEED", 0)))
@settings(
    max_examples=int(os.environ.get("WENGERT_PROGRAMS", 100)),
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(steps(2), min_size=1, max_size=4), shapes, shapes, st.sampled_from(list(AROUND)))
def test_jit_matches_eager(block, first, second, around):
    f, outer = partial(run, looked_up(block)), AROUND[around]
    compiled = outer(wg.jit(f))
    for salt in (0, 1):  # the second call uses the trace again, unless a guard fails
        x, y = wg.asarray(normal(*first, seed=salt)), wg.asarray(normal(*second, seed=salt + 2))
        with wg.no_jit():
            expected = outer(f)(x, y)
        if (error := distance(compiled(x, y), expected)) > 1e-8:
            with wg.no_jit():  # a program that is as sensitive to its input as that tells nothing
                assume(distance(outer(f)(x + 1e-12, y - 1e-12), expected) < error)
        assert error <= 1e-8
