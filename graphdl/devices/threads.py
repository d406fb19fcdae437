"""How many threads the CPU's kernels may use."""

from __future__ import annotations

import functools
import math
import operator
import os
from pathlib import Path

from ..base.errors import located

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup 2, and 1

_chosen: int | None = None


def set_num_threads(count: int) -> None:
    """Use at most `count` threads from now on, in native kernels and in NumPy's and SciPy's BLAS.

    The count is capped at the cores that the process may use. It changes no bit of what a native kernel computes.
    """
    from threadpoolctl import threadpool_limits

    global _chosen
    if operator.index(count) < 1:
        raise located(ValueError, f"set_num_threads: the count must be at least 1, not {count}")
    _chosen = min(int(count), usable_cores())
    threadpool_limits(_chosen, user_api="blas")


def get_num_threads() -> int:
    """The most threads that a native kernel uses. By default that is OMP_NUM_THREADS, or else all usable cores."""
    return _chosen or _default_count()


@functools.cache
def _default_count() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(usable_cores(), int(limit))) if limit.isdigit() else usable_cores()


@functools.cache
def usable_cores() -> int:
    """Those that this process may run on, or as many as its container's CPU quota pays for.

    joblib knows this too, but takes longer to import than a first step takes to run.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        if all((_CGROUP / name).is_file() for name in names):
            quota, period = (word for name in names for word in (_CGROUP / name).read_text().split())
            if quota.isdigit():  # no limit is "max" or -1
                return min(cores, math.ceil(int(quota) / int(period)))
    return cores
