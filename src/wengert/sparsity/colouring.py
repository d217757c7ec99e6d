"""Which columns, or rows, of a sparse matrix can be computed in one product."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array


class Colours(NamedTuple):
    """Of each column and of each row, or -1. A row without one gets its entries from the columns."""

    columns: np.ndarray
    rows: np.ndarray


def colours(pattern: csr_array[np.bool_], has_forward_mode: bool) -> Colours:
    """Forward mode needs a product for each entry of its longest row, so the longest go to reverse mode."""
    lengths = np.diff(pattern.indptr)
    ranked = np.append(np.sort(lengths)[::-1], 0)
    cut = np.argmin(ranked + 2 * np.arange(len(ranked)))  # a backward pass costs two forward ones
    longest_column = np.bincount(pattern.indices).max(initial=0)
    is_long = lengths > (ranked[cut] if has_forward_mode and ranked[cut] + 2 * cut <= 2 * longest_column else 0)
    rows = np.full(len(lengths), -1, np.int32)
    rows[is_long] = row_colours(csr_array(pattern[np.flatnonzero(is_long)]))
    return Colours(row_colours(csr_array(pattern[np.flatnonzero(~is_long)].T)), rows)


def row_colours(pattern: csr_array[np.bool_]) -> np.ndarray:
    """For each row the least colour that no earlier row with an entry in one of its columns has."""
    taken = [0] * pattern.shape[1]  # in each column, as a set of bits
    columns, found = pattern.indices.data, []
    for start, stop in pairwise(pattern.indptr.data):
        own, used = columns[start:stop], 0
        for column in own:
            used |= taken[column]
        free = ~used & (used + 1)
        for column in own:
            taken[column] |= free
        found.append(free.bit_length() - 1 if own else -1)
    return np.array(found, np.int32)
