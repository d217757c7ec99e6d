"""Handles a call of a NumPy function, or of a SciPy ufunc, that has a tensor among its arguments.

`Tensor.__array_function__` and `Tensor.__array_ufunc__` both end up here. If wengert has an equivalent function, that
function runs. Otherwise the original function runs on NumPy arrays. Its result then has no derivative, so where an
argument is being differentiated, the result is a tensor that raises on differentiation instead of giving a silent 0.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeGuard

import numpy as np

from wengert.core import tree
from wengert.core.devices import CPU
from wengert.core.dtypes import as_dtype, kind
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.tree import Tree
from wengert.core.values import Tracer, Value
from wengert.numpy_functions import find_override
from wengert.ops.transfer import move
from wengert.tensors import conversion_checks, reading
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import wrap


def dispatch(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call wengert's equivalent of `function`, or failing that, call `function` itself on NumPy arrays."""
    leaves, structure = _flatten((args, kwargs))
    cells = [x for x in leaves if isinstance(x, Cell)]
    is_traced = any(isinstance(thread_state.frame.read_with_history(cell), Tracer) for cell in cells)
    # A plotting or testing library, such as Matplotlib, expects NumPy's own results.
    is_from_viewer = conversion_checks.is_called_by_viewer()
    override = None if is_from_viewer else find_override(function, is_traced)
    if override is not None:
        try:
            result = override(args, kwargs)
            if result is not NotImplemented:
                return result
        except (TypeError, ValueError):
            # NumPy accepts some arguments that we reject, so let it try, unless that would lose a trace or a gradient.
            if is_traced:
                raise
    name = getattr(function, "__name__", str(function))
    if any(isinstance(x, Cell) for x in _flatten(kwargs.get("out"))[0]):
        raise TypeError(f"{name}: a tensor cannot be `out`; assign the result to it instead")
    if name == "at" and isinstance(args[0], Cell):  # NumPy would write through the read-only array
        raise TypeError("ufunc.at cannot write into a tensor; use wg.scatter_add, or index assignment")
    numpy_leaves = [reading.to_numpy(x) if isinstance(x, Cell) else x for x in leaves]
    differentiated = list(filter(conversion_checks.is_differentiated, cells))
    if differentiated and not is_from_viewer:
        arguments = tree.unflatten(structure, map(_read_only, numpy_leaves))
        return _call_without_derivative(function, name, arguments, differentiated)
    args, kwargs = tree.unflatten(structure, numpy_leaves)
    if not cells:
        # The tensors are in a container that `_flatten` does not open, so NumPy would dispatch to us again, forever.
        # `__wrapped__` is NumPy's implementation without the dispatch.
        function = getattr(function, "__wrapped__", function)
    return function(*args, **kwargs)


def _flatten(nested: object) -> tuple[list[object], tree.Structure]:
    """Flatten nested lists, tuples and dicts. Anything else is a leaf, including None and dataclasses."""
    return tree.flatten(nested, lambda node: not isinstance(node, list | tuple | dict))


def _has_floats(x: object) -> TypeGuard[np.ndarray | np.generic]:
    return isinstance(x, np.ndarray | np.generic) and kind(x.dtype) in "fc"


def _read_only(x: object) -> object:
    """Return a read-only view if `x` is an array of floats, so that an in-place NumPy function fails on it."""
    if isinstance(x, np.ndarray) and _has_floats(x):
        x = x.view()
        x.flags.writeable = False
    return x


def _call_without_derivative(
    function: Callable[..., object], name: str, arguments: Tree, differentiated: list[Cell]
) -> object:
    """Call `function` on read-only arrays, and turn the floats in its result into tensors whose derivative raises.

    `arguments` is the pair `(args, kwargs)`, and `differentiated` has the tensors among them that need a gradient.
    """
    args, kwargs = arguments
    in_place_error = conversion_checks.lost_gradient_error(differentiated[0], f"NumPy's in-place {name}")
    if name == "at":  # `ufunc.at` writes even to a read-only array
        raise in_place_error
    try:
        leaves, structure = _flatten(function(*args, **kwargs))
    except ValueError as error:
        raise in_place_error if "read-only" in str(error) else error from None
    values = [move(thread_state.frame.read(cell), CPU) for cell in differentiated]
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:  # a tensor cannot hold Python objects
            raise conversion_checks.lost_gradient_error(differentiated[0], name)
        if type(leaf) in (float, complex) or _has_floats(leaf):
            array = np.asarray(leaf)
            leaves[position] = wrap(Undifferentiable(name, array.astype(as_dtype(array.dtype, name)))(*values))
    return tree.unflatten(structure, leaves)


class Undifferentiable(Op):
    """An op that stands in the autograd graph for a call to another library. Differentiating it raises."""

    __slots__ = ("function_name", "result")

    def __init__(self, function_name: str, result: np.ndarray) -> None:
        self.function_name, self.result = function_name, result

    @property
    def name(self) -> str:
        return self.function_name

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return self.result

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return ()

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        raise self._error()

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Value:
        raise self._error()

    def _error(self) -> TypeError:
        return TypeError(
            f"{self.name}: wengert lacks this NumPy or SciPy function, or one of its options, so the result has no "
            f"derivative; use wengert's functions or wg.custom_vjp, or call "
            f"{conversion_checks.EXPLICIT_DETACH_METHODS} on the arguments if a constant is what you want"
        )
