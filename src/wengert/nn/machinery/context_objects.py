"""Recognizes objects that a module refers to, but whose layers do not belong to the module.

    trainer.generator = Generator(trainer)
    trainer.critic = Critic(trainer)

Here the generator keeps the trainer in an attribute, and the trainer keeps the critic. Yet the critic's weights must
not be among `generator.parameters()`. A cycle reveals this case: the trainer holds modules that hold the trainer.
An object in such a cycle is called a *context*. Trainers, callbacks and shared configurations are typical.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import NamedTuple, Protocol

from wengert.nn.machinery.attribute_reads import explicit_reads
from wengert.tensors.tensor import Tensor
from wengert.utils import holders
from wengert.utils.attributes import attributes_of
from wengert.utils.holder_adapters import ATOMIC_TYPES

_FUNCTION_TYPES = (FunctionType, MethodType, partial)


class ModuleInspector(Protocol):
    """The questions about modules that this file asks. The traversal of a module, `layout.Walk`, answers them."""

    def is_module(self, x: object) -> bool: ...

    def direct_contents(self, module: object) -> tuple[list[object], list[object]]:
        """Return the module with its submodules, and the functions and helper objects in their attributes."""


class ContextMembers(NamedTuple):
    """The modules that a context holds, and that hold the context in turn."""

    ids: frozenset[int]
    # The classes of these modules and of their submodules. A result of `tree.map` has a new id, but the same class.
    classes: frozenset[type]


def context_members(x: object, inspector: ModuleInspector) -> ContextMembers | None:
    """Return the modules that form a cycle with `x`, or None if `x` is not a context."""

    def modules_in(container: object) -> dict[int, object]:
        objects = _reachable([container], lambda y: inspector.is_module(y) or issubclass(type(y), _FUNCTION_TYPES))
        return {id(y): y for y in objects if inspector.is_module(y)}

    ids = set[int]()
    classes = set[type]()
    for module_id, module in modules_in(x).items():
        submodules, helpers = inspector.direct_contents(module)
        # Look for an object of the class of `x`, not for `x` itself. `x` may be a copy that `tree.map` made for one of
        # the modules, and then the other modules still hold the original.
        if any(type(y) is type(x) and module_id in modules_in(y) for y in _reachable(helpers, inspector.is_module)):
            ids.add(module_id)
            classes.update(map(type, submodules))
    return ContextMembers(frozenset(ids), frozenset(classes)) if ids else None


def is_used_only_for_settings(x: object, module: object, attribute: str, inspector: ModuleInspector) -> bool:
    """Return whether the module reads some attributes of `x`, but none that leads to a layer or a tensor.

    `x` is the value of the module's `attribute`. For example, a module that only reads `self.config.scale` does not
    own `self.config.teacher`.
    """
    names = explicit_reads(module, attribute, x)
    if names is None:
        return False
    values = [value for name, value in attributes_of(x).items() if name in names]
    return not any(
        inspector.is_module(y) or issubclass(type(y), Tensor) for y in _reachable(values, inspector.is_module)
    )


def _reachable(roots: Iterable[object], stops_at: Callable[[object], bool]) -> Iterator[object]:
    """Yield `roots` and all objects that they hold, breadth first. Do not look inside `x` if `stops_at(x)` is true."""
    queue = list(roots)
    seen = set(map(id, queue))
    for x in queue:
        yield x
        if stops_at(x) or issubclass(type(x), Tensor) or holders.is_plain_data(x):
            continue
        # The adapter for the type of `x` lists its parts, which are its items and attributes. Numbers, classes and the
        # like have no adapter. A weak reference does not own its referent, and is not followed.
        adapter = holders.adapter_for(x)
        if adapter is not None and adapter.owns_parts:
            unseen = {id(y): y for y in adapter.parts(x).values() if type(y) not in ATOMIC_TYPES and id(y) not in seen}
            seen.update(unseen)
            queue += unseen.values()
