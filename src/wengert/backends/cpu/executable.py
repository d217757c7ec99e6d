"""A program, compiled: the table of its steps, and the call that runs it."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from wengert.backends.cpu import gemm, host, machine, processors, render, rewrites, schedule, threads
from wengert.backends.cpu.allocator import allocator, maker
from wengert.backends.cpu.machine import Library, Target
from wengert.backends.cpu.runtime import Argument, Row, runner, runtime, table
from wengert.backends.cpu.sorting import sort_rows
from wengert.compiler import memory, pipeline
from wengert.compiler.kernels import (
    BoundsCheckStep,
    Buffer,
    HostCall,
    Kernel,
    MatmulStep,
    Plan,
    SortStep,
    Step,
    WhileLoop,
    buffers_of,
    walk_steps,
)
from wengert.compiler.listing import listing
from wengert.core import debug_hooks
from wengert.core.dtypes import int64, uint8
from wengert.core.executable import CheckedCall, Executable
from wengert.core.ir.program import Program
from wengert.core.values import ArrayType, Value

_SPELL = 1 << 20  # elements of work that a tight loop does before it comes back to the table
_BRIEF = 1 << 14  # elements: a program that touches fewer is over before another thread could use the GIL


@dataclass
class Code:
    library: Library
    address: int
    tasks: int


# Equal kernels are compiled once, and their code lives as long as a program that uses it.
_compiled: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()


def _compile(kernels: Sequence[Kernel], reused: set[Buffer], target: Target) -> dict[Kernel, Code]:
    """The `reused` buffers may be the memory of an input."""
    streams = {x: bool(schedule.streamed(x, target)) and reused.isdisjoint(buffers_of(x)) for x in kernels}
    keys = {kernel: (target, streams[kernel], render.identity(kernel)) for kernel in kernels}
    found = {key: code for key in keys.values() if (code := _compiled.get(key))}
    missing = {key: kernel for kernel, key in keys.items() if key not in found}
    rendered = [
        render.render(kernel, f"kernel{n}", target, streams[kernel]) for n, kernel in enumerate(missing.values())
    ]
    if rendered:
        library = machine.load([function for function, _ in rendered])
        for key, (function, tasks) in zip(missing, rendered, strict=True):
            found[key] = _compiled[key] = Code(library, library[function.name], tasks)
    return {kernel: found[key] for kernel, key in keys.items()}


def _compile_tight(tight: Sequence[WhileLoop], target: Target) -> dict[WhileLoop, Code]:
    functions = [render.render_tight(loop, f"loop{n}", target) for n, loop in enumerate(tight)]
    if not functions:
        return {}
    library = machine.load(functions)
    return {loop: Code(library, library[function.name], 1) for loop, function in zip(tight, functions, strict=True)}


@machine.once
def _sort() -> Library:
    return machine.load([sort_rows()])


def plan_for(program: Program) -> Plan:
    return pipeline.plan_for(program, rewrites.rewrite)


def _is_whole(x: Value) -> bool:
    """Whether `x` has its memory to itself, laid out as a result's is."""
    return type(x) is np.ndarray and x.flags.carray and (x.flags.owndata or allocator.is_only_user(x))


@dataclass
class Failures:
    """Raises the error of a row. It is apart from the executable, which a cycle would otherwise keep alive."""

    steps: list[Step | None]  # the one behind each row
    offsets: Mapping[Buffer, int]

    def __call__(self, row: int, arrays: list[np.ndarray]) -> None:
        step = self.steps[row - 1]
        assert isinstance(step, BoundsCheckStep)
        workspace = arrays[-1].data
        step.check.verify(*[np.frombuffer(workspace, int64, 1, self.offsets[x.buffer]).item() for x in step.reads()])


def warm_up() -> None:
    """Compile the code that all programs share."""
    with machine.lock:
        runtime()
        gemm.usual(machine.host())


