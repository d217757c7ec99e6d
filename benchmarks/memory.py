"""Resident memory over long runs, which must stay flat, and the peak that `remat` saves. Prints a Markdown table."""

import itertools
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import psutil

import wengert as wg
from wengert import nn, optim
from wengert.data import Dataset

STEPS, WARM_UP = 10_000, 500


def resident():
    return psutil.Process().memory_info().rss


def training(wrap, by_hand):
    rng = np.random.default_rng(0)
    data = Dataset.from_tensor_slices((rng.normal(size=(512, 64)), rng.integers(10, size=512))).shuffle().batch(32)
    model = nn.Sequential(nn.Dense(256, nn.relu), nn.BatchNorm(), nn.Dropout(0.1), nn.Dense(10)).build(wg.ones((2, 64)))
    optimizer, averages = optim.Adam(model), [wg.Variable(x, trainable=False) for x in model.parameters()]

    @wrap
    def step(x, labels):
        optimizer.zero_grad()
        nn.cross_entropy(model(x), labels).backward()
        if not by_hand:
            return optimizer.step()
        for weight, average in zip(model.parameters(), averages, strict=True):
            weight.assign_sub(0.01 * weight.grad)
            average.assign(0.99 * average + 0.01 * weight)
        return None

    return after_warm_up((step(*batch) for batch in data.repeat()), STEPS)


def streaming():
    with tempfile.TemporaryDirectory() as folder:
        block = "".join(f"example number {n} {'with text ' * 9},{n / 7},{n}\n" for n in range(1000))
        with (path := Path(folder) / "large.csv").open("w") as file:
            file.writelines(itertools.chain(["name,size,count\n"], itertools.repeat(block, 10**9 // len(block) + 1)))
        rows = Dataset.from_csv(path, {"name": str, "size": float, "count": int})
        return after_warm_up(iter(rows.shuffle(10_000).batch(256).prefetch()), None)


def after_warm_up(steps, count):
    """The resident bytes after the first steps, and the most that were seen from then on."""
    sizes = [resident() for n, _ in enumerate(itertools.islice(steps, count), 1) if n % WARM_UP == 0]
    return sizes[0], max(sizes)


def peak(wrap, keep):
    """Of the gradient of 50 layers in segments of 7, beyond what its arguments take."""

    def segment(x, weights):
        for w in weights:
            x = wg.tanh(x @ w)
        return x

    def loss(weights, x):
        for start in range(0, len(weights), 7):
            x = keep(segment)(x, weights[start : start + 7])
        return x.sum()

    gradient, args = wrap(wg.grad(loss)), ([wg.eye(64) for _ in range(50)], wg.ones((16384, 64)))
    tracemalloc.start()
    gradient(*args)
    return tracemalloc.get_traced_memory()[1:]


def plain(f):
    return f


RUNS = {
    "10,000 steps of Adam, eager": [lambda: training(plain, False)],
    "10,000 steps of Adam, compiled": [lambda: training(wg.jit, False)],
    "10,000 steps by hand with moving averages, eager": [lambda: training(plain, True)],
    "10,000 steps by hand with moving averages, compiled": [lambda: training(wg.jit, True)],
    "a 1 GB CSV file, shuffled, batched and prefetched": [streaming],
    "peak of a 50-layer gradient without and with `remat`, eager": [
        lambda: peak(plain, plain),
        lambda: peak(plain, wg.remat),
    ],
    "the same, compiled": [lambda: peak(wg.jit, plain), lambda: peak(wg.jit, wg.remat)],
}


def main():
    if len(sys.argv) > 1:  # each run has a process of its own
        return print(*RUNS[sys.argv[1]][int(sys.argv[2])]())
    print("| Run | Before, MB | After, MB | After / before |\n|---|--:|--:|--:|")
    for name, parts in RUNS.items():
        outputs = [subprocess.check_output([sys.executable, __file__, name, str(n)]) for n in range(len(parts))]
        before, after = (int(word) / 1e6 for output in outputs for word in output.split())
        print(f"| {name} | {before:.1f} | {after:.1f} | {after / before:.2f} |")
    return None


if __name__ == "__main__":
    main()
