"""Measure what this machine can do at most, and the share of it that products and memory-bound programs reach.

The peak of arithmetic is a loop of multiply-adds on registers. That of memory is the fastest of a few loops that only
read, or that only copy, arrays as large as the program's. Each runs on wengert's threads, in turns with the program.
"""

import time
from functools import partial

import numpy as np

import wengert as wg
from wengert.backends.cpu import instructions, processors, toolchain
from wengert.backends.cpu.builder import INT, POINTER, Function, StackSlot, vector
from wengert.backends.cpu.runtime import Command, CommandTable, make_runner, runtime

LANES, CHAINS, ROUNDS, TASKS = toolchain.host_target().vector_bytes // 4, 12, 200_000, 16 * processors.max_threads()
LINE = vector("float", 16)


def launch(f, *arrays):
    library = toolchain.load([f])
    runtime().start_workers()
    run = make_runner(
        CommandTable([Command(library[f.name], TASKS, [(n + 1, 0) for n in range(len(arrays))])], True, 0).encode(), []
    )
    return lambda: (library, run(arrays))


def multiply_adds():
    f = Function("arithmetic", INT, [POINTER, INT, INT])
    place = f.parameters[0].load(POINTER)
    x, *starts = [(place + 64 * n).load(vector("float", LANES)) for n in range(CHAINS + 1)]
    sums = [StackSlot(f, start) for start in starts]
    with f.loop(0, ROUNDS):
        for total in sums:
            total.set(instructions.multiply_add(f, x, x, total.get()))
    for n, total in enumerate(sums):
        (place + 64 * n).store(total.get())
    f.ret(0)
    return launch(f, np.zeros(16 * (CHAINS + 1), np.float32))


def aligned(nbytes):
    room = np.ones(nbytes + 64, np.uint8)
    return room[-room.ctypes.data % 64 :]


def traffic(nbytes, streams, write=None):
    """Reads so many bytes in a number of streams for each thread, and may `write` them somewhere else."""
    f, share = Function("traffic", INT, [POINTER, INT, INT]), nbytes // (TASKS * streams * 64) * 64
    source, target = ((f.parameters[0] + at).load(POINTER) for at in (0, 8))
    start, seen = f.parameters[1] * (share * streams), [StackSlot(f, source.load(LINE)) for _ in range(streams)]
    with f.loop(start, start + share, 64) as at:
        for n, total in enumerate(seen):
            line = (source + at + n * share).load(LINE)
            total.set(total.get().apply("fadd", line))
            if write:
                getattr(target + at + n * share, write)(line)
    for n, total in enumerate(seen):
        (target + 64 * n).store(total.get())
    f.fence()
    f.ret(0)
    return launch(f, aligned(nbytes), aligned(nbytes if write else 64 * streams))


def best_seconds(*runs):
    """The least time of each. Turns of some calls each let all see the same machine, and a warm cache."""
    least = [np.inf] * len(runs)
    for _ in range(8):
        for n, run in enumerate(runs):
            for _ in range(4):
                start = time.perf_counter()
                run()
                least[n] = min(least[n], time.perf_counter() - start)
    return least


def compiled(f, *shapes):
    return partial(wg.jit(f), *[wg.random.normal(wg.random.key(0), shape) for shape in shapes])


def main():
    print("| Program | Reached | Peak | Share |\n|---|--:|--:|--:|")
    for m, k, n in [(2048, 2048, 2048), (1024, 256, 1024), (128, 784, 256)]:
        ours, limit = best_seconds(compiled(wg.matmul, (m, k), (k, n)), multiply_adds())
        ours, limit = 2e-9 * m * k * n / ours, 2e-9 * TASKS * ROUNDS * CHAINS * LANES / limit
        print(f"| product of {m} by {k} and {k} by {n} | {ours:.0f} GFLOP/s | {limit:.0f} | {ours / limit:.0%} |")
    for title, f, shape, writes in [
        ("three light ops on 5000²", lambda x: x - 0.1 * x + 3, (5000, 5000), True),
        ("softmax of 4096 rows of 1024", wg.nn.softmax, (4096, 1024), True),
        ("sums of the rows of 5000²", lambda x: x.sum(1), (5000, 5000), False),
        ("sums of the columns of 5000²", lambda x: x.sum(0), (5000, 5000), False),
    ]:
        nbytes, ways = 4 * shape[0] * shape[1], ("store", "stream") if writes else (None,)
        ours, *limits = best_seconds(compiled(f, shape), *[traffic(nbytes, n, way) for n in (1, 4) for way in ways])
        ours, limit = (1e-9 * nbytes * (1 + writes) / seconds for seconds in (ours, min(limits)))
        print(f"| {title} | {ours:.0f} GB/s | {limit:.0f} | {ours / limit:.0%} |")


if __name__ == "__main__":
    main()
