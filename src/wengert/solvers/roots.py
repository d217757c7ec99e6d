"""`wg.root`: the solution of an equation, differentiated by the implicit function theorem.

If `f(x, params) = 0`, then the tangent `dx` solves the linear system `(df/dx) dx = -(df/dparams) dparams`. So the
solver runs without derivatives, and its result goes through an identity function whose custom jvp and vjp rules solve
that system. Throughout this file, `params` are the float tensors that `f` closes over, and `constants` are tensors that
the rules need but do not differentiate with respect to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar, cast

from wengert.arrays.shaping import concat
from wengert.core import tree
from wengert.core.dtypes import compute_dtype, float_info, is_inexact, kind
from wengert.core.tree import Tree
from wengert.core.values import type_of
from wengert.interpreters.recording import detached
from wengert.ops import pointwise
from wengert.ops.decompositions import Solve
from wengert.ops.matrices import eye
from wengert.ops.shaping import reshape, swap_last
from wengert.solvers.convergence import NOISE_SAMPLES, Accuracy, check_converged
from wengert.solvers.rounding_noise import run_with_noise
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import enter_transform
from wengert.tensors.operands import ArrayLike, result_dtype, to_value
from wengert.tensors.scopes import no_grad
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.bodies import TracedBody
from wengert.transforms.calling import FlatTree
from wengert.transforms.custom import RuleFrame, custom_jvp
from wengert.transforms.forward import jvp
from wengert.transforms.jit.bindings import Bindings
from wengert.transforms.reverse import vjp
from wengert.transforms.vmap import vmap
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary

T = TypeVar("T")
MatVec = Callable[[ArrayLike], Tensor]
LinearSolver = Callable[[MatVec, Tensor], ArrayLike]
FlatEquations = Callable[[Tensor, list[Tensor], list[Tensor]], Tensor]  # (flat unknowns, params, constants) -> vector


def _solve_dense(matvec: MatVec, b: Tensor) -> Tensor:
    """Solve `matvec(v) = b` by building the dense matrix. This is the default `linear_solver`."""
    transposed = vmap(matvec)(wrap(eye(b.size, b.size, b.dtype)))
    dtype = compute_dtype(b.dtype)
    matrix = swap_last(to_value(transposed, "root", dtype))
    rhs = reshape(to_value(b, "root", dtype), (b.size, 1))
    (solution,) = Solve()(matrix, rhs)
    return wrap(pointwise.cast(reshape(solution, b.shape), b.dtype))


def _ravel(parts: Sequence[Tensor]) -> Tensor:
    return concat([x.flatten() for x in parts])


def _unravel(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Split the vector `flat` into tensors with the shapes and dtypes of `like`."""
    bounds = pairwise(accumulate((x.size for x in like), initial=0))
    return [flat[start:stop].reshape(x.shape).astype(x.dtype) for (start, stop), x in zip(bounds, like, strict=True)]


def _run_solver(f: Callable[[T], object], x0: T, solver: Callable[[Callable[[T], object], T], object]) -> FlatTree:
    """Call `solver` under `no_grad`, check its result against `x0`, and return the leaves of the solution."""
    leaves = FlatTree(x0, "root", "x0").require_floats()
    with no_grad():
        outputs = tree.flatten_up_to(leaves.structure, solver(f, x0), "root: what the solver returns does not match x0")
        # An unknown whose guess is a Python number takes the dtype of the equations.
        dtypes = [x.dtype for x in leaves.cells]
        if any(x._weak_dtype for x in leaves.cells):
            dtype = result_dtype("root", [*FlatTree(f(x0), "root", "the result of f").cells, 0.0])
            dtypes = [dtype if x._weak_dtype else x.dtype for x in leaves.cells]
        cells = [wrap(to_value(x, "root", dtype)) for x, dtype in zip(outputs, dtypes, strict=True)]
    for n, (guess, solution) in enumerate(zip(leaves.cells, cells, strict=True)):
        if guess.shape != solution.shape:
            raise ValueError(f"root: {leaves.name(n)} has shape {guess.shape}, but the solver returns {solution.shape}")
        if solution.dtype.kind == "c":
            raise TypeError(f"root: {leaves.name(n)} is complex; solve for its real and imaginary parts")
    leaves.cells = cells
    return leaves


