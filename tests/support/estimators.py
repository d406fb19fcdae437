"""Every estimator of graphdl.models, each with a small configuration and data to fit it on."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, is_regressor
from sklearn.utils import get_tags

from graphdl import models
from support import FIXTURES
from support.settings import ARGUMENTS, SAMPLES

KINDS = [x for x in vars(models).values() if isinstance(x, type) and issubclass(x, BaseEstimator)]
KINDS = [kind for kind in KINDS if kind.__name__ != "Estimator"]

SMALL = {"hidden_layer_sizes": (6,), "n_components": 4, "n_modules": 2, "epochs": 3, "random_state": 0}
"""Arguments that make a model quick and its file small, for the estimators that have them."""


def each(condition=lambda model: True):
    kinds = [kind for kind in KINDS if condition(kind())]
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)


def takes_tables(model):
    return get_tags(model).input_tags.two_d_array and type(model).__name__ not in SAMPLES


def small(kind):
    known = kind().get_params()
    return kind(**{name: value for name, value in SMALL.items() if name in known} | ARGUMENTS.get(kind.__name__, {}))


def sample(kind):
    if kind.__name__ in SAMPLES:
        return SAMPLES[kind.__name__]()
    codes = np.arange(30) % 3
    X = np.random.default_rng(0).poisson(1 + 3 * np.eye(3, 4)[codes]).astype(np.float64)
    return X, 1.5 * codes if is_regressor(kind()) else np.array(["p", "q", "r"])[codes], {}


def fitted(kind):
    X, y, extra = sample(kind)
    return small(kind).fit(X, y, **extra), X, y


def outputs(model, X):
    methods = "predict", "predict_proba", "decision_function", "transform"
    results = {name: getattr(model, name)(X) for name in methods if hasattr(model, name)}
    assert results
    return {name: x.toarray() if sparse.issparse(x) else x for name, x in results.items()}


def assert_close(actual, expected, tolerance=1e-4):
    if isinstance(expected, dict):
        for name in expected:
            assert_close(actual[name], expected[name], tolerance)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def oldest_file(kind):
    """A model that was saved in the first format that had this estimator, or None."""
    return min(FIXTURES.glob(f"model-v*-{kind.__name__}.safetensors"), default=None)
