"""Describes the steps of a plan in words, for `explain`, the profiler and the verifier."""

from collections.abc import Iterator, Sequence

from wengert.compiler.kernels import BoundsCheckStep, HostCall, Kernel, LoopNest, MatmulStep, SortStep, Step, WhileLoop

_UNLISTED_OPCODES = {"load", "constant", "position", "cast", "bitcast"}  # They say nothing about what is computed.


def listing(steps: Sequence[Step]) -> Iterator[str]:
    """Yield one line for each step. The body of a loop follows the loop, indented."""
    for step in steps:
        match step:
            case WhileLoop():
                yield "repeat"
                yield from (f"  {line}" for line in listing(step.body))
            case LoopNest():
                yield _describe_nest(step)
            case Kernel():
                yield "; then ".join(map(_describe_nest, step.nests))
            case MatmulStep():
                suffix = ", added in place" if step.accumulates else ""
                yield f"matmul {list(step.shape)} over {step.depth}{suffix}"
            case SortStep():
                yield f"sort [{step.rows}, {step.length}]"
            case BoundsCheckStep():
                yield step.check.describe()
            case HostCall():
                yield f"{step.op.name}, in Python"


def _describe_nest(nest: LoopNest) -> str:
    opcodes = [node.opcode for node in nest.nodes if node.opcode not in _UNLISTED_OPCODES]
    reductions = [f"reduce by {store.combine}" for store in nest.stores if store.combine]
    return f"loop {list(nest.shape)}: {', '.join(dict.fromkeys(opcodes + reductions)) or 'copy'}"
