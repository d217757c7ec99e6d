"""The check that tensors which stand for one value are equal on all ranks."""

from collections.abc import Sequence
from functools import lru_cache

from wengert.core.values import ArrayType, type_of
from wengert.core.world import Intent, Replicas, job
from wengert.ops.replica_check import Report, fingerprints
from wengert.tensors.cell import Cell
from wengert.tensors.frames import here
from wengert.transforms.call import Call
from wengert.transforms.recording import detached
from wengert.transforms.staging import trace


@lru_cache(64)
def _compiled(types: tuple[ArrayType, ...]) -> Call:
    return Call(trace(fingerprints, types))


def require_equal(caller: str, tensors: Sequence[tuple[str, Cell]], remedy: str) -> None:
    """Makes the next collective raise if a named tensor differs among the ranks that report the same names."""
    if tensors:
        values = [detached(here.frame.read(x)) for _, x in tensors]
        replicas = Replicas(caller, tuple(name for name, _ in tensors), tuple(map(type_of, values)), remedy)
        Report(job.world, Intent(f"the check of {caller}"), replicas).apply(_compiled(replicas.types)(*values)[0])
