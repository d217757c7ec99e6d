"""Dense linear algebra on stacks of NumPy matrices, where a failure gives NaN for that matrix alone."""

from collections.abc import Callable, Sequence

import numpy as np

from wengert.core.dtypes import accumulation_dtype
from wengert.core.values import ArrayType

_BLOCK = 64  # rows of a triangular system that are solved at once


def each_matrix(
    f: Callable[..., np.ndarray | Sequence[np.ndarray]], args: Sequence[np.ndarray], types: Sequence[ArrayType]
) -> list[np.ndarray]:
    """The results of `f`, which have `types`. Its first argument never holds NaN or inf, which can hang LAPACK."""

    def attempt(*arrays: np.ndarray) -> Sequence[np.ndarray] | None:
        try:
            found = f(*arrays) if np.isfinite(arrays[0]).all() else None
        except np.linalg.LinAlgError:
            return None
        return found if found is None or isinstance(found, Sequence) else [found]

    if (found := attempt(*args)) is not None:
        return [np.asarray(x, type.dtype) for x, type in zip(found, types, strict=True)]
    results = [
        np.full(shape, complex(np.nan, np.nan) if dtype.kind == "c" else np.nan, dtype) for shape, dtype in types
    ]
    for index in np.ndindex(args[0].shape[:-2]):
        for result, part in zip(results, attempt(*[x[index] for x in args]) or (), strict=False):
            result[index] = part
    return results


def solve_upper(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Back substitution, by halves. On a small block, elimination finds nothing to pivot or to eliminate."""
    if (n := a.shape[-1]) <= _BLOCK:
        return np.linalg.solve(a, b)
    top, bottom = slice(n // 2), slice(n // 2, n)
    last = solve_upper(a[..., bottom, bottom], b[..., bottom, :])
    return np.concat([solve_upper(a[..., top, top], b[..., top, :] - a[..., top, bottom] @ last), last], axis=-2)


def solve_lower(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return solve_upper(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]


def svd(a: np.ndarray, full: bool) -> Sequence[np.ndarray]:
    """With a real first entry in each right singular vector, which LAPACK leaves only for tall matrices."""
    u, s, vh = np.linalg.svd(a, full)
    if a.dtype.kind == "c" and a.size:
        k = s.shape[-1]
        first = vh[..., :k, 0]
        phase = np.where(first == 0, 1, np.sign(np.where(first.real < 0, -first, first)))
        u[..., :k] *= phase[..., None, :]
        vh[..., :k, :] *= phase.conj()[..., None]
    return u, s, vh


def _once(a: np.ndarray, axes: int) -> np.ndarray:
    """Without the repetitions that broadcasting made along the first `axes`."""
    return a[(*[slice(None if stride else 1) for stride in a.strides[:axes]], ...)]


def _balanced(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`a` with columns of one size, and the sizes that they had. Columns of rounding errors become zeros.

    Such a column, as of sin(k * pi), is below NumPy's cutoff and also tiny beside 1. The second condition keeps an
    intercept next to large numbers.
    """
    sizes = np.linalg.norm(a, axis=-2, keepdims=True) / np.sqrt(max(a.shape[-2], 1))
    eps, largest = np.finfo(a.dtype).eps, sizes.max(-1, keepdims=True, initial=0)
    cutoff = max(a.shape[-2:]) * np.sqrt(a.shape[-1]) * eps * largest  # the root bounds the largest singular value
    noise = np.where(largest > 0, np.minimum(cutoff, np.sqrt(eps)), 1)
    scales = np.maximum(sizes, noise)
    return np.where(sizes > noise, a / scales, 0), scales


def pseudo_inverse(a: np.ndarray, rtol: np.ndarray, balances: bool) -> tuple[np.ndarray, np.ndarray]:
    """In double precision, with the rank. If it `balances`, `rtol` applies after scaling the columns to one size."""
    a, rtol = _once(a, a.ndim - 2).astype(accumulation_dtype(a.dtype)), _once(rtol, rtol.ndim)
    a, scales = _balanced(a) if balances else (a, np.ones(()))
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    is_kept = s > rtol[..., None] * s[..., :1]
    inverse = np.where(is_kept, 1 / s, 0)[..., None] * u.mT.conj()
    if not balances or is_kept.sum(-1).min(initial=a.shape[-1]) == a.shape[-1]:
        return (vh / scales).mT.conj() @ inverse, is_kept.sum(-1)
    # Many solutions fit equally well. The shortest, in the caller's units, lies in the span of the kept rows.
    # Householder's method is accurate on rows of very different sizes only if the large rows come first.
    order = np.argsort(-scales.mT, axis=-2)
    q, r = np.linalg.qr(np.take_along_axis((vh * scales).mT.conj(), order, -2))
    shortest = q @ np.where(is_kept[..., None], solve_lower(r.mT.conj(), inverse), 0)
    return np.take_along_axis(shortest, np.argsort(order, axis=-2), -2), is_kept.sum(-1)


def cofactors(a: np.ndarray) -> np.ndarray:
    """The derivative of the determinant. The inverse is the quick way to it, and the SVD the one that always works."""
    determinant = np.asarray(np.linalg.det(a))[..., None, None]
    if np.all(np.isfinite(determinant) & (abs(determinant) > np.finfo(a.dtype).tiny)):
        quick: np.ndarray = determinant * np.linalg.inv(a).mT
        if np.isfinite(quick).all():
            return quick
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    phase = np.asarray(np.linalg.det(u) * np.linalg.det(vh))[..., None, None]
    found: np.ndarray = phase * ((u * others[..., None, :]) @ vh).conj()
    return found
