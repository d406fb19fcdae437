"""Writes the version 1 model file of each named estimator that has none.

PYTHONPATH=tests python -m support.write_fixture NAME ...
"""

import sys

from graphdl import models
from support.estimators import fitted, outputs, version_1_file


def write(kind):
    path = version_1_file(kind)
    if path.exists():
        print("kept", path)
        return
    model, X, _ = fitted(kind)
    # Public fitted attributes are stored, so the file carries its own question and answer.
    model.fixture_input_, model.fixture_outputs_ = X[:6], outputs(model, X[:6])
    model.save(path)
    print("wrote", path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(models.ESTIMATORS[name])
