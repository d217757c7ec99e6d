"""Graph coloring, which groups the columns or rows of a sparse Jacobian that one jvp or vjp can compute together.

Columns that have no nonzero row in common get the same color. One jvp, with a tangent of 1 for each of those columns,
then gives all their entries. Rows and vjps work the same way.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array


class Coloring(NamedTuple):
    """The color of each column and of each row, or -1 for none. A row without a color gets its entries from jvps."""

    columns: np.ndarray
    rows: np.ndarray


def color_jacobian(pattern: csr_array[np.bool_], has_forward_mode: bool) -> Coloring:
    """Divide the rows of `pattern` between forward and reverse mode, and color both parts.

    Forward mode needs at least one jvp for each entry of its longest row, so the longest rows go to reverse mode. All
    rows go there if that looks cheaper, or if the function has no forward mode.
    """
    lengths = np.diff(pattern.indptr)
    descending = np.append(np.sort(lengths)[::-1], 0)
    # The estimated cost if the n longest rows go to reverse mode. A vjp costs about two jvps.
    costs = descending + 2 * np.arange(len(descending))
    best = np.argmin(costs)
    # Reverse mode alone needs at least one vjp for each entry of the longest column.
    reverse_only_cost = 2 * np.bincount(pattern.indices).max(initial=0)
    max_forward_length = descending[best] if has_forward_mode and costs[best] <= reverse_only_cost else 0
    is_reverse = lengths > max_forward_length
    row_colors = np.full(len(lengths), -1, np.int32)
    row_colors[is_reverse] = color_rows(csr_array(pattern[np.flatnonzero(is_reverse)]))
    column_colors = color_rows(csr_array(pattern[np.flatnonzero(~is_reverse)].T))
    return Coloring(column_colors, row_colors)


def color_rows(pattern: csr_array[np.bool_]) -> np.ndarray:
    """Give each row the lowest color that no earlier row with a column in common has. An empty row gets -1."""
    colors_in_column = [0] * pattern.shape[1]  # Bit `c` is set if a row of color `c` has an entry in the column.
    columns = pattern.indices.data  # a memoryview, which is faster to iterate over than an array
    colors = []
    for start, stop in pairwise(pattern.indptr.data):
        row = columns[start:stop]
        used = 0
        for column in row:
            used |= colors_in_column[column]
        lowest_free_bit = ~used & (used + 1)
        for column in row:
            colors_in_column[column] |= lowest_free_bit
        colors.append(lowest_free_bit.bit_length() - 1 if row else -1)
    return np.array(colors, np.int32)
