"""Products and convolutions, for which vendors have tuned kernels."""

import math
from functools import reduce

import numpy as np

from wengert.backends.xla.text import Hlo, dense, integer, integers, listed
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

# Without it a GPU rounds float32 operands to 11 bits, and a TPU to 8.
_IN_FULL = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"
_WIDE = 64  # columns


def _zeros(type: ArrayType) -> Value:
    return broadcast_scalar(type.shape, 0, type.dtype)


def _half(x: Hlo) -> Hlo | None:
    """The same numbers as halves, if they have only been widened and moved since they were."""
    opcode, operands, attributes = x.origin
    if opcode == "convert":
        return operands[0] if is_half(operands[0].dtype) else None
    if opcode in ("reshape", "transpose", "reverse", "broadcast_in_dim") and (half := _half(operands[0])):
        return x.level.emit(opcode, [half], [half.shaped(x.shape)], **attributes)[0]
    return None


def _narrowed(a: Hlo, b: Hlo) -> tuple[Hlo, Hlo]:
    """Tensor cores multiply halves exactly, and add in float32."""
    x, y = (_half(a), _half(b)) if a.dtype == float32 else (None, None)
    return (x, y) if x and y and x.dtype == y.dtype else (a, b)


def product(op: Matmul, a: Hlo, b: Hlo) -> Value:
    type, stack = op.infer(type_of(a), type_of(b)), listed(range(a.ndim - 2))
    if not a.size:
        return _zeros(type)
    if (wide := int32 if a.dtype.kind == "b" else compute_dtype(a.dtype)) != a.dtype:
        return cast(op(cast(a, wide), cast(b, wide)), a.dtype)
    a, b = _narrowed(a, b)
    if a.level.platform == "cpu" and a.origin.opcode == "transpose" and a.ndim == 2 and b.shape[-1] >= _WIDE:
        a = a.then("optimization_barrier")  # the fast kernel takes no transposed left side, and repays a copy
    numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {stack}, rhs_batching_dimensions = {stack}, "
        f"lhs_contracting_dimensions = [{a.ndim - 1}], rhs_contracting_dimensions = [{a.ndim - 2}]>"
    )
    return a.then("dot_general", b, gives=type, dot_dimension_numbers=numbers, precision_config=_IN_FULL)


def _merged(x: Value, axis: int) -> Value:
    """With the groups, which come first, folded into a later axis."""
    shape = list(x.shape)
    shape[axis] *= shape[0]
    return reshape(moveaxis(x, 0, axis % x.ndim - 1), tuple(shape[1:]))


def _moves(way: WindowDimension, gives: int) -> tuple[int, int, int, int, int]:
    """Along one axis: the stride, the dilations of the two operands, and the padding at both ends."""
    reach = (way.places - 1) * way.stride + 1
    if gives == IMAGE:
        return 1, way.stride, way.dilation, way.span - 1 - way.before, way.size + way.before - reach
    if gives == WEIGHT:
        return way.dilation, 1, way.stride, way.before, way.span + reach - 1 - way.size - way.before
    return way.stride, 1, way.dilation, way.before, way.after


_LAYOUTS = {
    OUTPUT: "[b, {0}, f]x[{0}, i, o]->[b, {0}, f]",
    IMAGE: "[b, {0}, f]x[{0}, o, i]->[b, {0}, f]",
    WEIGHT: "[f, {0}, b]x[i, {0}, o]->[{0}, b, f]",
}


def convolution(op: Convolve, a: Hlo, b: Hlo) -> Value:
    type, axes = op.infer(type_of(a), type_of(b)), range(len(op.geometry))
    if not (a.size and b.size):
        return _zeros(type)
    groups, *inner, last = type.shape
    if op.gives == IMAGE:
        operands = [_merged(b, -1), reduce(flip, axes, _merged(a, -2))]
    else:
        operands = [_merged(a, -1), _merged(b, -1)]
    strides, left, right, *padding = zip(*[_moves(way, op.gives) for way in op.geometry], strict=True)
    (result,) = a.level.emit(
        "convolution",
        _narrowed(*map(a.level.lifted, operands)),
        [a.shaped([*inner, groups * last])],
        window_strides=integers(strides),
        lhs_dilation=integers(left),
        rhs_dilation=integers(right),
        padding=dense(np.array(padding, int64).T),
        dimension_numbers=f"#stablehlo.conv<{_LAYOUTS[op.gives].format(listed(axes)[1:-1])}>",
        feature_group_count=integer(1 if op.gives == WEIGHT else groups),
        batch_group_count=integer(groups if op.gives == WEIGHT else 1),
        precision_config=_IN_FULL,
    )
    return moveaxis(reshape(result, (*inner, groups, last)), len(inner), 0)


def correlation(op: Correlate, x: Hlo, w: Hlo) -> Value:
    shape, size, window = op.infer(type_of(x), type_of(w)).shape, x.shape[-1], w.shape[-1]
    if x.dtype.kind == "c":
        return complex_product(correlate, x, w)
    if x.dtype.kind != "f":  # GPUs convolve only floats
        terms = gather(moveaxis(x, x.ndim - 1, 0), [Iota((shape[-1], 1))(x) + Iota((window,))(x)])
        return moveaxis(Sum((1,))(multiply(terms, moveaxis(w, w.ndim - 1, 0))), 0, x.ndim - 1)
    groups, sliding = math.prod(shape[:-1]), WindowDimension(size, window, 1, 1, 0, 0)
    return reshape(Convolve((sliding,))(reshape(x, (groups, 1, size, 1)), reshape(w, (groups, window, 1, 1))), shape)
