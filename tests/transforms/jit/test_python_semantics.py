"""Ordinary Python under `jit`: branches on values, names that are rebound, and state."""

import collections
import copy
import functools
import itertools
import math
import pickle
import random
import threading
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import heavy_case
from tests.support.inputs import normal
from tests.support.jit import count_calls

SCALE = 2.0


class TestGuards:
    @pytest.mark.parametrize(
        "f",
        [
            lambda x: x * 2 if x.sum() > 0 else wg.exp(x) if x[0] > 0 else -x,
            heavy_case(lambda x: functools.reduce(lambda y, _: wg.sin(y), range((x > 0).sum()), x)),
            lambda x: x * math.copysign(1, x[0].item()) + x.sum().item(),
            heavy_case(lambda x: x[: x.argmax() + 1].mean()),
            lambda x: x[x > 0] ** 2,
            heavy_case(lambda x: x.reshape(2, 3)[:, x[:3] > 0]),
            heavy_case(lambda x: wg.stack(wg.nonzero(x.reshape(2, 3) > 0)) * x[0]),
            heavy_case(lambda x: wg.concat([part * x[0] for part in wg.unique_all(wg.round(x))])),
            lambda x: wg.segment_sum(x, abs(x).astype(wg.int64)),
        ],
    )
    def test_values_and_gradients_are_the_eager_ones_on_every_path(self, f):
        loss, compiled = lambda x: wg.sin(f(x)).sum(), wg.jit(f)
        derivatives = wg.jit(wg.grad(loss)), wg.grad(lambda x: wg.sin(compiled(x)).sum())
        for seed in [0, 1, 2, 3, 4, 1, 0]:
            x = wg.asarray(normal(6, seed=seed))
            assert_same([compiled(x), *[g(x) for g in derivatives]], [f(x), wg.grad(loss)(x), wg.grad(loss)(x)])

    def test_each_path_is_traced_once_and_writes_once(self):
        calls = wg.zeros(())
        f = count_calls(lambda x: calls.assign_add(1) * 0 + (1 if x > 1 else 2 if x > 0 else 3))
        compiled = wg.jit(f)
        assert [int(compiled(x)) for x in (2.0, 0.5, -1.0, 3.0, -2.0, 0.1)] == [1, 2, 3, 1, 3, 2]
        assert (len(f.calls), int(calls)) == (3, 6)

    def test_an_index_on_a_path_that_is_not_taken_does_not_raise(self):
        w = wg.Variable([1.0, 2.0])

        @wg.jit
        def f(i):
            h = w * 2
            return h, w[i] if i < h.sum() - 4 else h.sum()

        assert [float(f(i)[1]) for i in (1, 5)] == [2, 6]

    def test_numbers_are_compared_by_their_bits(self):
        f = count_calls(lambda x: wg.asarray(math.copysign(1, x)))
        compiled = wg.jit(f)
        assert [int(compiled(x)) for x in (0.0, -0.0, math.nan, math.nan)] == [1, -1, 1, 1]
        assert len(f.calls) == 3

    def test_a_guard_on_a_number_that_compiled_code_rounds_differently_stops_retracing(self):
        f, x = count_calls(lambda x: x * float(wg.tanh(x).sum())), normal(999, dtype=np.float32)
        compiled = wg.jit(f)
        for _ in range(5):
            assert_close(compiled(x), x * np.tanh(x).sum(), 1e-4)
        assert len(f.calls) <= 2

    def test_a_mask_assigns_one_value_or_many(self):
        def f(x):
            x[x > 0] = x[x > 0] * 2
            x[x < -0.5] = 0
            return x

        assert_same(wg.jit(f)(wg.asarray(normal(9))), f(normal(9)))

    def test_too_many_paths_run_eagerly_with_one_warning(self):
        f = wg.jit(lambda n: wg.asarray(len(range(n))))
        with pytest.warns(UserWarning, match="32 paths.*eagerly") as caught:
            assert [int(f(n)) for n in range(80)] == list(range(80))
        assert len(caught) == 1

    def test_a_branch_on_which_batch_elements_disagree_raises(self):
        f = wg.jit(lambda x: x if x > 0 else -x)
        f(wg.tensor(1.0)), f(wg.tensor(-1.0))
        with pytest.raises(TypeError, match=r"vmap.*where"):
            wg.vmap(f)(wg.tensor([1.0, -1.0]))

    def test_float_drops_no_gradient_silently(self):
        with pytest.raises(TypeError, match="inside grad"):
            wg.grad(wg.jit(lambda x: math.sin(x) * x))(1.0)


class Model:
    gain = 1.0

    def __init__(self):
        self.layers, self.options = [wg.tensor(1.0)], {"shift": 0.0}

    @property
    def power(self):
        return self.options.get("power", 1)

    @wg.jit
    def __call__(self, x):
        return (sum(self.layers) * x * self.gain * scale()) ** self.power + self.options["shift"]


