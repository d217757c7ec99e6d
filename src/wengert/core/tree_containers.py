"""How dicts and dataclasses are split into children and metadata, and how they are rebuilt.

`tree.py` makes the `Kind` of each of these containers from the rules here.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, cast

from wengert.core.exact_comparison import ExactAttribute
from wengert.utils.attributes import attributes_of, set_attributes

# The metadata of a dict: its keys in insertion order, and the `default_factory` if it is a defaultdict.
DictMeta = tuple[tuple[Hashable, ...], Hashable]


def _sorted_keys(keys: Iterable[Hashable]) -> Sequence[Hashable]:
    """Sort a dict's keys, even if they cannot be compared, so that equal dicts list their leaves in one order."""
    try:
        return sorted(cast("Iterable[str]", keys))
    except TypeError:
        return sorted(keys, key=lambda key: (type(key).__name__, repr(key)))


def split_dict(mapping: dict[Hashable, object]) -> tuple[list[object], DictMeta]:
    children = [mapping[key] for key in _sorted_keys(mapping)]
    return children, (tuple(mapping), getattr(mapping, "default_factory", None))


def join_dict(cls: type[dict[Hashable, object]], meta: DictMeta, children: list[object]) -> dict[Hashable, object]:
    keys, factory = meta
    mapping = cls.fromkeys(keys, cast("object", None))  # This restores the insertion order.
    mapping.update(zip(_sorted_keys(keys), children, strict=True))
    if isinstance(mapping, defaultdict) and callable(factory):
        mapping.default_factory = factory
    return mapping


def dict_labels(meta: DictMeta) -> list[str]:
    return [f"[{key!r}]" for key in _sorted_keys(meta[0])]


class DataclassMeta(NamedTuple):
    """The metadata of a dataclass instance: everything except the values of its children.

    Attributes:
        child_names: The fields that are not static, and then the other attributes that hold arrays.
        static: The name and the value of each static field.
        aliases: The name of each attribute that is the same object as a child, and the name of that child.
        extras: The attributes that are not fields and hold no arrays.
    """

    child_names: tuple[str, ...]
    static: tuple[tuple[str, object], ...]
    aliases: tuple[tuple[str, str], ...] = ()
    extras: tuple[ExactAttribute, ...] = ()


class DataclassRules:
    """Splits and rebuilds the instances of one dataclass, including attributes that `__post_init__` adds.

    Args:
        cls: The dataclass.
        child_fields: The names of the fields that are children. The other fields are static.
        holds_arrays: Takes a value and the ids of the containers around it, and tells whether it is a tree with arrays.
    """

    def __init__(
        self, cls: type, child_fields: Sequence[str], holds_arrays: Callable[[object, tuple[int, ...]], bool | None]
    ) -> None:
        self._cls = cls
        self._child_fields = child_fields
        self._static_fields = [field.name for field in dataclasses.fields(cls) if field.name not in child_fields]
        self._holds_arrays = holds_arrays
        # A cached property is dropped, so that a rebuilt instance computes it again from its new leaves.
        cached_properties = [
            name for base in cls.__mro__ for name, x in vars(base).items() if isinstance(x, cached_property)
        ]
        self._declared = {*child_fields, *self._static_fields, *cached_properties}

    def split(self, instance: object) -> tuple[Iterable[object], DataclassMeta]:
        children = {name: getattr(instance, name) for name in self._child_fields if hasattr(instance, name)}
        static = tuple([(name, getattr(instance, name)) for name in self._static_fields if hasattr(instance, name)])
        aliases, extras = [], []
        undeclared = [(name, value) for name, value in attributes_of(instance).items() if name not in self._declared]
        for name, value in sorted(undeclared):
            if not self._holds_arrays(value, (id(instance),)):
                extras.append(ExactAttribute(name, value))
            elif original := next((key for key, child in children.items() if child is value), None):
                aliases.append((name, original))
            else:
                children[name] = value
        return children.values(), DataclassMeta(tuple(children), static, tuple(aliases), tuple(extras))

    def join(self, meta: DataclassMeta, children: list[object]) -> object:
        instance: object = object.__new__(self._cls)  # `__init__` is skipped, as it might check or convert the leaves.
        values = dict(zip(meta.child_names, children, strict=True))
        if meta.extras or meta.aliases:
            set_attributes(instance, dict(meta.extras) | {name: values[original] for name, original in meta.aliases})
        for name, value in (*meta.static, *values.items()):
            object.__setattr__(instance, name, value)
        return instance
