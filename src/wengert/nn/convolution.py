"""Convolutions and transposed convolutions of arrays whose channels come last."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.windows import (
    Padding,
    WindowError,
    WindowOptions,
    as_padding,
    as_per_axis,
    convolve,
    input_axis_names,
)
from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import Ints, Shape, as_positive_int
from wengert.nn import initializers
from wengert.nn.initializers import Initializer
from wengert.nn.layer import Activation, LazyLayer, as_activation
from wengert.nn.machinery.uninitialized import VariableSpec, VariableSpecs
from wengert.nn.module import LayerError
from wengert.nn.positional_arguments import allow_at_most, on_positional_args
from wengert.tensors.operands import ArrayLike
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.compiled import library_jit
from wengert.utils.arguments import as_flag
from wengert.utils.habit_hooks import explains_arguments

ConvOptions = tuple[Ints, Padding, Ints, int]  # the stride, the padding, the dilation and the number of groups


class _Convolution(NamedTuple):
    """The checked options of a convolution. `output_padding` is None unless the convolution is transposed."""

    caller: str
    sliding: WindowOptions
    groups: int
    output_padding: Shape | None


def _convolve(convolution: _Convolution, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    caller, sliding, groups, output_padding = convolution
    sizes, window = x.shape[1:-1], weight.shape[:-2]
    if output_padding is not None:  # the window of a transposed convolution slides over the result
        sizes = _transposed_output_sizes(sizes, window, sliding, output_padding)
    y = convolve(x, weight, sliding.layout(sizes, window, caller), groups, is_transposed=output_padding is not None)
    return y if bias is None else y + bias


# A convolution runs compiled even in eager code, with the same code for all batch sizes and spatial sizes of `x`.
_jitted_convolve = library_jit(_convolve, "convolve", 0, dynamic={1: slice(-1)})


@computes_half_in_float32
def _conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    spatial_dims: int,
    options: ConvOptions,
    output_padding: Ints | None = None,
) -> Tensor:
    """Check the arguments and convolve. The convolution is transposed if `output_padding` is not None."""
    stride, padding, dilation, groups = options
    is_transposed = output_padding is not None
    caller = f"conv_transpose{spatial_dims}d" if is_transposed else f"conv{spatial_dims}d"
    if bias is None:
        x, weight = promote_args(caller, x, weight, inexact=True)
    else:
        x, weight, bias = promote_args(caller, x, weight, bias, inexact=True)
    groups = as_positive_int(groups, caller, "groups")
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: dtype {x.dtype} is not supported; convolve the real and imaginary parts")
    if (
        x.ndim != spatial_dims + 2
        or weight.ndim != spatial_dims + 2
        or x.shape[-1] != (weight.shape[-1] if is_transposed else weight.shape[-2] * groups)
        or weight.shape[-1] % groups
    ):
        channel_axes = "outputs / groups, channels" if is_transposed else "channels / groups, outputs"
        raise ValueError(
            f"{caller}: with {groups} groups, shapes {x.shape} and {weight.shape} do not fit; the input must be "
            f"({', '.join(input_axis_names(spatial_dims))}) and the weight (*window, {channel_axes})"
        )
    output_channels = weight.shape[-2] * groups if is_transposed else weight.shape[-1]
    if bias is not None and bias.shape != (output_channels,):
        raise ValueError(f"{caller}: bias must have shape {(output_channels,)}, not {bias.shape}")
    sliding = WindowOptions.parse(spatial_dims, stride, padding, dilation, caller)
    extras = None if output_padding is None else _as_output_padding(output_padding, sliding, caller)
    return _jitted_convolve(_Convolution(caller, sliding, groups, extras), x, weight, bias)


def _as_output_padding(output_padding: Ints, sliding: WindowOptions, caller: str) -> Shape:
    extras = as_per_axis(output_padding, len(sliding.stride), caller, "output_padding", minimum=0)
    is_same = sliding.padding == "same"
    if any(extra >= (1 if is_same else step) for extra, step in zip(extras, sliding.stride, strict=True)):
        raise ValueError(
            f'{caller}: output_padding must be less than the stride, and 0 with "same", not {output_padding}'
        )
    return extras


def _transposed_output_sizes(input_sizes: Shape, window: Shape, sliding: WindowOptions, extras: Shape) -> Shape:
    """Return the spatial sizes that an ordinary convolution with these options would reduce to `input_sizes`.

    `extras` is the `output_padding` of each axis.
    """
    strides, widths, dilations = sliding
    if isinstance(widths, str):
        return tuple(size * step for size, step in zip(input_sizes, strides, strict=True))
    return tuple(
        (size - 1) * strides[n] + (window[n] - 1) * dilations[n] + 1 + extras[n] - sum(widths[n])
        for n, size in enumerate(input_sizes)
    )


@explains_arguments
def conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve `(batch, length, channels)` with `weight`, and return `(batch, new length, outputs)`.

    `weight` is `(window, channels / groups, outputs)`, and the other arguments are as for `conv2d`. A padding of
    `[(window - 1, 0)]` makes the convolution causal.

    >>> wg.nn.conv1d(wg.ones((1, 4, 1)), wg.ones((3, 1, 1)), padding=[(2, 0)]).flatten().tolist()
    [1.0, 2.0, 3.0, 3.0]
    """
    return _conv(x, weight, bias, 1, (stride, padding, dilation, groups))


