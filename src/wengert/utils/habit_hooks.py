"""The hooks that add advice to the error when a user writes a name or a call as in another library, such as PyTorch.

For example, the error for `wg.cat` points to `wg.concat`. The advice for a missing name is looked up by the name and
its *owner*: the module, such as "wg.nn", or the class, such as "Tensor", in which the user looked for it.

The advice is in the package `habits`, which is loaded only once it is needed. Every hook is installed at run time, so
type checkers do not see it, and still flag the wrong name or keyword.
"""

from __future__ import annotations

import functools
import opcode
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from types import FrameType, MappingProxyType, ModuleType
from typing import NoReturn, TypeVar, cast

from wengert.utils.foreign_attributes import FOREIGN_ATTRIBUTES
from wengert.utils.interrupts import import_uninterrupted

F = TypeVar("F", bound=Callable[..., object])
ClassT = TypeVar("ClassT", bound=type)


def _advice() -> ModuleType:
    return import_uninterrupted("wengert.habits.advice")


# Names


class _MessageWithAdvice(str):
    """Python's message for a missing name. It looks up the advice only when it is shown, so `hasattr` loads nothing."""

    owner: str
    name: str

    def __str__(self) -> str:
        advice: str = "" if self.name.startswith("_") else _advice().for_name(self.owner, self.name)
        return self + advice

    def __repr__(self) -> str:
        return repr(str(self))

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)


def _with_advice(text: str, owner: str, name: str) -> str:
    message = _MessageWithAdvice(text)
    message.owner, message.name = owner, name
    return message


def missing_attribute_error(instance: object, owner: str, name: str) -> AttributeError:
    """Return the error for an attribute that `instance` lacks. `owner` names its base class, such as "Module"."""
    what = f"type object {instance.__name__!r}" if isinstance(instance, type) else f"{type(instance).__name__!r} object"
    # An error that has a `name` but no `obj` gets no "Did you mean" from Python, which would contradict the advice.
    return AttributeError(_with_advice(f"{what} has no attribute {name!r}", owner, name), name=name)


def missing_name_error(module: str, name: str, caller: FrameType | None) -> AttributeError | ImportError:
    """Return the error for a module's `__getattr__` to raise, which was called from the frame `caller`."""
    owner = "wg" + module.removeprefix("wengert")
    # `from module import name` would replace an AttributeError with an ImportError that lacks the advice. But for a
    # submodule that is still being imported, Python needs the AttributeError in order to fall back on `sys.modules`.
    is_import = caller is not None and caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]
    if is_import and f"{module}.{name}" not in sys.modules:
        return ImportError(str(_with_advice(f"cannot import name {name!r} from {module!r}", owner, name)), name=module)
    return AttributeError(_with_advice(f"module {module!r} has no attribute {name!r}", owner, name), name=name)


def explain_missing_names(module: str) -> None:
    """Give the module of this name a `__getattr__` that raises errors with advice."""

    def raise_missing(name: str) -> NoReturn:
        raise missing_name_error(module, name, sys._getframe().f_back)

    vars(sys.modules[module])["__getattr__"] = raise_missing


explain_missing_names("wengert.utils")  # PyTorch's users look for `utils.data`.


class _ForeignAttribute:
    """Stands for an attribute from another library, and raises when it is read.

    It has no `__set__`, so an instance's own attribute of the same name has precedence.
    """

    __slots__ = ("_base", "_name", "_owner")

    def __init__(self, base: type, owner: str, name: str) -> None:
        self._base, self._owner, self._name = base, owner, name

    def __get__(self, instance: object, cls: type) -> object:
        target = cls if instance is None else instance
        try:  # In `class Model(nn.Module, Mixin)`, the mixin comes later in the search, and may have the attribute.
            return getattr(super(self._base, target), self._name)
        except AttributeError:
            if any(self._name in vars(base) for base in cls.__mro__[cls.__mro__.index(self._base) :]):
                raise
        raise missing_attribute_error(target, self._owner, self._name)


# `dir`, `help` and `inspect` read the `__dict__` attribute of each base class, whereas attribute lookup bypasses it.
# This metaclass makes `__dict__` look empty, so the members of its classes work, but are not listed.
_Unlisted = type("_Unlisted", (type,), {"__dict__": property(lambda cls: MappingProxyType({}))})


def explains_foreign_attributes(cls: ClassT) -> ClassT:
    """Decorate a class, so that reading another library's attribute, such as `Tensor.cuda`, raises with advice.

    A `__getattr__` would be simpler, but on CPython 3.11 it slows down reading every attribute that does exist.
    """
    base = _Unlisted(f"_Foreign{cls.__name__}Attributes", (), {"__slots__": (), "__module__": __name__})
    for name in FOREIGN_ATTRIBUTES[cls.__name__].split():
        setattr(base, name, _ForeignAttribute(base, cls.__name__, name))
    # A base that is added afterwards does not pass on its metaclass, which would slow `isinstance` and clash with ABC.
    cls.__bases__ += (base,)
    return cls


# Calls


def add_call_advice(
    error: TypeError, f: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """Extend the message of an error that `f(*args, **kwargs)` raised, if the arguments do not fit the signature."""
    if advice := _advice().for_call(f, args, kwargs):
        error.args = (f"{error}{advice}",)


def explains_arguments(f: F) -> F:
    """Decorate a function, so that Python's error for arguments that do not fit the signature also gives advice.

    The wrapper costs an extra call, so elementwise functions and other hot paths do not use it.
    """

    @functools.wraps(f)
    def call(*args: object, **kwargs: object) -> object:
        try:
            return f(*args, **kwargs)
        except TypeError as error:
            add_call_advice(error, f, args, kwargs)
            raise

    return cast("F", call)


def check_keywords(caller: str, keywords: Collection[str], accepted: Collection[str]) -> None:
    """Raise unless all `keywords` are `accepted`. This is for a function that takes `**kwargs`."""
    for keyword in keywords:
        if keyword not in accepted:
            advice = _advice().for_keywords(keywords, accepted)
            raise TypeError(f"{caller}() got an unexpected keyword argument {keyword!r}{advice}")
