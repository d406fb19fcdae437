"""Tensor, Variable, and `apply`: the one function through which every op runs, eager or traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from . import dtypes
from .backend import EAGER_BACKEND, check_device, get_backend
from .errors import GradientError, TraceError, located
from .node import OPS, VARIABLE, Node, Op, Shape, Type, Value, broadcast, cast, constant, leaf, make_node, serials
from .operators import FUNCTIONS, Operators, public
from .state import clock, modes

Operand = Any
"""A tensor, an array, a nested list or a Python number."""

# A tensor's flags.
GRAD = 1  # it carries a gradient
STATEFUL = 2  # it was computed from a Variable
SYMBOLIC = 4  # it is a Value of a graph, with no data yet
WEAK = 8  # it stands for a Python float, and so takes on the dtype of a float operand

_NUMBERS = (float, int, bool)
_HISTORY_LIMIT = 32
_kernels: dict[str, Callable[..., Any]] = {}
live_placeholders: set[int] = set()


class Record:
    """An entry of the tape: how some tensors were computed. It holds their values, so that no cycle forms."""

    __slots__ = ("attrs", "depth", "inputs", "lifted", "op", "results", "serial")

    def __init__(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any], results: Sequence[Any]) -> None:
        self.op, self.inputs, self.attrs, self.results = op, inputs, attrs, results
        self.serial = next(serials)
        self.depth = 0
        self.lifted: list[Value] | None = None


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
        return "cpu"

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

    def backward(self, gradient: Operand | None = None) -> None:
        """Add the gradient of this scalar (or of its product with `gradient`) to `.grad` of every leaf."""
        FUNCTIONS["backward"](self, gradient)

    def detach(self) -> Tensor:
        """The same value, with no gradient and no history."""
        x = read(self)
        return Tensor(x._value, x._flags & (SYMBOLIC | WEAK))

    def to(self, device: str) -> Self:
        check_device(device)
        return self

    def numpy(self) -> np.ndarray:
        """A copy of the data."""
        return np.array(self._data(".numpy()"), order="C")

    def item(self) -> Any:
        return self._data(".item()").item()

    def tolist(self) -> Any:
        return self._data(".tolist()").tolist()

    def _data(self, use: str) -> np.ndarray:
        if self._flags & SYMBOLIC:
            raise _unreadable(use)
        return self._value

    def __bool__(self) -> bool:
        return bool(self._data("a Python branch (if, while, and, or)"))

    def __int__(self) -> int:
        return int(self._data("int()"))

    def __index__(self) -> int:
        return self._data("use as a Python integer").__index__()

    def __float__(self) -> float:
        data = self._data("float() or a function of `math`")
        if self._flags & GRAD and modes.differentiating and modes.recording:
            raise located(GradientError, "float() or `math` would drop a gradient; use gd functions, or .item()")
        return float(data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        data = self._data("conversion to a NumPy array")
        # A record with no inputs only refuses gradients, so there is none to drop.
        if self._flags & GRAD and modes.recording and getattr(self._origin, "inputs", True):
            raise located(GradientError, "NumPy would drop this tensor's gradient; use gd functions, or .numpy()")
        return np.array(data, dtype)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        if self._flags & SYMBOLIC or (modes.trace and isinstance(self, Variable)):
            return f"{type(self).__name__}(traced {Type(self.shape, self.dtype)})"
        prefix = type(self).__name__ + "("
        text = np.array2string(self.numpy(), separator=", ", prefix=prefix)
        return f"{prefix}{text}, dtype={self.dtype}{', requires_grad=True' * self.requires_grad})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_tensor, (self.numpy(), self._flags & GRAD)

    def _arithmetic(self, name: str, *operands: Operand) -> Tensor:
        result = apply(OPS[name], *operands)
        if self._flags & WEAK and result.dtype.kind == "f" and all(map(_is_weak, operands)):
            result._flags |= WEAK
        return result


class Variable(Tensor):
    """The only mutable thing: a parameter, or with `trainable=False` plain state.

    With `sparse=True`, optimisers update only the rows whose gradient is not zero.
    """

    __slots__ = ("_shared", "sparse")

    def __init__(self, value: Operand, trainable: bool = True, *, dtype: Any = None, sparse: bool = False) -> None:
        data = dtypes.to_array(value._data("a new Variable") if isinstance(value, Tensor) else value, dtype)
        if trainable and data.dtype.kind != "f":
            raise located(TypeError, f"a trainable Variable holds floats, not {data.dtype}; pass trainable=False")
        super().__init__(data, STATEFUL | (GRAD if trainable else 0))
        self._shared = True  # whether anything else may hold the buffer, so that it cannot be written in place
        self.sparse = sparse
        if modes.trace:
            modes.trace.note_unrepeatable("it creates a Variable")

    @property
    def trainable(self) -> bool:
        return self.requires_grad

    def assign(self, value: Operand) -> Self:
        """Replace the value, keeping shape and dtype. Tensors computed from the old value keep theirs."""
        new = conform(value, self, "assign")
        if modes.trace:
            modes.trace.assign(self, value_of(new))
        elif new._flags & SYMBOLIC:
            raise located(TraceError, "assign needs data; to update from a placeholder use Graph(updates={w: value})")
        else:
            self.store(new._value)
        return self

    def store(self, array: np.ndarray) -> None:
        """For backends: take on an array of the right type that nobody will write to."""
        with clock.lock:
            if self._shared or array.size > 1:
                self._value, self._shared = array, True
                clock.epoch += 1
            else:
                self._value[...] = array  # a new rate at every step must not make compiled calls bind again

    def buffer(self, writable: bool) -> np.ndarray:
        """For backends, which hold `clock.lock`: the C-ordered storage, valid until the epoch moves."""
        old = self._value
        if self._shared and (writable or old.size == 1 or not old.flags.c_contiguous):
            self._value, self._shared = aligned_empty(old.shape, old.dtype), False
            self._value[...] = old
            clock.epoch += 1
        return self._value

    def _data(self, use: str) -> np.ndarray:
        if modes.trace:
            raise _unreadable(use)
        with clock.lock:
            return np.array(self._value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.numpy(), self.trainable), (None, {"sparse": self.sparse})

    def __iadd__(self, other: Operand) -> Self:
        return self.assign(self + other)

    def __isub__(self, other: Operand) -> Self:
        return self.assign(self - other)

    def __imul__(self, other: Operand) -> Self:
        return self.assign(self * other)

    def __itruediv__(self, other: Operand) -> Self:
        return self.assign(self / other)

    def __ifloordiv__(self, other: Operand) -> Self:
        return self.assign(self // other)

    def __imod__(self, other: Operand) -> Self:
        return self.assign(self % other)

    def __ipow__(self, other: Operand) -> Self:
        return self.assign(self**other)

    def __imatmul__(self, other: Operand) -> Self:  # type: ignore[misc]
        return self.assign(self @ other)

    def __iand__(self, other: Operand) -> Self:
        return self.assign(self & other)

    def __ior__(self, other: Operand) -> Self:
        return self.assign(self | other)

    def __ixor__(self, other: Operand) -> Self:
        return self.assign(self ^ other)


def tensor(data: Operand, dtype: Any = None, *, requires_grad: bool = False, device: str | None = None) -> Tensor:
    """A tensor that holds a copy of `data`. With `requires_grad`, a new leaf for `backward`."""
    check_device(device)
    result = asarray(data, dtype)
    if not requires_grad:
        return result
    if result.dtype.kind != "f":
        raise located(TypeError, f"only floats carry a gradient, not {result.dtype}; pass dtype='float32'")
    if modes.trace:
        return Tensor(value_of(result), SYMBOLIC | GRAD)  # symbolic, so that the trace knows the leaf as its own
    return Tensor(result._value, result._flags & SYMBOLIC | GRAD)


@public
def asarray(x: Operand, dtype: Any = None) -> Tensor:
    """`x` as a tensor: a Variable's current value, a copy of host data, or the tensor itself."""
    if isinstance(x, Tensor):
        x = read(x)
        dropped = WEAK if modes.recording else WEAK | GRAD
        if x._flags & dropped:
            x = Tensor(x._value, x._flags & ~dropped, x._origin, x._position)
        if dtype is None or x.dtype == dtype:
            return x
        return apply(OPS["astype"], x, dtype=dtypes.supported(dtype))
    if type(x) in (list, tuple) and _holds_tensors(x):
        return asarray(FUNCTIONS["stack"](x), dtype)
    return Tensor(dtypes.to_array(x, dtype))


