"""`apply`, the one function through which every op runs, eager or traced; and `asarray`, which makes its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import dtypes
from ..base.errors import located
from ..base.source import unwatched
from ..devices.arrays import dlpack_device, moved
from ..devices.discovery import accelerators, cpu_kernels, eager_backend
from ..node import ASTYPE, Op
from .context import modes
from .flags import GRAD, GRADIENT_STATE, INHERITED, SYMBOLIC, TRACKED, WEAK
from .lifting import add_node, placeholders_exist, stand_in
from .placement import copy_from_library, meeting_place, to
from .recording import record
from .tape import NUMBERS, Record
from .tensor import Operand, Tensor

_HOST_DATA = frozenset({np.ndarray, list, tuple, *NUMBERS})
_NOT_PLAIN_DATA = SYMBOLIC | WEAK


def apply(op: Op, *operands: Operand, **attrs: Any) -> Any:
    """Run `op`, or add it to the graph if an operand is symbolic, and put it on the tape if it needs to be there."""
    inputs, values, flags = [], [], 0
    for x in operands:
        if type(x) is not Tensor:
            if op.signature and type(x) in NUMBERS:  # it stays a number, so that NumPy promotes it weakly
                inputs.append(x)
                values.append(x)
                continue
            x = x._read() if isinstance(x, Tensor) else asarray(x)
        inputs.append(x)
        values.append(x._value)
        flags |= x._flags

    if flags & _NOT_PLAIN_DATA:
        if flags & SYMBOLIC:
            return _add_to_graph(op, inputs, attrs)
        if op.signature:
            return apply(op, *map(_number_if_weak, inputs), **attrs)

    kernel = cpu_kernels[op.name]
    if accelerators:
        kernel, values = _on_one_device(op, inputs, values)
    try:
        result = modes.run_kernel(kernel, *values, **attrs)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        add_node(op, inputs, attrs, stand_in)  # the shape rule gives the better message, if it has one
        raise op.failure(error) from None

    if type(result) is list:
        return record(op, inputs, attrs, result)
    # `record` covers every case. The two most common are written out, for speed.
    needs_no_record = not flags & TRACKED or not (modes.recording or placeholders_exist())
    if needs_no_record:
        return Tensor(result, flags & INHERITED)
    if flags & GRADIENT_STATE == GRAD and op.rules and modes.recording and result.dtype.kind == "f":
        return Tensor(result, flags & ~WEAK, Record(op, inputs, attrs, (result,), flags))
    return record(op, inputs, attrs, (result,))[0]


def _number_if_weak(x: Any) -> Any:
    return moved(x._value, "cpu").item() if type(x) is Tensor and x._flags & WEAK else x


@unwatched
def _add_to_graph(op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
    results = record(op, inputs, attrs, add_node(op, inputs, attrs).outputs)
    return results[0] if len(results) == 1 else results


def _on_one_device(op: Op, inputs: Sequence[Any], values: list[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The kernel of the device where the operands meet, and their data there."""
    device = meeting_place(op.name, inputs)
    kernels = cpu_kernels if device == "cpu" else eager_backend(device).kernels
    return kernels[op.name], [x if type(x) in NUMBERS else moved(x, device) for x in values]


class Converters:
    """What `asarray` needs from the layer above, which sets it."""

    stack: Callable[[Sequence[Operand]], Tensor]  # for lists that hold tensors, whose gradients must be kept


def asarray(x: Operand, dtype: Any = None, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """`x` as a tensor: a Variable's current value, a copy of host data, or the tensor itself. Gradients pass through.

    Parameters
    ----------
    x : array_like
        Lists may hold tensors, which are stacked.
    dtype : dtype, optional
        As in NumPy, by default an array keeps its own, and Python's floats and integers become float64 and int64.
    device : str, optional
        Where the result must be. Without one, host data follows the tensors that it meets.
    copy : bool, optional
        False refuses whatever would need a copy. True changes nothing, since tensors are immutable.
    """
    if copy is False and not (isinstance(x, Tensor) and (dtype is None or x.dtype == dtype)):
        raise located(ValueError, "asarray: host data and conversions are always copied; drop copy=False")
    if device is not None:
        return to(asarray(x, dtype), device)
    if isinstance(x, Tensor):
        if type(x) is not Tensor:
            x = x._read()
        dropped = WEAK if modes.recording else WEAK | GRADIENT_STATE
        if x._flags & dropped:
            x = Tensor(x._value, x._flags & ~dropped, x._origin, x._position)
        if dtype is None or x._value.dtype == dtype:
            return x
        return apply(ASTYPE, x, dtype=dtypes.supported(dtype))
    if type(x) in (list, tuple) and _holds_tensors(x):
        return asarray(Converters.stack(x), dtype)
    if type(x) not in _HOST_DATA and dlpack_device(x) not in (None, "cpu"):
        return asarray(copy_from_library(x), dtype)
    data = dtypes.to_array(x, dtype)
    return Tensor(moved(data, modes.device) if accelerators and not modes.trace else data)


def _holds_tensors(items: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) or (type(x) in (list, tuple) and _holds_tensors(x)) for x in items)
