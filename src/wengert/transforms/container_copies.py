"""A transform gives its function copies of the containers among the arguments. Changes to those reach the caller's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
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
from wengert.utils.forms import ATOMS, Form
from wengert.utils.locks import CachedProperty

# From the key of an argument, and a tensor that the function has put into it, to the tensor that the caller gets.
Export = Callable[[object, Tensor], Tensor]


class Pair(NamedTuple):
    argument: object  # the key of the one that they are in
    form: Form[object]
    original: object
    copy: object
    attributes: dict[str, object]  # of the copy, before the function ran
    items: list[object]
    inner: list[tuple[object, object]]  # the original's parts, each with the copy's


class Copies:
    """The lists, dicts, modules and other objects that were copied for one call, each with its original."""

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self._pairs: dict[int, Pair] = {}  # by the id of the copy
        self._arguments: list[tuple[object, object]] = []

    def add(self, argument: object, original: object, copy: object) -> None:
        """Call it before the function runs."""
        self._arguments += (pending := [(original, copy)])
        while pending:
            original, copy = pending.pop()
            if (form := holders.form_of(copy)) is None or id(copy) in self._pairs:
                continue
            if type(original) is type(copy) or holders.form_of(original) is form:
                attributes, items = form.attributes(copy), form.items(copy)
                inner = list(zip(form.items(original), items, strict=False)) if items and form.has_names else []
                if attributes:
                    theirs = form.attributes(original)
                    inner += [(theirs[name], x) for name, x in attributes.items() if name in theirs]
                self._pairs[id(copy)] = Pair(argument, form, original, copy, attributes, items, inner)
                pending += [x for x in inner if x[0] is not x[1] and not issubclass(type(x[1]), Tensor)]

    def _originals(self) -> dict[int, object]:
        """By the id of the copy, or of the stand-in for a leaf."""
        couples = chain(self._arguments, *[pair.inner for pair in self._pairs.values()])
        return {id(copy): original for original, copy in couples if type(copy) not in ATOMS}

    @CachedProperty
    def changed(self) -> list[Pair]:
        return [pair for pair in self._pairs.values() if not _is_unchanged(pair)]

    def collect(self, export: Export) -> Commit:
        """Call it in the transform's frame, after the function. The result changes the originals, outside it."""
        commits: list[Commit] = []
        changed = self.changed
        originals = self._originals() if changed else {}
        for pair in changed:
            commits += self._changes(pair, _Restorer(originals, partial(export, pair.argument), commits))
        return lambda: [commit() for commit in commits]

    def _changes(self, pair: Pair, restore: _Restorer) -> Iterable[Commit]:
        _, form, original, copy, attributes, items, inner = pair
        now = form.attributes(copy)
        new = {name: restore(x) for name, x in now.items() if name not in attributes or attributes[name] is not x}
        commits: list[Commit] = [partial(form.set_attributes, original, new)]
        commits += [partial(object.__delattr__, original, name) for name in attributes.keys() - now.keys()]
        if not _are_same(changed := form.items(copy), items):
            before = [x for x, _ in inner[: len(items)]] if form.has_names else list(map(restore, items))
            if form.has_names and not _are_same(form.items(original), before):
                raise RuntimeError(
                    f"{self.caller}: the function changes a {type(original).__name__} both through an argument and in "
                    "another way, and only one change could be kept; use the argument alone"
                )
            kept = dict(zip(map(id, items), before, strict=True))
            after = [kept[id(x)] if id(x) in kept else restore(x) for x in changed]
            commits.append(partial(form.set_items, original, after))
        return commits


class _Restorer:
    """Makes a new value fit for the caller: originals take the place of copies, and new tensors leave the frame."""

    def __init__(self, originals: dict[int, object], export: Callable[[Tensor], Tensor], commits: list[Commit]) -> None:
        self.done, self.export, self.commits = dict(originals), export, commits

    def __call__(self, x: object) -> object:
        if id(x) in self.done:
            return self.done[id(x)]
        self.done[id(x)] = x
        if isinstance(x, Tensor) and tag_of(x) is thread_state.frame.tag:
            self.done[id(x)] = exported = self.export(x)
            self.commits.append(
                lambda: thread_state.frame.resolve(exported)
            )  # so that an enclosing trace sees it as its own
        elif (form := holders.form_of(x)) is not None and not holders.is_plain_data(x):
            changes = {key: new for key, part in form.parts(x).items() if (new := self(part)) is not part}
            if changes and form.can_copy(x, changes):
                self.done[id(x)] = form.finish(x, x, changes)
        return self.done[id(x)]


def _are_same(a: list[object], b: list[object]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _is_unchanged(pair: Pair) -> bool:
    now: Mapping[str, object] = pair.form.attributes(pair.copy)
    if now.keys() != pair.attributes.keys() or not all(map(is_, now.values(), pair.attributes.values())):
        return False
    return _are_same(pair.form.items(pair.copy), pair.items)


def array_writer(caller: str, leaves: Iterable[object], cells: Iterable[Tensor]) -> Commit:
    """The NumPy arrays among `leaves` were copied into `cells`. The result copies back what has been written since."""
    copies = [(x, cell, cell._value) for x, cell in zip(leaves, cells, strict=True) if isinstance(x, np.ndarray)]

    def commit() -> None:
        for position, (array, cell, before) in enumerate(copies):
            if cell._value is not before:
                others = [other for n, (other, *_) in enumerate(copies) if n != position]
                numpy_arguments.check_writable(caller, array, others)
                numpy_arguments.check_no_history(caller, cell)
                numpy_arguments.write_back(array, cell)

    return commit
