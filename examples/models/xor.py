"""XOR: no line separates it, and one hidden layer does."""

import argparse
from typing import Any

import numpy as np

from graphdl.models import LinearClassifier, MLPClassifier


def plot(models: list[Any], X: list[list[int]], y: list[int], path: str) -> None:
    """The probability of class 1 around the four points."""
    from matplotlib.figure import Figure

    figure, axis = Figure(figsize=(6, 2.7), layout="constrained"), np.linspace(-0.3, 1.3, 80)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    colours = {"cmap": "coolwarm", "vmin": 0, "vmax": 1}
    for panel, model in zip(figure.subplots(1, 2), models):
        chances = panel.pcolormesh(axis, axis, model.predict_proba(grid)[:, 1].reshape(80, 80), **colours)
        panel.scatter(*np.transpose(X), c=y, s=70, edgecolors="black", **colours)
        panel.set(title=type(model).__name__, xticks=[0, 1], yticks=[0, 1])
    figure.colorbar(chances, label="probability of class 1")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="changes nothing: this example is always quick")
    parser.add_argument("--plot", help="where to write a picture of what the models learned")
    options = parser.parse_args()

    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    print(f"{'rows':18}{X}\n{'labels':18}{y}")
    models = [LinearClassifier(random_state=0), MLPClassifier(random_state=0)]
    for model in models:
        model.fit(X, y)
        chances = model.predict_proba(X)[:, 1].round(2).tolist()
        print(
            f"{type(model).__name__:18}{model.predict(X).tolist()}  accuracy {model.score(X, y):4.0%}  P(1) {chances}"
        )
    if options.plot:
        plot(models, X, y, options.plot)


if __name__ == "__main__":
    main()
