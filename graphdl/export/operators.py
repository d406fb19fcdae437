"""Each primitive as ONNX operators, or the reason why it cannot be exported. Loops are in `graphs.py`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..node import Node
from .arithmetic import ELEMENTWISE, Converter
from .writer import NoFormula, Versions, Writer

REFUSALS = {
    **dict.fromkeys(
        ("solve", "solve_triangular", "slogdet", "cholesky", "eigh", "svd", "qr"),
        "ONNX has no matrix factorisations; compute the result beforehand if it depends on no input",
    ),
    "sparse_matmul": "ONNX has no sparse product; use a dense matrix",
    "nextafter": "ONNX cannot reach the bits of a float",
    "uniform": "a file cannot repeat graphdl's random draws; call eval() on modules, or pass the noise as an input",
}

_BEFORE_THE_START = -(2**62)


def _along_axis(kind: str) -> Converter:
    return lambda w, versions, x: w.op(kind, x, axis=versions[0].attrs["axes"][0])


def _reduction(kind: str) -> Converter:
    return lambda w, versions, x: w.op(kind, x, w.constant(versions[0].attrs["axes"], np.int64))


def _reshape(w: Writer, versions: Versions, x: str) -> str:
    shapes = [node.types[0].shape for node in versions]
    # The runtime can work out one size, also one that follows no formula, such as that of x[::2].
    growing = [axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
    for inferred in [None, *growing]:
        try:
            shape = w.numbers([[-1 if axis == inferred else n for axis, n in enumerate(shape)] for shape in shapes])
        except NoFormula:
            continue
        return w.op("Reshape", x, shape, allowzero=int(inferred is None))
    raise NoFormula


def _slice(w: Writer, versions: Versions, x: str) -> str:
    windows = [[r or range(0) for r in node.attrs["window"]] for node in versions]
    sizes = [node.inputs[0].shape for node in versions]
    axes = [i for i in range(len(sizes[0])) if any(window[i] != range(n[i]) for window, n in zip(windows, sizes))]
    if not axes:
        return x
    starts, stops, steps = (
        w.numbers([[getattr(window[axis], part) for axis in axes] for window in windows])
        for part in ("start", "stop", "step")
    )
    # At small sizes a bound such as size - 100 falls below zero, where ONNX would count it from the end.
    ends = w.integers([0 if windows[0][axis].step > 0 else _BEFORE_THE_START for axis in axes])
    stops = w.op("Where", w.op("Less", stops, w.integers(0)), ends, stops)
    return w.op("Slice", x, w.op("Max", starts, w.integers(0)), stops, w.integers(axes), steps)


def _joins_along(node: Node, axis: int) -> bool:
    """Whether the windows lie end to end along `axis`, and fill the result."""
    shape, edge = node.types[0].shape, 0
    for window in node.attrs["windows"]:
        span = range(edge, edge + len(window[axis]))
        if list(window) != [span if i == axis else range(size) for i, size in enumerate(shape)]:
            return False
        edge = span.stop
    return edge == shape[axis]


def _assemble(w: Writer, versions: Versions, *parts: str) -> str:
    shapes = [node.types[0].shape for node in versions]
    for axis in range(len(shapes[0])):
        if all(_joins_along(node, axis) for node in versions):
            return w.op("Concat", *parts, axis=axis)
    total = None
    for i, part in enumerate(parts):
        windows = [[r or range(0) for r in node.attrs["windows"][i]] for node in versions]
        for axis, ranges in enumerate(zip(*windows)):
            if ranges[0].step != 1:
                part = _spread(w, part, len(shapes[0]), axis, ranges, [shape[axis] for shape in shapes])
        margins = [
            [r.start if r.step == 1 else 0 for r in window]
            + [size - r.stop if r.step == 1 else 0 for r, size in zip(window, shape)]
            for window, shape in zip(windows, shapes)
        ]
        padded = w.op("Pad", part, w.numbers(margins)) if np.any(margins) else part
        total = padded if total is None else w.op("Add", total, padded)
    return total or ""


def _spread(w: Writer, x: str, rank: int, axis: int, ranges: Sequence[range], sizes: Sequence[int]) -> str:
    """Zeros with the entries of `x` at stepped positions along one axis. The gaps read a zero that is put last."""
    order = w.positions(w.size_of(x, axis))
    start, step = w.numbers([r.start for r in ranges]), w.numbers([r.step for r in ranges])
    places = w.op("Add", start, w.op("Mul", order, step))
    gaps = w.op("Expand", w.integers(-1), w.numbers([[size] for size in sizes]))
    # Pad's `axes` would be shorter, but ONNX Runtime overlooks them when it moves a Transpose past the node.
    padded = w.op("Pad", x, w.integers([i == rank + axis for i in range(2 * rank)]))
    return w.op("Gather", padded, w.op("ScatterElements", gaps, places, order), axis=axis)


def _scatter(w: Writer, versions: Versions, x: str, rows: str, values: str) -> str:
    """ScatterND would be shorter, but ONNX Runtime's threads race where a row repeats."""
    adds = versions[0].attrs["add"]
    if not adds:  # ONNX leaves open which of several writes wins, so they all write what the last one does
        zeros = w.op("Expand", w.integers(0), w.op("Shape", x, end=1))
        last = w.op("ScatterElements", zeros, rows, w.positions(w.size_of(rows, 0)), reduction="max")
        values = w.op("Gather", values, w.op("Gather", last, rows))
    values = w.op("Flatten", values)
    places = w.op("Expand", w.op("Flatten", rows), w.op("Shape", values))
    table = w.op("ScatterElements", w.op("Flatten", x), places, values, reduction="add" if adds else "none")
    return w.op("Reshape", table, w.op("Shape", x), allowzero=1)


