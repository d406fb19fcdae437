"""Linear algebra, as `gd.linalg`. Matrices lie in the last two axes, and the axes before them are a batch."""

from ..eager.functions import matmul, matrix_transpose, tensordot, vecdot
from .determinant import det
from .factors import cholesky, eigh, eigvalsh, qr, svd, svdvals
from .norms import matrix_norm, norm, vector_norm
from .products import cross, diagonal, matrix_power, outer, trace
from .rank import lstsq, matrix_rank, pinv
from .solving import inv, slogdet, solve, solve_triangular

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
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
