"""`callback`, which calls NumPy, SciPy or any other Python code from a compiled program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from wengert import tree as trees
from wengert.core import dtypes, tree
from wengert.core.sizes.numbers import Symbolic, open_scopes
from wengert.core.tree import Tree
from wengert.core.values import ArrayType
from wengert.ops.callback import Callback
from wengert.tensors.frames import Frame, Mode, thread_state
from wengert.tensors.functionalization import running_in
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.calling import FlatTree
from wengert.transforms.jit.results import pin_reachable
from wengert.transforms.jit.tracing import tracing_frames
from wengert.utils.arguments import require_callable


def callback(f: Callable[..., object], result_like: object, /, *args: object) -> Tree:
    """Call `f(*args)` in Python, with real values, each time that a compiled function runs.

    An exception that `f` raises reaches the caller. Under `vmap`, `f` is called once for each batch element. The result
    has no derivative, unless `custom_vjp` or `custom_jvp` gives it one.

    Args:
        f: The function. It gets NumPy arrays in place of the tensors in `args`.
        result_like: A tree of arrays or numbers with the structure, shapes and dtypes of the result of `f`. With None,
            the result is ignored.
        *args: The arguments of `f`, which may be trees. Pass a symbolic size here, because closing over one pins it.

    Returns:
        The result of `f`, as a tree of tensors like `result_like`.

    >>> f = wg.jit(lambda x: 2 * wg.callback(np.cbrt, x, x))
    >>> f(wg.tensor([1.0, 8.0]))
    Tensor([2., 4.], dtype=float32)
    """
    require_callable(f, "callback")
    # `f` runs on every call, so the enclosing traces need no guards on the Python state that only `f` reads.
    for frame in tracing_frames():
        frame.assumptions.callbacks.append(f)
    if open_scopes:  # A symbolic size becomes an operand, so that `f` gets its value in each call.
        args = trees.map(lambda x: as_tensor_or_number(x, "callback") if isinstance(x, Symbolic) else x, args)
    inputs = FlatTree(args, "callback", "args", strict=False)
    expected = FlatTree(result_like, "callback", "result_like")
    values = list(map(thread_state.frame.read, inputs.cells))  # `cells` are the tensors among the leaves.

    # A program keeps `on_arrays` alive, so `on_arrays` must not close over `inputs`, `expected` or any tensor.
    static_leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in inputs.leaves]
    tensor_positions, args_structure = inputs.positions, inputs.structure
    if open_scopes:  # `f` runs after the trace, and needs plain numbers in place of symbolic sizes.
        pin_reachable([f, static_leaves, args_structure.all_metadata()])
    are_numbers = [x._weak_dtype is not None for x in inputs.cells]  # `f` gets these as Python numbers again.
    result_types = [ArrayType(x.shape, x.dtype) for x in expected.cells]
    result_names = [expected.name(n) for n in expected.positions]
    result_structure = expected.structure
    sequence_class = next((cls for cls in (tuple, list) if type(result_like) is cls), None)
    mode = Mode(default_float=thread_state.frame.mode.default_float)

    def on_arrays(arrays: list[np.ndarray], result_types: Sequence[ArrayType]) -> list[np.ndarray]:
        leaves = static_leaves.copy()
        for position, array, is_number in zip(tensor_positions, arrays, are_numbers, strict=True):
            leaves[position] = array.item() if is_number else array
        with ExitStack() as scopes:
            # If `f` runs during tracing, its random draws and clock reads must not keep the trace from being cached.
            for frame in tracing_frames():
                scopes.enter_context(frame.assumptions.ignoring_outside_reads())
            scopes.enter_context(running_in(Frame(mode=mode)))  # `f` runs eagerly, outside every transform.
            result = f(*tree.unflatten(args_structure, leaves))
            if not result_types:
                return []
            if isinstance(result, tuple | list) and sequence_class is not None:
                result = sequence_class(result)  # This lets NumPy's named tuples match a plain tuple.
            parts = tree.flatten_up_to(
                result_structure, result, "callback: the function's result does not match result_like"
            )
            return list(map(_as_checked_array, parts, result_types, result_names))

    op = Callback(on_arrays, result_types, getattr(f, "__qualname__", type(f).__name__))
    # The first operand lets `vmap` skip `f` for a batch element that does not take the branch that calls `f`. The op
    # returns that flag as its first result.
    should_call = np.array(True)
    _, *results = op(should_call, *values)
    return expected.with_cells(list(map(wrap, results)))


def _as_checked_array(leaf: object, expected: ArrayType, name: str) -> np.ndarray:
    """Return a leaf of the function's result as an array. Raise if it cannot be converted to the `expected` type."""
    array = np.asarray(leaf)
    is_numeric = array.dtype.kind not in "OSU"  # These are NumPy's kinds for objects, bytes and strings.
    can_cast = is_numeric and np.can_cast(
        dtypes.compute_dtype(array.dtype), dtypes.compute_dtype(expected.dtype), "same_kind"
    )
    if not can_cast or array.shape != expected.shape:
        returned = f"{array.dtype} of shape {array.shape}" if array.dtype.kind != "O" else f"{leaf!r:.60}"
        raise (ValueError if can_cast else TypeError)(
            f"callback: {name} is {expected.dtype} of shape {expected.shape}, but the function returned {returned}"
        )
    if expected.dtype.kind in "iu" and (array.astype(expected.dtype) != array).any():
        raise OverflowError(f"callback: {name} is {expected.dtype}, which {leaf!r:.60} does not fit")
    return array
