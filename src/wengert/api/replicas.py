"""The check that tensors which stand for one value are equal on all ranks."""

import math
from collections.abc import Sequence
from functools import lru_cache

from wengert.core.dtypes import DType, float64, is_inexact, limits
from wengert.core.values import ArrayType, type_of
from wengert.core.world import Intent, World
from wengert.ops.replica_check import Compare, fingerprints
from wengert.tensors.cell import Cell
from wengert.tensors.frames import here
from wengert.transforms.call import Call
from wengert.transforms.recording import detached
from wengert.transforms.staging import trace


def _tolerance(dtype: DType) -> float:
    """About a hundred roundings in float32."""
    return math.pow(float(limits(dtype if is_inexact(dtype) else float64).eps), 0.7)


@lru_cache(64)
def _compiled(types: tuple[ArrayType, ...]) -> tuple[Call, tuple[int, ...], tuple[float, ...]]:
    call = Call(trace(fingerprints, types))
    return call, tuple(x.size for x in types), tuple(_tolerance(x.dtype) for x in types)


def require_equal(world: World, caller: str, tensors: Sequence[tuple[str, Cell]], remedy: str) -> None:
    """Raises on all ranks if one of the named tensors differs among them. It reads each once, and sends little."""
    if tensors:
        values = [detached(here.frame.read(x)) for _, x in tensors]
        call, sizes, tolerances = _compiled(tuple(map(type_of, values)))
        plan = Intent(caller, tuple(name for name, _ in tensors))
        Compare(world, plan, sizes, tolerances, remedy).apply(call(*values)[0])
