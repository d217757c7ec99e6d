"""Buffer donation and peak memory in compiled calls."""

import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.inputs import normal
from tests.support.processes import run_python


def address(x):
    return x.numpy().ctypes.data


@pytest.mark.parametrize("size", [5, 100_000])
@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("make", [wg.Variable, wg.tensor])
def test_an_update_reuses_the_buffer_that_it_replaces(size, is_passed, make):
    w, speed = make(np.ones(size)), wg.zeros(size, dtype=wg.float64)

    def step(w):
        w.assign_sub(speed.assign(0.5 * speed + wg.grad(lambda w: (w * w).sum() / 8)(w)))

    compiled = wg.jit(step if is_passed else lambda _: step(w))
    addresses = set()
    for _ in range(3):
        compiled(w if is_passed else None)
        addresses.add((address(w), address(speed)))
    assert len(addresses) == 1
    assert_close(w, np.full(size, 0.171875))


HOLDERS = {
    "numpy": lambda w: w.numpy(),
    "detach": lambda w: w.detach(),
    "clone": lambda w: w.clone(),
    "a view's snapshot": lambda w: w.reshape(-1, 1).detach(),
    "a constant": lambda w: (lambda array: wg.jit(lambda: wg.asarray(array) * 1))(w.numpy()),
    "history": lambda w: wg.vjp(lambda x: x * w, wg.ones(w.shape))[1],
}


@pytest.mark.parametrize("size", [5, 100_000])
@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("make", [wg.Variable, wg.tensor])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_buffer_with_other_references_is_not_donated(size, is_passed, make, holder):
    w = make(wg.zeros(size))
    step = wg.jit(lambda x: (w if x is None else x).assign_add(1.0))
    step(w if is_passed else None)
    held = HOLDERS[holder](w)
    step(w if is_passed else None)
    old = held(wg.ones(size))[0] if holder == "history" else held() if holder == "a constant" else held
    assert (old == 1).all()
    assert_close(w, np.full(size, 2))


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: a.assign(a.T),
        lambda a, b: a.assign(a[::-1] + a),
        lambda a, b: a.assign(a @ a / 300),
        lambda a, b: a.assign(a - a[0]),
        lambda a, b: a.assign(a / a.sum(1, keepdims=True)),
        lambda a, b: a.assign(a[wg.argsort(b[0])]),
        lambda a, b: a.assign(wg.roll(a, 1, 0)),
        lambda a, b: (lambda x, y: (a.assign(y), b.assign(x)))(a.clone(), b.clone()),
        lambda a, b: (lambda old: (a.assign_add(1.0), b.assign(old @ b / 300)))(a.clone()),
        lambda a, b: a[1:].assign(a[:-1]),
    ],
)
def test_an_update_that_reads_other_elements_is_right(change):
    def run(wrap):
        a, b = wg.tensor(normal(300, 300) + 3), wg.tensor(normal(300, 300, seed=1))
        step = wrap(lambda: change(a, b))
        for _ in range(3):
            step()
        return wg.stack([a, b])

    assert_close(run(wg.jit), run(lambda f: f), 1e-9)


def test_no_buffer_is_overwritten_before_the_last_check():
    w, table = wg.zeros(100_000), wg.arange(3.0)
    step = wg.jit(lambda i: table[w.assign_add(1.0).max().astype(wg.int64) * i])
    step(1)
    with pytest.raises(IndexError):
        step(2)
    assert_close(w, np.ones(100_000))


def test_an_indexed_write_allocates_no_copy():
    cache = wg.zeros((4000, 1000))
    write = wg.jit(lambda i, row: cache.__setitem__(i, row))
    write(0, wg.ones(1000))
    tracemalloc.start()
    for i in range(1, 5):
        write(i, wg.ones(1000) * i)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    assert_close(cache[:6, 7], [1, 1, 2, 3, 4, 0])


@pytest.mark.heavy
def test_remat_halves_the_peak_of_a_compiled_gradient():
    program = """
        import os, tracemalloc, wengert as wg
        def segment(x, ws):
            for w in ws:
                x = wg.tanh(x @ w)
            return x
        def loss(ws, x):
            for start in range(0, 50, 7):
                x = (wg.remat(segment) if os.environ["REMAT"] else segment)(x, ws[start : start + 7])
            return x.sum()
        args = [wg.eye(64) for _ in range(50)], wg.ones((16384, 64))
        tracemalloc.start()
        total = sum(g.sum() for g in wg.jit(wg.grad(loss))(*args))
        print(tracemalloc.get_traced_memory()[1], total.item())
    """
    (plain, expected), (saving, total) = (map(float, run_python(program, REMAT=flag).split()) for flag in ("", "yes"))
    assert saving < plain / 2
    assert total == pytest.approx(expected, 1e-5)


def test_ctrl_c_never_leaves_a_step_half_applied():
    program = """
        import signal, wengert as wg
        w, t, x = wg.zeros(3), wg.zeros(3), wg.ones((1200, 1200))
        step = wg.jit(lambda: (w.assign_add((x @ x @ x)[::7].max() > 0), t.assign_add(1.0)))
        step()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            while True:
                snapshot = t.clone()
                step()
        except KeyboardInterrupt:
            print(w.tolist() == t.tolist())
    """
    assert run_python(program) == "True"


def test_a_snapshot_from_another_thread_never_changes():
    w = wg.Variable(wg.zeros(2_000_000))
    step = wg.jit(lambda: w.assign_add(1.0))
    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(lambda: [step() for _ in range(200)])
        while not steps.done():
            snapshot = w.numpy()
            first = snapshot[0].item()
            assert snapshot.min() == snapshot.max() == first
            del snapshot
            time.sleep(0.001)
    assert w.min() == len(steps.result())
