"""Detects and undoes the changes that tracing a block makes to Python's objects, such as an append to a list.

A compiled loop or branch cannot repeat or skip such a change. Python then runs the statement, from the old state.
"""

from __future__ import annotations

import array
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from types import CellType

import numpy as np

from wengert.transforms.autograph.variables import UnstageableError
from wengert.transforms.jit import outside_reads
from wengert.transforms.jit.bindings import MISSING, Binding, Bindings
from wengert.utils.packages import is_standard_or_ours

Undo = Callable[[], object]


class PythonState:
    """A snapshot of the objects that `blocks` can reach. Raises `UnstageableError` if a change could not be undone."""

    def __init__(self, blocks: Sequence[Callable[..., object]]) -> None:
        bindings = self._bindings = Bindings({f"block {n}": block for n, block in enumerate(blocks)})
        streams = [x.name for x in bindings.bound if isinstance(x.owner, SimpleQueue | ContextVar)]
        for name in [*streams, *[name for name, _ in bindings.iterators]]:
            raise UnstageableError(f"it uses `{name}`, whose state only Python can change")
        if outside_reads.may_read_clock_or_entropy(bindings):
            raise UnstageableError("it may read the clock or the system's random numbers")
        self._arrays = [(name, x, x.copy()) for name, x in bindings.arrays if x.flags.writeable]
        self._generators = list(map(_SavedGenerator, _random_generators(bindings)))
        # A binding whose key is `len` or None stands for a whole container. Items may come and go, so it needs a copy.
        self._undos = [_undo_for(x.owner) for x in bindings.bound if x.key is len or x.key is None]

    def has_seen(self, x: object) -> bool:
        """Return whether `x` existed, and could be reached, when the snapshot was taken."""
        return id(x) in self._bindings.accesses

    def restore(self) -> str | None:
        """Undo all changes. Return a clause that describes one of them, or None if there were none."""
        changed = [x for x in self._bindings.bound if not x.holds()]
        added = [x for x in self._bindings.unbound if x.current() is not MISSING]
        written = [(name, x, old) for name, x, old in self._arrays if x.tobytes() != old.tobytes()]
        drawn = [x for x in self._generators if x.has_drawn()]
        for undo in self._undos if changed else ():
            undo()
        for binding in changed:
            if not binding.holds():
                binding.restore()
        for binding in added:
            _unbind(binding)
        for _, x, old in written:
            np.copyto(x, old)
        for generator in drawn:
            generator.restore()
        if changed or added:
            return f"it changes {_quoted((changed + added)[0].name)}"
        if written:
            return f"it writes to the NumPy array `{written[0][0]}`"
        return "it draws from `random` or `np.random`" if drawn else None


def _quoted(name: str) -> str:
    """Quote the variable in a name such as "the length of parts"."""
    phrase, space, variable = name.rpartition(" of ")
    return f"{phrase}{space}`{variable}`"


def _unbind(binding: Binding) -> None:
    if isinstance(binding.owner, CellType):
        del binding.owner.cell_contents
    elif isinstance(binding.owner, dict):
        binding.owner.pop(binding.key, None)


def _undo_for(x: object) -> Undo:
    """Return a function that resets a container to its current items, or an object to its current attributes."""
    if isinstance(x, list | bytearray | array.array):
        return partial(x.__setitem__, slice(None), x[:])
    if isinstance(x, deque | set | dict):
        return partial(_refill, x, dict(x) if isinstance(x, dict) else list(x))
    if isinstance(x, type):
        return partial(_restore_class, x, dict(vars(x)))
    namespace = getattr(x, "__dict__", None)
    return _undo_for(namespace) if isinstance(namespace, dict) else lambda: None


def _refill(container: deque[object] | set[object] | dict[object, object], items: object) -> None:
    container.clear()
    getattr(container, "extend" if isinstance(container, deque) else "update")(items)


def _restore_class(cls: type, attributes: dict[str, object]) -> None:
    for name in vars(cls).keys() - attributes.keys():
        delattr(cls, name)
    for name, value in attributes.items():
        if vars(cls).get(name, MISSING) is not value:
            setattr(cls, name, value)


def _random_generators(bindings: Bindings) -> list[object]:
    """Return the reachable random generators, and NumPy's global one if the code or a library may draw from it."""
    libraries = {name for name in bindings.libraries if name and not is_standard_or_ours(name)}
    may_draw = "random" in bindings.names or libraries - {"numpy"}
    module = sys.modules.get("numpy.random") if "random" not in bindings.names else np.random
    return [*bindings.random_generators, *([module.mtrand._rand] if module and may_draw else [])]


class _SavedGenerator:
    """The state of a random generator of Python or NumPy."""

    def __init__(self, generator: object) -> None:
        owner = getattr(generator, "bit_generator", generator)
        if isinstance(owner, random.Random):
            self._read: Callable[[], object] = owner.getstate
            self._write: Callable[..., object] = owner.setstate
        elif isinstance(owner, np.random.RandomState):
            self._read, self._write = partial(owner.get_state, legacy=False), owner.set_state
        else:
            self._read, self._write = partial(getattr, owner, "state"), partial(setattr, owner, "state")
        self._state = self._read()

    def has_drawn(self) -> bool:
        return pickle.dumps(self._read()) != pickle.dumps(self._state)

    def restore(self) -> None:
        self._write(self._state)
