"""The clock that tells compiled calls when state has changed."""

from typing import Any

from .turns import EVERYTHING, Turn


class _Clock:
    """`epoch` moves whenever a Variable's buffer or gradient, or an attribute of a `Watched` object, changes hands.

    While it stands still a compiled call need not look at any of them.
    """

    __slots__ = ("epoch",)

    def __init__(self) -> None:
        self.epoch = 0

    def tick(self) -> None:
        self.epoch += 1

    @property
    def lock(self) -> Turn:
        """Inside `with clock.lock:` no other thread uses any Variable. `in_turn` holds up fewer of them."""
        return Turn(EVERYTHING)


clock = _Clock()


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
