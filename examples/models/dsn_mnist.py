"""A deep stacking network of width 3000 on MNIST. `--quick` uses scikit-learn's bundled digits and width 200.

All training rows are used, so the depth is fixed in advance. The weight decay was chosen with narrow networks, on
held-out training rows.
"""

import argparse

from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split

from graphdl.models import RBM, DSNClassifier
from graphdl.models.datasets import load_mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=3000)
parser.add_argument("--modules", type=int, default=3)
parser.add_argument("--steps", type=int, default=25)
parser.add_argument("--decay", type=float, default=3e-6, help="the L2 penalty on the lower weights")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--save", metavar="FILE", help="where to save the model")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

if options.quick:
    images, labels = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(images / 16, labels, random_state=0)
else:
    (X_train, y_train), (X_test, y_test) = load_mnist()

model = DSNClassifier(
    200 if options.quick else options.width,
    options.modules,
    n_steps=options.steps,
    alpha=1e-4,
    weight_decay=options.decay,
    scale=False,
    rbm=RBM(epochs=20, batch_size=100, learning_rate=0.02, weight_decay=2e-5, sample_visible=False),
    rbm_rows=len(X_train),
    validation_fraction=None,
    dtype="float32",
    random_state=options.seed,
    verbose=not options.quick,
).fit(X_train, y_train)
if options.save:
    model.save(options.save)

print("modules  training error  test error")
for record, labels in zip(model.history_, model.staged_predict(X_test)):
    print(f"{record['module']:7}  {record['error']:14.2%}  {(labels != y_test).mean():10.2%}")
print(f"least squares on the pixels: {1 - RidgeClassifier().fit(X_train, y_train).score(X_test, y_test):.2%}")
if not options.quick:
    print("published for a deep stacking network of width 3000: 0.83%")
