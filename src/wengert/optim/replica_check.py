"""The check that, in data-parallel training, an optimizer step leaves the weights equal on all ranks.

`average_gradients` compares the weights whose gradients it averages. The step that follows may update other weights
too, with gradients that nobody averaged, and those weights would silently diverge. So that step has the ranks compare
those weights too. A step that follows no averaging is taken to be local to its rank, and is not checked.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Mapping

from wengert.core.shapes import Shape
from wengert.core.world import job
from wengert.tensors.cell import Cell
from wengert.tensors.gradient_sources import proxy_chains, sources
from wengert.tensors.tensor import Tensor
from wengert.transforms.replicas import require_equal

UNEQUAL_WEIGHTS_REMEDY = (
    "call wg.distributed.broadcast(model) after making or loading weights, a new layer's too, average the gradients of "
    "all of them, and step the same optimizers with the same options in the same order; for weights that are meant to "
    "differ, use an optimizer of their own, or pmean in a pmap"
)


class AveragingLog:
    """The record of the calls of `average_gradients` that no optimizer step has followed yet."""

    def __init__(self) -> None:
        self._compared_weights = weakref.WeakValueDictionary[int, Cell]()  # by id
        # If the latest call could not find the weights behind its gradients, the shapes of those gradients.
        self._gradient_shapes: Counter[Shape] | None = None

    def record(self, weights: Iterable[Tensor], gradients: Iterable[Tensor]) -> None:
        """Record that `gradients` have been averaged, and that `weights` were compared among the ranks."""
        # A proxy chain leads from a tensor, as a transform sees it, to the original outside all transforms.
        originals = {id(chain[-1]): chain[-1] for chain in proxy_chains(weights)}
        self._compared_weights.update(originals)
        self._gradient_shapes = None if originals else Counter(g.shape for g in gradients)

    def check_step(self, caller: str, updated: Mapping[str, Tensor]) -> None:
        """If a step follows an averaging, have the ranks compare the `updated` weights that are not yet compared."""
        originals = [chain[-1] for chain in proxy_chains(updated.values())]
        was_compared = [self._compared_weights.pop(id(x), None) is not None for x in originals]
        shapes = Counter(x.shape for x in updated.values())
        # If the averaging did not know its weights, a step is taken to follow it if the step updates a weight of
        # the same shape for every averaged gradient.
        covers_averaged_shapes = self._gradient_shapes and self._gradient_shapes <= shapes
        follows_averaging = any(was_compared) or covers_averaged_shapes
        if not follows_averaging:
            # `sources` remembers the weights of the latest backward pass, to match averaged gradients to them by shape.
            # This step has used up that pass's gradients, so a later averaging must not be matched to those weights.
            sources.forget_latest()
            return
        # With `may_split_weights`, each rank may hold its own shard of a weight. Weights are then compared only if the
        # shapes show that all their gradients were averaged.
        if self._gradient_shapes == shapes or not job.may_split_weights:
            uncompared = [item for item, skip in zip(updated.items(), was_compared, strict=True) if not skip]
            require_equal(caller, uncompared, UNEQUAL_WEIGHTS_REMEDY)
        self._gradient_shapes = None


averaging_log = AveragingLog()
