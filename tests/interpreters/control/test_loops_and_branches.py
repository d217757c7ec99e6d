"""`scan`, `cond` and the loops, compared with Python control flow under every transform."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import heavy_case, sample_cases
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from tests.support.processes import run_python


def python_scan(f, carry, xs=None, length=None, reverse=False):
    steps, ys = range(length or len(wg.tree.leaves(xs)[0])), {}
    for n in reversed(steps) if reverse else steps:
        carry, ys[n] = f(carry, wg.tree.map(lambda x, n=n: x[n], xs))
    return carry, wg.tree.map(lambda *column: wg.stack(column), *[ys[n] for n in steps])


def python_while(condition, f, x):
    while condition(x):
        x = f(x)
    return x


def python_fori(lower, upper, f, x):
    for i in range(lower, upper):
        x = f(i, x)
    return x


PYTHON = SimpleNamespace(
    scan=python_scan,
    while_loop=python_while,
    fori_loop=python_fori,
    cond=lambda pred, yes, no, *args: yes(*args) if pred else no(*args),
    switch=lambda index, branches, *args: branches[index](*args),
    remat=lambda f: f,
)


# Each program takes `flow`, which is either `wg` or `PYTHON`, and uses the control flow functions from there.


def reversed_scan_over_trees(flow, x):
    (a, b, n), ys = flow.scan(
        lambda s, v: ((s[1] * v["v"], wg.sin(s[0] + x[0]), s[2] + 1), [s[0], s[2]]),
        (0.5, x[1], 0),
        {"v": x},
        reverse=True,
    )
    return a * b * n + (ys[0] * ys[1]).sum()


def long_scan_with_a_matmul(flow, x):
    w = x[:, None] * x[::-1] / 9
    return (flow.scan(lambda h, _: (wg.tanh(h @ w + x), h), x, length=40)[1] ** 2).sum()


def while_with_data_dependent_length(flow, x):
    step = lambda s: (wg.sin(s[0]) * x[1] + x, s[1] + 1)
    return flow.while_loop(lambda s: s[1] < 9 * abs(x[0]), step, (x, 0))[0].sum()


def while_with_zero_steps(flow, x):
    return flow.while_loop(lambda y: y.sum() > 99, wg.exp, x * x).sum()


def fori_with_a_traced_bound(flow, x):
    return flow.fori_loop(x.argmax(), 3, lambda i, total: total * x[i] + 1, x[0])


def cond_and_switch(flow, x):
    y = flow.cond(x[0] > 0, lambda v: wg.log(v[0]) * v, lambda v: wg.sqrt(-v[0]) * x[1] + v, x)
    return flow.switch(x.argmin(), [wg.sum, lambda v: 2.0, lambda v: v[0] * v[2] * x[1]], y) * x[0]


def nested_control_flow(flow, x):
    def step(h, v):
        inner = lambda: flow.fori_loop(0, 2, lambda i, y: wg.cos(y * v + i), h)
        return flow.cond(v > 0, inner, lambda: flow.remat(lambda y, scale: y * v * scale)(h, scale=0.5)), None

    return flow.scan(step, x[0], x)[0]


def writes_to_outside_tensors(flow, x):
    out, steps = wg.zeros(3, x.dtype), wg.zeros((), x.dtype)

    def step(i, y):
        out[i] = y * out[i - 1] + x[i]
        flow.cond(y > 0, lambda: steps.assign_add(1) * 0, lambda: steps * 0)
        return wg.sin(y + x[i])

    return flow.fori_loop(0, 3, step, x[2]) + out.sum() * steps


PROGRAMS = [
    reversed_scan_over_trees,
    long_scan_with_a_matmul,
    while_with_data_dependent_length,
    while_with_zero_steps,
    fori_with_a_traced_bound,
    cond_and_switch,
    nested_control_flow,
    writes_to_outside_tensors,
]
DERIVATIVES = {
    "value": lambda f: f,
    "reverse": wg.grad,
    "forward": wg.jacfwd,
    "forward of reverse": wg.hessian,
    "reverse of reverse": lambda f: wg.grad(lambda x: (wg.grad(f)(x) ** 2).sum()),
}


def transform_case(program, derivative):
    """`make test` runs every transform on the first program, and only the two cheapest on the others."""
    is_light = program is PROGRAMS[0] or derivative in ("value", "reverse")
    return (program, derivative) if is_light else heavy_case(program, derivative)


@pytest.mark.parametrize(("program", "derivative"), [transform_case(p, d) for p in PROGRAMS for d in DERIVATIVES])
def test_control_flow_matches_python_under_every_transform(program, derivative):
    ours, plain = (DERIVATIVES[derivative](lambda x, flow=flow: program(flow, x)) for flow in (wg, PYTHON))
    xs = wg.asarray(normal(4, 3, seed=3))
    expected = wg.stack([plain(x) for x in xs])
    assert_close(ours(xs[0]), expected[0], 1e-9)
    compiled = wg.jit(ours)
    assert_close(wg.stack([compiled(x) for x in xs]), expected, 1e-9)
    assert_close(wg.jit(wg.vmap(ours))(xs), expected, 1e-9)


@pytest.mark.parametrize("program", sample_cases(PROGRAMS, every=3))
def test_backward_through_jit_of_vmap(program):
    xs = wg.tensor(normal(4, 3, seed=3), requires_grad=True)
    wg.jit(wg.vmap(lambda x: program(wg, x)))(xs).sum().backward()
    assert_close(xs.grad, wg.stack([wg.grad(lambda x: program(PYTHON, x))(x) for x in xs.detach()]), 1e-9)


def test_reverse_mode_through_while_for_every_count_of_steps():
    def f(flow, x, n):
        step = lambda s: (s[0] + 1, s[1] + wg.sin(s[1] * x + s[0]) / 50)
        return flow.while_loop(lambda s: s[0] < n, step, (0, x))[1]

    compiled = wg.jit(wg.grad(lambda x, n: f(wg, x, n)))
    for n in [*range(20), 127, 128, 129, 1000]:
        assert_close(compiled(np.float64(0.3), n), wg.grad(lambda x, n=n: f(PYTHON, x, n))(np.float64(0.3)), 1e-9)


@eager_and_jit
def test_a_python_number_as_carry_stays_weakly_typed_even_with_zero_steps(wrap):
    assert wrap(lambda: wg.fori_loop(0, 3, lambda i, x: x + 0.1, 0))().item() == 0.1 + 0.1 + 0.1
    assert_same(wrap(lambda xs: wg.scan(lambda c, x: (c + x, x), 1, xs))(np.ones((0,))), [np.float64(1), np.ones(0)])


@eager_and_jit
def test_each_step_draws_its_own_numbers(wrap):
    def draws(flow):
        wg.random.seed(0)
        _, numbers = flow.scan(lambda carry, _: (carry, wg.random.normal(wg.random.next_key())), 0, length=40)
        return [numbers, wg.random.next_key()]

    assert_same(wrap(lambda: draws(wg))(), draws(PYTHON))


def test_a_bad_index_inside_an_unused_loop_raises_and_changes_nothing():
    total = wg.zeros(())
    f = wg.jit(lambda x, n: [wg.fori_loop(0, n, lambda i, _: x[i], x[0]), total.assign_add(1)][1])
    with pytest.raises(IndexError, match="3 is out of range"):
        f(wg.ones(3), 4)
    assert_close(total, 0)


def test_a_body_that_assigns_to_an_attribute_raises():
    state = SimpleNamespace(steps=0)

    def step(i, x):
        state.steps += 1
        return x

    with pytest.raises(RuntimeError, match=r"state\.steps.*Variable"):
        wg.fori_loop(0, 3, step, 0.0)


def test_remat_halves_the_peak_memory_of_a_deep_gradient():
    def peak(wrap):
        def segment(h, w):
            for _ in range(5):
                h = wg.tanh(h @ w)
            return h

        loss = lambda w: python_fori(0, 10, lambda _, h: wrap(segment)(h, w), wg.ones((4000, 32))).sum()
        tracemalloc.start()
        gradient, most = wg.grad(loss)(wg.eye(32)), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return gradient, most

    (expected, plain), (actual, saving) = peak(lambda f: f), peak(wg.remat)
    assert_same(actual, expected)
    assert saving < plain / 2


def test_stop_gradient_takes_a_tree():
    assert_close(wg.grad(lambda x: x * wg.stop_gradient({"x": x, "n": 2})["x"])(3.0), 3)


def test_a_signal_stops_a_compiled_loop():
    source = """
        import signal, wengert as wg
        forever = wg.jit(lambda x: wg.while_loop(lambda y: y < 2, wg.cos, x))
        forever(3.0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            forever(0.5)
        except KeyboardInterrupt:
            print(float(forever(3.0)))"""
    assert run_python(source) == "3.0"


def test_a_view_and_its_base_in_different_bodies_are_refused():
    w = wg.zeros(3)
    view = w[:1]
    with pytest.raises(RuntimeError, match="view"):
        wg.cond(True, lambda: w.assign(5.0).sum(), lambda: view.assign(7.0).sum())
    with pytest.raises(RuntimeError, match="view"):
        wg.while_loop(lambda n: (view[0] < 3) & (n < 9), lambda n: n + 1 + 0 * w.assign_add(1.0).argmax(), 0)
    assert_close(w, [0, 0, 0])


@eager_and_jit
def test_remat_masks_unselected_nan_and_propagates_writes(wrap):
    f = lambda x: wg.where(x > 0, wg.remat(wg.log)(wg.sqrt(x)), 0).sum()
    assert_close(wrap(wg.grad(f))(wg.tensor([0.0, 2.0, -1.0])), [0, 0.25, 0])
    x = wg.ones(2)
    wrap(wg.remat(lambda x: x.assign_add(1.0)))(x)
    assert_close(x, [2, 2])


def test_an_inactive_batch_element_fails_no_check_in_a_scan_or_a_custom_function():
    table = wg.arange(3.0)
    custom = wg.custom_jvp(lambda i: table[i])
    custom.defjvp(lambda xs, ts: (custom(*xs), 0.0))
    for lookup in (custom, lambda i: wg.scan(lambda c, _: (table[i], None), wg.tensor(0.0), length=2)[0]):
        assert_close(wg.vmap(lambda i, f=lookup: wg.cond(i < 3, f, lambda i: -1.0, i))(wg.tensor([2, 7])), [2, -1])


def test_under_no_jit_python_sees_every_step():
    seen = []
    note = lambda x: seen.append(x.item()) or x + 1
    with wg.no_jit():
        last, ys = wg.scan(lambda c, x: (note(c), x * c), 1, wg.arange(3), reverse=True)
        assert wg.while_loop(lambda x: x < 6, note, last).item() == 6
        assert wg.cond(last > 0, note, note, last).item() == 5
    assert (seen, ys.tolist()) == ([1, 2, 3, 4, 5, 4], [0, 2, 2])


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("scan", lambda f, xs: wg.scan(lambda total, x: (total + f(x), None), 0.0, xs)),
        ("cond", lambda f, xs: wg.cond(xs[0, 0] > 0, f, f, xs)),
        ("vmap", lambda f, xs: wg.vmap(f)(xs)),
        ("vmap", lambda f, xs: wg.vmap(wg.jit(f))(xs)),
    ],
)
def test_a_size_that_depends_on_values_names_the_transform_that_forbids_it(name, run):
    with pytest.raises(TypeError, match=f"size depends on values, but inside {name} "):
        run(lambda x: wg.repeat(x.reshape(-1), (x.reshape(-1) > 0) * 2).sum(), wg.ones((2, 2)))
