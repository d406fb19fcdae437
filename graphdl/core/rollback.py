"""Eager changes to several things at once, which an error or Ctrl-C takes back together."""

import operator
from collections import deque
from collections.abc import Iterable
from itertools import starmap
from typing import Any, Self

from ..base.interrupts import uninterrupted
from ..devices.discovery import accelerators
from ..state import Watched, clock, namespace_of
from .context import modes
from .pieces import Pieces
from .tensor import Tensor
from .variable import Variable, Write


def at_once(writes: list[Write]) -> None:
    """Make all these changes, during a turn. No Python runs between them, so Ctrl-C cannot come between."""
    ticks = not modes.trace
    try:
        if accelerators:
            with uninterrupted():  # their arrays may well run Python
                deque(starmap(operator.call, writes), 0)
        else:
            deque(starmap(operator.call, writes), 0)
    finally:
        clock.epoch += ticks


class AllOrNothing:
    """A block that, if it raises, puts back these Variables, the `.grad` of these tensors and these attributes.

    Holding Ctrl-C off would cost more than a small step does, so only the way back is shielded from it. A trace
    changes nothing real, and needs no way back.
    """

    # A class, since a generator that Ctrl-C left suspended would roll back whenever it was collected.

    def __init__(
        self, variables: Iterable[Variable] = (), gradients: Iterable[Tensor] = (), attributes: Iterable[Watched] = ()
    ) -> None:
        if modes.trace:
            gradients = attributes = ()
        self._values: list[tuple[Variable, Any, bool]] = []
        self._gradients = [(x, x._grad.copy() if type(x._grad) is Pieces else x._grad) for x in gradients]
        self._attributes = [(namespace_of(x), namespace_of(x).copy()) for x in attributes]
        self.include(variables)

    def include(self, variables: Iterable[Variable]) -> None:
        """Also put these back. Call it before they change."""
        if not modes.trace:
            self._values += [(w, _kept(w), w.trainable) for w in variables]

    def settling(self) -> list[Write]:
        """The writes after which nothing is put back any more."""
        return [(kept.clear,) for kept in (self._values, self._gradients, self._attributes)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None or modes.trace:
            return
        with uninterrupted(), clock.lock:
            for w, value, trainable in self._values:
                w.requires_grad_(trainable).store(value)
            for x, gradient in self._gradients:
                x._grad = gradient
            for now, before in self._attributes:
                for name in now.keys() - before.keys():
                    del now[name]
                now.update(before)
            clock.tick()


def _kept(w: Variable) -> Any:
    # Sharing the buffer of a rate or counter would make compiled calls bind their state again.
    return w._value.copy() if w._value.size == 1 else w.snapshot()
