"""Scaling gradients down so that their joint norm has a bound."""

from collections.abc import Sequence
from typing import TypeVar

from wengert import tree
from wengert.arrays.creation import zeros
from wengert.arrays.elementwise import sqrt, where
from wengert.arrays.shaping import stack
from wengert.core.dtypes import accumulation_dtype, float32, float64, is_inexact, real_of
from wengert.linalg.norms import vector_norm
from wengert.optim.members import members_of, parts_of
from wengert.tensors.operands import ArrayLike
from wengert.tensors.scalar_arguments import above_zero
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.jit.compiled import Compiled

T = TypeVar("T")


def _norm(g: Tensor) -> Tensor:
    """The norm without overflow: float32 gradients are squared in float64."""
    wide = accumulation_dtype(g.dtype)
    return vector_norm(g) if g.dtype == wide else sqrt((abs(g.astype(wide)) ** 2).sum())


def _scaled(gradients: Sequence[Tensor], bound: ArrayLike) -> tuple[list[Tensor], Tensor]:
    norm = vector_norm(stack([zeros((), dtype=float64), *[_norm(g) for g in gradients if is_inexact(g.dtype)]]))
    scale = where(norm <= bound, 1, bound / norm)
    is_wide = any(real_of(g.dtype) == float64 for g in gradients)
    return [(g * scale).astype(g.dtype) for g in gradients], norm if is_wide else norm.astype(float32)


_compiled = Compiled(_scaled, ours="clip")


def clip_by_global_norm(gradients: T, max_norm: float) -> tuple[T, Tensor]:
    """The tree of `gradients`, scaled to a joint Euclidean norm of at most `max_norm`; and the norm that it had.

    >>> wg.optim.clip_by_global_norm([wg.tensor(3.0), wg.tensor(4.0)], 2.5)
    ([Tensor(1.5, dtype=float32), Tensor(2., dtype=float32)], Tensor(5., dtype=float32))
    """
    caller, (leaves, structure) = "clip_by_global_norm", tree.flatten(gradients)
    scaled, norm = _compiled([as_tensor(leaf, caller) for leaf in leaves], above_zero(max_norm, caller, "max_norm"))
    return tree.unflatten(structure, scaled), norm


def clip_grad_norm_(parameters: object, max_norm: float) -> Tensor:
    """Does the same to the `.grad` of `parameters`, and returns the norm that they had."""
    caller = "clip_grad_norm_"
    pairs = [(x.tensor, g) for x in members_of(parts_of(parameters), caller) if (g := x.tensor.grad) is not None]
    scaled, norm = _compiled([g.detach() for _, g in pairs], above_zero(max_norm, caller, "max_norm"))
    for (x, _), g in zip(pairs, scaled, strict=True):
        x.grad = g
    return norm
