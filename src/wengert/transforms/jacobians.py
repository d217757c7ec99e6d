"""Whole Jacobians and Hessians: one derivative pass, batched over a basis."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from wengert.core import tree
from wengert.core.tree import Tree
from wengert.ops.shaping import reshape
from wengert.ops.slicing import slice_axis
from wengert.tensors import history
from wengert.tensors.frames import thread_state
from wengert.tensors.placement import place_as_requested
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.calling import ArgNums, Leaves, positions, wraps
from wengert.transforms.forward import push_forward
from wengert.transforms.reverse import Linearized
from wengert.transforms.vmap import map_over
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary


def _basis(leaves: Leaves) -> tuple[object, list[tuple[int, int]]]:
    """A batch of trees with a single 1 each, and for each leaf the part of the batch in which it has the 1."""
    runs = list(itertools.pairwise(itertools.accumulate((x.size for x in leaves.cells), initial=0)))
    if not runs:
        raise ValueError(f"{leaves.caller}: {leaves.what} holds no tensor, so there is no Jacobian")
    total = runs[-1][1]
    blocks = [
        wrap(
            place_as_requested(
                np.eye(total, x.size, -start, x._value.dtype).reshape(total, *x.shape), x.device, leaves.caller
            )
        )
        for x, (start, _) in zip(leaves.cells, runs, strict=True)
    ]
    return leaves.with_cells(blocks), runs


def _unrounded(derivatives: object, examples: list[Tensor]) -> object:
    """Notes the leaves in `examples`. A batch of Python numbers would be rounded, so those go as 64-bit tensors."""
    leaves, structure = tree.flatten(derivatives)
    examples += leaves
    return tree.unflatten(structure, [x if x._weak_dtype is None else x.astype(x._value.dtype) for x in leaves])


def _block(batch: object, axis: int, run: tuple[int, int], example: Tensor, other: Tensor) -> Tensor:
    """The part of a batch that belongs to the leaf `other`, with that leaf's shape in place of the batch axis."""
    assert isinstance(batch, Tensor)
    value, axis = thread_state.frame.read(batch), axis % batch.ndim
    history.deliver("a Jacobian", [value])
    block = reshape(slice_axis(value, axis, *run), value.shape[:axis] + other.shape + value.shape[axis + 1 :])
    if example._weak_dtype is None or other._value.dtype == block.dtype == other.dtype:
        return wrap(block)
    return example._like(block, thread_state.frame.tag)


def _by_argnums(argnums: ArgNums, per_argument: object) -> object:
    assert isinstance(per_argument, tuple)
    return per_argument if isinstance(argnums, Sequence) else per_argument[0]


def jacfwd(f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """The function that computes the Jacobian of `f` in forward mode, which suits few inputs and many outputs.

    It has the structure of the result, with that of the argument at each leaf. Each block has the shape of the output
    followed by that of the input. `argnums` and `has_aux` are as for `grad`.

    >>> wg.jacfwd(lambda x: x * x)(wg.tensor([1.0, 2.0]))
    Tensor([[2., 0.],
            [0., 4.]], dtype=float32)
    """

    @wraps(f, "jacfwd")
    @api_boundary
    def jacobian(*args: object, **kwargs: object) -> object:
        chosen = positions(argnums, len(args), "jacfwd")
        for n in chosen:
            Leaves(args[n], "jacfwd", f"argument {n}").require_floats()
        primals = tuple(args[n] for n in chosen)
        inputs = Leaves(primals, "jacfwd", "the argument")
        basis, runs = _basis(inputs)
        aux: list[Leaves] = []
        examples: list[Tensor] = []

        def of_chosen(*values: object) -> object:
            given = dict(zip(chosen, values, strict=True))
            return f(*[given.get(n, arg) for n, arg in enumerate(args)], **kwargs)

        def column(tangents: tuple[object, ...]) -> object:
            _, slopes, *rest = push_forward("jacfwd", of_chosen, primals, tangents, has_aux)
            aux.append(Leaves(tuple(rest), "jacfwd", "aux", strict=False))
            return _unrounded(slopes, examples), aux[0].cells

        found = map_over("jacfwd", column, (basis,), {}, out_axes=(-1, None), over_examples=False)
        assert isinstance(found, tuple)
        columns, structure = tree.flatten(found[0])
        rows = [
            [_block(column, -1, run, example, x) for x, run in zip(inputs.cells, runs, strict=True)]
            for column, example in zip(columns, examples, strict=True)
        ]
        result = tree.unflatten(structure, [_by_argnums(argnums, inputs.with_cells(row)) for row in rows])
        return (result, _by_argnums(0, aux[0].with_cells(found[1]))) if has_aux else result

    return jacobian


def jacrev(f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """Like `jacfwd`, but in reverse mode, which suits many inputs and few outputs."""

    @wraps(f, "jacrev")
    @api_boundary
    def jacobian(*args: object, **kwargs: object) -> object:
        linear = Linearized("jacrev", f, args, kwargs, positions(argnums, len(args), "jacrev"), has_aux)
        outputs = linear.outputs.require_floats()
        basis, runs = _basis(outputs)
        examples: list[Tensor] = []

        def row(cotangent: object) -> object:
            return _unrounded(_by_argnums(argnums, linear.pull_tree(cotangent)), examples)

        batches, structure = tree.flatten(map_over("jacrev", row, (basis,), {}, over_examples=False))
        rows = [
            [_block(batch, 0, run, example, y) for batch, example in zip(batches, examples, strict=True)]
            for y, run in zip(outputs.cells, runs, strict=True)
        ]
        result = outputs.with_cells([tree.unflatten(structure, blocks) for blocks in rows])
        return (result, linear.aux) if has_aux else result

    return jacobian


def hessian(f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """The function that computes the Hessian of `f`: `jacfwd` of `jacrev`."""
    require_callable(f, "hessian")
    return jacfwd(jacrev(f, argnums, has_aux), argnums, has_aux)