def scale():
    return SCALE


class TestRebinding:
    def test_every_reachable_change_is_seen(self, monkeypatch):
        model = Model()
        through_wrappers = wg.jit(wg.vmap(wg.no_grad(functools.partial(lambda k, x: k * model(x), 1))))
        changes = [
            lambda: None,
            lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
            lambda: monkeypatch.setattr(Model, "gain", 5.0),
            lambda: setattr(model, "gain", 7.0),
            lambda: model.layers.__setitem__(0, wg.tensor(2.0)),
            lambda: model.layers.append(wg.tensor(1.0)),
            lambda: model.options.update(shift=1.0),
            lambda: model.options.update(power=2),
            lambda: monkeypatch.setitem(globals(), "scale", lambda: 0.5),
        ]
        for change in changes:
            change()
            with wg.no_jit():
                expected = model(2.0)
            assert_close([model(2.0), through_wrappers(wg.tensor([2.0]))[0]], [expected] * 2)

    def test_earlier_values_and_unrelated_changes_cause_no_retrace(self):
        config = SimpleNamespace(training=True, epoch=0)
        f = count_calls(lambda x: x * 2 if config.training else x)
        compiled = wg.jit(f)
        for config.epoch, config.training in enumerate([True, False, True, False]):
            assert_close(compiled(1.0), 1 + config.training)
        assert len(f.calls) == 2
        assert "`config.training` changed" in compiled.explain()

    def test_state_that_the_function_rebinds_is_right_on_every_call(self):
        def run(wrap):
            state = SimpleNamespace(steps=0, total=wg.tensor(0.0))

            def step(x):
                state.steps += 1
                state.total = state.total + x * state.steps
                return state.total

            f = wrap(step)
            return [f(1.0) for _ in range(4)], state.total, state.steps

        assert_same(run(wg.jit), run(lambda f: f))

    def test_state_made_in_the_first_call_lives_on(self):
        def run(wrap):
            wg.random.seed(0)
            state = {}

            @count_calls
            def step(x):
                if "w" not in state:
                    state["w"] = wg.Variable(wg.random.normal(wg.random.next_key(), x.shape))
                (state["w"] * x).sum().backward()
                state["w"].assign_sub(state["w"].grad)

            f = wrap(step)
            for _ in range(4):
                f(wg.ones(2))
            return (state["w"], state["w"].grad, state["w"].trainable), len(step.calls)

        (compiled, traces), (eager, _) = run(wg.jit), run(lambda f: f)
        assert_same(compiled, eager)
        assert traces == 2

    @pytest.mark.parametrize(
        "draw", [heavy_case(random.random), np.random.rand, heavy_case(np.random.default_rng(0).random)]
    )
    def test_outside_randomness_is_never_frozen(self, draw):
        f = wg.jit(lambda x: x * draw())
        with pytest.warns(UserWarning, match="wg.random") as caught:
            assert len({f(1.0).item() for _ in range(70)}) == 70
        assert len(caught) == 1


