"""Layer, RMS, group and batch normalization, as functions and as layers. The features are on the last axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from wengert.arrays.elementwise import isinf, sqrt, where
from wengert.arrays.precision import computes_half_in_float32
from wengert.core.dtypes import DTypeLike, compute_dtype
from wengert.core.shapes import as_positive_int
from wengert.nn import initializers
from wengert.nn.layer import LazyLayer
from wengert.nn.machinery.dry_run import is_dry_run
from wengert.nn.machinery.uninitialized import VariableSpec, VariableSpecs
from wengert.nn.module import LayerError
from wengert.nn.standardization import divide_by_rms, standardize
from wengert.tensors.operands import ArrayLike
from wengert.tensors.promotion import as_inexact, as_tensor_like
from wengert.tensors.scalar_arguments import check_real, check_real_scalar
from wengert.tensors.tensor import Tensor
from wengert.utils.habit_hooks import explains_arguments


def _as_real_input(x: ArrayLike, eps: float, caller: str, needs_batch_axis: bool = False) -> Tensor:
    """Check `x` and `eps`, and return `x` as a tensor of real floats."""
    check_real_scalar(eps, caller, "eps")
    x = as_inexact(x, caller)
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: dtype {x.dtype} is not supported; normalize the real and imaginary parts")
    if x.ndim < (2 if needs_batch_axis else 1):
        axes = "(batch, ..., features)" if needs_batch_axis else "(..., features)"
        raise ValueError(f"{caller}: the input must be {axes}, not of shape {x.shape}")
    return x


def _as_per_feature(values: ArrayLike, x: Tensor, caller: str, argument: str) -> Tensor:
    """Return `values` in the dtype of `x`, and raise unless there is one value for each feature of `x`."""
    values = as_tensor_like(x, values, caller, x.dtype)
    if values.shape != x.shape[-1:]:
        raise ValueError(
            f"{caller}: for shape {x.shape}, {argument} must have shape {x.shape[-1:]}, not {values.shape}"
        )
    return values


def _scale_and_shift(x: Tensor, weight: ArrayLike | None, bias: ArrayLike | None, caller: str) -> Tensor:
    x = x if weight is None else x * _as_per_feature(weight, x, caller, "weight")
    return x if bias is None else x + _as_per_feature(bias, x, caller, "bias")


def _check_not_normalized_shape(weight: ArrayLike | None, x: Tensor, caller: str) -> None:
    """Raise for PyTorch's `layer_norm(x, (features,))`, whose second argument is a shape."""
    if (
        isinstance(weight, tuple | list)
        and all(type(n) is int for n in weight)
        and tuple(weight) == x.shape[-len(weight) :]
    ):
        raise TypeError(
            f"{caller}: the second argument is the weight, but {weight} is PyTorch's normalized_shape; leave it out, "
            "since the last axis is normalized"
        )


