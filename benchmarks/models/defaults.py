"""Every supervised estimator, and RBM and DBN features, at their defaults on raw data, beside a linear model.

On tables the peer is scikit-learn's StandardScaler with LogisticRegression or Ridge. On texts it is TF-IDF with
LogisticRegression; table models get the same TF-IDF. A line is marked where the mean over the seeds is behind by more
than 0.03 in accuracy (0.04 for features), 0.07 in R², or 15% in log loss. Choose defaults with `--half choose` alone.
It needs the `bench` extra.
"""

import argparse
import ast
import time
from typing import Any

import numpy as np
from default_sets import HALVES, Set
from sklearn.base import is_classifier, is_regressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from graphdl import models

CLASSIFIERS = ["LinearClassifier", "MLPClassifier", "DBNClassifier", "DSNClassifier", "HedgeClassifier"]
MODELS = {
    "classes": [*CLASSIFIERS, "RBM", "DBN"],
    "numbers": ["MLPRegressor", "DBNRegressor", "DSNRegressor", "HedgeRegressor"],
    "texts": [*CLASSIFIERS, "TextClassifier", "TreeClassifier"],
}
MOST_ROWS, MOST_WORDS, LONGEST_TREE = 2000, 3000, 60


def split(data: tuple[Any, Any], task: str, seed: int) -> list[np.ndarray]:
    """70% and 30% of at most MOST_ROWS rows, less the classes that have under ten of them."""
    X, y = np.asarray(data[0], object if task == "texts" else np.float64), np.asarray(data[1])
    rows = np.random.default_rng(seed).permutation(len(y))[:MOST_ROWS]
    if task != "numbers":
        _, codes, counts = np.unique(y[rows], return_inverse=True, return_counts=True)
        rows = rows[counts[codes] >= 10]
    stratify = None if task == "numbers" else y[rows]
    return train_test_split(X[rows], y[rows], test_size=0.3, random_state=seed, stratify=stratify)


def make(name: str, task: str, seed: int, arguments: dict[str, Any]) -> Any:
    linear = Ridge() if task == "numbers" else LogisticRegression(max_iter=2000)
    tfidf = TfidfVectorizer(min_df=2, max_features=MOST_WORDS)
    if name == "peer":
        return make_pipeline(tfidf if task == "texts" else StandardScaler(), linear)
    model = getattr(models, name)(random_state=seed, **arguments)
    if not (is_classifier(model) or is_regressor(model)):
        return make_pipeline(model, linear)
    return make_pipeline(tfidf, model) if task == "texts" and name in CLASSIFIERS else model


def measure(name: str, task: str, data: Any, seed: int, arguments: dict[str, Any]) -> tuple[float, float]:
    """The score and the log loss on the test rows."""
    X, X_test, y, y_test = split(data, task, seed)
    if name == "TreeClassifier":  # with no parse, the words join from the left
        X, X_test = ([tuple(text.split()) for text in texts] for texts in (X, X_test))
    model = make(name, task, seed, arguments).fit(X, y)
    has_loss = task != "numbers" and name not in ("RBM", "DBN")
    return model.score(X_test, y_test), log_loss(y_test, model.predict_proba(X_test)) if has_loss else np.nan


def compare(entry: Set, names: list[str], seeds: int, arguments: dict[str, Any]) -> None:
    data = entry.load()
    if entry.task == "texts" and np.mean([len(text.split()) for text in data[0]]) > LONGEST_TREE:
        names = [name for name in names if name != "TreeClassifier"]
    peer = np.mean([measure("peer", entry.task, data, seed, {}) for seed in range(seeds)], 0)
    for name in names:
        start = time.process_time()
        score, loss = np.mean([measure(name, entry.task, data, seed, arguments) for seed in range(seeds)], 0)
        allowed = 0.07 if entry.task == "numbers" else 0.04 if name in ("RBM", "DBN") else 0.03
        behind = ["score"] * int(score < peer[0] - allowed) + ["log loss"] * int(loss > 1.15 * peer[1])
        losses = "" if np.isnan(loss) else f"{loss:9.3f}{peer[1]:7.3f}"
        seconds = (time.process_time() - start) / seeds
        print(
            f"{entry.name:16}{name:17}{score:7.3f}{peer[0]:7.3f}{losses:16}{seconds:8.1f}  {', '.join(behind)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--models", nargs="+", help="only these estimators")
    parser.add_argument("--sets", nargs="+", help="only the sets of these names or tasks")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arguments", type=ast.literal_eval, default={}, help="a dict, to try other values")
    options = parser.parse_args()
    print(f"{'':33}{'score':>7}{'peer':>7}{'log loss':>9}{'peer':>7}{'seconds':>8}  behind in")
    for entry in HALVES[options.half]:
        names = [name for name in MODELS[entry.task] if name in (options.models or [name])]
        if names and {entry.name, entry.task} & set(options.sets or [entry.name]):
            compare(entry, names, options.seeds, options.arguments)


if __name__ == "__main__":
    main()
