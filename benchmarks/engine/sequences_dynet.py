"""The tagger and the Tree-LSTM in DyNet, written for one example. `dynet_config` decides whether it batches them."""

from collections.abc import Callable

import dynet as dy
import numpy as np
from sequence_tasks import EMBEDDING, LSTM_UNITS, MLP_UNITS, SENTIMENTS, TREE_UNITS, Sentiment, Step, Tagging, Tree

_models = []  # a trainer does not keep its model alive


def _trained(model: dy.ParameterCollection, losses_of: Callable[[int], list[dy.Expression]]) -> Step:
    _models.append(model)
    trainer = dy.AdamTrainer(model)
    trainer.set_clip_threshold(-1)
    trainer.set_sparse_updates(True)

    def train(rows: np.ndarray) -> float:
        dy.renew_cg()
        loss = dy.esum([loss for i in rows for loss in losses_of(i)])
        value = loss.value()
        loss.backward()
        trainer.update()
        return value

    return train


def tagger(task: Tagging) -> Step:
    model = dy.ParameterCollection()
    table = model.add_lookup_parameters((task.words, EMBEDDING))
    forward, backward = (dy.VanillaLSTMBuilder(1, EMBEDDING, LSTM_UNITS, model) for _ in range(2))
    hidden, output = map(model.add_parameters, [(MLP_UNITS, 2 * LSTM_UNITS), (task.classes, MLP_UNITS)])

    def losses_of(i: int) -> list[dy.Expression]:
        vectors = [table[word] for word in task.sentences[i]]
        pairs = zip(forward.initial_state().transduce(vectors), backward.initial_state().transduce(vectors[::-1])[::-1])
        scores = [output * dy.tanh(hidden * dy.concatenate(list(pair))) for pair in pairs]
        return list(map(dy.pickneglogsoftmax, scores, task.tags[i]))

    return _trained(model, losses_of)


def tree_lstm(task: Sentiment) -> Step:
    model, size = dy.ParameterCollection(), TREE_UNITS
    table = model.add_lookup_parameters((len(task.vocabulary), EMBEDDING))
    leaf, branch = ([model.add_parameters((size, width)) for _ in range(3)] for width in (EMBEDDING, 2 * size))
    forgets = [model.add_parameters((size, size)) for _ in range(2)]
    *biases, forget_bias = (model.add_parameters(size) for _ in range(4))
    output = model.add_parameters((SENTIMENTS, size))

    def encode(tree: Tree, losses: list[dy.Expression]) -> tuple[dy.Expression, dy.Expression]:
        below = [encode(child, losses) for child in tree.children if isinstance(child, Tree)]
        x = dy.concatenate([h for h, _ in below]) if below else table[task.vocabulary[tree.children[0]]]
        i, o, u = (dy.affine_transform([b, w, x]) for b, w in zip(biases, branch if below else leaf))
        c = dy.cmult(dy.logistic(i), dy.tanh(u))
        for forget, (child_h, child_c) in zip(forgets, below):
            c += dy.cmult(dy.logistic(dy.affine_transform([forget_bias, forget, child_h])), child_c)
        h = dy.cmult(dy.logistic(o), dy.tanh(c))
        losses.append(dy.pickneglogsoftmax(output * h, tree.label))
        return h, c

    def losses_of(i: int) -> list[dy.Expression]:
        encode(task.trees[i], losses := [])
        return losses

    return _trained(model, losses_of)
