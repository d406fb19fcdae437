"""Hedge at its defaults beside river's models at theirs, test-then-train from raw features.

python benchmarks/models/hedge_rivals.py numbers    mean absolute error on river's bundled regression streams
python benchmarks/models/hedge_rivals.py missing    accuracy when 30% of the features are left out at random
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from river import datasets, forest, linear_model, neighbors, preprocessing, tree

from graphdl.models import HedgeClassifier, HedgeRegressor
from graphdl.models.datasets import load_elec2, load_weather

Events = list[tuple[dict[Any, float], Any]]


def numbered(load: Callable[[], Any]) -> Events:
    X, y = load()
    return [(dict(enumerate(row)), label) for row, label in zip(X.tolist(), y.tolist())]


def flares() -> Events:
    """Categories are named when present."""
    return [
        (dict((f"{k}={v}", 1) if isinstance(v, str) else (k, v) for k, v in x.items()), y["c-class-flares"])
        for x, y in datasets.SolarFlare()
    ]


NUMBERS: dict[str, Callable[[], Events]] = {
    "TrumpApproval": lambda: list(datasets.TrumpApproval()),
    "ChickWeights": lambda: list(datasets.ChickWeights()),
    "AirlinePassengers": lambda: [
        ({"day": x["month"].toordinal(), "month": x["month"].month}, y) for x, y in datasets.AirlinePassengers()
    ],
    "WaterFlow": lambda: [
        ({"time": x["Time"].timestamp(), "hour": x["Time"].hour}, y) for x, y in datasets.WaterFlow()
    ],
    "SolarFlare": flares,
}
CLASSES: dict[str, Callable[[], Events]] = {
    "Elec2": lambda: numbered(load_elec2),
    "Weather": lambda: numbered(load_weather),
    "Phishing": lambda: list(datasets.Phishing()),
    "ImageSegments": lambda: list(datasets.ImageSegments()),
    "Bananas": lambda: list(datasets.Bananas()),
}


def regressors(seed: int) -> dict[str, Any]:
    rivals = {
        "linear": linear_model.LinearRegression(intercept_lr=0.1),
        "neighbours": neighbors.KNNRegressor(engine=neighbors.LazySearch(window_size=100)),
        "tree": tree.HoeffdingAdaptiveTreeRegressor(seed=seed),
        "forest": forest.ARFRegressor(seed=seed),
    }
    scaled = {name: preprocessing.StandardScaler() | model for name, model in rivals.items()}
    return {"Hedge": HedgeRegressor(random_state=seed), **scaled}


def classifiers(seed: int) -> dict[str, Any]:
    return {"Hedge": HedgeClassifier(random_state=seed), "forest": forest.ARFClassifier(seed=seed)}


def with_gaps(events: Events, seed: int) -> Events:
    random = np.random.default_rng(seed)
    return [({name: value for name, value in x.items() if random.random() >= 0.3}, y) for x, y in events]


def mean_score(model: Any, events: Events, score: Callable[[Any, Any], float]) -> float:
    """Over all events but the first, before which nothing is known."""
    scores = []
    for x, y in events:
        scores.append(score(model.predict_one(x), y))
        model.learn_one(x, y)
    return float(np.mean(scores[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["numbers", "missing"])
    parser.add_argument("--rows", type=int, default=10_000, help="the most events of a stream")
    parser.add_argument("--models", nargs="+", help="only these")
    parser.add_argument("--streams", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, default=1, help="give the mean over this many seeds, of models and gaps")
    options = parser.parse_args()
    if options.task == "numbers":
        streams, make, prepare, score = (
            NUMBERS,
            regressors,
            lambda events, seed: events,
            lambda guess, y: abs(guess - y),
        )
    else:
        streams, make, prepare, score = CLASSES, classifiers, with_gaps, lambda guess, y: 100 * (guess == y)
    names = options.models or list(make(0))
    print(f"{'':18}" + "".join(f"{name:>12}" for name in names))
    for stream in options.streams or streams:
        events = streams[stream]()[: options.rows]
        scores = [
            np.mean([mean_score(make(seed)[name], prepare(events, seed), score) for seed in range(options.seeds)])
            for name in names
        ]
        print(f"{stream:18}" + "".join(f"{value:12.4g}" for value in scores), flush=True)


if __name__ == "__main__":
    main()
