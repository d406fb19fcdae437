"""The workloads in graphdl."""

from collections.abc import Callable
from typing import Any

import numpy as np
from workloads import MLP, RBM, Hedge, Workload

import graphdl as gd
from graphdl import nn, optim

Step = Callable[..., Any]


def mlp_step(task: MLP) -> Step:
    layers: list[nn.Module] = []
    for fan_in, fan_out in zip(task.sizes, task.sizes[1:]):
        layers += [
            nn.Linear(fan_in, fan_out, dtype=task.dtype),
            nn.Tanh() if task.tanh else nn.ReLU(),
            nn.Dropout(task.dropout),
        ]
    net = nn.Sequential(*layers[:-2])
    opt = optim.Adam(net.parameters(), lr=1e-3)
    forward = gd.matmul_precision("bfloat16")(net) if task.bfloat16 else net

    def step(x: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        loss = nn.cross_entropy(forward(x), y)
        loss.backward()
        opt.step()
        return loss

    return step


def hedge_step(task: Hedge) -> Step:
    layers = tuple(tuple(map(gd.Variable, layer)) for layer in task.layers())
    opt = optim.SGD([w for layer in layers for w in layer], lr=task.rate)
    alpha = gd.Variable(np.full(task.depth, 1 / task.depth, np.float32), trainable=False)

    def step(x: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        heads = []
        for weight, bias, head, head_bias in layers:
            x = nn.relu(x @ weight + bias)
            heads.append(x @ head + head_bias)
        losses = nn.cross_entropy(gd.concat(heads), gd.broadcast_to(y, task.depth), reduction="none")
        (losses @ alpha).backward()
        opt.step()
        discounted = gd.maximum(alpha * task.beta ** losses.detach(), task.smoothing / task.depth)
        alpha.assign(discounted / discounted.sum())
        return losses

    return step


def rbm_step(task: RBM) -> Step:
    w, b, c = (gd.Variable(x, trainable=False) for x in task.parameters())

    def step(v0: gd.Tensor) -> None:
        h0 = gd.sigmoid(v0 @ w + c)
        v1 = gd.random.bernoulli(gd.sigmoid(gd.random.bernoulli(h0) @ w.T + b))
        h1 = gd.sigmoid(v1 @ w + c)
        w.assign(w + task.rate / task.batch * (v0.T @ h0 - v1.T @ h1))
        b.assign(b + task.rate * gd.mean(v0 - v1, axis=0))
        c.assign(c + task.rate * gd.mean(h0 - h1, axis=0))

    return step


def step_for(task: Workload) -> Step:
    return mlp_step(task) if isinstance(task, MLP) else hedge_step(task) if isinstance(task, Hedge) else rbm_step(task)


def prepare(task: Workload, data: tuple[np.ndarray, ...], form: str) -> Callable[[], object]:
    step = step_for(task) if form == "eager" else gd.compile(step_for(task))
    if form == "scan":
        return lambda: step.scan(*data)  # type: ignore[attr-defined]
    batches = list(zip(*data))

    def run() -> None:
        for batch in batches:
            step(*batch)

    return run
