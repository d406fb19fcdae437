"""The clock that tells compiled calls when state has changed, and the lock that guards Variables."""

import os
from typing import Any

from .base.blocks import new_lock


class _Clock:
    """`epoch` moves whenever a Variable's buffer or gradient, or an attribute of a `Watched` object, changes hands.

    While it stands still a compiled call need not look at any of them. `lock` is held while Variables are in use.
    """

    __slots__ = ("epoch", "lock")

    def __init__(self) -> None:
        self.epoch = 0
        self.lock = new_lock()

    def tick(self) -> None:
        with self.lock:
            self.epoch += 1


clock = _Clock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: clock.lock.acquire(),
        after_in_parent=lambda: clock.lock.release(),
        after_in_child=lambda: setattr(clock, "lock", new_lock()),
    )


class _Attributes:
    pass


namespace_of = vars(_Attributes)["__dict__"].__get__
"""`vars` of a `Watched` object, for code that will only read it."""


class Watched(_Attributes):
    """Base of modules and optimisers: compiled functions notice a change to any attribute, at no cost a call."""

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        clock.tick()  # whoever asks may be about to write to it
        return namespace_of(self)

    @__dict__.setter
    def __dict__(self, namespace: dict[str, Any]) -> None:
        namespace = dict(namespace)
        namespace_of(self).clear()  # guards hold on to this dict
        namespace_of(self).update(namespace)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        clock.tick()

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        clock.tick()
