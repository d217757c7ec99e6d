"""Seeded random programs that are compiled once, and run at several tuples of sizes.

A program is a list of steps from `dynamic_steps`. It is drawn while it runs eagerly at all of its tuples of sizes,
and a step is kept only if its operands suit it at each of them. The same Python code then runs with symbolic sizes.
"""

import hashlib
import math
import random
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import numpy as np

import wengert as wg
from tests.support import dynamic_steps
from tests.support.dynamic_steps import MAX_ELEMENTS, Operands, UnsuitableError
from tests.support.jit import count_calls
from wengert.compiler import pipeline

# A vector has 2 to 64 elements, and a kernel handles up to 8 vectors in one iteration. A block of GEMM has 6 rows.
SMALL_SIZES = [2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17]
EDGE_SIZES = [edge + step for edge in (24, 32, 48, 64, 96, 128, 256) for step in (-1, 0, 1)]
# These cross GEMM's tiles and slabs, its split of a deep product, the thread split, and that of a long reduction.
LARGE_SIZES = [edge + step for edge in (384, 512, 576, 1152, 4096, 8192, 65536, 131072) for step in (-1, 0, 1, 37)]
STATIC_SIZES = [1, 2, 3, 4, 5, 8, 16, 17, 33]
SYMBOLS = "nmk"
RUNS = 7  # The number of tuples of sizes for each program.


class Step(NamedTuple):
    """Applies the function `name` to three tensors of the pool. `seed` decides the details."""

    name: str
    seed: int
    positions: tuple[int, int, int]

    def apply(self, pool, number):
        operands = Operands(random.Random(self.seed), *[pool[n] for n in self.positions], number)
        return dynamic_steps.STEPS[self.name](operands)


class DynamicProgram(NamedTuple):
    """A function of three tensors and an integer. In the tensors' `patterns`, a letter stands for a dynamic axis."""

    patterns: list[tuple]
    steps: list[Step]
    results: list[int]

    def __call__(self, a, b, c, number):
        for x, pattern in zip((a, b, c), self.patterns, strict=True):
            # Under `jit`, the comparison makes the axis static.
            assert all(size == axis for size, axis in zip(x.shape, pattern, strict=True) if isinstance(axis, int))
        pool = [a, b, c]
        for step in self.steps:
            pool.append(step.apply(pool, number))
        return [pool[n] for n in self.results]


def random_patterns(rng):
    axis = lambda: rng.choice(SYMBOLS) if rng.random() < 0.7 else rng.choice(STATIC_SIZES)
    first = [axis() for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]))]
    first[rng.randrange(len(first))] = "n"
    return [tuple(first), tuple(first[rng.randrange(len(first) + 1) :]), (first[-1], axis())]


def random_shapes(rng, patterns, choices):
    """Return the arguments' shapes, with the size of one symbol drawn from `choices`."""
    symbols = sorted({axis for pattern in patterns for axis in pattern if isinstance(axis, str)})
    for attempt in range(100):
        sizes = {symbol: rng.choice(rng.choice([SMALL_SIZES, EDGE_SIZES])) for symbol in symbols}
        if attempt < 50:
            sizes[rng.choice(symbols)] = rng.choice(choices)
        shapes = [tuple(sizes.get(axis, axis) for axis in pattern) for pattern in patterns]
        if max(map(math.prod, shapes)) <= MAX_ELEMENTS // 2:
            return shapes
    return [tuple(2 if axis in symbols else axis for axis in pattern) for pattern in patterns]


def random_calls(rng, patterns, dtype):
    """Return the arguments of each call, as NumPy arrays and an integer."""
    choices = [SMALL_SIZES, [2, 3], SMALL_SIZES, EDGE_SIZES, EDGE_SIZES, EDGE_SIZES]
    choices.append(rng.choice([[0, 1], LARGE_SIZES, LARGE_SIZES, EDGE_SIZES]))
    values = np.random.default_rng(rng.randrange(2**32))
    return [
        [
            *[values.standard_normal(shape).astype(dtype) for shape in random_shapes(rng, patterns, sizes)],
            rng.choice([0, 1, 2, 3, 5, 8, 17]),
        ]
        for sizes in rng.sample(choices, RUNS)
    ]


def random_step(rng, name, pools, numbers):
    """Return a step of the function `name` and its result for each pool, or None if no operands suit it."""
    count = len(pools[0])
    for _ in range(8):
        x = (count - 1 if count > 3 else 0) if rng.random() < 0.6 else rng.randrange(count)
        partners = [y for y in range(count) if all(broadcasts_to(pool[y].shape, pool[x].shape) for pool in pools)]
        step = Step(name, rng.randrange(2**32), (x, rng.choice(partners), rng.randrange(count)))
        try:
            results = [step.apply(pool, number) for pool, number in zip(pools, numbers, strict=True)]
        except UnsuitableError:
            continue
        if all(y.size <= MAX_ELEMENTS and y.ndim <= 5 for y in results):
            return step, results
    return None


