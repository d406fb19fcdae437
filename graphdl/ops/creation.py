"""New tensors. The default float dtype is float64, as in NumPy."""

from typing import Any

import numpy as np

from .. import dtypes
from ..backend import check_device
from ..node import Shape
from ..operators import public
from ..tensor import Operand, Tensor, asarray
from .shapes import as_shape, broadcast_to


@public
def full(shape: int | Shape, fill_value: Operand, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of `shape` that holds `fill_value` everywhere."""
    check_device(device)
    return broadcast_to(asarray(fill_value, dtype), as_shape(shape))


@public
def zeros(shape: int | Shape, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0.0, dtype, device=device)


@public
def ones(shape: int | Shape, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1.0, dtype, device=device)


@public
def full_like(x: Operand, /, fill_value: Operand, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """`full` with the shape and, by default, the dtype of `x`."""
    x = x if isinstance(x, Tensor) else asarray(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=device)


@public
def zeros_like(x: Operand, /, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """Zeros with the shape and, by default, the dtype of `x`."""
    return full_like(x, 0, dtype, device=device)


@public
def ones_like(x: Operand, /, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """Ones with the shape and, by default, the dtype of `x`."""
    return full_like(x, 1, dtype, device=device)


@public
def arange(
    start: float, /, stop: float | None = None, step: float = 1, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    """Evenly spaced values in [start, stop). The bounds fix the shape, so they cannot be traced."""
    check_device(device)
    bounds: list[Any] = [x.item() if isinstance(x, Tensor) else x for x in (start, stop, step)]
    return Tensor(dtypes.to_array(np.arange(*bounds), dtype, copy=None))


@public
def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    endpoint: bool = True,
    device: str | None = None,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, along a new first axis."""
    check_device(device)
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        return asarray(np.linspace(start, stop, num, endpoint, dtype=dtype))
    step = (stop - start) / 1
    share = np.linspace(0, 1, num, endpoint, dtype=step.dtype).reshape(num, *(1,) * step.ndim)
    values = start * asarray(1 - share) + stop * asarray(share)
    return asarray(values // 1 if np.dtype(dtype).kind in "iu" else values, dtype)


@public
def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    """A matrix with ones on diagonal `k`."""
    check_device(device)
    return asarray(np.eye(n_rows, n_cols, k), dtype)
