"""The variables of a staged statement, and how the values from different paths merge into one.

A *template* describes what a variable holds on all paths. It is a tree with the same containers as the value. Each leaf
is either an object that all paths agree on, or a `Slot` for a tensor that the loop or branch op computes. For example,
`("a", x)` on one path and `("a", y)` on another merge into `("a", Slot)`.
"""

from __future__ import annotations

import copy
import dataclasses
import reprlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from types import CellType, FunctionType
from typing import TypeVar, cast

import numpy as np

from wengert.core.dtypes import SCALAR_DTYPES, promote
from wengert.core.exact_comparison import exact
from wengert.core.sizes.numbers import Symbolic, provably_equal
from wengert.core.values import Tracer, Value, format_type
from wengert.ops.linear import broadcast_scalar
from wengert.tensors.frames import thread_state
from wengert.tensors.number import TracedNumber, as_tensor_or_number
from wengert.tensors.numpy_tensor import NumPyScalar, NumPyTensor
from wengert.tensors.operands import to_value
from wengert.tensors.python_number import fits_64_bits
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.sites import EXIT, RESULT, RUNNING, Site, describe_variable
from wengert.transforms.jit.autograph_state import current_state
from wengert.utils.holder_adapters import ATOMIC_TYPES

T = TypeVar("T")
UNBOUND = object()  # Stands for a variable that is unassigned, or that will not be read again.
Values = dict[str, object]  # By the name of the variable.

_KINDS = "buifc"  # The kinds of dtypes, each of which can hold the Python numbers of the earlier ones.


class UnstageableError(Exception):
    """Python has to run a statement. The message says why, as a clause such as "it changes `x`"."""


def cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


class Variables:
    """The variables that the blocks of `site` assign. `cells` are Python's closure cells that store them, by name."""

    def __init__(self, site: Site, cells: Mapping[str, CellType]) -> None:
        self.site, self.cells = site, cells

    @classmethod
    def of(cls, site: Site, block: Callable[..., object]) -> Variables:
        assert isinstance(block, FunctionType)
        return cls(site, dict(zip(block.__code__.co_freevars, block.__closure__ or (), strict=True)))

    def __getitem__(self, name: str) -> object:
        return cell_contents(self.cells[name])

    def __setitem__(self, name: str, value: object) -> None:
        if value is UNBOUND:
            del self.cells[name].cell_contents
        else:
            self.cells[name].cell_contents = value

    @property
    def exit(self) -> int:
        """The code of the pending `break`, `continue` or `return`, or else `RUNNING`. It may be traced."""
        return cast("int", self[EXIT]) if EXIT in self.site.assigned else RUNNING

    def resume(self) -> None:
        """Clear any pending `break`, `continue` or `return`."""
        for name, value in ((EXIT, RUNNING), (RESULT, UNBOUND)):
            if name in self.site.assigned:
                self[name] = value

    def values(self, live: Collection[str] | None = None) -> Values:
        """Return the values of all variables. With `live`, the other variables count as unbound."""
        return {x: self[x] if live is None or x in live or x == EXIT else UNBOUND for x in self.site.assigned}

    def live_values(self) -> Values:
        """Return the outputs at the end of a block, given the exit that the block has taken."""
        live_after, code = self.site.live_after, self.exit
        live = live_after[code] if type(code) is int else frozenset[str]().union(*live_after.values())
        return {name: self[name] if name in live else UNBOUND for name in self.site.outputs}

    def assign(self, values: Mapping[str, object]) -> None:
        """Set all variables. Those that are not in `values` become unbound."""
        for name in self.site.assigned:
            self[name] = values.get(name, RUNNING if name == EXIT else UNBOUND)


