"""What a tensor knows of its past: its flags, and the record of the op that made it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .node import Op, Value, serials

GRAD = 1  # it carries a gradient
STATEFUL = 2  # it was computed from a Variable
SYMBOLIC = 4  # it is a Value of a graph, with no data yet
WEAK = 8  # it stands for a Python float or bool, and so takes on the dtype of a float operand
SPENT = 16  # beside GRAD: all of its gradient would have to pass through a `refusal`
PLACED = 32  # it was put on its device, or computed from one that was, so it does not follow other operands

NUMBERS = (float, int, bool)
"""The operands that stay Python numbers, in records too."""

ALIAS = "alias"
"""The name of ops that exist only for their gradient rule: the result has the value of the last input."""

REFUSAL = Op("refusal")


class Record:
    """An entry of the tape: how some tensors were computed. It holds their values, so that no cycle forms."""

    __slots__ = ("attrs", "depth", "inputs", "lifted", "op", "results", "serial")

    depth: int  # set where it serves no gradient: the length of the chain of such records that it ends

    def __init__(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any], results: Sequence[Any]) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.results = results
        self.serial = next(serials)
        self.lifted: list[Value] | None = None


def refusal(reason: str) -> Record:
    """The origin of new results that depend on something trainable, but through which no gradient can pass."""
    return Record(REFUSAL, (), {"reason": reason}, ())
