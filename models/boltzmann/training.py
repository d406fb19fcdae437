"""The stages in which a stack is trained. `model` is the estimator, whose arguments they follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import graphdl as gd
from graphdl.random import Generator

from ..base import host_generator, map_rows, pace, spaced_rows, warn
from ..base.descent import Target
from .data import Data, column_means
from .learning import ContrastiveDivergence, Settings
from .model import Machine
from .stack import Stack
from .steps import Autoencoder, Learner, Pretraining, WakeSleep
from .units import Exponential, Labelled, TruncatedExponential

USUAL_EPOCHS = 50
_WARM_UP_EPOCHS, _WARM_UP_MOMENTUM = 5, 0.5
_GAUSSIAN_STEPS, _MOST_AUTO_EPOCHS = 1500, 500
_ROWS_FOR_MEAN = 1024


def default_rate(machine: Machine) -> float:
    """An unbounded unit overshoots once the rate, times the number of units that it faces, is large."""
    sides = (machine.visible.plain, machine.hidden), (machine.hidden, machine.visible)
    limits = [
        min(0.02, 1 / facing.size) / (4 if isinstance(units, Exponential) else 1)
        for units, facing in sides
        if units.support != (0, 1)
    ]
    # The mean of a truncated exponential unit has a third of the sigmoid's slope.
    return min(limits, default=0.3 if any(isinstance(units, TruncatedExponential) for units, _ in sides) else 0.1)


def settings_for(model: Any, machine: Machine, rate: Any, supervised_rate: float = 0.0) -> Settings:
    if rate == "auto":
        # Persistent chains can follow the model only if it moves slowly.
        rate = default_rate(machine) / (4 if model.persistent else 1)
        # Strong features of few columns are half on and much alike, and at the full rate would drive units to 0 or 1.
        if model._stack.scale.noise < 1 or (model._has_few_bits() and machine is not model._stack.machines[0]):
            rate = min(rate, 0.02)
    numbers = float(rate), float(model.momentum), float(model.weight_decay)
    return Settings(*numbers, int(model.gibbs_steps), bool(model.sample_visible), float(supervised_rate))


def epochs_for(model: Any, epochs: Any, rows: int, usual: int = USUAL_EPOCHS) -> int:
    """Gaussian units learn at a low rate, so on few rows "auto" gives them more than the `usual` epochs."""
    if epochs != "auto":
        return int(epochs)
    needed = _GAUSSIAN_STEPS // -(-rows // model.batch_size) if model._has_real_columns() else 0
    return min(max(usual, needed), _MOST_AUTO_EPOCHS)


def contrastive_learner(model: Any, machine: Machine, generator: Generator, target: Target | None = None) -> Learner:
    chains, variances = int(model.n_chains) if model.persistent else 0, bool(model.learn_variance)
    rule = ContrastiveDivergence(machine, generator, chains, must_sample=variances and bool(machine.gaussians()))
    return Learner(machine, rule, generator, variances, target)


def center(stack: Stack, layer: int, data: Data) -> None:
    """Start the visible biases of a layer from the mean of what it will see."""
    X, y = data.X, data.y
    machine, rows = stack.machines[layer], spaced_rows(np.arange(X.shape[0]), _ROWS_FOR_MEAN)
    with gd.no_grad():
        if layer:
            mean = gd.mean(map_rows(gd.compile(lambda x: stack.means(x, layer)), X, rows=rows), 0)
        else:
            mean = stack.scale(column_means(X))
        if isinstance(machine.visible, Labelled):
            mean = gd.concat([mean, (np.bincount(y, minlength=machine.visible.classes) / len(y)).astype(np.float32)])
        machine.center_on(mean, len(rows) if layer else X.shape[0])


def run_stage(
    model: Any,
    step: gd.Compiled,
    data: Data,
    settings: Sequence[Settings],
    epochs: int,
    shuffle: Generator,
    stage: str | None = None,
    rate_name: str = "learning_rate",
    done: int = 0,
) -> None:
    """Run a step like that of `Pretraining`. `done` earlier epochs count towards the warm-up of the momentum."""
    rows = data.rows

    def run_epoch(epoch: int) -> Iterator[tuple[int, float]]:
        share, most = pace(model.schedule, epoch, epochs), _WARM_UP_MOMENTUM if done + epoch < _WARM_UP_EPOCHS else 1.0
        now = tuple(
            s._replace(rate=share * s.rate, supervised_rate=share * s.supervised_rate, momentum=min(s.momentum, most))
            for s in settings
        )
        return data.run(step, 1 / min(int(model.batch_size), rows), now, batch_size=model.batch_size, shuffle=shuffle)

    cure = f"{'' if model.scale else 'set scale=True, or '}lower {rate_name} from {settings[0].rate:.3g}"
    model._train(run_epoch, epochs=epochs, rows=rows, stage=stage, cure=cure)
    # A falling rate can stop a blow-up short of infinity, with the weights in ruins.
    worst = max((record["loss"] for record in model.history_[len(model.history_) - epochs :]), default=0)
    if model.scale and worst > 100 * sum(model.layer_sizes_) / model._stack.scale.noise:
        warn(f"{type(model).__name__} diverged: the loss rose to {worst:.3g}; {cure}", ConvergenceWarning)


def train_layers(
    model: Any,
    data: Data,
    layers: Sequence[int],
    learner_for: Callable[[int, Generator], tuple[Learner, Settings]],
    epochs: int,
    rate_name: str = "learning_rate",
    centered: bool = False,
) -> None:
    """Greedy training takes one of the `layers` at a time, simultaneous training all at once."""
    stack = model._stack
    # The means that come from a table vary far less than bits do, and a machine that learns them drops their detail.
    is_table = model._generates and (stack.scale.noise < 1 or model._has_few_bits())
    by_samples = is_table if model.propagate == "auto" else model.propagate == "sample"
    # Each layer has a stream of its own and sees the same batches, so the first does not depend on the others.
    shuffle, *seeds = host_generator(model._generator).integers(2**63, size=1 + len(stack.machines)).tolist()
    for group in [layers] if model.simultaneous else [[layer] for layer in layers]:
        for layer in () if centered else group:
            center(stack, layer, data)
        learners, settings = zip(*(learner_for(layer, Generator(seeds[layer])) for layer in group))
        step = gd.compile(Pretraining(stack, group[0], learners, by_samples).step)
        stage = f"layer {group[0] + 1}" if len(group) == 1 else "all layers"
        run_stage(model, step, data, settings, epochs, Generator(shuffle), stage, rate_name)


def wake_sleep(model: Any, data: Data, epochs: int, rate: float | str = "auto", gibbs_steps: int = 3) -> None:
    model._untie(len(model._stack.machines) - 1)
    chain: dict[str, Any] = {"gibbs_steps": int(gibbs_steps), "sample_visible": True}
    settings = [
        settings_for(model, machine, default_rate(machine) / 10 if rate == "auto" else rate)._replace(**chain)
        for machine in model._stack.machines
    ]
    step = gd.compile(WakeSleep(model._stack, model._generator).step)
    run_stage(model, step, data, settings, epochs, model._generator, "wake-sleep", done=_WARM_UP_EPOCHS)


def autoencode(model: Any, data: Data, epochs: int, rate: float | str = "auto") -> None:
    model._untie(len(model._stack.machines))
    rate = min(0.01, max(0.001, 1 / max(model.layer_sizes_))) if rate == "auto" else float(rate)
    learner = Autoencoder(model._stack)
    step = gd.compile(learner.step)

    def run_epoch(epoch: int) -> Iterator[tuple[int, float]]:
        learner.optimizer.lr = rate * pace(model.schedule, epoch, epochs)
        return data.run(step, batch_size=model.batch_size, shuffle=model._generator, arrays=1)

    model._train(run_epoch, epochs=epochs, rows=data.rows, stage="autoencoder")
