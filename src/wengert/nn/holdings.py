"""The search for layers and Variables in what is no tree: functions, helper objects and other containers."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import NamedTuple, Protocol

from wengert.nn.contexts import Context, Modules, context_of, is_read_for_settings
from wengert.nn.reading import is_used_by_forward, reads_of, reads_through, with_methods
from wengert.tensors.restorable import dotted
from wengert.tensors.tensor import Tensor
from wengert.utils import holders
from wengert.utils.forms import ATOMS, Form, Key
from wengert.utils.variable_uses import uses_of

Path = tuple[str, ...]  # the steps to a place, as one writes them: ".body", "[0]", ".weight"


class Owner(Protocol):
    @property
    def _slots(self) -> Collection[Path] | None: ...


class AttributePath(NamedTuple):
    """Where something is. The first `depth` steps of the path lead to the module that owns it."""

    path: Path
    owner: Owner
    depth: int

    @property
    def within(self) -> Path:
        return self.path[self.depth :]

    def at(self, label: str) -> AttributePath:
        return AttributePath((*self.path, label), self.owner, self.depth)


@dataclass
class Holder:
    value: object
    form: Form[object]
    place: AttributePath
    parts: dict[Key, object] = field(default_factory=dict)  # those that were looked at
    labels: dict[Key, str] = field(default_factory=dict)  # of the parts that might hold something
    leaves: dict[Key, int] = field(default_factory=dict)  # the positions of the parts that are leaves of the module


class Claim(enum.Enum):
    """Whether a new layer or Variable at some place belongs to the module."""

    PART = enum.auto()
    OUTSIDE = enum.auto()
    AMBIGUOUS = enum.auto()


class Step(NamedTuple):
    value: object
    place: AttributePath
    holder: Holder
    key: Key
    wanted: frozenset[str] | None = None  # the attributes that a function reads of the value; None if it may read any
    function: object = None  # the outermost one on the way
    unnamed: Holder | None = None  # a holder on the way whose parts have no names
    claim: Claim = Claim.PART
    siblings: frozenset[int] = frozenset()  # the ids of the modules that share a context on the way


class Finder(Modules, Protocol):
    """The walk over a module that the search adds to."""

    def is_known(self, x: object) -> bool: ...
    def is_weight(self, x: object, place: AttributePath) -> bool: ...
    def encloses(self, module: object, *inner: object) -> bool: ...
    def adopt(self, x: object, place: AttributePath) -> int | None: ...


class Holdings:
    """A graph of the holders among a module's attributes. Those attributes themselves are the parts of `roots`."""

    def __init__(self, root: Owner) -> None:
        self.roots = Holder(None, holders.INSTANCE, AttributePath((), root, 0))
        self.places: list[AttributePath] = []
        self.holders: dict[int, Holder] = {}
        self._contexts: dict[int, Context | None] = {}
        self._opened: set[tuple[int, Key, Claim]] = set()  # a shared holder may be reached with several claims

    def add(self, x: object, place: AttributePath) -> int:
        self.roots.parts[position := len(self.places)] = x
        self.places.append(place)
        return position

    def search(self, finder: Finder) -> None:
        """Hand all that is found to `finder`, which may add the holders of the modules that it adopts."""
        later: list[Step] = []
        for position, place in enumerate(self.places):
            pending = [Step(self.roots.parts[position], place, self.roots, position)]
            while pending:
                for step in reversed(list(self._visit(pending.pop(), finder))):
                    (pending if step.unnamed is None and step.claim is Claim.PART else later).append(step)
        while later:  # these add nothing to the module, and must know all its parts
            later += self._visit(later.pop(), finder)

    def _visit(self, step: Step, finder: Finder) -> Iterable[Step]:
        x, place = step.value, step.place
        is_module = finder.is_module(x)
        if not (is_module or finder.is_weight(x, place)):
            return () if issubclass(type(x), Tensor) else self._open(step, finder)
        is_new = not finder.is_known(x) and place.within not in (place.owner._slots or ())
        if is_new and is_module and step.function is not None and finder.encloses(x, place.owner, step.function):
            # A part of a model closes over the model. Only what the function reads of that belongs to the part.
            wanted = step.wanted if with_methods(x, step.wanted) is not None else frozenset()
            return self._open(_shared(step)._replace(wanted=wanted), finder)
        if is_new and (step.claim is Claim.OUTSIDE or id(x) in step.siblings or _is_kept_copy(x, step)):
            return ()
        if is_new and step.claim is Claim.AMBIGUOUS:
            raise TypeError(
                f"{dotted(place.path)} lies in an object that holds the module too, so it may be a part of the module "
                "or not; to train and save it with the module, keep it in an attribute of the module as well, or else "
                "refer to that object through weakref.proxy"
            )
        if step.unnamed is None:
            if (position := finder.adopt(x, place)) is not None:
                step.holder.leaves[step.key] = position
        elif not finder.is_known(x):
            raise TypeError(
                f"{dotted(step.unnamed.place.path)} is a {type(step.unnamed.value).__name__}, in which a layer or "
                "Variable has no name to be saved under; keep it in an attribute, a list or a dict too"
            )
        return ()

    def _open(self, step: Step, finder: Finder) -> Iterator[Step]:
        x, place = step.value, step.place
        marked = {path[len(place.within)] for path in place.owner._slots or () if _is_inside(path, place.within)}
        if (form := holders.form_of(x)) is None or (not marked and holders.is_plain_data(x)):
            return
        if id(x) not in self._contexts:
            self._contexts[id(x)] = None if finder.is_module(x) else context_of(x, finder)
        holder = self.holders.setdefault(id(x), Holder(x, form, place))
        parts, reads = form.parts(x), reads_of(x)
        if issubclass(type(x), Iterator):  # code that produces a stream of data is no part of the model
            parts = {key: part for key, part in parts.items() if form.has_names or not callable(part)}
        wanted, used = with_methods(x, step.wanted), None
        if (context := self._contexts[id(x)]) is not None:
            if step.function is None:
                wanted, used = reads_through(place.owner, place.within, x)
            step = _inside(context, step)
        elif len(place.within) == 1 and is_read_for_settings(x, place.owner, place.within[0], finder):
            step = step._replace(claim=Claim.OUTSIDE)
        function = x if step.function is None and callable(x) and context is None else step.function
        unnamed = step.unnamed or (None if form.has_names else holder)
        for key, part in parts.items():
            claim = _shared(step).claim if _is_global(x, key) else step.claim
            claim = claim if _is_among(key, used) else Claim.OUTSIDE
            if (id(x), key, claim) in self._opened or not _is_among(key, wanted):
                continue
            self._opened.add((id(x), key, claim))
            holder.parts[key] = part
            if marked or type(part) not in ATOMS:
                label = holder.labels[key] = form.label(key, parts)
                if form.owns:
                    inner = holder.place.at(label)
                    yield Step(part, inner, holder, key, reads(key), function, unnamed, claim, step.siblings)

    def leading_to(self, is_part: Callable[[object], bool]) -> list[Holder]:
        """The holders from which a part of the module can be reached, in the order in which they were found."""
        outer: defaultdict[int, list[Holder]] = defaultdict(list)
        pending, found = [], set()
        for holder in self.holders.values():
            parts = [holder.parts[key] for key in holder.labels]
            if holder.leaves or any(map(is_part, parts)):
                pending.append(holder)
            for part in parts:
                outer[id(part)].append(holder)
        while pending:
            if (key := id(pending.pop().value)) not in found:
                found.add(key)
                pending += outer[key]
        return [holder for key, holder in self.holders.items() if key in found]


