"""Stages `if` statements and conditional expressions, or lets Python take the branch.

To *stage* a statement is to trace both its blocks and apply a branch op. A *site* identifies it in the user's code.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import combinations
from types import FunctionType
from typing import TypeVar, cast

from wengert.core.dtypes import bool_, int64, is_inexact
from wengert.core.ir.program import Program
from wengert.core.values import Value
from wengert.ops import elementwise as ew, pointwise
from wengert.ops.gathering import BoundsCheck
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.number import TracedNumber
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.attempts import (
    CALLER,
    Attempt,
    Commit,
    NotWorthStagingError,
    TracedBlock,
    aliases_of,
    can_guard,
    is_traced,
)
from wengert.transforms.autograph.promotions import note_promotion
from wengert.transforms.autograph.sites import EXIT, RUNNING, VALUE, Site
from wengert.transforms.autograph.variables import (
    UnstageableError,
    Values,
    Variables,
    fill,
    is_mutable,
    is_mutable_container,
    merge,
    slot_for,
    slots_in,
    walk,
)
from wengert.transforms.bodies import StateLayout
from wengert.transforms.jit.autograph_state import current_state
from wengert.utils.source_info import user_line

T = TypeVar("T")
Block = Callable[[], object]
Condition = bool | Tensor

_MAX_SPECULATED_OPS = 16


def truth(x: object) -> Condition:
    """Return `bool(x)`, which is a traced Python bool if `x` is traced."""
    if isinstance(x, Tensor) and x.size == 1 and is_traced(x):
        value = to_value(x.reshape(()) if x.shape else x, CALLER, x._value.dtype)
        return TracedNumber.of(pointwise.cast(value, bool_))
    return bool(x)


def negate(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else condition ^ True


def read_condition(site: Hashable, condition: Condition) -> bool:
    """Return a condition for Python to act on. Under `jit`, the program gets a guard if the condition is traced."""
    try:
        return bool(condition)
    except Exception as error:
        if (reason := current_state().reasons.get(site)) is not None:
            if current_state().staging:
                raise UnstageableError(f"{site} inside it cannot be compiled, because {reason}") from None
            error.add_note(f"autograph: {site} cannot be compiled, because {reason}")
        raise


def run_branch(
    variables: Variables, condition: Condition, then: Block, otherwise: Block, *reachable: Callable[..., object]
) -> object:
    """Run one of two blocks, and return its value.

    If a block only wraps a function of the user's, pass that function in `reachable`. Its closure is then searched,
    instead of the blocks' closures, for the Python objects that the statement may change.
    """
    if not isinstance(condition, bool):
        stage = partial(_stage, condition=condition, blocks=(then, otherwise))
        if (commit := Attempt(variables, reachable or (then, otherwise)).run(stage)) is not None:
            return commit()
        condition = read_condition(variables.site, condition)
    return then() if condition else otherwise()


def _stage(attempt: Attempt, condition: Tensor, blocks: tuple[Block, Block]) -> Commit[object]:
    variables, site = attempt.variables, attempt.site
    initial = variables.values(site.live_before)

    def run(block: Block, _: list[Tensor]) -> Values:
        variables.assign(initial)
        return {VALUE: block()} | variables.live_values()

    traced = []
    for block, other, is_taken in zip(blocks, blocks[::-1], (condition, negate(condition)), strict=True):
        try:
            traced.append(TracedBlock(attempt, partial(run, block), []))
        except Exception as error:
            if error is not current_state().raised:
                raise
            return _replace_by_check(error, cast("Tensor", is_taken), other)
    first, second = traced
    attempt.check_aliased_writes(first, second)
    templates = {name: merge(x, second.outputs[name], name) for name, x in first.outputs.items()}
    for name in templates:
        _check_containers_are_new(name, first, second)

    layout, predicate = StateLayout(first.body, second.body), thread_state.frame.read(condition)
    steps = [partial(block.replay, templates) for block in traced]
    slots, carried = slots_in(templates), list[Value]()
    if (
        not layout.carried
        and all(_is_cheap_and_safe(x.body.entry.program) for x in traced)
        and not any(x.shape for x in slots)
    ):
        choices = [step([], layout.initial_state)[0] for step in steps]
        results = [pointwise.where(predicate, x, y) for x, y in zip(*choices, strict=True)]
    else:
        results, carried = layout.branch(pointwise.cast(~predicate, int64), steps)

    def commit() -> object:
        layout.commit(carried)
        outdated = [(x, cause) for block in traced for cell, cause in block.outdated for x in aliases_of(cell)]
        leaves = [slot.to_leaf(value, site) for slot, value in zip(slots, results, strict=True)]
        for leaf, *sources in zip(leaves, first.leaves(templates), second.leaves(templates), strict=True):
            note_promotion(leaf, sources, site)
        for block in traced:
            link_aliases(site, leaves, [block.sources(leaf) for leaf in block.leaves(templates)])
        for cell, cause in outdated:
            thread_state.frame.track_aliases().outdate(cell, cause)
        values = cast("Values", fill(templates, iter(leaves)))
        variables.assign(values)
        return values[VALUE]

    return commit


def _check_containers_are_new(name: str, first: TracedBlock, second: TracedBlock) -> None:
    """Raise if the blocks give `name` different lists or dicts, unless the blocks have created them.

    The merged value would be a new container, so a later change to it would not reach the one from outside.
    """
    found = [{id(x) for x in walk(block.outputs[name]) if is_mutable_container(x)} for block in (first, second)]
    if found[0] - first.new_containers != found[1] - second.new_containers:
        raise UnstageableError("it chooses between containers")


def _is_cheap_and_safe(program: Program) -> bool:
    """Return whether the program may run even if its branch is not taken, so that `where` can select the result.

    Float ops do not qualify, because the derivative of the branch that is not taken might be NaN.
    """
    equations = [x for x in program.equations if x.op is not ew.positive]
    return len(equations) <= _MAX_SPECULATED_OPS and all(
        isinstance(op, pointwise.Elementwise | pointwise.Cast)
        and not (op.can_fail or result.type.shape or is_inexact(result.type.dtype))
        for op, _, results in equations
        for result in results
    )


def _replace_by_check(error: Exception, is_taken: Tensor, other_block: Block) -> Commit[object]:
    """Replace a block that raises `error` by a run-time check. The other block can then run unconditionally."""
    if can_guard(is_taken):  # With a guard instead, Python raises the original exception, with its traceback.
        raise NotWorthStagingError
    has_own_constructor = isinstance(inspect.getattr_static(type(error), "__init__"), FunctionType)
    if has_own_constructor or [type(x) for x in error.args] not in ([], [str]):
        raise UnstageableError(f"it raises a {type(error).__name__} that holds more than a message")

    def commit() -> object:
        message = "".join(error.args).replace("{", "{{").replace("}", "}}")
        check = BoundsCheck(0, 0, type(error), message)
        current_state().note_check(check)
        check(pointwise.cast(thread_state.frame.read(is_taken), int64))
        return other_block()

    return commit


def link_aliases(
    statement: Hashable, leaves: Sequence[object], sources: Sequence[tuple[Iterable[Cell], Iterable[object]]]
) -> None:
    """Record what the results of a statement may share their elements with.

    `leaves` are the results. For each result, `sources` has a pair: the cells from before the statement that the result
    may be, and the tensors from inside the statement that it may be. Two results with a source in common may alias.
    """
    results = [
        (cast("Cell", leaf), list(outside), set(map(id, [*outside, *inside])))
        for leaf, (outside, inside) in zip(leaves, sources, strict=True)
        if is_mutable(leaf)
    ]
    pairs = [(leaf, cell) for leaf, outside, _ in results for cell in outside]
    pairs += [(a, b) for (a, _, a_ids), (b, _, b_ids) in combinations(results, 2) if a_ids & b_ids]
    for a, b in pairs:
        thread_state.frame.track_aliases().add(a, b, statement)


def select(condition: Condition, a: T, b: T) -> T:
    """Return `a if condition else b`, for operands that have been computed already."""
    if not isinstance(condition, bool) and slot_for(a) is not None and slot_for(b) is not None:
        state, statement = current_state(), f"the choice at {user_line()}"
        try:
            slots = slots_in(merge(a, b, VALUE))
        except UnstageableError:
            return a if condition else b
        if not slots:
            return a
        if statement in state.python_only:
            state.reasons[statement] = state.python_only[statement]
            return a if read_condition(statement, condition) else b
        if not (state.unrolling_reason and can_guard(condition)):
            state.has_staged = True
            (slot,) = slots
            chosen = pointwise.where(thread_state.frame.read(condition), slot.to_value(a), slot.to_value(b))
            result = slot.to_leaf(chosen, statement)
            note_promotion(result, (a, b), statement)
            outside = [alias for x in (a, b) if is_mutable(x) for alias in aliases_of(cast("Cell", x))]
            link_aliases(statement, [result], [(outside, [])])
            return cast("T", result)
    return a if condition else b


# The functions that rewritten code calls


def run_if(site: Site, condition: Condition, then: Block, otherwise: Block) -> None:
    if isinstance(condition, bool):
        (then if condition else otherwise)()
    else:
        run_branch(Variables.of(site, then), condition, then, otherwise)


def run_unless_exited(site: Site, rest: Block) -> None:
    variables = Variables.of(site, rest)

    def resume() -> None:
        variables.resume()
        rest()

    run_branch(variables, truth(variables[EXIT] == RUNNING), resume, lambda: None, rest)


def choose(site: Site, condition: Condition, then: Block, otherwise: Block) -> object:
    return run_branch(Variables.of(site, then), condition, then, otherwise)


def both(site: Site, left: object, right: Block) -> object:
    return run_branch(Variables.of(site, right), truth(left), right, lambda: left, right)


def either(site: Site, left: object, right: Block) -> object:
    return run_branch(Variables.of(site, right), truth(left), lambda: left, right, right)
