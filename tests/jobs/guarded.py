"""Run random programs with an inaccessible guard page right before or right after every buffer.

`guarded.py KIND VECTOR_BYTES REGISTERS FIRST_SEED COUNT` runs programs whose sizes are `static` or `dynamic`, or Python
`loops` under `autograph`. Unless a result is wrong or a kernel crashes, it prints JSON: the number of guarded buffers;
for dynamic programs, how many calls reused their code, and a digest of the results that must not depend on
WENGERT_THREADS; and for loops, how many programs had no loop unrolled.
"""

import ctypes
import faulthandler
import hashlib
import json
import math
import mmap
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import wengert as wg
from wengert.backends.cpu import eager, executable, region_function, tapes, toolchain
from wengert.compiler import memory
from wengert.compiler.capacities import Capacities
from wengert.core.sizes.substitution import evaluate_sizes

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.dynamic_programs import check_dynamic_program
from tests.support.random_loops import check_loop_program
from tests.support.random_programs import random_program

PAGE, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
# With "neither", temporaries share their memory as usual and updates happen in place, which guard pages rule out.
SIDES = ("after", "before", "after", "neither")
side = "after"
holes = {}  # By the id of a plan, the offsets of the guard pages in its workspace.
counts, digest = Counter(), hashlib.sha256()


def round_up_to_pages(nbytes):
    return (nbytes + PAGE - 1) // PAGE * PAGE


def offset_in_pages(nbytes):
    """Return the offset at which a buffer touches the guard page on the chosen side."""
    return round_up_to_pages(nbytes) - nbytes if side == "after" else 0


def allocate_guarded(shape, dtype, forbidden=None):
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.frombuffer(mmap.mmap(-1, round_up_to_pages(nbytes) + 2 * PAGE), np.uint8)
    block[:] = 0xFF  # A kernel that reads an element that was never written gets NaN.
    for offset in [-PAGE, round_up_to_pages(nbytes), *(forbidden or ())]:
        assert not protect(ctypes.c_void_p(block.ctypes.data + PAGE + offset), PAGE, 0)
    counts["buffers"] += 1 + len(forbidden or ())
    return np.ndarray(shape, dtype, block, PAGE + (0 if forbidden is not None else offset_in_pages(nbytes)))


def guarded_copy(x):
    if not isinstance(x, np.ndarray | np.generic) or not x.flags.c_contiguous or side == "neither":
        return x
    copy = allocate_guarded(x.shape, x.dtype)
    copy[...] = x
    return copy


def assign_guarded_offsets(plan, usual=memory.assign_offsets):
    """Replace the memory planner: give every temporary its own pages, followed by a guard page."""
    holes[id(plan)] = forbidden = []
    if side == "neither":
        return usual(plan)
    offsets, end, capacities = {}, 0, Capacities(plan.steps)
    for buffer in usual(plan)[0]:
        nbytes = capacities.of(buffer.nbytes)
        offsets[buffer] = end + offset_in_pages(nbytes)
        forbidden.append(end + round_up_to_pages(nbytes))
        end = forbidden[-1] + PAGE
    return offsets, end


def bind_sizes(program, sizes, usual=executable.CPUProgram.__call__):
    """Return an executable whose workspace has a guard page after each temporary."""
    bound = usual(program, sizes)
    factories, workspace = bound._factories, len(program.plan.outputs)
    if len(program._allocated_type_numbers) > workspace:
        factories[workspace] = partial(factories[workspace], evaluate_sizes(holes[id(program.plan)], sizes))
    return executable.CPUExecutable(program, bound._command_table, factories, bound._keep_alive)


def make_runner(*args, usual=executable.make_runner):
    return lambda inputs: usual(*args)(list(map(guarded_copy, inputs)))


def check_static(seed):
    f, args = random_program(seed)
    is_single = seed // len(SIDES) % 2
    args = [x.astype(wg.float32) for x in args] if is_single else args
    both = lambda *xs: [f(*xs), wg.grad(lambda *xs: sum(wg.sin(y).sum() for y in f(*xs)), (0, 1, 2))(*xs)]
    for found, expected in zip(*map(wg.tree.leaves, (wg.jit(both)(*args), both(*args))), strict=True):
        scale = max(1, float(abs(expected).max())) if expected.size else 1
        np.testing.assert_allclose(found, expected, atol=scale * (1e-2 if is_single else 1e-9))


def check_dynamic(seed):
    program_counts, program_digest = check_dynamic_program(seed)
    counts.update(program_counts)
    digest.update(program_digest)


def check_loops(seed, usual_stack_size=region_function._MAX_STACK_BUFFER_SIZE):
    # Buffers on the stack have no guard pages, so half the programs keep only their scalars there.
    region_function._MAX_STACK_BUFFER_SIZE = usual_stack_size if seed // len(SIDES) % 2 else 1
    counts.update(programs=1, staged=check_loop_program(seed))


def main(kind, vector_bytes, registers, first, programs):
    global side
    target = toolchain.host_target()._replace(vector_bytes=vector_bytes, vector_registers=registers)
    toolchain.host_target, memory.assign_offsets = lambda: target, assign_guarded_offsets
    executable.CPUProgram.__call__ = bind_sizes
    tapes.INITIAL_CAPACITY = 0  # Each tape then moves to a block of its own, which has guard pages.
    tapes.array_factory = lambda type: partial(allocate_guarded, *type)
    for module in (executable, eager):
        module.array_factory, module.make_runner = lambda type: partial(allocate_guarded, *type), make_runner
    address = executable.CPUProgram._constant_argument
    executable.CPUProgram._constant_argument = lambda self, data: address(self, guarded_copy(data))
    faulthandler.enable()
    for seed in range(first, first + programs):
        print("seed", seed, end="\r", file=sys.stderr, flush=True)  # After a crash, the last line names the program.
        side = SIDES[seed % len(SIDES)]
        {"static": check_static, "dynamic": check_dynamic, "loops": check_loops}[kind](seed)
    print(json.dumps({**counts, "digest": digest.hexdigest()}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
