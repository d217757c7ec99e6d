"""What everything that can be saved and restored has in common."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from wengert.core import tree
from wengert.core.dtypes import is_inexact, kind
from wengert.core.values import ArrayType
from wengert.tensors.operands import is_array_like
from wengert.tensors.tensor import Tensor, as_tensor

Commit = Callable[[], object]


class Snapshot(dict[str, Tensor]):
    """What `state_dict` returns: a dict, which a checkpoint can tell from one of live tensors."""

    _tree_kind = tree.kind_of({})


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
    return saved.astype(wanted.dtype)


def assignment(target: Tensor, saved: Tensor, name: str, where: str) -> Commit:
    value = fitted(saved, ArrayType(target.shape, target.dtype), name, where)
    return lambda: target.assign(value)
