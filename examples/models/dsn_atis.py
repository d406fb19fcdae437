"""ATIS intents from n-grams that boosted stumps select. `--quick` uses made-up requests."""

import argparse

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

from graphdl.models import DSNClassifier, StumpSelector
from graphdl.models.datasets import load_atis
from graphdl.models.stacking.plots import plot_depth

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", metavar="FILE", help="where to draw the error against depth")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()


def made_up(count, rng):
    openings = {"flight": "show me flights", "airfare": "show me fares", "distance": "how far is it"}
    intents, cities = rng.choice(list(openings), count), rng.choice(["boston", "denver", "dallas"], (count, 2))
    return [f"{openings[intent]} from {a} to {b}" for intent, (a, b) in zip(intents, cities)], intents


rng = np.random.default_rng(options.seed)
(texts, intents), (test_texts, test_intents) = (made_up(300, rng), made_up(100, rng)) if options.quick else load_atis()
stumps, width = (20, 20) if options.quick else (400, 300)

ngrams = CountVectorizer(ngram_range=(1, 3), binary=True, token_pattern=r"\S+")
everything, test_everything = ngrams.fit_transform(texts), ngrams.transform(test_texts)
selector = StumpSelector(stumps).fit(everything, intents)
selected, test_selected = selector.transform(everything), selector.transform(test_everything)
first = ngrams.get_feature_names_out()[selector.picks_[:5]].tolist()
print(f"{stumps} stumps picked {selected.shape[1]} of {everything.shape[1]} n-grams, beginning with {first}")

model = DSNClassifier(width, 5, n_steps=15, alpha=1e-2, weight_decay=0, random_state=options.seed).fit(
    selected, intents
)
test_errors = [f"{(labels != test_intents).mean():.2%}" for labels in model.staged_predict(test_selected)]
print("modules  training  development     test")
for record, test in zip(model.history_, test_errors + ["cut"] * model.patience):
    print(f"{record['module']:7}  {record['error']:8.2%}  {record['validation_error']:11.2%}  {test:>7}")
print(f"test error at the depth chosen on development data, {model.n_modules_}: {test_errors[-1]}")
for name, rows, test_rows in ("the selected", selected, test_selected), ("all", everything, test_everything):
    baseline = LogisticRegression(C=10, max_iter=1000).fit(rows, intents)
    print(f"logistic regression on {name} n-grams: {1 - baseline.score(test_rows, test_intents):.2%}")
if options.plot:
    plot_depth(model).figure.savefig(options.plot)
