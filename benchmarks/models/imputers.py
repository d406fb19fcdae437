"""RBMImputer and RBM.impute at their defaults on raw tables, beside KNNImputer on standardised columns.

A share of all values is removed at random. Each imputer is fitted on 70% of the rows, gaps and all, and fills the rest.
The error is the root mean square over the gaps, in standard deviations of each column. It needs the `bench` extra.
"""

import argparse
import ast
from typing import Any

import numpy as np
from default_sets import HALVES
from defaults import split
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.preprocessing import StandardScaler

from graphdl.models import RBM, RBMImputer

NAMES = "mean", "KNNImputer", "RBM.impute", "RBMImputer"


def fill(name: str, X: np.ndarray, X_test: np.ndarray, seed: int, arguments: dict[str, Any]) -> np.ndarray:
    if name == "RBM.impute":
        return RBM(random_state=seed).fit(X).impute(X_test)
    if name == "RBMImputer":
        return RBMImputer(random_state=seed, **arguments).fit(X).transform(X_test)
    scaler, imputer = StandardScaler().fit(X), KNNImputer() if name == "KNNImputer" else SimpleImputer()
    return scaler.inverse_transform(imputer.fit(scaler.transform(X)).transform(scaler.transform(X_test)))


def errors(data: Any, task: str, seed: int, options: argparse.Namespace) -> list[float]:
    X, truth = split(data, task, seed)[:2]
    random, deviations = np.random.default_rng(seed), np.vstack([X, truth]).std(0)
    X, X_test = (np.where(random.random(rows.shape) < options.missing, np.nan, rows) for rows in (X, truth))
    guesses = [fill(name, X, X_test, seed, options.arguments) for name in options.models]
    misses = [(guess - truth) / np.where(deviations > 0, deviations, np.inf) for guess in guesses]
    return [np.mean(miss[np.isnan(X_test)] ** 2) ** 0.5 for miss in misses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--missing", type=float, default=0.2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arguments", type=ast.literal_eval, default={}, help="a dict, to try other values")
    options = parser.parse_args()
    print(" " * 16 + "".join(f"{name:>12}" for name in options.models))
    for entry in HALVES[options.half]:
        data = None if entry.task == "texts" else entry.load()
        if data is not None and np.shape(data[0])[1] > 1:
            means = np.mean([errors(data, entry.task, seed, options) for seed in range(options.seeds)], 0)
            print(f"{entry.name:16}" + "".join(f"{error:12.3f}" for error in means), flush=True)


if __name__ == "__main__":
    main()
