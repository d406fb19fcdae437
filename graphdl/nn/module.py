"""Module: the base of layers and models."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from ..backend import check_device
from ..state import Watched
from ..tensor import Variable


class Module(Watched):
    """Owns the Variables and Modules among its attributes, also inside lists, tuples and dicts. Define `forward`."""

    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def _members(self) -> Iterator[tuple[str, Any]]:
        """Every object inside, once, with its dotted path."""
        seen: set[int] = set()
        stack: list[tuple[str, Any]] = [("", self)]
        while stack:
            path, item = stack.pop()
            if id(item) in seen:
                continue
            seen.add(id(item))
            yield path, item
            inside = vars(item) if isinstance(item, Module) else item
            if isinstance(inside, dict | list | tuple):
                children = inside.items() if isinstance(inside, dict) else enumerate(inside)
                stack += reversed([(f"{path}.{key}" if path else str(key), child) for key, child in children])

    def named_parameters(self) -> list[tuple[str, Variable]]:
        return [(path, x) for path, x in self._members() if isinstance(x, Variable) and x.trainable]

    def parameters(self) -> list[Variable]:
        """The trainable Variables, each once."""
        return [x for _, x in self.named_parameters()]

    def modules(self) -> list[Module]:
        """This module and all those inside it."""
        return [x for _, x in self._members() if isinstance(x, Module)]

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: str) -> Self:
        check_device(device)
        return self
