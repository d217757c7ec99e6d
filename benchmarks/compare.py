"""Time wengert beside PyTorch and JAX, each in a process of its own, and print a table.

A time is the least of the rounds' medians. The libraries must agree on every result.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np

LIBRARIES = ("wengert", "torch", "jax")
WORKLOADS = {}


def keyed(module):
    return lambda shape: partial(module.jit(module.random.normal, static_argnums=1), module.random.key(0), shape)


def library(name):
    if name == "wengert":
        import wengert as wg

        return SimpleNamespace(xp=wg, nn=wg.nn, array=wg.asarray, jit=wg.jit, grad=wg.grad, normal=keyed(wg))
    if name == "jax":
        import jax

        return SimpleNamespace(
            xp=jax.numpy, nn=jax.nn, array=jax.numpy.asarray, jit=jax.jit, grad=jax.grad, normal=keyed(jax)
        )
    import torch

    def grad(f):  # faster than torch.func.grad
        def gradient(params, *rest):
            leaves = [p.detach().requires_grad_() for p in params]
            return torch.autograd.grad(f(leaves, *rest), leaves)

        return gradient

    return SimpleNamespace(
        xp=torch,
        nn=torch.nn.functional,
        array=torch.from_numpy,
        jit=lambda f: f,
        grad=grad,
        normal=lambda shape: partial(torch.randn, shape),
    )


def workload(title, *shapes):
    """Registers a function from a library to the function that is timed, on random float32 arrays of these shapes."""
    return lambda make: WORKLOADS.setdefault(title, (make, shapes))


@workload("eager: four ops on 8 elements", (8,), (8,))
def _(lib):
    return lambda a, b: lib.xp.exp(a - b) * a + 1.5


@workload("eager: gradient of 600 small ops", (4,))
def _(lib):
    def loss(params):
        y = params[0]
        for _ in range(200):
            y = lib.xp.cos(y) * 0.5 + params[0]
        return y.sum()

    return lambda x: lib.grad(loss)([x])[0]


@workload("eager: three ops on 4M elements", (4096, 1024), (1024,))
def _(lib):
    return lambda a, b: lib.xp.exp(a * b).sum(0)


@workload("jit: four ops on 8 elements", (8,), (8,))
def _(lib):
    return lib.jit(lambda a, b: lib.xp.exp(a - b) * a + 1.5)


@workload("jit: six ops on 16M elements", (4096, 4096))
def _(lib):
    return lib.jit(lambda x: x * lib.xp.tanh(lib.xp.log(1 + lib.xp.exp(x))) + 1)


@workload("jit: softmax of 4096 rows of 1024", (4096, 1024))
def _(lib):
    return lib.jit(lambda x: lib.nn.softmax(x, -1))


@workload("jit: product of 1024² matrices", (1024, 1024), (1024, 1024))
def _(lib):
    return lib.jit(lambda a, b: a @ b)


@workload("jit: gradient of a 784-256-10 network, batch 128", (128, 784), (784, 256), (256, 10))
def _(lib):
    loss = lambda params, x: -lib.nn.log_softmax(lib.nn.relu(x @ params[0] / 28) @ params[1] / 16, -1)[:, 0].mean()
    return lib.jit(lambda x, *params: sum(g.sum(0)[:10] for g in lib.grad(loss)(params, x)))


@workload("jit: 25M normal draws")
def _(lib):
    return lib.normal((5000, 5000))


def measure(name, make, shapes):
    lib, rng = library(name), np.random.default_rng(0)
    f, args = make(lib), [lib.array(rng.standard_normal(shape, np.float32)) for shape in shapes]
    run = (lambda: f(*args).block_until_ready()) if name == "jax" else lambda: f(*args)
    check, samples, repeats = float(abs(run()).mean()), [], 1
    while len(samples) < 15:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if (seconds := time.perf_counter() - start) < 0.02 and not samples:
            repeats *= 2
        else:
            samples.append(seconds / repeats)
    return statistics.median(samples) * 1e6, check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps({title: measure(options.child, *entry) for title, entry in WORKLOADS.items()}))
        return
    runs = {name: [] for name in LIBRARIES}
    for name in LIBRARIES * options.rounds:
        runs[name].append(json.loads(subprocess.check_output([sys.executable, __file__, "--child", name])))
    print("| Workload | wengert, µs | PyTorch, µs | JAX, µs | Faster peer / wengert |\n|---|--:|--:|--:|--:|")
    for title in WORKLOADS:
        checks = [runs[name][0][title][1] for name in LIBRARIES]
        np.testing.assert_allclose(checks, checks[0], rtol=1e-3, err_msg=title)
        ours, *peers = [min(run[title][0] for run in runs[name]) for name in LIBRARIES]
        print(f"| {title} | " + " | ".join(f"{us:,.1f}" for us in (ours, *peers)) + f" | {min(peers) / ours:.2f} |")


if __name__ == "__main__":
    main()
