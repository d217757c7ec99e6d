"""Runs a program that is linear in some inputs on sites, and so finds what each result can depend on."""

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

from wengert.core.dtypes import is_inexact
from wengert.core.ir.program import Atom, Literal, Program, apply_op
from wengert.core.op import MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.flat_transforms import compress_list, fixed_point, split_list
from wengert.interpreters.control.loop import Loop
from wengert.interpreters.control.scan import Scan
from wengert.interpreters.guards import Guard
from wengert.interpreters.staging import trace_to_program
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Broadcast, Sum
from wengert.ops.contraction import Matmul
from wengert.ops.convolution import Convolve, Folded, Windows
from wengert.ops.correlation import Correlate
from wengert.ops.cumulative import CumSum
from wengert.ops.decompositions import Factorisation
from wengert.ops.fourier import Fourier
from wengert.ops.gathering import Gather, Scatter, ScatterAdd
from wengert.ops.linear import filled
from wengert.ops.pointwise import Elementwise, where
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.slicing import Assemble, Slice, Update, to_index
from wengert.sparsity.network import MOST_ENTRIES, ZERO, Network, too_dense


@dataclass(slots=True)
class Known:
    """An array that is the same at every point, as long as the `inputs` that it was computed from are."""

    array: np.ndarray
    inputs: frozenset[int] = frozenset()
    is_parameter: bool = False  # some of them are floats, which are likely to change


# Sites; or an array that is known; or None for one that depends on the point.
Fact: TypeAlias = np.ndarray | Known | None


def _sites(x: Fact, shape: Shape) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else filled(shape, ZERO, np.dtype(np.int32))


def _linear(args: Sequence[Fact]) -> list[np.ndarray]:
    return [x for x in args if isinstance(x, np.ndarray)]


