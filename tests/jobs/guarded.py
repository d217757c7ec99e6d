"""Run random programs with an inaccessible guard page right before or right after every buffer.

`guarded.py VECTOR_BYTES REGISTERS FIRST_SEED COUNT` prints how many buffers it guarded, unless it crashes.
"""

import ctypes
import math
import mmap
import sys
from functools import partial
from pathlib import Path

import numpy as np

import wengert as wg
from wengert.backends.cpu import eager, executable, toolchain
from wengert.compiler import memory

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.random_programs import random_program

PAGE, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
side = "after"
holes = []  # the offsets of the guard pages in the workspace that was planned last
count = 0


def round_up_to_pages(nbytes):
    return -(-nbytes // PAGE) * PAGE


def offset_in_pages(nbytes):
    """Return the offset at which a buffer touches the guard page on the chosen side."""
    return round_up_to_pages(nbytes) - nbytes if side == "after" else 0


def allocate_guarded(shape, dtype, forbidden=None):
    global count
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.frombuffer(mmap.mmap(-1, round_up_to_pages(nbytes) + 2 * PAGE), np.uint8)
    for offset in [-PAGE, round_up_to_pages(nbytes), *(forbidden or ())]:
        assert not protect(ctypes.c_void_p(block.ctypes.data + PAGE + offset), PAGE, 0)
    count += 1 + len(forbidden or ())
    return np.ndarray(shape, dtype, block, PAGE + (0 if forbidden is not None else offset_in_pages(nbytes)))


def guarded_copy(x):
    if not isinstance(x, np.ndarray | np.generic) or not x.flags.c_contiguous:
        return x
    copy = allocate_guarded(x.shape, x.dtype)
    copy[...] = x
    return copy


def assign_guarded_offsets(plan, usual=memory.assign_offsets):
    """Replace the memory planner: give every temporary its own pages, followed by a guard page."""
    offsets, end, forbidden = {}, 0, []
    for buffer in usual(plan)[0]:
        offsets[buffer] = end + offset_in_pages(buffer.nbytes)
        forbidden.append(end + round_up_to_pages(buffer.nbytes))
        end = forbidden[-1] + PAGE
    holes[:] = forbidden
    return offsets, end


def array_factory(type):
    return partial(allocate_guarded, *type, holes.copy() if type.dtype == np.uint8 else None)


def make_runner(*args, usual=executable.make_runner):
    return lambda inputs: usual(*args)(list(map(guarded_copy, inputs)))


def main(vector_bytes, registers, first, programs):
    global side
    target = toolchain.host_target()._replace(vector_bytes=vector_bytes, vector_registers=registers)
    toolchain.host_target, memory.assign_offsets = lambda: target, assign_guarded_offsets
    executable.array_factory, executable.make_runner, eager.make_runner = array_factory, make_runner, make_runner
    eager.array_factory = lambda type: partial(allocate_guarded, *type)
    address = executable.CPUProgram._constant_argument
    executable.CPUProgram._constant_argument = lambda self, data: address(self, guarded_copy(data))
    for seed in range(first, first + programs):
        side = ("after", "after", "before")[seed % 3]
        f, args = random_program(seed)
        args = [x.astype(wg.float32) for x in args] if seed % 2 else args
        both = lambda *xs, f=f: [f(*xs), wg.grad(lambda *xs: sum(wg.sin(y).sum() for y in f(*xs)), (0, 1, 2))(*xs)]
        for found, expected in zip(*map(wg.tree.leaves, (wg.jit(both)(*args), both(*args))), strict=True):
            scale = max(1, float(abs(expected).max())) if expected.size else 1
            np.testing.assert_allclose(found, expected, atol=scale * (1e-2 if seed % 2 else 1e-9))
    print(count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
