"""784-500-500-2000 on MNIST: fine-tuned by back-propagation, without pre-training, and by the up-down algorithm.

`--quick` uses scikit-learn's bundled digits and a smaller network.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from graphdl.models import DBN, DBNClassifier
from graphdl.models.boltzmann.plots import plot_filters, plot_learning_curves, plot_samples
from graphdl.models.datasets import load_mnist

PARTS = "backprop", "baseline", "up-down"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
parser.add_argument("--plots", type=Path, help="a folder for pictures")
parser.add_argument("--up-down-epochs", type=int, default=16)
parser.add_argument("--label-weight", type=float, default=DBN.label_weight, help="0 gives the published algorithm")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

if options.quick:
    images, labels = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
    sizes, batch_size, greedy_epochs = (100, 100, 200), 20, (50, 20)
else:
    (X, y), (X_test, y_test) = load_mnist()
    sizes, batch_size, greedy_epochs = (500, 500, 2000), 100, (10, 6)
common = {"batch_size": batch_size, "random_state": options.seed, "verbose": not options.quick}
classifier = DBNClassifier(sizes, epochs=20, dropout=0.2, label_smoothing=0.1, **common)
if options.plots:
    options.plots.mkdir(parents=True, exist_ok=True)


def report(name: str, model: DBN | DBNClassifier, published: str) -> None:
    print(f"{name}: test error {np.mean(model.predict(X_test) != y_test):.2%} (published for MNIST: {published})")


if "backprop" in options.only:
    pretrained = DBN(sizes[:2], epochs=50, sample_visible=False, **common).fit(X)
    pretrained.add_layer(X, sizes[2], init="random", epochs=25)
    report("pre-trained, then back-propagation", classifier.fit(X, y, pretrained=pretrained), "1.2%")

if "baseline" in options.only:
    report("no pre-training", classifier.set_params(pretraining=None).fit(X, y), "2.4%")

if "up-down" in options.only:
    network = DBN(sizes[:2], epochs=greedy_epochs[0], sample_visible=False, label_weight=options.label_weight, **common)
    network.fit(X).set_params(weight_decay=2e-5).add_layer(X, sizes[2], y=y, init="random", epochs=greedy_epochs[1])
    report("greedy, with label units", network, "2.49%")
    # Short chains lower the error sooner. Long ones then wear down the false modes that free sampling falls into.
    late = max(options.up_down_epochs // 2, 1)
    network.wake_sleep(X, y, epochs=options.up_down_epochs - late, learning_rate=0.08, gibbs_steps=3)
    network.wake_sleep(X, y, epochs=late, learning_rate=0.03, gibbs_steps=15)
    report(f"after {options.up_down_epochs} epochs of up-down", network, "1.25% after 359")
    drawn = network.sample(10, y=network.classes_, mean=True)
    agreement = np.mean(network.predict(drawn) == network.classes_.repeat(10))
    print(f"of 10 digits drawn for each class, the network reads {agreement:.0%} as that class")
    if options.plots:
        plot_filters(network).figure.savefig(options.plots / "filters.png", dpi=150)
        plot_samples(drawn).figure.savefig(options.plots / "digits.png", dpi=150)
        plot_learning_curves(network).savefig(options.plots / "curves.png", dpi=150)
