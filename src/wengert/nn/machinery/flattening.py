"""Flattens a module to its leaves, rebuilds a module from new leaves, and makes deep copies.

This is what lets `wg.grad(loss)(model)` return a module of gradients. Plain attributes and containers are rebuilt from
their *skeletons*, which describe them with the leaves left out (`layout.py`). Functions and helper objects need more
care:

    self.layer = nn.Dense(10)
    self.block = lambda x: self.layer(x) + x

In a rebuilt module, `block` must call the new layer, or the gradient would silently be zero. Such a function or helper
object is called a *holder*, and the objects that it refers to, such as its closure variables or attributes, are its
*parts*. An *adapter* lists the parts of one type of holder, and copies the holder with some parts replaced. Each holder
that leads to a layer or a weight is copied as a *template*, with placeholders for the parts on the way. Rebuilding
copies the template again, and fills in the new module's layers and weights.

The new leaves may be any values, such as gradients or numbers. So the rebuilt module keeps a *marker* (`LeafMarker`)
for each leaf, with two facts that the value does not show. The *role* says whether the leaf stands for a parameter,
state or a constant. The *origin* is the parameter that the leaf has replaced, by which an optimizer finds the weight
that a gradient belongs to (`origins.py`).

Flattening starts from a `Walk`, which lists the module's leaves, submodules, skeletons and holders. A `LeafRef` or a
`ModuleRef` is a position in the list of leaves or of modules, and a `HolderRecord` is the entry of one holder.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType, MappingProxyType
from typing import NamedTuple

from wengert.core import tree
from wengert.nn.machinery import origins
from wengert.nn.machinery.attribute_reads import assigned_by_forward
from wengert.nn.machinery.holder_search import AccessPath, HolderRecord
from wengert.nn.machinery.layout import (
    ContainerSkeleton,
    LeafMarker,
    LeafRef,
    ModuleBase,
    ModuleRef,
    ObjectSkeleton,
    Role,
    Skeleton,
    Walk,
    module_attributes,
)
from wengert.nn.machinery.origins import LeafOrigin
from wengert.nn.machinery.static_values import HolderPrototype, StaticValue
from wengert.tensors.frames import thread_state
from wengert.tensors.restorable import state_key
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.bindings import Guarded
from wengert.transforms.jit.compiled import Compiled
from wengert.utils import holders
from wengert.utils.attributes import set_attributes
from wengert.utils.holder_adapters import HolderAdapter, HolderKey

# `copy.deepcopy` either returns these unchanged, as it does functions, or raises.
_NOT_DEEP_COPYABLE = (Compiled, MappingProxyType, type(lru_cache(len)), weakref.ref, *weakref.ProxyTypes)

LeafMarkers = dict[AccessPath, LeafMarker]  # the markers of one module, by the path from that module to the leaf


@dataclass(frozen=True)
class PartPlaceholder:
    """Stands inside a template for the leaf, the module or the other template at `position`."""

    kind: type[LeafRef | ModuleRef | HolderTemplate]
    position: int

    def __call__(self, *args: object, **kwargs: object) -> None:
        """Do nothing. A placeholder must be callable, because `partial` and `jit` check the function they wrap."""


class HolderTemplate(NamedTuple):
    """A copy of a holder, with a placeholder for each part that leads to a leaf or a submodule."""

    prototype: HolderPrototype
    placeholders: tuple[tuple[HolderKey, PartPlaceholder], ...]
    owner_position: int  # the position in `Walk.modules` of the module in whose attributes the holder was found
    # For each part that is a leaf: its path from that module, and its position in `Walk.leaves`.
    leaf_paths: tuple[tuple[AccessPath, int], ...]


class ModuleStructure(NamedTuple):
    """A module and its submodules, without their leaves, training modes and names."""

    skeletons: tuple[ObjectSkeleton, ...]  # one for each module
    # For each function or helper object that a skeleton refers to by a `HolderRef`: the object's placeholder, or the
    # object itself, wrapped in a `StaticValue`, if it needs no copy.
    holder_roots: tuple[PartPlaceholder | StaticValue, ...]
    templates: tuple[HolderTemplate, ...]

    def for_pairing(self) -> ModuleStructure:
        """Return the structure that two modules must share for `tree.map` to combine them.

        The result leaves out the plain values that `forward` assigns, such as a count of calls. A model and its
        gradient may well differ in those values.
        """
        return self._replace(skeletons=tuple(map(_without_assigned_values, self.skeletons)))


def _without_assigned_values(skeleton: ObjectSkeleton) -> ObjectSkeleton:
    assigned = assigned_by_forward(skeleton.cls)
    if not assigned:
        return skeleton
    pairs = zip(skeleton.names, skeleton.children, strict=True)
    kept = {name: child for name, child in pairs if name not in assigned or type(child) is not StaticValue}
    return ObjectSkeleton(skeleton.cls, tuple(kept), tuple(kept.values()))


class ModuleSignature(NamedTuple):
    """Everything about a module, other than its leaves, that a compiled trace depends on."""

    structure: ModuleStructure
    paths: tuple[AccessPath, ...]
    roles: tuple[Role, ...]
    settings: tuple[tuple[type[ModuleBase], bool, str | None], ...]  # of each module: its class, `training` and `name`


class LeafOrigins:
    """The origins of a module's leaves. `jit` puts no guards on them, so no trace keeps the parameters alive."""

    def __init__(self, of_all_leaves: Sequence[LeafOrigin], of_derived_leaves: Sequence[LeafOrigin]) -> None:
        self.of_all_leaves = of_all_leaves
        self.of_derived_leaves = of_derived_leaves  # the leaves that are not parameters themselves, such as gradients


