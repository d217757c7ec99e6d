"""Whether a solver has found a root. The tests measure the unknowns, so the scale of the equations does not matter."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from wengert.arrays import elementwise as ew
from wengert.core.dtypes import DType, float64, float_info
from wengert.ops.gathering import refuse
from wengert.ops.probes import probe
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor, wrap

_RELATIVE, _ABSOLUTE = 1.5e-3, 1.5e-5  # looser than any ordinary tolerance of a solver
_CLOSE = 2e-4  # a relative error that passes where f is not linear, as at a double root, if no derivative is taken
_BEND = 5e-3  # the share by which a Newton correction may change the slope of f
_ROUNDINGS = 8  # epsilons by which the best possible solution may be off
_PROBES = 4
SAMPLES = 3  # of the rounding noise
_MESSAGE = (
    "root: the solver has not converged, so its result is no root of f; give the solver more iterations, a tighter "
    "tolerance or a better x0"
)


class Accuracy(NamedTuple):
    """For the stricter test that a derivative makes: an ill-conditioned system hides an error from the residual."""

    residual: Tensor  # with 0 wherever rounding explains it
    tolerance: Tensor  # for the error in the unknowns; 0 if correcting that error would change the Jacobian

    def require(self, error: Tensor) -> None:
        _refuse(abs(error.detach()) > self.tolerance)


def checked(f: Callable[[Tensor], Tensor], x: Tensor, noisy: Sequence[Tensor], dtype: DType) -> Accuracy:
    """Raises if an equation is off by more than moving `x` within the tolerance, or rounding to `dtype`, would explain.

    `noisy` are values of `f(x)` with other rounding errors. Differences stand in for derivatives, so `f` may have
    kinks, and the test needs no linear solve.
    """
    rounding, residual = _ROUNDINGS * float(float_info(dtype).eps), f(x)
    relative, size = max(_RELATIVE, rounding), abs(x.astype(float64))
    radius = relative * (size + 1e-3 * size.max()) + _ABSOLUTE
    moves = wrap(probe((_PROBES, x.size), float64, to_value(x, "root"))) * radius

    def change(move: Tensor) -> Tensor:
        return f((x + move).astype(x.dtype)).astype(float64) - residual

    reach, noise = _greatest([change(move) for move in moves]), _greatest([y - residual for y in noisy])
    error = abs(residual.astype(float64))
    error = ew.where(error <= noise, 0, error)
    # The terms of an equation may cancel in every probe, and the more equations there are, the likelier that is.
    is_far = (reach >= 0) & (error > reach * x.size ** (1 / _PROBES))
    distance = ew.where(reach > 0, error / reach, 0).max()  # to the root, in radii
    # A step between that distance and the radius is long enough to rise above the noise, and short enough to be local.
    is_bent = _is_bent(change, moves[:2] * ew.sqrt(distance), error, noise)
    is_close = distance * radius.max() <= _CLOSE * size.max() + _ABSOLUTE
    _refuse(is_far | (is_bent & ~is_close) | (~ew.isfinite(residual) & ew.isfinite(x).all()))
    is_rounding = (error == 0) | (~is_bent & (error <= reach * (rounding / relative)))  # noise is only sampled
    return Accuracy(ew.where(is_rounding, 0, residual), ew.where(is_bent, 0, 2 * (relative * size.max() + _ABSOLUTE)))


def _is_bent(change: Callable[[Tensor], Tensor], moves: Tensor, error: Tensor, noise: Tensor) -> Tensor:
    """Whether a Newton correction would change the slope of an equation: it does so by the share `f'' f / f'**2`.

    The least of the one-sided second differences counts, since a kink nearby shows on one side only.
    """
    steps = [(change(move), change(2 * move)) for move in (*moves, *-moves)]
    slope = _greatest([near for near, _ in steps])
    bend = reduce(ew.minimum, [_magnitude(far - 2 * near) for near, far in steps]) - 2 * abs(noise)
    return ((slope > 0) & (bend / slope * (error / slope) > _BEND * math.sqrt(error.size))).any()


def _greatest(changes: Sequence[Tensor]) -> Tensor:
    return reduce(ew.maximum, map(_magnitude, changes))


def _magnitude(change: Tensor) -> Tensor:
    """Negative where a probe has left the domain of `f`."""
    return ew.where(ew.isnan(change), -1, abs(change))


def _refuse(is_wrong: Tensor) -> None:
    refuse(to_value(is_wrong.any(), "root"), RuntimeError, _MESSAGE)