def _order(w: Writer, node: Node, x: str, axis: int, largest: bool, count: str | None = None) -> str:
    """The first `count` indices of a stable sort. TopK keeps ties in order, but has no place for NaN."""

    def top(x: str, count: str) -> str:
        return w.several("TopK", [x, count], [w.new_name(), w.new_name()], axis=axis, largest=int(largest))[1]

    size, dtype = w.op("Shape", x, start=axis, end=axis + 1), node.inputs[0].dtype
    if dtype.kind != "f":
        return top(x, count or size)
    is_nan = w.op("IsNaN", x)
    order = top(w.op("Where", is_nan, w.constant(np.inf, dtype), x), size)
    flags = w.op("GatherElements", w.cast(is_nan, np.float32), order, axis=axis)
    return w.op("GatherElements", order, top(flags, count or size), axis=axis)


def _topk(w: Writer, versions: Versions, x: str) -> str:
    node, count = versions[0], w.numbers([[version.attrs["k"]] for version in versions])
    return _order(w, node, x, len(node.types[0].shape) - 1, node.attrs["largest"], count)


def _searchsorted(w: Writer, versions: Versions, table: str, x: str) -> str:
    """Counts the entries that come before each value."""
    dtype, last = np.result_type(*(value.dtype for value in versions[0].inputs)), w.integers([-1])
    if dtype == np.uint64:
        raise ValueError("of uint64 cannot be exported; convert with gd.astype")
    common = dtype if dtype.kind == "f" else np.int64
    table, x = w.cast(table, common), w.op("Unsqueeze", w.cast(x, common), last)
    is_left = versions[0].attrs["side"] == "left"
    before = w.op("Less" if is_left else "LessOrEqual", table, x)
    if dtype.kind == "f":
        is_nan = w.op("IsNaN", x)
        before = w.op("Or", before, w.op("And", is_nan, w.op("Not", w.op("IsNaN", table))) if is_left else is_nan)
    return w.op("ReduceSum", w.cast(before, np.int64), last, keepdims=0)


CONVERTERS: dict[str, Converter] = {
    **ELEMENTWISE,
    "matmul": lambda w, versions, a, b: w.op("MatMul", a, b),
    "conv": lambda w, versions, x, weight: w.op("Conv", x, weight, **versions[0].attrs),
    "unfolded": lambda w, versions, x: x,
    "gather": lambda w, versions, x, rows: w.op("Gather", x, rows),
    "scatter": _scatter,
    "reshape": _reshape,
    "broadcast_to": lambda w, versions, x: w.op("Expand", x, w.numbers([node.types[0].shape for node in versions])),
    "argsort": lambda w, versions, x: _order(w, versions[0], x, versions[0].attrs["axis"], largest=False),
    "topk": _topk,
    "searchsorted": _searchsorted,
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
_FOR_EVERY_DTYPE |= {"bitwise_left_shift", "bitwise_right_shift", "searchsorted", "unfolded"}
_SELECTING = {"maximum", "minimum", "max", "min"}
_ORDERING = _SELECTING | {"less", "less_equal", "argmax", "argmin", "argsort", "topk"}


def convert(w: Writer, versions: Versions, operands: Sequence[str]) -> str:
    """One node. Runtimes have little arithmetic on booleans and unsigned integers, so that is done on signed ones."""
    node, name = versions[0], versions[0].op.name
    conditions = 1 if name == "where" else 0
    dtypes = [x.dtype for x in node.inputs[conditions:]]
    if name in _FOR_EVERY_DTYPE or not any(dtype.kind in "bu" for dtype in dtypes):
        return CONVERTERS[name](w, versions, *operands)
    if np.uint64 in dtypes and name in ("floor_divide", "remainder"):
        raise ValueError("of uint64 cannot be exported; convert with gd.astype")
    if np.uint64 in dtypes and len(set(dtypes)) > 1 and name != "scatter":
        raise ValueError("of uint64 and signed integers cannot be exported; convert one with gd.astype")

    def in_order(x: str) -> str:
        """Flipping the top bit gives int64 the order of uint64, and takes it back."""
        return w.op("BitwiseXor", x, w.constant(-(2**63), np.int64)) if np.uint64 in dtypes and name in _ORDERING else x

    signed = np.int32 if set(dtypes) == {np.dtype(bool)} else np.int64
    numbers = [in_order(w.cast(x, signed)) for x in operands[conditions:]]
    result = CONVERTERS[name](w, versions, *operands[:conditions], *numbers)
    return w.cast(in_order(result) if name in _SELECTING else result, node.types[0].dtype)
