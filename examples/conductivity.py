"""Find how well a wall conducts heat at each depth from a few thermometers, by differentiating a solver's loops."""

import argparse
import time

from matplotlib.figure import Figure

import wengert as wg
import wengert.numpy as np

CELLS, STEPS, TIME_STEP = 100, 1000, 0.001
SENSORS = np.arange(4, CELLS, 10)  # the cells that hold a thermometer
NOISE = 0.002
DEPTH = np.arange(CELLS + 1) / CELLS  # of the faces between the cells


def solve_tridiagonal(lower, diagonal, upper, rhs):
    """The Thomas algorithm. It overwrites `diagonal`, and leaves the solution in `rhs`."""
    n = len(rhs)
    for i in range(1, n):
        factor = lower[i] / diagonal[i - 1]
        diagonal[i] -= factor * upper[i - 1]
        rhs[i] -= factor * rhs[i - 1]
    rhs[n - 1] /= diagonal[n - 1]
    for i in range(n - 2, -1, -1):
        rhs[i] = (rhs[i] - upper[i] * rhs[i + 1]) / diagonal[i]


@wg.autograph
def simulate(conductivity):
    """Return the readings of the thermometers, while a heater at the left face goes on and off.

    Each step of the heat equation is implicit. The right face is kept at 0 degrees.
    """
    coupling = conductivity * TIME_STEP * CELLS**2
    temperature, readings = np.zeros(CELLS), np.zeros((STEPS, len(SENSORS)))
    for step in range(STEPS):
        if step % 250 < 125:
            temperature[0] += coupling[0]  # The heater holds the left face at 1 degree.
        solve_tridiagonal(-coupling[:-1], 1 + coupling[:-1] + coupling[1:], -coupling[1:], temperature)
        readings[step] = temperature[SENSORS]
    return readings


def misfit(log_conductivity, measured):
    """Return the squared error in units of the noise, plus a penalty that keeps the profile smooth."""
    errors = (simulate(np.exp(log_conductivity)) - measured) / NOISE
    return np.mean(errors**2) + 0.1 * np.sum(np.diff(log_conductivity) ** 2)


def main(iterations):
    truth = 1 - 0.7 * np.exp(-(((DEPTH - 0.4) / 0.12) ** 2))  # The wall has a layer of insulation.
    measured = wg.jit(simulate)(truth) + NOISE * np.random.default_rng(0).standard_normal((STEPS, len(SENSORS)))

    log_conductivity = wg.Variable(np.zeros(CELLS + 1))
    loss = wg.jit(misfit)
    optimizer = wg.optim.LBFGS([log_conductivity], max_iter=iterations)
    start = time.perf_counter()
    optimizer.minimize(lambda: loss(log_conductivity, measured))
    print(f"fitted {CELLS + 1} coefficients in {time.perf_counter() - start:.1f} s, compiling included")
    fitted = np.exp(log_conductivity.detach())

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(DEPTH, truth, color="silver", linewidth=5, label="true")
    axes.plot(DEPTH, fitted, label="fitted")
    axes.plot((SENSORS + 0.5) / CELLS, np.zeros(len(SENSORS)), "k^", label="thermometers")
    axes.set(xlabel="depth", ylabel="conductivity")
    axes.legend()
    figure.savefig("conductivity.png")
    print("saved conductivity.png")
    print(f"mean relative error {np.mean(abs(fitted / truth - 1)):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=100, help="the number of iterations of L-BFGS")
    main(parser.parse_args().iterations)
