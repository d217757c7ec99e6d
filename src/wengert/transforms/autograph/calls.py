"""`autograph`, and the conversion of the functions that converted code calls."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import ParamSpec, TypeVar, cast

from wengert.interpreters.batching import BatchInterpreter
from wengert.tensors.frames import thread_state
from wengert.tensors.possible_aliases import AliasConflict
from wengert.transforms.autograph import conversion
from wengert.transforms.autograph.builtin_functions import TRACED_FORMS
from wengert.transforms.autograph.source import MissingSourceError, UnconvertibleError
from wengert.transforms.autograph.variables import cell_contents
from wengert.transforms.calling import wraps
from wengert.transforms.jit import autograph_state
from wengert.transforms.jit.autograph_state import AutographState, alias_conflict_error, current_state
from wengert.transforms.jit.compiled import Compiled
from wengert.transforms.jit.tracing import tracing_frames
from wengert.utils.packages import is_library, is_standard_or_ours, package_of
from wengert.utils.source_info import api_boundary, warn

P = ParamSpec("P")
T = TypeVar("T")
Function = Callable[..., object]

# The modules of the functions that trace or transform the functions that they are given.
_TRANSFORM_MODULES = tuple(
    f"wengert.transforms.{x}" for x in ("reverse", "forward", "jacobians", "vmap", "control", "jit")
)


def autograph(f: Callable[P, T]) -> Callable[P, T]:
    """Return a version of `f` whose `for`, `while` and `if` statements become compiled loops and branches.

    This takes effect under `jit`, `vmap` and the other transforms that trace. It extends to the functions of yours that
    `f` calls. The results are those of `f`, and anywhere else the new function just calls `f`. A loop that only Python
    can run is unrolled, and the `explain()` of the jitted function says why.

    Args:
        f: The function. Its source must be available, as it is in a file or a notebook.

    >>> @wg.autograph
    ... def halvings(x):
    ...     count = 0
    ...     while x > 1:
    ...         x, count = x / 2, count + 1
    ...     return count
    >>> wg.jit(wg.vmap(halvings))(wg.tensor([1.0, 8.0, 1000.0]))
    Tensor([ 0,  3, 10], dtype=int64)
    """
    root = inspect.unwrap(f)

    @wraps(f, "autograph")
    @api_boundary
    def converted(*args: P.args, **kwargs: P.kwargs) -> T:
        frame, state = thread_state.frame, autograph_state.current.state
        if not frame.mode.is_tracing and not any(isinstance(x.level, BatchInterpreter) for x in frame.stack()):
            return f(*args, **kwargs)
        try:
            with autograph_state.using_state(state or AutographState(), callee):
                if not any(x is root for x in current_state().roots):
                    current_state().roots.append(root)
                return cast("T", callee(f)(*args, **kwargs))
        except AliasConflict as conflict:
            if state is None:  # No trace is running that could start over.
                raise alias_conflict_error(conflict) from None
            raise

    return converted


def callee(f: Function) -> Function:
    """Return the function to call in place of `f`."""
    if type(f) in (BuiltinFunctionType, type):
        return TRACED_FORMS.get(f, f)
    if isinstance(f, FunctionType):
        return _convert(f) if _is_users(f) else _library_callee(f)
    if isinstance(f, MethodType):
        return MethodType(callee(f.__func__), f.__self__)
    if type(f) is partial:
        return partial(callee(f.func), *f.args, **f.keywords)
    if type(f) is Compiled and thread_state.frame.mode.inlining:
        return f._with_function(autograph(f._f))
    method = inspect.getattr_static(type(f), "__call__", None)
    return MethodType(_convert(method), f) if isinstance(method, FunctionType) and _is_users(method) else f


def _is_users(f: FunctionType) -> bool:
    """Return whether `f` is user code. That includes an installed package whose function was given to `autograph`."""
    module = f.__globals__.get("__name__")
    if not is_library(module) or f.__code__.co_filename.startswith("<doctest "):
        return True
    own_packages = (package_of(getattr(root, "__module__", None)) for root in current_state().roots)
    return not is_standard_or_ours(module) and package_of(module) in own_packages


def _convert(f: FunctionType) -> FunctionType:
    state = current_state()
    try:
        converted = conversion.convert(f)
    except UnconvertibleError as error:
        statement = f"the function {f.__qualname__}"
        if statement not in state.reasons and (any(f is x for x in state.roots) or _has_loop(f)):
            state.reasons[statement] = str(error)
            if isinstance(error, MissingSourceError):
                warn(f"autograph: {statement} runs as plain Python, because {error}")
        return f
    for frame in tracing_frames():
        frame.stager.loop_detector = None  # autograph has its own warning for the loops that it must unroll.
        frame.assumptions.note_stand_in(f, converted.__code__)
    return converted


def _has_loop(f: FunctionType) -> bool:
    return any("BACKWARD" in x.opname for x in dis.get_instructions(f))


def _library_callee(f: FunctionType) -> Function:
    """Return the function to call in place of the library function `f`, so that user code behind it is converted too.

    For a transform such as `grad`, that is its function argument. For a result such as `grad(g)`, it is `g`.
    """
    if package_of(f.__globals__.get("__name__")) != "wengert":
        return f
    inner = inspect.unwrap(f)
    if isinstance(inner, FunctionType) and _is_users(inner):
        return _rewrap_with_converted(f, inner, depth=8)
    if not f.__module__.startswith(_TRANSFORM_MODULES):
        return f

    def convert_argument(x: object) -> object:
        return autograph(x) if isinstance(x, FunctionType | MethodType | partial) else x

    return lambda *args, **kwargs: f(*map(convert_argument, args), **kwargs)


def _rewrap_with_converted(wrapper: FunctionType, inner: FunctionType, depth: int) -> FunctionType:
    """Return a copy of a function such as `grad(inner)`, whose closure leads to the converted `inner` instead."""
    if wrapper.__code__ in autograph.__code__.co_consts or not wrapper.__closure__ or not depth:
        return wrapper

    def new_cell(cell: CellType) -> CellType:
        x = cell_contents(cell)
        if x is inner:
            return CellType(autograph(inner))
        is_ours = isinstance(x, FunctionType) and package_of(x.__globals__.get("__name__")) == "wengert"
        return CellType(_rewrap_with_converted(cast("FunctionType", x), inner, depth - 1)) if is_ours else cell

    return conversion.copy_function(wrapper, wrapper.__code__, tuple(map(new_cell, wrapper.__closure__)))
