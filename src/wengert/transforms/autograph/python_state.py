"""Detects and undoes the changes that tracing a block makes to Python's objects, such as an append to a list.

A compiled loop or branch cannot repeat or skip such a change. Python then runs the statement, from the old state.
"""

from __future__ import annotations

import array
import copy
import random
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
from wengert.transforms.jit.captured_arrays import ArrayGuard

Undo = Callable[[], object]


class PythonState:
    """A snapshot of the objects that `blocks` can reach. Raises `UnstageableError` if a change could not be undone."""

    def __init__(self, blocks: Sequence[Callable[..., object]]) -> None:
        bindings = self._bindings = Bindings({f"block {n}": block for n, block in enumerate(blocks)})
        streams = [x.name for x in bindings.bound if isinstance(x.owner, SimpleQueue | ContextVar)]
        for name in [*streams, *[name for name, _ in bindings.iterators]]:
            raise UnstageableError(f"it uses `{name}`, whose state only Python can change")
        if outside_reads.may_read_clock_or_entropy(bindings):
            raise UnstageableError("it may read the clock, a file or the system's random numbers")
        self._arrays = [ArrayGuard(name, x) for name, x in bindings.arrays if x.flags.writeable]
        for guard in self._arrays:
            guard.take_snapshot()
        self._generators = [(x, _random_state(x)) for x in _random_generators(bindings)]
        # A binding without a key stands for a whole container. Its items may come and go, so it needs a copy.
        self._undos = [_undo_for(x.owner) for x in bindings.bound if x.key is len or x.key is None]

    def has_seen(self, x: object) -> bool:
        """Return whether `x` existed, and could be reached, when the snapshot was taken."""
        return id(x) in self._bindings.accesses

    def restore(self) -> str | None:
        """Undo all changes. Return a clause that describes one of them, or None if there were none."""
        changed = [x for x in self._bindings.bound if not x.holds()]
        added = [x for x in self._bindings.unbound if x.current() is not MISSING]
        written = [x for x in self._arrays if not x.holds()]
        drawn = [(x, state) for x, state in self._generators if repr(_random_state(x)) != repr(state)]
        for undo in self._undos if changed else ():
            undo()
        for binding in changed:
            if not binding.holds():
                binding.restore()
        for binding in added:
            _unbind(binding)
        for guard in written:
            order = "F" if np.isfortran(guard.array) else "C"
            guard.array[...] = np.ndarray(guard.shape, guard.dtype, guard.snapshot, order=order)
        for generator, state in drawn:
            _set_random_state(generator, state)
        if changed or added:
            return f"it changes {_quoted((changed + added)[0].name)}"
        if written:
            return f"it writes to the NumPy array `{written[0].name}`"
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
    """Return a function that gives a container its present items back, or an object its present attributes."""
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
    """Return the reachable generators, including NumPy's global one, which its functions do not refer to."""
    generators = [x for x in bindings.random_generators if type(x).__name__ != "SeedSequence"]
    uses_numpy = "random" in bindings.names and bindings.libraries & {"numpy", "wengert.numpy"}
    if uses_numpy or any("numpy.random" in name for name in bindings.libraries):
        generators.append(np.random.mtrand._rand)
    return generators


def _random_state(generator: object) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return [np.asarray(x).tolist() for x in generator.get_state()]
    return copy.deepcopy(getattr(generator, "bit_generator", generator).state)


def _set_random_state(generator: object, state: object) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(tuple(state))
    else:
        getattr(generator, "bit_generator", generator).state = state
