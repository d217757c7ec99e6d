"""Checksums of elements, by which ranks compare their data, and a restored iterator finds that it has other data."""

from __future__ import annotations

import os
import zlib
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from wengert.core import tree
from wengert.tensors.tensor import Tensor
from wengert.utils.holders import ATOMS

T = TypeVar("T")
_PLAIN = (int, float, str, bytes, os.PathLike)
_ENTRIES, _MAPPED = 2**12, 2**24  # a dict with more entries, or a memory map with more bytes, is a shared table
_FEWEST, _VARIED = 4, 8  # elements, and different elements, that two ranks will hardly draw alike by chance


def is_foreign_array(x: object) -> bool:
    """Such as a tensor of PyTorch or an image of Pillow, but not one that would have to be read from its file."""
    if hasattr(type(x), "__array_interface__"):
        return getattr(x, "fp", None) is None
    return hasattr(type(x), "__array__") and (hasattr(x, "clone") or hasattr(x, "copy"))


def checksum(x: object, total: int = 0) -> int:
    """Of the arrays, numbers and strings in a tree. It is the same in every process."""
    if (isinstance(x, dict) and len(x) > _ENTRIES) or (isinstance(x, np.memmap) and x.nbytes > _MAPPED):
        return total
    if isinstance(x, _PLAIN) or (type(x) is list and ATOMS.issuperset(map(type, x))):
        with suppress(ValueError):  # an integer with too many digits to print
            return zlib.crc32(ascii(x).encode(), total)
    elif isinstance(x, Tensor):
        return checksum(x.numpy(), total)
    elif isinstance(x, np.ndarray | np.generic):
        if x.dtype.hasobject:
            return checksum(x.tolist(), total)
        return zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data, total)
    elif isinstance(x, dict | UserDict):
        for key in sorted(x, key=checksum):
            total = checksum(x[key], total)
    elif (kind := tree.kind_of(x)) is not None:
        for child in kind.split(x)[0]:
            total = checksum(child, total)
    elif isinstance(x, bytearray) or is_foreign_array(x):
        with suppress(TypeError, ValueError, RuntimeError):  # it is on a device, or has history
            return checksum(np.asarray(x), total)
    return total


class Order(NamedTuple):
    """Of the data before a shard. Ranks that report the same `subject` must have the same `description`."""

    subject: str
    description: str


def reporting_order(
    elements: Iterable[T], length: int | None, subject: str, report: Callable[[Order], None]
) -> Iterator[T]:
    """Reports which elements a whole pass has had, and in what order.

    Noise that differs by rank gives other elements, and so another subject. A permutation gives the same subject with
    another description.
    """
    count = unordered = ordered = 0
    different: set[int] = set()

    def finish() -> None:
        if count >= _FEWEST and len(different) >= min(count, _VARIED):
            remedy = "permute with the same seed on every rank, or with wg.random or shuffle"
            report(Order(f"{subject} of checksum {unordered % 2**64:x}", f"their order {ordered:08x} ({remedy})"))

    for count, element in enumerate(elements, 1):
        number = checksum(element)
        # A CRC is linear, so in a plain sum two changes could cancel.
        unordered, ordered = unordered + number**3, zlib.crc32(number.to_bytes(4), ordered)
        if len(different) < _VARIED:
            different.add(number)
        if count == length:  # the reader may not ask for more
            finish()
        yield element
    if count != length:
        finish()


class Mark(NamedTuple):
    """How far a generator has come."""

    round: int = 0  # a checksum of the rank and of the rounds of the repeats downstream
    taken: int = 0
    sample: int = 0  # a checksum of some of the elements taken


def marking(elements: Iterable[T], round: int, expected: Mark, report: Callable[[Mark], None]) -> Iterator[T]:
    """Reports a mark at each of the first elements, and then ever more rarely. Raises if it misses `expected`."""
    is_missed = expected.round == round and expected.taken > 0
    due, sample = 1, 0
    for taken, element in enumerate(elements, 1):
        if taken == due:
            due, sample = taken + 1 + taken // 8, checksum(element, sample)
            if is_missed and taken == expected.taken and (is_missed := sample != expected.sample):
                break
            report(Mark(round, taken, sample))
        yield element
    if is_missed:
        raise ValueError(
            "from_generator: the iterator cannot return to its place, because the generator now gives other elements "
            "than before; draw from wg.random in it, move other randomness to a map or shuffle, or leave the iterator "
            "out of the checkpoint to begin a new pass"
        )
