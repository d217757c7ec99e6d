"""How cotangents keep their masks through the backward programs of loops and branches."""

from collections.abc import Callable, Iterable, Sequence
from operator import add, or_
from typing import TypeVar

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import bool_, compute_dtype
from wengert.core.ir.program import Program
from wengert.core.values import Value
from wengert.interpreters.control.flat_transforms import propagate_nonzero, unflatten_cotangents
from wengert.ops.cotangents import mask_of, resolve, to_dense, zero_cotangent
from wengert.ops.linear import broadcast_scalar
from wengert.ops.pointwise import cast
from wengert.utils.lists import compress_list

T = TypeVar("T")
Group = list[Value]  # the value of a cotangent, and perhaps its mask


class Masks:
    """Which of a program's cotangents have a mask.

    Every step of a loop and every branch must give the same arrays. So a cotangent starts without a mask, which costs
    nothing, and gets one once a trace has produced one for it, if that is `useful`.
    """

    def __init__(self, useful: Sequence[bool], known: Iterable[int] = ()) -> None:
        self.useful, self._found = useful, set(known)
        self._masked = frozenset(self._found)

    def settle(self, build: Callable[[], T]) -> T:
        """The result of `build`, which traces, and runs again until no further mask turns up."""
        while True:
            result = build()
            if self._found == self._masked:
                return result
            self._masked = frozenset(self._found)

    def layout(self, positions: range) -> tuple[int, ...]:
        return tuple(1 + (n in self._masked) for n in positions)

    def groups(self, parts: Iterable[Cotangent | None], likes: Iterable[Value], first: int = 0) -> list[Group]:
        """The arrays of the cotangents from position `first` on. No element of a missing cotangent is selected."""
        found = []
        for n, (part, like) in enumerate(zip(parts, likes, strict=True), first):
            g = None if part is None else resolve(part, n in self._masked)
            group = [zero_cotangent(like) if g is None else cast(to_dense(g), compute_dtype(like.dtype))]
            if n in self._masked:
                group.append(broadcast_scalar(like.shape, False, bool_) if g is None else mask_of(g))
            found.append(group)
        return found

    def results(self, parts: Iterable[Cotangent | None], likes: Iterable[Value]) -> list[Group]:
        """`groups` for all cotangents that a traced program gives, noting their masks."""
        resolved = [None if g is None else resolve(g, on) for g, on in zip(parts, self.useful, strict=True)]
        self._found.update(
            n for n, g in enumerate(resolved) if self.useful[n] and isinstance(g, MaskedCotangent | None)
        )
        return self.groups(resolved, likes)

    def cotangents(self, positions: range, arrays: Iterable[Value]) -> list[Cotangent | None]:
        return unflatten_cotangents(self.layout(positions), arrays)


def for_loop(
    body: Program, carried: int, moving: Sequence[bool], seeds: Sequence[Cotangent | None], with_masks: Sequence[bool]
) -> Masks:
    """The masks of a loop's `moving` arguments. A carry's mask is always of use to the step before."""
    are_dense = [g is not None and not isinstance(g, MaskedCotangent) for g in seeds]

    def starts_masked(position: int) -> bool:
        """An unused carry needs no mask if a dense cotangent is going to be added to it."""
        if seeds[position] is not None:
            return not are_dense[position]
        _, outputs = propagate_nonzero(body, [n == position for n in range(len(moving))], carried)
        return not any(compress_list(outputs, are_dense))

    known = [n for n, position in enumerate(compress_list(range(carried), moving)) if starts_masked(position)]
    return Masks(compress_list([*[True] * carried, *with_masks[carried:]], moving), known)


def flat(groups: Iterable[Group]) -> list[Value]:
    return [array for group in groups for array in group]


def added(totals: Sequence[Value], groups: Iterable[Group]) -> list[Value]:
    """The flat `totals` plus the groups. An element is selected if any step has selected it."""
    rest = iter(totals)
    return [join(next(rest), array) for group in groups for join, array in zip((add, or_), group, strict=False)]
