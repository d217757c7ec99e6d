"""Which part of a program stays on the host when the program runs on a device."""

import numpy as np

from wengert.core.values import type_of
from wengert.interpreters.host_split import split_host_and_device
from wengert.interpreters.staging import trace_to_program

ARGS = [np.array(3.0), np.ones(100), np.array(0.5)]


def training_step(args):
    count, weights, rate = args
    return [count + 1, weights - weights * (rate / count)]


PROGRAM = trace_to_program(training_step, [type_of(x) for x in ARGS])


def op_names(program):
    return [equation.op.name for equation in program.equations]


def test_arithmetic_on_small_host_inputs_stays_on_the_host():
    split = split_host_and_device(PROGRAM, [True, False, True], {0: 0, 1: 1})
    assert op_names(split.host_program) == ["add", "divide"]
    assert op_names(split.device_program) == ["multiply", "subtract"]
    assert (split.host_outputs, split.forwarded_inputs) == ((0,), None)
    assert (split.donatable_inputs, split.device_updates) == ({1: 0}, {0: 0})
    *device_inputs, count = split.host_program.replay(ARGS)
    (weights,) = split.device_program.replay(device_inputs)
    assert count == 4
    np.testing.assert_array_equal(weights, training_step(ARGS)[1])


def test_without_host_inputs_the_device_does_everything():
    split = split_host_and_device(PROGRAM, [False] * 3, {0: 0})
    assert op_names(split.device_program) == op_names(PROGRAM)
    assert (split.host_outputs, split.forwarded_inputs) == ((), (0, 2, 1))
