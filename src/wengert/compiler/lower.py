"""Lowers a program to the steps of the kernel IR, and fuses elementwise ops into their users on the way.

Each variable is represented by a `LazyArray`: a scalar expression for one element, whose loads have one stride for
each axis of the variable. An elementwise op extends that expression, and a transpose, slice or reshape changes the
strides. A loop nest is emitted only for a reduction, or for an array that has to be in memory. `kernels.py` defines
the terms: access, loop nest and dynamic offset.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from wengert.compiler.accumulate_products import accumulate_products
from wengert.compiler.alternation import choose_alternates
from wengert.compiler.demand import analyze_demand
from wengert.compiler.emitter import Emitter
from wengert.compiler.in_place import find_destinations, reads_no_other_element, updated_operands
from wengert.compiler.kernels import (
    NO_BUFFER,
    Access,
    BindSize,
    BoundsCheckStep,
    Buffer,
    Conditional,
    HostCall,
    LoopNest,
    MatmulStep,
    Plan,
    SortStep,
    Step,
    Store,
    StridedView,
    TapeStep,
    WhileLoop,
    accesses_in,
    collapse_axes,
    dense_access,
    load,
)
from wengert.compiler.lazy_arrays import (
    LazyArray,
    cost_per_element,
    dense_view,
    indexed_access,
    position_expr,
    shifted_access,
    shifted_window,
    size_expr,
    slice_access,
)
from wengert.compiler.reshaping import reshape_mapping
from wengert.compiler.update_order import order_updates
from wengert.core.dtypes import accumulation_dtype, compute_dtype, float64, int64, is_inexact, uint64
from wengert.core.ir import scalar
from wengert.core.ir.program import Atom, Equation, Program
from wengert.core.ir.scalar import Expr, literal, select, walk
from wengert.core.ir.verifier import check_pass
from wengert.core.op import MultiOp
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import provably_at_most
from wengert.core.values import ArrayType
from wengert.interpreters.control.branch import Branch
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
from wengert.ops.size_values import BoundedSize, SizeValue
from wengert.ops.slicing import Assemble, Slice, Update
from wengert.ops.tape import LoopTape, Pop, Push

_MAX_EXPRESSION_DEPTH = 48  # A deeper expression is stored, as compile time grows faster than a kernel's length.
_MAX_RECOMPUTE_COST = 10  # Up to this many instructions, computing an element again is cheaper than storing it.


def lower(program: Program) -> Plan:
    """Return the plan for a simplified program, in which the only control flow ops are `Loop` and `Branch`."""
    inputs = [Buffer(var.type.dtype, var.type.size) for var in program.inputs]
    views = [dense_view(buffer, var.type.shape) for buffer, var in zip(inputs, program.inputs, strict=True)]
    lowering = _Lowering(program, views)
    outputs = list(map(lowering.output_buffer, lowering.run()))
    _note_locations(outputs, program)
    return Plan(inputs, outputs, lowering.steps)


def _lower_body(
    program: Program, inputs: Sequence[LazyArray], results: Sequence[Buffer], unwritten: Collection[Buffer] = ()
) -> Emitter:
    """Lower a loop's body or a branch, whose steps then leave the program's outputs in `results`."""
    lowering = _Lowering(program, inputs, results, unwritten)
    lowering.write_results(lowering.run())
    _note_locations(results, program)
    return lowering


def _lower_loop(op: Loop, carry: list[Buffer], consts: list[LazyArray]) -> list[Step]:
    """Return the steps for a loop whose initial carry is in the buffers `carry`."""
    carry_vars = op.body.inputs[: op.num_carry]

    def views(buffers: Sequence[Buffer]) -> list[LazyArray]:
        return [dense_view(buffer, var.type.shape) for buffer, var in zip(buffers, carry_vars, strict=True)]

    body = _lower_body(op.body, views(carry) + consts, carry)
    alternates = choose_alternates(carry, body.steps, body.moves)
    count = op.trip_count
    if alternates == carry or count in (0, 1):
        return [WhileLoop(carry, body.steps, count)]
    first = _lower_body(op.body, views(carry) + consts, alternates, set(alternates).difference(carry))
    second = _lower_body(op.body, views(alternates) + consts, carry)
    if type(count) is int:
        return [*body.steps * (count % 2), WhileLoop(carry, first.steps + second.steps, count // 2, alternates=True)]
    continues = first.store_private_scalar(LazyArray(dense_view(carry[0], ()).expr.cast(int64), ()))
    copy_back = _lower_body(Program(carry_vars, (), carry_vars), views(alternates), carry)
    second_step = Conditional(continues, [copy_back.steps, second.steps], carry)
    return [WhileLoop(carry, [*first.steps, second_step], alternates=True)]


def _note_locations(outputs: Sequence[Buffer], program: Program) -> None:
    for buffer, atom in zip(outputs, program.outputs, strict=True):
        buffer.location = buffer.location or atom.location


class _Lowering(Emitter):
    """The state of lowering one program, which may be the body of a loop or a branch.

    Attributes:
        window_reads: The equation of each slice, by the expression of its result.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[LazyArray],
        results: Sequence[Buffer] = (),
        unwritten: Collection[Buffer] = (),
    ) -> None:
        owned = [var for var, x in zip(program.inputs, inputs, strict=True) if x.access and x.access.buffer in results]
        program = check_pass("order_updates", order_updates(program), program)
        self.program = check_pass("accumulate_products", accumulate_products(program, owned), program)
        self.demand = analyze_demand(self.program)
        self.window_reads: dict[Expr, Equation] = {}
        super().__init__(self.demand.last_use, results, unwritten, find_destinations(self.program, results))
        for var, array in zip(program.inputs, inputs, strict=True):
            self.bind(var, array)

    def run(self) -> list[LazyArray]:
        """Emit the steps for all equations, and return the program's outputs."""
        for equation in self.program.equations:
            self.location = equation.location
            arrays = self.lower_multi_op(equation) if isinstance(equation.op, MultiOp) else [self.lower_op(equation)]
            self.position += 1
            for var, array in zip(equation.results, arrays, strict=True):
                self.bind(var, self.store_or_inline(var, array))
        self.location = None
        return [self.read(atom) for atom in self.program.outputs]

    def store_or_inline(self, var: Atom, x: LazyArray) -> LazyArray:
        """Return the array `x` of `var`, which is first stored unless it is better to inline it into its users."""
        if x.access or (x.expr.depth <= _MAX_EXPRESSION_DEPTH and not self.is_worth_storing(var, x)):
            return x
        if x.shape and (buffer := self.store_at_destination(var, x)):
            return dense_view(buffer, x.shape)
        if self.results and var not in self.demand.operands:  # `write_results` can compute it in its destination.
            return x
        return self.materialize(x)

    def is_worth_storing(self, var: Atom, x: LazyArray) -> bool:
        if var in self.demand.stored and not (x.shape and x.window):
            return True
        return var in self.demand.recomputed and cost_per_element(x) > _MAX_RECOMPUTE_COST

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
            case Slice() | DynamicSlice():
                return self.read_window(equation, args)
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
                out = self.buffer_for(result)
                self.steps.append(MatmulStep(shape, args[0].shape[-1], a, b, dense_access(out, shape)))
                return dense_view(out, shape)
            case AddProduct():
                out = self.writable_buffer(equation)
                a, b = (self.stored_access(self.read(atom)) for atom in atoms[1:])
                self.steps.append(
                    MatmulStep(shape, args[1].shape[-1], a, b, dense_access(out, shape), accumulates=True)
                )
                return dense_view(out, shape)
            case FoldedMatmul():
                return self.multi_axis_product(op, args[0], args[1], result.type)
            case Assemble():
                return self.assemble(op, args, result)
            case Update() | DynamicUpdate() | Scatter():
                return dense_view(self.update(equation), shape)
            case Gather():
                source, start = args[0].window or (self.stored_access(args[0]), None)
                access, offset = indexed_access(source, args[0].shape, args[1:], shape)
                if start is not None:
                    offset += start.reindex(shape, lambda x: x.with_strides([0] * len(shape))).expr
                return LazyArray(load(access, offset), shape)
            case BoundsCheck():
                return self.check_bounds(op, args[0])
            case BoundedSize():
                value = self.store_private_scalar(args[0])
                self.steps.append(BindSize(op.symbol, op.capacity, value))
                return LazyArray(load(value), ())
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
        """Emit the steps for an op with any number of results, and return the results."""
        op, atoms, results = equation
        match op:
            case Loop():
                buffers = self.loop(op, atoms, results)
            case Branch():
                buffers = self.branch(op, atoms[0], atoms[1:], results)
            case Push():
                buffers = []
                self.push(op.tape, list(map(self.read, atoms)))
            case Pop():
                buffers = [Buffer(type.dtype, type.size, None, self.location) for type in op.types]
                self.steps.append(TapeStep(op.tape, buffers, is_push=False))
            case _:
                assert isinstance(op, Routine | Effect)
                buffers = [self.allocate(var.type) for var in results]
                inputs = [StridedView(self.stored_access(self.read(atom)), atom.type) for atom in atoms]
                outputs = [
                    StridedView(dense_access(buffer, var.type.shape), var.type)
                    for buffer, var in zip(buffers, results, strict=True)
                ]
                self.steps.append(HostCall(op, inputs, outputs))
        return [dense_view(buffer, var.type.shape) for buffer, var in zip(buffers, results, strict=True)]

    # Loops, branches and tapes

    def loop(self, op: Loop, args: Sequence[Atom], results: Sequence[Atom]) -> list[Buffer]:
        """Emit a loop, and return its carry. The carry reuses the buffers of operands that are not used later."""
        carry: dict[int, Buffer] = {}
        remaining = Counter(args)
        # The operands that have to be copied go first, because they may load from the buffers of the others.
        for n in sorted(range(op.num_carry), key=lambda n: self.as_temporary(self.read(args[n])) is not None):
            remaining[args[n]] -= 1
            copied = [args[m] for m in carry if not remaining[args[m]]]
            if remaining[args[n]]:
                carry[n] = self.copy_for(results[n], args[n])
            else:
                carry[n] = self.take_over(args[n], copied) or self.copy_for(results[n], args[n], [args[n]])
        buffers = [carry[n] for n in range(op.num_carry)]
        self.steps += _lower_loop(op, buffers, [self.shared_with_body(self.read(x)) for x in args[op.num_carry :]])
        return buffers

    def branch(self, op: Branch, index: Atom, operands: Sequence[Atom], results: Sequence[Atom]) -> list[Buffer]:
        """Emit a conditional, and return its result buffers. A result may reuse an operand's buffer at its last use."""
        selector = self.store_private_scalar(LazyArray(self.read(index).expr.cast(int64), ()))
        reused = updated_operands(op)
        holders = {buffer: n for n, x in enumerate(operands) if (buffer := self.as_temporary(self.read(x)))}
        for position, var in enumerate(results):
            if (n := holders.get(self.destinations.get(var, NO_BUFFER))) is not None and n not in reused.values():
                reused.setdefault(position, n)
        taken = {
            position: self.take_over(operands[n], () if index in operands else [index])
            for position, n in reused.items()
            if operands.count(operands[n]) == 1
        }
        buffers = [taken.get(position) or self.buffer_for(var) for position, var in enumerate(results)]
        inputs = [self.shared_with_body(self.read(atom)) for atom in operands]
        unwritten = set(buffers).difference(taken.values(), self.results)
        branches = [_lower_body(program, inputs, buffers, unwritten).steps for program in op.programs]
        self.steps += branches[0] if len(branches) == 1 else [Conditional(selector, branches, buffers)]
        return buffers

    def shared_with_body(self, x: LazyArray) -> LazyArray:
        """Return `x` as a view or a constant, so that a loop's body or a branch does not recompute it."""
        if x.access or x.expr.opcode == "constant":
            return x
        if x.shape and (window := x.window):
            access, offset = window
            return LazyArray(load(access, self.store_distinct(offset).expr), x.shape)
        return self.store_distinct(x)

    def push(self, tape: LoopTape, arrays: Sequence[LazyArray]) -> None:
        """Push a record, and fill it with one nest for each shape among `arrays`."""
        record = {Buffer(x.expr.dtype, math.prod(x.shape), None, self.location): x for x in arrays}
        self.steps.append(TapeStep(tape, list(record), is_push=True))
        for shape in dict.fromkeys(x.shape for x in arrays):
            self.fill({buffer: x for buffer, x in record.items() if x.shape == shape})

    # Windows and checks

    def read_window(self, equation: Equation, args: Sequence[LazyArray]) -> LazyArray:
        op, _, (result,) = equation
        if isinstance(op, Slice):
            part = args[0].reindex(result.type.shape, lambda access: slice_access(access, op.window))
        else:
            assert isinstance(op, DynamicSlice)
            part = shifted_window(args[0], op, args[1:])
        self.window_reads[part.expr] = equation
        return part

    def writable_buffer(self, equation: Equation, consumed: Collection[Atom] = ()) -> Buffer:
        """Return a buffer that holds the equation's first operand, and that the equation may overwrite.

        At the operand's last use its own buffer is reused, so that a chain of updates copies nothing. The caller must
        `read` the other operands afterward. Only those that are `consumed` may still load from the buffer.
        """
        _, (target, *other_args), (result,) = equation
        if target in other_args:
            return self.copy_for(result, target)
        return self.take_over(target, consumed) or self.copy_for(result, target, [target])

    def update(self, equation: Equation) -> Buffer:
        """Overwrite a window or scattered elements of an array, and return the buffer that holds the result."""
        op, (_, part_atom, *index_atoms), (result,) = equation
        target = self.writable_buffer(equation, () if part_atom in index_atoms else [part_atom])
        part, indices = self.read(part_atom), list(map(self.read, index_atoms))
        if math.prod(part.shape) != 1:  # A single iteration does all of its loads before its store.
            part = self.detach(part, [x for x in self.loads_from(target, part) if self.is_disturbed(x, equation)])
        array = dense_access(target, result.type.shape)
        if isinstance(op, Update):
            self.write(slice_access(array, op.window), part)
        elif isinstance(op, DynamicUpdate):
            access, offset = shifted_access(array, op, indices)
            self.write(access, part, offset)
        else:
            access, offset = indexed_access(array, result.type.shape, indices, part.shape)
            self.write(access, part, offset, add=isinstance(op, ScatterAdd))
        return target

    def is_disturbed(self, node: Expr, write: Equation) -> bool:
        """Return whether a load from the buffer that `write` updates might see an already overwritten element."""
        read = self.window_reads.get(node)
        return read is None or isinstance(write.op, Scatter) or not reads_no_other_element(read, write)

    def check_bounds(self, op: BoundsCheck, x: LazyArray) -> LazyArray:
        if not x.shape:
            value = self.store_private_scalar(x)
            self.steps.append(BoundsCheckStep(value, value, op))
            return LazyArray(load(value), ())
        extremes = [self.reduce(x, range(len(x.shape)), combine) for combine in ("minimum", "maximum")]
        least, greatest = (self.store_private_scalar(self.reshape(x, ())) for x in extremes)
        self.steps.append(BoundsCheckStep(least, greatest, op))
        return x

    # Other ops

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
        if provably_at_most(length, 1):
            return x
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

    def assemble(self, op: Assemble, parts: Sequence[LazyArray], result: Atom) -> LazyArray:
        """Write each part to its window of a buffer. If the windows do not tile it, add the parts to zeros."""
        out = self.buffer_for(result)
        if not op.tiles:
            self.fill({out: LazyArray(literal(0, out.dtype), op.shape)})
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
