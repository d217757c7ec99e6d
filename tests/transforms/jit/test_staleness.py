"""A compiled function sees every change to what it reads. The oracle is the same function, run eagerly."""

import collections
import configparser
import contextvars
import datetime
import functools
import gc
import importlib
import logging
import os
import queue
import random
import secrets
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import scipy.stats
from numpy.random import PCG64, Generator, default_rng

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import LazyModule, heavy_case
from tests.support.inputs import normal
from tests.support.jit import count_calls

SIZES = pytest.mark.parametrize("size", [4, 200], ids=["small", "large"])


def assert_follows(f, *changes):
    """Assert that `jit(f)()` equals `f()` after each change, and that each change alters the result."""
    compiled, before = wg.jit(f), None
    for change in (lambda: None, *changes):
        change()
        expected = wg.asarray(f())
        for _ in range(2):
            assert_close(compiled(), expected, 1e-5)
        assert before is None or before.shape != expected.shape or (before != expected).any()
        before = expected


class TestLists:
    def test_a_list_that_is_read(self):
        def run(wrap, make):
            f = wrap(make())
            return [f(wg.tensor(float(n))) for n in range(4)]

        def by_length(past):
            return lambda x: past.append(None) or x * len(past)

        def by_alias(past):
            alias = {"past": past}
            return lambda x: past.append(x * 2) or sum(alias["past"])

        def by_helper(past):
            remember = lambda items, x: items.append(x) or items[0] + items[-1]
            return lambda x: remember(past, x + 1)

        for use in (by_length, by_alias, by_helper):
            for container in (list, lambda: collections.deque(maxlen=2)):
                make = lambda: use(container())  # noqa: B023
                assert_same(run(wg.jit, make), run(lambda f: f, make))

    def test_an_item_that_is_compared_with_none(self):
        masks = [None]
        assert_follows(lambda: wg.ones(()) if masks[0] is None else wg.zeros(()), lambda: masks.__setitem__(0, 1))

    def test_a_log_that_is_only_appended_to_costs_no_trace(self):
        log, logs, recent = [], {"loss": []}, collections.deque([0], maxlen=1)
        note = log.append

        @wg.jit
        def f(x):
            log.append("traced"), note("again"), logs["loss"].append(x.shape), recent.append(len(x))
            return x * 2

        for _ in range(3):
            f(wg.ones(2))
            logs["loss"].clear()
        assert log == ["traced", "again"]


