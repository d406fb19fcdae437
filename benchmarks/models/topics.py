"""An epoch of the Replicated Softmax against the same algorithm in PyTorch, and the memory that a large corpus takes.

python benchmarks/models/topics.py            both, on made-up corpora; the first has the sizes of 20 Newsgroups
python benchmarks/models/topics.py memory     one of them
"""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from graphdl.models import ReplicatedSoftmax

BATCH = 128


def corpus(documents: int, words: int, mean_length: float) -> sparse.csr_array:
    """Log-normal lengths, and words by Zipf's law in an order that depends on the document's theme."""
    random, parts = np.random.default_rng(0), []
    zipf, themes = 1 / (np.arange(words) + 50), np.array([random.permutation(words) for _ in range(20)])
    for count in np.diff([*range(0, documents, 2000), documents]):
        rows = np.repeat(np.arange(count), np.ceil(random.lognormal(np.log(mean_length) - 0.4, 0.9, count)).astype(int))
        columns = themes[rows % len(themes), random.choice(words, len(rows), p=zipf / zipf.sum())]
        parts.append(sparse.csr_array((np.ones(len(rows), np.int64), (rows, columns)), (count, words)))
    return sparse.vstack(parts, "csr")


def graphdl_epoch(counts: sparse.csr_array, units: int) -> Callable[[], Any]:
    model = ReplicatedSoftmax(units, batch_size=BATCH, random_state=0)
    return lambda: model.partial_fit(counts)


def torch_epoch(counts: sparse.csr_array, units: int, dense: bool) -> Callable[[], Any]:
    """Centred PCD with replica exchange and the mode penalty, with hand-written gradients and fused Adam.

    Words are drawn by one cumulative sum and one search. Counts are bags of words, or with `dense` a matrix.
    """
    import torch
    from torch.nn.functional import embedding_bag

    random, (documents, words) = np.random.default_rng(0), counts.shape
    all_lengths, counts = counts.sum(1), counts.astype(np.float32)
    unigram = torch.tensor((counts.sum(0) + 1) / (counts.sum() + words), dtype=torch.float32)
    weights, word_shift, hidden_shift = 0.01 * torch.randn(words, units), torch.zeros(words), torch.zeros(units)
    mean, chains, places = torch.full((units,), 0.5), torch.full((BATCH, units), 0.5), torch.arange(BATCH)
    log_unigram, allowance = unigram.log(), (0.1 + 10 * unigram).log()
    partners = [(((places + odd) ^ 1) - odd).clamp(0, BATCH - 1) for odd in (0, 1)]
    groups = [{"params": [weights, word_shift]}, {"params": [hidden_shift], "lr": 3e-4}]
    optimizer = torch.optim.Adam(groups, 3e-3, weight_decay=0, fused=True)

    def bag(rows: Any, columns: Any, values: Any, starts: Any) -> tuple[Any, Callable[[Any], Any], Any]:
        """counts @ weights, the function x -> counts.T @ x, and the counts' column sums."""
        if dense:
            matrix = torch.zeros(BATCH * words).index_add_(0, rows * words + columns, values).view(BATCH, words)
            return matrix @ weights, lambda x: matrix.T @ x, matrix.sum(0)
        by_word, sizes = columns.to(torch.int16).argsort(), torch.bincount(columns, minlength=words)
        arguments = {"offsets": sizes.cumsum(0) - sizes, "mode": "sum", "per_sample_weights": values[by_word]}
        return (
            embedding_bag(columns, weights, starts, mode="sum", per_sample_weights=values),
            lambda x: embedding_bag(rows[by_word], x, **arguments),
            torch.bincount(columns, values, words),
        )

    def step(batch: sparse.csr_array, sizes: Any) -> None:
        lengths = sizes.float()
        word_bias, hidden_bias = log_unigram + word_shift - weights @ mean, hidden_shift - unigram @ weights
        starts = torch.from_numpy(batch.indptr).long()
        rows = torch.repeat_interleave(starts.diff())
        values = torch.from_numpy(batch.data) / lengths[rows]
        inputs, data_product, data_words = bag(rows, torch.from_numpy(batch.indices).long(), values, starts[:-1])
        data = torch.sigmoid(lengths[:, None] * (inputs + hidden_bias))

        states = (torch.rand_like(chains) < chains).float()
        logits = torch.addmm(word_bias, states, weights.T)
        peak = logits.amax(1, keepdim=True)
        edges = logits.sub_(peak).exp_().cumsum_(1)
        scores = states @ hidden_bias + peak[:, 0] + edges[:, -1].log()
        partner = partners[random.integers(2)]
        gain = (lengths - lengths[partner]) * (scores[partner] - scores)
        order = torch.where(torch.rand(BATCH)[torch.minimum(places, partner)].log() < gain, partner, places)
        owners = torch.repeat_interleave(sizes)
        offsets, sources = edges[:, -1].double().cumsum(0) - edges[:, -1], order[owners]
        points = torch.rand(len(owners)) * edges[:, -1][sources] + offsets[sources]
        drawn = torch.searchsorted(edges.double().add_(offsets[:, None]).view(-1), points) - sources * words
        inputs, model_product, model_words = bag(
            owners, drawn.clamp_(0, words - 1), (1 / lengths)[owners], sizes.cumsum(0) - sizes
        )
        torch.sigmoid(lengths[:, None] * (inputs + hidden_bias), out=chains)

        hidden_shift.grad, word_shift.grad = (chains - data).mean(0), (model_words - data_words) / BATCH
        gradient = model_product((chains - mean) / BATCH).sub_(data_product((data - mean) / BATCH))
        favoured = (weights + hidden_bias).clamp_(min=0)
        force = unigram * (word_bias + favoured.sum(1) - scores.mean() - allowance).clamp_(min=0)
        gradient.addcmul_(force[:, None], favoured.sign_()).add_(weights, alpha=0.1 / documents)
        weights.grad = gradient.addmm_(
            torch.stack([unigram, force], 1), torch.stack([hidden_shift.grad, mean]), alpha=-1
        )
        optimizer.step()
        move = 0.02 * (data.mean(0) - mean)
        mean.add_(move)
        word_shift.addmv_(weights, move)

    @torch.no_grad()
    def epoch() -> None:
        bands = np.argsort(all_lengths)[documents % BATCH :].reshape(BATCH, -1)
        for rows in random.permuted(bands, axis=1).T:
            step(counts[rows], torch.from_numpy(all_lengths[rows]))

    return epoch


