"""Handles a call of a NumPy function, or of a SciPy ufunc, that has a tensor among its arguments.

`Tensor.__array_function__` and `Tensor.__array_ufunc__` both end up here. If `wengert.numpy` or `wg.special` has an
equivalent, the equivalent runs. Otherwise the original function runs on NumPy arrays, and its result has no derivative.
If an argument is being differentiated, that result is a tensor that raises on differentiation instead of giving 0.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TypeGuard

import numpy as np

import wengert
import wengert.numpy as wnp
from wengert import special
from wengert.core import tree
from wengert.core.devices import CPU
from wengert.core.dtypes import as_dtype, kind
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.tree import Tree
from wengert.core.values import Tracer, Value
from wengert.numpy.arguments import promote
from wengert.numpy.wrapping import map_tensors, numpy_function
from wengert.ops.transfer import move
from wengert.tensors import conversion_checks, reading
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.number import TracedNumber
from wengert.tensors.numpy_tensor import as_class, follows_numpy
from wengert.tensors.tensor import Tensor, wrap
from wengert.utils import bytecode
from wengert.utils.packages import callers, module_of, package_of

# These libraries call NumPy's functions in order to get NumPy's arrays.
_LIBRARIES_BUILT_ON_NUMPY = ("numpy", "scipy", "sklearn", "pandas")
_OPERATOR_UFUNCS = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "matmul"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)

Function = Callable[..., object]


def dispatch(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call wengert's equivalent of `function`, or failing that, call `function` itself on NumPy arrays."""
    leaves, structure = _flatten((args, kwargs))
    cells = [x for x in leaves if isinstance(x, Cell)]
    is_traced = any(isinstance(thread_state.frame.read_with_history(cell), Tracer) for cell in cells)
    # A plotting or testing library, such as Matplotlib, expects NumPy's own results.
    is_from_viewer = conversion_checks.is_called_by_viewer()
    expects_arrays = is_from_viewer or (
        not is_traced and package_of(module_of(next(callers()))) in _LIBRARIES_BUILT_ON_NUMPY
    )
    writes_to_tensor = any(isinstance(x, Cell) for x in _flatten(kwargs.get("out"))[0])
    if not expects_arrays and (equivalent := _find_equivalent(function, cells, kwargs, is_traced)) is not None:
        try:
            return _call(equivalent, args, kwargs, leaves)
        except (TypeError, ValueError):
            # NumPy accepts some arguments that we reject, so let it try, unless that would lose a trace or a gradient.
            # The error may also come from a function of the user's, which must not run twice.
            if is_traced or writes_to_tensor or any(callable(x) and not isinstance(x, type) for x in leaves):
                raise
    name = getattr(function, "__name__", str(function))
    if writes_to_tensor:
        raise TypeError(f"{name}: wengert lacks this function, so a tensor cannot be `out`; assign the result instead")
    if name == "at" and isinstance(args[0], Cell):  # `ufunc.at` writes even to a read-only array
        raise TypeError("at: wengert lacks this ufunc, so it cannot write into a tensor; assign to x[indices] instead")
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


def call_by_name(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call the function `name` of `wengert.numpy`, for a method such as `x.cumsum()`."""
    return _call(getattr(wnp, name), args, kwargs, [*args, *kwargs.values()])


def _call(f: Function, args: Sequence[object], kwargs: Mapping[str, object], leaves: Sequence[object]) -> object:
    """Call `f`. Its results follow NumPy's dtype rules in later operations only if its arguments follow them."""
    result = f(*args, **kwargs)
    # Eagerly, NumPy itself handles a call on Python numbers alone. So if those numbers are traced, the result must
    # follow NumPy's rules too.
    if follows_numpy(leaves) or {isinstance(x, TracedNumber) for x in leaves if isinstance(x, Cell)} == {True}:
        return result
    return map_tensors(lambda x: x if any(x is leaf for leaf in leaves) else as_class(x, Tensor), result)


@cache
def _equivalents() -> dict[object, Function]:
    """Map each of NumPy's functions to the function of the same name in `wengert.numpy`."""
    modules = (np, wnp), (np.linalg, wnp.linalg), (np.fft, wnp.fft), (np.lib.stride_tricks, wnp.lib.stride_tricks)
    pairs = [(getattr(theirs, name, None), getattr(ours, name)) for theirs, ours in modules for name in ours.__all__]
    return {theirs: ours for theirs, ours in pairs if callable(theirs) and theirs is not ours}


@cache
def _operators() -> dict[object, Function]:
    """Map the ufunc behind each of Python's operators to the function of `wg`."""
    return {getattr(np, name): getattr(wengert, name) for name in _OPERATOR_UFUNCS}


def _find_equivalent(
    function: Function, cells: Sequence[Cell], kwargs: Mapping[str, object], is_traced: bool
) -> Function | None:
    """Return the function that computes on tensors what a function of NumPy or SciPy computes on arrays, if any."""
    if function in _operators() and not kwargs and _is_operator_on_plain_tensor(cells):
        return _operators()[function]
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):  # It is a method, such as `np.add.reduce`.
        return getattr(_equivalents().get(owner), function.__name__, None)
    if function in _equivalents():
        return _equivalents()[function]
    scipy_special = sys.modules.get("scipy.special")  # Unless SciPy is imported, `function` cannot be one of SciPy's.
    if is_traced and scipy_special is not None and not kwargs:
        for name in special.__all__:
            if getattr(scipy_special, name) is function:
                return partial(_call_special, getattr(special, name))
    return None


def _is_operator_on_plain_tensor(cells: Sequence[Cell]) -> bool:
    """Return whether the call comes from an operator, as in `array * tensor`, whose tensor follows `wg`'s dtype rules.

    The result must then agree with that of `tensor * array`.
    """
    has_plain_tensor = any(not x._follows_numpy and not isinstance(x, TracedNumber) for x in cells)
    return has_plain_tensor and bytecode.running_operator(next(callers())) is not None


@numpy_function
def _call_special(f: Callable[..., Tensor], *args: object) -> Tensor:
    """Call a function of `wg.special` with SciPy's dtypes."""
    return f(*promote(f.__name__, *args, inexact=True))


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
