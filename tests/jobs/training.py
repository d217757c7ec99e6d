"""Train in each named style, resuming from a checkpoint if there is one, and save each rank's weights."""

import argparse
import os
import signal

import numpy as np

import wengert as wg
from wengert import distributed, nn

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("styles", nargs="+")
parser.add_argument("--dropout", type=float, default=0)
parser.add_argument("--kill", type=int, help="the last rank dies in this epoch")
options = parser.parse_args()

world = distributed.init()
rng = np.random.default_rng(0)
rows = wg.data.Dataset.from_tensor_slices((rng.normal(size=(99, 5)).astype("f"), rng.integers(3, size=99)))


def train(style):
    wg.random.seed(0)
    model = nn.Sequential(nn.Dense(16, wg.tanh), nn.Dropout(options.dropout), nn.Dense(3))
    optimizer, epoch = wg.optim.Adam(model, 0.01, clip_norm=1), wg.Variable(0)
    data = rows.shuffle().shard(world.size, world.rank).batch(24 // world.size, drop_remainder=True)
    checkpoint, folder = (
        wg.Checkpoint(model=model, optimizer=optimizer, data=data, epoch=epoch),
        f"{options.folder}/{style}",
    )
    checkpoint.restore(wg.latest_checkpoint(folder))
    distributed.broadcast(model)
    loss = lambda model, x, labels: nn.cross_entropy(model(x), labels)

    def backward(*batch):
        optimizer.zero_grad()
        loss(model, *batch).backward()
        distributed.average_gradients(model)
        optimizer.step()

    def tape(*batch):
        with wg.GradientTape() as tape:
            value = loss(model, *batch)
        optimizer.step(distributed.average_gradients(tape.gradient(value, model)))

    def grad(*batch):
        model.build(batch[0])
        optimizer.step(distributed.average_gradients(wg.grad(loss)(model, *batch)))

    def minimize(*batch):
        distributed.average_gradients(optimizer).minimize(lambda: loss(model, *batch))

    def pmap(*batch):
        shard = lambda *batch: optimizer.step(wg.pmean(wg.grad(loss)(model, *batch), "i"))
        model.build(batch[0])
        wg.pmap(shard, "i", devices=world)(*[x.reshape(2, -1, *x.shape[1:]) for x in batch])

    step = locals()[style.removeprefix("jit-")]
    step = wg.jit(step) if style.startswith("jit-") else step
    while epoch < 3:
        for batch in data:
            step(*batch)
            if epoch == options.kill and world.rank == world.size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
        epoch += 1
        checkpoint.save(folder)
    wg.save(model.state_dict(), f"{folder}-{world.rank}")


for style in options.styles:
    train(style)
