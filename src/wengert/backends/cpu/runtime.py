"""Runs compiled programs: a native CPython built-in executes a whole table of commands without returning to Python.

`launch(command_table, factories, inputs)` allocates one more array with each of the `factories`, runs the commands, and
returns the list of results. It returns None if the inputs do not have the types that the table lists. A command fails
by calling a Python function that raises.

The table is an array of 64-bit words, in three parts:

1. A `_TableHeader`.
2. The commands. Each has its function, its number of tasks, its number of arguments, and then an `Argument` of two
   words for each argument.
3. The types of the inputs. Each has the NumPy flags that the input needs, its dtype object, its rank and its shape.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import threads, toolchain
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, StackSlot, kernel_function
from wengert.backends.cpu.toolchain import Target
from wengert.core.sizes.numbers import Size
from wengert.core.sizes.polynomials import SymbolValues
from wengert.core.values import ArrayType

EXCEPTION_SET = -1  # The status of a kernel that ends with a Python exception.

# Constants of CPython's and NumPy's C APIs.
_METH_FASTCALL = 0x80
_PY_EQ = 2
_NPY_C_CONTIGUOUS = 1

# Byte offsets in a NumPy array object, which NumPy's ABI fixes.
_ARRAY_DATA = object.__basicsize__
_OBJECT_TYPE = _ARRAY_DATA - 8
_ARRAY_NDIM = _ARRAY_DATA + 8
_ARRAY_SHAPE = _ARRAY_DATA + 16
_ARRAY_DTYPE = _ARRAY_DATA + 40
_ARRAY_FLAGS = _ARRAY_DATA + 48

# Byte offsets in a command of the table, and in the type of an input.
_COMMAND_FUNCTION, _COMMAND_TASKS, _COMMAND_ARGUMENT_COUNT, _COMMAND_ARGUMENTS = 0, 8, 16, 24
_ARGUMENT_BYTES = 16
_INPUT_DTYPE, _INPUT_NDIM, _INPUT_SHAPE = 8, 16, 24

# The number of one of a call's arrays, and a byte offset into that array. The inputs count from 1, and the allocated
# arrays follow them. Array 0 is the null pointer, so an offset into it is a plain integer or an absolute address.
Argument = tuple[int, int]
Runner = Callable[[Sequence[object]], list[np.ndarray] | None]  # Returns None for inputs of the wrong types.
ArrayFactory = Callable[[], np.ndarray]


def immediate(value: int) -> Argument:
    """Return the argument that passes an integer or an absolute address."""
    return 0, value


class Command(NamedTuple):
    """A command of the table: a call of the kernel at the address `function` for each of its `tasks`."""

    function: int
    tasks: int
    arguments: Sequence[Argument]


class _TableHeader(NamedTuple):
    pool_address: int
    releases_gil: int
    max_arguments: int  # The most arguments that a command has.
    end_of_commands: int  # A byte offset in the table.
    result_count: int  # The first `result_count` allocated arrays are the results.
    input_count: int  # -1 if the table lists no types, and the caller guarantees the inputs' types and layouts.


_FIRST_COMMAND = 8 * len(_TableHeader._fields)


class CommandTable:
    """The words of a table, of which some may be symbolic sizes.

    Args:
        input_types: The types that `launch` checks the inputs against, or None for no check. The words point to the
            dtype objects, so the caller must keep `input_types` alive.
        used_inputs: The positions of the inputs that the commands read. `launch` makes these inputs contiguous.
    """

    def __init__(
        self,
        commands: Sequence[Command],
        releases_gil: int,
        result_count: int,
        input_types: Sequence[ArrayType] | None = None,
        used_inputs: Collection[int] = (),
    ) -> None:
        sizes = (_COMMAND_ARGUMENTS + _ARGUMENT_BYTES * len(command.arguments) for command in commands)
        self._offsets = offsets = list(itertools.accumulate(sizes, initial=_FIRST_COMMAND))
        header = _TableHeader(
            pool_address=runtime().pool.address,
            releases_gil=releases_gil,
            max_arguments=max((len(command.arguments) for command in commands), default=0),
            end_of_commands=offsets[-1],
            result_count=result_count,
            input_count=-1 if input_types is None else len(input_types),
        )
        words = list(header)
        for function, tasks, arguments in commands:
            words += [function, tasks, len(arguments)]
            words += [word for argument in arguments for word in argument]
        for position, (shape, dtype) in enumerate(input_types or ()):
            words += [_NPY_C_CONTIGUOUS if position in used_inputs else 0, id(dtype), len(shape), *shape]

        symbolic = {position: word.polynomial for position, word in enumerate(words) if isinstance(word, Size)}
        numbers = {polynomial: n for n, polynomial in enumerate(dict.fromkeys(symbolic.values()))}
        self._polynomials = list(numbers)
        self._symbolic_positions = np.array(list(symbolic), np.intp)
        self._polynomial_numbers = np.array([numbers[polynomial] for polynomial in symbolic.values()], np.intp)
        self._words = np.array([0 if position in symbolic else word for position, word in enumerate(words)], np.int64)

    def encode(self, sizes: SymbolValues | None = None) -> np.ndarray:
        """Return the array that `launch` runs, for these values of the symbols."""
        words = self._words.copy()
        if sizes is not None and self._polynomials:
            values = np.array(list(map(sizes.evaluate, self._polynomials)), np.int64)
            words[self._symbolic_positions] = values[self._polynomial_numbers]
        return words

    def complete(self, words: np.ndarray, index: int, function: int, tasks: int, integers: Sequence[int]) -> None:
        """In the encoded `words`, set the function, the tasks and the last arguments of the command at `index`."""
        start, end = self._offsets[index] // 8, self._offsets[index + 1] // 8
        words[start + _COMMAND_FUNCTION // 8] = function
        words[start + _COMMAND_TASKS // 8] = tasks
        words[end - 2 * len(integers) + 1 : end : 2] = integers


def make_runner(command_table: np.ndarray, factories: Sequence[ArrayFactory]) -> Runner:
    """Return a function from the inputs to the results, whose call runs no Python bytecode of its own."""
    return partial(runtime().launch, command_table, factories)


def _as_contiguous_array(x: object) -> np.ndarray | None:
    return np.asarray(x, order="C") if isinstance(x, np.ndarray | np.generic) else None


def _header_field(words: Register, name: str, type: str = INT) -> Register:
    return words.load_word(_TableHeader._fields.index(name), type)


def _alloca_words(f: Function, count: Register) -> Register:
    return f.emit(POINTER, f"alloca i64, {count}")


def _run_commands_function() -> Function:
    """Return `run_commands(words, addresses)`, which interprets a table, given the address of each array's data.

    The function returns 0 on success, and otherwise `EXCEPTION_SET`.
    """
    f = Function("run_commands", INT, [POINTER, POINTER])
    words, addresses = f.parameters
    arguments = _alloca_words(f, _header_field(words, "max_arguments") + 1)
    cursor = StackSlot(f, _FIRST_COMMAND)
    with f.forever():
        with f.when(cursor.get().equals(_header_field(words, "end_of_commands"))):
            f.ret(0)
        command = words + cursor.get()
        function = (command + _COMMAND_FUNCTION).load(POINTER)
        tasks = (command + _COMMAND_TASKS).load()
        argument_count = (command + _COMMAND_ARGUMENT_COUNT).load()
        with f.loop(0, argument_count) as n:
            argument = command + _COMMAND_ARGUMENTS + n * _ARGUMENT_BYTES
            destination = arguments + n * 8
            array_address = (addresses + argument.load_word(0) * 8).load()
            destination.store(array_address + argument.load_word(1))
        cursor.set(cursor.get() + _COMMAND_ARGUMENTS + argument_count * _ARGUMENT_BYTES)
        status = f.call(INT, "run_tasks", _header_field(words, "pool_address", POINTER), function, arguments, tasks)
        with f.when(status.not_equals(0)):
            f.ret(status)
    return f


def _run_tasks_function() -> Function:
    """Return `run_tasks(pool, function, arguments, tasks)`, which runs a kernel and returns its status."""
    f = Function("run_tasks", INT, [POINTER, POINTER, POINTER, INT])
    _, function, arguments, tasks = f.parameters
    with f.when(tasks.equals(1)):  # Only a kernel with a single task can fail.
        f.ret(f.call(INT, function, arguments, 0, 0))
    f.call("void", "parallel", *f.parameters)
    f.ret(0)
    return f


def _check_signals_function() -> Function:
    """Return `check_signals()`, which runs Python's handlers for signals such as Ctrl-C, and returns a status."""
    f = Function("check_signals", INT, [])
    gil_state = f.call("i32", "PyGILState_Ensure")
    status = f.call("i32", "PyErr_CheckSignals")
    f.call("void", "PyGILState_Release", gil_state)
    f.ret(status.convert("sext", INT))
    return f


