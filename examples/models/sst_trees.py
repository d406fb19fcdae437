"""Five classes of sentiment on the Stanford Sentiment Treebank, with a Tree-LSTM. `--quick` uses made-up trees."""

import argparse

from graphdl.models import TreeClassifier
from graphdl.models.datasets import load_sst

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

if options.quick:
    words = {"awful": 0, "bad": 1, "good": 3, "great": 4}
    phrases = [(f"({label} {word})", label) for word, label in words.items()]
    phrases += [(f"({4 - label} (2 not) {phrase})", 4 - label) for phrase, label in phrases]
    trees = [f"({label} {phrase} (2 {noun}))" for noun in ("film", "plot", "cast") for phrase, label in phrases]
    train, held_out = trees[:20], {"development": trees[20:]}
else:
    (train, _), (development, _), (test, _) = load_sst()
    held_out = {"development": development, "test": test}

# With no y, the labels are those in the trees: every phrase is a training example, and the roots are scored.
model = TreeClassifier(random_state=options.seed, verbose=True).fit(train)
for name, split in held_out.items():
    print(f"{name} accuracy at the roots {model.score(split):.2%}")

phrases = [("good", "film"), (("not", "good"), "film")]
for phrase, label in zip(phrases, model.predict(phrases)):
    print(label, phrase)