class ModuleDef(Guarded):
    """All that is needed, besides the leaves, to rebuild a module. JAX calls this a tree's auxiliary data.

    The base class `Guarded` makes `jit` guard the attributes of an instance.

    A `ModuleDef` is part of the cache key of a jitted call. It is not a named tuple, because `jit` would go through a
    tuple's items on every call, to tell apart values such as 1 and 1.0. An ordinary class is just compared with `==`.
    """

    def __init__(self, signature: ModuleSignature, leaf_origins: LeafOrigins) -> None:
        self.signature = signature
        self.leaf_origins = leaf_origins

    def __hash__(self) -> int:
        return hash(self.signature.paths)

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, ModuleDef) and self.signature == other.signature):
            return False
        # Origins are ignored, so that models of the same structure share a trace. The exception is gradients that an
        # optimizer has paired with its parameters inside a trace, because that trace updates those very parameters.
        own_parameters = origins.specialized_parameters(self.leaf_origins.of_derived_leaves)
        return own_parameters == origins.specialized_parameters(other.leaf_origins.of_derived_leaves)

    def for_call(self, inputs: Sequence[object]) -> ModuleDef:
        """Return the definition for the result of one call of a jitted function, given that call's `inputs`.

        `self` describes the module that the function returned when it was traced. If that module was the gradient of
        the argument, then the origins in each later result must be the parameters of that call's argument.
        """
        translated = [origins.for_call(origin, inputs) for origin in self.leaf_origins.of_all_leaves]
        return ModuleDef(self.signature, LeafOrigins(translated, ()))


class _HolderCopyPlan:
    """Says which holders a new module needs its own copies of, and which parts to replace in each copy."""

    def __init__(self, walk: Walk) -> None:
        # Leaves and modules are replaced, and so is each holder from which a leaf or a module can be reached.
        by_id = {id(x): PartPlaceholder(LeafRef, n) for n, x in enumerate(walk.leaves) if isinstance(x, Tensor)}
        by_id |= {id(module): PartPlaceholder(ModuleRef, n) for n, (_, module) in enumerate(walk.modules)}
        self.records = walk.holder_graph.holders_leading_to(lambda x: id(x) in by_id)
        by_id |= {id(record.value): PartPlaceholder(HolderTemplate, n) for n, record in enumerate(self.records)}
        self._placeholders_by_id = by_id
        for record in self.records:
            if not record.adapter.can_copy(record.value, self.placeholders(record)):
                raise TypeError(
                    f"{state_key(record.location.path)} is a {type(record.value).__name__} that holds a part of the "
                    "module and cannot be copied, so a new module would go on using the old part; reach that part "
                    "through an attribute of the module instead"
                )

    def placeholders(self, record: HolderRecord) -> dict[HolderKey, PartPlaceholder]:
        """Return a placeholder for each part of the holder that must be replaced."""
        by_id = self._placeholders_by_id
        placeholders = {key: by_id[id(part)] for key, part in record.parts.items() if id(part) in by_id}
        return placeholders | {key: PartPlaceholder(LeafRef, index) for key, index in record.leaf_indices.items()}


