"""One trace serves many sizes, and Python code that reads a size stays right."""

import copy
import json
import math
import pickle
import struct
import threading
import warnings
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import sample_cases
from tests.support.inputs import normal
from tests.support.jit import count_calls

SIZES = [6, 9, 4, 17, 6, 2, 33]


def count_traces(f, make_arguments=lambda n: [normal(n, 3, seed=n)], sizes=SIZES, dynamic=True):
    """Compare `jit(f)` with `f` at each size, and return the number of traces."""
    compiled = wg.jit(counted := count_calls(f), dynamic=dynamic)
    for n in sizes:
        found, wanted = (
            g(*[wg.asarray(x) if isinstance(x, np.ndarray) else x for x in make_arguments(n)]) for g in (compiled, f)
        )
        assert_same(found, wanted, 1e-6)
    return len(counted.calls)


class TestWhenSizesBecomeSymbolic:
    @pytest.mark.parametrize(("dynamic", "traces"), [(True, 1), (None, 4), (False, 6)])
    def test_the_option(self, dynamic, traces):
        assert count_traces(lambda x: x.mean(0), dynamic=dynamic) == traces

    def test_by_default_only_the_axes_that_changed_become_symbolic(self):
        f = wg.jit(lambda x, y: x.sum() + y.sum())
        for n in SIZES:
            f(wg.ones((n, 3)), wg.ones(5))
        assert "trace 4 (f32[s0,3], f32[5])" in f.explain()
        assert f(wg.ones((2, 4)), wg.ones(5)).item() == 13
        assert "trace 5 (f32[s0,s1], f32[5])" in f.explain()

    def test_sizes_0_and_1_have_traces_of_their_own(self):
        assert count_traces(lambda x: x.sum(0), sizes=[5, 0, 1, 7, 1, 0]) == 3

    def test_another_dtype_or_rank_has_a_trace_of_its_own(self):
        f = wg.jit(lambda x: x.sum(-1) / 2, dynamic=True)
        for x in (np.arange(6), np.arange(8.0), np.arange(6).reshape(2, 3), np.arange(9)):
            assert_close(f(wg.asarray(x)), x.sum(-1) / 2)

    def test_the_option_is_checked_and_survives_pickling(self):
        with pytest.raises(TypeError, match="dynamic"):
            wg.jit(wg.tanh, dynamic="yes")
        f = pickle.loads(pickle.dumps(wg.jit(math.prod, dynamic=True)))
        assert f([wg.full(4, 2.0), wg.full(4, 3.0)]).tolist() == [6] * 4
        assert "s0" in f.explain()

    def test_more_shapes_than_the_cache_holds_need_no_new_trace(self):
        assert count_traces(lambda x: x.sum(), sizes=[*range(2, 300), 2]) == 1


# Each case computes a number from the size `n`. These need no guard on its value.
STAY_SYMBOLIC = {
    "arithmetic": lambda n: (n * n - 3 * n) // 2 + n % 4 - n**2,
    "division": lambda n: 1 / n + n / 7,
    "root": lambda n: n**-0.5,
    "rounding": lambda n: math.ceil(n / 4) + round(n * 0.3) + math.floor(n / 3),
    "isinstance": lambda n: isinstance(n, int) + 2 * isinstance(n / 2, float) + 4 * isinstance(n, float) + n,
    "truth": lambda n: n if n else -1,
    "bounds": lambda n: max(n, 1) + abs(n) + min(n, 0),
    "copy": lambda n: copy.deepcopy([n])[0] + sum([n, n]) + math.prod([n, 2]),
    "divmod": lambda n: sum(divmod(n, 4)),
}
NEED_THE_VALUE = {
    "int": lambda n: int(n),
    "float": lambda n: float(n) + math.sqrt(n) + math.log(n),
    "range": lambda n: sum(range(n)),
    "list": lambda n: len([0] * n) + list(range(40))[n] + len("a" * n),
    "dict": lambda n: {6: 10, 9: 20}.get(n, 0) + (n in {4, 17}),
    "tuple": lambda n: 3 if (n, 3) == (6, 3) else 5 if n in (9, 33) else 7,
    "text": lambda n: int(str(n)) + int(f"{n}") + int(f"{n:04d}") + int("%d" % n) + int(repr((n,))[1:-2]),  # noqa: UP031
    "methods": lambda n: n.bit_length() + (n / 2).is_integer() + n.real,
    "bits": lambda n: (n & 3) + (1 << n % 5) + (n >> 1) + ~n,
    "power": lambda n: 2**n % 1000 + pow(3, n % 3) + pow(n, 3, 5) + 2.0**-n,
    "numpy": lambda n: float(np.sqrt(n) + np.ones(n).sum() + np.prod((n, 2)) + np.float32(2) * n + np.array([n])[0]),
    "exact numbers": lambda n: float(Fraction(n, 3) + Fraction(1, 2) * n),
    "type": lambda n: (type(n) is int) + n,
    "pickle": lambda n: pickle.loads(pickle.dumps(n)),
    "struct": lambda n: struct.pack("i", n)[0],
    "sorted": lambda n: sorted([n, 8, 5])[1],
    "match": lambda n: match_size(n),
}


