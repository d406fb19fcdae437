"""Tabular data sets."""

import numpy as np

from .files import Split, fetch

ABALONE_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/abalone/abalone.data"
ABALONE_CHECKSUM = "sha256:de37cdcdcaaa50c309d514f248f7c2302a5f1f88c168905eba23fe2fbc78449f"
_ABALONE_ROWS, _ABALONE_TRAINING_ROWS = 4177, 3133


def load_abalone() -> tuple[Split, Split]:
    """`(X_train, y_train), (X_test, y_test)`: the first 3,133 and the last 1,044 shells measured by Nash et al.

    X has ten unscaled float32 columns: male, female and infant as 0 or 1, then length, diameter, height, and whole,
    shucked, viscera and shell weight. y is the number of rings, as float32.
    """
    path = fetch("abalone/abalone.csv", ABALONE_URL, ABALONE_CHECKSUM)
    try:
        table = np.loadtxt(path, np.float32, delimiter=",", converters={0: ["M", "F", "I"].index}, ndmin=2)
    except ValueError as error:
        raise ValueError(f"{path} is not the Abalone table without a header ({error}); replace it") from None
    if table.shape != (_ABALONE_ROWS, 9):
        raise ValueError(f"{path} should have {_ABALONE_ROWS} rows of 9 values, not shape {table.shape}; replace it")
    X, y = np.hstack([table[:, :1] == np.arange(3), table[:, 1:8]]), table[:, 8].copy()
    cut = _ABALONE_TRAINING_ROWS
    return (X[:cut], y[:cut]), (X[cut:], y[cut:])
