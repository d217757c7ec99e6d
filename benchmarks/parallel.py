"""Time data-parallel training beside PyTorch's DistributedDataParallel, and pmap beside JAX's. Prints Markdown tables.

Each rank has one thread. A time is the least of the rounds' medians.
"""

import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parent.parent / "examples"
ROUNDS, BATCH = 5, 100


def median_ms(run, count):
    times = []
    for _ in range(count + 3):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[3:])


def part_of_a_batch(rank, size):
    rng = np.random.default_rng(0)
    return rng.random((BATCH, 28, 28, 1), np.float32)[rank::size] * 255, rng.integers(10, size=BATCH)[rank::size]


def cnn():
    import wengert as wg

    world = wg.distributed.init()
    model = wg.distributed.broadcast(runpy.run_path(str(EXAMPLES / "fashion_cnn.py"))["network"]())
    optimizer = wg.distributed.average_gradients(wg.optim.Adam(model, 1e-4))
    step = wg.jit(lambda x, labels: optimizer.minimize(lambda: wg.nn.cross_entropy(model(x), labels)))
    batch = list(map(wg.asarray, part_of_a_batch(world.rank, world.size)))
    return median_ms(lambda: step(*batch), 100)


def cnn_in_torch():
    import torch
    from end_to_end import cnn_in_torch as network

    torch.set_num_threads(1)
    rank, size = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    x, labels = (torch.tensor(part) for part in part_of_a_batch(rank, size))

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.movedim(-1, 1) / 255), labels).backward()
        optimizer.step()

    found = median_ms(step, 100)
    torch.distributed.destroy_process_group()
    return found


def averaging(count):
    import wengert as wg

    wg.distributed.init()
    average, x = wg.jit(wg.distributed.average_gradients), wg.ones(count)
    return median_ms(lambda: average(x), 200)


def products(library):
    x = np.random.default_rng(0).standard_normal((8, 2000, 2000), np.float32)
    if library == "jax":
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
        import jax as module

        f, x = module.pmap(module.numpy.dot), module.pmap(lambda x: x)(x)
    else:
        import wengert as module

        f, x = module.pmap(module.dot), module.asarray(x)
    return median_ms(lambda: f(x, x).block_until_ready(), 3)


CHILDREN = {
    "cnn": cnn,
    "cnn in torch": cnn_in_torch,
    "average 1": lambda: averaging(1),
    "average all": lambda: averaging(422_026),  # the weights of the CNN
    "pmap": lambda: products("wengert"),
    "pmap in jax": lambda: products("jax"),
}


def in_processes(child, ranks):
    launcher = [str(Path(sys.executable).with_name("mpiexec.gforker")), "-n", str(ranks)] if ranks else []
    settings = {"WENGERT_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} if ranks else {}
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, sys.executable, __file__, child, folder]
        return float(subprocess.check_output(command, env=os.environ | settings))


def main():
    if sys.argv[1:]:
        found = CHILDREN[sys.argv[1]]()
        if os.environ.get("PMI_RANK", "0") == "0":
            print(found)
        return
    runs = [("cnn", 1), ("cnn", 2), ("cnn in torch", 1), ("cnn in torch", 2), ("pmap", 0), ("pmap in jax", 0)]
    runs += [("average 1", 2), ("average all", 2)]
    rounds = [[in_processes(*run) for run in runs] for _ in range(ROUNDS)]
    one, two, their_one, their_two, ours, theirs, latency, whole = np.min(rounds, 0)
    print("| Run | wengert, ms | Peer, ms | Peer / wengert |\n|---|--:|--:|--:|")
    for title, a, b in [
        (f"a step of the CNN on {BATCH} images, one rank, beside PyTorch", one, their_one),
        ("the same step on two ranks", two, their_two),
        ("`pmap(dot)` over eight 2000² matrices, beside JAX on eight host devices", ours, theirs),
    ]:
        print(f"| {title} | {a:.1f} | {b:.1f} | {b / a:.2f} |")
    print(f"\nTwo ranks are {one / two:.2f} times as fast as one; in PyTorch, {their_one / their_two:.2f}.")
    print(f"Averaging one number over two ranks takes {1e3 * latency:.0f} µs, and the CNN's 1.7 MB {whole:.2f} ms.")


if __name__ == "__main__":
    main()
