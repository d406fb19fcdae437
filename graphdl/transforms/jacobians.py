"""Forward mode and whole matrices of derivatives, all from `vjp` and `vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..autodiff.derivatives import named_vjp, restrict
from ..base import tree
from ..base.errors import located
from ..core import Tensor, asarray, using
from ..ops.creation import arange, zeros_like
from ..ops.shapes import reshape
from .cell import described
from .mapping import map_examples


def jvp(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Call a function, and get its derivative in one direction too (a Jacobian-vector product, or forward mode).

    Parameters
    ----------
    function : function
        What to differentiate.
    primals : tuple
        Its arguments.
    tangents : tuple
        The direction, nested and shaped as the primals are.
    has_aux : bool
        Whether `function` returns a pair, of the result and anything else. That is then returned third.

    Examples
    --------
    >>> value, tangent = gd.jvp(gd.square, (np.array([1.0, 2.0]),), (np.array([1.0, 0.0]),))
    >>> tangent.tolist()
    [2.0, 0.0]
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise located(TypeError, "jvp: primals and tangents are tuples with an entry an argument, as in (x,), (v,)")
    points, structure = tree.flatten(tuple(primals))
    directions, given = tree.flatten_like(tuple(tangents), structure)
    if structure != given or any(asarray(x).shape != asarray(v).shape for x, v in zip(points, directions)):
        raise located(
            ValueError,
            "jvp: the tangents must be nested and shaped as the primals are, "
            f"but are {described(given, directions)} for {described(structure, points)}",
        )
    result, pullback, *aux = named_vjp(function, tuple(primals), has_aux, "jvp")
    outputs, nesting = tree.flatten(result)

    def transposed(seeds: list[Tensor]) -> Any:
        remaining = iter(seeds)
        return pullback(tree.unflatten(nesting, [next(remaining) if _is_float(y) else y for y in outputs]))

    # The pullback is linear, so its own pullback is the derivative itself.
    _, push_forward = named_vjp(transposed, ([zeros_like(y) for y in outputs if _is_float(y)],), False, "jvp")
    is_nested = any(asarray(x).requires_grad for x in outputs + directions)
    with using(recording=is_nested):
        found = iter(push_forward(tuple(tangents))[0])
    return result, tree.unflatten(nesting, [next(found) if _is_float(y) else zeros_like(y) for y in outputs]), *aux


def _is_float(x: Tensor) -> bool:
    return x.dtype.kind == "f"


def jacobian(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make the function that computes the derivative of every element of the result for every element of an argument.

    `argnums` and `has_aux` are as in `grad`. The Jacobian is nested as the result is, and within that as the arguments
    are. Each block has the axes of the result first, and then those of the argument.

    Examples
    --------
    >>> gd.jacobian(gd.square)(np.array([1.0, 2.0])).tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        restricted, primals = restrict(function, argnums, args, kwargs, "jacobian")
        result, pullback, *aux = named_vjp(restricted, primals, has_aux, "jacobian")
        outputs, nesting = tree.flatten(result)

        def blocks_of(position: int, y: Tensor) -> Any:
            if not _is_float(y):
                raise located(TypeError, f"jacobian: only floats have a derivative, and the result is {y.dtype}")
            units = reshape(asarray(arange(y.size)[:, None] == arange(y.size), y.dtype), (y.size, *y.shape))
            rows = map_examples(lambda seeds: pullback.of_leaves({position: seeds[0]}), [units])
            blocks = tree.map_leaves(lambda x: reshape(x, y.shape + x.shape[1:]), rows)
            return blocks[0] if isinstance(argnums, int) else blocks

        found = tree.unflatten(nesting, [blocks_of(position, y) for position, y in enumerate(outputs)])
        return (found, *aux) if has_aux else found

    return differentiated


def hessian(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make the function that computes all second derivatives. `argnums` and `has_aux` are as in `jacobian`.

    Examples
    --------
    >>> gd.hessian(lambda x: x[0] * x[1] ** 2)(np.array([1.0, 2.0])).tolist()
    [[0.0, 4.0], [4.0, 2.0]]
    """
    return jacobian(jacobian(function, argnums, has_aux), argnums, has_aux)
