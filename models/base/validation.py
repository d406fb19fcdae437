"""Checks of tables, targets and weights. Each returns clean arrays, or says where the fault is."""

import datetime
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from .shards import is_dask

Rows = Any
"""A 2-d NumPy array of any real dtype, or a SciPy CSR matrix."""

_TIMES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
_UNIT_CURE = "convert dates and durations to numbers in a unit of your choice, as in t / np.timedelta64(1, 'h')"
_SETS_OF_LABELS = "y holds a collection of labels for each row; make a table of 0 and 1 of it with MultiLabelBinarizer"

first_row = ContextVar("first_row", default=0)
"""Where the rows at hand begin among all, while they are a chunk of a Dask collection."""


def row_name(row: Any) -> str:
    """A row of those at hand as a message names it."""
    return f"row {first_row.get() + row}"


@contextmanager
def prefixed(words: str) -> Iterator[None]:
    """A ValueError in this block begins with `words`, which say what it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{words}: {error}") from None


def is_validated(X_val: Any, y_val: Any, *others: Any, needs_y: bool = True) -> bool:
    """Whether `fit` was given validation rows. The `others` go with them."""
    if any(x is not None for x in (X_val, y_val, *others)) and (X_val is None or (needs_y and y_val is None)):
        raise ValueError("validation needs both X_val and y_val")
    return X_val is not None


def check_rows(estimator: Any, X: Any, *, reset: bool, allow_nan: bool = False) -> Rows:
    """`read_rows`, where with `reset` the estimator records the columns; without, they must be those it recorded."""
    refuse_dask(estimator, X)
    named = hasattr(X, "columns")
    if named:  # a wrong column is best reported by its name
        _check_column_labels(estimator, list(X.columns), reset)
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    rows = read_rows(estimator, X, allow_nan=allow_nan)
    if not named:
        validate_data(estimator, rows, reset=reset, skip_check_array=True)
    return rows


def read_rows(estimator: Any, X: Any, *, allow_nan: bool = False) -> Rows:
    """`X` as finite numbers. An array, or a CSR matrix without repeated entries, is not copied."""
    columns = list(getattr(X, "columns", ()))
    refuse_repeated(columns)
    X = _without_sparse_columns(unmasked(X))
    try:
        rows = check_array(X, "csr", dtype=_dtype_for(X), ensure_all_finite=False, estimator=estimator, input_name="X")
        if rows.dtype.kind not in "biuf":
            rows = as_floats(rows, "X") if allow_nan else _as_numbers(rows, "X")
    except (ValueError, TypeError):
        _refuse_cell(X, columns)
        raise
    if sparse.issparse(rows) and not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    _check_finite(rows, "X", columns, allow_nan)
    return rows


def check_labels(estimator: Any, y: Any, rows: int) -> np.ndarray:
    """One label a row."""
    _require(estimator, y)
    y = y if sparse.issparse(y) else as_labels(y)
    if y.ndim == 2 and y.shape[1] > 1:
        raise ValueError(
            f"{type(estimator).__name__} takes one label a row, so y should be a 1d array, not of shape {y.shape}; "
            "undo a one-hot encoding with y.argmax(1), or for several labels a row use MultiOutputClassifier"
        )
    y = check_length(column_or_1d(y, warn=True), "y", rows)
    if y.dtype == object and any(isinstance(label, list | set | np.ndarray) for label in y):
        raise ValueError(_SETS_OF_LABELS)
    return y


def as_labels(y: Any) -> np.ndarray:
    """`y` as an array that holds each label as it was given, and None for a masked one."""
    try:
        labels = np.asarray(y := unmasked(y, None))
    except ValueError as error:  # rows of different lengths
        raise ValueError(_SETS_OF_LABELS) from error
    # NumPy would turn NaN beside text into "nan", cut an Enum's name short and round huge integers.
    if isinstance(y, list | tuple) and labels.dtype.kind in "SUf" and labels.ndim == 1 and labels.tolist() != list(y):
        return np.array(y, object)
    return labels


def check_targets(estimator: Any, y: Any, rows: int) -> np.ndarray:
    """One finite number, or one row of them, for each row; as float64."""
    _require(estimator, y)
    with prefixed(f"y must hold numbers for {type(estimator).__name__}"):
        y = y if sparse.issparse(y) else as_floats(y, "it")
        y = check_array(y, ensure_2d=False, ensure_all_finite=False, input_name="y")
    _check_finite(y.ravel() if y.size == len(y) else y, "y")
    return check_length(y, "y", rows)


def check_target_order(estimator: Any, y: Any, *, reset: bool = False) -> None:
    """With `reset` the estimator records the columns of a frame `y`; without, those must not be in another order."""
    names = list(map(str, getattr(y, "columns", ())))
    if reset and len(names) > 1:
        estimator.target_names_in_ = names
    elif names != (known := getattr(estimator, "target_names_in_", names)) and sorted(names) == sorted(known):
        raise ValueError(f"the columns of y must be in the same order as in training, which began {known[:5]}")


def check_weights(sample_weight: Any, rows: int, *, partial: bool = False) -> np.ndarray:
    """One finite weight of at least 0 for each row, as a new float64 array. None weighs all rows alike.

    Only the weights of a `partial` batch, beside which there are other rows, may all be 0.
    """
    with prefixed("sample_weight must hold one number a row"):
        weights = np.array(as_floats(1 if sample_weight is None else sample_weight, "sample_weight"))
    if weights.ndim > 1:
        raise ValueError(f"sample_weight must hold one number a row, not shape {weights.shape}")
    weights = check_length(weights, "sample_weight", rows) if weights.ndim else np.full(rows, weights)
    if (wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        fault = f"{weights[wrong[0]]} in {row_name(wrong[0])}"
        raise ValueError(f"sample_weight must be finite and not negative, but is {fault}")
    if not (partial or weights.any()):
        raise ValueError("sample_weight is zero in every row, so there is nothing to learn from")
    return weights


def unmasked(values: Any, filler: float | None = np.nan) -> Any:
    """A masked array, or a list of such rows or cells, with `filler` in the gaps. Anything else stays as it is."""
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        return [unmasked(item, filler) for item in values]
    if not np.ma.is_masked(values):
        return np.ma.getdata(values) if np.ma.isMaskedArray(values) else values
    cells = values.data if values.dtype.kind in "biuf" else values.data.astype(object)
    return np.where(values.mask, np.array(filler), cells)[()]


def first_look(X: Any) -> Any:
    """`X`; or for a Dask collection one row of zeros, by which an estimator can record or check the columns."""
    if not is_dask(X):
        return X
    if X.ndim != 2:
        raise ValueError(f"X must have rows and columns, but has {X.ndim} axes; reshape it")
    if hasattr(X, "columns"):
        import pandas

        return pandas.DataFrame(np.zeros((1, len(X.columns))), columns=X.columns)
    if np.isnan(X.shape[1]):
        raise ValueError("the number of columns of X is not known; call X.compute_chunk_sizes() first")
    return np.zeros((1, X.shape[1]))


def refuse_dask(estimator: Any, X: Any) -> None:
    if is_dask(X):
        cure = "give it one chunk at a time" if hasattr(estimator, "partial_fit") else "take a sample"
        raise TypeError(
            f"this call of {type(estimator).__name__} would bring the whole Dask collection into this process; "
            f"pass X.compute() if that fits in memory, or else {cure}"
        )


def refuse_repeated(names: list[Any]) -> None:
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise ValueError(
            f"the names of features must be unique, but {name!r} occurs {count} times; rename or drop them"
        )


def is_pandas_na(value: Any) -> bool:
    return type(value).__name__ == "NAType"


def is_time(value: Any) -> bool:
    """Whether it is a date or a duration. NumPy would read one as a count of ticks, whatever their unit."""
    return isinstance(value, _TIMES)


def is_reordered(table: Any, names: Any) -> bool:
    """Whether `table` has the columns `names`, but in another order."""
    given, names = list(getattr(table, "columns", ())), list(names)
    return given != names and set(given) == set(names)


def _require(estimator: Any, y: Any) -> None:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")


def check_length(values: np.ndarray, name: str, rows: int) -> np.ndarray:
    if len(values) != rows:
        raise ValueError(f"inconsistent numbers of samples: X has {rows} rows, but {name} has {len(values)}")
    return values


def _check_column_labels(estimator: Any, columns: list[Any], reset: bool) -> None:
    """scikit-learn compares column names only if all are strings; this does it for the others."""
    labels, are_strings = list(map(str, columns)), all(isinstance(label, str) for label in columns)
    if reset:
        if not are_strings:
            estimator.column_labels_ = labels
        return
    known = getattr(estimator, "column_labels_", None)
    if known is None and not are_strings:
        known = getattr(estimator, "feature_names_in_", None)
    if known is None or labels == (known := list(known)):
        return
    # Beside strings, the numbers that pandas gives to the columns of an array count as no names.
    numbers = list(map(str, range(len(known))))
    if (known == numbers and are_strings) or (labels == numbers and not hasattr(estimator, "column_labels_")):
        return
    raise ValueError(
        f"X must have the columns that {type(estimator).__name__} was fitted on, in the same order: "
        f"those began {known[:5]}, and these begin {labels[:5]}"
    )


def _without_sparse_columns(X: Any) -> Any:
    """A frame with pandas' sparse columns, as a SciPy matrix if all that they leave out is 0, and else as an array."""
    fills = [getattr(dtype, "fill_value", None) for dtype in X.dtypes] if hasattr(X, "columns") else []
    if all(fill is None for fill in fills):
        return X
    if all(not is_pandas_na(fill) and fill == 0 for fill in fills):
        return X.sparse.to_coo()
    return np.column_stack([np.asarray(X[name]) for name in X.columns])


