"""What every estimator of graphdl.models must do. A new one is found and checked without being listed here."""

import copy
import datetime
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from inspect import signature
from unittest import SkipTest

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, estimator_checks_generator
from sklearn.utils.validation import has_fit_parameter

from graphdl import models
from graphdl.models.base import docstrings
from support.estimators import KINDS, assert_close, each, fitted, oldest_file, outputs, sample, small, takes_tables
from support.settings import CHECK_ARGUMENTS

pytestmark = pytest.mark.gpu

# A row of weight 2 and a repeated row fall into different minibatches, as in scikit-learn's SGD estimators.
MINIBATCHES = {
    "DBNClassifier",
    "DBNRegressor",
    "HedgeClassifier",
    "HedgeRegressor",
    "LinearClassifier",
    "MLPClassifier",
    "MLPRegressor",
}
# They also fall differently into the held-out rows and the RBM's minibatches. Without those, the checks must pass.
NOTHING_DRAWN = {
    name: {"validation_fraction": None, "rbm": False, "n_steps": 1} for name in ("DSNRanker", "DSNRegressor")
}
# Its calibration trusts more rows more. test_dsn.py checks its outputs.
COUNTS_ROWS = {"DSNClassifier"}
WEIGHT_CHECKS = {"check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"}

# The checks that ask for a good fit always run at the defaults. The others do with CHECK_DEFAULTS=1, which is slow.
QUALITY_CHECKS = {"check_classifiers_train", "check_regressors_train", "check_class_weight_classifiers"}


def test_every_estimator_is_exported_and_loadable():
    assert {kind.__name__: kind for kind in KINDS} == models.ESTIMATORS


@each()
def test_help_describes_every_argument_and_fitted_attribute(kind):
    model, parts = fitted(kind)[0], docstrings.sections(kind.__doc__)
    arguments, attributes = (docstrings.entries(parts[heading]) for heading in ("Parameters", "Attributes"))
    assert not [name for name, (type_name, text) in (arguments | attributes).items() if not (type_name and text)]
    assert arguments.keys() == model.get_params(deep=False).keys()
    present = {name for name in dir(model) if re.fullmatch(r"[a-z]\w*_", name)}
    assert not present - attributes.keys()
    assert ">>> " in parts["Examples"]


@each()
def test_a_wrong_argument_names_the_class(kind):
    with pytest.raises(TypeError, match=rf"^{kind.__name__}\."):
        kind(no_such_argument=1)


@each(lambda model: get_tags(model).input_tags.two_d_array)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_scikit_learn_checks(kind):
    default, quick = kind(), kind(**{} if os.environ.get("CHECK_DEFAULTS") else CHECK_ARGUMENTS.get(kind.__name__, {}))
    checks, failures = [check for _, check in estimator_checks_generator(default)], {}
    assert len(checks) > 30
    for check in checks:
        name = check.func.__name__
        if name in WEIGHT_CHECKS and kind.__name__ in MINIBATCHES | COUNTS_ROWS:
            continue
        model = clone(default if name in QUALITY_CHECKS and not check.keywords else quick)
        try:
            check(model.set_params(**NOTHING_DRAWN.get(kind.__name__, {})) if name in WEIGHT_CHECKS else model)
        except SkipTest:
            pass
        except Exception as error:
            failures[name] = error
    assert not failures


@each(takes_tables)
def test_column_names_are_checked(kind):
    check_dataframe_column_names_consistency(kind.__name__, small(kind))


