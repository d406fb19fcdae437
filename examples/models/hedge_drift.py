"""Hedge backpropagation and the baselines of its paper on drifting streams, test-then-train.

python examples/models/hedge_drift.py            CD1 and CD2 at the paper's 4,500,000 rows
python examples/models/hedge_drift.py --quick    500,000 rows
python examples/models/hedge_drift.py --quick --streams syn8 --methods hedge-11 hedge-29 depth-12 depth-30

hedge-N has N hidden layers, each with a head. The number of any other method counts its layers of weights.
"""

import argparse
import math
import re
from itertools import pairwise
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import graphdl as gd
from graphdl import nn, optim
from graphdl.models import HedgeClassifier
from graphdl.models.datasets import make_cd1, make_cd2, make_syn8
from graphdl.models.hedge import plot_alpha

STREAMS = {"cd1": make_cd1, "cd2": make_cd2, "syn8": make_syn8}
METHODS = ["hedge-19", *(f"depth-{n}" for n in (2, 3, 4, 8, 16, 20))]
METHODS += ["momentum-20", "nesterov-20", "highway-19", "linear", "fourier"]
WINDOWS = {"0-0.5%": (0, 0.005), "10-15%": (0.1, 0.15), "60-80%": (0.6, 0.8), "all": (0, 1)}
WIDTH, CLASSES, RATE, QUICK_ROWS, FOURIER_FEATURES, PLOT_POINTS = 100, 2, 0.01, 500_000, 1000, 90


def dense(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Highway(nn.Module):
    def __init__(self) -> None:
        self.transform, self.gate = dense(WIDTH, WIDTH), dense(WIDTH, WIDTH)

    def forward(self, h: gd.Tensor) -> gd.Tensor:
        gate = gd.sigmoid(self.gate(h))
        return gate * nn.relu(self.transform(h)) + (1 - gate) * h


class FourierFeatures(nn.Module):
    """A fixed map whose inner products approach the Gaussian kernel exp(-|a - b|^2 / (2 * inputs))."""

    def __init__(self, inputs: int) -> None:
        self.frequencies = gd.random.normal((inputs, FOURIER_FEATURES), scale=inputs**-0.5)
        self.phases = gd.random.uniform(FOURIER_FEATURES, 0, 2 * math.pi)

    def forward(self, x: gd.Tensor) -> gd.Tensor:
        return math.sqrt(2 / FOURIER_FEATURES) * gd.cos(x @ self.frequencies + self.phases)


def baseline(kind: str, depth: int, inputs: int) -> tuple[nn.Module, optim.Optimizer]:
    if kind == "fourier":
        net = nn.Sequential(FourierFeatures(inputs), dense(FOURIER_FEATURES, CLASSES))
        return net, optim.SGD(net.parameters(), lr=10 * RATE)  # its features have length 1, the others' about 7
    if kind == "highway":
        net = nn.Sequential(dense(inputs, WIDTH), nn.relu, *(Highway() for _ in range(depth - 2)))
        net.append(dense(WIDTH, CLASSES))
    else:
        sizes = [inputs, *[WIDTH] * (depth - 1), CLASSES]
        net = nn.Sequential(*[part for shape in pairwise(sizes) for part in (dense(*shape), nn.relu)][:-1])
    if kind in ("momentum", "nesterov"):
        return net, optim.SGD(net.parameters(), lr=0.001, momentum=0.3, nesterov=kind == "nesterov")
    return net, optim.SGD(net.parameters(), lr=RATE)


def run_baseline(net: nn.Module, opt: optim.Optimizer, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    @gd.compile
    def step(row: gd.Tensor, label: gd.Tensor) -> gd.Tensor:
        scores = net(row)
        nn.cross_entropy(scores, label).backward()
        opt.step()
        return gd.argmax(scores)

    return step.scan(X, y).numpy()


def paper_hedge(depth: int, seed: int) -> HedgeClassifier:
    return HedgeClassifier(
        (WIDTH,) * depth,
        learning_rate=RATE,
        beta=0.99,
        smoothing=0.2,
        loss_scaling="minmax",
        input_head=False,
        init="glorot",
        scale=False,
        random_state=seed,
    )


def compare(name: str, X: np.ndarray, y: np.ndarray, options: argparse.Namespace) -> None:
    rows, errors = len(y), {}
    figure, (above, below) = plt.subplots(2, sharex=True, figsize=(11, 8), layout="constrained")
    above.set_prop_cycle(color=[*plt.get_cmap("Paired").colors[:10], "tab:brown"])
    edges = np.unique(np.linspace(0, rows, PLOT_POINTS + 1).astype(int))
    print(f"\n{f'{name}, {rows:,} rows: error in %':<36}" + "".join(f"{window:>9}" for window in WINDOWS))
    for method in options.methods:
        kind, _, depth = method.partition("-")
        if kind == "hedge":
            model = paper_hedge(int(depth), options.seed)
            wrong = model.test_then_train(X, y, classes=range(CLASSES)) != y
            if not below.has_data():
                plot_alpha(model, below).set_title(method)
        else:
            gd.random.seed(options.seed)
            wrong = run_baseline(*baseline(kind, int(depth or 1), X.shape[1]), X, y) != y
        errors[method] = 100 * wrong.mean()
        parts = [wrong[int(start * rows) : math.ceil(stop * rows)] for start, stop in WINDOWS.values()]
        print(f"{method:<36}" + "".join(f"{100 * part.mean():>9.2f}" for part in parts), flush=True)
        style = {"color": "black", "zorder": 3} if kind == "hedge" else {}
        windowed = 100 * np.add.reduceat(wrong, edges[:-1], dtype=int) / np.diff(edges)
        above.plot((edges[1:] + edges[:-1]) / 2, windowed, label=method, **style)

    if "hedge-19" in errors and (fixed := [method for method in errors if method.startswith("depth")]):
        for rival in dict.fromkeys([min(fixed, key=errors.__getitem__), fixed[-1]]):
            print(f"{rival} minus hedge-19: {errors[rival] - errors['hedge-19']:+.2f} points")
    above.set(title=name, ylabel="error in the window (%)", xlim=(0, rows))
    figure.legend(*above.get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path := options.output / f"hedge_{name.lower()}.png")
    print(f"wrote {path}")


def method_name(text: str) -> str:
    if not re.fullmatch(r"linear|fourier|(hedge|depth|momentum|nesterov|highway)-[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not like any of {', '.join(METHODS)}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rows", type=int, help="the length of each stream; 3000 takes seconds")
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=["cd1", "cd2"])
    parser.add_argument("--methods", nargs="+", type=method_name, default=METHODS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the plots")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    rows = options.rows or (QUICK_ROWS if options.quick else None)
    for name in options.streams:
        size = {"n_samples": rows} if rows else {}
        compare(name.upper(), *STREAMS[name](**size, random_state=options.seed), options)


if __name__ == "__main__":
    main()
