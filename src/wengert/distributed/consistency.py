"""The slow half of the consistency check, which finds out how the ranks differ and raises an error that shows it.

Before each collective, the ranks compare its *signature*, which describes the call, and the *fingerprints*, a few
numbers that summarize each tensor that must be equal on all ranks. `mpi.py` first compares one hash of all that, and
comes here only if the hashes differ. Different hashes need not be an error: fingerprints may differ by rounding, and
one rank may have registered tensors that the others have not.

A *rank* is one process of the job. A `ReplicatedTensors` names a group of tensors that must be equal on all ranks, such
as a model's weights.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from wengert.core.world import CollectiveSignature, ReplicatedTensors
from wengert.ops.replica_check import first_unequal_tensor

# A rank runs one last check with this signature when its program ends. Another rank that still calls a collective then
# raises instead of hanging.
PROGRAM_END = CollectiveSignature("the end of its program")
_MAX_DETAIL_LENGTH = 200  # in characters

_RankText = tuple[int, str]  # a rank, and what an error message says about it


class CollectiveMismatchError(RuntimeError):
    """The ranks have called different collectives. Every rank raises this in the same check, and may catch it."""


class ReplicaMismatchError(RuntimeError):
    """A tensor or the order of the data differs between the ranks. Every rank raises this, even while exiting."""


def check_ranks_agree(
    signatures: Sequence[CollectiveSignature], fingerprints: Sequence[Mapping[ReplicatedTensors, np.ndarray]]
) -> None:
    """Raise for the first difference that matters, given the signature and the fingerprints of each rank."""
    _check_same_call(signatures)
    _check_same_model(signatures)
    _check_same_branches(signatures)
    _check_same_shard_orders(signatures)
    _check_equal_tensors(fingerprints)


def _check_same_call(signatures: Sequence[CollectiveSignature]) -> None:
    first = signatures[0]
    for rank, other in enumerate(signatures):
        if (other.operation, other.details, other.payload) != (first.operation, first.details, first.payload):
            remedy = "make the same collectives, in the same order, on the same shapes and dtypes"
            if PROGRAM_END.operation in (first.operation, other.operation):
                remedy = "take the same number of steps, as Dataset.shard ensures"
            message = _mismatch_message((0, _describe_call(first, other)), (rank, _describe_call(other, first)), remedy)
            raise CollectiveMismatchError(message)


def _check_same_model(signatures: Sequence[CollectiveSignature]) -> None:
    """Raise if two ranks average for different models or optimizers. Ranks without a model label are skipped."""
    texts = [
        (rank, f"{signature.operation}, for {signature.model_label}")
        for rank, signature in enumerate(signatures)
        if signature.model_label is not None
    ]
    for rank, text in texts:
        if text != texts[0][1]:
            remedy = "average for their models and optimizers in the same order"
            raise CollectiveMismatchError(_mismatch_message(texts[0], (rank, text), remedy))


def _check_same_branches(signatures: Sequence[CollectiveSignature]) -> None:
    """Raise if two ranks have taken different branches of compiled code to the collective. Eager ranks are skipped."""
    by_rank = {rank: x.branches for rank, x in enumerate(signatures) if x.branches is not None}

    def describe(rank: int) -> _RankText:
        return rank, f"{signatures[rank].operation}, after {', '.join(by_rank[rank]) or 'no branch'}"

    first_rank = min(by_rank, default=0)
    for rank, branches in by_rank.items():
        if branches != by_rank[first_rank]:
            remedy = "take the same branches before it; decide by a value that all share, such as a psum"
            raise CollectiveMismatchError(_mismatch_message(describe(first_rank), describe(rank), remedy))


def _check_same_shard_orders(signatures: Sequence[CollectiveSignature]) -> None:
    """Raise if two ranks have read from the same `Dataset.shard` call, and no epoch had the same order on both.

    The call is identified by its source line. An order is a description of the data and of its shuffling.
    """
    first_by_line: dict[str, tuple[int, list[str]]] = {}  # the first rank that has read there, with its orders
    for rank, signature in enumerate(signatures):
        orders_by_line: dict[str, list[str]] = {}
        for line, order in signature.shard_orders:
            orders_by_line.setdefault(line, []).append(f"the shard at {line} with {order}")
        for line, orders in orders_by_line.items():
            first_rank, first_orders = first_by_line.setdefault(line, (rank, orders))
            if set(first_orders).isdisjoint(orders):
                remedy = (
                    "load and shuffle alike, or their shards overlap: give shuffle a seed and the same passes; or "
                    "broadcast the data set"
                )
                raise ReplicaMismatchError(_mismatch_message((first_rank, first_orders[0]), (rank, orders[0]), remedy))


def _check_equal_tensors(fingerprints: Sequence[Mapping[ReplicatedTensors, np.ndarray]]) -> None:
    """Raise if ranks that have registered the same tensors hold different values in them."""
    comparable: dict[tuple[ReplicatedTensors, tuple[int, ...]], list[np.ndarray]] = {}
    for of_one_rank in fingerprints:
        for tensors, numbers in of_one_rank.items():
            comparable.setdefault((tensors, numbers.shape), []).append(numbers)
    for (tensors, _), by_rank in comparable.items():
        name = first_unequal_tensor(tensors, by_rank)
        if name is not None:
            raise ReplicaMismatchError(f"{tensors.caller}: the ranks hold different values of {name}; {tensors.remedy}")


def _describe_call(signature: CollectiveSignature, other: CollectiveSignature) -> str:
    """Return the operation of `signature`, with up to three details in which it differs from `other`."""
    differences = [str(detail)[:_MAX_DETAIL_LENGTH] for detail in signature.details if detail not in other.details]
    if not differences and signature.operation == other.operation:
        absent = [str(detail)[:_MAX_DETAIL_LENGTH] for detail in other.details if detail not in signature.details]
        differences = [f"without {detail}" for detail in absent] or [signature.payload]
    return ", ".join([signature.operation, *differences[:3]])


def _mismatch_message(first: _RankText, second: _RankText, remedy: str) -> str:
    lines = [f"  rank {rank} has come to {text}" for rank, text in (first, second)]
    return "\n".join(["the ranks disagree:", *lines, f"All must {remedy}."])
