"""The 20 Newsgroups loaders, on made-up files."""

import gzip
import io
import tarfile

import pytest

from graphdl.models.datasets import load_newsgroups, load_newsgroups_counts

POSTS = {
    "20news-bydate-train/sci.space/2": b"From: moon\n\nMoon2moon caf\xe9 CAR",
    "20news-bydate-train/rec.autos/1": b"Subject: car\n\nnothing known",
    "20news-bydate-test/rec.autos/3": b"Subject: x\n\ncar\n\ncar's",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDL_DATA", str(tmp_path))
    for name in ("20news", "20news-bow2000"):
        (tmp_path / name).mkdir()
    with tarfile.open(tmp_path / "20news/20news-bydate.tar.gz", "w:gz") as archive:
        for name, text in POSTS.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    (tmp_path / "20news-bow2000/vocab.new").write_text("moon 2\ncar 1\n")
    return tmp_path


def test_posts(folder):
    (train, labels), (test, _) = load_newsgroups()
    assert (train, test) == (["nothing known", "Moon2moon café CAR"], ["car\n\ncar's"])
    assert labels.tolist() == ["rec.autos", "sci.space"]
    assert load_newsgroups(headers=True)[0][0][0].startswith("Subject")
    (folder / "20news/20news-bydate.tar.gz").write_text("<html>")
    with pytest.raises(ValueError, match="damaged"):
        load_newsgroups()


def test_counts_from_the_posts(folder):
    (train, labels), (test, _), vocabulary = load_newsgroups_counts()
    assert (train.toarray().tolist(), test.toarray().tolist()) == ([[2, 1]], [[0, 2]])
    assert (labels.tolist(), vocabulary.tolist()) == (["sci.space"], ["moon", "car"])


def test_counts_from_files(folder):
    files = folder / "20news-bow2000"
    (files / "labels.txt").write_text("rec.autos\nsci.space\n")
    for name in ("train", "test"):
        (files / f"{name}.feat.gz").write_bytes(gzip.compress(b"2 2:1 1:7\n1 2:3\n"))
    (train, labels), _, _ = load_newsgroups_counts()
    assert (train.toarray().tolist(), labels.tolist()) == ([[7, 1], [0, 3]], ["sci.space", "rec.autos"])
    for line, message in [(b"1 3:1", "damaged"), (b"1 2", "damaged"), (b"0 1:1", "labels outside")]:
        (files / "test.feat.gz").write_bytes(gzip.compress(line))
        with pytest.raises(ValueError, match=message):
            load_newsgroups_counts()
