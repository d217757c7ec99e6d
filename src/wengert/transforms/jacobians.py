"""`jacfwd`, `jacrev` and `hessian`.

A Jacobian is one jvp or vjp that is batched over the standard basis of the inputs or of the outputs. The batch is then
split into a block for each pair of an output leaf and an input leaf. A `FlatTree` is a flattened argument or result,
whose tensors are its `cells`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from wengert.core import tree
from wengert.core.tree import Tree
from wengert.ops.matrices import eye
from wengert.ops.shaping import reshape
from wengert.ops.slicing import slice_axis
from wengert.tensors import history
from wengert.tensors.frames import thread_state
from wengert.tensors.placement import place_as_requested
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.calling import ArgNums, FlatTree, normalize_argnums, wraps
from wengert.transforms.forward import run_jvp
from wengert.transforms.reverse import record_call
from wengert.transforms.vmap import map_over
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary

IndexRange = tuple[int, int]  # The start and stop of a slice of the batch.


def _standard_basis(leaves: FlatTree) -> tuple[object, list[IndexRange]]:
    """Return the one-hot trees like `leaves`, stacked along a first axis, and each leaf's range of that axis."""
    ranges = list(itertools.pairwise(itertools.accumulate((x.size for x in leaves.cells), initial=0)))
    if not ranges:
        raise ValueError(f"{leaves.caller}: {leaves.label} holds no tensor, so there is no Jacobian")
    total_size = ranges[-1][1]
    batches = []
    for x, (start, _) in zip(leaves.cells, ranges, strict=True):
        one_hot = reshape(eye(total_size, x.size, x._value.dtype, -start), (total_size, *x.shape))
        batches.append(wrap(place_as_requested(one_hot, x.device, leaves.caller)))
    return leaves.with_cells(batches), ranges


def _keep_full_precision(derivatives: object, prototypes: list[Tensor]) -> object:
    """Convert the weak scalars among `derivatives` to 64-bit tensors.

    A weak scalar is a tensor that came from a Python number. It is stored in 64 bits, but `vmap` would round a batch
    of weak scalars to the default dtype. The unconverted leaves are appended to `prototypes`, from which
    `_extract_block` restores the weak types.
    """
    leaves, structure = tree.flatten(derivatives)
    prototypes += leaves
    return tree.unflatten(structure, [x if x._weak_dtype is None else x.astype(x._value.dtype) for x in leaves])


def _extract_block(batch: object, axis: int, indices: IndexRange, prototype: Tensor, basis_leaf: Tensor) -> Tensor:
    """Return one block of the Jacobian.

    Args:
        batch: One leaf of the derivatives, batched over the whole basis.
        axis: The batch axis. In the block, the axes of `basis_leaf` take its place.
        indices: The part of the batch whose one-hot trees have their 1 in `basis_leaf`.
        prototype: The leaf of the derivatives before it was batched.
        basis_leaf: An input in forward mode, and an output in reverse mode.
    """
    assert isinstance(batch, Tensor)
    value, axis = thread_state.frame.read(batch), axis % batch.ndim
    history.report_to_debug_hooks("a Jacobian", [value])
    block = reshape(slice_axis(value, axis, *indices), value.shape[:axis] + basis_leaf.shape + value.shape[axis + 1 :])
    # The block of a weak scalar keeps its 64 bits if `basis_leaf` really has that dtype. Otherwise `_new_like` makes
    # the block weak again, or rounds it to the default dtype if it is not a scalar.
    if prototype._weak_dtype is None or basis_leaf._value.dtype == block.dtype == basis_leaf.dtype:
        return prototype._wrap(block)
    return prototype._new_like(block, thread_state.frame.tag)


def _unpack_single(argnums: ArgNums, per_argument: object) -> object:
    """Return the only item of the tuple `per_argument` if `argnums` is an integer, and otherwise the whole tuple."""
    assert isinstance(per_argument, tuple)
    return per_argument if isinstance(argnums, Sequence) else per_argument[0]