class ImplicitDifferentiation:
    """Builds the functions that give solutions their derivatives, using one `linear_solver`.

    Attributes:
        captured: The tensors that `linear_solver` closes over. A rule may run long after the call of `root`, so their
            values at that call are passed to the rule, at the end of the `constants`.
    """

    def __init__(self, linear_solver: LinearSolver) -> None:
        self.linear_solver = linear_solver
        # The named axes of the enclosing `vmap` and `pmap` calls, which `linear_solver` may use in collectives.
        self.axes = thread_state.frame.mode.axes
        self.captured = Bindings({"linear_solver": linear_solver}).tensors

    def make_identity(self, residual: FlatEquations, check_accuracy: bool = False) -> FlatEquations:
        """Return a function of `(x, params, constants)` that returns `x`, with the derivatives of a root of `residual`.

        With `check_accuracy`, the first two `constants` are the fields of the solution's `Accuracy`, and the rules
        raise if the solution is not accurate enough.
        """

        def root(x: Tensor, params: list[Tensor], constants: list[Tensor]) -> Tensor:
            return x.clone()

        # These two multiply by the Jacobian `d residual / dx` and by its transpose. `point` is `[x, *params]`.
        def jacobian_times(v: Tensor, point: list[Tensor], constants: list[Tensor]) -> Tensor:
            return cast("Tensor", jvp(lambda x: residual(x, point[1:], constants), (point[0],), (v,))[1])

        def transpose_times(v: Tensor, point: list[Tensor], constants: list[Tensor]) -> Tensor:
            _, pullback = vjp(lambda x: residual(x, point[1:], constants), point[0])
            return cast("Tensor", pullback(v)[0])

        def jvp_rule(primals: tuple[Tensor, list[Tensor], list[Tensor]], tangents: tuple[object, ...]) -> object:
            _, params, constants = primals
            x = identity(*primals)
            _, residual_tangent = jvp(lambda params: residual(x, params, constants), (params,), (tangents[1],))
            if check_accuracy:  # a Newton step estimates the error of `x`
                accuracy = Accuracy(*constants[:2])
                accuracy.check_error(self._solve_linear(jacobian_times, accuracy.residual, [x, *params], constants))
            return x, self._solve_linear(jacobian_times, -residual_tangent, [x, *params], constants)

        def vjp_forward(x: Tensor, params: list[Tensor], constants: list[Tensor]) -> object:
            solution = identity(x, params, constants)
            return solution, (solution, params, constants)

        def vjp_backward(saved: tuple[Tensor, list[Tensor], list[Tensor]], g: Tensor) -> object:
            x, params, constants = saved
            _, pullback = vjp(lambda params: residual(x, params, constants), params)
            adjoint = self._solve_linear(transpose_times, -g, [x, *params], constants)
            if check_accuracy:  # the adjoint gives the error of `x` along `g` without another solve
                accuracy = Accuracy(*constants[:2])
                accuracy.check_error((adjoint * accuracy.residual).sum() / abs(g).sum())
            return None, pullback(adjoint)[0], None

        identity = custom_jvp(root)
        identity.defjvp(jvp_rule)
        identity.defvjp(vjp_forward, vjp_backward)
        return identity

    def _solve_linear(self, product: FlatEquations, b: Tensor, point: list[Tensor], constants: list[Tensor]) -> Tensor:
        """Return the `v` with `product(v, point, constants) = b`.

        This linear system is differentiated implicitly too, so higher derivatives do not go through `linear_solver`.
        """
        read = thread_state.frame.read
        rhs = detached(read(b))
        point_values = [detached(read(x)) for x in point]
        constant_values = [detached(read(x)) for x in constants]
        captured_values = constant_values[len(constant_values) - len(self.captured) :]
        # In this frame, the linear solver sees its captured tensors with the values that they had when `root` was
        # called.
        frame = RuleFrame("linear_solver", self.captured, captured_values, self.axes)

        def matvec(v: ArrayLike) -> Tensor:
            vector = wrap(to_value(v, "root", b.dtype))
            return product(vector, list(map(wrap, point_values)), list(map(wrap, constant_values)))

        with enter_transform(frame), no_grad():
            solution = to_value(self.linear_solver(matvec, wrap(rhs)), "root", b.dtype)
        if solution.shape != b.shape:
            raise ValueError(f"root: linear_solver must return a vector of shape {b.shape}, not {solution.shape}")
        # The params of the linear system are `[b, *point]`.
        identity = self.make_identity(lambda v, params, constants: product(v, params[1:], constants) - params[0])
        return identity(wrap(solution), [b, *point], constants)


