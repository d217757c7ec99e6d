"""The check that an optimizer keeps the ranks' weights equal, when its gradients were averaged before its step."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Mapping

from wengert.core.shapes import Shape
from wengert.core.world import job
from wengert.tensors.cell import Cell
from wengert.tensors.gradient_sources import sources, with_originals
from wengert.tensors.tensor import Tensor
from wengert.transforms.replicas import require_equal

REMEDY = (
    "call wg.distributed.broadcast(model) after making or loading weights, a new layer's too, average the gradients of "
    "all of them, and step the same optimizers with the same options in the same order; for weights that are meant to "
    "differ, use an optimizer of their own, or pmean in a pmap"
)


class Averagings:
    """What `average_gradients` has been given since the last step that followed it."""

    def __init__(self) -> None:
        self._checked = weakref.WeakValueDictionary[int, Cell]()
        self._shapes: Counter[Shape] | None = None  # of the latest gradients whose weights were unknown

    def note(self, weights: Iterable[Tensor], gradients: Iterable[Tensor]) -> None:
        originals = {id(chain[-1]): chain[-1] for chain in with_originals(weights)}
        self._checked.update(originals)
        self._shapes = None if originals else Counter(g.shape for g in gradients)

    def check_step(self, caller: str, stepped: Mapping[str, Tensor]) -> None:
        """Report the weights that the averaging did not check. A step that follows no averaging is the rank's own."""
        originals = [chain[-1] for chain in with_originals(stepped.values())]
        is_checked = [self._checked.pop(id(x), None) is not None for x in originals]
        shapes = Counter(x.shape for x in stepped.values())
        if not any(is_checked) and not (self._shapes and self._shapes <= shapes):
            sources.forget_latest()
            return
        if self._shapes == shapes or not job.may_split_weights:
            require_equal(caller, [x for x, skip in zip(stepped.items(), is_checked, strict=True) if not skip], REMEDY)
        self._shapes = None


averagings = Averagings()
