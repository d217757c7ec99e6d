"""Loops and branches that compile as such, however many steps they take."""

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
from wengert.interpreters.control import scan as scanning
from wengert.interpreters.control.branch import branch
from wengert.interpreters.control.loop import run_loop
from wengert.ops import pointwise
from wengert.ops.gathering import check_bounds
from wengert.ops.linear import broadcast_scalar
from wengert.tensors.frames import thread_state
from wengert.tensors.number import as_cell, as_counter
from wengert.tensors.operands import ArrayLike, result_dtype, to_value
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.tensors.variable import Variable
from wengert.transforms.bodies import Body, Outside, State
from wengert.transforms.calling import Leaves, wraps
from wengert.transforms.container_copies import Copies
from wengert.transforms.jit.bindings import Watched
from wengert.utils.arguments import as_list, require_callable
from wengert.utils.lists import split_list
from wengert.utils.source_info import api_boundary

P = ParamSpec("P")
T = TypeVar("T")


def _as(x: Tensor, like: Tensor, caller: str) -> Tensor:
    """A Python number in the dtype of what it meets."""
    if x._weak_dtype is None:
        return x
    if like._weak_dtype is None:
        return wrap(to_value(x, caller, result_dtype(caller, (x, like))))
    return x._like(
        pointwise.cast(thread_state.frame.read(x), promote(x._value.dtype, like._value.dtype)), thread_state.frame.tag
    )


def _known(x: Value) -> int | None:
    """Under `no_jit`, the number on which Python itself can branch, unless it differs by example."""
    x = unwrapped(x)
    return int(x) if thread_state.frame.mode.eager and not isinstance(x, Tracer) else None


def _as_result(caller: str, leaf: object) -> Tensor:
    return as_cell(leaf, caller).clone()


def _kind(x: Tensor) -> tuple[DType, bool]:
    return x._value.dtype, x._weak_dtype is None


def _stable(
    caller: str,
    user: Callable[..., object],
    carry: Leaves,
    others: Sequence[Tensor],
    step: Callable[[Tree, list[Tensor]], tuple[object, object]],
) -> Body:
    """The body of a loop. A Python number in the carry takes the dtype that a step gives it, by tracing again."""
    count = len(carry.cells)

    def on_cells(cells: list[Tensor]) -> object:
        new, extra = step(carry.with_cells(cells[:count]), cells[count:])
        leaves = tree.flatten_like(
            carry.structure, new, f"{caller}: the carry that comes out differs from that which goes in"
        )
        return [_as(as_cell(leaf, caller), old, caller) for leaf, old in zip(leaves, cells, strict=False)], extra

    while True:
        body = Body(caller, user, on_cells, [*carry.cells, *others])
        before, carry.cells = (
            carry.cells,
            [_as(old, new, caller) for old, new in zip(carry.cells, body.results.cells, strict=False)],
        )
        if list(map(_kind, before)) == list(map(_kind, carry.cells)):
            break
    for position, (old, new) in enumerate(zip(carry.cells, body.results.cells, strict=False)):
        if type_of(old._value) != type_of(new._value):
            raise (ValueError if old.shape != new.shape else TypeError)(
                f"{caller}: {carry.name(position)} goes in as {old.dtype} of shape {old.shape}, but comes out as "
                f"{new.dtype} of shape {new.shape}; start it as it will end"
            )
    return body


def _scan(
    caller: str, f: Callable[[Tree, Tree], object], init: object, xs: object, length: int | None, reverse: bool
) -> tuple[Tree, Tree]:
    carry, sequences = Leaves(init, caller, "carry"), Leaves(xs, caller, "xs")
    lengths = {x.shape[:1]: f"{sequences.name(n)} of shape {x.shape}" for n, x in enumerate(sequences.cells)}
    if length is not None:
        lengths.setdefault((as_int(length, caller, "length"),), f"length {length}")
    if len(lengths) != 1 or min(lengths) < (0,):
        raise ValueError(
            f"{caller}: xs and length must give one number of steps, not {' and '.join(lengths.values()) or 'none'}"
        )

    def step(state: Tree, elements: list[Tensor]) -> tuple[object, object]:
        given, before, copies = sequences.with_cells(elements), [x._value for x in elements], Copies(caller)
        copies.add(None, xs, given)
        result = f(state, given)
        if any(isinstance(pair.copy, Watched) for pair in copies.changed):
            raise RuntimeError(
                f"{caller}: the function changes the attributes of a module in xs, which the caller would not see; "
                "keep such state in a Variable and assign to that"
            )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{caller}: the function must return a pair (carry, y), not {reprlib.repr(result)}")
        written = {n: elements[n].detach() for n in states if elements[n]._value is not before[n]}
        return result[0], (result[1], written)

    def finished(ys: Tree, written: Mapping[int, Tensor]) -> Tree:
        for n, value in written.items():
            sequences.cells[n].assign(value)
        return ys

    # What a step writes to these, such as the running statistics of stacked layers, reaches the caller.
    states = [n for n, x in enumerate(sequences.cells) if sequences.constants[n] or isinstance(x, Variable)]
    ((steps,),) = lengths
    if thread_state.frame.mode.eager and steps:
        state, outputs, order = init, [], -1 if reverse else 1
        for n in range(steps)[::order]:
            state, y = step(trees.map(partial(_as_result, caller), state), [x[n].clone() for x in sequences.cells])
            outputs.append(trees.map(partial(_as_result, caller), y))
        stacked: Tree = trees.map(lambda *ys: stack(ys[::order]), *outputs)
        return trees.map(partial(_as_result, caller), state), finished(*stacked)
    body = _stable(caller, f, carry, [wrap(broadcast_scalar(x.shape[1:], 0, x.dtype)) for x in sequences.cells], step)
    outside, count, read = Outside(body), len(carry.cells), thread_state.frame.read

    def on_values(values: list[Value]) -> list[Value]:
        state, written, elements, rest = split_list(values, count, len(outside.carried), len(sequences.cells))
        results, after = body(state + elements, outside.state(written + rest))
        return [*results[:count], *outside.written(after), *results[count:]]

    starts = [*map(read, carry.cells), *outside.carried]
    found = scanning.scan(on_values, starts, list(map(read, sequences.cells)), outside.read, steps, reverse)
    last, written, stacks = split_list(found, count, len(outside.carried))
    outside.commit(written)
    _, stacked = cast("tuple[object, Tree]", body.results.with_values(last + stacks))
    return carry.with_values(last), finished(*stacked)


