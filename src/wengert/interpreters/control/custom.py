"""The op behind `custom_jvp` and `custom_vjp`: a function together with the user's derivative rules.

A transform that saw only the function's body would lose the rules. So batching a `Custom` op, or making it
conditional with `call_predicated`, creates another `Custom` op, whose function and rules have all been transformed.
`transforms/custom.py` turns the user's functions on trees of tensors into the flat functions that are used here.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.dtypes import is_inexact
from wengert.core.ir.program import Program
from wengert.core.op import MultiOp, NoDerivativeError, highest_level
from wengert.core.sizes.captured import CapturedSizes
from wengert.core.sizes.substitution import SizeMap, map_sizes
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.batching import BatchTracer
from wengert.interpreters.control.flat_transforms import FlatFunction, instantiate_zeros, replay_predicated, vmap_flat
from wengert.interpreters.forward import JVPTracer
from wengert.interpreters.recording import detached, transpose_jvp
from wengert.interpreters.staging import trace_to_program
from wengert.ops.reductions import reduce_sum
from wengert.utils.lists import compress_list, expand_list, not_none, split_list

ForwardResult = tuple[list[Value], list[Value], FlatFunction]  # The results, the residuals and the backward function.
ForwardRule = Callable[[list[Value]], ForwardResult]

# `wrapper(f, values, extras)` replaces the call `f(values)`. `extras` are the arguments that were appended to the op.
Wrapper = Callable[[FlatFunction, list[Value], list[Value]], Sequence[Value]]


class CustomRules(NamedTuple):
    """A function and its derivative rules, as functions on flat lists of values.

    The op's first `arity` arguments are the explicit arguments, for which the rules give derivatives. The remaining
    arguments, such as the tensors that the function closes over, are only read.

    Attributes:
        name: The function's name, for messages.
        arity: The number of explicit arguments.
        primal: Maps all arguments to the results.
        jvp: Maps all arguments and the tangents of the explicit arguments to the results and their tangents.
        vjp_forward: Maps all arguments to the results, the residuals and a backward function. The backward function
            maps all arguments, the residuals and the results' cotangents to the cotangents of the explicit arguments.
        check_closure: Takes a flag for each argument that is being differentiated. It raises if the function has read
            a flagged argument that is not explicit, because the rules give no derivative for that argument.
    """

    name: str
    arity: int
    primal: FlatFunction
    jvp: FlatFunction | None
    vjp_forward: ForwardRule | None
    check_closure: Callable[[Sequence[bool]], None]

    def with_sizes(self, captured: CapturedSizes) -> CustomRules:
        """Return rules in which each closed-over symbolic size has the value that `captured` gives it."""
        forward = self.vjp_forward

        def vjp_forward(values: list[Value]) -> ForwardResult:
            assert forward is not None
            results, residuals, backward = captured.bind(forward)(values)
            return results, residuals, captured.bind(backward)

        return self._replace(
            primal=captured.bind(self.primal),
            jvp=None if self.jvp is None else captured.bind(self.jvp),
            vjp_forward=None if forward is None else vjp_forward,
        )


class Custom(MultiOp):
    """One call of a function that has custom derivative rules.

    Attributes:
        rules: The function and its rules.
        program: The traced function, or None until `infer` has traced it.
    """

    def __init__(self, rules: CustomRules) -> None:
        self.rules = self._unbound_rules = rules
        self.program: Program | None = None
        self._captured_sizes = CapturedSizes.of_running_traces()

    def map_sizes(self, replace: SizeMap) -> Custom:
        old_fields = self.program, self._captured_sizes
        if (new_fields := map_sizes(old_fields, replace)) is old_fields:
            return self
        op = copy.copy(self)
        op.program, op._captured_sizes = new_fields
        op.rules = self._unbound_rules.with_sizes(op._captured_sizes)
        return op

    @property
    def name(self) -> str:
        return self.rules.name

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return list(map(np.asarray, self.decompose(args)))

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        self.program = self.program or trace_to_program(self.rules.primal, args)
        self.can_fail = self.program.can_fail
        self.has_effects = self.program.has_effects
        return [atom.type for atom in self.program.outputs]

    def decompose(self, args: Sequence[Value]) -> list[Value]:
        """Run the function's own ops without the rules, for a caller that will not differentiate the results."""
        return list(self.rules.primal(list(args)) if self.program is None else self.program.replay(args))

    def _with_wrappers(self, num_args: int, *, primal: Wrapper, forward: Wrapper, backward: Wrapper) -> Custom:
        """Return an op that calls this op's functions through wrappers, and that may take extra arguments for them.

        Args:
            num_args: The number of arguments of this op. The new op's arguments after these are the extras.
            primal: The wrapper of the function itself.
            forward: The wrapper of the `jvp` rule and of the `vjp_forward` rule.
            backward: The wrapper of the backward function that `vjp_forward` returns.
        """
        rules = self.rules

        def call(wrapper: Wrapper, f: FlatFunction, num_extras: int, values: list[Value]) -> Sequence[Value]:
            args, extras, rule_inputs = split_list(values, num_args, num_extras)
            return wrapper(f, args + rule_inputs, extras)

        def wrapped_primal(values: list[Value]) -> Sequence[Value]:
            return call(primal, rules.primal, len(values) - num_args, values)

        def wrapped_jvp(values: list[Value]) -> Sequence[Value]:
            assert rules.jvp is not None
            return call(forward, rules.jvp, len(values) - num_args - rules.arity, values)

        def wrapped_vjp_forward(values: list[Value]) -> ForwardResult:
            assert rules.vjp_forward is not None
            num_extras = len(values) - num_args
            results, residuals, backward_rule = _transform_forward_rule(
                rules.vjp_forward, lambda f: call(forward, f, num_extras, values)
            )
            return results, residuals, partial(call, backward, backward_rule, num_extras)

        wrapped_rules = rules._replace(
            primal=wrapped_primal,
            jvp=None if rules.jvp is None else wrapped_jvp,
            vjp_forward=None if rules.vjp_forward is None else wrapped_vjp_forward,
            check_closure=lambda flags: rules.check_closure(flags[:num_args]),
        )
        return Custom(wrapped_rules)

    def for_recompute(self) -> Custom:
        if self.program is None or not self.has_effects:
            return self
        # The backward function is not a recomputation, so it keeps its effects.
        return self._with_wrappers(
            len(self.program.inputs), primal=_call_without_effects, forward=_call_without_effects, backward=_call
        )

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        op = self._with_wrappers(len(args), primal=_call_if_active, forward=_call_if_active, backward=_call_if_active)
        return op(*args, is_active)

    def _run_jvp_rule(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> list[list[Value]]:
        """Return the results and their tangents. The user's rule gets zeros in place of a tangent that is None."""
        assert self.rules.jvp is not None
        outputs = self.rules.jvp([*args, *instantiate_zeros(tangents, args, [True] * self.rules.arity)])
        return split_list(outputs, len(outputs) // 2)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        if self.rules.jvp is None:
            raise NoDerivativeError(
                f"{self.name} has a rule for reverse mode only; give it one for forward mode with defjvp"
            )
        results, result_tangents = self._run_jvp_rule(args, tangents)
        self.rules.check_closure(not_none(tangents))  # Only running the rule reveals which arguments it reads.
        return results, [tangent if is_inexact(tangent.dtype) else None for tangent in result_tangents]

    def check_differentiable(self, needed: Iterable[bool]) -> None:
        self.rules.check_closure(list(needed))

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        """Use the `vjp_forward` rule if there is one, and otherwise transpose the `jvp` rule."""
        rules = self.rules
        nonzero = [is_wanted and position < rules.arity for position, is_wanted in enumerate(wanted)]
        residuals: list[Value] = []
        backward_rule = None
        if rules.vjp_forward is None:
            results = self(*args)
        else:
            results, residuals, backward_rule = rules.vjp_forward(list(args))
            results = self._attach_rules(args, results)

        def pullback(cotangents: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
            if backward_rule is None:
                arg_cotangents = self._transpose_jvp_rule(args, results, nonzero, cotangents)
            else:
                dense_cotangents = instantiate_zeros(cotangents, results, repeat(True))
                arg_cotangents = compress_list(backward_rule([*args, *residuals, *dense_cotangents]), nonzero)
            return list(expand_list(arg_cotangents, nonzero))

        return results, [is_inexact(y.dtype) for y in results], pullback

    def _attach_rules(self, args: Sequence[Value], results: list[Value]) -> list[Value]:
        """Make enclosing transforms differentiate `results`, which `vjp_forward` computed, with the custom rules too.

        The results pass through an op that has the same rules, and whose function only returns them. An enclosing `jvp`
        cannot use that op if there is no `jvp` rule, so it differentiates the ops of `vjp_forward` instead.
        """
        if highest_level(args) is None or (self.rules.jvp is None and any(map(_has_tangent, args))):
            return results
        op = self._with_wrappers(len(args), primal=_return_extras, forward=_call, backward=_call)
        return op(*args, *map(detached, results))

    def _transpose_jvp_rule(
        self, args: Sequence[Value], results: list[Value], nonzero: list[bool], cotangents: Sequence[Cotangent | None]
    ) -> list[Value]:
        """Return a dense cotangent for each argument that `nonzero` flags, given the cotangents of `results`."""
        is_given = not_none(cotangents)
        dense_cotangents = expand_list(instantiate_zeros(cotangents, results, is_given), is_given)
        arg_cotangents = transpose_jvp(
            lambda tangents: self._run_jvp_rule(args, tangents)[1], args, nonzero, dense_cotangents
        )
        return instantiate_zeros(arg_cotangents, args, nonzero)

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        """Apply an op whose function and rules are all mapped over the batch. Every result and residual is batched."""
        rules = self.rules
        size = args[batched.index(True)].shape[0]
        vmap = partial(vmap_flat, axis=(axis_name, size), out_batched=repeat(True))

        def batched_vjp_forward(values: list[Value]) -> ForwardResult:
            assert rules.vjp_forward is not None
            results, residuals, backward_rule = _transform_forward_rule(
                rules.vjp_forward, lambda f: vmap(f, values, batched)
            )

            def batched_backward(values: list[Value]) -> list[Value]:
                cotangents = vmap(backward_rule, values, [*batched, *[True] * (len(values) - len(batched))])
                # All batch elements share an unbatched argument, so its cotangent is the sum over the batch.
                pairs = zip(cotangents, batched, strict=False)
                return [g if is_batched else reduce_sum(g, 0, False) for g, is_batched in pairs]

            return results, residuals, batched_backward

        jvp_in_batched = [*batched, *batched[: rules.arity]]  # A tangent is batched if its argument is.
        batched_rules = rules._replace(
            primal=partial(vmap, rules.primal, batched=batched),
            jvp=None if rules.jvp is None else partial(vmap, rules.jvp, batched=jvp_in_batched),
            vjp_forward=None if rules.vjp_forward is None else batched_vjp_forward,
        )
        results = Custom(batched_rules)(*args)
        return results, [True] * len(results)


def _transform_forward_rule(rule: ForwardRule, run: Callable[[FlatFunction], Sequence[Value]]) -> ForwardResult:
    """Run a `vjp_forward` rule under a transform that accepts only flat functions.

    `run` gets a flat function that returns the results followed by the residuals, and must call it. The backward
    function is not a value, so it bypasses `run` and is returned untransformed.
    """
    side_outputs: list[tuple[int, FlatFunction]] = []

    def flat_rule(values: list[Value]) -> list[Value]:
        results, residuals, backward_rule = rule(values)
        side_outputs.append((len(results), backward_rule))
        return results + residuals

    outputs = run(flat_rule)
    num_results, backward_rule = side_outputs[0]
    results, residuals = split_list(outputs, num_results)
    return results, residuals, backward_rule


# These are the `Wrapper`s.


def _call(f: FlatFunction, values: list[Value], extras: list[Value]) -> Sequence[Value]:
    return f(values)


def _call_without_effects(f: FlatFunction, values: list[Value], extras: list[Value]) -> Sequence[Value]:
    return _trace(f, values).for_recompute().replay(values)


def _call_if_active(f: FlatFunction, values: list[Value], extras: list[Value]) -> Sequence[Value]:
    is_active = extras[0]
    return replay_predicated(is_active, _trace(f, values), values)


def _return_extras(f: FlatFunction, values: list[Value], extras: list[Value]) -> Sequence[Value]:
    return extras


def _trace(f: FlatFunction, values: list[Value]) -> Program:
    return trace_to_program(f, list(map(type_of, values)))


def _has_tangent(x: Value) -> bool:
    """Return whether the highest level of `x`, apart from batching, is forward mode."""
    while isinstance(x, BatchTracer):
        x = x.batch
    return isinstance(x, JVPTracer)
