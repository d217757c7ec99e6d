"""Train a network to read handwritten digits, with a training step that is compiled to native code."""

import argparse
import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import wengert as wg

DATA = Path(__file__).with_name("mnist_5k.csv.gz")  # MNIST, by LeCun, Cortes and Burges: see README.md
WIDTHS = (784, 256, 10)
HELD_OUT = 1000  # the number of test images
BATCH = 50
LEARNING_RATE = 0.3


def load(rng):
    """Return `(images, labels)` for training, and another such pair for testing."""
    rows = rng.permutation(np.loadtxt(DATA, np.uint8, delimiter=","))  # the file is sorted by label
    images, labels = wg.asarray(rows[:, :-1]) / 255, wg.asarray(rows[:, -1], wg.int64)
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


def initial_layers(rng):
    """Return a `(weight, bias)` pair for each layer, with He's initialization."""
    return [
        (wg.Variable(rng.normal(0, (2 / n) ** 0.5, (n, m)), dtype=wg.float32), wg.Variable(wg.zeros(m)))
        for n, m in itertools.pairwise(WIDTHS)
    ]


def predict(layers, x):
    *hidden, (w_out, b_out) = layers
    for w, b in hidden:
        x = wg.nn.relu(x @ w + b)
    return x @ w_out + b_out


def train(layers, images, labels, epochs, rng):
    """Train with stochastic gradient descent, and return the mean loss of each epoch."""

    @wg.jit
    def step(batch):
        loss = wg.nn.cross_entropy(predict(layers, images[batch]), labels[batch])
        loss.backward()
        for weights in wg.tree.leaves(layers):
            weights.assign_sub(LEARNING_RATE * weights.grad)
            weights.grad = None
        return loss

    losses = []
    progress = trange(epochs, desc="training", unit="epoch")
    for _ in progress:
        batches = rng.permutation(len(images)).reshape(-1, BATCH)
        losses.append(np.mean([step(batch).item() for batch in batches]))
        progress.set_postfix(loss=f"{losses[-1]:.4f}")
    return losses


def draw(path, losses, images, labels, guesses):
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subfigures(1, 2)
    curve = left.subplots()
    curve.plot(range(1, len(losses) + 1), losses, marker="o")
    curve.set(xlabel="epoch", ylabel="cross-entropy", title="Training loss", ylim=0)
    curve.xaxis.get_major_locator().set_params(integer=True)
    right.suptitle("Held-out digits and the network's answers")
    for axes, image, label, guess in zip(right.subplots(4, 8).flat, images, labels, guesses, strict=False):
        axes.imshow(image.reshape(28, 28).numpy(), cmap="gray_r")
        title, color = (f"{guess}", "black") if guess == label else (f"{guess}, not {label}", "crimson")
        axes.set_title(title, color=color, fontsize=10)
        axes.axis("off")
    figure.savefig(path)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("digits.png"), help="where to save the picture")
    parser.add_argument("--device", default="cpu", help='"cpu", "gpu", "tpu" or "xla"')
    return parser.parse_args()


def main(options):
    rng = np.random.default_rng(options.seed)
    training, (images, labels) = load(rng)
    layers = initial_layers(rng)
    losses = train(layers, *training, options.epochs, rng)
    with wg.no_grad():
        guesses = predict(layers, images).argmax(-1)
    draw(options.picture, losses, images, labels.tolist(), guesses.tolist())
    print(f"saved {options.picture}")
    print(f"test accuracy: {(guesses == labels).mean():.3f}")


if __name__ == "__main__":
    options = parse_options()
    with wg.device(options.device):
        main(options)
