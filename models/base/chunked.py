"""From Dask collections to Blocks: for an estimator's `fit`, and for a compiled step of the user's own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone

import graphdl as gd

from . import rules
from .batches import gather, split_plan
from .blocks import Blocks, Epoch, Part, Turn
from .shards import Local, Shards, is_dask, length
from .training import Snapshot, host_generator, make_generator, train
from .validation import check_rows, check_target_order, check_weights, first_look

Encoder = Callable[[Any, Any, np.ndarray], Part]
"""From a chunk's checked X, y and weights to the rows, targets and weights of training."""


def open_chunks(model: Any, check: Callable[..., Any], reset: bool, X: Any, y: Any, **columns: Any) -> Shards:
    """`check(model, reset, X, y, *columns)` for each chunk of `X`. Rows in memory are one chunk."""
    check_target_order(model, y, reset=reset)
    if not is_dask(X):
        return Local([check(model, reset, X, *(x.compute() if is_dask(x) else x for x in (y, *columns.values())))])
    from .cluster import open_rows

    check_rows(model, first_look(X), reset=reset)
    blank = clone(model)  # all that goes to the workers
    return open_rows(lambda *chunk: check(clone(blank), True, *chunk), X, y=y, **columns)


def open_table(
    model: Any,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    reset: bool = True,
    read_rows: Callable[..., Any] = check_rows,
    has_targets: bool = True,
) -> Shards:
    """Chunks of checked rows, targets and weights. With `reset` the model records the columns.

    Rows of weight 0 are left out. The targets are read by the model's `_check_y` and `_encoder`; without
    `has_targets` they are all 0.
    """

    def check(model: Any, reset: bool, X: Any, y: Any, sample_weight: Any) -> Part:
        X = read_rows(model, X, reset=reset)
        y = model._check_y(y, X.shape[0]) if has_targets else np.zeros(X.shape[0], np.int64)
        return X, y, check_weights(sample_weight, X.shape[0], partial=True)

    shards = open_chunks(model, check, reset, X, y if has_targets else None, sample_weight=sample_weight)
    check_weights(shards.collect(lambda part: part[2].any()), len(shards.chunks))  # some row must count
    return shards.update(partial(_encoded, model._encoder(shards, reset))) if has_targets else shards


def _encoded(encoder: Encoder, part: Part) -> Part:
    part = encoder(*part)
    return part if part[2].all() else tuple(x[np.flatnonzero(part[2])] for x in part)


def train_on_chunks(
    step: gd.Compiled,
    *arrays: Any,
    epochs: int = 1,
    batch_size: int = 64,
    random_state: Any = None,
    verbose: bool | int = False,
) -> list[dict[str, Any]]:
    """Train with `step(*batches)`, a compiled function that updates its weights and returns the mean loss of a batch.

    Copies of the step run where the rows are, and are averaged after each round. All the Variables that the step
    reaches end up trained, or after an error as they were.

    Parameters
    ----------
    step : gd.Compiled
        It takes a batch of each array.
    *arrays
        The first is a Dask array or DataFrame. The others have as many rows, and may be local.
    epochs : int, default=1
        The number of passes over the rows.
    batch_size : int, default=64
        The number of rows in one step.
    random_state : int or NumPy generator, optional
        The seed for the order of the rows and for the step's draws.
    verbose : bool, default=False
        Whether to show a progress bar.

    Returns
    -------
    list of dict
        The `epoch` and its mean `loss`, as in an estimator's `history_`.
    """
    from .cluster import open_rows
    from .replicas import Original

    if not isinstance(step, gd.Compiled):
        raise TypeError(f"train_on_chunks takes a compiled step, not a {type(step).__name__}; use gd.compile")
    if not (arrays and is_dask(arrays[0])):
        raise TypeError("train_on_chunks takes a Dask array or DataFrame after the step; for local rows use step.scan")
    for name, value in {"epochs": epochs, "batch_size": batch_size, "random_state": random_state}.items():
        rules.check(name, value, rules.COMMON[name])
    generator, variables = make_generator(random_state), Original(step).variables
    shards = open_rows(_as_arrays, arrays[0], **{f"array {i}": x for i, x in enumerate(arrays[1:], 2)})
    blocks = Blocks.mixed(shards, batch_size, epochs, generator)
    size = min(int(batch_size), blocks.total(length, min))
    history: list[dict[str, Any]] = []
    before, work = Snapshot(variables), partial(_run_step, size)
    try:
        options: dict[str, Any] = {"epochs": epochs, "rows": len(blocks), "verbose": verbose, "cure": "lower the rate"}
        train(lambda _: blocks.epoch(work, step, generator), variables, history, **options)
    except Exception:
        before.restore()
        raise
    return history


def _as_arrays(*pieces: Any) -> Part:
    return tuple(sparse.csr_array(x) if sparse.issparse(x) else np.asarray(x) for x in pieces)


def _run_step(size: int, turn: Turn, *part: Any) -> Epoch:
    """One shuffled pass. The step knows no padding, so a few rows are left over."""
    step, order = turn.objects, host_generator(turn.generator).permutation(length(*part))

    def batches(plan: np.ndarray) -> list[Any]:
        return [gather(x, plan) if sparse.issparse(x) else x[plan] for x in part]

    if not turn.start:
        _require_own_variables(step, batches(np.arange(size)))
    for plan in split_plan(part, order[len(order) % size :].reshape(-1, size)):
        if not isinstance(losses := step.scan(*batches(plan)), gd.Tensor):
            raise TypeError("train_on_chunks needs a step that returns its loss, and nothing else")
        yield size * len(losses), float(losses.numpy().mean())


def _require_own_variables(step: gd.Compiled, batch: list[Any]) -> None:
    """A function of an imported module is not copied, so through its globals it would train the wrong weights."""
    from .replicas import Original

    sent = Original(step)
    if not {*sent.variables, *sent.streams, gd.random.default_generator.state}.issuperset(step.graph(*batch).variables):
        raise ValueError(
            "the step reaches Variables through the globals of a function or class of an imported module, and those "
            "are not sent to the workers; let the step pass the network to it, or compile a method of a Module"
        )
