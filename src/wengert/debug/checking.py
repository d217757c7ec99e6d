"""Comparing derivatives with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from wengert.api.calling import Leaves, require_callable
from wengert.api.forward import jvp
from wengert.api.reverse import vjp
from wengert.core import tree
from wengert.core.dtypes import is_inexact, limits, widest
from wengert.core.lines import transform
from wengert.core.op import NoDerivativeError
from wengert.core.shapes import as_int
from wengert.core.values import Level
from wengert.debug.scopes import require_top_level
from wengert.tensors import boundary
from wengert.tensors.frames import Frame, here
from wengert.tensors.operands import is_array
from wengert.tensors.reading import concrete
from wengert.tensors.tensor import Tensor, as_tensor

Arrays = list[np.ndarray]
Function = Callable[[list[Tensor]], Sequence[Tensor]]


def _tensors(arrays: Arrays) -> list[Tensor]:
    return [as_tensor(x, "check_grads") for x in arrays]


def _values(f: Function, point: Arrays) -> Arrays:
    """Nothing that `f` writes is committed, so each run sees the same state and draws the same numbers."""
    frame = Frame(here.frame, Level("check_grads"), here.frame.mode._replace(recording=True))
    with boundary.entered(frame):
        return [concrete(frame.read(y)) for y in f(_tensors(point))]


def _pushed(f: Function, tangents: Arrays, xs: list[Tensor]) -> Sequence[Tensor]:
    slopes: list[Tensor] = jvp(f, (xs,), (tangents,))[1]
    return slopes


def _pulled(f: Function, seeds: Arrays, xs: list[Tensor]) -> Sequence[Tensor]:
    gradients: list[Tensor] = vjp(f, xs)[1](seeds)[0]
    return gradients


def _inner(xs: Arrays, ys: Arrays) -> float:
    return sum(float(np.vdot(x.astype(widest(x.dtype)), y).real) for x, y in zip(xs, ys, strict=True))


class Checker:
    def __init__(self, point: Arrays, names: list[str], tolerance: float | None) -> None:
        self.point, self.names, self.tolerance = point, names, tolerance
        self.random = np.random.default_rng(0)
        self.epsilon = float(np.finfo(float).eps)

    def _like(self, x: np.ndarray) -> np.ndarray:
        real, imaginary = self.random.standard_normal((2, *x.shape))
        return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real).astype(x.dtype)

    def _differences(self, f: Function, direction: Arrays, step: float) -> tuple[Arrays, Arrays]:
        """The slopes of the results, and for each element a bound on their error."""

        def at(h: float) -> Arrays:
            return _values(f, [x + h * t for x, t in zip(self.point, direction, strict=True)])

        slopes, errors = [], []
        for samples in zip(at(-2 * step), at(-step), at(step), at(2 * step), strict=True):
            a, b, c, d = (y.astype(widest(y.dtype)) for y in samples)
            slopes.append((c - b) / (2 * step))
            rounding = 8 * self.epsilon * np.maximum(abs(b), abs(c)) / step
            errors.append(2 * abs((d - a) / (4 * step) - slopes[-1]) + rounding)
        return slopes, errors

    def _compare(self, mode: str, name: str, found: np.ndarray, expected: np.ndarray, error: np.ndarray) -> None:
        tolerance = 100 * self.epsilon**0.5 if self.tolerance is None else self.tolerance
        is_right = abs(found - expected) <= error + min(tolerance, 0.1) * abs(expected).max(initial=0)
        if not is_right.all():
            worst = np.argmax(np.where(is_right, -1, np.nan_to_num(abs(found - expected), nan=np.inf)))
            raise AssertionError(
                f"check_grads: {mode} mode gives {found.flat[worst]:.7g} where finite differences give "
                f"{expected.flat[worst]:.7g}, along a random direction of {name}"
            )

    def check(self, f: Function, order: int, beneath: str = "") -> None:
        """Every mode that `f` has, and in it the higher orders. `beneath` names the modes that `f` is made of."""
        results = _values(f, self.point)
        self.epsilon = max([self.epsilon, *[float(limits(y.dtype).eps) for y in results]])
        seeds, tangents = list(map(self._like, results)), list(map(self._like, self.point))
        modes = {"forward": partial(_pushed, f, tangents), "reverse": partial(_pulled, f, seeds)}
        derived: dict[str, Arrays] = {}
        for mode, derivative in modes.items():
            try:
                derived[mode] = _values(derivative, self.point)
            except NoDerivativeError:
                if mode == "reverse" and not derived:
                    raise
        for n, name in enumerate(self.names):
            direction = [t if k == n else np.zeros_like(t) for k, t in enumerate(tangents)]
            # The step is in proportion to a large argument, which would absorb it, and to a small one.
            step = self.epsilon ** (1 / 3) / 4 * (float(abs(self.point[n]).mean()) if self.point[n].any() else 1)
            slopes, errors = self._differences(f, direction, step)
            if "forward" in derived:
                for triple in zip(_values(partial(_pushed, f, direction), self.point), slopes, errors, strict=True):
                    self._compare(f"forward{beneath}", name, *map(np.asarray, triple))
            if "reverse" in derived:
                spread = _inner([abs(g) for g in seeds], errors) + self.epsilon**0.5 * _inner(
                    [abs(g) for g in seeds], [abs(slope) for slope in slopes]
                )
                found, expected = _inner(derived["reverse"], direction), _inner(seeds, slopes)
                self._compare(f"reverse{beneath}", name, np.array(found), np.array(expected), np.array(spread))
        for mode in derived if order > 1 else ():
            self.check(modes[mode], order - 1, f" over {mode}{beneath}")


@transform
def check_grads(
    f: Callable[..., object], args: Sequence[object], order: int = 1, *, tolerance: float | None = None
) -> None:
    """Raise `AssertionError` unless the derivatives of `f` at `args`, up to `order`, agree with finite differences.

    It checks each mode that the function's rules support, and at higher orders each mixture of them, by the floats
    among `args`, which it makes float64. Choose a point away from kinks. No tensor and no random stream is changed.

    Args:
        f: A function that returns a tree with floats in it.
        args: A tuple of its arguments, which are trees.
        order: The highest order.
        tolerance: Relative, beyond the estimated error of the differences. By default 1.5e-6 for float64 results.

    >>> wg.debug.check_grads(wg.tanh, ([0.5, 2.0],), order=2)
    """
    require_callable(f, "check_grads")
    require_top_level("check_grads")
    if not isinstance(args, tuple | list):
        raise TypeError("check_grads: args must be a tuple with an entry for each argument, such as (x,)")
    if as_int(order, "check_grads", "order") < 1:
        raise ValueError(f"check_grads: order must be at least 1, not {order}")
    leaves, structure = tree.flatten(tuple(args))
    constants = structure.constants()
    given = {n: np.asarray(x) for n, x in enumerate(leaves) if is_array(x) and not constants[n]}
    point = {n: x.astype(widest(x.dtype)) for n, x in given.items() if is_inexact(x.dtype)}

    def on_floats(xs: list[Tensor]) -> list[Tensor]:
        moved = dict(zip(point, xs, strict=True))
        result = f(*tree.unflatten(structure, [moved[n].clone() if n in moved else x for n, x in enumerate(leaves)]))
        floats = [y for y in Leaves(result, "check_grads", "the result").cells if is_inexact(y.dtype)]
        if not (floats and point):
            raise TypeError(f"check_grads: there is no float among the {'results' if point else 'arguments'}")
        return floats

    names = [f"args{structure.paths()[n]}" for n in point]
    with np.errstate(all="ignore"):
        Checker(list(point.values()), names, tolerance).check(on_floats, order)
