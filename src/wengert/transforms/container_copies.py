"""Carries a function's changes to the containers among its arguments back to the caller of a transform.

A transform replaces each tensor among the arguments by a *proxy*, a stand-in that holds the transform's tracer. To do
so it rebuilds the argument trees, so the function gets copies of the caller's lists, dicts and modules. If the function
runs `self.h = h` or `log.append(x)`, it changes only a copy. This file detects such changes and repeats them on the
originals. `array_writer` does the same for writes to NumPy arguments.

A `Commit` is a function without arguments that applies a deferred change. To *export* an object is to convert it for
use outside the transform's *frame*, the scope in which the function runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import is_
from typing import NamedTuple

import numpy as np

from wengert.tensors.cell import tag_of
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.tensor import Tensor
from wengert.transforms import numpy_arguments
from wengert.utils import holders
from wengert.utils.holder_adapters import ATOMIC_TYPES, HolderAdapter
from wengert.utils.locks import CachedProperty

# Takes the key of an argument and a tensor that the function has stored in it. Returns the tensor for the caller.
ExportTensor = Callable[[object, Tensor], Tensor]


class CopiedContainer(NamedTuple):
    """A container of the caller's, and the copy that the function got in its place.

    Attributes:
        argument_key: Identifies the argument that holds the container. The transform chooses the key.
        adapter: Reads and writes the container's attributes and items.
        old_attributes: The attributes of the copy before the function ran.
        old_items: The items of the copy before the function ran.
        children: Each item and then each attribute of the original, paired with its counterpart in the copy.
    """

    argument_key: object
    adapter: HolderAdapter[object]
    original: object
    copy: object
    old_attributes: dict[str, object]
    old_items: list[object]
    children: list[tuple[object, object]]


class ContainerCopies:
    """The lists, dicts, modules and other objects that were copied for one call, each with its original."""

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self._containers: dict[int, CopiedContainer] = {}  # By the id of the copy.
        self._arguments: list[tuple[object, object]] = []  # Each original argument with its copy.

    def add(self, argument_key: object, original: object, copy: object) -> None:
        """Record the contents of an argument and of all containers inside it. Call this before the function runs."""
        pending = [(original, copy)]
        self._arguments += pending
        while pending:
            original, copy = pending.pop()
            adapter = holders.adapter_for(copy)
            if adapter is None or id(copy) in self._containers:
                continue
            if type(original) is not type(copy) and holders.adapter_for(original) is not adapter:
                continue
            attributes, items = adapter.attributes(copy), adapter.items(copy)
            # Items can be paired with their originals only if they have positions or keys, which a set's do not.
            children = (
                list(zip(adapter.items(original), items, strict=False)) if items and adapter.has_stable_keys else []
            )
            if attributes:
                originals = adapter.attributes(original)
                children += [(originals[name], x) for name, x in attributes.items() if name in originals]
            container = CopiedContainer(argument_key, adapter, original, copy, attributes, items, children)
            self._containers[id(copy)] = container
            pending += [(old, new) for old, new in children if old is not new and not issubclass(type(new), Tensor)]

    def _originals_by_id(self) -> dict[int, object]:
        """Map the id of each copied container, and of each leaf's proxy, to the caller's object."""
        pairs = chain(self._arguments, *[container.children for container in self._containers.values()])
        return {id(copy): original for original, copy in pairs if type(copy) not in ATOMIC_TYPES}

    @CachedProperty
    def changed(self) -> list[CopiedContainer]:
        """The containers that the function has changed. The list is cached, so read it only after the function ran."""
        return [container for container in self._containers.values() if not _is_unchanged(container)]

    def collect(self, export: ExportTensor) -> Commit:
        """Return a function that repeats the changes on the originals.

        Call `collect` inside the transform's frame, and its result after leaving that frame.
        """
        commits: list[Commit] = []
        changed = self.changed
        originals = self._originals_by_id() if changed else {}
        for container in changed:
            export_object = _ObjectExporter(originals, partial(export, container.argument_key), commits)
            commits += self._commits_for(container, export_object)
        return lambda: [commit() for commit in commits]

    def _commits_for(self, container: CopiedContainer, export: _ObjectExporter) -> Iterable[Commit]:
        _, adapter, original, copy, old_attributes, old_items, children = container
        attributes = adapter.attributes(copy)
        assigned = {
            name: export(x)
            for name, x in attributes.items()
            if name not in old_attributes or old_attributes[name] is not x
        }
        commits: list[Commit] = [partial(adapter.set_attributes, original, assigned)]
        commits += [partial(object.__delattr__, original, name) for name in old_attributes.keys() - attributes.keys()]

        items = adapter.items(copy)
        if _are_same_objects(items, old_items):
            return commits
        if adapter.has_stable_keys:
            original_items = [x for x, _ in children[: len(old_items)]]
            if not _are_same_objects(adapter.items(original), original_items):
                raise RuntimeError(
                    f"{self.caller}: the function changes a {type(original).__name__} both through an argument and in "
                    "another way, and only one change could be kept; use the argument alone"
                )
        else:  # The items have no order, as in a set, so `add` could not pair them with their originals.
            original_items = list(map(export, old_items))
        original_by_id = dict(zip(map(id, old_items), original_items, strict=True))
        new_items = [original_by_id[id(x)] if id(x) in original_by_id else export(x) for x in items]
        return [*commits, partial(adapter.set_items, original, new_items)]


class _ObjectExporter:
    """Converts an object that the function has stored into the object that the caller is to see.

    At any depth, copies and proxies are replaced by their originals, and tensors that were created in the transform's
    frame go through `export_tensor`.
    """

    def __init__(
        self, originals: dict[int, object], export_tensor: Callable[[Tensor], Tensor], commits: list[Commit]
    ) -> None:
        self._results = dict(originals)  # By the id of the object inside the transform.
        self._export_tensor = export_tensor
        self._commits = commits

    def __call__(self, x: object) -> object:
        if id(x) in self._results:
            return self._results[id(x)]
        self._results[id(x)] = x  # This ends the recursion if `x` refers to itself.
        if isinstance(x, Tensor) and tag_of(x) is thread_state.frame.tag:
            self._results[id(x)] = exported = self._export_tensor(x)
            # `resolve` moves the tensor to the enclosing frame, so that an enclosing trace does not capture it.
            self._commits.append(lambda: thread_state.frame.resolve(exported))
        elif (adapter := holders.adapter_for(x)) is not None and not holders.is_plain_data(x):
            new_parts = {key: new for key, part in adapter.parts(x).items() if (new := self(part)) is not part}
            if new_parts and adapter.can_copy(x, new_parts):
                # Passing `x` as its own copy means that a mutable container is updated in place. Others are rebuilt.
                self._results[id(x)] = adapter.finish(x, x, new_parts)
        return self._results[id(x)]


def _are_same_objects(a: list[object], b: list[object]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _is_unchanged(container: CopiedContainer) -> bool:
    old, new = container.old_attributes, container.adapter.attributes(container.copy)
    if new.keys() != old.keys() or not all(map(is_, new.values(), old.values())):
        return False
    return _are_same_objects(container.adapter.items(container.copy), container.old_items)


def array_writer(caller: str, leaves: Iterable[object], cells: Iterable[Tensor]) -> Commit:
    """Return a function that copies later writes to `cells` back into the NumPy arrays among `leaves`.

    Each of `cells` is the tensor that the corresponding leaf was converted to.
    """
    converted = [(x, cell, cell._value) for x, cell in zip(leaves, cells, strict=True) if isinstance(x, np.ndarray)]

    def commit() -> None:
        for position, (array, cell, old_value) in enumerate(converted):
            if cell._value is not old_value:
                others = [other for n, (other, _, _) in enumerate(converted) if n != position]
                numpy_arguments.check_writable(caller, array, others)
                numpy_arguments.check_no_history(caller, cell)
                numpy_arguments.write_back(array, cell)

    return commit
