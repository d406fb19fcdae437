"""Standardizer: running z-scores that survive gaps, outliers and changes of level."""

import numpy as np

import graphdl as gd
from graphdl import nn

Updates = dict[gd.Variable, gd.Tensor]

_LARGEST = 1e150  # its square is still finite
_OUTLIER = 10.0
_GENERATION = 5000.0
_GAP_LENGTH = 4.0
_EXPECTED = 0.1  # the presence from which a feature that is absent leaves a gap
_DOUBT = 10.0  # events' worth of belief that a value says nothing of the next
_FLOAT64_NOISE, _FLOAT32_NOISE = 1e-13, 5e-7


class Standardizer(nn.Module):
    """Scales one event, in which NaN marks a missing feature.

    Each feature has two sets of moments: row 0 is in use, and row 1 has started later and will replace it. So a wild
    value or an old level is forgotten altogether, which no rate of decay achieves.

    A missing value is forecast from the one before it, by a running regression. `trail` holds the last z-score or
    forecast, and the two sums of that regression. Where events are independent, the forecast is about the mean.
    """

    def __init__(self, features: int, clip: float) -> None:
        self.clip = clip
        self.count, self.mean, self.variance = (gd.Variable(np.zeros((2, features)), trainable=False) for _ in range(3))
        self.presence = gd.Variable(np.zeros(features), trainable=False)
        self.trail = gd.Variable(np.zeros((3, features)), trainable=False)

    def forward(self, x: gd.Tensor, events: gd.Tensor) -> gd.Tensor:
        """`x` scaled by the statistics of itself and the `events` before it. Several rows do not see each other."""
        z, presence = self._z_scores(x, events)
        # A word or category that is only ever named with the value 1 has no z-score: its presence is the signal.
        z = gd.where(gd.isnan(x), self._persistence() * (self.trail[0] + (1 - presence)), z + (1 - presence))
        z = gd.clip(z, -self.clip, self.clip)
        # One learning rate suits narrow and wide events only if their lengths are alike.
        return z * (self.clip / gd.maximum(gd.sqrt(gd.sum(z * z, -1, keepdims=True)), self.clip))

    def marks(self, missing: gd.Tensor) -> gd.Tensor:
        """Marks the missing features, by how usual it is for them to be there. The length is at most `_GAP_LENGTH`."""
        marks = missing * self.presence
        return _GAP_LENGTH * marks / gd.maximum(gd.sum(marks, -1, keepdims=True), 1)

    def is_gap(self, missing: gd.Tensor) -> gd.Tensor:
        """Whether a measurement is lost. That a word or category is not named is no loss."""
        return gd.any(missing & (self.presence > _EXPECTED) & (self.variance[0] > 0))

    def updates(self, x: gd.Tensor, events: gd.Tensor) -> Updates:
        """The new values that add one event to the statistics."""
        count, mean, variance, presence = self._including(x[..., None, :], events)
        ripe, in_use = count[1] >= gd.clip(0.75 * count[0], 8, _GENERATION), np.array([[True], [False]])
        moments = zip((self.count, self.mean, self.variance), (count, mean, variance))
        updates = {old: gd.where(ripe, gd.where(in_use, new[1], 0), new) for old, new in moments}
        z, last, kept = gd.clip(self._z_scores(x, events)[0], -self.clip, self.clip), self.trail[0], 1 - 1 / _GENERATION
        if_present = gd.stack([z, kept * self.trail[1] + last * z, kept * self.trail[2] + last * last])
        trail = gd.where(gd.isnan(x), self.trail.at[0].set(self._persistence() * last), if_present)
        return updates | {self.presence: presence[0], self.trail: trail}

    def scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and 1 / standard deviation now in use; 0 for a feature that has been constant."""
        mean, spread = self.mean.numpy()[0], np.sqrt(self.variance.numpy()[0])
        return mean, np.divide(1, spread, np.zeros_like(spread), where=spread > _FLOAT64_NOISE * abs(mean))

    def _z_scores(self, x: gd.Tensor, events: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
        """With the share of events in which each feature is present."""
        _, mean, variance, presence = self._including(x[..., None, :], events)
        deviation, spread = gd.clip(x, -_LARGEST, _LARGEST) - mean[..., 0, :], gd.sqrt(variance[..., 0, :])
        varies = (spread > 0) & ~self._is_rounding(x, gd.maximum(abs(deviation), spread))
        return gd.where(varies, deviation / spread, 0), presence[..., 0, :]

    def _persistence(self) -> gd.Tensor:
        return gd.clip(self.trail[1] / (self.trail[2] + _DOUBT), 0, 1)

    def _is_rounding(self, x: gd.Tensor, distance: gd.Tensor) -> gd.Tensor:
        """Whether a `distance` from the mean is noise. Unix times vary as little, but in digits that float32 lacks."""
        size = abs(self.mean[0])
        has_been_constant = (self.count[0] > 1) & (gd.sqrt(self.variance[0]) <= _FLOAT64_NOISE * size)
        return (distance < _FLOAT32_NOISE * size) & (has_been_constant | (gd.astype(x, gd.float32) == x))

    def _including(self, x: gd.Tensor, events: gd.Tensor) -> tuple[gd.Tensor, ...]:
        present = ~gd.isnan(x)
        reach = gd.where(self.variance[0] > 0, _OUTLIER * gd.sqrt(self.variance[0]), np.inf)
        tamed = gd.clip(gd.clip(x, -_LARGEST, _LARGEST), self.mean[0] - reach, self.mean[0] + reach)
        count = self.count + present
        deviation, share = gd.where(present, tamed - self.mean, 0), present / gd.maximum(count, 1)
        variance = (1 - share) * (self.variance + share * deviation * deviation)
        presence = self.presence + (present - self.presence) / gd.minimum(events + 1, _GENERATION)
        return count, self.mean + share * deviation, variance, presence
