"""Walks over a module to find its tensors and submodules, and the name and the role of each tensor.

Each operation on a whole module, such as `parameters`, `state_dict`, `to` or flattening, starts with a walk.
The walk covers the module and its submodules at once. So if an encoder and a decoder share an embedding, the embedding
counts once, and is still shared in the result of `tree.map`.

Attributes, lists, dicts and dataclasses are walked first. Functions and helper objects are searched afterwards, so the
name of a weight does not change when a closure refers to that weight too. Such functions and objects are called
*holders*. The walk hands them to a `HolderGraph`, as the roots of its search.

A *leaf* is one of the module's tensors, or whatever `tree.map` has put in its place. A *path* is a tuple of steps such
as `(".body", "[0]", ".weight")`. The walk also records each module's *skeleton*, a description of its attributes with
the leaves left out, from which the module can be *rebuilt* with new leaves, as `tree.map` and `grad` do.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple, TypeAlias
from weakref import ProxyTypes

from wengert.core import tree
from wengert.interpreters.recording import GradTracer
from wengert.nn.machinery import origins
from wengert.nn.machinery.holder_search import AccessPath, HolderGraph, OwnedPath
from wengert.nn.machinery.origins import LeafOrigin
from wengert.nn.machinery.static_values import StaticValue
from wengert.nn.machinery.uninitialized import UninitializedParameters
from wengert.tensors.frames import thread_state
from wengert.tensors.restorable import state_key
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.transforms.jit.bindings import Guarded
from wengert.utils import holders
from wengert.utils.attributes import attributes_of
from wengert.utils.holder_adapters import ATOMIC_TYPES


class Role(enum.Enum):
    """What a tensor is to the module that holds it."""

    PARAMETER = enum.auto()  # trained and saved
    FROZEN = enum.auto()  # a parameter that does not require grad at present
    STATE = enum.auto()  # saved but never trained, such as a running mean
    CONSTANT = enum.auto()  # a plain tensor, neither trained nor saved


class LeafMarker:
    """Records that an attribute or item of a rebuilt module is a leaf, and what role that leaf has.

    After `tree.map(f, model)`, `model.weight` is whatever `f` returned: a plain tensor, a number or None. The value no
    longer shows that it is a parameter, so the marker does. Paths that share a leaf also share its marker.
    """

    def __init__(self, role: Role, origin: LeafOrigin = ()) -> None:
        self.role = role
        self.origin = origin  # the parameter that the leaf was derived from; see `origins.py`

    def __reduce__(self) -> tuple[object, ...]:
        return LeafMarker, (self.role,)  # a copy is independent of the parameter that the original came from


class ModuleBase(Guarded):
    """The attributes of `Module` that this package reads. It is a separate class so that imports go one way.

    The base class `Guarded` makes `jit` guard the attributes of an instance.
    """

    training = True
    name: str | None = None
    # Keyed by the path from this module to the leaf. Only a rebuilt module, or a module with frozen plain tensors
    # (not Variables), needs markers.
    _leaf_markers: dict[AccessPath, LeafMarker] | None = None
    # Set while the module is a layer that has not created its weights.
    _uninitialized: UninitializedParameters | None = None
    # A function in `model.body` may close over `model`. Rebuilding `model.body` alone then gives the new function a
    # shallow copy of `model`. This flag is set on that copy, so that a walk does not count it as a submodule of `body`.
    _is_copy_of_outer_model = False


# A skeleton is made of the five classes below, and of `StaticValue`, which wraps a value that contains no leaves.


class LeafRef(NamedTuple):
    """Stands for the leaf at this position of `Walk.leaves`."""

    position: int


class ModuleRef(NamedTuple):
    """Stands for the module at this position of `Walk.modules`."""

    position: int
    cls: type


@dataclass(frozen=True, slots=True)  # as a named tuple, it would equal the LeafRef with the same position
class HolderRef:
    """Stands for the function or helper object at this position among the roots of the `HolderGraph`."""

    position: int


class ObjectSkeleton(NamedTuple):
    """The attributes of a module or a dataclass."""

    cls: type
    names: tuple[str, ...]
    children: tuple[Skeleton, ...]


class ContainerSkeleton(NamedTuple):
    """A list, tuple, dict or other registered container."""

    kind: tree.Kind[object, Hashable]  # splits this type of container into its items, and joins them again
    meta: Hashable  # the other data that joining needs, such as a dict's keys
    labels: tuple[str, ...]  # the path step to each child
    children: tuple[Skeleton, ...]


Skeleton: TypeAlias = LeafRef | ModuleRef | HolderRef | ObjectSkeleton | ContainerSkeleton | StaticValue


class Walk:
    """The leaves and submodules of a module. Each is listed once, under the first path that leads to it.

    Attributes:
        leaves: The tensors, or whatever `tree.map` has put in their place.
        paths, roles: One entry for each leaf.
        origins: For each leaf, the parameter that it is or was derived from, as a gradient is from its weight.
        derived_leaf_origins: The origins of those leaves that are not parameters themselves, such as gradients.
        direct_leaf_count: The number of leaves that were found without searching holders. These leaves come first.
        modules: The root and its submodules, each with its path.
        skeletons: The skeleton of each module, by the module's position.
        leaf_locations: For every path to a leaf: the innermost module on it, the rest of the path, the leaf's index.
        aliases: Each further path to a leaf or module that was already found, paired with the first path.
        holder_graph: The functions and helper objects.
        refs: The `LeafRef` of each leaf and the `ModuleRef` of each module, by id.
    """

    def __init__(self, root: ModuleBase, search_holders: bool = True) -> None:
        self.leaves: list[object] = []
        self.paths: list[AccessPath] = []
        self.roles: list[Role] = []
        self.origins: list[LeafOrigin] = []
        self.derived_leaf_origins: list[LeafOrigin] = []
        self.modules: list[tuple[AccessPath, ModuleBase]] = []
        self.skeletons: dict[int, ObjectSkeleton] = {}
        self.leaf_locations: list[tuple[ModuleBase, AccessPath, int]] = []
        self.aliases: list[tuple[AccessPath, AccessPath]] = []
        self.holder_graph = HolderGraph(root)
        self.refs: dict[Hashable, LeafRef | ModuleRef] = {}
        self._add_module(root, ())
        self.direct_leaf_count = len(self.leaves)
        if search_holders:
            self.holder_graph.search(self)

    def require_built(self) -> Walk:
        """Raise if any layer has not created its weights yet, and otherwise return this walk."""
        for path, module in self.modules:
            if module._uninitialized is not None:
                raise tree.UnbuiltError(
                    f"{describe_module(module, path)} has not seen an input, so it has no weights yet; call the model "
                    "or model.build(example) first, or give the layer its input_size"
                )
        return self

    def unbuilt_layers(self) -> Iterator[tuple[AccessPath, ModuleBase, UninitializedParameters]]:
        """Yield `(path, layer, uninitialized parameters)` for each layer that has not created its weights yet."""
        for path, module in self.modules:
            if module._uninitialized is not None:
                yield path, module, module._uninitialized

    def tensors(self, *roles: Role) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that have one of `roles`, with names such as "body.0.weight"."""
        for path, leaf, role in zip(self.paths, self.leaves, self.roles, strict=True):
            if role in roles and isinstance(leaf, Tensor):
                yield state_key(path), leaf

    # In the methods below, `owner` is the innermost module on `path`, and `depth` is the length of the owner's path.

    def _add_module(self, module: ModuleBase, path: AccessPath) -> LeafRef | ModuleRef:
        ref = self.refs.get(id(module))
        if ref is not None:
            first_path, _ = self.modules[ref.position]
            self.aliases.append((path, first_path))
            return ref
        ref = self.refs[id(module)] = ModuleRef(len(self.modules), type(module))
        self.modules.append((path, module))
        attributes = module_attributes(module)
        for name in ("training", "name", "_leaf_markers"):  # modules that differ in these have the same skeleton
            attributes.pop(name, None)
        class_attributes = _class_attribute_names(ref.cls)
        children = []
        for name, x in attributes.items():
            visit = self._add_holder if name in class_attributes else self._visit
            children.append(visit(x, (*path, f".{name}"), module, len(path)))
        self.skeletons[ref.position] = ObjectSkeleton(ref.cls, tuple(attributes), tuple(children))
        return ref

    def _add_leaf(
        self, x: object, path: AccessPath, marker: LeafMarker | None, owner: ModuleBase, depth: int
    ) -> LeafRef | ModuleRef:
        # `tree.map` may return the same object, such as 0 or None, for different leaves. Their markers keep them apart.
        key = (id(marker), id(x)) if marker is not None and not isinstance(x, Variable) else id(x)
        ref = self.refs.get(key)
        if ref is not None:
            self.aliases.append((path, self.paths[ref.position]))
        else:
            ref = self.refs[key] = LeafRef(len(self.leaves))
            self.leaves.append(x)
            self.paths.append(path)
            self.roles.append(_role_of(x, marker))
            origin = () if marker is None else marker.origin
            # A marked tensor that is neither a Variable nor an autograd leaf was computed from a parameter, as a
            # gradient is, and keeps the marker's origin. Any other tensor is its own origin.
            if isinstance(x, Tensor) and (marker is None or isinstance(x, Variable) or thread_state.frame.is_leaf(x)):
                origin = origins.of_parameter(x, origin)
            else:
                self.derived_leaf_origins.append(origin)
            self.origins.append(origin)
        self.leaf_locations.append((owner, path[depth:], ref.position))
        return ref

    def _add_holder(self, x: object, path: AccessPath, owner: ModuleBase, depth: int) -> Skeleton:
        """Put `x` aside, to be searched after the walk."""
        return HolderRef(self.holder_graph.add_root(x, OwnedPath(path, owner, depth)))

    def _visit(self, x: object, path: AccessPath, owner: ModuleBase, depth: int) -> Skeleton:
        """Add whatever `x` is or contains, and return the skeleton of `x`."""
        marker = owner._leaf_markers.get(path[depth:]) if owner._leaf_markers else None
        if marker is None and type(x) in ATOMIC_TYPES:
            return StaticValue(x)
        if type(x) in ProxyTypes:  # `isinstance` would mistake a weak proxy for its referent
            return self._add_holder(x, path, owner, depth)
        if marker is not None or isinstance(x, Tensor):
            return self._add_leaf(x, path, marker, owner, depth)
        if isinstance(x, ModuleBase):
            return self._add_module(x, path)

        kind = tree.kind_of(x)
        if kind is None or (isinstance(x, dict) and _has_layers_in_keys(x)):
            if holders.adapter_for(x) is None:  # the search never looks inside `x`, which is a class, say
                return StaticValue(x)
            wrapped = inspect.unwrap(x) if callable(x) and hasattr(x, "__wrapped__") else None
            if isinstance(wrapped, ModuleBase):
                self._add_module(wrapped, path)  # so that `wg.remat(layer)` does not change the names of the weights
            return self._add_holder(x, path, owner, depth)
        # A shared dict or dataclass may hold other models too, so only the holder search can tell what belongs here.
        if (isinstance(x, dict) or tree.is_plain_dataclass(kind)) and _is_shared_with_peer(owner, x):
            return self._add_holder(x, path, owner, depth)
        if tree.is_plain_dataclass(kind):
            return self._visit_dataclass(x, path, owner, depth)

        contents, meta = kind.split(x)
        items = list(contents)
        # A container of plain values holds no leaves, unless `tree.map` has turned the owner's leaves into numbers.
        if not owner._leaf_markers and ATOMIC_TYPES.issuperset(map(type, items)):
            return StaticValue(x)
        labels = tuple(kind.labels(meta) if kind.labels else [f"[{n}]" for n in range(len(items))])
        children = [self._visit(item, (*path, label), owner, depth) for label, item in zip(labels, items, strict=True)]
        if all(type(child) is StaticValue for child in children):
            return StaticValue(x)
        return ContainerSkeleton(kind, meta, labels, tuple(children))

    def _visit_dataclass(self, x: object, path: AccessPath, owner: ModuleBase, depth: int) -> Skeleton:
        """Walk the fields of a dataclass. Its other attributes are searched later, like those of any helper object."""
        fields = {name: getattr(x, name) for name in tree.child_fields(type(x)) if hasattr(x, name)}
        other_attributes = {name: value for name, value in attributes_of(x).items() if name not in fields}
        children = [self._visit(value, (*path, f".{name}"), owner, depth) for name, value in fields.items()]
        for name, value in other_attributes.items():
            visit = self._visit if type(value) in ATOMIC_TYPES else self._add_holder
            children.append(visit(value, (*path, f".{name}"), owner, depth))
        if all(type(child) is StaticValue for child in children):
            return StaticValue(x)
        return ObjectSkeleton(type(x), (*fields, *other_attributes), tuple(children))

    # The `ModuleCollector` protocol, through which the search of functions and helper objects reports to the walk.

    def is_module(self, x: object) -> bool:
        return issubclass(type(x), ModuleBase)  # `isinstance` would accept a weak proxy of a module too

    def is_known(self, x: object) -> bool:
        return id(x) in self.refs

    def is_weight(self, x: object, location: OwnedPath) -> bool:
        if issubclass(type(x), Variable) or location.is_marked_as_leaf():
            return True
        # A plain tensor is a weight if it is an autograd leaf that requires grad. `is_leaf` is called last, because it
        # makes the tensor an input of the running trace.
        if not (issubclass(type(x), Tensor) and isinstance(x, Tensor) and type(x._value) is GradTracer):
            return False
        return not x._value.node.parents and thread_state.frame.is_leaf(x)

    def direct_contents(self, module: object) -> tuple[list[object], list[object]]:
        assert isinstance(module, ModuleBase)
        walk = Walk(module, search_holders=False)
        return [x for _, x in walk.modules], list(walk.holder_graph.roots.parts.values())

    def encloses(self, module: object, *candidates: object) -> bool:
        assert isinstance(module, ModuleBase)
        if module._is_copy_of_outer_model:
            return True
        content_ids = set(map(id, chain(*self.direct_contents(module))))
        return any(id(x) in content_ids for x in candidates)

    def collect(self, x: object, location: OwnedPath) -> int | None:
        path, owner, depth = location
        assert isinstance(owner, ModuleBase)
        if isinstance(x, ModuleBase):
            self._add_module(x, path)
            return None
        marker = (owner._leaf_markers or {}).get(location.from_owner)
        return self._add_leaf(x, path, marker, owner, depth).position


