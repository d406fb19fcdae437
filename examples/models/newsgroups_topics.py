"""Topics of 20 Newsgroups, and the Replicated Softmax models against LDA in likelihood, accuracy and retrieval.

`--quick` needs no download: it makes up a small corpus.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import digamma
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline

import graphdl as gd
from graphdl.models import OverReplicatedSoftmax, ReplicatedSoftmax
from graphdl.models.datasets import load_newsgroups, load_newsgroups_counts
from graphdl.models.topics import RetrievalCurves, retrieval_curves

PROTOCOL = """
Perplexity is exp(-mean over documents of log p(words) / length), on round(log(1 + count)), for every test post.
For the two-layer model it is an upper bound. Accuracy is that of logistic regression on the frozen features.
The published figures are for another vocabulary of 2,000 words, stemmed and without stop words, so compare each
with its own unigram. Their perplexities are from plain AIS, on 50 test posts (Salakhutdinov and Hinton, 2009) or,
marked *, on 1,000 posts with 128 units and M=100 (Srivastava, Salakhutdinov and Hinton, 2013)."""


class LDA:
    """Latent Dirichlet allocation by collapsed variational inference (CVB0), with both priors learned."""

    def __init__(self, topics: int, sweeps: int, seed: int) -> None:
        self.topics, self.sweeps, self.generator = topics, sweeps, gd.random.Generator(seed)

    def fit_transform(self, counts: sparse.csr_array) -> np.ndarray:
        self.alpha, self.beta = np.full(self.topics, 2.5 / self.topics), 0.05
        self.word_topics = gd.Variable(gd.zeros((counts.shape[1], self.topics), gd.float32), trainable=False)
        return self._infer(counts, self.sweeps, learn=True)

    def transform(self, counts: sparse.csr_array) -> np.ndarray:
        return self._infer(counts, self.sweeps // 3, learn=False)

    def _infer(self, counts: sparse.csr_array, sweeps: int, learn: bool) -> np.ndarray:
        """Each document's proportions of the topics. Every stored count has a belief about its topic."""
        entries, word_topics = counts.tocoo(), self.word_topics
        document_topics = gd.Variable(gd.zeros((counts.shape[0], self.topics), gd.float32), trainable=False)

        @gd.compile
        def update(rows: Any, words: Any, sizes: Any, old: Any, noise: Any, alpha: Any, beta: float) -> gd.Tensor:
            own = old if learn else 0
            odds = (gd.maximum(document_topics[rows] - old, 0) + alpha) * (
                gd.maximum(word_topics[words] - own, 0) + beta
            )
            odds = odds / (gd.maximum(gd.sum(word_topics, 0) - own, 0) + len(word_topics) * beta) * noise
            new = odds / gd.sum(odds, 1, keepdims=True)
            document_topics.assign(document_topics.at[rows].add(sizes[:, None] * (new - old)))
            if learn:
                word_topics.assign(word_topics.at[words].add(sizes[:, None] * (new - old)))
            return new

        size = min(4096, entries.nnz)
        columns = entries.row.astype(np.int64), entries.col.astype(np.int64), entries.data.astype(np.float32)
        blocks = list(zip(*(np.pad(x, (0, -len(x) % size)).reshape(-1, size) for x in columns)))
        beliefs = [gd.zeros((size, self.topics), gd.float32)] * len(blocks)
        for sweep in range(sweeps):
            for i in np.random.default_rng(sweep).permutation(len(blocks)):
                noise = self.generator.uniform((size, self.topics)) ** 8 + 1e-9 if learn and not sweep else 1.0
                beliefs[i] = update(*blocks[i], beliefs[i], noise, self.alpha.astype(np.float32), self.beta)
            if learn and sweep >= sweeps // 3 and sweep % 5 == 0:
                self.alpha = refit_prior(document_topics.numpy(), self.alpha)
                self.beta = float(refit_prior(word_topics.numpy().T, np.full(len(word_topics), self.beta)).mean())
        totals = np.maximum(document_topics.numpy(), 0) + self.alpha
        return totals / totals.sum(1, keepdims=True)

    def score_samples(self, counts: sparse.csr_array, particles: int) -> np.ndarray:
        topics = np.maximum(self.word_topics.numpy(), 0) + self.beta
        return lda_log_likelihood(counts, topics / topics.sum(0), self.alpha, particles, self.generator)


