"""The coherence of `top_words` at the defaults beside scikit-learn's LDA, and the share of them that are distinct.

Coherence is the mean NPMI of ten words a topic, in the training documents and in those held out.
"""

import argparse

import numpy as np
from default_sets import HALVES
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import train_test_split

from graphdl.models import ReplicatedSoftmax
from graphdl.models.topics.themes import coherence

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--half", choices=HALVES, default="report")
parser.add_argument("--units", type=int, nargs="+", default=[10, 50])
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

print(f"{'':24}{'training':>10}{'held out':>10}{'distinct':>10}")
for entry in (entry for entry in HALVES[options.half] if entry.task == "texts"):
    vectorizer = CountVectorizer(token_pattern="[a-z]{3,}", stop_words="english", max_df=0.5, max_features=2000)
    X, X_held = train_test_split(vectorizer.fit_transform(entry.load()[0]), test_size=0.5, random_state=options.seed)
    print(entry.name)
    for units in options.units:
        lda = LatentDirichletAllocation(units, random_state=options.seed).fit(X)
        model = ReplicatedSoftmax(units, random_state=options.seed).fit(X)
        for name, words in ("ReplicatedSoftmax", model.top_words()), ("LDA", np.argsort(-lda.components_)[:, :10]):
            figures = coherence(X, words), coherence(X_held, words), len(np.unique(words)) / words.size
            print(f"{units:4} {name:19}" + "".join(f"{figure:10.2f}" for figure in figures), flush=True)
