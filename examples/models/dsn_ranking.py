"""Ranking on fold 1 of MQ2008, beside ridge regression. `--quick` uses made-up queries."""

import argparse

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.model_selection import ParameterGrid

from graphdl.models import DSNRanker
from graphdl.models.datasets import load_mq2008
from graphdl.models.stacking.metrics import ndcg
from graphdl.models.stacking.plots import plot_depth

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", metavar="FILE", help="where to draw the error against depth")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()
rng = np.random.default_rng(options.seed)


def made_up(rows):
    X = rng.random((rows, 6))
    return X, np.digitize(X[:, 0] * X[:, 1] + rng.normal(0, 0.1, rows), [0.4, 0.6]), np.arange(rows) // 20


parts = map(made_up, (600, 200, 200)) if options.quick else load_mq2008(fold=1)
(X, y, qid), (X_val, y_val, qid_val), (X_test, y_test, qid_test) = parts
grid = {"n_components": [10] if options.quick else [30, 100], "gamma": [0.0, 0.01]}


def development_ndcg(model):
    return ndcg(y_val, model.predict(X_val), qid_val)


def report(name, scores):
    print(f"{name:20}", *(f"{ndcg(y_test, scores, qid_test, k):7.3f}" for k in (1, 3, 10)))


rankers = []
for settings in ParameterGrid(grid):
    ranker = DSNRanker(random_state=options.seed, **settings)
    rankers.append(ranker.fit(X, y, qid=qid, X_val=X_val, y_val=y_val, qid_val=qid_val))
    by_depth = " ".join(f"{1 - record['validation_error']:.3f}" for record in ranker.history_)
    print(f"{settings}: development NDCG@10 by depth {by_depth}")
best = max(rankers, key=development_ndcg)
ridge = max((Ridge(alpha).fit(X, y) for alpha in (0.1, 1, 10, 100, 1000)), key=development_ndcg)

print(f"chosen on development data: width {best.n_components}, gamma {best.gamma}, depth {best.n_modules_}")
print("test NDCG                 @1      @3     @10")
for depth, scores in enumerate(best.staged_predict(X_test), 1):
    report(f"network, depth {depth}", scores)
report("ridge", ridge.predict(X_test))
report("random order", np.zeros(len(y_test)))
if options.plot:
    plot_depth(best).figure.savefig(options.plot)