@api_boundary
def scan(
    f: Callable[[T, Tree], tuple[T, object]],
    init: T,
    xs: object = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[T, Tree]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, and return the last carry and all `y`.

    `init`, `xs` and `y` are trees. Without `xs`, `length` is the number of steps. With `reverse` it runs from the end.

    >>> wg.scan(lambda total, x: (total + x, total), 0.0, wg.arange(4.0))
    (Tensor(6., dtype=float32), Tensor([0., 0., 1., 3.], dtype=float32))
    """
    require_callable(f, "scan")
    return _scan("scan", f, init, xs, length, bool(reverse))


def _flag(x: object, caller: str, argument: str) -> Value:
    flag = to_value(x, caller, bool_)
    if flag.shape:
        raise TypeError(f"{caller}: {argument} must be one bool, not of shape {flag.shape}; use any() or all()")
    return flag


def _while(caller: str, condition: Callable[[Tree], object], f: Callable[[Tree], object], init: object) -> Tree:
    while thread_state.frame.mode.eager:
        init = trees.map(partial(_as_result, caller), init)
        if (goes_on := _known(_flag(condition(init), caller, "the condition"))) is None:
            break
        if not goes_on:
            return init
        init = f(init)
    carry = Leaves(init, caller, "carry")
    body = _stable(caller, f, carry, [], lambda state, _: (f(state), None))
    test = Body(
        caller,
        condition,
        lambda cells: wrap(_flag(condition(carry.with_cells(cells)), caller, "the condition")),
        carry.cells,
    )
    outside, count = Outside(body, test), len(carry.cells)

    def tested(state: list[Value], before: State) -> list[Value]:
        flag, after = test(state, before)
        return [*flag, *state, *outside.written(after)]

    def step(values: list[Value]) -> list[Value]:
        return tested(*body(values[1 : 1 + count], outside.state(values[1 + count :])))

    first = tested(list(map(thread_state.frame.read, carry.cells)), outside.state(outside.carried + outside.read))
    _, last, written = split_list(run_loop(step, first + outside.read), 1, count)
    outside.commit(written)
    return carry.with_values(last)


@api_boundary
def while_loop(cond_fun: Callable[[T], ArrayLike], body_fun: Callable[[T], T], init_val: T) -> T:
    """`while cond_fun(x): x = body_fun(x)`, from `init_val`, a tree. Under `vmap` each example takes its own steps.

    >>> wg.while_loop(lambda x: x < 100, lambda x: x * 3, wg.tensor(1))
    Tensor(243, dtype=int64)
    """
    require_callable(cond_fun, "while_loop", "cond_fun")
    require_callable(body_fun, "while_loop", "body_fun")
    last: T = _while("while_loop", cond_fun, body_fun, init_val)
    return last


class _Counted(NamedTuple):
    i: Tree
    value: Tree


@api_boundary
def fori_loop(lower: ArrayLike, upper: ArrayLike, body_fun: Callable[[Tensor, T], T], init_val: T) -> T:
    """`for i in range(lower, upper): x = body_fun(i, x)`, from `init_val`, a tree. The bounds may be traced."""
    require_callable(body_fun, "fori_loop", "body_fun")
    if any(x.shape or x.dtype.kind not in "iu" for x in (as_tensor(lower, "fori_loop"), as_tensor(upper, "fori_loop"))):
        raise TypeError(f"fori_loop: lower and upper must be integers, not {lower!r} and {upper!r}")

    @wraps(body_fun, "fori_loop")
    def step(state: _Counted) -> object:
        value, structure = body_fun(as_counter(state.i, lower, upper), state.value), tree.flatten(state.value)[1]
        tree.flatten_like(structure, value, "fori_loop: the carry that comes out differs from that which goes in")
        return _Counted(state.i + 1, value)

    start = _Counted(lower, init_val)
    if isinstance(lower, int) and isinstance(upper, int):
        last = _scan(
            "fori_loop",
            wraps(step, "fori_loop")(lambda state, _: (step(state), None)),
            start,
            None,
            max(upper - lower, 0),
            False,
        )[0]
    else:
        last = _while("fori_loop", lambda state: state.i < upper, step, start)
    return cast("T", last.value)


def _switch(
    caller: str, index: Value, branches: Mapping[str, Callable[..., object]], operands: tuple[object, ...]
) -> Tree:
    if (known := _known(index)) is not None:
        return trees.map(partial(_as_result, caller), list(branches.values())[known](*operands))
    # The bodies capture the operands, so that a write to one reaches the caller.
    bound = {name: partial(f, *operands) for name, f in branches.items()}
    bodies = {name: Body(caller, f, partial(lambda f, _: f(), f), [], name) for name, f in bound.items()}
    (first_name, first), *others = bodies.items()
    for name, other in others:
        complaint = f"{caller}: the result of {name} differs from that of {first_name}"
        tree.flatten_like(first.results.structure, other.results.with_cells(other.results.cells), complaint)
    blanks = []
    for position, column in enumerate(zip(*[body.results.cells for body in bodies.values()], strict=True)):
        blank = [x._like(broadcast_scalar(x.shape, 0, x._value.dtype), thread_state.frame.tag) for x in column]
        joint = reduce(lambda a, b: _as(a, b, caller), blank)
        for name, x in zip(bodies, blank, strict=True):
            if x.shape != joint.shape or _kind(_as(x, joint, caller)) != _kind(joint):
                raise (ValueError if x.shape != joint.shape else TypeError)(
                    f"{caller}: {first.results.name(position)} is {column[0].dtype} of shape {column[0].shape} in "
                    f"{first_name}, but {x.dtype} of shape {x.shape} in {name}"
                )
        blanks.append(joint)
    outside = Outside(*bodies.values())

    def on_values(body: Body, values: list[Value]) -> list[Value]:
        results, after = body([], outside.state(values))
        return [*map(pointwise.cast, results, [x._value.dtype for x in blanks]), *outside.written(after)]

    inputs = [*outside.carried, *outside.read]
    results, written = split_list(
        branch([partial(on_values, body) for body in bodies.values()], index, inputs), len(blanks)
    )
    outside.commit(written)
    return first.results.with_cells(
        [x._like(value, thread_state.frame.tag) for x, value in zip(blanks, results, strict=True)]
    )


@api_boundary
def cond(pred: ArrayLike, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: object) -> T:
    """`true_fun(*operands) if pred else false_fun(*operands)`. Both are traced, and must return the same kind of tree.

    >>> wg.vmap(wg.grad(lambda x: wg.cond(x > 0, wg.log, wg.negative, x)))(wg.tensor([4.0, 0.0]))
    Tensor([ 0.25, -1.  ], dtype=float32)
    """
    require_callable(true_fun, "cond", "true_fun")
    require_callable(false_fun, "cond", "false_fun")
    index = pointwise.cast(~_flag(pred, "cond", "pred"), int64)
    result: T = _switch("cond", index, {"true_fun": true_fun, "false_fun": false_fun}, operands)
    return result


@api_boundary
def switch(index: ArrayLike, branches: Sequence[Callable[..., T]], *operands: object) -> T:
    """`branches[index](*operands)`. An index from outside 0 to the last raises `IndexError`."""
    chosen, branches = to_value(index, "switch"), as_list(branches, "switch", "branches")
    if chosen.shape or chosen.dtype.kind not in "biu" or not branches or not all(map(callable, branches)):
        raise TypeError(f"switch: pass one integer and a list of functions, not {type_of(chosen)} and {branches!r:.60}")
    chosen = check_bounds(
        chosen, 0, len(branches) - 1, IndexError, f"switch: there is no branch {{}} among {len(branches)}"
    )
    result: T = _switch("switch", chosen, {f"branch {n}": f for n, f in enumerate(branches)}, operands)
    return result


def remat(f: Callable[P, T]) -> Callable[P, T]:
    """`f`, with its derivative keeping only the arguments and running `f` again, which trades time for memory.

    `f` is traced like a branch of `cond`, and draws the same random numbers both times.
    """

    @wraps(f, "remat")
    @api_boundary
    def again(*args: P.args, **kwargs: P.kwargs) -> T:
        only = wraps(f, "remat")(lambda args, kwargs: f(*args, **kwargs))
        result: T = _switch("remat", broadcast_scalar((), 0, int64), {"f": only}, (args, kwargs))
        return result

    return again
