"""Reads and writes an instance's own attributes, whether they are in its `__dict__` or in `__slots__`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType


@lru_cache(maxsize=1024)
def _slots_of(cls: type) -> Mapping[str, MemberDescriptorType]:
    members = [member for base in reversed(cls.__mro__) if "__slots__" in vars(base) for member in vars(base).items()]
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def attributes_of(instance: object) -> dict[str, object]:
    """Return a new dict of the attributes that are set. No property or `__getattr__` runs."""
    cls: type = type(instance)
    attributes = dict(vars(instance)) if cls.__dictoffset__ else {}
    for name, slot in _slots_of(cls).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(instance)
    return attributes


def set_attributes(instance: object, values: Mapping[str, object]) -> None:
    """Store the attributes without calling `__setattr__`, so that this works on a frozen dataclass too."""
    cls: type = type(instance)
    slots = _slots_of(cls)
    for name, value in values.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            vars(instance)[name] = value
