"""`sparse_jacobian` and `sparse_hessian`, which return SciPy's sparse arrays.

This file checks the arguments, traces the user's function and caches the trace. `evaluation.py` turns the traced
program into compiled code for the matrix.

If the function branches in Python on a traced value, the trace has a *guard*, which checks in each call that the branch
still goes the same way. A *path* lists the outcomes of those branches.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np

from wengert.interpreters.guards import GuardFailure
from wengert.tensors.frames import thread_state
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.operands import is_array
from wengert.tensors.reading import concrete_array
from wengert.tensors.scopes import override_mode
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.calling import wraps
from wengert.transforms.jit.arguments import CallArguments, flatten_call
from wengert.transforms.jit.entry import CacheEntry
from wengert.transforms.jit.tracing import trace_reusable
from wengert.transforms.reverse import named_grad
from wengert.utils.arguments import require_callable
from wengert.utils.extras import require
from wengert.utils.source_info import api_boundary

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from wengert.sparsity.evaluation import JacobianEvaluator

_MAX_CACHED_SIGNATURES = 16  # The limit for each function that `sparse_jacobian` returns.


def _as_real_tensor(x: object, caller: str, description: str) -> Tensor:
    """Return `x` as a tensor, and raise unless it is one array of real floats. The error calls it `description`."""
    if not is_array(x):
        raise TypeError(
            f"{caller}: {description} must be one array, not {type(x).__name__}; join its parts with wg.concat"
        )
    tensor = as_tensor(x, caller)
    if tensor.dtype.kind in "biuc":
        raise TypeError(f"{caller}: {description} must hold real floats, not {tensor.dtype}; convert it with astype")
    return tensor


def _trace_pure(caller: str, f: Callable[..., object], arguments: CallArguments, path: list[int]) -> CacheEntry:
    """Trace `f` with the guard outcomes in `path`, and raise if `f` changes any state."""

    @wraps(f, caller)
    def checked(x: Tensor, /, *args: object, **kwargs: object) -> Tensor:
        # The clones let `f` write to its argument, and make the result a program output even if `f` returns an input.
        return _as_real_tensor(f(x.clone(), *args, **kwargs), caller, "the result").clone()

    trace = trace_reusable(caller, checked, arguments, path)
    if trace.changes:
        raise RuntimeError(
            f"{caller}: the function must not write to a tensor from outside, or draw from the global random stream"
        )
    return trace


def _check_not_transformed(caller: str) -> None:
    """Raise inside a trace or a derivative, neither of which can follow a SciPy array."""
    mode = thread_state.frame.mode
    differentiator = mode.differentiator if mode.recording else None  # The name of a transform such as `grad`.
    transform = "a traced function" if mode.is_tracing else differentiator
    if transform:
        raise TypeError(f"{caller}: its result is a SciPy array, so it cannot be used inside {transform}")


def _make_sparse_jacobian(caller: str, f: Callable[..., object]) -> Callable[..., csr_array[np.floating]]:
    require("scipy", "sparse", caller)
    from wengert.sparsity.evaluation import JacobianEvaluator

    cache: dict[Hashable, tuple[CacheEntry, JacobianEvaluator]] = {}  # By the signature of the arguments.

    def evaluate(arguments: CallArguments) -> csr_array[np.floating]:
        frame = thread_state.frame
        signature, traced_args = flatten_call(frame, arguments)
        trace, evaluator = cache.get(signature, (None, None))
        # After a guard fails, the new trace is given the outcomes that the compiled code found. Tracing would compute
        # them with NumPy, which may round differently, and so take the failing branch again.
        path: list[int] = []
        while True:
            # `match` returns None if the trace is stale, for example because a global that `f` reads was rebound.
            inputs = None if trace is None else trace.match(frame, traced_args)
            if trace is None or inputs is None:
                trace = _trace_pure(caller, f, arguments, path)
                inputs = trace.inputs.collect_traced(frame, traced_args)
                evaluator = None
            arrays = list(map(concrete_array, inputs.values + trace.closure))
            if evaluator is None or not evaluator.holds_for(arrays):
                evaluator = JacobianEvaluator(trace.program, arrays)
                cache[signature] = trace, evaluator
                for old_signature in list(cache)[:-_MAX_CACHED_SIGNATURES]:
                    cache.pop(old_signature, None)
            try:
                return evaluator(arrays)
            except GuardFailure as failure:
                path = [*trace.guard_outcomes[: failure.position], failure.outcome]
                trace = None

    @wraps(f, caller)
    @api_boundary
    def jacobian(x: object, /, *args: object, **kwargs: object) -> csr_array[np.floating]:
        _check_not_transformed(caller)
        if not (isinstance(x, np.ndarray) and x.dtype.kind == "f"):  # Converting a NumPy array would copy it.
            x = _as_real_tensor(as_tensor_or_number(x, caller), caller, "the first argument")
        # The trace must be the same inside `no_grad`, `no_jit` or a solver as at the top level.
        with override_mode(
            lambda mode: mode._replace(recording=True, inlining=False, eager=False, differentiator=None)
        ):
            return evaluate(CallArguments((x, *args), kwargs, {}))

    return jacobian


def sparse_jacobian(f: Callable[..., object]) -> Callable[..., csr_array[np.floating]]:
    """Return a function that computes the sparse Jacobian of `f` with respect to its first argument.

    The first call for each shape is slow: it finds a sparsity pattern that is valid at every point, and compiles the
    few Jacobian-vector products that give the entries. The returned function caches that work, so create it once. It
    needs SciPy, from the extra `sparse`, and cannot be called inside a transform.

    Args:
        f: A function whose first argument and whose result are each one array of real floats. It must not change any
            state, or branch in Python on its first argument.

    Returns:
        A function with the arguments of `f` that returns a `scipy.sparse.csr_array` of shape `(y.size, x.size)`, where
        `y = f(x, ...)`. The matrix can contain explicit zeros.

    >>> wg.sparse_jacobian(lambda x: x[1:] * x[:-1])(wg.tensor([1.0, 2.0, 3.0])).toarray()
    array([[2., 1., 0.],
           [0., 3., 2.]], dtype=float32)
    """
    return _make_sparse_jacobian("sparse_jacobian", require_callable(f, "sparse_jacobian"))


def sparse_hessian(f: Callable[..., object]) -> Callable[..., csr_array[np.floating]]:
    """Return a function that computes the sparse Hessian of `f` with respect to its first argument.

    This is the `sparse_jacobian` of the gradient of `f`, with the same caching and the same restrictions.

    Args:
        f: A function whose first argument is one array of real floats, and which returns a real scalar.

    Returns:
        A function with the arguments of `f` that returns a `scipy.sparse.csr_array` of shape `(x.size, x.size)`, where
        `x` is the first argument.

    >>> spring_energy = lambda x: ((x[1:] - x[:-1]) ** 2).sum() / 2
    >>> hessian = wg.sparse_hessian(spring_energy)(wg.zeros(4))
    >>> hessian.toarray()
    array([[ 1., -1.,  0.,  0.],
           [-1.,  2., -1.,  0.],
           [ 0., -1.,  2., -1.],
           [ 0.,  0., -1.,  1.]], dtype=float32)
    >>> hessian.nnz
    10
    """
    return _make_sparse_jacobian("sparse_hessian", named_grad("sparse_hessian", f))
