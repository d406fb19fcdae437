"""Which depth is in use, as a plot. It needs matplotlib: pip install 'graphdl[plot]'."""

from typing import Any

import numpy as np

from .estimator import HedgeEstimator


def plot_alpha(model: HedgeEstimator, ax: Any = None) -> Any:
    """Draw `model.alpha_history_` as a map of events against depth, with the mean depth on top.

    Parameters
    ----------
    model : HedgeClassifier or HedgeRegressor
        A model that has learned from some events.
    ax : matplotlib Axes or None
        Where to draw. None makes a new figure.

    Returns
    -------
    matplotlib Axes
    """
    import matplotlib.pyplot as plt
    from matplotlib.ticker import MaxNLocator

    (events, alpha), depths = model.alpha_history_, model.depths_
    ax = ax or plt.subplots(layout="constrained")[1]
    edges = np.append(0, events)
    mesh = ax.pcolormesh(edges, np.append(depths, depths[-1] + 1) - 0.5, alpha.T, vmin=0, cmap="Blues")
    ax.stairs(alpha @ depths, edges, baseline=None, color="tab:orange", label="mean depth")
    ax.set(xlabel="events", ylabel="hidden layers under the head")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(loc="upper right")
    ax.figure.colorbar(mesh, ax=ax, label="alpha")
    return ax
