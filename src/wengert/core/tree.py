"""Trees: nested lists, tuples, dicts, named tuples, dataclasses and registered classes, with None as the empty tree."""

from __future__ import annotations

import dataclasses
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

from wengert.utils.arguments import as_list, require_callable
from wengert.utils.attributes import attributes_of, set_attributes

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
        return value if type(value) is _Extra else (type(value), *map(exact, value))
    if isinstance(value, frozenset):
        return frozenset(map(exact, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return value, *[exact(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    is_number = hasattr(type(value), "imag") and not hasattr(value, "__len__")
    return type(value), repr(value) if is_number else value


class Kind(Generic[T, Meta]):
    """How one class of container comes apart and goes together again. Its meta is all but its children.

    `constants` flags the children by which nothing is differentiated. A class's `_tree_kind` serves its subclasses too.
    Trees pair up if their metas have the same `identity`. `extras` gives the part of a meta that may differ in a pair,
    though it tells structures apart. `for_call` adapts the meta of a trace's result to the inputs of a later call.
    """

    def __init__(
        self,
        name: str,
        split: Callable[[T], tuple[Iterable[object], Meta]],
        join: Callable[[Meta, list[object]], T],
        labels: Callable[[Meta], Sequence[str]] | None = None,
        identity: Callable[[Meta], Hashable] = lambda meta: meta,
        constants: Callable[[Meta], Sequence[bool]] | None = None,
        extras: Callable[[Meta], Hashable] | None = None,
        for_call: Callable[[Meta, Sequence[object]], Meta] | None = None,
    ) -> None:
        self.name, self.split, self.join, self.labels = name, split, join, labels
        self.identity, self.constants, self.extras = identity, constants, extras
        self.for_call = for_call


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
        kind, meta, children = self
        return kind and (kind, kind.identity(meta), kind.extras and kind.extras(meta), children)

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

    def varies_by_call(self) -> bool:
        return self.kind is not None and any([self.kind.for_call, *map(Structure.varies_by_call, self.children)])

    def for_call(self, inputs: Sequence[object]) -> Structure:
        """This structure, which is that of a trace's result, as it is after a call on the cells `inputs`."""
        kind, meta, children = self
        if kind is not None and kind.for_call is not None:
            return Structure(kind, kind.for_call(meta, inputs), children)
        return Structure(kind, meta, tuple(child.for_call(inputs) for child in children))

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


def _are_equal(a: object, b: object) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, dict) and isinstance(b, dict):
        return _are_equal(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    try:
        return exact(a) == exact(b)
    except ValueError:  # `==` is elementwise
        return False


class _Extra(NamedTuple):
    """An attribute that a dataclass does not declare and that holds no array. Its value need not be hashable."""

    name: str
    value: object

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Extra) and self.name == other.name and _are_equal(self.value, other.value)


class _Fields(NamedTuple):
    """The meta of a dataclass."""

    traced: tuple[str, ...]  # the names of the children: the fields, and then the other attributes that hold arrays
    static: tuple[tuple[str, object], ...]
    aliases: tuple[tuple[str, str], ...] = ()  # attributes that are the same object as a child, with the child's name
    extras: tuple[_Extra, ...] = ()


def _holds_arrays(value: object, within: tuple[int, ...]) -> bool | None:
    """Whether `value` is a tree with an array in it. None if it is no tree, because a part refers back to the whole."""
    if (kind := kind_of(value)) is None:
        return hasattr(type(value), "__array_namespace__") and cast("Tree", value).dtype.kind in "biufcV"
    if id(value) in within:
        return None
    parts = attributes_of(value).values() if is_plain_dataclass(kind) else kind.split(value)[0]
    found = False
    for part in parts:
        if (holds := _holds_arrays(part, (*within, id(value)))) is None:
            return None
        found |= holds
    return found


def _extras_of(meta: _Fields) -> Hashable:
    return meta.extras


def is_plain_dataclass(kind: _AnyKind) -> bool:
    """Whether the kind is that of a dataclass which is neither registered nor a module."""
    return kind.extras is _extras_of


def traced_fields(cls: type) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if not field.metadata.get("static")]


def _dataclass_kind(cls: type) -> _AnyKind:
    traced = traced_fields(cls)
    static = [field.name for field in dataclasses.fields(cls) if field.name not in traced]
    cached = [name for base in cls.__mro__ for name, x in vars(base).items() if isinstance(x, cached_property)]
    declared = {*static, *traced, *cached}

    def split(instance: object) -> tuple[Iterable[object], _Fields]:
        children = {name: getattr(instance, name) for name in traced if hasattr(instance, name)}
        settings = tuple([(name, getattr(instance, name)) for name in static if hasattr(instance, name)])
        aliases, extras = [], []
        for name, value in sorted(item for item in attributes_of(instance).items() if item[0] not in declared):
            if not _holds_arrays(value, (id(instance),)):
                extras.append(_Extra(name, value))
            elif original := next((key for key, child in children.items() if child is value), None):
                aliases.append((name, original))
            else:
                children[name] = value
        return children.values(), _Fields(tuple(children), settings, tuple(aliases), tuple(extras))

    def join(meta: _Fields, children: list[object]) -> object:
        instance: object = object.__new__(cls)  # __init__ might check or convert the leaves
        values = dict(zip(meta.traced, children, strict=True))
        if meta.extras or meta.aliases:
            set_attributes(instance, dict(meta.extras) | {name: values[original] for name, original in meta.aliases})
        for name, value in (*meta.static, *values.items()):
            object.__setattr__(instance, name, value)
        return instance

    labels = lambda meta: _attribute_labels(meta.traced)
    identity = lambda meta: (meta.traced, meta.static)
    return cast("_AnyKind", Kind(cls.__name__, split, join, labels, identity, extras=_extras_of))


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
    given = as_list(leaves, "tree.unflatten", "leaves")
    if len(given) != (wanted := count(structure)):
        raise ValueError(f"tree.unflatten: {structure} has {wanted} leaves, but {len(given)} were given")
    return build(structure, iter(given))


def pair_up(first: Structure, second: Structure) -> bool:
    """Whether the structures are equal but for their extras."""
    kind, meta, children = first
    if kind is not second.kind or len(children) != len(second.children):
        return False
    is_alike = kind is None or kind.identity(meta) == kind.identity(second.meta)
    return is_alike and all(map(pair_up, children, second.children))


def in_common(first: Structure, second: Structure) -> Structure:
    """`first`, without those extra attributes of its dataclasses that have another value in `second`."""
    kind, meta, children = first
    if kind is not second.kind or len(children) != len(second.children):
        return first
    if isinstance(meta, _Fields) and isinstance(second.meta, _Fields):
        meta = meta._replace(extras=tuple(extra for extra in meta.extras if extra in second.meta.extras))
    return Structure(kind, meta, tuple(map(in_common, children, second.children)))


def count(structure: Structure) -> int:
    return 1 if structure.kind is None else sum(map(count, structure.children))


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
