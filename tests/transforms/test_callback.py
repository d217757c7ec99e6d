"""`callback`, which calls Python from a compiled program."""

import gc
import weakref

import numpy as np
import pytest
import scipy.special

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from tests.support.processes import run_python


@eager_and_jit
def test_a_callback_computes_with_scipy_on_trees(wrap):
    def host(pair, order, label):
        assert (type(pair["x"]), type(order), label) == (np.ndarray, float, "j")
        return scipy.special.jv(order, pair["x"]), {"count": pair["x"].size}

    f = wrap(lambda x, order: wg.callback(host, (x, {"count": 0}), {"x": x.T.T * 2}, order, "j"))
    for seed in range(2):
        values, extra = f(wg.asarray(x := normal(3, 4, seed=seed)), 1.0 + seed)
        assert_close(values, scipy.special.jv(1 + seed, 2 * x))
        assert (extra["count"].item(), extra["count"].dtype) == (12, wg.int64)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "complex64"])
def test_every_kind_of_dtype_passes_both_ways(dtype):
    x = wg.arange(6).astype(getattr(wg, dtype))
    assert wg.jit(lambda x: wg.callback(np.flip, x[::2], x[::2]))(x).tolist() == x[4::-2].tolist()


def test_callbacks_run_in_order_on_every_call_even_if_their_results_are_unused():
    log, traces, state = [], [], {"ticks": 0}

    def tick():
        state["ticks"] += 1
        return state["ticks"]

    @wg.jit
    def f(x):
        traces.append(1)
        wg.callback(log.append, None, x)
        wg.callback(lambda: log.append(label), None)
        return wg.callback(tick, 0) - wg.callback(tick, 0)

    for label in "abc":
        assert f(wg.tensor(ord(label))).item() == -1
    assert log == [97, "a", 98, "b", 99, "c"]
    assert (state["ticks"], len(traces)) == (6, 1)


def test_a_name_that_the_traced_code_reads_too_is_still_guarded():
    f = wg.jit(lambda x: wg.callback(lambda a: a * scale[0], x, x) + scale[0])
    for scale in ([1.0], [3.0]):
        assert_close(f(wg.tensor(2.0)), 3 * scale[0])


def test_a_guard_failure_repeats_no_callback():
    def run(wrap):
        log, draws = [], iter([3, 1, 4, 1, 5, 9, 2, 6] * 9)

        @wrap
        def f(x):
            wg.callback(log.append, None, x)
            if x > 1:
                x = x + wg.callback(lambda: next(draws), 0)
            while x % 3 != 0:
                wg.callback(log.append, None, -x)
                x = x + 1
            return x

        return [f(wg.tensor(n % 5)).item() for n in range(20)], log

    assert run(wg.jit) == run(lambda f: f)


def test_falling_back_to_eager_execution_repeats_no_callback():
    log = []
    f = wg.jit(lambda x: wg.callback(log.append, None, x) or float(x))
    with pytest.warns(UserWarning, match="eagerly"):
        assert [f(wg.tensor(n)) for n in range(40)] == log == list(range(40))


@eager_and_jit
@pytest.mark.parametrize("steps", [3, 50])
def test_a_callback_runs_once_per_step_and_not_in_the_backward_pass(wrap, steps):
    log = []

    def step(x, n):
        wg.cond(n % 2 == 0, lambda: wg.callback(log.append, None, n), lambda: None)
        return wg.remat(lambda x: wg.callback(log.append, None, -1) or x * 1.01)(x), None

    f = wrap(wg.grad(lambda x: wg.scan(step, x, wg.arange(steps))[0]))
    assert_close(f(1.0), 1.01**steps, 1e-5)
    assert log == [entry for n in range(steps) for entry in [n, -1][n % 2 :]]