def read(x: Tensor) -> Tensor:
    """A Variable's current value, as a tensor that later updates leave alone. Any other tensor as it is."""
    if not isinstance(x, Variable):
        return x
    if modes.trace:
        return modes.trace.read(x)
    with clock.lock:
        if not x._shared:
            x._shared = True
            clock.epoch += 1
        return Tensor(x._value, x._flags, x)


def apply(op: Op, *operands: Operand, **attrs: Any) -> Any:
    """Run `op`, or add it to the graph if an operand is symbolic, and put it on the tape if it needs to be there."""
    flags, inputs, values = 0, [], []
    for x in operands:
        if type(x) is not Tensor:
            if op.signature and type(x) in _NUMBERS:
                inputs.append(x)
                values.append(x)
                continue
            x = read(x) if isinstance(x, Variable) else asarray(x)
        flags |= x._flags
        inputs.append(x)
        values.append(x._value)

    if flags & SYMBOLIC:
        outputs = _add_node(op, inputs, attrs, value_of).outputs
        result: Any = outputs[0] if len(outputs) == 1 else outputs
    else:
        if not _kernels:
            _kernels.update(get_backend(EAGER_BACKEND).kernels)
        try:
            result = modes.quiet.run(_kernels[op.name], *values, **attrs)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            _add_node(op, inputs, attrs, _stand_in)  # the shape rule gives the better message, if it has one
            raise located(type(error), str(error) if type(error) is IndexError else f"{op.name}: {error}") from None

    if type(result) is list:
        return record(op, inputs, attrs, result)
    if flags & GRAD and op.rules and modes.recording and result.dtype.kind == "f":
        return Tensor(result, flags & ~WEAK, Record(op, inputs, attrs, (result,)))
    if flags & (GRAD | STATEFUL):
        return record(op, inputs, attrs, (result,))[0]
    return Tensor(result, flags & SYMBOLIC)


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
    entry = None
    if taped:
        entry = Record(op, inputs, attrs, results)
    elif flags & STATEFUL and not flags & SYMBOLIC:
        entry = _history(op, inputs, tensors, attrs, results)
    return [
        Tensor(result, flags & STATEFUL | GRAD * bool(taped and carry) | SYMBOLIC * (type(result) is Value), entry, i)
        for i, (result, carry) in enumerate(zip(results, carries))
    ]


