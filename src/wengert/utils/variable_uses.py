"""How a function's code uses its variables: which globals it loads, and which attributes it reads of each variable."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

from wengert.utils import bytecode

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")  # newer Pythons have variants, whose names contain these


class Uses(NamedTuple):
    globals: tuple[str, ...]
    writes_globals: bool
    # None for a variable that is used as a whole: called, indexed, or passed on. The key ".b" stands for any `a.b`.
    attributes: Mapping[str, frozenset[str] | None]
    assigned: frozenset[str]  # the names of the attributes that are set, on any object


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
        elif load.opname in _ATTRIBUTE_LOADS:
            top = f".{load.argument}"
        else:
            continue
        known = attributes.get(top, frozenset())
        is_access = following.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR")
        attributes[top] = known | {str(following.argument)} if is_access and known is not None else None
    loaded = dict.fromkeys(str(x.argument) for x in instructions if x.opname == "LOAD_GLOBAL")
    writes_globals = any(x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for x in instructions)
    assigned = frozenset(str(x.argument) for x in instructions if x.opname == "STORE_ATTR")
    return Uses(tuple(loaded), writes_globals, attributes, assigned)