class Slot:
    """Stands for a tensor with the shape, dtype and class of `example`.

    Attributes:
        may_be_number: Whether the slot is a mutable tensor that stands for a Python number on some path. `x += 1`
            changes a tensor for all its aliases, but rebinds only `x` for a number, so `before_update` has to know.
    """

    def __init__(self, example: Tensor, may_be_number: bool = False) -> None:
        self.example = example
        self.shape, self.dtype = example.shape, example._value.dtype
        self.is_weak = example._weak_dtype is not None
        self.may_be_number = may_be_number or id(example) in current_state().possible_numbers

    def mark(self, leaf: T, statement: Hashable) -> T:
        """Return `leaf`, which `statement` has made for this slot, after noting whether it may stand for a number."""
        if self.may_be_number:
            current_state().possible_numbers[id(leaf)] = leaf, statement
        return leaf

    def __repr__(self) -> str:
        number = f"a Python {type(self.dtype.type().item()).__name__}"
        return number if isinstance(self.example, TracedNumber) else format_type(self.shape, self.dtype)

    def to_value(self, leaf: object) -> Value:
        """Return the value of a leaf that has been merged into this slot."""
        if leaf is UNBOUND:
            return broadcast_scalar(self.shape, 0, self.dtype)
        return to_value(leaf, "autograph", self.dtype)

    def to_leaf(self, value: Value, statement: Hashable) -> object:
        """Return the object that a variable gets for a result of the op. An untraced number becomes a Python number."""
        if isinstance(self.example, TracedNumber) and not isinstance(value, Tracer):
            return np.asarray(value).item()
        return self.mark(self.example._new_like(value, thread_state.frame.tag), statement)


def is_mutable(x: object) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, TracedNumber | NumPyScalar)


def before_update(x: object) -> object:
    """Return the object to which `x += y` is applied.

    If the tensor `x` may stand for a number, this is a clone, and `x` is marked as outdated: its aliases should see the
    update only on the paths where it is a tensor.
    """
    if (entry := current_state().possible_numbers.get(id(x))) is None:
        return x
    frame, tensor, statement = thread_state.frame, cast("Tensor", x), entry[1]
    clone, cell = Slot(tensor).mark(tensor.clone(), statement), frame.resolve(tensor)
    frame.track_aliases().note_write(cell)
    frame.track_aliases().outdate(cell, statement)
    return clone


def slot_for(x: object) -> Slot | None:
    """Return the slot for a tensor or a number, and None for anything else."""
    if isinstance(x, Slot):
        return x
    if isinstance(x, Tensor):
        return Slot(x)
    if isinstance(x, np.number | np.bool_):
        return Slot(NumPyScalar._new(np.asarray(x), thread_state.frame.tag))
    if isinstance(x, Symbolic):
        x = SCALAR_DTYPES[type(x)].type().item()
    return Slot(as_tensor_or_number(x, "autograph")) if fits_64_bits(x) else None


def _mapping_of(x: object) -> Values | None:
    """Return a dict itself, or the attributes of a dataclass. Return None for anything else."""
    is_record = dataclasses.is_dataclass(type(x)) and hasattr(x, "__dict__")
    return vars(x) if is_record else x if type(x) is dict else None


def is_mutable_container(x: object) -> bool:
    return type(x) is list or _mapping_of(x) is not None


def parts_of(x: object) -> list[object] | None:
    """Return the values in a tuple, named tuple, list, dict or dataclass. Return None for a leaf."""
    if (mapping := _mapping_of(x)) is not None:
        return list(mapping.values())
    is_sequence = type(x) in (tuple, list) or (isinstance(x, tuple) and hasattr(x, "_make"))
    return list(cast("Iterable[object]", x)) if is_sequence else None


def with_parts(x: object, parts: Iterable[object]) -> object:
    """Return a new container like `x`."""
    if _mapping_of(x) is not None:
        mapping = cast("Values", _mapping_of(new := copy.copy(x)))
        mapping.update(zip(list(mapping), parts, strict=True))
        return new
    make = cast("Callable[[Iterable[object]], object]", getattr(x, "_make", type(x)))
    return make(parts)


def walk(x: object) -> Iterator[object]:
    """Yield `x`, and the containers and leaves in it."""
    yield x
    for part in parts_of(x) or ():
        yield from walk(part)


def slots_in(template: object) -> list[Slot]:
    return [x for x in walk(template) if type(x) is Slot]


def leaves_for(template: object, value: object) -> list[object]:
    """Return the leaf of `value` for each slot of `template`."""
    if type(template) is Slot:
        return [value]
    parts = parts_of(template) or []
    pairs = zip(parts, parts_of(value) or [UNBOUND] * len(parts), strict=False)
    return [leaf for pair in pairs for leaf in leaves_for(*pair)]


