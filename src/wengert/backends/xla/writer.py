"""Writes StableHLO text. It uses MLIR's generic op syntax, which changes least from version to version."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wengert.core.dtypes import DType, real_of
from wengert.core.op import Interpreter
from wengert.core.values import ArrayType, Tracer, Value, type_of
from wengert.interpreters.staging import unbroadcast
from wengert.ops.broadcasting import Broadcast

_MAX_SMALL_CONSTANT_SIZE = 1024  # A constant with more elements becomes a parameter, or is written in hexadecimal.

# Writes the ops of a function or region: it takes the parameters, and returns the results.
BlockFunction = Callable[..., Sequence[Value]]


def _element_type(dtype: DType) -> str:
    match dtype.kind:
        case "c":
            return f"complex<{_element_type(real_of(dtype))}>"
        case "b":
            return "i1"
        case "V":  # NumPy gives bfloat16 this kind.
            return "bf16"
    prefix = "ui" if dtype.kind == "u" else dtype.kind
    return f"{prefix}{8 * dtype.itemsize}"


def _tensor_type(x: Value) -> str:
    sizes = "".join(f"{size}x" for size in x.shape)
    return f"tensor<{sizes}{_element_type(x.dtype)}>"


def _type_list(values: Iterable[Value]) -> str:
    return ", ".join(map(_tensor_type, values))


def _name_list(values: Iterable[Hlo]) -> str:
    return ", ".join(x.name for x in values)


def _declaration(x: Hlo) -> str:
    return f"{x.name}: {_tensor_type(x)}"


def format_list(numbers: Iterable[int]) -> str:
    return f"[{', '.join(map(str, numbers))}]"


def int_attribute(number: int) -> str:
    return f"{number} : i64"


def ints_attribute(numbers: Iterable[int]) -> str:
    items = ", ".join(map(str, numbers))
    return f"array<i64: {items}>" if items else "array<i64>"


def dense_attribute(array: np.ndarray) -> str:
    """Format an array. Floats are written as their bytes, which preserves NaN payloads and the sign of zero."""
    if not array.size:
        elements = ""
    elif array.dtype.kind == "b" or (array.dtype.kind in "iu" and array.size <= _MAX_SMALL_CONSTANT_SIZE):
        elements = str(array.tolist()).lower()
    else:
        elements = f'"0x{array.tobytes().hex().upper()}"'
    return f"dense<{elements}> : {_tensor_type(array)}"


class Producer(NamedTuple):
    """The StableHLO op that computes a value."""

    opcode: str = "parameter"
    operands: Sequence[Hlo] = ()
    attributes: Mapping[str, str] = {}


_PARAMETER = Producer()


class Hlo(Tracer):
    """An SSA value of the StableHLO function that is being written. Applying a wengert op to it writes more text."""

    __slots__ = ("name", "producer")
    level: Writer

    def __init__(self, level: Writer, name: str, type: ArrayType, producer: Producer) -> None:
        self.level, self.name, self.producer = level, name, producer
        self.shape, self.dtype = type

    def emit(self, opcode: str, *others: Value, result_type: ArrayType | None = None, **attributes: str) -> Hlo:
        """Write an op whose first operand is this value. By default, its one result has the type of this value."""
        return self.level.emit(opcode, [self, *others], [result_type or type_of(self)], **attributes)[0]

    def type_with_shape(self, shape: Iterable[int]) -> ArrayType:
        return ArrayType(tuple(shape), self.dtype)


class Writer(Interpreter):
    """Writes a module with one function.

    Attributes:
        platform: The XLA platform that will compile the module, such as "cpu". None asks for a self-contained module
            for export, which keeps all its constants and has no workarounds for XLA's optimizer.
        hoisted_constants: The large constants, which become the function's last parameters. It maps the `id` of each
            array to the array and its parameter.
    """

    def __init__(self, platform: str | None) -> None:
        super().__init__("StableHLO")
        self.platform = platform
        self.hoisted_constants: dict[int, tuple[np.ndarray, Hlo]] = {}
        self._value_ids = itertools.count()
        self._lines: list[str] = []
        # The SSA value that stands for each constant, or replaced value, in the current block. An entry also holds the
        # original, so that no other object can take the `id` that is its key.
        self._substitutes: dict[Hashable, tuple[Value, Hlo]] = {}

    def _new_value(self, type: ArrayType, producer: Producer = _PARAMETER) -> Hlo:
        return Hlo(self, f"%v{next(self._value_ids)}", type, producer)

    def emit(
        self,
        opcode: str,
        operands: Sequence[Value],
        result_types: Sequence[ArrayType],
        regions: Sequence[str] = (),
        /,
        **attributes: str,
    ) -> list[Hlo]:
        """Write an op, and return its results. An opcode without a dialect belongs to `stablehlo`."""
        args = list(map(self.as_hlo, operands))
        results = [self._new_value(type, Producer(opcode, args, attributes)) for type in result_types]
        qualified_opcode = opcode if "." in opcode else f"stablehlo.{opcode}"
        line = f'"{qualified_opcode}"({_name_list(args)})'
        if regions:
            line += f" ({', '.join(regions)})"
        if attributes:
            line += " {" + ", ".join(f"{key} = {value}" for key, value in attributes.items()) + "}"
        line += f" : ({_type_list(args)}) -> ({_type_list(results)})"
        self._lines.append(f"{_name_list(results)} = {line}" if results else line)
        return results

    def as_hlo(self, x: Value) -> Hlo:
        """Return the SSA value that stands for `x`. A NumPy array becomes a constant or a hoisted parameter."""
        if isinstance(x, Hlo):
            return self._substitutes.get(id(x), (x, x))[1]
        array = np.asarray(x)
        if (known := self._substitutes.get(id(x)) or self.hoisted_constants.get(id(x))) is not None:
            return known[1]
        if (compact := unbroadcast(array)).shape != array.shape:
            return self.as_hlo(Broadcast(array.shape)(self.as_hlo(compact)))
        is_for_export = self.platform is None
        if not is_for_export and array.size > _MAX_SMALL_CONSTANT_SIZE:
            return self.hoisted_constants.setdefault(id(array), (array, self._new_value(type_of(array))))[1]
        key = id(array) if array.ndim else (array.dtype, array.tobytes())  # Equal scalars share one constant.
        if key not in self._substitutes:
            (constant,) = self.emit("constant", [], [type_of(array)], value=dense_attribute(array))
            self._substitutes[key] = array, constant
        return self._substitutes[key][1]

    def replace_later_uses(self, old: Hlo, new: Value) -> Hlo:
        """Make all later ops of the current block take `new` in place of `old`, and return `new`."""
        self._substitutes[id(old)] = old, self.as_hlo(new)
        return self.as_hlo(old)

    def _write_block(self, parameters: list[Hlo], body: BlockFunction, terminator: str) -> tuple[str, list[Hlo]]:
        """Return the indented text of the ops that `body` writes, and the block's results."""
        outer_lines, outer_substitutes = self._lines, self._substitutes
        self._lines, self._substitutes = [], {}
        results = list(map(self.as_hlo, body(*parameters)))
        self.emit(terminator, results, [])
        text = "\n".join(self._lines)
        self._lines, self._substitutes = outer_lines, outer_substitutes
        return "  " + text.replace("\n", "\n  "), results

    def region(self, parameter_types: Sequence[ArrayType], body: BlockFunction) -> str:
        """Return the text of a region, such as the body of a loop, to pass to `emit`."""
        parameters = list(map(self._new_value, parameter_types))
        label = f"^entry({', '.join(map(_declaration, parameters))}):\n" if parameters else ""
        text, _ = self._write_block(parameters, body, "return")
        return f"{{\n{label}{text}\n}}"

    def module(
        self, parameter_types: Sequence[ArrayType], body: BlockFunction, aliases: Mapping[int, int], replicas: int
    ) -> str:
        """Return the text of a module whose function `main` is `body`.

        `aliases` maps the position of each donated parameter to the position of the result that reuses its memory.
        """
        parameters = list(map(self._new_value, parameter_types))
        text, results = self._write_block(parameters, body, "func.return")
        parameters += [parameter for _, parameter in self.hoisted_constants.values()]
        declarations = list(map(_declaration, parameters))
        for parameter, result in aliases.items():
            declarations[parameter] += f" {{tf.aliasing_output = {result} : i32}}"
        header = "module"
        if replicas > 1:
            header += f" attributes {{mhlo.num_partitions = 1 : i32, mhlo.num_replicas = {replicas} : i32}}"
        signature = f"func.func @main({', '.join(declarations)}) -> ({_type_list(results)})"
        return f"{header} {{\n{signature} {{\n{text}\n}}\n}}\n"
