"""The age of abalone from two hidden layers of 50 units: Gaussian against binary inputs, and partial supervision.

The rows are split in the file's order into 2,177 for training, 1,000 for validation and 1,000 for testing.
`--quick` uses scikit-learn's bundled diabetes table.
"""

import argparse

import numpy as np
from sklearn.datasets import load_diabetes

from graphdl.models import DBNRegressor
from graphdl.models.datasets import load_abalone

VARIANTS = [
    ("no pre-training", {"pretraining": None}, 4.2),
    ("binary inputs", {"visible": "binary"}, 4.47),
    ("binary inputs, partly supervised", {"visible": "binary", "partial_supervision": "first"}, 4.28),
    ("Gaussian inputs", {"visible": "gaussian"}, 4.19),
    ("Gaussian inputs, partly supervised", {"visible": "gaussian", "partial_supervision": "first"}, 4.18),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true")
quick = parser.parse_args().quick

X, y = load_diabetes(return_X_y=True) if quick else map(np.concatenate, zip(*load_abalone()))
training, *held_out = np.split(np.arange(len(y)), [240, 340] if quick else [2177, 3177])
seeds, epochs = ([0], 10) if quick else ([0, 1, 2], 100)

print(f"mean squared error over {len(seeds)} seed(s)\n{'':36}{'validation':>10}{'test':>10}  published for Abalone")
for name, arguments, published in VARIANTS:
    errors = []
    for seed in seeds:
        model = DBNRegressor((50, 50), epochs=epochs, random_state=seed, **arguments).fit(X[training], y[training])
        errors.append([np.mean((model.predict(X[rows]) - y[rows]) ** 2) for rows in held_out])
    validation, test = np.mean(errors, 0)
    print(f"{name:36}{validation:10.2f}{test:10.2f}  {published}")
