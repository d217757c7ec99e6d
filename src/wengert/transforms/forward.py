"""Forward mode as a function."""

from collections.abc import Callable, Sequence
from typing import cast

from wengert.core import tree
from wengert.core.tree import Tree
from wengert.core.values import Value
from wengert.interpreters.forward import JVPInterpreter
from wengert.ops.linear import zeros_like
from wengert.tensors import history
from wengert.tensors.operands import to_value
from wengert.transforms.calling import Leaves, run_differentiated
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary


@api_boundary
def jvp(
    f: Callable[..., object], primals: Sequence[object], tangents: Sequence[object], has_aux: bool = False
) -> tuple[Tree, ...]:
    """The result of `f(*primals)`, and its derivative in the direction `tangents`.

    With `has_aux`, `f` returns a pair whose second part is returned third.

    >>> wg.jvp(lambda x: x * x, (3.0,), (1.0,))
    (Tensor(9., dtype=float32), Tensor(6., dtype=float32))
    """
    require_callable(f, "jvp")
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: primals and tangents must be tuples with an entry for each argument, such as (x,)")
    return push_forward("jvp", f, tuple(primals), tuple(tangents), has_aux)


def push_forward(
    caller: str, f: Callable[..., object], primals: tuple[object, ...], tangents: tuple[object, ...], has_aux: bool
) -> tuple[object, ...]:
    inputs = Leaves(primals, caller, "primals").require_floats()
    given = tree.subtrees(inputs.structure, tangents, f"{caller}: tangents does not match primals")
    directions: list[Value] = []
    for position, (cell, tangent) in enumerate(zip(inputs.cells, given, strict=True)):
        directions.append(to_value(tangent, caller, cell._value.dtype))
        if directions[-1].shape != cell.shape:
            raise ValueError(
                f"{caller}: {inputs.name(position)} has shape {cell.shape}, but its tangent has {directions[-1].shape}"
            )
    level = JVPInterpreter(caller)
    remaining_tangents = iter(directions)

    def attach_tangent(is_constant: bool, value: Value) -> Value:
        tangent = next(remaining_tangents)
        return value if is_constant else level.wrap(value, tangent)

    def call(trees: list[object]) -> object:
        return f(*cast("tuple[object, ...]", trees[0]))

    outputs, values, aux, commit = run_differentiated(level, call, [inputs], attach_tangent, has_aux)
    out_tangents = [zeros_like(value) if (t := level.tangent_of(value)) is None else t for value in values]
    history.deliver(f"a result of {caller}", values + out_tangents)
    commit()
    pair = outputs.with_values([level.unwrap(value) for value in values]), outputs.with_values(out_tangents)
    return (*pair, aux) if has_aux else pair
