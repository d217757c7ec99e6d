"""Which parameter a leaf of a module stands for. An optimizer needs that to pair a gradient with its own model."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias, cast

from wengert.tensors.cell import TOP, Cell, FrameTag, tag_of
from wengert.tensors.frames import Frame
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.tracing import TracingFrame


class Passed(NamedTuple):
    """The origin of an input of a trace, which differs from call to call. `traced` is that of the call being traced."""

    home: FrameTag
    position: int
    traced: Origin


# Candidates, of which the first that is still valid counts: a stand-in inside a transform, and then its original.
Origin: TypeAlias = tuple["weakref.ref[Tensor] | Passed", ...]

_pinned: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def own(x: Tensor, inherited: Origin) -> Origin:
    """The origin of a parameter: itself, and if it only stands in for another, that other one afterwards."""
    reference = weakref.ref(x)
    return (reference,) if x._tag is TOP else (reference, *[y for y in inherited if y is not reference])


def passed_in(frame: Frame, leaves: Sequence[object], origins: Sequence[Origin]) -> Sequence[Origin]:
    """The origins for a module of `leaves`. A trace also serves other arguments than those that it was made for."""
    if not isinstance(frame, TracingFrame):
        return origins
    loans = [frame.captures.get(id(x)) for x in leaves]
    return [(Passed(frame.tag, loan.position, x),) if loan else x for loan, x in zip(loans, origins, strict=True)]


def note(frame: Frame, leaves: Iterable[object], origins: Iterable[Origin]) -> None:
    """Leave each origin with its tensor, where `passed_out` finds it if the tensor is a compiled call's input."""
    for x, origin in zip(leaves, origins, strict=True):
        if isinstance(x, Tensor):
            (x if x._tag is frame.tag else frame.resolve(x))._origin = origin


def passed_out(origin: Origin, inputs: Sequence[object]) -> Origin:
    """The origin of a result of a compiled call that had these cells as `inputs`."""
    for candidate in origin:
        if isinstance(candidate, Passed):
            return cast("Origin", getattr(cast("Cell", inputs[candidate.position]), "_origin", ()))
    return origin


def resolved(origin: Origin) -> tuple[Tensor | None, bool]:
    """The parameter, if it is known, and whether a later call of the running trace might have another."""
    for candidate in origin:
        if isinstance(candidate, Passed):
            if not candidate.home.recorder.closed:
                return resolved(candidate.traced)[0], True
        elif (x := candidate()) is not None and not tag_of(x).recorder.closed:
            return x, False
    return None, False


def pin(parameters: Iterable[Tensor]) -> None:
    """From now on, a trace serves a gradient of these parameters only if it was made for the same ones."""
    _pinned.update({id(x): x for x in parameters})


def pinned_among(origins: Iterable[Origin]) -> list[tuple[int, int]]:
    """The position and the id of each pinned parameter."""
    found = [id(resolved(origin)[0]) for origin in origins] if _pinned else []
    return [(position, key) for position, key in enumerate(found) if key in _pinned]
