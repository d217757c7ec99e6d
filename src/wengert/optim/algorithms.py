"""SGD, Adam, AdamW, RMSprop and Adagrad, with PyTorch's formulas and defaults.

Each class declares its options in `__init__`, its state in `_initial_slots`, and its formula in `_rule`. A rule gets
the parameter `x`, its gradient `g`, its *slots* (the state for that parameter, such as a momentum), and each option as
a keyword argument. A `NumberOption` or `DecayOption` that is 0 arrives as None, and the rule then leaves that option's
term out of the compiled program.
"""

from __future__ import annotations

from collections.abc import Mapping

from wengert.arrays.elementwise import maximum, sqrt, where
from wengert.core.dtypes import float64
from wengert.core.tree import Tree
from wengert.optim.first_order import FirstOrderOptimizer
from wengert.optim.groups import LearningRate
from wengert.optim.options import DecayOption, DecayPairOption, FlagOption, NumberOption
from wengert.optim.slots import Slots
from wengert.optim.squares import accumulate_square, load_root, store_root, update_root_mean_square
from wengert.tensors.tensor import Tensor
from wengert.utils.habit_hooks import explains_arguments


def _add_weight_decay(g: Tensor, x: Tensor, weight_decay: float | None) -> Tensor:
    return g if weight_decay is None else g + weight_decay * x


def _add_eps(denominator: Tensor, eps: float | None) -> Tensor:
    return denominator if eps is None else denominator + eps


def _update_moving_average(slot: Tensor, g: Tensor, decay: float | None) -> Tensor:
    return slot.assign(g if decay is None else decay * slot + (1 - decay) * g)


