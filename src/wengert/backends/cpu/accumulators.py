"""The running folds of reductions."""

import math

from wengert.backends.cpu import instructions
from wengert.backends.cpu.builder import Function, Register, Variable
from wengert.backends.cpu.instructions import operate
from wengert.compiler import kernels
from wengert.core.dtypes import DType, float32, float64

SHORT = 8  # terms, which may be added one after the other in float32


def total_dtype(combine: str, dtype: DType, terms: float = math.inf) -> DType:
    """A long float32 sum is kept in float64, or it would lose its later terms."""
    return float64 if combine == "add" and dtype == float32 and terms > SHORT else dtype


def neutral(f: Function, combine: str, dtype: DType, lanes: int) -> Register:
    return instructions.constant(f, kernels.reduction_identity(combine, dtype).item(), dtype, lanes)


class Total:
    """A vector of folds, which is kept in `dtype` and `gives` its result in another."""

    def __init__(self, f: Function, combine: str, dtype: DType, gives: DType, lanes: int) -> None:
        self.f, self.combine, self.dtype, self.gives = f, combine, dtype, gives
        self.variable = Variable(f, neutral(f, combine, dtype, lanes))

    def narrowed(self, x: Register, dtype: DType, lanes: int) -> Register:
        """`x` in so many lanes, by folding its halves."""
        f, whole = self.f, max(1 << (x.lanes - 1).bit_length(), lanes)
        if x.lanes not in (lanes, whole):
            x = f.shuffle(x, neutral(f, self.combine, dtype, x.lanes), [min(lane, x.lanes) for lane in range(whole)])
        while x.lanes > lanes:
            half = x.lanes // 2
            x = operate(f, self.combine, dtype, [f.shuffle(x, None, range(at, at + half)) for at in (0, half)])
        return x

    def take(self, term: Register, dtype: DType) -> None:
        before = self.variable.get()
        term = instructions.cast(self.f, self.narrowed(term, dtype, before.lanes), dtype, self.dtype)
        self.variable.set(operate(self.f, self.combine, self.dtype, [before, term]))

    def result(self, lanes: int) -> Register:
        value = self.narrowed(self.variable.get(), self.dtype, lanes)
        return instructions.cast(self.f, value, self.dtype, self.gives)
