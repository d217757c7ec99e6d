"""Fit a line to data with outliers by the Huber loss: one example at a time, and then in batches."""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import wengert as wg
from wengert import nn, optim
from wengert.data import Dataset

SLOPE, INTERCEPT = 3.0, 2.0  # of the true line
BATCH_SIZES = (1, 4, 16, 64, 256)


class Line(nn.Module):
    def __init__(self):
        self.slope, self.intercept = wg.Variable(0.0), wg.Variable(0.0)

    def forward(self, x):
        return self.slope * x + self.intercept


def noisy_points(count, rng):
    x = rng.uniform(-2, 2, count)
    y = SLOPE * x + INTERCEPT + rng.normal(0, 0.5, count)
    is_outlier = (rng.random(count) < 0.2) & (x > 1)
    return x.astype(np.float32), np.where(is_outlier, y - 25, y).astype(np.float32)


def huber(error):
    """Return the Huber loss of one example. The gradient follows whichever branch Python's `if` takes."""
    if abs(error) <= 1:
        return error**2 / 2
    return abs(error) - 0.5


def fit(examples, loss, epochs, rate, label):
    """Fit a line. Return it, and the time in seconds of the fastest epoch."""
    line, seconds = Line(), []
    optimizer = optim.SGD(line.parameters(), lr=optim.linear_schedule(rate, 0, epochs * len(examples)))
    for _ in tqdm(range(epochs), desc=label, unit="epoch"):
        start = time.perf_counter()
        for x, y in examples:
            optimizer.zero_grad()
            loss(line(x), y).backward()
            optimizer.step()
        seconds.append(time.perf_counter() - start)
    return line, min(seconds)


def draw(path, x, y, line, unbatched_seconds, batched):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    ends = np.array([-2.0, 2.0])
    left.scatter(x, y, s=6, color="gray")
    left.plot(ends, line(ends).numpy(), label="Huber")
    left.plot(ends, np.polyval(np.polyfit(x, y, 1), ends), "--", label="least squares")
    left.set(xlabel="x", ylabel="y", title="The fit")
    left.legend()
    right.loglog(BATCH_SIZES, batched, marker="o", label="batched loss")
    right.axhline(unbatched_seconds, linestyle=":", color="gray", label="one example at a time")
    right.set(xlabel="batch size", ylabel="seconds per epoch", title="The cost of an epoch")
    right.legend()
    figure.savefig(path)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--picture", type=Path, default=Path("robust_regression.png"))
    parser.add_argument("--device", default="cpu", help='"cpu", "gpu", "tpu" or "xla"')
    return parser.parse_args()


def main(options):
    x, y = noisy_points(options.points, np.random.default_rng(0))
    examples = Dataset.from_tensor_slices((x, y)).shuffle(seed=0)
    line, unbatched_seconds = fit(examples, lambda guess, y: huber(guess - y), options.epochs, 0.02, "one at a time")
    print(f"one at a time: slope {line.slope:.2f}, intercept {line.intercept:.2f}")
    batched = []
    for size in BATCH_SIZES:
        label = f"batches of {size}"
        fitted, seconds = fit(examples.batch(size), nn.huber_loss, options.epochs, min(0.02 * size, 1), label)
        print(f"{label}: slope {fitted.slope:.2f}, intercept {fitted.intercept:.2f}, {seconds:.4f} s an epoch")
        batched.append(seconds)
    draw(options.picture, x, y, line, unbatched_seconds, batched)
    print(f"saved {options.picture}")


if __name__ == "__main__":
    options = parse_options()
    with wg.device(options.device):
        main(options)
