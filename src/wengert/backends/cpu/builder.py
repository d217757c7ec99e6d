"""A small builder of LLVM IR as text, in which loops and branches are `with` blocks.

The methods and operators here do not compute anything: they append instructions to a `Function`. Throughout this
package, `f` names the function that is being built.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

INT = "i64"
POINTER = "ptr"
CACHE_LINE_BYTES = 64

_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'  # Marks a branch whose condition is almost never true.


def vector(element_type: str, vector_width: int) -> str:
    """Return the LLVM type of a vector, such as `<8 x float>`.

    A vector with one SIMD lane is a scalar, because LLVM's analyses of loops and addresses understand only scalars.
    """
    return element_type if vector_width == 1 else f"<{vector_width} x {element_type}>"


class Register:
    """A typed LLVM value: a virtual register or a constant.

    The arithmetic operators emit integer instructions, and `+` also advances a pointer by a number of bytes. `//` and
    `%` are unsigned, while `<` and `>` are signed.
    """

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: str, name: str) -> None:
        self.function = function
        self.type = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def vector_width(self) -> int:
        """The number of elements, or SIMD lanes, in a vector."""
        return int(self.type[1:].split()[0]) if self.type[0] == "<" else 1

    @property
    def element_type(self) -> str:
        return self.type[:-1].split()[-1] if self.type[0] == "<" else self.type

    @property
    def constant_value(self) -> int | None:
        """The value of an integer constant, or None for any other register."""
        return int(self.name) if self.type == INT and self.name[0] in "-0123456789" else None

    def apply(self, instruction: str, other: Operand, type: str | None = None) -> Register:
        """Emit a binary instruction. The result has this register's type, unless `type` is given."""
        name = other.name if isinstance(other, Register) else other
        return self.function.emit(type or self.type, f"{instruction} {self}, {name}")

    # `+` and `*` fold constants, because LLVM promotes stack memory to registers only if its offsets are constants.

    def __add__(self, other: Operand) -> Register:
        amount = self.function.value(other).constant_value
        if amount == 0:
            return self
        if self.constant_value is not None and amount is not None:
            return self.function.value(self.constant_value + amount)
        if self.type == POINTER:
            return self.function.emit(POINTER, f"getelementptr i8, {self}, {self.function.value(other)}")
        return self.apply("add", other)

    def __mul__(self, other: Operand) -> Register:
        if self.constant_value is not None and isinstance(other, int):
            return self.function.value(self.constant_value * other)
        return self.apply("mul", other)

    def __sub__(self, other: Operand) -> Register:
        return self.apply("sub", other)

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

    def not_equals(self, other: Operand) -> Register:
        return self.apply("icmp ne", other, "i1")

    def convert(self, instruction: str, type: str) -> Register:
        """Emit a conversion to `type`, such as `zext` or `bitcast`."""
        return self.function.emit(type, f"{instruction} {self} to {type}")

    def load(self, type: str = INT) -> Register:
        return self.function.emit(type, f"load {type}, {self}, align 1")

    def load_word(self, index: int, type: str = INT) -> Register:
        """Load the 64-bit word at position `index` of the array that this register points to."""
        return (self + 8 * index).load(type)

    def store(self, value: Operand) -> None:
        self.function.emit_void(f"store {self.function.value(value)}, {self}, align 1")

    def stream(self, value: Register) -> None:
        """Emit a streaming (non-temporal) store of a vector, which bypasses the cache.

        The address must be the start of a cache line, and a `fence` must follow before another thread reads the data.
        """
        self.function.emit_void(f"store {value}, {self}, align 64, !nontemporal !{{i32 1}}")


Operand = Register | int  # A Python int stands for an i64 constant.


class StackSlot:
    """A mutable local value. It lives on the stack until LLVM promotes it to a register."""

    def __init__(self, function: Function, initial: Operand) -> None:
        self.type = function.value(initial).type
        self.address = function.alloca(self.type)
        self.set(initial)

    def get(self) -> Register:
        return self.address.load(self.type)

    def set(self, value: Operand) -> None:
        self.address.store(value)


