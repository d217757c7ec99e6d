"""Inspects Python bytecode: which function a stack frame is calling, and how a function uses a value.

Some behavior depends on how the user wrote an expression. For example, `float(x)` and `math.sin(x)` both call
`x.__float__`, and only the caller's bytecode tells them apart. In this file, a frame is a Python stack frame, and an
index is a position in the result of `instructions`.
"""

import dis
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

ATTRIBUTE_LOADS = frozenset(["LOAD_ATTR", "LOAD_METHOD"])
GLOBAL_LOADS = frozenset(["LOAD_GLOBAL", "LOAD_NAME"])
LOCAL_LOADS = frozenset(["LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"])
CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ITERATION_PREFIXES = ("FOR_ITER", "LIST_EXTEND", "SET_UPDATE", "UNPACK_")
UNKNOWN = object()  # stands for a value that the bytecode does not reveal
_CALLEE_SUFFIXES = ATTRIBUTE_LOADS | {"PUSH_NULL"}  # These may follow the load of the first name in `a.b.f(...)`.
_NO_FALL_THROUGH_PREFIXES = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RAISE_", "RERAISE")


class Instruction(NamedTuple):
    """A bytecode instruction, in a form that differs little between Python versions."""

    offset: int
    opname: str
    argument: object  # a name, a constant, a count, an operator's symbol or a jump's target
    effect: int  # the change in the depth of the stack if the instruction does not jump
    jump_effect: int | None  # the change if it jumps, or None if it cannot jump


@lru_cache(maxsize=4096)
def instructions(code: CodeType) -> Sequence[Instruction]:
    """Return the instructions of `code`. A prefix, such as Python 3.11's PRECALL, is merged into the next one."""
    merged = []
    start = None
    effect = 0
    for x in dis.get_instructions(code):
        start = x.offset if start is None else start
        effect += dis.stack_effect(x.opcode, x.arg, jump=False)
        if x.opname not in ("EXTENDED_ARG", "KW_NAMES", "PRECALL", "NOP"):
            jump_effect = dis.stack_effect(x.opcode, x.arg, jump=True) if x.opcode in dis.hasjrel else None
            argument = x.argrepr if x.opname == "BINARY_OP" else x.argval
            merged.append(Instruction(start, x.opname, argument, effect, jump_effect))
            start = None
            effect = 0
    return merged


def _index_at(code: Sequence[Instruction], offset: int) -> int:
    return bisect_right(code, offset, key=attrgetter("offset")) - 1


def running_index(frame: FrameType) -> int:
    """Return the index of the instruction that the frame is running."""
    return _index_at(instructions(frame.f_code), frame.f_lasti)


def running_operator(frame: FrameType) -> object:
    """Return the symbol of the operator that the frame is applying, or None if it is doing something else."""
    running = instructions(frame.f_code)[running_index(frame)]
    return running.argument if running.opname in ("BINARY_OP", "COMPARE_OP") else None


def running_call(frame: FrameType) -> list[object]:
    """Return the function that the frame is calling, and the values of the global names that follow it in the source.

    For `list(map(float, xs))` with a local `xs`, the result is `[list, map, float]`. An attribute of anything but a
    module appears as None. The result is empty if the frame is not running a call that starts with a name.
    """
    code, index = instructions(frame.f_code), running_index(frame)
    call = code[index]
    if not (call.opname in ("CALL", "CALL_KW") and isinstance(call.argument, int)):
        return []
    slots_above_callee = call.argument + (1 if call.opname == "CALL_KW" else 0)  # CALL_KW also takes a tuple of names.
    index = _start_of_pushes(code, index, depth=slots_above_callee + 1)
    while index > 0 and code[index].opname in _CALLEE_SUFFIXES:
        index -= 1
    values: list[object] = []
    for x in code[index:]:
        if x.opname in GLOBAL_LOADS or (x.opname in LOCAL_LOADS and not values):
            values.append(_loaded_value(frame, x))
        elif x.opname in ATTRIBUTE_LOADS and values:
            values[-1] = vars(values[-1]).get(str(x.argument)) if isinstance(values[-1], ModuleType) else None
        elif x.opname != "PUSH_NULL":
            break
    return values


def is_iterating(frame: FrameType) -> bool:
    """Return whether the frame is taking items from an iterator, for a loop or to unpack them."""
    return instructions(frame.f_code)[running_index(frame)].opname.startswith(_ITERATION_PREFIXES)


