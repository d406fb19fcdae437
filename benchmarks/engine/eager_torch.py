"""The workloads of `eager.py` in eager PyTorch, with its own fused layers, fused Adam and subnormals flushed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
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
from torch import Tensor
from torch.nn import functional

Parameters = dict[str, torch.nn.Parameter]


def linear(p: Parameters, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, p[name], p[f"{name}_bias"])


def stack_of_layers(p: Parameters, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    last = len(p) // 2 - 1
    for i in range(last):
        x = activation(linear(p, f"layer{i}", x))
    return linear(p, f"layer{last}", x)


def mlp(task: MLP, p: Parameters, x: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(stack_of_layers(p, x, torch.relu), y)


def tree_net(task: TreeNet, p: Parameters, tree: Tree, label: Tensor) -> Tensor:
    def encode(node: Tree) -> Tensor:
        if isinstance(node, int):
            return p["words"][node]
        return torch.tanh(linear(p, "join", torch.cat([encode(node[0]), encode(node[1])])))

    return functional.cross_entropy(linear(p, "head", encode(tree))[None], label)


def crf(task: CRF, p: Parameters, x: Tensor, tags: list[int]) -> Tensor:
    emitted, moves = linear(p, "emit", x), p["moves"]
    paths, gold = emitted[0], emitted[0, tags[0]]
    for t in range(1, len(tags)):
        paths = torch.logsumexp(paths[:, None] + moves, 0) + emitted[t]
        gold = gold + moves[tags[t - 1], tags[t]] + emitted[t, tags[t]]
    return torch.logsumexp(paths, 0) - gold


def pinn(task: PINN, p: Parameters, x: Tensor, ends: Tensor) -> Tensor:
    x.requires_grad_()
    (slope,) = torch.autograd.grad(stack_of_layers(p, x, torch.tanh).sum(), [x], create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), [x], create_graph=True)
    return ((curvature + torch.sin(x)) ** 2).mean() + (stack_of_layers(p, ends, torch.tanh) ** 2).mean()


def pinn_by_transforms(task: PINN, p: Parameters, x: Tensor, ends: Tensor) -> Tensor:
    """The same in the only form that `torch.compile` accepts."""
    slope = torch.func.grad(lambda x: stack_of_layers(p, x, torch.tanh).sum())
    curvature = torch.func.grad(lambda x: slope(x).sum())(x)
    return ((curvature + torch.sin(x)) ** 2).mean() + (stack_of_layers(p, ends, torch.tanh) ** 2).mean()


def layer_norm(p: Parameters, name: str, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], p[name], p[f"{name}_bias"])


def transformer(task: Transformer, p: Parameters, text: Tensor, following: Tensor) -> Tensor:
    x = functional.embedding(text, p["words"]) + p["places"]
    for i in range(task.depth):
        qkv = linear(p, f"qkv{i}", layer_norm(p, f"norm{2 * i}", x)).reshape(*text.shape, 3, task.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(p, f"mix{i}", attended.transpose(1, 2).reshape(x.shape))
        x = x + linear(p, f"down{i}", torch.relu(linear(p, f"up{i}", layer_norm(p, f"norm{2 * i + 1}", x))))
    logits = linear(p, "head", layer_norm(p, f"norm{2 * task.depth}", x))
    return functional.cross_entropy(logits.reshape(-1, task.words), following)


def cnn(task: CNN, p: Parameters, images: Tensor, y: Tensor) -> Tensor:
    x = images.permute(0, 3, 1, 2)  # channels stay last in memory, which is PyTorch's faster layout on a CPU
    for name in ("conv0", "conv1"):
        x = functional.max_pool2d(torch.relu(functional.conv2d(x, p[name], p[f"{name}_bias"], padding=1)), 2)
    return functional.cross_entropy(linear(p, "head", x.permute(0, 2, 3, 1).reshape(len(x), -1)), y)


LAYERS = {x: getattr(torch.nn, x.kind)(x.inputs, x.width) for name in ("lstm", "gru") for x in WORKLOADS[name].values()}


def recurrent(task: Recurrent, p: Parameters, x: Tensor, y: Tensor) -> Tensor:
    weights = {name: p[key] for name, key in RECURRENT_NAMES.items()}
    states, _ = torch.func.functional_call(LAYERS[task], weights, x)
    return functional.cross_entropy(linear(p, "head", states.reshape(-1, task.width)), y)


def factorisation(task: Factorisation, p: Parameters, users: Tensor, items: Tensor, y: Tensor) -> Tensor:
    tastes = functional.embedding(users, p["users"], sparse=True)
    return functional.mse_loss((tastes * functional.embedding(items, p["items"], sparse=True)).sum(1), y)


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


def as_parameter(values: np.ndarray, is_a_layer: bool) -> torch.nn.Parameter:
    """PyTorch keeps a layer's outputs along its first axis."""
    weight = torch.from_numpy(values)
    if weight.ndim == 4:
        weight = weight.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    elif weight.ndim == 2 and is_a_layer:
        weight = weight.T.contiguous()
    return torch.nn.Parameter(weight)


def prepare(task: Workload, weights: Weights, compiled: bool = False) -> Callable[..., float]:
    """A function that takes one training step on a batch, and returns its loss."""
    torch.set_flush_denormal(True)
    p = {name: as_parameter(values, f"{name}_bias" in weights) for name, values in weights.items()}
    opt: torch.optim.Optimizer
    if isinstance(task, Factorisation):
        opt = torch.optim.SparseAdam(list(p.values()), lr=RATE)
    else:
        opt = torch.optim.Adam(p.values(), lr=RATE, fused=True)
    loss_of = LOSSES[type(task)]
    if compiled:
        loss_of = torch.compile(pinn_by_transforms if loss_of is pinn else loss_of)

    def step(*batch: Any) -> float:
        loss = loss_of(task, p, *[torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in batch])
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss.item()

    return step
