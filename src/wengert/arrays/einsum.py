"""`einsum`, computed as a series of batched matrix products.

A label is the character that names an axis in the subscripts.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from wengert.arrays.creation import arange
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import moveaxis, permute_dims
from wengert.core.shapes import MAX_AXES, Shape, broadcasts_to
from wengert.core.sizes.numbers import estimate, open_scopes, provably_equal
from wengert.tensors.operands import ArrayLike
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor

_SUBSCRIPT_PATTERN = re.compile(r"[a-zA-Z ]*+(\.\.\.)?[a-zA-Z ]*+")
# Each axis under `...` gets a label of its own: a character from this code point on, which no user's label can be.
_FIRST_ELLIPSIS_CODE = 0x100


class _Term(NamedTuple):
    """An operand or an intermediate result, with a distinct label for each axis."""

    x: Tensor
    labels: str

    def group_axes(self, *groups: Sequence[str]) -> Tensor:
        """Transpose and reshape the tensor so that each group of labels becomes one axis."""
        x = permute_dims(self.x, [self.labels.index(label) for group in groups for label in group])
        return x.reshape([math.prod(self.sizes(group)) for group in groups])

    def sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def sum_except(self, kept_labels: Collection[str]) -> _Term:
        """Sum over every axis whose label is not in `kept_labels`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept_labels]
        labels = "".join(label for label in self.labels if label in kept_labels)
        return _Term(self.x.sum(axes, dtype=self.x.dtype), labels) if axes else self


def _ellipsis_labels(count: int) -> str:
    """Return labels for `count` axes under `...`. They are numbered from the right, as broadcasting aligns axes."""
    return "".join(chr(_FIRST_ELLIPSIS_CODE + n) for n in reversed(range(count)))


def parse_subscripts(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, dict[str, int]]:
    """Check `subscripts`, and return the labels of each operand, the labels of the result, and each label's size."""
    return (_parse if open_scopes else _cached_parse)(subscripts, shapes)  # Hashing a symbolic size would pin it.


def _parse(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, dict[str, int]]:
    left, arrow, right = subscripts.partition("->")
    specs = left.split(",")
    if len(specs) != len(shapes) or not all(map(_SUBSCRIPT_PATTERN.fullmatch, [*specs, right])):
        raise ValueError(
            f"einsum: {subscripts!r} must have letters and at most one `...` for each of {len(shapes)} operands"
        )
    specs = [spec.replace(" ", "") for spec in specs]
    right = right.replace(" ", "")

    inputs: list[str] = []
    sizes: dict[str, int] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        labels = spec.replace("...", _ellipsis_labels(len(shape) - len(spec) + len("...")))
        if len(labels) != len(shape):
            raise ValueError(f"einsum: {spec!r} must have one letter for each axis of shape {shape}")
        inputs.append(labels)
        for label, size in zip(labels, shape, strict=True):
            # A size of 1 broadcasts between operands, but not between the axes of one operand.
            earlier_size = sizes.get(label, 1)
            is_larger = not provably_equal(size, 1) and broadcasts_to((earlier_size,), (size,))
            if size != shape[labels.index(label)] or not (is_larger or broadcasts_to((size,), (earlier_size,))):
                raise ValueError(
                    f"einsum: in {subscripts!r}, shapes {' and '.join(map(str, shapes))} do not fit together; "
                    "axes with the same letter must have the same size"
                )
            sizes[label] = size if is_larger else earlier_size

    ellipsis = _ellipsis_labels(sum(ord(label) >= _FIRST_ELLIPSIS_CODE for label in sizes))
    if arrow:
        output = right.replace("...", ellipsis)
    else:
        counts = Counter("".join(inputs))
        used_once = sorted(label for label, count in counts.items() if count == 1 and label not in ellipsis)
        output = ellipsis + "".join(used_once)
    if len(set(output)) < len(output) or not set(output) <= sizes.keys():
        raise ValueError(f"einsum: the result of {subscripts!r} must name axes of the operands, each at most once")
    if not set(ellipsis) <= set(output):
        raise ValueError(f"einsum: the result of {subscripts!r} lacks the axes of `...`; add `...` after the `->`")
    if len(output) > MAX_AXES:
        raise ValueError(f"einsum: the result of {subscripts!r} has {len(output)} axes, and the limit is {MAX_AXES}")
    return inputs, output, sizes