@lru_cache(maxsize=1024)
def _class_attribute_names(cls: type) -> tuple[str, ...]:
    """Return the names of the class attributes that hold layers or Variables, which all instances share."""

    def is_layer_or_variable(x: object) -> bool:
        return isinstance(x, ModuleBase | Variable)

    def holds_layer_or_variable(x: object) -> bool:
        leaves, _ = tree.flatten(x, is_layer_or_variable)
        return any(map(is_layer_or_variable, leaves))

    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    return tuple(name for name, x in members.items() if not name.startswith("__") and holds_layer_or_variable(x))


def module_attributes(module: ModuleBase) -> dict[str, object]:
    """Return a new dict of the module's attributes, followed by the layers and Variables that its class holds."""
    cls: type = type(module)
    attributes = attributes_of(module)
    for name in _class_attribute_names(cls):
        attributes.setdefault(name, getattr(module, name))
    return attributes


class _LayerDetector(Walk):
    """Searches any object, and collects nothing: it only notes whether the object holds a layer or a weight."""

    def __init__(self, x: object) -> None:
        self.has_found_any = False
        owner = ModuleBase()
        graph = HolderGraph(owner)
        graph.add_root(x, OwnedPath((), owner, 0))
        graph.search(self)

    def is_known(self, x: object) -> bool:
        self.has_found_any = True  # the search asks this only about layers and weights
        return True

    def collect(self, x: object, location: OwnedPath) -> None:
        self.has_found_any = True


