"""Lets a carry alternate between two buffers, so that a loop does not have to copy it back in every step.

`u = step(u)` cannot overwrite `u` if `step` reads neighboring elements, and `u, v = v, u` moves whole arrays. The body
of such a loop is lowered twice: one copy reads the carry's buffers and writes their *alternates*, and the other copy
reads the alternates and writes the carry's buffers.
"""

from collections.abc import Mapping, Sequence

from wengert.compiler.kernels import Buffer, HostCall, MatmulStep, SortStep, Step, WhileLoop, walk_steps
from wengert.core.sizes.numbers import estimate

_MIN_ALTERNATING_SIZE = 256  # A smaller array is copied in no time.
_MAX_REPEATED_STEPS = 48  # For a longer body, compiling it twice costs more than the copy.


def choose_alternates(carry: Sequence[Buffer], body: Sequence[Step], moves: Mapping[Buffer, Buffer]) -> list[Buffer]:
    """Return the buffer that holds each part of the carry after an odd number of iterations.

    Args:
        carry: The buffers of the loop's carry.
        body: The steps of the loop's body, lowered without alternation, so that they leave their outputs in `carry`.
        moves: For each buffer of the carry that these steps fill with a mere copy, the source of that copy.
    """
    alternates = {buffer: buffer for buffer in carry}
    moves = {target: source for target, source in moves.items() if estimate(target.size) >= _MIN_ALTERNATING_SIZE}
    if moves and _is_worth_repeating(body):
        for target, source in moves.items():
            if alternates[target] is target and alternates.get(source) is source:
                alternates[target], alternates[source] = source, target
        for target, source in moves.items():
            if alternates[target] is target and source not in alternates:
                alternates[target] = Buffer(target.dtype, target.size, None, source.location)
    return list(alternates.values())


def _is_worth_repeating(body: Sequence[Step]) -> bool:
    """Return whether the body is short, and cheap enough for a copy to matter.

    No loop inside it may alternate, because lowering would then take time exponential in the depth.
    """
    steps = list(walk_steps(body))
    return len(steps) <= _MAX_REPEATED_STEPS and not any(
        isinstance(x, MatmulStep | SortStep | HostCall) or (isinstance(x, WhileLoop) and x.alternates) for x in steps
    )
