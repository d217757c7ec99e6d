"""How a function's code uses its variables: which globals it loads, and which attributes it reads of each variable."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

from wengert.core import bytecode

_ATTRIBUTE_ACCESS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")  # newer Pythons have variants, whose names contain these


class Uses(NamedTuple):
    globals: tuple[str, ...]
    writes_globals: bool
    # None for a variable that is used as a whole: called, indexed, or passed on.
    attributes: Mapping[str, frozenset[str] | None]


def _instructions(code: CodeType) -> Iterator[bytecode.Instruction]:
    """Those of `code` and of the functions that it defines. `x.n += 1` has a COPY between the load and the access."""
    yield from (x for x in bytecode.instructions(code) if x.opname != "COPY")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    instructions, attributes = list(_instructions(code)), dict[str, frozenset[str] | None]()
    for load, following in pairwise(instructions):
        if any(name in load.opname for name in _VARIABLE_LOADS):
            *beneath, top = map(str, load.argument if isinstance(load.argument, tuple) else [load.argument])
            attributes.update(dict.fromkeys(beneath))
            known = attributes.get(top, frozenset())
            is_access = following.opname in _ATTRIBUTE_ACCESS
            attributes[top] = known | {str(following.argument)} if is_access and known is not None else None
    loaded = dict.fromkeys(str(x.argument) for x in instructions if x.opname == "LOAD_GLOBAL")
    return Uses(tuple(loaded), any(x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for x in instructions), attributes)
