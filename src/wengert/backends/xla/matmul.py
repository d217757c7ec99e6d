"""Rules for matrix products and convolutions, which XLA hands to the tuned kernels of hardware vendors.

Each `render_` function writes one op as StableHLO. An `Hlo` is a tracer for a value of that code: its `level` is the
writer, and applying an ordinary op to it writes that op too. Its `producer` is the StableHLO op that computes the
value.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from wengert.backends.xla.writer import Hlo, dense_attribute, format_list, int_attribute, ints_attribute
from wengert.compiler.products import complex_product
from wengert.core.dtypes import compute_dtype, float32, int32, int64, is_half
from wengert.core.values import ArrayType, Value, type_of
from wengert.ops.broadcasting import Sum
from wengert.ops.contraction import Matmul
from wengert.ops.convolution import IMAGE, OUTPUT, WEIGHT, Convolve, WindowDimension
from wengert.ops.correlation import Correlate, correlate
from wengert.ops.elementwise import multiply
from wengert.ops.gathering import gather
from wengert.ops.linear import broadcast_scalar
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import cast
from wengert.ops.shaping import moveaxis, reshape
from wengert.ops.slicing import flip

# At the default precision, a GPU rounds float32 operands to 11 bits, and a TPU rounds them to 8.
_HIGHEST_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"
_MIN_COLUMNS_TO_COPY_TRANSPOSE = 64


def _zeros(type: ArrayType) -> Value:
    return broadcast_scalar(type.shape, 0, type.dtype)


def _half_precision_source(x: Hlo) -> Hlo | None:
    """Return `x` in half precision if it was cast from half precision and then only rearranged, or else None."""
    opcode, operands, attributes = x.producer
    if opcode == "convert":
        return operands[0] if is_half(operands[0].dtype) else None
    only_rearranges = opcode in ("reshape", "transpose", "reverse", "broadcast_in_dim")
    if only_rearranges and (source := _half_precision_source(operands[0])):
        return source.emit(opcode, result_type=source.type_with_shape(x.shape), **attributes)
    return None


def _undo_widening(a: Hlo, b: Hlo) -> tuple[Hlo, Hlo]:
    """If both operands were cast from half precision, undo the casts. Tensor cores compute the products in float32."""
    if a.dtype != float32:
        return a, b
    half_a, half_b = _half_precision_source(a), _half_precision_source(b)
    return (half_a, half_b) if half_a and half_b and half_a.dtype == half_b.dtype else (a, b)


def render_matmul(op: Matmul, a: Hlo, b: Hlo) -> Value:
    result_type = op.infer(type_of(a), type_of(b))
    if not a.size:
        return _zeros(result_type)
    wide_dtype = int32 if a.dtype.kind == "b" else compute_dtype(a.dtype)
    if wide_dtype != a.dtype:
        return cast(op(cast(a, wide_dtype), cast(b, wide_dtype)), a.dtype)
    a, b = _undo_widening(a, b)
    is_transposed_matrix = a.producer.opcode == "transpose" and a.ndim == 2
    if a.level.platform == "cpu" and is_transposed_matrix and b.shape[-1] >= _MIN_COLUMNS_TO_COPY_TRANSPOSE:
        # XLA's fast CPU kernel takes no transposed left operand. The barrier forces a copy, which is worth its cost.
        a = a.emit("optimization_barrier")
    batch_axes = format_list(range(a.ndim - 2))
    dimension_numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {batch_axes}, rhs_batching_dimensions = {batch_axes}, "
        f"lhs_contracting_dimensions = [{a.ndim - 1}], rhs_contracting_dimensions = [{a.ndim - 2}]>"
    )
    return a.emit(
        "dot_general",
        b,
        result_type=result_type,
        dot_dimension_numbers=dimension_numbers,
        precision_config=_HIGHEST_PRECISION,
    )


# Convolutions. A convolution relates an image, a weight and an output, each with a first axis for the groups.
# `Convolve` computes the array that its `result_role` names from the other two, so the same op also gives both vjps.


class _ConvolutionAxis(NamedTuple):
    """The attributes of StableHLO's convolution along one spatial axis."""

    stride: int
    lhs_dilation: int
    rhs_dilation: int
    padding: tuple[int, int]


