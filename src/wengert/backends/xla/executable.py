"""Compiles a program as one XLA executable, for one device or replicated over a mesh, and runs it.

A *mesh* is a grid of devices that each run one replica of the program. PJRT is XLA's runtime, which owns the devices'
memory. `updates` maps the position of an output to that of the input which the output replaces, as a new weight
replaces the old weight. Such an input may be donated.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import cast

from wengert.backends.xla import pjrt
from wengert.backends.xla.render import Renderer
from wengert.backends.xla.writer import Hlo
from wengert.core.devices import Device, DeviceArray
from wengert.core.executable import Executable
from wengert.core.ir.program import Program
from wengert.core.values import ArrayType, Value, type_of
from wengert.core.world import World
from wengert.ops.pointwise import where
from wengert.ops.slicing import stack
from wengert.ops.transfer import shards_of
from wengert.utils import interrupts


class XLABuffer:
    """The memory of an array on one device.

    Donation invalidates a PJRT array, so a call replaces `array` with the output that reuses its memory. The donated
    input thus remains valid, and after a failed bounds check it still has its old values.
    """

    __slots__ = ("array",)

    def __init__(self, array: pjrt.Array) -> None:
        self.array = array


_Shards = Sequence[XLABuffer]  # The buffers of one array, one on each device.


def buffer_of(x: Value, expected: ArrayType) -> XLABuffer:
    """Return the buffer of `x` after checking its type, because PJRT compares only sizes in bytes."""
    if (x.shape, x.dtype) != expected:
        raise TypeError(f"XLA: a program takes {expected}, not {type_of(x)}")
    return cast("XLABuffer", cast("DeviceArray", x).memory)


class XLAExecutable(Executable):
    """A program that XLA has compiled, with one replica on each of `pjrt_devices`.

    If the program has bounds checks, an extra last output records the first failure (see `Renderer`), and a call
    waits for that output. After a failure on any device of `worlds`, each output that replaces an input is a copy of
    that input, so a call that raises changes no state.
    """

    def __init__(
        self,
        device: Device,
        program: Program,
        updates: Mapping[int, int],
        pjrt_devices: tuple[pjrt.Device, ...],
        worlds: Sequence[World] = (),
    ) -> None:
        self.device = device
        self.pjrt_devices = pjrt_devices
        self.input_types = [var.type for var in program.inputs]
        self.output_types = [atom.type for atom in program.outputs]
        # Maps the position of an output (`new`) to the position of the input (`old`) whose memory the output reuses.
        self.updates = {new: old for new, old in updates.items() if self.input_types[old].size}
        renderer = Renderer(pjrt_devices[0].platform, program.can_fail)

        def write_main(*args: Hlo) -> list[Value]:
            results = renderer.render(program, args)
            if not renderer.checks:
                return results
            if self.updates:
                failed = renderer.has_failed(worlds)
                for new, old in self.updates.items():
                    results[new] = where(failed, args[old], results[new])
            return [*results, stack(renderer.failure_record, 0)]

        aliases = {old: new for new, old in self.updates.items()}
        text = renderer.module(self.input_types, write_main, aliases, replicas=len(pjrt_devices))
        self.checks = renderer.checks
        self.has_run = False
        with pjrt.translate_errors:
            self.execute = pjrt.compile_module(text, pjrt_devices)
            self.constants = [
                [pjrt.copy_to(array, target) for target in pjrt_devices]
                # Large constants are not in the text. They are passed as extra parameters in each call.
                for array, _ in renderer.hoisted_constants.values()
            ]

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        is_mesh = bool(self.device._members)
        buffers = [
            [buffer_of(shard, type) for shard in (shards_of(x) if is_mesh else [x])]
            for x, type in zip(inputs, self.input_types, strict=True)
        ]
        return list(map(self._to_device_array, self._run(buffers, donated), self.output_types))

    def _to_device_array(self, buffers: _Shards, type: ArrayType) -> Value:
        members = self.device._members  # Only a mesh has members.
        if not members:
            return DeviceArray(self.device, buffers[0], type)
        shards = tuple(DeviceArray(member, buffer, type) for member, buffer in zip(members, buffers, strict=True))
        return DeviceArray(self.device, shards, type)

    def _run(self, inputs: Sequence[_Shards], donated: Collection[int]) -> list[_Shards]:
        # A run that is out of memory destroys its donated inputs. That mostly happens in the first run, so nothing is
        # donated until one run has succeeded.
        donated = donated if self.has_run else ()
        args = [[buffer.array for buffer in buffers] for buffers in inputs]
        with pjrt.translate_errors:
            # The executable always overwrites its aliased inputs, so it gets a copy of any that is not donated.
            for old in self.updates.values():
                if old not in donated:
                    args[old] = list(map(pjrt.copy_to, args[old], self.pjrt_devices))
            if donated:
                interrupts.start_deferring()  # Ctrl-C must wait, because the run destroys the donated inputs.
            output_arrays = self.execute([*args, *self.constants])
            if self.updates and not self.has_run:
                for array in output_arrays[next(iter(self.updates))]:
                    array.block_until_ready()
                self.has_run = True

            outputs: list[_Shards] = [list(map(XLABuffer, arrays)) for arrays in output_arrays]
            for new, old in self.updates.items():
                if old in donated:
                    outputs[new] = inputs[old]
                    for buffer, array in zip(inputs[old], output_arrays[new], strict=True):
                        buffer.array = array
            failure_records = [pjrt.to_numpy(x.array).tolist() for x in outputs.pop()] if self.checks else []
        failures = [record for record in failure_records if record[0]]  # A check id of 0 means that none failed.
        if failures:
            check_id, least, greatest = min(failures)
            self.checks[check_id - 1].verify(least, greatest)
        return outputs
