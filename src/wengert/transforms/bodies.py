"""The user's functions inside loops and branches, with the tensors that they reach outside themselves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from wengert.core.values import Value
from wengert.ops.linear import broadcast_scalar
from wengert.tensors import functionalization
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Action, Change
from wengert.tensors.tensor import Tensor
from wengert.transforms.calling import Leaves, wraps
from wengert.transforms.jit.arguments import CallArguments, Inputs
from wengert.transforms.jit.tracing import TracingFrame, trace_reusable
from wengert.utils.lists import split_list

State = dict[int, Value]  # the values of what a body reaches outside itself, by the id of the cell


class Body:
    """`f`, which calls the `user`'s function, traced on tensors like `examples` and then callable on values."""

    def __init__(
        self,
        caller: str,
        user: Callable[..., object],
        f: Callable[[list[Tensor]], object],
        examples: Sequence[Tensor],
        branch: str | None = None,
    ) -> None:
        @wraps(user, caller)  # so that the trace can tell what the user's function rebinds
        def traced(*args: Tensor) -> list[Tensor]:
            thread_state.frame.set_mode(thread_state.frame.mode._replace(transform=caller))
            if branch is not None and isinstance(thread_state.frame, TracingFrame):
                thread_state.frame.stager.branches.append(f"{branch} of {caller}")
            self.results = Leaves(f([x.clone() for x in args]), caller, "the result")
            return [y.clone() for y in self.results.cells]

        frame = thread_state.frame
        blanks = [x._like(broadcast_scalar(x.shape, 0, x._value.dtype), frame.tag) for x in examples]
        self.trace = trace = trace_reusable(caller, traced, CallArguments(tuple(blanks), {}, {}), path=None)
        if any(action not in (Action.WRITE, Action.ASSIGN) for _, action in trace.changes):
            raise RuntimeError(f"{caller}: the function cannot change .grad or requires_grad; return the gradient")
        cells, values, _ = trace.inputs.collect_traced(frame, Inputs(list(blanks), [x._value for x in blanks], {}))
        functionalization.check(frame, cells, trace.changes)
        self.caller, self.cells = caller, cells
        self.keys = [*map(id, cells[len(blanks) :]), *map(id, trace.closure)]
        self.state: State = dict(zip(self.keys, [*values[len(blanks) :], *trace.closure], strict=True))
        self.written = {id(cells[position]): (cells[position], action) for position, action in trace.changes}

    def __call__(self, args: Sequence[Value], state: Mapping[int, Value]) -> tuple[list[Value], State]:
        """The results, and the state after the function's writes."""
        values = self.trace.call.program.replay([*args, *[state[key] for key in self.keys]])
        results, written = split_list(values, self.trace.results.count)
        return results, {**state, **dict(zip(self.written, written, strict=True))}


class Outside:
    """What some bodies reach outside themselves. What they write is carried, and the rest is only read."""

    def __init__(self, *bodies: Body) -> None:
        self.writes: dict[int, tuple[Cell, Action]] = {key: x for body in bodies for key, x in body.written.items()}
        reached = [cell for body in bodies for cell in body.cells]
        for body in bodies:
            functionalization.refuse_overlap(body.cells + reached, body.trace.changes, body.caller, merged=True)
        state = {key: value for body in bodies for key, value in body.state.items()}
        self.keys = [*self.writes, *[key for key in state if key not in self.writes]]
        self.carried, self.read = split_list([state[key] for key in self.keys], len(self.writes))

    def state(self, values: Sequence[Value]) -> State:
        return dict(zip(self.keys, values, strict=True))

    def written(self, state: State) -> list[Value]:
        return [state[key] for key in self.writes]

    def commit(self, values: Sequence[Value]) -> None:
        changes = [Change(n, action) for n, (_, action) in enumerate(self.writes.values())]
        functionalization.commit(thread_state.frame, [cell for cell, _ in self.writes.values()], changes, values)
