"""Reads and writes through views become single windows, and still give NumPy's results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wengert as wg
from tests.support.heavy import heavy_case
from wengert.compiler.merge_windows import merge_windows
from wengert.compiler.simplify import simplify
from wengert.ops.dynamic_slicing import DynamicUpdate
from wengert.ops.slicing import Update

A = np.arange(42.0).reshape(6, 7)

# Each statement, with the most elements that any op but the one write to `a` may produce.
STATEMENTS = [
    ("a[i][j] = a[j][i]", 1),
    ("a[i][j] += 1", 1),
    ("a[1:-1][i][::-1][j] *= a[::2][j, i]", 1),
    ("a.T[i, j] -= a.T[j][i]", 1),
    ("a.T[i][1:3] += a[None, j, :, None][0, 4:6, 0]", 2),
    ("a[:, None][i, 0][j] = 5", 1),
    ("a[i, 1:-1] += a[j, 2:]", 5),
    ("a[i][j] += 1; a[i, j] *= a[i][j]", 1),
    ("a[i, j] += 1; a[i, j] /= 2", 1),
    ("a[i : i + 2].T[j] += 1", 2),
]


def as_function(statement):
    def f(a, i, j):
        a = a * 1
        exec(statement, {}, {"a": a, "i": i, "j": j})
        return a

    return f


def programs_of(f, *args):
    program = simplify(wg.make_program(f)(*map(wg.tensor, args)))
    return program, merge_windows(program)


@pytest.mark.parametrize(("statement", "size"), STATEMENTS)
def test_an_access_costs_only_its_own_size(statement, size):
    f = as_function(statement)
    _, merged = programs_of(f, A, 1, -2)
    large = [op for op, _, (result,) in merged.equations if result.type.size > size]
    assert [type(op) in (Update, DynamicUpdate) for op in large] == [False, True]  # `a * 1`, and the write
    assert_array_equal(merged.replay([A, np.array(1), np.array(-2)])[0], f(A, 1, -2))


@pytest.mark.parametrize(
    "statement",
    [
        "row = +a[i]; a[i] = 0; a[0, 0] = row[j]",
        "a[i, j] = 1; old = a[j].sum(); a[i, j] = old",
    ],
)
def test_no_array_is_needed_after_it_is_updated(statement):
    f = as_function(statement)
    _, merged = programs_of(f, A, 1, -2)
    updated = set()
    for op, args, _ in merged.equations:
        assert updated.isdisjoint(args)
        if isinstance(op, Update | DynamicUpdate):
            updated.add(args[0])
    assert_array_equal(merged.replay([A, np.array(1), np.array(-2)])[0], f(A, 1, -2))


def random_view(rng, x, indices):
    """Take a few random views of `x`. The same generator gives the same views in NumPy and in wengert."""
    for _ in range(rng.integers(1, 4)):
        if x.ndim and rng.random() < 0.3:
            x = x.transpose(rng.permutation(x.ndim).tolist()) if x.ndim > 1 else x[None]
            continue
        choices = [slice(None), slice(None, None, -1), slice(1, None), slice(None, None, 2), slice(1), -1, *indices]
        parts = [choices[rng.integers(len(choices))] if size > 1 else slice(None) for size in x.shape]
        x = x[(*parts, *[None] * int(rng.integers(2)), None, ...)]
    return x


@pytest.mark.parametrize("seeds", [range(8), heavy_case(range(8, 100))])
def test_random_views(seeds):
    x = np.random.default_rng(0).normal(size=(4, 5, 3))
    for seed in seeds:

        def f(a, i, j, seed=seed):
            rng, a = np.random.default_rng(seed), a * 1
            for _ in range(3):
                view = random_view(rng, a, (i, j))
                view *= random_view(rng, a, (i, j)).sum()
                view += 1
            return a

        _, merged = programs_of(f, x, 1, -2)
        assert_allclose(merged.replay([x, np.array(1), np.array(-2)])[0], f(x, 1, -2), err_msg=str(seed))