def _dtype_for(X: Any) -> str | None:
    """Objects are left for `_as_numbers`, which looks at them first."""
    dtypes = X.dtypes if hasattr(X, "columns") else [getattr(X, "dtype", None)]
    return None if any(getattr(dtype, "kind", None) == "O" for dtype in dtypes) else "numeric"


def _as_numbers(values: np.ndarray, name: str) -> np.ndarray:
    cell_types = set(map(type, values.flat)) if values.dtype == object else {values.dtype.type}
    if any(issubclass(kind, _TIMES) for kind in cell_types):
        raise ValueError(f"{name} holds times; {_UNIT_CURE}")
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, but {name} is complex")
    return values.astype(np.float64, copy=False)


def as_floats(values: Any, name: str) -> np.ndarray:
    """Any column or table as float64, with NaN for all that is missing."""
    values = np.asarray(unmasked(values))
    if values.dtype == object:
        values = np.where(np.vectorize(is_pandas_na, [bool])(values), np.nan, values)
    return _as_numbers(values, name)


def _refuse_cell(X: Any, columns: list[Any]) -> None:
    """Name the first cell of `X` that holds text, a time or pandas' NA, if it is a table and there is one."""
    try:
        table = X if isinstance(X, np.ndarray) else np.asarray(X, object)
    except (ValueError, TypeError):
        return
    for (row, column), cell in np.ndenumerate(table if table.ndim == 2 else np.empty((0, 0))):
        if cure := _cure_for(cell):
            fault = "Input X contains NaN" if is_pandas_na(cell) else f"X must hold numbers, but has {str(cell)[:50]!r}"
            raise ValueError(f"{fault} in {_place(columns, row, column)}; {cure}") from None


