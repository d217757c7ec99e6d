"""Guards let Python act on a staged value: the program then checks that the value is still the one that Python saw."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.devices import DeviceArray, device_of
from wengert.core.dtypes import accumulation_dtype, float64, int64, is_inexact
from wengert.core.ir.program import Atom, Equation, Literal, Var, apply_op
from wengert.core.op import MultiOp, Op, stage_effects_in
from wengert.core.values import ArrayType, Tracer, Value, concretize, type_of
from wengert.interpreters.recording import detached
from wengert.interpreters.staging import StagingInterpreter, StagingTracer
from wengert.ops.exchange import Exchange
from wengert.ops.gathering import Check
from wengert.ops.pointwise import FLOATS, Elementwise, cast, imag, real
from wengert.ops.transfer import move
from wengert.utils.source_info import user_line

MAX_OPS = 500_000  # in one trace of the user's code

# By bits, so that NaN is like itself and the zeros are unlike.
_bits = Elementwise("bits", None, takes=FLOATS, gives=int64, expression=lambda x: x.bitcast(int64))


class GuardFailure(Exception):  # noqa: N818 - it is no error
    """Guard number `position` found `outcome`, for which the function takes another path."""

    def __init__(self, position: int, outcome: int) -> None:
        self.position, self.outcome = position, outcome


@dataclass(slots=True, unsafe_hash=True)
class Guard(Check):
    position: int = 0

    def describe(self) -> str:
        return f"guard[{self.low}]"

    def verify(self, least: int, greatest: int) -> None:
        if not least == greatest == self.low:
            raise GuardFailure(self.position, greatest if least == self.low else least)


class GuardingInterpreter(StagingInterpreter):
    """Knows the values of its inputs, and so can work out any staged value on demand.

    The first guards take their outcomes from `path`: compiled code has found those, and may round otherwise than NumPy.
    """

    def __init__(self, name: str, path: Sequence[int] | None = ()) -> None:
        super().__init__(name)
        self.path = path
        self.outcomes: list[int] = []
        self.branches: list[str] = []  # the choices that have led to what is being traced, in words
        # The inputs that may still become constants, each with a function to call when it does.
        self.foldable: dict[Var, Callable[[], None]] = {}
        self._known: dict[Atom, Value] = {}
        self._makers: dict[Atom, Equation] = {}
        self._indexed = 0
        self._checks: deque[Equation] = deque()  # those that have yet to be evaluated
        self._done: set[int] = set()  # the ids of the equations that have been

    def input_like(self, example: Value) -> StagingTracer:
        staged = self.input(type_of(example))
        self._known[staged.var] = example
        return staged

    def add_equation(self, op: Op | MultiOp, args: tuple[Atom, ...], types: Sequence[ArrayType]) -> tuple[Var, ...]:
        if len(self.equations) >= MAX_OPS:
            raise RuntimeError(
                f"{self.name}: the function has traced {MAX_OPS:,} ops, as a long Python loop does; use wg.scan, "
                "wg.fori_loop or wg.while_loop, whose body is traced once, or compile one step"
            )
        return super().add_equation(op, args, types)

    def concretize(self, x: StagingTracer) -> np.ndarray:
        if self.path is None:
            return super().concretize(x)
        found = self._evaluate(x.var)
        start = len(self.outcomes)
        for staged, known in zip(_as_integers(detached(x)), _as_integers(found), strict=True):
            position = len(self.outcomes)
            outcome = self.path[position] if position < len(self.path) else np.asarray(known).item()
            Guard(outcome, outcome, GuardFailure, "", position)(staged)
            self.outcomes.append(outcome)
        if x.dtype.kind == "b":
            self.branches.append(f"{bool(self.outcomes[-1])} at {user_line()}")
        words = np.array(self.outcomes[start:], int64)
        return np.asarray(
            cast(words.view(accumulation_dtype(x.dtype)) if is_inexact(x.dtype) else words, x.dtype)
        ).reshape(x.shape)

    def constant_fold(self, x: StagingTracer) -> np.ndarray | None:
        if not self.foldable:
            return None
        needed = {x.var}
        for op, args, results in reversed(self.equations):
            if not (op.has_effects or needed.isdisjoint(results)):
                needed = (needed - set(results)) | {arg for arg in args if isinstance(arg, Var)}
        if not needed <= self.foldable.keys():
            return None
        for var in needed:
            self.foldable[var]()
        return self._evaluate(x.var)

    def _evaluate(self, wanted: Var) -> np.ndarray:
        """Computes only what `wanted` needs and has not been computed for an earlier guard."""
        lines, self._indexed = self.equations[self._indexed :], len(self.equations)
        self._makers.update((var, line) for line in lines for var in line.results)
        self._known.update((var, tracer) for tracer, var in self.closure.items())
        self._checks.extend(line for line in lines if line.op.can_fail and not isinstance(line.op, Guard))
        stack, done = [self._makers[wanted]] if wanted not in self._known else [], self._done
        while stack:
            op, args, results = line = stack[-1]
            missing = [self._makers[arg] for arg in args if isinstance(arg, Var) and arg not in self._known]
            while self._checks and id(self._checks[0]) in done:
                self._checks.popleft()
            if id(line) in done:
                stack.pop()
            elif (
                op.has_effects and self._checks[0] is not line
            ):  # effects keep their order, and wait for earlier checks
                stack.append(self._checks[0])
            elif missing:
                stack += missing
            else:
                values = [self._array(arg) for arg in args]
                if isinstance(op, Exchange):
                    values = [move(x, device_of(op.world._position)) for x in values]
                with stage_effects_in(None):
                    found = apply_op(op, values)
                self._known.update(zip(results, found, strict=True))
                done.add(id(line))
        return concretize(self._array(wanted))

    def _array(self, atom: Atom) -> Value:
        """On the host, unless it differs among the devices of a mesh."""
        value = atom.value if isinstance(atom, Literal) else self._known[atom]
        while isinstance(value, Tracer):
            if isinstance(value, DeviceArray) and value.device._members:
                return value
            value = value.lower()
        return np.asarray(value)

    def release(self) -> None:
        """Let go of the examples, which a cached trace must not keep alive."""
        self._known.clear()
        self.foldable.clear()


def _as_integers(x: Value) -> Sequence[Value]:
    if not is_inexact(x.dtype):
        return [cast(x, int64)]
    return [_bits(cast(part, float64)) for part in ((real(x), imag(x)) if x.dtype.kind == "c" else (x,))]