class TestArrays:
    @pytest.mark.parametrize("size", [4, heavy_case(200)], ids=["small", "large"])
    @pytest.mark.parametrize(
        "use",
        [
            "x * a", "a @ x", "x @ a.T", "wg.asarray(a)", "x * a.sum()", "x * a + a.mean()", "x * (2 * a)", "x * a[0]",
            "wg.concat([a, x])", "x[a > 0]", "twice(a)", "x * held.a", "x * table['a']", "x * view",
            "[v * a for v in (x, 2.0)][1]", "wg.scan(lambda c, _: (c * 0 + a, None), x, None, 2)[0]",
            "wg.grad(lambda x: (x * x * a).sum())(x)", "wg.vmap(lambda row: row @ a)(x)",
            "wg.asarray(a).numpy().sum()", "x * a[1, :]", "x * a[[1]]", "x * a[0, 0]", "x * table['a'][:1]",
            "x * table['a'] + sum(table.values())", "x * table[min(table)]", "x * table['a'].max()",
            "wg.grad(lambda x: scaled(x).sum())(x)",
        ],
    )  # fmt: skip
    def test_a_change_in_place_is_seen(self, size, use):
        a, x = normal(size, size), wg.asarray(normal(size, size, seed=1))
        space = {"wg": wg, "a": a, "x": x, "twice": lambda b: x * b + b.max()}
        space |= {"held": SimpleNamespace(a=a), "table": {"a": a}, "view": a[::-1]}
        space["scaled"] = scaled = wg.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), eval("lambda _, g: (g * a,)", space))
        changes = [lambda: a.__imul__(-2), lambda: a.__iadd__(1), lambda: a.__imul__(-1)]
        assert_follows(eval(f"lambda: {use}", space), *changes)

    @pytest.mark.parametrize(("size", "traces"), [(4, 2), (200, 1)])
    def test_an_array_that_only_meets_tensors_is_a_live_input(self, size, traces):
        a, rows = normal(size, size), np.zeros(size * size, np.int64)
        f = count_calls(lambda x: (x @ a.T)[rows].sum() * a.shape[0] / len(a))
        compiled = wg.jit(f)
        for n in range(5):
            a[0], rows[0] = n, n % 2
            assert_close(compiled(np.ones(size)), a.sum(1)[rows].sum())
        assert len(f.calls) == traces

    def test_items_of_containers_and_slices_cost_no_comparison(self):
        data, whole = {"x": np.ones((200, 200)), "unused": np.ones((200, 200))}, np.ones((200, 200))
        f = count_calls(lambda i: wg.asarray(data["x"])[i] * whole[0, :1])
        compiled = wg.jit(f)
        for n in range(3):
            data["x"][0], data["unused"][0], whole[1] = n, n, n
            assert_close(compiled(0), np.full(200, n))
        assert len(f.calls) == 1

    def test_a_result_and_history_keep_the_old_contents(self):
        a, w = np.ones(20_000), wg.Variable(np.ones(20_000))
        copy, loss = wg.jit(lambda: wg.asarray(a))(), wg.jit(lambda: (w * a).sum())()
        a[:] = 5
        loss.backward()
        assert_close([copy, w.grad], np.ones((2, 20_000)))

    @SIZES
    def test_a_write_by_the_function_happens_on_every_call(self, size):
        a = np.ones((size, size))

        def f(x):
            y = x * a
            a[0, 0] += 1
            return y + x * a

        compiled = wg.jit(f)
        assert [compiled(wg.ones(()))[0, 0].item() for _ in range(3)] == [3, 5, 7]

    def test_counts_that_decide_a_shape(self):
        counts = np.ones(10_000, np.int64)
        assert_follows(lambda: wg.repeat(wg.arange(10_000), counts), lambda: counts.__setitem__(0, 3))

    def test_arrays_inside_a_librarys_object(self):
        matrix, buffer = scipy.sparse.csr_array(np.eye(2)), bytearray(b"ab")
        f = lambda: wg.ones(2) @ matrix.toarray() * buffer[0]
        assert_follows(f, lambda: matrix.data.__imul__(2), buffer.reverse)

    def test_sparse_jacobian(self):
        weights = np.ones(3)
        jacobian = wg.sparse_jacobian(lambda x: x * weights * weights.sum())
        for n in (1, 2):
            weights[0] = n
            assert_close(jacobian(np.ones(3)).toarray(), np.diag(weights * weights.sum()))

    @SIZES
    def test_a_loop_body_must_not_write_to_an_array(self, size):
        count = np.zeros((size, size))
        with pytest.raises(RuntimeError, match="NumPy array `count`"):
            wg.fori_loop(0, 3, lambda i, x: (count.__iadd__(1), x)[1], 0.0)


