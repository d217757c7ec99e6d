"""Evaluates a scalar expression in NumPy, for the elementwise ops that NumPy does not have."""

from collections.abc import Callable
from functools import cache

import numpy as np

from wengert.core.dtypes import DType
from wengert.core.ir.scalar import Expr, walk

_BLOCK = 8192  # elements at a time, so that the temporaries stay in cache
Step = tuple[Callable[..., np.ndarray], list[int]]


def _function(node: Expr) -> Callable[..., np.ndarray]:
    if isinstance(node.detail, bytes):
        number = np.frombuffer(node.detail, node.dtype).reshape(())
        return lambda: number
    if node.opcode in ("cast", "bitcast"):
        return (lambda x: x.astype(node.dtype)) if node.opcode == "cast" else lambda x: x.view(node.dtype)
    function: Callable[..., np.ndarray] = getattr(np, node.opcode)
    return function


def interpreted(expression: Callable[..., Expr]) -> Callable[..., np.ndarray]:
    @cache
    def steps_for(*dtypes: DType) -> list[Step]:
        inputs = [Expr("input", (), dtype) for dtype in dtypes]
        nodes = walk([*inputs, expression(*inputs)])
        slots = {node: n for n, node in enumerate(nodes)}
        return [(_function(node), [slots[arg] for arg in node.args]) for node in nodes[len(inputs) :]]

    def run(*args: np.ndarray) -> np.ndarray:
        values = list(args)
        for function, slots in steps_for(*[x.dtype for x in args]):
            values.append(function(*[values[slot] for slot in slots]))
        return values[-1]

    def evaluate(*args: np.ndarray) -> np.ndarray:
        joint = np.broadcast(*args)
        if joint.size <= _BLOCK:
            return run(*args)
        flat = [np.broadcast_to(x, joint.shape).reshape(-1) if x.ndim else x for x in args]
        starts = range(0, joint.size, _BLOCK)
        return np.concat([run(*[x[n : n + _BLOCK] if x.ndim else x for x in flat]) for n in starts]).reshape(
            joint.shape
        )

    return evaluate
