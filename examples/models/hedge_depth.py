"""Which depth Hedge trusts while a stream's concept goes from a line to a checkerboard and back. It saves a plot."""

import argparse

import numpy as np

from graphdl.models import HedgeClassifier
from graphdl.models.hedge import plot_alpha

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plot", default="hedge-depth.png")
options = parser.parse_args()

X = np.random.default_rng(0).normal(size=(15_000, 4))
line, checkerboard = X[:, 0] + X[:, 1] > 0, X[:, 1] * X[:, 2] * X[:, 3] > 0
y = np.concatenate([line[:3000], checkerboard[3000:12_000], ~line[12_000:]])

model = HedgeClassifier(random_state=0)
print(f"test-then-train accuracy {np.mean(model.test_then_train(X, y) == y):.1%}")
figure = plot_alpha(model).figure
figure.set_size_inches(8, 3)
figure.savefig(options.plot, dpi=90)
