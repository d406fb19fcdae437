"""Replay: a memory of recent events, for streams with gaps.

Each pattern of missing features is a task of its own, and its labels are noisier than those of whole events. Learning
such an event together with some earlier ones gives more steps, and steadier ones, from the same stream.
"""

import numpy as np

import graphdl as gd
from graphdl import nn

REPLAYED, SHARE = 8, 0.3
"""An event with gaps is learned with this many earlier ones, each of them and itself at this share of the rate."""

_STRIDE = 7919  # a prime, so that the draws visit every slot in turn


def write_slot(ring: gd.Variable, event: gd.Tensor, value: gd.Tensor, wanted: gd.Tensor) -> None:
    """If it is `wanted`, put `value` in the place of event number `event`, over the oldest one."""
    slot = event % len(ring)
    ring.assign(ring.at[slot].set(gd.where(wanted, gd.astype(value, ring.dtype), ring[slot])))


class Replay(nn.Module):
    """Rings of the scaled features, the gaps, the target and the weight of the last `size` events."""

    def __init__(self, size: int, features: int) -> None:
        blanks = np.zeros((size, features), np.float32), np.zeros((size, features), bool), *np.zeros((2, size))
        self.rings = tuple(gd.Variable(blank, trainable=False) for blank in blanks)

    def record(self, parts: tuple[gd.Tensor, ...], event: gd.Tensor, wanted: gd.Tensor) -> None:
        for ring, part in zip(self.rings, parts):
            write_slot(ring, event, part, wanted)

    def draw(self, events: gd.Tensor) -> list[gd.Tensor]:
        """A batch from the memory of a stream of so many `events`. A slot that is still blank has the weight 0."""
        slots = (REPLAYED * events + gd.arange(REPLAYED)) * _STRIDE % gd.minimum(events, len(self.rings[0]))
        return [ring[slots] for ring in self.rings]
