"""Trees: nested lists, tuples, dicts, named tuples, dataclasses and registered classes, with None as the empty tree."""

from __future__ import annotations

import dataclasses
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

from wengert.core.arguments import listed, require_callable

# What a public function returns where the structure follows from its arguments in a way that types cannot express.
Tree: TypeAlias = Any

T = TypeVar("T")
Meta = TypeVar("Meta", bound=Hashable)
DEEPEST = 200  # levels: with more, Python's own limit on recursion would be near
_AROUND = 4  # those that we add, as in a tuple of arguments

_PLAIN = frozenset([str, int, bool, type(None), types.FunctionType])


def exact(value: object) -> Hashable:
    """A key that tells apart what `==` does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if type(value) in _PLAIN:
        return type(value), value
    if isinstance(value, tuple):
        return type(value), *map(exact, value)
    if isinstance(value, frozenset):
        return frozenset(map(exact, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return value, *[exact(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    return type(value), repr(value) if hasattr(value, "imag") and isinstance(value, Hashable) else value


class Kind(Generic[T, Meta]):
    """How one class of container comes apart and goes together again. Its meta is all but its children.

    `constants` flags the children by which nothing is differentiated. A class's `_tree_kind` serves its subclasses too.
    """

    def __init__(
        self,
        name: str,
        split: Callable[[T], tuple[Iterable[object], Meta]],
        join: Callable[[Meta, list[object]], T],
        labels: Callable[[Meta], Sequence[str]] | None = None,
        identity: Callable[[Meta], Hashable] = lambda meta: meta,
        constants: Callable[[Meta], Sequence[bool]] | None = None,
    ) -> None:
        self.name, self.split, self.join, self.labels = name, split, join, labels
        self.identity, self.constants = identity, constants


class UnbuiltError(RuntimeError):
    """A tree does not know its leaves yet."""


_AnyKind = Kind[object, Hashable]
_registered: dict[type, _AnyKind] = {}


class Structure(NamedTuple):
    """A tree without its leaves. Dicts with the same keys in another order have the same structure."""

    kind: _AnyKind | None = None
    meta: Hashable = None
    children: tuple[Structure, ...] = ()

    def _identity(self) -> Hashable:
        return self.kind and (self.kind, self.kind.identity(self.meta), self.children)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity())

    def labels(self) -> Sequence[str]:
        if self.kind is not None and self.kind.labels is not None:
            return self.kind.labels(self.meta)
        return [f"[{index}]" for index in range(len(self.children))]

    def paths(self) -> list[str]:
        """Where each leaf is, as one would write it: `[0].weight`."""
        return list(map("".join, self.steps()))

    def steps(self) -> list[tuple[str, ...]]:
        if self.kind is None:
            return [()]
        pairs = zip(self.labels(), self.children, strict=True)
        return [(label, *steps) for label, child in pairs for steps in child.steps()]

    def constants(self) -> list[bool]:
        """For each leaf, whether derivatives treat it as a constant."""
        if self.kind is None:
            return [False]
        own = self.kind.constants(self.meta) if self.kind.constants else [False] * len(self.children)
        return [outer or inner for outer, child in zip(own, self.children, strict=True) for inner in child.constants()]

    def metas(self) -> list[Hashable]:
        return [self.meta] * (self.meta is not None) + [meta for child in self.children for meta in child.metas()]

    def __repr__(self) -> str:
        if self.kind is None or self.kind.name == "None":
            return "*" if self.kind is None else "None"
        parts = [repr(child) for child in self.children]
        if self.kind.labels is not None:
            parts = [f"{label.strip('.[]')}: {part}" for label, part in zip(self.labels(), parts, strict=True)]
        elif self.meta is not None:
            parts.append(f"static {self.meta!r}")
        return f"{self.kind.name}({', '.join(parts)})"


LEAF = Structure()


def _add(cls: type[T], kind: Kind[T, Meta]) -> None:
    _registered[cls] = cast("_AnyKind", kind)
    _kinds.clear()


def register(
    cls: type[T], flatten: Callable[[T], tuple[Iterable[object], Meta]], unflatten: Callable[[Meta, list[object]], T]
) -> None:
    """Make instances of `cls` trees.

    `flatten(x)` returns `(children, static)`, where `static` is hashable, and `unflatten(static, children)` undoes it.
    """
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)):
        raise TypeError("tree.register: pass a class and two functions, flatten and unflatten")
    if cls in _registered:
        raise ValueError(f"tree.register: {cls.__name__} is registered already")
    _add(cls, Kind(cls.__name__, flatten, unflatten))


def is_registered(x: object) -> bool:
    return type(x) in _registered


def _attribute_labels(names: Sequence[str]) -> list[str]:
    return [f".{name}" for name in names]


def _dataclass_kind(cls: type) -> _AnyKind:
    static = [field.name for field in dataclasses.fields(cls) if field.metadata.get("static")]
    traced = [field.name for field in dataclasses.fields(cls) if field.name not in static]

    def join(meta: tuple[object, ...], children: list[object]) -> object:
        instance: object = object.__new__(cls)  # __init__ might check or convert the leaves
        for name, value in zip(static + traced, [*meta, *children], strict=True):
            object.__setattr__(instance, name, value)
        return instance

    def split(instance: object) -> tuple[list[object], tuple[object, ...]]:
        return [getattr(instance, name) for name in traced], tuple(getattr(instance, name) for name in static)

    return cast("_AnyKind", Kind(cls.__name__, split, join, lambda _: _attribute_labels(traced)))


def _kind_of(cls: type) -> _AnyKind | None:
    if cls in _registered:
        return _registered[cls]
    if isinstance(own := getattr(cls, "_tree_kind", None), Kind):
        return own
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        labels = _attribute_labels(cls._fields)
        kind: Kind[tuple[object, ...], None]
        kind = Kind(cls.__name__, lambda x: (x, None), lambda _, xs: tuple.__new__(cls, xs), lambda _: labels)
        return cast("_AnyKind", kind)
    return _dataclass_kind(cls) if dataclasses.is_dataclass(cls) else None


class _Kinds(dict[type, _AnyKind | None]):
    """The kind of each class met so far. None is a leaf."""

    def __missing__(self, cls: type) -> _AnyKind | None:
        return self.setdefault(cls, _kind_of(cls))


_kinds = _Kinds()


def kind_of(x: object) -> _AnyKind | None:
    return _kinds[type(x)]


def _sorted(keys: Iterable[Hashable]) -> Sequence[Hashable]:
    """Keys in an order that does not depend on the dict's, so that leaves of equal dicts pair up."""
    try:
        return sorted(cast("Iterable[str]", keys))
    except TypeError:
        return sorted(keys, key=lambda key: (type(key).__name__, repr(key)))


