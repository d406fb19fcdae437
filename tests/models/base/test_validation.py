"""Tables, targets and weights in the forms that users hold them."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator

from graphdl.models import base

TABLE = np.array([[1.0, 0], [0, 2], [3, 4]])


def read(X, **options):
    return base.check_rows(BaseEstimator(), X, reset=True, **options)


def test_masks_become_gaps_in_rows_and_cells():
    masked = np.ma.masked_equal(TABLE.astype(int), 2)
    for form in masked, list(masked), [list(row) for row in masked]:
        np.testing.assert_array_equal(read(form, allow_nan=True), np.where(TABLE == 2, np.nan, TABLE))


@pytest.mark.parametrize("cell", [np.timedelta64(5, "ns"), np.timedelta64("NaT", "s"), np.datetime64(5, "ns"), pd.NaT])
def test_a_time_among_numbers_is_named(cell):
    cells = TABLE.astype(object)
    cells[1, 0] = cell
    for form in cells, cells.tolist(), pd.DataFrame(cells):
        with pytest.raises(ValueError, match=r"row 1, column 0.*unit of your choice"):
            read(form)
    with pytest.raises(ValueError, match="sample_weight holds times"):
        base.check_weights(cells[:, 0], 3)


@pytest.mark.parametrize(
    ("dtypes", "stays_sparse"),
    [
        ([pd.SparseDtype(float, 0), pd.SparseDtype(int, 0)], True),
        (["Sparse[float]", "Sparse[float]"], False),
        ([pd.SparseDtype(float, 3), pd.SparseDtype(float, 0)], False),
        ([float, pd.SparseDtype(float, 0)], False),
    ],
)
def test_sparse_columns_keep_their_values(dtypes, stays_sparse):
    rows = read(pd.DataFrame(TABLE).astype(dict(enumerate(dtypes))))
    assert sparse.issparse(rows) == stays_sparse
    np.testing.assert_array_equal(rows.toarray() if stays_sparse else rows, TABLE)


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        ([2019, 2020], [2020, 2021]),
        ([2019, 2020], ["a", "b"]),
        (["a", "b"], [2019, 2020]),
        ([1, 2], [0, 1]),
        ([0, 1], [1, 2]),
        ([("p", "mean"), ("q", "mean")], [("p", "mean"), ("q", "max")]),
    ],
)
def test_other_columns_are_refused_whatever_the_type_of_their_names(fitted, given):
    model = BaseEstimator()
    for reset in True, False:
        base.check_rows(model, pd.DataFrame(TABLE, columns=pd.Index(fitted)), reset=reset)
    with pytest.raises(ValueError, match="columns that BaseEstimator was fitted on"):
        base.check_rows(model, pd.DataFrame(TABLE, columns=pd.Index(given)), reset=False)


@pytest.mark.parametrize("name", ["a", 7])
def test_a_repeated_column_is_refused(name):
    with pytest.raises(ValueError, match="unique"):
        read(pd.DataFrame(TABLE, columns=[name, name]))


@pytest.mark.parametrize("dtype", ["Int64", "Float64", object])
def test_nullable_columns_are_read_and_their_gaps_named(dtype):
    full, gappy = pd.Series([1, 2, 3], dtype=dtype), pd.Series([1, pd.NA, 3], dtype=dtype)
    for check in (
        lambda y: base.check_targets(None, y, 3),
        lambda y: base.check_weights(y, 3),
        lambda y: base.find_classes(base.check_labels(None, y, 3)),
    ):
        assert check(full).tolist() == [1, 2, 3]
        with pytest.raises(ValueError, match="row 1"):
            check(gappy)


@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_a_frame_of_one_nullable_column_keeps_its_labels():
    labels = base.check_labels(None, pd.DataFrame({"id": [2**53, 2**53 + 1]}, dtype="Int64"), 2)
    assert labels.tolist() == [2**53, 2**53 + 1]