@explains_arguments
def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve a batch of images with `weight`, and return `(batch, new height, new width, outputs)`.

    As in other neural network libraries, the weight is not flipped, so strictly this is a cross-correlation.

    Args:
        x: The images, `(batch, height, width, channels)`.
        weight: `(window height, window width, channels / groups, outputs)`.
        bias: `(outputs,)`, or None.
        stride: The step between windows: one number, or one for each spatial axis.
        padding: The zeros to put around `x`. "valid" adds none, and "same" adds enough for `ceil(size / stride)`
            results along each axis. Otherwise it is one width, or for each axis a width or a `(before, after)` pair.
        dilation: The step between the elements of a window: one number, or one for each spatial axis.
        groups: The number of groups that the channels and the outputs are split into. Each group of outputs depends
            on one group of channels. As many groups as channels give a depthwise convolution.

    >>> wg.nn.conv2d(wg.ones((1, 8, 8, 3)), wg.ones((3, 3, 3, 16)), stride=2, padding="same").shape
    (1, 4, 4, 16)
    """
    return _conv(x, weight, bias, 2, (stride, padding, dilation, groups))


@explains_arguments
def conv_transpose1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = "valid",
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Apply the transpose of `conv1d` to `(batch, length, channels)`, and return `(batch, new length, outputs)`.

    `weight` is `(window, outputs / groups, channels)`, and the other arguments are as for `conv_transpose2d`.

    >>> wg.nn.conv_transpose1d(wg.tensor([[[1.0], [2.0]]]), wg.ones((2, 1, 1)), stride=2).flatten().tolist()
    [1.0, 1.0, 2.0, 2.0]
    """
    return _conv(x, weight, bias, 1, (stride, padding, dilation, groups), output_padding)


