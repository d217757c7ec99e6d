"""Time wengert beside PyTorch and JAX, each in a process of its own, print a table and draw a chart.

A time is the least of the rounds' medians. The libraries must agree on every result.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace

import numpy as np

LIBRARIES = ("wengert", "torch", "jax")
WORKLOADS = {}


def functional(module, xp, segment_sum, scan):
    normal = lambda shape: partial(module.jit(module.random.normal, static_argnums=1), module.random.key(0), shape)
    return SimpleNamespace(
        xp=xp,
        nn=module.nn,
        array=xp.asarray,
        jit=module.jit,
        grad=module.grad,
        normal=normal,
        segment_sum=segment_sum,
        scan=scan,
    )


def library(name, dtype):
    if name == "wengert":
        import wengert as wg

        return functional(wg, wg, wg.segment_sum, wg.scan)
    if name == "jax":
        import jax

        jax.config.update("jax_enable_x64", dtype == np.float64)
        return functional(jax, jax.numpy, jax.ops.segment_sum, jax.lax.scan)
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
        segment_sum=lambda x, rows, count: torch.zeros(count, x.shape[1]).index_add_(0, rows, x),
        scan=lambda f, first, xs: (reduce(lambda carry, x: f(carry, x)[0], xs, first), None),
    )


def workload(title, *shapes, dtype=np.float32):
    """Registers a function from a library to the function that is timed, on random arrays of these shapes."""
    return lambda make: WORKLOADS.setdefault(title, (make, shapes, dtype))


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


@workload("jit: distances between 2,000 points in 3 dimensions", (2000, 3))
def _(lib):
    return lib.jit(lambda x: lib.xp.sqrt(((x[:, None] - x[None]) ** 2).sum(-1)))


@workload("jit: distances between 500 points in 64 dimensions", (500, 64))
def _(lib):
    return lib.jit(lambda x: abs(x[:, None] - x[None]).sum(-1))


@workload("jit: three steps of a five-point stencil on 1500²", (1500, 1500))
def _(lib):
    def smooth(u):
        for _ in range(3):
            u = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return u

    return lib.jit(smooth)


@workload("jit: gather 50,000 rows of 64", (20_000, 64))
def _(lib):
    rows = lib.array(np.random.default_rng(1).integers(20_000, size=50_000))
    return partial(lib.jit(lambda rows, table: table[rows]), rows)


@workload("jit: scatter-add 50,000 rows of 64", (50_000, 64))
def _(lib):
    rows = lib.array(np.random.default_rng(1).integers(5000, size=50_000))
    return partial(lib.jit(lambda rows, x: lib.segment_sum(x, rows, 5000)), rows)


for axis in range(3):
    workload(f"jit: sum of 160 by 170 by 180 along axis {axis}", (160, 170, 180))(
        lambda lib, n=axis: lib.jit(lambda x: x.sum(n))
    )


@workload("jit: variance of each of 1,000 columns of 4,000", (4000, 1000))
def _(lib):
    return lib.jit(lambda x: ((x - x.mean(0)) ** 2).mean(0))


@workload("jit: a 2000² matrix plus its transpose", (2000, 2000))
def _(lib):
    return lib.jit(lambda x: x + x.T)


@workload("jit: 3000² matrix times vector", (3000, 3000), (3000,))
def _(lib):
    return lib.jit(lambda a, x: a @ x)


@workload("jit: vector times 3000² matrix", (3000,), (3000, 3000))
def _(lib):
    return lib.jit(lambda x, a: x @ a)


@workload("jit: 8 rows times a 2000² matrix", (8, 2000), (2000, 2000))
def _(lib):
    return lib.jit(lambda x, a: x @ a)


for size, count in ((4, 20_000), (16, 2000)):
    shape = (count, size, size)
    workload(f"jit: {count:,} products of {size}² matrices", shape, shape)(lambda lib: lib.jit(lambda a, b: a @ b))


@workload("jit: a float64 layer, 512³", (512, 512), (512, 512), dtype=np.float64)
def _(lib):
    return lib.jit(lambda x, w: lib.xp.tanh(x @ w / 20))


@workload("jit: 500 recurrent steps of 32 units, batch 4", (500, 4, 32), (32, 32))
def _(lib):
    return lib.jit(lambda xs, w: lib.scan(lambda h, x: (lib.xp.tanh(h @ w / 8 + x), None), xs[0], xs)[0])


def measure(name, make, shapes, dtype):
    lib, rng = library(name, dtype), np.random.default_rng(0)
    f, args = make(lib), [lib.array(rng.standard_normal(shape, dtype)) for shape in shapes]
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


def draw(path, ratios):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.25 * len(ratios)), layout="constrained")
    axes, values = figure.subplots(), np.array(list(ratios.values()))
    axes.barh(list(ratios), values - 1, left=1, color=np.where(values < 1, "crimson", "steelblue"))
    axes.set(xscale="log", xlabel="the faster peer's time / wengert's")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8], list(map(str, ticks)))
    axes.minorticks_off()
    axes.invert_yaxis()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", default=[""], help="run only the workloads with one of these in their title"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=Path("benchmarks.png"))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    titles = [title for title in WORKLOADS if any(word in title for word in options.words)]
    if options.child:
        print(json.dumps({title: measure(options.child, *WORKLOADS[title]) for title in titles}))
        return
    runs, ratios = {name: [] for name in LIBRARIES}, {}
    for name in LIBRARIES * options.rounds:
        runs[name].append(json.loads(subprocess.check_output([sys.executable, *sys.argv, "--child", name])))
    print("| Workload | wengert, µs | PyTorch, µs | JAX, µs | Faster peer / wengert |\n|---|--:|--:|--:|--:|")
    for title in titles:
        checks = [runs[name][0][title][1] for name in LIBRARIES]
        np.testing.assert_allclose(checks, checks[0], rtol=1e-3, err_msg=title)
        ours, *peers = [min(run[title][0] for run in runs[name]) for name in LIBRARIES]
        ratios[title] = min(peers) / ours
        print(f"| {title} | " + " | ".join(f"{us:,.1f}" for us in (ours, *peers)) + f" | {ratios[title]:.2f} |")
    print(f"\nThe geometric mean is {statistics.geometric_mean(ratios.values()):.2f}.")
    draw(options.chart, ratios)


if __name__ == "__main__":
    main()
