"""Which attributes the code of a function or of a module's class reads, as far as its bytecode tells."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from inspect import getattr_static, unwrap
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace

from wengert.utils import holders
from wengert.utils.forms import Key
from wengert.utils.variable_uses import Uses, uses_of

Names = frozenset[str] | None  # of attributes; None stands for any
_DYNAMIC = object()  # stands for an attribute that only `__getattr__` could give


def _reads_of_self(method: FunctionType) -> Names:
    code = method.__code__
    if not code.co_argcount or "__class__" in code.co_freevars:  # `super()` passes `self` on without naming it
        return None
    return uses_of(code).attributes.get(code.co_varnames[0], frozenset())


def reads_of(holder: object) -> Callable[[Key], Names]:
    """For each part of the holder, the attributes that the holder's code reads of it, or None if it may read any."""
    if isinstance(holder, FunctionType):
        return lambda key: uses_of(holder.__code__).attributes.get(str(key))
    if isinstance(holder, MethodType) and isinstance(method := holder.__func__, FunctionType):
        return lambda key: _reads_of_self(method) if key == "__self__" else None
    return lambda _: None


def with_methods(x: object, names: Names) -> Names:
    """The attributes `names` of `x`, with those that the methods and properties among them read in turn."""
    if names is None or not (holders.form_of(x) is holders.INSTANCE or isinstance(x, SimpleNamespace)):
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


@lru_cache(maxsize=1024)
def _methods(cls: type) -> tuple[tuple[str, Uses], ...]:
    """The methods and properties of the class, with those that it overrides."""
    members = [(name, x) for base in cls.__mro__[:-1] for name, x in vars(base).items()]
    functions = [(name, x.fget if isinstance(x, property) else x) for name, x in members]
    unwrapped = [(name, unwrap(f)) for name, f in functions if callable(f)]
    return tuple((name, uses_of(f.__code__)) for name, f in unwrapped if isinstance(f, FunctionType))


@lru_cache(maxsize=1024)
def _forward_methods(cls: type) -> tuple[Uses, ...]:
    """`forward`, and the methods that it names, directly or not."""
    names, found = {".forward"}, list[Uses]()
    while len(reached := [uses for name, uses in _methods(cls) if f".{name}" in names]) > len(found):
        found = reached
        names.update(*[uses.attributes for uses in found])
    return tuple(found)


def is_used_by_forward(module: object, attribute: str) -> bool:
    """Whether `forward` may read the attribute, given as ".name". Without a `forward`, any attribute counts."""
    cls: type = type(module)
    methods = _forward_methods(cls)
    if any(attribute in uses.attributes for uses in methods):
        return True
    return not methods or any("getattr" in uses.globals for uses in methods)


@lru_cache(maxsize=1024)
def assigned_by_forward(cls: type) -> frozenset[str]:
    return frozenset[str]().union(*[uses.assigned for uses in _forward_methods(cls)])


def named_reads(module: object, attribute: str, x: object) -> Names:
    """What the module's methods read of `x`, its `attribute`. None if they never use `x`, or use it as a whole."""
    cls: type = type(module)
    found = [uses.attributes[attribute] for _, uses in _methods(cls) if attribute in uses.attributes]
    return with_methods(x, frozenset[str]().union(*filter(None, found))) if found and all(found) else None


def reads_through(module: object, path: Sequence[str], x: object) -> tuple[Names, Names]:
    """The attributes of `x`, which lies at `path` in the module, that any method may read, and that `forward` may."""
    cls: type = type(module)
    everywhere = _reads_through([uses for _, uses in _methods(cls)], path)
    return with_methods(x, everywhere), with_methods(x, _reads_through(_forward_methods(cls), path))


def _reads_through(methods: Iterable[Uses], path: Sequence[str]) -> frozenset[str]:
    found = set[str]()
    for uses in methods:
        if path and path[0] in uses.attributes:
            names = uses.attributes.get(path[-1])  # None if the object is called, passed on, or an item
            found |= names or {"__call__", *[key[1:] for key in uses.attributes if key.startswith(".")]}
    return frozenset(found)