class _LaunchEmitter:
    """Emits `launch` into `f`: a `METH_FASTCALL` function whose `self` is `(np.ndarray, _as_contiguous_array, None)`.

    Attributes:
        words: A pointer to the table.
        arrays: A Python list that owns a reference to each array of the call.
        addresses: A stack array with the null pointer, and then the address of the data of each of the `arrays`.
    """

    def __init__(self) -> None:
        self.f = f = Function("launch", POINTER, [POINTER, POINTER, INT])
        self.bound_objects, args, _ = f.parameters
        self.null = f.constant(POINTER, "null")
        self.ndarray_type = f.call(POINTER, "PyTuple_GetItem", self.bound_objects, 0)
        self.as_contiguous_array = f.call(POINTER, "PyTuple_GetItem", self.bound_objects, 1)
        command_table, factories, inputs = (args.load_word(n, POINTER) for n in range(3))
        self.words = (command_table + _ARRAY_DATA).load(POINTER)
        input_count = f.call(INT, "PySequence_Size", inputs)
        array_count = input_count + f.call(INT, "PySequence_Size", factories)
        self.arrays = f.call(POINTER, "PyList_New", array_count)
        self._propagate_error_if_null(self.arrays)
        self.addresses = _alloca_words(f, array_count + 1)
        self.addresses.store(0)

        self._collect_inputs(inputs, input_count)
        self._allocate_arrays(factories, input_count, array_count)
        status = self._run_commands()
        with f.when(status.equals(0)):
            end_of_results = input_count + _header_field(self.words, "result_count")
            self._return(f.call(POINTER, "PyList_GetSlice", self.arrays, input_count, end_of_results))
        self._return(self.null)

    def _return(self, result: Register) -> None:
        self.f.call("void", "Py_DecRef", self.arrays)
        self.f.ret(result)

    def _propagate_error_if_null(self, python_object: Register) -> None:
        with self.f.when(python_object.equals(self.null), unlikely=True):
            self._return(self.null)

    def _return_none_if(self, condition: Register) -> None:
        with self.f.when(condition, unlikely=True):
            self._return(self.f.call(POINTER, "PySequence_GetItem", self.bound_objects, 2))

    def _keep_alive(self, position: Register, new_reference: Register) -> None:
        """Hand the result of a C API call, which is null after an error, over to the list of arrays."""
        self._propagate_error_if_null(new_reference)
        self.f.call("i32", "PyList_SetItem", self.arrays, position, new_reference)

    def _collect_inputs(self, inputs: Register, count: Register) -> None:
        """Record the address of each input. Return None from `launch` if an input has the wrong type."""
        f = self.f
        expected_count = _header_field(self.words, "input_count")
        checks_types = expected_count > -1
        type_cursor = StackSlot(f, self.words + _header_field(self.words, "end_of_commands"))
        self._return_none_if(checks_types & expected_count.not_equals(count))
        with f.loop(0, count) as n:
            given = f.call(POINTER, "PySequence_GetItem", inputs, n)
            self._keep_alive(n, given)
            expected = type_cursor.get()
            array = StackSlot(f, given)

            # A NumPy scalar, an instance of a subclass, or an array without the required flags is converted in Python.
            flags = f.if_else(
                checks_types, lambda: expected.load().convert("trunc", "i32"), lambda: f.constant("i32", "0")
            )
            is_ndarray = (given + _OBJECT_TYPE).load(POINTER).equals(self.ndarray_type)
            is_usable = f.if_else(
                is_ndarray, lambda: ((given + _ARRAY_FLAGS).load("i32") & flags).equals(flags), lambda: is_ndarray
            )
            with f.unless(is_usable):
                array.set(f.call(POINTER, "PyObject_CallOneArg", self.as_contiguous_array, given))
                self._keep_alive(n, array.get())
                self._return_none_if((array.get() + _OBJECT_TYPE).load(POINTER).not_equals(self.ndarray_type))

            (self.addresses + 8 + n * 8).store((array.get() + _ARRAY_DATA).load())
            with f.when(checks_types):
                ndim = self._check_type(array, expected)
                type_cursor.set(expected + _INPUT_SHAPE + ndim * 8)

    def _check_type(self, array: StackSlot, expected: Register) -> Register:
        """Compare the array's dtype and shape with the input type that `expected` points to, and return its rank."""
        f = self.f
        dtypes = [address.load(POINTER) for address in (array.get() + _ARRAY_DTYPE, expected + _INPUT_DTYPE)]
        ndim = (expected + _INPUT_NDIM).load()
        dtypes_are_equal = f.call("i32", "PyObject_RichCompareBool", *dtypes, f.constant("i32", str(_PY_EQ)))
        self._return_none_if(dtypes_are_equal.not_equals(1))
        self._return_none_if((array.get() + _ARRAY_NDIM).load("i32").convert("sext", INT).not_equals(ndim))
        with f.loop(0, ndim * 8, 8) as offset:
            size = ((array.get() + _ARRAY_SHAPE).load(POINTER) + offset).load()
            self._return_none_if(size.not_equals((expected + _INPUT_SHAPE + offset).load()))
        return ndim

    def _allocate_arrays(self, factories: Register, input_count: Register, array_count: Register) -> None:
        f = self.f
        with f.loop(input_count, array_count) as n:
            factory = f.call(POINTER, "PySequence_GetItem", factories, n - input_count)
            array = f.call(POINTER, "PyObject_CallNoArgs", factory)
            f.call("void", "Py_DecRef", factory)
            self._keep_alive(n, array)
            (self.addresses + 8 + n * 8).store((array + _ARRAY_DATA).load())

    def _run_commands(self) -> Register:
        f = self.f

        def run() -> Register:
            return f.call(INT, "run_commands", self.words, self.addresses)

        def run_without_gil() -> Register:
            thread_state = f.call(POINTER, "PyEval_SaveThread")
            status = run()
            f.call("void", "PyEval_RestoreThread", thread_state)
            return status

        return f.if_else(_header_field(self.words, "releases_gil").equals(0), run, run_without_gil)


