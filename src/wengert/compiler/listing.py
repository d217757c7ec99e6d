"""The steps of a plan in words, for `explain`."""

from collections.abc import Iterator, Sequence

from wengert.compiler.kernels import HostCall, Kernel, Nest, Product, Repeat, Sort, Step, Verify

_PLUMBING = {"load", "constant", "position", "cast", "bitcast"}


def listing(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        match step:
            case Repeat():
                yield "repeat"
                yield from (f"  {line}" for line in listing(step.body))
            case Kernel():
                yield "; then ".join(map(_nest, step.nests))
            case Product():
                yield f"matmul {list(step.shape)} over {step.depth}" + ", added in place" * step.adds
            case Sort():
                yield f"sort [{step.rows}, {step.length}]"
            case Verify():
                yield step.check.describe()
            case HostCall():
                yield f"{step.op.name}, in Python"


def _nest(nest: Nest) -> str:
    opcodes = [node.opcode for node in nest.nodes if node.opcode not in _PLUMBING]
    folds = [f"reduce by {store.combine}" for store in nest.stores if store.combine]
    return f"loop {list(nest.shape)}: {', '.join(dict.fromkeys(opcodes + folds)) or 'copy'}"
