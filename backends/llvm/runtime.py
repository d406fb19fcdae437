"""Builds the shared native code once, and starts its worker threads."""

from __future__ import annotations

import ctypes
import os

from graphdl.backend import get_num_threads, inner_lock, uninterrupted, usable_cores

from .commands import MAX_CHUNKS, source
from .engine import Engine
from .object_layout import check_object_layout
from .target import host_target

raise_fetched = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
"""Raises the exception that three ERROR words hold, and takes over their references."""


class Runtime:
    def __init__(self) -> None:
        check_object_layout()
        self._engine = engine = Engine(source(host_target()), host_target())
        entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)  # which releases the GIL
        self.run_once, self.run_steps = entry(engine.address("run_once")), entry(engine.address("run_steps"))
        self.loop, self.parts = engine.address("loop"), engine.address("parts")
        self.call_python, self.stamp = engine.address("call_python"), engine.address("stamp")
        self.pool_size = min(MAX_CHUNKS, usable_cores())  # the most threads that scratch must serve
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _words(self, name: str, count: int = 1) -> ctypes.Array[ctypes.c_int64]:
        return (ctypes.c_int64 * count).from_address(self._engine.address(name))

    def _forget_workers(self) -> None:
        """Until `ready_workers`, the pool looks busy, so every kernel runs on its caller."""
        self.threads, self._started = 0, 0
        self._words("busy")[0] = 1
        for name, count in ("shares", 16 * MAX_CHUNKS), ("sleeping", MAX_CHUNKS):
            self._words(name, count)[:] = [0] * count

    def ready_workers(self) -> None:
        """Share kernels out to as many threads as are asked for, the caller included. Any others go to sleep."""
        count = get_num_threads()
        if count == self.threads:
            return
        word, api = ctypes.c_ssize_t, ctypes.pythonapi
        allocate = ctypes.PYFUNCTYPE(word)(("PyThread_allocate_lock", api))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, word, ctypes.c_int)(("PyThread_acquire_lock", api))
        start = ctypes.PYFUNCTYPE(word, word, word)(("PyThread_start_new_thread", api))
        with _lock, uninterrupted():
            locks, started, active = self._words("locks", MAX_CHUNKS), self._started, min(count, self.pool_size)
            for i in range(started, active):
                locks[i] = allocate()
                acquire(locks[i], 0)
                if i:
                    start(self._engine.address("worker"), i)
            self._words("threads")[0] = active
            self.threads, self._started = count, max(started, active)
            if started <= 1 < active:
                self._words("busy")[0] = 0


_lock = inner_lock()
_runtime: Runtime | None = None


def runtime() -> Runtime:
    global _runtime
    with _lock:
        _runtime = _runtime or Runtime()
        return _runtime