def _has_layers_in_keys(mapping: dict[object, object]) -> bool:
    """Return whether a key of `mapping` holds a layer or a weight. Flattening a dict looks only at its values."""
    return not ATOMIC_TYPES.issuperset(map(type, mapping)) and _LayerDetector(tuple(mapping)).has_found_any


def _is_shared_with_peer(module: ModuleBase, x: object) -> bool:
    """Return whether the dict or dataclass `x` holds a module of the same class as `module` that refers back to `x`."""
    values = (x if isinstance(x, dict) else attributes_of(x)).values()
    peers = (value for value in values if type(value) is type(module))
    return any(attribute is x for peer in peers for attribute in attributes_of(peer).values())


def _role_of(x: object, marker: LeafMarker | None) -> Role:
    # A Variable knows whether it is frozen, which may have changed since its marker was made.
    if marker is not None and not (isinstance(x, Variable) and marker.role in (Role.PARAMETER, Role.FROZEN)):
        return marker.role
    assert isinstance(x, Tensor)
    if thread_state.frame.is_leaf(x):
        return Role.PARAMETER
    if not isinstance(x, Variable):
        return Role.CONSTANT
    return Role.STATE if x._is_state else Role.FROZEN


def describe_module(module: ModuleBase, path: AccessPath = ()) -> str:
    """Return the module's name for error messages, such as "Dense 'head' at layers.2"."""
    description = type(module).__name__
    if module.name:
        description += f" {module.name!r}"
    if path:
        description += f" at {state_key(path)}"
    return description
