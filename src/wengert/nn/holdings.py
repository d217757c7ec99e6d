"""The search for layers and Variables in what is no tree: functions, helper objects and other containers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from inspect import getattr_static
from types import FunctionType, MemberDescriptorType, MethodType
from typing import NamedTuple, Protocol

from wengert.api.state import dotted
from wengert.core import holders
from wengert.core.holders import ATOMS, Form, Key
from wengert.core.variables import uses_of
from wengert.tensors.tensor import Tensor

Path = tuple[str, ...]  # the steps to a place, as one writes them: ".body", "[0]", ".weight"
_DYNAMIC = object()  # stands for an attribute that only `__getattr__` could give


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
    form: Form
    place: AttributePath
    parts: dict[Key, object] = field(default_factory=dict)  # those that were looked at
    labels: dict[Key, str] = field(default_factory=dict)  # of the parts that might hold something
    leaves: dict[Key, int] = field(default_factory=dict)  # the positions of the parts that are leaves of the module


class Step(NamedTuple):
    value: object
    place: AttributePath
    holder: Holder
    key: Key
    wanted: frozenset[str] | None = None  # the attributes that a function reads of the value; None if it may read any
    function: object = None  # the outermost one on the way
    unnamed: Holder | None = None  # a holder on the way whose parts have no names


class Finder(Protocol):
    """The walk over a module that the search adds to."""

    def is_module(self, x: object) -> bool: ...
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

    def add(self, x: object, place: AttributePath) -> int:
        self.roots.parts[position := len(self.places)] = x
        self.places.append(place)
        return position

    def search(self, finder: Finder) -> None:
        """Hand all that is found to `finder`, which may add the holders of the modules that it adopts."""
        unnamed: list[Step] = []
        for position, place in enumerate(self.places):
            pending = [Step(self.roots.parts[position], place, self.roots, position)]
            while pending:
                for step in reversed(list(self._visit(pending.pop(), finder))):
                    (pending if step.unnamed is None else unnamed).append(step)
        while unnamed:  # last, because all that they hold must have a name from elsewhere
            unnamed += self._visit(unnamed.pop(), finder)

    def _visit(self, step: Step, finder: Finder) -> Iterable[Step]:
        x, place = step.value, step.place
        is_module = finder.is_module(x)
        is_new = is_module and not finder.is_known(x)
        if is_new and step.function is not None and finder.encloses(x, place.owner, step.function):
            # A part of a model closes over the model. Only what the function reads of that belongs to the part.
            return self._open(step._replace(wanted=_with_methods(x, step.wanted) or frozenset()))
        if is_module or finder.is_weight(x, place):
            if step.unnamed is None:
                if (position := finder.adopt(x, place)) is not None:
                    step.holder.leaves[step.key] = position
            elif not finder.is_known(x):
                raise TypeError(
                    f"{dotted(step.unnamed.place.path)} is a {type(step.unnamed.value).__name__}, in which a layer or "
                    "Variable has no name to be saved under; keep it in an attribute, a list or a dict too"
                )
            return ()
        return () if issubclass(type(x), Tensor) else self._open(step._replace(wanted=_with_methods(x, step.wanted)))

    def _open(self, step: Step) -> Iterator[Step]:
        x, place = step.value, step.place
        marked = {path[len(place.within)] for path in place.owner._slots or () if _is_inside(path, place.within)}
        if (form := holders.form_of(x)) is None or (not marked and holders.is_plain_data(x)):
            return
        holder = self.holders.setdefault(id(x), Holder(x, form, place))
        parts, wanted = form.parts(x), _reads_of(x)
        if issubclass(type(x), Iterator):  # code that produces a stream of data is no part of the model
            parts = {key: part for key, part in parts.items() if form.has_names or not callable(part)}
        function = x if step.function is None and callable(x) else step.function
        unnamed = step.unnamed or (None if form.has_names else holder)
        for key, part in parts.items():
            if key in holder.parts or (step.wanted is not None and isinstance(key, str) and key not in step.wanted):
                continue
            holder.parts[key] = part
            if marked or type(part) not in ATOMS:
                label = holder.labels[key] = form.label(key, parts)
                if form.owns:
                    yield Step(part, holder.place.at(label), holder, key, wanted(key), function, unnamed)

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


def _reads_of_self(method: FunctionType) -> frozenset[str] | None:
    code = method.__code__
    if not code.co_argcount or "__class__" in code.co_freevars:  # `super()` passes `self` on without naming it
        return None
    return uses_of(code).attributes.get(code.co_varnames[0], frozenset())


def _reads_of(holder: object) -> Callable[[Key], frozenset[str] | None]:
    """For each part of the holder, the attributes that the holder's code reads of it, or None if it may read any."""
    if isinstance(holder, FunctionType):
        return lambda key: uses_of(holder.__code__).attributes.get(str(key))
    if isinstance(holder, MethodType) and isinstance(method := holder.__func__, FunctionType):
        return lambda key: _reads_of_self(method) if key == "__self__" else None
    return lambda _: None


def _with_methods(x: object, names: frozenset[str] | None) -> frozenset[str] | None:
    """The attributes `names` of `x`, with those that the methods and properties among them read in turn."""
    if names is None or holders.form_of(x) is not holders.INSTANCE:
        return None
    found, pending = set(names), list(names)
    while pending:
        name = pending.pop()
        member = getattr_static(x, name, _DYNAMIC)
        if member is _DYNAMIC and hasattr(type(x), "__getattr__"):
            return None
        if member is getattr_static(type(x), name, _DYNAMIC) and hasattr(member, "__get__"):
            if isinstance(member, staticmethod | classmethod | MemberDescriptorType):
                continue
            code = member.fget if isinstance(member, property) else member
            if not isinstance(code, FunctionType) or (more := _reads_of_self(code)) is None:
                return None
            pending += more - found
            found |= more
    return frozenset(found)
