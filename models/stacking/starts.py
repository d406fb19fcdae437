"""Where the lower weights of a module start. Matrices here have a row for each column of X, then the bias."""

from typing import Any

import numpy as np
from sklearn.base import clone

import graphdl as gd

from ..base import spaced_rows
from ..base.shards import Shards
from ..boltzmann import RBM
from .data import sample
from .model import Coding

STRATEGIES = ("previous", "rbm", "random")
_INPUT_SPREAD, _OUTPUT_SPREAD = 1.5, 0.1
_LEAST_SPREAD, _PROBE_ROWS = 0.5, 1000
_RBM_EPOCHS = 15


class Starts:
    """Called with the modules so far, it gives the lower weights from which the next one starts.

    `spread` is the root mean square length of the scaled `rows`.
    """

    def __init__(self, model: Any, rows: Shards, coding: Coding, spread: float, host: np.random.Generator) -> None:
        self.model, self.coding, self.spread, self.generator = model, coding, spread, model._generator
        self.bottom = self._from_rbm(rows, host) if model.rbm else self._at_random()

    def __call__(self, below: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        model, weights = self.model, self.bottom
        if below:
            previous = np.delete(below[-1][0], slice(model.n_features_in_, -1), 0)
            candidates = [gd.tensor(previous, gd.float64), self.bottom, self._at_random()]
            own = self._mixed(candidates) if model.init == "mixed" else candidates[STRATEGIES.index(model.init)]
            shape = model._stacked(len(below)), own.shape[1]
            for_outputs = self.generator.normal(shape, scale=_OUTPUT_SPREAD, dtype=gd.float64)
            weights = gd.concat([own[:-1], for_outputs, own[-1:]])
        return gd.astype(weights, model.dtype).numpy()

    def _from_rbm(self, shards: Shards, host: np.random.Generator) -> gd.Tensor:
        """The weights that give an RBM's hidden values from scaled columns.

        An RBM that finds no structure has nearly constant units, from which fine-tuning could not get away. Random
        weights are added to the degree that its units' inputs vary too little.
        """
        model = self.model
        rbm = clone(model.rbm) if isinstance(model.rbm, RBM) else RBM(epochs=_RBM_EPOCHS, noise=1)
        if rbm.hidden != "binary":
            raise ValueError(f"rbm must have binary hidden units, as the modules are sigmoids, not {rbm.hidden!r} ones")
        seed = int(host.integers(2**63))
        rbm.set_params(n_components=model.n_components, random_state=seed, device=model.device, verbose=model.verbose)
        rows = sample(shards, int(model.rbm_rows), host)
        weights, factor = gd.tensor(rbm.fit(rows).components_.T, gd.float64), gd.tensor(self.coding.factor)[:, None]
        bias = self.coding.mean @ weights + rbm.intercept_hidden_
        start = gd.concat([gd.where(factor > 0, weights / factor, 0), bias[None]])
        inputs = gd.matmul(spaced_rows(rows, _PROBE_ROWS).astype(np.float64), weights)
        lack = 1 - gd.mean(gd.var(inputs, 0)).item() ** 0.5 / _LEAST_SPREAD
        return start + lack * self._at_random() if lack > 0 else start

    def _at_random(self) -> gd.Tensor:
        """Weights that reach the bends of the sigmoid."""
        width, scale = int(self.model.n_components), _INPUT_SPREAD / (self.spread or 1)
        weights = self.generator.normal((self.model.n_features_in_, width), scale=scale, dtype=gd.float64)
        return gd.concat([weights, self.generator.normal((1, width), dtype=gd.float64)])

    def _mixed(self, candidates: list[gd.Tensor]) -> gd.Tensor:
        """A weighted blend of the candidates, or one of them drawn for the whole module or for each unit."""
        shares = gd.tensor(self.model.mix, gd.float64)[None] / float(sum(self.model.mix))
        if self.model.mix_by != "blend":
            draws = candidates[0].shape[1] if self.model.mix_by == "unit" else 1
            chosen = self.generator.categorical(gd.broadcast_to(gd.log(shares), (draws, len(candidates))))
            shares = gd.astype(chosen[:, None] == gd.arange(len(candidates)), gd.float64)
        return gd.sum(gd.stack(candidates, axis=-1) * shares, -1)
