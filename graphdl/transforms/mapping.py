"""`gd.vmap`: one example is traced, and its graph is batched. Its gradient is the `vmap` of that example's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import dtypes, tree
from ..base.errors import TraceError, located
from ..base.wrapper import Wrapper
from ..core import Tensor, Trace, Variable, apply, asarray, is_symbolic, modes, record, value_of
from ..guards.watch import run_once_for_all
from ..ir.batching import Batch
from ..node import INPUT, OPS, Op, Type, Value, leaf
from ..ops.shapes import moveaxis, normalize_axes
from .closure import evaluate, keep_checks, trace_closure
from .subgraph import Subgraph, certainty, unpacked

_ARRAYS = (Tensor, np.ndarray)


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Turn a function of one example into a function of a batch, which runs batched kernels and no loop.

    Parameters
    ----------
    function : function
        It is traced, so its Python cannot branch on data. It may read Variables and draw, but not assign.
    in_axes : int, None, or a tuple with an entry an argument
        The axis of each argument that runs over the examples, or None for an argument that they all share. For an
        argument that is a tuple, list or dict, the entry may be nested in the same way. Arrays that are passed by
        keyword are mapped along their first axis, and scalars that are passed by keyword are shared.
    out_axes : int, None, or those nested as the result is
        Where each result gets the axis of the examples. None suits a result that is the same for all of them.

    Examples
    --------
    >>> gd.vmap(gd.dot, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0])).tolist()
    [3.0, 4.0]
    """
    return _Vmapped(function, in_axes, out_axes)


class _Vmapped(Wrapper):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, (in_axes, out_axes) = self.function, self._settings
        leaves, structure = tree.flatten((args, kwargs))
        axes = _axis_of_each_leaf(tuple(in_axes) if type(in_axes) is list else in_axes, args, "in_axes")
        axes += [0 if isinstance(x, _ARRAYS) and x.ndim else None for x in leaves[len(axes) :]]
        batches = _batches(leaves, axes)
        others = [asarray(x) if type(x) is np.ndarray and axis is None else x for x, axis in zip(leaves, axes)]
        places = [i for i, axis in enumerate(axes) if axis is not None]

        def one_example(items: list[Tensor]) -> Any:
            positional, named = tree.replaced(structure, others, places, items)
            return run_once_for_all(function, lambda: function(*positional, **named), "the function of gd.vmap")

        return map_examples(one_example, batches, out_axes)


def _axis_of_each_leaf(axes: Any, values: Any, name: str) -> list[int | None]:
    if axes is None or (isinstance(axes, int | np.integer) and not isinstance(axes, bool)):
        return [axes if axes is None else int(axes)] * len(tree.flatten(values)[0])
    if isinstance(axes, dict) and isinstance(values, dict) and axes.keys() == values.keys():
        pairs = [(axes[key], x) for key, x in values.items()]
    elif isinstance(axes, tuple | list) and isinstance(values, tuple | list) and len(axes) == len(values):
        pairs = list(zip(axes, values))
    else:
        shapes = tree.map_leaves(lambda x: list(x.shape) if isinstance(x, _ARRAYS) else type(x).__name__, values)
        raise located(
            ValueError,
            f"vmap: {name} has {axes!r} for {shapes}; give an integer, None, or those nested in the same way",
        )
    return [axis for part, x in pairs for axis in _axis_of_each_leaf(part, x, name)]


def _batches(leaves: list[Any], axes: list[int | None]) -> list[Tensor]:
    """The mapped leaves, with their examples first."""
    mapped = [(x, axis) for x, axis in zip(leaves, axes) if axis is not None]
    if not mapped:
        raise located(ValueError, "vmap: at least one argument must be mapped, to give the number of examples")
    for x, axis in mapped:
        if not isinstance(x, _ARRAYS) or not -x.ndim <= axis < x.ndim:
            what = f"shape {x.shape}" if isinstance(x, _ARRAYS) else f"a {type(x).__name__}"
            cure = "pass arrays, alone or in tuples, lists and dicts, or None in in_axes"
            raise located(ValueError, f"vmap: {what} has no axis {axis} to map; {cure}")
        first, first_axis = mapped[0]
        if x.shape[axis] != first.shape[first_axis]:
            raise located(
                ValueError,
                f"vmap: the mapped axes must have one size, but axis {first_axis} of shape {first.shape} has "
                f"{first.shape[first_axis]} and axis {axis} of shape {x.shape} has {x.shape[axis]}; "
                "put None in in_axes for an argument that all examples share",
            )
    return [moveaxis(x, axis, 0) for x, axis in mapped]


