"""Image data sets."""

import gzip
import struct
from pathlib import Path

import numpy as np

from .files import Split, expecting, fetch

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_FILES = {
    "train-images-idx3-ubyte.gz": "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


def load_mnist() -> tuple[Split, Split]:
    """`(X_train, y_train), (X_test, y_test)`: 60,000 and 10,000 handwritten digits, by LeCun, Cortes and Burges.

    A row of X is a 28 x 28 image as 784 float32 values in [0, 1]; y holds the digits as int64.
    """
    return _mnist_split("train"), _mnist_split("t10k")


def _mnist_split(prefix: str) -> Split:
    names = f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz"
    image_file, label_file = (fetch(f"mnist/{name}", MNIST_URL + name, MNIST_FILES[name]) for name in names)
    images, labels = _read_idx(image_file, axes=3), _read_idx(label_file, axes=1)
    if len(images) != len(labels):
        raise ValueError(f"{image_file} holds {len(images)} images, but {label_file} holds {len(labels)} labels")
    return np.divide(images.reshape(len(images), -1), 255, dtype=np.float32), labels.astype(np.int64)


def _read_idx(path: Path, axes: int) -> np.ndarray:
    with expecting(path, f"a gzipped idx file of bytes with {axes} axes"):
        content = gzip.decompress(path.read_bytes())
        magic, *shape = struct.unpack_from(f">{axes + 1}I", content)
        if magic != 0x800 + axes:
            raise ValueError(f"it begins with {magic:#x}")
        return np.frombuffer(content, np.uint8, offset=4 * (axes + 1)).reshape(shape)
