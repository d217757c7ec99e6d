"""Writes LLVM functions as text, with loops and branches as `with` blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

INT, POINTER = "i64", "ptr"


def vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>"


class Register:
    """An LLVM value. Its operators work on 64-bit integers, and `+` also moves a pointer by bytes."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: str, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        return int(self.type[1:].split()[0])

    @property
    def element(self) -> str:
        return self.type[:-1].split()[-1]

    def apply(self, instruction: str, other: Operand, type: str | None = None) -> Register:
        name = other.name if isinstance(other, Register) else other
        return self.function.emit(type or self.type, f"{instruction} {self}, {name}")

    @property
    def known(self) -> int | None:
        """The value of an integer constant. Addresses made of those let LLVM keep stack slots in registers."""
        return int(self.name) if self.type == INT and not self.name.startswith("%") else None

    def __add__(self, other: Operand) -> Register:
        if (amount := self.function.value(other).known) == 0:
            return self
        if self.known is not None and amount is not None:
            return self.function.value(self.known + amount)
        if self.type == POINTER:
            return self.function.emit(POINTER, f"getelementptr i8, {self}, {self.function.value(other)}")
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Register:
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> Register:
        if self.known is not None and isinstance(other, int):
            return self.function.value(self.known * other)
        return self.apply("mul", other)

    def __floordiv__(self, other: Operand) -> Register:
        return self.apply("udiv", other)

    def __mod__(self, other: Operand) -> Register:
        return self.apply("urem", other)

    def __and__(self, other: Operand) -> Register:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Register:
        return self.apply("or", other)

    def __lt__(self, other: Operand) -> Register:
        return self.apply("icmp slt", other, "i1")

    def __gt__(self, other: Operand) -> Register:
        return self.apply("icmp sgt", other, "i1")

    def equals(self, other: Operand) -> Register:
        return self.apply("icmp eq", other, "i1")

    def differs(self, other: Operand) -> Register:
        return self.apply("icmp ne", other, "i1")

    def convert(self, instruction: str, type: str) -> Register:
        return self.function.emit(type, f"{instruction} {self} to {type}")

    def load(self, type: str = INT) -> Register:
        return self.function.emit(type, f"load {type}, {self}, align 1")

    def store(self, value: Operand) -> None:
        self.function.do(f"store {self.function.value(value)}, {self}, align 1")

    def stream(self, value: Register) -> None:
        """Store a vector at the start of a cache line, without first reading that. Needs a `fence`."""
        self.function.do(f"store {value}, {self}, align 64, !nontemporal !{{i32 1}}")


Operand = Register | int


class Variable:
    """A stack slot, which LLVM turns into a register."""

    def __init__(self, function: Function, initial: Operand) -> None:
        self.type = function.value(initial).type
        self.slot = function.reserve(self.type)
        self.set(initial)

    def get(self) -> Register:
        return self.slot.load(self.type)

    def set(self, value: Operand) -> None:
        self.slot.store(value)


