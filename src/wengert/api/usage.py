"""Reads off the user's bytecode how it uses the objects that it reaches."""

from collections.abc import Iterator, Sequence

from wengert.api.bindings import Bindings, Item, Method, Route
from wengert.core import bytecode
from wengert.core.bytecode import Instruction

_APPENDING = ("append", "appendleft", "extend")

Use = tuple[Sequence[Instruction], int]  # some code, and the position in it of the load of a name


def routes_to(bindings: Bindings, x: object) -> set[Route]:
    """The routes to `x` and to the containers that hold it."""
    found: set[Route] = set()
    pending = set(bindings.routes[id(x)])
    while pending:
        found.add(route := pending.pop())
        if isinstance(route, Item):
            pending |= bindings.routes[route.container] - found
    return {route for route in found if not isinstance(route, Item)}


def uses(bindings: Bindings, name: str) -> Iterator[Use]:
    for code in bindings.codes:
        yield from ((bytecode.instructions(code), index) for index in bytecode.loads(code, name))


def is_log(bindings: Bindings, x: object) -> bool:
    """Whether the code appends to the list `x` and never reads it, so that nothing depends on the contents."""
    verdicts: list[bool] = []
    for route in routes_to(bindings, x):
        if isinstance(route, str):
            verdicts += [_only_appends(*use) for use in uses(bindings, route)] or [False]
        else:
            verdicts.append(isinstance(route, Method) and route.name in _APPENDING)
    return all(verdicts) and not bindings.reflects


def _only_appends(code: Sequence[Instruction], index: int | None) -> bool:
    """Whether the loaded value, or an item of it as in `logs["loss"]`, is only appended to or compared with None."""
    while index is not None:
        taken = bytecode.attribute_taken(code, index)
        if taken in _APPENDING or code[index + 1].opname.endswith("_NONE"):
            return True
        index = bytecode.consumer(code, index + 1 if taken == "setdefault" else index)
        if index is not None and taken != "setdefault" and not _is_subscript(code[index]):
            return False
    return False


def _is_subscript(x: Instruction) -> bool:
    return x.opname == "BINARY_SUBSCR" or (x.opname, x.argument) == ("BINARY_OP", "[]")


def is_iterated(bindings: Bindings, x: object) -> bool:
    """Whether a `for` loop goes over `x`."""
    names = [route for route in routes_to(bindings, x) if isinstance(route, str)]
    return any(code[index + 1].opname == "GET_ITER" for name in names for code, index in uses(bindings, name))


def is_named(bindings: Bindings, x: object) -> bool:
    return any(isinstance(route, str) for route in routes_to(bindings, x))


def identified_tensors(bindings: Bindings) -> set[int]:
    """The ids of the reachable tensors that the code may tell from others with `is`, `id`, a dict or a set."""
    if bindings.tensors and ("id" in bindings.names or any(map(_compares_identities, _all_code(bindings)))):
        return set(map(id, bindings.tensors))
    return {id(key) for key, container in bindings.keys if is_named(bindings, container)}


def _all_code(bindings: Bindings) -> Iterator[Sequence[Instruction]]:
    return map(bytecode.instructions, bindings.codes)


def _compares_identities(code: Sequence[Instruction]) -> bool:
    return any(x.opname == "IS_OP" and code[n - 1].opname != "LOAD_CONST" for n, x in enumerate(code))


def type_checked_variables(bindings: Bindings) -> set[object]:
    """The variables `x` in `type(x)` or `isinstance(x, Tensor)`. Only a real number gives those a number's answer."""
    found = set()
    for function in ("type", "isinstance"):
        for code, index in uses(bindings, function):
            call = bytecode.consumer(code, index) or index
            arguments = [x.argument for x in code[index + 1 : call] if x.opname != "PUSH_NULL"]
            if arguments and (function == "type" or "Tensor" in arguments):
                found.add(arguments[0])
    return found
