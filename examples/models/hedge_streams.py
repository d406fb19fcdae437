"""HedgeClassifier at its defaults beside river's models: test-then-train accuracy from raw features.

It needs the river and data extras. `--quick` keeps to the short streams, which need no download.
"""

import argparse
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from river import forest, linear_model, optim, preprocessing, tree
from sklearn import datasets

from graphdl.models import HedgeClassifier
from graphdl.models.datasets import load_elec2, load_weather

SHORT_ROWS = 1000
LINEAR_RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
Events = list[tuple[dict[int, float], int]]


def shuffled(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.default_rng(0).permutation(len(y))[:SHORT_ROWS]
    return X[order], y[order]


REAL = {"Elec2": load_elec2, "Weather": load_weather}
SHORT = {
    "digits": lambda: shuffled(*datasets.load_digits(return_X_y=True)),
    "cancer": lambda: shuffled(*datasets.load_breast_cancer(return_X_y=True)),
    "moons": lambda: datasets.make_moons(SHORT_ROWS, noise=0.15, random_state=0),
    "rings": lambda: datasets.make_gaussian_quantiles(n_samples=SHORT_ROWS, n_classes=3, random_state=0),
}


def accuracy(model: Any, events: Events) -> float:
    """No prediction, as at the first event, counts as a wrong one."""
    right = 0
    for x, y in events:
        right += model.predict_one(x) == y
        model.learn_one(x, y)
    return right / len(events)


def tuned_linear(events: Events) -> float:
    """Its rate is the best on the first fifth of the stream."""
    kind = linear_model.LogisticRegression if len({y for _, y in events}) == 2 else linear_model.SoftmaxRegression

    def linear(rate: float) -> Any:
        return preprocessing.StandardScaler() | kind(optim.SGD(rate))

    best = max(LINEAR_RATES, key=lambda rate: accuracy(linear(rate), events[: len(events) // 5]))
    return accuracy(linear(best), events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    contenders: dict[str, Callable[[Events], float]] = {
        "HedgeClassifier": lambda events: accuracy(HedgeClassifier(random_state=options.seed), events),
        "adaptive forest": lambda events: accuracy(forest.ARFClassifier(seed=options.seed), events),
        "adaptive tree": lambda events: accuracy(tree.HoeffdingAdaptiveTreeClassifier(seed=options.seed), events),
        "tuned linear": tuned_linear,
        "last label": lambda events: sum(a[1] == b[1] for a, b in pairwise(events)) / len(events),
    }
    print(f"{'accuracy in %':<14}{'rows':>7}" + "".join(f"{name:>17}" for name in contenders))
    for name, load in (SHORT if options.quick else REAL | SHORT).items():
        X, y = load()
        events = [(dict(enumerate(row)), label) for row, label in zip(X.tolist(), y.tolist())]
        scores = "".join(f"{100 * score(events):>17.1f}" for score in contenders.values())
        print(f"{name:<14}{len(y):>7}{scores}", flush=True)


if __name__ == "__main__":
    main()
