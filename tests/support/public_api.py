"""Helpers that list the public API."""

import inspect
from types import ModuleType

import wengert as wg


def public_objects(module=wg, prefix=""):
    """Yield the dotted name below `wg` and the value of each public object, without the members of classes."""
    for name in sorted(module.__all__):
        x = getattr(module, name)
        yield from public_objects(x, f"{prefix}{name}.") if isinstance(x, ModuleType) else [(prefix + name, x)]


def public_members(cls):
    """Yield the name and value of each public or special member that `cls` gets from wengert's own classes."""
    hidden = {"__init__", "__init_subclass__", "__new__", "__class_getitem__", "__subclasshook__"}
    hidden |= {"__getattr__", "__setattr__", "__getstate__", "__reduce__", "__repr__", "__get__"}
    for name in sorted({name for base in cls.__mro__ if base.__module__.startswith("wengert") for name in vars(base)}):
        member = inspect.getattr_static(cls, name)
        if not name.startswith("_") or (name.endswith("__") and inspect.isfunction(member) and name not in hidden):
            yield name, getattr(cls, name)
