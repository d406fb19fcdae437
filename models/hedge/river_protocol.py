"""What makes an estimator a classifier or regressor for river's pipelines, wrappers and checks. river is optional.

scikit-learn's checks refuse any subclass of river's `Estimator`, for its `_more_tags`. So these classes inherit from
river's `Base` alone. Their names with an underscore are the hooks that river's own estimators override.
"""

import copy
from typing import Any

try:
    from river.base import Base, Classifier, Regressor
except ModuleNotFoundError:
    Base = object  # type: ignore[assignment, misc]


class RiverEstimator(Base):
    _supervised = True  # pipelines and evaluation pass it y
    _mutable_attributes = {"learning_rate", "beta", "smoothing", "input_boost"}  # what `mutate` may set
    _tags: set[str] = set()  # river's checks read this, and the next

    def _unit_test_skips(self) -> set[str]:
        return set()

    def __str__(self) -> str:
        return repr(self)

    def clone(self: Any, new_params: dict[str, Any] | None = None, include_attributes: bool = False) -> Any:
        """An untrained model with the same arguments, or with `include_attributes` a full copy."""
        model = copy.deepcopy(self) if include_attributes else type(self)(**copy.deepcopy(self.get_params()))
        return model.set_params(**new_params or {})


class RiverClassifier(RiverEstimator):
    _multiclass = True
    _mutable_attributes = {*RiverEstimator._mutable_attributes, "class_weight"}


class RiverRegressor(RiverEstimator):
    pass


if Base is not object:
    Classifier.register(RiverClassifier)
    Regressor.register(RiverRegressor)
