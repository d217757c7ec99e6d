"""A quasi-Newton method for smooth losses that are the same on every call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from wengert.arrays.creation import asarray, zeros_like
from wengert.arrays.elementwise import isinf, minimum, where
from wengert.arrays.shaping import concat
from wengert.core.dtypes import float64, int64
from wengert.core.shapes import as_positive_int
from wengert.core.values import ArrayType
from wengert.optim.groups import Group
from wengert.optim.members import as_tree
from wengert.optim.optimizer import Blanks, Optimizer, Update
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.transforms.control import while_loop
from wengert.tree import map as each
from wengert.utils.arguments import require_callable

T = TypeVar("T")
_TRIALS = 25  # of one line search
_DECREASE, _CURVATURE = 1e-4, 0.9  # the Wolfe conditions


class Point(NamedTuple):
    """With all parameters as one float64 vector."""

    x: Tensor
    loss: Tensor
    gradient: Tensor


class Search(NamedTuple):
    trials: Tensor  # that are left
    size: Tensor
    too_short: Tensor
    too_long: Tensor
    best: Point


class Descent(NamedTuple):
    iterations: Tensor  # that are left
    point: Point
    moves: Tensor  # the last ones, the newest first; rows of zeros where there are none yet
    changes: Tensor  # of the gradient, in those moves


def _repeat(step: Callable[[T], T], state: T, left: Callable[[T], Tensor]) -> T:
    """Eagerly Python's own loop, so that the loss may be any Python code."""
    if thread_state.frame.mode.inlining or thread_state.frame.mode.transform:
        return while_loop(lambda x: left(x) > 0, step, state)
    while left(state) > 0:
        state = step(state)
    return state


def _direction(gradient: Tensor, moves: Tensor, changes: Tensor) -> Tensor:
    """The gradient times the inverse Hessian that the history implies, negated."""
    curvatures = (moves * changes).sum(1)
    inverses, q, shares = where(curvatures > 0, 1 / curvatures, 0), -gradient, []
    for n in range(len(moves)):
        shares.append(inverses[n] * (moves[n] @ q))
        q = q - shares[n] * changes[n]
    q = q * where(curvatures[0] > 0, curvatures[0] / (changes[0] @ changes[0]), minimum(1, 1 / abs(gradient).sum()))
    for n in reversed(range(len(moves))):
        q = q + (shares[n] - inverses[n] * (changes[n] @ q)) * moves[n]
    return q


def _line_search(evaluate: Callable[[Tensor], Point], start: Point, direction: Tensor, size: Tensor) -> Point:
    """Doubles and bisects the step until the Wolfe conditions hold. A loss of NaN counts as too long a step."""
    slope = start.gradient @ direction

    def trial(search: Search) -> Search:
        point = evaluate(start.x + search.size * direction)
        descends = point.loss <= start.loss + _DECREASE * search.size * slope
        is_done = descends & (point.gradient @ direction >= _CURVATURE * slope)
        short, long = where(descends, search.size, search.too_short), where(descends, search.too_long, search.size)
        best = each(lambda new, old: where(descends, new, old), point, search.best)
        return Search(
            where(is_done, 0, search.trials - 1), where(isinf(long), 2 * short, (short + long) / 2), short, long, best
        )

    first = Search(asarray(_TRIALS), size, zeros_like(size), asarray(math.inf, float64), start)
    return _repeat(trial, first, lambda search: search.trials).best


class LBFGS(Optimizer):
    """Limited-memory BFGS with a line search. It calls the loss many times, so it works only through `minimize`.

    Args:
        params: As for any optimizer, but one group, of real floats.
        lr: The first step size that each line search tries.
        max_iter: The most iterations in one call of `minimize`.
        history_size: How many moves it remembers, from call to call too.
        tolerance_grad: It stops when no element of the gradient is greater.
        tolerance_change: It stops when neither the loss nor any parameter changes by more.
    """

    def __init__(
        self,
        params: object,
        lr: float = 1.0,
        max_iter: int = 20,
        *,
        history_size: int = 10,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
    ) -> None:
        super().__init__(params, lr=lr, tolerance_grad=tolerance_grad, tolerance_change=tolerance_change)
        if len(self.param_groups) > 1:
            raise ValueError("LBFGS: it moves all parameters along one line, so it takes no groups")
        self.max_iter = as_positive_int(max_iter, "LBFGS", "max_iter")
        self._history_size = as_positive_int(history_size, "LBFGS", "history_size")

    def _blanks(self, group: Group, x: Tensor) -> Blanks:
        return dict.fromkeys(("moves", "changes"), (ArrayType((self._history_size, x.size), float64), 0))

    def _advance(self, updates: list[Update]) -> None:
        raise TypeError("LBFGS: it must evaluate the loss itself; call optimizer.minimize(f)")

    def minimize(self, f: Callable[[], Tensor], var_list: object = None) -> Tensor:
        """Run up to `max_iter` iterations, and return the loss from before them."""
        require_callable(f, "minimize")
        (group,), chosen = self.param_groups, as_tree(var_list)
        loss, updates = self._differentiated(f, chosen)
        variables, slots = [x.tensor for _, x, _ in updates], [self._slots_of(group, x) for _, x, _ in updates]
        if any(x.dtype.kind == "c" for x in variables):
            raise TypeError("LBFGS: complex parameters are not supported; optimise their real and imaginary parts")
        runs = [slice(*run) for run in itertools.pairwise(itertools.accumulate((x.size for x in variables), initial=0))]

        def move_to(x: Tensor) -> None:
            for variable, run in zip(variables, runs, strict=True):
                variable.assign(x[run].reshape(variable.shape))

        def point(loss: Tensor, updates: list[Update]) -> Point:
            found = {x.tensor: g for _, x, g in updates}
            gradient = _joined([found[x] if x in found else zeros_like(x) for x in variables])
            return Point(_joined(variables), loss.astype(float64).sum(), gradient)

        def evaluate(x: Tensor) -> Point:
            move_to(x)
            return point(*self._differentiated(f, chosen))

        start = point(loss, updates)
        history = [concat([slot[name] for slot in slots], 1) for name in ("moves", "changes")]
        iterations = where(abs(start.gradient).max() > group["tolerance_grad"], asarray(self.max_iter, int64), 0)
        last = Descent(iterations, start, *history)
        try:
            last = _repeat(lambda state: self._iterate(evaluate, state), last, lambda state: state.iterations)
        finally:
            move_to(last.point.x)
        for slot, run in zip(slots, runs, strict=True):
            slot["moves"].assign(last.moves[:, run])
            slot["changes"].assign(last.changes[:, run])
        self._steps.assign_add(1)
        return loss

    def _iterate(self, evaluate: Callable[[Tensor], Point], state: Descent) -> Descent:
        (group,), old = self.param_groups, state.point
        new = _line_search(
            evaluate, old, _direction(old.gradient, state.moves, state.changes), group.rate().astype(float64)
        )
        move, change, least = new.x - old.x, new.gradient - old.gradient, group["tolerance_change"]
        # A move without curvature says that the history has misled, so that is forgotten.
        moves, changes = (
            where(move @ change > 0, concat([newest[None], rows[:-1]]), 0)
            for newest, rows in ((move, state.moves), (change, state.changes))
        )
        has_changed = (abs(move).max() > least) | (old.loss - new.loss > least)
        goes_on = has_changed & (abs(new.gradient).max() > group["tolerance_grad"])
        return Descent(where(goes_on, state.iterations - 1, 0), new, moves, changes)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return concat([x.detach().astype(float64).flatten() for x in parts])