def _add_mapping(cls: type[dict[Hashable, object]]) -> None:
    def split(mapping: dict[Hashable, object]) -> tuple[list[object], tuple[tuple[Hashable, ...], Hashable]]:
        return [mapping[key] for key in _sorted(mapping)], (tuple(mapping), getattr(mapping, "default_factory", None))

    def join(meta: tuple[tuple[Hashable, ...], Hashable], children: list[object]) -> dict[Hashable, object]:
        keys, factory = meta
        mapping = cls.fromkeys(keys, cast("object", None))
        mapping.update(zip(_sorted(keys), children, strict=True))
        if isinstance(mapping, defaultdict) and callable(factory):
            mapping.default_factory = factory
        return mapping

    def labels(meta: tuple[tuple[Hashable, ...], Hashable]) -> list[str]:
        return [f"[{key!r}]" for key in _sorted(meta[0])]

    _add(cls, Kind(cls.__name__, split, join, labels, lambda meta: frozenset(meta[0])))


_add(list, Kind("list", lambda x: (x, None), lambda _, children: children))
_add(tuple, Kind("tuple", lambda x: (x, None), lambda _, children: tuple(children)))
_add(type(None), Kind("None", lambda _: ((), None), lambda *_: None))
_add_mapping(dict)
_add_mapping(OrderedDict)
_add_mapping(defaultdict)


