"""The arithmetic of convolution: a product with the patches, its transpose, and the gradient of its weight.

Inputs are (batch, *sizes, channels), and weights (*taps, channels / groups, out).
"""

import itertools
import math
from collections.abc import Iterator

from ..autodiff.custom import custom_gradient
from ..core import Tensor, modes
from ..node import Shape
from ..ops.creation import zeros
from ..ops.joining import stack
from ..ops.shapes import matrix_transpose, moveaxis, reshape
from ..ops.windows import assemble, take_window, whole
from .patches import Sweep, patches_of, windows_of

Sweeps = tuple[Sweep, ...]

_POSITIONS_A_BLOCK = 1024
_WIDE, _MANY = 64, 192  # the channels and positions from which fewer products repay more passes over memory


def _rule(g: Tensor, out: Tensor, x: Tensor, w: Tensor, sweeps: Sweeps, groups: int) -> list[Tensor | None]:
    """The rules of the ops inside would give `x` its gradient by way of a tensor as large as all the patches."""
    return [
        spread(g, w, sweeps, groups, x.shape[1:-1]) if x.requires_grad else None,
        _weight_gradient(x, g, sweeps, groups) if w.requires_grad else None,
    ]


@custom_gradient(_rule)
def correlate(x: Tensor, w: Tensor, *, sweeps: Sweeps, groups: int) -> Tensor:
    """Each patch of `x` times the weight."""
    is_wide = groups == 1 and min(w.shape[-2:]) >= _WIDE and len(x) * math.prod(s.steps for s in sweeps) >= _MANY
    has_three_rows = len(sweeps) == 2 and (sweeps[0].taps, sweeps[0].stride, sweeps[0].dilation) == (3, 1, 1)
    # A runtime picks its own method, and bfloat16 must round the operands themselves, not their sums.
    if is_wide and has_three_rows and not modes.export and modes.precision == "float32":
        return _two_rows_at_once(x, w, *sweeps)
    return _product(x, w, sweeps, groups)


def _two_rows_at_once(x: Tensor, w: Tensor, down: Sweep, across: Sweep) -> Tensor:
    """Winograd's F(2, 3): two rows of results from four products with a row of the kernel, in place of six."""
    pairs = -(-down.steps // 2)
    rows = windows_of(x, [Sweep(4, pairs, down.start, 2), Sweep(1, across.span, across.start)])[..., 0, :]
    a, b, c, d = (rows[:, :, i] for i in range(4))
    top, middle, bottom = w[:1], w[1:2], w[2:]
    factors = (a - c, top), (b + c, (top + bottom + middle) / 2), (c - b, (top + bottom - middle) / 2), (b - d, bottom)
    p, q, r, s = (_product(*pair, (Sweep(1, pairs, 0), across._replace(start=0)), 1) for pair in factors)
    y = reshape(stack([p + q + r, q - r - s], 2), (len(x), 2 * pairs, across.steps, w.shape[-1]))
    return y[:, : down.steps]


def _product(x: Tensor, w: Tensor, sweeps: Sweeps, groups: int) -> Tensor:
    patches, rank = patches_of(x, sweeps), len(sweeps)
    positions, out = patches.shape[: rank + 1], w.shape[-1]
    if _is_thin(x, out, groups):
        terms = _groups_last(patches, groups) * reshape(w, (*w.shape[:-1], groups, out // groups))
        return reshape(terms.sum(tuple(range(rank + 1, 2 * rank + 2))), (*positions, out))
    depth = math.prod(w.shape[:-1])
    if groups == 1:
        return reshape(patches, (*positions, depth)) @ reshape(w, (depth, out))
    rows = reshape(_by_group(patches, groups), (groups, math.prod(positions), depth))
    return reshape(moveaxis(rows @ _by_group(reshape(w, (depth, out)), groups), 0, 1), (*positions, out))


def _is_thin(x: Tensor, out: int, groups: int) -> bool:
    """Whether a group has one channel on either side, so that a plain sum serves better than a matrix product."""
    return groups == out or groups == x.shape[-1] > 1


def _groups_last(patches: Tensor, groups: int) -> Tensor:
    """(..., channels / groups, groups, 1)."""
    return moveaxis(_by_group(patches, groups), 0, -1)[..., None]


def _by_group(x: Tensor, groups: int) -> Tensor:
    """The last axis split into groups, which become the first axis."""
    return moveaxis(reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups)), -2, 0)


def _weight_gradient(x: Tensor, g: Tensor, sweeps: Sweeps, groups: int) -> Tensor:
    patches, rank = patches_of(x, sweeps), len(sweeps)
    taps, out = patches.shape[rank + 1 : -1], g.shape[-1]
    shape = (*taps, x.shape[-1] // groups, out)
    if _is_thin(x, out, groups):
        terms = _groups_last(patches, groups) * reshape(g, (*g.shape[:-1], *(1,) * (rank + 1), groups, out // groups))
        return reshape(terms.sum(tuple(range(rank + 1))), shape)
    depth = math.prod(shape[:-1])
    # A small weight is too little to share between cores, so blocks of positions each make a part of the sum.
    blocks = _blocks(g.shape[:-1], max(_POSITIONS_A_BLOCK, 4 * depth))
    leading = (groups, blocks, math.prod(g.shape[:-1]) // blocks)
    rows = reshape(_by_group(patches, groups), (*leading, depth))
    parts = matrix_transpose(rows) @ reshape(_by_group(g, groups), (*leading, out // groups))
    return reshape(moveaxis(parts.sum(1), 0, 1), shape)


def _blocks(positions: Shape, each: int) -> int:
    """How many blocks of about `each` positions the leading axes divide into."""
    blocks, wanted = 1, max(math.prod(positions) / each, 1)
    for size in positions:
        divisors = [n for n in range(1, size + 1) if size % n == 0]
        parts = min(divisors, key=lambda n: abs(math.log(blocks * n / wanted)), default=1)
        blocks *= parts
        if parts < size:
            break
    return blocks


def spread(g: Tensor, w: Tensor, sweeps: Sweeps, groups: int, sizes: Shape) -> Tensor:
    """The transpose of `correlate` for an input of these spatial `sizes`.

    Positions that lie a stride apart are read by the same taps, so each such set is one correlation with those taps.
    """
    *taps, inner, out = w.shape
    turned = reshape(
        moveaxis(reshape(w, (*taps, inner, groups, out // groups)), (-1, -3), (-3, -1)), (*taps, -1, groups * inner)
    )
    shape = (len(g), *sizes, groups * inner)
    parts, windows = [], []
    for phases in itertools.product(*map(_phases, sweeps, sizes)):
        positions, used, back = zip(*phases)
        parts.append(correlate(g, take_window(turned, (*used, *whole(turned.shape[-2:]))), sweeps=back, groups=groups))
        windows.append((range(len(g)), *positions, range(shape[-1])))
    return assemble(parts, windows, shape) if parts else zeros(shape, g.dtype)


def _phases(sweep: Sweep, size: int) -> Iterator[tuple[range, range, Sweep]]:
    """Sets of positions, each with the taps that read it, last first, and the sweep that finds their steps."""
    common = math.gcd(sweep.stride, sweep.dilation)
    for first in range(min(sweep.stride, size)):
        positions = range(first, size, sweep.stride)
        for last in reversed(range(sweep.taps)):
            step, missed = divmod(first - sweep.start - last * sweep.dilation, sweep.stride)
            if not missed:
                taps = range(last, -1, -sweep.stride // common)
                yield positions, taps, Sweep(len(taps), len(positions), step, 1, sweep.dilation // common)
                break
