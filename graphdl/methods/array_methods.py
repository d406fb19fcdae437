"""The methods that NumPy's arrays have, and those that the array API standard asks for."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..base.errors import located
from ..core import Operand, Tensor, asarray
from ..core.placement import to
from ..eager import functions
from ..ops.inspection import API_VERSIONS

_SAME_NAME = (
    *("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "sum"),
    *("astype", "clip", "conj", "round", "diagonal", "dot", "trace"),
    *("argsort", "nonzero", "ravel", "repeat", "searchsorted", "squeeze", "swapaxes", "take"),
)


def _reshape(x: Tensor, *shape: Any) -> Tensor:
    """`gd.reshape`, with the sizes in a tuple or one by one."""
    return functions.reshape(x, shape[0] if len(shape) == 1 else shape)


def _transpose(x: Tensor, *axes: Any) -> Tensor:
    """`gd.permute_dims`, with all the axes in a tuple or one by one. To exchange two, use `swapaxes`."""
    return functions.permute_dims(x, axes[0] if len(axes) == 1 else axes or None)


def cumsum(x: Operand, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`gd.cumulative_sum`; of the flattened tensor if `axis` is None."""
    return functions.cumulative_sum(functions.ravel(x) if axis is None else x, axis, dtype=dtype)


def cumprod(x: Operand, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`gd.cumulative_prod`; of the flattened tensor if `axis` is None."""
    return functions.cumulative_prod(functions.ravel(x) if axis is None else x, axis, dtype=dtype)


def _with_ddof(spread: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(x: Tensor, axis: Any = None, **options: Any) -> Tensor:
        """The function of this name, where `ddof` is NumPy's word for `correction`."""
        if "ddof" in options and "correction" not in options:
            options["correction"] = options.pop("ddof")
        return spread(x, axis, **options)

    return method


def _to_device(x: Tensor, device: str, /, *, stream: Any = None) -> Tensor:
    """`x.to(device)`."""
    if stream is not None:
        raise located(ValueError, "to_device: tensors move on the default stream; drop stream=")
    return to(x, device)


def _namespace(x: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """The module `graphdl`, which implements the array API standard."""
    if api_version not in (None, *API_VERSIONS):
        raise located(
            ValueError, f"graphdl has versions {', '.join(API_VERSIONS)} of the array API, not {api_version!r}"
        )
    return sys.modules["graphdl"]


MEMBERS: dict[str, Any] = {
    **{name: getattr(functions, name) for name in _SAME_NAME},
    "copy": lambda x: asarray(x),
    "cumprod": cumprod,
    "cumsum": cumsum,
    "flatten": functions.ravel,
    "reshape": _reshape,
    "std": _with_ddof(functions.std),
    "transpose": _transpose,
    "var": _with_ddof(functions.var),
    "real": property(functions.real),
    "imag": property(functions.imag),
    "itemsize": property(lambda x: x.dtype.itemsize),
    "nbytes": property(lambda x: x.size * x.dtype.itemsize),
    "to_device": _to_device,
    "__array_namespace__": _namespace,
}
