"""Log-likelihoods of RBMs on binarised MNIST, exact and by annealing, and the filling in of hidden pixels.

`--quick` uses scikit-learn's bundled digits.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from graphdl.models import RBM
from graphdl.models.boltzmann.plots import plot_samples
from graphdl.models.datasets import load_mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plot", type=Path, help="a picture of masked test images, their completions, and samples")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

if options.quick:
    X, X_test = train_test_split(load_digits().data > 8, random_state=0)
    width, epochs = 40, 100
else:
    X, X_test = (images > 0.5 for images, _ in load_mnist())
    width, epochs = 200, 10

rates = (X.sum(0) + 1) / (len(X) + 2)
print("mean log-likelihood of a test image, in nats")
print(f"{'independent pixels':28}{np.log(np.where(X_test, rates, 1 - rates)).sum(1).mean():8.2f}")

small = RBM(16, epochs=epochs, random_state=0).fit(X)
exact, annealed = small.log_partition("exact"), small.log_partition("ais")
check = f"log Z is {exact.value:.2f}; annealing gives {annealed.value:.2f} +- {annealed.error:.2f}"
print(f"{'16 units, CD-1':28}{small.score(X_test):8.2f} exactly ({check})")

for name, persistent in ("CD-1", False), ("persistent CD", True):
    model = RBM(width, epochs=epochs, persistent=persistent, random_state=0).fit(X)
    scores, error = model.score_samples(X_test, return_std=True)
    print(f"{f'{width} units, {name}':28}{scores.mean():8.2f} +- {error:.2f}")

truth = X_test[:200]
missing = np.random.default_rng(0).random(truth.shape) < 0.5
masked = np.where(missing, np.nan, truth)
filled = model.impute(masked)
ours, guess = (np.mean(((values > 0.5) != truth)[missing]) for values in (filled, rates))
print(f"with half the pixels hidden, {ours:.1%} are filled in wrongly; by each pixel's commoner value, {guess:.1%}")
if options.plot:
    rows = np.vstack([masked[:12], filled[:12], model.sample(24, mean=True)])
    plot_samples(rows, columns=12).figure.savefig(options.plot, dpi=150, bbox_inches="tight")
