"""Trees, which JAX calls pytrees: nested lists, tuples, dicts, named tuples, dataclasses and registered classes.

Flattening a tree gives its leaves and its `Structure`, from which the tree can be rebuilt. Each class of container has
a `Kind`, which splits an instance into its children and its metadata (`meta`). The metadata is everything else that is
needed to rebuild the instance, such as the keys of a dict. None is a container without children, and an object whose
class has no kind is a leaf. `wengert.tree` is the public interface.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

from wengert.core.exact_comparison import exact
from wengert.core.tree_containers import DataclassMeta, DataclassRules, dict_labels, join_dict, split_dict
from wengert.utils.arguments import as_list, require_callable
from wengert.utils.attributes import attributes_of

# The return type of a function whose result's structure depends on its arguments in a way that types cannot express.
Tree: TypeAlias = Any

T = TypeVar("T")
MetaT = TypeVar("MetaT", bound=Hashable)
MAX_DEPTH = 200  # the maximum nesting depth of a tree, which keeps us well below Python's recursion limit
_WRAPPER_DEPTH = 4  # an allowance for the containers that we put around a user's tree, such as a tuple of arguments


class Kind(Generic[T, MetaT]):
    """The rules for flattening and rebuilding one class of container.

    A class gets its kind from `register`, or from a class attribute `_tree_kind`, which its subclasses inherit.

    Attributes:
        name: The name under which the container appears in a printed structure.
        split: Returns the children and the metadata of an instance.
        join: Rebuilds an instance from its metadata and children.
        labels: Returns each child's part of a path, such as `.weight` or `['key']`. By default children are numbered.
        identity: Returns the part of the metadata that must be equal for two trees to match leaf by leaf.
        constants: Returns, for each child, whether differentiation treats the child as a constant.
        extras: Returns the part of the metadata that makes two structures unequal, but does not keep their trees from
            matching leaf by leaf, as in `tree.map`.
        for_call: Takes the metadata of a result that `jit` traced, and the inputs of a later call, and returns the
            metadata for the result of that call. A module of gradients uses this to refer to the later call's model.
    """

    def __init__(
        self,
        name: str,
        split: Callable[[T], tuple[Iterable[object], MetaT]],
        join: Callable[[MetaT, list[object]], T],
        labels: Callable[[MetaT], Sequence[str]] | None = None,
        identity: Callable[[MetaT], Hashable] = lambda meta: meta,
        constants: Callable[[MetaT], Sequence[bool]] | None = None,
        extras: Callable[[MetaT], Hashable] | None = None,
        for_call: Callable[[MetaT, Sequence[object]], MetaT] | None = None,
    ) -> None:
        self.name = name
        self.split = split
        self.join = join
        self.labels = labels
        self.identity = identity
        self.constants = constants
        self.extras = extras
        self.for_call = for_call


class UnbuiltError(RuntimeError):
    """Raised on flattening a tree whose leaves do not exist yet, such as a layer that builds on its first call."""


_AnyKind = Kind[object, Hashable]
_registered: dict[type, _AnyKind] = {}


class Structure(NamedTuple):
    """A tree without its leaves, which JAX calls a treedef. A leaf is a structure whose `kind` is None.

    Dicts that have the same keys in a different order have equal structures.
    """

    kind: _AnyKind | None = None
    meta: Hashable = None
    children: tuple[Structure, ...] = ()

    def _identity(self) -> Hashable:
        """Return the key by which structures are compared and hashed."""
        kind, meta, children = self
        return kind and (kind, kind.identity(meta), kind.extras and kind.extras(meta), children)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity())

    def labels(self) -> Sequence[str]:
        """Return each child's part of a path, such as `[0]` or `.weight`."""
        if self.kind is not None and self.kind.labels is not None:
            return self.kind.labels(self.meta)
        return [f"[{index}]" for index in range(len(self.children))]

    def paths(self) -> list[str]:
        """Return the path to each leaf, written as in Python: `[0].weight`."""
        return list(map("".join, self.path_labels()))

    def path_labels(self) -> list[tuple[str, ...]]:
        """Return the path to each leaf as a tuple of labels: `("[0]", ".weight")`."""
        if self.kind is None:
            return [()]
        pairs = zip(self.labels(), self.children, strict=True)
        return [(label, *steps) for label, child in pairs for steps in child.path_labels()]

    def constants(self) -> list[bool]:
        """Return, for each leaf, whether differentiation treats the leaf as a constant."""
        if self.kind is None:
            return [False]
        child_flags = self.kind.constants(self.meta) if self.kind.constants else [False] * len(self.children)
        pairs = zip(child_flags, self.children, strict=True)
        return [child_flag or leaf_flag for child_flag, child in pairs for leaf_flag in child.constants()]

    def varies_by_call(self) -> bool:
        """Return whether any container in this structure has metadata that `for_call` adapts."""
        return self.kind is not None and any([self.kind.for_call, *map(Structure.varies_by_call, self.children)])

    def for_call(self, inputs: Sequence[object]) -> Structure:
        """Adapt this structure, which is that of a traced result, to a later call with the cells `inputs`."""
        kind, meta, children = self
        if kind is not None and kind.for_call is not None:
            return Structure(kind, kind.for_call(meta, inputs), children)
        return Structure(kind, meta, tuple(child.for_call(inputs) for child in children))

    def all_metadata(self) -> list[Hashable]:
        """Return the metadata of every container in the structure that has any, parents first."""
        metas = [] if self.meta is None else [self.meta]
        return metas + [meta for child in self.children for meta in child.all_metadata()]

    def __repr__(self) -> str:
        if self.kind is None:
            return "*"
        if self.kind.name == "None":
            return "None"
        parts = [repr(child) for child in self.children]
        if self.kind.labels is not None:
            parts = [f"{label.strip('.[]')}: {part}" for label, part in zip(self.labels(), parts, strict=True)]
        elif self.meta is not None:
            parts.append(f"static {self.meta!r}")
        return f"{self.kind.name}({', '.join(parts)})"


