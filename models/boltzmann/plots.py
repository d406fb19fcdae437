"""Pictures of filters, samples and learning curves. They need matplotlib, from the `plot` extra."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, check_is_fitted

from ..base import rules

__all__ = ["plot_filters", "plot_learning_curves", "plot_samples"]


def plot_samples(rows: Any, shape: tuple[int, int] | None = None, *, columns: int | None = None, ax: Any = None) -> Any:
    """Draw rows as a grid of images on one grey scale, and return the axes.

    Parameters
    ----------
    rows : array of shape (n_images, height * width)
        The images. A NaN is left blank.
    shape : (int, int)
        The height and width of an image. None takes it for a square.
    columns : int
        The number of images side by side. None makes the grid about square.
    ax : matplotlib Axes
        Where to draw. None makes a new figure.
    """
    return _show(check_array(rows, dtype=np.float64, ensure_all_finite="allow-nan"), shape, columns, ax, cmap="gray_r")


def plot_filters(
    model: Any, shape: tuple[int, int] | None = None, *, count: int = 100, columns: int | None = None, ax: Any = None
) -> Any:
    """Draw the weights of units of the first hidden layer as images, and return the axes.

    Each is scaled by itself, and red is positive. They are drawn as they act on scaled input, or a column that hardly
    varies would outshine the rest.

    Parameters
    ----------
    model : RBM, DBN, DBNClassifier or DBNRegressor
        A fitted model.
    count : int
        The number of units to draw, from the first.
    shape, columns, ax
        As in `plot_samples`.
    """
    check_is_fitted(model)
    rules.check("count", count, rules.integer(1))
    weights = model._stack.machines[0].weights.numpy()[: model.n_features_in_].T[:count]
    weights = weights / np.abs(weights).max(1, keepdims=True).clip(1e-30)
    return _show(weights, shape, columns, ax, cmap="RdBu_r", vmin=-1, vmax=1)


def plot_learning_curves(model: Any) -> Any:
    """A new figure with the loss of each epoch of a fitted `model`, and a panel for each stage of training."""
    from matplotlib import pyplot, ticker

    check_is_fitted(model)
    stages = [(name, list(group)) for name, group in itertools.groupby(model.history_, lambda x: x.get("stage", ""))]
    figure, axes = pyplot.subplots(1, len(stages), figsize=(3.2 * len(stages), 3), squeeze=False, layout="constrained")
    for ax, (name, records) in zip(axes[0], stages):
        for key, label in ("loss", "training"), ("validation_loss", "validation"):
            if key in records[0]:
                ax.plot([x["epoch"] for x in records], [x[key] for x in records], ".-", label=label)
        ax.set(title=name, xlabel="epoch")
        ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
        if len(ax.lines) > 1:
            ax.legend()
    axes[0, 0].set_ylabel("loss")
    return figure


def _show(rows: np.ndarray, shape: tuple[int, int] | None, columns: int | None, ax: Any, **colours: Any) -> Any:
    from matplotlib import pyplot

    count, size = rows.shape
    height, width = shape or (math.isqrt(size),) * 2
    if height * width != size:
        raise ValueError(f"rows of {size} values are not images of {height} x {width}; pass shape=(height, width)")
    columns = math.ceil(math.sqrt(count)) if columns is None else rules.check("columns", columns, rules.integer(1))
    tiles = np.pad(rows.reshape(-1, height, width), ((0, -count % columns), (0, 1), (0, 1)), constant_values=np.nan)
    grid = tiles.reshape(-1, columns, height + 1, width + 1).swapaxes(1, 2).reshape(-1, columns * (width + 1))
    ax = ax or pyplot.subplots(layout="constrained")[1]
    ax.imshow(grid[:-1, :-1], interpolation="nearest", **colours)
    ax.set(xticks=[], yticks=[], facecolor="0.7")  # it shows between the tiles, and through missing values
    return ax
