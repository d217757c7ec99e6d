"""Arrays in memory as the source of a data set, and the making of batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from wengert.arrays.shaping import stack
from wengert.core import tree
from wengert.core.dtypes import float32, float64
from wengert.core.shapes import as_positive_int, checked_shape
from wengert.core.tree import Tree
from wengert.data.digests import checksum
from wengert.tensors.operands import is_array, result_dtype, to_value
from wengert.tensors.reading import concrete
from wengert.tensors.scopes import default_dtype
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.locks import CachedProperty

_TEXT = (str, bytes)
_PADDED = "padded_batch"
_COARSE = 2.0**20  # from here on, float32 cannot tell tenths apart
_WHOLE = 2.0**24  # nor whole numbers


def _is_column(x: object) -> bool:
    """A list is data, as it is for NumPy. Tuples and dicts are structure."""
    return isinstance(x, list | range)


def _precisely(convert: Callable[[], Tensor], data: Sequence[object]) -> Tensor:
    """The tensor that `convert` makes of `data`, but in float64 if float32 would round a large Python number."""
    narrow = convert()
    if narrow.dtype != float32 or all(isinstance(x, np.ndarray) for x in data):
        return narrow
    if any(isinstance(x, Tensor) for x in data) or not (is_large := abs(narrow.numpy()) >= _COARSE).any():
        return narrow
    with default_dtype(float64):
        wide = convert()
    # A timestamp that happens to be exact must not give its batch another dtype than the other batches have.
    is_rounded = (wide.numpy() != narrow.numpy()) | (abs(wide.numpy()) >= _WHOLE)
    return wide if (is_large & is_rounded & np.isfinite(wide.numpy())).any() else narrow


class Columns:
    """A snapshot of a tree of arrays of one length."""

    def __init__(self, data: object) -> None:
        caller, (leaves, self.structure) = "from_tensor_slices", tree.flatten(data, _is_column)
        names = [f"data{path}" for path in self.structure.paths()]
        self.arrays = [_column(leaf, f"{caller}: {name}") for leaf, name in zip(leaves, names, strict=True)]
        lengths = {x.shape[:1]: f"{name} has shape {x.shape}" for name, x in zip(names, self.arrays, strict=True)}
        if len(lengths) != 1 or () in lengths:
            raise ValueError(
                f"{caller}: the arrays need one first axis, but {' and '.join(lengths.values()) or 'there are none'}"
            )
        self.length = len(self.arrays[0])

    @CachedProperty
    def checksum(self) -> int:
        return checksum(self.arrays)

    def row(self, position: int) -> Tree:
        parts = [x[position] if x.dtype == object else wrap(np.array(x[position])) for x in self.arrays]
        return tree.build(self.structure, iter(parts))

    def rows(self, positions: Sequence[int]) -> Tree:
        picked = [x.take(positions, 0) for x in self.arrays]
        return tree.build(self.structure, (x.tolist() if x.dtype == object else wrap(x) for x in picked))


def _column(leaf: object, where: str) -> np.ndarray:
    if isinstance(leaf, list | np.ndarray) or hasattr(leaf, "iloc"):
        items = leaf if isinstance(leaf, list) else np.asarray(leaf)
        if (not isinstance(items, np.ndarray) or items.ndim == 1) and len(items) and _holds_text(items):
            return np.array(items if isinstance(items, list) else items.tolist(), object)
    try:
        value = to_value(_precisely(partial(as_tensor, leaf, where), [leaf]).detach(), where)
    except ValueError as error:
        raise ValueError(f"{error}. For arrays side by side use a tuple, and for unequal ones from_generator") from None
    return concrete(value)


def _holds_text(items: Sequence[object] | np.ndarray) -> bool:
    return all(isinstance(x, _TEXT) or hasattr(x, "__fspath__") for x in items)


def _is_vector(x: object) -> bool:
    return isinstance(x, list) and all(isinstance(item, int | float | np.number) or _is_vector(item) for item in x)


def _transposed(elements: Sequence[object], caller: str) -> tuple[list[list[object]], tree.Structure]:
    """For each leaf, its values in all the elements. A list of numbers is one leaf."""
    first, structure = tree.flatten(elements[0], _is_vector)
    complaint = f"{caller}: an element differs from the first of its batch"
    rows = [first, *[tree.subtrees(structure, element, complaint) for element in elements[1:]]]
    return list(map(list, zip(*rows, strict=True))), structure


def _is_data(x: object) -> bool:
    return (is_array(x) or isinstance(x, list)) and not isinstance(x, _TEXT)


def stacked(elements: Sequence[object]) -> Tree:
    """Arrays and numbers become one tensor. Other leaves, such as strings, become a list."""
    columns, structure = _transposed(elements, "batch")

    def join(column: list[Tree], path: str) -> object:
        return _precisely(partial(_stacked, column, path), column) if _is_data(column[0]) else column

    return tree.build(structure, map(join, columns, structure.paths()))


def _stacked(column: Sequence[object], path: str) -> Tensor:
    if all(isinstance(x, int | float) for x in column):
        return as_tensor(column, "batch")
    parts = [as_tensor(x, "batch") for x in column]
    if len(shapes := dict.fromkeys(x.shape for x in parts)) > 1:
        found = " and ".join(map(str, list(shapes)[:3]))
        raise ValueError(f"batch: element{path} has the shapes {found}; use padded_batch")
    return stack(parts)


def padded(elements: Sequence[object], padding_values: object, multiples: object) -> Tree:
    columns, structure = _transposed(elements, _PADDED)
    like = tree.unflatten(structure, [0] * len(columns))
    fills = tree.spread(padding_values, like, f"{_PADDED}: padding_values does not match the elements")
    steps = tree.spread(multiples, like, f"{_PADDED}: pad_to_multiple does not match the elements")
    arrays = sum(isinstance(first, list) or getattr(first, "ndim", 0) > 0 for first, *_ in columns)
    is_meant = tree.kind_of(multiples) is not None or arrays == 1

    def join(column: list[Tree], path: str, fill: Tree, step: object) -> object:
        if not _is_data(column[0]):
            return column
        multiple = as_positive_int(1 if step is None else step, _PADDED, "pad_to_multiple")

        def convert() -> Tensor:
            parts = [as_tensor(x, _PADDED).detach() for x in column]
            return _filled(parts, _sizes(parts, multiple, is_meant, path), fill or 0, path)

        return _precisely(convert, column)

    return tree.build(structure, map(join, columns, structure.paths(), fills, steps))


def _sizes(parts: Sequence[Tensor], step: int, is_meant: bool, path: str) -> list[int]:
    if len(counts := {x.ndim for x in parts}) > 1:
        raise ValueError(f"{_PADDED}: element{path} has {' and '.join(map(str, counts))} axes")
    axes = list(map(set, zip(*[x.shape for x in parts], strict=True)))
    rounded = [n for n, sizes in enumerate(axes) if len(sizes) > 1] or [0] * is_meant
    return [-(-max(sizes) // step) * step if n in rounded else max(sizes) for n, sizes in enumerate(axes)]


def _filled(parts: Sequence[Tensor], sizes: list[int], fill: Tree, path: str) -> Tensor:
    dtype = result_dtype(_PADDED, [x for x in parts if x.size] or parts)  # an empty list has no dtype to speak of
    fill = fill if any(list(x.shape) != sizes for x in parts) else 0
    value = concrete(to_value(fill, _PADDED, dtype))
    if dtype.kind in "biu" and value != fill:
        raise ValueError(f"{_PADDED}: element{path} is {dtype}, which the padding value {fill} does not fit")
    batch = np.full(checked_shape((len(parts), *sizes), _PADDED), value)
    for n, x in enumerate(parts):
        batch[n, ...][tuple(slice(size) for size in x.shape)] = x.numpy()
    return wrap(batch)