def _convolution_axis(axis: WindowDimension, result_role: int) -> _ConvolutionAxis:
    """Return the attributes with which a plain convolution computes the array that `result_role` names.

    `axis.before` and `axis.after` are the padding, and `axis.span` is the length of the window with its dilation.
    """
    dilated_output_size = (axis.output_size - 1) * axis.stride + 1
    if result_role == IMAGE:
        padding = axis.span - 1 - axis.before, axis.size + axis.before - dilated_output_size
        return _ConvolutionAxis(1, axis.stride, axis.dilation, padding)
    if result_role == WEIGHT:
        padding = axis.before, axis.span + dilated_output_size - 1 - axis.size - axis.before
        return _ConvolutionAxis(axis.dilation, 1, axis.stride, padding)
    return _ConvolutionAxis(axis.stride, 1, axis.dilation, (axis.before, axis.after))


# StableHLO's layouts for each array that `Convolve` can compute: the output, or the cotangent of the image or weight.
# The letters are batch, feature, input feature and output feature.
_LAYOUTS = {
    OUTPUT: "[b, {spatial}, f]x[{spatial}, i, o]->[b, {spatial}, f]",
    IMAGE: "[b, {spatial}, f]x[{spatial}, o, i]->[b, {spatial}, f]",
    WEIGHT: "[f, {spatial}, b]x[i, {spatial}, o]->[{spatial}, b, f]",
}


def _merge_groups(x: Value, axis: int) -> Value:
    """Merge the first axis of `x`, which counts the groups, into the channel axis `axis`."""
    shape = list(x.shape)
    shape[axis] *= shape[0]
    return reshape(moveaxis(x, 0, axis % x.ndim - 1), tuple(shape[1:]))


def render_convolve(op: Convolve, a: Hlo, b: Hlo) -> Value:
    result_type = op.infer(type_of(a), type_of(b))
    if not (a.size and b.size):
        return _zeros(result_type)
    writer = a.level
    groups, *middle_sizes, channels = result_type.shape
    spatial_axes = range(len(op.geometry))
    if op.result_role == IMAGE:
        lhs, rhs = _merge_groups(b, -1), reduce(flip, spatial_axes, _merge_groups(a, -2))
    else:
        lhs, rhs = _merge_groups(a, -1), _merge_groups(b, -1)
    axes = [_convolution_axis(axis, op.result_role) for axis in op.geometry]
    layout = _LAYOUTS[op.result_role].format(spatial=", ".join(map(str, spatial_axes)))
    (result,) = writer.emit(
        "convolution",
        _undo_widening(writer.as_hlo(lhs), writer.as_hlo(rhs)),
        [a.type_with_shape([*middle_sizes, groups * channels])],
        window_strides=ints_attribute(axis.stride for axis in axes),
        lhs_dilation=ints_attribute(axis.lhs_dilation for axis in axes),
        rhs_dilation=ints_attribute(axis.rhs_dilation for axis in axes),
        padding=dense_attribute(np.array([axis.padding for axis in axes], int64)),
        dimension_numbers=f"#stablehlo.conv<{layout}>",
        feature_group_count=int_attribute(1 if op.result_role == WEIGHT else groups),
        batch_group_count=int_attribute(groups if op.result_role == WEIGHT else 1),
        precision_config=_HIGHEST_PRECISION,
    )
    return moveaxis(reshape(result, (*middle_sizes, groups, channels)), len(middle_sizes), 0)


def render_correlate(op: Correlate, x: Hlo, w: Hlo) -> Value:
    shape = op.infer(type_of(x), type_of(w)).shape
    size, window = x.shape[-1], w.shape[-1]
    if x.dtype.kind == "c":
        return complex_product(correlate, x, w)
    if x.dtype.kind != "f":  # GPUs convolve only floats, so this gathers the windows and sums their products.
        windows = gather(moveaxis(x, x.ndim - 1, 0), [Iota((shape[-1], 1))(x) + Iota((window,))(x)])
        return moveaxis(Sum((1,))(multiply(windows, moveaxis(w, w.ndim - 1, 0))), 0, x.ndim - 1)
    groups = math.prod(shape[:-1])
    convolve = Convolve((WindowDimension(size, window, stride=1, dilation=1, before=0, after=0),))
    return reshape(convolve(reshape(x, (groups, 1, size, 1)), reshape(w, (groups, window, 1, 1))), shape)
