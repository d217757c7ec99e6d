"""Many threads train at many shapes, while exceptions and Ctrl-C interrupt them at random.

`soak.py THREADS SHAPES STEPS` checks every result, and prints the counts and the resident memory on the way.
"""

import collections
import json
import os
import random
import signal
import sys
import threading
import warnings

import numpy as np
import psutil

import wengert as wg


class PlannedError(Exception):
    pass


def loss(w, x, fails=False):
    y = wg.tanh(x * w)
    if fails:
        raise PlannedError
    return (y * y).sum()


def by_backward(w, x, fails):
    w.grad = None
    loss(w, x, fails).backward()
    return w.grad


def by_tape(w, x, fails):
    with wg.GradientTape() as tape:
        value = loss(w, x, fails)
    return tape.gradient(value, w)


def by_scan(w, x, fails):
    return wg.grad(lambda w: wg.scan(lambda total, row: (total + loss(w, row, fails), None), 0.0, x.reshape(1, -1))[0])(
        w
    )


def without_history(w, x, fails):
    with wg.no_grad():
        return wg.jvp(lambda w: loss(w, x, fails), (w,), (1.0,))[1]


def update(state, x, index):
    """Change both tensors, or neither if the index is out of range."""
    for tensor in state:
        tensor.assign_add(1 + 0 * x[index])


compiled_loss, compiled_update = wg.jit(loss), wg.jit(update)
GRADIENT_FUNCTIONS = [
    by_backward,
    by_tape,
    by_scan,
    without_history,
    wg.grad(loss),
    wg.grad(compiled_loss),
    wg.jit(wg.grad(loss)),
    lambda w, x, fails: wg.vmap(wg.grad(loss), (None, 0, None))(w, x, fails).sum(),
]
counts, memory, wrong, latest = collections.Counter(), [], [], {}
interruptible_threads = set()


def step(rng, w, state, size):
    x = np.linspace(-1, 1, size)
    y = np.tanh(x * 0.5)
    found = rng.choice(GRADIENT_FUNCTIONS)(w, wg.asarray(x), rng.random() < 0.02).item()
    if abs(found - (2 * y * (1 - y * y) * x).sum()) > 1e-9 * size:
        wrong.append(f"{found} at size {size}")
    compiled_update(state, wg.ones(3), rng.choices([0, 9], [50, 1])[0])


def interruptible_step(*args):
    """Take a step during which Ctrl-C may interrupt this thread."""
    try:
        interruptible_threads.add(threading.get_ident())
        step(*args)
    finally:
        interruptible_threads.discard(threading.get_ident())


def work(seed, threads, sizes, steps):
    rng, w = random.Random(seed), wg.Variable(np.float64(0.5))
    state = [wg.zeros(20_000), wg.zeros(20_000)]
    for n in range(steps):
        try:
            interruptible_step(
                rng, w, state, sizes[(seed * steps + n) * 2 * len(sizes) // (threads * steps) % len(sizes)]
            )
        except (PlannedError, IndexError, KeyboardInterrupt) as error:
            counts[type(error).__name__] += 1
            latest[seed] = error  # keep the traceback alive, as an interactive prompt does
        except Exception as error:
            wrong.append(repr(error))
        if (w * w).grad_fn is None:  # Ctrl-C came just as `with no_grad()` began or ended
            counts["scopes that lasted as long as the traceback"] += 1
            latest.pop(seed, None)
        if state[0][0].item() != state[1][-1].item() or (w * w).grad_fn is None:
            wrong.append("an update was torn, or a scope left open")
        if not seed and n % max(steps // 10, 1) == 0:
            memory.append(psutil.Process().memory_info().rss >> 20)
        counts["steps"] += 1


def interrupt(*_):
    if threading.get_ident() in interruptible_threads:
        interruptible_threads.discard(threading.get_ident())
        raise KeyboardInterrupt


def send_interrupts(done):
    while not done.wait(random.random() / 50):
        os.kill(os.getpid(), signal.SIGINT)


def main(threads, shapes, steps):
    warnings.filterwarnings("ignore", "jit: .* has been traced")
    signal.signal(signal.SIGINT, interrupt)
    sizes, done = [n + 1 if n % 10 else 40_000 + n for n in range(shapes)], threading.Event()
    others = [threading.Thread(target=work, args=(n, threads, sizes, steps // threads)) for n in range(1, threads)]
    for thread in [*others, threading.Thread(target=send_interrupts, args=(done,), daemon=True)]:
        thread.start()
    work(0, threads, sizes, steps // threads)
    for thread in others:
        thread.join()
    done.set()
    print(json.dumps({**counts, "MiB": memory, "wrong": collections.Counter(wrong)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
