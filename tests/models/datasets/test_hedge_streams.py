"""The stream data sets."""

import gzip

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from graphdl.models.datasets import load_elec2, load_weather, make_cd1, make_cd2, make_syn8, streams


def test_concepts_change_at_the_thirds():
    (X, steady), (same, cd1), (_, cd2) = (make(3000) for make in (make_syn8, make_cd1, make_cd2))
    assert X.shape == (3000, 50) and X.dtype == np.float32 and np.array_equal(X, same)
    for y, first_concept in ((cd1, [True, False, True]), (cd2, [True, False, False])):
        assert (y == steady).reshape(3, -1).all(1).tolist() == first_concept
        np.testing.assert_allclose(y.reshape(3, -1).mean(1), 0.5, atol=0.06)
    assert LogisticRegression().fit(X[:2000], steady[:2000]).score(X[2000:], steady[2000:]) > 0.55


def test_noise_and_seeds():
    clean = make_syn8(2000)[1]
    assert (make_syn8(2000, noise=0.2)[1] != clean).mean() == pytest.approx(0.2, abs=0.03)
    assert (make_syn8(2000, random_state=1)[1] != clean).mean() > 0.4
    for arguments in ({"n_samples": 0}, {"n_samples": 1e3}, {"noise": 2}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            make_cd1(**arguments)


@pytest.mark.parametrize(
    ("load", "name", "rows", "labels"),
    [
        (load_elec2, "elec2/electricity.csv.gz", 45_312, ("UP", "DOWN")),
        (load_weather, "weather/weather.csv.gz", 18_159, ("1", "0")),
    ],
)
def test_an_own_copy_is_read_and_checked(load, name, rows, labels, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDL_DATA", str(tmp_path))
    (path := tmp_path / name).parent.mkdir()
    lines = ["header", *(f"{i},2,3,4,5,6,7,0.5,{labels[i % 2]}" for i in range(rows))]
    path.write_bytes(gzip.compress("\n".join(lines).encode(), 1))
    X, y = load()
    assert X.shape == (rows, 8) and X[-1].tolist() == [rows - 1, 2, 3, 4, 5, 6, 7, 0.5] and y[:3].tolist() == [1, 0, 1]
    for damaged in (lines[:10], [*lines[:10], "1,2,3,4,5,6,7,8,maybe"]):
        path.write_bytes(gzip.compress("\n".join(damaged).encode()))
        with pytest.raises(ValueError, match="replace it"):
            load()


def test_elec2_from_openml_has_the_days_and_labels_of_the_file(monkeypatch):
    monkeypatch.delenv("GRAPHDL_DATA", raising=False)
    monkeypatch.setattr(streams, "fetch_openml", lambda **_: (np.zeros((2, 8)), np.array(["UP", "DOWN"], object)))
    X, y = load_elec2()
    assert X[0].tolist() == [0, 1, 0, 0, 0, 0, 0, 0] and y.tolist() == [1, 0]
