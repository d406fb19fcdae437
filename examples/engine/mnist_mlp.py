"""784-512-512-10 with dropout on MNIST, as one compiled step. `--quick` uses scikit-learn's bundled digits."""

import argparse
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import graphdl as gd
from graphdl import nn, optim
from graphdl.models.datasets import load_mnist

BATCH, STEPS_A_CALL = 128, 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32", help="of matrix products")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

if options.quick:
    images, labels = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split((images / 16).astype("float32"), labels, random_state=0)
else:
    (x_train, y_train), (x_test, y_test) = load_mnist()
steps = len(x_train) // BATCH

gd.random.seed(options.seed)
net = nn.Sequential(
    *(nn.Linear(x_train.shape[1], 512), nn.ReLU(), nn.Dropout(0.2)),
    *(nn.Linear(512, 512), nn.ReLU(), nn.Dropout(0.2)),
    nn.Linear(512, 10),
)
opt = optim.Adam(net.parameters(), lr=1e-3)
schedule = optim.lr_scheduler.CosineAnnealingLR(opt, T_max=options.epochs * steps)


@gd.compile(backend="llvm")
@gd.matmul_precision(options.precision)
def step(x: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
    loss = nn.cross_entropy(net(x), y)
    loss.backward()
    opt.step()
    schedule.step()
    return loss


shuffler, start = np.random.default_rng(options.seed), time.perf_counter()
with tqdm(total=options.epochs * steps, unit="step") as bar:
    for epoch in range(options.epochs):
        batches = shuffler.permutation(len(x_train))[: steps * BATCH].reshape(steps, BATCH)
        for first in range(0, steps, STEPS_A_CALL):
            rows = batches[first : first + STEPS_A_CALL]
            losses = step.scan(x_train[rows], y_train[rows])
            bar.set_postfix(epoch=epoch + 1, loss=f"{losses.numpy().mean():.4f}", refresh=False)
            bar.update(len(rows))
seconds = time.perf_counter() - start

net.eval()
with gd.no_grad(), gd.matmul_precision(options.precision):
    error = (gd.argmax(net(x_test), axis=1) != y_test).mean().item()
print(f"test error {error:.2%} after {options.epochs} epochs in {seconds:.1f} s; programs built: {step.compilations}")
