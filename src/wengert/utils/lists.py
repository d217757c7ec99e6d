"""Helpers for flat lists of arguments, whose items are selected by position or by a list of flags."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, compress, pairwise
from typing import TypeVar

T = TypeVar("T")


def split_list(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Split `items` into consecutive lists of these lengths, followed by a list of the remaining items."""
    return [list(items[start:stop]) for start, stop in pairwise((*accumulate(counts, initial=0), len(items)))]


def compress_list(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    """Return the items whose flag is true."""
    return list(compress(items, flags))


def expand_list(items: Iterable[T], flags: Iterable[bool]) -> list[T | None]:
    """Undo `compress_list`: put the items where the flag is true, and None elsewhere."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def not_none(items: Iterable[object]) -> list[bool]:
    return [item is not None for item in items]
