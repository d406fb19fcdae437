"""The arguments of a compiled call, split into arrays that are read at run time and a key for everything else."""

from __future__ import annotations

import dataclasses
import operator
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..base import dtypes, tree
from ..base.errors import GradientError, TraceError, located
from ..core import (
    Deferred,
    Number,
    Tensor,
    Variable,
    asarray,
    is_placed,
    is_symbolic,
    modes,
    parameter,
    traced_float,
)
from ..devices.arrays import device_of, dlpack_device
from ..devices.discovery import accelerators
from ..node import Type
from ..ops.sparse import SparseMatrix, is_sparse
from ..state import Watched

_ARRAY, _FLOAT, _ALIAS, _SPARSE, _NESTED, _PLAIN = "array", "float", "alias", "sparse", "nested", "plain"
_SCALAR = "scalar"
_NO_GRADIENT, _CARRIES_GRADIENT, _HAS_PENDING_GRADIENT = range(3)


Key = tuple[Any, ...]
"""One tuple of the names of the keyword arguments and the modes, and then a description of each argument."""


class SymbolicArgument(TraceError):
    """An argument comes from a placeholder, so the function belongs in that graph."""


class _Carried:
    """Takes an argument to the trace inside a key, whose other parts say when it counts as the same."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return True


def _fingerprint(x: Any) -> tuple[Any, ...]:
    """Equal for arguments that no function can tell apart. A user's own __eq__ promises less than that."""
    kind = type(x)
    if isinstance(x, float | complex | np.generic | slice):
        return kind, repr(x)  # repr tells 0.0 from -0.0, and makes NaN equal itself
    if kind is frozenset:
        return kind, frozenset(map(_fingerprint, x))
    if kind is tuple:
        return tuple(map(_fingerprint, x))
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        names = dict.fromkeys([*(field.name for field in dataclasses.fields(kind)), *getattr(x, "__dict__", ())])
        return kind, *((name, _fingerprint(getattr(x, name, None))) for name in names)
    by_value = isinstance(x, np.dtype) or kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return kind, x if by_value and isinstance(x, Hashable) else id(x)


class Arguments:
    """Collects the run-time inputs of one call."""

    __slots__ = ("arrays", "on_cpu", "tracked")

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.tracked: dict[Tensor, int] = {}  # the positions in `arrays` of tensors that carry a gradient
        self.on_cpu = False  # whether a tensor is placed there

    def describe(self, x: Any, static: bool = False) -> tuple[Any, ...]:
        """The part of the cache key for `x`, whose arrays are put aside."""
        kind = type(x)
        if kind is np.ndarray:
            if static:
                return _PLAIN, (x.shape, x.dtype, x.tobytes()), _Carried(x.copy())
            if x.dtype not in dtypes.SUPPORTED or not x.flags.carray:
                x = dtypes.to_array(x, copy=None if x.flags.aligned else True)
            self.arrays.append(x)
            return _ARRAY, x.shape, x.dtype, _NO_GRADIENT
        if kind is Tensor and not static:
            return self._describe_tensor(x)
        if kind is float and not static:
            self.arrays.append(np.array(x))
            return (_FLOAT,)
        if kind is int or kind is bool or kind is str or x is None:
            return _PLAIN, kind, x
        if kind is Deferred:
            return self.describe(x._read(), static)
        if kind is Variable:
            return _PLAIN, id(x), _Carried(x)
        if static and isinstance(x, Tensor | float | np.generic):
            return _PLAIN, _fingerprint(x), _Carried(x)
        if isinstance(x, np.number | np.bool_):
            self.arrays.append(dtypes.to_array(x))
            return _SCALAR, kind
        if is_sparse(x):
            x = x if kind is SparseMatrix else SparseMatrix.from_scipy(x)
            return _SPARSE, x.shape, *map(self.describe, (x.values, x.rows, x.columns))
        if hasattr(kind, "__array__") and not isinstance(x, Variable | str | bytes):
            return self.describe(dtypes.to_array(x, copy=None) if dlpack_device(x) in (None, "cpu") else asarray(x))
        leaves, structure = tree.flatten(x)
        if structure is not tree.LEAF:
            return _NESTED, structure, *[self.describe(item, static) for item in leaves]
        return _PLAIN, _fingerprint(x), _Carried(x)

    def _describe_tensor(self, x: Tensor) -> tuple[Any, ...]:
        if is_symbolic(x):
            raise located(SymbolicArgument, "this call needs arrays or tensors with data, not placeholders")
        gradient = _NO_GRADIENT
        if x.requires_grad:
            if x in self.tracked:
                return _ALIAS, self.tracked[x]
            self.tracked[x] = len(self.arrays)
            gradient = _CARRIES_GRADIENT if x._grad is None else _HAS_PENDING_GRADIENT
        if accelerators and (device := device_of(x._value)) != "cpu":
            self.arrays.append(x._value)
            return _ARRAY, x.shape, x.dtype, gradient, device
        self.on_cpu |= is_placed(x)
        array = np.asarray(x._value, order="C")
        self.arrays.append(array)
        return _ARRAY, array.shape, array.dtype, gradient

    def one_step(self, part: tuple[Any, ...]) -> tuple[Any, ...]:
        """The description of one item of the leading axis, from that of the whole. Items carry no gradient."""
        if part[0] is _ALIAS or (part[0] is _ARRAY and part[3] and modes.recording):
            raise located(GradientError, "step.scan passes no gradient to its arguments; detach them, or use gd.scan")
        if part[0] is _ARRAY:
            return _ARRAY, part[1][1:], part[2], _NO_GRADIENT, *part[4:]
        if part[0] is _SPARSE and len(part[2][1]) != 2:
            raise located(ValueError, "scan: stack sparse batches with gd.SparseMatrix.stack(batches)")
        return (*part[:2], *map(self.one_step, part[2:])) if part[0] in (_SPARSE, _NESTED) else part


