"""Finds in a function's bytecode which globals it loads, and which attributes it accesses on each variable."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

from wengert.utils import bytecode

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")  # newer Pythons have variants whose names contain these


class VariableUses(NamedTuple):
    """How a function, together with the functions defined inside it, uses its variables.

    Attributes:
        loaded_globals: The names of the globals that it loads.
        assigns_globals: Whether it assigns or deletes any global.
        attributes: For each variable, the attributes that are accessed on it. The entry is None if the variable is
            also used as a whole (called, indexed or passed on), since any attribute may then be read. A key with a
            leading dot stands for that attribute of any object. So `self.config.scale * x` gives
            `{"self": {"config"}, ".config": {"scale"}, ".scale": None, "x": None}`.
        assigned_attributes: The names of the attributes that it assigns, on any object.
    """

    loaded_globals: tuple[str, ...]
    assigns_globals: bool
    attributes: Mapping[str, frozenset[str] | None]
    assigned_attributes: frozenset[str]


def _instructions(code: CodeType) -> Iterator[bytecode.Instruction]:
    """Yield the instructions of `code` and of the functions that it defines."""
    # In `x.n += 1`, a COPY would separate the load of `x` from the access to `n`.
    yield from (x for x in bytecode.instructions(code) if x.opname != "COPY")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@lru_cache(maxsize=4096)
def variable_uses(code: CodeType) -> VariableUses:
    instructions = list(_instructions(code))
    attributes: dict[str, frozenset[str] | None] = {}
    for load, following in pairwise(instructions):
        if any(name in load.opname for name in _VARIABLE_LOADS):
            # One instruction may load two variables. Only the last one can be the subject of an attribute access.
            names = load.argument if isinstance(load.argument, tuple) else [load.argument]
            *used_whole, subject = map(str, names)
            attributes.update(dict.fromkeys(used_whole))
        elif load.opname in _ATTRIBUTE_LOADS:
            subject = f".{load.argument}"
        else:
            continue
        accessed = attributes.get(subject, frozenset())
        if accessed is not None and following.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR"):
            attributes[subject] = accessed | {str(following.argument)}
        else:
            attributes[subject] = None
    return VariableUses(
        loaded_globals=tuple(dict.fromkeys(str(x.argument) for x in instructions if x.opname == "LOAD_GLOBAL")),
        assigns_globals=any(x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for x in instructions),
        attributes=attributes,
        assigned_attributes=frozenset(str(x.argument) for x in instructions if x.opname == "STORE_ATTR"),
    )
