"""The forms of Python's builtins and of `math`'s functions that take traced values, and give Python's results."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import cast

from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.attempts import is_traced
from wengert.transforms.autograph.branches import select, truth


def _extreme(
    builtin: Callable[..., object], is_better: Callable[[object, object], object], *args: object, **options: object
) -> object:
    """Return the first of the best values, as `min` and `max` do. A NaN wins only if it comes first."""
    if options or not args:
        return builtin(*args, **options)
    values = args if len(args) > 1 else list(cast("Iterable[object]", args[0]))
    if not any(map(is_traced, values)):
        return builtin(values)
    return reduce(lambda best, x: select(truth(is_better(x, best)), x, best), values)


def _len(x: object) -> int:
    return x.shape[0] if isinstance(x, Tensor) and x.shape else len(x)


TRACED_FORMS: dict[object, Callable[..., object]] = {
    min: partial(_extreme, min, operator.lt),
    max: partial(_extreme, max, operator.gt),
    len: _len,
    bool: lambda x=False: truth(x),
}
