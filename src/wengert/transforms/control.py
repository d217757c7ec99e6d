"""`scan`, `while_loop`, `fori_loop`, `cond`, `switch` and `remat`.

Each traces the user's functions once (see `bodies.py`), and applies a loop or branch op from `interpreters/control` to
the flattened values. So the size of a compiled program does not depend on the number of steps. Under `no_jit`, the
loops and branches run in Python instead.

A `FlatTree` is a flattened tree, whose tensors are its `cells`. The tensors that a body closes over are its *state*,
which the op takes as extra operands. `StateLayout` splits the state into `carried` values, which a body writes to, and
`read_only` values. Its `commit` writes the final values back to the tensors.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, ParamSpec, TypeVar, cast

from wengert import tree as trees
from wengert.arrays.shaping import stack
from wengert.core import tree
from wengert.core.dtypes import DType, bool_, int64, promote
from wengert.core.shapes import as_int
from wengert.core.tree import Tree
from wengert.core.values import Tracer, Value, type_of, unwrapped
from wengert.ops import pointwise
from wengert.ops.gathering import check_bounds
from wengert.ops.linear import broadcast_scalar
from wengert.tensors.frames import thread_state
from wengert.tensors.number import as_tensor_or_number, declare_counter_range, mark_loop_counter
from wengert.tensors.numpy_tensor import as_class, plain_class_of
from wengert.tensors.operands import ArrayLike, result_dtype, to_value
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.tensors.variable import Variable
from wengert.transforms.bodies import State, StateLayout, TracedBody, placeholder_like
from wengert.transforms.calling import FlatTree, wraps
from wengert.transforms.container_copies import ContainerCopies
from wengert.transforms.jit.bindings import Guarded
from wengert.utils.arguments import as_list, require_callable
from wengert.utils.habit_hooks import explains_arguments
from wengert.utils.lists import split_list
from wengert.utils.source_info import api_boundary

P = ParamSpec("P")
T = TypeVar("T")


def _promote_weak(x: Tensor, other: Tensor, caller: str) -> Tensor:
    """Give `x` the dtype of `x + other` if `x` is weakly typed, as a Python number is.

    If `other` follows NumPy's rules for dtypes, as a tensor from `wengert.numpy` does, so does the result.
    """
    if x._weak_dtype is None:
        return as_class(x, plain_class_of(other)) if other._follows_numpy and not x._follows_numpy else x
    if other._weak_dtype is None:
        return other._wrap(to_value(x, caller, result_dtype(caller, (x, other))))
    frame = thread_state.frame
    return x._new_like(pointwise.cast(frame.read(x), promote(x._value.dtype, other._value.dtype)), frame.tag)


def _dtype_and_promotion(x: Tensor) -> tuple[DType, bool, bool]:
    """Return the stored dtype of `x`, whether `x` is weakly typed, and whether it follows NumPy's rules for dtypes."""
    return x._value.dtype, x._weak_dtype is not None, x._follows_numpy


def _eager_value(x: Value) -> int | None:
    """Return the scalar `x` as an int under `no_jit`. Return None otherwise, or if `x` is batched or traced."""
    x = unwrapped(x)
    return int(x) if thread_state.frame.mode.eager and not isinstance(x, Tracer) else None


def _clone_leaves(caller: str, x: object) -> Tree:
    """Return the tree `x` with a new tensor for each leaf, so that eager results are copies, as traced ones are."""
    return trees.map(lambda leaf: as_tensor_or_number(leaf, caller).clone(), x)


def _as_predicate(x: object, caller: str, argument: str) -> Value:
    predicate = to_value(x, caller, bool_)
    if predicate.shape:
        raise TypeError(f"{caller}: {argument} must be one bool, not of shape {predicate.shape}; use any() or all()")
    return predicate