def fill(template: object, leaves: Iterator[object]) -> object:
    """Return `template` with the next of `leaves` in each slot. A container without slots stays the same object."""
    if type(template) is Slot:
        return next(leaves)
    return with_parts(template, [fill(x, leaves) for x in parts_of(template) or ()]) if slots_in(template) else template


def merge(a: object, b: object, name: str) -> object:
    """Return a template for the variable `name`, which is `a` on one path and `b` on another. `a` may be a template.

    The result is `a` itself if `a` already covers `b`.
    """
    if a is b or (b is UNBOUND and type(a) is Slot) or _are_equal_constants(a, b):
        return a
    if a is UNBOUND or b is UNBOUND:
        return _merge_with_unbound(b if a is UNBOUND else a, name)
    first, second = slot_for(a), slot_for(b)
    parts, others = parts_of(a), parts_of(b)
    if first is not None and second is not None:
        if (merged := _merge_slots(first, second)) is not None:
            has_number = any(x.may_be_number or not is_mutable(x.example) for x in (first, second))
            is_covered = merged.may_be_number or not (has_number and is_mutable(merged.example))
            return merged if is_covered else Slot(merged.example, may_be_number=True)
    elif parts is not None and others is not None and _structure_of(a) == _structure_of(b):
        return _with_changed_parts(a, [merge(x, y, name) for x, y in zip(parts, others, strict=True)])
    raise UnstageableError(f"{describe_variable(name)} may be {_describe(first or a)} or {_describe(second or b)}")


def _structure_of(x: object) -> object:
    return type(x), list(_mapping_of(x) or ()), len(parts_of(x) or ())


def _with_changed_parts(x: object, parts: list[object]) -> object:
    is_unchanged = all(new is old for new, old in zip(parts, parts_of(x) or (), strict=True))
    return x if is_unchanged else with_parts(x, parts)


def _merge_with_unbound(x: object, name: str) -> object:
    if (parts := parts_of(x)) is not None:
        return _with_changed_parts(x, [_merge_with_unbound(part, name) for part in parts])
    if isinstance(x, Tensor):
        return Slot(x)
    if type(x) in ATOMIC_TYPES or isinstance(x, Slot | Symbolic | np.generic):
        return x
    # Any other object may hold tracers, which must not outlive their trace.
    raise UnstageableError(f"{describe_variable(name)} may be unassigned or {_describe(x)}")


def _are_equal_constants(a: object, b: object) -> bool:
    if isinstance(a, Symbolic):
        return provably_equal(a, b)
    return type(a) is type(b) and type(a) in ATOMIC_TYPES and exact(a) == exact(b)


def _describe(x: object) -> str:
    return "a NumPy array" if isinstance(x, np.ndarray) else reprlib.repr(x)


def _merge_slots(a: Slot, b: Slot) -> Slot | None:
    """Return a slot that can hold both `a` and `b`, preferably `a`, or None. Only a weak dtype may be promoted."""
    if a.shape != b.shape:
        return None
    if a.is_weak and b.is_weak:
        dtype = promote(a.dtype, b.dtype)
        return max(a, b, key=lambda x: (x.dtype == dtype, is_mutable(x.example)))
    if a.is_weak or b.is_weak:
        number, tensor = (a, b) if a.is_weak else (b, a)
        kind = "f" if tensor.dtype.kind == "V" else tensor.dtype.kind  # NumPy reports bfloat16 as the kind "V".
        # A short integer would wrap around in later arithmetic where Python's integer does not.
        may_wrap = kind == "u" or (kind == "i" and tensor.dtype.itemsize < 4)
        return tensor if _KINDS.index(kind) >= _KINDS.index(number.dtype.kind) and not may_wrap else None
    if a.dtype != b.dtype or a.example._is_key != b.example._is_key:
        return None
    if a.example._follows_numpy == b.example._follows_numpy:
        return b if is_mutable(b.example) and not is_mutable(a.example) else a
    with_numpy_rules = a if a.example._follows_numpy else b
    if is_mutable(with_numpy_rules.example):
        return with_numpy_rules
    return Slot(NumPyTensor._new(with_numpy_rules.example._value, thread_state.frame.tag))
