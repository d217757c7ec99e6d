"""Makes the *converted* version of a function, in which loops and branches are calls that can be staged.

The converted function shares the original's globals, closure and defaults.
"""

from __future__ import annotations

import inspect
import weakref
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from wengert.transforms.autograph.sites import RUNTIME, SITES, Site
from wengert.transforms.autograph.source import HIDDEN, UnconvertibleError, compile_definition, find_definition
from wengert.transforms.autograph.statements import FunctionRewriter
from wengert.utils.interrupts import import_uninterrupted


class _Conversion(NamedTuple):
    code: CodeType
    sites: tuple[Site, ...]


# Maps the id of the original code to its conversion, or to the reason why it has none. Equal code objects may come from
# different files, so they cannot be the keys themselves.
_conversions: dict[int, _Conversion | UnconvertibleError] = {}


def convert(f: FunctionType) -> FunctionType:
    """Return a version of `f` whose control flow calls `runtime.py`. Raise `UnconvertibleError` if there is none."""
    original = f.__code__
    if id(original) not in _conversions:
        try:
            _conversions[id(original)] = _convert_code(f)
        except UnconvertibleError as error:
            _conversions[id(original)] = type(error)(*error.args)  # The copy holds no traceback.
        weakref.finalize(original, _conversions.pop, id(original), None)
    conversion = _conversions[id(original)]
    if isinstance(conversion, UnconvertibleError):
        raise type(conversion)(*conversion.args)
    cells = dict(zip(original.co_freevars, f.__closure__ or (), strict=True))
    cells |= {RUNTIME: CellType(_runtime()), SITES: CellType(conversion.sites)}
    return copy_function(f, conversion.code, tuple(cells[name] for name in conversion.code.co_freevars))


@cache
def _runtime() -> object:
    """Import the module `runtime` late, because an import at the top of this file would be circular."""
    return import_uninterrupted("wengert.transforms.autograph.runtime")


def copy_function(f: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    copy = FunctionType(code, f.__globals__, f.__name__, f.__defaults__, closure)
    copy.__kwdefaults__, copy.__qualname__ = f.__kwdefaults__, f.__qualname__
    vars(copy).update(vars(f))
    return copy


def _convert_code(f: FunctionType) -> _Conversion:
    original = f.__code__
    if original.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise UnconvertibleError("it is a coroutine")
    definition, class_name = find_definition(f)
    sites = FunctionRewriter(definition, class_name, original.co_filename).sites
    code = compile_definition(definition, class_name, (*original.co_freevars, RUNTIME, SITES), original)
    return _Conversion(_named_like(code, original.co_name, original.co_qualname), tuple(sites))


def _named_like(code: CodeType, name: str, qualified_name: str) -> CodeType:
    """Name the functions that rewriting has added to `code` after the user's function, for tracebacks and debuggers."""
    if not (code.co_name.startswith(HIDDEN) or HIDDEN in code.co_varnames):
        name, qualified_name = code.co_name, f"{qualified_name}.<locals>.{code.co_name}"
    constants = [_named_like(x, name, qualified_name) if isinstance(x, CodeType) else x for x in code.co_consts]
    return code.replace(co_name=name, co_qualname=qualified_name, co_consts=tuple(constants))
