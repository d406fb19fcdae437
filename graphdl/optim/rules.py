"""The first-order update rules. Scalars are combined first, so that each element costs as little as it can."""

from typing import Any

from ..base.errors import located
from ..core import AllOrNothing, Operand, Tensor, Variable, asarray, no_grad
from ..nn.module import as_tuple
from ..ops.elementwise import clip, maximum, sqrt
from .native import self_contained
from .optimizer import Optimizer
from .scalars import Scalar, check_not_negative, choose, is_set, number, root

_FLAGS = ("amsgrad", "centered", "maximize", "nesterov")
_FRACTIONS = ("alpha", "dampening", "rho")


def _checked(name: str, value: Any) -> Any:
    if name in _FLAGS:
        return bool(value)
    if name == "betas":
        if not hasattr(value, "__len__") or len(value) != 2:
            raise located(ValueError, f"betas must be two numbers, not {value!r}")
        return tuple(number("betas", beta, below=1) for beta in value)
    if name in _FRACTIONS and number(name, value) > 1:
        raise located(ValueError, f"{name} must lie in [0, 1], not {value}")
    return number(name, value)


class _Rule(Optimizer):
    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {name: _checked(name, value) for name, value in options.items()}


def _signed(g: Tensor, group: Any) -> Tensor:
    return -g if group.maximize else g


def _with_decay(w: Tensor, g: Tensor, group: Any) -> Tensor:
    """The gradient of the loss plus weight_decay / 2 * w**2."""
    return _signed(g, group) + group.weight_decay * w if is_set(group.weight_decay) else _signed(g, group)


def _average(old: Tensor, new: Tensor, memory: float) -> Tensor:
    return memory * old + (1 - memory) * new


def _zeros(**wanted: Any) -> dict[str, float]:
    return {name: 0 for name, is_wanted in wanted.items() if is_wanted}


class SGD(_Rule):
    """Stochastic gradient descent: w -= lr * g.

    Parameters
    ----------
    params, lr
        As in `Optimizer`.
    momentum : float
        Above 0, the weights move along m = momentum * m + g in place of g.
    dampening : float
        The share of g that is kept out of m, from the second step on.
    weight_decay : float
        An L2 penalty, which adds weight_decay * w to the gradient.
    nesterov : bool
        Whether to move along g + momentum * m.
    maximize : bool
        Whether to climb in place of descending.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, lr, **options, weight_decay=weight_decay, maximize=maximize)

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise located(ValueError, "nesterov=True needs a momentum above 0, such as 0.9, and no dampening")
        return options

    @classmethod
    def initial_state(cls, group: Any) -> dict[str, float]:
        return _zeros(step=group.momentum, momentum_buffer=group.momentum)

    @self_contained
    def update(self, w: Tensor, g: Tensor, state: Any, lr: Scalar, group: Any) -> Tensor:
        g = _with_decay(w, g, group)
        if is_set(group.momentum):
            damped = choose(state.step == 1, 1.0, 1 - group.dampening) * g if is_set(group.dampening) else g
            state.momentum_buffer = group.momentum * state.momentum_buffer + damped
            g = g + group.momentum * state.momentum_buffer if group.nesterov else state.momentum_buffer
        return w - lr * g


class Adagrad(_Rule):
    """Steps that shrink for weights with many large gradients: s += g**2 and w -= lr * g / (sqrt(s) + eps).

    Parameters
    ----------
    params, lr, weight_decay, maximize
        As in `SGD`.
    lr_decay : float
        After t steps, the rate is divided by 1 + t * lr_decay.
    initial_accumulator_value : float
        The first value of s.
    eps : float
        Keeps the divisor above zero.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        super().__init__(params, lr, **options, weight_decay=weight_decay, maximize=maximize)

    @classmethod
    def initial_state(cls, group: Any) -> dict[str, float]:
        return {"step": 0, "sum": group.initial_accumulator_value}

    @self_contained
    def update(self, w: Tensor, g: Tensor, state: Any, lr: Scalar, group: Any) -> Tensor:
        g = _with_decay(w, g, group)
        state.sum += g * g
        return w - lr / (1 + (state.step - 1) * group.lr_decay) * g / (sqrt(state.sum) + group.eps)


