"""Train a convolutional network to recognize clothes in Fashion-MNIST."""

import argparse
import gzip
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import wengert as wg
from wengert import nn, optim
from wengert.data import Dataset

DATA = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts it
CLASSES = ("T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")


def read_idx(path):
    """Read a gzipped IDX file. Its fourth byte is the number of axes, followed by their sizes and then the elements."""
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def load(folder, part, limit):
    images, labels = (read_idx(folder / f"{part}-{kind}-ubyte.gz")[:limit] for kind in ("images-idx3", "labels-idx1"))
    return Dataset.from_tensor_slices((images[..., None], labels))


def network():
    return nn.Sequential(
        lambda pixels: pixels / 255,
        nn.Conv2D(32, 5, padding="same", activation=nn.relu),
        nn.MaxPool2D(2),
        nn.Conv2D(64, 3, padding="same", activation=nn.relu),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Dense(128, nn.relu),
        nn.Dropout(0.25),
        nn.Dense(len(CLASSES)),
    )


def train(model, batches, epochs):
    """Train the model, and return the loss of each step."""
    optimizer = optim.Adam(model.parameters(), lr=optim.cosine_decay(2e-3, epochs * len(batches)))

    @wg.jit
    def step(images, labels):
        with wg.GradientTape() as tape:
            loss = nn.cross_entropy(model(images), labels)
        optimizer.step(tape.gradient(loss, model))
        return loss

    return [step(*batch).item() for batch in tqdm(batches.repeat(epochs), desc="training", unit="step")]


def draw(path, losses, images, labels, guesses):
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(2, 3))
    left.subplots(subplot_kw={"xlabel": "step", "ylabel": "cross-entropy", "title": "Training loss"}).plot(losses)
    right.suptitle("Test images and the network's answers")
    for axes, image, label, guess in zip(right.subplots(3, 6).flat, images, labels, guesses, strict=False):
        axes.imshow(image.numpy(), cmap="gray_r")
        title = CLASSES[guess] if guess == label else f"{CLASSES[guess]},\nnot {CLASSES[label]}"
        axes.set_title(title, color="black" if guess == label else "crimson", fontsize=9)
        axes.axis("off")
    figure.savefig(path)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder with the four gzipped IDX files")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--limit", type=int, help="use only this many images of each file")
    parser.add_argument("--picture", type=Path, default=Path("fashion_cnn.png"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help='"cpu", "gpu", "tpu" or "xla"')
    return parser.parse_args()


def main(options):
    try:
        training, testing = (load(options.data, part, options.limit) for part in ("train", "t10k"))
    except OSError as error:
        sys.exit(f"{error}\nInstall Debian's dataset-fashion-mnist, or pass the folder of its files as --data.")
    wg.random.seed(options.seed)
    model = network().build(wg.zeros((1, 28, 28, 1)))
    print(model)
    losses = train(model, training.shuffle().batch(100), options.epochs)
    classify = wg.jit(lambda images: model(images).argmax(-1))
    model.eval()
    accuracy = wg.concat([classify(images) == labels for images, labels in testing.batch(100)]).mean()
    images, labels = next(iter(testing.batch(100)))
    draw(options.picture, losses, images, labels, classify(images))
    print(f"saved {options.picture}")
    print(f"test accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    options = parse_options()
    with wg.device(options.device):
        main(options)