def _cure_for(cell: Any) -> str | None:
    if is_pandas_na(cell):
        return "drop the rows with pandas' NA, or fill the gaps first with SimpleImputer"
    try:
        float(cell if isinstance(cell, str) else 0)
    except ValueError:
        return "correct the value, or encode the column first (categories with OneHotEncoder)"
    return _UNIT_CURE if is_time(cell) else None


def _check_finite(rows: Rows, name: str, columns: Sequence[Any] = (), allow_nan: bool = False) -> None:
    values = rows.data if sparse.issparse(rows) else rows
    if values.dtype.kind != "f" or not values.size or np.isfinite([values.min(), values.max()]).all():
        return
    if (wrong := np.isinf(values) if allow_nan else ~np.isfinite(values)).any():
        value, place = first_wrong(rows, wrong, columns)
        cure = "drop such rows" + (", or fill the gaps first with SimpleImputer" if name == "X" else "")
        raise ValueError(f"Input {name} contains {'NaN' if np.isnan(value) else 'infinity'} in {place}; {cure}")


def first_wrong(rows: Rows, wrong: np.ndarray, columns: Sequence[Any] = ()) -> tuple[Any, str]:
    """The first of the stored values for which `wrong` holds, and its place in words."""
    first = wrong.argmax()
    if sparse.issparse(rows):
        return rows.data[first], _place(columns, np.searchsorted(rows.indptr, first, "right") - 1, rows.indices[first])
    return rows.flat[first], _place(columns, *np.unravel_index(first, rows.shape))


def _place(columns: Sequence[Any], row: Any, column: Any = None) -> str:
    if column is None:
        return row_name(row)
    return f"{row_name(row)}, column {repr(columns[column]) if columns else column}"