class Adadelta(_Rule):
    """Steps that set their own scale: w -= lr * d, where d = g * sqrt((u + eps) / (s + eps)).

    Parameters
    ----------
    params, lr, weight_decay, maximize
        As in `SGD`.
    rho : float
        The share that s and u, the running means of g**2 and d**2, keep at each step.
    eps : float
        Sets the size of the first steps.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)

    @classmethod
    def initial_state(cls, group: Any) -> dict[str, float]:
        return {"square_avg": 0, "acc_delta": 0}

    @self_contained
    def update(self, w: Tensor, g: Tensor, state: Any, lr: Scalar, group: Any) -> Tensor:
        g = _with_decay(w, g, group)
        state.square_avg = _average(state.square_avg, g * g, group.rho)
        delta = g * sqrt((state.acc_delta + group.eps) / (state.square_avg + group.eps))
        state.acc_delta = _average(state.acc_delta, delta * delta, group.rho)
        return w - lr * delta


class RMSprop(_Rule):
    """Steps scaled by the recent size of the gradient: w -= lr * g / (sqrt(s) + eps).

    Parameters
    ----------
    params, lr, weight_decay, maximize
        As in `SGD`.
    alpha : float
        The share that s, the running mean of g**2, keeps at each step.
    eps : float
        Keeps the divisor above zero.
    momentum : float
        As in `SGD`, applied to the scaled gradient.
    centered : bool
        Whether s is a running variance instead.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(params, lr, **options, weight_decay=weight_decay, maximize=maximize)

    @classmethod
    def initial_state(cls, group: Any) -> dict[str, float]:
        return _zeros(square_avg=True, momentum_buffer=group.momentum, grad_avg=group.centered)

    @self_contained
    def update(self, w: Tensor, g: Tensor, state: Any, lr: Scalar, group: Any) -> Tensor:
        g = _with_decay(w, g, group)
        spread = state.square_avg = _average(state.square_avg, g * g, group.alpha)
        if group.centered:
            state.grad_avg = _average(state.grad_avg, g, group.alpha)
            spread = maximum(spread - state.grad_avg * state.grad_avg, 0)  # rounding can take it below 0
        move = g / (sqrt(spread) + group.eps)
        if is_set(group.momentum):
            move = state.momentum_buffer = group.momentum * state.momentum_buffer + move
        return w - lr * move


class Adam(_Rule):
    """Steps along a running mean of the gradient, scaled by its recent size: w -= lr * m / (sqrt(s) + eps).

    Parameters
    ----------
    params, lr, weight_decay, maximize
        As in `SGD`.
    betas : pair of float
        The shares that m and s, the running means of g and g**2, keep at each step. Both means are corrected for
        their start at 0.
    eps : float
        Keeps the divisor above zero.
    amsgrad : bool
        Whether to divide by the largest s so far.

    Examples
    --------
    >>> w = gd.Variable(1.0)
    >>> opt = optim.Adam([w], lr=0.1)
    >>> (w * w).backward()
    >>> opt.step()
    >>> round(w.item(), 3), w.grad
    (0.9, None)
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"betas": betas, "eps": eps, "amsgrad": amsgrad}
        super().__init__(params, lr, **options, weight_decay=weight_decay, maximize=maximize)

    @classmethod
    def initial_state(cls, group: Any) -> dict[str, float]:
        return _zeros(step=True, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=group.amsgrad)

    @self_contained
    def update(self, w: Tensor, g: Tensor, state: Any, lr: Scalar, group: Any) -> Tensor:
        return w - _adam_move(_with_decay(w, g, group), state, lr, group)


class AdamW(Adam):
    """`Adam` with a weight decay that bypasses the running means.

    Parameters
    ----------
    params, lr, betas, eps, amsgrad, maximize
        As in `Adam`.
    weight_decay : float
        Each step first multiplies the weights by 1 - lr * weight_decay.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

    @self_contained
    def update(self, w: Tensor, g: Tensor, state: Any, lr: Scalar, group: Any) -> Tensor:
        decayed = w * (1 - lr * group.weight_decay) if is_set(group.weight_decay) else w
        return decayed - _adam_move(_signed(g, group), state, lr, group)


def _adam_move(g: Tensor, state: Any, lr: Scalar, group: Any) -> Tensor:
    first, second = group.betas
    state.exp_avg = _average(state.exp_avg, g, first)
    spread = state.exp_avg_sq = _average(state.exp_avg_sq, g * g, second)
    if group.amsgrad:
        spread = state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, spread)
    # The second correction is moved out of the root, into the rate and eps.
    correction = root(1 - second**state.step)
    return lr * correction / (1 - first**state.step) * state.exp_avg / (sqrt(spread) + group.eps * correction)


def proximal_l1_(params: Any, threshold: Operand) -> None:
    """Move every weight in `params` that is not frozen `threshold` towards 0, and no further.

    After each step of SGD, `proximal_l1_(weights, opt.lr * alpha)` minimises the loss plus an L1 penalty of `alpha`,
    and leaves weights at exactly 0.
    """
    check_not_negative("threshold", threshold)
    variables = as_tuple(params)
    if not all(isinstance(w, Variable) for w in variables):
        raise located(TypeError, "proximal_l1_ takes Variables, such as [layer.weight]")
    moving = [w for w in dict.fromkeys(variables) if not w.frozen]
    with AllOrNothing(moving), no_grad():
        for w in moving:
            limit = asarray(threshold, w.dtype)
            w.assign(w - clip(w, -limit, limit))
