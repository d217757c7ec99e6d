"""An array library with automatic differentiation and a compiler."""

import ast as _ast
import os as _os
import sys as _sys

from wengert.utils.interrupts import import_uninterrupted as _imported

__version__ = "0.1.0"
__array_api_version__ = "2025.12"

# Each public name loads its module when it is first used, so a program pays only for the parts that it needs.
with open(_os.path.join(_os.path.dirname(__file__), "__init__.pyi"), encoding="utf-8") as _stub:
    _HOMES = {
        alias.name: str(line.module)
        for line in _ast.parse(_stub.read()).body
        if isinstance(line, _ast.ImportFrom)
        for alias in line.names
    }
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if (home := _HOMES.get(name)) is None:
        raise _imported("wengert.utils.habit_hooks").missing_name_error(__name__, name, _sys._getframe().f_back)
    is_module = home == __name__
    module = _imported(f"{home}.{name}" if is_module else home)
    return globals().setdefault(name, module if is_module else getattr(module, name))


def __dir__() -> list[str]:
    return __all__
