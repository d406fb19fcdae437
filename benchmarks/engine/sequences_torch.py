"""The tagger and the Tree-LSTM in PyTorch: packed sequences, and trees batched by level."""

from collections import defaultdict

import numpy as np
import torch
from sequence_tasks import EMBEDDING, LSTM_UNITS, MLP_UNITS, SENTIMENTS, TREE_UNITS, Sentiment, Step, Tagging, Tree
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_sequence

torch.set_num_threads(1)
torch.set_flush_denormal(True)


class Trainer:
    def __init__(self, table: nn.Embedding, *layers: nn.Module) -> None:
        dense = torch.optim.Adam(nn.ModuleList(layers).parameters(), fused=True)
        self.optimizers = torch.optim.SparseAdam(table.parameters()), dense

    def descend(self, loss: torch.Tensor) -> float:
        loss.backward()
        for opt in self.optimizers:
            opt.step()
            opt.zero_grad()
        return loss.item()


def tagger(task: Tagging) -> Step:
    table = nn.Embedding(task.words, EMBEDDING, sparse=True)
    lstm = nn.LSTM(EMBEDDING, LSTM_UNITS, bidirectional=True)
    head = nn.Sequential(
        nn.Linear(2 * LSTM_UNITS, MLP_UNITS, False), nn.Tanh(), nn.Linear(MLP_UNITS, task.classes, False)
    )
    trainer, examples = Trainer(table, lstm, head), [torch.tensor(pair).T for pair in zip(task.sentences, task.tags)]

    def train(rows: np.ndarray) -> float:
        if len(rows) == 1:
            ids, tags = examples[rows[0]].T
            states = lstm(table(ids))[0]
        else:
            packed = pack_sequence([examples[i] for i in rows], enforce_sorted=False)
            ids, tags = packed.data.T
            states = lstm(packed._replace(data=table(ids)))[0].data
        return trainer.descend(cross_entropy(head(states), tags, reduction="sum"))

    return train


def tree_lstm(task: Sentiment) -> Step:
    size, table = TREE_UNITS, nn.Embedding(len(task.vocabulary), EMBEDDING, sparse=True)
    leaf, branch, output = (
        nn.Linear(EMBEDDING, 3 * size),
        nn.Linear(2 * size, 3 * size),
        nn.Linear(size, SENTIMENTS, False),
    )
    forget_left, forget_right = nn.Linear(size, size), nn.Linear(size, size)
    trainer = Trainer(table, leaf, branch, forget_left, forget_right, output)

    def state(gates: torch.Tensor, kept: torch.Tensor | float) -> torch.Tensor:
        i, o, u = gates.chunk(3, 1)
        c = i.sigmoid() * u.tanh() + kept
        return torch.cat([o.sigmoid() * c.tanh(), c], 1)

    def train(rows: np.ndarray) -> float:
        levels = defaultdict(list)

        def visit(tree: Tree) -> tuple[int, int]:
            below = [visit(child) for child in tree.children if isinstance(child, Tree)]
            height = 1 + max(below)[0] if below else 0
            levels[height].append((tree, below))
            return height, len(levels[height]) - 1

        for i in rows:
            visit(task.trees[i])
        nodes = [levels[height] for height in range(len(levels))]
        starts = np.cumsum([0, *map(len, nodes)]).tolist()
        states = state(leaf(table(torch.tensor([task.vocabulary[tree.children[0]] for tree, _ in nodes[0]]))), 0)
        for level in nodes[1:]:
            sources = torch.tensor([starts[height] + i for _, below in level for height, i in below])
            hl, cl, hr, cr = states.index_select(0, sources).view(len(level), -1).chunk(4, 1)
            kept = forget_left(hl).sigmoid() * cl + forget_right(hr).sigmoid() * cr
            states = torch.cat([states, state(branch(torch.cat([hl, hr], 1)), kept)])
        labels = torch.tensor([tree.label for level in nodes for tree, _ in level])
        return trainer.descend(cross_entropy(output(states[:, :size]), labels, reduction="sum"))

    return train
