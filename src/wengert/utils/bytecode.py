"""What Python's bytecode tells of a running frame: which function it is calling, and what becomes of a value."""

import dis
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import attrgetter
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

ATTRIBUTE_LOADS = frozenset(["LOAD_ATTR", "LOAD_METHOD"])
GLOBAL_LOADS = frozenset(["LOAD_GLOBAL", "LOAD_NAME"])
LOCAL_LOADS = frozenset(["LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"])
CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ITERATING = ("FOR_ITER", "LIST_EXTEND", "SET_UPDATE", "UNPACK_")
UNKNOWN = object()
_CALLEE_PARTS = ATTRIBUTE_LOADS | {"PUSH_NULL"}
_NEVER_CONTINUE = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RAISE_", "RERAISE")


class Instruction(NamedTuple):
    offset: int
    opname: str
    argument: object  # a name, a constant, a count, an operator's symbol or a jump's target
    effect: int  # on the depth of the stack
    jump_effect: int | None  # the same if it jumps, or None if it cannot jump


@lru_cache(maxsize=4096)
def instructions(code: CodeType) -> Sequence[Instruction]:
    """The instructions of `code`. A prefix, such as Python 3.11's PRECALL, is merged with the instruction after it."""
    found, start, effect = [], None, 0
    for x in dis.get_instructions(code):
        start = x.offset if start is None else start
        effect += dis.stack_effect(x.opcode, x.arg, jump=False)
        if x.opname not in ("EXTENDED_ARG", "KW_NAMES", "PRECALL", "NOP"):
            jump_effect = dis.stack_effect(x.opcode, x.arg, jump=True) if x.opcode in dis.hasjrel else None
            argument = x.argrepr if x.opname == "BINARY_OP" else x.argval
            found.append(Instruction(start, x.opname, argument, effect, jump_effect))
            start, effect = None, 0
    return found


def _index_at(code: Sequence[Instruction], offset: int) -> int:
    return bisect_right(code, offset, key=attrgetter("offset")) - 1


def running_index(frame: FrameType) -> int:
    """The position, among the frame's `instructions`, of the instruction that is running."""
    return _index_at(instructions(frame.f_code), frame.f_lasti)


def running_operator(frame: FrameType) -> object:
    """The symbol of the operator that the frame is applying, or None if it is doing something else."""
    running = instructions(frame.f_code)[running_index(frame)]
    return running.argument if running.opname in ("BINARY_OP", "COMPARE_OP") else None


def running_call(frame: FrameType) -> list[object]:
    """The function that the frame is calling, and the values of the names that come next in the call's text.

    For `list(map(float, xs))` that is `[list, map, float]`. It is empty unless the function is a variable's value or a
    module's attribute.
    """
    code, index = instructions(frame.f_code), running_index(frame)
    call = code[index]
    if not (call.opname in ("CALL", "CALL_KW") and isinstance(call.argument, int)):
        return []
    index = _pusher(code, index, depth=call.argument + (call.opname == "CALL_KW") + 1)
    while index > 0 and code[index].opname in _CALLEE_PARTS:
        index -= 1
    named: list[object] = []
    for x in code[index:]:
        if x.opname in GLOBAL_LOADS or (x.opname in LOCAL_LOADS and not named):
            named.append(_value_of(frame, x))
        elif x.opname in ATTRIBUTE_LOADS and named:
            named[-1] = vars(named[-1]).get(str(x.argument)) if isinstance(named[-1], ModuleType) else None
        elif x.opname != "PUSH_NULL":
            break
    return named


def is_iterating(frame: FrameType) -> bool:
    """Whether the frame is taking items from an iterator, for a loop or to unpack them."""
    return instructions(frame.f_code)[running_index(frame)].opname.startswith(_ITERATING)


def last_argument(frame: FrameType) -> object:
    """The last argument of the running call if it is a constant, a variable or an attribute of one; else UNKNOWN."""
    code, index = instructions(frame.f_code), running_index(frame)
    if not code[index].opname.startswith("CALL") or code[index].argument == 0:
        return UNKNOWN
    index -= 2 if code[index].opname == "CALL_KW" else 1  # the keywords' names lie on top
    attributes = []
    while code[index].opname in ATTRIBUTE_LOADS:
        attributes.append(str(code[index].argument))
        index -= 1
    if code[index].opname in GLOBAL_LOADS | LOCAL_LOADS:
        return reduce(lambda x, name: getattr(x, name, UNKNOWN), reversed(attributes), _value_of(frame, code[index]))
    return code[index].argument if code[index].opname in CONSTANT_LOADS and not attributes else UNKNOWN


def _value_of(frame: FrameType, load: Instruction) -> object:
    spaces = [frame.f_globals, frame.f_builtins]
    for space in spaces if load.opname == "LOAD_GLOBAL" else [frame.f_locals, *spaces]:
        if load.argument in space:
            return space[str(load.argument)]
    return None


def _pusher(code: Sequence[Instruction], index: int, depth: int) -> int:
    """Going back from `index`, the first instruction before which the stack was at least `depth` lower."""
    pushed = 0
    while pushed < depth and index > 0:
        if code[index - 1].opname.startswith(_NEVER_CONTINUE):  # only a jump leads here, and any such jump will do
            jumps = (n for n in range(index) if code[n].jump_effect is not None)
            index = next((n for n in jumps if _index_at(code, int(str(code[n].argument))) == index), 0)
            pushed += code[index].jump_effect or 0
        else:
            index -= 1
            pushed += code[index].effect
    return index


def consumer(code: Sequence[Instruction], index: int) -> int | None:
    """The position of the instruction that pops the value which the one at `index` pushes, unless a jump intervenes."""
    above = 0  # how many values are above that value on the stack
    for position in range(index + 1, len(code)):
        x = code[position]
        if x.jump_effect is not None or x.opname in ("COPY", "SWAP"):
            return None
        popped = 1 if x.opname in ATTRIBUTE_LOADS else 1 - x.effect
        if popped > above:
            return position
        above += x.effect
    return None


def uses_free_variable(code: CodeType, variable: str) -> bool:
    """Whether the code reads or writes a closure's variable, and does not only hand it on to a nested function."""
    return any(x.opname.endswith("DEREF") and x.argument == variable for x in instructions(code))


def loads(code: CodeType, name: str) -> list[int]:
    """The positions of the instructions that load a global or free variable, or for ".name" an attribute."""
    kinds = ATTRIBUTE_LOADS | {"IMPORT_FROM"} if name.startswith(".") else GLOBAL_LOADS | {"LOAD_DEREF"}
    name = name.removeprefix(".")
    if name not in code.co_names and name not in code.co_freevars:
        return []
    return [n for n, x in enumerate(instructions(code)) if x.opname in kinds and x.argument == name]


def is_subscript(x: Instruction) -> bool:
    return x.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or (x.opname, x.argument) == ("BINARY_OP", "[]")


def first_arguments(code: CodeType, function: str) -> set[object]:
    """The names or constants with which the arguments begin, in each call of the global `function`."""
    found = instructions(code)
    return {found[n + 1 + (found[n + 1].opname == "PUSH_NULL")].argument for n in loads(code, function)}


def attribute_taken(code: Sequence[Instruction], index: int) -> object:
    """The name of the attribute that is taken of the value which the instruction at `index` pushes, if one is."""
    return code[index + 1].argument if code[index + 1].opname in ATTRIBUTE_LOADS else None
