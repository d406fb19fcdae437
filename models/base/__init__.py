"""What all model families share, in pieces that can be used one by one. See docs/models/estimators.md."""

from graphdl.base.errors import warn

from . import rules
from .batches import Batches, bucket, gather, map_finite, map_rows, plan_rows, spaced_rows, spread
from .estimator import Estimator, FeatureNamesOut
from .labels import class_weights, encode_labels, find_classes, weigh_classes
from .scaling import Scaler, Statistics
from .scores import ClassifierMixin, RegressorMixin
from .training import (
    DivergenceError,
    EarlyStopping,
    Patience,
    Snapshot,
    hold_out,
    host_generator,
    make_generator,
    pace,
    train,
)
from .validation import Rows, check_labels, check_rows, check_targets, check_weights, is_pandas_na, is_reordered

__all__ = [
    "Batches",
    "ClassifierMixin",
    "DivergenceError",
    "EarlyStopping",
    "Estimator",
    "FeatureNamesOut",
    "Patience",
    "RegressorMixin",
    "Rows",
    "Scaler",
    "Snapshot",
    "Statistics",
    "bucket",
    "check_labels",
    "check_rows",
    "check_targets",
    "check_weights",
    "class_weights",
    "encode_labels",
    "find_classes",
    "gather",
    "hold_out",
    "host_generator",
    "is_pandas_na",
    "is_reordered",
    "make_generator",
    "map_finite",
    "map_rows",
    "pace",
    "plan_rows",
    "rules",
    "spaced_rows",
    "spread",
    "train",
    "warn",
    "weigh_classes",
]
