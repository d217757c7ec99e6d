"""The `repeat` transformation.

A dataset is a chain of *stages*, each of which reads from the stage upstream of it. An `Epoch` holds the seeds of one
pass over the data, and the options that later stages set. `elements(epoch, start)` iterates over that pass from
position `start` on.

A `position_map` maps a stage's elements to their positions in a shuffle upstream, so that a train/test split made with
`take` and `skip` can be kept from leaking. The map is *inexact* if those positions cannot be computed.
"""

from __future__ import annotations

import itertools
import time

from wengert.data.stages.base import Elements, Epoch, Stage

# After a random filter, a repetition may be empty by chance, so an endless repeat continues. To keep from hanging, it
# stops after `_MAX_EMPTY` empty repetitions in a row. If there has been no element at all, it also stops once at least
# `_MAX_SLOW_EMPTY` empty repetitions have taken `_SLOW_SECONDS` in total.
_MAX_EMPTY = 10_000
_MAX_SLOW_EMPTY = 20
_SLOW_SECONDS = 30.0


class RepeatStage(Stage):
    """Reads its input `count` times, or forever if `count` is None. Each reading is a repetition.

    A restored iterator may resume in the middle of repetition `first_repetition`. `first_input` then yields the
    elements that are left of that repetition.
    """

    def __init__(
        self, input: Stage, count: int | None, first_repetition: int = 0, first_input: Stage | None = None
    ) -> None:
        super().__init__(input)
        self.count = count
        self.first_repetition = first_repetition
        self.first_input = first_input or input
        # Copy the lengths now. A cache upstream may learn its length later, and positions must keep their meaning.
        self.repetition_length = input.length
        self.first_length = self.first_input.length

        if count is None:
            # `repeat().take(1000)` means 1000 training steps, and is not one part of a train/test split.
            self.position_map = None
        elif count != 1 and input.position_map is not None:
            self.position_map = input.position_map.made_inexact()

        if count == 0 or input.length == 0:
            self.length = 0
        else:
            self.length = None if count is None or input.length is None else count * input.length
        self.is_endless = self.length != 0 and (input.is_endless or count is None)

    def position_settings(self) -> tuple[object, ...]:
        return ("repeat",)  # The count is left out, so that a resumed run may be given more epochs.

    def locate(self, position: int) -> tuple[int, int]:
        """Return the repetition in which `position` falls, and the position within it. This needs known lengths."""
        if not self.repetition_length or self.first_length is None or position < self.first_length:
            return self.first_repetition, position
        whole_repetitions, position = divmod(position - self.first_length, self.repetition_length)
        return self.first_repetition + 1 + whole_repetitions, position

    def elements(self, epoch: Epoch, start: int) -> Elements:
        if self.length == 0:
            return iter(())
        # If this dataset is read together with a cached branch, replay the first epoch, so that both yield their
        # elements in the same order (see `branches.py`).
        epoch = epoch.for_stage(self)
        if self.repetition_length is None:
            return itertools.islice(self._repeat_from(epoch, 0, 0), start, None)
        return self._repeat_from(epoch, *self.locate(start))

    def _repeat_from(self, epoch: Epoch, first: int, start: int) -> Elements:
        """Yield the elements from position `start` of repetition `first` on."""
        last_nonempty = None
        start_time = time.monotonic()
        for repetition in itertools.count(first) if self.count is None else range(first, self.count):
            input = self.first_input if repetition == self.first_repetition else self.input
            input_epoch = epoch._replace(repetitions=(*epoch.repetitions, repetition))
            elements = input.elements(input_epoch, start if repetition == first else 0)
            first_element = list(itertools.islice(elements, 1))
            if first_element:
                last_nonempty = repetition
                yield from itertools.chain(first_element, elements)
            elif self.count is None and last_nonempty is not None:
                if repetition - last_nonempty >= _MAX_EMPTY:
                    raise _empty_repetitions_error(repetition - last_nonempty)
            elif self.count is None:
                empty_count = repetition - first
                if empty_count >= _MAX_EMPTY:
                    return  # The input has never had an element, so treat it as an empty dataset and end.
                if empty_count >= _MAX_SLOW_EMPTY and time.monotonic() - start_time > _SLOW_SECONDS:
                    raise _empty_repetitions_error(empty_count)


def _empty_repetitions_error(count: int) -> ValueError:
    return ValueError(
        f"repeat: the last {count:,} passes were empty; check the dataset's source and filters, or give repeat a count"
    )
