"""The part of the op table that covers `wengert.numpy`, with one file of rows for each family of functions.

A row's `call(np, *args)` runs once with NumPy and once with `wengert.numpy`. tests/numpy/test_op_table.py checks the
values, dtypes, derivatives, batching and compiled code of every row.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

USUAL = ("float64", "float32", "int64", "int8", "bool")
NUMERIC = ("float64", "float32", "int64", "int8")


@dataclass
class NumPyRow:
    name: str  # the function, such as "linalg.det", then a label for the variant
    call: Callable  # returns an array, or a list or tuple of arrays
    cases: list  # the shapes of the arguments; the first case serves for the derivatives, `jit` and `vmap`
    dtypes: tuple = USUAL  # the first dtype serves for `jit` and `vmap`
    domain: tuple = (-3, 3)
    tolerance: int = 100  # in units of the dtype's epsilon
    has_fixed_size: bool = True  # False if the result's size depends on the values, which rules out `jit` and `vmap`
    is_smooth: bool = True  # False if finite differences cannot check the derivative, as for `spacing`


def all_rows():
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [row for module in modules for row in module.ROWS]


def names_without_rows():
    """Return the callables that need no row, because they take or return no array of numbers."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {name for module in modules for name in getattr(module, "WITHOUT_ROWS", ())}
