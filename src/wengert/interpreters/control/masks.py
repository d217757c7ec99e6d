"""Keeps the masks of cotangents intact through the backward programs of loops and branches.

A `MaskedCotangent` records which elements `where` or an index selected, so that a NaN in an unselected element
contributes exactly 0 to the gradient. A program takes and returns only arrays, so a cotangent crosses its boundary as a
*group* of arrays: the value, followed by the mask if there is one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import add, or_
from typing import TypeVar

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import bool_, compute_dtype
from wengert.core.ir.program import Program
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.flat_transforms import CotangentLayout, propagate_nonzero, unflatten_cotangents
from wengert.ops.cotangents import mask_of, resolve, to_dense
from wengert.ops.linear import broadcast_scalar
from wengert.ops.pointwise import cast
from wengert.utils.lists import compress_list

T = TypeVar("T")
Group = list[Value]  # Either `[value]` or `[value, mask]`.


class CotangentMasks:
    """Decides which of the cotangents that a backward program returns have a mask.

    All steps of a loop, and all branches of a `cond`, must return the same number of arrays. A cotangent starts without
    a mask, which costs nothing. If tracing produces a mask for the cotangent, the program is traced again with that
    mask among its outputs. A *position* is an index among only those arguments that get a cotangent.

    Args:
        with_masks: For each position, whether the cotangent's consumer has a use for a mask.
        initially_masked: The positions that are known to need a mask before anything is traced.
    """

    def __init__(self, with_masks: Sequence[bool], initially_masked: Iterable[int] = ()) -> None:
        self.with_masks = with_masks
        self._discovered = set(initially_masked)  # This set grows during a trace.
        self._masked = frozenset(self._discovered)  # The current trace assumes masks at exactly these positions.

    def trace_to_fixed_point(self, trace: Callable[[], T]) -> T:
        """Call `trace` repeatedly until it discovers no further mask, and return its last result."""
        while True:
            result = trace()
            if self._discovered == self._masked:
                return result
            self._masked = frozenset(self._discovered)

    def layout(self, positions: range) -> CotangentLayout:
        """Return the number of arrays in the group at each of `positions`."""
        return tuple(2 if position in self._masked else 1 for position in positions)

    def to_groups(
        self, cotangents: Iterable[Cotangent | None], primals: Iterable[Value], first_position: int = 0
    ) -> list[Group]:
        """Convert the cotangents of `primals`, which have consecutive positions, to groups in the current layout."""
        pairs = enumerate(zip(cotangents, primals, strict=True), first_position)
        return [to_group(g, type_of(primal), position in self._masked) for position, (g, primal) in pairs]

    def to_output_groups(self, cotangents: Iterable[Cotangent | None], primals: Iterable[Value]) -> list[Group]:
        """Like `to_groups`, for all outputs of the program being traced. Also record which outputs need a mask."""
        resolved = []
        for position, (cotangent, with_mask) in enumerate(zip(cotangents, self.with_masks, strict=True)):
            g = None if cotangent is None else resolve(cotangent, with_mask)
            if with_mask and isinstance(g, MaskedCotangent | None):
                self._discovered.add(position)
            resolved.append(g)
        return self.to_groups(resolved, primals)

    def unflatten(self, positions: range, arrays: Iterable[Value]) -> list[Cotangent | None]:
        """Rebuild the cotangents at `positions` from their flattened groups."""
        return unflatten_cotangents(self.layout(positions), arrays)


def masks_for_loop(
    body: Program,
    num_carry: int,
    nonzero: Sequence[bool],
    cotangents: Sequence[Cotangent | None],
    with_masks: Sequence[bool],
) -> CotangentMasks:
    """Return the initial masks for the backward pass of a loop or a scan.

    Args:
        body: The body of the forward loop.
        num_carry: The number of leading arguments that form the carry.
        nonzero: For each argument, whether it gets a cotangent.
        cotangents: The cotangents of the loop's results.
        with_masks: For each argument, whether the caller can make use of a mask on its cotangent.
    """
    is_dense = [g is not None and not isinstance(g, MaskedCotangent) for g in cotangents]

    def starts_masked(carry_index: int) -> bool:
        if cotangents[carry_index] is not None:
            return not is_dense[carry_index]
        # The final value of this carry is unused. Its cotangent needs no mask if a dense one will be added to it.
        _, dependent_outputs = propagate_nonzero(body, [n == carry_index for n in range(len(nonzero))], num_carry)
        return not any(compress_list(dependent_outputs, is_dense))

    carry_indices = compress_list(range(num_carry), nonzero)
    initially_masked = [position for position, index in enumerate(carry_indices) if starts_masked(index)]
    # The preceding step can always use the mask of a carry's cotangent, even if the caller cannot.
    with_masks = [*[True] * num_carry, *with_masks[num_carry:]]
    return CotangentMasks(compress_list(with_masks, nonzero), initially_masked)


def to_group(cotangent: Cotangent | None, primal: ArrayType, has_mask: bool) -> Group:
    """Convert a cotangent to a group. None becomes zeros, with a mask that selects no element."""
    dtype = compute_dtype(primal.dtype)
    if cotangent is None:
        return [broadcast_scalar(primal.shape, 0, part) for part in ((dtype, bool_) if has_mask else (dtype,))]
    g = resolve(cotangent, has_mask)
    value = cast(to_dense(g), dtype)
    return [value, mask_of(g)] if has_mask else [value]


def flatten_groups(groups: Iterable[Group]) -> list[Value]:
    return [array for group in groups for array in group]


def add_to_totals(totals: Sequence[Value], groups: Iterable[Group]) -> list[Value]:
    """Add one step's `groups` to the flattened running `totals`. An element is selected if any step selected it."""
    remaining = iter(totals)
    return [
        combine(next(remaining), array) for group in groups for combine, array in zip((add, or_), group, strict=False)
    ]
