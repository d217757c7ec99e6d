"""History that no backward pass can use is dropped, and all other history stays."""

import functools
import gc
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.heavy import sample_cases
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert.interpreters.graph import ancestors
from wengert.tensors import history_collector, leak_warning
from wengert.tensors.cell import TOP_LEVEL_TAG

SIDE = 100
WEIGHT_BYTES = SIDE * SIDE * 8


@pytest.fixture(autouse=True)
def _no_earlier_history(monkeypatch):
    """Start with a new collector, because the time of the next pruning depends on earlier tests."""
    monkeypatch.setattr(TOP_LEVEL_TAG.recorder, "collector", history_collector.HistoryCollector())


@pytest.fixture
def sweep(_no_earlier_history):
    return TOP_LEVEL_TAG.recorder.collector.prune


def peak_memory(steps, count=150):
    """Return the peak memory of `count` steps of a generator, after a warm-up."""
    for _ in range(20):
        next(steps)
    tracemalloc.start()
    try:
        for _ in range(count):
            next(steps)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def loss(w):
    return (w * w).sum() / 2


def descend(w):
    return w - 0.01 * wg.grad(loss)(w)


def descend_by_tape(w):
    with wg.GradientTape() as tape:
        value = loss(w)
    return w - 0.01 * tape.gradient(value, w)


def shrink_watched(w):
    with wg.GradientTape() as tape:
        tape.watch(w)
        return w * wg.full(w.shape, 0.99, dtype=w.dtype)


STEPS = {
    "eager": descend,
    "jit": wg.jit(descend),
    "vmap": wg.vmap(descend),
    "pmap": wg.pmap(descend),
    "scan": wg.jit(lambda w: wg.scan(lambda w, _: (descend(w), None), w, wg.ones(1))[0]),
    "tape": descend_by_tape,
    "watch": shrink_watched,
}


class TestLoops:
    @pytest.mark.parametrize("kind", sample_cases(STEPS, every=2))
    @pytest.mark.heavy
    def test_functional_steps_keep_a_few_models(self, kind):
        def training():
            w = wg.Variable(normal(SIDE, SIDE), trainable=kind != "watch")
            for _ in range(170):
                w = STEPS[kind](w)
                yield
            yield w

        steps = training()
        assert peak_memory(steps) < 12 * WEIGHT_BYTES
        w = next(steps)
        assert_close(w.detach(), normal(SIDE, SIDE) * 0.99**170)
        assert w.requires_grad
        assert w.grad_fn is not None
        w.sum().backward()

    @eager_and_jit
    @pytest.mark.heavy
    def test_momentum_and_a_list_of_losses(self, wrap):
        @wrap
        def step(params, speed):
            value, grads = wg.value_and_grad(lambda params: loss(params["w"]))(params)
            speed = wg.tree.map(lambda v, g: 0.9 * v + g, speed, grads)
            return wg.tree.map(lambda w, v: w - 0.01 * v, params, speed), speed, value

        def training():
            params, speed, losses = {"w": wg.Variable(normal(SIDE, SIDE))}, {"w": np.zeros((SIDE, SIDE))}, []
            while True:
                params, speed, value = step(params, speed)
                yield losses.append(value)

        assert peak_memory(training()) < 20 * WEIGHT_BYTES

    @eager_and_jit
    @pytest.mark.heavy
    def test_a_module_and_a_stale_view_of_an_early_step(self, wrap):
        gradient = wg.grad(lambda model: loss(model.weight))
        step = wrap(lambda model: wg.tree.map(lambda w, g: w - 0.01 * g, model, gradient(model)))

        def training():
            model = step(wg.nn.Dense(SIDE, input_size=SIDE, dtype=wg.float64))
            total = model.weight * 1
            row = total[0]
            while True:
                model = step(model)
                total += model.weight * model.weight
                yield row

        assert peak_memory(training()) < 16 * WEIGHT_BYTES

    @pytest.mark.heavy
    def test_models_in_reference_cycles(self, monkeypatch):
        def training():
            w = wg.Variable(normal(SIDE, SIDE))
            while True:
                cycle = [w]
                cycle.append(cycle)
                yield (w := wg.tanh(w))

        monkeypatch.setattr(history_collector, "_FULL_GC_BYTES", 20 * WEIGHT_BYTES)
        monkeypatch.setattr(TOP_LEVEL_TAG.recorder.collector, "_full_gc_threshold", 20 * WEIGHT_BYTES)
        thresholds = gc.get_threshold()
        gc.set_threshold(10**9)
        try:
            assert peak_memory(training()) < 80 * WEIGHT_BYTES
        finally:
            gc.set_threshold(*thresholds)

    @eager_and_jit
    def test_running_totals_after_backward_shrink_to_a_node(self, wrap, sweep):
        w, unused, total, average = wg.Variable(1.0), wg.Variable(1.0), 0, 0
        step = wrap(lambda: [value := wg.exp(w * w + 1).mean() + 1, value.backward()][0])
        for _ in range(100):
            value = step()
            total, average = total + value, 0.9 * average + 0.1 * value
        del value
        sweep()
        assert len(ancestors([total.grad_fn, average.grad_fn])) == 3
        assert wg.gradients(total, unused) == (None,)
        with pytest.raises(RuntimeError, match=r"freed.*retain_graph"):
            total.backward()

    def test_state_that_is_carried_from_tape_to_tape(self, sweep):
        w, h = wg.Variable(0.5), wg.tensor(1.0)
        for _ in range(30):
            before = h.item()
            with wg.GradientTape() as tape:
                h = wg.sin(h + 1) * w
                sweep()
            assert_close(tape.gradient(h, w), np.sin(before + 1))
        assert len(ancestors([h.grad_fn])) <= 5


