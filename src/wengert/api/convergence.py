"""Whether a solver has found a root. The tests measure the unknowns, so the scale of the equations does not matter."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from wengert.api import elementwise as ew
from wengert.core.dtypes import DType, float64, limits
from wengert.ops.gathering import refuse
from wengert.ops.probes import probe
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor, wrap

_RELATIVE, _ABSOLUTE = 1.5e-3, 1.5e-5  # looser than any ordinary tolerance of a solver
_ROUNDINGS = 8  # epsilons by which the best possible solution may be off
_PROBES = 4
_MESSAGE = (
    "root: the solver has not converged, so its result is no root of f; give the solver more iterations, a tighter "
    "tolerance or a better x0"
)


class Accuracy(NamedTuple):
    """For the stricter test that a derivative makes: an ill-conditioned system hides an error from the residual."""

    residual: Tensor  # with 0 wherever rounding explains it
    tolerance: Tensor  # for the error in the unknowns

    def require(self, error: Tensor) -> None:
        _refuse(abs(error.detach()) > self.tolerance)


def checked(f: Callable[[Tensor, list[Tensor]], Tensor], x: Tensor, floats: list[Tensor], dtype: DType) -> Accuracy:
    """Raises if an equation is off by more than moving `x` within the tolerance, or rounding to `dtype`, would explain.

    Differences stand in for derivatives, so `f` may have kinks, and the test needs no linear solve.
    """
    rounding, residual = _ROUNDINGS * float(limits(dtype).eps), f(x, floats)
    relative, size = max(_RELATIVE, rounding), abs(x.astype(float64))
    radius = relative * (size + 1e-3 * size.max()) + _ABSOLUTE
    moves = wrap(probe((_PROBES, x.size), float64, to_value(x, "root"))) * radius

    def change(moved: Tensor, floats: list[Tensor]) -> Tensor:
        return f(moved.astype(x.dtype), floats) - residual

    changes = [change(x + move, floats) for move in moves]
    reach = reduce(ew.maximum, map(_magnitude, changes))
    # Large terms that cancel leave their rounding errors. Unequal factors keep the changes from cancelling too.
    noise = change(x, [y * (1 - (1 + n % 3) * float(limits(y.dtype).eps)) for n, y in enumerate(floats)])
    is_rounding = abs(residual) <= ew.maximum(_magnitude(noise), reach * (rounding / relative))
    # The terms of an equation may cancel in every probe, and the more equations there are, the likelier that is.
    is_far = (reach >= 0) & (abs(residual) > reach * x.size ** (1 / _PROBES)) & ~is_rounding
    _refuse(is_far | (~ew.isfinite(residual) & ew.isfinite(x).all()))
    # If the unknowns are tiny and `f` bends at their scale, the absolute tolerance is too loose for a derivative.
    is_straight = (abs(changes[0] + 2 * change(x - moves[0] / 2, floats)) <= reach / 25).all()
    is_loose = ~is_straight & (relative * size.max() < _ABSOLUTE)
    tolerance = 2 * (relative * size.max() + ew.where(is_loose, 0, _ABSOLUTE))
    return Accuracy(ew.where(is_rounding & ~is_loose, 0, residual), tolerance)


def _magnitude(change: Tensor) -> Tensor:
    """Negative where a probe has left the domain of `f`."""
    return ew.where(ew.isnan(change), -1, abs(change))


def _refuse(is_wrong: Tensor) -> None:
    refuse(to_value(is_wrong.any(), "root"), RuntimeError, _MESSAGE)
