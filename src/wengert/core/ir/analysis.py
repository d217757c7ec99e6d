"""Liveness and partitioning, for any straight-line list of steps that read and write values.

The program IR uses these analyses with equations as steps and variables as values, and the kernel IR uses them with
kernels and buffers. Each IR says once, in a `Dataflow`, which values a step reads and writes, and all analyses in
this file follow that. A pass that treats the operands of particular ops differently reads those operands itself.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Generic, TypeVar

StepT = TypeVar("StepT")
ValueT = TypeVar("ValueT", bound=Hashable)


@dataclass(frozen=True)
class Liveness(Generic[StepT, ValueT]):
    """The steps that have to run, in their order, and the values that those steps or the outputs need."""

    steps: list[StepT]
    values: set[ValueT]


@dataclass(frozen=True)
class PartitionStage(Generic[StepT, ValueT]):
    """A group of steps, with the values that it takes from earlier stages and the values that are used after it."""

    inputs: tuple[ValueT, ...]
    steps: tuple[StepT, ...]
    outputs: tuple[ValueT, ...]


@dataclass(frozen=True)
class Dataflow(Generic[StepT, ValueT]):
    """The analyses for one IR, given the values that each of its steps reads and writes."""

    reads: Callable[[StepT], Iterable[ValueT]]
    writes: Callable[[StepT], Iterable[ValueT]]

    def liveness(
        self,
        steps: Sequence[StepT],
        outputs: Iterable[ValueT],
        must_run: Callable[[StepT], bool] | None = None,
        available: Collection[ValueT] = (),
        trim: Callable[[StepT, Set[ValueT]], StepT] | None = None,
    ) -> Liveness[StepT, ValueT]:
        """Walk backward from `outputs` to find the steps that have to run.

        Args:
            steps: The steps, in the order in which they run.
            outputs: The values that are needed after the last step.
            must_run: Tells whether a step has to run even if nothing needs what it writes.
            available: Values that are supplied from outside, so that no step has to run to compute them.
            trim: Takes a step and the values needed after it, and returns the step without its unneeded parts.
        """
        needed = set(outputs)
        live_steps = []
        for step in reversed(steps):
            if trim is not None:
                step = trim(step, needed)
            for value in self.writes(step):
                if value in needed and value not in available:
                    break
            else:
                if must_run is None or not must_run(step):
                    continue
            needed.update(self.reads(step))
            live_steps.append(step)
        return Liveness(live_steps[::-1], needed)

    def free_values(self, steps: Sequence[StepT], outputs: Iterable[ValueT] = ()) -> tuple[ValueT, ...]:
        """Return the values that `steps` or `outputs` use and that no step writes, in the order of their first use."""
        written = {value for step in steps for value in self.writes(step)}
        used = [value for step in steps for value in self.reads(step)]
        return tuple(dict.fromkeys(value for value in (*used, *outputs) if value not in written))

    def partition(
        self, groups: Sequence[Sequence[StepT]], outputs: Iterable[ValueT]
    ) -> list[PartitionStage[StepT, ValueT]]:
        """Return a stage for each group of steps. The groups run in the given order, and `outputs` are read last."""
        needed_later = set(outputs)
        stages = []
        for group in reversed(groups):
            inputs = self.free_values(group)
            results = tuple(value for step in group for value in self.writes(step) if value in needed_later)
            stages.append(PartitionStage(inputs, tuple(group), results))
            needed_later.update(inputs)
        return stages[::-1]


def last_uses(uses: Iterable[Iterable[ValueT]]) -> dict[ValueT, int]:
    """Return the position of the last step that uses each value. `uses` lists the values of each step."""
    return {value: position for position, values in enumerate(uses) for value in values}


def dead_after(uses: Sequence[Iterable[ValueT]], outputs: Iterable[ValueT] = ()) -> list[list[ValueT]]:
    """Return, for each step, the values that can be freed once it has run. The `outputs` are never freed."""
    dead: list[list[ValueT]] = [[] for _ in range(len(uses) + 1)]
    for value, position in last_uses([*uses, outputs]).items():
        dead[position].append(value)
    return dead[:-1]
