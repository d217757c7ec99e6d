"""Which numbers of a linear program depend on which others, as a graph, and the pattern that follows from it.

Each distinct number is a site. An array of the program is an array of sites, so that an op which only moves or scales
numbers costs nothing. One that adds makes a layer of new sites.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from wengert.core.shapes import Shape

ZERO = 0  # the site of a number that depends on nothing. An array that is filled with zeros has it
MOST_ENTRIES = 2**29
Edges = tuple[np.ndarray, np.ndarray]  # the sites that depend, and those on which they do


def too_dense() -> MemoryError:
    return MemoryError(
        f"sparse_jacobian: the pattern has over {MOST_ENTRIES:,} entries; a sum over all unknowns that enters every "
        "result makes it dense, so make that sum one more unknown, or use wg.jvp for products with the matrix"
    )


def matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array[np.bool_]:
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


class Network:
    def __init__(self) -> None:
        self.starts = [0, 1]  # the first site of each layer, and then the end
        self.edges: list[Edges] = []

    def layer(self, shape: Shape) -> np.ndarray:
        """New sites, to be connected before any later layer is."""
        self.starts.append(self.starts[-1] + math.prod(shape))
        if self.starts[-1] > 2**31 - 1:
            raise too_dense()
        return np.arange(*self.starts[-2:], dtype=np.int32).reshape(shape)

    def connect(self, later: np.ndarray, earlier: np.ndarray) -> None:
        """They broadcast."""
        later, earlier = np.broadcast_arrays(later, earlier)
        if later.size > MOST_ENTRIES:
            raise too_dense()
        is_edge = earlier != ZERO
        self.edges.append((later[is_edge], earlier[is_edge]))

    def union(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        if len(parts) == 1:
            return np.broadcast_to(parts[0], shape)
        sites = self.layer(np.broadcast_shapes(*[part.shape for part in parts]))
        for part in parts:
            self.connect(sites, part)
        return np.broadcast_to(sites, shape)

    def along(self, x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """The union over `axes`, which are kept at size 1."""
        if all(x.shape[axis] == 1 for axis in axes):
            return x
        sites = self.layer(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))
        self.connect(sites, x)
        return sites

    def pattern(self, outputs: np.ndarray, inputs: np.ndarray) -> csr_array[np.bool_]:
        """A row for each of `outputs`, and a column for each of `inputs`, which are the first layer.

        What lies between may be dense seen from one end and sparse from the other, as after `x - mean(x)` and before a
        sum. So both ends are tried, within a budget that grows.
        """
        ends = self.layer((outputs.size,))
        self.connect(ends, outputs.reshape(-1))
        last, layers = self.starts[-1] - 1, list(itertools.pairwise(self.starts))[2:]
        later, earlier = self._needed(layers)
        budget = 16 * (len(later) + inputs.size + outputs.size)
        mirrored = [
            (last + 1 - stop, last + 1 - start) for start, stop in reversed([tuple(self.starts[1:3]), *layers[:-1]])
        ]
        while outputs.size and inputs.size:
            if (found := _reach((later, earlier), range(1, 1 + inputs.size), layers, budget)) is not None:
                return found
            if (
                found := _reach(_by_site(last - earlier, last - later), range(outputs.size), mirrored, budget)
            ) is not None:
                return csr_array(found[::-1, ::-1].T)
            if budget > MOST_ENTRIES:
                raise too_dense()
            budget *= 4
        return csr_array((outputs.size, inputs.size), dtype=bool)

    def _needed(self, layers: Sequence[tuple[int, int]]) -> Edges:
        """The edges that lead to the last layer, in order."""
        later, earlier = _by_site(*map(np.concat, zip(*self.edges, strict=True)))
        self.edges.clear()
        is_needed = np.arange(self.starts[-1]) >= self.starts[-2]
        for start, stop in np.searchsorted(later, np.array(layers, np.int32))[::-1]:
            is_needed[earlier[start:stop][is_needed[later[start:stop]]]] = True
        return later[is_needed[later]], earlier[is_needed[later]]


def _by_site(later: np.ndarray, earlier: np.ndarray) -> Edges:
    order = np.argsort(later, stable=True)
    return later[order], earlier[order]


def _reach(edges: Edges, sources: range, layers: Sequence[tuple[int, int]], budget: int) -> csr_array[np.bool_] | None:
    """The `sources` that each site of the last layer depends on, or None if a layer may have over `budget` entries."""
    later, earlier = edges
    width, used = len(sources), len(sources)
    columns = np.arange(width, dtype=np.int32)  # the rows of all sites so far, one after the other
    firsts, counts = np.zeros((2, layers[-1][1]), np.int64)
    firsts[sources.start : sources.stop], counts[sources.start : sources.stop] = columns, 1
    for (start, stop), (first, end) in zip(layers, np.searchsorted(later, np.array(layers, np.int32)), strict=True):
        rows, (read, positions) = later[first:end] - start, np.unique(earlier[first:end], return_inverse=True)
        if np.minimum(np.bincount(rows, counts[read][positions]), width).sum() > min(budget, MOST_ENTRIES):
            return None
        ends = np.concat([[0], np.cumsum(counts[read])])
        picked = columns[np.repeat(firsts[read] - ends[:-1], counts[read]) + np.arange(ends[-1])]
        known = csr_array((np.ones(len(picked), bool), picked, ends), (len(read), width))
        found: csr_array[np.bool_] = matrix(rows, positions, (stop - start, len(read))) @ known
        if used + found.nnz > len(columns):
            columns = np.concat([columns[:used], np.empty(used + found.nnz, np.int32)])
        columns[used : used + found.nnz] = found.indices
        firsts[start:stop], counts[start:stop] = used + found.indptr[:-1].astype(np.int64), np.diff(found.indptr)
        used += found.nnz
    return found
