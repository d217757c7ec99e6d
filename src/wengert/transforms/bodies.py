"""Traces the body of a loop or branch into a pure function, and applies the op that runs that function.

A body may read and write tensors that it closes over, but the loop and branch ops take only pure functions. So the
values of those captured tensors, called the *state* here, become extra arguments and results. A *cell* is a tensor,
seen as a mutable holder of an immutable array, its *value*.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from wengert.core.sizes.numbers import rebound, resolve
from wengert.core.values import Value
from wengert.interpreters.control.branch import branch
from wengert.interpreters.control.loop import run_loop
from wengert.interpreters.control.scan import scan
from wengert.ops.linear import broadcast_scalar
from wengert.tensors import functionalization
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Action, Change
from wengert.tensors.tensor import Tensor
from wengert.transforms.calling import FlatTree, wraps
from wengert.transforms.jit.arguments import CallArguments, Inputs
from wengert.transforms.jit.tracing import TracingFrame, trace_function, trace_reusable
from wengert.utils.lists import split_list

# The values that a body closes over. The key is the id of the captured cell, or of the value if it has no cell.
State = dict[int, Value]
# Takes the carry, followed by an element of each sequence, and the state. Returns the new carry, followed by an element
# of each output sequence, and the new state.
Step = Callable[[list[Value], State], tuple[list[Value], State]]


class _Opaque:
    """Hides a function from the search for the Python state that a traced function can reach."""

    def __init__(self, f: Callable[..., object]) -> None:
        self._f = f

    def __call__(self, *args: object) -> object:
        return self._f(*args)


class TracedBody:
    """A function that has been traced once, and can then be called on values.

    Args:
        caller: The public function, for messages.
        user_function: The user's function, which `f` calls. The trace checks that it rebinds no Python state. With
            None, the code that creates the `TracedBody` must check that.
        f: The function to trace. It takes a flat list of tensors, and returns a tree.
        examples: Tensors with the shapes and dtypes of the arguments of `f`.
        branch: The name of the branch that `f` is, if it is one, for the error messages of collectives.
        recomputes_views: Whether to compute each captured view from its base, so that the view sees writes to the base.

    Attributes:
        results: The result that `f` returned while it was traced.
        cells: The cells of the program's inputs: the arguments, followed by the captured tensors.
        keys: The keys of the state, in the order of the program's inputs.
        state: The state before the loop or branch.
        written: By key, each captured cell that `f` writes to, with the kind of write.
    """

    def __init__(
        self,
        caller: str,
        user_function: Callable[..., object] | None,
        f: Callable[[list[Tensor]], object],
        examples: Sequence[Tensor],
        branch: str | None = None,
        recomputes_views: bool = False,
    ) -> None:
        def traced(*args: Tensor) -> list[Tensor]:
            inner = thread_state.frame
            inner.set_mode(inner.mode._replace(transform=caller))
            if branch is not None and isinstance(inner, TracingFrame):
                inner.stager.branches.append(f"{branch} of {caller}")
            self.results = FlatTree(f([x.clone() for x in args]), caller, "the result")
            return [y.clone() for y in self.results.cells]

        frame = thread_state.frame
        placeholders = list(map(placeholder_like, examples))
        # With `path=None`, Python code in the body cannot branch on a traced value.
        call = CallArguments(tuple(placeholders), {}, {})
        if user_function is None:
            entry = trace_function(caller, _Opaque(traced), call, None, recomputes_views=recomputes_views)
        else:  # Tracing finds the user's code through `__wrapped__`, to check the variables that it uses.
            entry = trace_reusable(caller, wraps(user_function, caller)(traced), call, path=None)
        if any(action not in (Action.WRITE, Action.ASSIGN) for _, action in entry.changes):
            raise RuntimeError(f"{caller}: the function cannot change .grad or requires_grad; return the gradient")
        arguments = Inputs(list(placeholders), [x._value for x in placeholders], {})
        cells, values, _ = entry.inputs.collect_traced(frame, arguments)
        functionalization.check_changes(frame, cells, entry.changes)

        arity = len(placeholders)
        self.caller, self.entry, self.cells = caller, entry, cells
        # `entry.closure` holds the values that the body uses without a cell, such as an enclosing transform's tracers.
        self.keys = [*map(id, cells[arity:]), *map(id, entry.closure)]
        self.state: State = dict(zip(self.keys, [*values[arity:], *entry.closure], strict=True))
        self.written = {id(cells[position]): (cells[position], action) for position, action in entry.changes}

    def __call__(self, args: Sequence[Value], state: Mapping[int, Value]) -> tuple[list[Value], State]:
        """Return the results, and the state after the function's writes."""
        # A derivative rule may call the body after its trace has ended, with other sizes. See `core/sizes/captured.py`.
        program = self.entry.program.map_sizes(resolve) if rebound.sizes else self.entry.program
        outputs = program.replay([*args, *[state[key] for key in self.keys]])
        results, written = split_list(outputs, self.entry.results.count)
        return results, {**state, **dict(zip(self.written, written, strict=True))}


