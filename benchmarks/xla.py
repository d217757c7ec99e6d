"""Time compiled SGD steps on XLA's first device beside JAX's own, in turns within one process."""

import statistics
import time

import jax
import numpy as np

import wengert as wg


def mlp(lib, xp):
    def loss(weights, x):
        for w in weights[:-1]:
            x = lib.nn.relu(x @ w)
        return ((x @ weights[-1]) ** 2).mean()

    return loss, [(784, 256), (256, 256), (256, 10)], (128, 784)


def cnn(lib, xp):
    def layer(x, w):
        if lib is wg:
            return wg.nn.max_pool2d(wg.nn.relu(wg.nn.conv2d(x, w, padding="same")), 2)
        y = jax.nn.relu(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")))
        return jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    loss = lambda w, x: ((layer(layer(x, w[0]), w[1]).reshape(len(x), -1) @ w[2]) ** 2).mean()
    return loss, [(5, 5, 1, 32), (3, 3, 32, 64), (3136, 10)], (100, 28, 28, 1)


def attention(lib, xp):
    def loss(w, x):
        q, k, v = (xp.moveaxis((x @ part).reshape(8, 128, 4, 64), 1, 2) for part in w[:3])
        x = x + xp.moveaxis(lib.nn.softmax(q @ k.mT / 8, -1) @ v, 2, 1).reshape(x.shape)
        return ((x + xp.tanh(x @ w[3]) @ w[4]) ** 2).mean()

    return loss, [*[(256, 256)] * 3, (256, 1024), (1024, 256)], (8, 128, 256)


def tiny(lib, xp):
    return lambda w, x: xp.tanh(x * w[0]).sum(), [(8,)], (8,)


def step_of(model, lib, xp):
    (loss, shapes, batch), rng = model(lib, xp), np.random.default_rng(0)
    weights = [xp.asarray(rng.standard_normal(x, np.float32) / np.float32(np.prod(x[:-1])) ** 0.5) for x in shapes]
    x = xp.asarray(rng.standard_normal(batch, np.float32))
    step = lib.jit(lambda weights, x: [w - g for w, g in zip(weights, lib.grad(loss)(weights, x), strict=True)])
    return lambda: step(weights, x)[0].block_until_ready()


def seconds(run):
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 0.1:
        run()
        count += 1
    return spent / count


def main():
    print(f"On {wg.devices('xla')[0]}.\n\n| Step | wengert, µs | JAX, µs | wengert / JAX |\n|---|--:|--:|--:|")
    titles = {mlp: "a 784-256-256-10 network", cnn: "a CNN", attention: "a transformer block", tiny: "8 weights"}
    for model, title in titles.items():
        runs = step_of(model, wg, wg), step_of(model, jax, jax.numpy)
        np.testing.assert_allclose(*[run() for run in runs], rtol=1e-2, atol=1e-3)
        ours, theirs = map(statistics.median, zip(*[list(map(seconds, runs)) for _ in range(25)], strict=True))
        print(f"| {title} | {ours * 1e6:,.0f} | {theirs * 1e6:,.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    with wg.device("xla"):
        main()
