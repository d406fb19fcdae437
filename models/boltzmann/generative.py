"""What RBM and DBN share as models of the rows themselves: features, reconstructions, samples and likelihoods."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

import graphdl as gd
from graphdl.random import Generator

from ..base import FeatureNamesOut, Rows, check_rows, is_reordered, make_generator, map_finite, map_rows, rules, warn
from ..base.blocks import Data
from ..base.chunked import open_table
from . import auto, likelihood
from .estimator import Boltzmann


def count(name: str, value: Any) -> int:
    """The argument of a method, if it is a positive integer."""
    return int(rules.check(name, value, rules.integer(1)))


@dataclass(kw_only=True, repr=False, eq=False)
class Generative(FeatureNamesOut, TransformerMixin, Boltzmann):
    """A model of the rows themselves.

    Parameters
    ----------
    learning_rate : float or "auto"
        The rate of contrastive divergence. "auto" suits it to the units of each machine, and is 0.1 for binary ones.
    epochs : int or "auto"
        The number of passes over the rows for each layer. "auto" is 50. With Gaussian or mixed visible units on few
        rows it is enough for 1,500 steps, and at most 500.
    ais_chains : int
        The number of chains in the annealing run that estimates log Z.
    ais_steps : int or "auto"
        The number of steps in that run. "auto" takes 5,000. While a few chains carry all the weight, it runs again
        with 40,000 and then with 320,000.
    """

    learning_rate: float | str = "auto"
    epochs: int | str = "auto"
    ais_chains: int = 100
    ais_steps: int | str = "auto"

    _generates = True
    _rules = {
        "epochs": rules.AUTO | rules.integer(1),
        "ais_chains": rules.integer(10),
        "ais_steps": rules.AUTO | rules.integer(1),
    }

    def _build(self) -> None:
        super()._build()
        self._forget()

    def _forget(self) -> None:
        """Drop what was worked out for an earlier stack."""
        self._partitions: dict[Any, likelihood.LogPartition] = {}
        self._programs: dict[Any, gd.Compiled] = {}

    def _train(self, *arguments: Any, **options: Any) -> None:
        self._partitions = {}
        super()._train(*arguments, **options)

    def _compiled(self, method: Callable[..., gd.Tensor]) -> gd.Compiled:
        """A method of the stack, which is traced once for all calls."""
        return self._programs.get(method) or self._programs.setdefault(method, gd.compile(method))

    def _open(self, X: Any, y: Any = None, **options: Any) -> Data:
        epochs = auto.USUAL_EPOCHS if self.epochs == "auto" else int(self.epochs)
        return open_table(self, X, y, epochs=lambda _: epochs, **options)

    def _rows(self, X: Any, allow_nan: bool = False) -> Rows:
        check_is_fitted(self)
        return check_rows(self, X, reset=False, allow_nan=allow_nan)

    def _whole_rows(self, X: Any) -> Rows:
        return self._rows(X)

    def _raw_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each machine's upward weights (without those of labels) and biases, with the input's scaling folded in."""
        check_is_fitted(self)
        layers = [
            (m.weights.numpy()[: m.visible.plain.size].astype(float), m.hidden_bias.numpy().astype(float))
            for m in self._stack.machines
        ]
        return [self._stack.scale.fold(*layers[0]), *layers[1:]]

    def _n_outputs(self) -> int:
        return self.layer_sizes_[-1]

    def transform(self, X: Any) -> np.ndarray:
        """The means of the top hidden units for each row of `X`, as float32.

        An `RBM` fills any gaps by mean field first. Label units take the probabilities that the model infers.
        """
        X = self._whole_rows(X)
        return map_finite(self._compiled(self._stack.encode), X)

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return self._stack.encode(x)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The means of the visible units, in the units of the data, where `X` holds values of the top hidden units."""
        check_is_fitted(self)
        if is_reordered(X, self.get_feature_names_out()):
            raise ValueError("the columns of X must be in the same order as transform gave them")
        X = check_array(X, input_name="X")
        if X.shape[1] != self.layer_sizes_[-1]:
            raise ValueError(f"X has {X.shape[1]} columns, but the top layer has {self.layer_sizes_[-1]} units")
        return map_finite(self._compiled(self._stack.decode), X)

    def reconstruct(self, X: Any) -> np.ndarray:
        """The rows after a pass up and a pass down: `inverse_transform(transform(X))`."""
        X = self._whole_rows(X)
        return map_finite(self._compiled(self._stack.reconstruct), X, 32)

    def log_partition(self, method: str = "auto") -> likelihood.LogPartition:
        """log Z of the top machine, as `(value, error, method)`. It is kept until the model trains again.

        Parameters
        ----------
        method : {"auto", "exact", "ais"}
            "exact" sums over a layer of at most 20 binary units. "ais" is an estimate by annealed importance sampling,
            and `error` is its standard error. "auto" is exact where it can be.
        """
        check_is_fitted(self)
        self._check_arguments()
        top = self._stack.top
        if rules.check("method", method, rules.one_of("auto", "exact", "ais")) == "auto":
            method = "exact" if likelihood.can_enumerate(top) else "ais"
        key = () if method == "exact" else (int(self.ais_chains), self.ais_steps)
        if key not in self._partitions:
            # A fixed seed: scores do not depend on the order of calls, and scoring leaves training's stream alone.
            found = likelihood.by_annealing(top, *key, Generator(0)) if key else likelihood.by_enumeration(top)
            self._partitions[key] = found
        return self._partitions[key]

    def _log_weights(self, function: gd.Compiled, X: Rows) -> np.ndarray:
        if self.units_[0] == "mixed":
            self._require_support(X)
        elif complaint := self._stack.scale.complaint(X):
            warn(f"{complaint}, so such rows have probability 0")
            return map_rows(function, X, block=32)
        return map_finite(function, X, 32)

    def _draws(self, random_state: Any) -> Generator:
        """The stream of a method that samples: the model's own, unless a seed is given."""
        check_is_fitted(self)
        return self._generator if random_state is None else make_generator(random_state)

    def _generate(self, labels: Any, n_samples: int, steps: int, mean: bool, random_state: Any) -> np.ndarray:
        generator, labels = self._draws(random_state), np.repeat(labels, count("n_samples", n_samples))
        steps, mean = count("steps", steps), bool(rules.check("mean", mean, rules.FLAG))
        generate = partial(self._stack.generate, steps=steps, mean=mean, generator=generator)
        return map_rows(gd.compile(generate), labels)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