@computes_half_in_float32
def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, with the mean and the variance of the last axis.

    Args:
        x: The input, `(..., features)`.
        weight: `(features,)`, or None.
        bias: `(features,)`, or None.
        eps: A small number that is added to the variance.

    >>> wg.nn.layer_norm(wg.tensor([[1.0, 3.0]]), eps=0.0).tolist()
    [[-1.0, 1.0]]
    """
    x = _as_real_input(x, eps, "layer_norm")
    _check_not_normalized_shape(weight, x, "layer_norm")
    y, _ = standardize(x, (-1,), eps)
    return _scale_and_shift(y, weight, bias, "layer_norm")


@computes_half_in_float32
def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6) -> Tensor:
    """Return `x / sqrt(mean(x**2) + eps) * weight`, with the mean taken over the last axis.

    Args:
        x: The input, `(..., features)`.
        weight: `(features,)`, or None.
        eps: A small number that is added to the mean square.

    >>> wg.nn.rms_norm(wg.tensor([[4.0, -4.0]]), eps=0.0).tolist()
    [[1.0, -1.0]]
    """
    x = _as_real_input(x, eps, "rms_norm")
    _check_not_normalized_shape(weight, x, "rms_norm")
    return _scale_and_shift(divide_by_rms(x, eps), weight, None, "rms_norm")


@computes_half_in_float32
def group_norm(
    x: ArrayLike, groups: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Normalize each group of channels of each example to mean 0 and variance 1, and then apply `weight` and `bias`.

    Args:
        x: The input, `(batch, ..., channels)`. The statistics of a group cover all axes but the first.
        groups: The number of groups of consecutive channels. It must divide the number of channels.
        weight: `(channels,)`, or None.
        bias: `(channels,)`, or None.
        eps: A small number that is added to the variance.

    >>> wg.nn.group_norm(wg.tensor([[1.0, 3.0, 8.0, 0.0]]), 2, eps=0.0).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """
    x = _as_real_input(x, eps, "group_norm", needs_batch_axis=True)
    if x.shape[-1] % as_positive_int(groups, "group_norm", "groups"):
        raise ValueError(f"group_norm: the channels of shape {x.shape} cannot be split into {groups} groups")
    grouped = x.reshape(x.shape[0], math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    y, _ = standardize(grouped, (1, 3), eps)
    return _scale_and_shift(y.reshape(x.shape), weight, bias, "group_norm")


@explains_arguments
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
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, with a mean and a variance for each channel.

    Args:
        x: The input, `(batch, ..., channels)`.
        running_mean: A tensor of shape `(channels,)`. In training it is updated in place.
        running_var: A tensor of shape `(channels,)`. In training it is updated in place, with the unbiased variance.
        weight: `(channels,)`, or None.
        bias: `(channels,)`, or None.
        training: If True, use the statistics of `x` over all axes but the last. If False, use the running statistics.
        momentum: Training sets each running statistic to `(1 - momentum) * old + momentum * that of the batch`.
        eps: A small number that is added to the variance.

    >>> mean, var = wg.zeros(1), wg.ones(1)
    >>> y = wg.nn.batch_norm(wg.tensor([[1.0], [3.0]]), mean, var, training=True, momentum=0.5, eps=0.0)
    >>> y.tolist(), mean.tolist(), var.tolist()
    ([[-1.0], [1.0]], [1.0], [1.5])
    """
    caller = "batch_norm"
    x = _as_real_input(x, eps, caller, needs_batch_axis=True)
    result_dtype = x.dtype
    x = x.astype(compute_dtype(result_dtype))
    old_mean = _as_per_feature(running_mean, x, caller, "running_mean")
    old_variance = _as_per_feature(running_var, x, caller, "running_var")
    if not training:
        # A variance that has overflowed would silently turn every input into 0.
        factor = where(isinf(old_variance), math.nan, 1 / sqrt(old_variance + eps))
        return _scale_and_shift((x - old_mean) * factor, weight, bias, caller).astype(result_dtype)
    count = math.prod(x.shape[:-1])
    if count < 2:
        raise ValueError(f"{caller}: training needs more than one value for each channel, but the shape is {x.shape}")
    y, scaled_moments = standardize(x, tuple(range(x.ndim - 1)), eps)
    y = _scale_and_shift(y, weight, bias, caller)
    # These are the moments times `momentum`. That product may be finite where the variance itself overflows.
    scaled_mean, scaled_variance = scaled_moments(momentum)
    running_mean.assign((1 - momentum) * old_mean + scaled_mean.detach().flatten())
    running_var.assign((1 - momentum) * old_variance + count / (count - 1) * scaled_variance.detach().flatten())
    return y.astype(result_dtype)


class NormalizationLayer(LazyLayer):
    """The base class of the normalization layers, which have an optional weight and bias for each feature."""

    weight: Tensor | None
    bias: Tensor | None

    def _set_options(self, eps: float, *, has_weight: bool, has_bias: bool) -> None:
        self.eps = check_real(eps, self._class_name, "eps", 0)
        self._has_weight = has_weight
        self._has_bias = has_bias

    def _variable_specs(self, input_size: int) -> VariableSpecs:
        return {
            "weight": VariableSpec((input_size,), initializers.ones) if self._has_weight else None,
            "bias": VariableSpec((input_size,), initializers.zeros) if self._has_bias else None,
        }


class LayerNorm(NormalizationLayer):
    """A layer that normalizes `(..., features)` to mean 0 and variance 1 along the last axis, with `layer_norm`.

    Args:
        input_size: The number of features. If it is given, the weights are created at once, and otherwise by the first
            call.
        eps: A small number that is added to the variance.
        affine: Whether to learn `weight` and `bias`. Without it, both are None.
        bias: Whether to learn `bias`, if `affine` is True.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of the weights, to which the input is converted. The default is the default float dtype.

    Attributes:
        weight: `(features,)`, initially 1.
        bias: `(features,)`, initially 0.

    >>> wg.nn.LayerNorm(eps=0.0)(wg.tensor([[1.0, 3.0]])).tolist()
    [[-1.0, 1.0]]
    """

    @explains_arguments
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
        self._set_options(eps, has_weight=affine, has_bias=affine and bias)
        super().__init__(input_size, name, dtype)

    def forward(self, x: ArrayLike) -> Tensor:
        """Normalize `(..., features)` along its last axis."""
        return layer_norm(self._prepare_input(x, "...", "features"), self.weight, self.bias, eps=self.eps)


class RMSNorm(NormalizationLayer):
    """A layer that divides `(..., features)` by its root mean square along the last axis, with `rms_norm`.

    Args:
        input_size: The number of features. If it is given, the weights are created at once, and otherwise by the first
            call.
        eps: A small number that is added to the mean square.
        affine: Whether to learn `weight`. Without it, `weight` is None.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of the weights, to which the input is converted. The default is the default float dtype.

    Attributes:
        weight: `(features,)`, initially 1.

    >>> wg.nn.RMSNorm(eps=0.0)(wg.tensor([[4.0, -4.0]])).tolist()
    [[1.0, -1.0]]
    """

    @explains_arguments
    def __init__(
        self,
        input_size: int | None = None,
        *,
        eps: float = 1e-6,
        affine: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_options(eps, has_weight=affine, has_bias=False)
        super().__init__(input_size, name, dtype)

    def forward(self, x: ArrayLike) -> Tensor:
        """Normalize `(..., features)` along its last axis."""
        return rms_norm(self._prepare_input(x, "...", "features"), self.weight, eps=self.eps)


class GroupNorm(NormalizationLayer):
    """A layer that normalizes each group of channels of each example in `(batch, ..., channels)`, with `group_norm`.

    Args:
        groups: The number of groups of consecutive channels. It must divide the number of channels.
        input_size: The number of channels. If it is given, the weights are created at once, and otherwise by the first
            call.
        eps: A small number that is added to the variance.
        affine: Whether to learn `weight` and `bias`. Without it, both are None.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of the weights, to which the input is converted. The default is the default float dtype.

    Attributes:
        weight: `(channels,)`, initially 1.
        bias: `(channels,)`, initially 0.

    >>> wg.nn.GroupNorm(2)(wg.ones((1, 8, 8, 6))).shape
    (1, 8, 8, 6)
    """

    @explains_arguments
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
        self._set_options(eps, has_weight=affine, has_bias=affine)
        super().__init__(input_size, name, dtype)

    def _check_input_size(self, input_size: int) -> None:
        if input_size % self.groups:
            raise LayerError(self, f"{input_size} channels cannot be split into {self.groups} groups")

    def _extra_repr(self) -> str:
        return str(self.groups)

    def forward(self, x: ArrayLike) -> Tensor:
        """Normalize each group of channels of `(batch, ..., channels)`."""
        x = self._prepare_input(x, "batch", "...", "channels")
        return group_norm(x, self.groups, self.weight, self.bias, eps=self.eps)


class BatchNorm(NormalizationLayer):
    """A layer that normalizes each channel of `(batch, ..., channels)` over all other axes, with `batch_norm`.

    In training mode it uses the statistics of the batch, and updates its running statistics. After `eval()` it uses the
    running statistics.

    Args:
        input_size: The number of channels. If it is given, the weights are created at once, and otherwise by the first
            call.
        momentum: The weight of each new batch in the running statistics, as in PyTorch. Keras's 0.99 is 0.01 here.
        eps: A small number that is added to the variance.
        affine: Whether to learn `weight` and `bias`. Without it, both are None.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of the weights, to which the input is converted. The default is the default float dtype.

    Attributes:
        weight: `(channels,)`, initially 1.
        bias: `(channels,)`, initially 0.
        running_mean: `(channels,)`, initially 0. It is saved but not trained, and is kept in at least float32.
        running_var: Like `running_mean`, but initially 1.

    >>> layer = wg.nn.BatchNorm(momentum=0.5)
    >>> y = layer(wg.tensor([[1.0], [3.0]]))
    >>> layer.running_mean.tolist()
    [1.0]
    """

    running_mean: Tensor
    running_var: Tensor

    @explains_arguments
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
        self.momentum = check_real(momentum, "BatchNorm", "momentum", 0, 1)
        self._set_options(eps, has_weight=affine, has_bias=affine)
        super().__init__(input_size, name, dtype)

    def _variable_specs(self, input_size: int) -> VariableSpecs:
        return super()._variable_specs(input_size) | {
            "running_mean": VariableSpec((input_size,), initializers.zeros, trainable=False),
            "running_var": VariableSpec((input_size,), initializers.ones, trainable=False),
        }

    def _running_statistics(self) -> Sequence[Tensor]:
        return (self.running_mean, self.running_var) if self._uninitialized is None else ()

    def forward(self, x: ArrayLike) -> Tensor:
        """Normalize `(batch, ..., channels)`. In training mode, also update the running statistics."""
        x = self._prepare_input(x, "batch", "...", "channels")
        is_training = self.training and not is_dry_run()  # so that `build` accepts a batch of one example
        if is_training and x.size < 2 * x.shape[-1]:
            raise LayerError(self, f"got an input of shape {x.shape}, but wants more than one example; or call eval()")
        variables = self.running_mean, self.running_var, self.weight, self.bias
        return batch_norm(x, *variables, training=is_training, momentum=self.momentum, eps=self.eps)