def _too_deep() -> ValueError:
    return ValueError(f"a tree is nested more than {DEEPEST} deep, or contains itself; use a list for a long chain")


def _gather(tree: object, leaves: list[object], is_leaf: Callable[[object], bool] | None, depth: int = 0) -> Structure:
    kind = _kinds[type(tree)]
    if kind is None or (is_leaf is not None and is_leaf(tree)):
        leaves.append(tree)
        return LEAF
    if depth > DEEPEST + _AROUND:
        raise _too_deep()
    children, meta = kind.split(tree)
    return Structure(kind, meta, tuple([_gather(child, leaves, is_leaf, depth + 1) for child in children]))


def flatten(tree: object, is_leaf: Callable[[object], bool] | None = None) -> tuple[list[Tree], Structure]:
    """The leaves of `tree`, those of a dict in the order of its sorted keys, and its structure."""
    leaves: list[object] = []
    if is_leaf is not None:
        require_callable(is_leaf, "tree", "is_leaf")
    return leaves, _gather(tree, leaves, is_leaf)


def fingerprint(tree: object, leaves: list[object], depth: int = 0) -> Hashable:
    """Append the leaves to `leaves`, and return a cache key for all else, down to the order of a dict."""
    kind = _kinds[type(tree)]
    if kind is None:
        leaves.append(tree)
        return None
    if depth > DEEPEST + _AROUND:
        raise _too_deep()
    children, meta = kind.split(tree)
    key = [kind, meta if meta is None else exact(meta)]
    for child in children:
        if _kinds[type(child)] is None:  # most are leaves, and this saves a call for each
            leaves.append(child)
            key.append(None)
        else:
            key.append(fingerprint(child, leaves, depth + 1))
    return tuple(key)


def build(structure: Structure, leaves: Iterator[object]) -> object:
    kind, meta, children = structure
    return next(leaves) if kind is None else kind.join(meta, [build(child, leaves) for child in children])


def unflatten(structure: Structure, leaves: Iterable[object]) -> Tree:
    """The tree of `structure` with these leaves."""
    if not isinstance(structure, Structure):
        raise TypeError(f"tree.unflatten: the first argument must come from tree.flatten, not be {structure!r}")
    given = listed(leaves, "tree.unflatten", "leaves")
    if len(given) != (count := _count(structure)):
        raise ValueError(f"tree.unflatten: {structure} has {count} leaves, but {len(given)} were given")
    return build(structure, iter(given))


def _count(structure: Structure) -> int:
    return 1 if structure.kind is None else sum(map(_count, structure.children))


def subtrees(structure: Structure, tree: object, complaint: str, path: str = "") -> list[object]:
    """The parts of `tree` that stand where `structure` has its leaves. `complaint` opens the error if they differ."""
    if structure.kind is None:
        return [tree]
    kind = _kinds[type(tree)]
    if kind is structure.kind:
        parts, meta = kind.split(tree)
        children = list(parts)
        if len(children) == len(structure.children) and kind.identity(meta) == kind.identity(structure.meta):
            rows = zip(structure.children, children, structure.labels(), strict=True)
            return [part for inner, child, label in rows for part in subtrees(inner, child, complaint, path + label)]
    found = repr(flatten(tree)[1])
    found = "the same leaves with other classes or settings" if found == repr(structure) else found
    raise ValueError(f"{complaint}{path and ' at '}{path}: expected {structure}, got {found}")


def flatten_like(structure: Structure, tree: object, complaint: str) -> list[object]:
    """The leaves of `tree`, which must have `structure`."""
    leaves, found = flatten(tree)
    if found != structure:
        subtrees(structure, tree, complaint)  # names the place, unless `tree` only goes deeper
        raise ValueError(f"{complaint}: expected {structure}, got {found}")
    return leaves


def spread(prefix: object, tree: object, complaint: str) -> list[object]:
    """For each leaf of `tree`, the leaf of `prefix` at or above its place. None is a leaf of `prefix`."""
    settings, structure = flatten(prefix, lambda node: node is None)
    parts = subtrees(structure, tree, complaint)
    return [setting for setting, part in zip(settings, parts, strict=True) for _ in flatten(part)[0]]
