"""The tensors that gradients were taken with respect to. Ranks compare those when they average the gradients."""

import weakref
from collections.abc import Iterable, Sequence

from wengert.core.shapes import Shape
from wengert.tensors.cell import Cell, tag_of
from wengert.tensors.frames import thread_state
from wengert.utils.weak_identity_map import WeakIdentityMap

Source = list[weakref.ref[Cell]]  # a cell, and then its originals outside each enclosing transform


def with_originals(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Each cell, followed by the cells that it stands for outside the running transforms."""
    outer = {id(loan.proxy): loan.original for frame in thread_state.frame.stack() for loan in frame.captures.values()}
    chains = [[x] for x in cells]
    for chain in chains:
        while id(chain[-1]) in outer:
            chain.append(outer[id(chain[-1])])
    return chains


def resolved(source: Source) -> Cell | None:
    """The innermost of the cells whose transform is still running."""
    cells = (reference() for reference in source)
    return next((x for x in cells if x is not None and not tag_of(x).recorder.closed), None)


class Sources:
    """Only a job of several ranks fills it."""

    def __init__(self) -> None:
        self._by_gradient = WeakIdentityMap[object, Source]()
        self._latest: list[tuple[Shape, Source]] = []
        self.passes = 0  # backward passes so far

    def note(self, gradients: Iterable[object], variables: Iterable[object]) -> None:
        """Record the results of one backward pass."""
        pairs = [(g, x) for g, x in zip(gradients, variables, strict=True) if g is not None and isinstance(x, Cell)]
        self._latest, self.passes = [], self.passes + 1
        for (g, x), chain in zip(pairs, with_originals(x for _, x in pairs), strict=True):
            self._by_gradient[g] = source = list(map(weakref.ref, chain))
            self._latest.append((x._value.shape, source))

    def forget_latest(self) -> None:
        self._latest = []

    def of(self, gradients: Sequence[Cell]) -> list[Cell | None]:
        """Gradients that have since been scaled, clipped or returned by `jit` are recognised by their shapes."""
        found = [self._by_gradient.get(g) or [] for g in gradients]
        if not any(found) and sorted(g._value.shape for g in gradients) == sorted(shape for shape, _ in self._latest):
            found = [source for _, source in self._latest]
        return list(map(resolved, found))


sources = Sources()