def _trace_loop_body(
    caller: str,
    user_function: Callable[..., object],
    carry: FlatTree,
    elements: Sequence[Tensor],
    step: Callable[[Tree, list[Tensor]], tuple[object, object]],
) -> TracedBody:
    """Trace `new_carry, y = step(carry, elements)`, and check that the carry keeps its structure, shapes and dtypes.

    A Python number in the carry is promoted to the dtype that the step gives it, and the step is traced again, until
    the dtypes reach a fixed point. `carry.cells` is updated to the promoted tensors.
    """
    carry_count = len(carry.cells)

    def flat_step(cells: list[Tensor]) -> object:
        old_cells, element_cells = split_list(cells, carry_count)
        new_carry, y = step(carry.with_cells(old_cells), element_cells)
        mismatch = f"{caller}: the carry that comes out differs from that which goes in"
        pairs = zip(tree.flatten_like(carry.structure, new_carry, mismatch), old_cells, strict=False)
        return [_promote_weak(as_tensor_or_number(new, caller), old, caller) for new, old in pairs], y

    while True:
        body = TracedBody(caller, user_function, flat_step, [*carry.cells, *elements])
        new_cells = body.results.cells[:carry_count]
        old_dtypes = list(map(_dtype_and_promotion, carry.cells))
        carry.cells = [_promote_weak(old, new, caller) for old, new in zip(carry.cells, new_cells, strict=True)]
        if old_dtypes == list(map(_dtype_and_promotion, carry.cells)):
            break
    for position, (old, new) in enumerate(zip(carry.cells, new_cells, strict=True)):
        if type_of(old._value) != type_of(new._value):
            raise (ValueError if old.shape != new.shape else TypeError)(
                f"{caller}: {carry.name(position)} goes in as {old.dtype} of shape {old.shape}, but comes out as "
                f"{new.dtype} of shape {new.shape}; give the initial value that shape and dtype"
            )
    return body


def _count_steps(caller: str, sequences: FlatTree, length: int | None) -> int:
    """Return the number of steps of a scan, on which `length` and the first axes of all `sequences` must agree."""
    # Each count is `(length,)`, or `()` for a scalar.
    counts = [x.shape[:1] for x in sequences.cells]
    if length is not None:
        counts.append((as_int(length, caller, "length"),))
    if counts and all(count == counts[0] for count in counts) and counts[0] and counts[0][0] >= 0:
        return counts[0][0]
    sources = [*[f"{sequences.name(n)} of shape {x.shape}" for n, x in enumerate(sequences.cells)], f"length {length}"]
    described = " and ".join(dict(zip(counts, sources, strict=False)).values())
    raise ValueError(f"{caller}: xs and length must give one number of steps, not {described or 'none'}")


def _scan(
    caller: str, f: Callable[[Tree, Tree], object], init: object, xs: object, length: int | None, reverse: bool
) -> tuple[Tree, Tree]:
    carry, sequences = FlatTree(init, caller, "carry"), FlatTree(xs, caller, "xs")
    step_count = _count_steps(caller, sequences, length)
    # A step's writes to these leaves of `xs`, such as the running statistics of stacked layers, reach the caller.
    writable = [n for n, x in enumerate(sequences.cells) if sequences.constants[n] or isinstance(x, Variable)]

    def step(carry_tree: Tree, elements: list[Tensor]) -> tuple[object, object]:
        """Call `f`. Return the new carry and `(y, written)`, where `written` maps positions in `xs` to new values."""
        x = sequences.with_cells(elements)
        old_values = [element._value for element in elements]
        copies = ContainerCopies(caller)
        copies.add(None, xs, x)
        result = f(carry_tree, x)
        # `Guarded` is a base class of `Module`.
        if any(isinstance(container.copy, Guarded) for container in copies.changed):
            raise RuntimeError(
                f"{caller}: the function changes the attributes of a module in xs, which the caller would not see; "
                "keep such state in a Variable and assign to that"
            )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{caller}: the function must return a pair (carry, y), not {reprlib.repr(result)}")
        written = {n: elements[n].detach() for n in writable if elements[n]._value is not old_values[n]}
        return result[0], (result[1], written)

    if thread_state.frame.mode.eager and step_count:
        final_carry, outputs, direction = init, [], -1 if reverse else 1
        for n in range(step_count)[::direction]:
            final_carry, output = step(_clone_leaves(caller, final_carry), [x[n].clone() for x in sequences.cells])
            outputs.append(_clone_leaves(caller, output))
        stacked: Tree = trees.map(lambda *leaves: stack(leaves[::direction]), *outputs)
        final_carry = _clone_leaves(caller, final_carry)
    else:
        placeholders = [x._wrap(broadcast_scalar(x.shape[1:], 0, x.dtype)) for x in sequences.cells]
        body = _trace_loop_body(caller, f, carry, placeholders, step)
        final_carry, stacked = _run_traced_scan(body, carry, sequences, step_count, reverse)
    ys, written = stacked
    for n, value in written.items():
        sequences.cells[n].assign(value)
    return final_carry, ys


