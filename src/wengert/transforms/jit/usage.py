"""Inspects the user's bytecode to tell how a jitted function uses the objects that it can reach.

`jit` chooses its guards from the answers. `Bindings` lists the reachable objects and code. An *access* is one way in
which the code reaches an object: a variable or attribute (a string), an item of a container, or a bound method. The
*consumer* of an instruction is the later instruction that pops its result from the stack.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from types import CodeType
from typing import NamedTuple

from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.bindings import Access, Bindings, ItemAccess, MethodAccess
from wengert.utils import bytecode
from wengert.utils.bytecode import Instruction

_APPEND_METHODS = ("append", "appendleft", "extend")
_IN_PLACE_FUNCTIONS = {"fill", "put", "sort", "copyto", "shuffle", "at", "__iadd__", "__setitem__"}
# The classes and attributes by which code can tell a traced number, which is a tensor, from a Python number.
_TENSOR_ONLY_NAMES = {"Tensor", "Iterable", "Sized", "Container", "Collection", *dir(Tensor)} - set(dir(float))


def _outermost_accesses(bindings: Bindings, x: object) -> set[Access]:
    """Return the accesses to `x`, with each item access replaced by the accesses to the container."""
    visited: set[Access] = set()
    pending = set(bindings.accesses[id(x)])
    while pending:
        access = pending.pop()
        visited.add(access)
        if isinstance(access, ItemAccess):
            pending |= bindings.accesses[access.container_id] - visited
    return {access for access in visited if not isinstance(access, ItemAccess)}


def _names_of(bindings: Bindings, x: object) -> list[str]:
    """Return the variables and attributes that hold `x`, or a container with `x` in it."""
    return [access for access in _outermost_accesses(bindings, x) if isinstance(access, str)]


def _loads_of(bindings: Bindings, name: str) -> Iterator[tuple[Sequence[Instruction], int]]:
    """Yield each load of `name`, as the instructions of a function and the index of the load among them."""
    for code in bindings.codes:
        yield from ((bytecode.instructions(code), index) for index in bytecode.loads(code, name))


def is_append_only(bindings: Bindings, x: object) -> bool:
    """Return whether the code appends to the list `x` and never reads it, so that its contents need no guard."""
    return not bindings.uses_reflection and all(_only_appends(bindings, a) for a in _outermost_accesses(bindings, x))


def _only_appends(bindings: Bindings, access: Access) -> bool:
    if not isinstance(access, str):
        return isinstance(access, MethodAccess) and access.name in _APPEND_METHODS
    # A test such as `log is None` reads no contents, so its load is left out.
    loads = [(code, n) for code, n in _loads_of(bindings, access) if not code[n + 1].opname.endswith("_NONE")]
    return bool(loads) and all(_is_load_for_append(code, n) for code, n in loads)


def _is_load_for_append(code: Sequence[Instruction], index: int | None) -> bool:
    """Return whether the code appends to the value that `code[index]` loads, or to an item such as `logs["loss"]`."""
    while index is not None:
        attribute = bytecode.attribute_taken(code, index)
        if attribute in _APPEND_METHODS:
            return True
        index = bytecode.consumer(code, index + 1 if attribute == "setdefault" else index)
        if index is not None and attribute != "setdefault" and not bytecode.is_subscript(code[index]):
            return False
    return False


def is_iterated(bindings: Bindings, x: object) -> bool:
    """Return whether a `for` loop in the code goes over `x`."""
    loads = (load for name in _names_of(bindings, x) for load in _loads_of(bindings, name))
    return any(code[index + 1].opname == "GET_ITER" for code, index in loads)


def is_named(bindings: Bindings, x: object) -> bool:
    """Return whether the code names a variable or attribute that holds `x`, or a container with `x` in it."""
    return bool(_names_of(bindings, x))


def tensors_compared_by_identity(bindings: Bindings) -> set[int]:
    """Return the ids of the reachable tensors that the code may compare by identity: `is`, `id`, a dict or a set."""
    if bindings.tensors and ("id" in bindings.names or any(map(_compares_identities, _all_code(bindings)))):
        return set(map(id, bindings.tensors))
    return {id(key) for key, container in bindings.tensor_keys if is_named(bindings, container)}


def _all_code(bindings: Bindings) -> Iterator[Sequence[Instruction]]:
    return map(bytecode.instructions, bindings.codes)


def _compares_identities(code: Sequence[Instruction]) -> bool:
    """Return whether the code uses `is` with anything but a constant, such as None."""
    return any(x.opname == "IS_OP" and code[n - 1].opname != "LOAD_CONST" for n, x in enumerate(code))


def may_write_in_place(bindings: Bindings) -> bool:
    """Return whether the code assigns to an item, uses an operator such as `+=`, or names an in-place function."""
    return not bindings.names.isdisjoint(_IN_PLACE_FUNCTIONS) or any(
        x.opname in ("STORE_SUBSCR", "STORE_SLICE") or (x.opname == "BINARY_OP" and str(x.argument).endswith("="))
        for code in _all_code(bindings)
        for x in code
    )


class TypeCheck(NamedTuple):
    """An expression that can tell a Python number from a traced number.

    Examples are `type(x)`, `hasattr(x, "shape")`, `isinstance(x, Tensor)` and `x is True`.
    """

    code: CodeType
    start: int  # The index of the expression's first instruction.
    variable: str | None  # The name of `x`, or None if `x` is not a local variable.
    reads_shape: bool = False  # Whether the expression is like `type(x.shape[0])`.


def type_checks(bindings: Bindings) -> Iterator[TypeCheck]:
    yield from _calls_that_check_types(bindings)
    yield from _identity_tests_with_booleans(bindings)


def _calls_that_check_types(bindings: Bindings) -> Iterator[TypeCheck]:
    for code, function in product(bindings.codes, ("type", "hasattr", "getattr", "isinstance")):
        instructions = bytecode.instructions(code)
        for start in bytecode.loads(code, function):
            call = bytecode.consumer(instructions, start) or start
            # These instructions compute the arguments, and the last of them is the call.
            steps = [x for x in instructions[start + 1 : call + 1] if x.opname != "PUSH_NULL"]
            names = {x.argument for x in steps if isinstance(x.argument, str)}
            if len(steps) > 1 and (function == "type" or names & _TENSOR_ONLY_NAMES):
                first = steps[0]
                is_whole_argument = bytecode.consumer(instructions, instructions.index(first)) == call
                is_variable = is_whole_argument and first.opname in bytecode.LOCAL_LOADS
                # In `if not isinstance(x, Tensor): x = wg.tensor(x)`, both outcomes lead to the same tensor.
                if not (is_variable and "Tensor" in names and _converts_to_tensor(instructions, first)):
                    reads_shape = function == "type" and not is_variable and not names.isdisjoint(("shape", "size"))
                    yield TypeCheck(code, start, str(first.argument) if is_variable else None, reads_shape)


def _identity_tests_with_booleans(bindings: Bindings) -> Iterator[TypeCheck]:
    for code in bindings.codes:
        instructions = bytecode.instructions(code)
        triples = zip(instructions, instructions[1:], instructions[2:], strict=False)
        for start, (load, constant, test) in enumerate(triples):
            if test.opname == "IS_OP" and type(constant.argument) is bool and load.opname in bytecode.LOCAL_LOADS:
                yield TypeCheck(code, start, str(load.argument))


def _converts_to_tensor(code: Sequence[Instruction], load: Instruction) -> bool:
    """Return whether the code passes the variable that `load` reads to `tensor` or `asarray`."""
    steps = [x for x in code if x.opname != "PUSH_NULL"]
    return any(f.argument in ("tensor", "asarray") and x.argument == load.argument for f, x in pairwise(steps))
