"""A module's attributes that are not tensors, and when those of two modules may stand for each other."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, MethodType
from typing import cast

import numpy as np

from wengert.core import tree
from wengert.tensors.tensor import Tensor
from wengert.transforms.custom import WithRules
from wengert.transforms.jit.bindings import Watched
from wengert.transforms.jit.compiled import Compiled
from wengert.utils import holders
from wengert.utils.forms import ATOMS, Form, Immutable, Key

holders.register(
    Compiled,
    Immutable[Compiled[..., object]](
        lambda f, parts: f._around(cast("Callable[..., object]", parts[0])), "__wrapped__"
    ),
)

_COMPARED_BY_PARTS = (FunctionType, MethodType, partial, Compiled, WithRules)


class Static(Watched):
    """Equal ones may stand for each other."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value if type(self.value) in ATOMS else type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and _are_alike(self.value, other.value, ())


class Unfinished:
    """Hides from `jit` an object whose methods must not run, since placeholders stand for some of its parts."""

    def __init__(self, value: object) -> None:
        self.value = value


class Shell(Watched):
    """An unfinished copy of a holder. Only its code and its parts at `keys` matter to `==` and to `jit`."""

    def __init__(self, holder: object, form: Form[object], keys: Collection[Key]) -> None:
        self.unfinished, parts = Unfinished(holder), form.parts(holder)
        self.code = holder if isinstance(holder, FunctionType) else type(holder)
        self.parts = {key: parts[key] for key in keys} if form.has_names else frozenset(parts.values())

    def __hash__(self) -> int:
        return id(self.code.__code__ if isinstance(self.code, FunctionType) else self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shell) and hash(self) == hash(other) and _are_alike(self.parts, other.parts, ())


def _are_alike(a: object, b: object, within: tuple[int, ...]) -> bool:
    if a is b or type(a) is not type(b) or id(a) in within:
        return type(a) is type(b)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if not (type(a) in (list, tuple, dict) or isinstance(a, _COMPARED_BY_PARTS)):
        return not isinstance(a, Tensor) and (tree.exact(a) == tree.exact(b)) is True
    # Each instance of a module may have made its own lambda.
    if isinstance(a, FunctionType) and isinstance(b, FunctionType) and a.__code__ is not b.__code__:
        return False
    if (form := holders.form_of(a)) is None:
        return False
    ours, theirs = form.parts(a), form.parts(b)
    return ours.keys() == theirs.keys() and all(_are_alike(x, theirs[key], (*within, id(a))) for key, x in ours.items())
