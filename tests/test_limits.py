"""Generated code stays in its buffers, limits are kept, and nothing kills the process."""

import json
import os
import subprocess
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from support import close, eager_and_jit, python

import wengert as wg
from wengert.interpreters import guards

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's calls")


def job(name, *args):
    command = [sys.executable, Path(__file__).with_name("jobs") / f"{name}.py", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@on_linux
@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (16, 32), (32, 16), (64, 32)])
def test_no_kernel_touches_the_pages_around_its_buffers(vector_bytes, registers):
    assert job("guarded", vector_bytes, registers, 100 * (vector_bytes + registers), 12) > 100


@on_linux
def test_threads_go_on_through_errors_and_ctrl_c():
    counts = job("soak", 4, 8, 1200)
    assert not counts["wrong"]
    assert min(counts["KeyboardInterrupt"], counts["PlannedError"], counts["IndexError"]) > 0


@pytest.mark.skipif(not os.environ.get("WENGERT_HUGE"), reason="it takes 12 GB; set WENGERT_HUGE=1")
@eager_and_jit
def test_more_elements_than_32_bits_count(wrap):
    rows, columns = 2**16 + 3, 2**15 + 1
    x = wg.ones((rows, columns), wg.uint8)
    x[-1, -2] = 7
    size, last = x.size, wg.tensor([x.size - 2, 0])
    assert wrap(lambda x: (x + 1).sum())(x).item() == 2 * size + 6
    assert wrap(lambda x: x.argmax())(x).item() == size - 2
    assert wrap(lambda x: (3 * x).reshape(-1)[::-1])(x)[:3].tolist() == [3, 21, 3]
    assert wrap(lambda x, i: x.reshape(-1)[i])(x, last).tolist() == [7, 1]
    assert wrap(lambda x: x.max(0))(x)[-3:].tolist() == wrap(lambda x: x.T.max(1))(x)[-3:].tolist() == [1, 7, 1]
    assert wrap(lambda x, i: wg.scatter_add(x.reshape(-1), i, 2))(x, last)[-3:].tolist() == [1, 9, 1]
    del x
    assert wrap(lambda x: x @ wg.ones((columns, 2)))(wg.ones((rows, columns)))[-1].tolist() == [columns] * 2


@eager_and_jit
@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u4", "u8"])
def test_integer_arithmetic_never_traps(wrap, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 64, 127, *[-1] * (limits.min < 0)], dtype)
    a, b = np.meshgrid(edges, edges)
    f = lambda a, b: [a // b, a % b, a << b, a >> b, abs(a), a * b]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wrap(f)(wg.asarray(a), wg.asarray(b)), f(a, b))
    assert wrap(lambda x: x.astype(dtype))(wg.tensor([wg.nan, wg.inf, -1e30, 3]))[3] == 3


@pytest.mark.parametrize("size", [2**22, 2**31, 2**40, 10**30])
@eager_and_jit
def test_an_impossible_allocation_is_a_memory_error(size, wrap):
    for f in (lambda x: x + wg.zeros((size, size, 8)), lambda x: (y := wg.broadcast_to(x, (size, 8, 1))) * y.T):
        with pytest.raises(MemoryError):
            wrap(f)(wg.ones(1))


def nested(depth):
    return reduce(lambda inner, n: [{"a": inner}, [inner]][n % 2], range(depth), wg.tensor(2.0))


@pytest.mark.parametrize(
    "transform", [wg.jit, wg.grad, lambda f: lambda x: wg.scan(lambda c, _: (c, f(c)), x, length=1)]
)
def test_trees_may_be_200_deep(transform):
    f, cycle = transform(lambda tree: wg.tree.leaves(tree)[0] ** 2), []
    assert wg.tree.leaves(f(nested(200)))[-1].item() == 4
    cycle.append(cycle)
    for tree in (nested(210), cycle):
        with pytest.raises(ValueError, match="more than 200 deep"):
            f(tree)


def test_a_trace_has_a_limit(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(guards, "MAX_OPS", 1000)
    with pytest.raises(RuntimeError, match=r"1,000 ops.*scan"):
        wg.jit(endless)(1.0)


@on_linux
def test_running_out_of_memory_loses_nothing():
    source = """
        import resource, wengert as wg
        w = wg.Variable(wg.ones(40_000))
        step = wg.jit(lambda: w.assign_add(wg.sort(w[:, None] * w)[0]))
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        try:
            step()
        except MemoryError:
            print(wg.jit(wg.sum)(w).item())"""
    assert python(source) == "40000.0"


def test_frequent_small_draws_stay_the_same():
    key = wg.random.key(5)
    draw = lambda: [wg.random.randint(key, (3, 11), 0, 9), wg.random.normal(key, (3, 11)), wg.random.split(key, 13)]
    first, *_, last = (draw() for _ in range(60))
    for a, b in zip(first, last, strict=True):
        close(a, b, 0)


@on_linux
def test_a_child_draws_although_another_thread_was_drawing():
    source = """
        import os, signal, threading, wengert as wg
        from wengert.random import stream
        held = threading.Thread(target=stream._advancing.current.acquire)
        held.start(), held.join()
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(len(wg.random.next_key()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"""
    assert python(source) == "2"
