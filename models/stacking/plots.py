"""The error of a deep stacking network against its depth. It needs matplotlib: pip install 'graphdl[plot]'."""

from typing import Any

from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted


def plot_depth(model: Any, ax: Any = None) -> Any:
    """Draw the training and development error after each module, and mark the depth that was kept.

    Parameters
    ----------
    model : DSNClassifier, DSNRegressor or DSNRanker
        A fitted network.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
    """
    from matplotlib import pyplot, ticker

    check_is_fitted(model)
    ax = ax or pyplot.subplots(layout="constrained")[1]
    depths = [record["module"] for record in model.history_]
    for key, label in ("error", "training"), ("validation_error", "development"):
        if key in model.history_[0]:
            ax.plot(depths, [record[key] for record in model.history_], marker="o", label=label)
    ax.axvline(model.n_modules_, color="grey", linestyle=":", label="depth kept")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    if is_classifier(model):
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    measure = f"1 - NDCG@{model.k}" if getattr(model, "has_queries_", False) else "mean squared error"
    ax.set(xlabel="modules", ylabel="error rate" if is_classifier(model) else measure)
    ax.legend()
    return ax
