"""The training steps of `layers.py` in JAX, with the state donated."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from eager_workloads import CNN, RATE, Transformer, Weights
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


def prepare(task: CNN | Transformer, weights: Weights) -> Callable[..., float]:
    """A function that takes one training step on a batch, and returns its loss."""
    adam = optax.adam(RATE)
    loss_of: Any = cnn if isinstance(task, CNN) else transformer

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
