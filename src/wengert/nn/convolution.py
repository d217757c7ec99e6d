"""Convolutions of arrays with their channels last. They run compiled, also in eager code."""

from __future__ import annotations

from typing import ClassVar

from wengert.arrays.precision import rounded_once
from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import Ints, Shape, as_positive_int
from wengert.core.values import Value
from wengert.nn import initializers
from wengert.nn.conventions import at_most, positionals
from wengert.nn.initializers import Initializer
from wengert.nn.layer import Activation, Spec, Weighted, checked_activation
from wengert.nn.module import MisfitError
from wengert.nn.sliding import Padding, WindowError, as_padding, axis_names, for_each_axis, geometry
from wengert.ops.convolution import IMAGE, Convolve
from wengert.ops.shaping import moveaxis, reshape
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.jit.compiled import Compiled


def _grouped(x: Tensor, groups: int) -> Value:
    """With the last axis cut into groups, which come first."""
    value = reshape(to_value(x, "conv"), (*x.shape[:-1], groups, x.shape[-1] // groups))
    return moveaxis(value, x.ndim - 1, 0)


def _apply(op: Convolve, groups: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    a, b = _grouped(x, groups), _grouped(weight, groups)
    y = moveaxis(op(b, a) if op.gives == IMAGE else op(a, b), 0, x.ndim - 1)
    result = wrap(reshape(y, (*y.shape[:-2], groups * y.shape[-1])))
    return result if bias is None else result + bias


_compiled = Compiled(_apply, (0, 1), ours="convolve")


@rounded_once
def _convolve(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    count: int,
    options: tuple[Ints, Padding, Ints, int],
    output_padding: Ints | None = None,
) -> Tensor:
    """With an `output_padding`, the transposed one."""
    (stride, padding, dilation, groups), is_transposed = options, output_padding is not None
    caller = f"conv{'_transpose' * is_transposed}{count}d"
    x, weight, *biases = promote_args(caller, x, weight, *[] if bias is None else [bias], inexact=True)
    groups = as_positive_int(groups, caller, "groups")
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: dtype {x.dtype} is not supported; convolve the real and imaginary parts")
    layout = "outputs / groups, channels" if is_transposed else "channels / groups, outputs"
    channels = 0 if weight.ndim < 2 else weight.shape[-1] if is_transposed else weight.shape[-2] * groups
    if x.ndim != count + 2 or weight.ndim != count + 2 or x.shape[-1] != channels or weight.shape[-1] % groups:
        raise ValueError(
            f"{caller}: with {groups} groups, shapes {x.shape} and {weight.shape} do not fit; the input must be "
            f"({', '.join(axis_names(count))}) and the weight (*window, {layout})"
        )
    outputs = weight.shape[-2] * groups if is_transposed else weight.shape[-1]
    if biases and biases[0].shape != (outputs,):
        raise ValueError(f"{caller}: bias must have shape {(outputs,)}, not {biases[0].shape}")
    sizes, window = x.shape[1:-1], weight.shape[:-2]
    if output_padding is None:
        op = Convolve(geometry(sizes, window, stride, padding, dilation, caller))
    else:
        sizes = _grown(sizes, window, options, output_padding, caller)
        op = Convolve(geometry(sizes, window, stride, padding, dilation, caller), IMAGE)
    return _compiled(op, groups, x, weight, biases[0] if biases else None)


def _grown(
    places: tuple[int, ...], window: tuple[int, ...], options: tuple[Ints, Padding, Ints, int], extra: Ints, caller: str
) -> tuple[int, ...]:
    """The sizes from which a convolution would make `places`."""
    count = len(places)
    strides, widths = for_each_axis(options[0], count, caller, "stride"), as_padding(options[1], count, caller)
    dilations, extras = (
        for_each_axis(options[2], count, caller, "dilation"),
        for_each_axis(extra, count, caller, "output_padding", 0),
    )
    if any(more >= (1 if isinstance(widths, str) else step) for more, step in zip(extras, strides, strict=True)):
        raise ValueError(f'{caller}: output_padding must be less than the stride, and 0 with "same", not {extra}')
    if isinstance(widths, str):
        return tuple(n * step for n, step in zip(places, strides, strict=True))
    rows = zip(places, strides, window, dilations, extras, widths, strict=True)
    return tuple((n - 1) * step + (size - 1) * gap + 1 + more - sum(pair) for n, step, size, gap, more, pair in rows)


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
    """Like `conv2d`, for `(batch, length, channels)`. A padding of `[(width - 1, 0)]` makes it causal."""
    return _convolve(x, weight, bias, 1, (stride, padding, dilation, groups))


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
    """The product of `weight` with each window of `x`. As in all neural networks, the weight is not flipped.

    Args:
        x: Images, `(batch, height, width, channels)`.
        weight: `(window height, window width, channels / groups, outputs)`.
        bias: `(outputs,)`.
        stride: The step between windows: one number, or one for each axis.
        padding: The zeros around `x`: "valid" for none, "same" for `ceil(size / stride)` results, one width, or for
            each axis a width or a pair of them.
        dilation: The step within a window.
        groups: The channels and the outputs are cut into this many parts, which are convolved pair by pair.

    >>> wg.nn.conv2d(wg.ones((1, 8, 8, 3)), wg.ones((3, 3, 3, 16)), stride=2, padding="same").shape
    (1, 4, 4, 16)
    """
    return _convolve(x, weight, bias, 2, (stride, padding, dilation, groups))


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
    """Like `conv_transpose2d`, for `(batch, length, channels)`."""
    return _convolve(x, weight, bias, 1, (stride, padding, dilation, groups), output_padding)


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
    """The transpose of `conv2d` with the same weight and options, which makes images larger.

    So `weight` is `(window height, window width, outputs / groups, channels)`. With "same" each size grows by the
    factor `stride`. Otherwise `output_padding`, which is less than the stride, adds to the least size that fits.
    """
    return _convolve(x, weight, bias, 2, (stride, padding, dilation, groups), output_padding)


_TWO_SIZES = at_most(2, "pass filters and kernel_size, without the input's channels, and stride= by keyword")


class Convolution(Weighted):
    weight: Tensor
    bias: Tensor | None
    output_padding: Ints | None = None
    _count: ClassVar[int]

    @positionals(_TWO_SIZES)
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
        caller, count = self._caller, self._count
        self.filters, self.groups = (
            as_positive_int(filters, caller, "filters"),
            as_positive_int(groups, caller, "groups"),
        )
        if filters % groups:
            raise ValueError(f"{caller}: {filters} filters cannot be cut into {groups} groups")
        self.kernel_size = for_each_axis(kernel_size, count, caller, "kernel_size")
        self.stride, self.padding = for_each_axis(stride, count, caller, "stride"), as_padding(padding, count, caller)
        self.dilation = for_each_axis(dilation, count, caller, "dilation")
        self.activation = checked_activation(activation, caller)
        self._will_start(bias, weight_init)
        super().__init__(input_size, name, dtype)

    def _refuse(self, size: int) -> str | None:
        return f"{size} channels cannot be cut into {self.groups} groups" if size % self.groups else None

    def _specs(self, size: int) -> dict[str, Spec | None]:
        inner, outer = (size, self.filters) if self.output_padding is None else (self.filters, size)
        bias = Spec((self.filters,), initializers.zeros) if self._has_bias else None
        return {"weight": Spec((*self.kernel_size, inner // self.groups, outer), self._weight_init), "bias": bias}

    def _settings(self) -> str:
        return f"{self.filters}, {self.kernel_size}" + f", stride={self.stride}" * (max(self.stride) > 1)

    def _refuse_channels_first(self, shape: Shape) -> None:
        """Before the layer learns its number of channels from what is the width of a square picture."""
        if len(shape) == 4 and shape[1] in (1, 3) and shape[2] == shape[3] >= 16:
            raise MisfitError(
                self,
                f"got an input of shape {shape}, which looks like images with their channels first; pass "
                f"wg.moveaxis(x, 1, -1), or give input_size={shape[3]} if the channels are last",
            )

    def forward(self, x: ArrayLike) -> Tensor:
        if not self._is_built():
            self._refuse_channels_first(self._input(x, *axis_names(self._count)).shape)
        x, options = self._sized(x, *axis_names(self._count)), (self.stride, self.padding, self.dilation, self.groups)
        try:
            y = _convolve(x, self.weight, self.bias, self._count, options, self.output_padding)
        except WindowError as error:
            raise MisfitError(self, f"got an input of shape {x.shape}, but {error.complaint}") from None
        return y if self.activation is None else self.activation(y)


class Transposed(Convolution):
    @positionals(_TWO_SIZES)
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
        self.output_padding = for_each_axis(output_padding, self._count, self._caller, "output_padding", 0)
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


class Conv1D(Convolution):
    """`conv1d` with `filters` outputs. `weight` starts Glorot-uniform, and `bias` at 0."""

    _count = 1


class Conv2D(Convolution):
    """`conv2d` with `filters` outputs. `weight` starts Glorot-uniform, and `bias` at 0."""

    _count = 2


class Conv1DTranspose(Transposed):
    """`conv_transpose1d` with `filters` outputs."""

    _count = 1


class Conv2DTranspose(Transposed):
    """`conv_transpose2d` with `filters` outputs."""

    _count = 2
