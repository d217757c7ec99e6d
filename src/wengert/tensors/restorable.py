"""The `state_dict` protocol of modules, optimizers and datasets, and the checks for loading a state.

Loading has two phases, so that a state that does not fit changes nothing. `_prepare_load` checks the state and returns
*commits*, which are functions that make the changes and cannot fail. A checkpoint runs the commits only after all its
parts have been prepared. In this file, `where` starts each error message, as in "restore from a.safetensors".
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import numpy as np

from wengert.core import tree
from wengert.core.dtypes import float64, is_inexact, kind
from wengert.core.values import ArrayType, Value
from wengert.interpreters.recording import detached
from wengert.ops.elementwise import isfinite
from wengert.tensors.cell import FrameTag
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.operands import is_array_like
from wengert.tensors.scopes import default_dtype
from wengert.tensors.tensor import Tensor, as_tensor, unary


class ReadOnlyTensor(Tensor):
    """A snapshot of a state tensor. Writing to it raises, because the write would not reach the original."""

    __slots__ = ()
    _is_read_only = True

    @classmethod
    def snapshot_of(cls, x: Tensor) -> Tensor:
        frame = thread_state.frame
        return cls._new(detached(frame.read_with_history(x)), frame.tag)

    def _new_proxy(self, value: Value, tag: FrameTag) -> Self:
        """Return a writable tensor. A write to it raises later, when the transform commits the write."""
        return cast("Self", Tensor._new(value, tag))


class Snapshot(dict[str, Tensor]):
    """The result of `state_dict`: read-only snapshots by name.

    It has its own class so that `Checkpoint` and `distributed.broadcast` can refuse it. They load values into the
    object that they are given, and loading into a snapshot would not reach the original.
    """

    _tree_kind = tree.kind_of({})  # As a pytree, a snapshot is a plain dict.

    def __init__(self, tensors: Mapping[str, Tensor] | None = None, /) -> None:
        # `tensors` is optional because copying and unpickling start from an empty dict.
        super().__init__({name: ReadOnlyTensor.snapshot_of(x) for name, x in (tensors or {}).items()})


class FirstReleaseState(dict[str, Tensor]):
    """A state saved by wengert's first release, which left out the layers inside functions or helper objects."""


class Mismatch(NamedTuple):
    """The result of `Module.load_state_dict`: the names that the state lacked, and the names that the module lacked."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Restorable:
    """The base class of objects whose state can be saved as named tensors and loaded again."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return a read-only snapshot of this object's state, as tensors by name."""
        raise NotImplementedError

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        """Return the commits that load `state`, or raise if it does not fit. Change nothing yet."""
        raise NotImplementedError

    def load_state_dict(self, state: Mapping[str, object]) -> object:
        """Load a saved state into this object. If any part does not fit, raise an error and change nothing.

        Args:
            state: Tensors or arrays by name, as `state_dict` returns them.
        """
        for commit in self._prepare_load(as_state(state, "load_state_dict"), "load_state_dict"):
            commit()
        return None


def state_key(steps: Sequence[str]) -> str:
    """Return the `state_dict` key for a path in a tree: `[".body", "[0]", ".weight"]` gives "body.0.weight"."""
    return ".".join([step[1:] if step[0] == "." else step[1:-1].strip("'\"") for step in steps])


def as_state(state: Mapping[str, object], caller: str) -> dict[str, Tensor]:
    """Convert the values of a user's `state` to detached tensors."""
    if not isinstance(state, Mapping):
        raise TypeError(f"{caller}: expected a dict of tensors by name, not {type(state).__name__}")
    for name, value in state.items():
        if not is_array_like(value):
            raise TypeError(f"{caller}: {name} must be a tensor, not {type(value).__name__}")
    with default_dtype(float64):  # so that a Python float is rounded only once, to the dtype of its target
        return {name: as_tensor(value, caller).detach() for name, value in state.items()}


def require_names(saved: Collection[str], expected: Collection[str], where: str) -> None:
    """Raise unless a saved state has exactly the expected names."""
    problems = []
    if missing := [name for name in expected if name not in saved]:
        problems.append(f"the saved state lacks {_format_names(missing)}")
    if unexpected := [name for name in saved if name not in expected]:
        problems.append(f"the target has no use for {_format_names(unexpected)}")
    if problems:
        raise ValueError(f"{where}: {', and '.join(problems)}")


def _format_names(names: list[str], limit: int = 6) -> str:
    text = ", ".join(map(str, names[:limit]))
    return f"{text} and {len(names) - limit} more" if len(names) > limit else text


def convert_saved(saved: Tensor, target: ArrayType, name: str, where: str) -> Tensor:
    """Return `saved` in the target's dtype, or raise if it does not fit the target.

    The shapes must be equal. The dtypes may differ only in precision, and only for real or complex floats.
    """
    is_convertible = is_inexact(saved.dtype) and kind(saved.dtype) == kind(target.dtype)
    if saved.shape != target.shape or not (saved.dtype == target.dtype or is_convertible):
        raise ValueError(
            f"{where}: {name} was saved as {saved.dtype} of shape {saved.shape}, "
            f"but here it is {target.dtype} of shape {target.shape}"
        )
    value = saved.astype(target.dtype)
    check_no_overflow(saved, value, name, where)
    return value


def check_no_overflow(before: Tensor, after: Tensor, name: str, where: str) -> None:
    """Raise if the conversion from `before` to `after` has made a finite number infinite."""
    if before.dtype == after.dtype:
        return
    overflows = unary(isfinite, before) & ~unary(isfinite, after)
    if overflows.any():
        raise ValueError(
            f"{where}: {name} holds {before[overflows][0].item():g}, which is beyond the range of {after.dtype}; "
            "use a dtype with a wider range, or clip the values first"
        )


@dataclass(frozen=True)
class Assignment:
    """A commit that assigns to one tensor. It is a class so that commits for the same target can be compared."""

    target: Tensor
    value: Tensor
    name: str
    where: str

    def __call__(self) -> object:
        return self.target.assign(self.value)


def prepare_assignment(target: Tensor, saved: Tensor, name: str, where: str) -> Commit:
    """Return the commit that loads `saved` into `target`, or raise if it does not fit."""
    return Assignment(target, convert_saved(saved, ArrayType(target.shape, target.dtype), name, where), name, where)


def check_tied_weights(commits: Sequence[Commit]) -> Sequence[Commit]:
    """Return `commits`. Raise if two of them would give different values to one tensor, such as a tied weight."""
    first_by_target: dict[int, Assignment] = {}
    for commit in commits:
        if not isinstance(commit, Assignment):
            continue
        first = first_by_target.setdefault(id(commit.target), commit)
        if first is not commit:
            check_same(first.value, commit.value, f"{commit.where}: {commit.name} and another part's {first.name}")
    return commits


def check_same(a: Tensor, b: Tensor, names: str) -> None:
    """Raise if two values that were saved for one tied weight differ. `names` starts the error message."""
    if not np.array_equal(a.numpy(), b.numpy(), equal_nan=True):
        raise ValueError(
            f"{names} are one tied weight here, but their saved values differ; leave one of them out, or untie them"
        )
