"""The forms that a cotangent takes in a backward pass: a plain value, a masked value, or a deferred sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from wengert.core.values import Value


class MaskedCotangent:
    """A cotangent that is zero wherever `mask` is False, because `where` or an index did not select those elements.

    Unlike a computed zero, a masked element stays zero when it is multiplied by NaN or inf. The mask broadcasts to the
    shape of `value`.
    """

    __slots__ = ("mask", "value")

    def __init__(self, value: Value, mask: Value) -> None:
        self.value, self.mask = value, mask


class DeferredCotangent:
    """A cotangent that is kept as a list of terms, and is summed only when a rule reads it.

    A loop over `x[i]` would otherwise add an array as large as `x` in each step of the backward pass.
    """

    def add(self, other: Cotangent) -> Cotangent:
        """Return the sum of the two cotangents. Neither operand may be used afterwards."""
        raise NotImplementedError

    def resolve(self, with_mask: bool) -> Value | MaskedCotangent:
        """Sum the terms. With `with_mask`, the result also says which elements any term has selected."""
        raise NotImplementedError


Cotangent: TypeAlias = Value | MaskedCotangent | DeferredCotangent

# Maps the cotangents of an op's results to the cotangents of its arguments. None stands for zero. The second parameter
# says, for each argument, whether the caller has a use for a mask on that argument's cotangent.
Pullback: TypeAlias = Callable[[Sequence[Cotangent | None], Sequence[bool]], list[Cotangent | None]]
