"""Moves the computations that are the same in every step of a loop in front of that loop."""

from wengert.core.ir.program import EQUATION_DATAFLOW, Atom, Equation, Program, Var
from wengert.core.op import Op
from wengert.core.sizes.numbers import estimate
from wengert.core.sizes.substitution import symbols_of
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.loop import Loop
from wengert.ops.broadcasting import Broadcast
from wengert.ops.convolution import Windows
from wengert.ops.dynamic_slicing import DynamicSlice, ShiftedWindowOp
from wengert.ops.gathering import Gather, Scatter
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import Elementwise
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.size_values import SizeValue
from wengert.ops.slicing import Slice

_FREE_OPS = Broadcast | Reshape | Transpose | Slice | Windows | Iota | SizeValue  # These only compute addresses.


def hoist_invariants(program: Program) -> Program:
    """Hoist from the innermost loops first, so that an equation can leave several loops. It never leaves a branch."""
    equations: list[Equation] = []
    for op, args, results in program.equations:
        if isinstance(op, Loop):
            body = hoist_invariants(op.body)
            outer: dict[Atom, Atom] = dict(zip(body.inputs[op.num_carry :], args[op.num_carry :], strict=True))
            invariant = _invariant_equations(body, set(outer))
            hoisted = _worth_hoisting(body, invariant)
            for equation in EQUATION_DATAFLOW.liveness(list(invariant.values()), hoisted).steps:
                outer[equation.results[0]] = var = Var(equation.results[0].type)
                var.location = equation.location
                equations.append(Equation(equation.op, tuple(outer.get(x, x) for x in equation.args), (var,)))
            op = Loop(Program((*body.inputs, *hoisted), body.equations, body.outputs).pruned(), op.trip_count)
            args = (*args, *[outer[var] for var in hoisted])
        elif isinstance(op, Branch):
            op = op.with_programs(hoist_invariants)
        equations.append(Equation(op, args, results))
    return Program(program.inputs, tuple(equations), program.outputs)


def _invariant_equations(body: Program, consts: set[Atom]) -> dict[Var, Equation]:
    """Return, by result, the equations that depend only on `consts` and are safe even if the loop runs zero times.

    An index or a bounded size may be valid only because of the loop's condition, or of a check in its body.
    """
    invariant: dict[Var, Equation] = {}
    for equation in body.equations:
        op, args, results = equation
        if not isinstance(op, Op) or op.can_fail or isinstance(op, ShiftedWindowOp | Gather | Scatter):
            continue
        if all(x in consts or x in invariant for x in equation.reads()):
            symbols = symbols_of((op, [atom.type for atom in (*args, *results)]))
            if not any(symbol.is_bounded for symbol in symbols):
                invariant[results[0]] = equation
    return invariant


def _worth_hoisting(body: Program, invariant: dict[Var, Equation]) -> list[Var]:
    """Return the invariant variables that the body should get as inputs.

    Lowering inlines an elementwise op into its users. Such an op stays in the loop if its result is larger than its
    operands' data, as in an outer product, or if each iteration reads only a slice of the result.
    """
    distinct_sizes: dict[Atom, int] = {}
    costly: set[Var] = set()
    for var, (op, args, _) in invariant.items():
        size = estimate(var.type.size)
        sources = [] if isinstance(op, Iota) else args
        data_size = max([distinct_sizes.get(x, estimate(x.type.size)) for x in sources], default=0)
        if isinstance(op, _FREE_OPS) or (isinstance(op, Elementwise) and data_size < size):
            distinct_sizes[var] = min(data_size, size)
        else:
            costly.add(var)

    hoisted: list[Var] = []
    read_whole = set(body.outputs)
    for op, args, results in reversed(body.equations):
        is_inlined = isinstance(op, Elementwise | _FREE_OPS) and results[0] in invariant
        if is_inlined and results[0] not in read_whole:
            continue
        if costly.intersection(results):
            hoisted += results
        else:
            read_whole.update(args[1:] if isinstance(op, DynamicSlice) else args)
    return hoisted[::-1]
