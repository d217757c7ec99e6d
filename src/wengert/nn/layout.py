"""All that a module holds: its tensors, the modules inside it, and how they are laid out.

A module is walked as a whole, with those inside it, so that what they share stays shared and counts once. Attributes
and trees come first, so a weight's name does not depend on the functions and helper objects that hold it too.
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
from wengert.nn import origins
from wengert.nn.holdings import AttributePath, Holdings, Path
from wengert.nn.origins import Origin
from wengert.nn.statics import Static
from wengert.tensors.frames import thread_state
from wengert.tensors.restorable import dotted
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.transforms.jit.bindings import Watched
from wengert.utils import holders
from wengert.utils.attributes import attributes_of
from wengert.utils.forms import ATOMS


class Role(enum.Enum):
    PARAMETER = enum.auto()
    FROZEN = enum.auto()
    STATE = enum.auto()
    CONSTANT = enum.auto()  # a plain tensor, which is not saved


class Slot:
    """Marks a place in a rebuilt module as a leaf, whatever it holds now. Places that share a leaf share its slot."""

    def __init__(self, role: Role, origin: Origin = ()) -> None:
        self.role, self.origin = role, origin

    def __reduce__(self) -> tuple[object, ...]:
        return Slot, (self.role,)


class Composite(Watched):
    """The part of a module that the layout knows."""

    training = True
    name: str | None = None
    _slots: dict[Path, Slot] | None = None
    _is_enclosing = False  # a partial copy of a model, for the functions in a copy of one of its parts

    def _is_built(self) -> bool:
        return True


class Leaf(NamedTuple):
    position: int


class Inner(NamedTuple):
    """One of the walk's modules."""

    position: int
    cls: type


@dataclass(frozen=True, slots=True)
class Held:
    """One of the objects that are searched for layers."""

    position: int


class Node(NamedTuple):
    """The attributes of a module, or of a dataclass in it."""

    cls: type
    names: tuple[str, ...]
    parts: tuple[Skeleton, ...]


class Container(NamedTuple):
    kind: tree.Kind[object, Hashable]
    meta: Hashable
    labels: tuple[str, ...]
    parts: tuple[Skeleton, ...]


Skeleton: TypeAlias = Leaf | Inner | Held | Node | Container | Static


