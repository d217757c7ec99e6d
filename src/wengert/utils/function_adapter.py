"""The adapter that lists the variables of a Python function, and copies the function with some of them replaced.

For `lambda x: layer(x)`, it finds `layer` in the closure or the globals, and can make a function with the same code
that calls another layer.

An *adapter* lets a search for tensors look inside one type of object. `attributes` lists what the object refers to, by
name. `start_copy` makes a shallow copy, in which `set_attributes` then replaces the variables that `keys` names. In
this file, a cell is a Python closure cell.
"""

import copy
from collections import ChainMap
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import CellType, FunctionType

from wengert.utils.holder_adapters import HolderAdapter, HolderKey
from wengert.utils.packages import is_library
from wengert.utils.variable_uses import variable_uses

# The globals of a copied function: a few overrides in front of the live globals of its module. It also derives from
# dict, because Python accepts only a dict as a function's globals.
_OverlaidGlobals = type("_OverlaidGlobals", (ChainMap, dict), {})


class FunctionAdapter(HolderAdapter[FunctionType]):
    """Treats a function's variables as its attributes: the defaults, the closure, and the globals that it loads.

    The globals of a library's function are left out. The attributes of the function object itself, such as
    `__wrapped__`, get a leading dot, so that they cannot clash with a variable.
    """

    def attributes(self, x: FunctionType) -> dict[str, object]:
        variables = _positional_defaults(x) | (x.__kwdefaults__ or {})
        for name, cell in _closure_cells(x).items():
            with suppress(ValueError):  # the variable has not been assigned yet
                variables[name] = cell.cell_contents
        scope = x.__globals__
        if not is_library(scope.get("__name__")):
            variables |= {name: scope[name] for name in variable_uses(x.__code__).loaded_globals if name in scope}
        # `__wrapped__` comes first, so that the path to a layer does not depend on how a decorator names its variables.
        return {f".{name}": value for name, value in vars(x).items()} | variables

    def can_copy(self, x: FunctionType, keys: Collection[HolderKey]) -> bool:
        # A copy with overlaid globals would assign globals where the rest of its module cannot see them.
        return not (variable_uses(x.__code__).assigns_globals and _includes_global(x, keys))

    def start_copy(self, x: FunctionType, keys: Collection[HolderKey]) -> FunctionType:
        cells = tuple(CellType() if name in keys else cell for name, cell in _closure_cells(x).items())
        scope = x.__globals__
        if _includes_global(x, keys):
            scope = copy.copy(scope) if type(scope) is _OverlaidGlobals else _OverlaidGlobals({}, scope)
        duplicate = FunctionType(x.__code__, scope, x.__name__, x.__defaults__, cells)
        duplicate.__kwdefaults__ = copy.copy(x.__kwdefaults__)
        duplicate.__module__ = x.__module__
        duplicate.__qualname__ = x.__qualname__
        vars(duplicate).update(vars(x))
        return duplicate

    def set_attributes(self, x: FunctionType, values: Mapping[str, object]) -> None:
        cells = _closure_cells(x)
        for name, value in values.items():
            defaults = _positional_defaults(x)
            if name in cells:
                cells[name].cell_contents = value
            elif name in defaults:
                x.__defaults__ = tuple((defaults | {name: value}).values())
            elif name.startswith("."):
                setattr(x, name[1:], value)
            elif x.__kwdefaults__ and name in x.__kwdefaults__:
                x.__kwdefaults__[name] = value
            else:
                x.__globals__[name] = value


def _closure_cells(f: FunctionType) -> dict[str, CellType]:
    return dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))


def _positional_defaults(f: FunctionType) -> dict[str, object]:
    values = f.__defaults__ or ()
    count = f.__code__.co_argcount
    return dict(zip(f.__code__.co_varnames[count - len(values) : count], values, strict=True))


def _includes_global(f: FunctionType, keys: Collection[HolderKey]) -> bool:
    """Return whether any of `keys` names a global that `f` loads."""
    return any(key in variable_uses(f.__code__).loaded_globals for key in keys)
