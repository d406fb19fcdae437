import gzip

import numpy as np
import pytest

from graphdl.models.datasets import load_mq2008, load_spoken_digits


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDL_DATA", str(tmp_path))

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())

    return write


def test_mq2008_folds_rotate_the_parts(write):
    for part in range(1, 6):
        write(f"mq2008/S{part}.txt" + ".gz" * (part % 2), f"2 qid:{part} 1:0.5 46:0.25 #docid = a\n0 qid:{part} 2:1\n")
    assert [qid.tolist() for *_, qid in load_mq2008()] == [[1, 1, 2, 2, 3, 3], [4, 4], [5, 5]]
    train, development, (X, y, qid) = load_mq2008(3)
    assert (train[2][::2].tolist(), development[2][0], qid[0]) == ([3, 4, 5], 1, 2)
    assert (X.shape, X[0, [0, 45]].tolist(), y.tolist()) == ((2, 46), [0.5, 0.25], [2, 0])
    write("mq2008/S2.txt", "<html>")
    with pytest.raises(ValueError, match=r"S2\.txt is damaged, or is not a part of MQ2008"):
        load_mq2008()


def test_spoken_digits_number_their_recordings(write):
    def table(*frames):
        return "header\n" + "".join(f"{digit},theo,5,{frame}" + f",{frame}.5" * 13 + "\n" for digit, frame in frames)

    write("fsdd-mfcc/train.csv.gz", table((7, 0), (7, 1), (3, 0)))
    write("fsdd-mfcc/test.csv", table((1, 0)))
    (frames, digits, recordings), test = load_spoken_digits()
    np.testing.assert_array_equal(frames, np.outer([0.5, 1.5, 0.5], np.ones(13)))
    assert (digits.tolist(), recordings.tolist(), test[0].shape) == ([7, 7, 3], [0, 0, 1], (1, 13))
    write("fsdd-mfcc/test.csv", table((1, 0), (1, 2), (1, 1)))
    with pytest.raises(ValueError, match="in order"):
        load_spoken_digits()


@pytest.mark.parametrize("loader", [load_mq2008, load_spoken_digits])
def test_a_missing_file_says_where_to_get_it(write, loader):
    with pytest.raises(FileNotFoundError, match=r"https://.*GRAPHDL_DATA"):
        loader()
