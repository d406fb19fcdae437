"""Update rules."""

from collections.abc import Iterable

from ..ops.creation import zeros_like
from ..ops.elementwise import sqrt
from ..tensor import Tensor, Variable
from .optimizer import Optimizer


class SGD(Optimizer):
    def __init__(self, params: Iterable[Variable], lr: float = 1e-3) -> None:
        super().__init__(params, lr)

    def _make_slots(self, w: Variable) -> tuple[Variable, ...]:
        return ()

    def _update(self, w: Variable, g: Tensor, lr: Tensor, *slots: Variable) -> None:
        w -= lr.astype(w.dtype) * g


class Adam(Optimizer):
    def __init__(
        self, params: Iterable[Variable], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        self.betas, self.eps = betas, eps
        super().__init__(params, lr)

    def _make_slots(self, w: Variable) -> tuple[Variable, ...]:
        return Variable(0, trainable=False), Variable(zeros_like(w), False), Variable(zeros_like(w), False)

    def _update(self, w: Variable, g: Tensor, lr: Tensor, *slots: Variable) -> None:
        (step, m, v), (b1, b2) = slots, self.betas
        step += 1
        m.assign(b1 * m + (1 - b1) * g)
        v.assign(b2 * v + (1 - b2) * (g * g))
        rate, scale = (lr / (1 - b1**step)).astype(w.dtype), (1 / sqrt(1 - b2**step)).astype(w.dtype)
        w -= rate * m / (sqrt(v) * scale + self.eps)
