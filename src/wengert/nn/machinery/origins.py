"""Remembers which parameter each leaf of a module was derived from.

    gradients = wg.grad(loss)(critic)
    optimizer.step(gradients)  # the optimizer has both a generator and a critic

`gradients` is a new module, and its structure may fit both models. So each leaf of a module that is rebuilt from a
tree carries its *origin*: a weak reference to the parameter that was in the same position when the tree was flattened.

`jit` complicates this, because one trace serves many calls, each with its own model as the argument. Inside a trace,
an origin therefore names the position of an input, and is translated to a parameter after each call.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias, cast

from wengert.tensors.cell import TOP_LEVEL_TAG, Cell, FrameTag, tag_of
from wengert.tensors.frames import Frame
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.tracing import TracingFrame


class TraceInputOrigin(NamedTuple):
    """Stands for the origin of a trace's input, which differs from call to call."""

    frame_tag: FrameTag  # identifies the frame of the trace, without keeping that frame alive
    position: int  # among the inputs of the trace
    while_tracing: LeafOrigin  # the origin of that input in the call that is being traced


# A tuple of candidates, of which the first valid one is the origin. Inside a transform, the first candidate is the
# parameter's proxy. The proxy becomes invalid when the transform ends, and then the parameter itself takes over.
LeafOrigin: TypeAlias = tuple["weakref.ref[Tensor] | TraceInputOrigin", ...]

# The parameters that `specialize_on` has been called for.
_specialized_by_id: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def of_parameter(x: Tensor, previous: LeafOrigin) -> LeafOrigin:
    """Return the origin of the parameter `x`. If `x` is a proxy, its `previous` origin follows as a fallback."""
    reference = weakref.ref(x)
    if x._tag is TOP_LEVEL_TAG:  # `x` belongs to no transform, so it stays valid
        return (reference,)
    return (reference, *[candidate for candidate in previous if candidate is not reference])


def for_new_module(frame: Frame, leaves: Sequence[object], origins: Sequence[LeafOrigin]) -> Sequence[LeafOrigin]:
    """Return the origins for a module rebuilt from `leaves`. A leaf that is a trace's input gets that position."""
    if not isinstance(frame, TracingFrame):
        return origins
    captures = [frame.captures.get(id(x)) for x in leaves]
    return [
        (TraceInputOrigin(frame.tag, capture.position, origin),) if capture else origin
        for capture, origin in zip(captures, origins, strict=True)
    ]


def attach_to_tensors(frame: Frame, leaves: Iterable[object], origins: Iterable[LeafOrigin]) -> None:
    """Store each origin on its tensor, where `for_call` finds it if the tensor becomes an input of a compiled call."""
    for x, origin in zip(leaves, origins, strict=True):
        if isinstance(x, Tensor):
            # A tensor from outside the running transform is represented in it by a proxy, which `resolve` returns.
            cell = x if x._tag is frame.tag else frame.resolve(x)
            cell._origin = origin


def for_call(origin: LeafOrigin, inputs: Sequence[object]) -> LeafOrigin:
    """Translate the origin of a trace's output to its origin in a compiled call that has these `inputs`."""
    for candidate in origin:
        if isinstance(candidate, TraceInputOrigin):
            return cast("LeafOrigin", getattr(cast("Cell", inputs[candidate.position]), "_origin", ()))
    return origin


def resolve(origin: LeafOrigin) -> tuple[Tensor | None, bool]:
    """Return the parameter that `origin` names, or None, and whether it may differ in a later call of the trace."""
    # Each frame has an autograd recorder, which is closed when the frame's transform ends. The candidates from that
    # frame are then invalid.
    for candidate in origin:
        if isinstance(candidate, TraceInputOrigin):
            if not candidate.frame_tag.recorder.closed:
                parameter, _ = resolve(candidate.while_tracing)
                return parameter, True
        else:
            parameter = candidate()
            if parameter is not None and not tag_of(parameter).recorder.closed:
                return parameter, False
    return None, False


def specialize_on(parameters: Iterable[Tensor]) -> None:
    """Make `jit` trace separately for the gradients of these parameters.

    An optimizer calls this when it pairs gradients with parameters inside a trace. The trace then updates those
    parameters, so it must not be reused for the gradients of another model with the same structure.
    """
    _specialized_by_id.update({id(x): x for x in parameters})


def specialized_parameters(origins: Iterable[LeafOrigin]) -> list[tuple[int, int]]:
    """Return the position and the parameter's id for each origin whose parameter was passed to `specialize_on`."""
    if not _specialized_by_id:
        return []
    ids = [id(resolve(origin)[0]) for origin in origins]
    return [(position, parameter_id) for position, parameter_id in enumerate(ids) if parameter_id in _specialized_by_id]
