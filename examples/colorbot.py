"""Train character LSTMs to predict a color from its name, and then predict colors for names that you type."""

import argparse
import math
import sys
from pathlib import Path

from matplotlib.figure import Figure
from tqdm import trange

import wengert as wg
from wengert import nn, optim
from wengert.data import Dataset

DATA = Path(__file__).with_name("xkcd_colors.csv")  # from Randall Munroe's color survey: see README.md
CHANNELS = ("red", "green", "blue")


class Colorbot(nn.Module):
    """Two LSTMs read the bytes of a name, and a dense layer turns the last hidden state into red, green and blue."""

    def __init__(self):
        self.readers = [nn.LSTM(256, input_size=256), nn.LSTM(128, input_size=256)]
        self.dropout = nn.Dropout(0.1)
        self.mixer = nn.Dense(3, nn.sigmoid, input_size=128)

    def forward(self, letters, lengths):
        x = nn.one_hot(letters, 256)
        for reader in self.readers:
            x, (last, _) = reader(x, lengths=lengths)
            x = self.dropout(x)
        return self.mixer(self.dropout(last))


def parse_channel(text):
    """Convert a CSV field from 0 to 255 to a float from 0 to 1."""
    value = int(text)
    if not 0 <= value <= 255:
        raise ValueError("a channel lies from 0 to 255")
    return value / 255


def encode_name(name):
    """Return the UTF-8 bytes of a name as a list of integers, and their number."""
    letters = list(name.lower().encode(errors="replace"))
    return letters, len(letters)


def batches(rows):
    """Return batches of `(letters, lengths, colors)`. Each batch is as long as its longest name."""
    encoded = rows.map(lambda row: (*encode_name(row["name"]), [row[channel] for channel in CHANNELS]))
    return encoded.padded_batch(64)


def load(train, test, encoding="utf-8"):
    """Return the training set and the test set. Without a `test` file, every tenth row of `train` is held out."""
    columns = {"name": str} | dict.fromkeys(CHANNELS, parse_channel)
    read = lambda path: list(Dataset.from_csv(path, columns, encoding=encoding))
    rows = read(train)
    if test:
        training, testing = rows, read(test)
    else:
        training, testing = [row for n, row in enumerate(rows) if n % 10], rows[::10]
    if not (training and testing):
        raise ValueError("there are too few colors to train and test on")
    return Dataset.from_generator(lambda: training), Dataset.from_generator(lambda: testing)


def train(model, training, testing, epochs, folder):
    """Train the model, and return its lowest error on the test set after any epoch."""
    optimizer = optim.Adam(model.parameters(), lr=0.005, clip_norm=1.0)
    training = batches(training.shuffle())
    epoch, best = wg.Variable(0), wg.Variable(math.inf, trainable=False)
    checkpoint = wg.Checkpoint(model=model, optimizer=optimizer, data=training, epoch=epoch, best=best)
    if checkpoint.restore(wg.latest_checkpoint(folder)):
        print(f"resumed after epoch {epoch.item()}")

    @wg.jit(dynamic=True)
    def step(letters, lengths, colors):
        return optimizer.minimize(lambda: nn.mse_loss(model(letters, lengths), colors))

    @wg.jit(dynamic=True)
    def squared_errors(letters, lengths, colors):
        return (model(letters, lengths) - colors) ** 2

    progress = trange(epoch.item(), epochs, desc="training", unit="epoch")
    for _ in progress:
        model.train()
        for batch in training:
            step(*batch)
        model.eval()
        with wg.no_grad():
            error = wg.concat([squared_errors(*batch) for batch in batches(testing)]).mean()
        progress.set_postfix(test_mse=f"{error:.4f}")
        best.assign(wg.minimum(best, error))
        epoch.assign_add(1)
        checkpoint.save(folder, keep=2)
    model.eval()
    return best.item()


def guess(model, name):
    letters, length = encode_name(name)
    with wg.no_grad():
        return model([letters], [length])[0].tolist()


def draw(path, model, testing):
    rows = list(testing.take(24))
    figure = Figure(figsize=(12, 6), layout="constrained")
    figure.suptitle("Held-out colors: the true one on the left, the guess on the right")
    for n, row in enumerate(rows, 1):
        axes = figure.add_subplot(4, 6, n)
        axes.imshow([[[row[channel] for channel in CHANNELS], guess(model, row["name"])]])
        axes.set_title(row["name"][:26], fontsize=9, parse_math=False)
        axes.axis("off")
    figure.savefig(path)


def predict_interactively(model):
    """Ask for names until the answer is empty, and show each predicted color as a swatch in the terminal."""
    while True:
        try:
            name = input("a color's name, or nothing to stop> ").strip()
        except (EOFError, KeyboardInterrupt):
            name = ""
        if not name:
            return print()
        red, green, blue = (round(255 * x) for x in guess(model, name))
        print(f"rgb({red}, {green}, {blue}) \x1b[48;2;{red};{green};{blue}m{' ' * 12}\x1b[0m")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, default=DATA, help="a CSV file with name, red, green and blue")
    parser.add_argument("--test", type=Path, help="a CSV file to test on; by default a tenth of --train is held out")
    parser.add_argument("--encoding", default="utf-8", help="the encoding of the CSV files")
    parser.add_argument("--epochs", type=int, default=12, help="the total, including the epochs before a resume")
    parser.add_argument("--checkpoints", type=Path, default=Path("colorbot_checkpoints"), metavar="DIR")
    parser.add_argument("--picture", type=Path, default=Path("colorbot.png"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help='"cpu", "gpu", "tpu" or "xla"')
    return parser.parse_args()


def main(options):
    try:
        training, testing = load(options.train, options.test, options.encoding)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    wg.random.seed(options.seed)
    model = Colorbot()
    print(f"best test mse: {train(model, training, testing, options.epochs, options.checkpoints):.3f}")
    draw(options.picture, model, testing)
    print(f"saved {options.picture}")
    predict_interactively(model)


if __name__ == "__main__":
    options = parse_options()
    with wg.device(options.device):
        main(options)
