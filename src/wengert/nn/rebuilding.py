"""New modules from old ones: a module as a tree, and its deep copy.

A function or helper object that holds parts of the old module is copied, and holds those of the new module.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType, MappingProxyType
from typing import NamedTuple

from wengert.core import tree
from wengert.nn import origins
from wengert.nn.holdings import Holder, Path
from wengert.nn.layout import Composite, Container, Inner, Leaf, Node, Role, Skeleton, Slot, Walk, contents
from wengert.nn.origins import Origin
from wengert.nn.reading import assigned_by_forward
from wengert.nn.statics import Shell, Static
from wengert.tensors.frames import thread_state
from wengert.tensors.restorable import dotted
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.bindings import Watched
from wengert.transforms.jit.compiled import Compiled
from wengert.utils import holders
from wengert.utils.attributes import set_attributes
from wengert.utils.forms import Form, Key

# Besides functions, `copy.deepcopy` may take these as they are, or refuse them.
_NEVER_COPIED = (Compiled, MappingProxyType, type(lru_cache(len)), weakref.ref, *weakref.ProxyTypes)


@dataclass(frozen=True)
class Link:
    """Stands inside a holder for a leaf, a module or another holder, by its position among those."""

    kind: type[Leaf | Inner | Template]
    position: int

    def __call__(self, *args: object, **kwargs: object) -> None:
        """Wrappers check that what they wrap can be called."""


class Template(NamedTuple):
    """A copy of a holder, with links in place of the parts that lead to the module's own."""

    shell: Shell
    links: tuple[tuple[Key, Link], ...]
    owner: int  # the position of the module
    marks: tuple[tuple[Path, int], ...]  # the places of leaves, from the owner, each with the leaf's position


class ModuleStructure(NamedTuple):
    """A module without its leaves, modes and names."""

    nodes: tuple[Node, ...]
    held: tuple[Link | Static, ...]
    templates: tuple[Template, ...]

    def for_pairing(self) -> ModuleStructure:
        """Without the plain values that `forward` sets, such as a count of calls, in which gradients differ."""
        return self._replace(nodes=tuple(map(_without_scratch, self.nodes)))


def _without_scratch(node: Node) -> Node:
    if not (assigned := assigned_by_forward(node.cls)):
        return node
    pairs = zip(node.names, node.parts, strict=True)
    kept = {name: part for name, part in pairs if name not in assigned or type(part) is not Static}
    return Node(node.cls, tuple(kept), tuple(kept.values()))


class Layout(NamedTuple):
    """All that a trace of a module depends on."""

    shape: ModuleStructure
    paths: tuple[Path, ...]
    roles: tuple[Role, ...]
    settings: tuple[tuple[type[Composite], bool, str | None], ...]  # of each module: its class, mode and name


class Provenance:
    """The origins of a module's leaves. It is not `Watched`, or else a trace would keep the parameters alive."""

    def __init__(self, origins: Sequence[Origin], inherited: Sequence[Origin]) -> None:
        self.origins, self.inherited = origins, inherited


class Meta(Watched):
    """A layout that `tree.exact` does not look into, which would be slow."""

    def __init__(self, layout: Layout, provenance: Provenance) -> None:
        self.layout, self.provenance = layout, provenance

    def __hash__(self) -> int:
        return hash(self.layout.paths)

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Meta) and self.layout == other.layout):
            return False
        return origins.pinned_among(self.provenance.inherited) == origins.pinned_among(other.provenance.inherited)

    def for_call(self, inputs: Sequence[object]) -> Meta:
        found = [origins.passed_out(origin, inputs) for origin in self.provenance.origins]
        return Meta(self.layout, Provenance(found, ()))


def _own_parts(walk: Walk) -> dict[int, Link]:
    leaves = {id(x): Link(Leaf, n) for n, x in enumerate(walk.leaves) if isinstance(x, Tensor)}
    return leaves | {id(module): Link(Inner, n) for n, (_, module) in enumerate(walk.modules)}


def _links(walk: Walk) -> tuple[list[Holder], Callable[[Holder], dict[Key, Link]]]:
    """The holders that a new module needs copies of, and a function that gives the parts to replace in any holder."""
    known = _own_parts(walk)
    found = walk.holdings.leading_to(lambda x: id(x) in known)
    known |= {id(holder.value): Link(Template, n) for n, holder in enumerate(found)}

    def links_of(holder: Holder) -> dict[Key, Link]:
        links = {key: known[id(part)] for key, part in holder.parts.items() if id(part) in known}
        return links | {key: Link(Leaf, position) for key, position in holder.leaves.items()}

    for holder in found:
        if not holder.form.can_copy(holder.value, links_of(holder)):
            raise TypeError(
                f"{dotted(holder.place.path)} is a {type(holder.value).__name__} that holds a part of the module and "
                "cannot be copied, so a new module would go on using the old part; reach that part through an "
                "attribute of the module instead"
            )
    return found, links_of


def _start(holder: object, keys: Mapping[Key, object]) -> tuple[Form[object], object]:
    form = holders.form_of(holder)
    assert form is not None
    started = form.start(holder, keys)
    if issubclass(type(started), Composite):
        vars(started)["_is_enclosing"] = True
    return form, started


def _copied(
    holder: object, keys: Mapping[Key, object], part: Callable[[Key], object], memo: dict[int, object]
) -> object:
    """The copy of `holder` that has `part(key)` at each of `keys`. Those parts may refer back to the copy."""
    if id(holder) in memo:
        return memo[id(holder)]
    form, started = _start(holder, keys)
    if started is not None:
        memo[id(holder)] = started
    return memo.setdefault(id(holder), form.finish(holder, started, {key: part(key) for key in keys}))


