import functools
import gzip
import hashlib
import http.server
import struct
import sys
import threading

import numpy as np
import pooch
import pytest

from graphdl.models.datasets import images, load_abalone, load_mnist, tables
from graphdl.models.datasets.files import read_table


def idx(array):
    return gzip.compress(struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes())


def write_mnist(folder):
    """Small files in MNIST's format, and what they hold."""
    folder.mkdir(parents=True)
    rng, splits = np.random.default_rng(0), []
    for prefix, rows in ("train", 5), ("t10k", 3):
        pixels, digits = rng.integers(256, size=(rows, 28, 28), dtype=np.uint8), rng.integers(10, size=rows)
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(idx(pixels))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(idx(digits.astype(np.uint8)))
        splits.append((pixels.reshape(rows, 784), digits))
    return splits


def assert_holds(loaded, splits):
    for (X, y), (pixels, digits) in zip(loaded, splits, strict=True):
        assert (X.dtype, y.dtype) == (np.float32, np.int64)
        np.testing.assert_allclose(X, pixels / 255, rtol=1e-6)
        np.testing.assert_array_equal(y, digits)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every address points at a loopback server of the folder `served`. Yields the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            asked.append(self.path)

        def log_message(self, *args):
            pass

    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{httpd.server_port}/"
        monkeypatch.setattr(images, "MNIST_URL", address)
        monkeypatch.setattr(tables, "ABALONE_URL", address + "abalone.data")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GRAPHDL_DATA", str(tmp_path / "own"))
        yield asked
        httpd.shutdown()


def test_own_files_need_neither_network_nor_pooch(tmp_path, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)
    splits = write_mnist(tmp_path / "own" / "mnist")
    assert_holds(load_mnist(), splits)
    assert not server


def test_files_are_downloaded_once(tmp_path, server, monkeypatch):
    splits = write_mnist(tmp_path / "served")
    sums = {file.name: "sha256:" + hashlib.sha256(file.read_bytes()).hexdigest() for file in tmp_path.glob("served/*")}
    monkeypatch.setattr(images, "MNIST_FILES", sums)
    assert_holds(load_mnist(), splits)
    assert_holds(load_mnist(), splits)
    assert sorted(server) == sorted("/" + name for name in sums)


def test_a_download_with_the_wrong_checksum_is_not_kept(tmp_path):
    write_mnist(tmp_path / "served")
    with pytest.raises(OSError, match="not the expected file"):
        load_mnist()
    assert not list(tmp_path.glob("cache/mnist/*"))


def test_a_failed_download_says_which_file_to_put_where(tmp_path, monkeypatch):
    with pytest.raises(OSError, match=r"get http://127\.0\.0\.1.*train-images") as caught:
        load_mnist()
    assert str(tmp_path / "own" / "mnist" / "train-images-idx3-ubyte.gz") in str(caught.value)
    monkeypatch.delenv("GRAPHDL_DATA")
    with pytest.raises(OSError, match=r"FOLDER/abalone/abalone\.csv.*GRAPHDL_DATA=FOLDER"):
        load_abalone()


def test_missing_pooch_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)
    with pytest.raises(ImportError, match=r"graphdl\[data\]"):
        load_mnist()


@pytest.mark.parametrize(
    "content", [b"", b"<html>", idx(np.zeros((5, 28, 28), np.uint8))[:-9], idx(np.zeros(50, np.uint8))], ids=range(4)
)
def test_a_damaged_file_is_named(tmp_path, content):
    write_mnist(tmp_path / "own" / "mnist")
    (tmp_path / "own" / "mnist" / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(ValueError, match=r"train-images-idx3-ubyte\.gz.*replace it"):
        load_mnist()


def test_abalone(tmp_path):
    file = tmp_path / "own" / "abalone" / "abalone.csv"
    file.parent.mkdir(parents=True)
    lines = [f"{'MFI'[row % 3]},1,2,3,4,5,6,0.5,{row}" for row in range(4177)]
    file.write_text("\n".join(lines))
    (X_train, y_train), (X_test, y_test) = load_abalone()
    assert (X_train.shape, X_test.shape, X_train.dtype) == ((3133, 10), (1044, 10), np.float32)
    np.testing.assert_array_equal(X_train[:3], [[*sex, 1, 2, 3, 4, 5, 6, 0.5] for sex in np.eye(3)])
    np.testing.assert_array_equal(np.concatenate([y_train, y_test]), np.arange(4177))
    for damaged in lines[:100], ["sex,a,b,c,d,e,f,g,rings", *lines]:
        file.write_text("\n".join(damaged))
        with pytest.raises(ValueError, match=r"abalone\.csv.*replace it"):
            load_abalone()


def test_a_table_as_spreadsheets_save_it(tmp_path):
    def read(text):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return read_table(tmp_path / "table.csv", ["size", "kind"], {"kind": ["p", "q"].index}).tolist()

    for text in "size,kind\n1.5,q\n2,p", '\ufeff,"Kind", size\r\n0,"q", 1.5\r\n,,\r\n1,p ,2\r\n\r\n', "a,b\n1.5,q\n2,p":
        assert read(text) == [[1.5, 1], [2, 0]]
    for row in "nan,p", ",p", "1,5,p", "2", "2,r":
        with pytest.raises(ValueError, match="line 3 should hold size,kind"):
            read(f"size,kind\n1.5,q\n{row}")
