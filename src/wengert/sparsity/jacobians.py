"""Jacobians and Hessians as SciPy's sparse arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np

from wengert.interpreters.guards import GuardFailure
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import is_array
from wengert.tensors.reading import concrete
from wengert.tensors.scopes import override_mode
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.calling import wraps
from wengert.transforms.jit.arguments import CallArguments, flatten_call
from wengert.transforms.jit.entry import CacheEntry
from wengert.transforms.jit.tracing import trace_reusable
from wengert.transforms.reverse import gradient_of
from wengert.utils.arguments import require_callable
from wengert.utils.extras import require
from wengert.utils.source_info import api_boundary

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from wengert.sparsity.evaluation import Entries

_REMEMBERED = 16  # signatures


def _real(x: object, caller: str, what: str) -> Tensor:
    if not is_array(x):
        raise TypeError(f"{caller}: {what} must be one array, not {type(x).__name__}; join its parts with wg.concat")
    if (tensor := as_tensor(x, caller)).dtype.kind in "biuc":
        raise TypeError(f"{caller}: {what} must be of real floats, not {tensor.dtype}; convert it with astype")
    return tensor


def _traced(caller: str, f: Callable[..., object], arguments: CallArguments, path: list[int]) -> CacheEntry:
    own = wraps(f, caller)(
        lambda x, *args, **kwargs: _real(f(x.clone(), *args, **kwargs), caller, "the result").clone()
    )
    trace = trace_reusable(caller, own, arguments, path)
    if trace.changes:
        raise RuntimeError(
            f"{caller}: the function must not write to a tensor from outside, or draw from the global random stream"
        )
    return trace


def _sparse(caller: str, f: Callable[..., object]) -> Callable[..., csr_array[np.floating]]:
    require("scipy", "sparse", caller)
    from wengert.sparsity.evaluation import Entries

    known: dict[Hashable, tuple[CacheEntry, Entries]] = {}

    def evaluated(arguments: CallArguments) -> csr_array[np.floating]:
        frame = thread_state.frame
        key, traced = flatten_call(frame, arguments)
        trace, entries = known.get(key, (None, None))
        path: list[int] = []  # the outcomes of guards as compiled code has found them, which may round otherwise
        while True:
            if trace is None or (inputs := trace.match(frame, traced)) is None:
                trace, entries = _traced(caller, f, arguments, path), None
                inputs = trace.inputs.collect_traced(frame, traced)
            arrays = list(map(concrete, inputs.values + trace.closure))
            if not (entries and entries.holds_for(arrays)):
                known[key] = _, entries = trace, Entries(trace.call.program, arrays)
                for old in list(known)[:-_REMEMBERED]:
                    known.pop(old, None)
            try:
                return entries(arrays)
            except GuardFailure as deviation:
                path, trace = [*trace.guard_outcomes[: deviation.position], deviation.outcome], None

    @wraps(f, caller)
    @api_boundary
    def jacobian(x: object, /, *args: object, **kwargs: object) -> csr_array[np.floating]:
        mode = thread_state.frame.mode
        if inside := "a traced function" if mode.is_tracing else mode.recording and mode.differentiator:
            raise TypeError(f"{caller}: its result is a SciPy array, so it cannot be used inside {inside}")
        is_plain = isinstance(x, np.ndarray) and x.dtype.kind == "f"  # which is then not copied
        point = x if is_plain else _real(as_tensor(x, caller), caller, "the first argument")
        with override_mode(
            lambda mode: mode._replace(recording=True, inlining=False, eager=False, differentiator=None)
        ):
            return evaluated(CallArguments((point, *args), kwargs, {}))

    return jacobian


def sparse_jacobian(f: Callable[..., object]) -> Callable[..., csr_array[np.floating]]:
    """The function that computes the Jacobian of `f` by its first argument, as a `scipy.sparse.csr_array`.

    `f` takes an array and returns one, and the matrix has a row and a column for each of their elements. The first call
    finds a pattern that holds at every point, and compiles the few products that give its entries. It needs the extra
    `sparse`.

    >>> wg.sparse_jacobian(lambda x: x[1:] * x[:-1])(wg.tensor([1.0, 2.0, 3.0])).toarray()
    array([[2., 1., 0.],
           [0., 3., 2.]], dtype=float32)
    """
    return _sparse("sparse_jacobian", require_callable(f, "sparse_jacobian"))


def sparse_hessian(f: Callable[..., object]) -> Callable[..., csr_array[np.floating]]:
    """Like `sparse_jacobian`, for the second derivatives of a function that returns a scalar."""
    return _sparse("sparse_hessian", gradient_of("sparse_hessian", f))
