"""`gd.scan` and `gd.while_loop`: loops that are plain Python when eager, and one differentiable node when traced."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..base import dtypes, tree
from ..base.errors import located
from ..core import Operand, Tensor, asarray, is_symbolic, modes
from ..guards.watch import run_once_for_all
from ..ops.checks import check, check_range
from .cell import Cell, as_carry, as_condition
from .eager_loop import eager_loop, eager_while
from .loop_gradient import traced_loop
from .loop_node import Extent

_MOST_STEPS = 2**62 - 1


def scan(
    cell: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: Operand | None = None,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = cell(carry, x)` for each `x` along the leading axis of `xs`.

    Eagerly this is a Python loop. Compiled, it is one node whatever its length, and differentiable to any order.

    Parameters
    ----------
    cell : function
        One step. It may use weights, assign Variables and draw random numbers. Its `y` may be None.
    carry : array, a tuple, list or dict of them, or None
        The state before the first step. Every step must keep its shapes and dtypes.
    xs : array, a tuple, list or dict of them, or None
        The inputs, which share their leading axis.
    length : int or integer tensor, optional
        The number of steps, by default the length of `xs`. It may be traced. The ys beyond it are zero.
    reverse : bool
        Whether the steps run from `length - 1` down to 0. Each y stays at the position of its x.

    Returns
    -------
    carry
        The state after the last step.
    ys
        The `y` of every step, stacked along a new leading axis.

    Examples
    --------
    >>> total, sums = gd.scan(lambda total, x: (total + x, total + x), 0, np.array([1, 2, 3]))
    >>> total.item(), sums.tolist()
    (6, [1, 3, 6])
    """
    carries, carry_structure = tree.flatten(carry)
    items, item_structure = tree.flatten(xs)
    carries, items = [as_carry(x) for x in carries], [asarray(x) for x in items]
    extent = _extent(items, length, reverse)
    step = Cell(cell, carry_structure, item_structure)
    is_traced = modes.trace or any(is_symbolic(x) for x in (extent.steps, *carries, *items))
    if is_traced:
        carries, ys = run_once_for_all(cell, partial(traced_loop, step, carries, items, extent), "the cell of gd.scan")
    else:
        carries, ys = eager_loop(step, carries, items, extent)
    return tree.unflatten(carry_structure, carries), tree.unflatten(step.y_structure, ys)


def while_loop(
    keep_going: Callable[[Any], Operand], body: Callable[[Any], Any], carry: Any, max_steps: Operand | None = None
) -> Any:
    """Run `carry = body(carry)` for as long as `keep_going(carry)` holds, and return the last carry.

    Parameters
    ----------
    keep_going : function
        Gives one truth value for a carry.
    body : function
        One step. It must keep the shapes and dtypes of the carry.
    carry : array, or a tuple, list or dict of them
        The state before the first step.
    max_steps : int, optional
        The loop also stops after so many steps. A traced loop has a gradient only if this is a Python integer,
        since it keeps room for so many carries.

    Examples
    --------
    >>> gd.while_loop(lambda x: x < 100, lambda x: 2 * x, 1).item()
    128
    """
    carries, structure = tree.flatten(carry)
    cell = Cell(lambda carry, _: (body(carry), None), structure, None, "while_loop")
    extent = _bound(max_steps)

    def state_of(carries: list[Tensor], count: Tensor) -> list[Tensor]:
        going = as_condition(keep_going(tree.unflatten(structure, carries)), "while_loop: the result of keep_going")
        return [going, count, *carries]

    def step(state: list[Tensor], xs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return state_of(cell(state[2:], xs)[0], state[1] + 1), []

    state = state_of([as_carry(x) for x in carries], asarray(0))
    if modes.trace or any(map(is_symbolic, [extent.steps, *state])):
        tracing = partial(traced_loop, step, state, [], extent)
        state, _ = run_once_for_all((keep_going, body), tracing, "the body of gd.while_loop")
    else:
        state = eager_while(step, state, extent)
    return tree.unflatten(structure, state[2:])


def _bound(max_steps: Operand | None) -> Extent:
    if max_steps is None:
        return Extent(asarray(_MOST_STEPS), None, caller="while_loop")
    most = asarray(max_steps)
    if most.ndim or most.dtype.kind not in "iu":
        raise located(TypeError, f"while_loop: max_steps must be one integer, not {most.dtype} of shape {most.shape}")
    check(most >= 0, "while_loop: max_steps must be at least 0")
    return Extent(asarray(most, dtypes.int64), None if is_symbolic(most) else max(int(most), 0), caller="while_loop")


def _extent(items: list[Tensor], length: Operand | None, reverse: bool) -> Extent:
    capacity = _capacity(items, length)
    steps = asarray(capacity if length is None else length)
    if steps.ndim:
        raise located(ValueError, f"scan: the length must be one integer, not of shape {steps.shape}")
    most = _MOST_STEPS if capacity is None else capacity
    return Extent(check_range(steps, most + 1, what="scan length"), capacity, reverse)


def _capacity(items: list[Tensor], length: Operand | None) -> int | None:
    """The most steps that the loop can take, if that is known before it runs."""
    if items:
        if len({x.shape[:1] for x in items}) != 1 or not items[0].ndim:
            raise located(ValueError, f"scan: the xs must share a leading axis, not {[x.shape for x in items]}")
        return len(items[0])
    if length is None:
        raise located(ValueError, "scan: pass xs, or a length")
    length = asarray(length)
    return None if is_symbolic(length) or length.ndim else max(int(length), 0)
