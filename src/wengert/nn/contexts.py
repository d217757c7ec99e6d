"""Objects that a module refers to, but whose layers are not its own.

A context is an object that holds modules which hold it in turn: a trainer, a callback, a shared configuration. It is
the owner of those modules, or is shared among them.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import NamedTuple, Protocol

from wengert.nn.reading import named_reads
from wengert.tensors.tensor import Tensor
from wengert.utils import holders
from wengert.utils.attributes import attributes_of
from wengert.utils.forms import ATOMS

_FUNCTIONS = (FunctionType, MethodType, partial)


class Modules(Protocol):
    def is_module(self, x: object) -> bool: ...
    def opened(self, module: object) -> tuple[list[object], list[object]]:
        """The module and those in its attributes, and the functions and helper objects in all of these."""


class Context(NamedTuple):
    members: frozenset[int]  # the ids of the modules that it holds and that hold it
    classes: frozenset[type]  # of those, and of the modules in them. A mapped module still has its original's class


def context_of(x: object, modules: Modules) -> Context | None:
    def modules_in(holder: object) -> dict[int, object]:
        reached = _reached([holder], lambda y: modules.is_module(y) or issubclass(type(y), _FUNCTIONS))
        return {id(y): y for y in reached if modules.is_module(y)}

    members, classes = set[int](), set[type]()
    for key, module in modules_in(x).items():
        inner, held = modules.opened(module)
        # `x` may be a copy that was made for a mapped module, and then its other modules still hold the original.
        if any(type(y) is type(x) and key in modules_in(y) for y in _reached(held, modules.is_module)):
            members.add(key)
            classes.update(map(type, inner))
    return Context(frozenset(members), frozenset(classes)) if members else None


def is_read_for_settings(x: object, module: object, attribute: str, modules: Modules) -> bool:
    """Whether the module's methods read attributes of `x`, and none of these leads to a layer or a tensor."""
    if (names := named_reads(module, attribute, x)) is None:
        return False
    read = _reached([value for name, value in attributes_of(x).items() if name in names], modules.is_module)
    return not any(modules.is_module(y) or issubclass(type(y), Tensor) for y in read)


def _reached(starts: Iterable[object], is_end: Callable[[object], bool]) -> Iterator[object]:
    """`starts` and all that they hold, nearest first."""
    found = list(starts)
    seen = set(map(id, found))
    for x in found:
        yield x
        if is_end(x) or issubclass(type(x), Tensor) or holders.is_plain_data(x):
            continue
        if (form := holders.form_of(x)) is not None and form.owns:
            new = {id(y): y for y in form.parts(x).values() if type(y) not in ATOMS and id(y) not in seen}
            seen.update(new)
            found += new.values()
