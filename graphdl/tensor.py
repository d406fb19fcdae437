"""Tensor, and `apply`: the one function through which every op runs, eager or traced."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import dtypes
from .backend import DEVICES, accelerators, eager_backend
from .devices import Presumed, device_of, dlpack_device, meeting_place, moved
from .errors import GradientError, TraceError, located
from .lifting import add_node, history, lift, stand_in
from .lifting import live_placeholders as live_placeholders
from .node import OPS, Op, Shape, Type, Value
from .operators import FUNCTIONS, Operators, public
from .state import clock, modes
from .tape import GRAD, NUMBERS, PLACED, SPENT, STATEFUL, SYMBOLIC, WEAK, Record

if TYPE_CHECKING:
    from .variable import Variable

Operand = Any
"""A tensor, an array, a nested list or a Python number."""

_TRACKED, _KEPT, _LIVE = GRAD | STATEFUL, STATEFUL | SYMBOLIC | PLACED, GRAD | SPENT
_HOST_DATA = frozenset({np.ndarray, list, tuple, *NUMBERS})


class _Kernels(dict[str, Callable[..., Any]]):
    """The CPU's eager kernels, found at their first use."""

    def __missing__(self, name: str) -> Callable[..., Any]:
        return self.setdefault(name, eager_backend("cpu").kernels[name])


_kernels = _Kernels()


