"""The check that tensors which stand for one value are equal on all ranks."""

from collections.abc import Sequence
from functools import lru_cache

from wengert.core.values import ArrayType, Value, type_of
from wengert.core.world import Intent, Replicas, job
from wengert.interpreters.control.call import Call
from wengert.interpreters.recording import detached
from wengert.interpreters.staging import trace_to_program
from wengert.ops.replica_check import Report, fingerprints
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.variable import Variable


@lru_cache(64)
def _compiled(types: tuple[ArrayType, ...]) -> Call:
    return Call(trace_to_program(fingerprints, types))


def fingerprints_of(tensors: Sequence[Cell]) -> Value:
    values = [detached(thread_state.frame.read(x)) for x in tensors]
    return _compiled(tuple(map(type_of, values)))(*values)[0]


def _explained(name: str, x: Cell) -> str:
    """Running statistics drift without any fault in the weights, so the usual remedy alone would mislead."""
    if isinstance(x, Variable) and x._is_state and x.name in ("running_mean", "running_var"):
        return (
            f"{name}, the {x.name} of a BatchNorm, which each call in training mode moves until gradients are next "
            "averaged (call eval() on the model before such calls, or wg.distributed.broadcast(model) after them)"
        )
    return name


def require_equal(caller: str, tensors: Sequence[tuple[str, Cell]], remedy: str) -> None:
    """Makes the next collective raise if a named tensor differs among the ranks that report the same names."""
    if tensors:
        names, cells = tuple(_explained(name, x) for name, x in tensors), [x for _, x in tensors]
        replicas = Replicas(caller, names, tuple(type_of(x._value) for x in cells), remedy)
        Report(job.world, Intent(f"the check of {caller}"), replicas).apply(fingerprints_of(cells))
