"""A Tree-LSTM as plain Python: a new graph for every tree, built by recursion. Then the same, with its cell compiled.

`--quick` uses two made-up trees in place of the Stanford Sentiment Treebank; `--debug` stops at the root of one.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np

import graphdl as gd
from graphdl import nn, optim
from graphdl.models.datasets import load_sst
from graphdl.models.sequences import Tree

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trees", type=int, default=300)
parser.add_argument("--quick", action="store_true")
parser.add_argument("--debug", action="store_true")
options = parser.parse_args()

if options.quick:
    texts = "(4 (2 a) (4 (4 great) (2 film)))", "(1 (2 (2 the) (2 plot)) (1 (2 is) (1 (2 not) (3 good))))"
    trees = [Tree.parse(text) for text in texts] * 10
else:
    trees = load_sst()[0][0][: options.trees]
vocabulary = {word: row for row, word in enumerate(sorted({word for tree in trees for word in tree.words()}))}

gd.random.seed(0)
SIZE = 64
State = tuple[gd.Tensor, ...]
model = nn.ModuleList(
    [nn.Embedding(len(vocabulary), SIZE, sparse=True), nn.TreeLSTMCell(SIZE, SIZE), nn.Linear(SIZE, 5)]
)
table, cell, output = model


def word(vector: gd.Tensor, label: np.ndarray) -> tuple[State, gd.Tensor]:
    h, c = cell.leaf(vector)
    return (h, c), nn.cross_entropy(output(h), label)


def phrase(left: State, right: State, label: np.ndarray) -> tuple[State, gd.Tensor]:
    h, c = cell(left, right)
    return (h, c), nn.cross_entropy(output(h), label)


def encode(tree: Tree, word: Callable, phrase: Callable) -> tuple[State, gd.Tensor]:
    """The state of a tree's root, and the summed loss of its nodes."""
    label = np.array(tree.label)  # an array is an input of a compiled function, where each int gets its own program
    if len(tree.children) == 1:
        return word(table(vocabulary[tree.children[0]]), label)
    (left, left_loss), (right, right_loss) = (encode(child, word, phrase) for child in tree.children)
    state, loss = phrase(left, right, label)
    return state, loss + left_loss + right_loss


def train(word: Callable, phrase: Callable) -> tuple[float, float]:
    """One pass from the same first weights: the mean loss of a tree, and trees a second."""
    model.load_state_dict(first_weights)
    opt, total, start = optim.Adam(model.parameters(), lr=0.003), 0.0, time.process_time()
    for tree in trees:
        _, loss = encode(tree, word, phrase)
        loss.backward()
        opt.step()
        total += loss.item()
    return total / len(trees), len(trees) / (time.process_time() - start)


# Every value exists as soon as its line has run, so print and the debugger see all of it.
first_weights = model.state_dict()
(h, c), loss = encode(trees[0], word, phrase)
loss.backward()
print(trees[0])
print("beliefs at the root:", gd.softmax(output(h), -1).numpy().round(3))
print(f"loss {loss.item():.3f}; largest entry of the root's memory {gd.max(abs(c)).item():.3f}")
for name, weight in cell.named_parameters():
    print(f"  gradient of {name:<20} norm {gd.linalg.vector_norm(weight.grad).item():.3f}")
if options.debug:
    breakpoint()
model.zero_grad()

print("define-by-run: loss {:.3f}, {:.0f} trees/s".format(*train(word, phrase)))

# The recursion stays in Python. Each node becomes one native call forward and one backward, whatever the tree's shape.
fast_word, fast_phrase = gd.compile(word), gd.compile(phrase)
encode(trees[0], fast_word, fast_phrase)[1].backward()  # the first call compiles
model.zero_grad()
print("compiled cell: loss {:.3f}, {:.0f} trees/s".format(*train(fast_word, fast_phrase)))
print("programs built:", fast_word.compilations + fast_phrase.compilations)
