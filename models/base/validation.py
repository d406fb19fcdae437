"""Checks of tables, targets and weights. Each returns clean arrays, or says where the fault is."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array, column_or_1d, validate_data

Rows = Any
"""A 2-d NumPy array of any real dtype, or a SciPy CSR matrix."""


def check_rows(estimator: Any, X: Any, *, reset: bool, allow_nan: bool = False) -> Rows:
    """`X` as finite numbers. An array, or a CSR matrix without repeated entries, is not copied.

    With `reset` the estimator records the columns; without, they must be those it recorded.
    """
    _check_column_order(estimator, X, reset)
    columns = list(X.columns) if hasattr(X, "columns") else None
    if np.ma.is_masked(X):
        X = X.astype(np.float64).filled(np.nan)
    if not reset and columns is not None:
        validate_data(estimator, X, reset=False, skip_check_array=True)  # a wrong column is best reported by its name
    try:
        rows = check_array(X, "csr", ensure_all_finite=False, estimator=estimator, input_name="X")
        if rows.dtype.kind not in "biuf":
            rows = _as_numbers(rows)
    except (ValueError, TypeError):
        _refuse_text(X, columns)
        raise
    if reset or columns is None:
        validate_data(estimator, rows if columns is None else X, reset=reset, skip_check_array=True)
    if sparse.issparse(rows) and not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    _check_finite(rows, "X", columns, allow_nan)
    return rows


def check_labels(estimator: Any, y: Any, rows: int) -> np.ndarray:
    """One label a row."""
    _require(estimator, y)
    if isinstance(y, list | tuple) and (plain := np.array(y)).dtype.kind in "Uf" and plain.ndim == 1:
        # NumPy would turn NaN beside text into "nan", cut an Enum's name short and round huge integers.
        y = plain if plain.tolist() == list(y) else np.array(y, object)
    elif hasattr(getattr(y, "dtype", None), "numpy_dtype"):
        y = y.to_numpy()  # scikit-learn would make floats of pandas' nullable booleans and integers
    return _check_length(column_or_1d(y, warn=True), "y", rows)


def check_targets(estimator: Any, y: Any, rows: int) -> np.ndarray:
    """One finite number, or one row of them, for each row; as float64."""
    _require(estimator, y)
    try:
        y = check_array(y, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, input_name="y")
    except ValueError as error:
        raise ValueError(f"y must hold numbers for {type(estimator).__name__}: {error}") from None
    _check_finite(y.reshape(len(y), -1), "y")
    return _check_length(y, "y", rows)


def check_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """One finite weight of at least 0 for each row, as a new float64 array. None weighs all rows alike."""
    weights = np.array(np.asarray(1 if sample_weight is None else sample_weight), np.float64)
    if weights.ndim > 1:
        raise ValueError(f"sample_weight must hold one number a row, not shape {weights.shape}")
    weights = _check_length(weights, "sample_weight", rows) if weights.ndim else np.full(rows, weights)
    if (wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise ValueError(f"sample_weight must be finite and not negative, but is {weights[wrong[0]]} in row {wrong[0]}")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row, so there is nothing to learn from")
    return weights


def is_pandas_na(value: Any) -> bool:
    return type(value).__name__ == "NAType"


def is_reordered(table: Any, names: Any) -> bool:
    """Whether `table` has the columns `names`, but in another order."""
    given, names = list(getattr(table, "columns", ())), list(names)
    return given != names and set(given) == set(names)


def _require(estimator: Any, y: Any) -> None:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")


def _check_length(values: np.ndarray, name: str, rows: int) -> np.ndarray:
    if len(values) != rows:
        raise ValueError(f"inconsistent numbers of samples: X has {rows} rows, but {name} has {len(values)}")
    return values


def _check_column_order(estimator: Any, X: Any, reset: bool) -> None:
    """scikit-learn compares column names only if they are strings; this does it for the others."""
    labels = getattr(X, "columns", ())
    labels = [] if all(isinstance(label, str) for label in labels) else [str(label) for label in labels]
    if reset:
        vars(estimator).pop("column_labels_", None)
        if labels:
            estimator.column_labels_ = labels
    elif labels != (known := getattr(estimator, "column_labels_", labels)) and sorted(labels) == sorted(known):
        raise ValueError(f"the columns of X must be in the same order as they were in fit, which began {known[:5]}")


def _as_numbers(rows: np.ndarray) -> np.ndarray:
    if rows.dtype.kind != "O":
        raise ValueError(f"X must hold numbers, not {rows.dtype}; convert it first")
    return rows.astype(np.float64)


def _refuse_text(X: Any, columns: list[Any] | None) -> None:
    """Name the first cell of `X` that holds text, a date or pandas' NA, if it is a table and there is one."""
    try:
        table = np.asarray(X, object)
    except (ValueError, TypeError):
        return
    for (row, column), cell in np.ndenumerate(table if table.ndim == 2 else np.empty((0, 0))):
        if is_pandas_na(cell):
            raise ValueError(f"Input X contains NaN in {_place(row, column, columns)}, as pandas' NA") from None
        if hasattr(cell, "isoformat") or (isinstance(cell, str) and not _reads_as_number(cell)):
            raise ValueError(
                f"X must hold numbers, but has {str(cell)[:50]!r} in {_place(row, column, columns)}; "
                "correct the value, or encode the column first (categories with OneHotEncoder)"
            ) from None


def _reads_as_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _check_finite(rows: Rows, name: str, columns: list[Any] | None = None, allow_nan: bool = False) -> None:
    values = rows.data if sparse.issparse(rows) else rows
    if values.dtype.kind != "f" or not values.size or np.isfinite([values.min(), values.max()]).all():
        return
    wrong = np.isinf(values) if allow_nan else ~np.isfinite(values)
    if not wrong.any():
        return
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    if sparse.issparse(rows):
        row, column = np.searchsorted(rows.indptr, first[0], "right") - 1, rows.indices[first[0]]
    else:
        row, column = first
    place = f"row {row}" if name == "y" and rows.shape[1] == 1 else _place(row, column, columns)
    cure = "drop such rows" + (", or fill the gaps first with SimpleImputer" if name == "X" else "")
    raise ValueError(f"Input {name} contains {'NaN' if np.isnan(values[first]) else 'infinity'} in {place}; {cure}")


def _place(row: Any, column: Any, columns: list[Any] | None) -> str:
    return f"row {row}, column {columns[column]!r}" if columns else f"row {row}, column {column}"
