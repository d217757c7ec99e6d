"""The solution of an equation, differentiated by the implicit function theorem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar, cast

import numpy as np

from wengert.arrays.shaping import concat
from wengert.core import tree
from wengert.core.dtypes import compute_dtype, float_info, is_inexact, kind
from wengert.core.tree import Tree
from wengert.core.values import type_of
from wengert.interpreters.recording import detached
from wengert.ops import pointwise
from wengert.ops.decompositions import Solve
from wengert.ops.shaping import reshape, swap_last
from wengert.solvers.convergence import SAMPLES, Accuracy, checked
from wengert.solvers.rounding_noise import jittered
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import entered
from wengert.tensors.operands import ArrayLike, result_dtype, to_value
from wengert.tensors.scopes import no_grad
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.bodies import Body
from wengert.transforms.calling import Leaves
from wengert.transforms.custom import SealedFrame, custom_jvp
from wengert.transforms.forward import jvp
from wengert.transforms.jit.bindings import Bindings
from wengert.transforms.reverse import vjp
from wengert.transforms.vmap import vmap
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary

T = TypeVar("T")
Product = Callable[[ArrayLike], Tensor]
LinearSolver = Callable[[Product, Tensor], ArrayLike]
Parameters = list[Tensor]
Residual = Callable[[Tensor, Parameters, Parameters], Tensor]  # of the unknowns, the floats, and the others


def _densely(product: Product, b: Tensor) -> Tensor:
    columns = vmap(product)(wrap(np.eye(b.size, dtype=b.dtype)))
    a, rhs = (to_value(x, "root", compute_dtype(b.dtype)) for x in (columns, b))
    return wrap(pointwise.cast(reshape(Solve()(swap_last(a), reshape(rhs, (b.size, 1)))[0], b.shape), b.dtype))


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return concat([x.flatten() for x in parts])


def _parts(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    runs = pairwise(accumulate((x.size for x in like), initial=0))
    return [flat[start:stop].reshape(x.shape).astype(x.dtype) for (start, stop), x in zip(runs, like, strict=True)]


def _solved(f: Callable[[T], object], x0: T, solver: Callable[[Callable[[T], object], T], object]) -> Leaves:
    start = Leaves(x0, "root", "x0").require_floats()
    with no_grad():
        found = tree.subtrees(start.structure, solver(f, x0), "root: what the solver returns does not match x0")
        # A Python number takes the precision of the equation.
        own = [x.dtype for x in start.cells]
        if any(x._weak_dtype for x in start.cells):
            dtype = result_dtype("root", [*Leaves(f(x0), "root", "the result of f").cells, 0.0])
            own = [dtype if x._weak_dtype else x.dtype for x in start.cells]
        cells = [wrap(to_value(x, "root", dtype)) for x, dtype in zip(found, own, strict=True)]
    for n, (old, new) in enumerate(zip(start.cells, cells, strict=True)):
        if old.shape != new.shape:
            raise ValueError(f"root: {start.name(n)} has shape {old.shape}, but the solver returns {new.shape}")
        if new.dtype.kind == "c":
            raise TypeError(f"root: {start.name(n)} is complex; solve for its real and imaginary parts")
    start.cells = cells
    return start


class Implicit:
    """Gives solutions their derivatives. The last of the `others` are the tensors that `linear_solver` closes over."""

    def __init__(self, linear_solver: LinearSolver) -> None:
        self.linear_solver, self.axes = linear_solver, thread_state.frame.mode.axes
        self.captured = Bindings({"linear_solver": linear_solver}).tensors

    def solution(self, residual: Residual, is_checked: bool = False) -> Residual:
        """The identity on a solution, with its derivatives with respect to the floats on which `residual` depends.

        With `is_checked`, the first two of the `others` are the solution's `Accuracy`.
        """

        def root(x: Tensor, floats: Parameters, others: Parameters) -> Tensor:
            return x.clone()

        def forward(t: Tensor, at: Parameters, others: Parameters) -> Tensor:
            return cast("Tensor", jvp(lambda x: residual(x, at[1:], others), (at[0],), (t,))[1])

        def backward(v: Tensor, at: Parameters, others: Parameters) -> Tensor:
            return cast("Tensor", vjp(lambda x: residual(x, at[1:], others), at[0])[1](v)[0])

        def pushed(primals: tuple[Tensor, Parameters, Parameters], tangents: tuple[object, object, object]) -> object:
            x, (_, floats, others) = identity(*primals), primals
            change = jvp(lambda moved: residual(x, moved, others), (floats,), (tangents[1],))[1]
            if is_checked:
                accuracy = Accuracy(*others[:2])
                accuracy.require(self._solved(forward, accuracy.residual, [x, *floats], others))
            return x, self._solved(forward, -change, [x, *floats], others)

        def there(x: Tensor, floats: Parameters, others: Parameters) -> object:
            return (found := identity(x, floats, others)), (found, floats, others)

        def back(saved: tuple[Tensor, Parameters, Parameters], g: Tensor) -> object:
            x, floats, others = saved
            pull = vjp(lambda moved: residual(x, moved, others), floats)[1]
            adjoint = self._solved(backward, -g, [x, *floats], others)
            if is_checked:  # the error along `g` needs no further solve
                accuracy = Accuracy(*others[:2])
                accuracy.require((adjoint * accuracy.residual).sum() / abs(g).sum())
            return None, pull(adjoint)[0], None

        identity = custom_jvp(root)
        identity.defjvp(pushed)
        identity.defvjp(there, back)
        return identity

    def _solved(self, product: Residual, b: Tensor, at: Parameters, others: Parameters) -> Tensor:
        """A linear system is an equation too, so higher orders do not go through its solver's iterations either."""
        (rhs,), floats, rest = ([detached(thread_state.frame.read(x)) for x in xs] for xs in ([b], at, others))
        frame = SealedFrame("linear_solver", self.captured, rest[len(rest) - len(self.captured) :], self.axes)

        def multiply(v: ArrayLike) -> Tensor:
            return product(wrap(to_value(v, "root", b.dtype)), list(map(wrap, floats)), list(map(wrap, rest)))

        with entered(frame), no_grad():
            found = to_value(self.linear_solver(multiply, wrap(rhs)), "root", b.dtype)
        if found.shape != b.shape:
            raise ValueError(f"root: linear_solver must return a vector of shape {b.shape}, not {found.shape}")
        linear = self.solution(lambda v, floats, others: product(v, floats[1:], others) - floats[0])
        return linear(wrap(found), [b, *at], others)