LEAF = Structure()


def _register_kind(cls: type[T], kind: Kind[T, MetaT]) -> None:
    _registered[cls] = cast("_AnyKind", kind)
    # The other classes keep their kinds, which the structures in a running transform compare by identity.
    _kinds.pop(cls, None)


def register(
    cls: type[T], flatten: Callable[[T], tuple[Iterable[object], MetaT]], unflatten: Callable[[MetaT, list[object]], T]
) -> None:
    """Register `cls` as a container, so that transforms and tree functions look inside its instances.

    Dataclasses, named tuples and modules need no registration. Subclasses of `cls` are not registered with it.

    Args:
        cls: The class to register.
        flatten: A function that takes an instance and returns `(children, static)`. `static` is any other data that
            is needed to rebuild the instance, and must be hashable.
        unflatten: A function that takes `static` and a list of children, and returns an instance.

    >>> class Interval:
    ...     def __init__(self, low, high):
    ...         self.low, self.high = low, high
    >>> wg.tree.register(Interval, lambda x: ((x.low, x.high), None), lambda _, children: Interval(*children))
    >>> wg.tree.map(lambda bound: 2 * bound, Interval(1, 3)).high
    6
    """
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)):
        raise TypeError("tree.register: pass a class and two functions, flatten and unflatten")
    if cls in _registered:
        raise ValueError(f"tree.register: {cls.__name__} is registered already")
    _register_kind(cls, Kind(cls.__name__, flatten, unflatten))


def is_registered(x: object) -> bool:
    return type(x) in _registered


def _attribute_labels(names: Sequence[str]) -> list[str]:
    return [f".{name}" for name in names]


def _holds_arrays(value: object, ancestor_ids: tuple[int, ...]) -> bool | None:
    """Return whether `value` is a tree that contains an array, or None if it is not a tree because it has a cycle.

    `ancestor_ids` has the ids of the containers that enclose `value`.
    """
    kind = kind_of(value)
    if kind is None:  # Only numeric arrays count. "V" is the dtype kind of bfloat16.
        return hasattr(type(value), "__array_namespace__") and cast("Tree", value).dtype.kind in "biufcV"
    if id(value) in ancestor_ids:
        return None
    children = attributes_of(value).values() if is_plain_dataclass(kind) else kind.split(value)[0]
    has_array = False
    for child in children:
        child_has_array = _holds_arrays(child, (*ancestor_ids, id(value)))
        if child_has_array is None:
            return None
        has_array |= child_has_array
    return has_array


def _extras_of(meta: DataclassMeta) -> Hashable:
    return meta.extras


def is_plain_dataclass(kind: _AnyKind) -> bool:
    """Return whether `kind` belongs to a dataclass that is neither registered nor a module."""
    return kind.extras is _extras_of


def child_fields(cls: type) -> list[str]:
    """Return the names of the fields of a dataclass that are children, which are those not marked as static."""
    return [field.name for field in dataclasses.fields(cls) if not field.metadata.get("static")]


