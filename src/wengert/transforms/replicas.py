"""Registers tensors that must be equal on all ranks (processes) of a distributed job.

The ranks compare only each tensor's *fingerprint*: its projection on a fixed vector, and its squared norm. They do so
at the start of their next collective (see `ops/replica_check.py`).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from wengert.core.values import ArrayType, Value, type_of
from wengert.core.world import CollectiveSignature, ReplicatedTensors, job
from wengert.interpreters.control.call import Call
from wengert.interpreters.recording import detached
from wengert.interpreters.staging import trace_to_program
from wengert.ops.replica_check import RegisterFingerprints, compute_fingerprints
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.variable import Variable


@lru_cache(64)
def _fingerprint_program(types: tuple[ArrayType, ...]) -> Call:
    return Call(trace_to_program(compute_fingerprints, types), label="fingerprints")


def fingerprints_of(tensors: Sequence[Cell]) -> Value:
    """Return a float64 matrix with a row for each tensor: its fingerprint, which the ranks compare."""
    values = [detached(thread_state.frame.read(x)) for x in tensors]
    return _fingerprint_program(tuple(map(type_of, values)))(*values)[0]


def _name_for_error(name: str, x: Cell) -> str:
    """Return `name`, with extra advice for running statistics, which diverge even if the weights are equal."""
    if isinstance(x, Variable) and x._is_state and x.name in ("running_mean", "running_var"):
        return (
            f"{name}, the {x.name} of a BatchNorm, which each call in training mode changes until gradients are next "
            "averaged (call eval() on the model before such calls, or wg.distributed.broadcast(model) after them)"
        )
    return name


def require_equal(caller: str, tensors: Sequence[tuple[str, Cell]], remedy: str) -> None:
    """Make the next collective raise if any of the named `tensors` differs between the ranks.

    This sends nothing itself. Only ranks that register the same names and types are compared with each other.
    """
    if tensors:
        names = tuple(_name_for_error(name, x) for name, x in tensors)
        cells = [x for _, x in tensors]
        description = ReplicatedTensors(caller, names, tuple(type_of(x._value) for x in cells), remedy)
        RegisterFingerprints(job.world, CollectiveSignature(f"the check of {caller}"), description).apply(
            fingerprints_of(cells)
        )