@explains_arguments
def conv_transpose2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = "valid",
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Apply the transpose of `conv2d`, which enlarges images, and return `(batch, new height, new width, outputs)`.

    This is the gradient of `conv2d` with respect to its input, for the same weight and options.

    Args:
        x: The images, `(batch, height, width, channels)`.
        weight: `(window height, window width, outputs / groups, channels)`.
        bias: `(outputs,)`, or None.
        stride: As for `conv2d`. It is roughly the factor by which the images grow.
        padding: As for `conv2d`, so widths are removed from the result. With "same", each size becomes `size * stride`.
        output_padding: A number to add to each size of the result, less than `stride`. With a stride, `conv2d` maps
            several sizes to the same size, and this chooses among them. It must be 0 with "same".
        dilation: As for `conv2d`.
        groups: As for `conv2d`.

    >>> wg.nn.conv_transpose2d(wg.ones((1, 4, 4, 16)), wg.ones((3, 3, 3, 16)), stride=2, padding="same").shape
    (1, 8, 8, 3)
    """
    return _conv(x, weight, bias, 2, (stride, padding, dilation, groups), output_padding)


_check_positional_args = allow_at_most(
    2, "kernel_size", "pass filters and kernel_size without the input's channels, as in {call}, and stride= by keyword"
)


class ConvolutionLayer(LazyLayer):
    """The base class of the convolution layers."""

    weight: Tensor
    bias: Tensor | None
    output_padding: Ints | None = None  # None unless the convolution is transposed
    _spatial_dims: ClassVar[int]

    @on_positional_args(_check_positional_args)
    def __init__(
        self,
        filters: int,
        kernel_size: Ints,
        *,
        stride: Ints = 1,
        padding: Padding = "valid",
        dilation: Ints = 1,
        groups: int = 1,
        activation: Activation = None,
        bias: bool = True,
        weight_init: Initializer | None = None,
        input_size: int | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        caller, spatial_dims = self._class_name, self._spatial_dims
        self.filters = as_positive_int(filters, caller, "filters")
        self.groups = as_positive_int(groups, caller, "groups")
        if filters % groups:
            raise ValueError(f"{caller}: {filters} filters cannot be split into {groups} groups")
        self.kernel_size = as_per_axis(kernel_size, spatial_dims, caller, "kernel_size")
        self.stride = as_per_axis(stride, spatial_dims, caller, "stride")
        self.padding = as_padding(padding, spatial_dims, caller)
        self.dilation = as_per_axis(dilation, spatial_dims, caller, "dilation")
        self.activation = as_activation(activation, caller)
        self._has_bias = as_flag(bias, caller, "bias")
        super().__init__(input_size, name, dtype, weight_init)

    def _check_input_size(self, input_size: int) -> None:
        if input_size % self.groups:
            raise LayerError(self, f"{input_size} channels cannot be split into {self.groups} groups")

    def _variable_specs(self, input_size: int) -> VariableSpecs:
        if self.output_padding is None:
            channel_axes = (input_size // self.groups, self.filters)
        else:
            channel_axes = (self.filters // self.groups, input_size)
        return {
            "weight": VariableSpec((*self.kernel_size, *channel_axes)),
            "bias": VariableSpec((self.filters,), initializers.zeros) if self._has_bias else None,
        }

    def _extra_repr(self) -> str:
        stride = f", stride={self.stride}" if max(self.stride) > 1 else ""
        return f"{self.filters}, {self.kernel_size}{stride}"

    def _check_channels_last(self, shape: Shape) -> None:
        """Raise for square images in PyTorch's layout, whose width the layer would silently take for the channels."""
        # Gray images have 1 channel, and color images 3. Below 16, two equal sizes may well be a width and a channel
        # count that are equal by chance.
        if len(shape) == 4 and shape[1] in (1, 3) and shape[2] == shape[3] >= 16:
            raise LayerError(
                self,
                f"got an input of shape {shape}, which looks like images with their channels first; pass "
                f"wg.moveaxis(x, 1, -1), or give input_size={shape[3]} if the channels are last",
            )

    def forward(self, x: ArrayLike) -> Tensor:
        """Map `(batch, *spatial sizes, channels)` to `(batch, *new sizes, filters)`."""
        axes = input_axis_names(self._spatial_dims)
        if self._uninitialized is not None:
            self._check_channels_last(self._as_input(x, *axes).shape)
        x = self._prepare_input(x, *axes)
        options = (self.stride, self.padding, self.dilation, self.groups)
        try:
            y = _conv(x, self.weight, self.bias, self._spatial_dims, options, self.output_padding)
        except WindowError as error:
            raise LayerError(self, f"got an input of shape {x.shape}, but {error.reason}") from None
        return y if self.activation is None else self.activation(y)


