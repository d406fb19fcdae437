"""The training steps of `layers.py` in JAX, with the state donated."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from eager_workloads import CNN, PINN, RATE, Recurrent, Transformer, Weights, Workload
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy


def linear(p: Any, name: str, x: Any) -> Any:
    return x @ p[name] + p[f"{name}_bias"]


def layer_norm(p: Any, name: str, x: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * p[name] + p[f"{name}_bias"]


def transformer(task: Transformer, p: Any, text: Any, following: Any) -> Any:
    x = p["words"][text] + p["places"]
    for i in range(task.depth):
        qkv = linear(p, f"qkv{i}", layer_norm(p, f"norm{2 * i}", x)).reshape(*text.shape, 3, task.heads, -1)
        attended = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)
        x = x + linear(p, f"mix{i}", attended.reshape(x.shape))
        x = x + linear(p, f"down{i}", jax.nn.relu(linear(p, f"up{i}", layer_norm(p, f"norm{2 * i + 1}", x))))
    logits = linear(p, "head", layer_norm(p, f"norm{2 * task.depth}", x))
    return cross_entropy(logits.reshape(-1, task.words), following).mean()


def cnn(task: CNN, p: Any, x: Any, y: Any) -> Any:
    for name in ("conv0", "conv1"):
        x = jax.lax.conv_general_dilated(x, p[name], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        count, height, width, channels = x.shape
        x = jax.nn.relu(x + p[f"{name}_bias"]).reshape(count, height // 2, 2, width // 2, 2, channels).max((2, 4))
    return cross_entropy(linear(p, "head", x.reshape(len(x), -1)), y).mean()


def recurrent(task: Recurrent, p: Any, x: Any, y: Any) -> Any:
    def lstm(state: Any, projected: Any) -> Any:
        i, f, g, o = jnp.split(projected + linear(p, "hh", state[0]), 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    def gru(h: Any, projected: Any) -> Any:
        (xr, xz, xn), (hr, hz, hn) = jnp.split(projected, 3, -1), jnp.split(linear(p, "hh", h), 3, -1)
        n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        h = n + jax.nn.sigmoid(xz + hz) * (h - n)
        return h, h

    zeros = jnp.zeros((task.batch_size, task.width))
    step, start = (lstm, (zeros, zeros)) if task.kind == "LSTM" else (gru, zeros)
    _, states = jax.lax.scan(step, start, linear(p, "ih", x))
    return cross_entropy(linear(p, "head", states.reshape(-1, task.width)), y).mean()


def pinn(task: PINN, p: Any, points: Any, ends: Any) -> Any:
    def net(x: Any) -> Any:
        for i in range(len(task.sizes) - 2):
            x = jnp.tanh(linear(p, f"layer{i}", x))
        return linear(p, f"layer{len(task.sizes) - 2}", x)

    slope = jax.grad(lambda x: net(x).sum())
    curvature = jax.grad(lambda x: slope(x).sum())(points)
    return ((curvature + jnp.sin(points)) ** 2).mean() + (net(ends) ** 2).mean()


LOSSES: dict[type, Callable[..., Any]] = {Transformer: transformer, CNN: cnn, Recurrent: recurrent, PINN: pinn}


def prepare(task: Workload, weights: Weights) -> Callable[..., float]:
    """A function that takes one training step on a batch, and returns its loss."""
    jax.config.update("jax_enable_x64", any(x.dtype == "float64" for x in weights.values()))
    adam, loss_of = optax.adam(RATE), LOSSES[type(task)]

    def advance(state: Any, *batch: Any) -> tuple[Any, Any]:
        p, moments = state
        loss, gradient = jax.value_and_grad(loss_of, 1)(task, p, *batch)
        change, moments = adam.update(gradient, moments)
        return (optax.apply_updates(p, change), moments), loss

    state, compiled = jax.device_put((weights, adam.init(weights))), jax.jit(advance, donate_argnums=0)

    def step(*batch: Any) -> float:
        nonlocal state
        state, loss = compiled(state, *batch)
        return float(loss)

    return step
