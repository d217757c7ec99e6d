"""Works out from bytecode which attributes of an object a function, or a module's methods, may read.

The search for a module's layers uses this analysis to stay out of objects that the module does not use. Given
`self.body = Sequential(dense, lambda x: self.scale * x)`, the lambda closes over the whole model but reads only
`scale`, so the model's other layers are not parameters of `body`.

`variable_uses(code).attributes` maps each variable to the attributes that the code accesses on it. A key with a leading
dot stands for that attribute of any object, so `self.config.scale` gives `{"self": {"config"}, ".config": {"scale"}}`.
The value is None for an object that is used *as a whole*: called, indexed or passed on.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from inspect import getattr_static, unwrap
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace

from wengert.utils import holders
from wengert.utils.variable_uses import VariableUses, variable_uses

AttributeNames = frozenset[str] | None  # None means that any attribute may be read
_NOT_FOUND = object()


def _reads_of_self(method: FunctionType) -> AttributeNames:
    """Return the attributes that `method` accesses on its first argument."""
    code = method.__code__
    if not code.co_argcount or "__class__" in code.co_freevars:  # `super()` passes `self` on without naming it
        return None
    return variable_uses(code).attributes.get(code.co_varnames[0], frozenset())


def reads_of_variable(f: object, variable: str | int) -> AttributeNames:
    """Return the attributes that the function `f` reads of `variable`: a closure variable, default argument or global.

    The only such variable of a bound method is "__self__". If `f` is any other object, the result is None.
    """
    if isinstance(f, FunctionType):
        return variable_uses(f.__code__).attributes.get(str(variable))
    if isinstance(f, MethodType) and isinstance(f.__func__, FunctionType) and variable == "__self__":
        return _reads_of_self(f.__func__)
    return None


def with_indirect_reads(x: object, names: AttributeNames) -> AttributeNames:
    """Return `names`, plus the attributes of `x` that are read by the methods and properties listed in `names`."""
    if names is None:
        return None
    # Only an instance of an ordinary Python class can be analyzed. A container or a function may use any of its parts.
    is_ordinary_instance = holders.adapter_for(x) is holders.INSTANCE_ADAPTER or isinstance(x, SimpleNamespace)
    if not is_ordinary_instance:
        return None
    reads = set(names)
    pending = list(names)
    while pending:
        name = pending.pop()
        member = getattr_static(x, name, _NOT_FOUND)
        if member is _NOT_FOUND and hasattr(type(x), "__getattr__"):
            return None
        # Only a method or a property runs code that can read further attributes of `x`.
        is_descriptor = member is getattr_static(type(x), name, _NOT_FOUND) and hasattr(member, "__get__")
        if not is_descriptor or isinstance(member, staticmethod | classmethod | MemberDescriptorType):
            continue
        function = member.fget if isinstance(member, property) else member
        further_reads = _reads_of_self(function) if isinstance(function, FunctionType) else None
        if further_reads is None:
            return None
        pending += further_reads - reads
        reads |= further_reads
    return frozenset(reads)


@lru_cache(maxsize=1024)
def _uses_by_method(cls: type) -> tuple[tuple[str, VariableUses], ...]:
    """Return the name and the variable uses of each method and property of `cls`, overridden ones included."""
    members = [(name, x) for base in cls.__mro__[:-1] for name, x in vars(base).items()]
    functions = [(name, x.fget if isinstance(x, property) else x) for name, x in members]
    unwrapped = [(name, unwrap(f)) for name, f in functions if callable(f)]
    return tuple((name, variable_uses(f.__code__)) for name, f in unwrapped if isinstance(f, FunctionType))


@lru_cache(maxsize=1024)
def _uses_by_forward(cls: type) -> tuple[VariableUses, ...]:
    """Return the variable uses of `forward` and of each method that it refers to, directly or indirectly."""
    mentioned = {".forward"}
    reached: list[VariableUses] = []
    while True:
        methods = [uses for name, uses in _uses_by_method(cls) if f".{name}" in mentioned]
        if len(methods) == len(reached):
            return tuple(reached)
        reached = methods
        mentioned.update(*[uses.attributes for uses in reached])


def is_used_by_forward(module: object, attribute: str) -> bool:
    """Return whether `forward` may read `attribute`, given as ".name". Without a `forward`, any attribute counts."""
    cls: type = type(module)
    methods = _uses_by_forward(cls)
    if any(attribute in uses.attributes for uses in methods):
        return True
    return not methods or any("getattr" in uses.loaded_globals for uses in methods)


@lru_cache(maxsize=1024)
def assigned_by_forward(cls: type) -> frozenset[str]:
    """Return the names of the attributes that `forward` may assign."""
    return frozenset[str]().union(*[uses.assigned_attributes for uses in _uses_by_forward(cls)])


def explicit_reads(module: object, attribute: str, x: object) -> AttributeNames:
    """Return the attributes that the module's methods read of `x`, which is the value of the module's `attribute`.

    The result is None if the methods never mention `x`, or if any of them uses `x` as a whole.
    """
    cls: type = type(module)
    reads = [uses.attributes[attribute] for _, uses in _uses_by_method(cls) if attribute in uses.attributes]
    if not reads or not all(reads):
        return None
    return with_indirect_reads(x, frozenset[str]().union(*filter(None, reads)))


def reads_at_path(module: object, path: Sequence[str], x: object) -> tuple[AttributeNames, AttributeNames]:
    """Return the attributes of `x` that any method of the module may read, and those that `forward` may read.

    `path` leads from the module to `x`, as `(".trainer", ".models")` does.
    """
    cls: type = type(module)
    by_any_method = _possible_reads([uses for _, uses in _uses_by_method(cls)], path)
    by_forward = _possible_reads(_uses_by_forward(cls), path)
    return with_indirect_reads(x, by_any_method), with_indirect_reads(x, by_forward)


def _possible_reads(methods: Iterable[VariableUses], path: Sequence[str]) -> frozenset[str]:
    """Return the attributes that `methods` may read of the object at `path`."""
    reads = set[str]()
    for uses in methods:
        if not path or path[0] not in uses.attributes:
            continue
        if names := uses.attributes.get(path[-1]):
            reads |= names
        else:  # the object is called, passed on or reached by an index, so count every attribute in the method
            reads |= {"__call__", *[key[1:] for key in uses.attributes if key.startswith(".")]}
    return frozenset(reads)
