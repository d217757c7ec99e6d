"""The state of a function that runs control flow: its parameters, its sizes, and the addresses of its buffers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce

from wengert.backends.cpu.builder import INT, POINTER, Function, Operand, Register, kernel_function
from wengert.backends.cpu.calls import CallPlanner, NativeCall, words_at
from wengert.backends.cpu.instructions import memory_type
from wengert.backends.cpu.render import Pointer
from wengert.backends.cpu.runtime import EXCEPTION_SET, Argument, immediate, runtime
from wengert.compiler.capacities import Capacities
from wengert.compiler.kernels import Buffer
from wengert.core.sizes import polynomials
from wengert.core.sizes.numbers import Size, estimate, provably_at_most
from wengert.core.sizes.polynomials import Factor, Formula, Polynomial, SymbolValues

_MAX_STACK_BUFFER_SIZE = 64  # A buffer of up to this many elements lives on the stack, or in registers.
# A callee gets a copy of a buffer of up to this many elements, which can then stay in registers. A larger buffer is
# unlikely to fit in registers, so a copy for each call would gain nothing.
_MAX_COPIED_SIZE = 4


class RegionFunction:
    """The LLVM function `f` of a loop or a conditional. It gains a parameter for each address or size that it uses.

    Args:
        locate: Returns where a buffer lies, unless it lies on a tape.

    Attributes:
        arguments: The argument of the command table that each parameter receives.
        addresses: The address of each buffer that has been placed.
        spill_addresses: For each stack buffer that is also used outside this function, its address outside the stack.
        symbol_values: The value of each symbol that the function has bound.
    """

    def __init__(self, name: str, planner: CallPlanner, locate: Callable[[Buffer], Argument]) -> None:
        self.f = Function(f"{name}_body", INT, [])
        self.planner = planner
        self.arguments: list[Argument] = []
        self.addresses: dict[Buffer, Register] = {}
        self.symbol_values: dict[Factor, Register] = {}
        self._name = name
        self._locate = locate
        self._integer_parameters: dict[int, Register] = {}
        self.spill_addresses: dict[Buffer, Register] = {}
        self._stack_buffers: set[Buffer] = set()

    def entry_point(self) -> Function:
        """Return the kernel that calls `f`. They are separate because LLVM accepts `noalias` only on parameters."""
        entry = kernel_function(self._name)
        words = [entry.parameters[0].load_word(n, parameter.type) for n, parameter in enumerate(self.f.parameters)]
        entry.ret(entry.call(INT, self.f.name, *words, attributes="noinline"))
        return entry

    def parameter(self, argument: Argument, type: str, attributes: str = "") -> Register:
        self.arguments.append(argument)
        return self.f.add_parameter(type, attributes)

    def integer_parameter(self, value: int) -> Register:
        """Return a parameter for an address, or for a size that is known when the call starts."""
        if value not in self._integer_parameters:
            attributes = f"range(i64 0, {-(1 << 63)})" if provably_at_most(0, value) else ""
            self._integer_parameters[value] = self.parameter(immediate(value), INT, attributes)
        return self._integer_parameters[value]

    # Buffers

    def place(
        self,
        buffers: Sequence[Buffer],
        shared: Collection[Buffer],
        may_alias: Collection[Buffer],
        capacities: Capacities,
    ) -> None:
        """Give each of `buffers` an address. Small buffers go on the stack, from where LLVM promotes them to registers.

        Args:
            shared: The buffers that are also used outside this function.
            may_alias: The inputs and outputs that may be the same array.
        """
        self._stack_buffers = {x for x in buffers if type(x.size) is int and 0 < x.size <= _MAX_STACK_BUFFER_SIZE}
        locations = {x: self._locate(x) for x in buffers if x in shared or x not in self._stack_buffers}
        overlapping = _overlapping(locations, capacities)
        for buffer in buffers:
            if buffer in locations:
                attributes = "" if buffer in overlapping or buffer in may_alias else "noalias"
                self.addresses[buffer] = self.parameter(locations[buffer], POINTER, attributes)
            if buffer in self._stack_buffers:
                copy = self._stack_memory(buffer)
                if buffer in locations:
                    self.spill_addresses[buffer] = self.addresses[buffer]
                    self.f.copy(copy, self.addresses[buffer], buffer.nbytes)
                self.addresses[buffer] = copy

    def write_back(self, buffers: Collection[Buffer]) -> None:
        """Copy those of `buffers` that are on the stack to the memory in which other commands expect them."""
        for buffer, address in self.spill_addresses.items():
            if buffer in buffers:
                self.f.copy(address, self.addresses[buffer], buffer.nbytes)

    def _stack_memory(self, buffer: Buffer) -> Register:
        element_type = memory_type(buffer.dtype) if buffer.dtype.kind != "c" else f"[{buffer.dtype.itemsize} x i8]"
        return self.f.alloca(f"[{buffer.size} x {element_type}]", min(1 << (buffer.nbytes - 1).bit_length(), 64))

    def address(self, buffer: Buffer, offset: int, start: Register | None = None) -> Register:
        """Return the address of an element, in the buffer's memory or in a copy at `start`."""
        return (start or self.addresses[buffer]) + self.size(offset * buffer.dtype.itemsize)

    # Sizes

    def size(self, size: int) -> Register:
        """Emit the evaluation of `size`. LLVM can then relate sizes, such as a trip count and an index's bound."""
        return self._polynomial(size.polynomial) if type(size) is Size else self.f.value(size)

    def _polynomial(self, polynomial: Polynomial) -> Register:
        total = self.f.value(0)
        for monomial, coefficient in polynomial:
            total = reduce(operator.mul, map(self._factor, monomial), self.f.value(coefficient)) + total
        return total

    def _factor(self, factor: Factor) -> Register:
        size = Size(polynomials.of_factor(factor))
        if size.symbols.isdisjoint(self.symbol_values):
            return self.integer_parameter(size)
        if not isinstance(factor, Formula):
            return self.symbol_values[factor]
        f = self.f
        operands = [arg for arg in factor.args if isinstance(arg, tuple)]
        if factor.function not in (operator.floordiv, min, max) or len(operands) < len(factor.args):
            return self._evaluate_in_python(factor)
        values = list(map(self._polynomial, operands))
        if factor.function is not operator.floordiv:
            return reduce(f.minimum if factor.function is min else f.maximum, values)
        dividend, divisor = values
        divisor = f.select(divisor.equals(0), 1, divisor)  # Only an empty array's unused stride divides by 0.
        if all(polynomials.bounds(operand)[0] >= 0 for operand in operands):
            return dividend // divisor
        remainder = dividend.apply("srem", divisor)
        rounds_down = remainder.not_equals(0) & (remainder.apply("xor", divisor) < 0)
        return dividend.apply("sdiv", divisor) - rounds_down.convert("zext", INT)

    def _evaluate_in_python(self, formula: Formula) -> Register:
        def evaluate(sizes: SymbolValues, address: int) -> None:
            words_at(address, 1)[0] = int(sizes[formula])

        return self.call_python(self.planner.python_call(evaluate, Size(polynomials.of_factor(formula))), 1).load()

    # Calls

    def store_words(self, words: Sequence[Operand], spare_words: int = 0) -> Register:
        """Return a stack array that holds `words`."""
        array = self.f.alloca(f"[{len(words) + spare_words} x i64]", 8)
        for n, word in enumerate(words):
            (array + 8 * n).store(word)
        return array

    def integers_of(self, call: NativeCall) -> list[Register]:
        """Return the arguments of a call that takes no pointers."""
        return [self.size(argument) for argument in call.arguments if not isinstance(argument, tuple)]

    def call_python(self, call: NativeCall, result_count: int, *more_arguments: Operand) -> Register:
        """Make a call of Python that takes no pointers, and return the address of the words that it has written."""
        words = [*self.integers_of(call), *more_arguments]
        array = self.store_words(words, result_count)
        self.return_if_raised(self.f.call(INT, "call_python", array, 0, 0))
        return array + 8 * len(words)

    def return_if_raised(self, status: Register) -> None:
        with self.f.when(status.not_equals(0), unlikely=True):
            self.f.ret(EXCEPTION_SET)

    def call(self, calls: Sequence[NativeCall], written: Collection[Buffer] = ()) -> None:
        """Emit `calls`, which write the buffers in `written`.

        The callees get copies of the smallest buffers, because a buffer whose address escapes cannot stay in registers.
        """
        f = self.f
        pointers: list[Pointer] = [x for call in calls for x in call.arguments if isinstance(x, tuple)]
        on_stack = dict.fromkeys(buffer for buffer, _ in pointers if buffer in self._stack_buffers)
        copies = {buffer: self._stack_memory(buffer) for buffer in on_stack if buffer.size <= _MAX_COPIED_SIZE}
        for buffer, copy in copies.items():
            f.copy(copy, self.addresses[buffer], buffer.nbytes)
        for function, tasks, arguments in calls:
            words = [self.address(*x, copies.get(x[0])) if isinstance(x, tuple) else self.size(x) for x in arguments]
            callee = self.size(function) if type(function) is Size else self.integer_parameter(function)
            pool = self.integer_parameter(runtime().pool.address)
            pool, callee = (word.convert("inttoptr", POINTER) for word in (pool, callee))
            self.return_if_raised(f.call(INT, "run_tasks", pool, callee, self.store_words(words), self.size(tasks)))
        for buffer, copy in copies.items():
            if buffer in written:
                f.copy(self.addresses[buffer], copy, buffer.nbytes)


def _overlapping(locations: Mapping[Buffer, Argument], capacities: Capacities) -> set[Buffer]:
    """Return the buffers that may overlap another buffer in the workspace, because their lifetimes are disjoint."""
    ranges = [
        (x, array, start, start + capacities.of(x.nbytes)) for x, (array, start) in locations.items() if x.data is None
    ]
    # A range can provably precede only those that it precedes for typical sizes, which halves the number of proofs.
    ranges.sort(key=lambda item: estimate(item[2]))
    overlapping: set[Buffer] = set()
    for n, (buffer, array, start, _) in enumerate(ranges):
        for earlier, earlier_array, _, earlier_end in ranges[:n]:
            is_known = buffer in overlapping and earlier in overlapping
            if array == earlier_array and not is_known and not provably_at_most(earlier_end, start):
                overlapping |= {buffer, earlier}
    return overlapping