class SGD(FirstOrderOptimizer):
    """Stochastic gradient descent, with optional momentum.

    Each step updates a parameter `x` with gradient `g` as follows, where `velocity` starts at 0:

        g = g + weight_decay * x
        velocity = momentum * velocity + g
        x = x - lr * (g + momentum * velocity if nesterov else velocity)

    Args:
        params: A module, a tensor, a tree of these, or a list of parameter groups. See `Optimizer`.
        lr: The learning rate: a number, a Variable or a schedule.
        momentum: The factor by which the velocity decays in each step.
        weight_decay: The strength of the L2 penalty.
        nesterov: Whether to use Nesterov momentum, which needs a `momentum` above 0.
        clip_norm: If given, the gradients are scaled so that their joint Euclidean norm is at most this.
        clip_value: If given, each element of the gradients is clipped to `[-clip_value, clip_value]` first.

    >>> w = wg.Variable(3.0)
    >>> optimizer = wg.optim.SGD(w, lr=0.25)
    >>> optimizer.minimize(lambda: w * w), w.item()
    (Tensor(9., dtype=float32), 1.5)
    """

    @explains_arguments
    def __init__(
        self,
        params: object,
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        options = {
            "momentum": NumberOption(momentum),
            "weight_decay": NumberOption(weight_decay),
            "nesterov": FlagOption(nesterov),
        }
        super().__init__(params, lr, clip_norm, clip_value, **options)
        if nesterov and not any(group["momentum"] for group in self.param_groups):
            raise ValueError("SGD: nesterov needs a momentum")

    def _initial_slots(self, options: Mapping[str, Tree]) -> dict[str, float]:
        return {"momentum": 0} if options["momentum"] else {}

    @staticmethod
    def _rule(
        x: Tensor,
        g: Tensor,
        slots: Slots,
        *,
        lr: Tensor | float,
        momentum: float | None,
        weight_decay: float | None,
        nesterov: bool,
    ) -> Tensor:
        g = _add_weight_decay(g, x, weight_decay)
        if momentum is not None:
            velocity = slots["momentum"].assign(momentum * slots["momentum"] + g)
            g = g + momentum * velocity if nesterov else velocity
        return x - g * lr


class Adam(FirstOrderOptimizer):
    """Adam, which divides a moving average of the gradient by the root of a moving average of its square.

    Step number `t`, counted from 1, updates a parameter `x` with gradient `g` as follows, where `m` and `v` start at 0:

        g = g + weight_decay * x
        m = betas[0] * m + (1 - betas[0]) * g
        v = betas[1] * v + (1 - betas[1]) * g**2
        x = x - lr * (m / (1 - betas[0]**t)) / (sqrt(v / (1 - betas[1]**t)) + eps)

    Args:
        params: A module, a tensor, a tree of these, or a list of parameter groups. See `Optimizer`.
        lr: The learning rate: a number, a Variable or a schedule.
        betas: The decay rates of `m` and `v`, each in [0, 1).
        eps: A small number that keeps the denominator above 0.
        weight_decay: The strength of the L2 penalty. For decoupled weight decay, use `AdamW`.
        amsgrad: Whether the last line uses the largest `v` so far in place of `v`.
        clip_norm: If given, the gradients are scaled so that their joint Euclidean norm is at most this.
        clip_value: If given, each element of the gradients is clipped to `[-clip_value, clip_value]` first.

    >>> w = wg.Variable(3.0)
    >>> _ = wg.optim.Adam(w, lr=0.1).minimize(lambda: w * w)
    >>> round(w.item(), 3)
    2.9
    """

    @explains_arguments
    def __init__(
        self,
        params: object,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        amsgrad: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        options = {
            "betas": DecayPairOption(betas),
            "eps": NumberOption(eps),
            "weight_decay": NumberOption(weight_decay),
            "amsgrad": FlagOption(amsgrad),
        }
        super().__init__(params, lr, clip_norm, clip_value, **options)

    def _initial_slots(self, options: Mapping[str, Tree]) -> dict[str, float]:
        slots: dict[str, float] = {"step": 0, "mean": 0, "square": 0}
        if options["amsgrad"]:
            slots["greatest"] = 0  # the largest "square" so far
        return slots

    @staticmethod
    def _rule(
        x: Tensor,
        g: Tensor,
        slots: Slots,
        *,
        lr: Tensor | float,
        betas: tuple[float, float],
        eps: float | None,
        weight_decay: float | None,
        amsgrad: bool,
    ) -> Tensor:
        g = _add_weight_decay(g, x, weight_decay)
        beta1, beta2 = betas
        t = slots["step"].assign_add(1).astype(float64)
        mean = _update_moving_average(slots["mean"], g, beta1)
        rms = update_root_mean_square(slots["square"], g, beta2)
        if amsgrad:
            rms = store_root(slots["greatest"], maximum(load_root(slots["greatest"]), rms))
        # Both averages start at 0. These two factors correct the bias that this causes.
        step_size = (lr / (1 - beta1**t)).astype(x.dtype)
        rms_correction = (1 / sqrt(1 - beta2**t)).astype(x.dtype)
        return x - step_size * (mean / _add_eps(rms * rms_correction, eps))


class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks the parameters directly and does not enter the moving averages.

    Each step sets `x = x * (1 - lr * weight_decay)`, and then takes the step of `Adam` without weight decay.

    Args:
        params: A module, a tensor, a tree of these, or a list of parameter groups. See `Optimizer`.
        lr: The learning rate: a number, a Variable or a schedule.
        betas: The decay rates of the moving averages of the gradient and of its square, each in [0, 1).
        eps: A small number that keeps the denominator above 0.
        weight_decay: The fraction by which the parameters shrink in a step, per unit of learning rate.
        amsgrad: Whether to divide by the root of the largest mean square so far, in place of the current one.
        clip_norm: If given, the gradients are scaled so that their joint Euclidean norm is at most this.
        clip_value: If given, each element of the gradients is clipped to `[-clip_value, clip_value]` first.

    >>> w = wg.Variable(3.0)
    >>> _ = wg.optim.AdamW(w, lr=0.1, weight_decay=0.5).minimize(lambda: w * w)
    >>> round(w.item(), 3)
    2.75
    """

    @explains_arguments
    def __init__(
        self,
        params: object,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        amsgrad: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad=amsgrad, clip_norm=clip_norm, clip_value=clip_value
        )

    @staticmethod
    def _rule(
        x: Tensor,
        g: Tensor,
        slots: Slots,
        *,
        lr: Tensor | float,
        betas: tuple[float, float],
        eps: float | None,
        weight_decay: float | None,
        amsgrad: bool,
    ) -> Tensor:
        if weight_decay is not None:
            x = x * (1 - lr * weight_decay)
        return Adam._rule(x, g, slots, lr=lr, betas=betas, eps=eps, weight_decay=None, amsgrad=amsgrad)


class RMSprop(FirstOrderOptimizer):
    """RMSprop, which divides the gradient by the root of a moving average of its square.

    Each step updates a parameter `x` with gradient `g` as follows, where `m`, `v` and `velocity` start at 0:

        g = g + weight_decay * x
        m = alpha * m + (1 - alpha) * g
        v = alpha * v + (1 - alpha) * g**2
        velocity = momentum * velocity + g / (sqrt(v - m**2 if centered else v) + eps)
        x = x - lr * velocity

    Args:
        params: A module, a tensor, a tree of these, or a list of parameter groups. See `Optimizer`.
        lr: The learning rate: a number, a Variable or a schedule.
        alpha: The decay rate of the moving averages, in [0, 1).
        eps: A small number that keeps the denominator above 0.
        weight_decay: The strength of the L2 penalty.
        momentum: The factor by which the velocity decays in each step.
        centered: Whether to divide by the gradient's standard deviation, in place of its root mean square.
        clip_norm: If given, the gradients are scaled so that their joint Euclidean norm is at most this.
        clip_value: If given, each element of the gradients is clipped to `[-clip_value, clip_value]` first.

    >>> w = wg.Variable(3.0)
    >>> _ = wg.optim.RMSprop(w, lr=0.01).minimize(lambda: w * w)
    >>> round(w.item(), 3)
    2.9
    """

    @explains_arguments
    def __init__(
        self,
        params: object,
        lr: LearningRate = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        *,
        centered: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        options = {
            "alpha": DecayOption(alpha),
            "eps": NumberOption(eps),
            "weight_decay": NumberOption(weight_decay),
            "momentum": NumberOption(momentum),
            "centered": FlagOption(centered),
        }
        super().__init__(params, lr, clip_norm, clip_value, **options)

    def _initial_slots(self, options: Mapping[str, Tree]) -> dict[str, float]:
        slots: dict[str, float] = {"square": 0}
        if options["centered"]:
            slots["mean"] = 0
        if options["momentum"]:
            slots["momentum"] = 0
        return slots

    @staticmethod
    def _rule(
        x: Tensor,
        g: Tensor,
        slots: Slots,
        *,
        lr: Tensor | float,
        alpha: float | None,
        eps: float | None,
        weight_decay: float | None,
        momentum: float | None,
        centered: bool,
    ) -> Tensor:
        g = _add_weight_decay(g, x, weight_decay)
        denominator = update_root_mean_square(slots["square"], g, alpha)
        if centered:
            # This is `sqrt(v - m**2)` without a square that could overflow. Rounding may make the variance negative.
            ratio = _update_moving_average(slots["mean"], g, alpha) / where(denominator == 0, 1, denominator)
            denominator = denominator * sqrt(maximum(1 - ratio * ratio, 0))
        g = g / _add_eps(denominator, eps)
        if momentum is not None:
            g = slots["momentum"].assign(momentum * slots["momentum"] + g)
        return x - g * lr


class Adagrad(FirstOrderOptimizer):
    """Adagrad, which divides the gradient by the root of the sum of all its squares so far.

    Step number `t`, counted from 1, updates a parameter `x` with gradient `g` as follows:

        g = g + weight_decay * x
        total = total + g**2
        x = x - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(total) + eps)

    Args:
        params: A module, a tensor, a tree of these, or a list of parameter groups. See `Optimizer`.
        lr: The learning rate: a number, a Variable or a schedule.
        lr_decay: How quickly the learning rate falls with the number of steps.
        weight_decay: The strength of the L2 penalty.
        initial_accumulator_value: The value of `total` before the first step.
        eps: A small number that keeps the denominator above 0.
        clip_norm: If given, the gradients are scaled so that their joint Euclidean norm is at most this.
        clip_value: If given, each element of the gradients is clipped to `[-clip_value, clip_value]` first.

    >>> w = wg.Variable(3.0)
    >>> _ = wg.optim.Adagrad(w, lr=0.1).minimize(lambda: w * w)
    >>> round(w.item(), 3)
    2.9
    """

    @explains_arguments
    def __init__(
        self,
        params: object,
        lr: LearningRate = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        options = {
            "initial_accumulator_value": NumberOption(initial_accumulator_value),
            "lr_decay": NumberOption(lr_decay),
            "weight_decay": NumberOption(weight_decay),
            "eps": NumberOption(eps),
        }
        super().__init__(params, lr, clip_norm, clip_value, **options)

    def _initial_slots(self, options: Mapping[str, Tree]) -> dict[str, float]:
        return {"step": 0, "total": options["initial_accumulator_value"]}

    @staticmethod
    def _rule(
        x: Tensor,
        g: Tensor,
        slots: Slots,
        *,
        lr: Tensor | float,
        initial_accumulator_value: float | None,  # only `_initial_slots` needs it
        lr_decay: float | None,
        weight_decay: float | None,
        eps: float | None,
    ) -> Tensor:
        g = _add_weight_decay(g, x, weight_decay)
        t = slots["step"].assign_add(1).astype(float64)
        if lr_decay is not None:
            lr = (lr / (1 + (t - 1) * lr_decay)).astype(x.dtype)
        root = accumulate_square(slots["total"], g, decay=1, weight=1)
        return x - g / _add_eps(root, eps) * lr
