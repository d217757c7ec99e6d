"""Calling NumPy, SciPy or any other Python code from a compiled program."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from wengert.core import dtypes, tree
from wengert.core.tree import Tree
from wengert.core.values import ArrayType
from wengert.ops.callback import Callback
from wengert.tensors.frames import Frame, Mode, thread_state
from wengert.tensors.functionalization import running
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.calling import Leaves
from wengert.transforms.jit.tracing import tracing_frames
from wengert.utils.arguments import require_callable


def callback(f: Callable[..., object], result_like: object, /, *args: object) -> Tree:
    """`f(*args)` with the tensors among `args` as NumPy arrays, on every call of a compiled function.

    `result_like` is a tree of arrays or numbers with the shapes and dtypes of the result, or None to ignore the result.
    What `f` raises reaches the caller. Under `vmap` it is called for each example. It has no derivative, unless
    `custom_vjp` or `custom_jvp` gives it one.

    >>> f = wg.jit(lambda x: 2 * wg.callback(np.cbrt, x, x))
    >>> f(wg.tensor([1.0, 8.0]))
    Tensor([2., 4.], dtype=float32)
    """
    require_callable(f, "callback")
    for frame in tracing_frames():
        frame.assumptions.callbacks.append(f)
    inputs, model = Leaves(args, "callback", "args", strict=False), Leaves(result_like, "callback", "result_like")
    types = [ArrayType(x.shape, x.dtype) for x in model.cells]
    names, structure = [model.name(n) for n in model.positions], model.structure
    sequence = next((cls for cls in (tuple, list) if type(result_like) is cls), None)
    values, are_numbers = (
        list(map(thread_state.frame.read, inputs.cells)),
        [x._weak_dtype is not None for x in inputs.cells],
    )
    # A program keeps this function, which must not keep the first call's tensors.
    template = [None if isinstance(leaf, Tensor) else leaf for leaf in inputs.leaves]
    positions, layout, mode = (
        inputs.positions,
        inputs.structure,
        Mode(default_float=thread_state.frame.mode.default_float),
    )

    def on_arrays(arrays: list[np.ndarray]) -> list[np.ndarray]:
        leaves = template.copy()
        for position, array, is_number in zip(positions, arrays, are_numbers, strict=True):
            leaves[position] = array.item() if is_number else array
        with ExitStack() as scopes:
            for frame in tracing_frames():
                scopes.enter_context(frame.assumptions.ignoring_outside_reads())
            scopes.enter_context(running(Frame(mode=mode)))
            result = f(*tree.unflatten(layout, leaves))
            if not types:
                return []
            if isinstance(result, tuple | list) and sequence is not None:  # such as a named tuple from NumPy
                result = sequence(result)
            parts = tree.subtrees(structure, result, "callback: the function's result does not match result_like")
            return list(map(_fitted, parts, types, names))

    _, *results = Callback(on_arrays, types, getattr(f, "__qualname__", type(f).__name__))(np.array(True), *values)
    return model.with_cells(list(map(wrap, results)))


def _fitted(part: object, type: ArrayType, name: str) -> np.ndarray:
    array = np.asarray(part)
    fits = array.dtype.kind not in "OSU" and np.can_cast(
        dtypes.compute_dtype(array.dtype), dtypes.compute_dtype(type.dtype), "same_kind"
    )
    if not fits or array.shape != type.shape:
        found = f"{array.dtype} of shape {array.shape}" if array.dtype.kind != "O" else f"{part!r:.60}"
        raise (ValueError if fits else TypeError)(
            f"callback: {name} is {type.dtype} of shape {type.shape}, but the function returned {found}"
        )
    if type.dtype.kind in "iu" and (array.astype(type.dtype) != array).any():
        raise OverflowError(f"callback: {name} is {type.dtype}, which {part!r:.60} does not fit")
    return array
