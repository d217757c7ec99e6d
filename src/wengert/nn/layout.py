"""How a module comes apart into its tensors and all the rest, and goes together again.

A module is taken apart as a whole, with those inside it, so that what they share stays shared and counts once.
"""

from __future__ import annotations

import enum
import inspect
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

from wengert.api.bindings import Watched
from wengert.api.state import dotted
from wengert.api.tracing import TracingFrame
from wengert.core import tree
from wengert.nn.statics import ATOMS, Static, substituted
from wengert.tensors.frames import here
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable

Origin = weakref.ref[Tensor] | None  # the parameter that a leaf was computed for, as a gradient is
Path = tuple[str, ...]  # the steps to a place, as one writes them: ".body", "[0]", ".weight"


class Role(enum.Enum):
    PARAMETER = enum.auto()
    FROZEN = enum.auto()
    STATE = enum.auto()
    CONSTANT = enum.auto()  # a plain tensor, which is not saved


class Slot:
    """Marks a place in a rebuilt module as a leaf, whatever it holds now. Places that share a leaf share its slot."""

    def __init__(self, role: Role, origin: Origin = None) -> None:
        self.role, self.origin = role, origin

    def __reduce__(self) -> tuple[object, ...]:
        return Slot, (self.role,)


class Composite(Watched):
    """The part of a module that the layout knows."""

    training = True
    name: str | None = None
    _slots: dict[Path, Slot] | None = None

    def _is_built(self) -> bool:
        return True


class Leaf(NamedTuple):
    position: int


class Again(NamedTuple):
    """A module that has been met before."""

    position: int
    cls: type


@dataclass(frozen=True)
class Reference:
    """Stands inside a function for a part of the module that the function holds."""

    part: Leaf | Again

    def __call__(self) -> None:
        """Wrappers check that what they wrap can be called."""


class Function(NamedTuple):
    """With the module that it wraps, as `wg.remat(layer)` does, if it wraps one."""

    wrapped: tuple[Skeleton, ...]
    template: Static


class Node(NamedTuple):
    cls: type[Composite]
    names: tuple[str, ...]
    parts: tuple[Skeleton, ...]


class Container(NamedTuple):
    kind: tree.Kind[object, Hashable]
    meta: Hashable
    labels: tuple[str, ...]
    parts: tuple[Skeleton, ...]


Skeleton: TypeAlias = Leaf | Again | Node | Container | Function | Static


class Walk:
    """All that a module holds, each thing once, under the first path that leads to it."""

    def __init__(self, root: Composite) -> None:
        self.leaves: list[object] = []
        self.paths: list[Path] = []
        self.roles: list[Role] = []
        self.modules: list[tuple[Path, Composite]] = []
        self.origins: list[Origin] = []
        self.places: list[tuple[Composite, Path, int]] = []  # every one that holds a leaf, with the leaf's position
        self._seen: dict[Hashable, Leaf | Again] = {}
        self._functions: list[Static] = []
        self._skeleton = self._module(root, ())

    def skeleton(self) -> Skeleton:
        owned = self._seen | {id(x): Leaf(n) for n, x in enumerate(self.leaves) if isinstance(x, Tensor)}
        while self._functions:
            f = self._functions.pop()
            f.value = substituted(f.value, lambda x: Reference(owned[id(x)]) if id(x) in owned else None)
        return self._skeleton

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

    def _module(self, module: Composite, path: Path) -> Skeleton:
        if id(module) in self._seen:
            return self._seen[id(module)]
        self._seen[id(module)] = Again(len(self.modules), type(module))
        self.modules.append((path, module))
        items = {name: x for name, x in vars(module).items() if name not in ("training", "name", "_slots")}
        parts = [self._visit(x, (*path, f".{name}"), module, len(path)) for name, x in items.items()]
        return Node(type(module), tuple(items), tuple(parts))

    def _leaf(self, x: object, path: Path, slot: Slot | None, owner: Composite, depth: int) -> Leaf | Again:
        key = (id(slot), id(x)) if slot is not None and not isinstance(x, Variable) else id(x)
        if key not in self._seen:
            self._seen[key] = Leaf(len(self.leaves))
            self.leaves.append(x)
            self.paths.append(path)
            self.roles.append(_role(x, slot))
            origin = None if slot is None else slot.origin
            if isinstance(x, Tensor) and (slot is None or isinstance(x, Variable) or here.frame.is_leaf(x)):
                origin = weakref.ref(x)
            self.origins.append(origin)
        self.places.append((owner, path[depth:], self._seen[key].position))
        return self._seen[key]

    def _opaque(self, x: object, path: Path) -> Skeleton:
        if callable(x):
            self._functions.append(template := Static(x))
            inner = inspect.unwrap(x) if hasattr(x, "__wrapped__") else None
            return Function((self._module(inner, path),) if isinstance(inner, Composite) else (), template)
        inside = vars(x).values() if isinstance(x, SimpleNamespace) else x if isinstance(x, set | deque) else ()
        if any(isinstance(item, Composite | Variable) for item in inside):
            raise TypeError(
                f"{dotted(path)} is a {type(x).__name__}, in which no weights are found; use a list or dict"
            )
        return Static(x)

    def _visit(self, x: object, path: Path, owner: Composite, depth: int) -> Skeleton:
        slot = owner._slots.get(path[depth:]) if owner._slots else None
        if slot is not None or isinstance(x, Tensor):
            return self._leaf(x, path, slot, owner, depth)
        if type(x) in ATOMS:
            return Static(x)
        if isinstance(x, Composite):
            return self._module(x, path)
        if (kind := tree.kind_of(x)) is None:
            return self._opaque(x, path)
        found, meta = kind.split(x)
        children = list(found)
        if not owner._slots and ATOMS.issuperset(map(type, children)):
            return Static(x)
        labels = tuple(kind.labels(meta) if kind.labels else [f"[{n}]" for n in range(len(children))])
        parts = [
            self._visit(child, (*path, label), owner, depth) for label, child in zip(labels, children, strict=True)
        ]
        return Static(x) if all(type(part) is Static for part in parts) else Container(kind, meta, labels, tuple(parts))


