"""The dtype in which operands meet, for functions that are made of several ops."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base import dtypes
from ..core import ALIAS, Operand, Tensor, asarray, frozen, is_number, record
from ..node import Op
from .elementwise import chain

Formula = Callable[..., Tensor]

_WEAK = {"b": False, "i": 0, "f": 0.0}


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The dtype that these tensors, dtypes and Python numbers promote to."""

    def kind(x: Any) -> Any:
        if isinstance(x, Tensor):
            return _WEAK[x.dtype.kind] if is_number(x) else x.dtype
        if is_number(x):
            return type(x)()
        return dtypes.supported(x) if isinstance(x, np.dtype | type | str) else asarray(x).dtype

    return dtypes.supported(np.result_type(*map(kind, arrays_and_dtypes)))


def as_floats(*operands: Operand) -> list[Tensor]:
    """The operands in the float dtype that a function such as `exp` or `atan2` computes in."""
    dtype = result_type(*operands)
    if dtype.kind != "f":
        dtype = dtypes.float32 if dtype.itemsize == 1 else dtypes.float64
    return [asarray(x, dtype) for x in operands]


def with_slopes(*slopes: Callable[..., Operand]) -> Callable[[Formula], Formula]:
    """Decorate an element-wise formula on floats, whose derivatives are `slope(out, *operands)`.

    A formula that keeps its accuracy by cases and by signs would have the wrong slope where the cases meet.
    """

    def rule_for(slope: Callable[..., Operand]) -> Callable[..., Tensor]:
        return lambda g, out, *inputs: chain(g, slope(out, *inputs[:-1]))  # the last input is the formula's result

    op = Op(ALIAS, rules=[*map(rule_for, slopes), None])

    def decorate(formula: Formula) -> Formula:
        @functools.wraps(formula)
        def function(*operands: Operand) -> Tensor:
            inputs = as_floats(*operands)
            out = formula(*map(frozen, inputs))
            return record(op, [*inputs, out], {}, [out._value])[0] if any(x.requires_grad for x in inputs) else out

        return function

    return decorate
