"""LinearClassifier beside LogisticRegression on TF-IDF, both at their defaults: the time of `fit`, and the accuracy.

The first fit includes compilation. "hashed" has the same words in 2^20 columns, which a step does not pay for.
"""

import argparse
import time
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from graphdl.models import LinearClassifier, datasets


def sentences() -> list[tuple[list[str], np.ndarray]]:
    """The positive and negative sentences of the sentiment treebank."""
    train, _, test = datasets.load_sst()
    return [([" ".join(x.words()) for x in trees if x.label != 2], y[y != 2] > 2) for trees, y in (train, test)]


CORPORA: dict[str, tuple[Any, Any]] = {
    "newsgroups": (datasets.load_newsgroups, TfidfVectorizer()),
    "hashed": (datasets.load_newsgroups, make_pipeline(HashingVectorizer(alternate_sign=False), TfidfTransformer())),
    "sentences": (sentences, TfidfVectorizer()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=CORPORA, nargs="?", default="newsgroups")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    load, vectorizer = CORPORA[options.corpus]
    (texts, y), (test_texts, y_test) = load()
    X, X_test = vectorizer.fit_transform(texts), vectorizer.transform(test_texts)
    print(f"{X.shape[0]:,} rows, {X.shape[1]:,} columns")
    models = {
        "graphdl, first fit": LinearClassifier(random_state=0),
        "graphdl, again": LinearClassifier(random_state=1),
    }
    for name, model in (models if options.no_peer else models | {"LogisticRegression": LogisticRegression()}).items():
        start = time.perf_counter()
        model.fit(X, y)
        print(f"{name:20}{time.perf_counter() - start:8.2f} s{model.score(X_test, y_test):8.1%}", flush=True)


if __name__ == "__main__":
    main()
