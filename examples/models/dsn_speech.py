"""Spoken digits from windows of 11 frames of cepstral coefficients. `--quick` uses made-up recordings."""

import argparse

import numpy as np
from sklearn.linear_model import RidgeClassifier

from graphdl.models import DSNClassifier
from graphdl.models.datasets import load_spoken_digits
from graphdl.models.stacking.plots import plot_depth

CONTEXT = 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=300)
parser.add_argument("--modules", type=int, default=4)
parser.add_argument("--steps", type=int, default=15)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", metavar="FILE", help="where to draw the error against depth")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()
rng = np.random.default_rng(options.seed)


def made_up(count):
    recordings = np.arange(12 * count) // 12
    digits = rng.integers(10, size=count)[recordings]
    return np.eye(10, 13)[digits] + rng.normal(size=(len(digits), 13)), digits, recordings


def windows(frames, recordings):
    """Each frame with its neighbours. At the ends of a recording the last frame is repeated."""
    first, last = np.searchsorted(recordings, recordings), np.searchsorted(recordings, recordings, "right") - 1
    index = np.arange(len(frames))[:, None] + np.arange(-CONTEXT, CONTEXT + 1)
    return frames[index.clip(first[:, None], last[:, None])].reshape(len(frames), -1)


parts = (made_up(200), made_up(50)) if options.quick else load_spoken_digits()
(frames, y, recordings), (test_frames, y_test, test_recordings) = parts
X, X_test = windows(frames, recordings), windows(test_frames, test_recordings)
# Neighbouring frames are nearly equal, so development rows must be whole recordings.
held = rng.random(recordings[-1] + 1)[recordings] < 0.1


def errors(labels):
    """Of frames, and of recordings by the vote of their frames."""
    votes = np.zeros((test_recordings[-1] + 1, 10))
    np.add.at(votes, (test_recordings, labels), 1)
    spoken = y_test[np.unique(test_recordings, return_index=True)[1]]
    return f"{(labels != y_test).mean():11.2%}  {(votes.argmax(1) != spoken).mean():15.2%}"


width, steps = (20, 3) if options.quick else (options.width, options.steps)
model = DSNClassifier(
    width, options.modules, n_steps=steps, alpha=1e-4, weight_decay=0, dtype="float32", random_state=options.seed
)
model.fit(X[~held], y[~held], X_val=X[held], y_val=y[held])

tests = [errors(labels) for labels in model.staged_predict(X_test)]
print("modules  training  development  test frames  test recordings")
for record, test in zip(model.history_, tests + [f"{'cut':>11}"] * model.patience):
    print(f"{record['module']:7}  {record['error']:8.2%}  {record['validation_error']:11.2%}  {test}")
print(f"{'least squares on the windows':30}  {errors(RidgeClassifier().fit(X, y).predict(X_test))}")
if options.plot:
    plot_depth(model).figure.savefig(options.plot)
