"""Optimizers that update each element by its own gradient, with PyTorch's formulas and defaults.

A whole group is updated in one compiled call, which overwrites the old buffers where it may.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from wengert.arrays.creation import ones
from wengert.arrays.elementwise import clip, maximum, sqrt, where
from wengert.arrays.shaping import stack
from wengert.core.devices import in_use
from wengert.core.dtypes import compute_dtype, float32, float64, float_info, int64, is_half, real_of
from wengert.core.tree import Tree
from wengert.core.values import ArrayType
from wengert.core.world import job
from wengert.ops.pointwise import join
from wengert.optim.clipping import clip_by_global_norm
from wengert.optim.drift import averagings
from wengert.optim.groups import Group, Rate
from wengert.optim.optimizer import MASTER, Blanks, Optimizer, Slots, Update
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import to_value
from wengert.tensors.scalar_arguments import above_zero
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.jit.compiled import Compiled


class Options(NamedTuple):
    """Those of all rules. The numbers are traced, but one that is 0 is None, and so leaves no trace in the program."""

    lr: Tensor
    weight_decay: float | None = None
    momentum: float | None = None
    eps: float | None = None
    alpha: float | None = None
    lr_decay: float | None = None
    initial_accumulator_value: float | None = None
    betas: tuple[float, float] = (0, 0)
    nesterov: bool = False
    amsgrad: bool = False
    centered: bool = False


Rule = Callable[[Tensor, Tensor, Slots, Options], Tensor]  # gives the new weights, and assigns the slots


def _update(rule: Rule, options: Mapping[str, Tree], rows: Sequence[tuple[Tensor, Tensor, Slots]], steps: Tree) -> None:
    chosen = Options(**options)
    for x, gradient, slots in rows:
        old, g = x.detach(), gradient.detach()
        g = g if g.dtype == (dtype := compute_dtype(x.dtype)) else g.astype(dtype)
        if MASTER in slots:  # it is out of date where the weights have been assigned since
            old = where(slots[MASTER].astype(x.dtype) == old, slots[MASTER], old.astype(float32))
        if x.dtype.kind == "c":
            parts = rule(stack([old.real, old.imag]), stack([g.real, g.imag]), slots, chosen)
            new = wrap(join(*[to_value(part, "step") for part in parts]))
        else:
            new = rule(old, g, slots, chosen)
        if MASTER in slots:
            slots[MASTER].assign(new)
        x.assign(new)
    if steps is not None:
        thread_state.frame.put(steps, thread_state.frame.read(steps) + 1, tracked=False)


_compiled = Compiled(_update, 0, ours="step")
_COUNT = ArrayType((), int64)
_FEW, _TINY = 6, 4096  # so few updates of so few elements are over sooner than a compiled call


class FirstOrder(Optimizer):
    _rule: staticmethod[[Tensor, Tensor, Slots, Options], Tensor]

    def __init__(self, params: object, clip_norm: float | None, clip_value: float | None, **defaults: object) -> None:
        super().__init__(params, **defaults)
        for name, bound in {"clip_norm": clip_norm, "clip_value": clip_value}.items():
            if bound is not None:
                above_zero(bound, self._caller, name)
        self.clip_norm, self.clip_value = clip_norm, clip_value
        self._averaged: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]] | None = None  # over the ranks

    def _starts(self, options: Mapping[str, Tree]) -> dict[str, float]:
        """The slots that these options need, with their first values. "step" is a count."""
        raise NotImplementedError

    def _blanks(self, group: Group, x: Tensor) -> Blanks:
        dtype, starts = x.dtype, self._starts(group.options)
        if is_half(dtype):
            starts = starts | {MASTER: 0}
        if not starts:
            return {}
        like = ArrayType((2, *x.shape) if dtype.kind == "c" else x.shape, real_of(compute_dtype(dtype)))
        return {name: (_COUNT if name == "step" else like, first) for name, first in starts.items()}

    def _advance(self, updates: list[Update]) -> None:
        gradients = [g for *_, g in updates]
        if self._averaged is not None:
            named = {self._place(group, x): g.detach() for group, x, g in updates}
            gradients = list(map(self._averaged(named).__getitem__, named))
        if self.clip_value is not None:
            gradients = [clip(g.detach(), -self.clip_value, self.clip_value) for g in gradients]
        if self.clip_norm is not None:
            gradients, _ = clip_by_global_norm([g.detach() for g in gradients], self.clip_norm)
        rows = [
            (group, (x.tensor, g, self._slots_of(group, x)))
            for (group, x, _), g in zip(updates, gradients, strict=True)
        ]
        rates = [group.rate() for group in self.param_groups]
        for group, rate in zip(self.param_groups, rates, strict=True):
            options = {name: x or None for name, x in group.options.items()} | {"lr": rate}
            steps = self._steps if group is self.param_groups[-1] else None
            own = [row for owner, row in rows if owner is group]
            if (
                thread_state.frame.parent is None
                and not in_use
                and sum(1 + 3 * len(slots) + x.size // _TINY for x, _, slots in own) <= _FEW
            ):
                _update(self._rule, options | {"lr": rate.item()}, own, steps)
            else:
                _compiled(self._rule, options, own, steps)
        if job.world.size > 1:
            averagings.check_step(self._caller, {f"parameter {self._place(g, x)}": x.tensor for g, x, _ in updates})


def _decayed(x: Tensor, g: Tensor, options: Options) -> Tensor:
    return g if options.weight_decay is None else g + options.weight_decay * x


def _mixed(average: Tensor, new: Tensor, keep: float | None) -> Tensor:
    return average.assign(new if keep is None else keep * average + (1 - keep) * new)


# The square of a gradient may not fit its dtype. A slot of squares then holds the negated root instead.


def _range(x: Tensor) -> tuple[float, float, float]:
    """The greatest root whose square is stored, and the exact factors for roots above it and below its reciprocal."""
    top = float_info(x.dtype).maxexp
    return 2.0 ** (top * 7 // 16), 2.0 ** -(top * 5 // 8), 2.0 ** (top * 3 // 4)


def _store_root(slot: Tensor, root: Tensor) -> Tensor:
    bound = _range(slot)[0]
    slot.assign(where((root <= bound) & (root >= 1 / bound), root * root, 0 - root))
    return root


def _add_square(slot: Tensor, g: Tensor, keep: float, share: float) -> Tensor:
    """Makes the slot `keep * slot + share * g**2`, and returns the root of that."""
    (bound, down, up), one = _range(slot), ones((), dtype=slot.dtype, device=slot.device)
    size = where(-slot > abs(g), -slot, abs(g))
    is_huge, is_tiny = size > bound, (size < 1 / bound) & (slot <= 0)
    scale, inverse = (where(is_huge, a, where(is_tiny, b, one)) for a, b in ((down, up), (1 / down, 1 / up)))
    old, new = slot * scale, g * scale
    return _store_root(slot, sqrt(keep * (old * where(slot < 0, old, scale)) + share * (new * new)) * inverse)


def _root_mean_square(slot: Tensor, g: Tensor, keep: float | None) -> Tensor:
    return _store_root(slot, abs(g)) if keep is None else _add_square(slot, g, keep, 1 - keep)


def _with_eps(x: Tensor, options: Options) -> Tensor:
    return x if options.eps is None else x + options.eps


def _sgd(x: Tensor, g: Tensor, slots: Slots, options: Options) -> Tensor:
    g = _decayed(x, g, options)
    if options.momentum is not None:
        speed = slots["momentum"].assign(options.momentum * slots["momentum"] + g)
        g = g + options.momentum * speed if options.nesterov else speed
    return x - g * options.lr


class SGD(FirstOrder):
    """Gradient descent, with optional momentum.

    Like all first-order optimizers it can clip each element of the gradients to `clip_value`, and then their joint norm
    to `clip_norm`.

    >>> w = wg.Variable(3.0)
    >>> wg.optim.SGD(w, lr=0.25).minimize(lambda: w * w), w.item()
    (Tensor(9., dtype=float32), 1.5)
    """

    _rule = staticmethod(_sgd)

    def __init__(
        self,
        params: object,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(
            params, clip_norm, clip_value, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov
        )
        if nesterov and not any(group["momentum"] for group in self.param_groups):
            raise ValueError("SGD: nesterov needs a momentum")

    def _starts(self, options: Mapping[str, Tree]) -> dict[str, float]:
        return {"momentum": 0} if options["momentum"] else {}


def _adaptive(x: Tensor, g: Tensor, slots: Slots, options: Options) -> Tensor:
    count, (first, second) = slots["step"].assign_add(1).astype(float64), options.betas
    mean, root = _mixed(slots["mean"], g, first), _root_mean_square(slots["square"], g, second)
    if options.amsgrad:
        greatest = slots["greatest"]
        root = _store_root(greatest, maximum(where(greatest < 0, -greatest, sqrt(greatest)), root))
    size, scale = (options.lr / (1 - first**count)).astype(x.dtype), (1 / sqrt(1 - second**count)).astype(x.dtype)
    return x - size * (mean / _with_eps(root * scale, options))


def _adam(x: Tensor, g: Tensor, slots: Slots, options: Options) -> Tensor:
    return _adaptive(x, _decayed(x, g, options), slots, options)


def _adamw(x: Tensor, g: Tensor, slots: Slots, options: Options) -> Tensor:
    return _adaptive(
        x if options.weight_decay is None else x * (1 - options.lr * options.weight_decay), g, slots, options
    )


class Adam(FirstOrder):
    """Steps along the running mean of the gradient, over the root of its running mean square.

    `weight_decay` is added to the gradient. `amsgrad` divides by the greatest mean square so far.
    """

    _rule = staticmethod(_adam)

    def __init__(
        self,
        params: object,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        amsgrad: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(
            params, clip_norm, clip_value, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad
        )

    def _starts(self, options: Mapping[str, Tree]) -> dict[str, float]:
        return dict.fromkeys(["step", "mean", "square", *["greatest"] * options["amsgrad"]], 0)


class AdamW(Adam):
    """Adam, with the weights shrunk by `lr * weight_decay` in each step."""

    _rule = staticmethod(_adamw)

    def __init__(
        self,
        params: object,
        lr: Rate = 1e-3,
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


def _rmsprop(x: Tensor, g: Tensor, slots: Slots, options: Options) -> Tensor:
    g = _decayed(x, g, options)
    root = _root_mean_square(slots["square"], g, options.alpha)
    if options.centered:
        ratio = _mixed(slots["mean"], g, options.alpha) / where(root == 0, 1, root)
        root = root * sqrt(maximum(1 - ratio * ratio, 0))  # rounding may make the variance negative
    g = g / _with_eps(root, options)
    if options.momentum is not None:
        g = slots["momentum"].assign(options.momentum * slots["momentum"] + g)
    return x - g * options.lr


class RMSprop(FirstOrder):
    """Steps along the gradient, over the root of its running mean square, or with `centered` of its variance."""

    _rule = staticmethod(_rmsprop)

    def __init__(
        self,
        params: object,
        lr: Rate = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        *,
        centered: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        options = {"alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum, "centered": centered}
        super().__init__(params, clip_norm, clip_value, lr=lr, **options)

    def _starts(self, options: Mapping[str, Tree]) -> dict[str, float]:
        return dict.fromkeys(
            [
                "square",
                *["mean"] * options["centered"],
                *["momentum"] * bool(options["momentum"]),
            ],
            0,
        )


def _adagrad(x: Tensor, g: Tensor, slots: Slots, options: Options) -> Tensor:
    g, rate = _decayed(x, g, options), options.lr
    count = slots["step"].assign_add(1).astype(float64)
    if options.lr_decay is not None:
        rate = (rate / (1 + (count - 1) * options.lr_decay)).astype(x.dtype)
    return x - g / _with_eps(_add_square(slots["total"], g, 1, 1), options) * rate


class Adagrad(FirstOrder):
    """Steps along the gradient, over the root of the sum of all its squares so far."""

    _rule = staticmethod(_adagrad)

    def __init__(
        self,
        params: object,
        lr: Rate = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        options = {"lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(
            params, clip_norm, clip_value, lr=lr, initial_accumulator_value=initial_accumulator_value, **options
        )

    def _starts(self, options: Mapping[str, Tree]) -> dict[str, float]:
        return {"step": 0, "total": options["initial_accumulator_value"]}
