"""A target that has nothing to do with the shape of p(x), with and without partial supervision of the first layer.

Forty columns come from eight factors and hold nearly all the variance. The target is the product of two more columns.
"""

import argparse

import numpy as np

from graphdl.models import DBNRegressor

ROWS = 2000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="one seed in place of five")
seeds = range(1 if parser.parse_args().quick else 5)


def test_error(seed: int, **arguments: object) -> float:
    random = np.random.default_rng(seed)
    factors, pair = random.normal(size=(2 * ROWS, 8)), random.normal(size=(2 * ROWS, 2))
    X = np.hstack([factors @ random.normal(size=(8, 40)) + random.normal(0, 0.3, (2 * ROWS, 40)), pair])
    y = pair.prod(1) + random.normal(0, 0.1, 2 * ROWS)
    model = DBNRegressor((32, 32), pretrain_epochs=60, pretrain_rate=0.002, supervised_rate=0.05, epochs=20)
    model.set_params(batch_size=32, schedule="constant", random_state=seed, **arguments).fit(X[:ROWS], y[:ROWS])
    return np.mean((model.predict(X[ROWS:]) - y[ROWS:]) ** 2)


print("mean squared error on test rows, where guessing gives 1.01 and the noise alone 0.01")
for optimizer, rate in ("momentum", 0.03), ("adam", 0.01):
    for supervision in None, "first":
        errors = [
            test_error(s, optimizer=optimizer, learning_rate=rate, partial_supervision=supervision) for s in seeds
        ]
        name = f"fine-tuned by {optimizer}, partial_supervision={supervision!r}"
        print(f"{name:55} {np.mean(errors):.3f} ({min(errors):.3f} to {max(errors):.3f})")
print("published for cotton futures, a task of this kind: 35.8% error without it, 31.4% with it")
