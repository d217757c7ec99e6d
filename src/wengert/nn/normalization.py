"""Layers that standardise their input, whose last axis holds the features. `weight` starts at 1 and `bias` at 0."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from wengert.api.elementwise import isinf, maximum, minimum, sqrt, where
from wengert.api.precision import rounded_once
from wengert.core.dtypes import DTypeLike, limits, working
from wengert.core.shapes import positive
from wengert.nn import initializers
from wengert.nn.layer import Spec, Weighted
from wengert.nn.module import MisfitError
from wengert.tensors.bounds import one_number, real
from wengert.tensors.converting import as_inexact
from wengert.tensors.frames import here
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, wrap

Moments = tuple[Tensor, Tensor]  # a mean and a variance


def _features(x: ArrayLike, eps: float, caller: str, least: int = 1) -> Tensor:
    one_number(eps, caller, "eps")
    x = as_inexact(x, caller)
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: dtype {x.dtype} is not supported; normalise the real and imaginary parts")
    if x.ndim < least:
        raise ValueError(
            f"{caller}: the input must be ({'batch, ' * (least > 1)}..., features), not of shape {x.shape}"
        )
    return x


def _each(values: ArrayLike, x: Tensor, caller: str, argument: str) -> Tensor:
    """One value for each feature of `x`."""
    found = wrap(to_value(values, caller, x.dtype))
    if found.shape != x.shape[-1:]:
        raise ValueError(f"{caller}: for shape {x.shape}, {argument} must have shape {x.shape[-1:]}, not {found.shape}")
    return found


def _affine(x: Tensor, weight: ArrayLike | None, bias: ArrayLike | None, caller: str) -> Tensor:
    x = x if weight is None else x * _each(weight, x, caller, "weight")
    return x if bias is None else x + _each(bias, x, caller, "bias")


def _scale(size: Tensor, eps: float) -> Tensor:
    """A factor for numbers up to `size`, after which neither their squares nor `eps` under- or overflow."""
    info = limits(size.dtype)
    least, most = float(info.tiny), float(info.eps / info.tiny)  # whose reciprocals are normal numbers too
    return (1 / minimum(maximum(size, abs(eps) ** 0.5 + least), most)).detach()


def _standardised(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Callable[[float], Moments]]:
    """The result, and a function that gives a multiple of the mean and of the variance.

    The result depends on neither the origin nor the unit of `x`, so both are chosen for accuracy. The origin is the
    point of the range that is nearest to 0, which makes a constant exactly 0.
    """
    values = x.detach()
    low, high = (values.min(axes, keepdims=True), values.max(axes, keepdims=True)) if x.size else (values, values)
    origin, scale = minimum(maximum(low, 0), high), _scale(high - low, eps)
    scaled = (x - origin) * scale
    centred = scaled - (mean := scaled.mean(axes, keepdims=True))
    variance = (centred * centred).mean(axes, keepdims=True)

    def moments(share: float) -> Moments:
        return share * (origin + mean / scale), share * variance / scale / scale

    return centred * (1 / sqrt(variance + eps * scale * scale)), moments


def _refuse_shape(weight: ArrayLike | None, x: Tensor, caller: str) -> None:
    if (
        isinstance(weight, tuple | list)
        and all(type(n) is int for n in weight)
        and tuple(weight) == x.shape[-len(weight) :]
    ):
        raise TypeError(
            f"{caller}: the second argument is the weight, but {weight} is PyTorch's normalized_shape; leave it out, "
            "since the last axis is normalised"
        )


@rounded_once
def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> Tensor:
    """`x` with mean 0 and variance 1 along its last axis, times `weight`, plus `bias`."""
    x = _features(x, eps, "layer_norm")
    _refuse_shape(weight, x, "layer_norm")
    return _affine(_standardised(x, (-1,), eps)[0], weight, bias, "layer_norm")


@rounded_once
def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6) -> Tensor:
    """`x` over the root of its mean square along the last axis, times `weight`."""
    x = _features(x, eps, "rms_norm")
    _refuse_shape(weight, x, "rms_norm")
    scale = _scale(abs(x.detach()).max(-1, keepdims=True) if x.size else x, eps)
    scaled = x * scale
    square = (scaled * scaled).mean(-1, keepdims=True)
    return _affine(scaled * (1 / sqrt(square + eps * scale * scale)), weight, None, "rms_norm")


@rounded_once
def group_norm(
    x: ArrayLike, groups: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> Tensor:
    """`(batch, ..., channels)`, standardised within each example and each of `groups` runs of channels."""
    x = _features(x, eps, "group_norm", 2)
    if x.shape[-1] % positive(groups, "group_norm", "groups"):
        raise ValueError(f"group_norm: the channels of shape {x.shape} cannot be cut into {groups} groups")
    parts = x.reshape(len(x), math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    return _affine(_standardised(parts, (1, 3), eps)[0].reshape(x.shape), weight, bias, "group_norm")


def batch_norm(
    x: ArrayLike,
    running_mean: Tensor,
    running_var: Tensor,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`(batch, ..., channels)`, with each channel standardised by the running statistics.

    With `training` it uses those of the batch instead, and moves the running ones toward them by the share `momentum`.
    """
    caller = "batch_norm"
    given = _features(x, eps, caller, 2)
    x, count = given.astype(working(given.dtype)), math.prod(given.shape[:-1])
    old_mean, old_variance = (
        _each(running_mean, x, caller, "running_mean"),
        _each(running_var, x, caller, "running_var"),
    )
    if not training:
        # A variance that has overflowed would silently turn every input into 0.
        factor = where(isinf(old_variance), math.nan, 1 / sqrt(old_variance + eps))
        return _affine((x - old_mean) * factor, weight, bias, caller).astype(given.dtype)
    if count < 2:
        raise ValueError(f"{caller}: training needs more than one value for each channel, but the shape is {x.shape}")
    y, moments = _standardised(x, tuple(range(x.ndim - 1)), eps)
    y = _affine(y, weight, bias, caller)
    mean, variance = moments(momentum)
    running_mean.assign((1 - momentum) * old_mean + mean.detach().flatten())
    running_var.assign((1 - momentum) * old_variance + count / (count - 1) * variance.detach().flatten())
    return y.astype(given.dtype)