def _is_inside(path: Path, outer: Path) -> bool:
    return len(path) > len(outer) and path[: len(outer)] == outer


def _is_among(key: Key, attributes: frozenset[str] | None) -> bool:
    return attributes is None or isinstance(key, int) or key in attributes


def _is_global(x: object, key: Key) -> bool:
    return type(x) is FunctionType and key in uses_of(x.__code__).globals


def _is_kept_copy(x: object, step: Step) -> bool:
    """Whether `x` is a copy of the module, as a callback keeps of the best one: it has such a callback too."""
    owner, within = step.place.owner, step.place.within
    if type(x) is not type(owner) or not within or is_used_by_forward(owner, within[0]):
        return False
    return type(getattr(x, within[0][1:], None)) is type(getattr(owner, within[0][1:]))


def _shared(step: Step) -> Step:
    """For a step into what others hold too. A layer there is a part only if the module computes with it."""
    within = step.place.within
    return step if not within or is_used_by_forward(step.place.owner, within[0]) else step._replace(claim=Claim.OUTSIDE)


def _inside(context: Context, step: Step) -> Step:
    """For a step into a context. That of other modules alone, such as a model's blocks, is a mere container."""
    step = _shared(step)
    if step.claim is Claim.OUTSIDE or type(step.place.owner) not in context.classes:
        return step
    step = step._replace(siblings=step.siblings | context.members)
    if step.function is not None:  # which names the layers that it uses
        return step
    may_be_helper = len(context.members) == 1 and not issubclass(type(step.value), Collection)
    return step._replace(claim=Claim.AMBIGUOUS if may_be_helper else Claim.OUTSIDE)
