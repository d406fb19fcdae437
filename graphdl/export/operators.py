"""Each primitive that can be exported, as ONNX operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..ir.rewrites import scalar_of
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


def _along_axis(kind: str) -> Converter:
    return lambda w, versions, x: w.op(kind, x, axis=versions[0].attrs["axes"][0])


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


def _reduction(kind: str) -> Converter:
    return lambda w, versions, x: w.op(kind, x, w.constant(versions[0].attrs["axes"], np.int64))


def _pow(w: Writer, versions: Versions, x: str, exponent: str) -> str:
    """Runtimes raise integers to a power in floating point, which neither wraps around nor keeps all digits."""
    kind, powers = versions[0].types[0].dtype.kind, {scalar_of(node.inputs[1]) for node in versions}
    power = powers.pop() if len(powers) == 1 else None
    if kind == "f" or power is None or power < 1:
        if kind == "u" and power is None:
            raise ValueError("of unsigned integers needs a fixed exponent; convert with gd.astype")
        return w.op("Pow", x, exponent)
    result = x
    for bit in f"{power:b}"[1:]:
        result = w.op("Mul", result, result)
        result = w.op("Mul", result, x) if bit == "1" else result
    return result


def _unless_unsigned(kind: str, otherwise: Callable[[Writer, str], str]) -> Converter:
    return lambda w, versions, x: otherwise(w, x) if versions[0].inputs[0].dtype.kind == "u" else w.op(kind, x)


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
        total = padded if total is None else w.op("Add", total, padded)
    return total or ""


_SAME = {"subtract": "Sub", "divide": "Div", "negative": "Neg", "add": "Add", "multiply": "Mul"}
_SAME |= {"sqrt": "Sqrt", "exp": "Exp", "log": "Log", "sin": "Sin", "tanh": "Tanh", "matmul": "MatMul"}
_SAME |= {"equal": "Equal", "gather": "Gather", "maximum": "Max", "minimum": "Min", "where": "Where"}
_SAME |= {"less": "Less", "less_equal": "LessOrEqual"}

CONVERTERS: dict[str, Converter] = {
    **{name: _plain(kind) for name, kind in _SAME.items()},
    "pow": _pow,
    "abs": _unless_unsigned("Abs", lambda w, x: x),
    "sign": _unless_unsigned("Sign", lambda w, x: w.cast(x, np.bool_)),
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
    "argmax": _along_axis("ArgMax"),
    "argmin": _along_axis("ArgMin"),
    "cumulative_sum": lambda w, versions, x: w.op("CumSum", x, w.constant(versions[0].attrs["axis"], np.int64)),
}

_FOR_EVERY_DTYPE = {"astype", "check", "check_range", "reshape", "broadcast_to", "permute_dims", "slice", "gather"}
_FOR_EVERY_DTYPE |= {"floor", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"}
_SELECTING = {"maximum", "minimum", "max", "min"}
_ORDERING = _SELECTING | {"less", "less_equal", "argmax", "argmin"}


def convert(w: Writer, versions: Versions, operands: Sequence[str]) -> str:
    """One node. Runtimes have little arithmetic on booleans and unsigned integers, so that is done on signed ones."""
    node, name = versions[0], versions[0].op.name
    conditions = 1 if name == "where" else 0
    dtypes = [x.dtype for x in node.inputs[conditions:]]
    if name in _FOR_EVERY_DTYPE or not any(dtype.kind in "bu" for dtype in dtypes):
        return CONVERTERS[name](w, versions, *operands)
    if np.uint64 in dtypes and len(set(dtypes)) > 1:
        raise ValueError("of uint64 and signed integers cannot be exported; convert one with gd.astype")

    def in_order(x: str) -> str:
        """Flipping the top bit gives int64 the order of uint64, and takes it back."""
        return w.op("BitwiseXor", x, w.constant(-(2**63), np.int64)) if np.uint64 in dtypes and name in _ORDERING else x

    signed = np.int32 if set(dtypes) == {np.dtype(bool)} else np.int64
    numbers = [in_order(w.cast(x, signed)) for x in operands[conditions:]]
    result = CONVERTERS[name](w, versions, *operands[:conditions], *numbers)
    return w.cast(in_order(result) if name in _SELECTING else result, node.types[0].dtype)
