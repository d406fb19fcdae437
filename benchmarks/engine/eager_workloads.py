"""The sizes, first weights and batches that both libraries in `eager.py` share, so that their losses agree."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

Weights = dict[str, np.ndarray]
Random = np.random.Generator
Tree = int | tuple["Tree", "Tree"]

RATE = 1e-3


def normal(rng: Random, *shape: int, scale: float = 1.0) -> np.ndarray:
    values = rng.standard_normal(shape, np.float32)
    values *= scale
    return values


def dense(rng: Random, name: str, fan_in: int, fan_out: int) -> Weights:
    return {name: normal(rng, fan_in, fan_out, scale=fan_in**-0.5), f"{name}_bias": np.zeros(fan_out, np.float32)}


def layers(rng: Random, sizes: tuple[int, ...]) -> Weights:
    return {k: v for i in range(len(sizes) - 1) for k, v in dense(rng, f"layer{i}", *sizes[i : i + 2]).items()}


class MLP(NamedTuple):
    """ReLU layers and cross-entropy."""

    sizes: tuple[int, ...]
    batch_size: int

    def weights(self, rng: Random) -> Weights:
        return layers(rng, self.sizes)

    def batch(self, rng: Random) -> tuple[Any, ...]:
        return normal(rng, self.batch_size, self.sizes[0]), rng.integers(self.sizes[-1], size=self.batch_size)


class TreeNet(NamedTuple):
    """Classifies a random binary tree of words, whose every node is tanh of a linear map of its children."""

    width: int
    leaves: int
    words: int = 200
    classes: int = 5

    def weights(self, rng: Random) -> Weights:
        table = {"words": normal(rng, self.words, self.width)}
        return table | dense(rng, "join", 2 * self.width, self.width) | dense(rng, "head", self.width, self.classes)

    def batch(self, rng: Random) -> tuple[Any, ...]:
        def grow(leaves: int) -> Tree:
            if leaves == 1:
                return int(rng.integers(self.words))
            left = int(rng.integers(1, leaves))
            return grow(left), grow(leaves - left)

        return grow(int(rng.integers(self.leaves // 2, self.leaves * 3 // 2))), rng.integers(self.classes, size=1)


class CRF(NamedTuple):
    """A linear chain: the forward algorithm less the score of the right tags, both in a Python loop."""

    tags: int
    length: int
    features: int = 32

    def weights(self, rng: Random) -> Weights:
        return dense(rng, "emit", self.features, self.tags) | {"moves": normal(rng, self.tags, self.tags, scale=0.1)}

    def batch(self, rng: Random) -> tuple[Any, ...]:
        length = int(rng.integers(self.length // 2, self.length * 3 // 2))
        return normal(rng, length, self.features), rng.integers(self.tags, size=length).tolist()


class PINN(NamedTuple):
    """A tanh net that learns u'' = -sin(x) with u = 0 at 0 and at pi."""

    sizes: tuple[int, ...]
    points: int

    def weights(self, rng: Random) -> Weights:
        return layers(rng, self.sizes)

    def batch(self, rng: Random) -> tuple[Any, ...]:
        return rng.uniform(0, np.pi, (self.points, 1)).astype(np.float32), np.array([[0], [np.pi]], np.float32)


class Transformer(NamedTuple):
    """A causal language model, with layer norm before attention and before a ReLU layer four times as wide."""

    width: int
    heads: int
    batch_size: int
    length: int
    depth: int = 2
    words: int = 128

    def weights(self, rng: Random) -> Weights:
        d = self.width
        found = {"words": normal(rng, self.words, d), "places": normal(rng, self.length, d)}
        for i in range(self.depth):
            found |= dense(rng, f"qkv{i}", d, 3 * d) | dense(rng, f"mix{i}", d, d)
            found |= dense(rng, f"up{i}", d, 4 * d) | dense(rng, f"down{i}", 4 * d, d)
        for i in range(2 * self.depth + 1):
            found |= {f"norm{i}": np.ones(d, np.float32), f"norm{i}_bias": np.zeros(d, np.float32)}
        return found | dense(rng, "head", d, self.words)

    def batch(self, rng: Random) -> tuple[Any, ...]:
        text = rng.integers(self.words, size=(self.batch_size, self.length + 1))
        return text[:, :-1].copy(), text[:, 1:].flatten()


class CNN(NamedTuple):
    """Two padded 3 x 3 convolutions, each with ReLU and 2 x 2 pooling, then a linear layer. Channels come last."""

    channels: tuple[int, int]
    batch_size: int

    def weights(self, rng: Random) -> Weights:
        found = dense(rng, "head", 7 * 7 * self.channels[1], 10)
        for i, (fan_in, fan_out) in enumerate(zip((1, *self.channels), self.channels)):
            found |= dense(rng, f"conv{i}", 9 * fan_in, fan_out)
            found[f"conv{i}"] = found[f"conv{i}"].reshape(3, 3, fan_in, fan_out)
        return found

    def batch(self, rng: Random) -> tuple[Any, ...]:
        return normal(rng, self.batch_size, 28, 28, 1), rng.integers(10, size=self.batch_size)


class Recurrent(NamedTuple):
    """An LSTM or a GRU along a batch of sequences, and a linear layer that classifies every step."""

    kind: str
    inputs: int
    width: int
    length: int
    batch_size: int
    classes: int = 10

    def weights(self, rng: Random) -> Weights:
        gates = self.width * (4 if self.kind == "LSTM" else 3)
        found = dense(rng, "ih", self.inputs, gates) | dense(rng, "hh", self.width, gates)
        return found | dense(rng, "head", self.width, self.classes)

    def batch(self, rng: Random) -> tuple[Any, ...]:
        steps = self.length, self.batch_size
        return normal(rng, *steps, self.inputs), rng.integers(self.classes, size=steps).flatten()


RECURRENT_NAMES = {"weight_ih_l0": "ih", "weight_hh_l0": "hh", "bias_ih_l0": "ih_bias", "bias_hh_l0": "hh_bias"}


class Factorisation(NamedTuple):
    """Ratings as products of rows of two sparse tables."""

    users: int
    items: int
    width: int
    batch_size: int

    def weights(self, rng: Random) -> Weights:
        return {name: normal(rng, getattr(self, name), self.width, scale=0.1) for name in ("users", "items")}

    def batch(self, rng: Random) -> tuple[Any, ...]:
        size = self.batch_size
        return rng.integers(self.users, size=size), rng.integers(self.items, size=size), normal(rng, size)


Workload = MLP | TreeNet | CRF | PINN | Transformer | CNN | Recurrent | Factorisation

WORKLOADS: dict[str, dict[str, Workload]] = {
    "mlp": {"small": MLP((32, 64, 10), 16), "large": MLP((784, 256, 128, 10), 32)},
    "tree": {"small": TreeNet(32, 20), "large": TreeNet(128, 150)},
    "crf": {"small": CRF(9, 20), "large": CRF(45, 80)},
    "pinn": {"small": PINN((1, 32, 32, 1), 200), "large": PINN((1, 64, 64, 64, 1), 800)},
    "transformer": {"small": Transformer(96, 4, 4, 64), "large": Transformer(128, 4, 8, 128)},
    "cnn": {"small": CNN((8, 16), 16), "large": CNN((16, 32), 64)},
    "lstm": {"small": Recurrent("LSTM", 16, 32, 20, 8), "large": Recurrent("LSTM", 64, 160, 40, 24)},
    "gru": {"small": Recurrent("GRU", 16, 32, 20, 8), "large": Recurrent("GRU", 64, 160, 40, 24)},
    "factorisation": {
        "small": Factorisation(100_000, 20_000, 32, 256),
        "large": Factorisation(1_000_000, 200_000, 64, 1024),
    },
}


def batches(task: Workload) -> Iterator[tuple[Any, ...]]:
    """New batches without end, the same ones in every process."""
    rng = np.random.default_rng(1)
    while True:
        yield task.batch(rng)
