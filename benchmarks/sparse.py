"""Time sparse Jacobians beside one compiled evaluation of their function, in turns."""

import statistics
import time
import tracemalloc

import numpy as np

import wengert as wg


def tridiagonal(u):
    return u[:-2] - 2 * u[1:-1] + u[2:] + wg.exp(u[1:-1])


def five_points(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1] + wg.exp(u[1:-1, 1:-1])


def seconds(f, x):
    start = time.perf_counter()
    f(x)
    return time.perf_counter() - start


def row(name, f, shape):
    x = wg.asarray(np.random.default_rng(0).standard_normal(shape))
    tracemalloc.start()
    entries = wg.sparse_jacobian(f)(x).nnz
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    jacobian, compiled = wg.sparse_jacobian(f), wg.jit(f)
    first = seconds(jacobian, x)
    later, once = map(
        statistics.median, zip(*[(seconds(jacobian, x), seconds(compiled, x)) for _ in range(41)], strict=True)
    )
    print(
        f"| {name} | {entries:,} | {first:.2f} | {peak / entries:.0f} | {later * 1e3:.2f} | {once * 1e3:.2f} "
        f"| {later / once:.1f} |"
    )


if __name__ == "__main__":
    print("| Jacobian | Entries | First call, s | Its bytes an entry | Later calls, ms | f, ms | Later / f |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for size in (10**5, 10**6, 4 * 10**6):
        row(f"tridiagonal, {size:,} unknowns", tridiagonal, size)
    row("five-point stencil, 1000²", five_points, (1000, 1000))
