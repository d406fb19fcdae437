"""A convolutional net with batch norm on MNIST. `--quick` uses scikit-learn's bundled digits."""

import argparse
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import graphdl as gd
from graphdl import nn, optim
from graphdl.models import train_on_chunks
from graphdl.models.datasets import load_mnist

BATCH = 64


def network(side: int) -> nn.Sequential:
    def stage(inputs: int, outputs: int, *pooling: nn.Module) -> nn.Sequential:
        convolution = nn.Conv2d(inputs, outputs, 3, padding="same", bias=False)
        return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        stage(1, 16, nn.MaxPool2d(2)),
        stage(16, 32),
        stage(32, 32, nn.MaxPool2d(2)),
        stage(32, 64),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear((side // 4) ** 2 * 64, 10),
    )


def train_on_two_workers(step: gd.Compiled, images: np.ndarray, labels: np.ndarray, epochs: int, seed: int) -> None:
    import dask.array as da
    from distributed import Client, LocalCluster

    private = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **private) as cluster, Client(cluster) as client:
        # Real data would be read by the workers, as with da.from_zarr.
        parts = client.scatter(np.array_split(images, 8), broadcast=True)
        chunks = [da.from_delayed(part, (np.nan, *images.shape[1:]), images.dtype) for part in parts]
        rows = da.concatenate(chunks, allow_unknown_chunksizes=True)
        train_on_chunks(step, rows, labels, epochs=epochs, batch_size=BATCH, random_state=seed, verbose=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32", help="of matrix products")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--dask", action="store_true", help="train on a local cluster of two workers")
    options = parser.parse_args()
    if options.quick:
        images, labels = load_digits(return_X_y=True)
        x_train, x_test, y_train, y_test = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    else:
        (x_train, y_train), (x_test, y_test) = load_mnist()
    side, steps = 8 if options.quick else 28, len(x_train) // BATCH
    x_train, x_test = (x.reshape(-1, side, side, 1) for x in (x_train, x_test))

    gd.random.seed(options.seed)
    net = network(side)
    opt = optim.AdamW(net.parameters(), lr=3e-3, weight_decay=0.05)
    schedule = optim.lr_scheduler.CosineAnnealingLR(opt, T_max=options.epochs * steps)

    @gd.compile
    @gd.matmul_precision(options.precision)
    def step(x: gd.Tensor, y: gd.Tensor) -> gd.Tensor:
        loss = nn.cross_entropy(net(x), y, label_smoothing=0.05)
        loss.backward()
        opt.step()
        schedule.step()
        return loss

    shuffler, start = np.random.default_rng(options.seed), time.perf_counter()
    if options.dask:
        train_on_two_workers(step, x_train, y_train, options.epochs, options.seed)
    else:
        for epoch in range(options.epochs):
            batches = shuffler.permutation(len(x_train))[: steps * BATCH].reshape(steps, BATCH)
            for rows in tqdm(batches, f"epoch {epoch + 1}", unit="step"):
                step(x_train[rows], y_train[rows])
    seconds = time.perf_counter() - start

    predict = gd.compile(gd.matmul_precision(options.precision)(lambda x: gd.argmax(net(x), 1)))
    net.eval()
    guesses = np.concatenate([predict(x_test[i : i + 500]) for i in range(0, len(x_test), 500)])
    print(f"test accuracy {np.mean(guesses == y_test):.2%} after {options.epochs} epochs in {seconds:.1f} s")


if __name__ == "__main__":
    main()
