"""Documents as the models take them: whole, non-negative counts in a CSR matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from ..base import check_rows

MAX_COUNT = 2**31


def check_counts(estimator: Any, X: Any, *, reset: bool, logarithm: bool) -> tuple[sparse.csr_array, np.ndarray]:
    """The float64 counts, with `logarithm` as round(log(1 + count)), and the int64 length of each document."""
    rows = check_rows(estimator, X, reset=reset)
    rows = sparse.csr_array(rows if sparse.issparse(rows) else _native(rows))
    values, name = rows.data.astype(np.float64, copy=False), type(estimator).__name__

    def refuse(wrong: np.ndarray, fault: str, cure: str) -> None:
        if wrong.any():
            entry = wrong.argmax()
            row, column = np.searchsorted(rows.indptr, entry, "right") - 1, rows.indices[entry]
            raise ValueError(f"{fault} in data passed to {name}: {values[entry]} in row {row}, column {column}. {cure}")

    raw = "It models word counts as CountVectorizer gives them"
    refuse(values < 0, "Negative values", f"{raw}: do not centre them, and give HashingVectorizer alternate_sign=False")
    if rows.dtype.kind == "f":
        cure = f"{raw}, not TF-IDF or normalised rows; to damp frequent words set log_counts=True"
        refuse(values != np.round(values), "Fractional values", cure)
    refuse(values > MAX_COUNT, "Huge values", f"A count may be at most {MAX_COUNT:,}")
    counts = sparse.csr_array(
        (np.round(np.log1p(values)) if logarithm else values, rows.indices, rows.indptr), rows.shape
    )
    return counts, counts.sum(1).astype(np.int64)


def _native(rows: np.ndarray) -> np.ndarray:
    """SciPy's sparse matrices hold neither float16 nor a foreign byte order."""
    return rows.astype(np.float32 if rows.dtype == np.float16 else rows.dtype.newbyteorder("="), copy=False)


def check_lengths(lengths: Any, most: int) -> np.ndarray:
    values = np.atleast_1d(np.asarray(lengths))
    if values.shape[1:] == (1,):  # X.sum(1) of what CountVectorizer gives
        values = values[:, 0]
    numeric = values.ndim == 1 and values.size and values.dtype.kind in "iuf"
    if not numeric or not ((values >= 0) & (values <= most) & (values == np.round(values))).all():
        raise ValueError(f"lengths must be one or more whole numbers from 0 to {most:,}, not {lengths!r}")
    return values.astype(np.int64)
