"""The slots of requests about flights (ATIS), with and without a CRF. `--quick` uses made-up ones."""

import argparse
import itertools

from sklearn.model_selection import train_test_split

from graphdl.models import SequenceTagger
from graphdl.models.datasets import load_atis_slots
from graphdl.models.sequences import find_spans, span_f1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--vectors", help="a text file of pretrained word vectors")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()


def slot(kind, words):
    return [f"B-{kind}"] + [f"I-{kind}"] * (len(words) - 1)


def is_valid(tags):
    return all(tags[span.start].startswith("B") for span in find_spans(tags))


if options.quick:
    routes = list(itertools.permutations([["boston"], ["denver"], ["new", "york"], ["salt", "lake", "city"]], 2))
    sentences = [["flights", "from", *a, "to", *b] for a, b in routes]
    tags = [["O", "O", *slot("from", a), "O", *slot("to", b)] for a, b in routes]
    X_train, X_test, y_train, y_test = train_test_split(sentences, tags, random_state=0)
else:
    (X_train, y_train), (X_test, y_test) = load_atis_slots()

for crf in [True] if options.quick else [False, True]:
    tagger = SequenceTagger(crf=crf, word_vectors=options.vectors, random_state=options.seed).fit(X_train, y_train)
    predicted = tagger.predict(X_test)
    invalid = sum(not is_valid(tags) for tags in predicted)
    print(f"crf={crf}: span F1 {span_f1(y_test, predicted):.2%}, {invalid} of {len(X_test)} requests with invalid tags")

request = ["flights", "from", "new", "york", "to", "denver"]
for kind, start, stop in find_spans(tagger.predict([request])[0]):
    print(f"{kind}: {' '.join(request[start:stop])}")
