"""Time programs whose sizes change: dynamic code beside static code, and wengert beside eager PyTorch.

Each measurement beside PyTorch runs in a process of its own, with an empty compilation cache.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import wengert as wg
from wengert import nn

rng = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def seconds(f, *args):
    start = time.perf_counter()
    f(*args)
    return time.perf_counter() - start


class TransformerBlock(nn.Module):
    def __init__(self, width):
        self.attention = nn.Sequential(nn.LayerNorm(), nn.MultiHeadAttention(4))
        self.feed_forward = nn.Sequential(nn.LayerNorm(), nn.Dense(4 * width), nn.gelu, nn.Dense(width))

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.feed_forward(x)


def mlp():
    return nn.Sequential(nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(10))


def cnn():
    block = lambda filters: [nn.Conv2D(filters, 3, padding="same"), nn.relu, nn.MaxPool2D(2)]
    return nn.Sequential(*block(32), *block(64), lambda x: x.mean((1, 2)), nn.Dense(10))


def transformer(width=128):
    return nn.Sequential(TransformerBlock(width), TransformerBlock(width))


def training_step(model, x, dynamic):
    """Return a compiled step of Adam, which has been called on `x` until it no longer traces."""
    model.build(x)
    adam = wg.optim.Adam(model.parameters(), lr=1e-4)
    step = wg.jit(lambda x: adam.minimize(lambda: (model(x) ** 2).mean()), dynamic=dynamic)
    for _ in range(3):
        step(x)
    return step


def static_beside_dynamic(name, make_model, shape):
    x = wg.asarray(normal(*shape))
    steps = [training_step(make_model(), x, dynamic) for dynamic in (False, True)]
    static, dynamic = map(min, zip(*[[seconds(step, x) for step in steps] for _ in range(100)], strict=True))
    print(f"| {name} | {static * 1e3:.2f} | {dynamic * 1e3:.2f} | {dynamic / static:.2f} |")


def cost_of_a_new_size():
    step = training_step(transformer(64), wg.asarray(normal(4, 16, 64)), dynamic=True)
    batches = [wg.asarray(normal(2 + length % 7, length, 64)) for length in range(17, 77)]
    extra = [seconds(step, x) - min(seconds(step, x) for _ in range(3)) for x in batches]
    print(f"A new size costs {statistics.median(extra) * 1e3:.1f} ms more, and at most {max(extra) * 1e3:.1f} ms.")


def graph_network(library):
    """Return the mean time of a gradient over 2,000 graphs, each of another size."""
    weights = [normal(64, 64, scale=0.05) for _ in range(3)]
    sizes = zip(rng.integers(600, 900, 2000), rng.integers(1600, 2400, 2000), strict=True)
    features = normal(900, 64)
    graphs = [(features[:nodes], *rng.integers(0, nodes, (2, edges))) for nodes, edges in sizes]
    if library == "wengert":

        def loss(weights, h, source, target):
            for w in weights:
                h = nn.relu(h + wg.segment_sum((h @ w)[source], target, h.shape[0]))
            return (h * h).mean()

        step = wg.jit(wg.grad(loss))
    else:
        import torch

        weights = [torch.tensor(w, requires_grad=True) for w in weights]

        def step(weights, *graph):
            h, source, target = map(torch.from_numpy, graph)
            for w in weights:
                h = torch.relu(h + torch.zeros_like(h).index_add(0, target, (h @ w)[source]))
            return torch.autograd.grad((h * h).mean(), weights)

    return statistics.mean(seconds(step, weights, *graph) for graph in graphs)


def serving(library):
    """Return the 99th percentile of the latency of a network's first 1,000 requests, in batches of 1 to 64."""
    widths = [784, 1024, 1024, 10]
    xp = wg if library == "wengert" else __import__("torch")
    weights = [xp.asarray(normal(*shape, scale=0.03)) for shape in itertools.pairwise(widths)]

    def predict(x):
        for w in weights:
            x = xp.tanh(x @ w)
        return x.argmax(-1)

    predict = wg.jit(predict) if library == "wengert" else predict
    requests = [xp.asarray(normal(size, 784)) for size in rng.integers(1, 65, 1000)]
    return np.percentile([seconds(predict, x) for x in requests], 99)


WORKLOADS = {
    "the gradient of a graph network, mean of 2,000 graphs": graph_network,
    "serving batches of 1 to 64, 99th percentile of the first 1,000": serving,
}


def in_new_process(title, library):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, title, library]
        return float(subprocess.check_output(command, env=os.environ | {"WENGERT_CACHE": cache}))


def main():
    print("| Step of Adam | Static, ms | Dynamic, ms | Dynamic / static |\n|---|--:|--:|--:|")
    static_beside_dynamic("a 784-256-256-10 network, batch 128", mlp, (128, 784))
    static_beside_dynamic("a CNN on 100 images of 28²", cnn, (100, 28, 28, 1))
    static_beside_dynamic("two transformer blocks of width 128, 8 sequences of 128", transformer, (8, 128, 128))
    print()
    cost_of_a_new_size()
    print("\n| Workload | wengert, ms | PyTorch, ms | PyTorch / wengert |\n|---|--:|--:|--:|")
    for title in WORKLOADS:
        ours, theirs = (min(in_new_process(title, x) for _ in range(3)) for x in ("wengert", "torch"))
        print(f"| {title} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(WORKLOADS[sys.argv[1]](sys.argv[2]))
    else:
        main()
