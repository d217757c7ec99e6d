"""Counts the programs that the CPU backend compiles."""

from contextlib import contextmanager
from unittest import mock

from wengert.backends.cpu.executable import CPUProgram


@contextmanager
def compiles_nothing():
    with mock.patch.object(CPUProgram, "__init__", autospec=True, side_effect=CPUProgram.__init__) as compile:
        yield
    assert compile.call_count == 0
