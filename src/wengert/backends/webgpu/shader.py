"""Writes one compute shader: its bindings, its indices and its expressions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wengert.backends.webgpu import scalars
from wengert.backends.webgpu.library import linked
from wengert.compiler.kernels import Access, Buffer, access_of
from wengert.core.ir.scalar import Expr, walk

THREADS = 256  # of a workgroup, which every adapter allows
Counters = Mapping[int, str]  # the name of each loop's counter


class Limits(NamedTuple):
    page: int  # the words that one binding may have: a power of two
    bindings: int
    groups: int  # along one dimension

    def pages(self, buffer: Buffer) -> int:
        return max(math.ceil(buffer.size * scalars.words(buffer.dtype) / self.page), 1)


@dataclass(eq=False)
class Dispatch:
    source: str
    buffers: dict[Buffer, bool]  # each with whether it is written
    groups: int


class Shader:
    """Its code sees `group`, the number of the workgroup, and `thread`, that within it."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.lines, self.declarations = limits, list[str](), list[str]()
        self.buffers: dict[Buffer, bool] = {}
        self._numbers = itertools.count()

    def do(self, *lines: str) -> None:
        self.lines += lines

    def let(self, value: str, keyword: str = "let") -> str:
        name = f"v{next(self._numbers)}"
        self.do(f"{keyword} {name} = {value};")
        return name

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.do(head + " {")
        yield
        self.do("}")

    def shared(self, type: str, count: int) -> str:
        name = f"shared{len(self.declarations)}"
        self.declarations.append(f"var<workgroup> {name}: array<{type}, {count}>;")
        return name

    def unravel(self, flat: str, sizes: Mapping[int, int]) -> dict[int, str]:
        """The counters of some loops, of which the last runs fastest."""
        counters, rest = {}, self.let(f"u32({flat})")
        for axis, size in reversed(list(sizes.items())):
            counters[axis], rest = self.let(f"i32({rest} % {size}u)"), self.let(f"{rest} / {size}u")
        return counters

    # Memory

    def _name(self, buffer: Buffer, writes: bool) -> str:
        self.buffers[buffer] = self.buffers.get(buffer, False) or writes
        return f"b{list(self.buffers).index(buffer)}"

    def position(self, access: Access, counters: Counters, shift: str | None = None) -> str:
        terms = [f"{name} * {access.strides[axis]}" for axis, name in counters.items() if access.strides[axis]]
        return " + ".join([f"i32({access.offset})", *terms, *([f"bitcast<i32>({shift}.x)"] if shift else [])])

    def load(self, buffer: Buffer, position: str) -> str:
        name, at = self._name(buffer, False), self.let(f"bitcast<u32>({position})")
        is_wide = scalars.words(buffer.dtype) == 2
        bits = f"vec2u(get_{name}(2u * {at}), get_{name}(2u * {at} + 1u))" if is_wide else f"get_{name}({at})"
        return self.let(scalars.loaded(bits, buffer.dtype))

    def store(self, buffer: Buffer, position: str, value: str) -> None:
        name, at = self._name(buffer, True), self.let(f"bitcast<u32>({position})")
        if scalars.words(buffer.dtype) == 2:
            self.do(f"set_{name}(2u * {at}, {value}.x);", f"set_{name}(2u * {at} + 1u, {value}.y);")
        else:
            self.do(f"set_{name}({at}, {scalars.stored(value, buffer.dtype)});")

    # Expressions

    def evaluate(self, roots: Sequence[Expr], counters: Counters) -> dict[Expr, str]:
        names: dict[Expr, str] = {}
        for node in walk(roots):
            names[node] = self.let(self._compute(node, [names[x] for x in node.args], counters))
        return names

    def _compute(self, node: Expr, args: list[str], counters: Counters) -> str:
        if isinstance(node.detail, bytes):
            return scalars.constant(np.frombuffer(node.detail, node.dtype).reshape(()))
        if (access := access_of(node)) is not None:
            position = self.position(access, counters, *args)
            return self.load(access.buffer, position) if node.opcode == "load" else f"widen_signed({position})"
        if node.opcode in ("cast", "bitcast"):
            return (scalars.cast if node.opcode == "cast" else scalars.bitcast)(args[0], node.args[0].dtype, node.dtype)
        if isinstance(node.detail, tuple):
            raise scalars.refusal(f"complex {node.detail[0][1:]}")
        return scalars.operate(node.opcode, node.args[-1].dtype, args)

    def _bindings(self) -> Iterator[str]:
        """A buffer that is larger than a binding may be takes several."""
        slots, page = itertools.count(), self.limits.page
        for n, (buffer, writes) in enumerate(self.buffers.items()):
            pages = [f"b{n}_{k}" for k in range(self.limits.pages(buffer))]
            for name in pages:
                mode = "read_write" if writes else "read"
                yield f"@group(0) @binding({next(slots)}) var<storage, {mode}> {name}: array<u32>;"

            def on_its_page(statement: str, pages: list[str] = pages) -> str:
                *first, last = [statement.format(f"{name}[at - {k * page}u]") for k, name in enumerate(pages)]
                return "".join(f"if at < {k * page}u {{ {x} }} else " for k, x in enumerate(first, 1)) + f"{{ {last} }}"

            yield f"fn get_b{n}(at: u32) -> u32 {{ var word = 0u; {on_its_page('word = {};')} return word; }}"
            if writes:
                yield f"fn set_b{n}(at: u32, word: u32) {{ {on_its_page('{} = word;')} }}"

    def dispatch(self, groups: int) -> Dispatch:
        if (needed := sum(map(self.limits.pages, self.buffers))) > self.limits.bindings:
            raise MemoryError(
                f"a kernel needs {needed} bindings of {self.limits.page >> 18} MiB, but this adapter allows "
                f"{self.limits.bindings}; use smaller tensors"
            )
        head = [
            "var<private> unknown: u32;",
            f"@compute @workgroup_size({THREADS})",
            "fn main(@builtin(workgroup_id) place: vec3u, @builtin(num_workgroups) grid: vec3u,",
            "        @builtin(local_invocation_index) within: u32) {",
            "unknown = place.z;",
            "let group = i32(place.x + place.y * grid.x);",
            "let thread = i32(within);",
            f"if group >= {groups} {{ return; }}",
        ]
        source = "\n".join([*self._bindings(), *self.declarations, *head, *self.lines, "}"])
        return Dispatch(linked(source), self.buffers, groups)
