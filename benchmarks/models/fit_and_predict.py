"""The time of `fit` and `predict` of every estimator at its defaults, beside its nearest peer in scikit-learn.

Each model is timed in a process of its own, so its times include compilation, but not imports. "predict" is the first
call on all rows (`transform` for a transformer), and "one row" is the median of later calls. The data is synthetic:
tables of 20 columns, and documents of about 20 words out of 2,000. "score" is the accuracy or R² on 1,000 new rows.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import datasets, decomposition, feature_selection, impute, linear_model, neural_network
from sklearn.base import is_classifier, is_regressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from graphdl import models

TEST_ROWS, WORDS, TOPICS = 1000, 2000, 5


def classes(rows: int) -> tuple[Any, Any]:
    return datasets.make_classification(rows, 20, n_informative=10, n_classes=3, random_state=0)


def numbers(rows: int) -> tuple[Any, Any]:
    return datasets.make_friedman1(rows, 20, noise=1.0, random_state=0)


def bits(rows: int) -> tuple[Any, Any]:
    X, y = classes(rows)
    return (X > 0).astype(float), y


def gaps(rows: int) -> tuple[Any, Any]:
    X, y = classes(rows)
    return np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X), y


def documents(rows: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The word numbers of each document, and the topic that they were drawn from."""
    random = np.random.default_rng(0)
    topics, y = random.dirichlet(np.full(WORDS, 0.3), TOPICS).cumsum(1), random.integers(TOPICS, size=rows)
    return [topics[topic, :-1].searchsorted(random.random(1 + random.poisson(19))) for topic in y], y


def counts(rows: int) -> tuple[Any, Any]:
    ids, y = documents(rows)
    places = np.repeat(np.arange(rows), list(map(len, ids))), np.concatenate(ids)
    return sparse.csr_matrix((np.ones(len(places[0])), places), (rows, WORDS)), y


def tokens(rows: int) -> tuple[Any, Any]:
    ids, y = documents(rows)
    return [tuple(f"w{i}" for i in document) for document in ids], y


def tagged(rows: int) -> tuple[Any, Any]:
    sentences, _ = tokens(rows)
    return sentences, [[word[-1] for word in sentence] for sentence in sentences]


def bag_of_words() -> Any:
    return make_pipeline(TfidfVectorizer(analyzer=list), linear_model.LogisticRegression())


class WordTagger:
    """scikit-learn has no tagger, so this is logistic regression on each word alone."""

    def fit(self, X: Any, y: Any) -> Any:
        words = FunctionTransformer(lambda sentences: [[word] for sentence in sentences for word in sentence])
        self.predict = make_pipeline(words, bag_of_words()).fit(X, np.concatenate(y)).predict
        return self


RBM_PEER = partial(neural_network.BernoulliRBM, 100)
TOPIC_PEER = partial(decomposition.LatentDirichletAllocation, 50)
TASKS: dict[str, tuple[Callable[[int], Any], Callable[[], Any]]] = {
    "LinearClassifier": (classes, linear_model.LogisticRegression),
    "MLPClassifier": (classes, neural_network.MLPClassifier),
    "MLPRegressor": (numbers, neural_network.MLPRegressor),
    "HedgeClassifier": (classes, partial(neural_network.MLPClassifier, (128, 64, 64))),
    "HedgeRegressor": (numbers, partial(neural_network.MLPRegressor, hidden_layer_sizes=(128, 64, 64))),
    "RBM": (bits, RBM_PEER),
    "DBN": (bits, lambda: make_pipeline(RBM_PEER(), RBM_PEER())),
    "RBMImputer": (gaps, impute.KNNImputer),
    "DBNClassifier": (classes, partial(neural_network.MLPClassifier, (100, 100))),
    "DBNRegressor": (numbers, partial(neural_network.MLPRegressor, hidden_layer_sizes=(100, 100))),
    "DSNClassifier": (classes, neural_network.MLPClassifier),
    "DSNRegressor": (numbers, neural_network.MLPRegressor),
    "DSNRanker": (classes, neural_network.MLPRegressor),
    "StumpSelector": (bits, partial(feature_selection.SelectKBest, feature_selection.mutual_info_classif)),
    "ReplicatedSoftmax": (counts, TOPIC_PEER),
    "OverReplicatedSoftmax": (counts, TOPIC_PEER),
    "TextClassifier": (tokens, bag_of_words),
    "TreeClassifier": (tokens, bag_of_words),
    "SequenceTagger": (tagged, WordTagger),
}
"""The data and the peer of each estimator."""


def measure(name: str, library: str, rows: int, clock: Callable[[], float]) -> dict[str, float]:
    def seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
        start = clock()
        function(*arguments, **options)
        return clock() - start

    warnings.filterwarnings("ignore", module="sklearn")
    np.random.seed(0)  # both libraries take their seeds from here
    make_data, make_peer = TASKS[name]
    X, y = make_data(rows + TEST_ROWS)
    model = getattr(models, name)() if library == "graphdl" else make_peer()
    queries = {"qid": np.arange(rows) // 20} if isinstance(model, models.DSNRanker) else {}
    fit = seconds(model.fit, X[:rows], y[:rows], **queries)
    predict = model.predict if hasattr(model, "predict") else model.transform
    times = {"fit": fit, "predict": seconds(predict, X[:rows])}
    times["one row"] = float(np.median([seconds(predict, X[i : i + 1]) for i in range(51)]))
    scores = make_data in (classes, numbers, tokens) and name != "DSNRanker"
    scores = scores and (is_classifier(model) or is_regressor(model))
    return times | {"score": model.score(X[rows:], y[rows:]) if scores else np.nan}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS), metavar="NAME")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--libraries", nargs="+", choices=["graphdl", "peer"], default=["graphdl", "peer"])
    parser.add_argument(
        "--cpu-time", action="store_true", help="count processor time, for one thread on a busy machine"
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        clock = time.process_time if options.cpu_time else time.perf_counter
        print(json.dumps(measure(options.models[0], options.libraries[0], options.rows[0], clock)))
        return
    print(f"{'':31}{'rows':>7}{'fit, s':>10}{'predict, ms':>13}{'one row, ms':>13}{'score':>8}")
    for name in options.models:
        for rows in options.rows:
            for library in options.libraries:
                command = [sys.executable, __file__, *sys.argv[1:], "--worker"]
                command += ["--models", name, "--rows", str(rows), "--libraries", library]
                r = json.loads(subprocess.check_output(command))
                times = f"{r['fit']:10.2f}{1e3 * r['predict']:13.1f}{1e3 * r['one row']:13.3f}"
                score = "" if np.isnan(r["score"]) else f"{r['score']:8.3f}"
                print(f"{name:23}{library:8}{rows:7}{times}{score}", flush=True)


if __name__ == "__main__":
    main()
