"""Records the order in which layers run, so that data-parallel training can find a model's state from its weights.

    optimizer = SGD(list(model.parameters()))

When ranks average the gradients of this optimizer, they must also average the running statistics of the model's
`BatchNorm` layers, and check that its frozen layers are equal. But a list of weights does not lead back to the model.
So in a job with several ranks, each layer reports its calls here, and a weight is linked to its own layer and to the
layers that ran just before that layer. All references are weak, so the record keeps no model alive.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.gradient_sources import WeakProxyChain, proxy_chains, sources
from wengert.tensors.tensor import Tensor
from wengert.utils.weak_identity_map import WeakIdentityMap


class LayerTensors(NamedTuple):
    """The tensors of one layer. The layer itself is not kept, because it may be a copy that a transform has made."""

    class_name: str
    # Inside a transform, a layer sees a proxy of each tensor. A chain is a list of weak references that leads from the
    # tensor that the layer saw, through the proxies of the enclosing transforms, to the original tensor.
    weights: Mapping[str, WeakProxyChain]
    statistics: Sequence[WeakProxyChain]


class StatisticsUpdate(NamedTuple):
    """The running statistics that one call has updated.

    A layer has no id that all ranks share, so the ranks recognize the same layer by the values of `weights`. The
    statistics are averaged only if every rank has an update whose `weights` have the same values.
    """

    statistics: Sequence[WeakProxyChain]
    weights: list[WeakProxyChain]  # of the layer itself, and of the layers that ran just before and just after it


class LayerCallLog:
    """Links each weight to its own layer, and to the layers without trainable weights that ran just before it.

    Every key is an original tensor, never a transform's proxy. A `StatisticsUpdate` is keyed by its first statistic.
    """

    def __init__(self) -> None:
        self._layers_by_weight = WeakIdentityMap[Cell, list[LayerTensors]]()
        # The frozen layers that have run since the last layer with trainable weights, each keyed by its first tensor.
        self._recent_frozen_layers = WeakIdentityMap[Cell, LayerTensors]()
        self._updates_since_averaging = WeakIdentityMap[Cell, StatisticsUpdate]()
        self._updates_by_weight = WeakIdentityMap[Cell, WeakIdentityMap[Cell, StatisticsUpdate]]()

        # The state of the current forward pass. When the count of backward passes changes, a new forward pass starts.
        self._backward_pass_count = 0
        self._previous_weights: list[WeakProxyChain] = []  # the weights of the last layer that had weights
        self._updates_awaiting_next_layer = WeakIdentityMap[Cell, StatisticsUpdate]()

    def record_call(
        self, class_name: str, weights: Mapping[str, Tensor], statistics: Sequence[Tensor], batch: Tensor | None
    ) -> None:
        """Record a call of a layer. `batch` is the layer's input in training mode, and None otherwise."""
        # Each chain is a tensor followed by its originals outside the running transforms.
        chains = proxy_chains([*weights.values(), *statistics])
        originals = [chain[-1] for chain in chains]
        references = [list(map(weakref.ref, chain)) for chain in chains]
        weight_count = len(weights)
        weight_references = references[:weight_count]
        layer = LayerTensors(class_name, dict(zip(weights, weight_references, strict=True)), references[weight_count:])
        is_trainable = any(x.requires_grad for x in weights.values())
        previous_weights = self._advance_to_layer(weight_references)

        if statistics and batch is not None:
            # An input that requires grad comes from a trainable layer. Under `no_grad` no input requires grad, so
            # the test is then whether any layer with weights has run before in this forward pass.
            follows_layer = batch.requires_grad if thread_state.frame.mode.recording else bool(previous_weights)
            # Record the update unless this is a trainable layer that no other layer feeds. If such a first layer is in
            # the model that the ranks average, its own weights lead to its statistics. Otherwise it starts a different
            # model. Any other layer may be in the averaged model even though the optimizer lacks its weights.
            if follows_layer or not is_trainable:
                update = StatisticsUpdate(layer.statistics, previous_weights + weight_references)
                self._updates_since_averaging[originals[weight_count]] = update
                self._updates_awaiting_next_layer[originals[weight_count]] = update

        # A trainable layer is linked to the frozen layers that ran just before it. A frozen layer is kept until the
        # next trainable layer runs.
        layers = [layer]
        if is_trainable:
            layers += [frozen for key, frozen in self._recent_frozen_layers.items() if key is not originals[0]]
            self._recent_frozen_layers = WeakIdentityMap()
        elif originals:
            self._recent_frozen_layers[originals[0]] = layer
        for weight in originals[:weight_count]:
            self._layers_by_weight[weight] = layers

    def _advance_to_layer(self, weights: list[WeakProxyChain]) -> list[WeakProxyChain]:
        """Note the `weights` of the layer that is running, and return the weights of the layer that ran before it.

        `weights` are also added to each `StatisticsUpdate` that is still waiting for the next layer's weights.
        """
        if self._backward_pass_count != sources.passes:  # `sources.passes` counts the backward passes so far
            self._backward_pass_count = sources.passes
            self._previous_weights = []
            self._updates_awaiting_next_layer = WeakIdentityMap()
        if weights and self._updates_awaiting_next_layer.values:
            for update in self._updates_awaiting_next_layer.values.values():
                update.weights.extend(weights)
            self._updates_awaiting_next_layer = WeakIdentityMap()
        previous_weights = self._previous_weights
        self._previous_weights = weights or previous_weights
        return previous_weights

    def take_statistics_updates(self, weight: Cell) -> list[StatisticsUpdate]:
        """Assign the updates since the last averaging to `weight`, and return all updates that are assigned to it.

        The caller averages these statistics when it averages the gradient of `weight`. `weight` identifies the model.
        The updates of earlier steps are included, because compiled code repeats them without reporting a call.
        """
        updates = self._updates_by_weight.get(weight) or WeakIdentityMap()
        self._updates_by_weight[weight] = updates
        for statistic, update in self._updates_since_averaging.items():
            updates[statistic] = update
        self._updates_since_averaging = WeakIdentityMap()
        return [update for _, update in updates.items()]

    def own_and_upstream_layers(self, weight: Cell) -> list[LayerTensors]:
        """Return the layer of `weight`, followed by the layers without trainable weights that ran just before it."""
        return self._layers_by_weight.get(weight) or []


layer_calls = LayerCallLog()  # the one log of this process