class Finder:
    def __init__(self, relied_on: set[int]) -> None:
        self.network = Network()
        self.relied_on = relied_on  # the inputs whose values the pattern depends on

    def pattern(self, program: Program, args: Sequence[Fact], linear: Sequence[bool]) -> csr_array[np.bool_]:
        """Of all outputs by all `linear` inputs, each flattened and then joined."""
        shapes = [var.type.shape for var in compress_list(program.inputs, linear)]
        inputs = self.network.layer((sum(var.type.size for var in compress_list(program.inputs, linear)),))
        parts = iter(_parts(inputs, shapes))
        results = self.run(program, [next(parts) if on else x for x, on in zip(args, linear, strict=True)])
        outputs = [_sites(y, atom.type.shape).ravel() for y, atom in zip(results, program.outputs, strict=True)]
        return self.network.pattern(np.concat(outputs), inputs)

    def run(self, program: Program, args: Sequence[Fact]) -> list[Fact]:
        facts: dict[Atom, Fact] = dict(zip(program.inputs, args, strict=True))
        read = lambda atom: Known(atom.value) if isinstance(atom, Literal) else facts[atom]
        for op, atoms, results in program.equations:
            found = self._apply(op, list(map(read, atoms)), [x.type for x in atoms], [x.type for x in results])
            facts.update(zip(results, found, strict=True))
        return list(map(read, program.outputs))

    def _value(self, x: Fact) -> np.ndarray | None:
        if not isinstance(x, Known):
            return None
        self.relied_on |= x.inputs
        return x.array

    def _apply(self, op: Op | MultiOp, args: list[Fact], types: list[ArrayType], gives: list[ArrayType]) -> list[Fact]:
        known = [x for x in args if isinstance(x, Known)]
        if isinstance(op, Guard):
            if not known:
                raise TypeError(
                    "sparse_jacobian: Python acts on a value that depends on the point, so no pattern would hold at "
                    "every point; use wg.where, wg.cond or wg.while_loop instead of `if`, `while`, `float` or a mask"
                )
            return args
        if len(known) == len(args) and not op.has_effects:
            with suppress(IndexError, ValueError, OverflowError):  # a check, in a branch that may never be taken
                inputs, is_parameter = frozenset().union(*[x.inputs for x in known]), any(x.is_parameter for x in known)
                return [Known(np.asarray(y), inputs, is_parameter) for y in apply_op(op, [x.array for x in known])]
        if not _linear(args):
            return [None] * len(gives)
        if isinstance(op, Op):
            ((shape, dtype),) = gives
            return [self._single(op, args, types, shape) if is_inexact(dtype) and 0 not in shape else None]
        match op:
            case Scan():
                return self._scan(op, args, gives)
            case Loop():
                return self._loop(op, args)
            case Branch():
                index = self._value(args[0]) if isinstance(args[0], Known) and not args[0].is_parameter else None
                arms = [self.run(x, args[1:]) for x in (op.programs if index is None else [op.programs[int(index)]])]
                return [self._union(column, y.shape) for column, y in zip(zip(*arms, strict=True), gives, strict=True)]
            case Custom():
                return self.run(trace_to_program(op.lowered, types), args)
        core = 1 if isinstance(op, Fourier) else 2 if isinstance(op, Factorisation) else len(types[0].shape)
        return [self._dense(args, len(types[0].shape) - core, y.shape) if is_inexact(y.dtype) else None for y in gives]

    def _union(self, args: Sequence[Fact], shape: Shape) -> Fact:
        return self.network.union(parts, shape) if (parts := _linear(args)) else None

    def _dense(self, args: Sequence[Fact], stacked: int, shape: Shape) -> Fact:
        """Everything depends on everything that has the same place in the first axes."""
        hub = shape[:stacked] + (1,) * (len(shape) - stacked)
        return self._union([self.network.along(x, range(stacked, x.ndim)).reshape(hub) for x in _linear(args)], shape)

    def _single(self, op: Op, args: list[Fact], types: list[ArrayType], shape: Shape) -> Fact:
        network, sites = self.network, [_sites(x, type.shape) for x, type in zip(args, types, strict=True)]
        match op:
            case Elementwise():
                return self._elementwise(op, args, sites, shape)
            case Slice() | Reshape() | Transpose() | Broadcast() | Windows() | Update() | Assemble(tiles=True):
                return np.asarray(op.evaluate(*sites))
            case Assemble():
                total = network.layer(shape)
                for window, part in zip(op.windows, sites, strict=True):
                    network.connect(total[to_index(window)], part)
                return total
            case Sum():
                return network.along(sites[0], op.axes).reshape(shape)
            case CumSum():
                x = sites[0]
                for shift in [1 << n for n in range((shape[-1] - 1).bit_length())]:
                    x = network.union([x, np.concat([np.zeros_like(x[..., :shift]), x[..., :-shift]], -1)], shape)
                return x
            case Gather():
                indices, unknown = self._indices(args[1:], types[1:])
                return np.broadcast_to(network.along(sites[0], unknown)[indices], shape)
            case Scatter():
                return self._scattered(op, sites[0], sites[1], *self._indices(args[2:], types[2:]))
            case Matmul() | Correlate() if (
                len(_linear(args)) == 2
            ):  # a loop's results may have sites that nothing reaches
                return self._union(
                    [self._single(op, x, types, shape) for x in ([args[0], None], [None, args[1]])], shape
                )
            case Matmul():
                return self._product(args, shape)
            case Correlate() if isinstance(args[0], np.ndarray):
                windows = np.lib.stride_tricks.sliding_window_view(sites[0], types[1].shape[-1], -1)
                return network.along(windows, [len(shape)]).reshape(shape)
            case Folded():
                return self.run(trace_to_program(lambda xs: [Matmul()(op.as_matrices(xs[0]), xs[1])], types), args)[0]
            case Convolve():
                return self.run(trace_to_program(partial(_expanded, op), types), args)[0]
        return self._dense(args, 0, shape)

    def _elementwise(self, op: Elementwise, args: list[Fact], sites: list[np.ndarray], shape: Shape) -> Fact:
        if op is where and isinstance(mask := args[0], Known) and not mask.is_parameter:
            return np.broadcast_to(np.where(np.asarray(self._value(mask)), sites[1], sites[2]), shape)
        fixed = [x for x in args if isinstance(x, Known) and not x.is_parameter]
        if op is ew.multiply and fixed and not fixed[0].array.all():
            return np.broadcast_to(np.where(np.asarray(self._value(fixed[0])) != 0, _linear(args)[0], ZERO), shape)
        return self._union(args, shape)  # also through `stop_gradient`, which a rule may apply to a tangent

    def _indices(self, args: list[Fact], types: list[ArrayType]) -> tuple[tuple[np.ndarray, ...], list[int]]:
        """With zeros for those that depend on the point, and the axes of these."""
        found = list(map(self._value, args))
        indices = [filled(type.shape, 0, type.dtype) if i is None else i for i, type in zip(found, types, strict=True)]
        return tuple(indices), [axis for axis, i in enumerate(found) if i is None]

    def _scattered(
        self, op: Scatter, x: np.ndarray, parts: np.ndarray, indices: tuple[np.ndarray, ...], unknown: list[int]
    ) -> Fact:
        if not (unknown or isinstance(op, ScatterAdd)):
            return op.evaluate(x, parts, *indices)
        arriving = self.network.layer(tuple(1 if axis in unknown else size for axis, size in enumerate(x.shape)))
        self.network.connect(arriving[indices], parts)
        return self.network.union([x, arriving] if x.any() else [arriving], x.shape)

    def _product(self, args: list[Fact], shape: Shape) -> Fact:
        """A matrix that does not depend on the point keeps its zeros out of the pattern."""
        a, b = args
        if not isinstance(b, np.ndarray):
            flipped = [_linear(args)[0].mT, Known(b.array.mT, b.inputs) if isinstance(b, Known) else None]
            return _sites(self._product(flipped[::-1], (*shape[:-2], shape[-1], shape[-2])), ()).mT
        if not isinstance(a, Known) or a.array.all():
            return np.broadcast_to(self.network.along(b, [b.ndim - 2]), shape)
        *stack, rows, inner = np.nonzero(np.asarray(self._value(a)))
        if len(rows) * shape[-1] > MOST_ENTRIES:
            raise too_dense()
        total = self.network.layer(shape)
        self.network.connect(total[*stack, rows], b[*stack, inner])
        return total

    def _scan(self, op: Scan, args: list[Fact], gives: list[ArrayType]) -> list[Fact]:
        carry, xs, rest = split_list(args, op.carried, op.scanned)
        stacks = [np.zeros(y.shape, np.int32) for y in gives[op.carried :]]
        for n in range(op.length)[:: -1 if op.reverse else 1]:
            carry, ys = split_list(self.run(op.body, [*carry, *[_element(x, n) for x in xs], *rest]), op.carried)
            for stack, y in zip(stacks, ys, strict=True):
                stack[n] = _sites(y, ())
        return [*carry, *[stack if stack.any() else None for stack in stacks]]

    def _loop(self, op: Loop, args: list[Fact]) -> list[Fact]:
        while isinstance(args[0], Known) and not args[0].is_parameter:
            if not self._value(args[0]):
                return args[: op.carried]
            args = [*self.run(op.body, args), *args[op.carried :]]
        # Any number of rounds may follow, so the pattern of one round is squared until it grows no more.
        linear, moves = fixed_point(partial(_dependent, op.body), [isinstance(x, np.ndarray) for x in args], op.carried)
        rest = Program(op.body.inputs, op.body.equations, (*op.body.outputs, *op.body.inputs[op.carried :]))
        step = Program(rest.inputs, rest.equations, tuple(compress_list(rest.outputs, linear)))
        closure = Finder(self.relied_on).pattern(step, [*[None] * op.carried, *args[op.carried :]], linear)
        while (grown := _grown(closure)).nnz > closure.nnz:
            closure = grown
        shapes = [var.type.shape for var in compress_list(step.inputs, linear)]
        starts = np.concat(
            [_sites(x, shape).ravel() for x, shape in zip(compress_list(args, linear), shapes, strict=True)]
        )
        ends, (rows, columns) = self.network.layer(starts.shape), closure.nonzero()
        self.network.connect(ends, starts)
        self.network.connect(ends[rows], starts[columns])
        parts = iter(_parts(ends, shapes))
        return [next(parts) if on else None for on in moves]


def _dependent(program: Program, flags: list[bool]) -> list[bool]:
    """Which outputs are floats whose values depend on the flagged inputs."""
    marked = set[Atom](compress_list(program.inputs, flags))
    for _, args, results in program.equations:
        if not marked.isdisjoint(args):
            marked.update(var for var in results if is_inexact(var.type.dtype))
    return [atom in marked for atom in program.outputs]


def _grown(pattern: csr_array[np.bool_]) -> csr_array[np.bool_]:
    counts = np.diff(pattern.indptr).astype(float)
    if (pattern @ counts).sum() > 16 * MOST_ENTRIES:
        raise too_dense()
    return csr_array(pattern + pattern @ pattern)


def _parts(sites: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
    ends = np.cumsum([0, *[math.prod(shape) for shape in shapes]])
    return [sites[start:stop].reshape(shape) for (start, stop), shape in zip(pairwise(ends), shapes, strict=True)]


def _element(x: Fact, n: int) -> Fact:
    if isinstance(x, Known):
        return Known(x.array[n, ...], x.inputs, x.is_parameter)
    return None if x is None else x[n, ...]


def _expanded(op: Convolve, args: list[Value]) -> list[Value]:
    return [op.expand(*args)]
