"""Describes the steps of a plan in words, for `explain`, the profiler and the verifier."""

from collections.abc import Iterator, Sequence

from wengert.compiler.kernels import HostCall, Kernel, Nest, Product, Repeat, Sort, Step, Verify

_UNLISTED_OPCODES = {"load", "constant", "position", "cast", "bitcast"}  # They say nothing about what is computed.


def listing(steps: Sequence[Step]) -> Iterator[str]:
    """Yield one line for each step. The body of a loop follows the loop, indented."""
    for step in steps:
        match step:
            case Repeat():
                yield "repeat"
                yield from (f"  {line}" for line in listing(step.body))
            case Nest():
                yield _describe_nest(step)
            case Kernel():
                yield "; then ".join(map(_describe_nest, step.nests))
            case Product():
                suffix = ", added in place" if step.adds else ""
                yield f"matmul {list(step.shape)} over {step.depth}{suffix}"
            case Sort():
                yield f"sort [{step.rows}, {step.length}]"
            case Verify():
                yield step.check.describe()
            case HostCall():
                yield f"{step.op.name}, in Python"


def _describe_nest(nest: Nest) -> str:
    opcodes = [node.opcode for node in nest.nodes if node.opcode not in _UNLISTED_OPCODES]
    reductions = [f"reduce by {store.combine}" for store in nest.stores if store.combine]
    return f"loop {list(nest.shape)}: {', '.join(dict.fromkeys(opcodes + reductions)) or 'copy'}"
