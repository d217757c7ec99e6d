"""Evaluates a scalar expression with NumPy, for the elementwise ops that NumPy does not have."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from wengert.core.dtypes import DType
from wengert.core.ir.scalar import Expr, walk

_BLOCK_SIZE = 8192  # Large arrays are evaluated this many elements at a time, so that the temporaries stay in cache.
# A NumPy function, and the positions of its arguments in the list of values computed so far.
_NumPyCall = tuple[Callable[..., np.ndarray], list[int]]


def _numpy_function(node: Expr) -> Callable[..., np.ndarray]:
    """Return the function that computes `node` from the values of its operands."""
    if isinstance(node.detail, bytes):
        number = np.frombuffer(node.detail, node.dtype).reshape(())
        return lambda: number
    if node.opcode == "cast":
        return lambda x: x.astype(node.dtype)
    if node.opcode == "bitcast":
        return lambda x: x.view(node.dtype)
    function: Callable[..., np.ndarray] = getattr(np, node.opcode)
    return function


def as_numpy_function(expression: Callable[..., Expr]) -> Callable[..., np.ndarray]:
    """Turn a function on scalar expressions into an elementwise function on NumPy arrays, which broadcast."""

    @cache
    def calls_for(*dtypes: DType) -> list[_NumPyCall]:
        inputs = [Expr("input", (), dtype) for dtype in dtypes]
        nodes = walk([*inputs, expression(*inputs)])
        positions = {node: position for position, node in enumerate(nodes)}
        return [(_numpy_function(node), [positions[arg] for arg in node.args]) for node in nodes[len(inputs) :]]

    def evaluate_block(*args: np.ndarray) -> np.ndarray:
        values = list(args)
        for function, positions in calls_for(*[x.dtype for x in args]):
            values.append(function(*[values[position] for position in positions]))
        return values[-1]

    def evaluate(*args: np.ndarray) -> np.ndarray:
        broadcast = np.broadcast(*args)
        if broadcast.size <= _BLOCK_SIZE:
            return evaluate_block(*args)
        flat_args = [np.broadcast_to(x, broadcast.shape).reshape(-1) if x.ndim else x for x in args]
        blocks = [
            evaluate_block(*[x[start : start + _BLOCK_SIZE] if x.ndim else x for x in flat_args])
            for start in range(0, broadcast.size, _BLOCK_SIZE)
        ]
        return np.concat(blocks).reshape(broadcast.shape)

    return evaluate
