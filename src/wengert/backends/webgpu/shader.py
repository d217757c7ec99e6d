"""Builds the WGSL source of one compute shader: its bindings, its index arithmetic and its scalar expressions.

WGSL is WebGPU's shading language, and an *adapter* is WebGPU's name for a GPU. A shader sees each buffer as an array of
32-bit *words*. A 64-bit number takes two words, and its variable is a `vec2u` whose `.x` is the low word.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wengert.backends.webgpu import scalars
from wengert.backends.webgpu.library import link
from wengert.compiler.kernels import Access, Buffer, access_of
from wengert.core.dtypes import int32
from wengert.core.ir.scalar import Expr, walk

THREADS = 256  # The number of threads in a workgroup. Every adapter allows this many.
Counters = Mapping[int, str]  # Maps the axis of a loop to the variable that holds the loop's counter.


class Limits(NamedTuple):
    """The limits of an adapter. A buffer that is too large for one binding is bound as several pages."""

    page_words: int  # The most words in one binding, rounded down to a power of two.
    max_bindings: int  # The most bindings in one shader.
    max_groups: int  # The most workgroups along one dimension of a dispatch.

    def page_count(self, buffer: Buffer) -> int:
        """Return the number of bindings that `buffer` takes."""
        return max(math.ceil(buffer.size * scalars.word_count(buffer.dtype) / self.page_words), 1)


@dataclass(eq=False)
class Dispatch:
    """One launch of a shader, on `groups` workgroups."""

    source: str
    buffers: dict[Buffer, bool]  # The buffers in binding order, each with whether the shader writes it.
    groups: int


class Shader:
    """A shader under construction. Its methods take and return WGSL expressions as strings.

    The code may use two variables: `group` is the index of the workgroup, and `thread` the index within the workgroup.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.lines: list[str] = []
        self.declarations: list[str] = []
        self.buffers: dict[Buffer, bool] = {}
        self._variable_ids = itertools.count()

    def emit(self, *lines: str) -> None:
        """Append statements to the body."""
        self.lines += lines

    def let(self, value: str, keyword: str = "let") -> str:
        """Assign `value` to a new variable, and return the variable's name. The keyword "var" makes it mutable."""
        name = f"v{next(self._variable_ids)}"
        self.emit(f"{keyword} {name} = {value};")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Put the statements of the `with` block in braces after `header`, which is an `if` or a loop."""
        self.emit(header + " {")
        yield
        self.emit("}")

    def shared_array(self, element_type: str, size: int) -> str:
        """Declare an array in the workgroup's shared memory, and return its name."""
        name = f"shared{len(self.declarations)}"
        self.declarations.append(f"var<workgroup> {name}: array<{element_type}, {size}>;")
        return name

    def global_thread_index(self) -> str:
        return self.let(f"group * {THREADS} + thread")

    def unravel(self, flat_index: str, sizes: Mapping[int, int]) -> dict[int, str]:
        """Split a row-major index into a counter for each axis in `sizes`, like `np.unravel_index`."""
        counters = {}
        quotient = self.let(f"u32({flat_index})")
        for axis, size in reversed(list(sizes.items())):
            counters[axis] = self.let(f"i32({quotient} % {size}u)")
            quotient = self.let(f"{quotient} / {size}u")
        return counters

    # Memory

    def _bind(self, buffer: Buffer, writes: bool) -> str:
        """Record that the shader uses `buffer`, and return the buffer's name."""
        self.buffers[buffer] = self.buffers.get(buffer, False) or writes
        return f"b{list(self.buffers).index(buffer)}"

    def position(self, access: Access, counters: Counters, dynamic_offset: str | None = None) -> str:
        """Return the i32 position that `access` addresses, plus the int64 variable `dynamic_offset`.

        An `Access` is a buffer with an offset and a stride for each loop. Positions count elements, not words.
        """
        terms = [f"i32({access.offset})"]
        terms += [f"{name} * {access.strides[axis]}" for axis, name in counters.items() if access.strides[axis]]
        if dynamic_offset:
            terms.append(f"bitcast<i32>({dynamic_offset}.x)")
        return " + ".join(terms)

    def load(self, buffer: Buffer, position: str) -> str:
        name = self._bind(buffer, writes=False)
        index = self.let(f"bitcast<u32>({position})")
        if scalars.word_count(buffer.dtype) == 2:
            bits = f"vec2u(get_{name}(2u * {index}), get_{name}(2u * {index} + 1u))"
        else:
            bits = f"get_{name}({index})"
        return self.let(scalars.from_bits(bits, buffer.dtype))

    def store(self, buffer: Buffer, position: str, value: str) -> None:
        name = self._bind(buffer, writes=True)
        index = self.let(f"bitcast<u32>({position})")
        if scalars.word_count(buffer.dtype) == 2:
            self.emit(f"set_{name}(2u * {index}, {value}.x);", f"set_{name}(2u * {index} + 1u, {value}.y);")
        else:
            self.emit(f"set_{name}({index}, {scalars.to_bits(value, buffer.dtype)});")

    def load_parameter(self, value: int) -> str:
        """Load an i32 from a constant buffer, so that dispatches which differ only in `value` share one shader."""
        return self.load(Buffer(int32, 1, np.array([value], int32)), "0i")

    # Expressions

    def evaluate(self, roots: Sequence[Expr], counters: Counters) -> dict[Expr, str]:
        """Emit the expressions `roots`, and return the variable that holds each of their nodes."""
        variables: dict[Expr, str] = {}
        for node in walk(roots):
            variables[node] = self.let(self._render_node(node, [variables[x] for x in node.args], counters))
        return variables

    def _render_node(self, node: Expr, args: list[str], counters: Counters) -> str:
        if isinstance(node.detail, bytes):  # A constant.
            return scalars.constant(np.frombuffer(node.detail, node.dtype).reshape(()))
        # The node loads an element, or else stands for the element's position, as an int64.
        if (access := access_of(node)) is not None:
            position = self.position(access, counters, *args)
            return self.load(access.buffer, position) if node.opcode == "load" else f"widen_signed({position})"
        if node.opcode in ("cast", "bitcast"):
            convert = scalars.cast if node.opcode == "cast" else scalars.bitcast
            return convert(args[0], node.args[0].dtype, node.dtype)
        if isinstance(node.detail, tuple):  # A call of one of C's complex functions, whose names start with "c".
            raise scalars.unsupported_error(f"complex {node.detail[0][1:]}")
        return scalars.apply_opcode(node.opcode, node.args[-1].dtype, args)

    # The finished source

    def _declare_buffers(self) -> Iterator[str]:
        """Yield the bindings of each buffer, and the functions that get and set one of its words."""
        slots = itertools.count()
        for n, (buffer, is_written) in enumerate(self.buffers.items()):
            pages = [f"b{n}_{page}" for page in range(self.limits.page_count(buffer))]
            mode = "read_write" if is_written else "read"
            for page in pages:
                yield f"@group(0) @binding({next(slots)}) var<storage, {mode}> {page}: array<u32>;"
            read = self._select_page(pages, "word = {};")
            yield f"fn get_b{n}(at: u32) -> u32 {{ var word = 0u; {read} return word; }}"
            if is_written:
                yield f"fn set_b{n}(at: u32, word: u32) {{ {self._select_page(pages, '{} = word;')} }}"

    def _select_page(self, pages: list[str], template: str) -> str:
        """Return an if-else chain that runs the statement `template` on word `at`, in the page that holds that word."""
        size = self.limits.page_words
        *earlier, last = [template.format(f"{page}[at - {n * size}u]") for n, page in enumerate(pages)]
        branches = [f"if at < {n * size}u {{ {statement} }}" for n, statement in enumerate(earlier, 1)]
        return " else ".join([*branches, f"{{ {last} }}"])

    def dispatch(self, groups: int) -> Dispatch:
        """Finish the shader, and return its launch on `groups` workgroups."""
        bindings = sum(map(self.limits.page_count, self.buffers))
        if bindings > self.limits.max_bindings:
            page_mib = 4 * self.limits.page_words // 2**20
            raise MemoryError(
                f"a kernel needs {bindings} bindings of {page_mib} MiB, but this adapter allows "
                f"{self.limits.max_bindings}; use smaller tensors"
            )
        # The grid of workgroups has two dimensions, and may be slightly too large. Its z coordinate is always zero,
        # which the shader compiler cannot know. Adding `runtime_zero` therefore keeps a constant from being folded.
        prologue = [
            "var<private> runtime_zero: u32;",
            f"@compute @workgroup_size({THREADS})",
            "fn main(@builtin(workgroup_id) group_id: vec3u, @builtin(num_workgroups) grid: vec3u,",
            "        @builtin(local_invocation_index) thread_id: u32) {",
            "runtime_zero = group_id.z;",
            "let group = i32(group_id.x + group_id.y * grid.x);",
            "let thread = i32(thread_id);",
            f"if group >= {groups} {{ return; }}",
        ]
        source = "\n".join([*self._declare_buffers(), *self.declarations, *prologue, *self.lines, "}"])
        # `link` adds the helper functions that the source calls, from the `.wgsl` files.
        return Dispatch(link(source), self.buffers, groups)
