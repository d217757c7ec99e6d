"""Finds the weights that `average_gradients` compares between the ranks, and the statistics that it averages.

`average_gradients` may get a whole model, but also a list of parameters or bare gradients, which say nothing about
frozen layers or running statistics. Such layers and statistics are found through two records that are kept during
training: which tensor each gradient was taken with respect to (`tensors/gradient_sources.py`), and which layers ran
just before a weight's layer (`nn/machinery/call_log.py`).

A *rank* is one process of the job. A layer is *upstream* of a weight if it has no trainable weights and ran just before
that weight's layer. A `Walk` lists a module's tensors, each with its path and its role: parameter, frozen weight, state
or constant.
"""

from collections.abc import Iterable, Mapping

from wengert.core.world import job
from wengert.nn.machinery import origins
from wengert.nn.machinery.call_log import layer_calls
from wengert.nn.machinery.layout import Role, Walk
from wengert.nn.module import Module
from wengert.nn.normalization import BatchNorm
from wengert.tensors.gradient_sources import WeakProxyChain, innermost_live_cell, proxy_chains, sources
from wengert.tensors.restorable import state_key
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable


class ModelReplica:
    """This rank's copy of the model behind a tree of weights or of gradients. Tensors are named for error messages.

    Attributes:
        first_leaf: The first module or weight, whose label identifies the model.
        weights: The trainable and the frozen weights, each with its name.
        frozen_upstream_weights: The weights of frozen layers outside the tree that ran just before its layers.
        statistics: The running statistics that are averaged together with the gradients, by name.
        outside_statistics: For each other layer that has run in training mode, its running statistics and the weights
            in and around it. The statistics are averaged only if those weights are equal on all ranks.
    """

    def __init__(self, leaves: Mapping[str, object], are_weights: bool) -> None:
        """`leaves` are modules and tensors by name. They hold weights if `are_weights`, and otherwise gradients."""
        self.weights: list[tuple[str, Tensor]] = []
        self.frozen_upstream_weights: list[tuple[str, Tensor]] = []
        self.statistics: dict[str, Tensor] = {}
        self.outside_statistics: list[tuple[list[Tensor], list[Tensor]]] = []
        self._state_tensors: list[Tensor] = []  # all state of the modules, whether or not it is averaged
        if not are_weights:
            # Bare gradients are replaced with their weights. A module of gradients knows its weights itself.
            gradients = {name: g for name, g in leaves.items() if isinstance(g, Tensor)}
            weights = sources.find(list(gradients.values()))
            leaves = {**leaves, **dict(zip(gradients, weights, strict=True))}
        self.first_leaf = next(iter(leaves.values()), None)
        for name, x in leaves.items():
            if isinstance(x, Module):
                self._add_module(name, Walk(x))
            elif isinstance(x, Tensor) and not (isinstance(x, Variable) and x._is_state):
                self.weights.append((f"parameter {name or 0}", x))
        self._add_nearby_layers()

    def _add_module(self, prefix: str, walk: Walk) -> None:
        """Add the weights and statistics of a model, or of the model that a module of gradients came from."""
        # The indices of the leaves whose layer is a `BatchNorm` in training mode.
        averaged_indices = {n for x, _, n in walk.leaf_locations if isinstance(x, BatchNorm) and x.training}
        for n, (path, role, origin) in enumerate(zip(walk.paths, walk.roles, walk.origins, strict=True)):
            # The origin of a weight is the weight itself, and the origin of a gradient is its weight. Under `jit`, an
            # argument may have a different origin in each call, and is then skipped.
            x, varies_by_call = origins.resolve(origin)
            if x is None or varies_by_call:
                continue
            name = f"{prefix}.{state_key(path)}".lstrip(".")
            if role in (Role.PARAMETER, Role.FROZEN):
                self.weights.append((name, x))
            elif role is Role.STATE:
                self._state_tensors.append(x)
                if n in averaged_indices:
                    self.statistics[f"the statistic {name}"] = x

    def _add_nearby_layers(self) -> None:
        """Add the statistics and the frozen layers that a list of parameters, or a part of a model, leaves out."""
        # Each chain is a tensor followed by its originals outside the running transforms. The weights come first.
        chains = proxy_chains([x for _, x in self.weights] + self._state_tensors)
        seen_ids = {id(x) for chain in chains for x in chain}

        def take_unseen(
            named_chains: Iterable[tuple[str, WeakProxyChain]], layer_name: str
        ) -> list[tuple[str, Tensor]]:
            """Return the tensors that have not been added yet, with their full names, and mark them as seen."""
            cells = [(f"{name} of {layer_name}", innermost_live_cell(chain)) for name, chain in named_chains]
            unseen = [(name, x) for name, x in cells if isinstance(x, Tensor) and id(x) not in seen_ids]
            seen_ids.update(id(x) for _, x in unseen)
            return unseen

        for (name, _), chain in zip(self.weights, chains, strict=False):
            for n, layer in enumerate(layer_calls.own_and_upstream_layers(chain[-1])):
                is_upstream = n > 0  # the first layer is the weight's own
                position = f"at place {n} before {name}" if is_upstream else f"of {name}"
                layer_name = f"the {layer.class_name} {position}"
                # If a `pmap` may have given each rank its own slice of a weight, frozen weights need not be equal.
                if is_upstream and not job.may_split_weights:
                    self.frozen_upstream_weights += take_unseen(layer.weights.items(), layer_name)
                # An upstream layer with frozen weights is skipped: it may belong to a model that only some ranks run.
                if not (is_upstream and layer.weights):
                    numbered = [(f"statistic {k}", statistic) for k, statistic in enumerate(layer.statistics)]
                    self.statistics.update(take_unseen(numbered, layer_name))
        if not self.weights:
            return
        # Any other layer that has updated its statistics may have run on only some ranks. See `running_statistics.py`.
        for update in layer_calls.take_statistics_updates(chains[0][-1]):
            statistics = [x for _, x in take_unseen([("", statistic) for statistic in update.statistics], "")]
            if not statistics:
                continue
            device = statistics[0].device
            cells = map(innermost_live_cell, update.weights)
            weights = [x for x in cells if isinstance(x, Tensor) and x.device == device]
            if weights:
                self.outside_statistics.append((statistics, weights))
