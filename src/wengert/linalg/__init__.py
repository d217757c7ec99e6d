"""Linear algebra.

A matrix is the last two axes of a tensor, and any leading axes are batch axes. If a factorization fails for one matrix,
or that matrix contains NaN or inf, its result is NaN. No error is raised, and the rest of the batch is not affected.
"""

from wengert.arrays.products import matmul, tensordot, vecdot
from wengert.arrays.shaping import matrix_transpose
from wengert.linalg.decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from wengert.linalg.exponential import expm
from wengert.linalg.norms import matrix_norm, norm, vector_norm
from wengert.linalg.products import cross, diagonal, outer, trace
from wengert.linalg.systems import det, inv, lstsq, matrix_power, matrix_rank, pinv, slogdet, solve, solve_triangular
from wengert.utils.habit_hooks import explain_missing_names as _explain_missing_names
from wengert.utils.old_paths import keep_old_path as _keep_old_path

_keep_old_path(
    "wengert.linalg.factorisations",
    {f.__name__: f for f in (cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals)},
)

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

_explain_missing_names(__name__)
