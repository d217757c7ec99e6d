"""What everything that can be saved and restored has in common."""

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


class ReadOnly(Tensor):
    """A snapshot of state. A write to it is meant for the state's owner and would not get there, so it raises."""

    __slots__ = ()
    _is_read_only = True

    @classmethod
    def of(cls, x: Tensor) -> Tensor:
        frame = thread_state.frame
        return cls._new(detached(frame.read_with_history(x)), frame.tag)

    def _proxy(self, value: Value, home: FrameTag) -> Self:
        """A copy is writable. A write to the stand-in inside a transform raises when the transform ends."""
        return cast("Self", Tensor._new(value, home))


class Snapshot(dict[str, Tensor]):
    """What `state_dict` returns: read-only copies by name, in a dict that a checkpoint can tell from live tensors."""

    _tree_kind = tree.kind_of({})

    def __init__(self, tensors: Mapping[str, Tensor] | None = None, /) -> None:
        """Copies and pickles make an empty one, and then fill it."""
        super().__init__({name: ReadOnly.of(x) for name, x in (tensors or {}).items()})


class FirstReleaseState(dict[str, Tensor]):
    """A state from a checkpoint of the first release, which did not save layers inside functions or helper objects."""


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Restorable:
    """Its state is tensors by name. A load checks all of them before it changes any."""

    def state_dict(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        """Raise if `state` does not fit, with `where` before the message. The results do the load, and cannot fail."""
        raise NotImplementedError

    def load_state_dict(self, state: Mapping[str, object]) -> object:
        """Take on what `state_dict` returned. If any of it does not fit, nothing changes."""
        for commit in self._prepare_load(as_state(state, "load_state_dict"), "load_state_dict"):
            commit()
        return None


def dotted(steps: Sequence[str]) -> str:
    """The name that a place in a tree has in a state: `body.0.weight`."""
    return ".".join(step[1:] if step[0] == "." else step[1:-1].strip("'\"") for step in steps)


def as_state(state: Mapping[str, object], caller: str) -> dict[str, Tensor]:
    if not isinstance(state, Mapping):
        raise TypeError(f"{caller}: expected a dict of tensors by name, not {type(state).__name__}")
    for name, value in state.items():
        if not is_array_like(value):
            raise TypeError(f"{caller}: {name} must be a tensor, not {type(value).__name__}")
    with default_dtype(float64):  # Python's floats are rounded once, to the dtype of their target
        return {name: as_tensor(value, caller).detach() for name, value in state.items()}


def require_names(given: Collection[str], wanted: Collection[str], where: str) -> None:
    missing, extra = ([name for name in a if name not in b] for a, b in ((wanted, given), (given, wanted)))
    faults = [f"{what} {_some(names)}" for what, names in (("lacks", missing), ("has no use for", extra)) if names]
    if missing and extra:
        raise ValueError(f"{where}: the saved state {faults[0]}, and the target {faults[1]}")
    if faults:
        raise ValueError(f"{where}: the {'saved state' if missing else 'target'} {faults[0]}")


def _some(names: list[str]) -> str:
    return ", ".join(map(str, names[:6])) + f" and {len(names) - 6} more" * (len(names) > 6)


def fitted(saved: Tensor, wanted: ArrayType, name: str, where: str) -> Tensor:
    """`saved` in the wanted dtype. Only floats are converted."""
    is_convertible = is_inexact(saved.dtype) and kind(saved.dtype) == kind(wanted.dtype)
    if saved.shape != wanted.shape or not (saved.dtype == wanted.dtype or is_convertible):
        raise ValueError(
            f"{where}: {name} was saved as {saved.dtype} of shape {saved.shape}, "
            f"but here it is {wanted.dtype} of shape {wanted.shape}"
        )
    value = saved.astype(wanted.dtype)
    check_no_overflow(saved, value, name, where)
    return value


def check_no_overflow(before: Tensor, after: Tensor, name: str, where: str) -> None:
    """Raise if the conversion from `before` to `after` has made a finite number infinite."""
    if before.dtype != after.dtype and (overflows := unary(isfinite, before) & ~unary(isfinite, after)).any():
        raise ValueError(
            f"{where}: {name} holds {before[overflows][0].item():g}, which is beyond the range of {after.dtype}; "
            "use a dtype with a wider range, or clip the values first"
        )


@dataclass(frozen=True)
class Assignment:
    target: Tensor
    value: Tensor
    name: str
    where: str

    def __call__(self) -> object:
        return self.target.assign(self.value)


def assignment(target: Tensor, saved: Tensor, name: str, where: str) -> Commit:
    return Assignment(target, fitted(saved, ArrayType(target.shape, target.dtype), name, where), name, where)


def check_ties(commits: Sequence[Commit]) -> Sequence[Commit]:
    """Raise if two of the commits would give one tensor different values."""
    firsts: dict[int, Assignment] = {}
    for commit in commits:
        if isinstance(commit, Assignment) and (first := firsts.setdefault(id(commit.target), commit)) is not commit:
            check_same(first.value, commit.value, f"{commit.where}: {commit.name} and another part's {first.name}")
    return commits


def check_same(a: Tensor, b: Tensor, names: str) -> None:
    if not np.array_equal(a.numpy(), b.numpy(), equal_nan=True):
        raise ValueError(
            f"{names} are one tied weight here, but their saved values differ; leave one of them out, or untie them"
        )