def refit_prior(expected: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Minka's fixed point for a Dirichlet prior. An expected count stands for zero, or else for a larger count."""
    expected = np.maximum(expected.astype(np.float64), 1e-12)
    used, totals = -np.expm1(-expected), expected.sum(1)
    for _ in range(2):
        gain = (used * (digamma(expected / used + prior) - digamma(prior))).sum(0)
        prior = np.maximum(prior * gain / (digamma(totals + prior.sum()) - digamma(prior.sum())).sum(), 1e-6)
    return prior


def lda_log_likelihood(
    counts: sparse.csr_array, topics: np.ndarray, alpha: np.ndarray, particles: int, generator: gd.random.Generator
) -> np.ndarray:
    """log p(words) of each document, its proportions summed out, by a particle filter that is unbiased for p.

    `topics` has a column for each topic. A particle is the prior plus the topic counts of the words so far.
    """
    lengths, group = counts.sum(1).astype(np.int64), 8
    topics, alpha = gd.tensor(topics, gd.float32), gd.tensor(alpha, gd.float32)

    def advance(carry: tuple[Any, Any], words: gd.Tensor) -> tuple[Any, None]:
        seen, total = carry
        probabilities = topics[gd.maximum(words, 0)][:, None]
        weights = gd.cumulative_sum(gd.sum(seen * probabilities, 2), 1)
        total = total + gd.where(words < 0, 0, gd.log(weights[:, -1] / (particles * gd.sum(seen[:, 0], 1))))
        # Systematic resampling; then each particle draws the word's topic.
        points = (gd.astype(gd.arange(particles), gd.float32) + generator.uniform((group, 1))) / particles
        parents = gd.sum(weights[:, :-1, None] <= (points * weights[:, -1:])[:, None], 1)
        seen = seen[gd.arange(group)[:, None], parents]
        edges = gd.cumulative_sum(seen * probabilities, 2)
        drawn = gd.sum(
            edges[:, :, :-1] <= generator.uniform((group, particles, 1)) * edges[:, :, -1:], 2, keepdims=True
        )
        return (seen + (gd.arange(len(alpha)) == drawn), total), None

    @gd.compile
    def score(words: gd.Tensor, longest: gd.Tensor) -> gd.Tensor:
        start = gd.broadcast_to(alpha, (group, particles, len(alpha))), gd.zeros(group, gd.float64)
        return gd.scan(advance, start, words, longest)[0][1]

    result, order, shuffler = np.zeros(len(lengths)), np.argsort(lengths), np.random.default_rng(0)
    for rows in np.split(order, range(group, len(order), group)):
        words = np.full((lengths.max(), group), -1)
        for column, row in enumerate(rows):
            entries = slice(*counts.indptr[row : row + 2])
            tokens = np.repeat(counts.indices[entries], counts.data[entries].astype(np.int64))
            words[: len(tokens), column] = shuffler.permutation(tokens)
        result[rows] = score(words, np.array(lengths[rows].max())).numpy()[: len(rows)]
    return result


class Corpus(NamedTuple):
    train: sparse.csr_array
    train_labels: np.ndarray
    test: sparse.csr_array
    test_labels: np.ndarray

    def with_log_counts(self) -> Self:
        train, test = (sparse.csr_array(x, dtype=np.float64).log1p().rint() for x in (self.train, self.test))
        return self._replace(train=train, test=test)

    def perplexity(self, log_probabilities: np.ndarray) -> float:
        return float(np.exp(-np.mean(log_probabilities / self.test.sum(1))))

    def accuracy(self, train: Any, test: Any) -> float:
        """The penalty is chosen on the last quarter of each group's training posts, as the test posts are later too."""
        if not sparse.issparse(train):
            mean, spread = train.mean(0), np.sqrt(train.var(0).sum())
            train, test = (train - mean) / spread, (test - mean) / spread
        last_quarter = list(StratifiedKFold(4).split(train, self.train_labels))[-1:]
        search = GridSearchCV(LogisticRegression(max_iter=500), {"C": [0.3, 1, 3, 10]}, cv=last_quarter)
        return search.fit(train, self.train_labels).score(test, self.test_labels)


def made_up_posts(count: int = 600) -> tuple[list[str], np.ndarray]:
    themes = {
        "space": "orbit launch moon rocket shuttle probe crew lunar",
        "hockey": "goal team season playoff puck coach league score",
        "cars": "engine brake dealer tyre speed clutch fuel gear",
    }
    random, common = np.random.default_rng(0), ["people", "time", "question", "reason", "today", "place"]
    labels = random.choice(list(themes), count)
    return [" ".join(random.choice(themes[x].split() + common, random.integers(2, 40))) for x in labels], labels


def show_topics(posts: list[str], units: int, max_df: float, **options: Any) -> None:
    vectorizer = CountVectorizer(token_pattern="[a-z]{3,}", stop_words="english", max_df=max_df, max_features=2000)
    # These settings make the units easier to read, at a cost in likelihood.
    readable = {"algorithm": "cd", "mode_penalty": 0, "sparsity_target": 0.1, "sparsity_cost": 0.1}
    model = ReplicatedSoftmax(units, log_counts=True, **readable | options)
    make_pipeline(vectorizer, model).fit(posts)
    for unit, words in enumerate(model.top_words(vectorizer.get_feature_names_out(), 8)):
        print(f"unit {unit:2}:", *words)


def compare(corpus: Corpus, quick: bool, seed: int) -> dict[str, RetrievalCurves]:
    """Print the table, and give the retrieval curves of the larger models."""
    few, many, sweeps, particles = (4, 16, 40, 8) if quick else (50, 512, 100, 128)
    train, test, curves = corpus.train, corpus.test, {}
    shared: dict[str, Any] = {"random_state": seed} | ({"epochs": 30, "learning_rate": 0.02} if quick else {})
    # The papers' way of training gives the best features, and a likelihood that is of no use.
    for_features = {"algorithm": "cd", "mode_penalty": 0} | shared

    def row(name: str, scores: Any, features: Any, published: tuple[str, str], retrieve: bool = False) -> None:
        perplexity = "" if scores is None else f"{corpus.perplexity(scores):.0f}"
        accuracy = "" if features is None else f"{corpus.accuracy(*features):.1%}"
        print(f"{name:<48}{perplexity:>11}{published[0]:>11}{accuracy:>11}{published[1]:>11}", flush=True)
        if retrieve:
            curves[name] = retrieval_curves(features[1], corpus.test_labels, features[0], corpus.train_labels)

    def features(model: Any) -> tuple[Any, Any]:
        return model.fit_transform(train), model.transform(test)

    def likelihood_row(name: str, model: Any, published: str, score: Callable[..., Any] | None = None) -> None:
        found = features(model)
        row(name, (score or model.score_samples)(test), found, (published, ""))

    print(f"\n{'':<48}{'perplexity':>11}{'published':>11}{'accuracy':>11}{'published':>11}")
    totals = train.sum(0) + 1
    row("unigram", test @ np.log(totals / totals.sum()), None, ("1335", ""))
    lda = LDA(few, sweeps, seed)
    likelihood_row(f"LDA, {few} topics", lda, "1091", lambda counts: lda.score_samples(counts, particles))
    likelihood_row(f"Replicated Softmax, {few} units", ReplicatedSoftmax(few, **shared), "953")
    likelihood_row(f"Over-Replicated Softmax, {few} units, M=10", OverReplicatedSoftmax(few, **shared), "958*")
    two_layers = OverReplicatedSoftmax(many, hidden_words=100, full_epochs=0, **{"epochs": 20} | for_features)
    for name, model, published in [
        ("TF-IDF", TfidfTransformer(), ""),
        (f"LDA, {many} topics", LDA(many, sweeps * 2 // 5, seed), "64.2%"),
        (f"Replicated Softmax, {many} units, CD", ReplicatedSoftmax(many, **{"epochs": 50} | for_features), "67.7%"),
        (f"Over-Replicated Softmax, {many} units, M=100, CD", two_layers, "69.1%"),
    ]:
        row(name, None, features(model), ("", published), retrieve=True)
    print(PROTOCOL)
    return curves


def plot_retrieval(curves: dict[str, RetrievalCurves], lengths: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    overall, by_length = figure.subplots(1, 2, sharey=True)
    bands = np.array_split(np.argsort(lengths, kind="stable"), 10)
    for name, curve in curves.items():
        overall.semilogx(curve.recall, curve.mean("label"), label=name)
        at_one_percent = curve.precision[:, np.abs(curve.recall - 0.01).argmin()]
        by_length.plot([np.median(lengths[x]) for x in bands], [at_one_percent[x].mean() for x in bands], "o-")
    overall.set(xlabel="recall", ylabel="precision", title="Test posts as queries, mean over groups", ylim=(0, None))
    by_length.set(xlabel="words in the query (medians of tenths)", title="At a recall of 0.01, by length")
    overall.legend(loc="lower left")
    figure.savefig(path, dpi=120)
    print(f"\nwrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="newsgroups_retrieval.png", help="where to write the retrieval curves")
    options = parser.parse_args()
    if options.quick:
        posts, labels = made_up_posts()
        show_topics(posts, 4, 0.5, epochs=30, learning_rate=0.02, random_state=options.seed)
        counts = CountVectorizer().fit_transform(posts)
        corpus = Corpus(counts[:400], labels[:400], counts[400:], labels[400:])
    else:
        show_topics(load_newsgroups()[0][0], 20, 0.1, epochs=20, random_state=options.seed)
        train, test, _ = load_newsgroups_counts()
        corpus = Corpus(*train, *test)
    corpus = corpus.with_log_counts()
    plot_retrieval(compare(corpus, options.quick, options.seed), corpus.test.sum(1), options.plot)


if __name__ == "__main__":
    main()
