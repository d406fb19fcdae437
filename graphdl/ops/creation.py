"""New tensors. The default float dtype is float64, as in NumPy."""

from typing import Any

import numpy as np

from ..base.errors import GradientError, located
from ..core import Operand, Tensor, asarray, modes
from ..devices.discovery import accelerators
from ..node import Shape
from .checks import stored_as
from .shapes import as_shape, broadcast_to


def _on(device: str | None, x: Tensor) -> Tensor:
    return x if device is None else x.to(device)


def full(shape: int | Shape, fill_value: Operand, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of `shape` that holds `fill_value` everywhere."""
    return broadcast_to(_on(device, stored_as(fill_value, dtype, "full")), as_shape(shape))


def zeros(shape: int | Shape, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: int | Shape, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1.0, dtype, device=device)


def empty(shape: int | Shape, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of zeros, since none can be filled in later."""
    return zeros(shape, dtype, device=device)


def full_like(x: Operand, /, fill_value: Operand, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """`full` with the shape and, by default, the dtype and device of `x`."""
    x = x if isinstance(x, Tensor) else asarray(x)
    device = x.device if device is None and accelerators else device
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=device)


def zeros_like(x: Operand, /, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """Zeros with the shape and, by default, the dtype and device of `x`."""
    return full_like(x, 0, dtype, device=device)


def empty_like(x: Operand, /, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """The same as `zeros_like`, since no tensor can be filled in later."""
    return zeros_like(x, dtype, device=device)


def ones_like(x: Operand, /, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """Ones with the shape and, by default, the dtype and device of `x`."""
    return full_like(x, 1, dtype, device=device)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    """Evenly spaced values in [start, stop). The bounds fix the shape, so they cannot be traced."""
    if modes.recording and any(isinstance(x, Tensor) and x.requires_grad for x in (start, stop, step)):
        raise located(GradientError, "arange: the bounds get no gradient; write start + step * gd.arange(n)")
    bounds: list[Any] = [x.item() if isinstance(x, Tensor) else x for x in (start, stop, step)]
    values = _on(device, asarray(np.arange(*bounds), dtype))
    return modes.export.finish_range(values) if modes.export else values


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
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        return _on(device, asarray(np.linspace(start, stop, num, endpoint, dtype=dtype)))
    step = (stop - start) / 1
    share = np.linspace(0, 1, num, endpoint, dtype=step.dtype).reshape(num, *(1,) * step.ndim)
    values = start * asarray(1 - share) + stop * asarray(share)
    return _on(device, asarray(values // 1 if np.dtype(dtype).kind in "iu" else values, dtype))


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    """A matrix with ones on diagonal `k`."""
    return _on(device, asarray(np.eye(n_rows, n_cols, k), dtype))
