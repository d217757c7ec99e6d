"""The layers that belong with a weight, for ranks that average its gradient without being given its model."""

import weakref
from collections.abc import Sequence

from wengert.core.identity import WeakIdentityMap
from wengert.nn.module import Module
from wengert.tensors.sources import with_originals
from wengert.tensors.tensor import Tensor


class Neighbours:
    """Links each weight to its own layer, and to the layers with nothing to train that ran just before that layer."""

    def __init__(self) -> None:
        self._by_weight = WeakIdentityMap[object, list[weakref.ref[Module]]]()
        self._untrained = WeakIdentityMap[Module, None]()

    def note_call(self, layer: Module, weights: Sequence[Tensor]) -> None:
        layers = [layer]
        if any(x.requires_grad for x in weights):
            layers += [x for x, _ in self._untrained.items() if x is not layer]
            self._untrained = WeakIdentityMap()
        else:
            self._untrained[layer] = None
        references = list(map(weakref.ref, layers))
        for chain in with_originals(weights):
            for x in chain:
                self._by_weight[x] = references

    def of(self, weight: object) -> list[Module | None]:
        """The weight's own layer comes first. None stands for a layer that has been freed."""
        return [reference() for reference in self._by_weight.get(weight) or ()]


neighbours = Neighbours()
