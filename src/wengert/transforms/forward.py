"""`jvp`, the public function of forward mode. The tangents are propagated by `interpreters/forward.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from wengert.core import tree
from wengert.core.tree import Tree
from wengert.core.values import Value
from wengert.interpreters.forward import JVPInterpreter
from wengert.ops.linear import zeros_like
from wengert.tensors import history
from wengert.tensors.operands import to_value
from wengert.transforms.calling import FlatTree, run_differentiated
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary


@api_boundary
def jvp(
    f: Callable[..., object], primals: Sequence[object], tangents: Sequence[object], has_aux: bool = False
) -> tuple[Tree, ...]:
    """Evaluate `f(*primals)` together with its Jacobian-vector product, in forward mode.

    Args:
        f: The function. It returns a tensor or a tree of tensors.
        primals: A tuple with the arguments of `f`. Each is a float tensor or number, or a tree of them.
        tangents: The direction of the derivative, as a tuple with the structure and shapes of `primals`.
        has_aux: Whether `f` returns a pair `(result, aux)`, of which only `result` is differentiated.

    Returns:
        `(result, tangent)`, where `tangent` has the structure and shapes of `result`. With `has_aux`,
        `(result, tangent, aux)`.

    >>> wg.jvp(lambda x: x * x, (3.0,), (1.0,))
    (Tensor(9., dtype=float32), Tensor(6., dtype=float32))
    """
    require_callable(f, "jvp")
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: primals and tangents must be tuples with an entry for each argument, such as (x,)")
    return run_jvp("jvp", f, tuple(primals), tuple(tangents), has_aux)


def run_jvp(
    caller: str, f: Callable[..., object], primals: tuple[object, ...], tangents: tuple[object, ...], has_aux: bool
) -> tuple[object, ...]:
    """Do the work of `jvp`, for the public function `caller`."""
    inputs = FlatTree(primals, caller, "primals").require_floats()
    tangent_leaves = tree.flatten_up_to(inputs.structure, tangents, f"{caller}: tangents does not match primals")
    in_tangents: list[Value] = []
    for position, (cell, leaf) in enumerate(zip(inputs.cells, tangent_leaves, strict=True)):
        tangent = to_value(leaf, caller, cell._value.dtype)
        if tangent.shape != cell.shape:
            raise ValueError(
                f"{caller}: {inputs.name(position)} has shape {cell.shape}, but its tangent has {tangent.shape}"
            )
        in_tangents.append(tangent)
    level = JVPInterpreter(caller)
    remaining_tangents = iter(in_tangents)

    def attach_tangent(is_constant: bool, value: Value) -> Value:
        # A constant is a leaf that its tree marks as not differentiable, such as a module's running statistics.
        tangent = next(remaining_tangents)
        return value if is_constant else level.wrap(value, tangent)

    def call(trees: list[object]) -> object:
        return f(*cast("tuple[object, ...]", trees[0]))

    outputs, values, aux, commit = run_differentiated(level, call, [inputs], attach_tangent, has_aux)
    out_tangents = [zeros_like(value) if (t := level.tangent_of(value)) is None else t for value in values]
    history.report_to_debug_hooks(f"a result of {caller}", values + out_tangents)
    commit()  # This applies the function's writes to the caller's tensors and containers.
    result = outputs.with_values([level.unwrap(value) for value in values])
    result_tangent = outputs.with_values(out_tangents)
    return (result, result_tangent, aux) if has_aux else (result, result_tangent)
