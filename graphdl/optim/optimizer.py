"""Optimizer: what all update rules share."""

from collections.abc import Iterable
from typing import Any

from ..errors import located
from ..state import Watched, no_grad
from ..tensor import Tensor, Variable, asarray


class Optimizer(Watched):
    def __init__(self, params: Iterable[Variable], lr: float) -> None:
        self.params = tuple(params)
        if not self.params or not all(isinstance(w, Variable) and w.trainable for w in self.params):
            raise located(ValueError, "an optimiser needs trainable Variables, such as net.parameters()")
        self._lr = Variable(float(lr), trainable=False)
        self.slots = tuple(self._make_slots(w) for w in self.params)

    @property
    def lr(self) -> float:
        return self._lr.item()

    @lr.setter
    def lr(self, value: Any) -> None:
        self._lr.assign(value)

    def _make_slots(self, w: Variable) -> tuple[Variable, ...]:
        raise NotImplementedError

    def _update(self, w: Variable, g: Tensor, lr: Tensor, *slots: Variable) -> None:
        raise NotImplementedError

    def step(self) -> None:
        """Update every parameter that has a gradient, and use the gradients up."""
        with no_grad():
            for w, slots in zip(self.params, self.slots):
                if (g := w.grad) is not None:
                    self._update(w, g, asarray(self._lr), *slots)
                    w.grad = None

    def zero_grad(self) -> None:
        for w in self.params:
            w.grad = None
