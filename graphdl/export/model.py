"""`gd.export_onnx`: a function or module as an ONNX file."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..base.errors import TraceError
from ..base.files import write_atomically
from ..core import Operand, Tensor, asarray, no_grad
from ..nn.module import Module, Parts, parts_of, walk
from ..node import Value
from .comparison import compare
from .graphs import ExportError, declared, refusal, write
from .tracing import Subject, Traces, traces_of
from .writer import Writer

_OPSET, _IR_VERSION = 18, 9

FreeAxes = Mapping[int, str] | Sequence[Mapping[int, str]]


def export_onnx(
    function: Callable[..., Any],
    example: Operand | tuple[Operand, ...],
    path: str | os.PathLike[str],
    *,
    free_batch: bool = True,
    free_axes: FreeAxes | None = None,
) -> None:
    """Write a function or module as an ONNX file, with the current values of its Variables.

    The file's inputs are called input0, input1 and so on, and its outputs output0, output1 and so on.

    Parameters
    ----------
    function : function or Module
        A Module, compiled or not, or a method of one, is exported in evaluation mode.
    example : array, or a tuple of them
        Inputs of the right shapes and dtypes.
    path : str or path
        The file.
    free_batch : bool
        Whether the leading axis of every input may have any size. They share it, under the name "batch".
    free_axes : dict, or one for each input, optional
        Names for more axes that may have any size, as in {1: "length"}. A single dict applies to all the inputs that
        have those axes. Axes of one name share their size.

    Raises
    ------
    ExportError
        If the function does something that the file cannot hold. The message names the op and your line.
    """
    examples = [asarray(x) for x in (example if isinstance(example, tuple) else (example,))]
    subject = Subject(function, examples, _named_axes(examples, free_batch, {} if free_axes is None else free_axes))
    modules = [(x, x.training) for _, x in walk(function, _parts) if isinstance(x, Module)]
    try:
        for module, _ in modules:
            module.training = False
        with no_grad():
            model = _checked_model(subject)
    finally:
        for module, training in modules:
            module.training = training
    write_atomically(path, model.SerializeToString())


def _checked_model(subject: Subject) -> Any:
    import onnx

    traces = traces_of(subject)
    try:
        model = _model(subject, traces)
    except ExportError as refused:
        # A table that follows no formula may follow from a range. That is tried second, as Python cannot read it then.
        try:
            traces = traces_of(dataclasses.replace(subject, follows_ranges=True))
            model = _model(subject, traces)
        except (ExportError, TraceError):
            raise refused from None
    onnx.checker.check_model(model, full_check=True)
    if subject.places:
        compare(model, subject, traces)
    return model


def _parts(x: Any) -> Parts:
    """`parts_of`, also through partial functions and decorators."""
    if isinstance(x, functools.partial):
        return enumerate([x.func, x.args, x.keywords])
    return [("wrapped", x.__wrapped__)] if callable(x) and hasattr(x, "__wrapped__") else parts_of(x)


def _named_axes(examples: list[Tensor], free_batch: bool, free_axes: FreeAxes) -> list[dict[int, str]]:
    """For each input, the names of its free axes."""
    given = [free_axes] * len(examples) if isinstance(free_axes, Mapping) else free_axes
    if not isinstance(given, Sequence) or len(given) != len(examples) or not all(isinstance(x, Mapping) for x in given):
        raise refusal(f"free_axes must be a dict such as {{1: 'length'}}, or one for each input, not {free_axes!r}")
    if free_batch and not all(x.ndim for x in examples):
        raise refusal("a scalar input has no batch axis; pass free_batch=False, and name the others' in free_axes")
    named: list[dict[int, str]] = [{0: "batch"} if free_batch else {} for _ in examples]
    sizes: dict[str, int] = {}
    for x, wanted, axes in zip(examples, given, named):
        rank = max(y.ndim for y in examples) if isinstance(free_axes, Mapping) else x.ndim
        for axis, name in wanted.items():
            if not isinstance(axis, int) or not 0 <= axis < rank or not isinstance(name, str) or not name:
                raise refusal(f"free_axes must give names to axes from 0 to {rank - 1}, not {name!r} to {axis!r}")
            if axis < x.ndim:
                axes[axis] = name
                if sizes.setdefault(name, x.shape[axis]) != x.shape[axis]:
                    raise refusal(f"the examples give {name!r} the sizes {sizes[name]} and {x.shape[axis]}")
        if free_batch and axes[0] == "batch" and "batch" in wanted.values() and 0 not in wanted:
            axes.pop(0)  # the batch is elsewhere, as in the state of a recurrent layer
    return named


def _model(subject: Subject, traces: Traces) -> Any:
    from onnx import helper

    points, graphs = traces.points, traces.graphs
    w = Writer(subject.places, points)
    for name, limit in traces.limits.items():
        w.require(w.op("LessOrEqual", w.sizes[name], w.integers(limit)), f"{name} must be at most {limit}")
    for i, axes in enumerate(subject.axes):
        for axis, name in axes.items():
            if subject.places[name] != (i, axis):  # runtimes do not check this, and would broadcast a size of 1
                w.require(w.op("Equal", w.size_of(f"input{i}", axis), w.sizes[name]), f"the inputs must share {name}")
    for i, result in enumerate(write(w, graphs, [f"input{i}" for i in range(len(subject.examples))])):
        w.op("Identity", result, output=f"output{i}")
    names = {tuple(point[name] for point in points): name for name in subject.places}

    def typed(name: str, versions: Sequence[Value]) -> Any:
        axes = zip(*(value.shape for value in versions))
        return declared(name, versions[0].dtype, [n[0] if len(set(n)) == 1 else names.get(n) for n in axes])

    inputs = [typed(f"input{i}", x) for i, x in enumerate(zip(*(graph.inputs for graph in graphs)))]
    outputs = [typed(f"output{i}", x) for i, x in enumerate(zip(*(graph.outputs for graph in graphs)))]
    graph = helper.make_graph(w.nodes, "graphdl", inputs, outputs, w.initializers)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION, producer_name="graphdl"
    )
