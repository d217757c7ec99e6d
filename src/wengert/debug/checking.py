"""Comparing derivatives with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from wengert.core import tree
from wengert.core.dtypes import accumulation_dtype, float_info, is_inexact
from wengert.core.op import NoDerivativeError
from wengert.core.shapes import as_int
from wengert.core.values import Level
from wengert.debug.scopes import require_top_level
from wengert.tensors import functionalization
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.operands import is_array
from wengert.tensors.reading import concrete
from wengert.tensors.scalar_arguments import real
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.calling import Leaves
from wengert.transforms.forward import jvp
from wengert.transforms.reverse import vjp
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary

Arrays = list[np.ndarray]
Function = Callable[[list[Tensor]], Sequence[Tensor]]
_STEPS = [10.0**-n for n in range(1, 10)]
_SURE = 3e-3  # the relative error up to which differences decide


def _tensors(arrays: Arrays) -> list[Tensor]:
    return [as_tensor(x, "check_grads") for x in arrays]


def _plain(x: object) -> np.ndarray:
    return x.numpy() if isinstance(x, Tensor) else np.asarray(x)


def _values(f: Function, point: Arrays) -> Arrays:
    """Nothing that `f` writes is committed, so each run sees the same state and draws the same numbers."""
    frame = Frame(thread_state.frame, Level("check_grads"), thread_state.frame.mode._replace(recording=True))
    with functionalization.entered(frame):
        return [concrete(frame.read(y)) for y in f(_tensors(point))]


def _pushed(f: Function, tangents: Arrays, xs: list[Tensor]) -> Sequence[Tensor]:
    slopes: list[Tensor] = jvp(f, (xs,), (tangents,))[1]
    return slopes


def _pulled(f: Function, seeds: Arrays, xs: list[Tensor]) -> Sequence[Tensor]:
    gradients: list[Tensor] = vjp(f, xs)[1](seeds)[0]
    return gradients


def _flat(arrays: Arrays) -> np.ndarray:
    """As real numbers in a row."""
    return np.concat([np.ravel(x.astype(accumulation_dtype(x.dtype))).view(float) for x in arrays])


class Slopes:
    """Central differences of a function along one direction, at steps that shrink tenfold."""

    def __init__(self, f: Function, point: Arrays, direction: Arrays, results: Arrays) -> None:
        self.f, self.point, self.direction = f, point, direction
        self.counts = np.isfinite(values := _flat(results))  # a logit of -inf has no slope
        epsilon = max(float(float_info(y.dtype).eps) for y in results)
        self.rounding = 4 * epsilon * np.where(self.counts, abs(values), 0)
        self.at = cache(self._at)

    def _at(self, step: float) -> np.ndarray:
        points = [[x + h * t for x, t in zip(self.point, self.direction, strict=True)] for h in (step, -step)]
        after, before = (_flat(_values(self.f, point)) for point in points)
        return np.where(self.counts, after - before, 0) / (2 * step)

    def verdict(self, found: np.ndarray, weights: np.ndarray | None, tolerance: float) -> Verdict:
        """`found` is all slopes, or their sum with these `weights`."""

        def seen(step: float) -> tuple[np.ndarray, float]:
            terms = self.at(step) * (1 if weights is None else weights)
            return (
                (terms, _largest(terms))
                if weights is None
                else (terms.sum(keepdims=True), np.linalg.norm(terms).item())
            )

        for expected, size in map(seen, sorted(_STEPS, key=lambda step: abs(np.log10(step) + 5))):
            if _largest(found - expected) <= tolerance * size < np.inf:
                return Verdict(True, True, found, expected)
        # The error of a step shows in its distance from the next. It falls until rounding takes over.
        trials = []
        for step, finer in pairwise(_STEPS):
            (expected, size), rounding = seen(step), self.rounding * (1 if weights is None else abs(weights)) / step
            error = _largest(expected - seen(finer)[0]) + (_largest(rounding) if weights is None else rounding.sum())
            is_right = _largest(found - expected) <= 3 * error + tolerance * size < np.inf
            trials.append((error, Verdict(is_right, error < _SURE * size, found, expected)))
        for (error, verdict), (following, _) in pairwise([*trials, (np.inf, trials[-1][1])]):
            if verdict.is_sure and error <= following:
                return verdict
        return min(trials, key=itemgetter(0))[1]


class Verdict(NamedTuple):
    is_right: bool
    is_sure: bool
    found: np.ndarray
    expected: np.ndarray


def _largest(x: np.ndarray) -> float:
    return float(np.where(np.isnan(x), np.inf, abs(x)).max(initial=0))


class Checker:
    def __init__(self, point: Arrays, names: list[str], tolerance: float) -> None:
        self.point, self.names, self.tolerance = point, names, tolerance
        self.random = np.random.default_rng(0)

    def _like(self, x: np.ndarray) -> np.ndarray:
        real, imaginary = self.random.standard_normal((2, *x.shape))
        return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real).astype(x.dtype)

    def _directions(self, n: int) -> Iterator[Arrays]:
        """For argument `n` alone. The later ones are for a function whose scale the first does not suit."""
        x, t = self.point[n], self._like(self.point[n])
        for scale in (np.maximum(abs(x), 1), np.where(x == 0, 1, abs(x)), 1):
            yield [np.asarray(t * scale) if k == n else np.zeros_like(y) for k, y in enumerate(self.point)]

    def check(self, f: Function, order: int, beneath: str = "") -> None:
        """Every mode that `f` has, and in it the higher orders. `beneath` names the modes that `f` is made of."""
        results = _values(f, self.point)
        seeds = [np.where(np.isfinite(y), self._like(y), 0) for y in results]
        modes = {
            "forward": partial(_pushed, f, list(map(self._like, self.point))),
            "reverse": partial(_pulled, f, seeds),
        }
        derived: dict[str, Arrays] = {}
        for mode, derivative in modes.items():
            try:
                derived[mode] = _values(derivative, self.point)
            except NoDerivativeError:
                if mode == "reverse" and not derived:
                    raise
        for n, name in enumerate(self.names):
            attempts = [Slopes(f, self.point, direction, results) for direction in self._directions(n)]
            for mode in derived:
                verdicts = []
                for slopes in attempts:
                    if mode == "forward":
                        found = np.where(
                            slopes.counts, _flat(_values(partial(_pushed, f, slopes.direction), self.point)), 0
                        )
                    else:
                        found = np.array([_flat([derived[mode][n]]) @ _flat([slopes.direction[n]])])
                    verdicts.append(slopes.verdict(found, None if mode == "forward" else _flat(seeds), self.tolerance))
                    if verdicts[-1].is_sure:
                        break
                _raise_if_wrong(verdicts[-1 if verdicts[-1].is_sure else 0], f"{mode}{beneath}", name)
        for mode in derived if order > 1 else ():
            self.check(modes[mode], order - 1, f" over {mode}{beneath}")


def _raise_if_wrong(verdict: Verdict, mode: str, name: str) -> None:
    if not verdict.is_right:
        worst = np.argmax(abs(verdict.found - verdict.expected))
        raise AssertionError(
            f"check_grads: {mode} mode gives {verdict.found[worst]:.7g} where finite differences give "
            f"{verdict.expected[worst]:.7g}, along a random direction of {name}"
        )


@api_boundary
def check_grads(f: Callable[..., object], args: Sequence[object], order: int = 1, *, tolerance: float = 1e-6) -> None:
    """Raise `AssertionError` unless the derivatives of `f` at `args`, up to `order`, agree with finite differences.

    It checks each mode that the function's rules support, and at higher orders each mixture of them, by the floats
    among `args`, which it makes float64. Choose a point away from kinks. No tensor and no random stream is changed.

    Args:
        f: A function that returns a tree with floats in it.
        args: A tuple of its arguments, which are trees.
        order: The highest order.
        tolerance: Relative, beyond the estimated error of the differences.

    >>> wg.debug.check_grads(wg.tanh, ([0.5, 2.0],), order=2)
    """
    require_callable(f, "check_grads")
    require_top_level("check_grads")
    if not isinstance(args, tuple | list):
        raise TypeError("check_grads: args must be a tuple with an entry for each argument, such as (x,)")
    if as_int(order, "check_grads", "order") not in range(1, 6):
        raise ValueError(f"check_grads: order must lie from 1 to 5, not {order}")
    leaves, structure = tree.flatten(tuple(args))
    constants = structure.constants()
    given = {n: _plain(x) for n, x in enumerate(leaves) if is_array(x) and not constants[n]}
    point = {n: x.astype(accumulation_dtype(x.dtype)) for n, x in given.items() if is_inexact(x.dtype)}

    def on_floats(xs: list[Tensor]) -> list[Tensor]:
        moved = dict(zip(point, xs, strict=True))
        result = f(*tree.unflatten(structure, [moved[n].clone() if n in moved else x for n, x in enumerate(leaves)]))
        floats = [y for y in Leaves(result, "check_grads", "the result").cells if is_inexact(y.dtype)]
        if not (floats and point):
            raise TypeError(f"check_grads: there is no float among the {'results' if point else 'arguments'}")
        return floats

    names = [f"args{structure.paths()[n]}" for n in point]
    with np.errstate(all="ignore"):
        Checker(list(point.values()), names, real(tolerance, "check_grads", "tolerance", 0)).check(on_floats, order)