def _start_copy(holder: object, keys: Collection[HolderKey]) -> tuple[HolderAdapter[object], object]:
    """Return the adapter that reads and copies this type of holder, and a copy that lacks the new parts at `keys`.

    The copy is None for an immutable holder, which can be made only once its parts exist.
    """
    adapter = holders.adapter_for(holder)
    assert adapter is not None
    duplicate = adapter.start_copy(holder, keys)
    if issubclass(type(duplicate), ModuleBase):
        # A module is a holder in one case only: a function in one of its submodules closes over the whole module.
        vars(duplicate)["_is_copy_of_outer_model"] = True
    return adapter, duplicate


def _copy_holder(
    holder: object, keys: Collection[HolderKey], new_part: Callable[[HolderKey], object], memo: dict[int, object]
) -> object:
    """Return a copy of `holder` that has `new_part(key)` at each of `keys`. New parts may refer back to the copy."""
    if id(holder) in memo:
        return memo[id(holder)]
    adapter, duplicate = _start_copy(holder, keys)
    if duplicate is not None:
        memo[id(holder)] = duplicate
    new_parts = {key: new_part(key) for key in keys}
    # In a cycle, `new_part` has already copied an immutable holder. Keep that copy, so that there is only one.
    return memo.setdefault(id(holder), adapter.finish(holder, duplicate, new_parts))


def _structure_of(walk: Walk) -> ModuleStructure:
    skeletons = tuple(walk.skeletons[n] for n in range(len(walk.modules)))
    roots = walk.holder_graph.roots
    if not roots.parts:
        return ModuleStructure(skeletons, (), ())
    plan = _HolderCopyPlan(walk)
    templates = []
    for record in plan.records:
        placeholders = plan.placeholders(record)
        duplicate = _copy_holder(record.value, placeholders, placeholders.__getitem__, {})
        path = record.location.from_owner
        template = HolderTemplate(
            prototype=HolderPrototype(duplicate, record.adapter, record.parts),
            placeholders=tuple(placeholders.items()),
            owner_position=walk.refs[id(record.location.owner)].position,
            leaf_paths=tuple(((*path, record.labels[key]), index) for key, index in record.leaf_indices.items()),
        )
        templates.append(template)
    root_placeholders = plan.placeholders(roots)
    holder_roots = tuple(root_placeholders.get(key) or StaticValue(x) for key, x in roots.parts.items())
    return ModuleStructure(skeletons, holder_roots, tuple(templates))


def _flatten(root: ModuleBase) -> tuple[list[object], ModuleDef]:
    walk = Walk(root).require_built()
    settings = tuple((type(module), module.training, module.name) for _, module in walk.modules)
    origins.attach_to_tensors(thread_state.frame, walk.leaves, walk.origins)
    signature = ModuleSignature(_structure_of(walk), tuple(walk.paths), tuple(walk.roles), settings)
    return walk.leaves, ModuleDef(signature, LeafOrigins(walk.origins, walk.derived_leaf_origins))