@api_boundary
def root(
    f: Callable[[T], object],
    x0: T,
    solver: Callable[[Callable[[T], Tree], T], object],
    *,
    linear_solver: LinearSolver | None = None,
) -> T:
    """The `x` with `f(x) = 0` that `solver(f, x0)` finds, with derivatives by whatever `f` closes over.

    They come from the implicit function theorem, in every mode and order, and do not go through the solver.

    Args:
        f: Takes a tree like `x0`, and returns one with as many elements. It is traced like a branch of `cond`.
        x0: A tree of real floats.
        solver: Any code; it runs under `no_grad`. If it has not converged, that is a `RuntimeError`.
        linear_solver: `linear_solver(product, b)` is the vector `v` with `product(v) = b`, where `product` multiplies
            by the Jacobian of `f` or by its transpose. By default the dense matrix is made and factorised.

    >>> def newton(f, x):
    ...     return wg.fori_loop(0, 9, lambda _, x: x - f(x) / wg.grad(f)(x), x)
    >>> wg.value_and_grad(lambda a: wg.root(lambda x: x * x - a, 1.0, newton))(4.0)
    (Tensor(2., dtype=float32), Tensor(0.25, dtype=float32))
    """
    for name, function in {"f": f, "solver": solver, "linear_solver": linear_solver or f}.items():
        require_callable(function, "root", name)
    found = _solved(f, x0, solver)
    if not any(x.size for x in found.cells):
        return x0
    body = Body("root", f, lambda cells: f(cast("T", found.with_cells(cells))), found.cells)
    if body.written:
        raise RuntimeError("root: f must not write to a tensor from outside, or draw from the global random stream")
    x, equations = _flat(found.cells), sum(y.size for y in body.results.cells)
    if equations != x.size or any(kind(y.dtype) != "f" for y in body.results.cells):
        returned = ", ".join(str(type_of(y._value)) for y in body.results.cells)
        raise ValueError(f"root: f must return as many real floats as x0 has, {x.size}, not {returned or 'none'}")
    moving = [key for key, value in body.state.items() if is_inexact(value.dtype)]
    fixed = [key for key in body.state if key not in moving]

    def residual(x: Tensor, floats: Parameters, others: Parameters) -> Tensor:
        read = thread_state.frame.read
        state = dict(zip(moving + fixed, map(read, floats + others), strict=False))
        return _flat(list(map(wrap, body(list(map(read, _parts(x, found.cells))), state)[0]))).astype(x.dtype)

    implicit = Implicit(linear_solver or _densely)
    floats, others = ([wrap(body.state[key]) for key in keys] for keys in (moving, fixed))
    coarsest = max((y.dtype for y in found.cells + body.results.cells), key=lambda dtype: float(float_info(dtype).eps))
    with no_grad():
        inputs = [*map(thread_state.frame.read, found.cells), *[body.state[key] for key in body.keys]]
        runs = [jittered(body.trace.call.program, seed, list(map(detached, inputs))) for seed in range(SAMPLES)]
        noisy = [_flat(list(map(wrap, results))).astype(x.dtype) for results in runs]
        accuracy = checked(lambda x: residual(x, floats, others), x, noisy, coarsest)
    identity = implicit.solution(lambda x, floats, others: residual(x, floats, others[2:]), is_checked=True)
    x = identity(x, floats, [*accuracy, *others, *[y.detach() for y in implicit.captured]])
    return cast("T", found.with_cells(_parts(x, found.cells)))
