"""Traces the body of a loop or branch into a pure function, for `control.py`.

A body may read and write tensors that it closes over, but the loop and branch ops take only pure functions. So the
values of those captured tensors, called the *state* here, become extra arguments and results. A *cell* is a tensor,
seen as a mutable holder of an immutable array, its *value*.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from wengert.core.sizes.numbers import rebound, resolve
from wengert.core.values import Value
from wengert.ops.linear import broadcast_scalar
from wengert.tensors import functionalization
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Action, Change
from wengert.tensors.tensor import Tensor
from wengert.transforms.calling import FlatTree, wraps
from wengert.transforms.jit.arguments import CallArguments, Inputs
from wengert.transforms.jit.tracing import TracingFrame, trace_reusable
from wengert.utils.lists import split_list

# The values that a body closes over. The key is the id of the captured cell, or of the value if it has no cell.
State = dict[int, Value]


class TracedBody:
    """A function that has been traced once, and can then be called on values.

    Args:
        caller: The public function, for messages.
        user_function: The user's function, which `f` calls. The trace checks that it rebinds no Python state.
        f: The function to trace. It takes a flat list of tensors, and returns a tree.
        examples: Tensors with the shapes and dtypes of the arguments of `f`.
        branch: The name of the branch that `f` is, if it is one, for the error messages of collectives.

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
        user_function: Callable[..., object],
        f: Callable[[list[Tensor]], object],
        examples: Sequence[Tensor],
        branch: str | None = None,
    ) -> None:
        @wraps(user_function, caller)  # Tracing finds the user's code through `__wrapped__`, to check its names.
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
        entry = trace_reusable(caller, traced, CallArguments(tuple(placeholders), {}, {}), path=None)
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


class StateLayout:
    """Lays out the state of all bodies of one loop or branch as a flat list, with the written values first.

    Attributes:
        carried: The initial values of the tensors that some body writes to. A loop adds them to its carry.
        read_only: The values of the other captured tensors.
    """

    def __init__(self, *bodies: TracedBody) -> None:
        all_cells = [cell for body in bodies for cell in body.cells]
        for body in bodies:
            functionalization.check_no_aliased_write(
                body.cells + all_cells, body.entry.changes, body.caller, deduplicated=True
            )
        self._writes: dict[int, tuple[Cell, Action]] = {}
        state: State = {}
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

    def commit(self, carried_values: Sequence[Value]) -> None:
        """Write the final carried values to the captured tensors."""
        cells = [cell for cell, _ in self._writes.values()]
        changes = [Change(n, action) for n, (_, action) in enumerate(self._writes.values())]
        functionalization.commit_changes(thread_state.frame, cells, changes, carried_values)
