"""Why a gradient is missing or zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from wengert.core import debug_hooks
from wengert.core.devices import Device, device_of
from wengert.core.dtypes import DType, is_inexact
from wengert.core.op import Cotangent, DeferredCotangent, MultiOp, Op
from wengert.core.values import Level, Value, WrapperTracer
from wengert.debug.scopes import require_top_level
from wengert.interpreters.recording import MultiOutputCotangent, Node, detached
from wengert.interpreters.reverse import ancestors, backpropagate
from wengert.ops import elementwise as ew
from wengert.ops.cotangents import dense
from wengert.tensors import functionalization, history
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.number import as_cell
from wengert.tensors.reading import concrete
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import SourceLocation, api_boundary

Finding = tuple[str, SourceLocation]
_READERS = {"__float__": "float()", "__int__": "int()", "__complex__": "complex()", "__array__": "numpy"}
_ONLY_SHOWN = ("__repr__", "__format__", "print")
_FLAT = {
    "relu": "is dead: none of its inputs is positive",
    "where": "selects none of it",
    "multiply": "multiplies it by zeros",
    "matmul": "multiplies it by zeros",
}
_UNDER_NO_GRAD = "it is used under no_grad"
_MOST_FINDINGS = 8


@dataclass(eq=False)
class Link:
    """How a value depends on the variable. It is `live` if a derivative comes along, and `cut` says why one stops."""

    parents: Sequence[Link]
    live: bool
    cut: Finding | None = None


class Followed(WrapperTracer):
    __slots__ = ("link",)
    level: Follower

    def __init__(self, level: Follower, value: Value, link: Link) -> None:
        self.level, self.value, self.link = level, value, link
        self.shape, self.dtype = value.shape, value.dtype

    def get_device(self) -> Device | None:
        return device_of(self.value)

    def lower(self) -> Value:
        place = debug_hooks.location_of("")
        if not self.level.closed and place.public_function not in _ONLY_SHOWN:
            reader = _READERS.get(place.public_function, place.public_function.strip("_"))
            cut = (f"{reader} takes its values out, without their history", place) if self.link.live else None
            self.level.read.append(Link([self.link], False, cut))
        return self.value


class Follower(Level):
    """Lies beneath history, and follows the variable's values also where history does not."""

    def __init__(self) -> None:
        super().__init__("explain_gradient")
        self.read: list[Link] = []  # what has left for Python

    def link_of(self, x: Value) -> Link | None:
        return x.link if isinstance(x, Followed) and x.level is self else None

    def _beneath(self, args: Sequence[Value]) -> list[Value]:
        return [x.value if isinstance(x, Followed) and x.level is self else x for x in args]

    def _followed(self, op: Op | MultiOp, args: Sequence[Value], y: Value) -> Value:
        links = {n: link for n, link in enumerate(map(self.link_of, args)) if link is not None}
        arriving = [n for n, link in links.items() if link.live]
        live = is_inexact(y.dtype) and any(not isinstance(op, Op) or op.vjp_reads(n) is not None for n in arriving)
        return Followed(self, y, Link(list(links.values()), live, _cut(op, y.dtype) if arriving and not live else None))

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        return self._followed(op, args, op(*self._beneath(args)))

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        return [self._followed(op, args, y) for y in op(*self._beneath(args))]


def _cut(op: Op | MultiOp, dtype: DType) -> Finding:
    place = debug_hooks.location_of(op.name)
    if op is not ew.stop_gradient:
        what = f"the conversion to {dtype}" if op.name == "cast" else place.description
        return f"{what} has no derivative", place
    if place.public_function in ("detach", "stop_gradient"):
        return f"{place.public_function} cuts it", place
    if not thread_state.frame.mode.recording:
        return _UNDER_NO_GRAD, place
    if place.public_function.startswith("assign"):
        return f"{place.public_function} records nothing", place
    is_constructor = place.public_function in ("__init__", "tensor", "asarray")
    return (
        f"{'a new leaf is made from it, which' if is_constructor else place.public_function} drops its history",
        place,
    )


class FollowingFrame(Frame):
    """What is written in it is never committed."""

    def __init__(self, follower: Follower, variable: Node) -> None:
        super().__init__(thread_state.frame, follower, thread_state.frame.mode._replace(inlining=True, eager=True))
        self.follower, self.variable = follower, variable
        self.entries: dict[Node, Node] = {}  # the sources that depend on the variable, and the node of each outside
        self.unspent_tapes.add(self)

    def _sees(self, node: Node) -> bool:
        """As a tape would, so that a backward pass in the function frees nothing."""
        return True

    def capture(self, cell: Cell) -> Cell:
        outer = self.outside().resolve(cell)
        if id(outer) not in self.proxies:
            node = self.outside().node_of(outer)
            depends = node is not None and self.variable in ancestors([node])
            follow: Callable[[Value], Value] = lambda x: Followed(self.follower, detached(x), Link((), True))
            self.proxies[id(outer)] = twin = self.make_proxy(outer, follow if depends else detached)
            if depends and node is not None and (inside := self.node_of(twin)) is not None:
                self.entries[inside] = node
        return self.proxies[id(outer)]