class Tensor(Operators):
    """An immutable array that remembers how it was computed. Make one with `gd.tensor`."""

    __slots__ = ("__weakref__", "_flags", "_grad", "_origin", "_position", "_value")

    def __init__(self, value: Any, flags: int = 0, origin: Record | Variable | None = None, position: int = 0) -> None:
        self._value = value  # an array, or a Value if SYMBOLIC
        self._flags = flags
        self._origin = origin  # the record that made it, or the Variable that it was read from
        self._position = position  # which of the record's results it is
        self._grad: Any = None

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> int:
        return math.prod(self._value.shape)

    @property
    def device(self) -> str:
        if self._flags & SYMBOLIC or (modes.trace and not self._flags & PLACED):
            return Presumed(next(iter(modes.trace.devices if modes.trace else ()), modes.device))
        return device_of(self._value) if self._flags & PLACED else Presumed(device_of(self._value))

    @property
    def requires_grad(self) -> bool:
        return bool(self._flags & GRAD)

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for this leaf, or None."""
        if self._origin is not None and self._flags & GRAD:
            raise located(GradientError, "only leaves keep .grad; use gd.gradients(loss, [x]) for a computed tensor")
        pending = get_grad(self)
        return pending if pending is None or isinstance(pending, Tensor) else pending.dense()

    @grad.setter
    def grad(self, value: Operand | None) -> None:
        set_grad(self, None if value is None else conform(value, self, "grad").detach())

    def backward(self, gradient: Operand | None = None, *, inputs: Iterable[Tensor] | None = None) -> None:
        """Add the gradient of this scalar, or of its product with `gradient`, to `.grad` of all leaves or `inputs`."""
        FUNCTIONS["backward"](self, gradient, inputs)

    def detach(self) -> Tensor:
        """The same value, with no gradient and no history."""
        x = self._read()
        return Tensor(x._value, x._flags & (SYMBOLIC | WEAK | PLACED))

    def to(self, device: str | None) -> Tensor:
        """This value on `device`. Gradients flow back to where it came from."""
        return FUNCTIONS["to"](self, device)

    def __dlpack__(self, **options: Any) -> Any:
        return FUNCTIONS["to_dlpack"](self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        data = self._read()._value
        return (DEVICES["cpu"].dlpack_codes[0], 0) if device_of(data) == "cpu" else data.__dlpack_device__()

    def to_dot(self) -> str:
        """Graphviz source for a picture of the dynamic graph that `backward` would go through."""
        from .drawing import tape_to_dot

        return tape_to_dot(self._read())

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write that picture, in the format of the file's ending: .svg, .png, .pdf, or .dot for the source."""
        from .drawing import draw

        draw(self.to_dot(), path)

    def numpy(self) -> np.ndarray:
        """A copy of the data."""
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

    def _data(self, use: str) -> np.ndarray:
        if self._flags & SYMBOLIC:
            raise unreadable(use)
        return moved(self._value, "cpu") if accelerators else self._value

    def _only(self, use: str) -> np.ndarray:
        data = self._data(use)
        if data.size != 1:
            raise located(ValueError, f"{use} needs one element, not shape {data.shape}; reduce with any, all or sum")
        return data

    def __bool__(self) -> bool:
        return bool(self._only("a Python branch (if, while, and, or)"))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._only("round()").item(), digits)

    def __int__(self) -> int:
        return int(self._only("int()").item())

    def __index__(self) -> int:
        return self._data("use as a Python integer").__index__()

    def __float__(self) -> float:
        data = self._only("float() or a function of `math`")
        if self._flags & GRAD and modes.differentiating and modes.recording:
            raise located(GradientError, "float() or `math` would drop a gradient; use gd functions, or .item()")
        return float(data.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        data = self._data("conversion to a NumPy array")
        if self._flags & (GRAD | SPENT) == GRAD and modes.recording:
            raise located(GradientError, "NumPy would drop this tensor's gradient; use gd functions, or .numpy()")
        return np.array(data, dtype)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        if self._flags & SYMBOLIC or (modes.trace and type(self) is not Tensor):
            return f"{type(self).__name__}(traced {Type(self.shape, self.dtype)})"
        prefix = type(self).__name__ + "("
        text = np.array2string(self.numpy(), separator=", ", prefix=prefix)
        return f"{prefix}{text}, dtype={self.dtype}{', requires_grad=True' * self.requires_grad})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_tensor, (self.numpy(), self._flags & (GRAD * (not self._flags & SPENT) | PLACED), str(self.device))

    def _arithmetic(self, name: str, *operands: Operand) -> Tensor:
        if not self._flags & WEAK and len(operands) == 2:
            return apply(OPS[name], operands[0], operands[1])  # a call without * costs half as much
        if not all(map(_is_weak, operands)):
            return apply(OPS[name], *operands)
        if not name.startswith("bitwise"):  # Python counts with its booleans, where NumPy does logic
            operands = tuple(asarray(x, dtypes.float64) for x in operands)
        return _weak(apply(OPS[name], *operands))

    def __lt__(self, other: Operand) -> Tensor:
        return self._compare("less", other)

    def __le__(self, other: Operand) -> Tensor:
        return self._compare("less_equal", other)

    def __gt__(self, other: Operand) -> Tensor:
        return self._compare("greater", other)

    def __ge__(self, other: Operand) -> Tensor:
        return self._compare("greater_equal", other)

    def _compare(self, name: str, other: Operand) -> Tensor:
        result = FUNCTIONS[name](self, other)
        return _weak(result) if self._flags & WEAK and _is_weak(other) else result


def tensor(data: Operand, dtype: Any = None, *, requires_grad: bool = False, device: str | None = None) -> Tensor:
    """A tensor that holds a copy of `data`. With `requires_grad`, a new leaf for `backward`."""
    result = asarray(data, dtype)
    if device is None and result is not data and not result._flags and not modes.trace:
        result._flags = PLACED  # the common case: it is new, and lies where it should
    elif not result._flags & SYMBOLIC or device is not None:
        result = result.to(device or (None if modes.trace else str(result.device)))
    if not requires_grad:
        return result
    if result.dtype.kind != "f":
        raise located(TypeError, f"only floats carry a gradient, not {result.dtype}; pass dtype='float32'")
    if modes.trace:
        return Tensor(value_of(result), SYMBOLIC | GRAD)  # symbolic, so that the trace knows the leaf as its own
    return Tensor(result._value, result._flags & (SYMBOLIC | PLACED) | GRAD)


@public
def asarray(x: Operand, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """`x` as a tensor: a Variable's current value, a copy of host data, or the tensor itself."""
    if device is not None:
        return asarray(x, dtype).to(device)
    if type(x) is Tensor and dtype is None and not x._flags & (WEAK if modes.recording else WEAK | GRAD):
        return x
    if isinstance(x, Tensor):
        x = x._read()
        dropped = WEAK if modes.recording else WEAK | GRAD | SPENT
        if x._flags & dropped:
            x = Tensor(x._value, x._flags & ~dropped, x._origin, x._position)
        if dtype is None or x.dtype == dtype:
            return x
        return apply(OPS["astype"], x, dtype=dtypes.supported(dtype))
    if type(x) in (list, tuple) and _holds_tensors(x):
        return asarray(FUNCTIONS["stack"](x), dtype)
    if type(x) not in _HOST_DATA and dlpack_device(x) not in (None, "cpu"):
        return asarray(FUNCTIONS["from_dlpack"](x), dtype)
    data = dtypes.to_array(x, dtype)
    return Tensor(moved(data, modes.device) if accelerators and not modes.trace else data)


def apply(op: Op, *operands: Operand, **attrs: Any) -> Any:
    """Run `op`, or add it to the graph if an operand is symbolic, and put it on the tape if it needs to be there."""
    flags, values = 0, []
    inputs: Any = operands
    for x in operands:
        if type(x) is not Tensor:
            if op.signature and type(x) in NUMBERS:
                values.append(x)
                continue
            x = x._read() if isinstance(x, Tensor) else asarray(x)
            inputs = [*inputs] if inputs is operands else inputs
            inputs[len(values)] = x
        flags |= x._flags
        values.append(x._value)

    if flags & SYMBOLIC:
        outputs = add_node(op, inputs, attrs).outputs
        result: Any = outputs[0] if len(outputs) == 1 else outputs
    else:
        kernel = _kernels[op.name]
        if accelerators:
            kernel, values = _on_one_device(op.name, inputs, values)
        try:
            result = modes.quiet.run(kernel, *values, **attrs) if attrs else modes.quiet.run(kernel, *values)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            add_node(op, inputs, attrs, stand_in)  # the shape rule gives the better message, if it has one
            raise located(type(error), str(error) if type(error) is IndexError else f"{op.name}: {error}") from None

    if type(result) is list:
        return record(op, inputs, attrs, result)
    # The rest is `record`, with its common cases written out.
    if not flags & _TRACKED or not (modes.recording or live_placeholders):
        return Tensor(result, flags & _KEPT)
    if flags & _LIVE == GRAD and op.rules and modes.recording and result.dtype.kind == "f":
        return Tensor(result, flags & ~WEAK, Record(op, inputs, attrs, (result,)))
    return record(op, inputs, attrs, (result,))[0]


def _on_one_device(name: str, inputs: Sequence[Any], values: list[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The kernel of the device where the operands meet, and their data there."""
    device = meeting_place(name, inputs)
    kernel = _kernels[name] if device == "cpu" else eager_backend(device).kernels[name]
    return kernel, [x if type(x) in NUMBERS else moved(x, device) for x in values]


def record(
    op: Op, inputs: Sequence[Any], attrs: dict[str, Any], results: Sequence[Any], carries: Sequence[bool] | None = None
) -> list[Tensor]:
    """The results of `op` as tensors. `carries` says which can carry a gradient; by default the floats."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    flags = 0
    for x in tensors:
        flags |= x._flags
    if carries is None:
        carries = [result.dtype.kind == "f" for result in results]
    taped = flags & GRAD and modes.recording and (op.rules or op.joint_rule) and any(carries)
    entry: Any = None
    gradient = GRAD if taped else 0
    if taped and flags & (SPENT | STATEFUL) == SPENT and all(x._flags & SPENT for x in tensors if x._flags & GRAD):
        # No gradient can come of it, so `total += step(x)` need not grow a tape.
        entry = max((x._origin for x in tensors if x._flags & SPENT), key=lambda origin: origin.serial)  # type: ignore[union-attr]
        gradient |= SPENT
    elif taped:
        entry = Record(op, inputs, attrs, results)
    elif flags & STATEFUL and not flags & SYMBOLIC:
        entry = history(op, inputs, tensors, attrs, results)
    return [
        Tensor(result, flags & (STATEFUL | PLACED) | gradient * carry | SYMBOLIC * (type(result) is Value), entry, i)
        for i, (result, carry) in enumerate(zip(results, carries))
    ]


def value_of(x: Tensor) -> Value:
    """`x` as a value of a static graph."""
    return lift(x._read())


def _weak(x: Tensor) -> Tensor:
    return Tensor(x._value, x._flags | WEAK)


def _is_weak(x: Any) -> bool:
    return type(x) in NUMBERS or (type(x) is Tensor and bool(x._flags & WEAK))


def _holds_tensors(items: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) or (type(x) in (list, tuple) and _holds_tensors(x)) for x in items)


def conform(value: Operand, like: Tensor, use: str) -> Tensor:
    """`value` in the dtype and on the device of `like`, whose shape it must have unless it is a scalar."""
    new = asarray(value, like.dtype if type(value) is int and like.dtype.kind in "iu" else None)
    if new.dtype != like.dtype and not np.can_cast(new.dtype, like.dtype, "same_kind"):
        raise located(TypeError, f"{use}: {new.dtype} values do not fit dtype {like.dtype}; convert with gd.astype")
    if new.shape not in (like.shape, ()):
        raise located(ValueError, f"{use}: got shape {new.shape} for shape {like.shape}; reshape the value")
    if accelerators and not modes.trace and not new._flags & SYMBOLIC:
        new = new.to(like.device)
    return FUNCTIONS["broadcast_to"](asarray(new, like.dtype), like.shape)


def unreadable(use: str) -> TraceError:
    return located(
        TraceError,
        f"{use} needs the data of a traced value, which exists only when the graph runs; select with gd.where, "
        "return the value from the compiled function, or list the argument in static=",
    )


def _new_tensor(data: np.ndarray, flags: int, device: str = "cpu") -> Tensor:
    return Tensor(moved(data, device), flags)


def get_grad(x: Tensor) -> Any:
    """The pending gradient of a leaf: None, a tensor, or `Pieces` that are not yet summed."""
    return modes.trace.get_grad(x) if modes.trace else x._grad


def set_grad(x: Tensor, gradient: Any) -> None:
    if modes.trace:
        modes.trace.set_grad(x, gradient)
        return
    changed = (gradient is None) != (x._grad is None)
    x._grad = gradient
    if changed:
        clock.tick()
