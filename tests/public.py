"""Everything that the package offers."""

import inspect
from types import ModuleType

import wengert as wg


def names(module=wg, prefix=""):
    """Each public object by its name below `wg`, without the members of classes."""
    for name in sorted(module.__all__):
        x = getattr(module, name)
        yield from names(x, f"{prefix}{name}.") if isinstance(x, ModuleType) else [(prefix + name, x)]


def members(cls):
    """The public ones that come from our classes, and the special methods."""
    hidden = {"__init__", "__init_subclass__", "__new__", "__class_getitem__", "__subclasshook__"}
    hidden |= {"__getattr__", "__setattr__", "__getstate__", "__reduce__", "__repr__", "__get__"}
    for name in sorted({name for base in cls.__mro__ if base.__module__.startswith("wengert") for name in vars(base)}):
        member = inspect.getattr_static(cls, name)
        if not name.startswith("_") or (name.endswith("__") and inspect.isfunction(member) and name not in hidden):
            yield name, getattr(cls, name)