def seconds_of(epoch: Callable[[], Any], repeats: int, clock: Callable[[], float]) -> float:
    epoch()
    times = []
    for _ in range(repeats):
        start = clock()
        epoch()
        times.append(clock() - start)
    return float(np.median(times))


def speed(repeats: int, clock: Callable[[], float]) -> None:
    counts = corpus(88 * BATCH, 2000, 67)
    print(f"{'units':>6}{'graphdl (ms)':>14}{'torch, bags':>13}{'torch, dense':>14}{'ratio':>7}")
    for units in (50, 128, 512):
        ours = seconds_of(graphdl_epoch(counts, units), repeats, clock)
        bags, dense = (seconds_of(torch_epoch(counts, units, dense), repeats, clock) for dense in (False, True))
        print(f"{units:>6}{ours * 1e3:>14.0f}{bags * 1e3:>13.0f}{dense * 1e3:>14.0f}{min(bags, dense) / ours:>7.2f}")


def memory() -> None:
    counts = corpus(100_000, 20_000, 100)
    start = time.perf_counter()
    ReplicatedSoftmax(epochs=1, log_counts=True, random_state=0).fit(counts)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"100,000 x 20,000 with {counts.nnz:,} entries: an epoch in {seconds:.1f} s, peak {megabytes:.0f} MB in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["speed", "memory"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a busy machine")
    options = parser.parse_args()
    if options.part == "memory":
        memory()
    else:
        if not options.part:  # in a process of its own, and before this one grows
            subprocess.run([sys.executable, __file__, "memory"], check=True)
        speed(options.repeats, time.process_time if options.cpu_time else time.perf_counter)
