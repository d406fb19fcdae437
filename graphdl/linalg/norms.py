"""Norms of vectors and matrices."""

import math

from ..base import dtypes
from ..base.errors import located
from ..core import Operand, Tensor, asarray
from ..ops import elementwise, reductions
from ..ops.elementwise import floating, where
from ..ops.shapes import Axes, expand_dims, moveaxis, normalize_axes
from .factors import svdvals
from .operands import float_matrices


def vector_norm(x: Operand, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The `ord`-norm along `axis`. It overflows only if the result does, and its gradient at zero is zero."""
    x = floating(x)
    if ord in (math.inf, -math.inf) and (x.size or ord < 0):
        return (reductions.max if ord > 0 else reductions.min)(abs(x), axis, keepdims=keepdims)
    if ord in (0, 1, math.inf):
        return reductions.sum(abs(x) if ord else asarray(x != 0, x.dtype), axis, keepdims=keepdims)
    wide = asarray(x, dtypes.float64)
    if not x.size or (ord == 2 and x.dtype == dtypes.float32):  # float64 holds the square of any float32
        return asarray(_root_of_powers(wide, axis, keepdims, ord), x.dtype)
    # In units of the entry that weighs most, no power that matters leaves the range. The unit cancels out.
    unit = (reductions.max if ord > 0 else reductions.min)(abs(wide.detach()), axis, keepdims=True)
    unit = elementwise.clip(unit, 1e-300, 1e300)
    norm = _root_of_powers(wide / unit, axis, keepdims, ord)
    return asarray(norm * unit.reshape(norm.shape), x.dtype)


def _root_of_powers(x: Tensor, axis: Axes | None, keepdims: bool, ord: float) -> Tensor:
    powers = x**2 if ord == 2 else where(x == 0, 0, abs(x)) ** ord  # a zero entry gets no gradient
    total = reductions.sum(powers, axis, keepdims=keepdims)
    root = elementwise.sqrt(total) if ord == 2 else total ** (1 / ord)
    return where(total == 0, 0, root) if ord > 0 else root


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """The norm of each matrix.

    `ord` is "fro" (Frobenius), "nuc" (nuclear), or the largest column sum (1), singular value (2) or row sum (inf).
    Negating one of those three gives the smallest instead.
    """
    x = float_matrices(x, "matrix_norm")
    if ord == "fro":
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = reductions.sum(svdvals(x), -1)
    elif not isinstance(ord, str) and abs(ord) in (1, 2, math.inf):
        sizes = svdvals(x) if abs(ord) == 2 else reductions.sum(abs(x), -2 if abs(ord) == 1 else -1)
        result = vector_norm(sizes, axis=-1, ord=math.inf if ord > 0 else -math.inf)
    else:
        raise located(ValueError, f"matrix_norm: ord must be 'fro', 'nuc', or 1, 2 or inf of either sign, not {ord!r}")
    return result[..., None, None] if keepdims else result


def norm(x: Operand, ord: float | str | None = None, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """NumPy's norm: `vector_norm` along one axis and `matrix_norm` along two. By default, the root of all squares."""
    x = asarray(x)
    axes = normalize_axes(axis, x.ndim, "norm")
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)  # type: ignore[arg-type]
    if len(axes) != 2:
        raise located(ValueError, f"norm: there is no norm {ord!r} over axes {axes} of shape {x.shape}")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return expand_dims(result, axes) if keepdims else result
