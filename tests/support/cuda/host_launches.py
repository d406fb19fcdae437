"""The stand-in's modules, streams and graphs. `RawModule` builds its CUDA C with g++."""

import ctypes
import functools
import hashlib
import itertools
import os
import re
import subprocess
import threading
from collections import Counter
from pathlib import Path

import numpy as np

from support import ROOT

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("GRAPHDL_CUDA_BUILD", ROOT / "build" / "cuda"))
"""Holds the source of every module that was run, for nvrtc.py, and its library."""

counts = Counter()
"""Of "uploads", "launches", "graphs", "products", and "waits" for the device."""

remembered = []
"""Like CuPy, it keeps every module until `clear_memo`."""

_current = threading.local()


def _build(source, suffix, *flags):
    """The library for `source`. Processes share the folder, so each writes under a name of its own first."""
    stem = BUILD / hashlib.sha256((source + (HERE / "host.h").read_text()).encode()).hexdigest()[:24]
    library, draft = stem.with_suffix(".so"), stem.with_suffix(f".{os.getpid()}")
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        stem.with_suffix(suffix).write_text(source)
        entries = "".join(f"ENTRY({name})\n" for name in re.findall(r"\b(kernel_\w+)\(", source))
        options = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-nostdlib", "-fno-exceptions", "-ffp-contract=off"]
        options += ["-fvisibility-inlines-hidden", "-fno-gnu-unique"]
        command = ["g++", *options, *flags, "-o", draft, "-x", "c++", "-"]
        subprocess.run(command, input=source + entries, text=True, check=True)
        draft.replace(library)
    return library


@functools.cache
def _runtime():
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    # PyDLL keeps the GIL, as there is one set of thread indices.
    runtime = ctypes.PyDLL(_build((HERE / "host.cpp").read_text(), ".cpp", "-O2"), ctypes.RTLD_GLOBAL)
    runtime.launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 5
    return runtime


class RawModule:
    # Launches run their threads forwards and backwards in turn, so that one that relies on an order fails.
    _directions = itertools.cycle([1, 0, 1])

    def __init__(self, code=None, *, options=()):
        _runtime()
        remembered.append(self)
        self._code, self._library = code, ctypes.CDLL(_build(code, ".cu", "-include", HERE / "host.h"))

    def get_function(self, name):
        entry = ctypes.cast(getattr(self._library, f"{name}_entry"), ctypes.c_void_p)
        size = ctypes.c_long.in_dll(self._library, f"{name}_size").value
        text = self._code.partition(name)[2].partition("__global__")[0]
        barriers = "__shared__" in text

        def launch(words, *threads):
            counts["launches"] += 1
            stuck = _runtime().launch(entry, words, *threads, barriers, next(self._directions))
            assert not stuck, "some threads of a block skipped a barrier"

        def kernel(grid, block, args):
            assert type(grid) is type(block) is type(args) is tuple and all(type(n) is int for n in grid + block)
            (x, y), (threads,), (words,) = (*grid, 1)[:2], block, args
            assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < threads <= 256
            assert type(words) is np.ndarray and words.size == 1 and words.nbytes == size <= 4096
            call = functools.partial(launch, words.tobytes(), x, y, threads)
            stream = getattr(_current, "stream", None)
            return stream._add(call) if stream else call()

        return kernel


def clear_memo():
    remembered.clear()


class _Node:
    def __init__(self, launch, after):
        self.launch, self.after = launch, after


class Stream:
    """It serves only to record a graph. An event is the set of launches that the stream's next one would follow."""

    def __init__(self, *, non_blocking=False):
        assert non_blocking, "other threads could not use the default stream during a capture"
        self._nodes, self._last, self._is_origin = None, frozenset(), False

    def __enter__(self):
        _current.stream = self
        return self

    def __exit__(self, *error):
        _current.stream = None

    def begin_capture(self):
        assert not self._is_origin, "a capture has not been ended"
        self._nodes, self._last, self._is_origin = [], frozenset(), True

    def record(self):
        return self._nodes, self._last

    def wait_event(self, event):
        nodes, last = event
        self._nodes, self._last = nodes, last | self._last if nodes is self._nodes else last

    def _add(self, launch):
        self._nodes.append(_Node(launch, self._last))
        self._last = frozenset(self._nodes[-1:])

    def end_capture(self):
        followed = set(self._last).union(*(node.after for node in self._nodes))
        self._is_origin = False
        if followed != set(self._nodes):
            raise RuntimeError("a stream has not joined the first one again")
        return Graph(self._nodes)


class Graph:
    def __init__(self, nodes):
        # Always the latest launch that is allowed, so that a missing edge shows.
        self._order, done = [], set()
        while len(done) < len(nodes):
            node = next(x for x in reversed(nodes) if x not in done and x.after <= done)
            done.add(node)
            self._order.append(node.launch)

    def launch(self):
        counts["graphs"] += 1
        for launch in self._order:
            launch()
