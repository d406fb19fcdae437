"""Each primitive that can be exported, as ONNX operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..node import Node

Versions = Sequence[Node]
"""One node, as traced at each of the batch sizes."""

Converter = Callable[..., str]
"""(writer, versions, *operand names) -> the result's name."""


class Writer:
    """Collects the nodes and constants of an ONNX graph, whose first input gives the batch size."""

    def __init__(self, batch_sizes: Sequence[int]) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self._batch_sizes = batch_sizes

    def op(self, kind: str, *operands: str, output: str | None = None, **attributes: Any) -> str:
        from onnx import helper

        output = output or f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, operands, [output], **attributes))
        return output

    def constant(self, data: Any, dtype: Any = None) -> str:
        from onnx import numpy_helper

        self.initializers.append(numpy_helper.from_array(np.asarray(data, dtype), f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def cast(self, x: str, dtype: Any) -> str:
        from onnx import helper

        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def growing(self, versions: Sequence[Any], dtype: Any = None) -> str:
        """A constant from its values at each batch size: fixed, linear in that size, repeated rows, or a range."""
        arrays = [np.asarray(version, dtype) for version in versions]
        first, sizes = arrays[0], self._batch_sizes
        if all(x.shape == first.shape and x.tobytes() == first.tobytes() for x in arrays):
            return self.constant(first)
        batch = self.cast(self.op("Squeeze", self.op("Shape", "input0", start=0, end=1)), first.dtype)
        if all(x.shape == first.shape for x in arrays):
            slope = (arrays[1] - first) // (sizes[1] - sizes[0])
            if all(np.array_equal(x, first + slope * (size - sizes[0])) for x, size in zip(arrays, sizes)):
                scaled = self.op("Mul", batch, self.constant(slope))
                return self.op("Add", scaled, self.constant(first - slope * sizes[0]))
        elif (row := _repeated_row(arrays)) is not None:
            return self.op("Expand", self.constant(row), self.growing([x.shape for x in arrays], np.int64))
        elif all(np.array_equal(x.ravel(), np.arange(size) * first.ravel()[1]) for x, size in zip(arrays, sizes)):
            steps = self.op("Range", self.constant(0, first.dtype), batch, self.constant(1, first.dtype))
            shape = self.growing([x.shape for x in arrays], np.int64)
            return self.op("Reshape", self.op("Mul", steps, self.constant(first.ravel()[1])), shape)
        raise ValueError("depends on the batch size in a way that cannot be exported; pass free_batch=False")

    def shape(self, versions: Versions) -> str:
        return self.growing([node.types[0].shape for node in versions], np.int64)


def _repeated_row(arrays: list[np.ndarray]) -> np.ndarray | None:
    """What the arrays all repeat along the axes where their shapes differ, if there is such a thing."""
    row = arrays[0][tuple(slice(None if a == b else 1) for a, b in zip(arrays[0].shape, arrays[1].shape))]
    return row if all((x == row).all() for x in arrays) else None


def _plain(kind: str, for_bool: str | None = None) -> Converter:
    return lambda w, versions, *x: w.op(for_bool if for_bool and _is_bool(versions) else kind, *x)


def _ordering(kind: str, axis: bool = False) -> Converter:
    """ONNX orders no booleans."""

    def convert(w: Writer, versions: Versions, *operands: str) -> str:
        numbers = [w.cast(x, np.int32) if _is_bool(versions) else x for x in operands]
        return w.op(kind, *numbers, **({"axis": versions[0].attrs["axes"][0]} if axis else {}))

    return convert


def _is_bool(versions: Versions) -> bool:
    return versions[0].inputs[-1].dtype.kind == "b"


def _number(w: Writer, versions: Versions, value: float) -> str:
    return w.constant(value, versions[0].types[0].dtype)


def _in_float32(kind: str) -> Converter:
    def convert(w: Writer, versions: Versions, x: str) -> str:
        if versions[0].types[0].dtype != np.float32:
            raise ValueError("can be exported in float32 only")
        return w.op(kind, x)

    return convert


def _log1p(w: Writer, versions: Versions, x: str) -> str:
    one = _number(w, versions, 1)
    grown = w.op("Add", x, one)
    corrected = w.op("Mul", w.op("Log", grown), w.op("Div", x, w.op("Sub", grown, one)))
    return w.op(
        "Where", w.op("Equal", grown, one), x, w.op("Where", w.op("Equal", grown, x), w.op("Log", x), corrected)
    )


def _expm1(w: Writer, versions: Versions, x: str) -> str:
    # tanh(x / 2) * (exp(x) + 1) does not cancel near 0.
    half = w.op("Tanh", w.op("Mul", x, _number(w, versions, 0.5)))
    return w.op("Mul", half, w.op("Add", w.op("Exp", x), _number(w, versions, 1)))


def _sigmoid(w: Writer, versions: Versions, x: str) -> str:
    # ONNX Runtime's own Sigmoid is an approximation that loses small probabilities.
    return w.op("Reciprocal", w.op("Add", w.op("Exp", w.op("Neg", x)), _number(w, versions, 1)))


def _logaddexp(w: Writer, versions: Versions, a: str, b: str) -> str:
    gap = w.op("Where", w.op("Equal", a, b), _number(w, versions, 0), w.op("Abs", w.op("Sub", a, b)))
    return w.op("Add", w.op("Max", a, b), _log1p(w, versions, w.op("Exp", w.op("Neg", gap))))


def _chain(w: Writer, versions: Versions, g: str, derivative: str) -> str:
    return w.op("Where", w.op("Equal", g, _number(w, versions, 0)), g, w.op("Mul", g, derivative))


def _where(w: Writer, versions: Versions, condition: str, a: str, b: str) -> str:
    if _is_bool(versions):
        return w.op("Or", w.op("And", condition, a), w.op("And", w.op("Not", condition), b))
    return w.op("Where", condition, a, b)


def _reduction(kind: str) -> Converter:
    def convert(w: Writer, versions: Versions, x: str) -> str:
        axes, dtype = w.constant(versions[0].attrs["axes"], np.int64), versions[0].types[0].dtype
        # ONNX Runtime reduces no booleans and few unsigned types.
        return w.cast(w.op(kind, w.cast(x, np.int64), axes), dtype) if dtype.kind in "bu" else w.op(kind, x, axes)

    return convert


def _check_range(w: Writer, versions: Versions, x: str) -> str:
    """A gather from the valid indices, so that the runtime refuses a bad one too."""
    size, x = w.growing([node.attrs["size"] for node in versions], np.int64), w.cast(x, np.int64)
    zero = w.constant(0, np.int64)
    if not versions[0].attrs["wrap"]:
        x = w.op("Where", w.op("Less", x, zero), size, x)
    return w.op("Gather", w.op("Range", zero, size, w.constant(1, np.int64)), x)


def _check(w: Writer, versions: Versions, condition: str) -> str:
    """ONNX has no assertion, so this reads past the end of a table where the condition fails."""
    return w.op("Gather", w.constant([True]), w.cast(w.op("Not", condition), np.int64))


def _slice(w: Writer, versions: Versions, x: str) -> str:
    def part(pick: Callable[[range], int]) -> str:
        return w.growing(
            [[pick(r) if r else pick(range(0)) for r in node.attrs["window"]] for node in versions], np.int64
        )

    stops = part(lambda r: r.stop if r.stop >= 0 else -(2**62))
    return w.op("Slice", x, part(lambda r: r.start), stops, "", part(lambda r: r.step))


def _assemble(w: Writer, versions: Versions, *parts: str) -> str:
    windows, shape = versions[0].attrs["windows"], versions[0].types[0].shape
    if any(r.step != 1 for window in windows for r in window):
        raise ValueError("(a write to, or the gradient of, a stepped slice) cannot be exported")
    for axis in range(len(shape)):
        others_whole = all(len(r) == shape[i] for window in windows for i, r in enumerate(window) if i != axis)
        if others_whole and [i for window in windows for i in window[axis]] == list(range(shape[axis])):
            return w.op("Concat", *parts, axis=axis)
    total = None
    for i, part in enumerate(parts):
        margins = [
            [r.start for r in node.attrs["windows"][i]]
            + [size - r.stop for r, size in zip(node.attrs["windows"][i], node.types[0].shape)]
            for node in versions
        ]
        padded = w.op("Pad", part, w.growing(margins, np.int64))
        total = padded if total is None else w.op("Or" if _is_bool(versions) else "Add", total, padded)
    return total or ""


_SAME = {"subtract": "Sub", "divide": "Div", "pow": "Pow", "negative": "Neg", "abs": "Abs", "sign": "Sign"}
_SAME |= {"sqrt": "Sqrt", "exp": "Exp", "log": "Log", "sin": "Sin", "tanh": "Tanh", "matmul": "MatMul"}
_SAME |= {"equal": "Equal", "gather": "Gather"}

CONVERTERS: dict[str, Converter] = {
    **{name: _plain(kind) for name, kind in _SAME.items()},
    "add": _plain("Add", "Or"),
    "multiply": _plain("Mul", "And"),
    "maximum": _plain("Max", "Or"),
    "minimum": _plain("Min", "And"),
    "bitwise_and": _plain("BitwiseAnd", "And"),
    "bitwise_or": _plain("BitwiseOr", "Or"),
    "bitwise_xor": _plain("BitwiseXor", "Xor"),
    "bitwise_invert": _plain("BitwiseNot", "Not"),
    "floor": lambda w, versions, x: w.op("Floor", x) if versions[0].types[0].dtype.kind == "f" else x,
    "cos": _in_float32("Cos"),
    "erf": _in_float32("Erf"),
    "log1p": _log1p,
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "logaddexp": _logaddexp,
    "chain": _chain,
    "where": _where,
    "astype": lambda w, versions, x: w.cast(x, versions[0].types[0].dtype),
    "check": _check,
    "check_range": _check_range,
    "reshape": lambda w, versions, x: w.op("Reshape", x, w.shape(versions), allowzero=1),
    "broadcast_to": lambda w, versions, x: w.op("Expand", x, w.shape(versions)),
    "permute_dims": lambda w, versions, x: w.op("Transpose", x, perm=versions[0].attrs["axes"]),
    "slice": _slice,
    "assemble": _assemble,
    "sum": _reduction("ReduceSum"),
    "max": _reduction("ReduceMax"),
    "min": _reduction("ReduceMin"),
    "less": _ordering("Less"),
    "less_equal": _ordering("LessOrEqual"),
    "argmax": _ordering("ArgMax", axis=True),
    "argmin": _ordering("ArgMin", axis=True),
    "cumulative_sum": lambda w, versions, x: w.op("CumSum", x, w.constant(versions[0].attrs["axis"], np.int64)),
}