class Function:
    """An LLVM function under construction. `str` gives its definition.

    Attributes:
        declarations: The declaration of each function that this function calls by name, and of each global
            constant that it uses.
    """

    def __init__(self, name: str, return_type: str, parameter_types: Sequence[str]) -> None:
        self.name = name
        self.return_type = return_type
        self.parameters = [Register(self, type, f"%p{n}") for n, type in enumerate(parameter_types)]
        self.declarations: dict[str, str] = {}
        self._parameter_texts = list(map(str, self.parameters))
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._ids = itertools.count()

    def __str__(self) -> str:
        header = f"define {self.return_type} @{self.name}({', '.join(self._parameter_texts)}) #0 {{"
        return "\n".join([header, *self._allocas, *self._lines, "unreachable", "}"])

    def add_parameter(self, type: str, attributes: str = "") -> Register:
        parameter = Register(self, type, f"%p{len(self.parameters)}")
        self.parameters.append(parameter)
        self._parameter_texts.append(f"{type} {attributes} {parameter.name}")
        return parameter

    def value(self, operand: Operand) -> Register:
        return operand if isinstance(operand, Register) else self.constant(INT, str(operand))

    def constant(self, type: str, text: str) -> Register:
        return Register(self, type, text)

    def global_constant(self, typed_value: str) -> Register:
        """Return a pointer to read-only memory that holds a value. Equal values share their memory."""
        name = f"constant{hashlib.sha256(typed_value.encode()).hexdigest()[:16]}"
        self.declarations[name] = f"@{name} = private unnamed_addr constant {typed_value}"
        return self.constant(POINTER, f"@{name}")

    def emit(self, type: str, instruction: str) -> Register:
        """Append an instruction whose result has this `type`, and return the result."""
        result = Register(self, type, f"%v{next(self._ids)}")
        self._lines.append(f"{result.name} = {instruction}")
        return result

    def emit_void(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(instruction)

    def alloca(self, type: str, alignment: int = CACHE_LINE_BYTES) -> Register:
        """Return a pointer to stack memory, which is allocated once on entry to the function."""
        address = Register(self, POINTER, f"%s{next(self._ids)}")
        self._allocas.append(f"{address.name} = alloca {type}, align {alignment}")
        return address

    def call(self, return_type: str, callee: str | Register, *args: Operand, attributes: str = "") -> Register:
        """Call a function by its name, which also declares it, or through a pointer."""
        values = [self.value(arg) for arg in args]
        if isinstance(callee, str):
            self.declarations[callee] = f"declare {return_type} @{callee}({', '.join(x.type for x in values)})"
        target = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {return_type} {target}({', '.join(map(str, values))}) {attributes}"
        if return_type == "void":
            self.emit_void(instruction)
            return self.constant("void", "")
        return self.emit(return_type, instruction)

    def select(self, condition: Register, if_true: Operand, if_false: Operand) -> Register:
        if_true = self.value(if_true)
        return self.emit(if_true.type, f"select {condition}, {if_true}, {self.value(if_false)}")

    def minimum(self, a: Operand, b: Operand) -> Register:
        return self.select(self.value(a) < b, a, b)

    def maximum(self, a: Operand, b: Operand) -> Register:
        return self.select(self.value(a) > b, a, b)

    def copy(self, destination: Register, source: Register, nbytes: int) -> None:
        self.call("void", "llvm.memcpy.p0.p0.i64", destination, source, nbytes, self.constant("i1", "false"))

    def prefetch(self, address: Register, cache_level: int = 1) -> None:
        for_reading, locality, data_cache = (self.constant("i32", str(n)) for n in (0, 4 - cache_level, 1))
        self.call("void", "llvm.prefetch.p0", address, for_reading, locality, data_cache)

    def fence(self) -> None:
        self.emit_void("fence seq_cst")

    # Vectors

    def integer_vector(self, element_type: str, values: Iterable[int]) -> Register:
        """Return a constant vector of `values`."""
        numbers = list(map(str, values))
        elements = ", ".join(f"{element_type} {number}" for number in numbers)
        return self.constant(vector(element_type, len(numbers)), numbers[0] if len(numbers) == 1 else f"<{elements}>")

    def shuffle(self, a: Register, b: Register | None, indices: Sequence[int]) -> Register:
        """Return the SIMD lanes at `indices` in the concatenation of `a` and `b`."""
        if len(indices) == 1:
            return self.extract_lane(b if b and indices[0] >= a.vector_width else a, indices[0] % a.vector_width)
        if a.vector_width == 1:
            a, b = self._as_vector(a), b and self._as_vector(b)
        second = b or self.constant(a.type, "poison")
        mask = self.integer_vector("i32", indices)
        return self.emit(vector(a.element_type, len(indices)), f"shufflevector {a}, {second}, {mask}")

    def _as_vector(self, scalar: Register) -> Register:
        type = f"<1 x {scalar.type}>"
        return self.emit(type, f"insertelement {type} poison, {scalar}, i32 0")

    def splat(self, scalar: Register, vector_width: int) -> Register:
        """Return a vector that has `scalar` in every SIMD lane."""
        if vector_width > 1 and not scalar.name.startswith("%"):
            return self.constant(vector(scalar.type, vector_width), f"splat ({scalar})")
        return self.shuffle(scalar, None, [0] * vector_width)

    def extract_lane(self, x: Register, index: Operand) -> Register:
        return x if x.vector_width == 1 else self.emit(x.element_type, f"extractelement {x}, {self.value(index)}")

    def insert_lane(self, x: Register, index: Operand, value: Register) -> Register:
        return value if x.vector_width == 1 else self.emit(x.type, f"insertelement {x}, {value}, {self.value(index)}")

    # Control flow

    def _new_label(self) -> str:
        return f"b{next(self._ids)}"

    def _jump(self, target: str, next_block: str | None = None) -> None:
        """End the current basic block with a jump to `target`, and start `next_block` or else an unreachable block."""
        self._lines += [f"br label %{target}", f"{next_block or self._new_label()}:"]

    def ret(self, value: Operand | None = None) -> None:
        """Return from the function."""
        self._lines += ["ret void" if value is None else f"ret {self.value(value)}", f"{self._new_label()}:"]

    @contextmanager
    def when(self, condition: Register, unlikely: bool = False) -> Iterator[None]:
        """Run the code of the `with` block only if `condition` is true."""
        inside, after = self._new_label(), self._new_label()
        weights = _UNLIKELY if unlikely else ""
        self._lines += [f"br {condition}, label %{inside}, label %{after}{weights}", f"{inside}:"]
        yield
        self._jump(after, after)

    def unless(self, condition: Register) -> AbstractContextManager[None]:
        return self.when(condition.equals(0))

    def branch(self, condition: Register, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        """Emit two blocks, of which `condition` chooses the one that runs."""
        true_block, false_block, after = self._new_label(), self._new_label(), self._new_label()
        self._lines += [f"br {condition}, label %{true_block}, label %{false_block}", f"{true_block}:"]
        if_true()
        self._jump(after, false_block)
        if_false()
        self._jump(after, after)

    def switch(self, index: Register, cases: Sequence[Callable[[], None]]) -> None:
        """Emit a block for each of `cases`, of which `index` chooses one. An index out of range runs the last."""
        *labels, after = [self._new_label() for _ in range(len(cases) + 1)]
        targets = " ".join(f"{index.type} {n}, label %{label}" for n, label in enumerate(labels[:-1]))
        self._lines += [f"switch {index}, label %{labels[-1]} [{targets}]", f"{labels[0]}:"]
        for emit_case, next_block in zip(cases, [*labels[1:], after], strict=True):
            emit_case()
            self._jump(after, next_block)

    def if_else(
        self,
        condition: Register,
        if_true: Callable[[], Register],
        if_false: Callable[[], Register],
        unlikely: bool = False,
    ) -> Register:
        """Return the value of one of two branches. Unlike with `select`, only the code of that branch runs."""
        true_block, false_block, after = self._new_label(), self._new_label(), self._new_label()
        weights = _UNLIKELY if unlikely else ""
        self._lines += [f"br {condition}, label %{true_block}, label %{false_block}{weights}", f"{true_block}:"]
        incoming = []
        for emit_branch, next_block in ((if_true, false_block), (if_false, after)):
            value = emit_branch()
            last_block = self._new_label()  # The phi must name the branch's last block, so end with a known block.
            self._jump(last_block, last_block)
            self._jump(after, next_block)
            incoming.append(f"[{value.name}, %{last_block}]")
        return self.emit(value.type, f"phi {value.type} {', '.join(incoming)}")

    @contextmanager
    def forever(self) -> Iterator[Callable[[], None]]:
        """Repeat the code of the `with` block. Yield a function that emits a `break`."""
        top, after = self._new_label(), self._new_label()
        self._jump(top, top)
        yield lambda: self._jump(after)
        self._jump(top, after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Register]:
        """Run the code of the `with` block for each index in `range(start, stop, step)`, and yield the index."""
        first, limit = self.value(start).constant_value, self.value(stop).constant_value
        if first is not None and limit is not None and isinstance(step, int) and first < limit <= first + step:
            yield self.value(start)  # A single iteration needs no loop.
            return
        counter = StackSlot(self, start)
        top, after = self._new_label(), self._new_label()
        is_nonempty = self.value(start) < stop
        self._lines += [f"br {is_nonempty}, label %{top}, label %{after}", f"{top}:"]
        index = counter.get()
        yield index
        next_index = index.apply("add nsw", step)
        counter.set(next_index)
        continues = next_index < stop
        self._lines += [f"br {continues}, label %{top}, label %{after}", f"{after}:"]


def kernel_function(name: str) -> Function:
    """Start a function with the signature of every kernel: `i64 (ptr arguments, i64 task, i64 thread)`."""
    return Function(name, INT, [POINTER, INT, INT])


def module_text(functions: Sequence[Function], attributes: str) -> str:
    """Return an LLVM module that defines `functions`, each with these `attributes`, and declares their callees."""
    declarations = {name: line for function in functions for name, line in function.declarations.items()}
    for function in functions:
        declarations.pop(function.name, None)
    return "\n".join([*declarations.values(), *map(str, functions), f"attributes #0 = {{ nounwind {attributes} }}"])
