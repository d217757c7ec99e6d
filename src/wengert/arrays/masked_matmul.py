"""A matrix product that computes only the rows that a mask selects, such as those of the unfinished sequences.

The mask is data, so the number of rows is unknown when the product is compiled. The compiled code sorts the selected
rows to the front, and then runs loops that stop at the last of those rows. Each iteration is a product of fixed shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from wengert.core.cotangent_types import Cotangent
from wengert.core.devices import CPU
from wengert.core.dtypes import int64
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import derive, estimate
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.loop import ZERO, run_loop
from wengert.ops.broadcasting import Sum, broadcast
from wengert.ops.contraction import Bilinear, matmul
from wengert.ops.elementwise import minimum
from wengert.ops.gathering import Scatter, gather
from wengert.ops.linear import broadcast_scalar
from wengert.ops.ordering import argsort, iota
from wengert.ops.pointwise import cast, where
from wengert.ops.shaping import reshape, swap_last
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor, wrap

# Every product copies the weight into the GEMM kernel's layout, which takes about as long as computing 8 rows. So `a`
# is cut into blocks only if it has more than twice this many rows. A shorter `a` gets a single product: of half its
# rows if the selected rows fit in that half, and otherwise of all its rows.
_BLOCK_ROWS = 192
# With fewer rows, or a smaller weight, gathering and scattering the rows costs more than skipping some can save.
_MIN_ROWS = 32
_MIN_WEIGHT_SIDE = 128


@dataclass(slots=True, unsafe_hash=True)
class MaskedMatmul(Bilinear):
    """The product of real matrices `a` and `b` over the rows of `a` that a third operand, a vector of bools, selects.

    Attributes:
        contracts_rows: If False, the result is `a @ b`, with zeros in the other rows. If True, `b` has the same rows as
            `a`, and the result is `a[mask].T @ b[mask]`. The vjps of each variant are products of the two variants.
    """

    contracts_rows: bool = False

    def dense(self, a: Value, b: Value, mask: Value) -> Value:
        """Compute the result without skipping anything. The operands may have leading axes, which broadcast."""
        column = reshape(mask, (*mask.shape, 1))
        if self.contracts_rows:
            return matmul(swap_last(where(column, a, 0)), where(column, b, 0))
        return where(column, matmul(where(column, a, 0), b), 0)

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.dense(*args))

    def infer(self, *args: ArrayType) -> ArrayType:
        a, b, _ = args
        return ArrayType((a.shape[1 if self.contracts_rows else 0], b.shape[1]), a.dtype)

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return 1 - index, 2

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        other, mask = saved[1 - index], saved[2]
        if self.contracts_rows:
            return MaskedMatmul()(other, g if index else swap_last(g), mask)
        return MaskedMatmul(contracts_rows=True)(other, g, mask) if index else self(g, swap_last(other), mask)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        """Use ordinary products, because the detection of sparse Jacobians has a rule for those."""
        (a, b, mask), (da, db, _) = args, tangents
        first, *others = [self.dense(x, y, mask) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
        return sum(others, first)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self.dense(*args)

    def expand(self, *args: Value) -> Value:
        a, b, mask = args
        rows = a.shape[0]
        is_tall = estimate(rows) > 2 * _BLOCK_ROWS
        if self.contracts_rows and not is_tall:  # A loop can accumulate an ordinary product in place.
            return self.dense(a, b, mask)
        shape, dtype = self.infer(*map(type_of, args))
        result = broadcast_scalar(shape, 0, dtype)
        count = Sum((0,))(cast(mask, int64))
        consts = a, b, argsort(cast(~mask, int64)), count
        if is_tall:
            step = partial(self._compute_block, derive(_block_height, rows, low=0))
            return run_loop(step, [count > 0, ZERO, result, *consts])[2]
        for too_few, height in pairwise([0, rows // 2, rows]):
            is_chosen = (count > too_few) & (count <= height)  # The chosen loop runs once, and the others never.
            result = run_loop(partial(self._compute_block, height), [is_chosen, ZERO, result, *consts])[2]
        return result

    def _compute_block(self, height: int, values: list[Value]) -> list[Value]:
        """The body of a loop: it updates `result` for the `height` rows from position `start` in `order`."""
        _, start, result, a, b, order, count = values
        positions = start + iota((height,))
        # A block that reaches beyond the selected rows repeats the last of them.
        rows = gather(order, [minimum(positions, count - 1)])
        if self.contracts_rows:
            result = result + self.dense(gather(a, [rows]), gather(b, [rows]), positions < count)
        else:
            result = Scatter(1)(result, matmul(gather(a, [rows]), b), rows)
        return [start + height < count, start + height, result]


def _block_height(rows: int) -> int:
    """Return the height of equal blocks that cover `rows` with few rows of excess."""
    return -(-rows // max(rows // _BLOCK_ROWS, 1))


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    """Return `where(mask, x, 0) @ weight`, and skip the rows that are not selected if that pays.

    `mask` broadcasts to `x`, and has 1 as its last size. An accelerator multiplies all rows, because it would have
    to wait for the condition of each loop.
    """
    rows = math.prod(x.shape[:-1])
    is_large = estimate(rows) >= _MIN_ROWS and min(map(estimate, weight.shape)) >= _MIN_WEIGHT_SIDE
    a, b, is_selected = (to_value(operand, "matmul") for operand in (x, weight, mask))
    if not is_large or x.device is not CPU or a.dtype != b.dtype or a.shape[-1] != b.shape[0]:
        return wrap(where(is_selected, a, 0)) @ weight
    row_mask = reshape(broadcast(is_selected, (*x.shape[:-1], 1)), (rows,))
    product = MaskedMatmul()(reshape(a, (rows, x.shape[-1])), b, row_mask)
    return wrap(reshape(product, (*x.shape[:-1], weight.shape[-1])))