_cached_parse = lru_cache(maxsize=256)(_parse)


@lru_cache(maxsize=256)
def _contraction_path(terms: tuple[str, ...], output: str, shapes: tuple[Shape, ...]) -> list[tuple[int, ...]]:
    """Return the positions of the terms to contract at each step. A step replaces them with a new last term."""
    if len(terms) < 3 or any(0 in shape for shape in shapes):
        return [(0, 1)] * (len(terms) - 1)
    import opt_einsum  # imported here so that `import wengert` stays quick

    return list(opt_einsum.contract_path(",".join(terms) + "->" + output, *shapes, shapes=True)[0])


def _as_term(x: Tensor, labels: str, sizes: dict[str, int]) -> _Term:
    """Return an operand as a term: take the diagonal of each repeated label, and drop the axes that only broadcast."""
    for label in dict.fromkeys(labels):
        axes = [axis for axis, other in enumerate(labels) if other == label]
        if len(axes) > 1:
            diagonal_index = (arange(x.shape[axes[0]], device=x.device),) * len(axes)
            x = moveaxis(x, axes, range(len(axes)))[diagonal_index]
            labels = label + labels.replace(label, "")
    full_size_labels = [
        label for label, size in zip(labels, x.shape, strict=True) if provably_equal(size, sizes[label])
    ]
    return _Term(x, labels).sum_except(full_size_labels)


def _contract(a: _Term, b: _Term, kept_labels: set[str]) -> _Term:
    """Multiply two terms, and sum over every label that is not in `kept_labels`."""
    a, b = a.sum_except(kept_labels | set(b.labels)), b.sum_except(kept_labels | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in kept_labels]
    contracted = [label for label in shared if label not in kept_labels]
    rows = [label for label in a.labels if label not in shared]
    columns = [label for label in b.labels if label not in shared]
    left = a.group_axes(batch, rows, contracted)
    right = b.group_axes(batch, contracted, columns)
    product = left @ right if contracted else left * right
    return _Term(product.reshape(a.sizes(batch + rows) + b.sizes(columns)), "".join(batch + rows + columns))


@computes_half_in_float32
def einsum(subscripts: str, /, *operands: ArrayLike) -> Tensor:
    """Compute a sum of products that is written in Einstein notation, as `numpy.einsum` does.

    With three or more operands, opt_einsum chooses the order of the contractions. The result is never a view.

    Args:
        subscripts: A letter for each axis of each operand, with commas between operands, and optionally `->` and the
            letters of the result. Letters that the result lacks are summed over. Without `->`, the result has the
            letters that occur once, in alphabetical order. `...` stands for any number of axes, which broadcast.
        *operands: The tensors, which are promoted to one dtype.

    >>> a = wg.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> wg.einsum("ij,jk->ik", a, a).tolist()
    [[7.0, 10.0], [15.0, 22.0]]
    >>> wg.einsum("ii", a)
    Tensor(5., dtype=float32)
    """
    if not isinstance(subscripts, str):
        raise TypeError(
            f'einsum: the first argument must be a string such as "ij,jk->ik", not {type(subscripts).__name__}'
        )
    tensors = promote_args("einsum", *operands)
    inputs, output, sizes = parse_subscripts(subscripts, tuple(x.shape for x in tensors))
    terms = [_as_term(x, labels, sizes) for x, labels in zip(tensors, inputs, strict=True)]
    typical_shapes = tuple(tuple(map(estimate, term.x.shape)) for term in terms)
    path = _contraction_path(tuple(term.labels for term in terms), output, typical_shapes)
    for positions in path:
        product, *pending = [terms.pop(position) for position in sorted(positions, reverse=True)]
        while pending:
            factor = pending.pop()
            labels_needed_later = set(output).union(*[term.labels for term in terms + pending])
            product = _contract(factor, product, labels_needed_later)
        terms.append(product)
    return terms[0].sum_except(output).group_axes(*output).clone()
