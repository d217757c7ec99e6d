"""The native functions for loops and conditionals, on plans that are written by hand to reach every kind of step."""

import gc
import operator
import signal
import threading

import numpy as np
import pytest

import wengert as wg
from wengert.backends.cpu import executable, tapes
from wengert.backends.cpu.induction import walks_through_array
from wengert.compiler.kernels import (
    NO_BUFFER,
    Access,
    BindSize,
    BoundsCheckStep,
    Buffer,
    Conditional,
    Kernel,
    LoopNest,
    MatmulStep,
    Plan,
    Store,
    TapeStep,
    WhileLoop,
    load,
)
from wengert.core.dtypes import bool_, float64, int64
from wengert.core.ir.scalar import Expr, literal
from wengert.core.sizes.numbers import derive, from_symbol
from wengert.core.sizes.polynomials import Symbol, SymbolValues
from wengert.ops.gathering import BoundsCheck
from wengert.ops.tape import LoopTape


def at(buffer, *strides):
    return Access(buffer, 0, strides)


def assign(buffer, value, index=None):
    return Kernel([LoopNest((), [Store(at(buffer), value, None, index)], is_sole_writer=False)])


def count_to(stop, body):
    """Return the steps of `for i in range(stop)`, for a positive `stop`. `body` takes the buffer of `i`."""
    goes_on, i = Buffer(bool_, 1), Buffer(int64, 1)
    steps = [*body(i), assign(i, load(at(i)) + 1), assign(goes_on, load(at(i)) < stop)]
    return [assign(goes_on, literal(True, bool_)), assign(i, literal(0, int64)), WhileLoop([goes_on, i], steps)]


@pytest.fixture
def compile_plan(monkeypatch):
    def compile_plan(x, out, steps):
        with monkeypatch.context() as patch:
            patch.setattr(executable, "plan_for", lambda _: Plan([x], [out], steps))
            program = wg.make_program(lambda _: wg.zeros(out.size, out.dtype))(wg.zeros(x.size, x.dtype))
            run = executable.CPUProgram(program, {})(SymbolValues())
        return lambda array: run([array])[0]

    return compile_plan


def reverse_with_a_tape(size, limit=2**62):
    """Push each element with its sign, and pop them in a second loop, which checks its counter against `limit`."""
    x, out, tape = Buffer(float64, size), Buffer(float64, size), LoopTape()

    def push(i):
        is_positive, value, element = Buffer(bool_, 1), Buffer(float64, 1), load(at(x), load(at(i)))
        return [TapeStep(tape, [is_positive, value], True), assign(is_positive, element > 0), assign(value, element)]

    def pop(i):
        is_positive, value, index = Buffer(bool_, 1), Buffer(float64, 1), Buffer(int64, 1)
        branches = [[assign(out, load(at(value)) * factor, load(at(i)))] for factor in (1, 2)]
        return [
            BoundsCheckStep(at(i), at(i), BoundsCheck(0, limit, IndexError, "step {} is too late")),
            TapeStep(tape, [is_positive, value], False),
            assign(index, load(at(is_positive)).cast(int64)),
            Conditional(at(index), branches, [out]),
        ]

    return x, out, [*count_to(size, push), *count_to(size, pop)]


