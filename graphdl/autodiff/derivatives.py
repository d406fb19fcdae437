"""Derivatives of functions: `vjp`, and `grad` on top of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..base import dtypes, tree
from ..base.errors import located
from ..core import Operand, Tensor, asarray, differentiating, fresh_source, is_number, is_symbolic, modes, using
from ..node import serials
from .tensors import as_seed, gradients_on
from .walk import Tape


class Pullback:
    """From a cotangent of a result to one for each primal. `of_leaves` takes those of some leaves, by position."""

    def __init__(self, of_leaves: Callable[[dict[int, Any]], Any], structure: tree.Structure, caller: str) -> None:
        self.of_leaves, self._structure, self._caller = of_leaves, structure, caller

    def __call__(self, cotangent: Any) -> tuple[Any, ...]:
        given, structure = tree.flatten_like(cotangent, self._structure)
        if structure != self._structure:
            raise located(TypeError, f"{self._caller}: the cotangent must be nested in the same way as the result")
        return self.of_leaves(dict(enumerate(given)))


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Call a function, and get a second one that runs its backward pass (a vector-Jacobian product).

    Parameters
    ----------
    function : function
        Its result may be an array of any shape, or a tuple, list or dict of them.
    *primals
        Its arguments, which may be nested in the same way.
    has_aux : bool
        Whether `function` returns a pair, of the result and anything else. That is then returned third.

    Returns
    -------
    result
        `function(*primals)`.
    pullback : function
        Takes a gradient for the result, and gives a tuple with one for each primal. It may be called many times.

    Examples
    --------
    >>> y, pullback = gd.vjp(gd.square, np.array([1.0, 2.0]))
    >>> pullback(np.array([1.0, 10.0]))[0].tolist()
    [2.0, 40.0]
    """
    return named_vjp(function, primals, has_aux, "vjp")


def named_vjp(function: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool, caller: str) -> tuple[Any, ...]:
    """`vjp`, whose errors name `caller`."""
    floor = next(serials)
    leaves, primal_structure = tree.flatten(primals)
    sources = [_source(x, caller) for x in leaves]
    with differentiating():
        result, aux = _split(function(*tree.unflatten(primal_structure, sources)), has_aux, caller)
        if is_number(result) and asarray(result).dtype.kind == "i":  # such as the 0 that one branch of a cond returns
            result = asarray(result, dtypes.float64)
        leaves, result_structure = tree.flatten(result)
        outputs = [asarray(x) for x in leaves]
    tape = Tape(outputs, floor)
    # What is returned stays on the tape only if something outside could ask for its gradient.
    is_nested = bool(tape.leaves)

    def of_leaves(given: dict[int, Any]) -> tuple[Any, ...]:
        seeds = [(outputs[i], as_seed(outputs[i], g, caller)) for i, g in given.items() if outputs[i].dtype.kind == "f"]
        with using(recording=modes.recording and (is_nested or any(g.requires_grad for _, g in seeds))):
            return tree.unflatten(primal_structure, gradients_on(tape, seeds, sources))

    pullback = Pullback(of_leaves, result_structure, caller)

    def released(x: Any) -> Any:
        if type(x) is Tensor and (not modes.recording or not Tape([x], floor).leaves):
            return x.detach()
        return x

    with using(recording=modes.recording and is_nested):
        values = [x if is_symbolic(x) and not modes.trace else asarray(x) for x in outputs]
    value = tree.unflatten(result_structure, values)
    return (value, pullback, tree.map_leaves(released, aux)) if has_aux else (value, pullback)


def _source(x: Operand, caller: str) -> Tensor:
    x = asarray(x)
    if x.dtype.kind != "f":
        raise located(TypeError, f"{caller}: cannot differentiate for an argument of dtype {x.dtype}; pass floats")
    return fresh_source(x)


def _split(returned: Any, has_aux: bool, caller: str) -> tuple[Any, Any]:
    if not has_aux:
        return returned, None
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise located(TypeError, f"{caller}: with has_aux=True the function must return a pair (result, aux)")
    return returned[0], returned[1]


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, with the same `argnums` and `has_aux`, but the new function returns (value, gradient).

    With `has_aux` it returns ((value, aux), gradient).

    Examples
    --------
    >>> [x.item() for x in gd.value_and_grad(gd.square)(3.0)]
    [9.0, 6.0]
    """

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        restricted, primals = restrict(function, argnums, args, kwargs, "grad")
        value, pullback, *aux = named_vjp(restricted, primals, has_aux, "grad")
        if not isinstance(value, Tensor):
            raise located(TypeError, "grad: the function must return a scalar, or with has_aux=True (scalar, aux)")
        grads = pullback(as_seed(value, None, "grad"))
        return (value, *aux) if has_aux else value, grads[0] if isinstance(argnums, int) else grads

    return differentiated


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Make the function that computes the gradient of `function`. Apply it again for higher derivatives.

    Parameters
    ----------
    function : function
        It must return a float scalar.
    argnums : int or sequence of int
        The position of the argument to differentiate for. That may be an array of floats, or a tuple, list or dict of
        them, and its gradient is nested alike. Several positions give a tuple of gradients.
    has_aux : bool
        Whether `function` returns a pair (scalar, anything). The new function then returns (gradient, anything).

    Examples
    --------
    >>> gd.grad(lambda x: gd.sum(x**2))(np.array([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def restrict(
    function: Callable[..., Any], argnums: int | Sequence[int], args: tuple, kwargs: dict[str, Any], caller: str
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`function` as a function of the arguments `argnums` alone, and those arguments."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if any(not -len(args) <= i < len(args) for i in positions):
        raise located(TypeError, f"{caller}: argnums={argnums}, but {len(args)} positional arguments were passed")
    if len({i % len(args) for i in positions}) < len(positions):
        raise located(ValueError, f"{caller}: argnums={argnums} names an argument twice")

    def restricted(*chosen: Any) -> Any:
        merged = list(args)
        for i, x in zip(positions, chosen):
            merged[i] = x
        return function(*merged, **kwargs)

    return restricted, tuple(args[i] for i in positions)
