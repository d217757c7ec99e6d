"""Passes that simplify loops and branches through all levels of nesting.

They take a program from `simplify`, in which each body has variables of its own. An analysis can therefore keep one
table for the whole program, and sweep over all levels until that table is stable. Iterating each loop to its own fixed
point instead would take time exponential in the depth.
"""

from wengert.compiler.control_flow.constants import propagate_constants
from wengert.compiler.control_flow.dead_values import remove_dead_values
from wengert.compiler.control_flow.hoisting import hoist_invariants
from wengert.core.ir.program import Program
from wengert.core.ir.verifier import check_pass
from wengert.interpreters.control.control_flow_op import ControlFlowOp


def simplify_control_flow(program: Program) -> Program:
    """Return the program with its constants propagated, its invariants hoisted, and its dead values removed."""
    if any(isinstance(op, ControlFlowOp) for op, _, _ in program.equations):
        # Dead values would affect what is hoisted, and hoisting leaves some inputs unused. So they are removed twice.
        for transform in (propagate_constants, remove_dead_values, hoist_invariants, remove_dead_values):
            program = check_pass(transform.__name__, transform(program), program)
    return program
