"""Runs a program on an accelerator when some of its inputs are on the host."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from wengert.core.devices import Device, DeviceArray
from wengert.core.executable import CheckedCall, Executable
from wengert.core.ir.program import Program
from wengert.core.values import Value
from wengert.interpreters.host_split import split_host_and_device


class SplitExecutable(Executable):
    """Computes the host's part of a program in NumPy, uploads what the device needs, and runs the device's part."""

    def __init__(self, device: Device, program: Program, on_host: Sequence[bool], updates: Mapping[int, int]) -> None:
        self.device = device
        self.types = [var.type for var in program.inputs]
        self.split = split_host_and_device(program, on_host, updates)
        self.device_part = device._compile(self.split.device_program, self.split.device_updates)

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        split = self.split
        if split.forwarded_inputs is None:
            host_results = split.host_program.replay(inputs)
        else:
            host_results = [inputs[position] for position in split.forwarded_inputs]
        num_device_inputs = len(split.device_program.inputs)
        device_inputs = host_results[:num_device_inputs]
        uploaded = [x if isinstance(x, DeviceArray) else self.device._upload(np.asarray(x)) for x in device_inputs]
        donated_on_device = {split.donatable_inputs[n] for n in donated if n in split.donatable_inputs}
        outputs = self.device_part(uploaded, donated_on_device)
        for position, value in zip(split.host_outputs, host_results[num_device_inputs:], strict=True):
            outputs.insert(position, value)
        return outputs

    def checked_call(self) -> CheckedCall | None:
        forwarded, is_mesh = self.split.forwarded_inputs, bool(self.device._members)
        if forwarded is None or is_mesh:
            return None
        expected = [(self.device, *type) for type in self.types]

        def call(inputs: Sequence[Value]) -> list[Value] | None:
            if [type(x) is DeviceArray and (x.device, x.shape, x.dtype) for x in inputs] != expected:
                return None
            return self.device_part([inputs[position] for position in forwarded])

        return call
