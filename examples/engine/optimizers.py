"""Compare the optimisers on scikit-learn's handwritten digits, and plot their progress.

    python examples/engine/optimizers.py [--quick] [--plot optimizers.png]

Every optimiser trains the same network from the same weights on the same batches, once for each of several rates.
The rate with the lowest validation loss is plotted, and only that run sees the test set.
"""

import argparse
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import graphdl as gd
from graphdl import nn, optim

BATCH = 50
OPTIMIZERS = {
    "SGD": (optim.SGD, 0.3),
    "Momentum": (partial(optim.SGD, momentum=0.9), 0.1),
    "Nesterov": (partial(optim.SGD, momentum=0.9, nesterov=True), 0.1),
    "Adagrad": (optim.Adagrad, 0.1),
    "Adadelta": (optim.Adadelta, 3.0),
    "RMSprop": (optim.RMSprop, 0.003),
    "Adam": (optim.Adam, 0.01),
    "AdamW": (partial(optim.AdamW, weight_decay=0.1), 0.01),
}
"""Each rule, and the middle of the rates that are tried."""


def train(rule, rates, epochs, training, validation):
    """The best rate, its training and validation loss after each epoch, and its network."""
    gd.random.seed(0)
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    opt = rule(net.parameters())
    start = [(variable, variable.detach()) for variable in gd.checkpoint.variables([net, opt]).values()]

    @gd.compile
    def step(x, y):
        nn.cross_entropy(net(x), y).backward()
        opt.step()

    runs = []
    for rate in rates:
        for variable, value in start:
            variable.assign(value)
        opt.lr = rate  # a new rate needs no new program
        shuffler, losses = np.random.default_rng(0), []
        for _ in range(epochs):
            batches = shuffler.permutation(len(training[0])).reshape(-1, BATCH)
            step.scan(*(data[batches] for data in training))
            losses.append([nn.cross_entropy(net(x), y).item() for x, y in (training, validation)])
        runs.append((rate, np.array(losses), net.state_dict()))
    rate, losses, weights = min(runs, key=lambda run: np.nan_to_num(run[1][-1, 1], nan=np.inf))
    net.load_state_dict(weights)
    return rate, losses, net


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="three epochs, at one rate each")
    parser.add_argument("--plot", default="optimizers.png", help="where to write the plot")
    args = parser.parse_args()
    epochs, multiples = (3, [1]) if args.quick else (30, [0.1, 0.3, 1, 3, 10])

    x, y = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(x)), [1100, 1450])
    training, validation, test = [(np.float32(x[rows] / 16), y[rows]) for rows in parts]

    figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    print(f"{'optimiser':10} {'rate':>7} {'training loss':>14} {'validation loss':>16} {'test accuracy':>14}")
    for name, (rule, middle) in OPTIMIZERS.items():
        rate, losses, net = train(rule, [middle * k for k in multiples], epochs, training, validation)
        accuracy = (net(test[0]).argmax(1) == test[1]).mean().item()
        print(f"{name:10} {rate:7.2g} {losses[-1, 0]:14.4f} {losses[-1, 1]:16.4f} {accuracy:14.1%}")
        for ax, curve in zip(axes, losses.T):
            ax.semilogy(np.arange(1, epochs + 1), curve, label=f"{name}, rate {rate:.2g}")
    for ax, title in zip(axes, ("Training", "Validation")):
        ax.set(title=title, xlabel="epoch", ylabel="cross-entropy")
        ax.grid(alpha=0.3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(args.plot, dpi=120)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
