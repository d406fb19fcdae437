"""The intent of requests about flights (ATIS), from an LSTM and from a bag of words. `--quick` uses made-up ones."""

import argparse
import itertools

from sklearn.model_selection import train_test_split

from graphdl.models import TextClassifier
from graphdl.models.datasets import load_atis

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

if options.quick:
    openings = {"show me flights": "flight", "how much is a ticket": "airfare", "which airlines fly": "airline"}
    routes = list(itertools.permutations(["boston", "denver", "dallas", "oakland"], 2))
    rows = [(f"{opening} from {a} to {b}", intent) for opening, intent in openings.items() for a, b in routes]
    X_train, X_test, y_train, y_test = train_test_split(*zip(*rows), random_state=0)
else:
    (X_train, y_train), (X_test, y_test) = load_atis()

request = "How much is a ticket from Lisbon to Denver?"
for encoder in "lstm", "bag":
    model = TextClassifier(encoder, random_state=options.seed).fit(X_train, y_train)
    print(f"{encoder}: test error {1 - model.score(X_test, y_test):.2%}; {request!r} is {model.predict([request])[0]}")
