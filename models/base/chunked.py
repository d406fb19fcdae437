"""From what users pass to a Table or Blocks: for an estimator's `fit`, and for a compiled step of their own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import clone

import graphdl as gd

from . import rules
from .batches import gather, split_plan
from .blocks import Blocks, Data, Part
from .shards import Local, Shards, is_dask, length
from .table import Epoch, Table, Turn
from .training import Snapshot, host_generator, make_generator, train
from .validation import check_rows, check_target_order, check_weights, first_look, refuse_dask


class Checked(NamedTuple):
    X: Any
    y: np.ndarray
    weights: np.ndarray


Encoder = Callable[[Any], Any]
"""It replaces a chunk's checked `y` and `weights` by those of training."""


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
    is_part: bool = False,
    epochs: Callable[[int], int] | None = None,
    read_rows: Callable[..., Any] | None = None,
    has_targets: bool = True,
    **labels: Any,
) -> Data:
    """Checked rows, targets and weights. With `reset` the model records the columns. Rows of weight 0 do not count.

    The targets are read by the model's `_check_y` and `_encoder(shards, **labels)`; without `has_targets` they are 0.
    A Dask collection is mixed for `epochs(rows)` passes, if given. What `is_part` of a longer training must be in
    memory, and may have no weight at all.
    """

    def check(model: Any, reset: bool, X: Any, y: Any, sample_weight: Any) -> Checked:
        X = (read_rows or partial(check_rows, allow_nan=model._accepts_nan))(model, X, reset=reset)
        y = model._check_y(y, X.shape[0]) if has_targets else np.zeros(X.shape[0], np.int64)
        return Checked(X, y, check_weights(sample_weight, X.shape[0], partial=True))

    if is_part:
        refuse_dask(model, X)
    shards = open_chunks(model, check, reset, X, y if has_targets else None, sample_weight=sample_weight)
    check_weights(shards.collect(lambda part: part.weights.any()), len(shards.chunks), partial=is_part)
    if has_targets:
        shards.update(model._encoder(shards, **labels))
        if not (is_part or any(shards.collect(lambda part: part.weights.any()))):
            raise ValueError("class_weight is zero in every row")
    size, shuffle = int(model.batch_size), getattr(model, "shuffle", True)

    def as_table(part: Part) -> Table:
        X, y, weights = part
        return Table(X, y, weights, np.flatnonzero(weights), size, shuffle)

    if not is_dask(X):
        return as_table(*shards.chunks)
    rows = shards.update(_weighty).total(lambda part: length(*part))
    blocks = (
        Blocks.mixed(shards, size, epochs(rows), model._generator) if epochs and shuffle else Blocks.in_order(shards)
    )
    return blocks.viewed(as_table)


def _weighty(part: Checked) -> Part:
    return tuple(part if part.weights.all() else (x[np.flatnonzero(part.weights)] for x in part))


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
    for name, value in {"epochs": epochs, "batch_size": batch_size}.items():
        rules.check(name, value, rules.COMMON[name])
    generator, variables = make_generator(random_state), Original(step).variables
    shards = open_rows(_as_arrays, arrays[0], **{f"array {i}": x for i, x in enumerate(arrays[1:], 2)})
    blocks = Blocks.mixed(shards, batch_size, epochs, generator)
    size = min(int(batch_size), blocks.total(lambda part: length(*part), min))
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


def _run_step(size: int, turn: Turn, part: Part) -> Epoch:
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
