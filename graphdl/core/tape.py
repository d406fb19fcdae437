"""The tape: a record of each op that a gradient may have to pass through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..node import Op, Value, serials

NUMBERS = (float, int, bool)
"""The operands that stay Python numbers, in records too."""

ALIAS = "alias"
"""The name of ops that exist only for their gradient rule: the result has the value of the last input."""

REFUSAL = Op("refusal")


class Record:
    """How some tensors were computed. It holds their values and not the tensors, so that no cycle forms."""

    __slots__ = (
        "attrs",
        "depth",
        "flags",
        "inputs",
        "is_converted",
        "is_walked",
        "lifted",
        "op",
        "pullback",
        "results",
        "serial",
    )

    depth: int  # set where it serves no gradient: the length of the chain of such records that it ends

    def __init__(
        self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any], results: Sequence[Any], flags: int = 0
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.results = results
        self.flags = flags  # those of all the inputs together
        self.is_walked = False  # whether a backward pass has been through it
        self.is_converted = False  # whether its result has since been used as a plain number
        self.pullback: Any = None  # if given, it does the work of the rules on bare arrays
        self.serial = next(serials)
        self.lifted: list[Value] | None = None  # the results as values of a graph, once one has needed them


def refusal(reason: str) -> Record:
    """The origin of new results that depend on something trainable, but through which no gradient can pass."""
    return Record(REFUSAL, (), {"reason": reason}, ())
