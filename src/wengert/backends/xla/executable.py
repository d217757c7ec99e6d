"""A program as one XLA executable, on one device or replicated over several."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import cast

from wengert.backends.xla import pjrt
from wengert.backends.xla.render import Renderer
from wengert.backends.xla.text import Hlo
from wengert.core.devices import Device, DeviceArray
from wengert.core.executable import Executable
from wengert.core.ir.program import Program
from wengert.core.values import ArrayType, Value, type_of
from wengert.core.world import World
from wengert.ops.pointwise import where
from wengert.ops.slicing import stack
from wengert.ops.transfer import shards_of
from wengert.utils import interrupts


class Buffer:
    """The memory of an array on one device. A call that takes it over puts its successor here."""

    __slots__ = ("array",)

    def __init__(self, array: pjrt.Array) -> None:
        self.array = array


Buffers = Sequence[Buffer]  # one on each device


def buffer_of(x: Value, expected: ArrayType) -> Buffer:
    """Return the buffer of `x` after checking its type, because PJRT compares only sizes in bytes."""
    if (x.shape, x.dtype) != expected:
        raise TypeError(f"XLA: a program takes {expected}, not {type_of(x)}")
    return cast("Buffer", cast("DeviceArray", x).memory)


class XLAExecutable(Executable):
    """A call that can fail waits for its checks. If one has failed, what it took over still has the old values."""

    def __init__(
        self,
        device: Device,
        program: Program,
        updates: Mapping[int, int],
        chips: tuple[pjrt.Chip, ...],
        worlds: Sequence[World] = (),
    ) -> None:
        self.device = device
        self.output_types = [atom.type for atom in program.outputs]
        self.types, self.chips = [var.type for var in program.inputs], chips
        self.updates = {new: old for new, old in updates.items() if self.types[old].size}
        renderer = Renderer(chips[0].platform, program.can_fail)

        def body(*args: Hlo) -> list[Value]:
            results = renderer.render(program, args)
            if not renderer.checks:
                return results
            if self.updates:
                failed = renderer.has_failed(worlds)
                for new, old in self.updates.items():
                    results[new] = where(failed, args[old], results[new])
            return [*results, stack(renderer.failure, 0)]

        text = renderer.module(self.types, body, {old: new for new, old in self.updates.items()}, len(chips))
        self.checks, self.has_run = renderer.checks, False
        with pjrt.errors:
            self.launch = pjrt.compiled(text, chips)
            self.constants = [[pjrt.copy_to(x, chip) for chip in chips] for x, _ in renderer.hoisted.values()]

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        is_mesh = bool(self.device._members)
        buffers = [
            [buffer_of(part, type) for part in (shards_of(x) if is_mesh else [x])]
            for x, type in zip(inputs, self.types, strict=True)
        ]
        return list(map(self._as_array, self._launch(buffers, donated), self.output_types))

    def _as_array(self, buffers: Buffers, type: ArrayType) -> Value:
        if not (members := self.device._members):
            return DeviceArray(self.device, buffers[0], type)
        parts = tuple(DeviceArray(member, buffer, type) for member, buffer in zip(members, buffers, strict=True))
        return DeviceArray(self.device, parts, type)

    def _launch(self, inputs: Sequence[Buffers], spare: Collection[int]) -> list[Buffers]:
        # A run that lacks memory loses what it took over. Mostly that is the first, so the first takes over nothing.
        spare = spare if self.has_run else ()
        args = [[buffer.array for buffer in buffers] for buffers in inputs]
        with pjrt.errors:
            for old in self.updates.values():
                if old not in spare:
                    args[old] = list(map(pjrt.copy_to, args[old], self.chips))
            if spare:
                interrupts.start_deferring()
            found = self.launch([*args, *self.constants])
            if self.updates and not self.has_run:
                for array in found[next(iter(self.updates))]:
                    array.block_until_ready()
                self.has_run = True
            results: list[Buffers] = [list(map(Buffer, arrays)) for arrays in found]
            for new, old in self.updates.items():
                if old in spare:
                    results[new] = inputs[old]
                    for buffer, array in zip(inputs[old], found[new], strict=True):
                        buffer.array = array
            failures = [pjrt.to_numpy(x.array).tolist() for x in results.pop()] if self.checks else []
        if failed := [failure for failure in failures if failure[0]]:
            number, least, greatest = min(failed)
            self.checks[number - 1].verify(least, greatest)
        return results
