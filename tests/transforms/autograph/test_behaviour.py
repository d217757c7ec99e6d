"""What `autograph` does under each transform, what it reports, and how it works with jit's guards."""

import functools
import importlib.util
import linecache
import traceback

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.heavy import sample_cases
from tests.support.random_loops import random_loop_program

GAIN = 2.0


def program_text(f, *args):
    return str(wg.make_program(wg.autograph(f))(*args))


def running_product(x):
    y = wg.ones_like(x)
    for i in range(1, len(x)):
        y[i] = y[i - 1] * x[i] * GAIN
    return y.sum()


def halvings(x):
    count = 0
    while True:
        for factor in (2, 3):
            if x < 1:
                return count
            x = x / factor
        count += 1


# Transforms


def test_a_static_range_is_a_scan_and_a_traced_one_a_loop():
    def power(x, n):
        for _ in range(n):
            x = x * x
        return x

    assert "scan{" in program_text(running_product, wg.ones(100_000))
    assert "loop{" in program_text(power, wg.ones(2), 3)


def test_outside_a_trace_the_function_itself_runs():
    namespace = {}
    exec("def f(x):\n    return [type(i) for i in range(x)]", namespace)  # Converting it would warn.
    assert wg.autograph(namespace["f"])(1) == [int]
    assert_close(wg.grad(wg.autograph(running_product))(wg.ones(3)), [0, 6, 4])


def test_vmap_stages_what_differs_between_examples():
    numbers = [0.5, 7.0, 1000.0]
    assert wg.vmap(wg.autograph(halvings))(wg.tensor(numbers)).tolist() == list(map(halvings, numbers))


def test_conversion_reaches_through_transforms():
    assert "scan{" in program_text(wg.grad(running_product), wg.ones(50))
    assert "scan{" in program_text(lambda x: wg.vmap(running_product)(x), wg.ones((2, 50)))


@pytest.mark.heavy
def test_one_dynamic_trace_serves_all_lengths():
    f = wg.jit(wg.autograph(running_product), dynamic=True)
    for n in (2, 5, 9):
        assert_close(f(wg.ones(n)), 2**n - 1)
    assert "trace 2" not in f.explain()


def test_a_deep_nest_is_not_traced_exponentially_often():
    def level(x, depth):
        total = 0.0
        for i in range(len(x)):
            total += x[i] * (levels[depth - 1](x, depth - 1) if depth else counted(x[i]))
        return total

    # Each level needs code of its own, because a recursive loop is unrolled.
    levels = [type(level)(level.__code__.replace(), globals(), closure=level.__closure__) for _ in range(7)]
    counted = CountedSine()
    program_text(lambda x: level(x, 7), wg.ones(5))
    assert counted.calls() <= 10


class CountedSine:
    """Counts its calls where the search for Python's state cannot see that."""

    def __init__(self):
        self._count = functools.lru_cache(0)(wg.sin)
        self.calls = lambda: self._count.cache_info().misses

    def __call__(self, x):
        return self._count(x)


@pytest.mark.parametrize("seed", sample_cases(range(1, 13), every=12))
def test_random_programs(seed):
    _, f, arrays = random_loop_program(seed)
    with wg.default_dtype(wg.float64):
        jitted = wg.jit(lambda *args: wg.autograph(f)(wg, *args))
        assert_close(jitted(*map(wg.asarray, arrays)), f(wg, *map(wg.asarray, arrays)), 1e-9)


def test_a_loop_draws_what_python_would_draw():
    def f(x):
        for i in range(len(x)):
            x[i] = wg.random.normal(wg.random.next_key(), ()) * np.pi
        return x

    wg.random.seed(0)
    expected = f(wg.zeros(5))
    wg.random.seed(0)
    assert_close(wg.jit(wg.autograph(f))(wg.zeros(5)), expected)
    assert "scan{" in program_text(f, wg.zeros(5))


