"""The workloads in PyTorch, with fused optimisers, in-place updates and subnormals flushed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from workloads import MLP, RBM, Hedge, Workload

Step = Callable[..., Any]


def mlp_step(task: MLP, accelerate: Step) -> Step:
    net = nn.Sequential()
    for fan_in, fan_out in zip(task.sizes, task.sizes[1:]):
        if len(net):
            net.append(nn.Tanh() if task.tanh else nn.ReLU())
            net.extend([nn.Dropout(task.dropout)] if task.dropout else [])
        net.append(nn.Linear(fan_in, fan_out, dtype=getattr(torch, task.dtype)))
    opt = torch.optim.Adam(net.parameters(), lr=1e-3, fused=True)
    scores = torch.autocast(torch.get_default_device().type, torch.bfloat16)(net) if task.bfloat16 else net
    forward = accelerate(lambda x, y: cross_entropy(scores(x), y))

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        forward(x, y).backward()
        opt.step()
        opt.zero_grad()

    return step


def hedge_step(task: Hedge, accelerate: Step) -> Step:
    layers = [[nn.Parameter(torch.from_numpy(x)) for x in layer] for layer in task.layers()]
    opt = torch.optim.SGD([w for layer in layers for w in layer], lr=task.rate, fused=True)
    alpha = torch.ones(task.depth) / task.depth

    @accelerate
    def forward(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        heads = []
        for weight, bias, head, head_bias in layers:
            x = torch.relu(torch.addmm(bias, x, weight))
            heads.append(torch.addmm(head_bias, x, head))
        return cross_entropy(torch.cat(heads), y.expand(task.depth), reduction="none")

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        losses = forward(x, y)
        torch.dot(losses, alpha).backward()
        opt.step()
        opt.zero_grad()
        alpha.mul_(task.beta ** losses.detach()).clamp_(min=task.smoothing / task.depth)
        alpha.div_(alpha.sum())

    return step


def rbm_step(task: RBM, accelerate: Step) -> Step:
    w, b, c = map(torch.from_numpy, task.parameters())

    def sample(p: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(p).lt(p).float()  # faster than torch.bernoulli

    def step(v0: torch.Tensor) -> None:
        h0 = torch.sigmoid(torch.addmm(c, v0, w))
        v1 = sample(torch.sigmoid(torch.addmm(b, sample(h0), w.T)))
        h1 = torch.sigmoid(torch.addmm(c, v1, w))
        w.addmm_(v0.T, h0, alpha=task.rate / task.batch)
        w.addmm_(v1.T, h1, alpha=-task.rate / task.batch)
        b.add_(torch.mean(v0 - v1, 0), alpha=task.rate)
        c.add_(torch.mean(h0 - h1, 0), alpha=task.rate)

    return accelerate(step)


def prepare(task: Workload, data: tuple[np.ndarray, ...], form: str) -> Callable[[], object]:
    torch.set_flush_denormal(True)
    build: Step = {MLP: mlp_step, Hedge: hedge_step, RBM: rbm_step}[type(task)]  # type: ignore[assignment]
    step = build(task, torch.compile if form == "compile" else lambda function: function)
    batches = list(zip(*map(torch.from_numpy, data)))

    def run() -> None:
        for batch in batches:
            step(*batch)

    return run
