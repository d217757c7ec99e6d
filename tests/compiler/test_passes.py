"""Compiled programs against the same ops run one by one in NumPy, and what the compiler's passes promise."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import sample_cases
from tests.support.inputs import normal
from tests.support.plans import compile_plan
from tests.support.random_programs import check_random_program
from wengert.compiler import memory
from wengert.compiler.kernels import Kernel, MatmulStep, buffers_of
from wengert.compiler.simplify import simplify


@pytest.mark.parametrize("seed", sample_cases(range(150), every=25))
def test_a_random_program_matches_eager(seed):
    check_random_program(seed)


def names(f, *args):
    return [equation.op.name for equation in simplify(wg.make_program(f)(*args)).equations]


def test_dead_and_repeated_work_is_removed():
    def f(x):
        wg.exp(x)
        return wg.sin(x) + wg.sin(x).detach()

    assert names(f, wg.ones(3)) == ["sin", "add"]


def test_constants_are_folded():
    assert names(lambda x: x * wg.exp(wg.ones(3) * 2).sum(), wg.ones(3)) == ["multiply"]


def test_products_with_zero_do_not_fold():
    x = wg.tensor([np.inf, np.nan, -1.0])
    assert_close(wg.jit(lambda x: [x * 0, x - x])(x)[0], [np.nan, np.nan, 0])
    assert_close(wg.jit(lambda x: x - x)(x), [np.nan, np.nan, 0])


def test_a_chain_is_one_kernel_without_a_workspace():
    found = compile_plan(lambda x, y: wg.tanh(x * y + x.T).reshape(-1, 1, 64)[::2] - 1, wg.ones((64, 64)), wg.ones(64))
    assert len(found.steps) == 1
    assert memory.assign_offsets(found)[1] == 0


@pytest.mark.parametrize("f", [wg.nn.softmax, wg.nn.log_softmax, lambda x: x / x.std(-1, keepdims=True)])
def test_a_normalisation_is_one_kernel_that_keeps_only_rows(f):
    found = compile_plan(f, wg.ones((8, 50, 300)))
    assert len(found.steps) == 1
    assert memory.assign_offsets(found)[1] == 0


def test_updates_that_share_their_inputs_make_one_pass():
    def adam(w, g, m, v):
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        return w - m / wg.sqrt(v), m, v

    assert len(compile_plan(adam, *[wg.ones((100, 100)) for _ in range(4)]).steps) == 1


def test_a_slice_moves_past_products_reductions_and_shared_values():
    def f(x, w):
        h = wg.tanh(x @ w)
        return wg.nn.softmax(h * h + h)[1:3, 10:40]

    args = normal(4, 100, 30), normal(30, 50, seed=1)
    args = args[0].reshape(400, 30), args[1]
    steps = compile_plan(lambda x, w: f(x, w), *args).steps
    assert [step.shape for step in steps if isinstance(step, MatmulStep)] == [(2, 50)]
    assert max(nest.size for step in steps if isinstance(step, Kernel) for nest in step.nests) == 100
    assert_same(wg.jit(f)(*args), f(*map(wg.asarray, args)))


def test_a_costly_value_is_computed_once():
    found = compile_plan(lambda x, y: wg.exp(x)[:, None] * y, wg.ones(500), wg.ones(400))
    sizes = [nest.size for step in found.steps for nest in step.nests if "exp" in [x.opcode for x in nest.nodes]]
    assert sizes == [500]


def test_temporaries_share_memory_only_when_their_lives_do_not_overlap():
    def f(x):
        for _ in range(20):
            x = wg.tanh(x @ x)
        return x

    found = compile_plan(f, wg.ones((64, 64)))
    offsets, size = memory.assign_offsets(found)
    assert size == 2 * 64 * 64 * 4
    for step in found.steps:
        starts = [offsets[buffer] for buffer in set(buffers_of(step)) if buffer in offsets]
        assert len(starts) == len(set(starts))


def test_a_chain_of_writes_keeps_one_buffer():
    def f(x):
        out = wg.zeros((50, 100))
        for i in range(50):
            out[i] = x * i
        return out

    assert memory.assign_offsets(compile_plan(f, wg.ones(100)))[1] == 0
    assert_close(wg.jit(f)(wg.ones(100)), np.arange(50.0)[:, None] * np.ones(100))


def test_a_recurrence_of_writes_copies_nothing():
    def f(x):
        x = x * 1
        for i in range(1, 60):
            x[i] = x[i - 1][::-1] + x[i]
        return x

    x = normal(60, 100)
    assert sum(nest.size for step in compile_plan(f, x).steps for nest in step.nests) < 5 * x.size
    assert_same(wg.jit(f)(x), f(x))


def test_a_write_does_not_disturb_an_earlier_reader():
    def f(x):
        y = wg.concat([x, x])
        before = y[::-1] * 2
        y[:3] = 0
        return before + y

    assert_same(wg.jit(f)(wg.arange(5.0)), f(wg.arange(5.0)))


def test_a_product_recomputed_in_two_kernels_rounds_alike():
    a, b = normal(3, 9000, dtype=np.float32) * 1e6, normal(3, 9000, seed=1, dtype=np.float32) * 1e6
    assert_close(wg.jit(lambda a, b: wg.exp(a * b - (a * b).max()).max())(a, b), 1.0)


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("shape", "axis"), [((5_000_003, 2), 0), ((2, 5_000_003), 1), ((1001, 3, 1001), (0, 2))])
def test_long_float32_sums_keep_their_precision(wrap, shape, axis):
    means = wrap(lambda x: x.mean(axis))(wg.full(shape, 0.1))
    assert_close(means, np.full(means.shape, np.float32(0.1)), 2e-7)


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "sum", "any"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_large_reductions_see_every_element_and_nan(name, axis):
    x = normal(1031, 131)
    x[1030, 130] = x[5, 7] = np.nan
    assert_same(wg.jit(lambda x: getattr(wg, name)(x, axis))(x), getattr(np, name)(x, axis), 1e-12)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:jit. a Python loop")
def test_a_very_long_chain_compiles():
    def f(x):
        for _ in range(1500):
            x = wg.sin(x) + 0.1
        return x

    assert_same(wg.jit(f)(normal(9)), f(normal(9)), 1e-9)


@pytest.mark.parametrize("size", [1024, 1009])
def test_the_terms_of_a_mean_are_never_stored(size):
    found = compile_plan(lambda x: wg.exp(-((x[:, None] - x) ** 2)).mean(), wg.ones(size))
    assert memory.assign_offsets(found)[1] < 8 * size


def test_a_complex_constant_keeps_the_signs_of_its_zeros():
    sides = np.array([complex(-1, 0.0), complex(-1, -0.0)])
    assert wg.jit(lambda keep: wg.sqrt(wg.where(keep, sides, 0)))(wg.ones(2, bool)).tolist() == [1j, -1j]
