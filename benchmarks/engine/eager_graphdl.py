"""The workloads of `eager.py` in graphdl, with no decorator."""

from collections.abc import Callable
from typing import Any

import numpy as np
from eager_workloads import (
    CNN,
    CRF,
    MLP,
    PINN,
    RATE,
    RECURRENT_NAMES,
    WORKLOADS,
    Factorisation,
    Recurrent,
    Transformer,
    Tree,
    TreeNet,
    Weights,
    Workload,
)

import graphdl as gd
from graphdl import Tensor, nn, optim

Parameters = dict[str, gd.Variable]


def linear(p: Parameters, name: str, x: Any) -> Tensor:
    return nn.linear(x, p[name], p[f"{name}_bias"])


def stack_of_layers(p: Parameters, x: Any, activation: Callable[[Tensor], Tensor]) -> Tensor:
    last = len(p) // 2 - 1
    for i in range(last):
        x = activation(linear(p, f"layer{i}", x))
    return linear(p, f"layer{last}", x)


def mlp(task: MLP, p: Parameters, x: np.ndarray, y: np.ndarray) -> Tensor:
    return nn.cross_entropy(stack_of_layers(p, gd.asarray(x), nn.relu), y)


def tree_net(task: TreeNet, p: Parameters, tree: Tree, label: np.ndarray) -> Tensor:
    def encode(node: Tree) -> Tensor:
        if isinstance(node, int):
            return p["words"][node]
        return gd.tanh(linear(p, "join", gd.concat([encode(node[0]), encode(node[1])])))

    return nn.cross_entropy(linear(p, "head", encode(tree))[None], label)


def crf(task: CRF, p: Parameters, x: np.ndarray, tags: list[int]) -> Tensor:
    emitted, moves = linear(p, "emit", gd.asarray(x)), p["moves"]
    paths, gold = emitted[0], emitted[0, tags[0]]
    for t in range(1, len(tags)):
        paths = gd.logsumexp(paths[:, None] + moves, 0) + emitted[t]
        gold = gold + moves[tags[t - 1], tags[t]] + emitted[t, tags[t]]
    return gd.logsumexp(paths, 0) - gold


def pinn(task: PINN, p: Parameters, points: np.ndarray, ends: np.ndarray) -> Tensor:
    x = gd.tensor(points, requires_grad=True)
    (slope,) = gd.gradients(stack_of_layers(p, x, gd.tanh).sum(), [x])
    (curvature,) = gd.gradients(slope.sum(), [x])
    return ((curvature + gd.sin(x)) ** 2).mean() + (stack_of_layers(p, gd.asarray(ends), gd.tanh) ** 2).mean()


def layer_norm(p: Parameters, name: str, x: Tensor) -> Tensor:
    return nn.layer_norm(x, x.shape[-1:], p[name], p[f"{name}_bias"])


def transformer(task: Transformer, p: Parameters, text: np.ndarray, following: np.ndarray) -> Tensor:
    x = nn.embedding(text, p["words"]) + p["places"]
    for i in range(task.depth):
        qkv = linear(p, f"qkv{i}", layer_norm(p, f"norm{2 * i}", x)).reshape(*text.shape, 3, task.heads, -1)
        q, k, v = gd.permute_dims(qkv, (2, 0, 3, 1, 4))
        attended = nn.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(p, f"mix{i}", gd.permute_dims(attended, (0, 2, 1, 3)).reshape(x.shape))
        x = x + linear(p, f"down{i}", nn.relu(linear(p, f"up{i}", layer_norm(p, f"norm{2 * i + 1}", x))))
    logits = linear(p, "head", layer_norm(p, f"norm{2 * task.depth}", x))
    return nn.cross_entropy(logits.reshape(-1, task.words), following)


def cnn(task: CNN, p: Parameters, images: np.ndarray, y: np.ndarray) -> Tensor:
    x = gd.asarray(images)
    for name in ("conv0", "conv1"):
        x = nn.max_pool2d(nn.relu(nn.conv2d(x, p[name], p[f"{name}_bias"], padding=1)), 2)
    return nn.cross_entropy(linear(p, "head", x.reshape(len(x), -1)), y)


LAYERS = {
    (task, np.dtype(dtype)): getattr(nn, task.kind)(task.inputs, task.width, dtype=dtype)
    for task in (*WORKLOADS["lstm"].values(), *WORKLOADS["gru"].values())
    for dtype in ("float32", "float64")
}


def recurrent(task: Recurrent, p: Parameters, x: np.ndarray, y: np.ndarray) -> Tensor:
    weights = {name: p[key] for name, key in RECURRENT_NAMES.items()}
    states, _ = nn.functional_call(LAYERS[task, x.dtype], weights, x)
    return nn.cross_entropy(linear(p, "head", states.reshape(-1, task.width)), y)


def factorisation(task: Factorisation, p: Parameters, users: np.ndarray, items: np.ndarray, y: np.ndarray) -> Tensor:
    return nn.mse_loss((nn.embedding(users, p["users"]) * nn.embedding(items, p["items"])).sum(1), y)


LOSSES: dict[type, Callable[..., Tensor]] = {
    MLP: mlp,
    TreeNet: tree_net,
    CRF: crf,
    PINN: pinn,
    Transformer: transformer,
    CNN: cnn,
    Recurrent: recurrent,
    Factorisation: factorisation,
}


def prepare(task: Workload, weights: Weights, compiled: bool = False) -> Callable[..., float]:
    """A function that takes one training step on a batch, and returns its loss. It uses `weights` up."""
    p = {name: gd.Variable(weights.pop(name), sparse=isinstance(task, Factorisation)) for name in list(weights)}
    opt, loss_of = optim.Adam(p.values(), lr=RATE), LOSSES[type(task)]

    def step(*batch: Any) -> Tensor:
        loss = loss_of(task, p, *batch)
        loss.backward()
        opt.step()
        return loss

    run = gd.compile(step) if compiled else step
    return lambda *batch: run(*batch).item()
