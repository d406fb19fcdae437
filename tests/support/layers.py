"""Holds a layer to a reference written in plain NumPy, in its values and in its gradients."""

import numpy as np

import graphdl as gd


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_matches(function, reference, *operands, compiled=True):
    """Gradients are checked along a random direction for each operand, by central differences of the reference."""
    expected = reference(*operands)
    cotangent = normal(*expected.shape, seed=1)

    def with_gradients(*operands):
        out, pullback = gd.vjp(function, *operands)
        return out, pullback(cotangent)

    slopes, directions = [], [normal(*x.shape, seed=2) for x in operands]
    for i, direction in enumerate(directions):
        ahead, behind = (
            reference(*operands[:i], operands[i] + h * direction, *operands[i + 1 :]) for h in (1e-6, -1e-6)
        )
        slopes.append(np.sum((ahead - behind) * cotangent) / 2e-6)
    for run in [with_gradients, gd.compile(with_gradients)][: 1 + compiled]:
        out, gradients = run(*operands)
        np.testing.assert_allclose(out.numpy(), expected, rtol=1e-9, atol=1e-10, strict=True)
        found = [np.sum(g.numpy() * direction) for g, direction in zip(gradients, directions)]
        np.testing.assert_allclose(found, slopes, rtol=1e-5, atol=1e-6)


def convolution(x, w, stride=(1, 1), margins=((0, 0), (0, 0)), dilation=(1, 1), groups=1, mode="constant"):
    """One output position at a time."""
    x = np.pad(x, [(0, 0), *margins, (0, 0)], mode)
    reach = [(taps - 1) * apart + 1 for taps, apart in zip(w.shape, dilation)]
    y = np.zeros((len(x), *((n - r) // s + 1 for n, r, s in zip(x.shape[1:], reach, stride)), w.shape[-1]))
    for i, j in np.ndindex(y.shape[1:3]):
        patch = x[:, i * stride[0] :, j * stride[1] :][:, : reach[0] : dilation[0], : reach[1] : dilation[1]]
        pairs = zip(np.split(patch, groups, -1), np.split(w, groups, -1))
        y[:, i, j] = np.concatenate([np.tensordot(a, b, 3) for a, b in pairs], -1)
    return y


def attention(q, k, v, bias=0.0):
    weights = np.exp(q @ np.swapaxes(k, -1, -2) / np.sqrt(q.shape[-1]) + bias)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def standardized(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)
