"""Detects ranks (processes) that put the same elements in different orders before they shard them.

The problem:

    def generate():
        return np.random.permutation(files)  # Each rank gets another permutation.

    Dataset.from_generator(generate).shard(num_ranks, rank)

The shards overlap, some files are never read, and nothing fails. So each rank computes two checksums of an epoch: one
that ignores the order of the elements, and one that depends on it. The ranks exchange both at their next collective
operation. If only the order-dependent checksum differs, the ranks have permuted the same elements differently. If both
checksums differ, the cause may be harmless noise from augmentation, and nothing is raised.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from wengert.data.checksum import checksum

T = TypeVar("T")
# Two ranks that draw a few random labels may get the same labels in another order by chance. So an epoch is reported
# only if it has `_MIN_DISTINCT` distinct elements, or has `_MIN_ELEMENTS` elements and no duplicates.
_MIN_ELEMENTS = 4
_MIN_DISTINCT = 8


class OrderReport(NamedTuple):
    """The order of the elements before a shard. Ranks with the same `subject` must have the same `description`.

    Attributes:
        subject: Names the shard, and includes the checksum that ignores the order.
        description: Includes the checksum that depends on the order.
    """

    subject: str
    description: str


def with_order_report(
    elements: Iterable[T], length: int | None, subject: str, report: Callable[[OrderReport], None]
) -> Iterator[T]:
    """Pass `elements` through, and report their checksums after the last one. `length` is their number, if known."""
    count = unordered_sum = ordered_crc = 0
    distinct: set[int] = set()

    def send_report() -> None:
        if count >= _MIN_ELEMENTS and len(distinct) >= min(count, _MIN_DISTINCT):
            remedy = "permute with the same seed on every rank, or with wg.random or shuffle"
            contents = f"{subject} of checksum {unordered_sum % 2**64:x}"
            report(OrderReport(contents, f"their order {ordered_crc:08x} ({remedy})"))

    for count, element in enumerate(elements, 1):
        crc = checksum(element)
        unordered_sum += crc**3  # A CRC is linear, so in a plain sum the changes of two elements could cancel.
        ordered_crc = zlib.crc32(crc.to_bytes(4), ordered_crc)
        if len(distinct) < _MIN_DISTINCT:
            distinct.add(crc)
        if count == length:  # A consumer that knows the length may never resume this generator.
            send_report()
        yield element
    if count != length:
        send_report()
