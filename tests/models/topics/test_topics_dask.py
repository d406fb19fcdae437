"""Topic models on a Dask array of sparse blocks."""

import dask
import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from graphdl.models import ReplicatedSoftmax


def test_chunks_sorted_by_topic_give_the_perplexity_of_one_machine():
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(30, 0.3), 3).repeat(200, 0)
    counts = rng.multinomial(rng.integers(30, size=600), topics)  # some documents are empty
    X = da.from_array(counts, ((190, 0, 210, 200), 30)).map_blocks(sparse.csr_matrix)
    expected = ReplicatedSoftmax(4, epochs=40, batch_size=16, learning_rate=0.02, random_state=0).fit(counts)
    with dask.config.set({"graphdl.replicas": 2}):
        model = clone(expected).fit(X)
    assert model.perplexity(X) == pytest.approx(model.perplexity(counts))
    assert model.perplexity(counts) == pytest.approx(expected.perplexity(counts), 0.02)
    assert (model.n_documents_seen_, model.n_words_seen_) == (np.count_nonzero(counts.sum(1)), counts.sum())
    np.testing.assert_allclose(model._learner.unigram.numpy(), expected._learner.unigram.numpy(), 1e-5)
    np.testing.assert_allclose(model.transform(X).compute(), model.transform(counts), atol=1e-6)
    counts[400, 7] = -1
    with pytest.raises(ValueError, match=r"Negative values.* in row 400, column 7"):
        model.fit(da.from_array(counts, 150))
