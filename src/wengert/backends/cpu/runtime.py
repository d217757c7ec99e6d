"""The native entry point: a CPython built-in that runs a whole table of steps without coming back to Python.

`launch(table, *arrays)` returns 0, or `UNFIT` if an array is not contiguous, or the number of the row that failed.
A table of 64-bit words is: the pool, whether to release the GIL, the most arguments of a row, and its own size in
bytes. Then for each row: its number from 1, its function, its tasks, its number of arguments, and each argument as an
array's number and an offset in bytes. Array 0 is the null pointer, so an offset from it is a number or an address.

A row without tasks is a jump, unless it has an argument that points to a true bool. Its "function" is where it leads.
The jump back at the end of a loop has two arguments, of which the first is the work of one round.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import machine, threads
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, Variable
from wengert.backends.cpu.machine import Target

UNFIT, _RAISED = -1, -2
_PATIENCE = 1 << 26  # the work, in elements, after which a loop lets Python handle signals such as Ctrl-C
_METH_FASTCALL = 0x80
# Byte offsets in an array object, which NumPy's binary interface fixes.
_DATA = object.__basicsize__
_TYPE, _FLAGS = _DATA - 8, _DATA + 48
_CONTIGUOUS_AND_ALIGNED = 0x101

Argument = tuple[int, int]


class Row(NamedTuple):
    function: int
    tasks: int
    arguments: Sequence[Argument]


def table(rows: Sequence[Row], releases_gil: bool) -> np.ndarray:
    """A jump among `rows` names the position of the row that it leads to."""
    starts = list(itertools.accumulate((32 + 16 * len(row.arguments) for row in rows), initial=32))
    words = [runtime().pool.address, releases_gil, max((len(row.arguments) for row in rows), default=0), starts[-1]]
    for number, (function, tasks, arguments) in enumerate(rows, 1):
        words += [number, function if tasks else starts[function], tasks, len(arguments)]
        words += [word for argument in arguments for word in argument]
    return np.array(words, np.int64)


def _words(f: Function, count: Register) -> Register:
    return f.emit(POINTER, f"alloca i64, {count}")


def _run_steps() -> Function:
    f = Function("run_steps", INT, [POINTER, POINTER])
    words, arrays = f.parameters
    arguments, cursor = _words(f, (words + 16).load() + 1), Variable(f, 32)
    patience = Variable(f, _PATIENCE)
    with f.forever():
        with f.when(cursor.get().equals((words + 24).load())):
            f.give(0)
        row = words + cursor.get()
        function, tasks, count = (row + 8).load(POINTER), (row + 16).load(), (row + 24).load()
        with f.loop(0, count) as n:
            pair = row + 32 + n * 16
            (arguments + n * 8).store((arrays + pair.load() * 8).load() + (pair + 8).load())
        following = cursor.get() + 32 + count * 16
        cursor.set(f.select(tasks.equals(0), (row + 8).load(), following))
        with f.when(tasks.equals(0) & count.equals(1)), f.when(arguments.load(POINTER).load("i8").differs(0)):
            cursor.set(following)
        with f.when(tasks.equals(0) & count.equals(2)):
            patience.set(patience.get() - arguments.load())
            with f.when(patience.get() < 0):
                patience.set(_PATIENCE)
                state = f.call("i32", "PyGILState_Ensure")
                raised = f.call("i32", "PyErr_CheckSignals")
                f.call("void", "PyGILState_Release", state)
                with f.when(raised.differs(0)):
                    f.give(_RAISED)
        with f.when(tasks > 1):
            f.call("void", "parallel", words.load(POINTER), function, arguments, tasks)
        with f.when(tasks.equals(1)), f.when(f.call(INT, function, arguments, 0, 0).differs(0)):
            f.give(row.load())
    return f


def _launch() -> Function:
    f = Function("launch", POINTER, [POINTER, POINTER, INT])
    array_type, objects, count = f.parameters  # the built-in is bound to the type of arrays
    arrays, words = _words(f, count), (objects.load(POINTER) + _DATA).load(POINTER)
    arrays.store(0)
    with f.loop(1, count) as n:
        array = (objects + n * 8).load(POINTER)
        with f.when((array + _TYPE).load(POINTER).differs(array_type)):
            f.give(f.call(POINTER, "PyLong_FromLongLong", UNFIT))
        with f.when(((array + _FLAGS).load("i32") & _CONTIGUOUS_AND_ALIGNED).differs(_CONTIGUOUS_AND_ALIGNED)):
            f.give(f.call(POINTER, "PyLong_FromLongLong", UNFIT))
        (arrays + n * 8).store((array + _DATA).load())
    with f.when((words + 8).load().equals(0)):
        f.give(f.call(POINTER, "PyLong_FromLongLong", f.call(INT, "run_steps", words, arrays)))
    state = f.call(POINTER, "PyEval_SaveThread")
    status = f.call(INT, "run_steps", words, arrays)
    f.call("void", "PyEval_RestoreThread", state)
    with f.when(status.equals(_RAISED)):
        f.give(f.constant(POINTER, "null"))
    f.give(f.call(POINTER, "PyLong_FromLongLong", status))
    return f


def _verify() -> Function:
    """A step that fails unless low <= *least and *greatest <= high."""
    f = Function("verify", INT, [POINTER, INT, INT])
    least, greatest = ((f.parameters[0] + at).load(POINTER).load() for at in (0, 8))
    low, high = ((f.parameters[0] + at).load() for at in (16, 24))
    f.give(((least < low) | (greatest > high)).convert("zext", INT))
    return f


def functions(target: Target) -> list[Function]:
    return [_launch(), _run_steps(), _verify(), *threads.functions(target)]


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("call", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Runtime:
    def __init__(self) -> None:
        probe = np.zeros(1)
        if (
            ctypes.sizeof(ctypes.c_void_p) != 8
            or ctypes.c_void_p.from_address(id(probe) + _DATA).value != probe.ctypes.data
        ):
            raise RuntimeError("jit needs a 64-bit CPython with NumPy 2")
        self.pool = threads.Pool()
        native = functions(machine.host())
        called = {name for function in native for name in function.declarations if name.startswith("Py")}
        symbols = {name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0 for name in called}
        self.library = machine.load(native, symbols)
        self.definition = _MethodDef(b"launch", self.library["launch"], _METH_FASTCALL, None)
        bind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )
        self.launch: Callable[..., int] = bind(ctypes.addressof(self.definition), np.ndarray, None)
        # The workers may still be running this code while the interpreter shuts down, so it is never unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def start_workers(self) -> None:
        self.pool.start(self.library["worker"])


runtime = cache(Runtime)
