"""Learning to rank, and spoken digits. Neither set has a direct download, so both come from the user's own copy."""

import io
from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file

from .files import FOLDER_VARIABLE, expecting, local_file, read_table, read_text

MQ2008_SOURCE = (
    "MQ2008 from https://www.microsoft.com/en-us/research/project/letor-learning-rank-information-retrieval/letor-4-0/"
)
DIGITS_SOURCE = (
    "the recordings from https://github.com/Jakobovski/free-spoken-digit-dataset, compute their frames as "
    "docs/models/stacking.md describes,"
)

Grouped = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Rows, their targets, and the group of each."""


def load_mq2008(fold: int = 1) -> tuple[Grouped, Grouped, Grouped]:
    """`(X, relevance, qid)` for training, development and test in a fold, 1 to 5, of Qin and Liu's LETOR 4.0 MQ2008.

    X has 46 float32 features in [0, 1] for each pair of a query and a document. Relevance is 0, 1 or 2.
    """
    if fold not in range(1, 6):
        raise ValueError(f"fold must be 1, 2, 3, 4 or 5, not {fold!r}")
    parts = []
    for shift in range(5):
        path = _own_copy(f"mq2008/S{(int(fold) - 1 + shift) % 5 + 1}.txt", MQ2008_SOURCE)
        with expecting(path, "a part of MQ2008"):
            lines = io.BytesIO(read_text(path).encode())
            X, y, qid = load_svmlight_file(lines, n_features=46, dtype=np.float32, zero_based=False, query_id=True)
            if not len(qid) == len(y) > 0:
                raise ValueError("each row must have a qid")
        parts.append((X.toarray(), y.astype(np.int64), qid))
    X, y, qid = map(np.concatenate, zip(*parts[:3]))
    return (X, y, qid), parts[3], parts[4]


def load_spoken_digits() -> tuple[Grouped, Grouped]:
    """`(frames, digits, recordings)` for training and test, from Jackson et al.'s Free Spoken Digit Dataset.

    A frame is 13 float32 mel cepstral coefficients. The 2,700 and 300 recordings are numbered from 0, and the frames
    of each are adjacent and in order.
    """
    train, test = (_frames(_own_copy(f"fsdd-mfcc/{name}.csv", DIGITS_SOURCE)) for name in ("train", "test"))
    return train, test


def _frames(path: Path) -> Grouped:
    columns = "digit", "speaker", "take", "frame", *(f"c{i}" for i in range(13))
    with expecting(path, "a table of frames"):
        table = read_table(path, columns, {"speaker": len, "take": len})  # these two are not used
    frames = table[:, 3]
    if not len(table) or frames[0] or ((np.diff(frames) != 1) & (frames[1:] != 0)).any():
        raise ValueError(f"{path} must list the frames of each recording in order, from 0; sort or replace it")
    return table[:, 4:].astype(np.float32), table[:, 0].astype(np.int64), np.cumsum(frames == 0) - 1


def _own_copy(name: str, source: str) -> Path:
    if path := local_file(name):
        return path
    raise FileNotFoundError(
        f"{name} cannot be downloaded; get {source} and save it as FOLDER/{name}, "
        f"with the environment variable {FOLDER_VARIABLE}=FOLDER"
    )