class TestOtherState:
    def test_the_environment(self, monkeypatch):
        for f in (lambda: wg.ones(()) * int(os.getenv("GAIN", "1")), lambda: wg.tensor("GAIN" in os.environ)):
            assert_follows(f, lambda: monkeypatch.setenv("GAIN", "2"), lambda: monkeypatch.delenv("GAIN"))

    def test_objects_of_the_standard_library(self):
        settings, variable = configparser.ConfigParser(), contextvars.ContextVar("gain", default=1)
        settings.read_dict({"model": {"gain": "2"}})
        section, target = settings["model"], type("Target", (), {"gain": 1})()
        reference = weakref.ref(target)
        assert_follows(
            lambda: wg.ones(()) * section.getfloat("gain") * variable.get() * reference().gain,
            lambda: settings.set("model", "gain", "3"),
            lambda: variable.set(5),
            lambda: setattr(target, "gain", 7),
        )

    def test_the_order_of_a_dict(self):
        parts = collections.OrderedDict(a=wg.zeros(1), b=wg.ones(1))
        assert_follows(lambda: wg.concat(list(parts.values())), lambda: parts.move_to_end("a"))

    def test_a_singledispatch_overload(self):
        options, dispatched = {"gain": 1}, functools.singledispatch(lambda x: x)
        dispatched.register(int, lambda n: n * options["gain"])
        assert_follows(lambda: wg.ones(()) * dispatched(2), lambda: options.update(gain=3))

    def test_files(self, tmp_path):
        text, array = tmp_path / "gain.txt", tmp_path / "gain.npy"
        text.write_text("2"), np.save(array, [3.0])
        f = lambda: wg.ones(1) * float(text.read_text()) * np.load(array)
        assert_follows(f, lambda: text.write_text("2.5"), lambda: np.save(array, np.float32([5])))

    def test_a_masked_array(self):
        a = np.ma.array([1.0, 2.0, 6.0], mask=[0, 1, 0])
        assert_follows(lambda: wg.ones(()) * a.mean(), lambda: a.__setitem__(0, 2), lambda: a.mask.fill(False))

    def test_logging_is_only_a_side_effect(self):
        logger = logging.getLogger("staleness")
        f = count_calls(lambda x: logger.warning("tracing") or x * 2)
        compiled = wg.jit(f)
        for _ in range(5):
            compiled(1.0)
        assert len(f.calls) <= 2  # the first run fills the logger's cache

    def test_each_thread_reads_its_own_local(self):
        local, found = threading.local(), []
        f = wg.jit(lambda: wg.ones(()) * local.gain)

        def run(gain):
            local.gain = gain
            found.append(f().item())

        run(2)
        (thread := threading.Thread(target=run, args=[3])).start()
        thread.join()
        assert found == [2, 3]

    def test_a_function_whose_code_or_defaults_are_replaced(self):
        def helper(gain=2):
            return wg.ones(()) * gain

        replacement = (lambda gain: -wg.ones(()) * gain).__code__
        assert_follows(
            lambda: helper(),
            lambda: setattr(helper, "__defaults__", (3,)),
            lambda: setattr(helper, "__code__", replacement),
        )

    def test_what_a_hook_closes_over(self):
        w, options, mask = wg.Variable([1.0, 1.0]), {"gain": 2}, np.ones(2, np.float32)
        w.register_hook(lambda g: g * options["gain"] * mask)
        f = lambda: wg.gradients(w.sum(), w)[0]
        assert_follows(f, lambda: options.update(gain=3), lambda: mask.fill(2))

    def test_a_generator_that_a_loop_advances(self):
        numbers = (n for n in range(9))

        @wg.jit
        def f():
            for n in numbers:
                return wg.ones(()) * n
            return None

        assert [f().item() for _ in range(3)] == [0, 1, 2]

    def test_an_argument_is_the_callers_own_tensor(self):
        a, b, c = wg.ones(2), wg.ones(2), wg.ones(2)
        rates = {a: 2.0, b: 3.0}
        for f in (lambda x: x * rates.get(x, 5.0), lambda x: x * (2.0 if x is a else 3.0 if x is b else 5.0)):
            compiled = wg.jit(f)
            assert [compiled(x)[0].item() for x in (c, c, c, a, b, a, c)] == [5, 5, 5, 2, 3, 2, 5]

    @pytest.mark.parametrize("index", [wg.tensor(9), "no index"])
    def test_a_call_that_raises_loses_no_tensor(self, index):
        state = SimpleNamespace(total=wg.tensor(1.0))

        @wg.jit
        def f(x, i):
            state.total = state.total + x.sum()
            return x[i]

        with pytest.raises((IndexError, TypeError)):
            f(wg.ones(2), index)
        assert_close(state.total, 1)


