"""Layers that standardise their input, whose last axis holds the features. `weight` starts at 1 and `bias` at 0."""

from __future__ import annotations

import math
from collections.abc import Sequence

from wengert.arrays.elementwise import isinf, sqrt, where
from wengert.core.dtypes import DTypeLike, compute_dtype
from wengert.core.shapes import as_positive_int
from wengert.nn import initializers
from wengert.nn.layer import Spec, Weighted
from wengert.nn.module import MisfitError
from wengert.nn.standardising import (
    as_features,
    group_norm,
    layer_norm,
    per_feature,
    rms_norm,
    scale_and_shift,
    standardised,
)
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike
from wengert.tensors.scalar_arguments import real
from wengert.tensors.tensor import Tensor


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
    given = as_features(x, eps, caller, 2)
    x, count = given.astype(compute_dtype(given.dtype)), math.prod(given.shape[:-1])
    old_mean, old_variance = (
        per_feature(running_mean, x, caller, "running_mean"),
        per_feature(running_var, x, caller, "running_var"),
    )
    if not training:
        # A variance that has overflowed would silently turn every input into 0.
        factor = where(isinf(old_variance), math.nan, 1 / sqrt(old_variance + eps))
        return scale_and_shift((x - old_mean) * factor, weight, bias, caller).astype(given.dtype)
    if count < 2:
        raise ValueError(f"{caller}: training needs more than one value for each channel, but the shape is {x.shape}")
    y, moments = standardised(x, tuple(range(x.ndim - 1)), eps)
    y = scale_and_shift(y, weight, bias, caller)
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
        self.groups = as_positive_int(groups, "GroupNorm", "groups")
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
        is_training = self.training and thread_state.frame.mode.transform != "build"
        if is_training and x.size < 2 * x.shape[-1]:
            raise MisfitError(self, f"got an input of shape {x.shape}, but wants more than one example; or call eval()")
        state = self.running_mean, self.running_var, self.weight, self.bias
        return batch_norm(x, *state, training=is_training, momentum=self.momentum, eps=self.eps)