def _check_bounds_kernel() -> Function:
    """Return `check_bounds`, a kernel that has Python raise an error if `least < low` or `greatest > high`.

    Its arguments are two words for `call_python`, and then `least`, `greatest`, `low` and `high`.
    """
    f = kernel_function("check_bounds")
    arguments = f.parameters[0]
    least, greatest = (arguments.load_word(n, POINTER).load() for n in (2, 3))
    low, high = (arguments.load_word(n) for n in (4, 5))
    with f.when((least < low) | (greatest > high)):
        (arguments + 16).store(least)
        (arguments + 24).store(greatest)
        f.ret(f.call(INT, "call_python", *f.parameters))
    f.ret(0)
    return f


def _call_python_kernel() -> Function:
    """Return `call_python`, a kernel that calls its first argument, a Python object, with the address of its second.

    A ctypes callback would swallow a Ctrl-C that arrives on entry, and the program would go on without the call.
    """
    f = kernel_function("call_python")
    arguments = f.parameters[0]
    gil_state = f.call("i32", "PyGILState_Ensure")
    address = f.call(POINTER, "PyLong_FromVoidPtr", arguments + 8)
    result = f.call(POINTER, "PyObject_CallOneArg", arguments.load(POINTER), address)
    f.call("void", "Py_DecRef", address)
    f.call("void", "Py_DecRef", result)
    f.call("void", "PyGILState_Release", gil_state)
    has_raised = result.equals(f.constant(POINTER, "null"))
    f.ret(has_raised.convert("sext", INT))  # Sign extension turns true into -1, which is `EXCEPTION_SET`.
    return f