def _is_zero(g: Cotangent) -> bool:
    parts = g.parts.values() if isinstance(g, MultiOutputCotangent) else [g]
    return not any(concrete(dense(part)).any() for part in parts)


class Vanishing(debug_hooks.DebugHook):
    """Notes the rules that turn a cotangent into zeros."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def on_differentiate(self, given: Sequence[Cotangent], run: debug_hooks.Derivation) -> Sequence[Cotangent]:
        parts, place = run(), debug_hooks.location_of("")
        has_elements = all(isinstance(part, DeferredCotangent) or dense(part).size for part in parts)
        if (
            thread_state.frame.parent is None
            and has_elements
            and any(map(_is_zero, parts))
            and not all(map(_is_zero, given))
        ):
            what = place._replace(is_derivative=False).description
            self.findings.append((f"{what} {_FLAT.get(place.op, 'is flat at all of its inputs')}", place))
        return parts


def _cuts(ends: Iterable[Link], through_live: bool = False) -> list[Finding]:
    seen = dict.fromkeys(ends)
    stack = list(seen)
    while stack:
        for parent in stack.pop().parents:
            if parent not in seen and (through_live or not parent.live):
                seen[parent] = None
                stack.append(parent)
    return [link.cut for link in seen if link.cut is not None]


class Explanation(str):
    """Text that shows as itself at the prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _explanation(verdict: str, findings: Sequence[Finding] = ()) -> Explanation:
    lines = list(dict.fromkeys(f"- {text}{',' * bool(place.file)}{place.quoted()}" for text, place in findings))
    lines[_MOST_FINDINGS:] = [f"- and {len(lines) - _MOST_FINDINGS} more"] * (len(lines) > _MOST_FINDINGS)
    return Explanation("\n".join([verdict, *lines]))


@api_boundary
def explain_gradient(loss_fn: Callable[[], object], variable: Tensor) -> str:
    """Run `loss_fn()`, and say why the gradient of its result by `variable` is missing or zero, or that it is not.

    It runs as under `no_jit`, and changes no tensor, no `.grad` and no random stream.

    >>> w = wg.Variable([1.2, 3.4], name="w")
    >>> wg.debug.explain_gradient(lambda: wg.round(w).sum(), w)  # doctest: +ELLIPSIS
    The gradient by w is zero:
    - round is flat at all of its inputs, at ...
    """
    require_callable(loss_fn, "explain_gradient", "loss_fn")
    require_top_level("explain_gradient")
    if not isinstance(variable, Tensor):
        raise TypeError(f"explain_gradient: variable must be one tensor, not {type(variable).__name__}")
    name = (isinstance(variable, Variable) and variable.name) or f"the tensor of shape {variable.shape}"
    missing = f"There is no gradient by {name}"
    if (start := thread_state.frame.node_of(variable)) is None:
        remedy = "make it a trainable Variable, or call requires_grad_() on it"
        reason = f"does not require grad; {remedy}" if is_inexact(variable.dtype) else f"is {variable.dtype}, no float"
        return _explanation(f"{missing}: it {reason}.")
    if not thread_state.frame.mode.recording:
        return _explanation(f"{missing}: this call is under no_grad.")
    frame, vanishing = FollowingFrame(follower := Follower(), start), Vanishing()
    with debug_hooks.using_hooks(vanishing):
        with functionalization.entered(frame):
            loss = as_cell(loss_fn(), "explain_gradient: the result of loss_fn")
            end, link = frame.node_of(loss), follower.link_of(functionalization.exported(frame, loss))
        inside = backpropagate([(end, history.ones_for(loss))], list(frame.entries))
        (g,) = backpropagate(
            [(x, g) for x, g in zip(frame.entries.values(), inside, strict=True) if g is not None], [start]
        )
    ends = [link] if link else []
    if g is None:
        if findings := _cuts(ends) or _cuts(follower.read):
            return _explanation(f"{missing}, because on the way to the loss:", findings)
        if link is not None:
            return _explanation(f"{missing}: the loss is computed from a copy of it, which is a leaf of its own.")
        if frame.entries:
            return _explanation(f"{missing}: it is used, but the loss is not computed from that.")
        return _explanation(f"{missing}: it was never used. A tensor that was detached or copied from it is another.")
    return _about(concrete(dense(g)), name, vanishing.findings, _cuts(ends, through_live=True))


def _about(gradient: np.ndarray, name: str, flat: list[Finding], cuts: list[Finding]) -> Explanation:
    cuts = [
        cut
        for cut in cuts
        if cut[1].public_function in ("detach", "stop_gradient", "astype") or cut[0] == _UNDER_NO_GRAD
    ]
    verdict = partial("The gradient by {} {}".format, name)
    if np.isnan(gradient).any():
        return _explanation(verdict("has NaN in it; wg.debug.detect_nans() says where that comes from."))
    if not gradient.any():
        reason = ":" if flat else ": its parts cancel (as at a minimum), underflow, or are empty."
        return _explanation(verdict(f"is zero{reason}"), flat + cuts)
    size = (
        f"{np.count_nonzero(gradient)} of {gradient.size} elements are not zero, the largest {abs(gradient).max():.3g}"
    )
    return _explanation(verdict(f"exists: {size}." + " But on some of its ways:" * bool(cuts)), cuts)