class StandIns(NamedTuple):
    """What a traced function is called with."""

    parameters: list[Tensor]  # one for each array of the call
    plain: list[Any]  # the arguments that are passed as they are
    devices: set[str]  # those of the tensors that are not on the CPU

    def build(self, part: tuple[Any, ...]) -> Any:
        """The argument that `Arguments.describe` described."""
        kind, *details = part
        if kind is _ARRAY:
            self.devices.update(details[3:])
            self.parameters.append(parameter(Type(*details[:2]), details[2] != _NO_GRADIENT))
            # Only its presence counts: it makes the trace take the pending gradient as an input.
            if details[2] == _HAS_PENDING_GRADIENT:
                self.parameters[-1]._grad = self.parameters[-1].detach()
        elif kind is _FLOAT:
            self.parameters.append(traced_float(parameter(Type((), dtypes.float64))))
        elif kind is _SCALAR:
            self.parameters.append(Number(parameter(Type((), dtypes.supported(details[0]))), details[0]))
        elif kind is _ALIAS:
            return self.parameters[details[0]]
        elif kind is _SPARSE:
            values, rows, columns = map(self.build, details[1:])
            return SparseMatrix(values, rows, columns, details[0])
        elif kind is _NESTED:
            return tree.unflatten(details[0], [self.build(item) for item in details[1:]])
        else:
            self.plain.append(details[1].value if isinstance(details[1], _Carried) else details[1])
            return self.plain[-1]
        return self.parameters[-1]


def as_traced(x: Any, item: Any) -> Any:
    """A leaf of an argument as the function would see it in a trace, but with its data. `item` indexes an array."""
    if isinstance(x, SparseMatrix):
        values, rows, columns = (as_traced(part, item) for part in (x.values, x.rows, x.columns))
        return SparseMatrix(values, rows, columns, x.shape)
    if is_sparse(x) or not hasattr(type(x), "__array__") or isinstance(x, Variable | str):
        return x
    if isinstance(x, np.generic):
        return Number(asarray(x), type(x))
    if item is ... or not np.ndim(x):
        return x if isinstance(x, Tensor) else asarray(x)
    return asarray(x[item] if type(x) is np.ndarray else asarray(x)[item])


def as_returned(result: Any, arguments: list[Any]) -> Any:
    """`result` as a program would give it: with tensors for arrays, Variables and what comes of a float argument."""
    had_floats = float in map(type, tree.flatten(arguments)[0])
    kinds = (Variable, Number, np.ndarray, np.generic, *([float] if had_floats else []))
    return tree.map_leaves(lambda x: asarray(x) if isinstance(x, kinds) else x, result)


@contextmanager
def unchanged_containers(arguments: list[Any]) -> Iterator[None]:
    """The function is given copies of lists and dicts, so its caller would never see a change to one."""
    before, structure = tree.flatten(arguments)
    yield
    after, new_structure = tree.flatten(arguments)
    if new_structure != structure or not all(map(operator.is_, before, after)):
        raise located(
            TraceError,
            "a compiled function cannot change a list or dict that is passed to it; return the new values, "
            "or work on a copy, as in batch = dict(batch)",
        )


def _plain_inside(before: tuple[Any, ...], after: tuple[Any, ...]) -> bool:
    return before[0] is after[0] is _NESTED and any(plain for _, plain in differences(before[2:], after[2:]))


def differences(old: tuple[Any, ...], new: tuple[Any, ...]) -> Iterator[tuple[int, bool]]:
    """The positions at which two lists of descriptions differ, each with whether a plain value is the cause."""
    for position, (before, after) in enumerate(zip(old, new)):
        # One method serves many modules, as in a stack of blocks. Each has its own program, as it should.
        if before != after and not isinstance(getattr(after[-1], "value", None), Watched):
            yield position, _PLAIN in (before[0], after[0]) or _plain_inside(before, after)