class TransposedConvolutionLayer(ConvolutionLayer):
    """The base class of the transposed convolution layers, which also take `output_padding`."""

    @on_positional_args(_check_positional_args)
    def __init__(
        self,
        filters: int,
        kernel_size: Ints,
        *,
        stride: Ints = 1,
        padding: Padding = "valid",
        output_padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        activation: Activation = None,
        bias: bool = True,
        weight_init: Initializer | None = None,
        input_size: int | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.output_padding = as_per_axis(
            output_padding, self._spatial_dims, self._class_name, "output_padding", minimum=0
        )
        super().__init__(
            filters,
            kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            activation=activation,
            bias=bias,
            weight_init=weight_init,
            input_size=input_size,
            name=name,
            dtype=dtype,
        )


class Conv1D(ConvolutionLayer):
    """A convolution layer for sequences, which maps `(batch, length, channels)` to `(batch, new length, filters)`.

    It takes the same arguments as `Conv2D`. A padding of `[(kernel_size - 1, 0)]` makes it causal.

    Attributes:
        weight: `(kernel_size, channels / groups, filters)`, initially Glorot-uniform.
        bias: `(filters,)`, initially 0. None without a bias.

    >>> wg.nn.Conv1D(8, 3)(wg.ones((2, 10, 4))).shape
    (2, 8, 8)
    """

    _spatial_dims = 1


class Conv2D(ConvolutionLayer):
    """A convolution layer, which maps `(batch, height, width, channels)` to `(batch, new height, new width, filters)`.

    Args:
        filters: The number of output channels.
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The step between windows: one number, or one for each spatial axis.
        padding: "valid" for none, "same" for `ceil(size / stride)` results along each axis, or widths as for `conv2d`.
        dilation: The step between the elements of a window.
        groups: The number of groups that the channels and the filters are split into, as for `conv2d`.
        activation: A function to apply to the result, such as `nn.relu`.
        bias: Whether to add a bias.
        weight_init: The initializer of `weight`. The default is `initializers.glorot_uniform()`.
        input_size: The number of input channels. If it is given, the weights are created at once, and otherwise by the
            first call.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of the weights, to which the input is converted. The default is the default float dtype.

    Attributes:
        weight: `(window height, window width, channels / groups, filters)`.
        bias: `(filters,)`, initially 0. None without a bias.

    >>> wg.nn.Conv2D(16, 3, stride=2, padding="same")(wg.ones((1, 8, 8, 3))).shape
    (1, 4, 4, 16)
    """

    _spatial_dims = 2


class Conv1DTranspose(TransposedConvolutionLayer):
    """A layer that applies `conv_transpose1d`, and maps `(batch, length, channels)` to `(batch, new length, filters)`.

    It takes the same arguments as `Conv1D`, and `output_padding` as for `conv_transpose2d`.

    Attributes:
        weight: `(kernel_size, filters / groups, channels)`, initially Glorot-uniform.
        bias: `(filters,)`, initially 0. None without a bias.

    >>> wg.nn.Conv1DTranspose(4, 3)(wg.ones((2, 8, 8))).shape
    (2, 10, 4)
    """

    _spatial_dims = 1


class Conv2DTranspose(TransposedConvolutionLayer):
    """A layer that enlarges `(batch, height, width, channels)` to `(batch, new height, new width, filters)`.

    It takes the same arguments as `Conv2D`, and `output_padding`. `conv_transpose2d` says how they affect the sizes.

    Attributes:
        weight: `(window height, window width, filters / groups, channels)`, initially Glorot-uniform.
        bias: `(filters,)`, initially 0. None without a bias.

    >>> wg.nn.Conv2DTranspose(3, 3, stride=2, padding="same")(wg.ones((1, 4, 4, 16))).shape
    (1, 8, 8, 3)
    """

    _spatial_dims = 2
