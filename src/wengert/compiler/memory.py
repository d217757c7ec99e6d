"""Plans memory: temporary buffers get offsets in one workspace, and outputs may reuse the memory of inputs.

Two temporaries may share bytes of the workspace if one is dead before the other is first written. If sizes are
symbolic, so are the offsets, and a buffer reuses only bytes that provably suffice.
"""

from collections.abc import Mapping, Sequence
from functools import cache

from wengert.compiler.capacities import Capacities
from wengert.compiler.kernels import (
    STEP_DATAFLOW,
    BindSize,
    BoundsCheckStep,
    Buffer,
    Conditional,
    HostCall,
    Kernel,
    Plan,
    Step,
    TapeStep,
    WhileLoop,
    access_of,
    buffers_of,
    own_buffers,
    tape_buffers,
    walk_steps,
)
from wengert.compiler.verifier import check_workspace
from wengert.core.ir.analysis import dead_after, last_uses
from wengert.core.sizes.numbers import estimate, is_symbolic, provably_at_most
from wengert.core.sizes.polynomials import SymbolValues

ALIGNMENT = 64  # In bytes: a cache line, and the widest vector register.

_FallibleStep = BoundsCheckStep | HostCall | WhileLoop | TapeStep | BindSize


def _reserved_bytes(buffer: Buffer, capacities: Capacities) -> int:
    """Return the buffer's greatest size, rounded up to a multiple of `ALIGNMENT`."""
    return ((capacities.of(buffer.nbytes) or 1) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


class _Arena:
    """A best-fit allocator of byte offsets, in a workspace that grows as needed."""

    def __init__(self) -> None:
        self.size = 0
        self.hole_sizes: dict[int, int] = {}  # By the start of each free range.
        self.hole_starts: dict[int, int] = {}  # By the end of each free range.
        # These functions are slow for symbolic sizes, and each allocation repeats most of them.
        self._fits, self._estimate = cache(provably_at_most), cache(estimate)

    def _take_hole(self, start: int) -> int:
        """Remove the free range at `start`, and return its end."""
        end = start + self.hole_sizes.pop(start)
        del self.hole_starts[end]
        return end

    def allocate(self, nbytes: int) -> int:
        """Reserve `nbytes`, and return their offset."""
        large_holes = [start for start, size in self.hole_sizes.items() if self._fits(nbytes, size)]
        if large_holes:
            start = min(large_holes, key=lambda start: (self._estimate(self.hole_sizes[start]), self._estimate(start)))
            if (end := self._take_hole(start)) != start + nbytes:
                self.free(start + nbytes, end - start - nbytes)
            return start
        start = self.hole_starts.get(self.size, self.size)
        if start == self.size or not provably_at_most(self.size - start, nbytes):  # The workspace must not shrink.
            start = self.size
        else:
            self._take_hole(start)
        self.size = start + nbytes
        return start

    def free(self, start: int, nbytes: int) -> None:
        """Release a range, and merge it with the holes on either side."""
        end = start + nbytes
        if end in self.hole_sizes:
            end = self._take_hole(end)
        if start in self.hole_starts:
            start = self.hole_starts[start]
            self._take_hole(start)
        self.hole_sizes[start], self.hole_starts[end] = end - start, start


def _buffer_uses(steps: Sequence[Step]) -> list[list[Buffer]]:
    """Return the buffers that must be intact at each step, with the steps of loops and conditionals listed in line."""
    uses: list[list[Buffer]] = []
    seen: set[Buffer] = set()

    def visit(steps: Sequence[Step]) -> None:
        for step in steps:
            step_buffers = own_buffers(step)
            uses.append(step_buffers)
            seen.update(step_buffers)
            if isinstance(step, WhileLoop):
                # The next iteration needs the carry and the buffers from before the loop again, so they count as
                # used by the last step of the body.
                outer_buffers = [buffer for buffer in buffers_of(step) if buffer in seen]
                visit(step.body)
                uses[-1] += outer_buffers
            elif isinstance(step, Conditional):
                for branch in step.branches:
                    visit(branch)

    visit(steps)
    return uses


def assign_offsets(plan: Plan) -> tuple[dict[Buffer, int], int]:
    """Return the offset of each temporary buffer in the workspace, and the size of the workspace, both in bytes."""
    external = {*plan.inputs, *plan.outputs, *tape_buffers(plan.steps)}
    uses = [[x for x in group if x not in external and x.data is None] for group in _buffer_uses(plan.steps)]
    arena, capacities = _Arena(), Capacities(plan.steps)
    offsets: dict[Buffer, int] = {}
    for used, dead in zip(uses, dead_after(uses), strict=True):
        for buffer in used:
            if buffer not in offsets:
                offsets[buffer] = arena.allocate(_reserved_bytes(buffer, capacities))
        for buffer in dead:
            arena.free(offsets[buffer], _reserved_bytes(buffer, capacities))
    # A backend checks a symbolic layout once it knows the sizes. Even a workspace of static size may have one.
    if not is_symbolic([arena.size, *offsets.values(), *[capacities.of(x.nbytes) for x in offsets]]):
        check_workspace(plan, offsets, arena.size, SymbolValues())
    return offsets, arena.size


def safe_in_place_updates(plan: Plan, updates: Mapping[int, int]) -> dict[int, int]:
    """Return the `updates` for which the output can safely be written over the input.

    `updates` maps the position of an output to the position of the input that it will replace. An update is safe if
    the input is not needed once the output is first written, and no step can fail from then on. A call that fails
    must leave its inputs unchanged.
    """
    if not updates:
        return {}
    last_read = last_uses(map(STEP_DATAFLOW.reads, plan.steps))
    first_write: dict[Buffer, int] = {}
    last_fallible = -1
    has_bounded_sizes = False
    for position, step in enumerate(plan.steps):
        for buffer in STEP_DATAFLOW.writes(step):
            first_write.setdefault(buffer, position)
        # Ctrl-C interrupts any loop, and any step that asks Python about a bounded size. A push can run out of memory.
        has_bounded_sizes |= isinstance(step, BindSize)
        if has_bounded_sizes or any(isinstance(x, _FallibleStep) for x in walk_steps([step])):
            last_fallible = position

    def is_safe(output: Buffer, input: Buffer) -> bool:
        written_at = first_write.get(output, -1)
        read_at = last_read.get(input, -1)
        if written_at <= last_fallible or read_at > written_at:
            return False
        return read_at < written_at or _is_elementwise_update(plan.steps[written_at], output, input)

    return {output: input for output, input in updates.items() if is_safe(plan.outputs[output], plan.inputs[input])}


def _is_elementwise_update(step: Step, output: Buffer, input: Buffer) -> bool:
    """Return whether `step` reads each element of `input` only in the iteration that writes its place in `output`."""
    if not isinstance(step, Kernel) or len(step.nests) > 1:
        return False
    (nest,) = step.nests
    store, *other_stores = [store for store in nest.stores if store.access.buffer is output]
    if other_stores or store.combine is not None or nest.is_ordered:
        return False
    same_element = store.access._replace(buffer=input)
    loads = [node for node in nest.nodes if (access := access_of(node)) and access.buffer is input]
    # A load with `args` has a dynamic offset, so it may read any element.
    return all(not node.args and node.detail == same_element for node in loads)