def test_differentiating_a_jitted_function_repeats_no_callback():
    log = []
    f = wg.jit(lambda x: wg.callback(log.append, None, x) or wg.sin(x) ** 3)
    x = wg.tensor(0.5, requires_grad=True)
    (gradient,) = wg.gradients(f(x), [x], create_graph=True)
    gradient.backward()
    assert_close(x.grad, wg.grad(wg.grad(f))(0.5))
    assert log == [0.5, 0.5]


@eager_and_jit
def test_under_vmap_a_callback_runs_only_for_the_batch_elements_that_reach_it(wrap):
    log = []

    def noted(x):
        return wg.scan(lambda x, _: (wg.callback(lambda a: log.append(a) or a + 1, x, x), None), x, length=2)[0]

    assert_close(wrap(wg.vmap(lambda x: wg.cond(x > 0, noted, lambda x: x, x)))(wg.tensor([1, -5, 10])), [3, -5, 12])
    assert sorted(log) == [1, 2, 10, 11]


def test_an_exception_in_a_callback_reaches_the_caller_and_changes_no_state():
    w = wg.Variable(wg.ones(3))
    f = wg.jit(lambda n: w.assign_add(1.0).sum() + wg.callback(lambda n: 1 // n, 0, n))
    with pytest.raises(ZeroDivisionError):
        f(0)
    assert_close(f(1), 7)


@eager_and_jit
@pytest.mark.parametrize(
    ("result", "error", "words"),
    [
        ({"y": np.ones(3)}, ValueError, r"result_like\['y'\].*\(2,\).*\(3,\)"),
        ({"y": np.ones(2) * 1j}, TypeError, "float32.*complex128"),
        ({"y": None}, TypeError, "returned None"),
        (np.ones(2), ValueError, "does not match result_like"),
    ],
)
def test_a_wrong_result_gives_a_clear_error(wrap, result, error, words):
    with pytest.raises(error, match=words):
        wrap(lambda x: wg.callback(lambda _: result, {"y": x}, x))(wg.ones(2))


@eager_and_jit
def test_only_a_derivative_that_passes_through_a_callback_raises(wrap):
    f = wrap(lambda x: (x * x, wg.callback(np.exp, x, x)))
    assert_close(wg.grad(lambda x: f(x)[0])(wg.tensor(3.0)), 6)
    for derivative in (wg.grad, wg.jacfwd):
        with pytest.raises(TypeError, match="custom_vjp"):
            derivative(lambda x: f(x)[1])(wg.tensor(3.0))


@eager_and_jit
def test_a_custom_rule_makes_a_callback_differentiable(wrap):
    def bessel(order):
        f = wg.custom_jvp(lambda x: wg.callback(scipy.special.jv, x, order, x))
        f.defjvp(lambda xs, ts: (f(*xs), (bessel(order - 1)(*xs) - bessel(order + 1)(*xs)) / 2 * ts[0]))
        return f

    x = normal(4)
    assert_close(wrap(wg.vmap(wg.grad(wg.grad(bessel(1)))))(x), scipy.special.jvp(1, x, 2))


def test_a_callback_may_keep_and_change_its_arguments_and_use_tensors():
    kept, w = [], wg.tensor(10.0)

    def host(x):
        kept.append(x)
        x += 1
        return wg.jit(lambda x: x * w)(x)

    f = wg.jit(lambda x: wg.callback(host, x, x * 2) + x * 2)
    assert_close([f(wg.tensor(1.0)), f(wg.tensor(2.0))], [32, 54])
    assert kept == [3, 5]


def test_a_compiled_function_keeps_no_argument_alive():
    f, x = wg.jit(lambda x: wg.callback(np.sort, x, x)), wg.ones(3)
    f(x)
    alive = weakref.ref(x._value)
    del x
    gc.collect()
    assert alive() is None


def test_an_array_that_a_callback_saves_is_not_overwritten():
    w, saved = wg.zeros(3), []
    step = wg.jit(lambda: (wg.callback(lambda: saved.append(w.numpy()), None), w.assign_add(1.0)))
    for _ in range(4):
        step()
    assert [x[0] for x in saved] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "compose", [wg.value_and_grad, lambda f: wg.jit(wg.value_and_grad(f)), lambda f: wg.value_and_grad(wg.jit(f))]
)
def test_custom_rules_run_each_callback_once(compose):
    log = []
    f = wg.custom_vjp(lambda x: wg.callback(lambda a: log.append("there") or np.exp(a), x, x))
    f.defvjp(lambda x: (f(x),) * 2, lambda y, g: (wg.callback(log.append, None, "back") or y * g,))
    assert_close(compose(f)(wg.tensor(1.0)), [np.e, np.e])
    assert log == ["there", "back"]


def test_a_custom_function_in_a_body_calls_back_once_per_step_and_active_batch_element():
    log = []
    f = wg.custom_jvp(lambda x: wg.callback(log.append, None, x) or 2 * x)
    f.defjvp(lambda xs, ts: (f(*xs), 3 * ts[0]))
    assert_close(wg.grad(lambda x: wg.scan(lambda x, _: (f(x), None), x, length=3)[0])(1.0), 27)
    assert_close(wg.vmap(wg.grad(lambda x: wg.cond(x > 0, f, wg.negative, x)))(wg.tensor([5.0, -5.0])), [3, -1])
    assert log == [1, 2, 4, 5]


def test_names_that_both_a_callback_and_the_traced_code_use_are_guarded():
    def energy(x):
        return scale * (x * x).sum()

    history = [1.0]
    f = wg.jit(lambda x: (energy(x), wg.callback(energy, 0.0, x)))
    g = wg.jit(lambda x: (history[0] * len(history), wg.callback(history.append, None, x))[0] * x)
    for n, scale in enumerate([1.0, 5.0, 7.0], 1):
        history[0] = scale
        assert_close([*f(wg.ones(1)), g(wg.tensor(1.0))], [scale, scale, scale * n])


def test_branching_on_a_random_callback_result_traces_once():
    rng, traces = np.random.default_rng(0), []
    f = wg.jit(lambda: traces.append(1) or (n if (n := wg.callback(rng.standard_normal, 0.0)) > -100 else None))
    assert_close([f() for _ in range(4)], np.random.default_rng(0).standard_normal(4))
    assert len(traces) == 1


def test_a_callback_cannot_change_the_inputs_of_the_running_call():
    rate, buffer = wg.tensor(1.0), np.ones(2)
    with pytest.raises(RuntimeError, match="was written"):
        wg.jit(lambda: wg.callback(lambda: rate.assign(0.5), None) or rate * 2)()
    assert_close(wg.jit(lambda x: wg.callback(buffer.fill, None, 9) or x * 2)(buffer), [2, 2])


def test_a_second_derivative_raises_even_where_the_first_cotangent_is_zero():
    with pytest.raises(TypeError, match="custom_vjp"):
        wg.grad(wg.grad(lambda x: wg.callback(np.sin, x, x) ** 2))(0.0)


def test_a_named_tuple_fits_a_tuple_and_a_large_integer_does_not_wrap():
    values, _ = wg.callback(np.linalg.eigh, (wg.zeros(2), wg.eye(2)), 3 * wg.eye(2))
    assert_close(values, [3, 3])
    with pytest.raises(OverflowError, match="int32"):
        wg.callback(lambda: 2**40, np.int32(0))


def test_ctrl_c_ends_a_loop_that_mostly_calls_back():
    source = """
        import os, signal, threading, wengert as wg
        step = lambda x: wg.linalg.inv(x @ x.T + 1)
        forever = wg.jit(lambda x, n: wg.fori_loop(0, n, lambda _, x: step(x), x))
        forever(wg.eye(2), 1)
        for _ in range(20):
            try:
                threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
                forever(wg.eye(2), 2**62)
            except KeyboardInterrupt:
                print("stopped")"""
    assert run_python(source).split() == ["stopped"] * 20
