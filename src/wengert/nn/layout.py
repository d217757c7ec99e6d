"""How a module comes apart into its tensors and all the rest, and goes together again.

A module is taken apart as a whole, with those inside it, so that what they share stays shared and counts once.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from types import FunctionType
from typing import NamedTuple, TypeAlias

import numpy as np

from wengert.api.bindings import Watched
from wengert.core import tree
from wengert.tensors.frames import here
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable

Path = tuple[str, ...]  # the steps to a place, as one writes them: ".body", "[0]", ".weight"
_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})


class Role(enum.Enum):
    PARAMETER = enum.auto()
    FROZEN = enum.auto()
    STATE = enum.auto()
    CONSTANT = enum.auto()  # a plain tensor, which is not saved


class Slot:
    """Marks a place in a rebuilt module as a leaf, whatever it holds now. Places that share a leaf share its slot."""

    def __init__(self, role: Role) -> None:
        self.role = role


class Composite(Watched):
    """The part of a module that the layout knows."""

    training = True
    name: str | None = None
    _slots: dict[Path, Slot] | None = None

    def _is_built(self) -> bool:
        return True


class Static(Watched):
    """An attribute without tensors. Equal ones may stand for each other."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value if type(self.value) in _ATOMS else type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and _are_alike(self.value, other.value)


def _are_alike(a: object, b: object) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):  # each instance may have made its own lambda
        first, second = (
            [f.__defaults__, f.__kwdefaults__, *[x.cell_contents for x in f.__closure__ or ()]] for f in (a, b)
        )
        is_same = lambda x, y: x is y or (not callable(x) and _are_alike(x, y))
        return a.__code__ is b.__code__ and a.__globals__ is b.__globals__ and all(map(is_same, first, second))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_alike, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return _are_alike(list(a.items()), list(b.items()))
    return not isinstance(a, Tensor) and (tree.exact(a) == tree.exact(b)) is True


class Leaf(NamedTuple):
    position: int


class Again(NamedTuple):
    """A module that has been met before."""

    position: int
    cls: type


class Node(NamedTuple):
    cls: type[Composite]
    names: tuple[str, ...]
    parts: tuple[Skeleton, ...]


class Container(NamedTuple):
    kind: tree.Kind[object, Hashable]
    meta: Hashable
    labels: tuple[str, ...]
    parts: tuple[Skeleton, ...]


Skeleton: TypeAlias = Leaf | Again | Node | Container | Static


class Walk:
    """All that a module holds, each thing once, under the first path that leads to it."""

    def __init__(self, root: Composite) -> None:
        self.leaves: list[object] = []
        self.paths: list[Path] = []
        self.roles: list[Role] = []
        self.modules: list[tuple[Path, Composite]] = []
        self._seen: dict[Hashable, Skeleton] = {}
        self.skeleton = self._module(root, ())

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

    def _visit(self, x: object, path: Path, owner: Composite, depth: int) -> Skeleton:
        slot = owner._slots.get(path[depth:]) if owner._slots else None
        if slot is not None or isinstance(x, Tensor):
            key = (id(slot), id(x)) if slot is not None and not isinstance(x, Variable) else id(x)
            if key not in self._seen:
                self._seen[key] = Leaf(len(self.leaves))
                self.leaves.append(x)
                self.paths.append(path)
                self.roles.append(_role(x, slot))
            return self._seen[key]
        if isinstance(x, Composite):
            return self._module(x, path)
        if type(x) in _ATOMS or (kind := tree.kind_of(x)) is None:
            return Static(x)
        found, meta = kind.split(x)
        children = list(found)
        if not owner._slots and _ATOMS.issuperset(map(type, children)):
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


def dotted(path: Path) -> str:
    """The name in a state dict: `body.0.weight`."""
    return ".".join(step[1:] if step[0] == "." else step[1:-1].strip("'\"") for step in path)


def title(module: Composite, path: Path = ()) -> str:
    return type(module).__name__ + f" {module.name!r}" * bool(module.name) + f" at {dotted(path)}" * bool(path)


class Layout(NamedTuple):
    """Modules pair up leaf by leaf if their skeletons are equal. A trace depends on the other fields too."""

    skeleton: Skeleton
    paths: tuple[Path, ...]
    roles: tuple[Role, ...]
    settings: tuple[tuple[bool, str | None], ...]  # of each module: whether it is training, and its name


class Meta(Watched):
    """A layout that `tree.exact` does not look into, which would be slow."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def __hash__(self) -> int:
        return hash(self.layout.paths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Meta) and self.layout == other.layout


def _split(module: Composite) -> tuple[list[object], Meta]:
    walk = Walk(module).built()
    settings = tuple((module.training, module.name) for _, module in walk.modules)
    return walk.leaves, Meta(Layout(walk.skeleton, tuple(walk.paths), tuple(walk.roles), settings))


def _join(meta: Meta, leaves: Sequence[object]) -> Composite:
    layout, modules = meta.layout, list[Composite]()
    slots = list(map(Slot, layout.roles))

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
            case Node():
                module, (training, name) = object.__new__(part.cls), layout.settings[len(modules)]
                modules.append(module)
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
