"""Conversions between arrays of bits and the bytes that hold them."""

from __future__ import annotations

from typing import Literal

from wengert.arrays import shaping
from wengert.arrays.creation import zeros
from wengert.core.dtypes import uint8
from wengert.core.shapes import as_int
from wengert.numpy.arguments import along_axis, as_array
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor

__all__ = ["packbits", "unpackbits"]

BitOrder = Literal["big", "little"]


def _bit_positions(bitorder: BitOrder, caller: str) -> Tensor:
    if bitorder not in ("big", "little"):
        raise ValueError(f"{caller}: bitorder must be 'big' or 'little', not {bitorder!r}")
    return as_array(range(7, -1, -1) if bitorder == "big" else range(8), caller, uint8)


def _with_axis_last(a: ArrayLike, axis: int | None, caller: str) -> tuple[Tensor, int]:
    x = as_array(a, caller)
    x, axis = along_axis(x if x.ndim else x[None], axis, caller)
    return shaping.moveaxis(x, axis, -1), axis


def _resized(bits: Tensor, length: int) -> Tensor:
    """Cut the last axis of `bits` to `length`, or pad it with zeros."""
    padding = zeros((*bits.shape[:-1], max(length - bits.shape[-1], 0)), dtype=uint8)
    return shaping.concat([bits[..., :length], padding], -1)


@numpy_function
def packbits(a: ArrayLike, /, axis: int | None = None, bitorder: BitOrder = "big") -> Tensor:
    """Pack each 8 elements along `axis` into a uint8, with a 1 for each nonzero. The last byte is padded with zeros."""
    x, axis = _with_axis_last(a, axis, "packbits")
    if x.dtype.kind not in "biu":
        raise TypeError(f"packbits: a must hold integers or bools, not {x.dtype}; write a comparison such as `a != 0`")
    byte_count = -(-x.shape[-1] // 8)
    bits = _resized((x != 0).astype(uint8), 8 * byte_count).reshape(*x.shape[:-1], byte_count, 8)
    return shaping.moveaxis((bits << _bit_positions(bitorder, "packbits")).sum(-1, dtype=uint8), -1, axis)


@numpy_function
def unpackbits(
    a: ArrayLike, /, axis: int | None = None, count: int | None = None, bitorder: BitOrder = "big"
) -> Tensor:
    """Expand each uint8 into its 8 bits along `axis`. Keep `count` bits, or drop that many if it is negative."""
    x, axis = _with_axis_last(a, axis, "unpackbits")
    if x.dtype != uint8:
        raise TypeError(f"unpackbits: a must hold uint8, not {x.dtype}; convert with astype")
    length = 8 * x.shape[-1]
    bits = (x[..., None] >> _bit_positions(bitorder, "unpackbits") & 1).reshape(*x.shape[:-1], length)
    if count is not None:
        count = as_int(count, "unpackbits", "count")
        if count < -length:
            raise ValueError(f"unpackbits: count is {count}, but there are only {length} bits to drop")
        bits = _resized(bits, count if count >= 0 else length + count)
    return shaping.moveaxis(bits, -1, axis)
