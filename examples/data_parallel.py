"""Train the digits network in several processes: `mpiexec -n 2 python data_parallel.py`.

Each rank takes its part of every batch, so the weights do not depend on the number of ranks. A job that is
started again resumes from its last checkpoint.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from digits import load

import wengert as wg
from wengert import distributed, nn

BATCH = 96


def train(model, rows, epochs, folder):
    world = distributed.init()
    if BATCH % world.size:
        sys.exit(f"the number of ranks must divide {BATCH}")
    data = rows.shuffle().shard(world.size, world.rank).batch(BATCH // world.size, drop_remainder=True)
    optimizer = wg.optim.SGD(model, lr=0.1, momentum=0.9)
    epoch = wg.Variable(0)
    checkpoint = wg.Checkpoint(model=model, optimizer=optimizer, data=data, epoch=epoch)
    if world.rank == 0 and checkpoint.restore(wg.latest_checkpoint(folder)):
        print(f"resumed after epoch {epoch.item()}")
    distributed.broadcast(checkpoint)  # All ranks start from the state of rank 0, whether it was restored or is new.

    @wg.jit
    def step(images, labels):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(images), labels)
        loss.backward()
        distributed.average_gradients(model)
        optimizer.step()
        return loss

    while epoch < epochs:
        loss = wg.stack([step(*batch) for batch in data]).mean()
        epoch += 1
        checkpoint.save(folder, keep=2)
        if world.rank == 0:
            print(f"epoch {epoch.item()}: loss {loss:.4f} on rank 0 of {world.size}", flush=True)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10, help="the total, including the epochs before a resume")
    parser.add_argument("--checkpoints", type=Path, default=Path("data_parallel_checkpoints"), metavar="DIR")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help='"cpu", "gpu", "tpu" or "xla"')
    return parser.parse_args()


def main(options):
    world = distributed.init()
    wg.random.seed(options.seed)
    training, (images, labels) = load(np.random.default_rng(options.seed))
    model = nn.Sequential(nn.Dense(256, nn.relu), nn.Dense(10))
    train(model, wg.data.Dataset.from_tensor_slices(training), options.epochs, options.checkpoints)
    if world.rank == 0:
        print(f"test accuracy: {(model(images).argmax(-1) == labels).mean():.3f}")


if __name__ == "__main__":
    options = parse_options()
    with wg.device(options.device):
        main(options)
