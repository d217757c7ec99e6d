"""Emits the steps that write to buffers, and decides when a buffer may be overwritten.

A variable's value is a `LazyArray`, whose loads run only when a later step evaluates it. Overwriting a buffer would
change the value of each variable that still loads from it. These *readers* are therefore *detached* first: the elements
that they load from the buffer are copied elsewhere.

An argument `consumed` lists operands of the current equation whose loads the caller takes care of. At its last use,
such an operand does not count as a reader. A *nest* is a `LoopNest`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from wengert.compiler.kernels import Access, Buffer, LoopNest, Step, Store, access_of, dense_access, load
from wengert.compiler.lazy_arrays import LazyArray, dense_view, replace_nodes
from wengert.core.ir.program import Atom, Literal
from wengert.core.ir.scalar import Expr, literal, walk
from wengert.core.sizes.numbers import estimate
from wengert.core.values import ArrayType
from wengert.utils.source_info import SourceLocation


class Emitter:
    """The steps and the buffers of one program, which may be the body of a loop or a branch.

    Args:
        last_use: The position of the last equation that reads each variable.
        results: The buffers in which a body must leave its outputs. The body may overwrite them at any time.
        unwritten: The buffers among `results` that no earlier step has used.
        destinations: The buffer among `results` in which each variable is best stored, because that saves a copy.

    Attributes:
        steps: The steps that have been emitted so far.
        values: The array of each variable that has been lowered.
        temporaries: The buffers that this program may overwrite, or hand out as outputs.
        moves: Maps each buffer of `results` that is filled by copying a whole buffer to the source of that copy.
        position: The position of the equation that is being lowered.
        location: The source location of that equation.
    """

    def __init__(
        self,
        last_use: Mapping[Atom, int],
        results: Sequence[Buffer],
        unwritten: Collection[Buffer],
        destinations: Mapping[Atom, Buffer],
    ) -> None:
        self.last_use = last_use
        self.results = results
        self.unwritten = set(unwritten)
        self.destinations = destinations
        self.steps: list[Step] = []
        self.values: dict[Atom, LazyArray] = {}
        self.temporaries = set(results)
        self.moves: dict[Buffer, Buffer] = {}
        self.position = 0
        self.location: SourceLocation | None = None
        self._readers: defaultdict[Buffer, dict[Atom, None]] = defaultdict(dict)
        self._loaded_buffers: dict[Expr, frozenset[Buffer]] = {}

    # Variables

    def bind(self, var: Atom, array: LazyArray) -> None:
        self.values[var] = array
        for buffer in self.buffers_read_by(array):
            self._readers[buffer][var] = None

    def read(self, atom: Atom) -> LazyArray:
        """Return the array of a variable or a literal. A literal that is not a scalar gets a constant buffer."""
        if isinstance(atom, Literal) and atom not in self.values:
            shape, dtype = atom.type
            if not shape:
                return LazyArray(literal(atom.value, dtype), ())
            data = np.require(atom.value, requirements=("C_CONTIGUOUS", "ALIGNED"))
            self.values[atom] = dense_view(Buffer(dtype, atom.type.size, data), shape)
        return self.values[atom]

    def is_last_use(self, atom: Atom) -> bool:
        return self.last_use.get(atom) == self.position

    def buffers_read_by(self, x: LazyArray) -> frozenset[Buffer]:
        """Return the buffers from which `x` loads. Each node is visited only once for the whole program."""
        known = self._loaded_buffers
        for node in walk([x.expr], lambda node: () if node in known else node.args):
            if node not in known:
                access = access_of(node) if node.opcode == "load" else None
                known[node] = frozenset([access.buffer] if access else ()).union(*[known[arg] for arg in node.args])
        return known[x.expr]

    def loads_from(self, buffer: Buffer, x: LazyArray) -> list[Expr]:
        if buffer not in self.buffers_read_by(x):
            return []
        return [node for node in walk([x.expr]) if (access := access_of(node)) and access.buffer is buffer]

    def _live_readers(self, buffer: Buffer, consumed: Collection[Atom]) -> list[Atom]:
        """Return the variables that load from `buffer` and are still needed, except for the `consumed` operands."""
        self._readers[buffer] = readers = {
            var: None
            for var in self._readers[buffer]
            if self.last_use.get(var, -1) >= self.position and buffer in self.buffers_read_by(self.values[var])
        }
        return [var for var in readers if not (var in consumed and self.is_last_use(var))]

    # New buffers

    def allocate(self, type: ArrayType) -> Buffer:
        buffer = Buffer(type.dtype, type.size, None, self.location)
        self.temporaries.add(buffer)
        return buffer

    def copy_to_buffer(self, x: LazyArray, will_be_modified: bool = False) -> Buffer:
        """Emit a nest that stores `x` in a new buffer, in row-major order, and return that buffer.

        `will_be_modified` says that a later step writes to the buffer too, which keeps this nest from being fused.
        """
        buffer = self.allocate(ArrayType(x.shape, x.expr.dtype))
        self.fill({buffer: x}, is_sole_writer=not will_be_modified)
        return buffer

    def fill(self, arrays: Mapping[Buffer, LazyArray], is_sole_writer: bool = False) -> None:
        """Emit one nest that stores arrays of the same shape in their buffers, in row-major order."""
        shape = next(iter(arrays.values())).shape
        if math.prod(shape):
            stores = [Store(dense_access(buffer, shape), x.expr) for buffer, x in arrays.items()]
            self.steps.append(LoopNest(shape, stores, is_sole_writer=is_sole_writer))

    def materialize(self, x: LazyArray) -> LazyArray:
        """Return `x` as a view of a buffer, storing it first if it is not one yet."""
        return x if x.access else dense_view(self.copy_to_buffer(x), x.shape)

    def stored_access(self, x: LazyArray) -> Access:
        """Materialize `x`, and return its access."""
        access = self.materialize(x).access
        assert access is not None
        return access

    def store_private_scalar(self, x: LazyArray) -> Access:
        """Store a scalar in a buffer of its own, which is never overwritten or used as an output."""
        buffer = self.copy_to_buffer(x)
        self.temporaries.remove(buffer)
        return dense_access(buffer, ())

    def store_distinct(self, x: LazyArray) -> LazyArray:
        """Return `x` as a view of a new buffer, which leaves out the axes along which `x` only repeats."""
        distinct = x.without_repeats()
        return LazyArray(dense_view(self.copy_to_buffer(distinct), distinct.shape).expr, x.shape)

    def detach(self, x: LazyArray, loads: Sequence[Expr]) -> LazyArray:
        """Return `x` with these `loads` redirected to copies of their elements. If `x` is smaller, copy `x` instead."""
        if not loads:
            return x
        if _count_loaded(x, loads) >= estimate(math.prod(x.shape)):
            return dense_view(self.copy_to_buffer(x), x.shape)
        copies = {node: self.store_distinct(LazyArray(node, x.shape)).expr for node in loads}
        return LazyArray(replace_nodes(x.expr, copies), x.shape)

    # Reusing buffers

    def as_temporary(self, x: LazyArray) -> Buffer | None:
        """Return the temporary buffer whose elements are exactly those of `x` in row-major order, if there is one."""
        access = x.access
        if access and access.buffer in self.temporaries and access.buffer.size == math.prod(x.shape):
            return access.buffer if access == dense_access(access.buffer, x.shape) else None
        return None

    def take_over(self, atom: Atom, consumed: Collection[Atom] = ()) -> Buffer | None:
        """Return the buffer of an operand at its last use, for the equation to overwrite, or else None.

        The buffer's readers are detached, so the caller must `read` the other operands afterward. If detaching is more
        work than copying the buffer, the result is None.
        """
        buffer = self.as_temporary(self.read(atom)) if self.is_last_use(atom) else None
        if buffer is None:
            return None
        loads = {
            var: self.loads_from(buffer, self.values[var]) for var in self._live_readers(buffer, [atom, *consumed])
        }
        work = sum(min(_count_loaded(self.values[var], x), estimate(var.type.size)) for var, x in loads.items())
        copies = 2 if buffer in self.results else 1  # A copy of a result would have to be copied back.
        if work > copies * estimate(buffer.size):
            return None
        for var, nodes in loads.items():
            self.bind(var, self.detach(self.values[var], nodes))
        return buffer

    def free_destination(self, var: Atom, consumed: Collection[Atom] = ()) -> Buffer | None:
        """Return the destination of `var`, or None if it has none or a variable not in `consumed` still reads it."""
        buffer = self.destinations.get(var)
        return None if buffer is None or self._live_readers(buffer, consumed) else buffer

    def buffer_for(self, var: Atom) -> Buffer:
        """Return a buffer that no operand of the equation reads, for its result `var`."""
        buffer = self.free_destination(var) or self.allocate(var.type)
        self.unwritten.discard(buffer)
        return buffer

    def store_at_destination(self, var: Atom, x: LazyArray, consumed: Collection[Atom] = ()) -> Buffer | None:
        """Store `x` in the destination of `var` and return that buffer, or return None if it is in use."""
        buffer = self.free_destination(var, consumed)
        if buffer is None or self._loads_of_other_elements(buffer, x):
            return None
        self._fill_results({buffer: x})
        return buffer

    def copy_for(self, result: Atom, operand: Atom, consumed: Collection[Atom] = ()) -> Buffer:
        """Return a copy of `operand`, which the equation will modify to get `result`."""
        x = self.read(operand)
        return self.store_at_destination(result, x, consumed) or self.copy_to_buffer(x, will_be_modified=True)

    def write(self, target: Access, x: LazyArray, dynamic_offset: Expr | None = None, add: bool = False) -> None:
        """Emit a nest that writes `x` into an existing buffer, or with `add`, adds `x` to the elements there."""
        if math.prod(x.shape):
            value = load(target, dynamic_offset) + x.expr if add else x.expr
            self.steps.append(
                LoopNest(x.shape, [Store(target, value, dynamic_offset=dynamic_offset)], is_sole_writer=False)
            )

    # The end of the program

    def output_buffer(self, x: LazyArray) -> Buffer:
        """Return a buffer that holds `x` in row-major order, and that is not shared with another output."""
        buffer = self.as_temporary(x) or self.copy_to_buffer(x)
        self.temporaries.remove(buffer)
        return buffer

    def write_results(self, arrays: Sequence[LazyArray]) -> None:
        """Store a body's outputs in `results`, without overwriting an element that an output still has to load."""
        pending = {
            buffer: x for buffer, x in zip(self.results, arrays, strict=True) if self.as_temporary(x) is not buffer
        }
        while pending:
            group = self._next_group(pending)
            for buffer, x in pending.items():
                for written in group:
                    find_loads = self._loads_of_other_elements if buffer in group else self.loads_from
                    pending[buffer] = x = self.detach(x, find_loads(written, x))
            self.moves.update((buffer, source) for buffer in group if (source := self.as_temporary(pending[buffer])))
            self._fill_results({buffer: pending.pop(buffer) for buffer in group})

    def _next_group(self, pending: Mapping[Buffer, LazyArray]) -> list[Buffer]:
        """Return the result buffers to fill next, in one nest.

        That is one buffer that no other pending output loads from, or else all pending buffers of one shape. Scalars
        come last.
        """
        loaded = {other for buffer, x in pending.items() for other in self.buffers_read_by(x) if other is not buffer}
        arrays = [buffer for buffer, x in pending.items() if x.shape]
        for buffer in arrays:
            if buffer not in loaded:
                return [buffer]
        shape = pending[arrays[0]].shape if arrays else ()
        return [buffer for buffer, x in pending.items() if x.shape == shape]

    def _fill_results(self, arrays: Mapping[Buffer, LazyArray]) -> None:
        self.fill(arrays, is_sole_writer=self.unwritten.issuperset(arrays))
        self.unwritten.difference_update(arrays)

    def _loads_of_other_elements(self, buffer: Buffer, x: LazyArray) -> list[Expr]:
        """Return the loads of `x` that would see new elements while a nest of the shape of `x` fills `buffer`."""
        if math.prod(x.shape) == 1:  # An iteration does all of its loads before its stores.
            return []
        own_element = dense_access(buffer, x.shape)
        return [node for node in self.loads_from(buffer, x) if node.args or node.detail != own_element]


def _count_loaded(x: LazyArray, loads: Sequence[Expr]) -> int:
    """Estimate the number of elements that these `loads` of `x` read, without counting those that are broadcast."""
    return sum(estimate(math.prod(LazyArray(node, x.shape).without_repeats().shape)) for node in loads)