def map_examples(function: Callable[[list[Tensor]], Any], batches: list[Tensor], out_axes: Any = 0) -> Any:
    """`function` of each example of `batches`, which share their first axis."""
    size = len(batches[0])
    closure = trace_closure(function, batches, [Type(x.shape[1:], x.dtype) for x in batches], "vmap")
    body, trace = closure.body, closure.trace
    if any(w not in trace.streams or w not in trace.initial for w in closure.written):
        raise located(
            TraceError,
            "vmap: the function assigns a Variable, which all examples would do at once; "
            "return the values and assign outside, or loop with gd.scan; for batch normalisation call .eval() first",
        )
    draws = [w in trace.assigned for w in closure.read]
    operands = batches + [_streams(w, size) if is_stream else w._read() for w, is_stream in zip(closure.read, draws)]
    count = len(body.results) - len(closure.written)
    call = Mapped(body, trace, (True,) * len(batches) + tuple(draws), (False,) * len(body.results), size)
    results, batch = run_mapped(call, operands, trace.checks, closure.is_symbolic)
    for w in closure.written:
        w.assign(w + 1)

    results = results[:count]
    axes = _axis_of_each_leaf(out_axes, tree.unflatten(closure.structure, results), "out_axes")
    placed = [_placed(x, axis, batch.is_mapped(value)) for x, axis, value in zip(results, axes, body.values)]
    return tree.unflatten(closure.structure, placed)


def _streams(counter: Variable, size: int) -> Tensor:
    """For each example the counter of a random stream of its own, drawn from the stream that they share."""
    return asarray(apply(OPS["uniform"], counter, shape=(size,), dtype=dtypes.float64) * 2.0**53, dtypes.uint64)


def _placed(x: Tensor, axis: int | None, differs: bool) -> Tensor:
    if axis is not None:
        return moveaxis(x, 0, normalize_axes(axis, x.ndim, "vmap: out_axes"))
    if differs:
        raise located(ValueError, "vmap: out_axes is None for a result that differs between examples; give its axis")
    if not len(x):
        raise located(ValueError, "vmap: with no examples there is no result to share; give an axis in out_axes")
    return x[0]


class Mapped(NamedTuple):
    """A subgraph, applied to every example."""

    body: Subgraph
    trace: Trace
    mapped: tuple[bool, ...]  # for each parameter, whether its operand has a leading axis of examples
    summed: tuple[bool, ...]  # for each result, whether it is added up over the examples instead of stacked
    size: int
    known: Batch | None = None  # the forward pass, if it is in a graph, where the backward pass can use its values


def run_mapped(
    call: Mapped, operands: list[Tensor], checks: Sequence[Value], in_a_graph: bool
) -> tuple[list[Tensor], Batch]:
    body = call.body
    inputs = [value_of(x) if in_a_graph else leaf(INPUT, x.shape, x.dtype) for x in operands]
    batch = call.known.copy() if call.known else Batch(call.size, body.floor)
    for example, value, is_mapped in zip(body.parameters, inputs, call.mapped):
        batch.bind(example._value, value, is_mapped)
    batch.extend([*body.values, *checks])
    totals = iter(batch.totals([x for x, is_summed in zip(body.values, call.summed) if is_summed]))
    results = [next(totals) if is_summed else batch.each(x) for x, is_summed in zip(body.values, call.summed)]
    if in_a_graph:
        keep_checks(batch.checks(checks))
        call = call._replace(known=batch)
    else:
        results = evaluate(inputs, operands, results, batch.checks(checks), call.trace)
    return record(_VMAP, [*operands, *body.captured], {"call": call}, results, body.carries_gradient), batch


def _vmap_rule(gs: list[Any], outs: list[Tensor], inputs: list[Tensor], wanted: Sequence[Any], call: Mapped) -> list:
    pullback, certainties = call.body.backward([certainty(g) for g in gs], wanted)
    reached = [i for i, kind in enumerate(certainties) if kind]
    flags = (False,) * (len(pullback.results) - len(reached))
    seeds = [(g, not is_summed) for g, is_summed in zip(gs, call.summed) if g is not None]
    operands = inputs[: len(call.mapped)] + [g for g, _ in seeds]
    backward = call._replace(
        body=pullback,
        mapped=call.mapped + tuple(is_mapped for _, is_mapped in seeds),
        summed=tuple(i >= len(call.mapped) or not call.mapped[i] for i in reached) + flags,
    )
    results, _ = run_mapped(backward, operands, (), bool(modes.trace or call.known) or any(map(is_symbolic, operands)))
    # A cotangent exists if it does for any example.
    found = unpacked(results[: len(reached)] + [flag.any() for flag in results[len(reached) :]], certainties)
    return [found.get(i) for i in range(len(inputs))]


_VMAP = Op("vmap", joint_rule=_vmap_rule)