@api_boundary
def root(
    f: Callable[[T], object],
    x0: T,
    solver: Callable[[Callable[[T], Tree], T], object],
    *,
    linear_solver: LinearSolver | None = None,
) -> T:
    """Solve `f(x) = 0` with `solver`, and return a solution that is differentiable.

    The solution is differentiable with respect to the tensors that `f` closes over, in forward and reverse mode and to
    any order. The derivatives come from the implicit function theorem, and do not go through the solver.

    Args:
        f: The equations. It takes a tree like `x0`, and returns a tree of real floats with as many elements in all. It
            is traced like a branch of `cond`, and must not write to outside tensors.
        x0: The initial guess, a tree of real floats.
        solver: Called as `solver(f, x0)`, under `no_grad`, and returns the solution. It can be any code, such as
            SciPy's, except that under `jit` and `vmap` it must be traceable.
        linear_solver: Called as `linear_solver(matvec, b)` to compute derivatives, and returns the vector `v` with
            `matvec(v) = b`. `matvec` multiplies a flat vector by the Jacobian of `f` or by its transpose. The default
            builds the dense matrix and factorizes it.

    Returns:
        The solution, as a tree of tensors with the structure and shapes of `x0`.

    Raises:
        RuntimeError: If the solver has not converged.

    >>> def newton(f, x):
    ...     return wg.fori_loop(0, 9, lambda _, x: x - f(x) / wg.grad(f)(x), x)
    >>> wg.value_and_grad(lambda a: wg.root(lambda x: x * x - a, 1.0, newton))(4.0)
    (Tensor(2., dtype=float32), Tensor(0.25, dtype=float32))
    """
    for name, function in {"f": f, "solver": solver, "linear_solver": linear_solver or f}.items():
        require_callable(function, "root", name)
    solution = _run_solver(f, x0, solver)
    if not any(x.size for x in solution.cells):
        return x0
    # Trace `f` once. The trace can then be called with other values of the unknowns and of the captured tensors.
    body = TracedBody("root", f, lambda cells: f(cast("T", solution.with_cells(cells))), solution.cells)
    if body.written:
        raise RuntimeError("root: f must not write to a tensor from outside, or draw from the global random stream")
    x = _ravel(solution.cells)
    equation_count = sum(y.size for y in body.results.cells)
    if equation_count != x.size or any(kind(y.dtype) != "f" for y in body.results.cells):
        returned = ", ".join(str(type_of(y._value)) for y in body.results.cells)
        raise ValueError(f"root: f must return as many real floats as x0 has, {x.size}, not {returned or 'none'}")
    # `body.state` holds the values of the tensors that `f` closes over.
    param_keys = [key for key, value in body.state.items() if is_inexact(value.dtype)]
    constant_keys = [key for key in body.state if key not in param_keys]

    def residual(x: Tensor, params: list[Tensor], constants: list[Tensor]) -> Tensor:
        read = thread_state.frame.read
        # The zip drops the tensors of the linear solver, which may follow the constants of `f`.
        state = dict(zip(param_keys + constant_keys, map(read, params + constants), strict=False))
        unknowns = [read(part) for part in _unravel(x, solution.cells)]
        results = body(unknowns, state)[0]
        return _ravel(list(map(wrap, results))).astype(x.dtype)

    implicit = ImplicitDifferentiation(linear_solver or _solve_dense)
    params = [wrap(body.state[key]) for key in param_keys]
    constants = [wrap(body.state[key]) for key in constant_keys]
    dtypes = [y.dtype for y in solution.cells + body.results.cells]
    coarsest_dtype = max(dtypes, key=lambda dtype: float(float_info(dtype).eps))
    with no_grad():
        # Running `f` with injected rounding errors shows how large a residual rounding alone can explain.
        inputs = [*map(thread_state.frame.read, solution.cells), *[body.state[key] for key in body.keys]]
        program = body.entry.program
        runs = [run_with_noise(program, seed, list(map(detached, inputs))) for seed in range(NOISE_SAMPLES)]
        noisy = [_ravel(list(map(wrap, results))).astype(x.dtype) for results in runs]
        accuracy = check_converged(lambda x: residual(x, params, constants), x, noisy, coarsest_dtype)
    # The rules' constants are the two fields of `accuracy`, the constants of `f`, and the linear solver's tensors.
    identity = implicit.make_identity(lambda x, params, extra: residual(x, params, extra[2:]), check_accuracy=True)
    x = identity(x, params, [*accuracy, *constants, *[y.detach() for y in implicit.captured]])
    return cast("T", solution.with_cells(_unravel(x, solution.cells)))
