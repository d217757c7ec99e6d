"""Combines a list of elements into one batch, with or without padding.

An element is a tree, such as a tuple or dict of arrays. A *column* is the list of one leaf's values in all elements,
and its `path`, such as `['x']`, names the leaf in error messages.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from wengert.arrays.shaping import stack
from wengert.core import tree
from wengert.core.shapes import as_positive_int, checked_shape
from wengert.core.tree import Tree
from wengert.data.precision import convert_without_rounding
from wengert.tensors.operands import is_array, result_dtype, to_value
from wengert.tensors.reading import concrete_array
from wengert.tensors.tensor import Tensor, as_tensor, wrap


def _is_list_of_numbers(x: object) -> bool:
    """Return whether `x` is a list, possibly nested, that holds only numbers."""
    if not isinstance(x, list):
        return False
    return all(isinstance(item, int | float | np.number) or _is_list_of_numbers(item) for item in x)


def _is_numeric(leaf: object) -> bool:
    return (is_array(leaf) or isinstance(leaf, list)) and not isinstance(leaf, str | bytes)


def _to_columns(elements: Sequence[object], caller: str) -> tuple[list[list[object]], tree.Structure]:
    """Return for each leaf a column of its values in all elements, and the elements' common structure.

    A list of numbers counts as one leaf.
    """
    first_leaves, structure = tree.flatten(elements[0], _is_list_of_numbers)
    error_prefix = f"{caller}: an element differs from the first of its batch"
    rows = [first_leaves, *[tree.flatten_up_to(structure, element, error_prefix) for element in elements[1:]]]
    return list(map(list, zip(*rows, strict=True))), structure


def stack_elements(elements: Sequence[object]) -> Tree:
    """Return a batch in which arrays and numbers are stacked into tensors, and other leaves are collected in lists."""
    columns, structure = _to_columns(elements, "batch")

    def collate(column: list[Tree], path: str) -> object:
        if not _is_numeric(column[0]):
            return column
        return convert_without_rounding(partial(_stack_column, column, path), column)

    return tree.build(structure, map(collate, columns, structure.paths()))


def _stack_column(column: Sequence[object], path: str) -> Tensor:
    if all(isinstance(x, int | float) for x in column):
        return as_tensor(column, "batch")
    tensors = [as_tensor(x, "batch") for x in column]
    shapes = list(dict.fromkeys(x.shape for x in tensors))
    if len(shapes) > 1:
        examples = " and ".join(map(str, shapes[:3]))
        raise ValueError(f"batch: element{path} has the shapes {examples}; use padded_batch")
    return stack(tensors)


def pad_and_stack(elements: Sequence[object], padding_values: object, pad_to_multiple: object) -> Tree:
    """Return a batch as `stack_elements` does, after padding. `Dataset.padded_batch` describes the arguments."""
    columns, structure = _to_columns(elements, "padded_batch")
    template = tree.unflatten(structure, [0] * len(columns))
    fills = tree.broadcast_prefix(padding_values, template, "padded_batch: padding_values does not match the elements")
    multiples = tree.broadcast_prefix(
        pad_to_multiple, template, "padded_batch: pad_to_multiple does not match the elements"
    )
    # An array whose shape does not vary in this batch may be a label of fixed size, or a sequence whose lengths happen
    # to be equal. Its size is rounded up only if `pad_to_multiple` is a tree, or an element has just one array.
    array_count = sum(isinstance(column[0], list) or getattr(column[0], "ndim", 0) > 0 for column in columns)
    is_multiple_a_tree = tree.kind_of(pad_to_multiple) is not None
    always_round = is_multiple_a_tree or array_count == 1

    def collate(column: list[Tree], path: str, fill: Tree, multiple: object) -> object:
        if not _is_numeric(column[0]):
            return column
        step = as_positive_int(1 if multiple is None else multiple, "padded_batch", "pad_to_multiple")

        def convert() -> Tensor:
            tensors = [as_tensor(x, "padded_batch").detach() for x in column]
            return _pad_column(tensors, _padded_shape(tensors, step, always_round, path), fill or 0, path)

        return convert_without_rounding(convert, column)

    return tree.build(structure, map(collate, columns, structure.paths(), fills, multiples))


def _padded_shape(tensors: Sequence[Tensor], multiple: int, always_round: bool, path: str) -> list[int]:
    """Return the largest size of each axis, rounded up to `multiple` on the axes whose size varies.

    If no size varies and `always_round` is set, the first axis is rounded up.
    """
    ndims = {x.ndim for x in tensors}
    if len(ndims) > 1:
        raise ValueError(f"padded_batch: element{path} has {' and '.join(map(str, ndims))} axes")
    sizes_by_axis = [set(sizes) for sizes in zip(*[x.shape for x in tensors], strict=True)]
    shape = [max(sizes) for sizes in sizes_by_axis]
    rounded_axes = [axis for axis, sizes in enumerate(sizes_by_axis) if len(sizes) > 1]
    if not rounded_axes and always_round and shape:
        rounded_axes = [0]
    for axis in rounded_axes:
        shape[axis] += -shape[axis] % multiple
    return shape


def _pad_column(tensors: Sequence[Tensor], shape: list[int], fill: Tree, path: str) -> Tensor:
    """Pad each tensor to `shape` with `fill`, and stack the results."""
    nonempty = [x for x in tensors if x.size]  # An empty list must not turn a batch of integers into floats.
    dtype = result_dtype("padded_batch", nonempty or tensors)
    if all(list(x.shape) == shape for x in tensors):
        fill = 0  # Nothing is padded, so the padding value does not have to fit the dtype.
    fill_value = concrete_array(to_value(fill, "padded_batch", dtype))
    if dtype.kind in "biu" and fill_value != fill:
        raise ValueError(f"padded_batch: element{path} is {dtype}, which the padding value {fill} does not fit")
    batch = np.full(checked_shape((len(tensors), *shape), "padded_batch"), fill_value)
    for n, x in enumerate(tensors):
        batch[n, ...][tuple(slice(size) for size in x.shape)] = x.numpy()
    return wrap(batch)
