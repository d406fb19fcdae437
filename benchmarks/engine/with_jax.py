"""The workloads in JAX, with the state donated and the data already on the device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy
from workloads import MLP, RBM, Hedge, Workload, dense

Step = Callable[[Any, Any], tuple[Any, Any]]


def mlp_step(task: MLP) -> tuple[Step, Any]:
    adam, keep = optax.adam(1e-3), 1 - task.dropout

    def product(a: Any, b: Any) -> Any:
        return (a.astype(jnp.bfloat16) @ b.astype(jnp.bfloat16)).astype(a.dtype) if task.bfloat16 else a @ b

    def cost(layers: Any, key: Any, x: Any, y: Any) -> Any:
        *hidden, (last, last_bias) = layers
        for i, (weight, bias) in enumerate(hidden):
            x = (jnp.tanh if task.tanh else jax.nn.relu)(product(x, weight) + bias)
            if task.dropout:
                x *= jax.random.bernoulli(jax.random.fold_in(key, i), keep, x.shape) / keep
        return jnp.mean(cross_entropy(product(x, last) + last_bias, y))

    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        layers, moments, key = state
        key, now = jax.random.split(key) if task.dropout else (key, None)
        loss, gradient = jax.value_and_grad(cost)(layers, now, *batch)
        change, moments = adam.update(gradient, moments)
        return (optax.apply_updates(layers, change), moments, key), loss

    layers = [dense(fan_in, fan_out, task.dtype) for fan_in, fan_out in zip(task.sizes, task.sizes[1:])]
    return step, (layers, adam.init(layers), jax.random.key(0))


def hedge_step(task: Hedge) -> tuple[Step, Any]:
    def cost(layers: Any, alpha: Any, x: Any, y: Any) -> Any:
        heads = []
        for weight, bias, head, head_bias in layers:
            x = jax.nn.relu(x @ weight + bias)
            heads.append(x @ head + head_bias)
        losses = cross_entropy(jnp.concatenate(heads), jnp.broadcast_to(y, task.depth))
        return jnp.dot(losses, alpha), losses

    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        layers, alpha = state
        gradient, losses = jax.grad(cost, has_aux=True)(layers, alpha, *batch)
        discounted = jnp.maximum(alpha * task.beta**losses, task.smoothing / task.depth)
        layers = jax.tree.map(lambda w, g: w - task.rate * g, layers, gradient)
        return (layers, discounted / discounted.sum()), losses

    return step, (task.layers(), np.full(task.depth, 1 / task.depth, np.float32))


def rbm_step(task: RBM) -> tuple[Step, Any]:
    def sample(key: Any, p: Any) -> Any:
        return jax.random.bernoulli(key, p).astype(p.dtype)

    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        (w, b, c), key = state
        (v0,), (key, up, down) = batch, jax.random.split(key, 3)
        h0 = jax.nn.sigmoid(v0 @ w + c)
        v1 = sample(down, jax.nn.sigmoid(sample(up, h0) @ w.T + b))
        h1 = jax.nn.sigmoid(v1 @ w + c)
        w += task.rate / task.batch * (v0.T @ h0 - v1.T @ h1)
        b += task.rate * jnp.mean(v0 - v1, 0)
        c += task.rate * jnp.mean(h0 - h1, 0)
        return ([w, b, c], key), None

    return step, (task.parameters(), jax.random.key(0))


def prepare(task: Workload, data: tuple[np.ndarray, ...], form: str) -> Callable[[], object]:
    jax.config.update("jax_enable_x64", data[0].dtype == np.float64)
    build: Any = {MLP: mlp_step, Hedge: hedge_step, RBM: rbm_step}[type(task)]
    step, state = build(task)
    state, on_device = jax.device_put((state, data))
    batches = [on_device] if form == "scan" else list(zip(*on_device))
    advance = jax.jit(
        (lambda state, data: jax.lax.scan(step, state, data)) if form == "scan" else step, donate_argnums=0
    )

    def run() -> None:
        nonlocal state
        for batch in batches:
            state = advance(state, batch)[0]
        jax.block_until_ready(state)

    return run
