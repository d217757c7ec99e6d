"""The native entry point: a CPython built-in that runs a whole table of steps without coming back to Python.

`launch(table, makers, fail, inputs)` calls each of `makers` for one more array, runs the table, and returns the list of
results. It returns None if the inputs are not of the table's types, and calls `fail(row, arrays)` if a row fails.

A table of 64-bit words starts with a `Header`. Then for each row: its number from 1, its function, its tasks, its
number of arguments, and each argument as an array's number and an offset in bytes. Array 0 is the null pointer, so an
offset from it is a number or an address. Last come the inputs' types: for each the flags it needs, dtype and shape.

A row without tasks is a jump, unless it has an argument that points to a true bool. Its "function" is where it leads.
The jump back at the end of a loop has two arguments, of which the first is the work of one round.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import machine, threads
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, Variable
from wengert.backends.cpu.machine import Target
from wengert.core.values import ArrayType

_RAISED = -1
_PATIENCE = 1 << 26  # the work, in elements, after which a loop lets Python handle signals such as Ctrl-C
_METH_FASTCALL, _EQUAL = 0x80, "2"
# Byte offsets in an array object, which NumPy's binary interface fixes.
_DATA = object.__basicsize__
_TYPE, _NDIM, _SHAPE, _DTYPE, _FLAGS = _DATA - 8, _DATA + 8, _DATA + 16, _DATA + 40, _DATA + 48
_CONTIGUOUS = 1

Argument = tuple[int, int]
Runner = Callable[[Sequence[object]], list[np.ndarray] | None]  # Returns None for inputs of the wrong types.
Maker = Callable[[], np.ndarray]
Fail = Callable[[int, list[np.ndarray]], None]


class Row(NamedTuple):
    function: int
    tasks: int
    arguments: Sequence[Argument]


class Header(NamedTuple):
    pool: int
    releases_gil: bool
    most_arguments: int  # of a row
    end_of_rows: int  # in bytes
    results: int  # how many of the arrays that are made
    typed_inputs: int  # or -1, if the caller answers for their types and layout


_FIRST_ROW = 8 * len(Header._fields)


def table(
    rows: Sequence[Row],
    releases_gil: bool,
    results: int,
    inputs: Sequence[ArrayType] | None = None,
    used: Collection[int] = (),
) -> np.ndarray:
    """A jump among `rows` names the position of the row that it leads to. The `inputs` must outlive the table."""
    starts = list(itertools.accumulate((32 + 16 * len(row.arguments) for row in rows), initial=_FIRST_ROW))
    most, typed = max((len(row.arguments) for row in rows), default=0), -1 if inputs is None else len(inputs)
    words = list(Header(runtime().pool.address, releases_gil, most, starts[-1], results, typed))
    for number, (function, tasks, arguments) in enumerate(rows, 1):
        words += [number, function if tasks else starts[function], tasks, len(arguments)]
        words += [word for argument in arguments for word in argument]
    for n, (shape, dtype) in enumerate(inputs or ()):
        words += [_CONTIGUOUS * (n in used), id(dtype), len(shape), *shape]
    return np.array(words, np.int64)


def runner(table: np.ndarray, makers: Sequence[Maker], fail: Fail | None = None) -> Runner:
    return partial(runtime().launch, table, makers, fail)


def _as_array(x: object) -> np.ndarray | None:
    return np.asarray(x, order="C") if isinstance(x, np.ndarray | np.generic) else None


def _field(words: Register, name: str, type: str = INT) -> Register:
    return (words + 8 * Header._fields.index(name)).load(type)


def _words(f: Function, count: Register) -> Register:
    return f.emit(POINTER, f"alloca i64, {count}")


def _run_steps() -> Function:
    f = Function("run_steps", INT, [POINTER, POINTER])
    words, arrays = f.parameters
    arguments, cursor = _words(f, _field(words, "most_arguments") + 1), Variable(f, _FIRST_ROW)
    patience = Variable(f, _PATIENCE)
    with f.forever():
        with f.when(cursor.get().equals(_field(words, "end_of_rows"))):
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
            f.call("void", "parallel", _field(words, "pool", POINTER), function, arguments, tasks)
        with f.when(tasks.equals(1)), f.when((status := f.call(INT, function, arguments, 0, 0)).differs(0)):
            f.give(f.select(status.equals(_RAISED), status, row.load()))
    return f


class _Launch:
    """Emits the built-in, which is bound to the type of arrays, `_as_array` and None."""

    def __init__(self) -> None:
        self.f = f = Function("launch", POINTER, [POINTER, POINTER, INT])
        self.array_type, self.as_array = (f.call(POINTER, "PyTuple_GetItem", f.parameters[0], n) for n in range(2))
        table, makers, fail, inputs = ((f.parameters[1] + 8 * n).load(POINTER) for n in range(4))
        self.words = words = (table + _DATA).load(POINTER)
        self.null, given = f.constant(POINTER, "null"), f.call(INT, "PySequence_Size", inputs)
        count = given + f.call(INT, "PySequence_Size", makers)
        self.held = f.call(POINTER, "PyList_New", count)
        self.stop_unless(self.held)
        self.addresses = _words(f, count + 1)
        self.addresses.store(0)
        self.take_inputs(inputs, given)
        with f.loop(given, count) as n:
            maker = f.call(POINTER, "PySequence_GetItem", makers, n - given)
            made = f.call(POINTER, "PyObject_CallNoArgs", maker)
            f.call("void", "Py_DecRef", maker)
            self.hold(n, made)
            (self.addresses + 8 + n * 8).store((made + _DATA).load())
        status = self.run()
        with f.when(status.equals(0)):
            self.give(f.call(POINTER, "PyList_GetSlice", self.held, given, given + _field(words, "results")))
        with f.when(status.equals(_RAISED)):
            self.give(self.null)
        row, pair = f.call(POINTER, "PyLong_FromLongLong", status), f.reserve("[2 x ptr]")
        self.stop_unless(row)
        pair.store(row)
        (pair + 8).store(self.held)
        raised = f.call(POINTER, "PyObject_Vectorcall", fail, pair, 2, self.null)
        f.call("void", "Py_DecRef", row)
        self.give(raised)

    def give(self, result: Register) -> None:
        self.f.call("void", "Py_DecRef", self.held)
        self.f.give(result)

    def stop_unless(self, made: Register) -> None:
        with self.f.when(made.equals(self.null), is_rare=True):
            self.give(self.null)

    def hold(self, position: Register, x: Register) -> None:
        self.stop_unless(x)
        self.f.call("i32", "PyList_SetItem", self.held, position, x)

    def take_inputs(self, inputs: Register, count: Register) -> None:
        f, typed = self.f, _field(self.words, "typed_inputs")
        is_typed, cursor = typed > -1, Variable(f, self.words + _field(self.words, "end_of_rows"))

        def refuse_if(condition: Register) -> None:
            with f.when(condition, is_rare=True):
                self.give(f.call(POINTER, "PySequence_GetItem", f.parameters[0], 2))

        refuse_if(is_typed & typed.differs(count))
        with f.loop(0, count) as n:
            self.hold(n, given := f.call(POINTER, "PySequence_GetItem", inputs, n))
            entry, array = cursor.get(), Variable(f, given)
            flags = f.choose(is_typed, lambda: entry.load().convert("trunc", "i32"), lambda: f.constant("i32", "0"))
            is_array = (given + _TYPE).load(POINTER).equals(self.array_type)
            with f.unless(
                f.choose(is_array, lambda: ((given + _FLAGS).load("i32") & flags).equals(flags), lambda: is_array)
            ):
                array.set(f.call(POINTER, "PyObject_CallOneArg", self.as_array, given))
                self.hold(n, array.get())
                refuse_if((array.get() + _TYPE).load(POINTER).differs(self.array_type))
            (self.addresses + 8 + n * 8).store((array.get() + _DATA).load())
            with f.when(is_typed):
                dtypes, ndim = [x.load(POINTER) for x in (array.get() + _DTYPE, entry + 8)], (entry + 16).load()
                refuse_if(f.call("i32", "PyObject_RichCompareBool", *dtypes, f.constant("i32", _EQUAL)).differs(1))
                refuse_if((array.get() + _NDIM).load("i32").convert("sext", INT).differs(ndim))
                with f.loop(0, ndim * 8, 8) as axis:
                    refuse_if(((array.get() + _SHAPE).load(POINTER) + axis).load().differs((entry + 24 + axis).load()))
                cursor.set(entry + 24 + ndim * 8)

    def run(self) -> Register:
        f, steps = self.f, partial(self.f.call, INT, "run_steps", self.words, self.addresses)

        def without_gil() -> Register:
            state, status = f.call(POINTER, "PyEval_SaveThread"), steps()
            f.call("void", "PyEval_RestoreThread", state)
            return status

        return f.choose(_field(self.words, "releases_gil").equals(0), steps, without_gil)


def _verify() -> Function:
    """A step that fails unless low <= *least and *greatest <= high."""
    f = Function("verify", INT, [POINTER, INT, INT])
    least, greatest = ((f.parameters[0] + at).load(POINTER).load() for at in (0, 8))
    low, high = ((f.parameters[0] + at).load() for at in (16, 24))
    f.give(((least < low) | (greatest > high)).convert("zext", INT))
    return f


def _python() -> Function:
    """A step that calls the object at its first argument with the address of the others.

    A ctypes callback would swallow a Ctrl-C that arrives as it is entered, and the program would go on without it.
    """
    f = Function("python", INT, [POINTER, INT, INT])
    state, arguments = f.call("i32", "PyGILState_Ensure"), f.parameters[0]
    address = f.call(POINTER, "PyLong_FromVoidPtr", arguments + 8)
    result = f.call(POINTER, "PyObject_CallOneArg", arguments.load(POINTER), address)
    f.call("void", "Py_DecRef", address)
    f.call("void", "Py_DecRef", result)
    f.call("void", "PyGILState_Release", state)
    f.give(result.equals(f.constant(POINTER, "null")).convert("sext", INT))
    return f


def functions(target: Target) -> list[Function]:
    return [_Launch().f, _run_steps(), _verify(), _python(), *threads.functions(target)]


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
        self.launch: Callable[..., list[np.ndarray] | None] = bind(
            ctypes.addressof(self.definition), (np.ndarray, _as_array, None), None
        )
        # The workers may still be running this code while the interpreter shuts down, so it is never unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def start_workers(self) -> None:
        self.pool.start(self.library["worker"])


runtime = cache(Runtime)
