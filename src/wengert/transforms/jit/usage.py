"""Reads off the user's bytecode how it uses the objects that it reaches."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from types import CodeType
from typing import NamedTuple

from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.bindings import Bindings, Item, Method, Route
from wengert.utils import bytecode
from wengert.utils.bytecode import Instruction

_APPENDING = ("append", "appendleft", "extend")
_WRITING = {"fill", "put", "sort", "copyto", "shuffle", "at", "__iadd__", "__setitem__"}
# The classes and attributes that a traced number has, and a real one has not.
_OF_TENSORS = {"Tensor", "Iterable", "Sized", "Container", "Collection", *dir(Tensor)} - set(dir(float))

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
            loads = [(code, n) for code, n in uses(bindings, route) if not code[n + 1].opname.endswith("_NONE")]
            verdicts += [_only_appends(*load) for load in loads] or [False]  # `log is None` reads no contents
        else:
            verdicts.append(isinstance(route, Method) and route.name in _APPENDING)
    return all(verdicts) and not bindings.reflects


def _only_appends(code: Sequence[Instruction], index: int | None) -> bool:
    """Whether the loaded value, or an item of it as in `logs["loss"]`, is only appended to."""
    while index is not None:
        taken = bytecode.attribute_taken(code, index)
        if taken in _APPENDING:
            return True
        index = bytecode.consumer(code, index + 1 if taken == "setdefault" else index)
        if index is not None and taken != "setdefault" and not bytecode.is_subscript(code[index]):
            return False
    return False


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


def may_write_in_place(bindings: Bindings) -> bool:
    """Whether the code has an item assignment or an operator such as `+=`, or names a function that writes."""
    return not bindings.names.isdisjoint(_WRITING) or any(
        x.opname in ("STORE_SUBSCR", "STORE_SLICE") or (x.opname == "BINARY_OP" and str(x.argument).endswith("="))
        for code in _all_code(bindings)
        for x in code
    )


class TypeCheck(NamedTuple):
    """`type(x)`, `hasattr(x, "shape")`, `isinstance(x, Tensor)` or `x is True`, which tell numbers from tensors."""

    code: CodeType
    start: int  # the position of the instruction that begins it
    variable: str | None  # None if `x` is anything but a local variable


def type_checks(bindings: Bindings) -> Iterator[TypeCheck]:
    yield from _calls_that_check_types(bindings)
    yield from _identity_tests_with_booleans(bindings)


def _calls_that_check_types(bindings: Bindings) -> Iterator[TypeCheck]:
    for code, function in product(bindings.codes, ("type", "hasattr", "getattr", "isinstance")):
        instructions = bytecode.instructions(code)
        for start in bytecode.loads(code, function):
            call = bytecode.consumer(instructions, start) or start
            arguments = [x for x in instructions[start + 1 : call + 1] if x.opname != "PUSH_NULL"]
            names = {x.argument for x in arguments if isinstance(x.argument, str)}
            if len(arguments) > 1 and (function == "type" or names & _OF_TENSORS):
                first = arguments[0]
                is_whole = bytecode.consumer(instructions, instructions.index(first)) == call
                is_variable = is_whole and first.opname in bytecode.LOCAL_LOADS
                if not (is_variable and "Tensor" in names and _converts(instructions, first)):
                    yield TypeCheck(code, start, str(first.argument) if is_variable else None)


def _identity_tests_with_booleans(bindings: Bindings) -> Iterator[TypeCheck]:
    for code in bindings.codes:
        for start, (x, constant, test) in enumerate(_triples(bytecode.instructions(code))):
            if test.opname == "IS_OP" and type(constant.argument) is bool and x.opname in bytecode.LOCAL_LOADS:
                yield TypeCheck(code, start, str(x.argument))


def _triples(code: Sequence[Instruction]) -> Iterator[tuple[Instruction, Instruction, Instruction]]:
    return zip(code, code[1:], code[2:], strict=False)


def _converts(code: Sequence[Instruction], load: Instruction) -> bool:
    """Whether the code makes a tensor of the variable, so that `isinstance(x, Tensor)` only spares a conversion."""
    parts = [x for x in code if x.opname != "PUSH_NULL"]
    return any(f.argument in ("tensor", "asarray") and x.argument == load.argument for f, x in pairwise(parts))
