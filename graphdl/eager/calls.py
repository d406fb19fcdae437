"""Call: a function with its settings fixed, which leaves a function of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..autodiff.walk import Tape
from ..core import Tensor, asarray, fresh_source, slot, using
from ..node import serials
from ..ops.cotangents import dense

OPEN = object()
"""Stands in the place of an argument that is still to be given."""


class Call(NamedTuple):
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]  # settings, and OPEN
    names: tuple[str, ...]  # of the last arguments
    precision: str  # of its matrix products

    def __call__(self, *given: Any) -> Tensor:
        remaining = iter(given)
        values = [next(remaining) if x is OPEN else x for x in self.arguments]
        positional = len(values) - len(self.names)
        with using(precision=self.precision):
            return asarray(self.function(*values[:positional], **dict(zip(self.names, values[positional:]))))

    def differentiate(
        self, inputs: Sequence[Any], wanted: Sequence[bool], make_seed: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[Tensor | None] | None]:
        """The result, and a cotangent for each input that is `wanted` and gets one, or None if the result has none.

        `make_seed` is called between the two passes, with the result, and gives its cotangent.
        """
        floor = next(serials)
        sources = [fresh_source(x) if want else x for x, want in zip(inputs, wanted)]
        with using(recording=True):
            result = self(*sources)
        if not (result.requires_grad and any(wanted)):
            return result, None
        targets = {slot(x) for x, want in zip(sources, wanted) if want}
        found = Tape([result], floor).pull_back([(result, make_seed(result))], targets)
        return result, [dense(found.get(slot(x))) if want else None for x, want in zip(sources, wanted)]
