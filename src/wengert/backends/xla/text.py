"""Writing StableHLO in MLIR's generic syntax, which changes least from version to version."""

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

_LARGE = 1024  # elements, from which a constant may become a parameter


def element(dtype: DType) -> str:
    if dtype.kind == "c":
        return f"complex<{element(real_of(dtype))}>"
    return {"b": "i1", "V": "bf16"}.get(dtype.kind) or f"{dtype.kind.replace('u', 'ui')}{8 * dtype.itemsize}"


def spelled(type: ArrayType) -> str:
    return f"tensor<{''.join(f'{size}x' for size in type.shape)}{element(type.dtype)}>"


def listed(numbers: Iterable[int]) -> str:
    return f"[{', '.join(map(str, numbers))}]"


def integers(numbers: Iterable[int]) -> str:
    """An attribute that is a list."""
    return f"array<i64{': ' * bool(inside := listed(numbers)[1:-1])}{inside}>"


def integer(number: int) -> str:
    return f"{number} : i64"


def dense(array: np.ndarray) -> str:
    """An attribute that is an array. Floats go by their bytes, which keeps each NaN and zero."""
    if not array.size:
        body = ""
    elif array.dtype.kind == "b" or (array.dtype.kind in "iu" and array.size <= _LARGE):
        body = str(array.tolist()).lower()
    else:
        body = f'"0x{array.tobytes().hex().upper()}"'
    return f"dense<{body}> : {spelled(type_of(array))}"


class Origin(NamedTuple):
    opcode: str = "parameter"
    operands: Sequence[Hlo] = ()
    attributes: Mapping[str, str] = {}


_PARAMETER = Origin()


class Hlo(Tracer):
    """A value of the function that is being written."""

    __slots__ = ("name", "origin")
    level: Writer

    def __init__(self, level: Writer, name: str, type: ArrayType, origin: Origin) -> None:
        self.level, self.name, self.origin = level, name, origin
        self.shape, self.dtype = type

    def then(self, opcode: str, *others: Value, gives: ArrayType | None = None, **attributes: str) -> Hlo:
        """An op with this as its first operand, and by default a result of the same type."""
        return self.level.emit(opcode, [self, *others], [gives or type_of(self)], **attributes)[0]

    def shaped(self, shape: Iterable[int]) -> ArrayType:
        return ArrayType(tuple(shape), self.dtype)


class Writer(Interpreter):
    """Writes one function, for a `platform` of XLA or else to stand alone.

    For a platform, large constants become its last parameters, and are listed in `hoisted`.
    """

    def __init__(self, platform: str | None) -> None:
        super().__init__("StableHLO")
        self.platform = platform
        self.hoisted: dict[int, tuple[np.ndarray, Hlo]] = {}
        self._numbers = itertools.count()
        self._lines: list[str] = []
        self._known: dict[Hashable, tuple[Value, Hlo]] = {}  # what stands for a value in the open region

    def fresh(self, type: ArrayType, origin: Origin = _PARAMETER) -> Hlo:
        return Hlo(self, f"%v{next(self._numbers)}", type, origin)

    def emit(
        self,
        opcode: str,
        operands: Sequence[Value],
        types: Sequence[ArrayType],
        regions: Sequence[str] = (),
        /,
        **attributes: str,
    ) -> list[Hlo]:
        args = list(map(self.lifted, operands))
        results = [self.fresh(type, Origin(opcode, args, attributes)) for type in types]
        line = f'"{opcode if "." in opcode else "stablehlo." + opcode}"({", ".join(x.name for x in args)})'
        line += f" ({', '.join(regions)})" * bool(regions)
        line += f" {{{', '.join(f'{key} = {value}' for key, value in attributes.items())}}}" * bool(attributes)
        line += f" : ({_types(args)}) -> ({_types(results)})"
        self._lines.append(f"{', '.join(x.name for x in results)} = {line}" if results else line)
        return results

    def lifted(self, x: Value) -> Hlo:
        if isinstance(x, Hlo):
            return self._known.get(id(x), (x, x))[1]
        array = np.asarray(x)
        if (known := self._known.get(id(x)) or self.hoisted.get(id(x))) is not None:
            return known[1]
        if (core := unbroadcast(array)).shape != array.shape:
            return self.lifted(Broadcast(array.shape)(self.lifted(core)))
        if self.platform and array.size > _LARGE:
            return self.hoisted.setdefault(id(array), (array, self.fresh(type_of(array))))[1]
        key = id(array) if array.ndim else (array.dtype, array.tobytes())
        if key not in self._known:
            self._known[key] = array, self.emit("constant", [], [type_of(array)], value=dense(array))[0]
        return self._known[key][1]

    def replace(self, x: Hlo, new: Value) -> Hlo:
        """Have all later ops of this region take `new` for `x`."""
        self._known[id(x)] = x, self.lifted(new)
        return self.lifted(x)

    def _block(self, args: list[Hlo], body: Callable[..., Sequence[Value]], ending: str) -> tuple[str, list[Hlo]]:
        outer, self._lines, self._known = (self._lines, self._known), [], {}
        results = list(map(self.lifted, body(*args)))
        self.emit(ending, results, [])
        text = "\n".join(self._lines)
        self._lines, self._known = outer
        return "  " + text.replace("\n", "\n  "), results

    def region(self, types: Sequence[ArrayType], body: Callable[..., Sequence[Value]]) -> str:
        args = list(map(self.fresh, types))
        label = f"^entry({', '.join(map(_declared, args))}):\n" * bool(args)
        return f"{{\n{label}{self._block(args, body, 'return')[0]}\n}}"

    def module(
        self, types: Sequence[ArrayType], body: Callable[..., Sequence[Value]], aliases: dict[int, int], replicas: int
    ) -> str:
        """`aliases` has, for some parameters, the result that takes over the memory of each."""
        args = list(map(self.fresh, types))
        text, results = self._block(args, body, "func.return")
        parameters = [
            _declared(x) + (f" {{tf.aliasing_output = {aliases[n]} : i32}}" if n in aliases else "")
            for n, x in enumerate([*args, *[x for _, x in self.hoisted.values()]])
        ]
        counts = f" attributes {{mhlo.num_partitions = 1 : i32, mhlo.num_replicas = {replicas} : i32}}" * (replicas > 1)
        return (
            f"module{counts} {{\nfunc.func @main({', '.join(parameters)}) -> ({_types(results)}) {{\n{text}\n}}\n}}\n"
        )


def _types(values: Iterable[Value]) -> str:
    return ", ".join(spelled(type_of(x)) for x in values)


def _declared(x: Hlo) -> str:
    return f"{x.name}: {spelled(type_of(x))}"