def match_size(n):
    match n:
        case 6:
            return 1
        case int(size) if size > 10:
            return size
    return 0


class TestPythonOnSizes:
    @pytest.mark.parametrize("name", STAY_SYMBOLIC)
    def test_arithmetic_needs_one_trace(self, name):
        assert count_traces(lambda x: x[0] * STAY_SYMBOLIC[name](x.shape[0])) == 1

    @pytest.mark.parametrize("name", sample_cases(NEED_THE_VALUE, 2))
    def test_code_that_needs_the_value_is_guarded(self, name):
        assert count_traces(lambda x: x[0] * NEED_THE_VALUE[name](x.shape[0]), sizes=[6, 9, 17, 6]) <= 3

    def test_a_comparison_needs_a_trace_for_each_outcome(self):
        assert count_traces(lambda x: x.sum() if x.shape[0] > 8 else x.max()) == 2

    def test_len_iteration_and_unpacking(self):
        assert count_traces(lambda x: sum(row * n for n, row in enumerate(x)) / len(x), sizes=[3, 4, 3]) == 2

    @pytest.mark.parametrize("convert", [json.dumps, Decimal])
    def test_code_that_takes_only_real_ints_is_compiled_for_each_shape(self, convert):
        f = wg.jit(lambda x: x.sum() * int(convert(x.shape[0])), dynamic=True)
        with pytest.warns(UserWarning, match="for each shape.*test_dynamic.py") as caught:
            assert [f(wg.ones(n)).item() for n in (2, 3, 4)] == [4, 9, 16]
        assert len(caught) == 1
        assert "sizes are static" in f.explain()

    def test_a_size_in_the_result_is_a_python_number(self):
        f = wg.jit(lambda x: {"shape": x.shape, "half": x.shape[0] / 2, "y": x}, dynamic=True)
        for n in SIZES:
            result = f(wg.ones((n, 3)))
            assert repr((result["shape"], result["half"])) == repr(((n, 3), n / 2))
            assert type(result["shape"][0]) is int

    def test_a_size_beside_a_tensor_is_weak(self):
        f = lambda x: (x.astype(wg.int8) + x.shape[0], x.astype(wg.float16) / x.shape[0], wg.asarray(x.shape[0]))
        assert count_traces(f) == 1

    def test_a_size_that_overflows_a_dtype_raises_as_it_does_eagerly(self):
        f = wg.jit(lambda x: x + x.shape[0], dynamic=True)
        assert f(wg.zeros(5, dtype=wg.int8)).tolist() == [5] * 5
        with pytest.raises(OverflowError, match="200"):
            f(wg.zeros(200, dtype=wg.int8))

    def test_python_errors_come_only_at_the_sizes_that_cause_them(self):
        f = wg.jit(lambda x: x.sum() * (1 / (x.shape[0] - 5) + 12 // (x.shape[0] - 4)), dynamic=True)
        assert f(wg.ones(6)).item() == 42
        for n in (5, 4):
            with pytest.raises(ZeroDivisionError):
                f(wg.ones(n))
        assert f(wg.ones(3)).item() == -37.5

    def test_a_stored_size_is_a_real_int_and_never_stale(self):
        class Model:
            def __call__(self, x):
                self.batch = x.shape[0]
                return x.sum()

        model = Model()
        f = wg.jit(model, dynamic=True)
        for n in (3, 4, 4, 4, 4, 3, 5, 4):
            f(wg.ones(n))
            assert model.batch == n
            assert json.dumps(model.batch) == str(n)

    def test_a_logged_shape_holds_real_ints(self):
        log = []
        wg.jit(lambda x: log.append({"shape": x.shape, "sizes": [x.size, x.size / 4]}), dynamic=True)(wg.ones((2, 3)))
        assert json.dumps(log) == '[{"shape": [2, 3], "sizes": [6, 1.5]}]'

    def test_a_size_in_a_message_has_the_value_of_the_call(self):
        def f(x):
            assert x.shape[0] % 2 == 0, f"odd size {x.shape[0]} of {x.shape}"
            return x.reshape(-1, 2).sum(1)

        assert count_traces(f, lambda n: [normal(2 * n)]) == 1
        with pytest.raises(AssertionError, match=r"odd size 7 of \(7,\)"):
            wg.jit(f, dynamic=True)(wg.ones(7))

    def test_a_callback_takes_a_size_as_an_argument(self):
        seen = []

        def f(x):
            wg.callback(seen.append, None, x.shape)
            return wg.callback(lambda x: x[::-1], x, x)

        compiled = wg.jit(counted := count_calls(f), dynamic=True)
        for n in (3, 5, 4):
            assert compiled(wg.arange(n)).tolist() == list(reversed(range(n)))
        assert (json.dumps(seen), len(counted.calls)) == ("[[3], [5], [4]]", 1)

    @pytest.mark.parametrize("holder", ["closure", "object", "tensor"])
    def test_a_callback_that_closes_over_a_size_gets_the_int_of_its_call(self, holder):
        seen = []

        def f(x):
            n, box = x.shape[0], SimpleNamespace(shape=x.shape)
            read = {"closure": lambda: n, "object": lambda: box.shape[0], "tensor": lambda: int(x.shape[0])}[holder]
            wg.callback(lambda: seen.append(read()), None)

        compiled = wg.jit(f, dynamic=True)
        for n in (3, 5, 3):
            compiled(wg.ones(n))
        assert json.dumps(seen) == "[3, 5, 3]"

    def test_a_size_inside_a_returned_object_is_a_real_int(self):
        class Cache(wg.nn.Module):
            def __init__(self, keys):
                self.keys, self.length = keys, keys.shape[0]

        f = wg.jit(lambda x: (SimpleNamespace(n=x.shape[0]), slice(x.shape[0]), Cache(x * 2)), dynamic=True)
        for n in (3, 4, 3):
            box, part, cache = f(wg.ones(n))
            assert json.dumps([box.n, part.stop, cache.length]) == str([n] * 3)

    @pytest.mark.parametrize("dynamic", [None, True])
    def test_an_error_does_not_make_a_function_with_state_run_twice(self, dynamic):
        items = iter(range(100))
        f = wg.jit(lambda x, y: next(items) + (x + y).sum(), dynamic=dynamic)
        with pytest.raises(ValueError, match="broadcast"):
            f(wg.zeros(5), wg.zeros(6))
        assert [f(wg.zeros(n), wg.zeros(n)).item() for n in range(2, 7)] == [1, 2, 3, 4, 5]
        with pytest.raises(ValueError, match="broadcast"):
            f(wg.zeros(5), wg.zeros(7))
        assert next(items) == 7

    def test_a_custom_rule_sees_the_size_of_its_call(self):
        def f(x):
            n = x.shape[0]
            scaled = wg.custom_vjp(lambda x: x * 1)
            scaled.defvjp(lambda x: (x * 1, None), lambda _, g: (g * n,))
            return scaled(x).sum()

        compiled = wg.jit(f, dynamic=True)
        assert [wg.grad(compiled)(wg.ones(n)).tolist() for n in (3, 5, 2)] == [[n] * n for n in (3, 5, 2)]


class TestShapes:
    def test_a_reshape_with_a_fixed_leading_or_trailing_size(self):
        w = wg.asarray(normal(12, 2))
        assert (
            count_traces(
                lambda x: (x.reshape(-1, 12) @ w, x.reshape(-1, 12) + x[:, 0, :1]), lambda n: [normal(n, 3, 4)]
            )
            == 1
        )
        assert count_traces(lambda x: x.reshape(6, -1).sum(1), lambda n: [normal(6, n, n + 1)]) == 1
        assert count_traces(lambda x: x.reshape(*x.shape[:2], 4, -1).sum(2), lambda n: [normal(n, n + 1, 4 * n)]) == 1

    def test_a_reshape_that_does_not_divide_raises(self):
        f = wg.jit(lambda x: x.reshape(-1, 4).sum(1), dynamic=True)
        assert f(wg.ones(8)).tolist() == [4, 4]
        with pytest.raises(ValueError, match=r"cannot reshape \(10,\)"):
            f(wg.ones(10))
        assert f(wg.ones(12)).tolist() == [4, 4, 4]

    def test_a_constant_index_is_checked_at_each_size(self):
        f = wg.jit(lambda x: x[5] + x[-6], dynamic=True)
        assert [f(wg.arange(n)).item() for n in (8, 6)] == [7, 5]
        with pytest.raises(IndexError, match=r"5 .* shape \(5,\)"):
            f(wg.arange(5))

    def test_a_traced_index_is_checked_against_the_size_of_the_call(self):
        f = wg.jit(lambda x, i: x[i], dynamic=True)
        assert f(wg.arange(9), wg.tensor([7, -9])).tolist() == [7, 0]
        with pytest.raises(IndexError, match=r"7 .* shape \(6,\)"):
            f(wg.arange(6), wg.tensor([7, 0]))

    def test_the_same_tensor_twice_and_then_two_sizes(self):
        f = wg.jit(lambda a, b: a.sum() - b.mean(), dynamic=True)
        x = wg.ones(4)
        assert [f(x, x).item(), f(wg.ones(5), wg.ones(3)).item(), f(*[wg.ones(6)] * 2).item()] == [3, 4, 5]

    def test_a_result_that_is_a_view_stays_a_view(self):
        f = wg.jit(lambda x: x[x.shape[0] // 2 :].reshape(-1), dynamic=True)
        for n in (4, 7, 10):
            x = wg.zeros((n, 2))
            f(x)[:] = 1
            assert x.sum(1).tolist() == [0] * (n // 2) + [2] * (n - n // 2)

    def test_writes_reach_tensors_and_numpy_arrays_of_any_size(self):
        def f(x):
            x[1:] += x[:-1]
            x[-1] = x.shape[0]

        compiled = wg.jit(f, dynamic=True)
        for n in SIZES:
            wanted, tensor, array = np.arange(n), wg.arange(n), np.arange(n)
            f(wanted), compiled(tensor), compiled(array)
            assert tensor.tolist() == array.tolist() == wanted.tolist()

    def test_the_gradient_of_an_argument_is_set_inside_the_call(self):
        f = wg.jit(lambda x: (x * x).mean().backward(), dynamic=True)
        for n in SIZES:
            x = wg.tensor(normal(n), requires_grad=True)
            f(x), f(x)
            assert_close(x.grad, 4 * normal(n) / n)
        assert "trace 3" not in f.explain()

    def test_a_variable_that_is_created_in_the_call_has_the_size_of_that_call(self):
        f = wg.jit(lambda x: wg.Variable(wg.zeros_like(x)), dynamic=True)
        assert [f(wg.ones(n)).shape for n in (3, 5)] == [(3,), (5,)]

    def test_a_captured_tensor_pins_the_sizes_that_must_match_it(self):
        total = wg.Variable(wg.zeros(3))
        f = wg.jit(lambda x: total.assign_add(x.sum(0)), dynamic=True)
        f(wg.ones((4, 3))), f(wg.ones((5, 3)))
        with pytest.raises(ValueError, match=r"\(4,\)"):
            f(wg.ones((5, 4)))
        assert total.tolist() == [9] * 3


class TestSizesFromData:
    def test_a_mask_needs_few_traces_by_default(self):
        assert count_traces(lambda x: x[x > 0].sum(), lambda n: [normal(40, seed=n)], range(30), dynamic=None) == 4

    def test_selections_of_selections(self):
        def f(x):
            kept = x[x > -1]
            small = kept[kept < 0.5]
            return small * small.shape[0], kept.size / x.size

        assert count_traces(f, lambda n: [normal(30 + n, seed=n)]) == 1

    def test_python_that_reads_a_count(self):
        def f(x):
            kept = x[x > 0]
            return kept.mean() if kept.shape[0] else x.sum()

        assert count_traces(f, lambda n: [np.arange(4.0) - n], [1, 5, 0, 2, 9, -1]) == 2

    def test_the_maximum_of_an_empty_selection_raises_and_changes_nothing(self):
        calls = wg.Variable(0)

        def f(x):
            calls.assign_add(1)
            return x[x > 0].max()

        compiled = wg.jit(f, dynamic=True)
        assert compiled(wg.tensor([1.0, 3.0, -1.0])).item() == 3
        with pytest.raises(ValueError, match="max"):
            compiled(-wg.ones(3))
        assert calls.item() == 1

    @pytest.mark.parametrize("bound", [lambda n: n, wg.tensor], ids=["int", "tensor"])
    def test_traced_slice_bounds_are_clamped_as_python_clamps_them(self, bound):
        f = wg.jit(lambda x, start, stop: x[start:stop] * 2, dynamic=True)
        for start, stop in [(2, 5), (0, 8), (3, 3), (4, 5), (5, 2), (-3, 20), (1, -2), (2, 6)]:
            assert f(wg.arange(8), bound(start), bound(stop)).tolist() == (2 * np.arange(8)[start:stop]).tolist()

    def test_a_cache_is_one_program_that_updates_in_place(self):
        keys, wanted = wg.zeros((2, 50, 4), dtype=wg.float64), np.zeros((2, 50, 4))

        def step(keys, key, n):
            keys[:, n : n + 1] = key
            return (keys[:, : n + 1] @ key.mT).sum(1)

        compiled = wg.jit(counted := count_calls(lambda key, n: step(keys, key, n)), dynamic=True)
        for n in range(50):
            key = normal(2, 1, 4, seed=n)
            assert_close(compiled(wg.asarray(key), n), step(wanted, key, n))
        assert len(counted.calls) == 1
        assert "1 updates in place" in compiled.explain()

    def test_a_guard_that_involves_a_count_also_checks_the_arguments(self):
        def f(x):
            kept = x[x.sum(1) > 0]
            return kept.sum() * (2 if kept.shape[0] and kept.size == 6 * kept.shape[0] else 1)

        assert count_traces(f, lambda n: [np.ones((3, n))], [6, 7, 6, 5]) == 2

    def test_a_users_function_is_not_taken_for_the_op_of_the_same_name(self):
        @wg.custom_jvp
        def add(a, b):
            return a + 2 * b

        add.defjvp(lambda primals, tangents: (add(*primals), add(*tangents)))
        f = wg.jit(lambda x, i, j: x[: add(i, j)], dynamic=True)
        assert f(wg.arange(9), wg.tensor(1), wg.tensor(2)).tolist() == [0, 1, 2, 3, 4]

    def test_callbacks_run_once_when_a_guard_on_a_count_fails(self):
        seen = []

        def f(x):
            wg.callback(lambda: seen.append("before"), None)
            kept = x[x > 0]
            wg.callback(lambda y: seen.append(len(y)), None, kept)
            return kept.sum() if kept.shape[0] > 2 else -kept.sum()

        compiled = wg.jit(f, dynamic=True)
        assert [compiled(wg.arange(5) - n).item() for n in (0, 3, 1, 2)] == [10, -1, 6, -3]
        assert seen == ["before", 4, "before", 1, "before", 3, "before", 2]

    def test_the_random_stream_advances_as_it_does_eagerly(self):
        def f(x):
            kept = x[wg.random.uniform(wg.random.next_key(), x.shape) < 0.5]
            return kept + wg.random.normal(wg.random.next_key(), kept.shape)

        results = []
        for g in (f, wg.jit(f, dynamic=True)):
            wg.random.seed(0)
            results.append([g(wg.ones(n)) for n in SIZES])
        assert_same(*results)


TRANSFORMS = {
    "grad": lambda f: wg.grad(lambda x: wg.sin(f(x)).sum()),
    "second derivative": lambda f: wg.grad(lambda x: wg.grad(lambda x: wg.sin(f(x)).sum())(x).var()),
    "jvp": lambda f: lambda x: wg.jvp(f, (x,), (x * x,)),
    "vmap": lambda f: lambda x: wg.vmap(f)(wg.stack([x, 2 * x, 3 * x])),
    "jacrev": wg.jacrev,
    "static jit": lambda f: wg.jit(f, dynamic=False),
    "scan": lambda f: lambda x: wg.scan(lambda c, _: (c + f(c).sum(), None), x, length=2)[0],
}


@pytest.mark.parametrize("name", sample_cases(TRANSFORMS, 3))
def test_transforms_around_and_inside_a_dynamic_function(name):
    f = lambda x: wg.tanh(x[1:] @ x[:-1].T).mean(0) / x.shape[0]
    transform, counted = TRANSFORMS[name], count_calls(f)
    around, inside = transform(wg.jit(counted, dynamic=True)), wg.jit(transform(f), dynamic=True)
    for n in (4, 7, 2, 5):
        x = wg.asarray(normal(n, 3))
        assert_same([around(x), inside(x)], [transform(f)(x)] * 2, 1e-9)
    assert name in ("static jit", "scan") or len(counted.calls) <= 2


@pytest.mark.parametrize("name", sample_cases(["grad", "jvp", "second derivative"], 3))
def test_derivatives_through_a_size_that_depends_on_data(name):
    f = lambda x: wg.cumulative_sum(x[x > 0] ** 2)
    around = TRANSFORMS[name](wg.jit(f, dynamic=True))
    for x in ([1.0, -2.0, 3.0], [-1.0, -2.0, -3.0], [1.0, 0.5, 2.0, -1.0], [-1.0, 2.0]):
        assert_same(around(wg.tensor(x)), TRANSFORMS[name](f)(wg.tensor(x)), 1e-4)


@pytest.mark.heavy
def test_loops_and_branches_over_symbolic_sizes():
    def f(x):
        n = x.shape[0]
        total = wg.fori_loop(1, n, lambda i, total: total * 0.5 + x[i] * x[i - 1], x[0])
        halved = wg.while_loop(lambda y: abs(y).max() > 1 / n, lambda y: y / 2, x)
        return (total * wg.cond(x[0, 0] > 0, lambda: halved.sum(0), lambda: wg.remat(wg.sin)(x).mean(0))).sum()

    assert count_traces(wg.value_and_grad(f), sizes=[6, 9, 4, 17, 3]) == 1


def test_threads_share_a_dynamic_function():
    f, results = wg.jit(lambda x: x.sum() * x.shape[0], dynamic=True), {}
    run = lambda first: results.update({n: f(wg.ones(n)).item() for n in range(first, 100, 4)})
    threads = [threading.Thread(target=run, args=(first,)) for first in range(2, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: n * n for n in range(2, 100)}


class TestReports:
    def test_explain_names_the_line_that_pinned_a_size(self):
        def f(x):
            return x.sum() / len(x)

        compiled, line = wg.jit(f, dynamic=True), f.__code__.co_firstlineno + 1
        compiled(wg.ones(3)), compiled(wg.ones(4))
        assert f"trace 2 (f32[s0]): the sizes fail s0 == 3, from test_dynamic.py:{line}" in compiled.explain()

    def test_a_function_that_pins_its_sizes_warns_once_and_goes_on_compiling(self):
        f = wg.jit(lambda x: (x, len(x)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert all(f(wg.ones(n))[1] == n for n in range(80))
        (warning,) = caught
        assert "x.shape[0] for len(x)" in str(warning.message)


def test_an_empty_constant_takes_a_symbolic_shape():
    f = wg.jit(lambda x: wg.concat([wg.zeros(0).reshape(0, x.shape[0]), x[None]]), dynamic=True)
    for n in (3, 5):
        assert_same(f(wg.ones(n)), np.ones((1, n), np.float32))
    assert "s0" in f.explain()


@pytest.mark.parametrize("pool", [wg.nn.max_pool2d, wg.nn.avg_pool2d])
def test_rows_that_pooling_leaves_over_get_a_zero_gradient(pool):
    gradient = wg.grad(lambda x: (pool(wg.sqrt(x), 2) ** 2).sum())
    compiled = wg.jit(gradient, dynamic=True)
    for height, width in (8, 8), (7, 4), (2, 9), (5, 3):
        x = abs(normal(2, height, width, 3)) + 1
        x[:, height // 2 * 2 :], x[:, :, width // 2 * 2 :] = -1, -1
        assert_close(compiled(x), gradient(x))
