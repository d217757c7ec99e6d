"""Operator overloading for tracers and scalar expressions, so that a rule can be written as a formula: `g * y`."""

from __future__ import annotations

from typing import Generic, TypeVar

Operand = TypeVar("Operand")
Result = TypeVar("Result")


class Arithmetic(Generic[Operand, Result]):
    """A mixin that turns each operator into a call of `operate`. `==` is not overloaded, and compares identity."""

    __slots__ = ()
    __array_ufunc__ = None  # This makes NumPy defer to the reflected operator in `array * tracer`.

    def operate(self, name: str, *operands: Operand | Arithmetic[Operand, Result]) -> Result:
        """Apply the elementwise op that is called `name`, such as "add", to `operands`."""
        raise NotImplementedError

    def __neg__(self) -> Result:
        return self.operate("negative", self)

    def __invert__(self) -> Result:
        return self.operate("bitwise_invert", self)

    def __abs__(self) -> Result:
        return self.operate("abs", self)

    def __add__(self, other: Operand) -> Result:
        return self.operate("add", self, other)

    def __radd__(self, other: Operand) -> Result:
        return self.operate("add", other, self)

    def __sub__(self, other: Operand) -> Result:
        return self.operate("subtract", self, other)

    def __rsub__(self, other: Operand) -> Result:
        return self.operate("subtract", other, self)

    def __mul__(self, other: Operand) -> Result:
        return self.operate("multiply", self, other)

    def __rmul__(self, other: Operand) -> Result:
        return self.operate("multiply", other, self)

    def __truediv__(self, other: Operand) -> Result:
        return self.operate("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Result:
        return self.operate("divide", other, self)

    def __and__(self, other: Operand) -> Result:
        return self.operate("bitwise_and", self, other)

    def __rand__(self, other: Operand) -> Result:
        return self.operate("bitwise_and", other, self)

    def __or__(self, other: Operand) -> Result:
        return self.operate("bitwise_or", self, other)

    def __ror__(self, other: Operand) -> Result:
        return self.operate("bitwise_or", other, self)

    def __xor__(self, other: Operand) -> Result:
        return self.operate("bitwise_xor", self, other)

    def __lshift__(self, other: Operand) -> Result:
        return self.operate("bitwise_left_shift", self, other)

    def __rshift__(self, other: Operand) -> Result:
        return self.operate("bitwise_right_shift", self, other)

    def __lt__(self, other: Operand) -> Result:
        return self.operate("less", self, other)

    def __le__(self, other: Operand) -> Result:
        return self.operate("less_equal", self, other)

    def __gt__(self, other: Operand) -> Result:
        return self.operate("less", other, self)

    def __ge__(self, other: Operand) -> Result:
        return self.operate("less_equal", other, self)
