"""Searches the functions and helper objects in a module's attributes for layers and Variables.

    layer = nn.Dense(10)
    model = nn.Sequential(lambda x: layer(x) ** 2)

`layer` is in no attribute of `model`, but users expect it to be trained and saved with the model. So the search looks
inside every *holder*: an object that is not a tree but refers to other objects, such as a closure, a `partial`, a set
or an instance of any class. The objects that a holder refers to are its *parts*, each under a *key*: a name or a
position. Each type of holder has an *adapter*, an object that lists the parts.

The hard part is to know when to stop, since a module may also refer to its trainer, or to a callback that knows another
model. The search therefore follows only the attributes that the code reads, and tracks the `Ownership` of each path.
A *context* is an object, such as a trainer, that holds modules which refer back to it. Those modules are its *members*.

A *leaf* is one of the module's tensors, or whatever `tree.map` has put in its place. Since that may be any value, a
module that `tree.map` returns keeps *markers*, which record the paths of its leaves.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import NamedTuple, Protocol

from wengert.nn.machinery.attribute_reads import (
    AttributeNames,
    is_used_by_forward,
    reads_at_path,
    reads_of_variable,
    with_indirect_reads,
)
from wengert.nn.machinery.context_objects import (
    ContextMembers,
    ModuleInspector,
    context_members,
    is_used_only_for_settings,
)
from wengert.tensors.restorable import state_key
from wengert.tensors.tensor import Tensor
from wengert.utils import holders
from wengert.utils.holder_adapters import ATOMIC_TYPES, HolderAdapter, HolderKey
from wengert.utils.variable_uses import variable_uses

AccessPath = tuple[str, ...]  # `model.body[0].weight` has the path (".body", "[0]", ".weight")


class OwnerModule(Protocol):
    """What the search needs of a module: the paths at which it is known to have leaves."""

    @property
    def _leaf_markers(self) -> Collection[AccessPath] | None: ...


class OwnedPath(NamedTuple):
    """A path from the root module, with the innermost module on that path, which is called the owner."""

    path: AccessPath
    owner: OwnerModule
    owner_depth: int  # the number of steps of `path` that lead to the owner

    @property
    def from_owner(self) -> AccessPath:
        """The remainder of the path, starting at the owner."""
        return self.path[self.owner_depth :]

    def child(self, label: str) -> OwnedPath:
        return OwnedPath((*self.path, label), self.owner, self.owner_depth)

    def is_marked_as_leaf(self) -> bool:
        """Return whether the owner has a `LeafMarker` here, so that the value is a leaf whatever its type."""
        return self.from_owner in (self.owner._leaf_markers or ())


@dataclass
class HolderRecord:
    """What the search has found out about one holder."""

    value: object
    adapter: HolderAdapter[object]  # lists the parts of this type of holder, and copies it
    location: OwnedPath  # the first path by which the search reached the holder
    parts: dict[HolderKey, object] = field(default_factory=dict)  # the parts that the search has looked at
    labels: dict[HolderKey, str] = field(default_factory=dict)  # the path step to each part that may lead to a leaf
    leaf_indices: dict[HolderKey, int] = field(default_factory=dict)  # for the parts that are leaves of the module


class Ownership(enum.Enum):
    """Whether the module owns the layers and Variables at the end of a path of references. One OWNED path is enough."""

    OWNED = enum.auto()
    EXTERNAL = enum.auto()
    AMBIGUOUS = enum.auto()  # raises an error that asks the user to decide


class SearchStep(NamedTuple):
    """An object that is waiting to be visited, with what the search has learned on the way to it."""

    value: object
    location: OwnedPath
    parent: HolderRecord
    key: HolderKey  # the key of `value` among the parts of `parent`
    read_attributes: AttributeNames = None  # the attributes of `value` that the parent's code reads; None means all
    function: object = None  # the outermost function on the path, if there is any
    unnamed_holder: HolderRecord | None = None  # a holder on the path whose parts have no names, such as a set
    ownership: Ownership = Ownership.OWNED
    # The ids of the other members of each context on the path, such as models that share a trainer with this module.
    # The search does not collect them.
    sibling_ids: frozenset[int] = frozenset()


class ModuleCollector(ModuleInspector, Protocol):
    """Receives the layers and weights that the search finds. `layout.Walk` implements this protocol."""

    def is_known(self, x: object) -> bool:
        """Return whether `x` has already been collected."""

    def is_weight(self, x: object, location: OwnedPath) -> bool:
        """Return whether `x` counts as a leaf when it is found inside a holder."""

    def encloses(self, module: object, *candidates: object) -> bool:
        """Return whether any of the `candidates` is `module`, a submodule of it, or a holder in their attributes."""

    def collect(self, x: object, location: OwnedPath) -> int | None:
        """Add a module and return None, or add a leaf and return its index."""


class HolderGraph:
    """The holders that can be reached from a module's attributes.

    Attributes:
        roots: An artificial holder, whose items are the attribute values at which the search starts.
        records: The holders that the search has entered, by id.
    """

    def __init__(self, root_module: OwnerModule) -> None:
        self.roots = HolderRecord(None, holders.INSTANCE_ADAPTER, OwnedPath((), root_module, 0))
        self.records: dict[int, HolderRecord] = {}
        self._root_locations: list[OwnedPath] = []
        self._contexts: dict[int, ContextMembers | None] = {}
        # The ownership is part of the key, because several paths with different ownership may reach one holder.
        self._visited_parts: set[tuple[int, HolderKey, Ownership]] = set()

    def add_root(self, x: object, location: OwnedPath) -> int:
        """Add an object at which the search starts, and return its index among the roots."""
        index = len(self._root_locations)
        self.roots.parts[index] = x
        self._root_locations.append(location)
        return index

    def search(self, collector: ModuleCollector) -> None:
        """Give the module's layers and weights to `collector`, which may add more roots while the search runs."""
        deferred: list[SearchStep] = []
        for index, location in enumerate(self._root_locations):
            stack = [SearchStep(self.roots.parts[index], location, self.roots, index)]
            while stack:
                for step in reversed(list(self._visit(stack.pop(), collector))):
                    can_collect = step.unnamed_holder is None and step.ownership is Ownership.OWNED
                    (stack if can_collect else deferred).append(step)
        # A deferred step may not add a layer or weight, and can only refer to one that is already collected. If it
        # reaches a new layer or weight, an EXTERNAL step skips it, and any other step raises.
        while deferred:
            deferred += self._visit(deferred.pop(), collector)

    def _visit(self, step: SearchStep, collector: ModuleCollector) -> Iterable[SearchStep]:
        """Collect the step's value if it is a layer or weight of the module. Return the steps that follow from it."""
        x, location = step.value, step.location
        is_module = collector.is_module(x)
        if not (is_module or collector.is_weight(x, location)):
            return () if issubclass(type(x), Tensor) else self._enter(step, collector)

        if not collector.is_known(x) and not location.is_marked_as_leaf():
            if is_module and step.function is not None and collector.encloses(x, location.owner, step.function):
                # A function in a submodule closes over the whole model. Only the attributes that the function reads of
                # the model belong to the submodule. If those reads cannot be determined, no attribute does.
                are_reads_known = with_indirect_reads(x, step.read_attributes) is not None
                reads = step.read_attributes if are_reads_known else frozenset()
                return self._enter(_external_unless_used(step)._replace(read_attributes=reads), collector)
            if step.ownership is Ownership.EXTERNAL or id(x) in step.sibling_ids or _is_backup_copy(x, location):
                return ()
            if step.ownership is Ownership.AMBIGUOUS:
                raise TypeError(
                    f"{state_key(location.path)} lies in an object that holds the module too, so it may be a part of "
                    "the module or not; to train and save it with the module, keep it in an attribute of the module as "
                    "well, or else refer to that object through weakref.proxy"
                )

        if step.unnamed_holder is None:
            leaf_index = collector.collect(x, location)
            if leaf_index is not None:
                step.parent.leaf_indices[step.key] = leaf_index
        elif not collector.is_known(x):
            raise TypeError(
                f"{state_key(step.unnamed_holder.location.path)} is a {type(step.unnamed_holder.value).__name__}, in "
                "which a layer or Variable has no name to be saved under; keep it in an attribute, a list or a dict too"
            )
        return ()

    def _enter(self, step: SearchStep, collector: ModuleCollector) -> Iterator[SearchStep]:
        """Record the holder that is the step's value, and yield a step for each part that is worth visiting."""
        x, location = step.value, step.location
        owner, path = location.owner, location.from_owner
        # After `tree.map`, a leaf may be a plain number. Then even a list of numbers has to be entered.
        has_marked_leaves = any(_is_proper_prefix(path, marked) for marked in owner._leaf_markers or ())
        adapter = holders.adapter_for(x)
        if adapter is None or (not has_marked_leaves and holders.is_plain_data(x)):
            return
        if id(x) not in self._contexts:
            self._contexts[id(x)] = None if collector.is_module(x) else context_members(x, collector)
        context = self._contexts[id(x)]
        record = self.records.setdefault(id(x), HolderRecord(x, adapter, location))
        parts = adapter.parts(x)
        if issubclass(type(x), Iterator):  # code that produces a stream of data does not belong to the model
            parts = {key: part for key, part in parts.items() if adapter.has_stable_keys or not callable(part)}

        # None stands for all attributes. Of the visited attributes, only `attributes_to_own` may add layers.
        attributes_to_visit = with_indirect_reads(x, step.read_attributes)
        attributes_to_own: AttributeNames = None
        if context is not None:
            if step.function is None:
                attributes_to_visit, attributes_to_own = reads_at_path(owner, path, x)
            step = _step_into_context(context, step)
        elif len(path) == 1 and is_used_only_for_settings(x, owner, path[0], collector):
            step = step._replace(ownership=Ownership.EXTERNAL)
        function = x if step.function is None and callable(x) and context is None else step.function
        unnamed_holder = step.unnamed_holder or (None if adapter.has_stable_keys else record)

        for key, part in parts.items():
            ownership = _external_unless_used(step).ownership if _is_global_of(x, key) else step.ownership
            if not _is_among(key, attributes_to_own):
                ownership = Ownership.EXTERNAL
            if (id(x), key, ownership) in self._visited_parts or not _is_among(key, attributes_to_visit):
                continue
            self._visited_parts.add((id(x), key, ownership))
            record.parts[key] = part
            if type(part) in ATOMIC_TYPES and not has_marked_leaves:
                continue
            record.labels[key] = adapter.label(key, parts)
            if adapter.owns_parts:
                yield SearchStep(
                    value=part,
                    location=record.location.child(record.labels[key]),
                    parent=record,
                    key=key,
                    read_attributes=reads_of_variable(x, key),
                    function=function,
                    unnamed_holder=unnamed_holder,
                    ownership=ownership,
                    sibling_ids=step.sibling_ids,
                )

    def holders_leading_to(self, is_target: Callable[[object], bool]) -> list[HolderRecord]:
        """Return the holders that lead to a leaf or to an object that `is_target` accepts, in order of discovery."""
        parents: defaultdict[int, list[HolderRecord]] = defaultdict(list)
        pending: list[HolderRecord] = []
        for record in self.records.values():
            parts = [record.parts[key] for key in record.labels]
            if record.leaf_indices or any(map(is_target, parts)):
                pending.append(record)
            for part in parts:
                parents[id(part)].append(record)
        leading_ids = set[int]()
        while pending:
            holder_id = id(pending.pop().value)
            if holder_id not in leading_ids:
                leading_ids.add(holder_id)
                pending += parents[holder_id]
        return [record for holder_id, record in self.records.items() if holder_id in leading_ids]


