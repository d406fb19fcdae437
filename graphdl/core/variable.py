"""Variable: the only mutable thing, and how its buffer is shared with tensors and compiled programs."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..base import dtypes
from ..base.display import is_users_membership_test
from ..base.errors import DeviceError, TraceError, located
from ..devices.alignment import aligned_copy
from ..devices.arrays import Presumed, device_of, moved
from ..devices.discovery import accelerators, check_device
from ..node import Op
from ..state import clock
from ..turns import in_turn, reading, running, writing
from .assignments import after_assignment, note_assignment
from .context import modes
from .dispatch import apply
from .flags import GRAD, PLACED, STATEFUL, SYMBOLIC
from .leaves import conform
from .lifting import value_of
from .pieces import Pieces
from .tensor import COMPUTE_OR_RETURN, Operand, Tensor, is_placed, placed, unreadable

Write = tuple[Any, ...]
"""A change that is ready to be made: a function that runs no Python and cannot fail, and then its arguments."""

_NOTHING = bytes(8)


def _in_place(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Variable]:
    return lambda self, other: self.assign(function(self, other))


class Variable(Tensor):
    """The only mutable thing: a parameter, or plain state. It can be used wherever a tensor can.

    `assign` and operators such as ``+=`` change it. A compiled function reads it afresh at every call.

    Parameters
    ----------
    value : array_like
        The first value, which is copied. Its shape and dtype stay for good.
    trainable : bool
        Whether it gets gradients, for which it must hold floats.
    dtype : dtype, optional
        By default, that of ``gd.tensor(value)``.
    sparse : bool
        Whether optimisers update only the rows whose gradient is not zero, as suits a large embedding.
    device : str, optional
        By default, that of `value` or else `gd.default_device()`. A single untrained number, such as a rate or a
        counter, is not placed unless a device is named: it moves to whichever program uses it.

    Examples
    --------
    >>> w = gd.Variable([1.0, 2.0])
    >>> before = w.detach()
    >>> w -= 0.5
    >>> w.tolist(), before.tolist()
    ([0.5, 1.5], [1.0, 2.0])
    """

    __slots__ = ("_assigned", "_shared", "_sparse", "frozen")

    def __init__(
        self,
        value: Operand,
        trainable: bool = True,
        *,
        dtype: Any = None,
        sparse: bool = False,
        device: str | None = None,
    ) -> None:
        given = value._data("a new Variable") if isinstance(value, Tensor) else value
        data = aligned_copy(dtypes.to_array(given, dtype, copy=None), None)
        if trainable and data.dtype.kind != "f":
            raise located(TypeError, f"a trainable Variable holds floats, not {data.dtype}; pass trainable=False")
        names_a_device = device is not None and type(device) is not Presumed
        is_tied = trainable or data.ndim > 0 or names_a_device
        device = _home_of(value) if device is None else device
        check_device(device)
        flags = STATEFUL | (GRAD if trainable else 0) | (PLACED if is_tied else 0)
        super().__init__(moved(data, device) if is_tied else data, flags)
        # Whether anything else may hold the buffer, so that it cannot be written in place.
        self._shared = self._value is not data
        self._sparse, self.frozen = bool(sparse), False
        self._assigned: Tensor | None = None
        if isinstance(value, Tensor):
            note_assignment(self, value)
        if modes.trace:
            modes.trace.note_unrepeatable("creates a Variable")

    @property
    def trainable(self) -> bool:
        """Whether it gets gradients at present. `requires_grad_` changes that."""
        return self.requires_grad

    @property
    def sparse(self) -> bool:
        """Whether optimisers update only the rows whose gradient is not zero. It can be set."""
        return self._sparse

    @sparse.setter
    def sparse(self, sparse: bool) -> None:
        self._sparse = bool(sparse)
        clock.tick()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Thaw this Variable or, if `requires_grad` is false, freeze it: it then gets no gradient and no update."""
        if modes.trace:
            raise located(TraceError, "freeze weights outside the compiled function; inside, use backward(inputs=...)")
        if requires_grad and self.dtype.kind != "f":
            raise located(TypeError, f"only floats carry a gradient, not {self.dtype}")
        if requires_grad != self.trainable:
            self._flags, self._grad, self.frozen = self._flags ^ GRAD, None, not requires_grad
            clock.tick()
        return self

    def assign(self, value: Operand) -> Self:
        """Replace the value, keeping shape and dtype. Tensors computed from the old value keep theirs."""
        if self in modes.stand_ins:
            raise located(ValueError, "functional_call: the module assigns a Variable that was replaced; leave it out")
        new = conform(value, self, "assign")
        if modes.trace:
            modes.trace.assign(self, value_of(new))
        else:
            self.store(_data_of(new))
        note_assignment(self, new)
        return self

    def move_to(self, device: str) -> Self:
        """Keep the value, and any pending gradient, on `device` from now on."""
        check_device(device)
        in_turn(writing(self), self._move, device)
        return self

    def _move(self, device: str) -> None:
        if device_of(self._value) != device or not self._flags & PLACED:
            self._value, self._shared = moved(self._value, device), True
            self._flags |= PLACED
            self._grad = _moved_gradient(self._grad, device)
            clock.epoch += 1

    def snapshot(self) -> np.ndarray:
        """For backends: the current data, which later updates leave alone."""
        return in_turn(reading(self), self._share)._value

    def store(self, array: np.ndarray) -> None:
        """For backends: take on an array of the right type that nobody will write to."""
        in_turn(writing(self), self._store, array)

    def _store(self, array: np.ndarray) -> None:
        if accelerators:
            array = moved(array, device_of(self._value))
        if array.size != 1:
            self._value, self._shared = _in_rows(array), True
        elif self._shared:
            self._value, self._shared = _private(array), False
        else:
            self._value[...] = array
            return  # a new rate at every step must not make compiled calls bind again
        clock.epoch += 1

    def buffer(self, writable: bool, row_length: int | None = None, device: str = "cpu") -> np.ndarray:
        """For backends, during their turn: the storage on `device`, valid until the epoch moves.

        Only if it is `writable` may they write to it. It is in C order, with rows that lie `row_length` elements apart
        if that is given.
        """
        if accelerators and (here := device_of(self._value)) != device:
            if self._flags & PLACED:
                raise located(
                    DeviceError, f"a Variable has moved to {here!r} since this was compiled; compile it again"
                )
            self._value, self._shared = moved(self._value, device), True
        old = self._value
        fits = old.strides == (row_length * old.itemsize, old.itemsize) if row_length else old.flags.c_contiguous
        if writable and device == "cpu" and old.size >= 1024:
            fits = fits and old.ctypes.data % 64 == 0  # an eager step leaves it wherever NumPy found room
        if not fits or (self._shared and (writable or old.size == 1)):
            self._value, self._shared = aligned_copy(old, row_length) if device == "cpu" else old.copy(), False
            clock.epoch += 1
        return self._value

    def own_buffer(self) -> np.ndarray:
        """During a turn: the storage, in whatever layout it has, which nothing else holds."""
        return self.buffer(True, device=device_of(self._value)) if self._shared else self._value

    def rewriting(self, writes: list[Write]) -> tuple[np.ndarray, np.ndarray]:
        """During a turn, on the CPU: the value, and where a later one of `writes` must put the next.

        Both are in C order. They are one array unless something else may hold it.
        """
        old = self._value
        if not self._shared and old.flags.c_contiguous:
            return old, old
        new = np.empty(old.shape, old.dtype)
        writes += (setattr, self, "_shared", False), (setattr, self, "_value", new)
        return np.asarray(old, order="C"), new

    def assigning(self, value: Operand) -> list[Write]:
        """What `assign` would do with a value that carries no gradient, for `at_once`."""
        new = conform(value, self, "assign")
        if modes.trace:
            return [(self.assign, new)]
        array = _in_rows(moved(_data_of(new), device_of(self._value)))
        return [(setattr, self, "_value", array), (setattr, self, "_shared", True), (setattr, self, "_assigned", None)]

    def look_up(self, gather: Op, rows: Tensor) -> Tensor:
        """`gather` of this Variable. Neither the result nor the tape holds its buffer, which so stays writable."""
        if modes.trace or modes.stand_ins or self._assigned is not None or not self._flags & PLACED:
            return apply(gather, self, rows)
        if not rows.ndim:  # NumPy would give a view
            return self.look_up(gather, rows.reshape(1)).reshape(self.shape[1:])
        return in_turn(reading(self), self._look_up, gather, rows)

    def _look_up(self, gather: Op, rows: Tensor) -> Tensor:
        table = Tensor(self._value, self._flags, self)
        found = apply(gather, table, rows)
        if device_of(table._value) == "cpu":  # the gradient rule needs only the shape, and a Graph only the origin
            table._value = np.ndarray(self.shape, self.dtype, _NOTHING, 0, (0,) * self.ndim)
        return found

    def _read(self) -> Tensor:
        if modes.stand_ins and self in modes.stand_ins:
            return modes.stand_ins[self]
        if modes.trace:
            current = modes.trace.read(self)
        elif accelerators or (running and not self._shared):
            current = in_turn(reading(self), self._share)
        else:  # nobody is writing to it, and no other thread runs between these lines
            if not self._shared:
                self._shared = True
                clock.epoch += 1
            current = Tensor(self._value, self._flags, self)
        return current if self._assigned is None else after_assignment(self._assigned, current)

    def _share(self) -> Tensor:
        if accelerators and not self._flags & PLACED and device_of(self._value) != "cpu":
            # On its device it would draw eager work there.
            return Tensor(moved(self._value, "cpu"), self._flags, self)
        if not self._shared:
            self._shared = True
            clock.epoch += 1
        return Tensor(self._value, self._flags, self)

    def _data(self, use: str, cure: str = COMPUTE_OR_RETURN) -> np.ndarray:
        if self in modes.stand_ins:
            return modes.stand_ins[self]._data(use, cure)
        if modes.trace:
            raise unreadable(self, use, cure)
        return in_turn(reading(self), lambda: np.array(moved(self._value, "cpu") if accelerators else self._value))

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(Variable, device=self.device if self._flags & PLACED else None)
        return make, (self.numpy(), self.trainable), (None, {"sparse": self.sparse, "frozen": self.frozen})

    def __hash__(self) -> int:
        """A Variable is a key by its identity, so `counter in {3, 5}` would be false whatever its value."""
        if not self._value.shape and self._value.dtype.kind in "iu" and is_users_membership_test(sys._getframe(1)):
            raise located(TypeError, "a Variable is looked up by identity and not by value; compare it with ==")
        return id(self) >> 4

    __copy__ = __deepcopy__ = None  # so that `copy` makes a new Variable, by way of __reduce__
    __iadd__, __isub__, __imul__ = _in_place(operator.add), _in_place(operator.sub), _in_place(operator.mul)
    __itruediv__, __ifloordiv__ = _in_place(operator.truediv), _in_place(operator.floordiv)
    __imod__, __ipow__, __imatmul__ = _in_place(operator.mod), _in_place(operator.pow), _in_place(operator.matmul)
    __iand__, __ior__, __ixor__ = _in_place(operator.and_), _in_place(operator.or_), _in_place(operator.xor)


def _data_of(new: Tensor) -> np.ndarray:
    if new._flags & SYMBOLIC:
        raise located(TraceError, "assign needs data; to update from a placeholder use Graph(updates={w: value})")
    return new._value


def _home_of(value: Operand) -> str:
    """Where a Variable that is made from `value` goes by default."""
    if isinstance(value, Tensor) and (is_placed(value) or device_of(value._value) != "cpu"):
        return device_of(value._value)
    return modes.device


def _moved_gradient(gradient: Tensor | Pieces | None, device: str) -> Tensor | Pieces | None:
    def move(x: Tensor) -> Tensor:
        return placed(moved(x._value, device))

    if isinstance(gradient, Pieces):
        return gradient.map(move)
    return None if gradient is None else move(gradient)


def _in_rows(array: Any) -> Any:
    """A transposed or broadcast value would round otherwise in products and sums than its saved copy does."""
    return np.asarray(array, order="C") if device_of(array) == "cpu" else array


def _private(array: Any) -> Any:
    return np.array(array) if device_of(array) == "cpu" else array.copy()
