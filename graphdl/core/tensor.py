"""Tensor: a value, its flags and its origin. `graphdl.methods` attaches whatever computes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..base.errors import TraceError, located
from ..devices.arrays import Presumed, device_of, moved
from ..devices.discovery import accelerators
from ..node import Shape, Value, ancestors, is_placeholder
from .context import modes
from .flags import GRAD, GRADIENT_STATE, PLACED, STATEFUL, SYMBOLIC, WEAK
from .tape import Record

Operand = Any
"""A tensor, an array, a nested list or a Python number."""

COMPUTE_OR_RETURN = "compute with gd functions, or return the tensor from the compiled function and read it outside"

Method = Callable[..., "Tensor"]


class Tensor:
    """An immutable array that remembers how it was computed. Make one with `gd.tensor`.

    Operators, indexing, broadcasting and promotion work as in NumPy. In place of ``x[i] = v``, write
    ``x = x.at[i].set(v)``. While a function is traced, its tensors have shapes and dtypes but no data.

    Examples
    --------
    >>> x = gd.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad.tolist()
    [2.0, 4.0]
    """

    __slots__ = ("__weakref__", "_flags", "_grad", "_origin", "_position", "_value")

    def __init__(self, value: Any, flags: int = 0, origin: Record | Tensor | None = None, position: int = 0) -> None:
        self._value = value  # an array, or a Value if SYMBOLIC
        self._flags = flags
        self._origin = origin  # the record that made it, or the Variable that it was read from
        self._position = position  # which of the record's results it is
        self._grad: Any = None

    @property
    def shape(self) -> Shape:
        """The size of each axis, as a tuple of integers. It is known in traced code too."""
        return self._value.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements, as a NumPy dtype."""
        return self._value.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._value.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._value.shape)

    @property
    def device(self) -> str:
        """Where its data is: "cpu" or "cuda"."""
        if is_placed(self) and not is_symbolic(self):
            return device_of(self._value)
        if modes.trace:
            return Presumed(next(iter(modes.trace.devices), modes.device))
        return Presumed(modes.device if is_symbolic(self) else device_of(self._value))

    @property
    def requires_grad(self) -> bool:
        """Whether it carries a gradient, as a trainable Variable and what is computed from one do."""
        return bool(self._flags & GRAD)

    def detach(self) -> Tensor:
        """The same value, with no gradient and no history."""
        x = self._read()
        return Tensor(x._value, x._flags & (SYMBOLIC | WEAK | PLACED))

    def numpy(self) -> np.ndarray:
        """A copy of the data as a NumPy array, with no gradient. A traced tensor has none, and raises TraceError."""
        return np.array(self._data(".numpy()"), order="C")

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._only(".item()").item()

    def tolist(self) -> Any:
        """The data as nested lists."""
        return self._data(".tolist()").tolist()

    def _read(self) -> Tensor:
        """The current value, as a tensor that later updates leave alone. Only a Variable has any to fear."""
        return self

    def _data(self, use: str, cure: str = COMPUTE_OR_RETURN) -> np.ndarray:
        if self._flags & SYMBOLIC:
            raise unreadable(self, use, cure)
        if modes.transcribing:
            raise TraceError(f"{use} would freeze this data in a transcript")
        return moved(self._value, "cpu") if accelerators else self._value

    def _only(self, use: str, cure: str = COMPUTE_OR_RETURN) -> np.ndarray:
        data = self._data(use, cure)
        if data.size != 1:
            raise located(ValueError, f"{use} needs one element, not shape {data.shape}; reduce with any, all or sum")
        return data

    def __len__(self) -> int:
        if not self.shape:
            raise located(TypeError, "a 0-d tensor has no length")
        return self.shape[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise located(TypeError, "tensors are immutable; write x = x.at[i].set(v), or w.assign(w.at[i].set(v))")

    # Attached in `graphdl.methods`, and named here for type checkers.
    grad: Any
    backward: Callable[..., None]
    to: Method
    to_dot: Callable[..., str]
    draw: Callable[..., None]
    at: Any
    T: Tensor
    mT: Tensor
    reshape: Method
    astype: Method
    squeeze: Method
    clip: Method
    sum: Method
    mean: Method
    max: Method
    min: Method
    var: Method
    std: Method
    prod: Method
    argmax: Method
    argmin: Method
    any: Method
    all: Method
    argsort: Method
    conj: Method
    copy: Method
    cumprod: Method
    cumsum: Method
    diagonal: Method
    dot: Method
    flatten: Method
    ravel: Method
    repeat: Method
    round: Method
    searchsorted: Method
    swapaxes: Method
    take: Method
    to_device: Method
    trace: Method
    transpose: Method
    nonzero: Callable[..., tuple[Tensor, ...]]
    real: Tensor
    imag: Tensor
    itemsize: int
    nbytes: int
    __array_namespace__: Callable[..., Any]
    __bool__: Callable[..., bool]
    __int__: Callable[..., int]
    __index__: Callable[..., int]
    __float__: Callable[..., float]
    __array__: Callable[..., np.ndarray]
    __iter__: Callable[..., Iterator[Tensor]]
    __getitem__: Method
    __neg__: Method
    __pos__: Method
    __abs__: Method
    __invert__: Method
    __eq__: Method  # type: ignore[assignment]
    __ne__: Method  # type: ignore[assignment]
    __lt__: Method
    __le__: Method
    __gt__: Method
    __ge__: Method
    __add__: Method
    __radd__: Method
    __sub__: Method
    __rsub__: Method
    __mul__: Method
    __rmul__: Method
    __truediv__: Method
    __rtruediv__: Method
    __floordiv__: Method
    __rfloordiv__: Method
    __mod__: Method
    __rmod__: Method
    __pow__: Method
    __rpow__: Method
    __matmul__: Method
    __rmatmul__: Method
    __and__: Method
    __rand__: Method
    __or__: Method
    __ror__: Method
    __xor__: Method
    __rxor__: Method
    __lshift__: Method
    __rlshift__: Method
    __rshift__: Method
    __rrshift__: Method


def is_symbolic(x: Tensor) -> bool:
    """Whether `x` is a value of a graph, with no data yet."""
    return bool(x._flags & SYMBOLIC)


def is_placed(x: Tensor) -> bool:
    """Whether `x` is tied to its device, as against following the tensors that it meets."""
    return bool(x._flags & PLACED)


def is_from_variable(x: Tensor) -> bool:
    """Whether `x` is a Variable, or was computed from one."""
    return bool(x._flags & STATEFUL)


def awaits_gradient(x: Tensor) -> bool:
    """Whether a backward pass may still reach `x`, so that handing out its bare data would lose a gradient."""
    return x._flags & GRADIENT_STATE == GRAD and modes.recording


def has_data(x: Tensor) -> bool:
    """Whether `x` can be read. During a trace a Variable cannot, since its value belongs to each call."""
    is_variable = type(x) is not Tensor and is_from_variable(x)
    return not is_symbolic(x) and not (modes.trace and is_variable)


def symbolic(value: Value, requires_grad: bool = False) -> Tensor:
    """A value of a graph as a tensor with no history."""
    return Tensor(value, SYMBOLIC | GRAD if requires_grad else SYMBOLIC)


def placed(array: Any) -> Tensor:
    """An array that nobody will write to, as a tensor that is tied to the array's device."""
    return Tensor(array, PLACED)


def unreadable(x: Tensor, use: str, cure: str) -> TraceError:
    """The error for asking a traced value, or a Variable during a trace, for its data."""
    if modes.trace:
        message = f"{use} needs the data of a traced value, which exists only when the graph runs"
        return located(TraceError, f"{message}; {cure}")
    if any(is_placeholder(node) for node in ancestors([x._value])):
        return located(TraceError, f"{use} needs data, and a placeholder has none; compile a gd.Graph and call that")
    return escaped(x._value.node.source)


def escaped(source: str) -> TraceError:
    return located(
        TraceError,
        f"a traced value from {source} has outlived its call, and holds no data; "
        "return it from the compiled function, or assign it to a Variable",
    )
