"""graphdl's MLPs at their defaults on raw columns, beside scikit-learn's StandardScaler + MLP at theirs."""

import argparse
import time
import warnings

import numpy as np
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import mean_squared_error, zero_one_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from graphdl.models import MLPClassifier, MLPRegressor
from graphdl.models.datasets import load_abalone


def compare(title, train, test, ours, theirs, error, seeds):
    print(f"{title}: mean and standard deviation over {seeds} seeds")
    makers = {
        "graphdl": lambda seed: ours(random_state=seed),
        "scikit-learn": lambda seed: make_pipeline(StandardScaler(), theirs(random_state=seed)),
    }
    for name, make in makers.items():
        start = time.perf_counter()
        errors = [error(test[1], make(seed).fit(*train).predict(test[0])) for seed in range(seeds)]
        seconds = (time.perf_counter() - start) / seeds
        print(f"  {name:14}{np.mean(errors):6.2f} +- {np.std(errors):.2f}   {seconds:.2f} s a fit")


def percent_wrong(labels, predictions):
    return 100 * zero_one_loss(labels, predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two seeds, on digits only, which needs no download")
    quick = parser.parse_args().quick
    seeds = 2 if quick else 10
    warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")

    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, random_state=0, stratify=y)
    digits = (X_train, y_train), (X_test, y_test)
    compare("Digits, test error in %", *digits, MLPClassifier, neural_network.MLPClassifier, percent_wrong, seeds)
    if not quick:
        title = "Abalone, test mean squared error"
        compare(title, *load_abalone(), MLPRegressor, neural_network.MLPRegressor, mean_squared_error, seeds)


if __name__ == "__main__":
    main()
