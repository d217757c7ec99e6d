"""`check_grads`, which compares derivatives with finite differences.

For each argument, the function is differentiated numerically along a random direction. Forward mode must give the same
directional derivative. Reverse mode is checked through the identity `vjp(cotangent) . direction == cotangent .
jvp(direction)`, with a random cotangent. A higher order is checked by treating the jvp and the vjp as new functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from wengert.core import tree
from wengert.core.dtypes import accumulation_dtype, float_info, is_inexact
from wengert.core.op import NoDerivativeError
from wengert.core.shapes import as_int
from wengert.core.values import Level
from wengert.debug.hook_scope import check_outside_transforms
from wengert.tensors import functionalization
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.operands import is_array
from wengert.tensors.reading import concrete_array
from wengert.tensors.scalar_arguments import check_real
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.calling import FlatTree
from wengert.transforms.forward import jvp
from wengert.transforms.reverse import vjp
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary

NumpyArrays = list[np.ndarray]
TensorListFunction = Callable[[list[Tensor]], Sequence[Tensor]]

_STEP_SIZES = [10.0**-n for n in range(1, 10)]
# A step near 1e-5 suits most functions in float64, so the steps are tried from there outward.
_LIKELIEST_STEPS_FIRST = sorted(_STEP_SIZES, key=lambda step: abs(np.log10(step) + 5))
_CONCLUSIVE_ERROR = 3e-3  # A finite difference is trusted if its estimated relative error is below this.
_OUTPUT_ERROR_EPSILONS = 4  # the assumed relative error of the function's outputs, in epsilons of their dtype
_SAFETY_FACTOR = 3  # A derivative may differ from a finite difference by this many times the estimated error.


@api_boundary
def check_grads(f: Callable[..., object], args: Sequence[object], order: int = 1, *, tolerance: float = 1e-6) -> None:
    """Raise `AssertionError` unless the derivatives of `f` at `args` agree with finite differences.

    The derivatives are taken with respect to all floats in `args`, which are converted to float64 first. Forward and
    reverse mode are both checked, as far as the function's rules support them, and so is each combination of the two at
    higher orders. Choose a point away from kinks. No tensor and no random stream is changed.

    Args:
        f: A function that returns a tree with at least one float array.
        args: A tuple of the arguments of `f`, each of which may be a tree.
        order: The highest order of derivatives to check, from 1 to 5.
        tolerance: The relative error that is allowed on top of the estimated error of the finite differences.

    >>> wg.debug.check_grads(wg.tanh, ([0.5, 2.0],), order=2)
    """
    require_callable(f, "check_grads")
    check_outside_transforms("check_grads")
    if not isinstance(args, tuple | list):
        raise TypeError("check_grads: args must be a tuple with an entry for each argument, such as (x,)")
    if as_int(order, "check_grads", "order") not in range(1, 6):
        raise ValueError(f"check_grads: order must lie from 1 to 5, not {order}")
    leaves, structure = tree.flatten(tuple(args))
    is_constant = structure.constants()
    arrays = {n: _to_numpy(x) for n, x in enumerate(leaves) if is_array(x) and not is_constant[n]}
    float_leaves = {n: x.astype(accumulation_dtype(x.dtype)) for n, x in arrays.items() if is_inexact(x.dtype)}

    def flat_f(primals: list[Tensor]) -> list[Tensor]:
        new_leaves = list(leaves)
        for n, primal in zip(float_leaves, primals, strict=True):
            new_leaves[n] = primal.clone()  # `f` may write to its arguments.
        result = f(*tree.unflatten(structure, new_leaves))
        outputs = [y for y in FlatTree(result, "check_grads", "the result").cells if is_inexact(y.dtype)]
        if not (outputs and float_leaves):
            raise TypeError(f"check_grads: there is no float among the {'results' if float_leaves else 'arguments'}")
        return outputs

    names = [f"args{structure.paths()[n]}" for n in float_leaves]
    checker = _DerivativeChecker(
        list(float_leaves.values()), names, check_real(tolerance, "check_grads", "tolerance", 0)
    )
    with np.errstate(all="ignore"):
        checker.check(flat_f, order)


def _to_numpy(x: object) -> np.ndarray:
    return x.numpy() if isinstance(x, Tensor) else np.asarray(x)


def _evaluate(f: TensorListFunction, primals: NumpyArrays) -> NumpyArrays:
    """Call `f` in a frame whose writes are discarded, so that each call sees the same state and random draws."""
    frame = Frame(thread_state.frame, Level("check_grads"), thread_state.frame.mode._replace(recording=True))
    with functionalization.enter_transform(frame):
        outputs = f([as_tensor(x, "check_grads") for x in primals])
        return [concrete_array(frame.read(y)) for y in outputs]


def _jvp_of(f: TensorListFunction, tangents: NumpyArrays, primals: list[Tensor]) -> Sequence[Tensor]:
    output_tangents: list[Tensor] = jvp(f, (primals,), (tangents,))[1]
    return output_tangents


def _vjp_of(f: TensorListFunction, cotangents: NumpyArrays, primals: list[Tensor]) -> Sequence[Tensor]:
    backward = vjp(f, primals)[1]
    gradients: list[Tensor] = backward(cotangents)[0]
    return gradients


def _as_vector(arrays: NumpyArrays) -> np.ndarray:
    """Concatenate the arrays into one float64 vector, in which a complex number takes two entries."""
    return np.concat([np.ravel(x.astype(accumulation_dtype(x.dtype))).view(float) for x in arrays])


def _max_abs(x: np.ndarray) -> float:
    """Return the largest magnitude in `x`, where NaN counts as infinite."""
    return float(np.where(np.isnan(x), np.inf, abs(x)).max(initial=0))


class _DerivativeComparison(NamedTuple):
    """The outcome of comparing a derivative with a finite difference.

    It is conclusive if the two agree closely, or if the finite difference is accurate enough to be trusted.
    """

    agrees: bool
    is_conclusive: bool
    analytic: np.ndarray
    numeric: np.ndarray


class _FiniteDifferences:
    """The central differences of a function along one direction, for each of the step sizes."""

    def __init__(
        self, f: TensorListFunction, primals: NumpyArrays, direction: NumpyArrays, outputs: NumpyArrays
    ) -> None:
        self.f = f
        self.primals = primals
        self.direction = direction
        values = _as_vector(outputs)
        self.is_finite = np.isfinite(values)  # An output such as a logit of -inf has no derivative to check.
        epsilon = max(float(float_info(y.dtype).eps) for y in outputs)
        self.output_rounding_error = _OUTPUT_ERROR_EPSILONS * epsilon * np.where(self.is_finite, abs(values), 0)
        self.difference = cache(self._difference)

    def _outputs_at(self, offset: float) -> np.ndarray:
        shifted = [x + offset * tangent for x, tangent in zip(self.primals, self.direction, strict=True)]
        return _as_vector(_evaluate(self.f, shifted))

    def _difference(self, step: float) -> np.ndarray:
        return np.where(self.is_finite, self._outputs_at(step) - self._outputs_at(-step), 0) / (2 * step)

    def _estimate(self, step: float, cotangent: np.ndarray | None) -> tuple[np.ndarray, float]:
        """Return the numeric derivative, and the magnitude that its errors are measured against."""
        difference = self.difference(step)
        if cotangent is None:
            return difference, _max_abs(difference)
        terms = difference * cotangent
        return terms.sum(keepdims=True), np.linalg.norm(terms).item()

    def _rounding_error(self, step: float, cotangent: np.ndarray | None) -> float:
        if cotangent is None:
            return _max_abs(self.output_rounding_error / step)
        return float((self.output_rounding_error * abs(cotangent) / step).sum())

    def compare(self, analytic: np.ndarray, cotangent: np.ndarray | None, tolerance: float) -> _DerivativeComparison:
        """Compare `analytic`, which is the jvp along the direction, or that jvp's dot product with `cotangent`."""
        for step in _LIKELIEST_STEPS_FIRST:
            numeric, scale = self._estimate(step, cotangent)
            if _max_abs(analytic - numeric) <= tolerance * scale < np.inf:
                return _DerivativeComparison(True, True, analytic, numeric)

        # No step agrees closely, so allow for the error of the differences. A step's truncation error is estimated by
        # the distance to the next smaller step's result.
        errors = []
        comparisons = []
        for step, smaller_step in pairwise(_STEP_SIZES):
            numeric, scale = self._estimate(step, cotangent)
            finer_numeric, _ = self._estimate(smaller_step, cotangent)
            error = _max_abs(numeric - finer_numeric) + self._rounding_error(step, cotangent)
            agrees = _max_abs(analytic - numeric) <= _SAFETY_FACTOR * error + tolerance * scale < np.inf
            errors.append(error)
            comparisons.append(_DerivativeComparison(agrees, error < _CONCLUSIVE_ERROR * scale, analytic, numeric))
        # The error falls with the step until rounding takes over. Use the first conclusive step at which the
        # error stops falling.
        for comparison, (error, next_error) in zip(comparisons, pairwise([*errors, np.inf]), strict=True):
            if comparison.is_conclusive and error <= next_error:
                return comparison
        return comparisons[errors.index(min(errors))]