def _dataclass_kind(cls: type) -> _AnyKind:
    rules = DataclassRules(cls, child_fields(cls), _holds_arrays)
    labels = lambda meta: _attribute_labels(meta.child_names)
    identity = lambda meta: (meta.child_names, meta.static)
    return cast("_AnyKind", Kind(cls.__name__, rules.split, rules.join, labels, identity, extras=_extras_of))


def _named_tuple_kind(cls: type[tuple[object, ...]], fields: Sequence[str]) -> _AnyKind:
    labels = _attribute_labels(fields)
    kind: Kind[tuple[object, ...], None] = Kind(
        cls.__name__,
        split=lambda instance: (instance, None),
        join=lambda _, children: tuple.__new__(cls, children),
        labels=lambda _: labels,
    )
    return cast("_AnyKind", kind)


def _kind_of_class(cls: type) -> _AnyKind | None:
    """Look up or create the kind for `cls`. Return None if its instances are leaves."""
    if cls in _registered:
        return _registered[cls]
    declared_kind = getattr(cls, "_tree_kind", None)
    if isinstance(declared_kind, Kind):
        return declared_kind
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _named_tuple_kind(cls, cls._fields)
    return _dataclass_kind(cls) if dataclasses.is_dataclass(cls) else None


class _KindCache(dict[type, _AnyKind | None]):
    """The kind of each class that has been seen, or None for a class whose instances are leaves."""

    def __missing__(self, cls: type) -> _AnyKind | None:
        return self.setdefault(cls, _kind_of_class(cls))


_kinds = _KindCache()


def kind_of(x: object) -> _AnyKind | None:
    """Return the kind of the container `x`, or None if `x` is a leaf."""
    return _kinds[type(x)]


def _register_mapping(cls: type[dict[Hashable, object]]) -> None:
    """Register a class of dict. Two instances match if they have the same keys, in any order."""
    key_set = lambda meta: frozenset(meta[0])
    _register_kind(cls, Kind(cls.__name__, split_dict, partial(join_dict, cls), dict_labels, identity=key_set))


_register_kind(list, Kind("list", lambda x: (x, None), lambda _, children: children))
_register_kind(tuple, Kind("tuple", lambda x: (x, None), lambda _, children: tuple(children)))
_register_kind(type(None), Kind("None", lambda _: ((), None), lambda *_: None))
_register_mapping(dict)
_register_mapping(OrderedDict)
_register_mapping(defaultdict)


def _too_deep_error() -> ValueError:
    return ValueError(f"a tree is nested more than {MAX_DEPTH} deep, or contains itself; use a list for a long chain")


def _flatten_into(
    tree: object, leaves: list[object], is_leaf: Callable[[object], bool] | None, depth: int = 0
) -> Structure:
    """Append the leaves of `tree` to `leaves`, and return its structure."""
    kind = _kinds[type(tree)]
    if kind is None or (is_leaf is not None and is_leaf(tree)):
        leaves.append(tree)
        return LEAF
    if depth > MAX_DEPTH + _WRAPPER_DEPTH:
        raise _too_deep_error()
    children, meta = kind.split(tree)
    return Structure(kind, meta, tuple([_flatten_into(child, leaves, is_leaf, depth + 1) for child in children]))


def flatten(tree: object, is_leaf: Callable[[object], bool] | None = None) -> tuple[list[Tree], Structure]:
    """Return the leaves of `tree` as a list, and its structure. `unflatten` is the inverse.

    The values of a dict come in the order of its sorted keys. If `is_leaf` is given, any subtree for which it returns
    True counts as one leaf.

    >>> wg.tree.flatten({"b": (2, 3), "a": 1})
    ([1, 2, 3], dict('a': *, 'b': tuple(*, *)))
    """
    leaves: list[object] = []
    if is_leaf is not None:
        require_callable(is_leaf, "tree", "is_leaf")
    return leaves, _flatten_into(tree, leaves, is_leaf)


def fingerprint(tree: object, leaves: list[object], depth: int = 0) -> Hashable:
    """Append the leaves of `tree` to `leaves`, and return a cache key for everything else in the tree.

    The key is stricter than a `Structure`: it also depends on the order of a dict, and compares metadata with `exact`.
    """
    kind = _kinds[type(tree)]
    if kind is None:
        leaves.append(tree)
        return None
    if depth > MAX_DEPTH + _WRAPPER_DEPTH:
        raise _too_deep_error()
    children, meta = kind.split(tree)
    key = [kind, meta if meta is None else exact(meta)]
    for child in children:
        if _kinds[type(child)] is None:  # most children are leaves, and this saves a call for each
            leaves.append(child)
            key.append(None)
        else:
            key.append(fingerprint(child, leaves, depth + 1))
    return tuple(key)


