"""Einstein summation, as a series of batched matrix products."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import moveaxis, permute_dims
from wengert.core.shapes import MAX_AXES, Shape
from wengert.tensors.operands import ArrayLike
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor

_TERM = re.compile(r"[a-zA-Z ]*+(\.\.\.)?[a-zA-Z ]*+")
_DOTS = 0x100  # the first code of the letters that stand for the axes of `...`, counted from the right


class Term(NamedTuple):
    x: Tensor
    labels: str

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of labels."""
        x = permute_dims(self.x, [self.labels.index(label) for group in groups for label in group])
        return x.reshape([math.prod(self.sizes(group)) for group in groups])

    def sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def keeping(self, wanted: Collection[str]) -> "Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        labels = "".join(label for label in self.labels if label in wanted)
        return Term(self.x.sum(axes, dtype=self.x.dtype), labels) if axes else self


def _dots(count: int) -> str:
    return "".join(chr(_DOTS + n) for n in reversed(range(count)))


@lru_cache(maxsize=256)
def _parse(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, dict[str, int]]:
    """The labels of each operand and of the result, and the size of each label."""
    left, arrow, right = subscripts.partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes) or not all(map(_TERM.fullmatch, [*terms, right])):
        raise ValueError(
            f"einsum: {subscripts!r} must have letters and at most one `...` for each of {len(shapes)} operands"
        )
    terms, right = [term.replace(" ", "") for term in terms], right.replace(" ", "")
    inputs, sizes = [], dict[str, int]()
    for term, shape in zip(terms, shapes, strict=True):
        inputs.append(labels := term.replace("...", _dots(len(shape) - len(term) + 3)))
        if len(labels) != len(shape):
            raise ValueError(f"einsum: {term!r} does not name each axis of shape {shape} once")
        for label, size in zip(labels, shape, strict=True):
            if size != shape[labels.index(label)] or (1 not in (size, sizes.get(label, 1)) and sizes[label] != size):
                raise ValueError(
                    f"einsum: in {subscripts!r}, shapes {' and '.join(map(str, shapes))} do not fit together"
                )
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    counts, dots = Counter("".join(inputs)), _dots(sum(ord(label) >= _DOTS for label in sizes))
    once = sorted(label for label, count in counts.items() if count == 1 and label not in dots)
    output = right.replace("...", dots) if arrow else dots + "".join(once)
    if len(set(output)) < len(output) or not set(output) <= sizes.keys():
        raise ValueError(f"einsum: the result of {subscripts!r} must name axes of the operands, each at most once")
    if not set(dots) <= set(output):
        raise ValueError(f"einsum: the result of {subscripts!r} lacks the axes of `...`; add `...` after the `->`")
    if len(output) > MAX_AXES:
        raise ValueError(f"einsum: the result of {subscripts!r} has {len(output)} axes, and the limit is {MAX_AXES}")
    return inputs, output, sizes


@lru_cache(maxsize=256)
def _order(terms: tuple[str, ...], output: str, shapes: tuple[Shape, ...]) -> list[tuple[int, ...]]:
    """Which operands to combine at each step. Their result joins the end of the list."""
    if len(terms) < 3 or not all(map(all, shapes)):
        return [(0, 1)] * (len(terms) - 1)
    import opt_einsum  # few programs need it, and `import wengert` stays quick

    return list(opt_einsum.contract_path(",".join(terms) + "->" + output, *shapes, shapes=True)[0])


def _prepared(x: Tensor, labels: str, sizes: dict[str, int]) -> Term:
    """With the diagonal of each repeated label, and without the axes that only broadcast."""
    for label in dict.fromkeys(labels):
        if len(axes := [axis for axis, other in enumerate(labels) if other == label]) > 1:
            x = moveaxis(x, axes, range(len(axes)))[(np.arange(x.shape[axes[0]]),) * len(axes)]
            labels = label + labels.replace(label, "")
    return Term(x, labels).keeping([label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label]])


def _contracted(a: Term, b: Term, wanted: set[str]) -> Term:
    a, b = a.keeping(wanted | set(b.labels)), b.keeping(wanted | set(a.labels))
    stack, inner = ([x for x in a.labels if x in b.labels and (x in wanted) == kept] for kept in (True, False))
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    left, right = a.arranged(stack, rows, inner), b.arranged(stack, inner, columns)
    product = left @ right if inner else left * right
    return Term(product.reshape(a.sizes(stack + rows) + b.sizes(columns)), "".join(stack + rows + columns))


@rounded_once
def einsum(subscripts: str, /, *operands: ArrayLike) -> Tensor:
    """Sums of products in NumPy's notation. Three or more operands are combined in a cheap order.

    >>> wg.einsum("ij,jk->ki", wg.eye(2), wg.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """
    if not isinstance(subscripts, str):
        raise TypeError(
            f'einsum: the first argument must be a string such as "ij,jk->ik", not {type(subscripts).__name__}'
        )
    tensors = promote_args("einsum", *operands)
    inputs, output, sizes = _parse(subscripts, tuple(x.shape for x in tensors))
    terms = [_prepared(x, labels, sizes) for x, labels in zip(tensors, inputs, strict=True)]
    for chosen in _order(tuple(term.labels for term in terms), output, tuple(term.x.shape for term in terms)):
        total, *pending = [terms.pop(position) for position in sorted(chosen, reverse=True)]
        while pending:
            total = _contracted(pending.pop(), total, set(output).union(*[term.labels for term in terms + pending]))
        terms.append(total)
    return terms[0].keeping(output).arranged(*output).clone()
