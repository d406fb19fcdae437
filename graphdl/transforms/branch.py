"""`gd.cond`: Python's `if` when eager. Traced, each branch is a loop of one step or none."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..autodiff.presence import only_if
from ..base import dtypes, tree
from ..base.errors import TraceError, located
from ..core import (
    Operand,
    Pieces,
    Record,
    Tensor,
    Variable,
    as_number,
    asarray,
    get_grad,
    is_from_variable,
    is_number,
    is_symbolic,
    modes,
    set_grad,
)
from ..guards.watch import run_once_for_all
from ..ops.cotangents import add_cotangents, dense, flagged, is_present
from ..ops.creation import zeros_like
from .cell import as_carry, as_condition, carry_parameter, described, promoted, same_type, trace_step
from .loop_gradient import LOOP
from .loop_node import Extent, add_loop, changed_gradients


def cond(pred: Operand, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """Call one of two functions: an `if` that also works on traced values. Only the branch that is taken runs.

    Parameters
    ----------
    pred : bool or tensor with one element
        The condition.
    if_true, if_false : functions
        They must return the same shapes and dtypes, nested alike. They may assign Variables, draw random numbers,
        call `backward` and step an optimiser.
    *operands
        The arguments of the branch.

    Examples
    --------
    >>> root = gd.compile(lambda x: gd.cond(x >= 0, gd.sqrt, gd.zeros_like, x))
    >>> root(4.0).item(), root(-4.0).item()
    (2.0, 0.0)
    """
    if not callable(if_true) or not callable(if_false):
        raise located(TypeError, "cond: the branches must be functions; to choose between values use gd.where")
    pred = as_condition(pred, "cond: the condition")
    operands = tree.map_leaves(lambda x: asarray(x) if type(x) is np.ndarray else x, operands)
    is_in_a_graph = any(isinstance(x, Tensor) and is_symbolic(x) for x in tree.flatten(operands)[0])
    if not is_symbolic(pred) and not (is_in_a_graph and is_from_variable(pred)):
        return tree.map_leaves(as_carry, (if_true if pred else if_false)(*operands))
    try:
        true = _Branch(pred, if_true, operands)
        false = _Branch(~pred, if_false, operands, like=true.structure)
    except RecursionError:
        message = "cond: tracing follows both branches, so this recursion never ends; write it with gd.while_loop"
        raise located(TraceError, message) from None
    results = _joined(true, false)
    _join_gradients(true, false)
    return tree.unflatten(true.structure, results)


class _Branch:
    """One traced branch, which joins the graph with `add`."""

    def __init__(self, is_taken: Tensor, function: Callable[..., Any], operands: tuple, like: Any = None) -> None:
        self.is_taken = is_taken

        def step(carries: list[Tensor], xs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            leaves, self.structure = tree.flatten_like(function(*operands), like)
            return [], [as_carry(x) for x in leaves]

        tracing = partial(trace_step, step, [], [], is_branch=True)
        self._traced = run_once_for_all((function, operands), tracing, "a branch of gd.cond")
        self.trace = self._traced.trace
        self.results = [self._read_outside(x) for x in self._traced.ys]
        self.gradients = changed_gradients(self.trace)  # the `.grad`s that it leaves

    def _read_outside(self, x: Tensor) -> Tensor:
        """`x`, or the same value from outside if it is a Variable as the branch found it."""
        w = x._origin
        start = self.trace.initial.get(w) if type(w) is Variable else None
        is_as_found = start is not None and x._value is start._value and x.requires_grad == start.requires_grad
        return asarray(w) if is_as_found and modes.trace else x

    def has_computed(self, x: Tensor) -> bool:
        """Whether `x` exists only where this branch runs."""
        is_on_its_tape = type(x._origin) is Record and x._origin.serial > self.trace.floor
        is_read_outside = type(x._origin) is Variable and not any(x is y for y in self._traced.ys)
        return is_on_its_tape or (is_symbolic(x) and x._value.node.serial > self.trace.floor and not is_read_outside)

    def add(self, replacements: dict[int, Tensor], results: list[Tensor]) -> None:
        """Add the loop that, if the branch is taken, has its effects and replaces some of `results`."""
        left = {x: g for x, g in self.gradients.items() if g is not None}
        first, new = [results[i] for i in replacements], [asarray(x) for x in replacements.values()]
        with self.trace.active():
            gradients = [dense(g) for g in left.values()] + [asarray(is_present(g)) for g in left.values()]
        first, new = first + [zeros_like(x) for x in gradients], new + gradients
        traced = self._traced._replace(first=first, carries=[carry_parameter(x) for x in first], new=new, ys=[])
        last, _ = add_loop(LOOP, traced, [], Extent(asarray(self.is_taken, dtypes.int64), 1, caller="cond"))
        for i, x in zip(replacements, last):
            results[i] = x
        values = last[len(replacements) :]
        for x, value, flag in zip(left, values, values[len(left) :]):
            self.gradients[x] = flagged(flag, value.detach())


def _joined(true: _Branch, false: _Branch) -> list[Tensor]:
    """The results of whichever branch is taken."""
    pairs = _in_common_types(true, false)
    results: list[Tensor] = []
    from_true, from_false = {}, {}
    for i, (a, b) in enumerate(pairs):
        # What one branch only hands on is the result until the other replaces it, which that can do in place.
        if not false.has_computed(b):
            start, from_true[i] = b, a
        elif not true.has_computed(a):
            start, from_false[i] = a, b
        else:
            start, from_true[i], from_false[i] = zeros_like(a), a, b
        results.append(asarray(start))
    true.add(from_true, results)
    false.add(from_false, results)
    return [as_number(x) if is_number(a) else x for x, (a, _) in zip(results, pairs)]


def _in_common_types(true: _Branch, false: _Branch) -> list[tuple[Tensor, Tensor]]:
    pairs = [(promoted(a, b), promoted(b, a)) for a, b in zip(true.results, false.results)]
    if true.structure != false.structure or not all(a.shape == b.shape and same_type(a, b) for a, b in pairs):
        raise located(
            TypeError,
            "cond: the branches must return the same structure, shapes and dtypes, but if_true gives "
            f"{described(true.structure, true.results)} and if_false {described(false.structure, false.results)}",
        )
    return pairs


def _join_gradients(*branches: _Branch) -> None:
    """Leave each `.grad` as the branch that is taken leaves it."""
    for x in {x: None for branch in branches for x in branch.gradients}:
        pending, total = get_grad(x) if modes.trace else None, None
        for branch in branches:
            left = branch.gradients[x] if x in branch.gradients else only_if(branch.is_taken, pending)
            if left is not None:
                total = add_cotangents(total, left.copy() if type(left) is Pieces else left)
        set_grad(x, total)
