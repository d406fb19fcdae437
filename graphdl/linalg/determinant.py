"""The determinant, whose gradient exists at a singular matrix too."""

from ..autodiff.custom import custom_gradient
from ..base import dtypes
from ..core import Operand, Tensor, asarray
from ..ops import reductions
from ..ops.creation import eye, zeros_like
from ..ops.elementwise import chain, exp, where
from ..ops.products import matmul_precision
from ..transforms.branch import cond
from .factors import svd
from .operands import float_matrices
from .solving import inv, slogdet


@matmul_precision("float32")
def det(x: Operand, /) -> Tensor:
    """The determinant. Its gradient is the matrix of cofactors."""
    x = float_matrices(x, "det", square=True)
    return asarray(_det(asarray(x, dtypes.float64)), x.dtype)


def _rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    is_singular, identity = (out == 0)[..., None, None], eye(x.shape[-1])
    by_inverse = out[..., None, None] * inv(where(is_singular, identity, x)).mT
    by_svd = cond(reductions.any(is_singular), _cofactors, zeros_like, where(is_singular, x, identity))
    return chain(g[..., None, None], where(is_singular, by_svd, by_inverse))


@custom_gradient(_rule)
def _det(x: Tensor) -> Tensor:
    sign, logarithm = slogdet(x)
    return sign * exp(logarithm)


def _cofactors_rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """sum(g * cofactors) adds up the determinants of `x` with one row at a time taken from `g`."""
    is_taken = eye(x.shape[-1], dtype=bool)[..., None]
    return where(is_taken, 0, _cofactors(where(is_taken, g[..., None, :, :], x[..., None, :, :]))).sum(-3)


@custom_gradient(_cofactors_rule)
def _cofactors(x: Tensor) -> Tensor:
    """They have the singular vectors of `x`, and in place of each singular value the product of the others."""
    u, values, vh = svd(x)
    others = reductions.prod(where(eye(x.shape[-1], dtype=bool), 1, values[..., None]), -2, keepdims=True)
    return slogdet(u @ vh).sign[..., None, None] * (u * others) @ vh
