"""`gd.rematerialize`: a function whose backward pass computes its inner values again, so that none is kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import tree
from ..base.wrapper import Wrapper
from ..core import Tensor, Trace, asarray, is_number, is_symbolic, modes, record, value_of
from ..node import Op, Type, Value, ancestors, make, substitute
from ..ops.windows import whole
from .closure import evaluate, keep_checks, trace_closure
from .subgraph import Subgraph, certainty, packed, unpacked


def rematerialize(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that its gradient needs less memory, and more time.

    Only its arguments are kept for the backward pass, which computes the rest again. Results and gradients stay the
    same: draws come out alike both times, and Variables are assigned once. The function is traced at every call, so its
    Python cannot branch on data.

    Examples
    --------
    >>> gd.grad(gd.rematerialize(lambda x: gd.tanh(2 * x)))(0.0).item()
    2.0
    """
    return _Rematerialized(function)


class _Rematerialized(Wrapper):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not modes.recording:
            return self.function(*args, **kwargs)
        leaves, structure = tree.flatten((args, kwargs))
        places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor | np.ndarray) and not is_number(x)]
        arguments = [asarray(leaves[i]) for i in places]

        returned: list[Any] = []  # the leaves of the result, of which plain values stay as they are, and its structure

        def on_stand_ins(stand_ins: list[Tensor]) -> Any:
            positional, named = tree.replaced(structure, leaves, places, stand_ins)
            returned[:] = tree.flatten(self.function(*positional, **named))
            return [x for x in returned[0] if isinstance(x, Tensor)]

        closure = trace_closure(on_stand_ins, arguments, [Type(x.shape, x.dtype) for x in arguments], "rematerialize")
        operands = arguments + [w._read() for w in closure.read]
        results = _run(closure.body, closure.trace, operands, closure.trace.checks, closure.is_symbolic)
        count = len(results) - len(closure.written)
        for w, value in zip(closure.written, results[count:]):
            w.assign(value)
        tensors = iter(results)
        return tree.unflatten(returned[1], [next(tensors) if isinstance(x, Tensor) else x for x in returned[0]])


def _run(
    body: Subgraph, trace: Trace, operands: list[Tensor], checks: Sequence[Value], in_a_graph: bool, again: bool = False
) -> list[Tensor]:
    parameters, roots = [x._value for x in body.parameters], [*body.values, *checks]
    if in_a_graph:
        bound = dict(zip(parameters, map(value_of, operands)))
        if again:
            used = [x for node in ancestors(roots, body.floor) for x in node.inputs]
            outside = {x: x for x in used if x.node.serial < body.floor}
            bound = {x: _disguised(value) for x, value in (outside | bound).items()}
        results = substitute(roots, bound, body.floor)
        keep_checks(results[len(body.values) :])
    else:
        results = evaluate(parameters, operands, body.values, checks, trace)
    attrs = {"body": body, "trace": trace}
    return record(_RECOMPUTED, [*operands, *body.captured], attrs, results[: len(body.values)], body.carries_gradient)


def _disguised(x: Value) -> Value:
    """A view of all of `x`. It is free, yet what is computed from it is not merged with what came from `x`."""
    return make("slice", x, window=whole(x.shape))


def _rule(
    gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: Sequence[Any], body: Subgraph, trace: Trace
) -> list:
    pullback, certainties = body.backward([certainty(g) for g in gs], wanted)
    operands = inputs[: len(body.parameters)] + packed(gs)
    in_a_graph = bool(modes.trace) or any(map(is_symbolic, operands + outs))
    found = unpacked(_run(pullback, trace, operands, (), in_a_graph, again=True), certainties)
    return [found.get(i) for i in range(len(inputs))]


_RECOMPUTED = Op("rematerialize", joint_rule=_rule, takes_flags=True)
