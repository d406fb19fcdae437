"""Pieces: a cotangent that is left in parts. `ops/cotangents.py` adds them up."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..node import Shape
from .tensor import Tensor

Window = tuple[range, ...]
"""The positions taken along each axis."""

Place = Window | Tensor | None
"""Where a part belongs: at a window, at these row indices, or all over."""

Flag = bool | Tensor
"""A truth that is known, or one that is traced."""


class Pieces:
    """The cotangent of a tensor of which only parts were used, left in parts until something needs it whole.

    Summing a whole-sized cotangent for every part would make a loop over x[t] quadratic.

    In traced code, `present` may say that at some calls there is no cotangent at all; the parts are then zeros. For the
    stacked input of a loop it can say so row by row.
    """

    def __init__(self, like: Tensor | Pieces, parts: list[tuple[Place, Tensor]], present: Flag = True) -> None:
        self.shape: Shape = like.shape
        self.dtype: np.dtype = like.dtype
        self.parts, self.present = parts, present
        self.size = sum(values.size for _, values in parts)

    @property
    def is_in_rows(self) -> bool:
        return all(isinstance(place, Tensor) for place, _ in self.parts)

    def map(self, function: Callable[[Tensor], Tensor]) -> Pieces:
        """The same parts, with `function` applied to every tensor in them."""
        places = [function(place) if isinstance(place, Tensor) else place for place, _ in self.parts]
        return Pieces(self, [(place, function(values)) for place, (_, values) in zip(places, self.parts)], self.present)

    def copy(self) -> Pieces:
        """The same parts in a list of its own, since adding to a cotangent extends its list."""
        return Pieces(self, list(self.parts), self.present)

    def detach(self) -> Pieces:
        return self.map(Tensor.detach)
