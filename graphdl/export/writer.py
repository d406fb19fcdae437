"""Writer: the nodes and constants of an ONNX graph, and the numbers in it that depend on the free sizes.

Shapes are static, so a function is traced at several sizes, and each number is given in all its versions. A formula is
fitted to the first few and must hold for the rest.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..node import Node

Versions = Sequence[Node]
"""One node, as traced at each of the points."""

Point = Mapping[str, int]
"""A size for each free axis, by its name."""


class NoFormula(ValueError):
    """The versions of a number or an array follow none of the patterns that can be written."""


class Writer:
    """`axes` gives the input and the axis that hold each free size.

    The `points` begin with the corners of a unit cube, in the order of `itertools.product`.
    """

    def __init__(self, axes: Mapping[str, tuple[int, int]], points: Sequence[Point]) -> None:
        self.nodes: list[Any] = []
        self._constants: list[Any] = []
        self._read: set[str] = set()
        self._main, self._serials = self.nodes, itertools.count()
        self._points = points
        self._known: dict[Any, str] = {}
        self.sizes = {name: self.size_of(f"input{i}", axis) for name, (i, axis) in axes.items()}

    @property
    def initializers(self) -> list[Any]:
        """The constants that some node reads. Runtimes warn of others."""
        return [x for x in self._constants if x.name in self._read]

    def new_name(self) -> str:
        return f"value{next(self._serials)}"

    def op(self, kind: str, *operands: str, output: str | None = None, **attributes: Any) -> str:
        return self.several(kind, operands, [output or self.new_name()], **attributes)[0]

    def several(self, kind: str, operands: Sequence[str], outputs: list[str], **attributes: Any) -> list[str]:
        from onnx import helper

        self._read.update(operands)
        self.nodes.append(helper.make_node(kind, operands, outputs, **attributes))
        return outputs

    @contextmanager
    def writing_to(self, nodes: list[Any]) -> Iterator[None]:
        outer, self.nodes = self.nodes, nodes
        try:
            yield
        finally:
            self.nodes = outer

    def constant(self, data: Any, dtype: Any = None) -> str:
        from onnx import numpy_helper

        self._constants.append(numpy_helper.from_array(np.asarray(data, dtype), f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def integers(self, data: Any) -> str:
        return self.constant(data, np.int64)

    def cast(self, x: str, dtype: Any) -> str:
        from onnx import helper

        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size_of(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), self.integers(axis))

    def positions(self, count: str) -> str:
        return self.op("Range", self.integers(0), count, self.integers(1))

    def require(self, condition: str, message: str) -> str:
        """Zeros. ONNX has no assertion, so this reads past the end of a table where the condition fails."""
        failed = self.cast(self.op("Not", condition), np.int64)
        return self.op("Gather", self.integers([0]), failed, name=f"{message} ({self.new_name()})")

    def numbers(self, versions: Sequence[Any]) -> str:
        """`growing`, for sizes and positions."""
        key = repr(versions)
        if key not in self._known:
            self._known[key] = self.growing([np.asarray(version, np.int64) for version in versions])
        return self._known[key]

    def growing(self, arrays: Sequence[np.ndarray]) -> str:
        """A constant from its value at each point. It is computed outside any loop."""
        first = arrays[0]
        if all(x.shape == first.shape and x.tobytes() == first.tobytes() for x in arrays):
            return self.constant(first)
        with self.writing_to(self._main), np.errstate(all="ignore"):
            if all(x.shape == first.shape for x in arrays):
                return self._polynomial(arrays)
            found = self._stretched(arrays) or self._evenly_spaced(arrays) or self._triangle(arrays)
            if not found:
                raise NoFormula
            return self.op("Expand", found, self.numbers([x.shape for x in arrays]))

    def _polynomial(self, arrays: Sequence[np.ndarray]) -> str:
        """A sum of products of different free sizes, as in batch * (length - 2)."""
        first, names = arrays[0], list(self.sizes)
        wide = np.float64 if first.dtype.kind == "f" else np.int64
        factors = np.array(arrays[: 2 ** len(names)], wide).reshape((2,) * len(names) + first.shape)
        for axis, name in enumerate(names):
            low, high = np.moveaxis(factors, axis, 0)
            factors = np.stack([low - (high - low) * self._points[0][name], high - low], axis)
        terms = [
            (np.asarray(factors[powers]), list(itertools.compress(names, powers)))
            for powers in np.ndindex((2,) * len(names))
        ]
        for x, point in zip(arrays, self._points):
            fitted = sum(factor * np.prod([point[name] for name in used], dtype=wide) for factor, used in terms)
            if first.dtype.kind == "b" or not np.array_equal(np.asarray(fitted).astype(first.dtype), x):
                raise NoFormula
        total = self.constant(terms[0][0])
        for factor, used in terms[1:]:
            if factor.any():
                term = self.constant(factor)
                for name in used:
                    term = self.op("Mul", term, self.cast(self.sizes[name], wide))
                total = self.op("Add", total, term)
        return self.cast(total, first.dtype)

    def _stretched(self, arrays: Sequence[np.ndarray]) -> str | None:
        """Arrays that grow by repeating their middle, between ends that stay, as the mask of a padding does."""
        if not all(x.size for x in arrays):
            return None
        cores, ends = list(arrays), {}
        for axis, sizes in enumerate(zip(*(x.shape for x in arrays))):
            if len(set(sizes)) == 1:
                continue
            rows = np.moveaxis(cores[0], axis, 0).reshape(sizes[0], -1)
            is_middle = (rows == rows[len(rows) // 2]).all(1)
            head, tail = int(is_middle.argmax()), int(is_middle[::-1].argmax())
            for i, size in enumerate(sizes):
                core = cores[i].take([*range(head + 1), *range(size - tail, size)], axis, mode="clip")
                spots = np.arange(size).clip(max=head) + (np.arange(size) - (size - tail - 1)).clip(0)
                if not np.array_equal(core.take(spots, axis, mode="clip"), cores[i]):
                    return None
                cores[i] = core
            ends[axis] = head, [size - tail - 1 for size in sizes] if head or tail else None
        result = self.growing(cores)
        for axis, (head, lasts) in ends.items():
            if lasts:
                steps = self.positions(self.numbers([x.shape[axis] for x in arrays]))
                beyond = self.op("Max", self.op("Sub", steps, self.numbers(lasts)), self.integers(0))
                places = self.op("Add", self.op("Min", steps, self.integers(head)), beyond)
                result = self.op("Gather", result, places, axis=axis)
        return result

    def _evenly_spaced(self, arrays: Sequence[np.ndarray]) -> str | None:
        """Arrays that rise by whole, equal steps along each axis, as ranges and flat indices do."""
        first = arrays[0]
        if first.dtype.kind == "b" or not all(x.size for x in arrays):
            return None
        starts, steps = [], []
        for x in arrays:
            whole = x.astype(np.int64)
            starts.append(int(whole.flat[0]))
            steps.append([int(whole.take(min(n - 1, 1), axis).flat[0]) - starts[-1] for axis, n in enumerate(x.shape)])
            grids: Any = np.indices(x.shape, sparse=True)
            if not np.all(x == starts[-1] + sum(step * grid for step, grid in zip(steps[-1], grids))):
                return None
        total = self.numbers(starts)
        for axis, along in enumerate(zip(*steps)):
            total = self.op("Add", total, self.op("Mul", self._grid(arrays, axis), self.numbers(along)))
        return self.cast(total, first.dtype)

    def _triangle(self, arrays: Sequence[np.ndarray]) -> str | None:
        """Matrices with one value up to some diagonal and another above it, as a causal mask has."""
        axes = [axis for axis, size in enumerate(arrays[0].shape) if size != 1]
        matrices = [x.squeeze() for x in arrays]
        if not all(x.ndim == 2 and x.size for x in matrices):
            return None
        below, above = matrices[0][-1, 0], matrices[0][0, -1]
        diagonals = [int((x[:, 0] == below).sum() + (x[0, 1:] == below).sum()) - len(x) for x in matrices]
        for x, k in zip(matrices, diagonals):
            if not np.array_equal(x, np.where(np.tri(len(x), x.shape[1], k, bool), below, above)):
                return None
        rows, columns = (self._grid(arrays, axis) for axis in axes)
        is_above = self.op("Greater", self.op("Sub", columns, rows), self.numbers(diagonals))
        return self.op("Gather", self.constant([below, above]), self.cast(is_above, np.int64))

    def _grid(self, arrays: Sequence[np.ndarray], axis: int) -> str:
        """The positions along one axis, shaped to broadcast against the array."""
        positions = self.positions(self.numbers([x.shape[axis] for x in arrays]))
        return self.op("Reshape", positions, self.integers([-1] + [1] * (arrays[0].ndim - axis - 1)))
