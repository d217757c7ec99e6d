"""Describes the steps of a plan in words, for `explain`, the profiler and the verifier."""

from collections.abc import Iterator, Sequence

from wengert.compiler.kernels import (
    BindSize,
    BoundsCheckStep,
    Conditional,
    HostCall,
    Kernel,
    LoopNest,
    MatmulStep,
    SortStep,
    Step,
    TapeStep,
    WhileLoop,
)

_UNLISTED_OPCODES = {"load", "constant", "position", "cast", "bitcast"}  # They say nothing about what is computed.


def listing(steps: Sequence[Step]) -> Iterator[str]:
    """Yield one line for each step. The steps inside a loop or a conditional follow it, indented."""
    for step in steps:
        match step:
            case WhileLoop():
                yield "repeat"
                yield from (f"  {line}" for line in listing(step.body))
            case Conditional():
                yield "branch"
                for position, branch in enumerate(step.branches):
                    yield from (f"  {position}: {line}" for line in listing(branch))
            case BindSize():
                yield f"define {step.symbol} <= {step.capacity}"
            case TapeStep():
                yield f"{'push' if step.is_push else 'pop'} {[buffer.size for buffer in step.buffers]}"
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
