"""The number of threads: the container's quota, the environment, and the user's choice."""

import os

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import graphdl as gd
from graphdl.devices import threads


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "1000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_a_quota_limits_the_cores(monkeypatch, tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert threads.usable_cores.__wrapped__() == cores


def test_the_count_can_be_chosen_within_the_usable_cores(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    with threadpool_limits():  # which puts back the limits of BLAS
        gd.set_num_threads(10_000)
        assert gd.get_num_threads() == threads.usable_cores()
        gd.set_num_threads(1)
        assert {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"} == {gd.get_num_threads()} == {1}
    with pytest.raises(ValueError, match="at least 1"):
        gd.set_num_threads(0)
    with pytest.raises(TypeError):
        gd.set_num_threads(1.5)
