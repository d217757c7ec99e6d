"""NumPy implementations of the dense linear algebra ops, on stacks of matrices."""

from collections.abc import Callable, Sequence

import numpy as np

from wengert.core.dtypes import accumulation_dtype
from wengert.core.values import ArrayType

_BLOCK_SIZE = 64  # the largest triangular system that is solved without splitting it


def map_matrices(
    f: Callable[..., np.ndarray | Sequence[np.ndarray]], args: Sequence[np.ndarray], types: Sequence[ArrayType]
) -> list[np.ndarray]:
    """Return the results of `f` on stacks of matrices, with NaN for each matrix on which it fails.

    `types` gives the shape and dtype of each result. `f` is tried on the whole stack first. If that fails, it is called
    on one matrix at a time. NaN or inf in the first argument counts as a failure without calling `f`, because such
    values can hang LAPACK.
    """

    def try_call(*arrays: np.ndarray) -> Sequence[np.ndarray] | None:
        try:
            outputs = f(*arrays) if np.isfinite(arrays[0]).all() else None
        except np.linalg.LinAlgError:
            return None
        return outputs if outputs is None or isinstance(outputs, Sequence) else [outputs]

    if (outputs := try_call(*args)) is not None:
        return [np.asarray(x, type.dtype) for x, type in zip(outputs, types, strict=True)]
    results = [
        np.full(shape, complex(np.nan, np.nan) if dtype.kind == "c" else np.nan, dtype) for shape, dtype in types
    ]
    for index in np.ndindex(args[0].shape[:-2]):
        for result, output in zip(results, try_call(*[x[index] for x in args]) or (), strict=False):
            result[index] = output
    return results


def solve_upper(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Solve an upper triangular system by recursive block back substitution.

    NumPy has no triangular solver. Its general solver serves for small blocks, where it finds nothing to pivot or
    eliminate.
    """
    if (n := a.shape[-1]) <= _BLOCK_SIZE:
        return np.linalg.solve(a, b)
    top, bottom = slice(n // 2), slice(n // 2, n)
    x_bottom = solve_upper(a[..., bottom, bottom], b[..., bottom, :])
    x_top = solve_upper(a[..., top, top], b[..., top, :] - a[..., top, bottom] @ x_bottom)
    return np.concat([x_top, x_bottom], axis=-2)


def solve_lower(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return solve_upper(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]


def svd(a: np.ndarray, full: bool) -> Sequence[np.ndarray]:
    """Return the SVD of `a`, with the phases that make the first entry of each right singular vector real.

    The jvp rule assumes this choice, which LAPACK makes by itself only for tall matrices.
    """
    u, s, vh = np.linalg.svd(a, full)
    if a.dtype.kind == "c" and a.size:
        k = s.shape[-1]
        first = vh[..., :k, 0]
        phase = np.where(first == 0, 1, np.sign(np.where(first.real < 0, -first, first)))
        u[..., :k] *= phase[..., None, :]
        vh[..., :k, :] *= phase.conj()[..., None]
    return u, s, vh


def _drop_broadcast_copies(a: np.ndarray, leading_axes: int) -> np.ndarray:
    """Return `a` with each broadcast (zero-stride) axis among its `leading_axes` cut to size 1."""
    return a[(*[slice(None if stride else 1) for stride in a.strides[:leading_axes]], ...)]


def _equilibrate(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `a` with its columns scaled to the same norm, and the scale that each column was divided by.

    A column that holds only rounding errors, such as `sin(k * pi)`, is set to zero instead of being scaled up. Such a
    column is both below NumPy's rank cutoff and tiny compared with 1. The second condition keeps a column of ones (an
    intercept) that stands next to very large numbers.
    """
    sizes = np.linalg.norm(a, axis=-2, keepdims=True) / np.sqrt(max(a.shape[-2], 1))
    eps = np.finfo(a.dtype).eps
    largest = sizes.max(-1, keepdims=True, initial=0)
    # NumPy's cutoff is relative to the largest singular value, which `sqrt(columns) * largest` bounds.
    cutoff = max(a.shape[-2:]) * np.sqrt(a.shape[-1]) * eps * largest
    noise = np.where(largest > 0, np.minimum(cutoff, np.sqrt(eps)), 1)
    scales = np.maximum(sizes, noise)
    return np.where(sizes > noise, a / scales, 0), scales


def pseudo_inverse(a: np.ndarray, rtol: np.ndarray, equilibrate: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the pseudo-inverse of `a`, computed in double precision, and its rank.

    Singular values up to `rtol` times the largest count as zero. With `equilibrate`, that test is made after scaling
    the columns to the same norm. Broadcast leading axes of `a` have size 1 in the results.
    """
    a = _drop_broadcast_copies(a, a.ndim - 2).astype(accumulation_dtype(a.dtype))
    rtol = _drop_broadcast_copies(rtol, rtol.ndim)
    a, scales = _equilibrate(a) if equilibrate else (a, np.ones(()))
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    is_kept = s > rtol[..., None] * s[..., :1]
    inverse = np.where(is_kept, 1 / s, 0)[..., None] * u.mT.conj()
    if not equilibrate or is_kept.sum(-1).min(initial=a.shape[-1]) == a.shape[-1]:
        return (vh / scales).mT.conj() @ inverse, is_kept.sum(-1)
    # Below full column rank, many solutions fit equally well. The one of least norm before scaling lies in the span of
    # the kept right singular vectors, scaled back. QR gives a basis of that span, and Householder QR is accurate on
    # rows of very different sizes only if the large rows come first.
    order = np.argsort(-scales.mT, axis=-2)
    q, r = np.linalg.qr(np.take_along_axis((vh * scales).mT.conj(), order, -2))
    shortest = q @ np.where(is_kept[..., None], solve_lower(r.mT.conj(), inverse), 0)
    return np.take_along_axis(shortest, np.argsort(order, axis=-2), -2), is_kept.sum(-1)


def cofactors(a: np.ndarray) -> np.ndarray:
    """Return the matrix of cofactors: from the inverse if that is possible, and otherwise from the slower SVD."""
    determinant = np.asarray(np.linalg.det(a))[..., None, None]
    if np.all(np.isfinite(determinant) & (abs(determinant) > np.finfo(a.dtype).tiny)):
        by_inverse: np.ndarray = determinant * np.linalg.inv(a).mT
        if np.isfinite(by_inverse).all():
            return by_inverse
    u, s, vh = np.linalg.svd(a)
    products_of_others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    phase = np.asarray(np.linalg.det(u) * np.linalg.det(vh))[..., None, None]
    by_svd: np.ndarray = phase * ((u * products_of_others[..., None, :]) @ vh).conj()
    return by_svd
