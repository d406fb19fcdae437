"""The tagger and the Tree-LSTM in graphdl: one compiled step, on batches packed into a few shapes."""

import numpy as np
from sequence_tasks import EMBEDDING, LSTM_UNITS, MLP_UNITS, SENTIMENTS, TREE_UNITS, Sentiment, Step, Tagging

import graphdl as gd
from graphdl import nn, optim
from graphdl.models.sequences.data import Corpus, Padded
from graphdl.models.sequences.forest import Forest, Schedule, fold

PADDING = -100


def tagger(task: Tagging) -> Step:
    table = nn.Embedding(task.words, EMBEDDING, sparse=True)
    lstm = nn.LSTM(EMBEDDING, LSTM_UNITS, bidirectional=True)
    head = nn.Sequential(
        nn.Linear(2 * LSTM_UNITS, MLP_UNITS, False), nn.Tanh(), nn.Linear(MLP_UNITS, task.classes, False)
    )
    opt = optim.Adam(nn.ModuleList([table, lstm, head]).parameters())

    @gd.compile
    def step(batch: Padded, tags: gd.Tensor) -> gd.Tensor:
        states, _ = lstm(table(batch.ids), lengths=batch.lengths, gaps=batch.gaps)
        loss = nn.cross_entropy(head(states), tags, ignore_index=PADDING, reduction="sum")
        loss.backward()
        opt.step()
        return loss

    corpus = Corpus(np.concatenate(task.sentences), np.array([len(row) for row in task.sentences]), by_token=True)
    tags = np.concatenate([*task.tags, [PADDING]])

    def train(rows: np.ndarray) -> float:
        batch, places = corpus.pack(rows)
        return step(batch, tags[places]).item()

    return train


def tree_lstm(task: Sentiment) -> Step:
    table = nn.Embedding(len(task.vocabulary), EMBEDDING, sparse=True)
    cell, output = nn.TreeLSTMCell(EMBEDDING, TREE_UNITS), nn.Linear(TREE_UNITS, SENTIMENTS, False)
    opt = optim.Adam(nn.ModuleList([table, cell, output]).parameters())

    @gd.compile
    def step(batch: Schedule, labels: gd.Tensor) -> gd.Tensor:
        h, _ = fold(cell.combine, cell.leaf(table(batch.words)), batch, cell.branch_weights())
        loss = nn.cross_entropy(output(h), labels, ignore_index=PADDING, reduction="sum")
        loss.backward()
        opt.step()
        return loss

    def train(rows: np.ndarray) -> float:
        # The peers walk their trees at every step, so flattening is timed here too.
        forest = Forest([task.trees[i] for i in rows], lambda words: [task.vocabulary[word] for word in words])
        batch, places = forest.schedule(np.arange(len(rows)))
        return step(batch, np.array([*forest.labels, PADDING])[places]).item()

    return train