def test_a_tape_grows_once_and_each_thread_has_its_own(compile_plan, monkeypatch):
    run, growths, grow = compile_plan(*reverse_with_a_tape(50_000)), [], tapes.TapeAllocator.grow
    monkeypatch.setattr(tapes.TapeAllocator, "grow", lambda *args: growths.append(grow(*args)))
    are_right = []

    def check(seed):
        x = np.random.default_rng(seed).standard_normal(50_000)
        are_right.extend(np.array_equal(run(x), np.where(x > 0, 2 * x, x)[::-1]) for _ in range(5))

    check(0)
    assert len(growths) == 8  # From 2048 bytes to at least 9 bytes for each element.
    callers = [threading.Thread(target=check, args=(seed,)) for seed in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert are_right == [True] * 20
    assert len(growths) == 8


def test_a_call_allocates_what_the_latest_finished_forward_pass_has_used(monkeypatch):
    @wg.jit
    @wg.grad
    def slope(x, steps):
        def step(state):
            i, y = state
            return i + 1, wg.sin(y) * wg.ones(50_000)[i]

        return wg.while_loop(lambda state: state[0] < steps, step, (0, x))[1]

    def allocated_by_a_short_call():
        capacities.clear()
        assert slope(wg.tensor(0.0), wg.tensor(3)).item() == 1
        return sum(capacities)

    capacities, move = [], tapes.TapeTable.move
    monkeypatch.setattr(tapes.TapeTable, "move", lambda *args: (capacities.append(args[2]), move(*args)))
    slope(wg.tensor(0.0), wg.tensor(20_000))
    assert allocated_by_a_short_call() >= 4 * 20_000
    assert allocated_by_a_short_call() == 0
    with pytest.raises(IndexError):
        slope(wg.tensor(0.0), wg.tensor(60_000))
    assert allocated_by_a_short_call() == 0


def test_errors_release_the_tapes(compile_plan, monkeypatch):
    run = compile_plan(*reverse_with_a_tape(1000, limit=700))

    def no_memory(_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
        patch.setattr(tapes, "array_factory", no_memory)
        run(np.ones(1000))
    with pytest.raises(IndexError, match="step 701 is too late"):
        run(np.ones(1000))
    gc.collect()
    assert not any(type(x) is tapes.TapeTable for x in gc.get_objects())


@pytest.mark.parametrize(
    "length_for",
    [lambda n: n, lambda n: (n - 5) // 3 + 2, lambda n: derive(max, n, 7), lambda n: derive(operator.or_, n, 1)],
    ids=["symbol", "floor division", "maximum", "any function"],
)
def test_sizes_that_a_loop_binds(compile_plan, length_for):
    x, out, symbol = Buffer(float64, 70), Buffer(float64, 70), Symbol("n", 0, 69)
    length = length_for(from_symbol(symbol))

    def body(i):
        squares, total, element = Buffer(float64, length), Buffer(float64, 1), load(at(x, 1))
        position = Expr("position", (), int64, Access(NO_BUFFER, length, ()))
        return [
            BindSize(symbol, 69, at(i)),
            TapeStep(LoopTape(), [squares], True),
            Kernel([LoopNest((length,), [Store(at(squares, 1), element * element)])]),
            Kernel([LoopNest((length,), [Store(at(total, 0), load(at(squares, 1)), "add")], frozenset([0]))]),
            assign(out, load(at(total)) + position.cast(float64), load(at(i))),
        ]

    values = np.arange(1.0, 71)
    expected = [(values[:n] ** 2).sum() + n for n in map(length_for, range(70))]
    np.testing.assert_array_equal(compile_plan(x, out, count_to(70, body))(values), expected)


def test_a_product_whose_depth_a_loop_binds(compile_plan):
    x, out, symbol = Buffer(float64, 400), Buffer(float64, 400), Symbol("depth", 0, 20)

    def body(i):
        product = MatmulStep((20, 20), from_symbol(symbol), at(x, 20, 1), at(x, 20, 1), at(out, 20, 1), None, True)
        return [BindSize(symbol, 20, at(i)), product]

    clear = Kernel([LoopNest((400,), [Store(at(out, 1), literal(0, float64))], is_sole_writer=False)])
    a = np.arange(400.0).reshape(20, 20)
    found = compile_plan(x, out, [clear, *count_to(20, body)])(a.ravel())
    np.testing.assert_array_equal(found.reshape(20, 20), sum(a[:, :n] @ a[:n] for n in range(20)))


@pytest.mark.parametrize(
    ("index_for", "expected"),
    [
        (lambda i: i, True),
        (lambda i: 50 - 2 * i, True),
        (lambda i: i % 10, False),
        (lambda i: i - i, False),
        (lambda i: wg.minimum(i, 5), False),
        (lambda i: wg.where(i < 5, i, 3), False),
    ],
)
def test_only_a_loop_that_must_leave_its_array_skips_the_check_for_ctrl_c(index_for, expected):
    def total(x, steps):
        return wg.fori_loop(0, steps, lambda i, total: total + x[index_for(i)], x[0])

    plan = executable.plan_for(wg.make_program(total)(wg.ones(100), wg.asarray(7)))
    (loop,) = [step for step in plan.steps if isinstance(step, WhileLoop)]
    assert walks_through_array(loop) == expected


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="the test needs a timer signal")
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_signal_ends_a_short_loop_around_long_ones(is_dynamic):
    def spin(x):
        def inner(_, total):
            return wg.fori_loop(0, x[0].astype(wg.int64), lambda i, total: total * 0.5 + x[i], total)

        return wg.fori_loop(0, 1_000_000, inner, x[1])

    def interrupt(*_):
        raise TimeoutError

    run, x = wg.jit(spin, dynamic=is_dynamic), np.zeros(1_000_000, np.float32)
    run(x)
    x[0] = len(x)
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
    try:
        with pytest.raises(TimeoutError):
            run(x)
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_a_profile_shows_the_products_inside_a_loop(tmp_path):
    run = wg.jit(lambda a: wg.fori_loop(0, 3, lambda _, x: wg.tanh(x @ a), a))
    with wg.debug.profile() as profile:
        run(wg.ones((40, 40)))
    profile.save(tmp_path / "trace.json")
    assert (tmp_path / "trace.json").read_text().count("matmul [40, 40]") == 3
