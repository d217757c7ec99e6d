"""Access to the kernels and buffers that the compiler plans for a function."""

import wengert as wg
from wengert.backends.cpu.executable import plan_for


def compile_plan(f, *args):
    """Trace `f` on `args`, and return the CPU backend's plan for the program."""
    return plan_for(wg.make_program(f)(*args))