def _role(x: object, slot: Slot | None) -> Role:
    if slot is not None and not (isinstance(x, Variable) and slot.role in (Role.PARAMETER, Role.FROZEN)):
        return slot.role
    assert isinstance(x, Tensor)
    if here.frame.is_leaf(x):
        return Role.PARAMETER
    return Role.CONSTANT if not isinstance(x, Variable) else Role.STATE if x._is_state else Role.FROZEN


def title(module: Composite, path: Path = ()) -> str:
    return type(module).__name__ + f" {module.name!r}" * bool(module.name) + f" at {dotted(path)}" * bool(path)


class Layout(NamedTuple):
    """Modules pair up leaf by leaf if their skeletons are equal. A trace depends on the other fields too."""

    skeleton: Skeleton
    paths: tuple[Path, ...]
    roles: tuple[Role, ...]
    settings: tuple[tuple[type[Composite], bool, str | None], ...]  # of each module: its class, mode and name


class Meta(Watched):
    """A layout that `tree.exact` does not look into, which would be slow."""

    def __init__(self, layout: Layout, origins: Sequence[Origin]) -> None:
        self.layout, self.origins = layout, origins

    def __hash__(self) -> int:
        return hash(self.layout.paths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Meta) and self.layout == other.layout


def _split(module: Composite) -> tuple[list[object], Meta]:
    walk = Walk(module).built()
    settings = tuple((type(module), module.training, module.name) for _, module in walk.modules)
    return walk.leaves, Meta(Layout(walk.skeleton(), tuple(walk.paths), tuple(walk.roles), settings), walk.origins)


def _join(meta: Meta, leaves: Sequence[object]) -> Composite:
    layout, frame = meta.layout, here.frame
    modules = [object.__new__(cls) for cls, *_ in layout.settings]
    unfilled = zip(modules, layout.settings, strict=True)
    # A trace serves other arguments than those that it was made for.
    is_input = [isinstance(frame, TracingFrame) and id(x) in frame.loans for x in leaves]
    slots = [
        Slot(role, None if flag else x) for role, x, flag in zip(layout.roles, meta.origins, is_input, strict=True)
    ]

    def referred(x: object) -> object:
        if not isinstance(x, Reference):
            return None
        return (leaves if isinstance(x.part, Leaf) else modules)[x.part.position]

    def build(part: Skeleton, path: Path, marks: dict[Path, Slot]) -> object:
        match part:
            case Leaf():
                marks[path] = slots[part.position]
                return leaves[part.position]
            case Again():
                return modules[part.position]
            case Container():
                pairs = zip(part.labels, part.parts, strict=True)
                return part.kind.join(part.meta, [build(inner, (*path, label), marks) for label, inner in pairs])
            case Function():
                for inner in part.wrapped:
                    build(inner, path, marks)
                return substituted(part.template.value, referred)
            case Node():
                module, (_, training, name) = next(unfilled)
                vars(module).update(training=training, name=name, _slots=(marks := {}))
                for key, inner in zip(part.names, part.parts, strict=True):
                    vars(module)[key] = build(inner, (f".{key}",), marks)
                return module
        return part.value

    build(layout.skeleton, (), {})
    return modules[0]


KIND: tree.Kind[Composite, Meta] = tree.Kind(
    "Module",
    _split,
    _join,
    labels=lambda meta: list(map("".join, meta.layout.paths)),
    identity=lambda meta: meta.layout.skeleton,
    constants=lambda meta: [role is not Role.PARAMETER for role in meta.layout.roles],
)