def _run_traced_scan(
    body: TracedBody, carry: FlatTree, sequences: FlatTree, step_count: int, reverse: bool
) -> tuple[Tree, Tree]:
    """Apply the scan op, and commit the writes of `body`. Return the final carry and the stacked outputs."""
    layout, read = StateLayout(body), thread_state.frame.read
    initial, xs = list(map(read, carry.cells)), list(map(read, sequences.cells))
    results, carried = layout.scan(body, initial, xs, step_count, reverse)
    layout.commit(carried)
    _, stacked = cast("tuple[object, Tree]", body.results.with_values(results))
    return carry.with_values(results[: len(initial)]), stacked


@api_boundary
@explains_arguments
def scan(
    f: Callable[[T, Tree], tuple[T, object]],
    init: T,
    xs: object = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[T, Tree]:
    """Run `carry, y = f(carry, x)` for each slice `x` of `xs` along the first axis.

    `f` is traced, so Python code in it cannot read the values of the carry or of `x`. It may write to tensors that it
    closes over.

    Args:
        f: The step. The carry that it returns must have the structure, shapes and dtypes of the carry that it takes.
        init: The initial carry, a tensor or a tree. A Python number takes the dtype that `f` gives it.
        xs: A tensor of shape `(steps, ...)`, or a tree of such tensors. With None, `x` is None in every step.
        length: The number of steps. It is needed only without `xs`.
        reverse: Whether to go from the last slice to the first. `ys[i]` still belongs to `xs[i]`.

    Returns:
        `(final_carry, ys)`, where `ys` has the structure of `y`, with each leaf stacked along a new first axis.

    >>> wg.scan(lambda total, x: (total + x, total), 0.0, wg.arange(4.0))
    (Tensor(6., dtype=float32), Tensor([0., 0., 1., 3.], dtype=float32))
    """
    require_callable(f, "scan")
    return _scan("scan", f, init, xs, length, bool(reverse))


def _while(caller: str, condition: Callable[[Tree], object], f: Callable[[Tree], object], init: object) -> Tree:
    # Under `no_jit`, Python runs the steps for as long as it can read the condition. The loop op runs the rest.
    while thread_state.frame.mode.eager:
        init = _clone_leaves(caller, init)
        should_continue = _eager_value(_as_predicate(condition(init), caller, "the condition"))
        if should_continue is None:
            break
        if not should_continue:
            return init
        init = f(init)

    carry = FlatTree(init, caller, "carry")

    def flat_condition(cells: list[Tensor]) -> Tensor:
        return wrap(_as_predicate(condition(carry.with_cells(cells)), caller, "the condition"))

    body = _trace_loop_body(caller, f, carry, [], lambda carry_tree, _: (f(carry_tree), None))
    traced_condition = TracedBody(caller, condition, flat_condition, carry.cells)
    layout = StateLayout(body, traced_condition)

    def with_predicate(carry_values: list[Value], state: State) -> tuple[list[Value], State]:
        """Evaluate the condition, and return the loop op's carry, which starts with the predicate."""
        predicate, state = traced_condition(carry_values, state)
        return predicate + carry_values, state

    initial = with_predicate(list(map(thread_state.frame.read, carry.cells)), layout.initial_state)
    (_, *final_carry), carried = layout.loop(lambda values, state: with_predicate(*body(values[1:], state)), *initial)
    layout.commit(carried)
    return carry.with_values(final_carry)


@api_boundary
def while_loop(cond_fun: Callable[[T], ArrayLike], body_fun: Callable[[T], T], init_val: T) -> T:
    """Run `while cond_fun(x): x = body_fun(x)` as one op, and return the final `x`.

    Both functions are traced, as in `scan`. Under `vmap`, each batch element takes its own number of steps.

    Args:
        cond_fun: Takes the carry `x`, and returns a scalar bool.
        body_fun: Takes the carry, and returns a new carry with the same structure, shapes and dtypes.
        init_val: The initial carry, a tensor or a tree.

    >>> wg.while_loop(lambda x: x < 100, lambda x: x * 3, wg.tensor(1))
    Tensor(243, dtype=int64)
    """
    require_callable(cond_fun, "while_loop", "cond_fun")
    require_callable(body_fun, "while_loop", "body_fun")
    return cast("T", _while("while_loop", cond_fun, body_fun, init_val))


class _IndexedCarry(NamedTuple):
    i: Tree
    value: Tree


@api_boundary
@explains_arguments
def fori_loop(lower: ArrayLike, upper: ArrayLike, body_fun: Callable[[Tensor, T], T], init_val: T) -> T:
    """Run `for i in range(lower, upper): x = body_fun(i, x)` as one op, and return the final `x`.

    The loop is a `scan` if both bounds are Python integers, and otherwise a `while_loop`.

    Args:
        lower: The first index, an integer or a scalar integer tensor. It may be traced.
        upper: The index at which to stop, of the same kind. It is not included.
        body_fun: Takes the index, as a scalar tensor, and the carry `x`. It returns a new carry with the same
            structure, shapes and dtypes.
        init_val: The initial carry, a tensor or a tree.

    >>> wg.fori_loop(1, 5, lambda i, product: product * i, wg.tensor(1))
    Tensor(24, dtype=int64)
    """
    require_callable(body_fun, "fori_loop", "body_fun")
    bounds = as_tensor(lower, "fori_loop"), as_tensor(upper, "fori_loop")
    if any(x.shape or x.dtype.kind not in "iu" for x in bounds):
        raise TypeError(f"fori_loop: lower and upper must be integers, not {lower!r} and {upper!r}")

    @wraps(body_fun, "fori_loop")
    def step(carry: _IndexedCarry) -> object:
        # Knowing the counter's bounds lets arithmetic on the counter skip some run-time checks.
        declare_counter_range(carry.i, lower, upper)
        value = body_fun(mark_loop_counter(carry.i, lower, upper), carry.value)
        _, structure = tree.flatten(carry.value)
        tree.flatten_like(structure, value, "fori_loop: the carry that comes out differs from that which goes in")
        return _IndexedCarry(carry.i + 1, value)

    initial = _IndexedCarry(lower, init_val)
    if isinstance(lower, int) and isinstance(upper, int):
        scan_step = wraps(step, "fori_loop")(lambda carry, _: (step(carry), None))
        final, _ = _scan("fori_loop", scan_step, initial, xs=None, length=max(upper - lower, 0), reverse=False)
    else:
        final = _while("fori_loop", lambda carry: carry.i < upper, step, initial)
    return cast("T", final.value)


def _common_result_types(caller: str, bodies: Mapping[str, TracedBody]) -> list[Tensor]:
    """Return a placeholder with the type of each result of the branches. Raise if the branches disagree.

    A Python number that one branch returns is promoted to the dtype that the other branches return.
    """
    (first_name, first), *others = bodies.items()
    for name, other in others:
        mismatch = f"{caller}: the result of {name} differs from that of {first_name}"
        tree.flatten_like(first.results.structure, other.results.with_cells(other.results.cells), mismatch)
    common_types = []
    for position, results in enumerate(zip(*[body.results.cells for body in bodies.values()], strict=True)):
        placeholders = list(map(placeholder_like, results))
        common = reduce(partial(_promote_weak, caller=caller), placeholders)
        common_dtype = _dtype_and_promotion(common)
        for name, x in zip(bodies, placeholders, strict=True):
            if x.shape != common.shape or _dtype_and_promotion(_promote_weak(x, common, caller)) != common_dtype:
                raise (ValueError if x.shape != common.shape else TypeError)(
                    f"{caller}: {first.results.name(position)} is {results[0].dtype} of shape {results[0].shape} in "
                    f"{first_name}, but {x.dtype} of shape {x.shape} in {name}"
                )
        common_types.append(common)
    return common_types


def _switch(
    caller: str, index: Value, branches: Mapping[str, Callable[..., object]], operands: tuple[object, ...]
) -> Tree:
    """Run the branch at `index`. The keys of `branches` are their names in messages."""
    if (eager_index := _eager_value(index)) is not None:
        return _clone_leaves(caller, list(branches.values())[eager_index](*operands))

    def trace_branch(name: str) -> TracedBody:
        # The body captures the operands and takes no arguments, so that a write to an operand reaches the caller.
        f = partial(branches[name], *operands)
        return TracedBody(caller, f, lambda _: f(), [], name)

    bodies = {name: trace_branch(name) for name in branches}
    result_types = _common_result_types(caller, bodies)
    layout = StateLayout(*bodies.values())

    def step(body: TracedBody, args: list[Value], state: State) -> tuple[list[Value], State]:
        results, state = body(args, state)
        return list(map(pointwise.cast, results, [x._value.dtype for x in result_types])), state

    results, carried = layout.branch(index, [partial(step, body) for body in bodies.values()])
    layout.commit(carried)
    cells = [x._new_like(value, thread_state.frame.tag) for x, value in zip(result_types, results, strict=True)]
    return next(iter(bodies.values())).results.with_cells(cells)


@api_boundary
def cond(pred: ArrayLike, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: object) -> T:
    """Return `true_fun(*operands) if pred else false_fun(*operands)`, where `pred` may be traced or batched.

    Both functions are traced, so Python code in them cannot read the values of tensors. They may write to the operands
    and to tensors that they close over. Only the writes of the selected branch take effect.

    Args:
        pred: A scalar bool.
        true_fun: The branch for a true `pred`.
        false_fun: The branch for a false `pred`. Its result must have the same structure, shapes and dtypes.
        *operands: The arguments of the branches.

    >>> wg.vmap(wg.grad(lambda x: wg.cond(x > 0, wg.log, wg.negative, x)))(wg.tensor([4.0, 0.0]))
    Tensor([ 0.25, -1.  ], dtype=float32)
    """
    require_callable(true_fun, "cond", "true_fun")
    require_callable(false_fun, "cond", "false_fun")
    index = pointwise.cast(~_as_predicate(pred, "cond", "pred"), int64)  # `true_fun` is branch 0.
    return cast("T", _switch("cond", index, {"true_fun": true_fun, "false_fun": false_fun}, operands))


@api_boundary
def switch(index: ArrayLike, branches: Sequence[Callable[..., T]], *operands: object) -> T:
    """Return `branches[index](*operands)`, where `index` may be traced or batched. This is `cond` for many branches.

    Args:
        index: A scalar integer.
        branches: The functions. Their results must all have the same structure, shapes and dtypes.
        *operands: The arguments of the branches.

    Raises:
        IndexError: If `index` is negative or too large. Unlike in JAX, it is not clamped.

    >>> wg.switch(wg.tensor(1), [wg.sin, wg.cos, wg.negative], wg.tensor(0.0))
    Tensor(1., dtype=float32)
    """
    position = to_value(index, "switch")
    branches = as_list(branches, "switch", "branches")
    if position.shape or position.dtype.kind not in "biu" or not branches or not all(map(callable, branches)):
        raise TypeError(
            f"switch: pass one integer and a list of functions, not {type_of(position)} and {branches!r:.60}"
        )
    out_of_range = f"switch: there is no branch {{}} among {len(branches)}"
    position = check_bounds(position, 0, len(branches) - 1, IndexError, out_of_range)
    return cast("T", _switch("switch", position, {f"branch {n}": f for n, f in enumerate(branches)}, operands))


@explains_arguments
def remat(f: Callable[P, T]) -> Callable[P, T]:
    """Return a version of `f` whose backward pass runs `f` again, in place of saving its intermediate values.

    This is gradient checkpointing, which trades time for memory. Both runs draw the same random numbers.

    Args:
        f: The function. It is traced like a branch of `cond`, so Python code in it cannot read the values of tensors.

    >>> block = wg.remat(lambda x: wg.sin(wg.sin(x)))
    >>> wg.grad(block)(0.0)
    Tensor(1., dtype=float32)
    """

    @wraps(f, "remat")
    @api_boundary
    def rematerialized(*args: P.args, **kwargs: P.kwargs) -> T:
        # The backward pass of a branch op recomputes the branch, so a switch with a single branch does the job.
        only_branch = wraps(f, "remat")(lambda args, kwargs: f(*args, **kwargs))
        return cast("T", _switch("remat", broadcast_scalar((), 0, int64), {"f": only_branch}, (args, kwargs)))

    return rematerialized