class TestHistoryThatIsKept:
    def test_a_live_first_model(self):
        first = w = wg.Variable(normal(SIDE, SIDE))
        for _ in range(50):
            w = descend(w)
        assert_close(wg.gradients(w.sum(), first)[0], np.full(w.shape, 0.99**50))

    @eager_and_jit
    def test_a_live_intermediate_whose_leaf_is_gone(self, wrap, sweep):
        middle = w = wg.Variable(1.0) * 2
        middle.retain_grad()
        for _ in range(5):
            w = wrap(descend)(w)
        sweep()
        w.backward()
        assert_close(middle.grad, 0.99**5)

    @pytest.mark.parametrize("is_swept_first", [False, True])
    def test_the_hook_of_a_tensor_that_is_gone(self, sweep, is_swept_first):
        h, seen = wg.Variable(1.0) * 2, []
        if is_swept_first:
            sweep()
        h.register_hook(lambda g: seen.append(g.item()))
        h = h * 3
        sweep()
        h.backward()
        assert seen == [3]

    def test_what_a_tape_watches(self, sweep):
        x = wg.tensor([1.0, 2.0])
        with wg.GradientTape() as tape:
            tape.watch(x)
            tail = x[1:]
            y = (tail * tail).sum()
        sweep()
        assert [g.tolist() for g in tape.gradient(y, [x, tail])] == [[0, 4], [4]]

    def test_a_pending_vjp(self, sweep):
        h = wg.Variable(1.5) * 2
        _, pull = wg.vjp(lambda x: x**3, h * 2)
        sweep()
        assert_close(wg.gradients(pull(1.0)[0], h)[0], 72)

    def test_threads_that_prune_history_concurrently(self):
        def train(seed):
            w = wg.Variable(normal(SIDE, SIDE, seed=seed))
            for _ in range(60):
                before, w = w, descend(w)
                assert_close(wg.gradients(w.sum(), before, retain_graph=True)[0][0, 0], 0.99)
                w.sum().backward(retain_graph=True)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(train, range(3)))


PAIR = wg.jit(lambda a, b: (a * b, wg.sin(a)))
OPS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: wg.sin(a),
    lambda a, b: a + 1,
    lambda a, b: a[::-1],
    lambda a, b: PAIR(a, b)[0],
    lambda a, b: PAIR(a, b)[1],
    lambda a, b: wg.Variable(a),
]


def results_of_a_random_session(seed, between):
    """Compute, drop and differentiate tensors at random, and return every gradient and error."""
    choose, answers, tape = random.Random(seed), [], None
    live = [wg.Variable(normal(2, seed=n)) for n in range(4)]
    for _ in range(80):
        a, b, action = choose.randrange(4), choose.randrange(4), choose.random()
        try:
            if action < 0.75:
                live[choose.choice([a, b])] = choose.choice(OPS)(live[a], live[b])
            elif action < 0.9:
                answers.append(wg.gradients(live[a].sum(), live[b], retain_graph=action < 0.8))
            elif tape is None:
                tape = wg.GradientTape().__enter__()
            else:
                spent, tape = tape, None
                answers.append(spent.gradient(live[a], live))
        except RuntimeError as error:
            answers.append("freed" in str(error))
        between()
    if tape is not None:
        tape.__exit__()
    return wg.tree.map(lambda x: x.tolist() if isinstance(x, wg.Tensor) else x, answers)


def test_pruning_changes_no_gradient_and_no_error(sweep, monkeypatch):
    pruned = [results_of_a_random_session(seed, sweep) for seed in range(60)]
    monkeypatch.setattr(TOP_LEVEL_TAG.recorder, "collector", None)
    assert pruned == [results_of_a_random_session(seed, lambda: None) for seed in range(60)]


class TestAfterAnotherLoop:
    """The collector has already slowed down because of an earlier history that it could not prune."""

    @eager_and_jit
    def test_a_loop_that_has_lost_its_first_model_is_pruned(self, wrap):
        step, first = wrap(lambda w: w - 0.01 * wg.grad(lambda w: wg.tanh(w).sum())(w)), wg.Variable(np.ones(SIDE**2))
        functools.reduce(lambda w, _: step(w), range(400), first)
        w = wg.Variable(np.ones(SIDE**2))
        for _ in range(300):
            w = step(w)
        assert len(ancestors([w.grad_fn])) < 40

    @eager_and_jit
    def test_steps_with_a_fixed_encoder_are_reported(self, wrap, monkeypatch):
        monkeypatch.setattr(leak_warning, "LIMIT", 4 << 20)
        monkeypatch.setattr(leak_warning, "_warned", set())
        monkeypatch.setattr(history_collector, "_MIN_ESTIMATE_WORK", 32)
        encoder = wg.Variable(np.ones(SIDE**2))
        small = functools.reduce(lambda x, _: x * 1, range(3000), encoder[0])
        step = wrap(lambda w: w - 0.01 * wg.grad(lambda w: wg.tanh(w * encoder).sum())(w))
        with pytest.warns(UserWarning, match=r"test_history_memory.py:\d+ .*no_grad") as caught:
            functools.reduce(lambda w, _: step(w), range(300), wg.Variable(np.ones(SIDE**2)))
        assert len(caught) == 1
        assert small.requires_grad