def _history(op: Op, inputs: Sequence[Any], tensors: list[Tensor], attrs: dict, results: Sequence) -> Record | None:
    """A record that serves no gradient, kept so that `0.9 * momentum` can still become part of a `Graph`.

    It holds its operands in memory, so it is kept only when that use is likely, and never in a long chain.
    """
    if not live_placeholders and any(x._flags != STATEFUL for x in tensors):
        return None
    entry = Record(op, inputs, attrs, results)
    entry.depth = 1 + max(x._origin.depth if type(x._origin) is Record else 0 for x in tensors)
    return entry if entry.depth <= _HISTORY_LIMIT else None


def value_of(x: Tensor) -> Value:
    """`x` as a value of a static graph.

    Outside a trace, an eager expression of Variables is replayed, so that the graph reads them at every call.
    """
    x = read(x)
    if x._flags & SYMBOLIC or modes.trace or not x._flags & STATEFUL:
        return _lifted(x)
    stack, pending = [x], set()
    while stack:
        entry = stack.pop()._origin
        if type(entry) is Record and entry.lifted is None and entry not in pending and entry.op.infer:
            pending.add(entry)
            stack.extend(y for y in entry.inputs if isinstance(y, Tensor) and y._flags & STATEFUL)
    for entry in sorted(pending, key=lambda entry: entry.serial):
        entry.lifted = _add_node(entry.op, entry.inputs, entry.attrs, _lifted).outputs
    return _lifted(x)


