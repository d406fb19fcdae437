"""Traces of a function at the sizes from which the formulas for its free axes are found. They have no data."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..base import tree
from ..base.errors import TraceError, warn
from ..core import Tensor, Trace, asarray, modes, parameter, symbolic, using, value_of
from ..core.context import Export
from ..devices.discovery import optimized
from ..guards.watch import Watch
from ..ir.graph import Graph
from ..node import CONSTANT, Node, Op, Shape, Type, Value
from .graphs import check_exportable, how_to_fix, refusal
from .rewrites import for_runtimes
from .thin import run_thinly
from .writer import Point

# Primes, to coincide with no layer's size. A length is short, since a table of positions may bound it.
_BATCH, _LENGTHS = 1031, (61, 13, 5)
# A size far off shows up limits such as x[:5000]. Code that builds arrays by the size gets a nearer one.
_FAR, _NEAR, _GROWING_BYTES = 100_003, 2063, 2**23
# The attributes that may differ between versions of a node.
_SIZED = {"shape", "window", "windows", "overlap", "size", "capacity", "k", "value", "variable", "message", "what"}
_UNFOLDED = Op("unfolded")
"""A constant that neither the trace nor the rewrites compute with."""


@dataclass(frozen=True)
class Subject:
    """What is exported. `axes` has, for each input, the names of its free axes."""

    function: Callable[..., Any]
    examples: Sequence[Tensor]
    axes: Sequence[Mapping[int, str]]
    follows_ranges: bool = False  # whether what is computed from a `gd.arange` stays ops, or becomes a constant

    @property
    def places(self) -> dict[str, tuple[int, int]]:
        """For each free size, the first input and axis that have it."""
        places: dict[str, tuple[int, int]] = {}
        for i, axes in enumerate(self.axes):
            for axis, name in axes.items():
                places.setdefault(name, (i, axis))
        return places

    @property
    def sizes(self) -> dict[str, int]:
        return {name: self.examples[i].shape[axis] for name, (i, axis) in self.places.items()}

    def shapes(self, point: Point) -> list[Shape]:
        return [
            tuple(point[axes[axis]] if axis in axes else size for axis, size in enumerate(x.shape))
            for x, axes in zip(self.examples, self.axes)
        ]

    def trace(self, point: Point) -> Graph:
        trace = Trace(compiling=True)
        inputs = [parameter(Type(shape, x.dtype)) for x, shape in zip(self.examples, self.shapes(point))]
        export = Export(bool(self.places.keys() - {"batch"}), _unfolded if self.follows_ranges else asarray)
        with trace.active(), using(export=export, run_kernel=functools.partial(run_thinly, modes.run_kernel)):
            watch = Watch(self.function)
            outputs = [value_of(x) for x in tensors_in(watch.run(lambda: self.function(*inputs)))]
        if watch.misled:
            raise watch.misled
        if not outputs:
            raise refusal("the function must return tensors, also in tuples, lists and dicts")
        return for_runtimes(optimized(Graph([value_of(x) for x in inputs], outputs, trace.assigned, trace.checks)))

    def try_trace(self, point: Point) -> Graph | Exception:
        """The graph, or the error of a function that takes no such sizes."""
        try:
            return self.trace(point)
        except (AssertionError, IndexError, TraceError, ValueError) as error:
            return error


def _unfolded(x: Tensor) -> Tensor:
    value = value_of(x)
    return symbolic(Value(Node(_UNFOLDED, [value], {}, [value.type])))


class Traces(NamedTuple):
    points: list[Point]
    graphs: list[Graph]
    limits: dict[str, int]  # for a length, the greatest at which the function is still the same
    doubts: list[Point]  # where that is so only if a comparison on data finds it


def tensors_in(result: Any) -> list[Tensor]:
    return [asarray(x) for x in tree.flatten(result)[0] if isinstance(x, Tensor | np.ndarray | np.generic)]


def traces_of(subject: Subject) -> Traces:
    """Versions with the same ops: at the corners of a unit cube, and then far out along each axis."""
    points, graphs = _corners(subject)
    limits: dict[str, int] = {}
    doubts: list[Point] = []
    for name in subject.places:
        longer = graphs[points.index({**points[0], name: points[0][name] + 1})]
        far = _far_size(points[0][name], graphs[0], longer)
        found = subject.try_trace({**points[0], name: far})
        if not _is_like(found, graphs[0]):
            if name == "batch":
                raise _no_free_size([name], graphs[0], found)
            far = _last_alike(subject, name, points[0], graphs[0], far)
            limits[name] = _limit(subject, name, points[0], graphs[0], far)
            doubts += [{name: limits[name]}] if limits[name] > far else []
            found = subject.trace({**points[0], name: far})
        assert isinstance(found, Graph)
        points.append({**points[0], name: far})
        graphs.append(found)
    return Traces(points, graphs, limits, doubts)


def _corners(subject: Subject) -> tuple[list[Point], list[Graph]]:
    sizes = subject.sizes
    lengths = [name for name in sizes if name != "batch"]
    # Each length gets a size of its own. The example's come last, for a function that needs longer inputs.
    tries = [{name: size + 6 * i for i, name in enumerate(lengths)} for size in _LENGTHS]
    tries = [*tries, {name: sizes[name] for name in lengths}] if lengths else [{}]
    errors = []
    for low in ({"batch": _BATCH, **sizes} for sizes in tries):
        steps = itertools.product((0, 1), repeat=len(sizes))
        points: list[Point] = [{name: low[name] + step for name, step in zip(sizes, corner)} for corner in steps]
        found = [subject.try_trace(point) for point in points]
        graphs = [graph for graph in found if isinstance(graph, Graph)]
        for graph in graphs[:1]:
            check_exportable(graph)
        odd = next((i for i, graph in enumerate(found) if not graphs or not _is_like(graph, graphs[0])), None)
        if odd is None:
            return points, graphs
        names = [name for name in sizes if points[odd][name] != low[name]]
        errors.append(_no_free_size(names or list(sizes), graphs[0] if graphs else None, found[odd]))
    subject.trace(sizes)  # an error that has nothing to do with free sizes is raised as it is
    raise errors[0]


def _far_size(size: int, graph: Graph, longer: Graph) -> int:
    """How far out a trace can go before the arrays that the function builds become large."""
    total = 0.0
    for a, b in zip(_all_nodes(graph), _all_nodes(longer)):
        growing = sum(m != n for m, n in zip(a.types[0].shape, b.types[0].shape))
        if a.op is CONSTANT and growing:
            total += a.attrs["value"].nbytes * (_FAR / size) ** growing
    return _FAR if total <= _GROWING_BYTES else max(_NEAR, 2 * size + 1)


def _last_alike(subject: Subject, name: str, low: Point, graph: Graph, far: int) -> int:
    """The greatest size up to which the ops stay the same."""

    def differs(size: int) -> bool:
        return not _is_like(subject.try_trace({**low, name: size}), graph)

    good = low[name] + 1
    while 2 * good < far and not differs(2 * good):
        good *= 2
    return good + bisect.bisect(range(good + 1, min(2 * good, far)), False, key=differs)


def _limit(subject: Subject, name: str, low: Point, graph: Graph, last_alike: int) -> int:
    """The greatest size that the file will take. The user hears of it if the function takes more."""
    limit, beyond = last_alike, subject.try_trace({**low, name: last_alike + 1})
    if isinstance(beyond, Graph) and isinstance(error := subject.try_trace({**low, name: limit + 2}), Exception):
        limit, beyond = limit + 1, error  # at a table's full length, table[:length] is no op at all
    if limit < subject.sizes[name]:
        raise _no_free_size([name], graph, beyond)
    if isinstance(beyond, Graph):
        warn(
            f"export_onnx: the function runs other ops where {name!r} is above {limit}, so the file refuses such "
            f"inputs. They begin at {_first_difference(graph, beyond).source}"
        )
    return limit


def _all_nodes(graph: Graph) -> list[Node]:
    return [
        x for node in graph.nodes for x in [node, *(_all_nodes(node.attrs["body"]) if "body" in node.attrs else ())]
    ]


def _outline(graph: Graph) -> list[Hashable]:
    """For each node, and then for the outputs, all that must not depend on the sizes."""
    numbers = {node: i for i, node in enumerate(graph.nodes)}
    outline: list[Hashable] = []
    for node in graph.nodes:
        attrs = {key: _outline(x) if key == "body" else x for key, x in node.attrs.items() if key not in _SIZED}
        operands = tuple((numbers[x.node], x.position) for x in node.inputs)
        outline.append((node.op, operands, tuple((len(x.shape), x.dtype) for x in node.types), repr(attrs)))
    return [*outline, tuple((numbers[x.node], x.position) for x in graph.outputs)]


def _is_like(found: Graph | Exception, graph: Graph) -> bool:
    return isinstance(found, Graph) and _outline(found) == _outline(graph)


def _first_difference(graph: Graph, other: Graph) -> Node:
    longer = max(other, graph, key=len)
    return next((x for x, a, b in zip(longer.nodes, _outline(graph), _outline(other)) if a != b), longer.nodes[-1])


def _no_free_size(names: Sequence[str], graph: Graph | None, other: Graph | Exception) -> Exception:
    axes, fix = " and ".join(map(repr, names)), how_to_fix(names)
    if graph is None or isinstance(other, Exception):
        return refusal(f"the function fails at other sizes of {axes}; {fix}. It raised: {other}")
    message = f"the ops depend on the size of {axes}, as with a Python loop, a stride or pooling along it; {fix}"
    return refusal(message, _first_difference(graph, other).source)
