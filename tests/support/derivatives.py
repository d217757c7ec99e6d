"""Other ways to compute a derivative, for comparison with `grad`."""

import numpy as np

import wengert as wg


def numerical_gradient(f, x, step=1e-6):
    """Return the gradient of the scalar function `f` at the float64 array `x`, by central differences."""
    x = np.asarray(x)
    basis = np.eye(x.size).reshape(x.size, *x.shape) * step
    return np.reshape([(float(f(x + e)) - float(f(x - e))) / (2 * step) for e in basis], x.shape)


def grad_by_tape(f):
    """Return a function like `wg.grad(f)` that uses a `GradientTape`."""

    def derivative(x):
        with wg.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x)

    return derivative