def _is_proper_prefix(prefix: AccessPath, path: AccessPath) -> bool:
    return len(path) > len(prefix) and path[: len(prefix)] == prefix


def _is_among(key: HolderKey, attributes: AttributeNames) -> bool:
    """Return whether the part at `key` is one of `attributes`. An item always counts, since it has no name to match."""
    return attributes is None or isinstance(key, int) or key in attributes


def _is_global_of(x: object, key: HolderKey) -> bool:
    return type(x) is FunctionType and key in variable_uses(x.__code__).loaded_globals


def _is_backup_copy(x: object, location: OwnedPath) -> bool:
    """Return whether `x` looks like a copy of the owner, as in `model.callback.best = copy.deepcopy(model)`.

    Such a copy has the owner's class and a `callback` of the same class, and `forward` does not use `callback`.
    """
    owner, path = location.owner, location.from_owner
    if type(x) is not type(owner) or not path or is_used_by_forward(owner, path[0]):
        return False
    attribute = path[0].removeprefix(".")
    return type(getattr(x, attribute, None)) is type(getattr(owner, attribute))


def _external_unless_used(step: SearchStep) -> SearchStep:
    """Mark the step as external, unless its path starts at an attribute that the owner's `forward` uses.

    This is the rule for objects that other code can reach too: globals, contexts and enclosing models.
    """
    path = step.location.from_owner
    if not path or is_used_by_forward(step.location.owner, path[0]):
        return step
    return step._replace(ownership=Ownership.EXTERNAL)


def _step_into_context(context: ContextMembers, step: SearchStep) -> SearchStep:
    """Return the step with the ownership that applies inside a context, such as a trainer."""
    step = _external_unless_used(step)
    # If the owner is not among the context's members or their submodules, the context is an ordinary container, such
    # as a namespace of a model's blocks.
    if step.ownership is Ownership.EXTERNAL or type(step.location.owner) not in context.classes:
        return step
    step = step._replace(sibling_ids=step.sibling_ids | context.ids)
    if step.function is not None:  # the function's code says which layers it uses
        return step
    # If the context has only this one member, it could be either the module's helper or the module's trainer.
    may_be_helper = len(context.ids) == 1 and not issubclass(type(step.value), Collection)
    return step._replace(ownership=Ownership.AMBIGUOUS if may_be_helper else Ownership.EXTERNAL)
