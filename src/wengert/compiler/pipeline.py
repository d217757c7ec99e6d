"""The passes, in their order."""

from wengert.compiler.fuse import fuse
from wengert.compiler.kernels import Plan
from wengert.compiler.legalize import legalize
from wengert.compiler.lower import lower
from wengert.compiler.narrow import narrow
from wengert.compiler.simplify import Rewrite, simplify
from wengert.core.ir.program import Program


def plan_for(program: Program, rewrite: Rewrite) -> Plan:
    """`rewrite` is the backend's own."""
    return fuse(legalize(lower(simplify(narrow(simplify(program)), rewrite))))
