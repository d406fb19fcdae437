"""The Tree-LSTM of `sequences.py` by plain recursion: with `gd.batched`, and in PyTorch."""

import numpy as np
from sequence_tasks import EMBEDDING, SENTIMENTS, TREE_UNITS, Sentiment, Step, Tree


def in_graphdl(task: Sentiment) -> Step:
    import graphdl as gd
    from graphdl import nn, optim

    table = nn.Embedding(len(task.vocabulary), EMBEDDING, sparse=True)
    cell, output = nn.TreeLSTMCell(EMBEDDING, TREE_UNITS), nn.Linear(TREE_UNITS, SENTIMENTS, False)
    opt = optim.Adam(nn.ModuleList([table, cell, output]).parameters())
    leaf, join = gd.batched(lambda word: cell.leaf(table(word))), gd.batched(cell)

    def encode(tree: Tree, states: list, labels: list) -> tuple:
        first = tree.children[0]
        if type(first) is str:
            state = leaf(task.vocabulary[first])
        else:
            state = join(encode(first, states, labels), encode(tree.children[1], states, labels))
        states.append(state[0])
        labels.append(tree.label)
        return state

    def train(rows: np.ndarray) -> float:
        states, labels = [], []
        for i in rows:
            encode(task.trees[i], states, labels)
        loss = nn.cross_entropy(output(gd.stack(states)), np.array(labels), reduction="sum")
        loss.backward()
        opt.step()
        return loss.item()

    return train


def in_torch(task: Sentiment) -> Step:
    import torch
    from sequences_torch import Trainer
    from torch import nn

    size, table = TREE_UNITS, nn.Embedding(len(task.vocabulary), EMBEDDING, sparse=True)
    leaf, branch = nn.Linear(EMBEDDING, 3 * size), nn.Linear(2 * size, 3 * size)
    forgets, output = [nn.Linear(size, size) for _ in range(2)], nn.Linear(size, SENTIMENTS, False)
    trainer = Trainer(table, leaf, branch, *forgets, output)

    def encode(tree: Tree, states: list, labels: list) -> tuple:
        below = [encode(child, states, labels) for child in tree.children if isinstance(child, Tree)]
        if below:
            i, o, u = branch(torch.cat([h for h, _ in below])).chunk(3)
        else:
            i, o, u = leaf(table(torch.tensor(task.vocabulary[tree.children[0]]))).chunk(3)
        c = i.sigmoid() * u.tanh()
        for forget, (child_h, child_c) in zip(forgets, below):
            c = c + forget(child_h).sigmoid() * child_c
        states.append(o.sigmoid() * c.tanh())
        labels.append(tree.label)
        return states[-1], c

    def train(rows: np.ndarray) -> float:
        states, labels = [], []
        for i in rows:
            encode(task.trees[i], states, labels)
        scores = output(torch.stack(states))
        return trainer.descend(nn.functional.cross_entropy(scores, torch.tensor(labels), reduction="sum"))

    return train


def in_dynet(task: Sentiment) -> Step:
    import dynet_config

    dynet_config.set(mem=1024, random_seed=1, autobatch=True)
    from sequences_dynet import tree_lstm

    return tree_lstm(task)