def broadcasts_to(shape, target):
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


@wg.no_jit()
def random_dynamic_program(rng, dtype, has_computed_sizes):
    """Return a program, and the arguments of its calls."""
    patterns = random_patterns(rng)
    calls = random_calls(rng, patterns, dtype)
    pools, numbers = [list(map(wg.asarray, call[:3])) for call in calls], [call[3] for call in calls]
    names = dynamic_steps.names_for(dtype, has_computed_sizes)
    steps, length = [], rng.randrange(2, 9)
    # An argument's axis of size 0 or 1 is static, so these first steps bring such sizes into generic code.
    first_names = rng.choice([names, ["shortened"], ["traced_slice", "masked"] if has_computed_sizes else names])
    while len(steps) < length:
        if found := random_step(rng, rng.choice(names if steps else first_names), pools, numbers):
            steps.append(found[0])
            for pool, result in zip(pools, found[1], strict=True):
                pool.append(result)
    used = {position for step in steps for position in step.positions[:1]}
    return DynamicProgram(patterns, steps, [n for n in range(3, 3 + length) if n not in used]), calls


# Each of these takes a program and a function that stands for `jit`, and returns the function to call.


def with_gradient(f):
    def loss(*args):
        results = f(*args)
        return sum(wg.sin(y).sum() for y in results), results

    return wg.grad(loss, (0, 1, 2), has_aux=True)


def with_tangents(f):
    return lambda a, b, c, number: wg.jvp(lambda *xs: f(*xs, number), (a, b, c), (wg.cos(a), 1 - b, c * c))


def with_batch(f):
    batch = lambda x, number: wg.stack([x * (n + 1) / 2 for n in range(2 + number % 2)], -1)
    return lambda a, b, c, number: wg.vmap(f, (-1, None, -1, None))(batch(a, number), b, batch(c, number), number)


def with_updates(f):
    def update(a, b, c, number):
        results = f(a, b, c, number)
        a *= wg.cos(b) + dynamic_steps.average(results[0])
        c[1:] = c[:-1] + dynamic_steps.average(results[-1])
        return results

    return update


USES = {
    "values": lambda f, jit: jit(f),
    "updates": lambda f, jit: jit(with_updates(f)),
    "grad inside": lambda f, jit: jit(with_gradient(f)),
    "grad outside": lambda f, jit: with_gradient(jit(f)),
    "jvp outside": lambda f, jit: with_tangents(jit(f)),
    "vmap outside": lambda f, jit: with_batch(jit(f)),
}


def run(f, call, device=None):
    """Return the results of `f` and the final values of its arguments, as NumPy arrays."""
    tensors = [wg.asarray(x, device=device) for x in call[:3]]
    return [x.numpy() for x in wg.tree.leaves([f(*tensors, call[3]), tensors])]


def check_dynamic_program(seed, device=None, runs=RUNS):
    """Assert that a random program gives the same results eagerly and under a dynamic `jit`.

    Returns:
        The counts of the "calls", the "traces" and the calls that "reused" machine code, and a digest of the results.
    """
    rng = random.Random(seed)
    use, dtype = rng.choice(list(USES)), rng.choice([np.float64, np.float64, np.float32])
    dtype = dtype if device is None else np.float32  # WebGPU has no math library for float64.
    program, calls = random_dynamic_program(rng, dtype, has_computed_sizes=use != "vmap outside")
    traces = []

    def traced(*args):
        traces.append(None)
        return program(*args)

    compiled, eager = USES[use](traced, wg.jit(dynamic=True)), USES[use](program, lambda f: f)
    counts, digest = Counter(), hashlib.sha256()
    for call in calls[:runs]:
        context = f"seed {seed}, {use}, {dtype.__name__}{[np.shape(x) for x in call[:3]]}, {call[3]}: {program}"
        with wg.no_jit():
            expected = run(eager, call)
        traces_before = len(traces)
        with mock.patch.object(pipeline, "plan_for", count_calls(pipeline.plan_for)), warnings.catch_warnings():
            warnings.simplefilter("error")  # `jit` warns if it gives up on symbolic sizes.
            found = run(compiled, call, device)
            counts.update(calls=1, reused=len(traces) == traces_before and not pipeline.plan_for.calls)
        for x, y in zip(found, expected, strict=True):
            tolerance = (1e-9 if dtype is np.float64 else 2e-3) * max(1, np.abs(y).max(initial=0))
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance, err_msg=context, strict=True)
            digest.update(x.tobytes())
    counts["traces"] = len(traces)
    return counts, digest.digest()
