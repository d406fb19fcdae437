"""AlphaLog: the weights of the heads over a stream of any length, in a table of fixed size."""

from typing import NamedTuple

import numpy as np

import graphdl as gd
from graphdl import nn

WINDOWS = 256


class AlphaHistory(NamedTuple):
    """The stream so far, in consecutive windows."""

    events: np.ndarray
    """How many events had been learned at the end of each window."""
    alpha: np.ndarray
    """The mean weight of each head in each window, of shape (windows, heads)."""


class AlphaLog(nn.Module):
    """Running totals of alpha at the multiples of `width`, which doubles whenever the windows run out.

    The total at event t lies in row t % (WINDOWS + 1). That modulus is odd, so the multiples of a power of two never
    collide, and after a doubling the new totals fall on just the rows that are no longer needed.
    """

    def __init__(self, heads: int) -> None:
        self.width = gd.Variable(1, trainable=False)
        self.total = gd.Variable(np.zeros(heads), trainable=False)
        self.totals = gd.Variable(np.zeros((WINDOWS + 1, heads)), trainable=False)

    def record(self, alpha: gd.Tensor, events: gd.Tensor) -> None:
        """Add `alpha` to the window of event number `events`, counted from 1."""
        width = gd.where(events > WINDOWS * self.width, 2 * self.width, self.width)
        end = (events + width - 1) // width * width
        self.width.assign(width)
        self.total.assign(self.total + alpha)
        self.totals.assign(self.totals.at[end % (WINDOWS + 1)].set(self.total))

    def read(self, events: int) -> AlphaHistory:
        width = self.width.item()
        ends = np.arange(0, events + width, width)
        totals, ends = self.totals.numpy()[ends % (WINDOWS + 1)], np.minimum(ends, events)
        return AlphaHistory(ends[1:], np.diff(totals, axis=0) / np.diff(ends)[:, None])
