"""A 784-1000-500-250-30 autoencoder on MNIST, against PCA. `--quick` uses scikit-learn's digits and 64-128-64-6."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split

from graphdl.models import DBN
from graphdl.models.boltzmann.plots import plot_samples
from graphdl.models.datasets import load_mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plot", type=Path, help="a picture of test images, our reconstructions and PCA's")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

if options.quick:
    X, X_test = train_test_split(load_digits().data / 16, random_state=0)
    sizes, pretraining_epochs, epochs = (128, 64, 6), 50, 100
else:
    (X, _), (X_test, _) = load_mnist()
    sizes, pretraining_epochs, epochs = (1000, 500, 250, 30), 5, 30


def report(name: str, model: DBN | PCA, published: str = "") -> np.ndarray:
    images = model.inverse_transform(model.transform(X_test))
    error = np.mean(np.sum((images - X_test) ** 2, 1))
    print(f"{name}: squared error {error:.2f} a test image" + (published and f" (published for MNIST: {published})"))
    return images


linear = report(f"PCA with {sizes[-1]} components", PCA(sizes[-1], random_state=0).fit(X), "13.87")
network = DBN(
    sizes,
    hidden=("binary",) * (len(sizes) - 1) + ("gaussian",),
    epochs=pretraining_epochs,
    batch_size=100,
    sample_visible=False,
    random_state=options.seed,
    verbose=not options.quick,
)
report("pre-trained", network.fit(X))
ours = report("fine-tuned", network.fine_tune_autoencoder(X, epochs=epochs), "3.00")
if options.plot:
    rows = np.vstack([images[:12].clip(0, 1) for images in (X_test, ours, linear)])
    plot_samples(rows, columns=12).figure.savefig(options.plot, dpi=150, bbox_inches="tight")
