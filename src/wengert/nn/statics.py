"""A module's attributes that are not tensors. Functions among them may still hold the module or its parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType

import numpy as np

from wengert.api.bindings import Watched
from wengert.api.jit import Compiled
from wengert.core import tree
from wengert.tensors.tensor import Tensor

ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_EMPTY = object()  # in a closure's cell that has no value yet


class Static(Watched):
    """Equal ones may stand for each other."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value if type(self.value) in ATOMS else type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and _are_alike(self.value, other.value, ())


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def _parts(x: object) -> Sequence[object] | None:
    """What a function or a container holds."""
    if isinstance(x, FunctionType):
        return [x.__defaults__, x.__kwdefaults__, vars(x).get("__wrapped__"), *map(_contents, x.__closure__ or ())]
    if isinstance(x, MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, Compiled):
        return [x._f]
    if type(x) is dict:
        return list(x.values())
    return x if type(x) is list or type(x) is tuple else None


def _with_parts(x: object, parts: list[tree.Tree]) -> object:
    if isinstance(x, FunctionType):
        defaults, keywords, wrapped, *contents = parts
        pairs = zip(x.__closure__ or (), contents, strict=True)
        cells = tuple(cell if _contents(cell) is new else CellType(new) for cell, new in pairs)
        f = FunctionType(x.__code__, x.__globals__, x.__name__, defaults, cells)
        f.__kwdefaults__ = keywords
        vars(f).update(vars(x) if wrapped is None else vars(x) | {"__wrapped__": wrapped})
        return f
    if isinstance(x, MethodType):
        return MethodType(*parts)
    if isinstance(x, partial):
        return partial(parts[0], *parts[1], **parts[2])
    if isinstance(x, Compiled):
        return x._around(parts[0])
    return dict(zip(x, parts, strict=True)) if isinstance(x, dict) else parts if isinstance(x, list) else tuple(parts)


def substituted(x: object, replacement: Callable[[object], object | None], within: tuple[int, ...] = ()) -> object:
    """`x` with what it holds replaced, where `replacement` gives anything. It is copied only if that changes it."""
    if type(x) in ATOMS or id(x) in within:
        return x
    if (new := replacement(x)) is not None:
        return new
    if (parts := _parts(x)) is None or ATOMS.issuperset(map(type, parts)):
        return x
    changed = [substituted(part, replacement, (*within, id(x))) for part in parts]
    return x if all(a is b for a, b in zip(parts, changed, strict=True)) else _with_parts(x, changed)


def _are_alike(a: object, b: object, within: tuple[int, ...]) -> bool:
    if a is b or type(a) is not type(b) or id(a) in within:
        return type(a) is type(b)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if (ours := _parts(a)) is None or (theirs := _parts(b)) is None:
        return not isinstance(a, Tensor) and (tree.exact(a) == tree.exact(b)) is True
    # Each instance of a module may have made its own lambda.
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        is_same = a.__code__ is b.__code__ and a.__globals__ is b.__globals__
    else:
        is_same = list(a) == list(b) if isinstance(a, dict) and isinstance(b, dict) else len(ours) == len(theirs)
    return is_same and all(_are_alike(x, y, (*within, id(a))) for x, y in zip(ours, theirs, strict=True))
