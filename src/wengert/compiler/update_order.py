"""Rearranges the reads and the writes of windows (slices of arrays), so that lowering needs fewer temporary arrays."""

from wengert.compiler.window_ops import read_for
from wengert.core.ir.program import Atom, Equation, Program, Var, variables_in
from wengert.ops.broadcasting import Broadcast
from wengert.ops.dynamic_slicing import DynamicUpdate
from wengert.ops.pointwise import Elementwise
from wengert.ops.slicing import Update


def order_updates(program: Program) -> Program:
    """Return a program with the same results, in which fewer updates force a copy of a window."""
    if not any(isinstance(op, Update | DynamicUpdate) for op, _, _ in program.equations):
        return program
    return _delay_fills(_read_parts_back(program))


def _read_parts_back(program: Program) -> Program:
    """After `y = exp(z); x[window] = y`, make the later users of `y` read `x[window]` instead.

    `y` is then computed straight into that window, instead of into a buffer from which it is copied.
    """
    outputs = set(program.outputs)
    unused: set[Atom] = set()  # The results of elementwise ops that nothing has read yet.
    windows: dict[Atom, Atom] = {}
    equations = []
    for op, args, results in program.equations:
        args = tuple([windows.get(x, x) for x in args])
        equations.append(Equation(op, args, results))
        if isinstance(op, Update | DynamicUpdate) and args[1] in unused:
            windows[args[1]] = window = Var(args[1].type)
            equations.append(Equation(read_for(op), (*results, *args[2:]), (window,)))
        unused.difference_update(args)
        if isinstance(op, Elementwise) and results[0].type.shape and results[0] not in outputs:
            unused.update(results)
    return Program(program.inputs, tuple(equations), program.outputs).pruned()


def _delay_fills(program: Program) -> Program:
    """Delay each update that fills a window with a constant until its result is needed.

    A backward pass reads a window, clears it, and then uses the old elements. That order would force a copy.
    """
    constants: set[Atom] = set()
    delayed: dict[Atom, Equation] = {}
    equations = []
    for equation in program.equations:
        op, args, results = equation
        equations += [delayed.pop(x) for x in args if x in delayed]
        if isinstance(op, Broadcast) and not variables_in(args):
            constants.update(results)
        if isinstance(op, Update | DynamicUpdate) and args[1] in constants:
            delayed[results[0]] = equation
        else:
            equations.append(equation)
    return Program(program.inputs, (*equations, *delayed.values()), program.outputs)