class TestDraws:
    @pytest.mark.parametrize(
        "draw",
        [
            lambda: np.random.default_rng().random(),
            lambda: default_rng().normal(),
            lambda: Generator(PCG64()).uniform(),
            lambda: np.random.RandomState().rand(),
            lambda seed=None: np.random.RandomState(seed).rand(),
            lambda seeds=np.random.SeedSequence(0): np.random.default_rng(seeds.spawn(1)[0]).random(),  # noqa: B008
            lambda: random.Random().random(),
            lambda: secrets.randbits(40),
            lambda: int.from_bytes(os.urandom(5)),
            lambda: scipy.stats.norm.rvs(),
            lambda: time.perf_counter_ns() % 2**40,
            lambda: datetime.datetime.now().microsecond,
        ],
    )
    def test_a_fresh_number_is_never_frozen(self, draw):
        f = wg.jit(lambda x: x + draw())
        assert len({f(np.zeros(())).item() for _ in range(4)}) == 4

    @pytest.mark.heavy
    @pytest.mark.parametrize("load", [LazyModule, importlib.import_module], ids=["lazy proxy", "module"])
    def test_pytorchs_draws(self, load):
        library = load("torch")
        f = wg.jit(lambda x: x + library.empty(()).uniform_().item())
        assert len({f(wg.zeros(())).item() for _ in range(3)}) == 3

    @pytest.mark.heavy
    def test_pytorch_without_a_draw_is_cached_even_inside_its_own_transform(self):
        library = LazyModule("torch")
        compiled = wg.jit(lambda x: x + library.pi)
        for _ in range(3):
            library.func.grad(lambda t: t * compiled(wg.zeros(())).item())(library.ones(()))
        assert compiled.explain().count("  trace ") == 1

    def test_a_seeded_generator_gives_a_constant(self):
        options = SimpleNamespace(seed=1)
        draw = lambda: np.random.default_rng(0).random() + random.Random(0).random() + legacy()
        legacy = lambda: np.random.RandomState(0).rand() + np.random.RandomState(seed=options.seed).rand()
        f = count_calls(lambda x: x + draw())
        compiled = wg.jit(f)
        for _ in range(3):
            assert_close(compiled(np.zeros(())), draw())
        assert len(f.calls) == 1

    def test_a_draw_by_a_library_is_distinguished_from_a_draw_on_another_thread(self):
        requests, answers = queue.SimpleQueue(), queue.SimpleQueue()

        def serve():
            while requests.get():
                answers.put(np.random.rand())

        def body(i, x):
            requests.put(True), answers.get()
            return x + scipy.special.gamma(3)

        threading.Thread(target=serve).start()
        try:
            f = wg.jit(lambda x: x + scipy.stats.norm.rvs())
            assert len({f(np.zeros(())).item() for _ in range(3)}) == 3
            assert wg.fori_loop(0, 3, body, 0.0).item() == 6
        finally:
            requests.put(False)

    def test_threads_never_get_equal_keys(self):
        draw = lambda: wg.random.next_key()
        ways = [draw, wg.jit(draw), wg.jit(draw), lambda: wg.grad(lambda x: (x, draw()), has_aux=True)(1.0)[1]]
        keys, start = [], threading.Barrier(len(ways))

        def run(way):
            start.wait()
            keys.extend([tuple(way().tolist()) for _ in range(300)])

        threads = [threading.Thread(target=run, args=[way]) for way in ways]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
        assert len(set(keys)) == 1200

    def test_a_draw_in_the_middle_of_another_threads_transform(self):
        keys = []

        def f(x):
            keys.append(wg.random.next_key().tolist())
            (thread := threading.Thread(target=lambda: keys.append(wg.random.next_key().tolist()))).start()
            thread.join()
            return x

        wg.grad(f)(1.0)
        keys.append(wg.random.next_key().tolist())
        assert len(set(map(tuple, keys))) == 3

    def test_one_thread_after_another_draws_the_seeded_sequence(self):
        draw, keys = wg.jit(wg.random.next_key), []
        wg.random.seed(0)
        expected = [wg.random.next_key().tolist() for _ in range(3)]
        wg.random.seed(0)
        for _ in range(3):
            (thread := threading.Thread(target=lambda: keys.append(draw().tolist()))).start()
            thread.join()
        assert keys == expected