def jacfwd(f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """Return a function that computes the Jacobian of `f` in forward mode, which suits few inputs and many outputs.

    For an input `x` and an output `y`, the Jacobian has the shape `y.shape + x.shape`. For trees, it has the structure
    of the result, in which each leaf is replaced by a tree with the structure of the argument.

    Args:
        f: The function. It returns a tensor or a tree of tensors.
        argnums: The position of the argument to differentiate with respect to, or a tuple of positions.
        has_aux: Whether `f` returns a pair `(result, aux)`. The new function then returns `(jacobian, aux)`.

    >>> wg.jacfwd(lambda x: x * x)(wg.tensor([1.0, 2.0]))
    Tensor([[2., 0.],
            [0., 4.]], dtype=float32)
    """

    @wraps(f, "jacfwd")
    @api_boundary
    def jacobian(*args: object, **kwargs: object) -> object:
        positions = normalize_argnums(argnums, len(args), "jacfwd")
        for n in positions:
            FlatTree(args[n], "jacfwd", f"argument {n}").require_floats()
        primals = tuple(args[n] for n in positions)
        inputs = FlatTree(primals, "jacfwd", "the argument")
        basis, ranges = _standard_basis(inputs)
        # `column` runs once, on the whole batch, and fills these two lists.
        aux_leaves: list[FlatTree] = []
        prototypes: list[Tensor] = []

        def f_of_primals(*values: object) -> object:
            replaced = dict(zip(positions, values, strict=True))
            return f(*[replaced.get(n, arg) for n, arg in enumerate(args)], **kwargs)

        def column(tangents: tuple[object, ...]) -> object:
            _, out_tangents, *aux = run_jvp("jacfwd", f_of_primals, primals, tangents, has_aux)
            aux_leaves.append(FlatTree(tuple(aux), "jacfwd", "aux", strict=False))
            return _keep_full_precision(out_tangents, prototypes), aux_leaves[0].cells

        # `map_over` is `vmap`. With `over_examples=False`, all columns share the random draws of one run of `f`.
        mapped = map_over("jacfwd", column, (basis,), {}, out_axes=(-1, None), over_examples=False)
        assert isinstance(mapped, tuple)
        columns, aux_cells = mapped
        batches, structure = tree.flatten(columns)
        per_output = []
        for batch, prototype in zip(batches, prototypes, strict=True):
            pairs = zip(inputs.cells, ranges, strict=True)
            blocks = [_extract_block(batch, -1, indices, prototype, x) for x, indices in pairs]
            per_output.append(_unpack_single(argnums, inputs.with_cells(blocks)))
        result = tree.unflatten(structure, per_output)
        return (result, _unpack_single(0, aux_leaves[0].with_cells(aux_cells))) if has_aux else result

    return jacobian


def jacrev(f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """Return a function that computes the Jacobian of `f` in reverse mode, which suits many inputs and few outputs.

    The Jacobian has the same structure and shapes as with `jacfwd`: `y.shape + x.shape` for an input `x` and an
    output `y`.

    Args:
        f: The function. It returns a float tensor or a tree of them.
        argnums: The position of the argument to differentiate with respect to, or a tuple of positions.
        has_aux: Whether `f` returns a pair `(result, aux)`. The new function then returns `(jacobian, aux)`.

    >>> wg.jacrev(lambda x: x[:2] * x[2])(wg.tensor([1.0, 2.0, 3.0]))
    Tensor([[3., 0., 1.],
            [0., 3., 2.]], dtype=float32)
    """

    @wraps(f, "jacrev")
    @api_boundary
    def jacobian(*args: object, **kwargs: object) -> object:
        call = record_call("jacrev", f, args, kwargs, normalize_argnums(argnums, len(args), "jacrev"), has_aux)
        outputs = call.outputs.require_floats()
        basis, ranges = _standard_basis(outputs)
        prototypes: list[Tensor] = []

        def row(cotangent: object) -> object:
            return _keep_full_precision(_unpack_single(argnums, call.tree_vjp(cotangent)), prototypes)

        batches, structure = tree.flatten(map_over("jacrev", row, (basis,), {}, over_examples=False))
        per_output = []
        for y, indices in zip(outputs.cells, ranges, strict=True):
            pairs = zip(batches, prototypes, strict=True)
            blocks = [_extract_block(batch, 0, indices, prototype, y) for batch, prototype in pairs]
            per_output.append(tree.unflatten(structure, blocks))
        result = outputs.with_cells(per_output)
        return (result, call.aux) if has_aux else result

    return jacobian


def hessian(f: Callable[..., object], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Tree]:
    """Return a function that computes the Hessian of `f`, as `jacfwd(jacrev(f))`.

    For an input `x` and an output `y`, the Hessian has the shape `y.shape + x.shape + x.shape`.

    Args:
        f: The function. It returns a float tensor, usually a scalar, or a tree of them.
        argnums: The position of the argument to differentiate with respect to, or a tuple of positions.
        has_aux: Whether `f` returns a pair `(result, aux)`. The new function then returns `(hessian, aux)`.

    >>> wg.hessian(lambda x: x[0] ** 2 * x[1])(wg.tensor([1.0, 3.0]))
    Tensor([[6., 2.],
            [2., 0.]], dtype=float32)
    """
    require_callable(f, "hessian")
    return jacfwd(jacrev(f, argnums, has_aux), argnums, has_aux)
