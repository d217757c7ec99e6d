"""What to tell the user when ranks mean different things."""

from collections.abc import Mapping, Sequence

import numpy as np

from wengert.core.world import Intent, Replicas
from wengert.ops.replica_check import first_difference

ENDED = Intent("the end of its program")
_LONGEST = 200  # characters of one detail


class DisagreementError(RuntimeError):
    """All ranks raise it at the same point, so they can go on."""


class DriftError(RuntimeError):
    """The ranks differ in a tensor or in their data. All raise it at one point, even at the end of the program."""


def require_agreement(ranks: Sequence[tuple[Intent, Mapping[Replicas, np.ndarray]]]) -> None:
    """Raises at the first difference, given the intent and the fingerprints of each rank."""
    if complaint := disagreement([intent for intent, _ in ranks]):
        raise DisagreementError(complaint)
    if complaint := _overlap([intent for intent, _ in ranks]):
        raise DriftError(complaint)
    reports: dict[tuple[Replicas, tuple[int, ...]], list[np.ndarray]] = {}
    for _, fingerprints in ranks:
        for replicas, numbers in fingerprints.items():
            reports.setdefault((replicas, numbers.shape), []).append(numbers)
    for (replicas, _), each in reports.items():
        if (name := first_difference(replicas, each)) is not None:
            raise DriftError(f"{replicas.caller}: the ranks hold different values of {name}; {replicas.remedy}")


def disagreement(intents: Sequence[Intent]) -> str | None:
    """Both sides of the first difference, given the intent of each rank."""
    first = intents[0]
    for rank, other in enumerate(intents):
        if (other.what, other.details, other.load) != (first.what, first.details, first.load):
            remedy = "make the same collectives, in the same order, on the same shapes and dtypes"
            if ENDED.what in (first.what, other.what):
                remedy = "take the same number of steps, as Dataset.shard ensures"
            return _sides((0, _apart(first, other)), (rank, _apart(other, first)), remedy)
    subjects = [(rank, f"{x.what}, for {x.subject}") for rank, x in enumerate(intents) if x.subject is not None]
    for side in subjects:
        if side[1] != subjects[0][1]:
            return _sides(subjects[0], side, "average for their models and optimizers in the same order")
    paths = [(rank, intent.path) for rank, intent in enumerate(intents) if intent.path is not None]
    for rank, path in paths:
        if path != paths[0][1]:
            a, b = [(n, f"{first.what}, after {', '.join(way) or 'no branch'}") for n, way in (paths[0], (rank, path))]
            return _sides(a, b, "take the same branches before it; decide by a value that all share, such as a psum")
    return None


def _overlap(intents: Sequence[Intent]) -> str | None:
    """Two ranks that have both read a shard must have an order in common."""
    seen: dict[str, tuple[int, list[str]]] = {}
    for rank, intent in enumerate(intents):
        by_line: dict[str, list[str]] = {}
        for line, order in intent.orders:
            by_line.setdefault(line, []).append(f"the shard at {line} with {order}")
        for line, orders in by_line.items():
            first, expected = seen.setdefault(line, (rank, orders))
            if set(expected).isdisjoint(orders):
                remedy = "load and shuffle alike, or their shards overlap: give shuffle a seed and the same passes"
                return _sides((first, expected[0]), (rank, orders[0]), f"{remedy}; or broadcast the data set")
    return None


def _apart(intent: Intent, other: Intent) -> str:
    """With what tells it from the other."""
    own = [detail[:_LONGEST] for detail in intent.details if detail not in other.details]
    if not own and intent.what == other.what:
        own = [f"without {x[:_LONGEST]}" for x in other.details if x not in intent.details] or [intent.load]
    return ", ".join([intent.what, *own[:3]])


def _sides(first: tuple[int, str], second: tuple[int, str], remedy: str) -> str:
    lines = [f"  rank {rank} has come to {text}" for rank, text in (first, second)]
    return "\n".join(["the ranks disagree:", *lines, f"All must {remedy}."])
