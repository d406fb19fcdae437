"""20 Newsgroups, collected by Ken Lang and split by date by Jason Rennie. A post's label is the name of its group."""

import tarfile
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from .files import expecting, fetch, local_file, read_text

Posts = tuple[list[str], np.ndarray]
Counts = tuple[sparse.csr_array, np.ndarray]

# The copy that scikit-learn downloads, with the checksum that it expects.
POSTS = (
    "20news/20news-bydate.tar.gz",
    "https://ndownloader.figshare.com/files/5975967",
    "sha256:8f1b2514ca22a5ade8fbb9cfa5727df95fa587f4c87b786e15c759fa66d95610",
)
VOCABULARY = (
    "20news-bow2000/vocab.new",
    "https://raw.githubusercontent.com/ysmiao/nvdm/master/data/20news/vocab.new",
    "sha256:afbe73140a0d39578e6ae33914e049e6587768c088a0501392afda20ca3c85a8",
)
COUNT_FILES = "20news-bow2000/train.feat.gz", "20news-bow2000/test.feat.gz", "20news-bow2000/labels.txt"


def load_newsgroups(*, headers: bool = False) -> tuple[Posts, Posts]:
    """`(texts_train, y_train), (texts_test, y_test)`: 11,314 and 7,532 posts, sorted by group.

    Headers give the group away through the sender and the thread, so they are cut off unless asked for.
    """
    path = fetch(*POSTS)
    splits: dict[str, list[tuple[str, str, str]]] = {"20news-bydate-train": [], "20news-bydate-test": []}
    with expecting(path, "a gzipped tar file"), tarfile.open(path, "r:gz") as archive:
        for member in archive:
            parts = Path(member.name).parts
            if member.isfile() and len(parts) == 3 and parts[0] in splits and (file := archive.extractfile(member)):
                text = file.read().decode("latin-1")
                splits[parts[0]].append((parts[1], parts[2], text if headers else text.partition("\n\n")[2]))
    if not all(splits.values()):
        raise ValueError(f"{path} lacks posts under {' or '.join(splits)}; replace it")
    train, test = (sorted(posts) for posts in splits.values())
    return _as_split(train), _as_split(test)


def _as_split(posts: list[tuple[str, str, str]]) -> Posts:
    return [text for _, _, text in posts], np.array([group for group, _, _ in posts])


def load_newsgroups_counts() -> tuple[Counts, Counts, np.ndarray]:
    """`(X_train, y_train), (X_test, y_test), vocabulary`: int64 counts of the 2,000 words of Miao, Yu and Blunsom.

    Own copies of their count files are read if there are any. Otherwise the words are counted in the posts, by a
    rule that reproduces every row of their test file. Posts with none of the words are left out.
    """
    vocabulary = np.array(read_text(fetch(*VOCABULARY)).split()[::2])
    train_file, test_file, label_file = map(local_file, COUNT_FILES)
    if train_file and test_file and label_file:
        groups = np.array(read_text(label_file).split())
        train, test = (_read_counts(path, len(vocabulary), groups) for path in (train_file, test_file))
    else:
        train, test = (_count(posts, vocabulary) for posts in load_newsgroups())
    return train, test, vocabulary


def _read_counts(path: Path, words: int, groups: np.ndarray) -> Counts:
    """Lines of `label word:count ...`, numbered from 1. The words are not sorted, which svmlight readers demand."""
    with expecting(path, "a gzipped file of word counts"):
        lines = filter(str.strip, read_text(path).replace(":", " ").splitlines())
        rows = [np.array(line.split(), np.int64) for line in lines]
        labels = np.array([row[0] for row in rows])
        columns, values = np.concatenate([row[1:].reshape(-1, 2) for row in rows]).T
        owners = np.repeat(np.arange(len(rows)), [len(row) // 2 for row in rows])
        counts = sparse.csr_array((values, (owners, columns - 1)), (len(rows), words))
    if not 1 <= labels.min() <= labels.max() <= len(groups):
        raise ValueError(f"{path} has labels outside 1 to {len(groups)}, the lines of labels.txt; replace it")
    return counts, groups[labels - 1]


def _count(posts: Posts, vocabulary: np.ndarray) -> Counts:
    counts = sparse.csr_array(CountVectorizer(token_pattern="[a-z]+", vocabulary=vocabulary).transform(posts[0]))
    used = np.flatnonzero(np.diff(counts.indptr))
    return counts[used], posts[1][used]
