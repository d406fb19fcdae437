"""Runs a model beside its function, since formulas fitted to large sizes may fail on small ones, as with x[:100]."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from ..core import asarray
from .graphs import how_to_fix, refusal
from .tracing import Subject, Traces, tensors_in
from .writer import Point

_BATCHES, _LENGTHS, _MOST_ROWS = (1, 2, 3, 7), (1, 2, 3, 4, 7, 24), 1031


def compare(model: Any, subject: Subject, traces: Traces) -> None:
    """Refuse a model that differs from the function, and clear each declared size that does not always hold."""
    sizes = subject.sizes
    usual = {name: 2 if name == "batch" else min(size, _LENGTHS[-1]) for name, size in sizes.items()}
    points = [{name: min(size, _MOST_ROWS) for name, size in sizes.items()}]
    points += [{**usual, name: size} for name in sizes for size in (_BATCHES if name == "batch" else _LENGTHS)]
    points += [
        {**usual, name: size // 2} for name, size in sizes.items() if name != "batch" and size > 2 * _LENGTHS[-1]
    ]
    points += [{**usual, **doubt} for doubt in traces.doubts]
    evaluator = _evaluator(model)
    for i, point in enumerate(points):
        if point not in points[:i] and all(point[name] <= limit for name, limit in traces.limits.items()):
            _compare_at(point, model, evaluator, subject)


def _compare_at(point: Point, model: Any, evaluator: Any, subject: Subject) -> None:
    inputs = [np.resize(x.numpy(), shape) for x, shape in zip(subject.examples, subject.shapes(point))]
    inputs = [x + np.random.default_rng(0).random(x.shape, x.dtype) if x.dtype.kind == "f" else x for x in inputs]
    expected = _results(subject, inputs)
    if expected is None:  # the example's lengths or indices may be too large for these sizes
        inputs = [np.minimum(x, 1) if x.dtype.kind in "iu" else x for x in inputs]
        expected = _results(subject, inputs)
    if expected is None:
        return
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            found = evaluator.run(None, {f"input{i}": np.asarray(x) for i, x in enumerate(inputs)})
        except (IndexError, RuntimeError, TypeError, ValueError):
            found = []
    same = [np.shape(a) == b.shape and np.allclose(a, b, 1e-2, 1e-3, equal_nan=True) for a, b in zip(found, expected)]
    if len(same) != len(expected) or not all(same):
        sizes = " and ".join(f"a {name} of {size}" for name, size in point.items())
        raise refusal(f"the function works differently on {sizes}; {how_to_fix(list(point))}")
    for output, array in zip(model.graph.output, expected):
        for axis, length in zip(output.type.tensor_type.shape.dim, array.shape):
            if length != point.get(axis.dim_param, axis.dim_value):
                axis.Clear()  # as for x[:4], which has four rows in large batches only


def _results(subject: Subject, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
    """None if the function itself takes no such inputs."""
    try:
        return [x.numpy() for x in tensors_in(subject.function(*map(asarray, inputs)))]
    except (AssertionError, IndexError, ValueError):
        return None


def _evaluator(model: Any) -> Any:
    from onnx import helper
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class Loop(OpRun):
        """The evaluator's own joins the rows along an axis that they have already, and fails on no steps."""

        op_domain = ""

        def need_context(self) -> bool:
            return True

        def _run(self, steps: Any, going: Any, *carries: Any, context: Any, body: Any, **unused: Any) -> Any:
            stacks: list[list[Any]] = [[] for _ in body.output_names[1 + len(carries) :]]
            for step in range(int(steps)):
                if not going:
                    break
                going, *results = body.run(
                    None, context | dict(zip(body.input_names, [np.array(step), going, *carries]))
                )
                carries = tuple(results[: len(carries)])
                for stack, row in zip(stacks, results[len(carries) :]):
                    stack.append(row)
            types = [helper.tensor_dtype_to_np_dtype(x.tensor_type.elem_type) for x in body.output_types]
            return (*carries, *map(np.array, stacks, types[1 + len(carries) :]))

    return ReferenceEvaluator(model, new_ops=[Loop])