def native_functions(target: Target) -> list[Function]:
    own = [_LaunchEmitter().f, _run_commands_function(), _run_tasks_function(), _check_signals_function()]
    return [*own, _check_bounds_kernel(), _call_python_kernel(), *threads.native_functions(target)]


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("call", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _has_expected_abi() -> bool:
    """Return whether pointers have 64 bits, and an array object has its data pointer where `launch` reads it."""
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        return False
    probe = np.zeros(1)
    data_address: int = probe.ctypes.data
    return ctypes.c_void_p.from_address(id(probe) + _ARRAY_DATA).value == data_address


class Runtime:
    """The loaded native code that all programs share, and the thread pool. A process has a single instance."""

    def __init__(self) -> None:
        if not _has_expected_abi():
            raise RuntimeError("jit needs a 64-bit CPython with NumPy 2")
        self.pool = threads.ThreadPool()
        functions = native_functions(toolchain.host_target())
        api_names = {name for function in functions for name in function.declarations if name.startswith("Py")}
        symbols = {name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0 for name in api_names}
        self.library = toolchain.load(functions, symbols)

        # The functions that the code of loops and conditionals calls by name.
        self.exports = {name: self.library[name] for name in ("run_tasks", "check_signals", "call_python")}

        self._method_def = _PyMethodDef(b"launch", self.library["launch"], _METH_FASTCALL, None)
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
        self.launch: Callable[..., list[np.ndarray] | None] = new_builtin(
            ctypes.addressof(self._method_def), (np.ndarray, _as_contiguous_array, None), None
        )
        # The workers may still be running this code while the interpreter shuts down, so it is never unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def start_workers(self) -> None:
        self.pool.start(self.library["worker"])


runtime = cache(Runtime)