class TestWritesReachTheCaller:
    @pytest.mark.parametrize("dtype", [np.float32, ">f8", wg.bfloat16])
    @pytest.mark.parametrize("wrap", [wg.jit, wg.pmap, lambda f: wg.no_jit()(wg.jit(f))])
    def test_a_numpy_argument(self, wrap, dtype):
        def bump(a):
            a[..., 0] += 1
            return a * 2

        base, f = np.zeros((2, 4), dtype), wrap(bump)
        results = [f(base[:, ::2]) for _ in range(2)]
        assert (base.tolist(), results[0].tolist()) == ([[2, 0, 0, 0]] * 2, [[2, 0]] * 2)

    def test_a_write_that_cannot_reach_a_numpy_argument_changes_nothing(self):
        count, a, w = wg.zeros(()), np.zeros(3), wg.Variable(1.0)
        f = wg.jit(lambda a, b: (count.assign_add(1), a.__iadd__(b)))
        with pytest.raises(ValueError, match="read-only"):
            f(np.broadcast_to(0.0, 2), np.ones(2))
        with pytest.raises(RuntimeError, match="another array"):
            f(a[:2], a[1:])
        with pytest.raises(TypeError, match=r"\.detach\(\)"):
            f(a, w)
        assert (count.item(), a.tolist()) == (0, [0, 0, 0])

    def test_a_result_that_is_a_view(self):
        def run(wrap):
            table, x = wg.zeros((3, 2)), wg.arange(4.0)
            f = wrap(lambda x, i: (table[i][::-1], x.reshape(2, 2).T, (y := x * 2), y[1:]))
            for i in range(3):
                row, matrix, doubled, tail = f(x, i)
                row[0], matrix[0], tail[0] = i + 1, -i, 9
            table += 1
            return table, x, row, doubled

        assert_same(run(wg.jit), run(lambda f: f))

    def test_a_view_in_the_result_is_differentiable(self):
        row = wg.jit(lambda x, i: x.T[i])
        assert_close(
            wg.vmap(wg.grad(lambda x, i: row(x, i).sum()), (None, 0))(wg.ones((1, 2)), wg.arange(2)),
            [[[1, 0]], [[0, 1]]],
        )
        assert not wg.jit(wg.no_grad(lambda x: x[:1]))(wg.Variable([1.0, 2.0])).requires_grad


class TestReplacedTensors:
    def test_a_stale_cache_entry_does_not_keep_replaced_tensors_alive(self):
        model = wg.nn.Sequential(wg.nn.Dense(2, input_size=2))
        optimizer, replaced = wg.optim.Adam(model), []
        step = wg.jit(lambda: optimizer.minimize(lambda: model(wg.ones(2)).sum()))
        for _ in range(3):
            replaced.append(weakref.ref(model.layers[0].weight))
            step(), step()
            model.layers[0] = wg.nn.Dense(2, input_size=2)
        step(), step()
        gc.collect()
        assert [weight() for weight in replaced] == [None] * 3

    def test_switching_between_tensors_stops_retracing(self):
        members, chosen = [wg.tensor(float(n)) for n in range(3)], SimpleNamespace()
        f = count_calls(lambda: chosen.member * 2)
        compiled = wg.jit(f)
        for chosen.member in members * 5:
            assert_close(compiled(), chosen.member * 2)
        assert len(f.calls) <= 6
