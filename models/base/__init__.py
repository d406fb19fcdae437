"""What all model families share, in pieces that can be used one by one. See docs/estimators.md."""

from graphdl.base.errors import warn

from . import rules
from .batches import Batches, map_rows, spaced_rows
from .estimator import Estimator
from .labels import class_weights, encode_labels, find_classes
from .scaling import Scaler
from .training import DivergenceError, EarlyStopping, Snapshot, hold_out, host_generator, make_generator, train
from .validation import Rows, check_labels, check_rows, check_targets, check_weights, is_pandas_na, is_reordered

__all__ = [
    "Batches",
    "DivergenceError",
    "EarlyStopping",
    "Estimator",
    "Rows",
    "Scaler",
    "Snapshot",
    "check_labels",
    "check_rows",
    "check_targets",
    "check_weights",
    "class_weights",
    "encode_labels",
    "find_classes",
    "hold_out",
    "host_generator",
    "is_pandas_na",
    "is_reordered",
    "make_generator",
    "map_rows",
    "rules",
    "spaced_rows",
    "train",
    "warn",
]
