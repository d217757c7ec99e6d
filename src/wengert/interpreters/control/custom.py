"""A function with its own derivative rules, as one operation that every transform carries along."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import repeat as endlessly
from typing import NamedTuple

import numpy as np

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.dtypes import is_inexact
from wengert.core.ir.program import Program
from wengert.core.op import MultiOp, NoDerivativeError, highest_level
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.batching import BatchTracer
from wengert.interpreters.control.flat_transforms import FlatFunction, instantiate_zeros, replay_predicated, vmap_flat
from wengert.interpreters.forward import JVPTracer
from wengert.interpreters.recording import detached, transpose_jvp
from wengert.interpreters.staging import trace_to_program
from wengert.ops.reductions import reduce_sum
from wengert.utils.lists import compress_list, expand_list, not_none, split_list

Forward = Callable[[list[Value]], tuple[list[Value], list[Value], FlatFunction]]
# Calls a function on its values, and has further values at hand.
Runner = Callable[[FlatFunction, list[Value], list[Value]], Sequence[Value]]


class Rules(NamedTuple):
    """Functions on values. Of the arguments the first `arity` have derivatives, and the others are only read.

    `push` takes the arguments and their tangents, and gives the results and theirs. `forward` gives the results,
    the residuals, and a function from the arguments, the residuals and the results' cotangents to theirs.
    """

    name: str
    arity: int
    primal: FlatFunction
    push: FlatFunction | None
    forward: Forward | None
    # Raises if the function has read an argument after the first `arity` whose flag is set.
    refuse: Callable[[Sequence[bool]], None]


class Custom(MultiOp):
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.program: Program | None = None  # once it has been staged

    @property
    def name(self) -> str:
        return self.rules.name

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        f = self.rules.primal if self.program is None else self.program.replay
        return list(map(np.asarray, f(list(args))))

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        self.program = self.program or trace_to_program(self.rules.primal, args)
        self.can_fail, self.has_effects = self.program.can_fail, self.program.has_effects
        return [atom.type for atom in self.program.outputs]

    def lowered(self, args: Sequence[Value]) -> list[Value]:
        return list(self.rules.primal(list(args)) if self.program is None else self.program.replay(args))

    def _around(self, count: int, run: Runner, back: Runner, primal: Runner | None = None) -> Custom:
        """With further arguments after the `count` that it has. Its functions are called through these runners."""
        name, arity, old_primal, push, forward, refuse = self.rules

        def through(runner: Runner, f: FlatFunction, extra: int) -> FlatFunction:
            return lambda values: runner(f, values[:count] + values[count + extra :], values[count : count + extra])

        def new_forward(values: list[Value]) -> tuple[list[Value], list[Value], FlatFunction]:
            assert forward is not None
            extra = len(values) - count
            results, residuals, backward = _flat(forward, lambda f: through(run, f, extra)(values))
            return results, residuals, through(back, backward, extra)

        rules = Rules(
            name,
            arity,
            lambda values: through(primal or run, old_primal, len(values) - count)(values),
            push and (lambda values: through(run, push, len(values) - count - arity)(values)),
            forward and new_forward,
            lambda flags: refuse(flags[:count]),
        )
        return Custom(rules)

    def for_recompute(self) -> Custom:
        if self.program is None or not self.has_effects:
            return self
        muted: Runner = lambda f, values, _: _traced(f, values).for_recompute().replay(values)
        return self._around(len(self.program.inputs), muted, _directly)

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        gated: Runner = lambda f, values, extras: replay_predicated(extras[0], _traced(f, values), values)
        return self._around(len(args), gated, gated)(*args, is_active)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        name, count, _, push, _, refuse = self.rules
        if push is None:
            raise NoDerivativeError(
                f"{name} has a rule for reverse mode only; give it one for forward mode with defjvp"
            )
        found = push([*args, *instantiate_zeros(tangents, args, [True] * count)])
        refuse(not_none(tangents))
        results, slopes = split_list(found, len(found) // 2)
        return results, [slope if is_inexact(slope.dtype) else None for slope in slopes]

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        _, count, _, push, forward, refuse = self.rules
        moving = [on and n < count for n, on in enumerate(wanted)]
        results, residuals, backward = (self(*args), [], None) if forward is None else forward(list(args))
        # The levels below need the rules too. Only a forward-mode one that has no rule goes through `forward` instead.
        if forward and highest_level(args) is not None and (push is not None or not any(map(_has_tangent, args))):
            known: Runner = lambda f, values, extras: extras
            results = self._around(len(args), _directly, _directly, known)(*args, *map(detached, results))

        def pullback(seeds: Sequence[Cotangent | None], _: Sequence[bool]) -> list[Cotangent | None]:
            refuse(wanted)
            if backward is not None:
                cotangents = backward([*args, *residuals, *instantiate_zeros(seeds, results, endlessly(True))])
                return list(expand_list(compress_list(cotangents, moving), moving))

            def jvp(tangents: list[Value | None]) -> Sequence[Value]:
                assert push is not None
                return push([*args, *instantiate_zeros(tangents, args, [True] * count)])[len(results) :]

            dense_seeds = expand_list(instantiate_zeros(seeds, results, not_none(seeds)), not_none(seeds))
            cotangents = instantiate_zeros(transpose_jvp(jvp, args, moving, dense_seeds), args, moving)
            return list(expand_list(cotangents, moving))

        return results, [is_inexact(y.dtype) for y in results], pullback

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        name, count, primal, push, forward, refuse = self.rules
        each = partial(vmap_flat, axis=(axis_name, args[batched.index(True)].shape[0]), wanted=endlessly(True))

        def forward_each(values: list[Value]) -> tuple[list[Value], list[Value], FlatFunction]:
            assert forward is not None
            results, residuals, backward = _flat(forward, lambda f: each(f, values, batched))

            def backward_each(values: list[Value]) -> list[Value]:
                parts = each(backward, values, [*batched, *[True] * (len(values) - len(batched))])
                return [g if is_batch else reduce_sum(g, 0, False) for g, is_batch in zip(parts, batched, strict=False)]

            return results, residuals, backward_each

        pushes = None if push is None else partial(each, push, batched=[*batched, *batched[:count]])
        rules = Rules(
            name,
            count,
            partial(each, primal, batched=batched),
            pushes,
            None if forward is None else forward_each,
            refuse,
        )
        results = Custom(rules)(*args)
        return results, [True] * len(results)


def _flat(
    forward: Forward, call: Callable[[FlatFunction], Sequence[Value]]
) -> tuple[list[Value], list[Value], FlatFunction]:
    """What `forward` gives, if `call` runs it as a function that returns values alone."""
    noted: list[tuple[int, FlatFunction]] = []

    def on_values(values: list[Value]) -> list[Value]:
        results, residuals, backward = forward(values)
        noted.append((len(results), backward))
        return results + residuals

    results, residuals = split_list(call(on_values), noted[0][0])
    return results, residuals, noted[0][1]


def _directly(f: FlatFunction, values: list[Value], extras: list[Value]) -> Sequence[Value]:
    return f(values)


def _traced(f: FlatFunction, values: list[Value]) -> Program:
    return trace_to_program(f, list(map(type_of, values)))


def _has_tangent(x: Value) -> bool:
    while isinstance(x, BatchTracer):
        x = x.batch
    return isinstance(x, JVPTracer)