def build(structure: Structure, leaves: Iterator[object]) -> object:
    """Rebuild a tree from its structure, taking leaves from an iterator. Unlike `unflatten`, this checks nothing."""
    kind, meta, children = structure
    return next(leaves) if kind is None else kind.join(meta, [build(child, leaves) for child in children])


def unflatten(structure: Structure, leaves: Iterable[object]) -> Tree:
    """Build a tree from a structure, which `flatten` or `structure` returns, and a value for each of its leaves.

    >>> leaves, structure = wg.tree.flatten({"a": 1, "b": (2, 3)})
    >>> wg.tree.unflatten(structure, [10 * leaf for leaf in leaves])
    {'a': 10, 'b': (20, 30)}
    """
    if not isinstance(structure, Structure):
        raise TypeError(f"tree.unflatten: the first argument must be a structure from tree.flatten, not {structure!r}")
    leaves = as_list(leaves, "tree.unflatten", "leaves")
    expected_count = leaf_count(structure)
    if len(leaves) != expected_count:
        raise ValueError(f"tree.unflatten: {structure} has {expected_count} leaves, but {len(leaves)} were given")
    return build(structure, iter(leaves))


def equal_ignoring_extras(first: Structure, second: Structure) -> bool:
    """Return whether two structures are equal, apart from the metadata that `Kind.extras` returns."""
    kind, meta, children = first
    if kind is not second.kind or len(children) != len(second.children):
        return False
    is_same_node = kind is None or kind.identity(meta) == kind.identity(second.meta)
    return is_same_node and all(map(equal_ignoring_extras, children, second.children))


def with_common_extras(first: Structure, second: Structure) -> Structure:
    """Return `first` without the extra dataclass attributes that are missing or different in `second`."""
    kind, meta, children = first
    if kind is not second.kind or len(children) != len(second.children):
        return first
    if isinstance(meta, DataclassMeta) and isinstance(second.meta, DataclassMeta):
        meta = meta._replace(extras=tuple(extra for extra in meta.extras if extra in second.meta.extras))
    return Structure(kind, meta, tuple(map(with_common_extras, children, second.children)))


def leaf_count(structure: Structure) -> int:
    """Return the number of leaves in `structure`."""
    return 1 if structure.kind is None else sum(map(leaf_count, structure.children))


def flatten_up_to(structure: Structure, tree: object, error_prefix: str, path: str = "") -> list[object]:
    """Flatten `tree` only as deep as `structure` goes: return the subtree wherever `structure` has a leaf.

    If `tree` does not match that far, raise a `ValueError` that starts with `error_prefix` and names the position.
    """
    if structure.kind is None:
        return [tree]
    kind = _kinds[type(tree)]
    if kind is structure.kind:
        parts, meta = kind.split(tree)
        children = list(parts)
        if len(children) == len(structure.children) and kind.identity(meta) == kind.identity(structure.meta):
            rows = zip(structure.children, children, structure.labels(), strict=True)
            return [
                part for inner, child, label in rows for part in flatten_up_to(inner, child, error_prefix, path + label)
            ]
    actual = repr(flatten(tree)[1])
    if actual == repr(structure):
        actual = "the same leaves with other classes or settings"
    location = f" at {path}" if path else ""
    raise ValueError(f"{error_prefix}{location}: expected {structure}, got {actual}")


def flatten_like(structure: Structure, tree: object, error_prefix: str) -> list[object]:
    """Return the leaves of `tree`, or raise a `ValueError` with `error_prefix` if it does not have `structure`."""
    leaves, actual = flatten(tree)
    if actual != structure:
        # This raises an error that names the position, unless `tree` only has containers where leaves should be.
        flatten_up_to(structure, tree, error_prefix)
        raise ValueError(f"{error_prefix}: expected {structure}, got {actual}")
    return leaves


def broadcast_prefix(prefix: object, tree: object, error_prefix: str) -> list[object]:
    """Broadcast the tree `prefix` to `tree`, as `vmap` does with `in_axes`. Return one item for each leaf of `tree`.

    Each leaf of `prefix` applies to the whole subtree of `tree` at its position. In `prefix`, None counts as a leaf.
    """
    prefix_leaves, structure = flatten(prefix, lambda node: node is None)
    pairs = zip(prefix_leaves, flatten_up_to(structure, tree, error_prefix), strict=True)
    return [prefix_leaf for prefix_leaf, subtree in pairs for _ in flatten(subtree)[0]]
