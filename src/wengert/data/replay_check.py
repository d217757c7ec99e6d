"""Detects a generator that yields other elements when an iterator is restored.

An iterator that was saved at element 500 of `Dataset.from_generator(f)` is restored by calling `f` again and skipping
500 elements. If `f` shuffles with an unseeded `np.random`, those are other elements than before, and the resumed epoch
silently repeats some examples and misses others. So the iterator's state includes a checksum of a sample of the
elements so far, and the replay has to arrive at the same checksum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from wengert.data.checksum import checksum

T = TypeVar("T")


class GeneratorProgress(NamedTuple):
    """How far one call of a user's generator has come.

    Attributes:
        call_id: Identifies the call, by a checksum of the process's rank and of how many times each later `repeat` has
            started over.
        yielded: The number of elements up to the latest element that was sampled.
        sample_crc: The checksum of all sampled elements.
    """

    call_id: int = 0
    yielded: int = 0
    sample_crc: int = 0


def with_replay_check(
    elements: Iterable[T], call_id: int, expected: GeneratorProgress, report: Callable[[GeneratorProgress], None]
) -> Iterator[T]:
    """Pass `elements` through and report the progress. Raise if the progress does not pass through `expected`."""
    must_reach_expected = expected.call_id == call_id and expected.yielded > 0
    next_sample = 1
    sample_crc = 0
    for yielded, element in enumerate(elements, 1):
        if yielded == next_sample:
            next_sample += 1 + yielded // 8  # The gaps grow, so that the checksums cost little in a long epoch.
            sample_crc = checksum(element, sample_crc)
            if must_reach_expected and yielded == expected.yielded:
                if sample_crc != expected.sample_crc:
                    raise _replay_error()
                must_reach_expected = False
            report(GeneratorProgress(call_id, yielded, sample_crc))
        yield element
    if must_reach_expected:
        raise _replay_error()


def _replay_error() -> ValueError:
    return ValueError(
        "from_generator: the iterator cannot return to its saved position, because the generator now gives other "
        "elements than before; draw from wg.random in it, move other randomness to a map or shuffle, or leave the "
        "iterator out of the checkpoint to begin a new pass"
    )
