"""The layers that belong with a weight, for ranks that average its gradient without being given its model."""

import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.gradient_sources import Source, sources, with_originals
from wengert.tensors.tensor import Tensor
from wengert.utils.weak_identity_map import WeakIdentityMap


class Neighbour(NamedTuple):
    """A layer's tensors. The layer itself may be a copy that ends with its transform."""

    kind: str
    weights: Mapping[str, Source]
    statistics: Sequence[Source]


class Moved(NamedTuple):
    """Running statistics that a call has changed. Ranks share them if they hold the same `weights`."""

    statistics: Sequence[Source]
    weights: list[Source]  # of the layer itself, and of the layers that ran just before and after it


class Neighbours:
    """Links each weight to its own layer, and to the layers with nothing to train that ran just before that layer."""

    def __init__(self) -> None:
        self._by_weight = WeakIdentityMap[Cell, list[Neighbour]]()
        self._untrained = WeakIdentityMap[Cell, Neighbour]()  # by the layer's first tensor
        # By the first statistic: since the last averaging, and before each averaging for a weight.
        self._moved = WeakIdentityMap[Cell, Moved]()
        self._moved_for = WeakIdentityMap[Cell, WeakIdentityMap[Cell, Moved]]()
        # Of this forward pass: the weights of the last layer that had any, and the calls since that layer's.
        self._pass, self._previous, self._waiting = 0, list[Source](), WeakIdentityMap[Cell, Moved]()

    def note_call(
        self, kind: str, weights: Mapping[str, Tensor], statistics: Sequence[Tensor], batch: Tensor | None
    ) -> None:
        """`batch` is the input of a call in training mode, which moves the `statistics`."""
        chains = with_originals([*weights.values(), *statistics])
        found = [list(map(weakref.ref, chain)) for chain in chains]
        layers = [Neighbour(kind, dict(zip(weights, found, strict=False)), found[len(weights) :])]
        learns = any(x.requires_grad for x in weights.values())
        previous = self._follow(found[: len(weights)])
        # A trainable layer whose input comes from no other layer is part of the averaged model, or of a separate one.
        is_recording = thread_state.frame.mode.recording
        if statistics and batch is not None and (not learns or (batch.requires_grad if is_recording else previous)):
            key = chains[len(weights)][-1]
            self._moved[key] = self._waiting[key] = Moved(layers[0].statistics, previous + found[: len(weights)])
        if learns:
            layers += [layer for key, layer in self._untrained.items() if key is not chains[0][-1]]
            self._untrained = WeakIdentityMap()
        elif chains:
            self._untrained[chains[0][-1]] = layers[0]
        for chain in chains[: len(weights)]:
            self._by_weight[chain[-1]] = layers

    def _follow(self, own: list[Source]) -> list[Source]:
        """Given the weights of the layer that runs now, returns those of the layer before."""
        if self._pass != sources.passes:
            self._pass, self._previous, self._waiting = sources.passes, [], WeakIdentityMap()
        if own and self._waiting.values:
            for earlier in self._waiting.values.values():
                earlier.weights.extend(own)
            self._waiting = WeakIdentityMap()
        previous, self._previous = self._previous, own or self._previous
        return previous

    def moved_for(self, original: Cell) -> list[Moved]:
        """For an averaging of this weight's gradient. Earlier calls count too, since compiled code may repeat them."""
        known = self._moved_for[original] = self._moved_for.get(original) or WeakIdentityMap()
        for key, moved in self._moved.items():
            known[key] = moved
        self._moved = WeakIdentityMap()
        return [moved for _, moved in known.items()]

    def of(self, original: Cell) -> list[Neighbour]:
        """Given a weight as it is outside all transforms. Its own layer comes first."""
        return self._by_weight.get(original) or []


neighbours = Neighbours()
