"""Gradient clipping by the global norm, which is the Euclidean norm of all gradients taken as one vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from wengert import tree
from wengert.arrays.creation import zeros
from wengert.arrays.elementwise import sqrt, where
from wengert.arrays.shaping import stack
from wengert.core.devices import CPU
from wengert.core.dtypes import DType, accumulation_dtype, float32, float64, is_inexact, real_of
from wengert.core.values import NUMPY_TYPES
from wengert.linalg.norms import vector_norm
from wengert.ops.pointwise import cast
from wengert.ops.shaping import reshape
from wengert.optim.parameters import find_parameters, named_leaves
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.scalar_arguments import check_positive
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.transforms.jit.compiled import library_jit
from wengert.transforms.jit.direct import DirectJit

T = TypeVar("T")


def _norm(g: Tensor) -> Tensor:
    """Return the Euclidean norm of `g` without overflow. A dtype narrower than float64 is squared in float64."""
    wide_dtype = accumulation_dtype(g.dtype)
    return vector_norm(g) if g.dtype == wide_dtype else sqrt((abs(g.astype(wide_dtype)) ** 2).sum())


def _scale_for(norms: Tensor, max_norm: ArrayLike) -> tuple[Tensor, Tensor]:
    """Return the factor that clips the gradients, and their global norm, given the norm of each gradient."""
    norm = vector_norm(norms)
    return where(norm <= max_norm, 1, max_norm / norm), norm


def _scaled(g: Tensor, scale: Tensor) -> Tensor:
    return (g * scale).astype(g.dtype)


def _clip_together(gradients: Sequence[Tensor], max_norm: ArrayLike) -> tuple[list[Tensor], Tensor]:
    zero = zeros((), dtype=float64)  # so that the stack is float64, and is never empty
    scale, norm = _scale_for(stack([zero, *[_norm(g) for g in gradients if is_inexact(g.dtype)]]), max_norm)
    return [_scaled(g, scale) for g in gradients], norm.astype(_norm_dtype(gradients))


def _norm_dtype(gradients: Sequence[Tensor]) -> DType:
    return float64 if any(real_of(g.dtype) == float64 for g in gradients) else float32


_jitted_clip_together = library_jit(_clip_together, "clip")
_flat_norm, _flat_scale_for, _flat_scaled = (DirectJit(f, "clip") for f in (_norm, _scale_for, _scaled))


def _clip(gradients: Sequence[Tensor], max_norm: ArrayLike) -> tuple[list[Tensor], Tensor]:
    """Return the scaled gradients, and their global norm before the scaling."""
    frame = thread_state.frame
    values = [*map(frame.read, gradients), to_value(max_norm, "clip", float64)]
    if frame.mode.inlining or frame.device not in (None, CPU) or any(type(x) not in NUMPY_TYPES for x in values):
        return _jitted_clip_together(gradients, max_norm)
    # Eager code on the CPU takes the same steps for one flattened gradient at a time, so a new shape compiles nothing.
    *arrays, bound = map(np.asarray, values)
    vectors = [g.ravel() for g in arrays]
    norms = np.array([0, *[_flat_norm((), v)[0] for v in vectors if is_inexact(v.dtype)]], float64)
    scale, norm = _flat_scale_for((), norms, bound)
    scaled = [wrap(reshape(_flat_scaled((), v, scale)[0], g.shape)) for g, v in zip(arrays, vectors, strict=True)]
    return scaled, wrap(cast(norm, _norm_dtype(gradients)))


def clip_by_global_norm(gradients: T, max_norm: float) -> tuple[T, Tensor]:
    """Scale all gradients by one factor, so that their joint Euclidean norm is at most `max_norm`.

    Args:
        gradients: A tensor or a tree of tensors, such as the result of `wg.grad`.
        max_norm: A number above 0. Gradients whose norm is at most this are returned unchanged.

    Returns:
        The scaled tree, and the norm before clipping as a scalar.

    >>> wg.optim.clip_by_global_norm([wg.tensor(3.0), wg.tensor(4.0)], 2.5)
    ([Tensor(1.5, dtype=float32), Tensor(2., dtype=float32)], Tensor(5., dtype=float32))
    """
    caller = "clip_by_global_norm"
    leaves, structure = tree.flatten(gradients)
    tensors = [as_tensor(leaf, caller) for leaf in leaves]
    scaled, norm = _clip(tensors, check_positive(max_norm, caller, "max_norm"))
    return tree.unflatten(structure, scaled), norm


def clip_grad_norm_(parameters: object, max_norm: float) -> Tensor:
    """Scale each parameter's `.grad` by one factor, so that their joint Euclidean norm is at most `max_norm`.

    Args:
        parameters: A module, `module.parameters()`, a tensor, or a tree of these. Tensors without `.grad` are skipped.
        max_norm: A number above 0.

    Returns:
        The norm before clipping, as a scalar.

    >>> w = wg.Variable([3.0, 4.0])
    >>> (w * w / 2).sum().backward()
    >>> wg.optim.clip_grad_norm_(w, 2.5).item(), w.grad.tolist()
    (5.0, [1.5, 2.0])
    """
    caller = "clip_grad_norm_"
    tensors = [parameter.tensor for parameter in find_parameters(named_leaves(parameters), caller)]
    pairs = [(x, g) for x in tensors if (g := x.grad) is not None]
    scaled, norm = _clip([g.detach() for _, g in pairs], check_positive(max_norm, caller, "max_norm"))
    for (x, _), g in zip(pairs, scaled, strict=True):
        x.grad = g
    return norm