def placeholder_like(x: Tensor) -> Tensor:
    """Return zeros that take no memory, with the shape and dtype of `x`. They are weakly typed if `x` is."""
    return x._new_like(broadcast_scalar(x.shape, 0, x._value.dtype), thread_state.frame.tag)


def has_aliased_write(*bodies: TracedBody) -> bool:
    """Return whether a body writes to a captured tensor that shares elements with another captured tensor."""
    all_cells = [cell for body in bodies for cell in body.cells]
    aliases = (functionalization.find_aliased_write(x.cells + all_cells, x.entry.changes, True) for x in bodies)
    return any(cell is not None for cell in aliases)


class StateLayout:
    """Lays out the state of all bodies of one loop or branch as a flat list, with the written values first.

    Args:
        bodies: The bodies.
        invariants: Further values that each step needs, such as a loop's bound.

    Attributes:
        carried: The initial values of the tensors that some body writes to. A loop adds them to its carry.
        read_only: The values of the other captured tensors.
    """

    def __init__(self, *bodies: TracedBody, invariants: Sequence[Value] = ()) -> None:
        all_cells = [cell for body in bodies for cell in body.cells]
        for body in bodies:
            functionalization.check_no_aliased_write(
                body.cells + all_cells, body.entry.changes, body.caller, deduplicated=True
            )
        self._writes: dict[int, tuple[Cell, Action]] = {}
        state: State = {id(x): x for x in invariants}
        for body in bodies:
            self._writes |= body.written
            state |= body.state
        self._keys = [*self._writes, *[key for key in state if key not in self._writes]]
        self.carried, self.read_only = split_list([state[key] for key in self._keys], len(self._writes))

    def unflatten(self, values: Sequence[Value]) -> State:
        """Return the state for `values`, which are in the order of `carried + read_only`."""
        return dict(zip(self._keys, values, strict=True))

    def carried_values(self, state: State) -> list[Value]:
        return [state[key] for key in self._writes]

    @property
    def initial_state(self) -> State:
        return self.unflatten(self.carried + self.read_only)

    # Each of these methods applies an op. It returns the op's results, and the values to `commit`.

    def scan(
        self, step: Step, carry: list[Value], xs: list[Value], length: int, reverse: bool = False
    ) -> tuple[list[Value], list[Value]]:
        """Take `length` steps. The results are the final carry and the output sequences."""

        def flat_step(values: list[Value]) -> list[Value]:
            old_carry, carried, elements, read_only = split_list(values, len(carry), len(self.carried), len(xs))
            results, state = step(old_carry + elements, self.unflatten(carried + read_only))
            return [*results[: len(carry)], *self.carried_values(state), *results[len(carry) :]]

        results = scan(flat_step, carry + self.carried, xs, self.read_only, length, reverse)
        final_carry, carried, stacks = split_list(results, len(carry), len(self.carried))
        return final_carry + stacks, carried

    def loop(self, step: Step, carry: list[Value], state: State) -> tuple[list[Value], list[Value]]:
        """Take steps for as long as the first value of the carry is true."""

        def flat_step(values: list[Value]) -> list[Value]:
            results, state = step(values[: len(carry)], self.unflatten(values[len(carry) :]))
            return results + self.carried_values(state)

        results = run_loop(flat_step, carry + self.carried_values(state) + self.read_only)
        return results[: len(carry)], results[len(carry) :]

    def branch(self, index: Value, steps: Sequence[Step]) -> tuple[list[Value], list[Value]]:
        """Run the branch `steps[index]`, with an empty carry."""

        def flat_branch(step: Step, values: list[Value]) -> list[Value]:
            results, state = step([], self.unflatten(values))
            return results + self.carried_values(state)

        results = branch([partial(flat_branch, step) for step in steps], index, self.carried + self.read_only)
        result_count = len(results) - len(self.carried)
        return results[:result_count], results[result_count:]

    def commit(self, carried_values: Sequence[Value]) -> None:
        """Write the final carried values to the captured tensors."""
        cells = [cell for cell, _ in self._writes.values()]
        changes = [Change(n, action) for n, (_, action) in enumerate(self._writes.values())]
        functionalization.commit_changes(thread_state.frame, cells, changes, carried_values)