def test_a_loop_over_plain_numbers_stays_python_but_not_for_other_callers():
    def triple(x, n):
        for _ in range(n):
            x = x * 3
        return x

    assert program_text(lambda x: triple(x, 9) * (triple(1, 70) // 3**69), wg.ones(2)).count("scan{") == 1
    assert program_text(lambda x: (triple(1, 70) // 3**69) * triple(x, 9), wg.ones(2)).count("scan{") == 1


def test_the_counter_keeps_numpys_precision():
    def f(x):
        total = 0.0
        for i in range(9):
            total += (i * np.arange(3) / 7).sum()
        return total

    assert_close(wg.jit(wg.autograph(f))(wg.ones(1)), f(None), 1e-14)


# Guards


def test_jit_guards_the_names_and_arrays_that_converted_code_reads(monkeypatch):
    table = np.ones(20_000)

    def f(x):
        for i in range(len(x)):
            x = x + table[i] + table.sum()
        return running_product(x)

    jitted = wg.jit(wg.autograph(f))
    for change in (lambda: None, lambda: monkeypatch.setitem(globals(), "GAIN", 3.0), lambda: table.fill(0.5)):
        change()
        assert_close(jitted(wg.ones(2)), f(wg.ones(2)))


def test_type_tests_see_python_numbers():
    def f(x, n):
        return x * (type(n) is int) + (isinstance(x.shape[0], int) and not hasattr(n, "shape"))

    assert_close(wg.jit(wg.autograph(f), dynamic=True)(wg.ones(2), 3), [2, 2])


# Errors


def test_an_error_while_tracing_shows_the_users_line():
    def f(x):
        for i in range(len(x)):
            if x[i] > 0:
                x = x + wg.ones(5)
        return x

    with pytest.raises(ValueError, match="broadcast") as caught:
        wg.jit(wg.autograph(f))(wg.ones(3))
    frames = traceback.extract_tb(caught.tb)[1:]
    assert {(frame.filename, frame.name) for frame in frames} == {(__file__, "f")}
    assert frames[-1].line == "x = x + wg.ones(5)"


def test_checks_raise_when_the_compiled_loop_runs():
    @wg.jit
    @wg.autograph
    def f(x, n):
        for i in range(n):
            assert x[i] < 5, "{too} large"
            if x[i] > 0:
                found = x[i]
        return found

    assert f(wg.tensor([1.0, 2.0, -1.0]), 3) == 2
    with pytest.raises(AssertionError, match=r"\{too\} large"):
        f(wg.tensor([1.0, 7.0, 1.0]), 3)
    with pytest.raises(UnboundLocalError, match="found"):
        f(-wg.ones(3), 3)
    with pytest.raises(IndexError) as caught:
        f(wg.ones(3), 4)
    assert "assert x[i] < 5" in caught.value.__notes__[0]


def test_under_vmap_the_error_says_why_a_branch_cannot_be_compiled():
    with pytest.raises(TypeError, match=r"cannot be compiled, because the result may be f32\[\] or None"):
        wg.vmap(wg.autograph(lambda v: v if v > 0 else None))(wg.ones(2))


def test_an_alias_conflict_raises_if_the_function_cannot_run_again():
    state = {"calls": 0}

    def f(a, b):
        state["calls"] += 1
        chosen = a if a[0] > 0 else b
        chosen[0] = 5

    with pytest.raises(RuntimeError, match="two names for one tensor"):
        wg.jit(wg.autograph(f))(wg.ones(2), wg.ones(2))


# Warnings and sources


def test_a_long_unrolling_warns():
    def f(x):
        parts = []
        for _ in range(1000):
            parts.append(-x)
        return x * len(parts)

    with pytest.warns(UserWarning, match=r"test_behaviour.py:\d+ is being unrolled.*`parts`"):
        program_text(f, wg.ones(1))


def test_plain_jit_names_autograph_for_a_long_loop():
    def f(x):
        for _ in range(2100):
            y = -x
        return y

    with pytest.warns(UserWarning, match=r"test_behaviour.py:\d+ .* wg.autograph"):
        wg.jit(f)(wg.ones(1))


SOURCE = "def f(x):\n    for i in range(len(x)):\n        x = x + 1\n    return x\n"


def test_a_notebook_cell_is_found_in_the_line_cache(monkeypatch):
    namespace = {"__name__": "__main__"}
    exec(compile(SOURCE, "<cell-1>", "exec"), namespace)
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(SOURCE), None, SOURCE.splitlines(True), "<cell-1>"))
    assert "scan{" in program_text(namespace["f"], wg.ones(9))


def test_lambdas_on_one_line_are_told_apart():
    both, either = (lambda a, b: a and b), (lambda a, b: a or b)
    assert [wg.jit(wg.autograph(f))(wg.tensor(2.0), wg.tensor(3.0)).item() for f in (both, either)] == [3, 2]


def test_a_function_without_source_says_so():
    namespace = {"__name__": "__main__"}
    exec(SOURCE, namespace)
    with pytest.warns(UserWarning, match="the function f runs as plain Python, because Python has not kept its source"):
        assert_close(wg.jit(wg.autograph(namespace["f"]))(wg.zeros(2)), [2, 2])


def test_a_file_that_has_been_edited_is_not_used(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(SOURCE.replace("+", "-"))
    with pytest.warns(UserWarning, match="has changed since it was loaded"):
        assert_close(wg.jit(wg.autograph(module.f))(wg.zeros(2)), [2, 2])