class Normalization(Weighted):
    weight: Tensor | None
    bias: Tensor | None

    def _configure(self, eps: float, has_weight: bool, has_bias: bool) -> None:
        real(eps, self._caller, "eps", 0)
        self.eps, self._has_weight, self._has_bias = eps, has_weight, has_bias

    def _specs(self, size: int) -> dict[str, Spec | None]:
        return {
            "weight": Spec((size,), initializers.ones) if self._has_weight else None,
            "bias": Spec((size,), initializers.zeros) if self._has_bias else None,
        }


class LayerNorm(Normalization):
    """`layer_norm` as a layer. Without `affine` it has no weights."""

    def __init__(
        self,
        input_size: int | None = None,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._configure(eps, affine, affine and bias)
        super().__init__(input_size, name, dtype)

    def forward(self, x: ArrayLike) -> Tensor:
        return layer_norm(self._sized(x, "...", "features"), self.weight, self.bias, eps=self.eps)


class RMSNorm(Normalization):
    """`rms_norm` as a layer."""

    def __init__(
        self,
        input_size: int | None = None,
        *,
        eps: float = 1e-6,
        affine: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._configure(eps, affine, False)
        super().__init__(input_size, name, dtype)

    def forward(self, x: ArrayLike) -> Tensor:
        return rms_norm(self._sized(x, "...", "features"), self.weight, eps=self.eps)


class GroupNorm(Normalization):
    """`group_norm` as a layer."""

    def __init__(
        self,
        groups: int,
        input_size: int | None = None,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.groups = positive(groups, "GroupNorm", "groups")
        self._configure(eps, affine, affine)
        super().__init__(input_size, name, dtype)

    def _refuse(self, size: int) -> str | None:
        return f"{size} channels cannot be cut into {self.groups} groups" if size % self.groups else None

    def _settings(self) -> str:
        return str(self.groups)

    def forward(self, x: ArrayLike) -> Tensor:
        return group_norm(self._sized(x, "...", "batch", "channels"), self.groups, self.weight, self.bias, eps=self.eps)


class BatchNorm(Normalization):
    """`batch_norm` as a layer, whose state is `running_mean` and `running_var`, in at least float32.

    `momentum` is the share of each batch in them, as in PyTorch. Keras's 0.99 is 0.01 here.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        input_size: int | None = None,
        *,
        momentum: float = 0.1,
        eps: float = 1e-5,
        affine: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.momentum = real(momentum, "BatchNorm", "momentum", 0, 1)
        self._configure(eps, affine, affine)
        super().__init__(input_size, name, dtype)

    def _specs(self, size: int) -> dict[str, Spec | None]:
        mean, variance = Spec((size,), initializers.zeros, False), Spec((size,), initializers.ones, False)
        return super()._specs(size) | {"running_mean": mean, "running_var": variance}

    def _averages(self) -> Sequence[Tensor]:
        return (self.running_mean, self.running_var) if self._is_built() else ()

    def forward(self, x: ArrayLike) -> Tensor:
        x = self._sized(x, "...", "batch", "channels")
        is_training = self.training and here.frame.mode.transform != "build"
        if is_training and x.size < 2 * x.shape[-1]:
            raise MisfitError(self, f"got an input of shape {x.shape}, but wants more than one example; or call eval()")
        state = self.running_mean, self.running_var, self.weight, self.bias
        return batch_norm(x, *state, training=is_training, momentum=self.momentum, eps=self.eps)
