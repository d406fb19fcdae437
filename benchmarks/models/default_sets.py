"""Real tables and corpora as their sources give them, in two halves: one to choose defaults on, one to report."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from river import datasets as river_data
from sklearn import datasets as sklearn_data

from graphdl.models import datasets


class Set(NamedTuple):
    name: str
    task: str  # "classes", "numbers" or "texts"
    load: Callable[[], tuple[Any, Any]]


def from_sklearn(name: str, **options: Any) -> Callable[[], Any]:
    return lambda: getattr(sklearn_data, f"load_{name}")(return_X_y=True, **options)


def from_river(name: str, target: str | None = None) -> Callable[[], Any]:
    def load() -> Any:
        X, y = zip(*getattr(river_data, name)())
        return pd.get_dummies(pd.DataFrame(list(X))), [row[target] for row in y] if target else y

    return load


def from_statsmodels(name: str, target: Callable[[pd.DataFrame], Any], *dropped: str) -> Callable[[], Any]:
    def load() -> Any:
        import statsmodels.datasets

        table = getattr(statsmodels.datasets, name).load_pandas().data
        return pd.get_dummies(table.drop(columns=list(dropped))), target(table)

    return load


def relevant_documents() -> Any:
    X, relevance, _ = datasets.load_mq2008()[0]
    return X, relevance > 0


def newsgroups(parity: int) -> Any:
    """Every other group, so that the two halves share no post and no class."""
    texts, groups = datasets.load_newsgroups()[0]
    chosen = np.unique(groups, return_inverse=True)[1] % 2 == parity
    return np.array(texts, object)[chosen], groups[chosen]


def sentiment() -> Any:
    trees, stars = datasets.load_sst()[0]
    polar = np.asarray(stars) != 2
    return np.array([" ".join(tree.words()) for tree in trees], object)[polar], np.asarray(stars)[polar] > 2


HALVES = {
    "choose": [
        Set("iris", "classes", from_sklearn("iris")),
        Set("breast cancer", "classes", from_sklearn("breast_cancer")),
        Set("digits", "classes", from_sklearn("digits")),
        Set("bananas", "classes", from_river("Bananas")),
        Set("yeast", "classes", from_river("Yeast", "Class1")),
        Set("elec2", "classes", datasets.load_elec2),
        Set("party", "classes", from_statsmodels("anes96", lambda x: x.PID, "PID")),
        Set("mq2008", "classes", relevant_documents),
        Set("diabetes", "numbers", from_sklearn("diabetes", scaled=False)),
        Set("solar flares", "numbers", from_river("SolarFlare", "c-class-flares")),
        Set("chick weights", "numbers", from_river("ChickWeights")),
        Set("food spending", "numbers", from_statsmodels("engel", lambda x: x.foodexp, "foodexp")),
        Set("even newsgroups", "texts", lambda: newsgroups(0)),
        Set("sentiment", "texts", sentiment),
    ],
    "report": [
        Set("wine", "classes", from_sklearn("wine")),
        Set("phishing", "classes", from_river("Phishing")),
        Set("segments", "classes", from_river("ImageSegments")),
        Set("shuttle", "classes", from_river("Shuttle")),
        Set("weather", "classes", datasets.load_weather),
        Set("spoken digits", "classes", lambda: datasets.load_spoken_digits()[1][:2]),
        Set("affairs", "classes", from_statsmodels("fair", lambda x: x.affairs > 0, "affairs")),
        Set("travel", "classes", from_statsmodels("modechoice", lambda x: x.choice, "choice", "individual")),
        Set("abalone", "numbers", lambda: datasets.load_abalone()[0]),
        Set("approval", "numbers", from_river("TrumpApproval")),
        Set("doctor visits", "numbers", from_statsmodels("randhie", lambda x: x.mdvis, "mdvis")),
        Set(
            "schools",
            "numbers",
            from_statsmodels("star98", lambda x: x.NABOVE / (x.NABOVE + x.NBELOW), "NABOVE", "NBELOW"),
        ),
        Set("odd newsgroups", "texts", lambda: newsgroups(1)),
        Set("atis", "texts", lambda: datasets.load_atis()[0]),
    ],
}