def test_many_signatures_warn_once_and_go_on_compiling():
    f = wg.jit(lambda x: x, dynamic=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(f(wg.ones(n)).size == n for n in range(300))
    assert (len(caught), f.explain().splitlines()[0]) == (1, "<lambda>: 256 signatures, 256 paths")


def test_a_static_argument_is_static_however_it_is_passed():
    for options in ({"static_argnums": 1}, {"static_argnames": "n"}):
        f = wg.jit(**options)(lambda x, n: x * isinstance(n, int))
        assert_close([f(1.0, 2), f(1.0, n=2)], [1, 1])


def test_no_jit_shows_values():
    seen = []
    with wg.no_jit():
        wg.jit(wg.grad(wg.jit(lambda x: seen.append(x.numpy().tolist()) or x.sum())))(wg.ones(2))
    assert seen == [[1, 1]]


def test_a_traced_number_works_as_a_dict_key_and_in_strings():
    f = wg.jit(lambda x, n: x * {1: 2.0}.get(n, 0.0) + {"l2": 5.0}.get(f"l{n}", 0.0))
    assert [float(f(1.0, n)) for n in (1, 2, 1)] == [2, 5, 2]


def test_a_variable_created_in_a_call_never_silently_misses_its_gradient():
    state = SimpleNamespace(w=None)

    @wg.jit
    def f(x):
        state.w = wg.Variable(3.0) if state.w is None else state.w
        return state.w * x

    with pytest.raises(RuntimeError, match="same call"):
        f(2.0).backward()
    f(2.0).backward()
    assert_close(state.w.grad, 2)


def test_constructors_mappings_subclasses_and_iterators_do_not_go_stale():
    config, table, numbers = SimpleNamespace(k=1.0), collections.UserDict(a=1.0), itertools.count(1)

    class Base:
        gain = 1.0

        def __init__(self):
            self.k = config.k

    class Derived(Base):
        pass

    f, g = wg.jit(lambda x: x * Derived().k * Derived.gain * table["a"]), wg.jit(lambda x: x * next(numbers))
    seen = [float(f(1.0))]
    for change in (lambda: setattr(config, "k", 2), lambda: table.update(a=3), lambda: setattr(Derived, "gain", 5)):
        change()
        seen.append(float(f(1.0)))
    assert (seen, [float(g(1.0)) for _ in range(3)]) == ([1, 2, 6, 30], [1, 2, 3])


def test_a_name_that_is_first_bound_in_a_call_does_not_go_stale():
    def count():
        count.calls = getattr(count, "calls", 0) + 1
        return count.calls

    space = {}
    exec("def count():\n global calls\n calls = globals().get('calls', 0) + 1\n return calls", space)
    items = iter(range(9))
    for source in (count, space["count"], lambda: sum(itertools.islice(items, 1)) + 1):
        f = wg.jit(lambda x, source=source: x * source())
        assert [f(wg.tensor(1)).item() for _ in range(3)] == [1, 2, 3]


def test_a_compiled_function_can_be_copied_and_pickled():
    f = wg.jit(wg.sin)
    expected = f(wg.ones(2))
    for other in (copy.deepcopy(f), pickle.loads(pickle.dumps(f))):
        assert_close(other(wg.ones(2)), expected)


def test_explain_gives_reasons_and_kernels():
    f = wg.jit(lambda x: wg.tanh(x @ x).sum() if x[0, 0] > 0 else x)
    for x in (wg.ones((9, 9)), -wg.ones((9, 9))):
        f(x)
    for words in ("2 paths", "a new signature", "guard 1 had another outcome", "matmul [9, 9]", "tanh, reduce by add"):
        assert words in f.explain()


def test_a_call_after_several_equal_calls_still_notices_every_difference():
    scale = 2.0
    f = wg.jit(lambda x, y=None: (x * scale + (1 if y is None else y), x.sum() + wg.ones(())))
    x = wg.arange(3.0)

    def check(*args, **kwargs):
        with wg.no_jit():
            expected = f(*args, **kwargs)
        for _ in range(3):
            assert_same(found := f(*args, **kwargs), expected)
        assert found[0].requires_grad == expected[0].requires_grad

    for args in [(x[::-1],), (x[:2],), (x.astype(wg.int8),), (wg.Variable(x),), (x, x), (x.numpy(),), (x, 5)]:
        check(x)
        check(*args)
    check(x)
    check(x, y=x)
    scale = 3.0
    check(x)
    with wg.default_dtype(wg.float64):
        check(x)
    check(x)
    with wg.GradientTape() as tape:
        tape.watch(x)
        y = f(x)[0]
    assert_close(tape.gradient(y, x), [3, 3, 3])


def test_draws_on_another_thread_are_not_attributed_to_the_function():
    def draw():
        while not done.wait(0.001):
            np.random.rand()

    def step(total, x):
        time.sleep(0.02)
        return total + x, None

    done = threading.Event()
    threading.Thread(target=draw).start()
    try:
        assert wg.scan(step, 0, wg.arange(4))[0].item() == 6
        with pytest.raises(RuntimeError, match="draws"):
            wg.scan(lambda total, x: (total + np.random.rand(), None), 0.0, wg.arange(4))
    finally:
        done.set()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("f", "advice"),
    [
        (lambda x, n: (x.sum() * n).item(), "as a Python number; return the tensor"),
        (lambda x, n: x[n : n + 2], "slices by a changing number.*dynamic_slice"),
        (lambda x, n: x[x < n].sum(), "changing mask.*wg.where"),
        (lambda x, n: list(range(99))[n] * x, "as a Python integer.*index a tensor"),
        (lambda x, n: sum(x[i] for i in range(6) if n >> i & 1), "branches.*wg.cond"),
        (lambda x, n: wg.nonzero(x < n)[0].sum(), "calls nonzero, whose result has a size"),
    ],
)
def test_the_warning_about_too_many_paths_names_its_cause(f, advice):
    compiled, x = wg.jit(f, dynamic=False), wg.arange(64.0)
    with pytest.warns(UserWarning, match=rf"test_python_semantics.py:\d+ .*{advice}") as caught:
        [compiled(x - 0.5, n) for n in range(62)]
    assert len(caught) == 1


def test_the_warning_about_too_many_paths_skips_an_entry_without_guards():
    reads = True
    f = wg.jit(lambda x: x.item() if reads else x)
    for n in range(32):
        f(wg.tensor(n))
    reads = False
    f(wg.tensor(0))
    reads = True
    with pytest.warns(UserWarning, match="as a Python number"):
        assert f(wg.tensor(99)) == 99
