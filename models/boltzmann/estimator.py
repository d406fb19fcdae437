"""What the estimators of this family share: arguments, the stack, and what a model of the rows can do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

import graphdl as gd
from graphdl.random import Generator

from ..base import (
    Estimator,
    Rows,
    check_rows,
    is_reordered,
    make_generator,
    map_finite,
    map_rows,
    rules,
    spaced_rows,
    warn,
)
from ..base.blocks import Blocks
from ..base.chunked import open_table
from ..base.predictors import HiddenLayers
from . import likelihood
from .data import Data, InputScale, binary_columns, suitable_units
from .model import Machine
from .stack import Stack
from .training import USUAL_EPOCHS
from .units import UNITS, Labelled, Mixed, Units

RATE = rules.AUTO | rules.POSITIVE
_ROWS_FOR_DENSITY = 1024
_UNIT = rules.one_of(*UNITS)
_UNITS = rules.Rule("a tuple of them", lambda x: isinstance(x, tuple | list) and all(map(_UNIT.accepts, x)))

MACHINE_ARGUMENTS = """visible, hidden
        "binary", "gaussian", "exponential" or "truncated_exponential" units. Visible ones may be "mixed", or "auto".
    scale, noise, learn_variance
        Whether to scale the columns; the share of their variance that is Gaussian units' own; whether to learn it.
    gibbs_steps, persistent, n_chains, sample_visible
        The k of CD-k; persistent CD, with so many chains; whether chains sample the visible units.
    momentum, weight_decay, schedule, batch_size
        Of contrastive divergence. The schedule is "cosine" or "constant"."""
GENERATIVE_ARGUMENTS = f"""learning_rate, epochs, ais_chains, ais_steps
        The rate and passes of each layer, and the size of the annealing run that estimates log Z.
    {MACHINE_ARGUMENTS}
    random_state, device, verbose
        The seed, where to compute, and whether to show progress."""
LAYER_ARGUMENTS = """hidden_layer_sizes, simultaneous, propagate
        The units of each layer; whether all learn at once; whether each sees the "mean" or a "sample" of the last."""


@dataclass(kw_only=True, repr=False, eq=False)
class Boltzmann(Estimator):
    """An estimator that holds a stack of machines. `layer_sizes_` and `units_` describe it, from the input up."""

    visible: str = "auto"
    hidden: Any = "binary"
    scale: bool = True
    noise: float | str = "auto"
    gibbs_steps: int = 1
    persistent: bool = False
    n_chains: int = 100
    sample_visible: bool = True
    learn_variance: bool = False
    momentum: float = 0.9
    weight_decay: float = 2e-4
    schedule: str = "cosine"
    batch_size: int = 64
    random_state: Any = None
    device: str | None = None
    verbose: bool | int = False

    _accepts_sparse = _takes_dask = True
    _generates: ClassVar[bool] = False
    _rules = {
        "noise": rules.AUTO | rules.POSITIVE,
        "visible": rules.one_of("auto", "mixed", *UNITS),
        "hidden": _UNIT,
        "gibbs_steps": rules.integer(1),
        "persistent": rules.FLAG,
        "n_chains": rules.integer(1),
        "sample_visible": rules.FLAG,
        "learn_variance": rules.FLAG,
        "momentum": rules.number(0, 1),
        "weight_decay": rules.number(0),
        "schedule": rules.one_of("cosine", "constant"),
        "learning_rate": RATE,
    }

    def _start(self, X: Rows, sizes: Sequence[int], hidden: Sequence[str], blocks: Blocks | None = None) -> None:
        """A new model with random weights, scaled for `X`, or for the `blocks` of which it is a sample."""
        X = blocks.with_extremes(X) if blocks else X
        self.layer_sizes_ = (X.shape[1], *map(int, sizes))
        self.units_ = (suitable_units(X, self._generates) if self.visible == "auto" else self.visible, *hidden)
        if self.units_[0] == "mixed":
            self.binary_columns_ = binary_columns(X)
        self.noise_ = self._suited_noise(X) if self.noise == "auto" else float(self.noise)
        self._build()
        self._observe(X, blocks)
        for machine in self._stack.machines:
            machine.randomize(self._generator)
        if self._has_few_bits():  # many units would share them out in weights too small to give features
            weights = self._stack.machines[0].weights
            weights.assign(self._generator.normal(weights.shape, 0, 4 / len(weights) ** 0.5, dtype=weights.dtype))

    def _has_few_bits(self) -> bool:
        return False

    def _has_real_columns(self) -> bool:
        return self.units_[0] in ("gaussian", "mixed")

    def _suited_noise(self, X: Rows) -> float:
        """Hidden units learn only what stands out from the noise, and rare columns are scaled to vary little."""
        if not self._has_real_columns() or self.units_[1] != "binary" or self.learn_variance or not self.scale:
            return 1.0
        density = (spaced_rows(X, _ROWS_FOR_DENSITY) != 0).mean().item() or 1
        return self._usual_noise() * min(1.0, 4 * density)

    def _usual_noise(self) -> float:
        return 1.0

    def _observe(self, X: Rows, blocks: Blocks | None = None) -> None:
        if self.scale:
            self._stack.scale.learn(X, blocks)
        self._require_support(X)

    def _require_support(self, X: Rows) -> None:
        complaint, cure = self._stack.scale.complaint(X), "bring X into that range, or fit with visible='gaussian'"
        if complaint and self.units_[0] != "mixed":
            raise ValueError(f"{complaint}; {cure}")
        if complaint:
            warn(f"{complaint}, so it counts as the nearer of the two; {cure}")

    def _build(self) -> None:
        self._adopt(self._new_stack())

    def _new_stack(self, classes: int = 0) -> Stack:
        bits, depth = getattr(self, "binary_columns_", None), len(self.layer_sizes_) - 1

        def layer(i: int) -> Units:  # made anew for each machine, which learns its own variances
            return Mixed(bits) if bits is not None and not i else UNITS[self.units_[i]](self.layer_sizes_[i])

        lower = [Machine(layer(i), layer(i + 1)) for i in range(depth - 1)]
        top = Machine(Labelled(layer(depth - 1), classes) if classes else layer(depth - 1), layer(depth))
        scale = InputScale(self.layer_sizes_[0], self.units_[0], getattr(self, "noise_", 1.0), bits)
        return Stack(scale, [*lower, top])

    def _adopt(self, stack: Stack) -> None:
        self._stack, self._encode = stack, gd.compile(stack.encode)

    def _state(self) -> dict[str, Any]:
        return self._stack.state()


@dataclass(repr=False, eq=False)
class Layers(HiddenLayers):
    """The arguments of a stack with several hidden layers."""

    hidden_layer_sizes: tuple[int, ...] | int = (100, 100)
    _: KW_ONLY
    simultaneous: bool = False
    propagate: str = "auto"

    _rules = {
        "hidden": _UNIT | _UNITS,
        "simultaneous": rules.FLAG,
        "propagate": rules.one_of("auto", "mean", "sample"),
    }

    def _layer_plan(self) -> tuple[list[int], Sequence[str]]:
        """The size and the type of unit of each hidden layer."""
        sizes = self._hidden_sizes()
        hidden = [self.hidden] * len(sizes) if isinstance(self.hidden, str) else self.hidden
        if not sizes:
            raise ValueError(f"{type(self).__name__} needs at least one hidden layer, as in hidden_layer_sizes=(100,)")
        if len(hidden) != len(sizes):
            raise ValueError(f"hidden names {len(hidden)} types of unit, but there are {len(sizes)} hidden layers")
        return sizes, hidden


@dataclass(kw_only=True, repr=False, eq=False)
class Generative(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Boltzmann):
    """A model of the rows themselves: it gives features, reconstructions, samples and likelihoods."""

    learning_rate: float | str = "auto"
    epochs: int | str = "auto"
    ais_chains: int = 100
    ais_steps: int = 5000

    _generates = True
    _rules = {"epochs": rules.AUTO | rules.integer(1), "ais_chains": rules.integer(10), "ais_steps": rules.integer(1)}

    def _adopt(self, stack: Stack) -> None:
        super()._adopt(stack)
        self._partitions: dict[Any, likelihood.LogPartition] = {}

    def _usual_noise(self) -> float:
        """No fine-tuning will sharpen the features, and the more units share a column, the less of it each gets."""
        return min(1.0, 0.35 * (self.layer_sizes_[0] / self.layer_sizes_[1]) ** 0.5)

    def _has_few_bits(self) -> bool:
        is_narrow = 2 * self.layer_sizes_[0] <= min(self.layer_sizes_[1], 100)
        return is_narrow and self.units_[:2] == ("binary", "binary") and self.noise == "auto"

    def _train(self, *arguments: Any, **options: Any) -> None:
        self._partitions = {}
        super()._train(*arguments, **options)

    def _spread(self, X: Any, y: Any = None, **options: Any) -> Data:
        """The rows of a Dask collection, read with the `options` of `open_table`."""
        epochs = USUAL_EPOCHS if self.epochs == "auto" else int(self.epochs)
        blocks = Blocks.mixed(open_table(self, X, y, **options), self.batch_size, epochs, self._generator)
        return Data.of(*blocks.sample()[:2])._replace(blocks=blocks)

    def _rows(self, X: Any) -> Rows:
        check_is_fitted(self)
        return check_rows(self, X, reset=False)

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

    @property
    def _n_features_out(self) -> int:
        return self.layer_sizes_[-1]

    def transform(self, X: Any) -> np.ndarray:
        """The means of the top hidden units, as float32."""
        X = self._whole_rows(X)
        return map_finite(self._encode, X)

    def _dense_output(self, x: gd.Tensor) -> gd.Tensor:
        return self._stack.encode(x)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The mean of the visible units for these values of the top hidden units, in the units of the data."""
        check_is_fitted(self)
        if is_reordered(X, self.get_feature_names_out()):
            raise ValueError("the columns of X must be in the same order as transform gave them")
        X = check_array(X, input_name="X")
        if X.shape[1] != self.layer_sizes_[-1]:
            raise ValueError(f"X has {X.shape[1]} columns, but the top layer has {self.layer_sizes_[-1]} units")
        return map_finite(self._stack.decode, X, 32)

    def reconstruct(self, X: Any) -> np.ndarray:
        """`inverse_transform(transform(X))`."""
        X = self._whole_rows(X)
        return map_finite(self._stack.reconstruct, X, 32)

    def log_partition(self, method: str = "auto") -> likelihood.LogPartition:
        """log Z of the top machine with its standard error: "exact", by "ais", or exact if it can be."""
        check_is_fitted(self)
        self._check_arguments()
        top = self._stack.top
        if rules.check("method", method, rules.one_of("auto", "exact", "ais")) == "auto":
            method = "exact" if likelihood.can_enumerate(top) else "ais"
        key = () if method == "exact" else (int(self.ais_chains), int(self.ais_steps))
        if key not in self._partitions:
            # A fixed seed: scores do not depend on the order of calls, and scoring leaves training's stream alone.
            found = likelihood.by_annealing(top, *key, Generator(0)) if key else likelihood.by_enumeration(top)
            self._partitions[key] = found
        return self._partitions[key]

    def _log_weights(self, function: Callable[..., gd.Tensor], X: Rows) -> np.ndarray:
        if self.units_[0] == "mixed":
            self._require_support(X)
        elif complaint := self._stack.scale.complaint(X):
            warn(f"{complaint}, so such rows have probability 0")
            return map_rows(gd.compile(function), X, block=32)
        return map_finite(function, X, 32)

    def _draws(self, random_state: Any) -> Generator:
        """The stream of a method that samples: the model's own, unless a seed is given."""
        check_is_fitted(self)
        rules.check("random_state", random_state, rules.COMMON["random_state"])
        return self._generator if random_state is None else make_generator(random_state)

    def _generate(self, labels: np.ndarray, steps: int, mean: bool, random_state: Any) -> np.ndarray:
        generator, stack = self._draws(random_state), self._stack
        steps, mean = int(rules.check("steps", steps, rules.integer(1))), bool(rules.check("mean", mean, rules.FLAG))
        return map_rows(gd.compile(lambda labels: stack.generate(labels, steps, mean, generator)), labels)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
