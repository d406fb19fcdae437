"""The arguments and the stack that the estimators of this family share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from ..base import Estimator, Rows, rules, warn
from ..base.blocks import Data
from ..base.predictors import HiddenLayers
from . import auto, starts
from .data import InputScale
from .model import Machine, Stack
from .units import UNITS, Labelled, Mixed, Units

RATE = rules.AUTO | rules.POSITIVE
_UNIT = rules.one_of(*UNITS)
_UNITS = rules.Rule("a tuple of them", lambda x: isinstance(x, tuple | list) and all(map(_UNIT.accepts, x)))


@dataclass(kw_only=True, repr=False, eq=False)
class Boltzmann(Estimator):
    """An estimator that holds a stack of machines.

    Parameters
    ----------
    visible : {"auto", "binary", "gaussian", "mixed", "exponential", "truncated_exponential"}
        The type of the visible units. "mixed" has bits for the binary columns and Gaussian units for the others.
        "auto" chooses among binary, mixed and Gaussian units by the values in `X`.
    hidden : {"binary", "gaussian", "exponential", "truncated_exponential"}
        The type of the hidden units.
    scale : bool
        Whether to bring the columns into the range that suits the visible units.
    noise : float or "auto"
        The variance of Gaussian visible units, where that of a standardised column is 1. Hidden units learn only what
        stands out from it. "auto" aims at good features; for the best likelihood, set `learn_variance`.
    learn_variance : bool
        Whether Gaussian units learn their own variances, starting from `noise`.
    gibbs_steps : int
        The number of Gibbs steps in a chain of contrastive divergence: the k of CD-k.
    persistent : bool
        Whether the chains go on from step to step (persistent CD). It gives better samples and likelihoods.
    n_chains : int
        The number of persistent chains.
    sample_visible : bool
        False puts the visible means into the chain, for less noise and more bias. Persistent chains and learned
        variances always sample.
    momentum : float
        The momentum of contrastive divergence. It is at most 0.5 in the first five epochs.
    weight_decay : float
        The decay of the weights, but not of the biases, in contrastive divergence.
    schedule : {"cosine", "constant"}
        Whether the rate falls towards 0 in each stage of training, or stays.

    Attributes
    ----------
    layer_sizes_ : tuple of int
        The number of units in each layer, from the visible one upwards.
    units_ : tuple of str
        The type of the units in each layer, from the visible one upwards.
    noise_ : float
        The value of `noise` that is in use.
    binary_columns_ : ndarray of shape (n_features_in_,)
        Whether each column is taken for a bit. It exists only with mixed units.
    history_ : list of dict
        One record an epoch, with its number `epoch`, its `loss` and, in a stack, the name of its `stage`. The loss of
        contrastive divergence is the squared error of a scaled row's reconstruction, which is not the likelihood.
    n_features_in_
    feature_names_in_
    """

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
        "momentum": rules.number(0, 1),
        "weight_decay": rules.number(0),
        "schedule": rules.one_of("cosine", "constant"),
        "learning_rate": RATE,
        **dict.fromkeys(["gibbs_steps", "n_chains"], rules.integer(1)),
        **dict.fromkeys(["persistent", "sample_visible", "learn_variance"], rules.FLAG),
    }

    def _start(self, data: Data, sizes: Sequence[int], hidden: Sequence[str]) -> None:
        """A new model with random weights, scaled for `data`."""
        X, whole = data.sample.X, data.with_extremes
        self.layer_sizes_ = (X.shape[1], *map(int, sizes))
        self.units_ = (auto.visible_units(whole, self._generates) if self.visible == "auto" else self.visible, *hidden)
        if self.units_[0] == "mixed":
            self.binary_columns_ = auto.binary_columns(whole)
        self.noise_ = auto.noise(self, X) if self.noise == "auto" else float(self.noise)
        self._build()
        self._observe(data)
        for machine in self._stack.machines:
            starts.randomize(machine, self._generator)
        if auto.has_few_bits(self):
            starts.randomize(self._stack.machines[0], self._generator, spread=4 / X.shape[1] ** 0.5)

    def _observe(self, data: Data) -> None:
        if self.scale:
            self._stack.scale.learn(data)
        self._require_support(data.with_extremes)

    def _require_support(self, X: Rows) -> None:
        complaint, cure = self._stack.scale.complaint(X), "bring X into that range, or fit with visible='gaussian'"
        if complaint and self.units_[0] != "mixed":
            raise ValueError(f"{complaint}; {cure}")
        if complaint:
            warn(f"{complaint}, so it counts as the nearer of the two; {cure}")

    def _build(self) -> None:
        bits, depth = getattr(self, "binary_columns_", None), len(self.layer_sizes_) - 1
        classes = len(getattr(self, "classes_", ())) if self._generates else 0

        def layer(i: int) -> Units:  # made anew for each machine, which learns its own variances
            return Mixed(bits) if bits is not None and not i else UNITS[self.units_[i]](self.layer_sizes_[i])

        lower = [Machine(layer(i), layer(i + 1)) for i in range(depth - 1)]
        top = Machine(Labelled(layer(depth - 1), classes) if classes else layer(depth - 1), layer(depth))
        scale = InputScale(self.layer_sizes_[0], self.units_[0], getattr(self, "noise_", 1.0), bits)
        self._stack = Stack(scale, [*lower, top])

    def _state(self) -> dict[str, Any]:
        return {"input_scaler": self._stack.scale, "layers": [machine.state() for machine in self._stack.machines]}

    def _rate_name(self) -> str:
        """What to lower if a machine diverges."""
        return "learning_rate"


@dataclass(repr=False, eq=False)
class Layers(HiddenLayers):
    """The arguments of a stack with several hidden layers.

    Parameters
    ----------
    hidden : str or tuple of str
        The type of the hidden units, or one type for each layer: "binary", "gaussian", "exponential" or
        "truncated_exponential".
    simultaneous : bool
        False trains each layer to the end before the next. True updates all on every batch, from the bottom up.
    propagate : {"auto", "mean", "sample"}
        Whether a layer learns from the means of the layer below, or from samples of it. "auto" takes samples in a `DBN`
        with a `noise_` below 1 or on a few bits, where means would lose detail.
    """

    hidden_layer_sizes: tuple[int, ...] | int = (100, 100)
    _: KW_ONLY
    simultaneous: bool = False
    propagate: str = "auto"

    _rules = {"hidden": _UNIT | _UNITS, "simultaneous": rules.FLAG, "propagate": rules.one_of("auto", "mean", "sample")}

    def _layer_plan(self) -> tuple[list[int], Sequence[str]]:
        """The size and the type of unit of each hidden layer."""
        sizes = self._hidden_sizes()
        hidden = [self.hidden] * len(sizes) if isinstance(self.hidden, str) else self.hidden
        if not sizes:
            raise ValueError(f"{type(self).__name__} needs at least one hidden layer, as in hidden_layer_sizes=(100,)")
        if len(hidden) != len(sizes):
            raise ValueError(f"hidden names {len(hidden)} types of unit, but there are {len(sizes)} hidden layers")
        return sizes, hidden