class Walk:
    """All that a module holds, each thing once, under the first path that leads to it."""

    def __init__(self, root: Composite, searches: bool = True) -> None:
        self.leaves: list[object] = []
        self.paths: list[Path] = []
        self.roles: list[Role] = []
        self.origins: list[Origin] = []
        self.inherited: list[Origin] = []  # those of the leaves that are no parameters themselves
        self.modules: list[tuple[Path, Composite]] = []
        self.nodes: dict[int, Node] = {}  # by the position of the module
        self.places: list[tuple[Composite, Path, int]] = []  # every one that holds a leaf, with the leaf's position
        self.repeats: list[tuple[Path, Path]] = []  # each further path to a leaf or a module, with the first one
        self.holdings = Holdings(root)
        self.seen: dict[Hashable, Leaf | Inner] = {}
        self._module(root, ())
        self.direct = len(self.leaves)  # the count of those that are found without the search
        if searches:
            self.holdings.search(self)

    def built(self) -> Walk:
        for path, module in self.modules:
            if not module._is_built():
                raise tree.UnbuiltError(
                    f"{title(module, path)} has not seen an input, so it has no weights yet; call the model or "
                    "model.build(example) first, or give the layer its input_size"
                )
        return self

    def tensors(self, *roles: Role) -> Iterator[tuple[str, Tensor]]:
        for path, leaf, role in zip(self.paths, self.leaves, self.roles, strict=True):
            if role in roles and isinstance(leaf, Tensor):
                yield dotted(path), leaf

    def _module(self, module: Composite, path: Path) -> Leaf | Inner:
        if (known := self.seen.get(id(module))) is not None:
            self.repeats.append((path, self.modules[known.position][0]))
            return known
        inner = self.seen[id(module)] = Inner(len(self.modules), type(module))
        self.modules.append((path, module))
        items, shared = contents(module), _class_attributes(inner.cls)
        for name in ("training", "name", "_slots"):
            items.pop(name, None)
        if not module._is_built():
            items.pop("_weight_init", None)  # it may read another layer's weights, which are no part of this one
        parts = [
            (self._held if name in shared else self._visit)(x, (*path, f".{name}"), module, len(path))
            for name, x in items.items()
        ]
        self.nodes[inner.position] = Node(inner.cls, tuple(items), tuple(parts))
        return inner

    def _leaf(self, x: object, path: Path, slot: Slot | None, owner: Composite, depth: int) -> Leaf | Inner:
        key = (id(slot), id(x)) if slot is not None and not isinstance(x, Variable) else id(x)
        if key in self.seen:
            self.repeats.append((path, self.paths[self.seen[key].position]))
        else:
            self.seen[key] = Leaf(len(self.leaves))
            self.leaves.append(x)
            self.paths.append(path)
            self.roles.append(_role(x, slot))
            origin = () if slot is None else slot.origin
            if isinstance(x, Tensor) and (slot is None or isinstance(x, Variable) or thread_state.frame.is_leaf(x)):
                origin = origins.own(x, origin)
            else:
                self.inherited.append(origin)
            self.origins.append(origin)
        self.places.append((owner, path[depth:], self.seen[key].position))
        return self.seen[key]

    def _held(self, x: object, path: Path, owner: Composite, depth: int) -> Skeleton:
        return Held(self.holdings.add(x, AttributePath(path, owner, depth)))

    def _visit(self, x: object, path: Path, owner: Composite, depth: int) -> Skeleton:
        slot = owner._slots.get(path[depth:]) if owner._slots else None
        if slot is None and type(x) in ATOMS:
            return Static(x)
        if type(x) in ProxyTypes:  # which `isinstance` takes for what they refer to
            return self._held(x, path, owner, depth)
        if slot is not None or isinstance(x, Tensor):
            return self._leaf(x, path, slot, owner, depth)
        if isinstance(x, Composite):
            return self._module(x, path)
        if (kind := tree.kind_of(x)) is None or (isinstance(x, dict) and _has_layers_as_keys(x)):
            if holders.form_of(x) is None:
                return Static(x)
            if callable(x) and hasattr(x, "__wrapped__") and isinstance(wrapped := inspect.unwrap(x), Composite):
                self._module(wrapped, path)  # `wg.remat(layer)` adds no step to the names of the weights
            return self._held(x, path, owner, depth)
        if (isinstance(x, dict) or tree.is_plain_dataclass(kind)) and _is_context_of(owner, x):
            return self._held(x, path, owner, depth)
        if tree.is_plain_dataclass(kind):
            return self._dataclass(x, path, owner, depth)
        found, meta = kind.split(x)
        children = list(found)
        if not owner._slots and ATOMS.issuperset(map(type, children)):
            return Static(x)
        labels = tuple(kind.labels(meta) if kind.labels else [f"[{n}]" for n in range(len(children))])
        parts = [
            self._visit(child, (*path, label), owner, depth) for label, child in zip(labels, children, strict=True)
        ]
        return Static(x) if all(type(part) is Static for part in parts) else Container(kind, meta, labels, tuple(parts))

    def _dataclass(self, x: object, path: Path, owner: Composite, depth: int) -> Skeleton:
        """Its other attributes are searched, as those of any helper object are."""
        fields = {name: getattr(x, name) for name in tree.traced_fields(type(x)) if hasattr(x, name)}
        rest = {name: value for name, value in attributes_of(x).items() if name not in fields}
        parts = [self._visit(value, (*path, f".{name}"), owner, depth) for name, value in fields.items()]
        for name, value in rest.items():
            visit = self._visit if type(value) in ATOMS else self._held
            parts.append(visit(value, (*path, f".{name}"), owner, depth))
        return (
            Static(x) if all(type(part) is Static for part in parts) else Node(type(x), (*fields, *rest), tuple(parts))
        )

    # What the search asks

    def is_module(self, x: object) -> bool:
        return issubclass(type(x), Composite)  # a weak proxy of a module only claims to be one

    def is_known(self, x: object) -> bool:
        return id(x) in self.seen

    def is_weight(self, x: object, place: AttributePath) -> bool:
        if issubclass(type(x), Variable) or place.within in (place.owner._slots or ()):
            return True
        if not (issubclass(type(x), Tensor) and isinstance(x, Tensor) and type(x._value) is GradTracer):
            return False
        return not x._value.node.parents and thread_state.frame.is_leaf(
            x
        )  # `is_leaf` would make any tensor a trace's input

    def opened(self, module: object) -> tuple[list[object], list[object]]:
        assert isinstance(module, Composite)
        walk = Walk(module, searches=False)
        return [x for _, x in walk.modules], list(walk.holdings.roots.parts.values())

    def encloses(self, module: object, *inner: object) -> bool:
        assert isinstance(module, Composite)
        return module._is_enclosing or not set(map(id, chain(*self.opened(module)))).isdisjoint(map(id, inner))

    def adopt(self, x: object, place: AttributePath) -> int | None:
        """Add a module, or add a leaf and return its position."""
        path, owner, depth = place
        assert isinstance(owner, Composite)
        if isinstance(x, Composite):
            self._module(x, path)
            return None
        return self._leaf(x, path, (owner._slots or {}).get(place.within), owner, depth).position


