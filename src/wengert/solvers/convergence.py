"""Checks whether a solver has found a root.

The residual `f(x)` is compared with how much `f` changes when `x` moves by a small tolerance, so the test does not
depend on the scale of the equations. It uses finite differences in a few pseudo-random directions (probes) instead of
derivatives, so `f` may have kinks and no linear solve is needed.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from wengert.arrays import elementwise as ew
from wengert.core.dtypes import DType, float64, float_info
from wengert.ops.gathering import raise_if_any
from wengert.ops.probes import probe
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor, wrap

# The tolerances for the unknowns, which are looser than any that a solver would ordinarily use.
_RTOL = 1.5e-3
_ATOL = 1.5e-5
_RELATIVE_FLOOR = 1e-3  # For its tolerance, each unknown's magnitude is raised by this fraction of the largest.
# Where `f` is far from linear, as at a double root, a solution with this relative error is still accepted, but cannot
# be differentiated.
_NONLINEAR_RTOL = 2e-4
_MAX_DERIVATIVE_CHANGE = 5e-3  # the fraction by which one more Newton step may change the derivative of `f`
_ROUNDING_EPSILONS = 8  # the relative error, in epsilons, that even the best possible solution may have
_PROBE_COUNT = 4
NOISE_SAMPLES = 3  # how many times `f` is evaluated with injected rounding errors
_NOT_CONVERGED = (
    "root: the solver has not converged, so its result is no root of f; give the solver more iterations, a tighter "
    "tolerance or a better x0"
)


class Accuracy(NamedTuple):
    """The data for the stricter convergence test that runs when a solution is differentiated.

    In an ill-conditioned system a small residual can hide a large error in the unknowns. The derivative rules solve
    linear systems anyway, so they can estimate that error.

    Attributes:
        residual: `f(x)`, with 0 for each element that is small enough to be rounding error.
        tolerance: The largest acceptable error in the unknowns. It is 0 if correcting the error would noticeably
            change the Jacobian.
    """

    residual: Tensor
    tolerance: Tensor

    def check_error(self, error: Tensor) -> None:
        """Raise if the estimated `error` of the unknowns exceeds the tolerance."""
        _raise_if_any(abs(error.detach()) > self.tolerance)


def check_converged(f: Callable[[Tensor], Tensor], x: Tensor, noisy: Sequence[Tensor], dtype: DType) -> Accuracy:
    """Raise if an element of `f(x)` is too large to be explained by rounding, or by an error in `x` within tolerance.

    Args:
        f: Maps the flat vector of unknowns to the flat vector of residuals.
        x: The solver's result.
        noisy: Values of `f(x)` that were computed with injected rounding errors.
        dtype: The least precise dtype among the unknowns and the residuals.
    """
    residual = f(x)
    rounding = _ROUNDING_EPSILONS * float(float_info(dtype).eps)
    rtol = max(_RTOL, rounding)
    abs_x = abs(x.astype(float64))
    radius = rtol * (abs_x + _RELATIVE_FLOOR * abs_x.max()) + _ATOL  # the tolerance for each unknown
    # `probe` returns fixed pseudo-random numbers of either sign, with magnitudes from 1 to 2.
    probes = wrap(probe((_PROBE_COUNT, x.size), float64, to_value(x, "root"))) * radius

    def change_of_f(step: Tensor) -> Tensor:
        return f((x + step).astype(x.dtype)).astype(float64) - residual

    # How much each equation changes when `x` moves by its tolerance, or -1 if every probe leaves the domain of `f`.
    sensitivity = _max_magnitude([change_of_f(step) for step in probes])
    noise = _max_magnitude([y - residual for y in noisy])
    error = abs(residual.astype(float64))
    error = ew.where(error <= noise, 0, error)
    # The terms of an equation may happen to cancel in every probe. That is likelier among many equations, so the
    # allowed error grows with their number.
    is_far = (sensitivity >= 0) & (error > sensitivity * x.size ** (1 / _PROBE_COUNT))
    distance = ew.where(sensitivity > 0, error / sensitivity, 0).max()  # to the root, as a multiple of `radius`
    # The steps are the geometric mean of that distance and the radius: long enough for the changes of `f` to exceed the
    # noise, and short enough to measure the curvature near `x`.
    is_nonlinear = _is_nonlinear(change_of_f, probes[:2] * ew.sqrt(distance), error, noise)
    is_close = distance * radius.max() <= _NONLINEAR_RTOL * abs_x.max() + _ATOL
    is_undefined = ~ew.isfinite(residual) & ew.isfinite(x).all()
    _raise_if_any(is_far | (is_nonlinear & ~is_close) | is_undefined)
    # The few samples may underestimate the noise, so a residual that rounding `x` would explain also counts as zero.
    is_rounding = (error == 0) | (~is_nonlinear & (error <= sensitivity * (rounding / rtol)))
    tolerance = ew.where(is_nonlinear, 0, 2 * (rtol * abs_x.max() + _ATOL))
    return Accuracy(ew.where(is_rounding, 0, residual), tolerance)


def _is_nonlinear(change_of_f: Callable[[Tensor], Tensor], steps: Tensor, error: Tensor, noise: Tensor) -> Tensor:
    """Return whether one more Newton step would noticeably change the derivative of any equation.

    The relative change is `f'' f / f'**2`. The smallest one-sided second difference stands for `f''`, so that a nearby
    kink, which shows on one side only, does not count as curvature.
    """
    changes = [(change_of_f(step), change_of_f(2 * step)) for step in (*steps, *-steps)]
    first_difference = _max_magnitude([near for near, _ in changes])
    curvature = reduce(ew.minimum, [_magnitude(far - 2 * near) for near, far in changes]) - 2 * abs(noise)
    derivative_change = curvature / first_difference * (error / first_difference)
    limit: float = _MAX_DERIVATIVE_CHANGE * error.size**0.5
    return ((first_difference > 0) & (derivative_change > limit)).any()


def _max_magnitude(changes: Sequence[Tensor]) -> Tensor:
    return reduce(ew.maximum, map(_magnitude, changes))


def _magnitude(change: Tensor) -> Tensor:
    """Return `abs(change)`, or -1 where it is NaN because a probe has left the domain of `f`."""
    return ew.where(ew.isnan(change), -1, abs(change))


def _raise_if_any(is_wrong: Tensor) -> None:
    raise_if_any(to_value(is_wrong.any(), "root"), RuntimeError, _NOT_CONVERGED)
