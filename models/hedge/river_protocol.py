"""What makes an estimator a classifier or regressor for river's pipelines, wrappers and checks. river is optional.

scikit-learn's checks refuse any subclass of river's `Estimator`, for its `_more_tags`. So this class inherits from
river's `Base` alone, and defines the hooks that river lets an estimator override.
"""

import copy
from typing import Any

try:
    from river.base import Base, MiniBatchClassifier, MiniBatchRegressor
except ImportError:
    Base = object  # type: ignore[assignment, misc]


class RiverEstimator(Base):
    _supervised = True
    _tags: set[str] = set()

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


class RiverRegressor(RiverEstimator):
    pass


if Base is not object:
    MiniBatchClassifier.register(RiverClassifier)
    MiniBatchRegressor.register(RiverRegressor)