class _ModuleRebuilder:
    """Makes one module from a definition and new leaves.

    It is a class because mutually recursive closures would form a reference cycle that kept the leaves alive.
    """

    def __init__(self, definition: ModuleDef, leaves: Sequence[object]) -> None:
        self.structure, _, roles, self.settings = definition.signature
        self.leaves = leaves
        leaf_origins = origins.for_new_module(thread_state.frame, leaves, definition.leaf_origins.of_all_leaves)
        self.marker_of_leaf = list(map(LeafMarker, roles, leaf_origins))
        self.modules = [object.__new__(cls) for cls, *_ in self.settings]
        self.markers_of_module: list[LeafMarkers] = [{} for _ in self.modules]
        self.copied_holders: dict[int, object] = {}

    def rebuild(self) -> ModuleBase:
        rows = list(zip(self.modules, self.structure.skeletons, self.settings, self.markers_of_module, strict=True))
        # Submodules come first, because a wrapper such as `jit(layer)` inspects its layer when it is copied.
        for module, skeleton, (_, training, name), markers in reversed(rows):
            vars(module).update(training=training, name=name, _leaf_markers=markers)
            self._fill_attributes(module, skeleton, (), markers)
        return self.modules[0]

    def _fill_attributes(self, x: object, skeleton: ObjectSkeleton, path: AccessPath, markers: LeafMarkers) -> object:
        pairs = zip(skeleton.names, skeleton.children, strict=True)
        set_attributes(x, {name: self._value_of(child, (*path, f".{name}"), markers) for name, child in pairs})
        return x

    def _value_of(self, skeleton: Skeleton, path: AccessPath, markers: LeafMarkers) -> object:
        """Return the value that `skeleton` describes, and add a marker to `markers` for each leaf in it."""
        match skeleton:
            case StaticValue():
                return skeleton.value
            case LeafRef():
                markers[path] = self.marker_of_leaf[skeleton.position]
                return self.leaves[skeleton.position]
            case ModuleRef():
                return self.modules[skeleton.position]
            case ContainerSkeleton():
                pairs = zip(skeleton.labels, skeleton.children, strict=True)
                items = [self._value_of(child, (*path, label), markers) for label, child in pairs]
                return skeleton.kind.join(skeleton.meta, items)
            case ObjectSkeleton():
                return self._fill_attributes(object.__new__(skeleton.cls), skeleton, path, markers)
        root = self.structure.holder_roots[skeleton.position]  # only a HolderRef is left
        if isinstance(root, StaticValue):
            return root.value
        if root.kind is LeafRef:
            markers[path] = self.marker_of_leaf[root.position]
        return self._replacement_for(root)

    def _replacement_for(self, placeholder: PartPlaceholder) -> object:
        if placeholder.kind is LeafRef:
            return self.leaves[placeholder.position]
        if placeholder.kind is ModuleRef:
            return self.modules[placeholder.position]
        template = self.structure.templates[placeholder.position]
        for path, index in template.leaf_paths:
            self.markers_of_module[template.owner_position][path] = self.marker_of_leaf[index]
        placeholders = dict(template.placeholders)
        holder = template.prototype.holder.value
        return _copy_holder(
            holder, placeholders, lambda key: self._replacement_for(placeholders[key]), self.copied_holders
        )


MODULE_TREE_KIND: tree.Kind[ModuleBase, ModuleDef] = tree.Kind(
    "Module",
    _flatten,
    lambda definition, leaves: _ModuleRebuilder(definition, leaves).rebuild(),
    labels=lambda definition: list(map("".join, definition.signature.paths)),
    # `tree.map` can combine two modules if their `identity` is equal. Their tree structures are equal only if `extras`
    # is equal too. Unlike `identity`, `extras` includes the plain values that `forward` assigns.
    identity=lambda definition: definition.signature.structure.for_pairing(),
    extras=lambda definition: definition.signature.structure,
    # Only trainable parameters are differentiated.
    constants=lambda definition: [role is not Role.PARAMETER for role in definition.signature.roles],
    for_call=ModuleDef.for_call,
)


def deep_copy(root: ModuleBase, memo: dict[int, object]) -> object:
    """Return a deep copy of a module, in which functions refer to the copied layers.

    `copy.deepcopy` never copies a function. So the functions that hold parts of the module are copied here and entered
    in `memo`, where `copy.deepcopy` finds the copies.
    """
    walk = Walk(root).require_built()
    plan = _HolderCopyPlan(walk)
    records_by_id = {id(record.value): record for record in plan.records}
    modules = [module for _, module in walk.modules if id(module) not in memo]
    memo.update((id(module), object.__new__(type(module))) for module in modules)

    def copy_of(x: object) -> object:
        record = records_by_id.get(id(x))
        if record is None:
            return copy.deepcopy(x, memo)
        return _copy_holder(x, plan.placeholders(record), lambda key: copy_of(record.parts[key]), memo)

    # The copies of functions are created first and get their parts last, because functions and modules may refer to
    # each other.
    functions = [x for x in plan.records if isinstance(x.value, FunctionType) and id(x.value) not in memo]
    for record in functions:
        _, memo[id(record.value)] = _start_copy(record.value, plan.placeholders(record))
    # Copying these holders now puts them in `memo`, before `copy.deepcopy` can meet them in an attribute.
    for record in plan.records:
        if issubclass(type(record.value), _NOT_DEEP_COPYABLE):
            copy_of(record.value)
    for module in modules:
        set_attributes(memo[id(module)], copy.deepcopy(module_attributes(module), memo))
    for record in functions:
        new_parts = {key: copy_of(record.parts[key]) for key in plan.placeholders(record)}
        record.adapter.finish(record.value, memo[id(record.value)], new_parts)
    return memo[id(root)]