@each()
def test_copies_give_the_same_results_and_go_on_alike(kind, tmp_path):
    model, X, y = fitted(kind)
    model.save(tmp_path / "model")
    copies = [models.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    before = outputs(model, X)
    for twin in copies:
        assert (twin.get_params(), twin.history_) == (model.get_params(), model.history_)
        assert_close(outputs(twin, X), before, 0)
    if hasattr(model, "partial_fit"):
        after = outputs(model.partial_fit(X, y), X)
        with pytest.raises(AssertionError):
            assert_close(after, before, 0)
        for twin in copies:
            assert_close(outputs(twin, X), before, 0)
            assert_close(outputs(twin.partial_fit(X, y), X), after, 0)


@each()
def test_one_seed_gives_one_model(kind):
    (first, X, _), (second, _, _) = fitted(kind), fitted(kind)
    assert_close(outputs(first, X), outputs(second, X), 0)


@each()
def test_an_unfitted_model_is_not_saved(kind, tmp_path):
    with pytest.raises(NotFittedError):
        kind().save(tmp_path / "model")


@each()
def test_oldest_files_still_open(kind):
    model = models.load(oldest_file(kind))
    assert type(model) is kind
    assert_close(outputs(model, model.fixture_input_), model.fixture_outputs_)


@each()
def test_threads_predict_alike(kind):
    model, X, _ = fitted(kind)
    parts = [X[i % 5 :] for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda part: outputs(model, part), parts))
    assert_close(results, [outputs(model, part) for part in parts], 0)


@each(takes_tables)
def test_data_as_users_hold_it(kind):
    model, X, y = fitted(kind)
    expected = outputs(model, X)
    mixed = pd.DataFrame(X, columns=list("abcd")).astype({"a": "Int64", "b": np.uint8, "c": object})
    forms = [X.astype(np.float32), X.astype(np.uint8), X.astype(">i2"), np.asfortranarray(X), X.tolist(), mixed]
    if get_tags(model).input_tags.sparse:
        forms += [sparse.csr_matrix(X), sparse.coo_array(X.astype(np.int64))]
    for form in forms:
        assert_close(outputs(clone(model).fit(form, pd.Series(y)), form), expected)


@each(takes_tables)
def test_bad_input_is_named_and_loses_nothing(kind):
    X, y, _ = sample(kind)
    table = pd.DataFrame(X, columns=["age", "size", "cost", "rank"])
    model = small(kind).fit(table, y)
    before = outputs(model, table)
    faults = [("n/a", "'n/a' in row 7, column 'cost'")]
    if not get_tags(model).input_tags.allow_nan:
        faults += [(np.nan, "NaN in row 7, column 'cost'"), (np.inf, "infinity in row 7, column 'cost'")]
    for value, message in faults:
        bad = table.astype({"cost": object})
        bad.loc[7, "cost"] = value
        for method in {"fit", "partial_fit"} & set(dir(model)):
            with pytest.raises(ValueError, match=message):
                getattr(model, method)(bad, y)
        with pytest.raises(ValueError, match=message):
            outputs(model, bad)
    with pytest.raises(ValueError, match="same order"):
        outputs(model, table[table.columns[::-1]])
    assert_close(outputs(model, table), before, 0)


@each(lambda model: takes_tables(model) and (is_classifier(model) or is_regressor(model)))
def test_what_lies_under_a_mask_is_neither_learned_nor_scored(kind):
    model, X, y = fitted(kind)
    gaps = np.arange(len(X)) == 4
    calls = [getattr(model, name) for name in ("fit", "partial_fit", "score") if hasattr(model, name)]
    for call in calls:
        for hidden in np.ma.array(y, mask=gaps), list(np.ma.array(y, mask=gaps)):
            with pytest.raises(ValueError, match="row 4"):
                call(X, hidden)
        if has_fit_parameter(model, "sample_weight"):
            with pytest.raises(ValueError, match="row 4"):
                call(X, y, sample_weight=np.ma.array(np.ones(len(X)), mask=gaps))
    assert model.score(X, np.ma.array(y)) == model.score(X, y)


@each(lambda model: takes_tables(model) and is_regressor(model))
def test_times_are_not_read_as_ticks(kind):
    model, X, y = fitted(kind)
    durations = pd.Series(pd.to_timedelta(y, unit="h"))
    for times in durations, durations.to_numpy("m8[ns]"), list(durations.to_numpy()), pd.Timestamp(0) + durations:
        for call in model.fit, model.score:
            with pytest.raises(ValueError, match=f"{kind.__name__}.*unit of your choice"):
                call(X, times)