@lru_cache(maxsize=1024)
def _class_attributes(cls: type) -> tuple[str, ...]:
    """The names of the layers and Variables that a class shares among its instances."""
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    is_part = lambda x: isinstance(x, Composite | Variable)
    candidates = {name: x for name, x in members.items() if not name.startswith("__")}
    return tuple(name for name, x in candidates.items() if any(map(is_part, tree.flatten(x, is_part)[0])))


def contents(module: Composite) -> dict[str, object]:
    """A new dict of the module's attributes, followed by the layers and Variables that it has from its class."""
    cls: type = type(module)
    items = attributes_of(module)
    for name in _class_attributes(cls):
        items.setdefault(name, getattr(module, name))
    return items


class _Probe(Walk):
    """Only tells whether a search would find anything."""

    def __init__(self, x: object) -> None:
        self.seen, self.has_found, holdings = {}, False, Holdings(owner := Composite())
        holdings.add(x, AttributePath((), owner, 0))
        holdings.search(self)

    def is_known(self, x: object) -> bool:
        self.has_found = True
        return True

    def adopt(self, x: object, place: AttributePath) -> None:
        self.has_found = True


def _is_context_of(module: Composite, x: object) -> bool:
    """Whether a dict or dataclass holds the module, or one like it, as an item that holds `x` in turn."""
    items = (x if isinstance(x, dict) else attributes_of(x)).values()
    return any(held is x for item in items if type(item) is type(module) for held in attributes_of(item).values())


def _has_layers_as_keys(mapping: dict[object, object]) -> bool:
    """A tree keeps the keys of a dict in its structure, where a layer would not be found."""
    return not ATOMS.issuperset(map(type, mapping)) and _Probe(tuple(mapping)).has_found


def _role(x: object, slot: Slot | None) -> Role:
    if slot is not None and not (isinstance(x, Variable) and slot.role in (Role.PARAMETER, Role.FROZEN)):
        return slot.role
    assert isinstance(x, Tensor)
    if thread_state.frame.is_leaf(x):
        return Role.PARAMETER
    return Role.CONSTANT if not isinstance(x, Variable) else Role.STATE if x._is_state else Role.FROZEN


def title(module: Composite, path: Path = ()) -> str:
    return type(module).__name__ + f" {module.name!r}" * bool(module.name) + f" at {dotted(path)}" * bool(path)
