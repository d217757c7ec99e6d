"""Finds the sparsity pattern of a Jacobian by abstract interpretation of the function's jvp or vjp program.

That program is linear in its tangent (or cotangent) input. It is run with the nodes of a `DependencyGraph` in place of
the tangent's numbers, which records what each output element can depend on. The *point* is the argument at which
the Jacobian is evaluated. The pattern must hold at every point, so it uses no value computed from the point.

A *node* is an integer that identifies one scalar of the linear computation, and the node `ZERO` depends on nothing.
`graph.add_layer` makes an array of new nodes, `graph.connect(a, b)` makes `a` depend on `b`, and `graph.union` returns
nodes that depend on all its operands, as their sum would.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array

from wengert.compiler.taping.expansion import expand_loop_vjps
from wengert.core.dtypes import is_inexact
from wengert.core.ir.program import Atom, Literal, Program, apply_op
from wengert.core.op import MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.sizes.polynomials import Symbol
from wengert.core.sizes.substitution import substitute_sizes
from wengert.core.values import ArrayType, Value
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.flat_transforms import fixed_point
from wengert.interpreters.control.loop import Loop
from wengert.interpreters.control.loop_vjp import LoopVJP
from wengert.interpreters.control.scan import Scan
from wengert.interpreters.guards import Guard
from wengert.interpreters.staging import trace_to_program
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Broadcast, Sum
from wengert.ops.contraction import Matmul
from wengert.ops.convolution import Convolve, FoldedMatmul, Windows
from wengert.ops.correlation import Correlate
from wengert.ops.cumulative import CumSum
from wengert.ops.decompositions import Factorization
from wengert.ops.dynamic_slicing import DynamicSlice, DynamicUpdate
from wengert.ops.fourier import Fourier
from wengert.ops.gathering import Gather, Scatter, ScatterAdd
from wengert.ops.pointwise import Elementwise, where
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.size_values import BoundedSize
from wengert.ops.slicing import Assemble, Slice, Update, to_numpy_index
from wengert.sparsity.dependency_graph import MAX_ENTRIES, ZERO, DependencyGraph, too_dense_error
from wengert.utils.lists import compress_list, split_list


@dataclass(slots=True)
class KnownArray:
    """An array that does not depend on the point, so that its zeros or indices may be used in the pattern.

    Attributes:
        array: The value.
        inputs: The positions of the program's inputs that the array was computed from.
        depends_on_float_input: Whether any of those inputs is a float. Floats tend to change between calls, so the
            pattern avoids relying on such an array.
    """

    array: np.ndarray
    inputs: frozenset[int] = frozenset()
    depends_on_float_input: bool = False


# What is known about a variable: an array of graph nodes if it is linear in the tangent, a `KnownArray` if it is
# independent of the point, and otherwise None.
AbstractValue: TypeAlias = np.ndarray | KnownArray | None


def _as_nodes(x: AbstractValue, shape: Shape) -> np.ndarray:
    """Return the nodes of `x`. A value that is not linear in the tangent has the node `ZERO` everywhere."""
    return x if isinstance(x, np.ndarray) else np.broadcast_to(np.int32(ZERO), shape)


def _linear_args(args: Sequence[AbstractValue]) -> list[np.ndarray]:
    return [x for x in args if isinstance(x, np.ndarray)]


class PatternFinder:
    """Runs programs on abstract values, and builds their dependency graph.

    Attributes:
        inputs_relied_on: The positions of the inputs whose values have been used. The pattern is valid only while those
            values stay the same.
    """

    def __init__(self, inputs_relied_on: set[int]) -> None:
        self.graph = DependencyGraph()
        self.inputs_relied_on = inputs_relied_on

    def pattern(self, program: Program, args: Sequence[AbstractValue], linear: Sequence[bool]) -> csr_array[np.bool_]:
        """Return the sparsity pattern of `program` with respect to the inputs that are flagged `linear`.

        The rows stand for all outputs, flattened and concatenated, and the columns likewise for those inputs. `args`
        gives the abstract values of the other inputs.
        """
        linear_types = [var.type for var in compress_list(program.inputs, linear)]
        inputs = self.graph.add_layer((sum(type.size for type in linear_types),))
        parts = iter(_split_nodes(inputs, [type.shape for type in linear_types]))
        args = [next(parts) if is_linear else x for x, is_linear in zip(args, linear, strict=True)]
        results = self.run(program, args)
        outputs = [_as_nodes(y, atom.type.shape).ravel() for y, atom in zip(results, program.outputs, strict=True)]
        return self.graph.pattern(np.concat(outputs), inputs)

    def run(self, program: Program, args: Sequence[AbstractValue]) -> list[AbstractValue]:
        env: dict[Atom, AbstractValue] = dict(zip(program.inputs, args, strict=True))
        sizes: dict[Symbol, int] = {}

        def read(atom: Atom) -> AbstractValue:
            return KnownArray(atom.value) if isinstance(atom, Literal) else env[atom]

        for op, atoms, results in program.equations:
            types = [x.type for x in atoms], [x.type for x in results]
            if sizes:
                op, types = substitute_sizes((op, types), sizes)
            if isinstance(op, BoundedSize):
                if (length := self._rely_on(read(atoms[0]))) is None:
                    raise TypeError(
                        "sparse_jacobian: the length of a slice or a selection depends on the point, or on a step of a "
                        "loop of unknown length; use wg.where or wg.dynamic_slice, whose sizes are static"
                    )
                sizes[op.symbol] = int(length)
            values = self._apply(op, list(map(read, atoms)), *types)
            env.update(zip(results, values, strict=True))
        return list(map(read, program.outputs))

    def _rely_on(self, x: AbstractValue) -> np.ndarray | None:
        """Return the array of `x` if it is known, and note that the pattern depends on the inputs behind it."""
        if not isinstance(x, KnownArray):
            return None
        self.inputs_relied_on |= x.inputs
        return x.array

    def _apply(
        self, op: Op | MultiOp, args: list[AbstractValue], types: list[ArrayType], result_types: list[ArrayType]
    ) -> list[AbstractValue]:
        """Return the abstract results of one equation."""
        known = [x for x in args if isinstance(x, KnownArray)]
        if isinstance(op, Guard):  # Python has branched on this value during tracing.
            if not known:
                raise TypeError(
                    "sparse_jacobian: Python acts on a value that depends on the point, so no pattern would hold at "
                    "every point; use wg.where, wg.cond or wg.while_loop instead of `if`, `while`, `float` or a mask"
                )
            return args
        if len(known) == len(args) and not op.has_effects:
            # A range check may fail here, in a branch that is never taken when the function runs.
            with suppress(IndexError, ValueError, OverflowError):
                inputs = frozenset().union(*[x.inputs for x in known])
                depends_on_float_input = any(x.depends_on_float_input for x in known)
                return [
                    KnownArray(np.asarray(y), inputs, depends_on_float_input)
                    for y in apply_op(op, [x.array for x in known])
                ]
        if not _linear_args(args):
            return [None] * len(result_types)
        if isinstance(op, Op):  # An `Op` has one result, and a `MultiOp` has several.
            ((shape, dtype),) = result_types
            return [self._apply_single_result(op, args, types, shape) if is_inexact(dtype) and 0 not in shape else None]
        match op:
            case Scan():
                return self._scan(op, args, result_types)
            case Loop():
                return self._loop(op, args)
            case Branch():
                is_index_known = isinstance(args[0], KnownArray) and not args[0].depends_on_float_input
                index = self._rely_on(args[0]) if is_index_known else None
                branches = op.programs if index is None else [op.programs[int(index)]]
                candidates = zip(*[self.run(branch, args[1:]) for branch in branches], strict=True)
                return [self._union(values, y.shape) for values, y in zip(candidates, result_types, strict=True)]
            case LoopVJP():
                return self.run(expand_loop_vjps(trace_to_program(partial(apply_op, op), types)), args)
            case Custom():  # a function with custom derivative rules
                return self.run(trace_to_program(op.decompose, types), args)
        # An FFT mixes the last axis, and a factorization the last two. Any other op may mix all axes.
        ndim = len(types[0].shape)
        mixed_axes = 1 if isinstance(op, Fourier) else 2 if isinstance(op, Factorization) else ndim
        return [self._dense(args, ndim - mixed_axes, y.shape) if is_inexact(y.dtype) else None for y in result_types]

    def _union(self, args: Sequence[AbstractValue], shape: Shape) -> AbstractValue:
        linear_args = _linear_args(args)
        return self.graph.union(linear_args, shape) if linear_args else None

    def _dense(self, args: Sequence[AbstractValue], batch_ndim: int, shape: Shape) -> AbstractValue:
        """Return a result that depends on all elements of `args` with the same index in the first `batch_ndim` axes."""
        batch_shape = shape[:batch_ndim] + (1,) * (len(shape) - batch_ndim)
        unions = [self.graph.union_along(x, range(batch_ndim, x.ndim)) for x in _linear_args(args)]
        return self._union([x.reshape(batch_shape) for x in unions], shape)

    def _apply_single_result(
        self, op: Op, args: list[AbstractValue], types: list[ArrayType], shape: Shape
    ) -> AbstractValue:
        graph = self.graph
        nodes = [_as_nodes(x, type.shape) for x, type in zip(args, types, strict=True)]
        match op:
            case Elementwise():
                return self._elementwise(op, args, nodes, shape)
            case Slice() | Reshape() | Transpose() | Broadcast() | Windows() | Update():
                return np.asarray(op.evaluate(*nodes))  # these ops only move elements
            # `Assemble` adds each operand into its slice (window) of an array of zeros, as in `concat` and `pad`.
            case Assemble() if op.tiles:  # The parts do not overlap, so nothing is added.
                return op.evaluate(*nodes)
            case Assemble():
                total = graph.add_layer(shape)
                for window, part in zip(op.windows, nodes, strict=True):
                    graph.connect(total[to_numpy_index(window)], part)
                return total
            case Sum():
                return graph.union_along(nodes[0], op.axes).reshape(shape)
            case CumSum():  # a parallel scan, which needs n log n edges instead of n**2
                x = nodes[0]
                for shift in [1 << n for n in range((shape[-1] - 1).bit_length())]:
                    x = graph.union([x, np.concat([np.zeros_like(x[..., :shift]), x[..., :-shift]], -1)], shape)
                return x
            case DynamicSlice() | DynamicUpdate():
                return self.run(trace_to_program(lambda xs: [op.with_indices(*xs)], types), args)[0]
            case Gather():
                indices, unknown_axes = self._indices(args[1:], types[1:])
                return np.broadcast_to(graph.union_along(nodes[0], unknown_axes)[indices], shape)
            case Scatter():
                return self._scatter(op, nodes[0], nodes[1], *self._indices(args[2:], types[2:]))
            case Matmul() | Correlate() if len(_linear_args(args)) == 2:
                # A linear program never multiplies two tangents, but `_loop` may give nodes to a value that turns out
                # not to depend on the tangent. So try each operand as the linear one.
                first = self._apply_single_result(op, [args[0], None], types, shape)
                second = self._apply_single_result(op, [None, args[1]], types, shape)
                return self._union([first, second], shape)
            case Matmul():
                return self._matmul(args, shape)
            case Correlate() if isinstance(args[0], np.ndarray):
                windows = np.lib.stride_tricks.sliding_window_view(nodes[0], types[1].shape[-1], -1)
                return graph.union_along(windows, [len(shape)]).reshape(shape)
            case FoldedMatmul():  # a matmul whose left operand has several axes for its rows and its columns
                return self.run(trace_to_program(lambda xs: [Matmul()(op.as_matrices(xs[0]), xs[1])], types), args)[0]
            case Convolve():
                return self.run(trace_to_program(partial(_expand_convolution, op), types), args)[0]
        return self._dense(args, 0, shape)

    def _elementwise(
        self, op: Elementwise, args: list[AbstractValue], nodes: list[np.ndarray], shape: Shape
    ) -> AbstractValue:
        """Return the union of the operands, without the elements that a known mask or a known factor of 0 removes."""
        mask = args[0]
        if op is where and isinstance(mask, KnownArray) and not mask.depends_on_float_input:
            return np.broadcast_to(np.where(np.asarray(self._rely_on(mask)), nodes[1], nodes[2]), shape)
        constants = [x for x in args if isinstance(x, KnownArray) and not x.depends_on_float_input]
        if op is ew.multiply and constants and not constants[0].array.all():
            is_nonzero = np.asarray(self._rely_on(constants[0])) != 0
            return np.broadcast_to(np.where(is_nonzero, _linear_args(args)[0], ZERO), shape)
        # This includes `stop_gradient`, which a jvp rule may apply to a tangent without changing its value.
        return self._union(args, shape)

    def _indices(self, args: list[AbstractValue], types: list[ArrayType]) -> tuple[tuple[np.ndarray, ...], list[int]]:
        """Return the index arrays of a gather or scatter, and the axes whose indices depend on the point.

        Such an index may select any position along its axis. So the caller reduces that axis to size 1, and the index
        is replaced by zeros.
        """
        arrays = list(map(self._rely_on, args))
        indices = [
            np.broadcast_to(np.zeros((), type.dtype), type.shape) if i is None else i
            for i, type in zip(arrays, types, strict=True)
        ]
        return tuple(indices), [axis for axis, i in enumerate(arrays) if i is None]

    def _scatter(
        self, op: Scatter, x: np.ndarray, updates: np.ndarray, indices: tuple[np.ndarray, ...], unknown_axes: list[int]
    ) -> AbstractValue:
        if not (unknown_axes or isinstance(op, ScatterAdd)):
            return op.evaluate(x, updates, *indices)
        scattered = self.graph.add_layer(
            tuple(1 if axis in unknown_axes else size for axis, size in enumerate(x.shape))
        )
        self.graph.connect(scattered[indices], updates)
        return self.graph.union([x, scattered] if x.any() else [scattered], x.shape)

    def _matmul(self, args: list[AbstractValue], shape: Shape) -> AbstractValue:
        """Return the nodes of a product with one linear operand, leaving out the zeros of a known operand."""
        a, b = args
        if not isinstance(b, np.ndarray):
            # `a` is the linear operand. Use `a @ b = (b.mT @ a.mT).mT`, which puts it second.
            b_transposed = KnownArray(b.array.mT, b.inputs) if isinstance(b, KnownArray) else None
            transposed = self._matmul([b_transposed, _linear_args(args)[0].mT], (*shape[:-2], shape[-1], shape[-2]))
            return _as_nodes(transposed, ()).mT
        if not isinstance(a, KnownArray) or a.array.all():
            return np.broadcast_to(self.graph.union_along(b, [b.ndim - 2]), shape)
        *stack, rows, inner = np.nonzero(np.asarray(self._rely_on(a)))
        if len(rows) * shape[-1] > MAX_ENTRIES:
            raise too_dense_error()
        total = self.graph.add_layer(shape)
        self.graph.connect(total[*stack, rows], b[*stack, inner])
        return total

    def _scan(self, op: Scan, args: list[AbstractValue], result_types: list[ArrayType]) -> list[AbstractValue]:
        """Return the abstract results of a scan, by running its body for every step."""
        carry, xs, invariants = split_list(args, op.num_carry, op.num_xs)
        stacks = [np.zeros(y.shape, np.int32) for y in result_types[op.num_carry :]]
        for n in range(op.length)[:: -1 if op.reverse else 1]:
            slices = [_index_first_axis(x, n) for x in xs]
            carry, ys = split_list(self.run(op.body, [*carry, *slices, *invariants]), op.num_carry)
            for stack, y in zip(stacks, ys, strict=True):
                stack[n] = _as_nodes(y, ())
        return [*carry, *[stack if stack.any() else None for stack in stacks]]

    def _loop(self, op: Loop, args: list[AbstractValue]) -> list[AbstractValue]:
        """Return the abstract results of a while loop, whose first carry is its condition."""
        # Unroll the loop for as long as its condition is known.
        while isinstance(args[0], KnownArray) and not args[0].depends_on_float_input:
            if not self._rely_on(args[0]):
                return args[: op.num_carry]
            args = [*self.run(op.body, args), *args[op.num_carry :]]
        # Any number of iterations may follow. So take the pattern of one iteration, and find its transitive closure.
        body = op.body
        starts_linear = [isinstance(x, np.ndarray) for x in args]
        linear, is_result_linear = fixed_point(partial(_dependent_outputs, body), starts_linear, op.num_carry)
        # Passing the loop invariants through as outputs makes the pattern square.
        outputs = compress_list((*body.outputs, *body.inputs[op.num_carry :]), linear)
        step = Program(body.inputs, body.equations, tuple(outputs))
        step_args = [*[None] * op.num_carry, *args[op.num_carry :]]
        closure = PatternFinder(self.inputs_relied_on).pattern(step, step_args, linear)
        while (squared := _square_pattern(closure)).nnz > closure.nnz:
            closure = squared
        shapes = [var.type.shape for var in compress_list(step.inputs, linear)]
        initial = np.concat(
            [_as_nodes(x, shape).ravel() for x, shape in zip(compress_list(args, linear), shapes, strict=True)]
        )
        final = self.graph.add_layer(initial.shape)
        self.graph.connect(final, initial)  # the loop may not run at all
        rows, columns = closure.nonzero()
        self.graph.connect(final[rows], initial[columns])
        parts = iter(_split_nodes(final, shapes))
        return [next(parts) if is_linear else None for is_linear in is_result_linear]


def _dependent_outputs(program: Program, flags: list[bool]) -> list[bool]:
    """Return, for each output of `program`, whether it is a float that depends on an input whose flag is set."""
    dependent = set[Atom](compress_list(program.inputs, flags))
    for _, args, results in program.equations:
        if not dependent.isdisjoint(args):
            dependent.update(var for var in results if is_inexact(var.type.dtype))
    return [atom in dependent for atom in program.outputs]


def _square_pattern(pattern: csr_array[np.bool_]) -> csr_array[np.bool_]:
    """Return the dependencies that `pattern` gives in one step or in two."""
    counts = np.diff(pattern.indptr).astype(float)
    # This counts the terms of the product. Many terms may fall on one entry, so the limit is higher than for entries.
    if (pattern @ counts).sum() > 16 * MAX_ENTRIES:
        raise too_dense_error()
    return csr_array(pattern + pattern @ pattern)


def _split_nodes(nodes: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
    """Split the flat array `nodes` into consecutive arrays of `shapes`."""
    ends = np.cumsum([0, *[math.prod(shape) for shape in shapes]])
    return [nodes[start:stop].reshape(shape) for (start, stop), shape in zip(pairwise(ends), shapes, strict=True)]


def _index_first_axis(x: AbstractValue, n: int) -> AbstractValue:
    if isinstance(x, KnownArray):
        return KnownArray(x.array[n, ...], x.inputs, x.depends_on_float_input)
    return None if x is None else x[n, ...]


def _expand_convolution(op: Convolve, args: list[Value]) -> list[Value]:
    return [op.expand(*args)]
