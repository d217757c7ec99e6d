"""A program, compiled to dispatches."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wengert.backends.webgpu import nests, products, rewrites, scalars, sorting
from wengert.backends.webgpu.queue import FAILURE_WORDS, Memory, Queue
from wengert.backends.webgpu.shader import Dispatch, Shader
from wengert.compiler.kernels import (
    BoundsCheckStep,
    Buffer,
    HostCall,
    Kernel,
    MatmulStep,
    SortStep,
    Step,
    StridedView,
    WhileLoop,
    buffers_of,
)
from wengert.compiler.pipeline import plan_for
from wengert.core.devices import Device, DeviceArray
from wengert.core.dtypes import int64
from wengert.core.executable import Executable
from wengert.core.ir.program import Program
from wengert.core.op import no_fp_warnings
from wengert.core.values import Value

_FAILURE = Buffer(int64, FAILURE_WORDS // 2)
_LONGEST_SUBMISSION = 4096  # dispatches of a loop
Memories = dict[Buffer, Memory]


@dataclass(eq=False)
class Rounds:
    """Without a `count`, the host reads `flag` before each."""

    flag: Buffer
    count: int | None
    body: list[Command]


Command = Dispatch | HostCall | Rounds


def _buffers(command: Command) -> Iterable[Buffer]:
    if isinstance(command, Rounds):
        return [command.flag, *[buffer for inner in command.body for buffer in _buffers(inner)]]
    return command.buffers if isinstance(command, Dispatch) else buffers_of(command)


def _dispatches(commands: Iterable[Command]) -> Iterator[Dispatch]:
    for command in commands:
        if isinstance(command, Dispatch):
            yield command
        elif isinstance(command, Rounds):
            yield from _dispatches(command.body)


def memory_of(x: Value) -> Memory:
    assert isinstance(x, DeviceArray)
    assert isinstance(x.memory, Memory)
    return x.memory


class WebGPUExecutable(Executable):
    """A list of commands for one adapter's queue. It never reuses the memory of a donated input."""

    def __init__(self, device: Device, queue: Queue, program: Program) -> None:
        self.device = device
        self.output_types = [atom.type for atom in program.outputs]
        self.queue, self.plan = queue, plan_for(program, rewrites.rewrite)
        self.commands = list(self._commands(self.plan.steps))
        self.pipelines = {step: queue.prepare(step) for step in _dispatches(self.commands)}
        self.used = [list(dict.fromkeys(_buffers(command))) for command in self.commands]
        self.last_use = {buffer: n for n, group in enumerate(self.used) for buffer in group}
        self.constants = {x: queue.upload(scalars.to_words(x.data)) for x in self.last_use if x.data is not None}
        self.last_use |= dict.fromkeys(self.plan.outputs, len(self.commands))

    def _commands(self, steps: Sequence[Step]) -> Iterator[Command]:
        limits = self.queue.limits
        for step in steps:
            if isinstance(step, Kernel):
                yield from (dispatch for nest in step.nests for dispatch in nests.dispatches(nest, limits))
            elif isinstance(step, MatmulStep):
                yield from products.dispatches(step, limits)
            elif isinstance(step, SortStep):
                yield from sorting.dispatches(step, limits)
            elif isinstance(step, BoundsCheckStep):
                yield self._verification(step)
            elif isinstance(step, WhileLoop):
                yield Rounds(step.carry[0], step.rounds, list(self._commands(step.body)))
            else:
                assert isinstance(step, HostCall)
                yield step

    def _verification(self, step: BoundsCheckStep) -> Dispatch:
        """It notes the first failure, and the program goes on: an index out of range harms nothing on a GPU."""
        shader, check = Shader(self.queue.limits), step.check
        number, low, high = (
            scalars.constant(np.array(x, int64)) for x in (self.queue.number_of(check), check.low, check.high)
        )
        least, greatest = (shader.load(x.buffer, shader.position(x, {})) for x in step.reads())
        fails = f"less_i64({least}, {low}) || less_i64({high}, {greatest})"
        with shader.block(f"if thread == 0 && is_zero({shader.load(_FAILURE, '0i')}) && ({fails})"):
            for n, value in enumerate([number, least, greatest]):
                shader.store(_FAILURE, f"{n}i", value)
        return shader.dispatch(1)

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        with self.queue.working():
            outputs = self._submit(list(map(memory_of, inputs)))
        return [DeviceArray(self.device, memory, type) for memory, type in zip(outputs, self.output_types, strict=True)]

    def _submit(self, inputs: Sequence[Memory]) -> list[Memory]:
        queue = self.queue
        held = {**dict(zip(self.plan.inputs, inputs, strict=True)), **self.constants, _FAILURE: queue.failure}

        def hold(group: Iterable[Buffer]) -> None:
            held.update({x: Memory(queue, x.size * scalars.words(x.dtype)) for x in group if x not in held})

        for n, (command, group) in enumerate(zip(self.commands, self.used, strict=True)):
            hold(group)
            self._run(command, held)
            for buffer in group:
                if self.last_use[buffer] == n:
                    del held[buffer]
        hold(self.plan.outputs)
        queue.submit()
        queue.raise_failure()  # before any tensor takes a result, so that a failed call changes no state
        return [held[buffer] for buffer in self.plan.outputs]

    def _run(self, command: Command, held: Memories) -> None:
        queue = self.queue
        if isinstance(command, Dispatch):
            queue.dispatch(self.pipelines[command], [held[x] for x in command.buffers], command.groups)
            queue.may_have_failed |= _FAILURE in command.buffers
        elif isinstance(command, HostCall):
            results = no_fp_warnings().run(command.op.evaluate, [self._array(x, held) for x in command.args])
            for (access, type), result in zip(command.results, results, strict=True):
                held[access.buffer] = queue.upload(scalars.to_words(np.asarray(result, type.dtype)))
        else:
            done = 0
            while queue.download(held[command.flag])[0] if command.count is None else done < command.count:
                for inner in command.body:
                    self._run(inner, held)
                done += 1
                if done % max(_LONGEST_SUBMISSION // len(command.body), 1) == 0:
                    queue.submit()

    def _array(self, place: StridedView, held: Memories) -> np.ndarray:
        (buffer, offset, strides), (shape, dtype) = place
        if not place.type.size:
            return np.empty(shape, dtype)
        flat, size = scalars.from_words(self.queue.download(held[buffer]), buffer.dtype), buffer.dtype.itemsize
        return np.ndarray(shape, dtype, flat, offset * size, [stride * size for stride in strides])