@each(lambda model: takes_tables(model) and is_classifier(model))
def test_labels_that_fit_takes_can_be_scored(kind):
    X, codes = sample(kind)[0], np.arange(30) % 3 // 2
    forms = [
        pd.Series([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        pd.Series(pd.to_datetime(["2020", "2021"], utc=True)),
        pd.Series(pd.to_timedelta([1, 2], unit="h")),
        pd.cut(pd.Series([0.0, 1.0]), 2),
        pd.Series([3, 4], dtype=object),
        pd.Series([b"a", b"b"]),
        pd.Series([False, True], dtype="boolean"),
        pd.Series([2**53, 2**53 + 1], dtype="Int64").astype("category"),
    ]
    expected = small(kind).fit(X, codes).score(X, codes)
    for labels in forms:
        model = small(kind).fit(X, labels.iloc[codes])
        assert model.score(X, labels.iloc[codes]) == expected
    with pytest.raises(ValueError, match="mixes int and str"):
        model.score(X, codes.astype(str))
    if not get_tags(model).classifier_tags.multi_label:
        with pytest.raises(ValueError, match=f"{kind.__name__} takes one label a row"):
            model.fit(X, np.eye(2)[codes])


@each(lambda model: hasattr(model, "partial_fit") and "sample_weight" in signature(model.partial_fit).parameters)
def test_a_batch_of_weight_zero_teaches_nothing(kind):
    model, X, y = fitted(kind)
    before = outputs(model, X)
    assert_close(outputs(model.partial_fit(X[:3], y[:3], sample_weight=[0, 0, 0]), X), before, 0)


@each(lambda model: takes_tables(model) and is_classifier(model) and hasattr(model, "partial_fit"))
def test_a_class_may_be_absent_from_a_batch(kind):
    X, y, _ = sample(kind)
    model = small(kind).partial_fit(X[y != "r"], y[y != "r"], classes=["p", "q", "r"])
    assert model.predict_proba(X).shape == (len(X), 3)
    probabilities = model.partial_fit(X[y == "r"][:1], ["r"]).predict_proba(X)
    assert probabilities.shape == (len(X), 3)
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)


@each(lambda model: hasattr(model, "export_onnx"))
def test_onnx_runtime_gives_the_same_output(kind, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")  # `make test-gpu` does not ask for it
    X, y, options = sample(kind)
    X = 100 + 30 * X  # so that a file without the scaling would fail
    model = small(kind).fit(X, y, **options)
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    method = next(getattr(model, name) for name in ("predict_proba", "predict", "transform") if hasattr(model, name))
    for rows in (X[:1], X):
        (output,) = session.run(None, {"input0": rows.astype(np.float32)})
        np.testing.assert_allclose(output, method(rows).astype(np.float32), rtol=1e-3, atol=1e-4, strict=True)


@each(lambda model: hasattr(model, "export_onnx") and (is_classifier(model) or is_regressor(model)))
def test_an_export_survives_a_constant_column_and_unix_times(kind, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    X, y, _ = sample(kind)
    for column, dtype in (np.full(30, 0.1), np.float32), (1.7e9 + X[:, 0], np.float64):
        model = small(kind).fit(rows := np.c_[X, column], y)
        model.export_onnx(tmp_path / "model.onnx")
        (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input0": rows.astype(dtype)})
        np.testing.assert_allclose(output, getattr(model, "predict_proba", model.predict)(rows), atol=1e-3)


@each(lambda model: hasattr(model, "transform") and takes_tables(model))
def test_a_transformer_can_give_data_frames(kind):
    X, y, options = sample(kind)
    frame = pd.DataFrame(X, columns=list("abcd"), index=range(100, 100 + len(X)))
    model = small(kind).set_output(transform="pandas").fit(frame, y, **options)
    result = model.transform(frame)
    assert list(result.columns) == list(model.get_feature_names_out()) and result.index.equals(frame.index)
