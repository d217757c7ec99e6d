"""The layers that belong with a weight, for ranks that average its gradient without being given its model."""

import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wengert.core.identity import WeakIdentityMap
from wengert.tensors.cell import Cell
from wengert.tensors.sources import Source, with_originals
from wengert.tensors.tensor import Tensor


class Neighbour(NamedTuple):
    """A layer's tensors. The layer itself may be a copy that ends with its transform."""

    kind: str
    weights: Mapping[str, Source]
    statistics: Sequence[Source]


class Neighbours:
    """Links each weight to its own layer, and to the layers with nothing to train that ran just before that layer."""

    def __init__(self) -> None:
        self._by_weight = WeakIdentityMap[Cell, list[Neighbour]]()
        self._untrained = WeakIdentityMap[Cell, Neighbour]()  # by the layer's first tensor

    def note_call(self, kind: str, weights: Mapping[str, Tensor], statistics: Sequence[Tensor]) -> None:
        chains = with_originals([*weights.values(), *statistics])
        found = [list(map(weakref.ref, chain)) for chain in chains]
        layers = [Neighbour(kind, dict(zip(weights, found, strict=False)), found[len(weights) :])]
        if any(x.requires_grad for x in weights.values()):
            layers += [layer for key, layer in self._untrained.items() if key is not chains[0][-1]]
            self._untrained = WeakIdentityMap()
        elif chains:
            self._untrained[chains[0][-1]] = layers[0]
        for chain in chains[: len(weights)]:
            self._by_weight[chain[-1]] = layers

    def of(self, original: Cell) -> list[Neighbour]:
        """Given a weight as it is outside all transforms. Its own layer comes first."""
        return self._by_weight.get(original) or []


neighbours = Neighbours()
