"""Lowers a program to the steps of the kernel IR, and fuses elementwise ops into their users on the way.

Each variable is represented by a `LazyArray`: a scalar expression for one element, whose loads have one stride for
each axis of the variable. An elementwise op extends that expression, and a transpose, slice or reshape changes the
strides. A loop nest is emitted only for a reduction, or for an array that has to be in memory. `kernels.py` defines
the terms: access, loop nest and dynamic offset.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from wengert.compiler.accumulate_products import accumulate_products
from wengert.compiler.demand import analyze_demand
from wengert.compiler.kernels import (
    NO_BUFFER,
    Access,
    BoundsCheckStep,
    Buffer,
    HostCall,
    LoopNest,
    MatmulStep,
    Plan,
    SortStep,
    Step,
    Store,
    StridedView,
    WhileLoop,
    accesses_in,
    collapse_axes,
    dense_access,
    load,
    reshape_mapping,
)
from wengert.compiler.lazy_arrays import (
    LazyArray,
    cost_per_element,
    dense_view,
    indexed_access,
    position_expr,
    shifted_access,
    size_expr,
    slice_access,
)
from wengert.core.dtypes import accumulation_dtype, compute_dtype, float64, int64, is_inexact, uint64
from wengert.core.ir import scalar
from wengert.core.ir.program import Atom, Equation, Literal, Program
from wengert.core.ir.scalar import Expr, literal, select, walk
from wengert.core.ir.verifier import check_pass
from wengert.core.op import MultiOp
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import estimate
from wengert.core.values import ArrayType
from wengert.interpreters.control.loop import Loop
from wengert.ops.broadcasting import Broadcast, Reduction
from wengert.ops.contraction import AddProduct, Matmul
from wengert.ops.convolution import FoldedMatmul, Windows
from wengert.ops.correlation import Correlate
from wengert.ops.cumulative import Cumulative, LinearRecurrence
from wengert.ops.dynamic_slicing import DynamicSlice, DynamicUpdate
from wengert.ops.effects import Effect
from wengert.ops.extrema import ArgExtremum
from wengert.ops.gathering import BoundsCheck, Gather, Scatter, ScatterAdd
from wengert.ops.ordering import ArgSort, Iota
from wengert.ops.pointwise import Elementwise
from wengert.ops.routine import Routine
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.size_values import SizeValue
from wengert.ops.slicing import Assemble, Slice, Update
from wengert.utils.source_info import SourceLocation

_MAX_EXPRESSION_DEPTH = 48  # A deeper expression is stored, as compile time grows faster than a kernel's length.
_MAX_RECOMPUTE_COST = 10  # Up to this many instructions, computing an element again is cheaper than storing it.


def lower(program: Program) -> Plan:
    """Return the plan for a simplified program, in which the only control flow op is `Loop`."""
    inputs = [Buffer(var.type.dtype, var.type.size) for var in program.inputs]
    views = [dense_view(buffer, var.type.shape) for buffer, var in zip(inputs, program.inputs, strict=True)]
    lowering = _Lowering(program, views)
    outputs = lowering.run()
    return Plan(inputs, outputs, lowering.steps)


class _Lowering:
    """The state of lowering one program, or one loop body.

    The first inputs of a loop body are held in the `carry` buffers. The body may overwrite those, and must leave its
    outputs in them.

    Attributes:
        steps: The steps that have been emitted so far.
        values: The array of each variable that has been lowered.
        temporaries: The buffers that this program may overwrite, or hand out as outputs.
        readers: For each buffer, the variables whose expressions load from it.
        position: The position of the equation that is being lowered.
        location: The source location of that equation.
    """

    def __init__(self, program: Program, inputs: Sequence[LazyArray], carry: Sequence[Buffer] = ()) -> None:
        self.program = check_pass("accumulate_products", accumulate_products(program, len(carry)), program)
        self.carry = carry
        self.demand = analyze_demand(self.program)
        self.steps: list[Step] = []
        self.values: dict[Atom, LazyArray] = dict(zip(program.inputs, inputs, strict=True))
        self.temporaries: set[Buffer] = set(carry)
        self.readers: defaultdict[Buffer, list[Atom]] = defaultdict(list)
        for buffer, var in zip(carry, program.inputs, strict=False):
            self.readers[buffer].append(var)
        self.position = 0
        self.location: SourceLocation | None = None

    def run(self) -> list[Buffer]:
        """Emit the steps for the whole program, and return the buffers that hold its outputs."""
        for position, equation in enumerate(self.program.equations):
            self.position = position
            self.location = equation.location
            arrays = self.lower_multi_op(equation) if isinstance(equation.op, MultiOp) else [self.lower_op(equation)]
            for var, array in zip(equation.results, arrays, strict=True):
                self.define(var, array)
        self.location = None
        results = [self.read(atom) for atom in self.program.outputs]
        if self.carry:
            self.write_carry(results)
            outputs = list(self.carry)
        else:
            outputs = [self.output_buffer(x) for x in results]
        for buffer, atom in zip(outputs, self.program.outputs, strict=True):
            buffer.location = buffer.location or atom.location
        return outputs

    def define(self, var: Atom, array: LazyArray) -> None:
        """Bind `var` to `array`, which is first stored unless it is better to inline it into its users."""
        is_costly = var in self.demand.recomputed and cost_per_element(array) > _MAX_RECOMPUTE_COST
        if is_costly or var in self.demand.stored or array.expr.depth > _MAX_EXPRESSION_DEPTH:
            array = self.materialize(array)
        self.values[var] = array
        for buffer in {access.buffer for access in accesses_in(walk([array.expr]))}:
            self.readers[buffer].append(var)

    def read(self, atom: Atom) -> LazyArray:
        """Return the array of a variable or a literal. A literal that is not a scalar gets a constant buffer."""
        if isinstance(atom, Literal) and atom not in self.values:
            shape, dtype = atom.type
            if not shape:
                return LazyArray(literal(atom.value, dtype), ())
            data = np.require(atom.value, requirements=("C_CONTIGUOUS", "ALIGNED"))
            self.values[atom] = dense_view(Buffer(dtype, atom.type.size, data), shape)
        return self.values[atom]

    def write_carry(self, results: Sequence[LazyArray]) -> None:
        """Copy a loop body's results to the carry. All of them are computed before any of the carry is overwritten."""
        changed = [
            (buffer, x) for buffer, x in zip(self.carry, results, strict=True) if self.as_temporary(x) is not buffer
        ]
        self.temporaries -= set(self.carry)  # A result that is another part of the old carry has to be copied too.
        sources = [self.as_temporary(x) or self.copy_to_buffer(x) for _, x in changed]
        for (buffer, _), source in zip(changed, sources, strict=True):
            self.write(dense_access(buffer, (buffer.size,)), dense_view(source, (source.size,)))

    def lower_op(self, equation: Equation) -> LazyArray:
        """Return the result of an equation that has one result, after emitting any steps that it needs."""
        op, atoms, (result,) = equation
        args = [self.read(atom) for atom in atoms]
        shape = result.type.shape
        if not result.type.size:
            return LazyArray(literal(0, result.type.dtype), shape)
        match op:
            case Elementwise():
                return LazyArray(op.expression(*[x.broadcast(shape).expr for x in args]), shape)
            case Broadcast():
                return args[0].broadcast(shape)
            case Transpose():
                return args[0].reindex(
                    shape, lambda access: access.with_strides(access.strides[axis] for axis in op.axes)
                )
            case Slice():
                return args[0].reindex(shape, lambda access: slice_access(access, op.window))
            case Windows():
                source = self.stored_access(args[0])
                return LazyArray(load(source.with_strides(op.strides(source.strides, shape))), shape)
            case Reshape():
                return self.reshape(args[0], shape)
            case ArgExtremum():
                return self.reshape(self.arg_extremum(op, args[0]), shape)
            case Reduction():
                return self.reshape(self.reduce(args[0], op.axes, op.combine), shape)
            case Matmul():
                a, b = map(self.stored_access, args)
                out = self.allocate(result.type)
                self.steps.append(MatmulStep(shape, args[0].shape[-1], a, b, dense_access(out, shape)))
                return dense_view(out, shape)
            case AddProduct():
                out = self.writable_buffer(atoms)
                a, b = (self.stored_access(self.read(atom)) for atom in atoms[1:])
                self.steps.append(
                    MatmulStep(shape, args[1].shape[-1], a, b, dense_access(out, shape), accumulates=True)
                )
                return dense_view(out, shape)
            case FoldedMatmul():
                return self.multi_axis_product(op, args[0], args[1], result.type)
            case Assemble():
                return self.assemble(op, args, result.type)
            case Update():
                target = self.writable_buffer(atoms)
                self.write(slice_access(dense_access(target, shape), op.window), self.read(atoms[1]))
                return dense_view(target, shape)
            case DynamicSlice():
                return LazyArray(load(*shifted_access(self.stored_access(args[0]), op, args[1:])), shape)
            case DynamicUpdate():
                target = self.writable_buffer(atoms)
                part, *offsets = map(self.read, atoms[1:])
                access, dynamic_offset = shifted_access(dense_access(target, shape), op, offsets)
                self.write(access, part, dynamic_offset)
                return dense_view(target, shape)
            case Gather():
                access, dynamic_offset = indexed_access(self.stored_access(args[0]), args[0].shape, args[1:], shape)
                return LazyArray(load(access, dynamic_offset), shape)
            case Scatter():
                target = self.writable_buffer(atoms)
                updates, *indices = map(self.read, atoms[1:])
                access, dynamic_offset = indexed_access(dense_access(target, shape), shape, indices, updates.shape)
                self.write(access, updates, dynamic_offset, add=isinstance(op, ScatterAdd))
                return dense_view(target, shape)
            case BoundsCheck():
                extremes = [self.reduce(args[0], range(len(shape)), combine) for combine in ("minimum", "maximum")]
                least, greatest = (dense_access(self.copy_to_buffer(self.reshape(x, ())), ()) for x in extremes)
                self.steps.append(BoundsCheckStep(least, greatest, op))
                return args[0]
            case Iota():
                return LazyArray(position_expr(dense_access(NO_BUFFER, shape).strides), shape)
            case SizeValue():
                return LazyArray(size_expr(op.size, 0), shape)
            case Cumulative():
                return self.cumulative(args[0], op.combine)
            case LinearRecurrence():
                return self.cumulative(args[1], "add", factors=args[0])
            case ArgSort():
                return self.argsort(args[0], result.type)
            case Correlate():
                return self.correlate(args[0], args[1], shape)
        raise AssertionError(f"no lowering for {op.name}")

    def lower_multi_op(self, equation: Equation) -> list[LazyArray]:
        """Emit the step for a loop, or for an op that Python has to evaluate, and return the results."""
        op, atoms, results = equation
        args = [self.read(atom) for atom in atoms]
        if isinstance(op, Loop):
            carry = [self.copy_to_buffer(x, will_be_modified=True) for x in args[: op.num_carry]]
            views = [dense_view(buffer, var.type.shape) for buffer, var in zip(carry, results, strict=True)]
            body = _Lowering(op.body, [*views, *map(self.materialize, args[op.num_carry :])], carry)
            body.run()
            self.steps.append(WhileLoop(carry, body.steps, op.trip_count))
            return views
        assert isinstance(op, Routine | Effect)
        inputs = [StridedView(self.stored_access(x), atom.type) for x, atom in zip(args, atoms, strict=True)]
        outputs = [StridedView(dense_access(self.allocate(var.type), var.type.shape), var.type) for var in results]
        self.steps.append(HostCall(op, inputs, outputs))
        return [LazyArray(load(access), type.shape) for access, type in outputs]

    # Buffers

    def allocate(self, type: ArrayType) -> Buffer:
        buffer = Buffer(type.dtype, type.size, None, self.location)
        self.temporaries.add(buffer)
        return buffer

    def copy_to_buffer(self, x: LazyArray, will_be_modified: bool = False) -> Buffer:
        """Emit a nest that stores `x` in a new buffer, in row-major order, and return that buffer.

        `will_be_modified` says that a later step writes to the buffer too, which keeps this nest from being fused.
        """
        buffer = self.allocate(ArrayType(x.shape, x.expr.dtype))
        if buffer.size:
            store = Store(dense_access(buffer, x.shape), x.expr)
            self.steps.append(LoopNest(x.shape, [store], is_sole_writer=not will_be_modified))
        return buffer

    def materialize(self, x: LazyArray) -> LazyArray:
        """Return `x` as a view of a buffer, storing it first if it is not one yet."""
        return x if x.access else dense_view(self.copy_to_buffer(x), x.shape)

    def stored_access(self, x: LazyArray) -> Access:
        """Materialize `x`, and return its access."""
        access = self.materialize(x).access
        assert access is not None
        return access

    def as_temporary(self, x: LazyArray) -> Buffer | None:
        """Return the temporary buffer whose elements are exactly those of `x` in row-major order, if there is one."""
        access = x.access
        if access and access.buffer in self.temporaries and access.buffer.size == math.prod(x.shape):
            return access.buffer if access == dense_access(access.buffer, x.shape) else None
        return None

    def output_buffer(self, x: LazyArray) -> Buffer:
        """Return a buffer that holds `x` in row-major order, and that is not shared with another output."""
        buffer = self.as_temporary(x) or self.copy_to_buffer(x)
        self.temporaries.remove(buffer)
        return buffer

    def writable_buffer(self, args: Sequence[Atom]) -> Buffer:
        """Return a buffer that holds the first of an equation's `args`, and that the equation may overwrite.

        If this is the argument's last use, its own buffer is reused, so that a chain of updates copies nothing. Any
        live variable that still loads from that buffer is stored first, unless that is more work than one copy. Since
        this changes `values`, the caller must `read` the other arguments afterward.
        """
        target, *other_args = args
        last_use = self.demand.last_use
        x = self.read(target)
        is_last_use = last_use.get(target) == self.position and target not in other_args
        if is_last_use and (buffer := self.as_temporary(x)):
            live_readers = [
                var for var in self.readers[buffer] if var is not target and last_use.get(var, 0) >= self.position
            ]
            if estimate(sum(var.type.size for var in live_readers)) < estimate(buffer.size):
                for var in live_readers:
                    copy = self.copy_to_buffer(self.values[var])
                    self.values[var] = dense_view(copy, var.type.shape)
                    self.readers[copy].append(var)
                del self.readers[buffer]
                return buffer
        return self.copy_to_buffer(x, will_be_modified=True)

    def write(self, target: Access, x: LazyArray, dynamic_offset: Expr | None = None, add: bool = False) -> None:
        """Emit a nest that writes `x` into an existing buffer, or with `add`, adds `x` to the elements there."""
        if math.prod(x.shape):
            value = load(target, dynamic_offset) + x.expr if add else x.expr
            self.steps.append(
                LoopNest(x.shape, [Store(target, value, dynamic_offset=dynamic_offset)], is_sole_writer=False)
            )

    # Ops

    def reshape(self, x: LazyArray, shape: Shape) -> LazyArray:
        """Reshape `x` by changing its strides, or by a copy if no strides can express the new shape."""
        if x.shape == shape:
            return x
        translate = reshape_mapping(accesses_in(walk([x.expr])), x.shape, shape)
        return dense_view(self.copy_to_buffer(x), shape) if translate is None else x.reindex(shape, translate)

    def reduce(self, x: LazyArray, axes: Sequence[int], combine: str) -> LazyArray:
        """Reduce `x` over `axes` with the opcode `combine`, keeping those axes with size 1."""
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if not math.prod(x.shape):
            return LazyArray(literal(0, x.expr.dtype), shape)
        if shape == x.shape:
            return x
        term = x.expr.cast(compute_dtype(x.expr.dtype))
        out = self.allocate(ArrayType(shape, term.dtype))
        reduced_loops = frozenset(axis for axis in axes if x.shape[axis] != 1)
        self.steps.append(LoopNest(x.shape, [Store(dense_access(out, shape), term, combine)], reduced_loops))
        return LazyArray(dense_view(out, shape).expr.cast(x.expr.dtype), shape)

    def cumulative(self, x: LazyArray, combine: str, factors: LazyArray | None = None) -> LazyArray:
        """Return the cumulative reduction of `x` along its last axis, computed in place on a copy.

        With `factors`, the running total is multiplied by an element's factor before it is combined with the element.
        """
        dtype = x.expr.dtype
        *batch_shape, length = x.shape
        out = self.copy_to_buffer(LazyArray(x.expr.cast(accumulation_dtype(dtype)), x.shape), will_be_modified=True)
        # The last loop advances by a dynamic offset instead of a stride, which forces its iterations to run in order.
        previous = Access(out, 0, (*dense_access(out, x.shape).strides[:-1], 0))
        current = previous._replace(offset=1)
        iterations = length - 1  # The first element stays as it is.
        counter_stride = 0 if iterations == 1 else 1  # In an `Access`, a loop with a single iteration has stride 0.
        counter = position_expr((*[0] * len(batch_shape), counter_stride))
        total = load(previous, counter)
        if factors is not None:
            total *= load(current._replace(buffer=self.copy_to_buffer(factors)), counter)
        combined = scalar.call(combine, total, load(current, counter))
        self.write(current, LazyArray(combined, (*batch_shape, iterations)), counter)
        return LazyArray(dense_view(out, x.shape).expr.cast(dtype), x.shape)

    def arg_extremum(self, op: ArgExtremum, x: LazyArray) -> LazyArray:
        """Find the extremum in one reduction, and the first index at which it or a NaN occurs in a second."""
        (axis,) = op.axes
        x = self.materialize(x)  # If each reduction computed `x` itself, the two might round differently.
        extremum = self.reduce(x, op.axes, op.combine).broadcast(x.shape)
        # The index is the counter of the loop over `axis`, so only that loop has a stride.
        index = position_expr(tuple(int(n == axis and size != 1) for n, size in enumerate(x.shape)))
        is_extreme = scalar.equal(x.expr, extremum.expr) | scalar.isnan(x.expr)
        candidate = select(is_extreme, index, np.iinfo(int64).max)
        return self.reduce(LazyArray(candidate, x.shape), op.axes, "minimum")

    def argsort(self, x: LazyArray, type: ArrayType) -> LazyArray:
        shape = type.shape
        keys = dense_access(self.copy_to_buffer(LazyArray(_sort_key(x.expr), shape), will_be_modified=True), shape)
        scratch = self.allocate(ArrayType((2, *shape), int64))
        out = self.allocate(type)
        self.steps.append(SortStep(math.prod(shape[:-1]), shape[-1], keys, Access(scratch, 0, ()), Access(out, 0, ())))
        return dense_view(out, shape)

    def correlate(self, x: LazyArray, weights: LazyArray, shape: Shape) -> LazyArray:
        """Sum `x[..., i + k] * weights[..., k]` over `k`, in loops over `(..., i, k)`."""
        x_access = self.stored_access(x)
        weights_access = self.stored_access(weights)
        loops = (*shape, weights.shape[-1])
        *x_batch_strides, x_stride = x_access.strides
        *weights_batch_strides, weights_stride = weights_access.strides
        x_access = x_access.with_strides([*x_batch_strides, *[0 if size == 1 else x_stride for size in loops[-2:]]])
        weights_access = weights_access.with_strides([*weights_batch_strides, 0, weights_stride])
        terms = LazyArray(load(x_access) * load(weights_access), loops)
        return self.reshape(self.reduce(terms, [len(shape)], "add"), shape)

    def multi_axis_product(self, op: FoldedMatmul, a: LazyArray, b: LazyArray, type: ArrayType) -> LazyArray:
        """Emit a matrix product in which the rows and the columns of `a` each span several axes."""
        a_access = self.stored_access(a)
        b_access = self.stored_access(b)
        out = self.allocate(type)
        first_depth_axis = 1 + op.row_ndim
        # If all the axes have size 1, none is left after collapsing, so a single axis of size 1 stands in.
        row_axes = collapse_axes(a.shape[1:first_depth_axis], a_access.strides[1:first_depth_axis]) or [(1, 0)]
        depth_axes = collapse_axes(a.shape[first_depth_axis:], a_access.strides[first_depth_axis:]) or [(1, 0)]
        out_access = dense_access(out, type.shape)
        self.steps.append(MatmulStep(type.shape, b.shape[1], a_access, b_access, out_access, (row_axes, depth_axes)))
        return dense_view(out, type.shape)

    def assemble(self, op: Assemble, parts: Sequence[LazyArray], type: ArrayType) -> LazyArray:
        """Write each part to its window of a new buffer. If the windows do not tile it, add the parts to zeros."""
        if op.tiles:
            out = self.allocate(type)
        else:
            out = self.copy_to_buffer(LazyArray(literal(0, type.dtype), op.shape), will_be_modified=True)
        for window, part in zip(op.windows, parts, strict=True):
            self.write(slice_access(dense_access(out, op.shape), window), part, add=not op.tiles)
        return dense_view(out, op.shape)


def _sort_key(x: Expr) -> Expr:
    """Return an int64 that sorts as `x` does, with -0.0 equal to 0.0 and NaN last."""
    if x.dtype == uint64:
        return x.cast(int64) ^ -(2**63)  # Flipping the top bit turns unsigned order into signed order.
    if not is_inexact(x.dtype):
        return x.cast(int64)
    bits = (x.cast(float64) + 0).bitcast(int64)  # Adding 0 turns -0.0 into 0.0.
    # The bits of negative floats sort in reverse, so all except the sign are flipped.
    return select(scalar.isnan(x), 2**63 - 1, select(bits < 0, bits ^ (2**63 - 1), bits))