def _lifted(x: Tensor) -> Value:
    if x._flags & SYMBOLIC:
        return x._value
    if modes.trace or not x._flags & STATEFUL:
        return constant(x._value)
    if isinstance(x._origin, Variable):
        return leaf(VARIABLE, x.shape, x.dtype, variable=x._origin)
    if x._origin is None or x._origin.lifted is None:
        raise located(
            TraceError,
            "this tensor was computed from a Variable and no longer knows how, so a Graph would freeze it; "
            "create the placeholders before it, use gd.compile, or call .detach() if a fixed value is meant",
        )
    return x._origin.lifted[x._position]


def _stand_in(x: Tensor) -> Value:
    return leaf(VARIABLE, x.shape, x.dtype)


def _add_node(op: Op, inputs: Sequence[Any], attrs: dict[str, Any], convert: Callable[[Tensor], Value]) -> Node:
    """The node for `op`, with the casts and broadcasts that NumPy leaves implicit."""
    values = [convert(x) if isinstance(x, Tensor) else x for x in inputs]
    try:
        if op.signature:
            kinds = [_promotion_kind(x) for x in inputs]
            shape = _broadcast_shape([x.shape for x in inputs if isinstance(x, Tensor)])
            values = [
                broadcast(cast(value, dtype) if type(value) is Value else constant(value, dtype), shape)
                for value, dtype in zip(values, op.signature(*kinds, **attrs))
            ]
        node = make_node(op.name, *values, **attrs)
    except (ValueError, TypeError, OverflowError) as error:
        raise located(type(error), f"{op.name}: {error}") from None
    if modes.trace and convert is not _stand_in:
        modes.trace.note(node)
    return node


def _broadcast_shape(shapes: list[Shape]) -> Shape:
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"shapes {' and '.join(map(str, shapes))} do not broadcast; counted from the last axis, sizes must be "
            "equal or 1, so reshape an operand or add an axis with x[:, None]"
        ) from None


def _promotion_kind(x: Any) -> Any:
    if isinstance(x, Tensor):
        return float if x._flags & WEAK else x.dtype
    return dtypes.bool_ if type(x) is bool else type(x)


def _is_weak(x: Any) -> bool:
    return type(x) in _NUMBERS or (type(x) is Tensor and bool(x._flags & WEAK))


def _holds_tensors(items: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) or (type(x) in (list, tuple) and _holds_tensors(x)) for x in items)


def conform(value: Operand, like: Tensor, use: str) -> Tensor:
    """`value` in the dtype of `like`, whose shape it must have unless it is a scalar."""
    new = asarray(value, like.dtype if type(value) is int and like.dtype.kind in "iu" else None)
    if new.dtype != like.dtype and not np.can_cast(new.dtype, like.dtype, "same_kind"):
        raise located(TypeError, f"{use}: {new.dtype} values do not fit dtype {like.dtype}; convert with gd.astype")
    if new.shape not in (like.shape, ()):
        raise located(ValueError, f"{use}: got shape {new.shape} for shape {like.shape}; reshape the value")
    return FUNCTIONS["broadcast_to"](asarray(new, like.dtype), like.shape)


def _unreadable(use: str) -> TraceError:
    return located(
        TraceError,
        f"{use} needs the data of a traced value, which exists only when the graph runs; select with gd.where, "
        "return the value from the compiled function, or list a float argument in static=",
    )


def _new_tensor(data: np.ndarray, flags: int) -> Tensor:
    return Tensor(data, flags)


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


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
