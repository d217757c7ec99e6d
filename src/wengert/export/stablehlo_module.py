"""A function and the tensors that it closes over, as a module that other runtimes load."""

from collections.abc import Callable

import numpy as np

from wengert.backends.xla.render import Renderer, expanded, needs_host
from wengert.core import tree
from wengert.core.dtypes import is_inexact
from wengert.core.values import Value
from wengert.interpreters.control.loop import operations
from wengert.ops.pointwise import where
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.number import as_cell
from wengert.tensors.reading import concrete
from wengert.transforms.jit.arguments import CallArguments, Inputs, is_traced
from wengert.transforms.jit.tracing import trace_function
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary

_CALLER = "export.stablehlo"


@api_boundary
def stablehlo(f: Callable[..., object], /, *example_args: object) -> str:
    """The text of a StableHLO module whose function `main` computes `f` on arguments like these.

    `main` takes the arrays and numbers among the arguments, and returns the tensors of the result, both in the order
    of `wg.tree.leaves`. Bools, other static arguments and the tensors that `f` closes over are in it as constants.
    It cannot raise, so after an index out of range its results are NaN, or the least value of their dtype.

    >>> print(wg.export.stablehlo(wg.tanh, wg.ones(3)))
    module {
    func.func @main(%v0: tensor<3xf32>) -> (tensor<3xf32>) {
      %v1 = "stablehlo.tanh"(%v0) : (tensor<3xf32>) -> (tensor<3xf32>)
      "func.return"(%v1) : (tensor<3xf32>) -> ()
    }
    }
    <BLANKLINE>
    """
    require_callable(f, _CALLER)
    if thread_state.frame.parent is not None:
        raise RuntimeError(f"{_CALLER}: call it outside all transforms")
    # Each example becomes a tensor of its own: one that came twice, or was captured too, would be a single input.
    leaves, structure = tree.flatten(example_args)
    leaves = [as_cell(leaf, _CALLER).detach() if is_traced(leaf) else leaf for leaf in leaves]
    trace = trace_function(_CALLER, f, CallArguments(tree.unflatten(structure, leaves), {}, {}), path=None)
    if trace.changes or trace.uncacheable_reason is not None:
        raise ValueError(
            f"{_CALLER}: the function changes state, which a module cannot keep; call the model once beforehand and "
            "then model.eval(), pass random keys as arguments, and return new values instead of assigning them"
        )
    program = expanded(trace.full_program())
    if not program.outputs:
        raise ValueError(f"{_CALLER}: the function returns no tensor")
    if (op := next((op for op in operations(program) if needs_host(op, replicated=False)), None)) is not None:
        raise ValueError(
            f"{_CALLER}: {op.name} runs only in Python; compute it outside, and pass or capture the result"
        )
    cells: list[Cell] = [leaf for leaf in leaves if isinstance(leaf, Cell)]
    frame = thread_state.frame
    values = trace.inputs.collect_traced(frame, Inputs(cells, list(map(frame.read_with_history, cells)), {})).values
    renderer, weights = Renderer(None, program.can_fail), list(map(concrete, values[trace.inputs.arity :]))

    def body(*args: Value) -> list[Value]:
        results = renderer.render(program, [*args, *weights])
        return [where(renderer.has_failed(), _poison(y), y) for y in results] if renderer.checks else results

    return renderer.module([var.type for var in program.inputs[: trace.inputs.arity]], body, {}, 1)


def _poison(x: Value) -> np.ndarray:
    return np.array(np.nan if is_inexact(x.dtype) else x.dtype.kind == "i" and np.iinfo(x.dtype).min, x.dtype)