class CPUExecutable(Executable):
    """The arrays of a call are the inputs, then the outputs, then the workspace if there is one."""

    def __init__(self, program: Program, updates: Mapping[int, int]) -> None:
        self.is_timed = debug_hooks.times_kernels()
        self.plan = plan = plan_for(program)
        self.in_place = memory.safe_in_place_updates(plan, updates)
        steps, passed = list(walk_steps(plan.steps)), [*plan.inputs, *plan.outputs]
        offsets, scratch = memory.assign_offsets(plan)
        self.places: dict[Buffer, Argument] = {buffer: (n, 0) for n, buffer in enumerate(passed, 1)}
        self.places |= {buffer: (len(passed) + 1, offset) for buffer, offset in offsets.items()}
        self.scratch = len(passed) + 1, scratch
        has_products = any(isinstance(step, MatmulStep) for step in steps)
        workspace = scratch + has_products * processors.count() * gemm.SCRATCH
        made = [atom.type for atom in program.outputs] + [ArrayType((workspace,), uint8)] * (workspace > 0)
        self.types, self.makers = [var.type for var in program.inputs], list(map(maker, made))
        self.constants: list[object] = []  # what the table points to
        with machine.lock:
            tight = [step for step in steps if isinstance(step, WhileLoop) and render.is_tight(step, machine.host())]
            inlined = {kernel for loop in tight for kernel in loop.body}
            kernels = [x for x in steps if isinstance(x, Kernel) and x not in inlined]
            self.code = _compile(kernels, {plan.outputs[n] for n in self.in_place}, machine.host())
            self.tight = _compile_tight(tight, machine.host())
            self.failures = Failures([], offsets)
            rows = self._rows(plan.steps) + self._announcement(None)
            if any(row.tasks > 1 for row in rows):
                runtime().start_workers()
            touched = {buffer for step in plan.steps for buffer in buffers_of(step)}
            used = {n for n, buffer in enumerate(plan.inputs) if buffer in touched}
            self.table = table(rows, sum(map(_work, steps)) > _BRIEF, len(plan.outputs), self.types, used)
            self.run = runner(self.table, self.makers, self.failures)

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        return cast("list[Value]", self._runner_for(inputs, donated)(inputs))

    def call_into(self, outputs: list[Value], inputs: Sequence[Value], donated: Collection[int]) -> None:
        run = cast("Callable[[object], list[Value]]", self._runner_for(inputs, donated))
        # A signal that came during the call raises as soon as Python code runs again, so C code must store the results.
        outputs += itertools.chain.from_iterable(map(run, [inputs]))

    def checked_call(self) -> CheckedCall:
        return self.run

    def _runner_for(self, inputs: Sequence[Value], donated: Collection[int]) -> CheckedCall:
        """Return the native entry point, set up to write outputs into the `donated` inputs that they replace."""
        if not donated:
            return self.run
        makers = self.makers.copy()
        for output, replaced in self.in_place.items():
            if replaced in donated and _is_whole(inputs[replaced]):
                makers[output] = partial(np.asarray, inputs[replaced])
        return runner(self.table, makers, self.failures)

    def listing(self) -> list[str]:
        notes = [f"workspace of {self.scratch[1]} bytes"] * bool(self.scratch[1])
        notes += [f"{len(self.in_place)} updates in place"] * bool(self.in_place)
        return [*listing(self.plan.steps), *notes]

    def _address(self, data: np.ndarray) -> Argument:
        self.constants.append(data)
        return 0, data.ctypes.data

    def _python(self, function: Callable[[int], object], arguments: Sequence[Argument] = ()) -> Row:
        self.constants.append(function)
        return Row(runtime().library["python"], 1, [(0, id(function)), *arguments])

    def _argument(self, buffer: Buffer, offset: int) -> Argument:
        array, start = self.places[buffer] if buffer.data is None else self._address(buffer.data)
        return array, start + offset * buffer.dtype.itemsize

    def _rows(self, steps: Sequence[Step]) -> list[Row]:
        rows = []
        for step in steps:
            rows += self._announcement(step)
            top = len(self.failures.steps)
            self.failures.steps.append(step)
            if isinstance(step, WhileLoop):
                work = 100 + sum(_work(x) + 100 for x in walk_steps(step.body) if not isinstance(x, WhileLoop))
                if step in self.tight:
                    rounds = 1 + _SPELL // work
                    arguments = [*[self._argument(buffer, 0) for buffer in render.loop_buffers(step)], (0, rounds)]
                    body, work = [Row(self.tight[step].address, 1, arguments)], work * rounds
                    self.failures.steps.append(step)
                else:
                    body = self._rows(step.body)
                self.failures.steps.append(step)
                back = Row(top, 0, [(0, work), (0, 0)])
                rows += [Row(len(self.failures.steps), 0, [self._argument(step.carry[0], 0)]), *body, back]
            else:
                rows.append(self._row(step))
        return rows

    def _announcement(self, step: Step | None) -> list[Row]:
        """For a profile, a row that says which kernel comes next."""
        if not self.is_timed:
            return []
        kernel = None
        if (
            step is not None
            and not isinstance(step, BoundsCheckStep)
            and (step in self.tight or not isinstance(step, WhileLoop))
        ):
            written = list(dict.fromkeys(access.buffer for access in step.writes()))
            place = next((buffer.place for buffer in reversed(written) if buffer.place), None)
            text = " ".join(line.strip() for line in listing([step]))
            kernel = debug_hooks.KernelInfo(text, place, sum(buffer.nbytes for buffer in written))
        self.failures.steps.append(None)
        return [self._python(lambda _: debug_hooks.on_kernel_start(kernel))]

    def _row(self, step: Step) -> Row:
        if isinstance(step, Kernel):
            code = self.code[step]
            return Row(code.address, code.tasks, [self._argument(*pointer) for pointer in render.pointers(step)])
        arguments = [self._argument(access.buffer, access.offset) for access in (*step.reads(), *step.writes())]
        if isinstance(step, BoundsCheckStep):
            return Row(runtime().library["verify"], 1, [*arguments, (0, step.check.low), (0, step.check.high)])
        if isinstance(step, HostCall):
            return self._python(partial(host.perform, step), arguments)
        if isinstance(step, SortStep):
            chunk = max(_BRIEF // 8 // step.length, math.ceil(step.rows / 64))
            sizes = [(0, step.rows), (0, step.length), (0, chunk)]
            return Row(_sort()["sort_rows"], math.ceil(step.rows / chunk), arguments[1:] + sizes)
        assert isinstance(step, MatmulStep)
        job = gemm.job(step, machine.host(), threads.active_count())
        arguments = [self._argument(x.buffer, x.offset) for x in (step.a, step.b, step.out)]
        arguments += [self.scratch, *map(self._address, job.tables), *[(0, number) for number in job.numbers]]
        return Row(job.function, job.tasks, arguments)


def _work(step: Step) -> int:
    if isinstance(step, MatmulStep):
        return math.prod(step.shape) * step.depth // 8
    if isinstance(step, Kernel):
        return sum(nest.size for nest in step.nests)
    return 0 if isinstance(step, BoundsCheckStep) else _BRIEF + 1
