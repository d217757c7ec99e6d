"""PyTorch's elementwise methods, which let a formula be written as a chain: `x.abs().sqrt()`."""

from __future__ import annotations

from typing import Generic

from wengert.ops import elementwise as ew
from wengert.ops.pointwise import Elementwise
from wengert.ops.special.error_function import erf
from wengert.tensors.cell import Cell
from wengert.tensors.methods import TensorT
from wengert.tensors.operands import ArrayLike


class ElementwiseMethods(Cell, Generic[TensorT]):
    __slots__ = ()

    def _unary(self, op: Elementwise) -> TensorT:
        raise NotImplementedError

    def _binary_method(self, op: Elementwise, other: ArrayLike) -> TensorT:
        raise NotImplementedError

    def abs(self) -> TensorT:
        """Return `wg.abs(x)`."""
        return self._unary(ew.abs_)

    def neg(self) -> TensorT:
        """Return `-x`."""
        return self._unary(ew.negative)

    def sign(self) -> TensorT:
        """Return `wg.sign(x)`."""
        return self._unary(ew.sign)

    def square(self) -> TensorT:
        """Return `wg.square(x)`."""
        return self._unary(ew.square)

    def sqrt(self) -> TensorT:
        """Return `wg.sqrt(x)`."""
        return self._unary(ew.sqrt)

    def reciprocal(self) -> TensorT:
        """Return `wg.reciprocal(x)`."""
        return self._unary(ew.reciprocal)

    def floor(self) -> TensorT:
        """Return `wg.floor(x)`."""
        return self._unary(ew.floor)

    def ceil(self) -> TensorT:
        """Return `wg.ceil(x)`."""
        return self._unary(ew.ceil)

    def trunc(self) -> TensorT:
        """Return `wg.trunc(x)`."""
        return self._unary(ew.trunc)

    def exp(self) -> TensorT:
        """Return `wg.exp(x)`."""
        return self._unary(ew.exp)

    def expm1(self) -> TensorT:
        """Return `wg.expm1(x)`."""
        return self._unary(ew.expm1)

    def log(self) -> TensorT:
        """Return `wg.log(x)`."""
        return self._unary(ew.log)

    def log1p(self) -> TensorT:
        """Return `wg.log1p(x)`."""
        return self._unary(ew.log1p)

    def log2(self) -> TensorT:
        """Return `wg.log2(x)`."""
        return self._unary(ew.log2)

    def log10(self) -> TensorT:
        """Return `wg.log10(x)`."""
        return self._unary(ew.log10)

    def sin(self) -> TensorT:
        """Return `wg.sin(x)`."""
        return self._unary(ew.sin)

    def cos(self) -> TensorT:
        """Return `wg.cos(x)`."""
        return self._unary(ew.cos)

    def tan(self) -> TensorT:
        """Return `wg.tan(x)`."""
        return self._unary(ew.tan)

    def asin(self) -> TensorT:
        """Return `wg.asin(x)`."""
        return self._unary(ew.asin)

    def acos(self) -> TensorT:
        """Return `wg.acos(x)`."""
        return self._unary(ew.acos)

    def atan(self) -> TensorT:
        """Return `wg.atan(x)`."""
        return self._unary(ew.atan)

    def sinh(self) -> TensorT:
        """Return `wg.sinh(x)`."""
        return self._unary(ew.sinh)

    def cosh(self) -> TensorT:
        """Return `wg.cosh(x)`."""
        return self._unary(ew.cosh)

    def tanh(self) -> TensorT:
        """Return `wg.tanh(x)`."""
        return self._unary(ew.tanh)

    def asinh(self) -> TensorT:
        """Return `wg.asinh(x)`."""
        return self._unary(ew.asinh)

    def acosh(self) -> TensorT:
        """Return `wg.acosh(x)`."""
        return self._unary(ew.acosh)

    def atanh(self) -> TensorT:
        """Return `wg.atanh(x)`."""
        return self._unary(ew.atanh)

    def isfinite(self) -> TensorT:
        """Return `wg.isfinite(x)`."""
        return self._unary(ew.isfinite)

    def isinf(self) -> TensorT:
        """Return `wg.isinf(x)`."""
        return self._unary(ew.isinf)

    def isnan(self) -> TensorT:
        """Return `wg.isnan(x)`."""
        return self._unary(ew.isnan)

    def relu(self) -> TensorT:
        """Return `wg.nn.relu(x)`."""
        return self._unary(ew.relu)

    def sigmoid(self) -> TensorT:
        """Return `wg.nn.sigmoid(x)`."""
        return self._unary(ew.sigmoid)

    def erf(self) -> TensorT:
        """Return `wg.special.erf(x)`."""
        return self._unary(erf)

    def rsqrt(self) -> TensorT:
        """Return `1 / wg.sqrt(x)`."""
        return self._binary_method(ew.pow, -0.5)

    def add(self, other: ArrayLike, /) -> TensorT:
        """Return `x + other`."""
        return self._binary_method(ew.add, other)

    def sub(self, other: ArrayLike, /) -> TensorT:
        """Return `x - other`."""
        return self._binary_method(ew.subtract, other)

    def mul(self, other: ArrayLike, /) -> TensorT:
        """Return `x * other`."""
        return self._binary_method(ew.multiply, other)

    def div(self, other: ArrayLike, /) -> TensorT:
        """Return `x / other`."""
        return self._binary_method(ew.divide, other)

    def pow(self, other: ArrayLike, /) -> TensorT:
        """Return `x ** other`."""
        return self._binary_method(ew.pow, other)

    def maximum(self, other: ArrayLike, /) -> TensorT:
        """Return `wg.maximum(x, other)`."""
        return self._binary_method(ew.maximum, other)

    def minimum(self, other: ArrayLike, /) -> TensorT:
        """Return `wg.minimum(x, other)`."""
        return self._binary_method(ew.minimum, other)
