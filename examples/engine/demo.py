"""Train one definition on scikit-learn's bundled digits: eagerly, then compiled. Needs no download."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import graphdl as gd
from graphdl import nn, optim

EPOCHS, BATCH = 30, 32

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split((images / 16).astype("float32"), labels, random_state=0)


def train(form: str) -> None:
    gd.random.seed(0)
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    opt = optim.Adam(net.parameters(), lr=3e-3)

    def step(x: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        loss = nn.cross_entropy(net(x), y)
        loss.backward()
        opt.step()
        return loss

    compiled = gd.compile(step)
    shuffler, steps, seconds = np.random.default_rng(0), len(x_train) // BATCH, []
    for _ in range(EPOCHS):
        rows = shuffler.permutation(len(x_train))[: steps * BATCH].reshape(steps, BATCH)
        xs, ys = x_train[rows], y_train[rows]
        start = time.perf_counter()
        if form == "compiled, step.scan":
            compiled.scan(xs, ys)
        else:
            for x, y in zip(xs, ys):
                (step if form == "eager" else compiled)(x, y)
        seconds.append(time.perf_counter() - start)

    net.eval()
    accuracy = (gd.argmax(net(x_test), axis=1) == y_test).mean().item()
    usual = np.median(seconds)
    print(
        f"{form:<20} test accuracy {accuracy:.1%}  {1e6 * usual / steps:7.1f} us a step  first epoch {seconds[0]:.2f} s"
    )


if __name__ == "__main__":
    for form in ("eager", "compiled", "compiled, step.scan"):
        train(form)
