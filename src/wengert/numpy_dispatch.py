"""What happens when a function of NumPy's, or a ufunc of SciPy's, is called on a tensor."""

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
from wengert.numpy_functions import answer_for
from wengert.ops.transfer import move
from wengert.tensors import conversion_checks, reading
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import wrap


def dispatch(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call our version of a NumPy function, or failing that NumPy's own on the plain values."""
    leaves, structure = _flatten((args, kwargs))
    cells = [x for x in leaves if isinstance(x, Cell)]
    is_traced = any(isinstance(thread_state.frame.read_with_history(cell), Tracer) for cell in cells)
    is_viewed = conversion_checks.is_called_by_viewer()  # Matplotlib, for one, expects NumPy's own results
    if not is_viewed and (ours := answer_for(function, is_traced)) is not None:
        try:
            if (result := ours(args, kwargs)) is not NotImplemented:
                return result
        except (TypeError, ValueError):
            # NumPy takes forms that we do not. Where there is nothing to lose, it has the last word.
            if is_traced:
                raise
    name = getattr(function, "__name__", str(function))
    if any(isinstance(x, Cell) for x in _flatten(kwargs.get("out"))[0]):
        raise TypeError(f"{name}: a tensor cannot be `out`; assign the result to it instead")
    if name == "at" and isinstance(args[0], Cell):  # NumPy would write through the read-only array
        raise TypeError("ufunc.at cannot write into a tensor; use wg.scatter_add, or index assignment")
    plain = [reading.to_numpy(x) if isinstance(x, Cell) else x for x in leaves]
    sources = list(filter(conversion_checks.is_differentiated, cells))
    if sources and not is_viewed:
        return _without_derivative(function, name, tree.unflatten(structure, map(_read_only, plain)), sources)
    args, kwargs = tree.unflatten(structure, plain)
    # Tensors in other containers would bring the call back here, so go past the dispatch.
    return (function if cells else getattr(function, "__wrapped__", function))(*args, **kwargs)


def _flatten(nested: object) -> tuple[list[object], tree.Structure]:
    return tree.flatten(nested, lambda node: not isinstance(node, list | tuple | dict))


def _has_floats(x: object) -> TypeGuard[np.ndarray | np.generic]:
    return isinstance(x, np.ndarray | np.generic) and kind(x.dtype) in "fc"


def _read_only(x: object) -> object:
    if isinstance(x, np.ndarray) and _has_floats(x):
        x = x.view()
        x.flags.writeable = False
    return x


def _without_derivative(function: Callable[..., object], name: str, call: Tree, sources: list[Cell]) -> object:
    """Call NumPy's `function` on read-only arrays. Floats in the result become tensors whose derivative raises."""
    args, kwargs = call
    into_array = conversion_checks.lost_gradient(sources[0], f"NumPy's in-place {name}")
    if name == "at":  # it ignores that an array is read-only
        raise into_array
    try:
        leaves, structure = _flatten(function(*args, **kwargs))
    except ValueError as error:
        raise into_array if "read-only" in str(error) else error from None
    values = [move(thread_state.frame.read(cell), CPU) for cell in sources]
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:  # no tensor can hold it
            raise conversion_checks.lost_gradient(sources[0], name)
        if type(leaf) in (float, complex) or _has_floats(leaf):
            array = np.asarray(leaf)
            leaves[position] = wrap(Undifferentiable(name, array.astype(as_dtype(array.dtype, name)))(*values))
    return tree.unflatten(structure, leaves)


class Undifferentiable(Op):
    """Stands in history for a `result` that another library's function has computed from the arguments."""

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
            f"derivative; use wengert's functions or wg.custom_vjp, or call {conversion_checks.CUTS} on the "
            "arguments if a constant is what you want"
        )
