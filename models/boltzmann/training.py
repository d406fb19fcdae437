"""The stages in which a stack is trained. `model` is the estimator, whose arguments they follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sklearn.exceptions import ConvergenceWarning

import graphdl as gd
from graphdl import optim
from graphdl.random import Generator

from ..base import host_generator, pace, warn
from ..base.blocks import Data
from ..base.descent import Knobs, Target
from ..base.supervised import Training
from ..base.table import Epoch
from . import auto, starts
from .learning import Backpropagation, ContrastiveDivergence, Learner, Pretraining, Settings, Stage
from .model import Machine

WARM_UP_EPOCHS, _WARM_UP_MOMENTUM = 5, 0.5


def settings_for(model: Any, machine: Machine, rate: float | str, **others: Any) -> Settings:
    rate = auto.rate(model, machine) if rate == "auto" else float(rate)
    numbers = float(model.momentum), float(model.weight_decay), int(model.gibbs_steps)
    return Settings(rate, *numbers, bool(model.sample_visible))._replace(**others)


def contrastive_learner(model: Any, machine: Machine, generator: Generator, target: Target | None = None) -> Learner:
    chains = (int(model.n_chains), machine.visible.size) if model.persistent else None
    variances = bool(model.learn_variance and machine.gaussians())
    return Learner(machine, ContrastiveDivergence(generator, chains, must_sample=variances), target, variances)


def run_stage(
    model: Any,
    step: gd.Compiled,
    data: Data,
    settings: Sequence[Settings],
    epochs: int,
    shuffle: Generator,
    stage: str | None = None,
    done: int = 0,
) -> None:
    """Run a step like that of `Pretraining`. `done` earlier epochs count towards the warm-up of the momentum."""

    def run_epoch(epoch: int) -> Epoch:
        share, most = pace(model.schedule, epoch, epochs), _WARM_UP_MOMENTUM if done + epoch < WARM_UP_EPOCHS else 1.0
        now = tuple(
            s._replace(rate=share * s.rate, supervised_rate=share * s.supervised_rate, momentum=min(s.momentum, most))
            for s in settings
        )
        return data.run(step, lambda _: Stage(now, 1 / min(int(model.batch_size), len(data))), shuffle)

    cure = f"{'' if model.scale else 'set scale=True, or '}lower {model._rate_name()} from {settings[0].rate:.3g}"
    model._train(run_epoch, epochs=epochs, rows=len(data), stage=stage, cure=cure)
    # A falling rate can stop a blow-up short of infinity, with the weights in ruins.
    worst = max((record["loss"] for record in model.history_[len(model.history_) - epochs :]), default=0)
    if model.scale and worst > 100 * sum(model.layer_sizes_) / model._stack.scale.noise:
        warn(f"{type(model).__name__} diverged: the loss rose to {worst:.3g}; {cure}", ConvergenceWarning)


def train_layers(
    model: Any,
    data: Data,
    learner_for: Callable[[int, Generator], tuple[Learner, Settings]],
    epochs: int,
    first: int = 0,
) -> None:
    """Greedy training takes one layer at a time, and simultaneous training all at once.

    With `first`, only the layers from that number on are trained, from the start that the caller gave them.
    """
    stack, layers = model._stack, range(first, len(model._stack.machines))
    by_samples = auto.by_samples(model) if model.propagate == "auto" else model.propagate == "sample"
    # Each layer has a stream of its own and sees the same batches, so the first does not depend on the others.
    shuffle, *seeds = host_generator(model._generator).integers(2**63, size=1 + layers.stop).tolist()
    for group in [layers] if model.simultaneous else [[layer] for layer in layers]:
        for layer in () if first else group:
            starts.center(stack, layer, data)
        streams = [Generator(seeds[layer]) for layer in group]
        learners, settings = zip(*map(learner_for, group, streams))
        step = gd.compile(Pretraining(stack, group[0], learners, streams, by_samples).step)
        stage = f"layer {group[0] + 1}" if len(group) == 1 else "all layers"
        run_stage(model, step, data, settings, epochs, Generator(shuffle), stage)


def backpropagate(model: Any, objective: Any, data: Data, epochs: int, knobs: Knobs, stage: str | None = None) -> None:
    """Adam on the `objective` of `Backpropagation`."""
    stack, schedule = model._stack, getattr(model, "schedule", "cosine")
    penalised = [machine.weights for machine in stack.machines] if knobs.l2 else []
    descent = Backpropagation(stack, objective, optim.Adam(stack.parameters()), model._generator, penalised)
    Training(model, descent, gd.compile(descent.step), data, knobs, schedule, epochs).run(stage)
