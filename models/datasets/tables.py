"""Tabular data sets."""

import numpy as np

from .files import Split, expecting, fetch, read_table

ABALONE_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/abalone/abalone.data"
ABALONE_CHECKSUM = "sha256:de37cdcdcaaa50c309d514f248f7c2302a5f1f88c168905eba23fe2fbc78449f"
_ABALONE_COLUMNS = "sex", "length", "diameter", "height", "whole", "shucked", "viscera", "shell", "rings"
_ABALONE_ROWS, _ABALONE_TRAINING_ROWS = 4177, 3133


def load_abalone() -> tuple[Split, Split]:
    """`(X_train, y_train), (X_test, y_test)`: the first 3,133 and the last 1,044 shells measured by Nash et al.

    X has ten unscaled float32 columns: male, female and infant as 0 or 1, then length, diameter, height, and whole,
    shucked, viscera and shell weight. y is the number of rings, as float32.
    """
    path = fetch("abalone/abalone.csv", ABALONE_URL, ABALONE_CHECKSUM)
    with expecting(path, "the Abalone table without a header"):
        table = read_table(path, _ABALONE_COLUMNS, {"sex": ["M", "F", "I"].index}, header=False).astype(np.float32)
        if len(table) != _ABALONE_ROWS:
            raise ValueError(f"it should have {_ABALONE_ROWS} rows, not {len(table)}")
    X, y = np.hstack([table[:, :1] == np.arange(3), table[:, 1:8]]), table[:, 8].copy()
    cut = _ABALONE_TRAINING_ROWS
    return (X[:cut], y[:cut]), (X[cut:], y[cut:])
