"""Keeps constants small while a function is traced at a large batch.

A trace computes at once what depends on no input, such as `gd.ones_like(x) * 2`. At a thousand images that would take
gigabytes, although it only repeats itself along the batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..devices.discovery import cpu_kernels


def run_thinly(run: Callable[..., Any], kernel: Callable[..., Any], *values: Any, **attrs: Any) -> Any:
    """`run(kernel, ...)`, whose result stays a broadcast view along the axes where its operands are."""
    arrays = [x for x in values if type(x) is np.ndarray]
    if not any(0 in x.strides and x.size for x in arrays):
        return run(kernel, *values, **attrs)
    if isinstance(kernel, np.ufunc) and not kernel.signature:
        cores = [_core(x, [not stride for stride in x.strides]) if type(x) is np.ndarray else x for x in values]
        return np.broadcast_to(run(kernel, *cores), np.broadcast_shapes(*(x.shape for x in arrays)))
    if kernel is cpu_kernels["assemble"] and len(arrays) == len(values):
        shape, windows = attrs["shape"], attrs["windows"]
        repeats = [
            all(not x.strides[axis] and window[axis] == range(size) for x, window in zip(arrays, windows)) and size > 0
            for axis, size in enumerate(shape)
        ]
        attrs["shape"] = tuple(1 if thin else size for thin, size in zip(repeats, shape))
        attrs["windows"] = tuple(tuple(range(1) if thin else r for thin, r in zip(repeats, x)) for x in windows)
        return np.broadcast_to(run(kernel, *(_core(x, repeats) for x in arrays), **attrs), shape)
    return run(kernel, *values, **attrs)


def _core(x: np.ndarray, repeats: list[bool]) -> np.ndarray:
    return x[(*(slice(1 if thin else None) for thin in repeats), ...)]
