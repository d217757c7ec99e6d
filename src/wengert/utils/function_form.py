"""A function as a holder of its variables."""

import copy
from collections import ChainMap
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import CellType, FunctionType

from wengert.utils.forms import Form, Key
from wengert.utils.packages import is_library
from wengert.utils.variable_uses import uses_of

# A module's live globals, behind a few that differ for one function. Python takes only a dict for globals.
_Globals = type("_Globals", (ChainMap, dict), {})


class FunctionForm(Form[FunctionType]):
    """Its attributes are its variables: the defaults, the closure and, unless it is a library's, the globals it loads.

    The function's own attributes, such as `__wrapped__`, come with a dot before their names.
    """

    def attributes(self, x: FunctionType) -> dict[str, object]:
        found, scope = _defaults(x) | (x.__kwdefaults__ or {}), x.__globals__
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
        if not is_library(scope.get("__name__")):
            found |= {name: scope[name] for name in uses_of(x.__code__).globals if name in scope}
        # `__wrapped__` comes first, so that no path depends on what a decorator calls its variables.
        return {f".{name}": value for name, value in vars(x).items()} | found

    def can_copy(self, x: FunctionType, keys: Collection[Key]) -> bool:
        uses = uses_of(x.__code__)
        return not (uses.writes_globals and any(key in uses.globals for key in keys))

    def start(self, x: FunctionType, keys: Collection[Key]) -> FunctionType:
        pairs = zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
        cells = tuple(CellType() if name in keys else cell for name, cell in pairs)
        scope = x.__globals__
        if any(key in uses_of(x.__code__).globals for key in keys):
            scope = copy.copy(scope) if type(scope) is _Globals else _Globals({}, scope)
        f = FunctionType(x.__code__, scope, x.__name__, x.__defaults__, cells)
        f.__kwdefaults__, f.__module__, f.__qualname__ = copy.copy(x.__kwdefaults__), x.__module__, x.__qualname__
        vars(f).update(vars(x))
        return f

    def set_attributes(self, x: FunctionType, values: Mapping[str, object]) -> None:
        cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
        for name, value in values.items():
            if name in cells:
                cells[name].cell_contents = value
            elif name in (defaults := _defaults(x)):
                x.__defaults__ = tuple((defaults | {name: value}).values())
            elif name.startswith("."):
                setattr(x, name[1:], value)
            elif x.__kwdefaults__ and name in x.__kwdefaults__:
                x.__kwdefaults__[name] = value
            else:
                x.__globals__[name] = value


def _defaults(f: FunctionType) -> dict[str, object]:
    code, values = f.__code__, f.__defaults__ or ()
    return dict(zip(code.co_varnames[code.co_argcount - len(values) : code.co_argcount], values, strict=True))
