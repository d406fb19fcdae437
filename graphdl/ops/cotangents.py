"""Sums of cotangents, which may be whole tensors or `Pieces`."""

import math
from typing import Any

from ..core import Flag, Pieces, Tensor, is_symbolic
from .creation import zeros
from .elementwise import add
from .joining import concat
from .windows import assemble, scatter

Cotangent = Tensor | Pieces


def as_rows(pieces: Pieces) -> tuple[Tensor, Tensor] | None:
    """(indices, values) if every part is a set of rows. Indices may repeat."""
    if not pieces.is_in_rows:
        return None
    if len(pieces.parts) == 1:
        return pieces.parts[0]  # type: ignore[return-value]
    return concat([place for place, _ in pieces.parts]), concat([values for _, values in pieces.parts])


def dense(cotangent: Any) -> Any:
    """A cotangent as one tensor. None stays None."""
    if type(cotangent) is not Pieces:
        return cotangent
    wholes = [values for place, values in cotangent.parts if place is None]
    windows = [(place, values) for place, values in cotangent.parts if isinstance(place, tuple)]
    by_row = [part for part in cotangent.parts if isinstance(part[0], Tensor)]
    if windows:
        wholes.append(assemble([values for _, values in windows], [place for place, _ in windows], cotangent.shape))
    total = sum(wholes[1:], wholes[0]) if wholes else zeros(cotangent.shape, cotangent.dtype)
    rows = as_rows(Pieces(cotangent, by_row)) if by_row else None
    return scatter(total, *rows, add=True) if rows else total


def add_cotangents(total: Any, new: Any) -> Cotangent:
    """The sum of two cotangents, of which the first may be None. It may reuse the first."""
    if total is None:
        return new
    if type(total) is Tensor and type(new) is Tensor:
        return add(total, new)
    if type(total) is Tensor:
        total = Pieces(total, [(None, total)])
    elif total.present is not True:
        total.present = either(total.present, presence(new))
    if type(new) is Pieces and len(new.parts) == 1 and new.parts[0][0] is None:
        new = new.parts[0][1]
    if type(new) is Pieces:
        total.parts += new.parts
        total.size += new.size
    elif total.parts[0][0] is None:
        total.parts[0] = (None, total.parts[0][1] + new)
    else:
        total.parts.insert(0, (None, new))
    outweighs_the_whole = total.size + len(total.parts) > 4 * math.prod(total.shape)
    return flagged(total.present, dense(total)) if outweighs_the_whole else total


def presence(cotangent: Cotangent | None) -> Flag:
    """Whether it exists, which may be said for each row."""
    return cotangent.present if isinstance(cotangent, Pieces) else cotangent is not None


def is_present(cotangent: Cotangent | None) -> Flag:
    """Whether any of it exists."""
    flag = presence(cotangent)
    return flag.any() if isinstance(flag, Tensor) and flag.ndim else flag


def flagged(flag: Flag, g: Cotangent) -> Any:
    """`g`, which is zeros unless the flag holds, as a cotangent that exists only if it does."""
    flag = settled(flag)
    if isinstance(flag, bool):
        return g if flag else None
    return Pieces(g, list(g.parts) if isinstance(g, Pieces) else [(None, g)], both(flag, presence(g)))


def settled(flag: Flag) -> Flag:
    """A flag that has data, as a Python boolean."""
    return flag if isinstance(flag, bool) or is_symbolic(flag) else bool(flag)


def either(a: Flag, b: Flag) -> Flag:
    if a is True or b is False or a is b:
        return a
    return b if a is False or b is True else a | b


def both(a: Flag, b: Flag) -> Flag:
    if a is False or b is True or a is b:
        return a
    return b if a is True or b is False else a & b
