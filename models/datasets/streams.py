"""Streams for test-then-train evaluation: two real ones, and generators of the three in the Hedge paper."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from pathlib import Path

import numpy as np
from sklearn.datasets import fetch_openml

import graphdl as gd
from graphdl import nn

from .files import Split, expecting, fetch, local_file, read_table

ELEC2_FEATURES = ("date", "day", "period", "nswprice", "nswdemand", "vicprice", "vicdemand", "transfer")
ELEC2_OPENML_ID = 151
WEATHER_URL = "https://raw.githubusercontent.com/scikit-multiflow/streaming-datasets/master/weather.csv"
WEATHER_CHECKSUM = "sha256:3c38f05bdc5c4cb115f122414c66976e3662c875d96d7199d9e47fc46aff150e"
_ELEC2_ROWS, _WEATHER_ROWS = 45_312, 18_159
_FEATURES, _WIDTH, _BLOCK = 50, 100, 8192


def load_elec2() -> Split:
    """`X, y`: 45,312 half hours of the New South Wales electricity market, in time order (Harries, Gama and Bifet).

    X has the float64 columns `ELEC2_FEATURES`. y is 1 where the price is up on the day's moving average, else 0.
    """
    name = "elec2/electricity.csv.gz"
    if path := local_file(name):
        return _read_stream(path, "Elec2", _ELEC2_ROWS, [*ELEC2_FEATURES, "class"], ["DOWN", "UP"])
    try:
        X, y = fetch_openml(data_id=ELEC2_OPENML_ID, return_X_y=True, as_frame=False, parser="liac-arff")
    except OSError as error:
        raise OSError(
            f"could not download Elec2 ({error}); get data set {ELEC2_OPENML_ID} of openml.org by other means and save "
            f"it as a gzipped CSV file with a header, FOLDER/{name}, with the environment variable GRAPHDL_DATA=FOLDER"
        ) from None
    X[:, ELEC2_FEATURES.index("day")] += 1  # a nominal column comes as positions among its values, 1 to 7
    return X, (y == "UP").astype(np.int64)


def load_weather() -> Split:
    """`X, y`: 18,159 days at a station in Nebraska, in time order (NOAA; prepared by Elwell and Polikar).

    X has eight unscaled float64 measurements. y is 1 for rain, else 0.
    """
    path = fetch("weather/weather.csv", WEATHER_URL, WEATHER_CHECKSUM)
    return _read_stream(path, "Weather", _WEATHER_ROWS, [*(f"feat_{i}" for i in range(1, 9)), "target"], ["0", "1"])


def _read_stream(path: Path, title: str, rows: int, columns: list[str], labels: list[str]) -> Split:
    with expecting(path, f"the {title} table"):
        if len(table := read_table(path, columns, {columns[-1]: labels.index})) != rows:
            raise ValueError(f"it should have a header and {rows} rows, not {len(table)}")
    return table[:, :8].copy(), table[:, 8].astype(np.int64)


def make_syn8(n_samples: int = 5_000_000, *, noise: float = 0.0, random_state: int | None = 0) -> Split:
    """`X, y`: 50 standard normal float32 features, labelled 0 or 1 by a random network of 8 hidden layers.

    The classes are about equally common.

    Parameters
    ----------
    n_samples : int, default=5_000_000
        The number of rows.
    noise : float, default=0.0
        The chance that a label is flipped.
    random_state : int, default=0
        The seed of the network, the rows and the flips.

    Examples
    --------
    >>> from graphdl.models.datasets import make_syn8
    >>> X, y = make_syn8(100)
    >>> X.shape, sorted(set(y.tolist()))
    ((100, 50), [0, 1])
    """
    return _make_stream(n_samples, [8], [0], noise, random_state)


def make_cd1(n_samples: int = 4_500_000, *, noise: float = 0.0, random_state: int | None = 0) -> Split:
    """As `make_syn8`, but another such network labels the middle third, and then the first one returns."""
    return _make_stream(n_samples, [8, 8], [0, 1, 0], noise, random_state)


def make_cd2(n_samples: int = 4_500_000, *, noise: float = 0.0, random_state: int | None = 0) -> Split:
    """As `make_syn8`, but each third has a network of its own, with 8, 6 and 8 hidden layers."""
    return _make_stream(n_samples, [8, 6, 8], [0, 1, 2], noise, random_state)


def _make_stream(rows: int, depths: Sequence[int], order: Sequence[int], noise: float, seed: int | None) -> Split:
    if not isinstance(rows, Integral) or rows < 1:
        raise ValueError(f"n_samples must be an integer of at least 1, not {rows!r}")
    if not 0 <= noise <= 1:
        raise ValueError(f"noise is the chance of a flipped label, in [0, 1], not {noise!r}")
    for_concepts, for_rows, for_flips = np.random.default_rng(seed).spawn(3)
    concepts = [_Concept(depth, for_concepts) for depth in depths]
    X, y = for_rows.standard_normal((rows, _FEATURES), np.float32), np.empty(rows, np.int64)
    for part, concept in enumerate(order):
        start, stop = rows * part // len(order), rows * (part + 1) // len(order)
        for first in range(start, stop, _BLOCK):
            block = slice(first, min(first + _BLOCK, stop))
            y[block] = concepts[concept].scores(X[block]) > concepts[concept].threshold
    return X, y ^ (for_flips.random(rows) < noise)


class _Concept:
    """A ReLU network with no biases. Its threshold is its median: at 0, most such networks give nearly one class."""

    def __init__(self, depth: int, rng: np.random.Generator) -> None:
        sizes = [_FEATURES, *[_WIDTH] * depth, 1]
        self.weights = [gd.tensor(rng.normal(0, (2 / m) ** 0.5, (m, n)), "float32") for m, n in pairwise(sizes)]
        self.threshold = np.median(self.scores(rng.standard_normal((_BLOCK, _FEATURES), np.float32)))

    def scores(self, X: np.ndarray) -> np.ndarray:
        h = gd.tensor(X)
        for weight in self.weights[:-1]:
            h = nn.relu(h @ weight)
        return (h @ self.weights[-1]).numpy()[:, 0]
