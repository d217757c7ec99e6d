"""The graph of which scalars in a linear program depend on which, and the sparsity pattern that follows from it.

Each distinct scalar is a node, identified by an integer. An array of the program is represented by an int32 array of
nodes, so an op that only moves or scales elements adds nothing to the graph. An op that adds elements together creates
a layer: a range of new nodes, with edges to the nodes of earlier layers that they depend on.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from wengert.core.shapes import Shape

ZERO = 0  # the node of a scalar that depends on nothing, so that `np.zeros` makes an array of such scalars
MAX_ENTRIES = 2**29
Edges = tuple[np.ndarray, np.ndarray]  # `(later, earlier)`: node `later[i]` depends on node `earlier[i]`


def too_dense_error() -> MemoryError:
    return MemoryError(
        f"sparse_jacobian: the pattern has over {MAX_ENTRIES:,} entries; a sum over all unknowns that enters every "
        "result makes it dense, so make that sum one more unknown, or use wg.jvp for products with the matrix"
    )


def _bool_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array[np.bool_]:
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


class DependencyGraph:
    """A directed acyclic graph in layers. Layer 0 is the node `ZERO`, and the first added layer holds the inputs."""

    def __init__(self) -> None:
        self.layer_starts = [0, 1]  # the first node of each layer, followed by the number of nodes
        self.edges: list[Edges] = []

    def add_layer(self, shape: Shape) -> np.ndarray:
        """Return an array of new nodes. The caller must `connect` them before connecting any later layer."""
        self.layer_starts.append(self.layer_starts[-1] + math.prod(shape))
        if self.layer_starts[-1] > 2**31 - 1:
            raise too_dense_error()
        return np.arange(*self.layer_starts[-2:], dtype=np.int32).reshape(shape)

    def connect(self, later: np.ndarray, earlier: np.ndarray) -> None:
        """Make each node in `later` depend on the matching node in `earlier`. The two arrays broadcast together."""
        later, earlier = np.broadcast_arrays(later, earlier)
        if later.size > MAX_ENTRIES:
            raise too_dense_error()
        is_edge = earlier != ZERO
        self.edges.append((later[is_edge], earlier[is_edge]))

    def union(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        """Return nodes of `shape` that depend elementwise on all of `parts`, as their sum would."""
        if len(parts) == 1:
            return np.broadcast_to(parts[0], shape)
        nodes = self.add_layer(np.broadcast_shapes(*[part.shape for part in parts]))
        for part in parts:
            self.connect(nodes, part)
        return np.broadcast_to(nodes, shape)

    def union_along(self, x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """Return nodes that depend on `x` as its sum over `axes` would. The axes are kept with size 1."""
        if all(x.shape[axis] == 1 for axis in axes):
            return x
        nodes = self.add_layer(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))
        self.connect(nodes, x)
        return nodes

    def pattern(self, outputs: np.ndarray, inputs: np.ndarray) -> csr_array[np.bool_]:
        """Return the matrix that says which `inputs` (columns) each of `outputs` (rows) depends on.

        An intermediate layer may depend on nearly all inputs and yet affect few outputs, as `x - mean(x)` does in
        `sum(x - mean(x))`. It may also depend on few inputs and affect nearly all outputs. So the search is tried from
        the inputs and then from the outputs, with a memory budget that grows until one direction succeeds. The graph
        cannot be used afterwards.
        """
        self.connect(self.add_layer((outputs.size,)), outputs.reshape(-1))
        _, input_layer, *layers = itertools.pairwise(self.layer_starts)
        later, earlier = self._take_live_edges(layers)
        # Numbering the nodes from the end reverses the graph, and makes the outputs its first layer.
        last = self.layer_starts[-1] - 1
        reversed_layers = [(last + 1 - stop, last + 1 - start) for start, stop in reversed([input_layer, *layers[:-1]])]
        budget = 16 * (len(later) + inputs.size + outputs.size)  # matrix entries, at first 16 times the graph's size
        while outputs.size and inputs.size:
            forward = _reachable_sources((later, earlier), range(1, 1 + inputs.size), layers, budget)
            if forward is not None:
                return forward
            backward = _reachable_sources(
                _sort_edges(last - earlier, last - later), range(outputs.size), reversed_layers, budget
            )
            if backward is not None:
                return csr_array(backward[::-1, ::-1].T)
            if budget > MAX_ENTRIES:
                raise too_dense_error()
            budget *= 4
        return csr_array((outputs.size, inputs.size), dtype=bool)

    def _take_live_edges(self, layers: Sequence[tuple[int, int]]) -> Edges:
        """Remove all edges from the graph, and return those that the last layer depends on, sorted by later node."""
        later, earlier = _sort_edges(*map(np.concat, zip(*self.edges, strict=True)))
        self.edges.clear()
        is_live = np.arange(self.layer_starts[-1]) >= self.layer_starts[-2]
        for start, stop in np.searchsorted(later, np.array(layers, np.int32))[::-1]:
            is_edge_live = is_live[later[start:stop]]
            is_live[earlier[start:stop][is_edge_live]] = True
        return later[is_live[later]], earlier[is_live[later]]


def _sort_edges(later: np.ndarray, earlier: np.ndarray) -> Edges:
    order = np.argsort(later, stable=True)
    return later[order], earlier[order]


def _reachable_sources(
    edges: Edges, sources: range, layers: Sequence[tuple[int, int]], budget: int
) -> csr_array[np.bool_] | None:
    """Return the matrix that says which `sources` each node of the last layer depends on.

    Each layer's matrix is the product of its edges with the rows of the earlier nodes. The result is None if the matrix
    of some layer might have more than `budget` entries. `edges` must be sorted by later node.
    """
    later, earlier = edges
    width = len(sources)
    # The rows of all nodes so far share one buffer: node `n` has `row_lengths[n]` columns from `row_starts[n]` on.
    columns = np.arange(width, dtype=np.int32)
    columns_used = width
    row_starts, row_lengths = np.zeros((2, layers[-1][1]), np.int64)
    row_starts[sources.start : sources.stop] = columns
    row_lengths[sources.start : sources.stop] = 1
    edge_ranges = np.searchsorted(later, np.array(layers, np.int32))
    for (start, stop), (first_edge, end_edge) in zip(layers, edge_ranges, strict=True):
        edge_rows = later[first_edge:end_edge] - start
        parents, edge_parents = np.unique(earlier[first_edge:end_edge], return_inverse=True)
        lengths = row_lengths[parents]
        # A row has at most as many entries as the rows of its parents together, and at most `width`.
        max_row_lengths = np.minimum(np.bincount(edge_rows, lengths[edge_parents]), width)
        if max_row_lengths.sum() > min(budget, MAX_ENTRIES):
            return None
        indptr = np.concat([[0], np.cumsum(lengths)])
        indices = columns[np.repeat(row_starts[parents] - indptr[:-1], lengths) + np.arange(indptr[-1])]
        parent_rows = csr_array((np.ones(len(indices), bool), indices, indptr), (len(parents), width))
        rows: csr_array[np.bool_] = _bool_matrix(edge_rows, edge_parents, (stop - start, len(parents))) @ parent_rows
        if columns_used + rows.nnz > len(columns):
            columns = np.concat([columns[:columns_used], np.empty(columns_used + rows.nnz, np.int32)])
        columns[columns_used : columns_used + rows.nnz] = rows.indices
        row_starts[start:stop] = columns_used + rows.indptr[:-1].astype(np.int64)
        row_lengths[start:stop] = np.diff(rows.indptr)
        columns_used += rows.nnz
    return rows
