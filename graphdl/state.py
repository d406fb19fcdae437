"""What outlives one op: each thread's modes, and the clock that tells compiled calls when state has changed."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .compile.trace import Trace
    from .debugging import Watcher


class _Modes(threading.local):
    def __init__(self) -> None:
        self.recording = True  # whether ops go on the tape
        self.differentiating = False  # whether a function given to `grad` is running
        self.walking_back = False  # whether gradient rules are running
        self.trace: Trace | None = None
        self.device = "cpu"  # where new tensors go
        self.compiles = os.environ.get("GRAPHDL_NO_COMPILE", "") in ("", "0")
        self.watcher: Watcher | None = None  # set by `stop_at_non_finite`
        # Kernels run in here, so that NumPy's warnings are off as they are in native code. np.errstate costs 1 us.
        self.quiet = contextvars.Context()
        self.quiet.run(np.seterr, all="ignore")


modes = _Modes()


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Change this thread's modes for the length of a block."""
    before = {name: getattr(modes, name) for name in changes}
    vars(modes).update(changes)
    try:
        yield
    finally:
        vars(modes).update(before)


def no_grad() -> AbstractContextManager[None]:
    """A block, or a decorated function, whose results carry no gradient."""
    return using(recording=False)


class _Clock:
    """`epoch` moves whenever a Variable's buffer or gradient, or an attribute of a `Watched` object, changes hands.

    While it stands still a compiled call need not look at any of them. `lock` is held while Variables are in use.
    """

    __slots__ = ("epoch", "lock")

    def __init__(self) -> None:
        self.epoch = 0
        self.lock = threading.RLock()

    def tick(self) -> None:
        with self.lock:
            self.epoch += 1


clock = _Clock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: clock.lock.acquire(),
        after_in_parent=lambda: clock.lock.release(),
        after_in_child=lambda: setattr(clock, "lock", threading.RLock()),
    )


class Watched:
    """Base of modules and optimisers: compiled functions notice a change to any attribute, at no cost a call."""

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        clock.tick()

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        clock.tick()