def last_argument(frame: FrameType) -> object:
    """Return the running call's last argument if it is a constant, a variable or an attribute, and else `UNKNOWN`."""
    code, index = instructions(frame.f_code), running_index(frame)
    if not code[index].opname.startswith("CALL") or code[index].argument == 0:
        return UNKNOWN
    index -= 2 if code[index].opname == "CALL_KW" else 1  # CALL_KW follows a load of the keywords' names.
    attributes = []
    while code[index].opname in ATTRIBUTE_LOADS:
        attributes.append(str(code[index].argument))
        index -= 1
    if code[index].opname in GLOBAL_LOADS | LOCAL_LOADS:
        value = _loaded_value(frame, code[index])
        for name in reversed(attributes):
            value = getattr(value, name, UNKNOWN)
        return value
    return code[index].argument if code[index].opname in CONSTANT_LOADS and not attributes else UNKNOWN


def _loaded_value(frame: FrameType, load: Instruction) -> object:
    """Return the present value of the variable that `load` reads, or None if the variable is unbound."""
    namespaces = [frame.f_globals, frame.f_builtins]
    for namespace in namespaces if load.opname == "LOAD_GLOBAL" else [frame.f_locals, *namespaces]:
        if load.argument in namespace:
            return namespace[str(load.argument)]
    return None


def _start_of_pushes(code: Sequence[Instruction], index: int, depth: int) -> int:
    """Return where the instructions begin that push the top `depth` stack values, as seen just before `code[index]`."""
    pushed = 0
    while pushed < depth and index > 0:
        if code[index - 1].opname.startswith(_NO_FALL_THROUGH_PREFIXES):
            # Only jumps lead here. The stack has the same depth after each of them, so follow the first one back.
            jumps = (n for n in range(index) if code[n].jump_effect is not None)
            index = next((n for n in jumps if _index_at(code, int(str(code[n].argument))) == index), 0)
            pushed += code[index].jump_effect or 0
        else:
            index -= 1
            pushed += code[index].effect
    return index


def consumer(code: Sequence[Instruction], index: int) -> int | None:
    """Return the index of the instruction that pops the value which `code[index]` pushes.

    Return None if a jump or a rearrangement of the stack comes first.
    """
    above = 0  # the number of values above that value on the stack
    for position in range(index + 1, len(code)):
        x = code[position]
        if x.jump_effect is not None or x.opname in ("COPY", "SWAP"):
            return None
        # An instruction is assumed to push one result. A method load may push two, but pops only its object.
        popped = 1 if x.opname in ATTRIBUTE_LOADS else 1 - x.effect
        if popped > above:
            return position
        above += x.effect
    return None


def uses_free_variable(code: CodeType, variable: str) -> bool:
    """Return whether `code` itself reads or writes a closure variable, and does not just pass it to nested code."""
    return any(x.opname.endswith("DEREF") and x.argument == variable for x in instructions(code))


def loads(code: CodeType, name: str) -> list[int]:
    """Return the indices of the loads of the global or free variable `name`. A name such as ".x" is an attribute."""
    kinds = ATTRIBUTE_LOADS | {"IMPORT_FROM"} if name.startswith(".") else GLOBAL_LOADS | {"LOAD_DEREF"}
    name = name.removeprefix(".")
    if name not in code.co_names and name not in code.co_freevars:
        return []
    return [n for n, x in enumerate(instructions(code)) if x.opname in kinds and x.argument == name]


def is_subscript(x: Instruction) -> bool:
    return x.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or (x.opname, x.argument) == ("BINARY_OP", "[]")


def first_arguments(code: CodeType, function: str) -> set[object]:
    """Return the name or constant that begins the first argument, for each call of the global `function` in `code`."""
    listing = instructions(code)
    arguments = set()
    for index in loads(code, function):
        first = listing[index + 2] if listing[index + 1].opname == "PUSH_NULL" else listing[index + 1]
        arguments.add(first.argument)
    return arguments


def attribute_taken(code: Sequence[Instruction], index: int) -> object:
    """Return the name of the attribute that is next read from the value which `code[index]` pushes, or None."""
    return code[index + 1].argument if code[index + 1].opname in ATTRIBUTE_LOADS else None
