"""Finds the weights behind averaged gradients, so that ranks can check that those are equal."""

from collections.abc import Iterable, Mapping

from wengert.core.world import job
from wengert.nn import origins
from wengert.nn.layout import Role, Walk
from wengert.nn.module import Module
from wengert.nn.neighbours import neighbours
from wengert.nn.normalization import BatchNorm
from wengert.tensors.cell import TOP
from wengert.tensors.frames import thread_state
from wengert.tensors.gradient_sources import Source, resolved, sources, with_originals
from wengert.tensors.restorable import dotted
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.utils.weak_identity_map import WeakIdentityMap


class Titles:
    """Names that mean the same object on all ranks. They tell apart two models whose weights are equal."""

    def __init__(self) -> None:
        self._given, self._count, self._last_made = WeakIdentityMap[object, str](), 0, -1

    def give(self, x: object) -> None:
        """All ranks must call this in the same order."""
        if self._given.get(x) is None:
            self._count += 1
            self._given[x] = f"{type(x).__name__} number {self._count}"

    def of(self, *objects: object) -> str | None:
        """None if none of the objects has a name."""
        return " with ".join(filter(None, map(self._title, objects))) or None

    def _title(self, x: object) -> str | None:
        """A variable that was never broadcast is known by its age: all ranks make their variables in one order."""
        node = TOP.recorder.node_of(x._value) if isinstance(x, Tensor) and x._tag is TOP else None
        if node is not None and not node.parents and self._given.get(x) is None:
            age = "older" if node.time < self._last_made else "newer"
            self._given[x] = f"a variable that is {age} than the previously averaged variable"
            self._last_made = node.time
        return self._given.get(x)


titles = Titles()


def is_weight(x: object) -> bool:
    return isinstance(x, Variable) or (isinstance(x, Tensor) and thread_state.frame.is_leaf(x))


class Replica:
    """The weights and running statistics that the `parts` of a tree of weights or gradients refer to.

    Attributes:
        first: The first model or weight, by which the ranks tell what they are averaging for.
        weights: The trainable and the frozen ones, each with its name.
        frozen_inputs: The weights of other, frozen layers that ran before those.
        statistics: The running statistics that this step has changed, by name.
        other_statistics: Those of each other layer that has run in training mode, with the weights around that layer.
    """

    def __init__(self, parts: Mapping[str, object], are_weights: bool) -> None:
        self.weights, self.frozen_inputs = list[tuple[str, Tensor]](), list[tuple[str, Tensor]]()
        self.statistics, self._state = dict[str, Tensor](), list[Tensor]()
        if not are_weights:
            loose = {name: g for name, g in parts.items() if isinstance(g, Tensor)}
            parts = {**parts, **dict(zip(loose, sources.of(list(loose.values())), strict=True))}
        self.first = next(iter(parts.values()), None)
        for name, x in parts.items():
            if isinstance(x, Module):
                self._add(name, Walk(x))
            elif isinstance(x, Tensor) and not (isinstance(x, Variable) and x._is_state):
                self.weights.append((f"parameter {name or 0}", x))
        self.other_statistics = list[tuple[list[Tensor], list[Tensor]]]()
        self._add_neighbours()

    def _add_neighbours(self) -> None:
        """A list of parameters, or a part of a model, leaves out statistics and frozen layers."""
        chains = with_originals([x for _, x in self.weights] + self._state)
        seen = {id(x) for chain in chains for x in chain}

        def unseen(tensors: Iterable[tuple[str, Source]], title: str) -> list[tuple[str, Tensor]]:
            found = [(f"{key} of {title}", resolved(source)) for key, source in tensors]
            new = [(name, x) for name, x in found if isinstance(x, Tensor) and id(x) not in seen]
            seen.update(id(x) for _, x in new)
            return new

        for (name, _), chain in zip(self.weights, chains, strict=False):
            for n, layer in enumerate(neighbours.of(chain[-1])):
                title = f"the {layer.kind} " + (f"at place {n} before {name}" if n else f"of {name}")
                if n and not job.may_split_weights:
                    self.frozen_inputs += unseen(layer.weights.items(), title)
                # An earlier layer with frozen weights is skipped: it may belong to a model that only some ranks run.
                if not (n and layer.weights):
                    numbered = [(f"statistic {k}", source) for k, source in enumerate(layer.statistics)]
                    self.statistics.update(unseen(numbered, title))
        for moved in neighbours.moved_for(chains[0][-1]) if self.weights else ():
            if statistics := [x for _, x in unseen((("", source) for source in moved.statistics), "")]:
                found = map(resolved, moved.weights)
                if weights := [x for x in found if isinstance(x, Tensor) and x.device == statistics[0].device]:
                    self.other_statistics.append((statistics, weights))

    def _add(self, prefix: str, walk: Walk) -> None:
        gathering = {n for owner, _, n in walk.places if isinstance(owner, BatchNorm) and owner.training}
        for n, (path, role, origin) in enumerate(zip(walk.paths, walk.roles, walk.origins, strict=True)):
            x, varies = origins.resolved(origin)
            if x is None or varies:
                continue
            name = f"{prefix}.{dotted(path)}".lstrip(".")
            if role in (Role.PARAMETER, Role.FROZEN):
                self.weights.append((name, x))
            elif role is Role.STATE:
                self._state.append(x)
                if n in gathering:
                    self.statistics[f"the statistic {name}"] = x
