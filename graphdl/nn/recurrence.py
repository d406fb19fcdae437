"""The arithmetic of recurrent cells, and their loop along a sequence, as functions of the weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..core import Tensor, is_symbolic, modes
from ..eager.fusing import composite
from ..ops.creation import zeros
from ..ops.elementwise import sigmoid, tanh, where
from ..ops.joining import concat, split, stack
from ..transforms.loop import scan
from .activations import relu

State = tuple[Tensor, ...]
"""(h,), or for an LSTM (h, c)."""

_STRETCHES = (32, 16, 8, 4, 2, 1)  # define-by-run, any length is made of these, so that few programs serve them all


class Weights(NamedTuple):
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None


class Layout(NamedTuple):
    """Where a batch holds no input, as masks that broadcast against it; and how many steps hold any."""

    ended: Tensor | None
    gaps: Tensor | None
    longest: Tensor | None


def zeroed(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else where(mask, 0, x)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def project(kind: str, x: Tensor, weights: Weights) -> Tensor:
    """All that does not depend on the state. A GRU's second bias stands behind its reset gate."""
    return _plus(_plus(x @ weights.weight_ih, weights.bias_ih), None if kind == "gru" else weights.bias_hh)


def _lstm(projected: Tensor, state: State, weights: Weights) -> State:
    h, c = state
    i, f, g, o = split(projected + h @ weights.weight_hh, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def _gru(projected: Tensor, state: State, weights: Weights) -> State:
    (h,) = state
    (xr, xz, xn), (hr, hz, hn) = split(projected, 3, -1), split(_plus(h @ weights.weight_hh, weights.bias_hh), 3, -1)
    n = tanh(xn + sigmoid(xr + hr) * hn)
    return (n + sigmoid(xz + hz) * (h - n),)


ADVANCE: dict[str, Callable[[Tensor, State, Weights], State]] = {
    "tanh": lambda projected, state, weights: (tanh(projected + state[0] @ weights.weight_hh),),
    "relu": lambda projected, state, weights: (relu(projected + state[0] @ weights.weight_hh),),
    "lstm": _lstm,
    "gru": _gru,
}
"""The next state of each kind of cell."""


def run(kind: str, reverse: bool, x: Tensor, state: State, layout: Layout, weights: Weights) -> tuple[State, Tensor]:
    """The last state, and h at every step."""
    is_traced = modes.trace or any(is_symbolic(t) for t in (x, *state, *layout, *weights) if t is not None)
    left = 0 if is_traced else len(x) if layout.longest is None else layout.longest.item()
    if not left:
        return _loop(kind, reverse, x, state, layout, weights)
    stretches, start = [], 0
    while start < left:
        stop = start + next(size for size in _STRETCHES if start + size <= left)
        stretches.append(slice(start, stop))
        start = stop
    together, outputs = stack(state), []
    for steps in reversed(stretches) if reverse else stretches:
        masks = [None if mask is None else mask[steps] for mask in (layout.ended, layout.gaps)]
        results = _stretch(kind, reverse, x[steps], together, *masks, *weights)
        together = results[: len(state)]
        outputs.append(results[len(state) :])
    padding = zeros((len(x) - left, *state[0].shape), x.dtype, device=x.device)
    return tuple(together), concat([*(outputs[::-1] if reverse else outputs), padding])


def _loop(kind: str, reverse: bool, x: Tensor, state: State, layout: Layout, weights: Weights) -> tuple[State, Tensor]:
    def step(old: State, item: tuple[Any, ...]) -> tuple[State, Tensor]:
        projected, ended, gap = item
        new = tuple(zeroed(part, gap) for part in ADVANCE[kind](projected, old, weights))
        kept = new if ended is None else tuple(where(ended, *pair) for pair in zip(old, new))
        return kept, zeroed(new[0], ended)

    return scan(step, state, (project(kind, x, weights), layout.ended, layout.gaps), layout.longest, reverse=reverse)


@composite
def _stretch(kind: str, reverse: bool, x: Tensor, state: Tensor, ended: Any, gaps: Any, *weights: Any) -> Tensor:
    """A native loop as one step of eager code, which gives one tensor: the parts of the last state, then each h."""
    last, outputs = _loop(kind, reverse, x, tuple(state), Layout(ended, gaps, None), Weights(*weights))
    return concat([stack(last), outputs])