class _DerivativeChecker:
    """Checks the derivatives of functions at one point. `names` has a name for each primal, for error messages."""

    def __init__(self, primals: NumpyArrays, names: list[str], tolerance: float) -> None:
        self.primals = primals
        self.names = names
        self.tolerance = tolerance
        self.rng = np.random.default_rng(0)

    def _random_like(self, x: np.ndarray) -> np.ndarray:
        real_part, imaginary_part = self.rng.standard_normal((2, *x.shape))
        return np.asarray(real_part + 1j * imaginary_part if x.dtype.kind == "c" else real_part).astype(x.dtype)

    def _directions(self, index: int) -> Iterator[NumpyArrays]:
        """Yield one random direction of primal `index`, scaled by `max(abs(x), 1)`, by `abs(x)` and by 1.

        A later scaling is used only if the comparisons with the earlier scalings are not conclusive.
        """
        x = self.primals[index]
        tangent = self._random_like(x)
        for scale in (np.maximum(abs(x), 1), np.where(x == 0, 1, abs(x)), 1):
            yield [np.asarray(tangent * scale) if n == index else np.zeros_like(y) for n, y in enumerate(self.primals)]

    def check(self, f: TensorListFunction, order: int, inner_modes: str = "") -> None:
        """Check each mode that `f` supports, and then the higher orders.

        If `f` is itself a derivative, `inner_modes` names the modes that produced `f`, as in " over reverse".
        """
        outputs = _evaluate(f, self.primals)
        cotangents = [np.where(np.isfinite(y), self._random_like(y), 0) for y in outputs]
        tangents = [self._random_like(x) for x in self.primals]
        derivatives = {"forward": partial(_jvp_of, f, tangents), "reverse": partial(_vjp_of, f, cotangents)}
        results: dict[str, NumpyArrays] = {}  # for the modes that `f` supports
        for mode, derivative in derivatives.items():
            try:
                results[mode] = _evaluate(derivative, self.primals)
            except NoDerivativeError:
                if mode == "reverse" and not results:
                    raise

        def compare(mode: str, index: int, differences: _FiniteDifferences) -> _DerivativeComparison:
            if mode == "forward":
                output_tangents = _evaluate(partial(_jvp_of, f, differences.direction), self.primals)
                analytic = np.where(differences.is_finite, _as_vector(output_tangents), 0)
                return differences.compare(analytic, None, self.tolerance)
            product = _as_vector([results[mode][index]]) @ _as_vector([differences.direction[index]])
            return differences.compare(np.array([product]), _as_vector(cotangents), self.tolerance)

        for index, name in enumerate(self.names):
            attempts = [_FiniteDifferences(f, self.primals, x, outputs) for x in self._directions(index)]
            for mode in results:
                comparison = _first_conclusive(map(partial(compare, mode, index), attempts))
                if not comparison.agrees:
                    raise _mismatch_error(comparison, mode + inner_modes, name)
        if order > 1:
            for mode in results:
                self.check(derivatives[mode], order - 1, f" over {mode}{inner_modes}")


def _first_conclusive(comparisons: Iterator[_DerivativeComparison]) -> _DerivativeComparison:
    """Return the first conclusive comparison, or the very first if none is conclusive."""
    first = next(comparisons)
    return first if first.is_conclusive else next((x for x in comparisons if x.is_conclusive), first)


def _mismatch_error(comparison: _DerivativeComparison, mode: str, name: str) -> AssertionError:
    worst = np.argmax(abs(comparison.analytic - comparison.numeric))
    return AssertionError(
        f"check_grads: {mode} mode gives {comparison.analytic[worst]:.7g} where finite differences give "
        f"{comparison.numeric[worst]:.7g}, along a random direction of {name}"
    )
