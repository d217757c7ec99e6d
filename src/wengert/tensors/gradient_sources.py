"""Remembers the *source* of each gradient, which is the tensor that it was taken with respect to.

`average_gradients` may be given only gradients, yet it must check that the ranks hold equal weights. So in a job of
several ranks, every backward pass records its gradients' sources here. A source may be a proxy that ends with its
transform, so it is stored as a *proxy chain*: the cell itself, then the cell that it is a proxy for, and so on out to
the original.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

from wengert.core.shapes import Shape
from wengert.tensors.cell import Cell, tag_of
from wengert.tensors.frames import thread_state
from wengert.utils.weak_identity_map import WeakIdentityMap

WeakProxyChain = list[weakref.ref[Cell]]  # A proxy chain that keeps none of its cells alive.


def proxy_chains(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Return the proxy chain of each cell. The last item of a chain is the original."""
    captures = (capture for frame in thread_state.frame.stack() for capture in frame.captures.values())
    original_by_proxy_id = {id(capture.proxy): capture.original for capture in captures}
    chains = [[x] for x in cells]
    for chain in chains:
        while id(chain[-1]) in original_by_proxy_id:
            chain.append(original_by_proxy_id[id(chain[-1])])
    return chains


def innermost_live_cell(chain: WeakProxyChain) -> Cell | None:
    """Return the innermost cell of `chain` that still exists and whose transform has not ended."""
    cells = (reference() for reference in chain)
    # A frame's recorder, which builds its autograd graph, is closed when the transform ends.
    return next((x for x in cells if x is not None and not tag_of(x).recorder.closed), None)


class GradientSources:
    """The table from gradients to their sources. It stays empty in a single process."""

    def __init__(self) -> None:
        self._by_gradient = WeakIdentityMap[object, WeakProxyChain]()
        # The sources of the latest backward pass, with their shapes.
        self._latest: list[tuple[Shape, WeakProxyChain]] = []
        self.passes = 0  # The number of backward passes so far.

    def record(self, gradients: Iterable[object], variables: Iterable[object]) -> None:
        """Record the gradients of one backward pass, and the variables that they were taken with respect to."""
        pairs = [(g, x) for g, x in zip(gradients, variables, strict=True) if g is not None and isinstance(x, Cell)]
        self.passes += 1
        self._latest = []
        for (g, x), chain in zip(pairs, proxy_chains(x for _, x in pairs), strict=True):
            weak_chain = list(map(weakref.ref, chain))
            self._by_gradient[g] = weak_chain
            self._latest.append((x._value.shape, weak_chain))

    def forget_latest(self) -> None:
        self._latest = []

    def find(self, gradients: Sequence[Cell]) -> list[Cell | None]:
        """Return the source of each gradient, or None where it is unknown.

        Gradients that have been scaled, clipped or returned by `jit` are new tensors, which the table does not know. If
        their shapes are those of the latest backward pass, this returns that pass's sources, in that pass's order.
        """
        chains = [self._by_gradient.get(g) or [] for g in gradients]
        if not any(chains) and sorted(g._value.shape for g in gradients) == sorted(shape for shape, _ in self._latest):
            chains = [chain for _, chain in self._latest]
        return list(map(innermost_live_cell, chains))


sources = GradientSources()
