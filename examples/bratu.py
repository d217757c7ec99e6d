"""Solve Bratu's problem by Newton's method: laplace(u) + strength * exp(u) = 0 in a square, and u = 0 around it."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.sparse.linalg import spsolve

import wengert as wg


def residual(u, strength):
    """Return the left side of the equation at the inner points of the grid, using the five-point stencil."""
    padded = wg.pad(u, 1)
    spacing = 1 / (len(u) + 1)
    neighbors = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return (neighbors - 4 * u) / spacing**2 + strength * wg.exp(u)


def main(points, strength):
    jacobian = wg.sparse_jacobian(residual)
    u = np.zeros((points, points))
    for step in range(1, 21):
        matrix = jacobian(u, strength)
        change = spsolve(matrix, residual(wg.asarray(u), strength).numpy().ravel())
        u -= change.reshape(u.shape)
        print(f"step {step}: the largest change is {abs(change).max():.1e}")
        if abs(change).max() < 1e-10:
            break
    else:
        raise SystemExit("Newton's method has not converged. Above a strength of 6.81 there is no solution.")

    figure = Figure(figsize=(9, 4), layout="constrained")
    solution, pattern = figure.subplots(1, 2)
    figure.colorbar(solution.imshow(np.pad(u, 1), extent=(0, 1, 0, 1), cmap="inferno"), label="u")
    solution.set(title=f"strength {strength}", xlabel="x", ylabel="y")
    pattern.spy(matrix[: 4 * points, : 4 * points], markersize=0.5)
    pattern.set(title="a corner of the Jacobian")
    figure.savefig("bratu.png")
    print("saved bratu.png")
    print(f"{u.size} unknowns, {matrix.nnz} entries in the Jacobian, highest point {u.max():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=199, help="the number of inner grid points along each side")
    parser.add_argument("--strength", type=float, default=6.0)
    main(**vars(parser.parse_args()))