class Function:
    def __init__(self, name: str, returns: str, parameters: Sequence[str]) -> None:
        self.name, self.returns = name, returns
        self.parameters = [Register(self, type, f"%p{n}") for n, type in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        head = f"define {self.returns} @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([head, *self._slots, *self._lines, "unreachable", "}"])

    def value(self, operand: Operand) -> Register:
        return operand if isinstance(operand, Register) else self.constant(INT, str(operand))

    def constant(self, type: str, text: str) -> Register:
        return Register(self, type, text)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, type: str, instruction: str) -> Register:
        result = Register(self, type, f"%v{next(self._numbers)}")
        self._lines.append(f"{result.name} = {instruction}")
        return result

    def reserve(self, type: str) -> Register:
        """Room on the stack, for the whole call."""
        slot = Register(self, POINTER, f"%s{next(self._numbers)}")
        self._slots.append(f"{slot.name} = alloca {type}, align 64")
        return slot

    def call(self, returns: str, callee: str | Register, *args: Operand) -> Register:
        values = [self.value(arg) for arg in args]
        if isinstance(callee, str):
            self.declarations[callee] = f"declare {returns} @{callee}({', '.join(x.type for x in values)})"
        target = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {returns} {target}({', '.join(map(str, values))})"
        if returns == "void":
            self.do(instruction)
            return self.constant("void", "")
        return self.emit(returns, instruction)

    def select(self, condition: Register, if_true: Operand, if_false: Operand) -> Register:
        chosen = self.value(if_true)
        return self.emit(chosen.type, f"select {condition}, {chosen}, {self.value(if_false)}")

    def prefetch(self, place: Register, level: int = 1) -> None:
        for_reading, nearness, as_data = (self.constant("i32", str(n)) for n in (0, 4 - level, 1))
        self.call("void", "llvm.prefetch.p0", place, for_reading, nearness, as_data)

    def fence(self) -> None:
        self.do("fence seq_cst")

    def least(self, a: Operand, b: Operand) -> Register:
        return self.select(self.value(a) < b, a, b)

    # Vectors

    def shuffle(self, a: Register, b: Register | None, picks: Sequence[int]) -> Register:
        """The lanes `picks` of `a` followed by `b`."""
        order = f"{vector('i32', len(picks))} <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.emit(vector(a.element, len(picks)), f"shufflevector {a}, {b or f'{a.type} poison'}, {order}")

    def splat(self, x: Register, lanes: int) -> Register:
        return self.shuffle(self.with_lane(self.constant(vector(x.type, 1), "poison"), 0, x), None, [0] * lanes)

    def lane(self, x: Register, index: int) -> Register:
        return self.emit(x.element, f"extractelement {x}, i32 {index}")

    def with_lane(self, x: Register, index: int, value: Register) -> Register:
        return self.emit(x.type, f"insertelement {x}, {value}, i32 {index}")

    # Control flow

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _jump(self, target: str, then: str | None = None) -> None:
        """End the block, and go on writing in `then`."""
        self._lines += [f"br label %{target}", f"{then or self._label()}:"]

    def give(self, value: Operand | None = None) -> None:
        self._lines += ["ret void" if value is None else f"ret {self.value(value)}", f"{self._label()}:"]

    @contextmanager
    def when(self, condition: Register, is_rare: bool = False) -> Iterator[None]:
        inside, after = self._label(), self._label()
        odds = ', !prof !{!"branch_weights", i32 1, i32 2000}' * is_rare
        self._lines += [f"br {condition}, label %{inside}, label %{after}{odds}", f"{inside}:"]
        yield
        self._jump(after, after)

    def choose(
        self, condition: Register, if_true: Callable[[], Register], if_false: Callable[[], Register]
    ) -> Register:
        """Like `select`, but only one side is computed."""
        labels, after, incoming = (self._label(), self._label()), self._label(), []
        self._lines += [f"br {condition}, label %{labels[0]}, label %{labels[1]}", f"{labels[0]}:"]
        for side, following in ((if_true, labels[1]), (if_false, after)):
            value, end = side(), self._label()
            self._jump(end, end)
            self._jump(after, following)
            incoming.append(f"[{value.name}, %{end}]")
        return self.emit(value.type, f"phi {value.type} {', '.join(incoming)}")

    def unless(self, condition: Register) -> AbstractContextManager[None]:
        return self.when(condition.equals(0))

    @contextmanager
    def forever(self) -> Iterator[Callable[[], None]]:
        """A loop. Calling what it yields leaves it."""
        top, after = self._label(), self._label()
        self._jump(top, top)
        yield lambda: self._jump(after)
        self._jump(top, after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Register]:
        first, last = self.value(start).known, self.value(stop).known
        if first is not None and last is not None and isinstance(step, int) and first < last <= first + step:
            yield self.value(start)
            return
        counter, top, after = Variable(self, start), self._label(), self._label()
        entered = self.value(start) < stop
        self._lines += [f"br {entered}, label %{top}, label %{after}", f"{top}:"]
        index = counter.get()
        yield index
        following = index.apply("add nsw", step)
        counter.set(following)
        more = following < stop
        self._lines += [f"br {more}, label %{top}, label %{after}", f"{after}:"]


def module(functions: Sequence[Function], attributes: str) -> str:
    declarations = {name: line for function in functions for name, line in function.declarations.items()}
    for function in functions:
        declarations.pop(function.name, None)
    return "\n".join([*declarations.values(), *map(str, functions), f"attributes #0 = {{ nounwind {attributes} }}"])