def _shape(walk: Walk) -> ModuleStructure:
    nodes, roots = tuple(walk.nodes[n] for n in range(len(walk.modules))), walk.holdings.roots
    if not roots.parts:
        return ModuleStructure(nodes, (), ())
    found, links_of = _links(walk)
    templates = []
    for holder in found:
        links, place = links_of(holder), holder.place
        shell = Shell(_copied(holder.value, links, links.__getitem__, {}), holder.form, holder.parts)
        marks = tuple(((*place.within, holder.labels[key]), n) for key, n in holder.leaves.items())
        templates.append(Template(shell, tuple(links.items()), walk.seen[id(place.owner)].position, marks))
    links = links_of(roots)
    return ModuleStructure(
        nodes, tuple(links.get(key) or Static(x) for key, x in roots.parts.items()), tuple(templates)
    )


def _split(module: Composite) -> tuple[list[object], Meta]:
    walk = Walk(module).built()
    settings = tuple((type(module), module.training, module.name) for _, module in walk.modules)
    origins.note(thread_state.frame, walk.leaves, walk.origins)
    layout = Layout(_shape(walk), tuple(walk.paths), tuple(walk.roles), settings)
    return walk.leaves, Meta(layout, Provenance(walk.origins, walk.inherited))


class _Builder:
    """Makes one module from its leaves. Recursive closures would form a cycle that kept the leaves alive."""

    def __init__(self, meta: Meta, leaves: Sequence[object]) -> None:
        self.shape, _, roles, self.settings = meta.layout
        self.leaves = leaves
        self.modules = [object.__new__(cls) for cls, *_ in self.settings]
        self.marks: list[dict[Path, Slot]] = [{} for _ in self.modules]
        self.slots = list(map(Slot, roles, origins.passed_in(thread_state.frame, leaves, meta.provenance.origins)))
        self.memo: dict[int, object] = {}

    def root(self) -> Composite:
        rows = list(zip(self.modules, self.shape.nodes, self.settings, self.marks, strict=True))
        for module, node, (_, training, name), marks in reversed(rows):  # so that a wrapper finds its layer whole
            vars(module).update(training=training, name=name, _slots=marks)
            self._filled(module, node, (), marks)
        return self.modules[0]

    def _linked(self, link: Link) -> object:
        if link.kind is not Template:
            return (self.leaves if link.kind is Leaf else self.modules)[link.position]
        template = self.shape.templates[link.position]
        links = dict(template.links)
        self.marks[template.owner].update({path: self.slots[position] for path, position in template.marks})
        return _copied(template.shell.unfinished.value, links, lambda key: self._linked(links[key]), self.memo)

    def _filled(self, instance: object, node: Node, path: Path, marks: dict[Path, Slot]) -> object:
        pairs = zip(node.names, node.parts, strict=True)
        set_attributes(instance, {name: self._build(part, (*path, f".{name}"), marks) for name, part in pairs})
        return instance

    def _build(self, part: Skeleton, path: Path, marks: dict[Path, Slot]) -> object:
        match part:
            case Static():
                return part.value
            case Leaf():
                marks[path] = self.slots[part.position]
                return self.leaves[part.position]
            case Inner():
                return self.modules[part.position]
            case Container():
                pairs = zip(part.labels, part.parts, strict=True)
                return part.kind.join(part.meta, [self._build(inner, (*path, label), marks) for label, inner in pairs])
            case Node():
                return self._filled(object.__new__(part.cls), part, path, marks)
        held = self.shape.held[part.position]
        if isinstance(held, Link) and held.kind is Leaf:
            marks[path] = self.slots[held.position]
        return self._linked(held) if isinstance(held, Link) else held.value


KIND: tree.Kind[Composite, Meta] = tree.Kind(
    "Module",
    _split,
    lambda meta, leaves: _Builder(meta, leaves).root(),
    labels=lambda meta: list(map("".join, meta.layout.paths)),
    identity=lambda meta: meta.layout.shape.for_pairing(),
    extras=lambda meta: meta.layout.shape,
    constants=lambda meta: [role is not Role.PARAMETER for role in meta.layout.roles],
    for_call=Meta.for_call,
)


def deep_copy(root: Composite, memo: dict[int, object]) -> object:
    """`copy.deepcopy` takes a function as it is, so those that hold parts of the module go into its memo beforehand."""
    walk = Walk(root).built()
    found, links_of = _links(walk)
    by_id = {id(holder.value): holder for holder in found}
    originals = [module for _, module in walk.modules if id(module) not in memo]
    memo.update((id(module), object.__new__(type(module))) for module in originals)

    def copied(x: object) -> object:
        if (holder := by_id.get(id(x))) is None:
            return copy.deepcopy(x, memo)
        return _copied(x, links_of(holder), lambda key: copied(holder.parts[key]), memo)

    functions = [x for x in found if isinstance(x.value, FunctionType) and id(x.value) not in memo]
    memo.update((id(x.value), _start(x.value, links_of(x))[1]) for x in functions)
    for holder in found:
        if issubclass(type(holder.value), _NEVER_COPIED):
            copied(holder.value)
    for module in originals:
        set_attributes(memo[id(module)], copy.deepcopy(contents(module), memo))
    for x in functions:
        x.form.finish(x.value, memo[id(x.value)], {key: copied(x.parts[key]) for key in links_of(x)})
    return memo[id(root)]
