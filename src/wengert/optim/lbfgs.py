"""L-BFGS, a quasi-Newton method for smooth, deterministic losses.

All parameters are concatenated into one float64 vector `x`. The history holds the latest steps `s = x_new - x_old` and
the changes of the gradient `y = g_new - g_old` that they caused, which together approximate the inverse Hessian. Every
decision is made with `where` on arrays of fixed shape, so that the same code runs eagerly and under `jit`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from wengert import tree
from wengert.arrays.creation import asarray, zeros_like
from wengert.arrays.elementwise import isinf, minimum, where
from wengert.arrays.shaping import concat
from wengert.core.dtypes import float64, int64
from wengert.core.shapes import as_positive_int
from wengert.core.values import ArrayType
from wengert.optim.groups import ParamGroup
from wengert.optim.optimizer import Optimizer, ParameterUpdate
from wengert.optim.options import NumberOption
from wengert.optim.parameters import as_tree
from wengert.optim.slots import SlotSpec
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.transforms.control import while_loop
from wengert.utils.arguments import require_callable
from wengert.utils.habit_hooks import explains_arguments

T = TypeVar("T")
_MAX_TRIALS = 25  # of one line search
_WOLFE_C1, _WOLFE_C2 = 1e-4, 0.9  # the constants of the sufficient-decrease condition and of the curvature condition
# A slot is a tensor that an optimizer keeps for one parameter. These two hold the parameter's columns of `s` and `y`.
_S_SLOT, _Y_SLOT = "moves", "changes"


class _Evaluation(NamedTuple):
    """The loss and its gradient at the parameter vector `x`."""

    x: Tensor
    loss: Tensor
    gradient: Tensor


class _LineSearchState(NamedTuple):
    trials_left: Tensor
    step_size: Tensor  # for the next trial
    lower_bound: Tensor  # the largest step size that has decreased the loss enough
    upper_bound: Tensor  # the smallest step size that has not decreased the loss enough
    best: _Evaluation  # at `lower_bound`


class _LBFGSState(NamedTuple):
    iterations_left: Tensor
    current: _Evaluation
    # The history, each of shape (history_size, x.size). The newest row comes first, and unused rows are zero.
    s: Tensor
    y: Tensor


def _loop(body: Callable[[T], T], state: T, count_left: Callable[[T], Tensor]) -> T:
    """Apply `body` while `count_left(state)` is above 0. Eagerly it is a Python loop, so the loss can be any code."""
    mode = thread_state.frame.mode
    may_be_traced = mode.inlining or mode.transform  # true under `jit` and the other transforms
    if may_be_traced:
        return while_loop(lambda state: count_left(state) > 0, body, state)
    while count_left(state) > 0:
        state = body(state)
    return state


def _search_direction(gradient: Tensor, s: Tensor, y: Tensor) -> Tensor:
    """Return `-H @ gradient` for the inverse Hessian `H` that the history implies, by the two-loop recursion."""
    curvatures = (s * y).sum(1)
    rho = where(curvatures > 0, 1 / curvatures, 0)  # 0 for unused rows, which then have no effect
    q = -gradient
    alpha = []
    for n in range(len(s)):
        alpha.append(rho[n] * (s[n] @ q))
        q = q - alpha[n] * y[n]
    # The initial `H` is a multiple of the identity. Without a history, it limits the direction's 1-norm to 1.
    q = q * where(curvatures[0] > 0, curvatures[0] / (y[0] @ y[0]), minimum(1, 1 / abs(gradient).sum()))
    for n in reversed(range(len(s))):
        q = q + (alpha[n] - rho[n] * (y[n] @ q)) * s[n]
    return q


def _line_search(
    evaluate: Callable[[Tensor], _Evaluation], start: _Evaluation, direction: Tensor, step_size: Tensor
) -> _Evaluation:
    """Double or bisect the step size until the weak Wolfe conditions hold. A loss of NaN counts as too long a step."""
    initial_slope = start.gradient @ direction

    def trial(state: _LineSearchState) -> _LineSearchState:
        candidate = evaluate(start.x + state.step_size * direction)
        decreases = candidate.loss <= start.loss + _WOLFE_C1 * state.step_size * initial_slope
        is_done = decreases & (candidate.gradient @ direction >= _WOLFE_C2 * initial_slope)
        lower = where(decreases, state.step_size, state.lower_bound)
        upper = where(decreases, state.upper_bound, state.step_size)
        best = tree.map(lambda new, old: where(decreases, new, old), candidate, state.best)
        trials_left = where(is_done, 0, state.trials_left - 1)
        next_step_size = where(isinf(upper), 2 * lower, (lower + upper) / 2)
        return _LineSearchState(trials_left, next_step_size, lower, upper, best)

    state = _LineSearchState(asarray(_MAX_TRIALS), step_size, zeros_like(step_size), asarray(math.inf, float64), start)
    return _loop(trial, state, lambda state: state.trials_left).best


def _as_vector(tensors: Sequence[Tensor]) -> Tensor:
    return concat([x.detach().astype(float64).flatten() for x in tensors])


class LBFGS(Optimizer):
    """Limited-memory BFGS with a Wolfe line search, for a loss that is smooth and deterministic.

    It evaluates the loss many times in each step, so it works only through `minimize`. It computes in float64.

    Args:
        params: A module, a tensor, or a tree of these, with real floating-point dtypes. There can be only one group.
        lr: The step size that each line search tries first.
        max_iter: The maximum number of iterations in one call of `minimize`.
        history_size: The number of past iterations that approximate the Hessian. They are kept between calls.
        tolerance_grad: The iterations stop when no element of the gradient exceeds this in magnitude.
        tolerance_change: The iterations stop when neither the loss nor any parameter changes by more than this.

    >>> w = wg.Variable([0.0, 0.0])
    >>> _ = wg.optim.LBFGS(w).minimize(lambda: ((w - wg.tensor([1.0, 2.0])) ** 2).sum())
    >>> [round(value, 3) for value in w.tolist()]
    [1.0, 2.0]
    """

    @explains_arguments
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
        options = {"tolerance_grad": NumberOption(tolerance_grad), "tolerance_change": NumberOption(tolerance_change)}
        super().__init__(params, lr, **options)
        if len(self.param_groups) > 1:
            raise ValueError("LBFGS: it moves all parameters along one line, so it takes no groups")
        self.max_iter = as_positive_int(max_iter, "LBFGS", "max_iter")
        self._history_size = as_positive_int(history_size, "LBFGS", "history_size")

    def _slot_specs(self, group: ParamGroup, x: Tensor) -> dict[str, SlotSpec]:
        spec = ArrayType((self._history_size, x.size), float64), 0  # the slot's type, and its initial value
        return {_S_SLOT: spec, _Y_SLOT: spec}

    def _apply_updates(self, updates: list[ParameterUpdate]) -> None:
        raise TypeError("LBFGS: it must evaluate the loss itself; call optimizer.minimize(f)")

    def minimize(self, f: Callable[[], Tensor], var_list: object = None) -> Tensor:
        """Run up to `max_iter` iterations, which together count as one step.

        Args:
            f: A function without arguments that returns the loss, a tensor of one element. It is called many times.
            var_list: The parameters to update, as a module, a tensor or a tree of these. By default, all of them.

        Returns:
            The loss from before the first iteration, detached.
        """
        require_callable(f, "minimize")
        (group,) = self.param_groups
        var_list = as_tree(var_list)
        loss, updates = self._loss_and_updates(f, var_list)
        variables = [parameter.tensor for _, parameter, _ in updates]
        all_slots = [self._slots_of(group, parameter) for _, parameter, _ in updates]
        if any(x.dtype.kind == "c" for x in variables):
            raise TypeError("LBFGS: complex parameters are not supported; optimise their real and imaginary parts")
        offsets = itertools.accumulate((x.size for x in variables), initial=0)
        slices = [slice(start, stop) for start, stop in itertools.pairwise(offsets)]  # of each variable, in the vector

        def assign_variables(x: Tensor) -> None:
            for variable, columns in zip(variables, slices, strict=True):
                variable.assign(x[columns].reshape(variable.shape))

        def as_evaluation(loss: Tensor, updates: list[ParameterUpdate]) -> _Evaluation:
            gradients = {parameter.tensor: g for _, parameter, g in updates}
            gradient = _as_vector([gradients[x] if x in gradients else zeros_like(x) for x in variables])
            return _Evaluation(_as_vector(variables), loss.astype(float64).sum(), gradient)

        def evaluate(x: Tensor) -> _Evaluation:
            assign_variables(x)
            return as_evaluation(*self._loss_and_updates(f, var_list))

        start = as_evaluation(loss, updates)
        s = concat([slots[_S_SLOT] for slots in all_slots], 1)
        y = concat([slots[_Y_SLOT] for slots in all_slots], 1)
        iterations = where(abs(start.gradient).max() > group["tolerance_grad"], asarray(self.max_iter, int64), 0)
        state = _LBFGSState(iterations, start, s, y)
        try:
            state = _loop(lambda state: self._iterate(evaluate, state), state, lambda state: state.iterations_left)
        finally:  # the variables hold the line search's last trial; after an error, this restores the initial values
            assign_variables(state.current.x)
        for slots, columns in zip(all_slots, slices, strict=True):
            slots[_S_SLOT].assign(state.s[:, columns])
            slots[_Y_SLOT].assign(state.y[:, columns])
        self._steps.assign_add(1)
        return loss

    def _iterate(self, evaluate: Callable[[Tensor], _Evaluation], state: _LBFGSState) -> _LBFGSState:
        """Run one iteration: search along the quasi-Newton direction, and add the step to the history."""
        (group,) = self.param_groups
        old = state.current
        direction = _search_direction(old.gradient, state.s, state.y)
        new = _line_search(evaluate, old, direction, group.current_lr().astype(float64))
        step, gradient_change = new.x - old.x, new.gradient - old.gradient
        # A step without positive curvature shows that the approximation is poor, so the history is then cleared.
        has_curvature = step @ gradient_change > 0
        s = where(has_curvature, concat([step[None], state.s[:-1]]), 0)
        y = where(has_curvature, concat([gradient_change[None], state.y[:-1]]), 0)
        min_change = group["tolerance_change"]
        has_changed = (abs(step).max() > min_change) | (old.loss - new.loss > min_change)
        should_continue = has_changed & (abs(new.gradient).max() > group["tolerance_grad"])
        return _LBFGSState(where(should_continue, state.iterations_left - 1, 0), new, s, y)
