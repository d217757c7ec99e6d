"""Emits the accumulators of reductions, which hold a vector of partial results."""

from __future__ import annotations

import math

from wengert.backends.cpu import instructions
from wengert.backends.cpu.builder import Function, Register, StackSlot
from wengert.backends.cpu.instructions import operate
from wengert.compiler import kernels
from wengert.core.dtypes import DType, float32, float64

MAX_FLOAT32_TERMS = 8  # At most this many terms are added one after the other in float32.


def accumulator_dtype(combine: str, dtype: DType, terms: float = math.inf) -> DType:
    """Return the dtype in which to reduce. A long float32 sum uses float64, or rounding would lose its later terms."""
    return float64 if combine == "add" and dtype == float32 and terms > MAX_FLOAT32_TERMS else dtype


def identity_vector(f: Function, combine: str, dtype: DType, vector_width: int) -> Register:
    """Return a vector that has the identity element of the reduction in every SIMD lane."""
    return instructions.constant(f, kernels.reduction_identity(combine, dtype).item(), dtype, vector_width)


class Accumulator:
    """A vector of partial results of the reduction `combine`, kept in `dtype` and returned in `result_dtype`."""

    def __init__(self, f: Function, combine: str, dtype: DType, result_dtype: DType, vector_width: int) -> None:
        self.f = f
        self.combine = combine
        self.dtype = dtype
        self.result_dtype = result_dtype
        self.partial_results = StackSlot(f, identity_vector(f, combine, dtype, vector_width))

    def accumulate(self, terms: Register, dtype: DType) -> None:
        """Combine a vector of `dtype` with the partial results. The vector may have any width."""
        previous = self.partial_results.get()
        terms = self._reduce_to_width(terms, dtype, previous.vector_width)
        terms = instructions.cast(self.f, terms, dtype, self.dtype)
        self.partial_results.set(operate(self.f, self.combine, self.dtype, [previous, terms]))

    def result(self, vector_width: int) -> Register:
        """Return the partial results, combined into a vector of `vector_width` elements."""
        value = self._reduce_to_width(self.partial_results.get(), self.dtype, vector_width)
        return instructions.cast(self.f, value, self.dtype, self.result_dtype)

    def load_from(self, address: Register) -> None:
        self.partial_results.set(address.load(self.partial_results.type))

    def store_to(self, address: Register) -> None:
        address.store(self.partial_results.get())

    def _reduce_to_width(self, x: Register, dtype: DType, vector_width: int) -> Register:
        """Pad `x` with the identity element, and then combine its two halves until `vector_width` elements are left."""
        f = self.f
        padded_width = max(1 << (x.vector_width - 1).bit_length(), vector_width)  # Halving needs a power of two.
        if x.vector_width not in (vector_width, padded_width):
            padding = identity_vector(f, self.combine, dtype, x.vector_width)
            x = f.shuffle(x, padding, [min(lane, x.vector_width) for lane in range(padded_width)])
        while x.vector_width > vector_width:
            half = x.vector_width // 2
            halves = [f.shuffle(x, None, range(start, start + half)) for start in (0, half)]
            x = operate(f, self.combine, dtype, halves)
        return x
