"""The compiler's passes, in their order. With `WENGERT_VERIFY=1`, the result of each pass is verified."""

from wengert.compiler.control_flow import simplify_control_flow
from wengert.compiler.fuse import fuse
from wengert.compiler.kernels import Plan
from wengert.compiler.legalize import legalize
from wengert.compiler.lower import lower
from wengert.compiler.merge_windows import merge_windows
from wengert.compiler.narrow import narrow
from wengert.compiler.simplify import Rewrite, simplify
from wengert.compiler.small_linalg import inline_small_linalg
from wengert.compiler.taping.expansion import Linearizer, expand_loop_vjps, linearize_by_steps
from wengert.compiler.verifier import check_plan
from wengert.core.ir.program import Program
from wengert.core.ir.verifier import check_pass


def plan_for(
    program: Program, rewrite: Rewrite, linearize: Linearizer = linearize_by_steps, *, has_float64: bool = False
) -> Plan:
    """Compile `program` to a plan.

    Args:
        program: The program.
        rewrite: Replaces the ops that the backend computes better in another way.
        linearize: Gives the forward and backward passes of the loops that are differentiated in reverse mode.
        has_float64: Whether kernels can compute in float64, which the kernels for small linear algebra do.
    """
    check_pass("the transforms that precede the compiler", program)
    program = check_pass("expand_loop_vjps", expand_loop_vjps(program, linearize), program)
    program = check_pass("simplify", simplify(program), program)
    program = simplify_control_flow(program)
    program = check_pass("narrow", narrow(program), program)
    program = check_pass("merge_windows", merge_windows(program), program)
    program = check_pass("the backend's rewrites", simplify(program, rewrite), program)
    plan = check_plan("lower", lower(program))
    if has_float64:
        plan = check_plan("inline_small_linalg", inline_small_linalg(plan))
    plan = check_plan("legalize", legalize(plan), is_legalized=True)
    return check_plan("fuse", fuse(plan), is_legalized=True)
