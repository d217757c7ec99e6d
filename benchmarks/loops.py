"""Time numerical loops and their gradients under `wg.autograph`, beside Numba and JAX.

wengert and Numba compile the same source. Numba has no derivatives. JAX cannot compile Python's loops, so it runs a
version that is written with `lax` by hand. Each library runs in a process of its own, with an empty compilation cache.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

xp = np  # The array library of the programs. wengert's process rebinds it.


def logistic_filter(rates, drive):
    state = xp.zeros(len(rates))
    for t in range(1, len(rates)):
        state[t] = 0.9 * state[t - 1] + rates[t] / (1 + state[t - 1] ** 2) + drive[t]
    return (state * state).sum()


def logistic_filter_in_jax(lax, jnp, rates, drive):
    def step(previous, inputs):
        new = 0.9 * previous + inputs[0] / (1 + previous**2) + inputs[1]
        return new, new

    return (lax.scan(step, 0.0, (rates[1:], drive[1:]))[1] ** 2).sum()


def relaxation(load):
    n = len(load)
    u = xp.zeros((n, n))
    for _ in range(10):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                u[i, j] = -0.5 * u[i, j] + 0.375 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - load[i, j])
    return (u * u).sum()


def relaxation_in_jax(lax, jnp, load):
    """A scan over the elements of a row, inside a scan over the rows. Indexed writes would be quadratic in reverse."""

    def element(left, inputs):
        new = inputs + 0.375 * left
        return new, new

    def row(above, inputs):
        here, below, row_load = inputs
        known = -0.5 * here[1:-1] + 0.375 * (above[1:-1] + below[1:-1] + here[2:] - row_load[1:-1])
        new = jnp.pad(lax.scan(element, 0.0, known)[1], 1)
        return new, new

    sweep = lambda _, u: jnp.pad(lax.scan(row, u[0], (u[1:-1], u[2:], load[1:-1]))[1], ((1, 1), (0, 0)))
    return (lax.fori_loop(0, 10, sweep, jnp.zeros_like(load)) ** 2).sum()


def forward_substitution(lower, rhs):
    x = xp.zeros(len(rhs))
    for i in range(len(rhs)):
        x[i] = (rhs[i] - xp.dot(lower[i, :i], x[:i])) / lower[i, i]
    return (x * x).sum()


def forward_substitution_in_jax(lax, jnp, lower, rhs):
    """JAX has no slices that grow, so each step multiplies a whole row. The rest of `x` is still zero."""
    step = lambda x, inputs: (x.at[inputs[0]].set((inputs[2] - inputs[1] @ x) / inputs[1][inputs[0]]), None)
    return (lax.scan(step, jnp.zeros_like(rhs), (jnp.arange(len(rhs)), lower, rhs))[0] ** 2).sum()


def bouncing_balls(speeds):
    total = 0.0
    for speed in speeds:
        height = 1.0
        for _ in range(500):
            speed = speed - 0.01 * (9.8 + 0.1 * speed * abs(speed))
            height = height + 0.01 * speed
            if height < 0:
                height, speed = -height, -0.9 * speed
        total += height
    return total


def bouncing_balls_in_jax(lax, jnp, speeds):
    """All balls move at once, which JAX does far better than a loop over the balls."""

    def step(_, state):
        height, speed = state
        speed = speed - 0.01 * (9.8 + 0.1 * speed * abs(speed))
        height = height + 0.01 * speed
        return abs(height), jnp.where(height < 0, -0.9 * speed, speed)

    return lax.fori_loop(0, 500, step, (jnp.ones_like(speeds), speeds))[0].sum()


def lambert_w(x):
    total = 0.0
    for value in x:
        w, change = xp.log(1 + value), 1.0
        while abs(change) > 1e-13:
            change = (w - value * xp.exp(-w)) / (1 + w)
            w = w - change
        total += w
    return total


def lambert_w_in_jax(lax, jnp, x):
    """JAX cannot differentiate a while loop in reverse, so every element takes the greatest number of steps."""
    return lax.fori_loop(0, 7, lambda _, w: w - (w - x * jnp.exp(-w)) / (1 + w), jnp.log(1 + x)).sum()


rng = np.random.default_rng(0)
PROGRAMS = {
    "a nonlinear filter, 1,000,000 steps": (logistic_filter, rng.uniform(0, 1, 10**6), rng.standard_normal(10**6)),
    "10 sweeps of over-relaxation on 400²": (relaxation, rng.standard_normal((400, 400))),
    "forward substitution, 2000²": (
        forward_substitution,
        rng.uniform(0, 1, (2000, 2000)) + 2000 * np.eye(2000),
        rng.standard_normal(2000),
    ),
    "2,000 bouncing balls, 500 steps each": (bouncing_balls, rng.uniform(0, 5, 2000)),
    "Newton's method for 200,000 numbers": (lambert_w, rng.uniform(0, 10, 200_000)),
}


def timed(run):
    """Return the result, the time of the first call in seconds, and the median time of later calls in milliseconds."""
    times = []
    for _ in range(12):
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return result, times[0], statistics.median(times[1:]) * 1e3


def measure(library, f, *args):
    global xp
    if library == "numba":
        import numba

        compiled = numba.njit(f)
        value, _, milliseconds = timed(lambda: compiled(*args))
        return {"value": value, "ms": milliseconds}
    if library == "jax":
        import jax as package

        package.config.update("jax_enable_x64", True)
        by_hand, args = globals()[f"{f.__name__}_in_jax"], list(map(package.numpy.asarray, args))
        f = lambda *args: by_hand(package.lax, package.numpy, *args)
    else:
        import wengert as package
        import wengert.numpy as xp

        f, args = package.autograph(f), list(map(xp.asarray, args))
    compiled, gradient = package.jit(f), package.jit(package.grad(f))
    value, _, milliseconds = timed(lambda: float(compiled(*args)))
    found, first, gradient_ms = timed(lambda: gradient(*args).block_until_ready())
    norm = float(abs(found).sum())
    return {"value": value, "ms": milliseconds, "norm": norm, "first": first, "gradient_ms": gradient_ms}


def in_new_process(title, library):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--child", title, library]
        return json.loads(subprocess.check_output(command, env=os.environ | {"WENGERT_CACHE": cache}))


def main():
    print("| Program | Numba, ms | wengert, ms | JAX, ms | wengert's gradient, ms | JAX's, ms | First gradient, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for title in [title for title in PROGRAMS if any(word in title for word in sys.argv[1:] or [""])]:
        numba, ours, jax = (in_new_process(title, library) for library in ("numba", "wengert", "jax"))
        np.testing.assert_allclose([ours["value"], jax["value"]], numba["value"], 1e-7)
        np.testing.assert_allclose(ours["norm"], jax["norm"], 1e-6)
        times = numba["ms"], ours["ms"], jax["ms"], ours["gradient_ms"], jax["gradient_ms"], ours["first"]
        print(f"| {title} | {' | '.join(f'{x:.1f}' for x in times)} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(sys.argv[3], *PROGRAMS[sys.argv[2]])))
    else:
        main()
