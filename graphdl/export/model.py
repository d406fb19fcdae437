"""`gd.export_onnx`: a function or module as an ONNX file.

Shapes are static, so to leave the batch size free we trace at three sizes and find each number that grows with it.
The traces are given shapes, and no data.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import tree
from ..base.errors import located
from ..base.files import write_atomically
from ..core import Operand, Tensor, Trace, asarray, no_grad, parameter, value_of
from ..devices.discovery import optimized
from ..guards.watch import Watch
from ..ir.graph import Graph
from ..nn.module import Module, Parts, parts_of, walk
from ..node import CONSTANT, INPUT, VARIABLE, Node, Type, Value
from .operators import CONVERTERS, Writer, convert

_BATCH_SIZES = (1031, 1033)  # primes, to coincide with no layer's size; too large for constants to be folded
# A third size, far off, shows up limits such as x[:5000]. Code that builds arrays by the batch size gets a near one.
_FAR_SIZE, _NEAR_SIZE, _GROWING_BYTES = 100_003, 2063, 2**16
_SMALL_SIZES = (1, 2, 3, 7)
_OPSET, _IR_VERSION = 18, 9


class ExportError(ValueError):
    """A function does something that an ONNX file cannot hold."""


def export_onnx(
    function: Callable[..., Any],
    example: Operand | tuple[Operand, ...],
    path: str | os.PathLike[str],
    *,
    free_batch: bool = True,
) -> None:
    """Write `function`, with the current values of its Variables, for inputs like `example` (an array, or a tuple).

    With `free_batch`, the leading axis of every input may have any size. A Module, compiled or not, or a method of
    one, is exported in evaluation mode. The inputs are called input0, input1, ... and the outputs output0, ...
    """
    import onnx

    examples = [asarray(x) for x in (example if isinstance(example, tuple) else (example,))]
    if free_batch and not all(x.ndim for x in examples):
        raise located(ExportError, "export_onnx: a scalar input has no batch axis; pass free_batch=False")
    modules = [(x, x.training) for _, x in walk(function, _parts) if isinstance(x, Module)]
    try:
        for module, _ in modules:
            module.training = False
        with no_grad():
            graphs = _traces(function, examples) if free_batch else [_trace(function, examples, None)]
            model = _model(graphs)
            onnx.checker.check_model(model, full_check=True)
            for size in sorted({*_SMALL_SIZES, min(len(examples[0]), _BATCH_SIZES[0])}) if free_batch else ():
                _compare(model, function, examples, size)
    finally:
        for module, training in modules:
            module.training = training
    write_atomically(path, model.SerializeToString())


def _parts(x: Any) -> Parts:
    """`parts_of`, also through partial functions and decorators."""
    if isinstance(x, functools.partial):
        return enumerate([x.func, x.args, x.keywords])
    return [("wrapped", x.__wrapped__)] if callable(x) and hasattr(x, "__wrapped__") else parts_of(x)


def _tensors_in(result: Any) -> list[Tensor]:
    return [asarray(x) for x in tree.flatten(result)[0] if isinstance(x, Tensor | np.ndarray | np.generic)]


def _trace(function: Callable[..., Any], examples: list[Tensor], size: int | None) -> Graph:
    trace = Trace(compiling=True)
    inputs = [parameter(Type((size, *x.shape[1:]) if size else x.shape, x.dtype)) for x in examples]
    with trace.active():
        watch = Watch(function)
        outputs = [value_of(x) for x in _tensors_in(watch.run(lambda: function(*inputs)))]
    if watch.misled:
        raise watch.misled
    if not outputs:
        raise located(ExportError, "export_onnx: the function must return tensors, also in tuples, lists and dicts")
    return optimized(Graph([value_of(x) for x in inputs], outputs, trace.assigned, trace.checks))


def _traces(function: Callable[..., Any], examples: list[Tensor]) -> list[Graph]:
    graphs = [_trace(function, examples, size) for size in _BATCH_SIZES]
    _check_exportable(graphs)
    pairs = zip(graphs[0].nodes, graphs[1].nodes)
    growing = sum(a.attrs["value"].nbytes for a, b in pairs if a.op is CONSTANT and a.types != b.types)
    return [*graphs, _trace(function, examples, _FAR_SIZE if growing <= _GROWING_BYTES else _NEAR_SIZE)]


def _compare(model: Any, function: Callable[..., Any], examples: list[Tensor], size: int) -> None:
    """Formulas fitted to large batches may fail on small ones, as with x[:100] or max(len(x) - 1, 1)."""
    from onnx.reference import ReferenceEvaluator

    inputs = [np.resize(x.numpy(), (size, *x.shape[1:])) for x in examples]
    inputs = [x + np.random.default_rng(0).random(x.shape, x.dtype) if x.dtype.kind == "f" else x for x in inputs]
    try:
        expected = [x.numpy() for x in _tensors_in(function(*map(asarray, inputs)))]
    except (IndexError, ValueError):
        return  # the function itself takes no such batch
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            found: Any = ReferenceEvaluator(model).run(None, {f"input{i}": x for i, x in enumerate(inputs)})
        except (IndexError, RuntimeError, TypeError, ValueError):
            found = []
    same = [np.shape(a) == b.shape and np.allclose(a, b, 1e-2, 1e-3, equal_nan=True) for a, b in zip(found, expected)]
    if len(same) != len(expected) or not all(same):
        message = f"export_onnx: the function works differently on a batch of {size}; pass free_batch=False"
        raise located(ExportError, message)
    for output, array in zip(model.graph.output, expected):
        for axis, length in zip(output.type.tensor_type.shape.dim, array.shape):
            if length != (size if axis.dim_param else axis.dim_value):
                axis.Clear()  # as for x[:4], which has four rows in large batches only


def _check_exportable(graphs: Sequence[Graph]) -> None:
    first = graphs[0]
    for node in first.nodes:
        if node.inputs and node.op.name not in CONVERTERS:
            raise located(ExportError, f"export_onnx: the op `{node.op}` cannot be exported", node.source)
    if first.updates:
        raise located(ExportError, "export_onnx: the function assigns to a Variable; export one that only predicts")
    if len({tuple(node.op for node in graph.nodes) for graph in graphs}) > 1:
        raise located(ExportError, "export_onnx: the ops depend on the batch size; pass free_batch=False")


def _model(graphs: Sequence[Graph]) -> Any:
    from onnx import helper

    _check_exportable(graphs)
    first = graphs[0]
    batch_sizes = tuple(graph.inputs[0].shape[0] for graph in graphs) if len(graphs) > 1 else ()
    writer = Writer(batch_sizes)
    names = {value: f"input{i}" for i, value in enumerate(first.inputs)}
    for versions in zip(*(graph.nodes for graph in graphs)):
        node = versions[0]
        try:
            if node.op is not INPUT:
                names[Value(node)] = _convert(writer, versions, [names[value] for value in node.inputs])
        except ValueError as error:
            raise located(ExportError, f"export_onnx: `{node.op}` {error}", node.source) from None
    for i, value in enumerate(first.outputs):
        writer.op("Identity", names[value], output=f"output{i}")

    def declared(prefix: str, values: Sequence[Sequence[Value]]) -> list[Any]:
        infos = []
        for i, versions in enumerate(zip(*values)):
            axes = zip(*(value.shape for value in versions))
            shape = [sizes[0] if len(set(sizes)) == 1 else "batch" if sizes == batch_sizes else None for sizes in axes]
            infos.append(
                helper.make_tensor_value_info(f"{prefix}{i}", helper.np_dtype_to_tensor_dtype(versions[0].dtype), shape)
            )
        return infos

    inputs, outputs = declared("input", [g.inputs for g in graphs]), declared("output", [g.outputs for g in graphs])
    graph = helper.make_graph(writer.nodes, "graphdl", inputs, outputs, writer.initializers)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION, producer_name="graphdl"
    )


def _convert(writer: Writer, versions: Sequence[Node], operands: list[str]) -> str:
    node = versions[0]
    if node.op is VARIABLE:
        return writer.constant(node.attrs["variable"].numpy())
    if node.op is CONSTANT:
        return writer.growing([version.attrs["value"] for version in versions])
    return convert(writer, versions, operands)
