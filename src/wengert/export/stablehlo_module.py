"""Exports a function, with the tensors that it captures, as a StableHLO module that other runtimes can load."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from wengert.backends.xla.render import Renderer, expand_composites, find_host_op
from wengert.core import tree
from wengert.core.dtypes import DType, is_inexact
from wengert.core.values import Value
from wengert.ops.pointwise import where
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.reading import concrete_array
from wengert.transforms.jit.arguments import CallArguments, Inputs, is_traced
from wengert.transforms.jit.tracing import trace_function
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary

_CALLER = "export.stablehlo"


@api_boundary
def stablehlo(f: Callable[..., object], /, *example_args: object) -> str:
    """Trace `f`, and return the text of a StableHLO module whose function `main` computes it.

    `main` takes the arrays and numbers among the arguments, and returns the tensors of the result, both in the order
    of `wg.tree.leaves`. Bools, other static arguments and the tensors that `f` captures, such as a model's weights,
    become constants of the module. StableHLO cannot raise, so after an index that is out of range, all results are
    NaN, or the least value of their dtype.

    Args:
        f: The function or model to export. Call a model once beforehand, so that its weights exist, and then call
            its `eval()` method.
        *example_args: Arguments for `f`. They fix the shapes and dtypes that `main` takes.

    Raises:
        ValueError: If `f` changes state, returns no tensor, or uses an op that runs only in Python, such as a callback
            or a general linear solve.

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
    if thread_state.frame.parent is not None:  # Only the top-level frame has no parent.
        raise RuntimeError(f"{_CALLER}: call it outside all transforms")

    # Each example is detached. Otherwise a tensor that is passed twice, or also captured, would be a single input.
    leaves, structure = tree.flatten(example_args)
    leaves = [as_tensor_or_number(leaf, _CALLER).detach() if is_traced(leaf) else leaf for leaf in leaves]
    trace = trace_function(_CALLER, f, CallArguments(tree.unflatten(structure, leaves), {}, {}), path=None)
    if trace.changes or trace.uncacheable_reason is not None:
        raise ValueError(
            f"{_CALLER}: the function changes state, which a module cannot keep; call the model once beforehand and "
            "then model.eval(), pass random keys as arguments, and return new values instead of assigning them"
        )
    program = expand_composites(trace.full_program())
    if not program.outputs:
        raise ValueError(f"{_CALLER}: the function returns no tensor")
    if (op := find_host_op(program, replicated=False)) is not None:
        raise ValueError(
            f"{_CALLER}: {op.name} runs only in Python; compute it outside, and pass or capture the result"
        )

    # The program's inputs are the arguments, followed by the captured tensors.
    cells: list[Cell] = [leaf for leaf in leaves if isinstance(leaf, Cell)]
    frame = thread_state.frame
    arguments = Inputs(cells, list(map(frame.read_with_history, cells)), {})
    input_values = trace.inputs.collect_traced(frame, arguments).values
    argument_count = trace.inputs.arity
    captured = list(map(concrete_array, input_values[argument_count:]))
    renderer = Renderer(platform=None, can_fail=program.can_fail)  # Without a platform, the module is self-contained.

    def write_main(*args: Value) -> list[Value]:
        results = renderer.render(program, [*args, *captured])
        if not renderer.checks:
            return results
        return [where(renderer.has_failed(), _failure_value(y.dtype), y) for y in results]

    parameter_types = [var.type for var in program.inputs[:argument_count]]
    return renderer.module(parameter_types, write_main, aliases={}, replicas=1)


def _failure_value(dtype: DType) -> np.ndarray:
    """Return the scalar that fills a result after a failed bounds check: NaN, or else the least value of `dtype`."""
    if is_inexact(dtype):
        return np.array(np.nan, dtype)
    return np.array(np.iinfo(dtype).min if dtype.kind == "i" else 0, dtype)
