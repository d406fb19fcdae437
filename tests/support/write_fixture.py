"""Writes a model file, in today's format, for each named estimator that has none.

PYTHONPATH=tests python -m support.write_fixture NAME ...
"""

import sys

from graphdl import models
from graphdl.base.file_format import VERSION
from support import FIXTURES
from support.estimators import fitted, oldest_file, outputs


def write(kind):
    if kept := oldest_file(kind):
        print("kept", kept)
        return
    path = FIXTURES / f"model-v{VERSION}-{kind.__name__}.safetensors"
    model, X, _ = fitted(kind)
    # Public fitted attributes are stored, so the file carries its own question and answer.
    model.fixture_input_, model.fixture_outputs_ = X[:6], outputs(model, X[:6])
    model.save(path)
    print("wrote", path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(models.ESTIMATORS[name])
