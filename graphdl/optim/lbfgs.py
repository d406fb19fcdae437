"""Limited-memory BFGS. Its history has a fixed size, so that without a line search a whole step can be traced."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..base.errors import TraceError, located
from ..core import AllOrNothing, Tensor, Variable, asarray, get_grad, modes, no_grad, using
from ..nn.module import Parts, walk
from ..ops.cotangents import dense
from ..ops.creation import full, zeros, zeros_like
from ..ops.elementwise import minimum, where
from ..ops.joining import concat, split
from ..transforms.branch import cond
from ..transforms.loop import scan, while_loop
from .line_search import Point, strong_wolfe
from .optimizer import Optimizer
from .scalars import count, number

Evaluate = Callable[[], tuple[Tensor, Tensor]]
"""Gives the loss at the current weights, and the gradient as one vector."""


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


class LBFGS(Optimizer):
    """Limited-memory BFGS, a quasi-Newton method for a loss that is the same function at every call.

    Use all the data and no dropout. `step` takes a function that computes the loss.

    Parameters
    ----------
    params, lr
        As in `Optimizer`, but with one group only.
    max_iter : int
        The most iterations in one step.
    max_eval : int, optional
        The most evaluations of the loss in one step, by default 1.25 times `max_iter`.
    tolerance_grad : float
        A step ends when no element of the gradient is larger.
    tolerance_change : float
        A step ends when the loss or the weights change by less.
    history_size : int
        The number of earlier moves that estimate the curvature. Each costs two copies of the weights.
    line_search_fn : {None, "strong_wolfe"}
        A line search is more reliable than moves of a fixed length, which can overshoot. With one, `step` must be
        called eagerly, though its function may be compiled.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            max_iter=max_iter,
            max_eval=count("max_iter", max_iter) * 5 // 4 if max_eval is None else max_eval,
            tolerance_grad=tolerance_grad,
            tolerance_change=tolerance_change,
            history_size=history_size,
            line_search_fn=line_search_fn,
        )
        group = self.param_groups[0]
        size, dtype = sum(w.size for w in group.params), np.result_type(*{w.dtype for w in group.params})
        length = group["history_size"]

        def state(*shape: int) -> Variable:
            return Variable(zeros(shape, dtype), trainable=False)

        # Pair k of moves and gradient changes is in row k % history_size.
        self._moves, self._changes, self._curvatures = state(length, size), state(length, size), state(length)
        self._pairs, self._iterations = Variable(0, trainable=False), Variable(0, trainable=False)
        self._last_move, self._last_gradient = state(size), state(size)
        self._scale = state().assign(1)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise located(ValueError, "LBFGS treats all weights as one vector, so it takes one group only")
        super().add_param_group(param_group)

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if options["line_search_fn"] not in (None, "strong_wolfe"):
            raise located(ValueError, f"line_search_fn is None or 'strong_wolfe', not {options['line_search_fn']!r}")
        counts = {name: count(name, options[name]) for name in ("max_iter", "max_eval", "history_size")}
        return options | counts | {name: number(name, options[name]) for name in ("tolerance_grad", "tolerance_change")}

    def step(self, closure: Callable[[], Any] | None = None) -> Tensor:
        """Iterate, and return the first loss. `closure` computes the loss, calls `backward` on it and returns it."""
        group: Any = self.param_groups[0]
        if closure is None:
            raise located(
                TypeError, "LBFGS.step needs a function that computes the loss, calls backward and returns it"
            )
        if modes.trace and group.line_search_fn:
            raise located(
                TraceError, "the line search of LBFGS branches on the loss; compile the closure, not the step"
            )
        if group.history_size != len(self._moves):
            raise located(ValueError, f"history_size is fixed at {len(self._moves)}; make a new LBFGS to change it")

        for x in (self._moves, self._changes, self._curvatures, self._last_move, self._last_gradient):
            x.move_to(group.params[0].device)

        def evaluate() -> tuple[Tensor, Tensor]:
            self.zero_grad()
            with using(recording=True):
                loss = closure()
            gradients = [dense(get_grad(w)) for w in group.params]
            if loss is None or all(g is None for g in gradients):
                raise located(ValueError, "the closure of LBFGS must call loss.backward() and return the loss")
            self.zero_grad()
            flat = [(zeros_like(w) if g is None else g).reshape(-1) for w, g in zip(group.params, gradients)]
            return asarray(loss).detach().reshape(()), concat(flat)

        def iterate(carry: Any) -> Any:
            return self._iterate(evaluate, group, *carry[1:])

        changing = [x for _, x in walk(self._parts()) if isinstance(x, Variable)] + list(group.params)
        with AllOrNothing(changing, gradients=group.params), no_grad():
            loss, gradient = evaluate()
            going = ~(abs(gradient).max() <= group.tolerance_grad)
            while_loop(lambda carry: carry[0], iterate, (going, loss, gradient, asarray(0), asarray(1)))
        return loss

    def _iterate(
        self, evaluate: Evaluate, group: Any, loss: Tensor, gradient: Tensor, done: Tensor, evaluations: Tensor
    ) -> tuple[Any, ...]:
        """One iteration. Gives whether to go on, and the new values of its last four arguments."""
        self._remember(self._last_move.detach(), gradient - self._last_gradient.detach())
        direction = self._direction(gradient)
        if any(frozen := [w.frozen for w in group.params]):  # the history may be from before they were frozen
            direction = where(concat([full((w.size,), x) for w, x in zip(group.params, frozen)]), 0, direction)
        # The first direction knows nothing of the curvature, so its step is cautious.
        length = group.lr * where(self._iterations == 0, minimum(1 / abs(gradient).sum(), 1), 1)
        slope = _dot(gradient, direction)
        descends = ~(slope > -group.tolerance_change)
        start, more = concat([w.detach().reshape(-1) for w in group.params]), done + 1 < group.max_iter

        if group.line_search_fn and descends:
            origin = Point(0.0, loss.item(), slope.item(), gradient)
            point, probes = self._search(evaluate, group, start, direction, origin, length.item())
            move, evaluations = point.distance * direction, evaluations + probes
            new_loss, new_gradient = asarray(point.loss, loss.dtype), point.gradient
            self._place(start + move)
        else:
            move, evaluations = where(descends, length * direction, 0), evaluations + 1
            self._place(start + move)
            new_loss, new_gradient = cond(descends & more, evaluate, lambda: (loss, gradient))
        self._last_move.assign(move)
        self._last_gradient.assign(gradient)
        self._iterations.assign(self._iterations + 1)

        stalled = (abs(move).max() <= group.tolerance_change) | (abs(new_loss - loss) < group.tolerance_change)
        finished = stalled | (abs(new_gradient).max() <= group.tolerance_grad) | (evaluations >= group.max_eval)
        return more & ~finished, new_loss, new_gradient, done + 1, evaluations

    def _search(
        self, evaluate: Evaluate, group: Any, start: Tensor, direction: Tensor, origin: Point, length: float
    ) -> tuple[Point, int]:
        def probe(distance: float) -> Point:
            self._place(start + distance * direction)
            loss, gradient = evaluate()
            return Point(distance, loss.item(), _dot(gradient, direction).item(), gradient)

        return strong_wolfe(probe, origin, length, group.tolerance_change / abs(direction).max().item(), 25)

    def _remember(self, move: Tensor, change: Tensor) -> None:
        """Add a pair to the history, unless the loss does not curve upwards along it."""
        curvature = _dot(move, change)

        def push() -> None:
            row = self._pairs % len(self._moves)
            for history, value in ((self._moves, move), (self._changes, change), (self._curvatures, curvature)):
                history.assign(history.detach().at[row].set(value))
            self._pairs.assign(self._pairs + 1)
            self._scale.assign(curvature / _dot(change, change))

        cond(curvature > 1e-10, push, lambda: None)

    def _direction(self, gradient: Tensor) -> Tensor:
        """The estimate of the inverse Hessian times -gradient, by the two-loop recursion."""
        moves, changes, curvatures = self._moves.detach(), self._changes.detach(), self._curvatures.detach()
        held = minimum(self._pairs.detach(), len(moves))
        rows = (self._pairs.detach() - held + np.arange(len(moves))) % len(moves)  # the oldest first

        def back(q: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            share = _dot(moves[row], q) / curvatures[row]
            return q - share * changes[row], share

        def forth(r: Tensor, item: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
            row, share = item
            return r + (share - _dot(changes[row], r) / curvatures[row]) * moves[row], None

        q, shares = scan(back, -gradient, rows, held, reverse=True)
        return scan(forth, self._scale.detach() * q, (rows, shares), held)[0]

    def _place(self, flat: Tensor) -> None:
        params = self.param_groups[0].params
        for w, part in zip(params, split(flat, np.cumsum([w.size for w in params])[:-1].tolist())):
            if not w.frozen:
                w.assign(part.reshape(w.shape))

    def _parts(self) -> Parts:
        history = {"moves": self._moves, "changes": self._changes, "curvatures": self._curvatures, "pairs": self._pairs}
        latest = {"move": self._last_move, "gradient": self._last_gradient, "scale": self._scale}
        return [*super()._parts(), ("history", history), ("latest", latest), ("iterations", self._iterations)]
