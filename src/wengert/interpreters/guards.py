"""Guards, which let Python control flow depend on traced values inside `jit`.

When the traced function needs a concrete value, as in `if x > 0:`, the value is computed from the arguments of the
current call, and tracing goes on with it. The program gets a guard: an equation that checks, on each later call, that
the value is the same again. If a guard fails, `jit` looks up or traces the program for the other outcome. The sequence
of outcomes that a program assumes is its path.

A traced integer that is used as a size, such as the number of elements that a mask selects, can become a symbol
instead. The program then serves all values of that integer.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass

import numpy as np

from wengert.core.devices import DeviceArray, device_of
from wengert.core.dtypes import accumulation_dtype, float64, int64, is_inexact
from wengert.core.ir.program import EQUATION_DATAFLOW, Atom, Equation, Literal, Var, apply_op
from wengert.core.op import MultiOp, Op, stage_effects_in
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import from_symbol, pin, provably_equal, resolve
from wengert.core.sizes.scope import SizeScope
from wengert.core.sizes.substitution import evaluate_sizes, map_sizes
from wengert.core.values import ArrayType, Tracer, Value, concretize, type_of
from wengert.interpreters.loop_detector import LoopDetector
from wengert.interpreters.recording import detached
from wengert.interpreters.staging import StagingInterpreter, StagingTracer
from wengert.ops import elementwise as ew
from wengert.ops.exchange import Exchange
from wengert.ops.gathering import BoundsCheck
from wengert.ops.pointwise import FLOATS, Cast, Elementwise, cast, imag, real
from wengert.ops.size_values import DefineSize, SizeValue
from wengert.ops.transfer import move
from wengert.utils.source_info import SourceLocation, user_line, user_location

MAX_OPS = 500_000  # The limit on the equations in one trace of the user's code.

# Guards compare floats by their bits, so that NaN equals itself and 0.0 differs from -0.0.
_float_bits = Elementwise("bits", None, input_kinds=FLOATS, result_dtype=int64, expression=lambda x: x.bitcast(int64))

MAX_SIZE_EXPRESSION_DEPTH = 32


def _identity(size: int) -> int:
    return size


# The integer ops that have a counterpart on sizes.
_SIZE_ARITHMETIC: dict[Elementwise, Callable[..., int]] = {
    ew.add: operator.add,
    ew.subtract: operator.sub,
    ew.multiply: operator.mul,
    ew.floor_divide: operator.floordiv,
    ew.remainder: operator.mod,
    ew.negative: operator.neg,
    ew.positive: _identity,
}


def size_arithmetic(equation: Equation) -> Callable[..., int] | None:
    """Return the function on sizes that does what the equation does on integer scalars, if there is one."""
    op, args, _ = equation
    arithmetic = _SIZE_ARITHMETIC.get(op) if isinstance(op, Elementwise) else None
    function = _identity if isinstance(op, Cast | BoundsCheck) else arithmetic
    if any(arg.type.shape or arg.type.dtype.kind not in "iu" for arg in args):
        return None
    is_division = function in (operator.floordiv, operator.mod)
    return None if is_division and not (isinstance(args[1], Literal) and args[1].value) else function


class GuardFailure(Exception):  # noqa: N818 - This is a signal to `jit`, not an error.
    """The guard at `position` in the path found the value `outcome`, and not the one that it was traced with."""

    def __init__(self, position: int, outcome: int) -> None:
        self.position = position
        self.outcome = outcome


@dataclass(slots=True, unsafe_hash=True)
class Guard(BoundsCheck):
    """A range check whose bounds both equal the traced outcome. `position` is its index in the path."""

    position: int = 0

    def describe(self) -> str:
        return f"guard[{self.low}]"

    def verify(self, least: int, greatest: int) -> None:
        if not least == greatest == self.low:
            raise GuardFailure(self.position, greatest if least == self.low else least)


class GuardingInterpreter(StagingInterpreter):
    """A staging interpreter that knows the values of its inputs, and so can compute any traced value on demand.

    Attributes:
        path: The outcomes that the first guards must take, or None if guards are not allowed. A run of a compiled
            program found these outcomes. They override the values computed here, because NumPy may round differently.
        outcomes: The outcome of each guard that has been traced so far.
        locations: For each guard, the line of the user's code that read the value.
        branches: Descriptions of the conditions and branches that led to the code being traced, for error messages.
        foldable: The inputs that are captured NumPy arrays, and so may be treated as constants if NumPy reads them.
            Each maps to a function that is called in that case, and adds a guard on the array's contents.
        loop_detector: If it is set, it warns about a long Python loop.
        on_check: If it is set, it is called for each check that is added to the program.
        scope: The scope of the trace's symbols, or None if all sizes are static.
        known_sizes: The values of the first sizes that depend on data. Like `path`, they come from a compiled program.
        size_positions: The positions in the path of the guards on traced integers that are used as sizes.
    """

    def __init__(
        self,
        name: str,
        path: Sequence[int] | None = (),
        is_jit: bool = False,
        scope: SizeScope | None = None,
        known_sizes: Sequence[int] = (),
    ) -> None:
        super().__init__(name, is_jit)
        self.scope = scope
        self.known_sizes = known_sizes
        self.size_positions: list[int] = []
        self._sizes: dict[Atom, int] = {}  # The size that each integer variable has been converted to.
        self._computed_sizes: list[Var] = []  # The variables that have a symbol of their own.
        self.path = path
        self.outcomes: list[int] = []
        self.locations: list[SourceLocation] = []
        self.branches: list[str] = []
        self.loop_detector: LoopDetector | None = None
        self.on_check: Callable[[BoundsCheck], None] | None = None
        self.foldable: dict[Var, Callable[[], None]] = {}
        self._values: dict[Atom, Value] = {}  # The inputs, and the variables that have been computed so far.
        self._producers: dict[Var, Equation] = {}
        self._indexed_count = 0  # This many equations have been entered in `_producers`.
        self._pending_checks: deque[Equation] = deque()  # Equations that can fail or have effects, in program order.
        self._evaluated_ids: set[int] = set()  # The ids of the equations that have run.

    def input_like(self, example: Value, shape: Shape | None = None) -> StagingTracer:
        """Add an input whose value in the current call is `example`, and return its tracer. `shape` may be symbolic."""
        tracer = self.input(ArrayType(example.shape if shape is None else shape, example.dtype))
        self._values[tracer.var] = example
        return tracer

    def add_equation(self, op: Op | MultiOp, args: tuple[Atom, ...], types: Sequence[ArrayType]) -> tuple[Var, ...]:
        if len(self.equations) >= MAX_OPS:
            raise RuntimeError(
                f"{self.name}: the function has traced {MAX_OPS:,} ops, as a long Python loop does; use wg.scan, "
                "wg.fori_loop, wg.while_loop or wg.autograph, which trace the body once, or compile one step"
            )
        if self.loop_detector is not None:
            self.loop_detector.note_equation(len(self.equations))
        if self.on_check is not None and isinstance(op, BoundsCheck):
            self.on_check(op)
        return super().add_equation(op, args, types)

    def concretize(self, x: StagingTracer) -> np.ndarray:
        """Return the value of the one-element `x` in the current call, and add guards for that value."""
        if self.path is None:
            return super().concretize(x)
        value = self._evaluate(x.var)
        first_position = len(self.outcomes)
        for traced_part, concrete_part in zip(_as_integers(detached(x)), _as_integers(value), strict=True):
            position = len(self.outcomes)
            outcome = self.path[position] if position < len(self.path) else np.asarray(concrete_part).item()
            Guard(outcome, outcome, GuardFailure, "", position=position)(traced_part)
            self.outcomes.append(outcome)
            self.locations.append(user_location("guard"))
        if x.dtype.kind == "b":
            self.branches.append(f"{bool(self.outcomes[-1])} at {user_line()}")
        return _from_integers(self.outcomes[first_position:], type_of(x))

    def size_of(self, x: Tracer) -> int:
        """Return the integer scalar `x` as a symbolic size, or as a guarded int if the trace has no symbols."""
        if self.scope is not None:
            return resolve(self._size_of_atom(self.atom(x), MAX_SIZE_EXPRESSION_DEPTH))
        if isinstance(x, StagingTracer):
            self.size_positions.append(len(self.outcomes))
        return super().size_of(x)

    def bounded_size_of(self, x: Tracer) -> int | None:
        """Return `x`, a size such as the length of `y[:i]` in a replayed loop body, as an ordinary size.

        An ordinary size may be saved for a backward pass. Inside a loop or branch, which allows no guards, return None.
        """
        return None if self.path is None else max(self.size_of(x), 0)  # `max` tells a symbol its lower bound.

    def _size_of_atom(self, atom: Atom, depth: int) -> int:
        """Follow the arithmetic that computes `atom` for up to `depth` ops, so that `n:n + 1` provably has length 1."""
        if isinstance(atom, Literal):
            return int(atom.value)
        if atom not in self._sizes:
            self._index_new_equations()
            equation = self._producers.get(atom)
            size = self._size_from_operands(equation, depth - 1) if equation and depth else None
            limits = np.iinfo(atom.type.dtype)
            # Beyond the limits of its dtype, the program's arithmetic wraps around.
            is_exact = size is not None and int(limits.min) <= size <= int(limits.max)
            self._sizes[atom] = size if size is not None and is_exact else self._define_size(atom)
        return self._sizes[atom]

    def _size_from_operands(self, equation: Equation, depth: int) -> int | None:
        if isinstance(equation.op, SizeValue):
            return equation.op.size
        function = size_arithmetic(equation)
        return None if function is None else function(*[self._size_of_atom(arg, depth) for arg in equation.args])

    def _define_size(self, var: Var) -> int:
        """Return a symbol that has the value of `var`. A size that is computed twice gets one symbol, and one stage."""
        assert self.scope is not None
        for earlier in self._computed_sizes:
            if self._are_computed_alike(var, earlier, MAX_SIZE_EXPRESSION_DEPTH):
                return self._sizes[earlier]
        position = len(self._computed_sizes)
        example = self.known_sizes[position] if position < len(self.known_sizes) else int(self._evaluate(var))
        self._computed_sizes.append(var)
        limits = np.iinfo(var.type.dtype)
        symbol = self.scope.new_symbol(example, int(limits.min), int(limits.max), stage=position + 1)
        self.add_equation(DefineSize(symbol), (var,), [var.type])
        return from_symbol(symbol)

    def _are_computed_alike(self, a: Atom, b: Atom, max_ops: int) -> bool:
        """Return whether the same ops compute `a` and `b` from the same values. Give up after `max_ops` ops."""
        pending = [(a, b)]
        while pending:
            a, b = pending.pop()
            if a is b:
                continue
            if not (max_ops and isinstance(a, Var) and isinstance(b, Var)):
                return False
            first, second = self._producers.get(a), self._producers.get(b)
            if first is None or second is None or not _are_equal_pure_ops(first.op, second.op):
                return False
            pending += zip(first.args, second.args, strict=True)
            max_ops -= 1
        return True

    def constant_fold(self, x: StagingTracer) -> np.ndarray | None:
        """Return the values of `x` if they depend only on constants and `foldable` inputs, and otherwise None."""
        if not self.foldable:
            return None
        # The result of an effect, such as a callback, is never constant, so it counts as an unfoldable input.
        pure_equations = [equation for equation in self.equations if not equation.op.has_effects]
        live_equations = EQUATION_DATAFLOW.liveness(pure_equations, [x.var]).steps
        sources = EQUATION_DATAFLOW.free_values(live_equations, [x.var])
        if not all(var in self.foldable for var in sources):
            return None
        for var in sources:
            self.foldable[var]()
        if self.scope is not None:
            map_sizes([equation.op for equation in live_equations], pin)
        return self._evaluate(x.var)

    def _evaluate(self, target: Var) -> np.ndarray:
        """Compute `target`, running only the equations that it needs and that have not run for an earlier guard."""
        self._index_new_equations()
        stack = [] if target in self._values else [self._producers[target]]
        while stack:
            equation = stack[-1]
            missing = [self._producers[var] for var in equation.reads() if var not in self._values]
            while self._pending_checks and id(self._pending_checks[0]) in self._evaluated_ids:
                self._pending_checks.popleft()
            if id(equation) in self._evaluated_ids:
                stack.pop()
            elif equation.op.has_effects and self._pending_checks[0] is not equation:
                stack.append(self._pending_checks[0])  # An effect waits for all earlier effects and checks.
            elif missing:
                stack += missing
            else:
                self._run_equation(equation)
        return concretize(self._value_of(target))

    def _index_new_equations(self) -> None:
        """Take note of the equations and closed-over tracers that have been added since the last evaluation."""
        for equation in self.equations[self._indexed_count :]:
            self._producers.update(dict.fromkeys(equation.results, equation))
            if equation.op.can_fail and not isinstance(equation.op, Guard):
                self._pending_checks.append(equation)
        self._indexed_count = len(self.equations)
        self._values.update((var, tracer) for tracer, var in self.closure.items())

    def _run_equation(self, equation: Equation) -> None:
        op = equation.op if self.scope is None else evaluate_sizes(equation.op, self.scope.examples)
        operands = [self._value_of(arg) for arg in equation.args]
        if isinstance(op, Exchange):  # A collective needs its operands on the devices that take part in it.
            operands = [move(x, device_of(op.world._rank_array)) for x in operands]
        with stage_effects_in(None):
            results = apply_op(op, operands)
        self._values.update(zip(equation.results, results, strict=True))
        self._evaluated_ids.add(id(equation))

    def _value_of(self, atom: Atom) -> Value:
        """Return the computed value of `atom` as a NumPy array. A value that is spread over a mesh stays there."""
        value = atom.value if isinstance(atom, Literal) else self._values[atom]
        while isinstance(value, Tracer):
            if isinstance(value, DeviceArray) and value.device._members:  # Only a mesh has members.
                return value
            value = value.lower()
        return np.asarray(value)

    def release(self) -> None:
        """Drop the values of the current call, which a cached trace must not keep in memory."""
        self._values.clear()
        self.foldable.clear()
        self.loop_detector = self.on_check = None


def _are_equal_pure_ops(a: Op | MultiOp, b: Op | MultiOp) -> bool:
    """Compare two ops with one result. Unlike `==`, this adds no guard on the sizes in their fields."""
    if type(a) is not type(b) or not isinstance(a, Op) or a.has_effects:
        return False
    names = [field.name for field in fields(a)] if is_dataclass(a) else None
    return a is b or (names is not None and all(provably_equal(getattr(a, n), getattr(b, n)) for n in names))


def _as_integers(x: Value) -> Sequence[Value]:
    """Encode `x` exactly as one int64 value, or as two if it is complex."""
    if not is_inexact(x.dtype):
        return [cast(x, int64)]
    parts = (real(x), imag(x)) if x.dtype.kind == "c" else (x,)
    return [_float_bits(cast(part, float64)) for part in parts]


def _from_integers(integers: Sequence[int], type: ArrayType) -> np.ndarray:
    """Decode the result of `_as_integers`."""
    value = np.array(integers, int64)
    if is_inexact(type.dtype):
        # The bits are those of float64 values, and two of those make a complex128.
        value = value.view(accumulation_dtype(type.dtype))
    return np.asarray(cast(value, type.dtype)).reshape(type.shape)
