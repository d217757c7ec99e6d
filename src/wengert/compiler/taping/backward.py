"""Traces the backward nest, which runs the derivative rules of each block from its last equation to its first.

A cotangent that crosses the boundary of a loop or a branch is always a *group* of two arrays: a value and a mask (see
`control/masks.py`). The compiler later removes the masks that nothing reads. `blocks.py` defines *block* and *chain*.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from wengert.compiler.taping.forward import apply_equation, read_atom
from wengert.compiler.taping.planning import BlockPlan, Method, atoms_read_by_rules, operands_of
from wengert.compiler.window_ops import READS, add_at, read_for, write_for
from wengert.core.cotangent_types import Cotangent, DeferredCotangent, MaskedCotangent
from wengert.core.dtypes import int64
from wengert.core.ir.program import Atom, Equation, Literal, Var, apply_op
from wengert.core.op import MultiOp, Op
from wengert.core.values import Tracer, Value
from wengert.interpreters.control.branch import Branch, branch
from wengert.interpreters.control.loop import ZERO, Loop, run_loop
from wengert.interpreters.control.masks import flatten_groups, to_group
from wengert.interpreters.graph import UNSAVED
from wengert.interpreters.recording import vjp_flat
from wengert.interpreters.reverse import apply_vjp_rule
from wengert.ops.cotangents import accumulate, mask_of, resolve, to_dense
from wengert.ops.elementwise import divide, multiply
from wengert.ops.gathering import BoundsCheck
from wengert.ops.pointwise import cast, scalar_value, unbroadcast_masked
from wengert.ops.size_values import BoundedSize
from wengert.ops.tape import Pop
from wengert.utils.lists import compress_list, split_list


class BackwardBlock:
    """The backward pass of one block.

    Args:
        values: The values of the forward pass that come from outside: the inputs that the enclosing block supplies, the
            loop counters, and the last version of each restored chain. For the outermost block, these are all values.

    Attributes:
        cotangents: The sum of the contributions so far to the cotangent of each variable.
    """

    def __init__(self, plan: BlockPlan, values: Mapping[Var, Value]) -> None:
        self.plan = plan
        self.block = plan.block
        self.values = dict(values)
        self.cotangents: dict[Atom, Cotangent] = {}

    def add(self, atom: Atom, g: Cotangent | None) -> None:
        if g is not None and atom in self.block.active:
            self.cotangents[atom] = accumulate(self.cotangents[atom], g) if atom in self.cotangents else g

    def take_groups(self, atoms: Iterable[Atom]) -> list[Value]:
        """Remove the cotangents of `atoms`, and return the value and the mask of each."""
        return flatten_groups(to_group(self.cotangents.pop(atom, None), atom.type, True) for atom in atoms)

    def set_groups(self, atoms: Iterable[Atom], arrays: Sequence[Value]) -> None:
        self.cotangents.update(zip(atoms, map(MaskedCotangent, arrays[::2], arrays[1::2]), strict=True))

    def add_groups(self, atoms: Iterable[Atom], arrays: Sequence[Value]) -> None:
        for atom, value, mask in zip(atoms, arrays[::2], arrays[1::2], strict=True):
            self.add(atom, MaskedCotangent(value, mask))

    def run(self) -> None:
        """Turn the outputs' cotangents into the inputs' cotangents, and undo the writes to restored chains."""
        if self.plan.parent is not None:
            self._pop_values()
        self._sweep(len(self.block.program.equations))

    def _sweep(self, stop: int) -> None:
        """Handle the equations before position `stop`, from the last to the first."""
        for position, equation in reversed(list(enumerate(self.block.program.equations[:stop]))):
            op = equation.op
            if position in self.plan.reversed_positions:
                (self._reverse_loop if isinstance(op, Loop) else self._reverse_branch)(position, equation)
            elif any(var in self.cotangents for var in equation.results):
                self._differentiate(equation)
            if position in self.plan.overwritten:
                array, _, *indices = equation.args
                old_part = self.values[self.plan.overwritten[position]]
                undo = write_for(read_for(op))
                self._restore(array, undo(self.values[equation.results[0]], old_part, *map(self._value, indices)))
            if isinstance(op, Branch) and (masks := self._masks_that_allow_skipping(position)):
                self._sweep_if(reduce(operator.or_, masks), position)
                return

    def _masks_that_allow_skipping(self, stop: int) -> list[Value]:
        """Return scalar masks such that the equations before `stop` contribute nothing unless some mask is true.

        All masks are false if the branch at `stop` used no result of those equations, as when a step ends early with
        `continue`. The list is empty if the equations cannot be skipped.
        """
        plan = self.plan
        pending = [g for var, g in self.cotangents.items() if var in self.block.positions]
        masks = [g.mask for g in pending if isinstance(g, MaskedCotangent) and not g.mask.shape]
        inner_plans = [child for position, children in plan.children.items() if position < stop for child in children]
        has_tape_work = any(position < stop for position in plan.overwritten) or any(
            x.uses_tapes() for x in inner_plans
        )
        is_traced = all(isinstance(mask, Tracer) for mask in masks)
        return masks if len(masks) == len(pending) and is_traced and not has_tape_work else []

    def _sweep_if(self, is_needed: Value, stop: int) -> None:
        """Like `_sweep`, in a branch that runs only if `is_needed` is true."""
        known, pending = list(self.values), list(self.cotangents)
        inputs = [var for var in self.block.program.inputs if var in self.block.active or var in self.cotangents]

        def run_branch(sweep_stop: int, values: list[Value]) -> list[Value]:
            known_values, groups = split_list(values, len(known))
            inner = BackwardBlock(self.plan, dict(zip(known, known_values, strict=True)))
            inner.set_groups(pending, groups)
            inner._sweep(sweep_stop)
            return inner.take_groups(inputs)

        operands = [*self.values.values(), *self.take_groups(pending)]
        branches = [partial(run_branch, 0), partial(run_branch, stop)]
        self.set_groups(inputs, branch(branches, cast(is_needed, int64), operands))

    # The values of the forward pass

    def _pop_values(self) -> None:
        """Pop the values that the block pushed. Bind each bounded size before popping the arrays that depend on it."""
        plan, program = self.plan, self.block.program
        if scalars := plan.pushed_scalars:
            self.values.update(zip(scalars, Pop(plan.scalar_tape, tuple(var.type for var in scalars))(), strict=True))

        def pop_arrays(variables: Iterable[Var | None]) -> None:
            for var in variables:
                if var is not None and var in plan.array_tapes:
                    self.values.setdefault(var, *Pop(plan.array_tapes[var], (var.type,))())

        pop_arrays(program.inputs)
        for position, (op, args, results) in enumerate(program.equations):
            if isinstance(op, BoundedSize):
                op(self._value(args[0]))
            pop_arrays([plan.overwritten.get(position), *results])

    def _restore(self, version: Atom, value: Value) -> None:
        assert isinstance(version, Var)
        self.values[version] = value

    def _value(self, atom: Atom) -> Value:
        """Return the value of `atom` in the forward pass, recomputing it if it is not known yet."""
        pending = [atom]
        while pending:
            var = pending[-1]
            if isinstance(var, Literal) or var in self.values:
                pending.pop()
                continue
            assert self.plan.chosen[var].method is Method.RECOMPUTE
            equation = self.block.program.equations[self.block.positions[var]]
            operands = operands_of(equation)
            if missing := [x for x in operands if isinstance(x, Var) and x not in self.values]:
                pending += missing
            elif isinstance(equation.op, BoundsCheck | BoundedSize):  # The forward pass has done the checking.
                self.values[var] = read_atom(self.values, operands[0])
            else:
                args = [read_atom(self.values, x) if operands else ZERO for x in equation.args]
                (self.values[var],) = apply_equation(equation, args)
        return read_atom(self.values, atom)

    # Single ops

    def _differentiate(self, equation: Equation) -> None:
        if isinstance(equation.op, Op):
            self._apply_rules(equation.op, equation)
        else:
            self._differentiate_whole(equation.op, equation)

    def _apply_rules(self, op: Op, equation: Equation) -> None:
        args, (result,) = equation.args, equation.results
        g = resolve(self.cotangents.pop(result), op.uses_mask)
        needed = atoms_read_by_rules(equation, self.block.active)
        saved = [self._value(atom) if atom in needed else UNSAVED for atom in (*args, result)]
        total = self.cotangents.get(args[0])
        if isinstance(op, READS) and total is not None and not isinstance(total, DeferredCotangent):
            value = add_at(op, to_dense(total), to_dense(g), saved[1:-1])
            if isinstance(total, MaskedCotangent):
                self.cotangents[args[0]] = MaskedCotangent(value, add_at(op, mask_of(total), mask_of(g), saved[1:-1]))
            else:
                self.cotangents[args[0]] = value
        elif isinstance(g, MaskedCotangent) and _scales_by_finite_constant(equation):
            # The zeros outside the mask stay zero, so the rule need not read the mask, which may then be dead code.
            (index,) = [n for n, arg in enumerate(args) if isinstance(arg, Var)]
            value = to_dense(op.vjp(index, g.value, saved, result.type.shape))
            self.add(args[index], unbroadcast_masked(MaskedCotangent(value, g.mask), args[index].type.shape))
        else:
            # Go in reverse, so that for `x[i] = v` the rule for `v` reads `g[i]` before the rule for `x` clears it.
            for index, arg in reversed(list(enumerate(args))):
                if arg in self.block.active and op.vjp_reads(index) is not None:
                    self.add(arg, apply_vjp_rule(op, index, g, saved, arg.type, result.type))

    def _differentiate_whole(self, op: MultiOp, equation: Equation) -> None:
        """Run an op with several results again, and apply its own pullback."""
        wanted = [arg in self.block.active for arg in equation.args]
        seeds = [self.cotangents.pop(var, None) for var in equation.results]
        args = list(map(self._value, equation.args))
        found = vjp_flat(partial(apply_op, op.for_recompute()), args, wanted, seeds, [True] * sum(wanted))
        for arg, g in zip(compress_list(equation.args, wanted), found, strict=True):
            self.add(arg, g)

    # Loops and branches

    def _reverse_loop(self, position: int, equation: Equation) -> None:
        """Run a loop over the steps in reverse. It carries the restored arrays, and all cotangents of the inputs."""
        op, args, results = equation
        assert isinstance(op, Loop)
        (body,) = self.plan.children[position]
        block, chains, passed = body.block, body.restored_chains, body.inputs_from_parent()
        inputs, outputs = block.program.inputs, block.program.outputs
        nonzero = compress_list(range(len(inputs)), block.nonzero_inputs)
        carry = [n for n in nonzero if n < op.num_carry]
        consts = [n for n in nonzero if n >= op.num_carry and inputs[n] in block.active]

        def step(values: list[Value]) -> list[Value]:
            (_, steps_left), arrays, carry_groups, const_groups, passed_values = split_list(
                values, 2, len(chains), 2 * len(carry), 2 * len(consts)
            )
            number = steps_left - 1
            known = {inputs[n]: x for n, x in zip(passed, passed_values, strict=True)}
            for n in block.induction_variables.keys() & passed:
                increment, sign = block.induction_variables[n]
                distance = cast(number, increment.type.dtype) * read_atom(known, increment)
                known[inputs[n]] = known[inputs[n]] + distance if sign > 0 else known[inputs[n]] - distance
            known.update(zip([chain.versions[-1] for chain in chains], arrays, strict=True))
            inner = BackwardBlock(body, known)
            inner.add_groups([inputs[n] for n in consts], const_groups)
            inner.add_groups([outputs[n] for n in carry], carry_groups)
            inner.run()
            restored = [inner.values[chain.versions[0]] for chain in chains]
            return [number > 0, number, *restored, *inner.take_groups(inputs[n] for n in carry + consts)]

        trip_count = op.trip_count
        count = self.values[self.plan.trip_counts[position]] if trip_count is None else scalar_value(trip_count, int64)
        arrays = [self._value(results[chain.output]) for chain in chains]
        groups = self.take_groups([*[results[n] for n in carry], *[args[n] for n in consts]])
        initial = [count > 0, count, *arrays, *groups, *[self._value(args[n]) for n in passed]]
        _, restored, groups = split_list(run_loop(step, initial, trip_count), 2, len(chains))
        self.add_groups([args[n] for n in carry + consts], groups)
        for chain, array in zip(chains, restored, strict=True):
            if isinstance(first_version := args[chain.input], Var):
                self.values.setdefault(first_version, array)

    def _reverse_branch(self, position: int, equation: Equation) -> None:
        """Run the backward pass of the branch that was taken. Each branch adds to the operands' cotangents in place."""
        index, *operands = equation.args
        results, plans = equation.results, self.plan.children[position]
        passed = sorted({n for plan in plans for n in plan.inputs_from_parent()})
        restored = sorted({chain.output for plan in plans for chain in plan.restored_chains})
        # The arrays that every branch restores go back to the enclosing block, by their position among the operands.
        restored_operands = [
            chains[0].input for output in restored if (chains := self.block.inner_chains(position, results[output]))
        ]
        seeded = [n for n, var in enumerate(results) if var in self.cotangents]
        wanted = [n for n in range(len(operands)) if any(p.block.program.inputs[n] in p.block.active for p in plans)]
        with_running_total = [n for n in wanted if operands[n] in self.cotangents and operands[n] not in operands[:n]]

        def run_branch(plan: BlockPlan, values: list[Value]) -> list[Value]:
            inputs, outputs = plan.block.program.inputs, plan.block.program.outputs
            passed_values, arrays, seeds, totals = split_list(values, len(passed), len(restored), 2 * len(seeded))
            known = {inputs[n]: x for n, x in zip(passed, passed_values, strict=True)}
            known |= {chain.versions[-1]: arrays[restored.index(chain.output)] for chain in plan.restored_chains}
            inner = BackwardBlock(plan, known)
            inner.set_groups([inputs[n] for n in with_running_total], totals)
            inner.add_groups([outputs[n] for n in seeded], seeds)
            inner.run()
            first_versions = [inner.values[inputs[n]] for n in restored_operands]
            return [*first_versions, *inner.take_groups(inputs[n] for n in wanted)]

        values = [self._value(atom) for atom in (*[operands[n] for n in passed], *[results[n] for n in restored])]
        values += self.take_groups([*[results[n] for n in seeded], *[operands[n] for n in with_running_total]])
        branch_results = branch([partial(run_branch, plan) for plan in plans], self._value(index), values)
        arrays, groups = split_list(branch_results, len(restored_operands))
        self.add_groups([operands[n] for n in wanted], groups)
        for n, array in zip(restored_operands, arrays, strict=True):
            if isinstance(first_version := operands[n], Var):
                self.values.setdefault(first_version, array)


def _scales_by_finite_constant(equation: Equation) -> bool:
    op, args, (result,) = equation
    if op not in (multiply, divide) or result.type.dtype.kind != "f":
        return False
    constants = [arg.value for arg in (args if op is multiply else args[1:]) if isinstance(arg, Literal)]
    return len(constants) == 1 and bool(np.all(np.isfinite(constants[0]) & (constants[0] != 0)))
