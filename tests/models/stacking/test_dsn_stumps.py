import numpy as np
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline

import graphdl as gd
from graphdl.models import DSNClassifier, StumpSelector
from graphdl.models.stacking import stumps

rng = np.random.default_rng(0)
PRESENT, LABELS = rng.random((60, 25)) < 0.3, np.arange(60) % 3
SIGNS = 2 * np.eye(3)[LABELS] - 1


def boosted(rounds):
    """The picks and their criteria, column by column."""
    weights = np.full(SIGNS.shape, 1 / SIGNS.size)
    for _ in range(rounds):
        sums = np.array(
            [[[(weights * (s == SIGNS))[column == b].sum(0) for s in (1, -1)] for b in (0, 1)] for column in PRESENT.T]
        )
        criteria = 2 * np.sqrt(sums.prod(2)).sum((1, 2))
        best = criteria.argmin()
        scores = np.log((sums[best, :, 0] + 1 / SIGNS.size) / (sums[best, :, 1] + 1 / SIGNS.size)) / 2
        weights = weights * np.exp(-SIGNS * scores[PRESENT[:, best].astype(int)])
        weights /= weights.sum()
        yield best, criteria[best]


@pytest.mark.parametrize("threshold", [0, 10**9], ids=["compiled", "eager"])
def test_picks_are_those_of_a_direct_search(monkeypatch, threshold):
    monkeypatch.setattr(stumps, "_WORTH_COMPILING", threshold)
    selector, (picks, criteria) = StumpSelector(12).fit(sparse.csc_array(PRESENT * 3), LABELS), zip(*boosted(12))
    assert selector.picks_.tolist() == list(picks)
    assert [record["criterion"] for record in selector.history_] == pytest.approx(criteria, abs=1e-12)
    np.testing.assert_array_equal(selector.transform(PRESENT * 3), PRESENT[:, sorted(set(picks))])
    assert selector.set_params(binary=False).transform(PRESENT * 3).max() == 3


def test_without_smoothing_the_new_weights_sum_to_the_criterion():
    weights = rng.dirichlet(np.ones(SIGNS.size)).reshape(SIGNS.shape)
    matrix = gd.SparseMatrix.from_scipy(sparse.csr_array(PRESENT * 1.0))
    _, criterion, new = stumps.boost(matrix, gd.tensor(SIGNS), gd.tensor(weights), 0.0)
    assert new.sum().item() == pytest.approx(criterion.item(), abs=1e-14)


def test_a_planted_ngram_is_picked_first():
    filler = [" ".join(rng.choice(["how", "much", "is", "the", "flight", "to"], 3)) for _ in range(80)]
    texts = [f"{words} {'cheap fare' if i % 2 else 'fare cheap'}" for i, words in enumerate(filler)]
    labels = ["price" if i % 2 else "other" for i in range(80)]
    model = make_pipeline(CountVectorizer(ngram_range=(1, 3)), StumpSelector(5), DSNClassifier(8, 1, random_state=0))
    assert model.fit(texts, labels).score(texts, labels) == 1
    assert model[0].get_feature_names_out()[model[1].picks_[0]] in ("cheap fare", "fare cheap")
    assert sparse.issparse(model[:2].transform(texts))


def test_columns_that_are_never_absent_are_reported():
    with pytest.warns(UserWarning, match="arbitrary"):
        StumpSelector(2).fit(PRESENT + 1, LABELS)
