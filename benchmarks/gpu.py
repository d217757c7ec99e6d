"""Count the dispatches of training steps on a GPU, and time the tiled product beside a naive shader."""

import math
import runpy
import statistics
import time
from pathlib import Path

import numpy as np

import wengert as wg
from wengert import nn
from wengert.backends.webgpu.queue import Memory
from wengert.backends.webgpu.shader import THREADS, Shader
from wengert.compiler.kernels import Buffer

EXAMPLES = Path(__file__).parent.parent / "examples"


def work_of_a_step(device, model, shape):
    optimizer, counts = wg.optim.Adam(model), device._queue.counts
    x, labels = wg.ones(shape, device=device), wg.arange(shape[0], device=device) % 10
    step = wg.jit(lambda x, labels: optimizer.minimize(lambda: nn.cross_entropy(model(x), labels)))
    for _ in range(3):
        before = counts.copy()
        step(x, labels).item()
    return counts - before


def naive_product(queue, x, y):
    """A thread for each result, which reads its row and its column from global memory."""
    shader, size = Shader(queue.limits), len(x)
    a, b, out = (Buffer(wg.float32, size * size) for _ in range(3))
    element, total = shader.let(f"group * {THREADS} + thread"), shader.let("0f", "var")
    with shader.block(f"for (var k = 0; k < {size}; k++)"):
        row, column = f"{element} / {size} * {size} + k", f"k * {size} + {element} % {size}"
        shader.emit(f"{total} += {shader.load(a, row)} * {shader.load(b, column)};")
    shader.store(out, element, total)
    step = shader.dispatch(math.ceil(size * size / THREADS))
    pipeline, memories = queue.prepare(step), [x._value.memory, y._value.memory, Memory(queue, size * size)]

    def run():
        queue.dispatch(pipeline, memories, step.groups)
        queue.wait()

    return run, lambda: queue.download(memories[-1]).view(np.float32).reshape(size, size)


def milliseconds(run):
    times = []
    for _ in range(6):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def main():
    device = wg.devices("gpu")[0]
    print(f"On {device}.\n\n| Compiled step with Adam | Dispatches | Submissions | Downloads | Bytes uploaded |")
    print("|---|--:|--:|--:|--:|")
    for title, model, shape in [
        ("a 784-256-10 network", nn.Sequential(nn.Dense(256, nn.relu), nn.Dense(10)), (50, 784)),
        ("the CNN", runpy.run_path(str(EXAMPLES / "fashion_cnn.py"))["network"](), (20, 28, 28, 1)),
    ]:
        spent = work_of_a_step(device, model, shape)
        cells = [spent[name] for name in ("dispatches", "submissions", "downloads", "bytes uploaded")]
        print(f"| {title} | " + " | ".join(map(str, cells)) + " |")
    print("\n| Product | Tiled, ms | Naive, ms | Naive / tiled |\n|---|--:|--:|--:|")
    for size in (256, 512):
        x, y = (wg.random.normal(wg.random.key(seed), (size, size)).to(device) for seed in (0, 1))
        naive, result = naive_product(device._queue, x, y)
        ours, theirs = milliseconds(lambda x=x, y=y: (x @ y).block_until_ready()), milliseconds(naive)
        np.testing.assert_allclose(x @ y, result(), atol=1e-3)
        print(f"| {size}² | {ours:.0f} | {theirs:.0f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
