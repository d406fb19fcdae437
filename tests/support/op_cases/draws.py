"""Random operands, axes and indices for the cases."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

DTYPES = ["float32", "float64", "int32", "int64", "uint8", "uint32", "uint64", "bool"]
FLOATS = DTYPES[:2]
SPARSE_FORMATS = ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"]


class Fixed(np.ndarray):
    """An array that a compiled function sees as a constant, where other arrays are its arguments."""


class Draw:
    """Draws operands. With `smooth`, they are float64 and free of ties, and calls are valid."""

    def __init__(self, draw, smooth):
        self.draw, self.smooth = draw, smooth
        self.rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def slip(self):
        """Now and then, whether to make a mistake."""
        return not self.smooth and self.rng.random() < 0.08

    def size(self, least=0):
        return max(least, self.pick(1, 2, 2, 3, 3, 4, 5, 2 if self.smooth else self.pick(0, 17)))

    def shape(self, rank=0, least=0):
        return tuple(self.size(least) for _ in range(max(rank, self.pick(0, 1, 1, 2, 2, 3))))

    def stretchable(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.slip():
            return self.shape()
        return tuple(self.pick(n, n, 1) for n in shape[self.pick(0, 0, self.rng.integers(len(shape) + 1)) :])

    def dtype(self):
        return "float64" if self.smooth else self.pick(*FLOATS, *DTYPES)

    def array(self, shape=None, dtype=None, finite=False):
        shape, dtype = self.shape() if shape is None else shape, np.dtype(dtype or self.dtype())
        if self.smooth:
            signs = self.rng.choice(self.pick([1], [-1, 1]), shape)
            return np.asarray(self.rng.uniform(0.3, 2, shape) * signs)
        if dtype.kind != "f":
            return np.asarray(self.rng.integers(-4 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 9, shape), dtype)
        x = np.asarray(self.rng.integers(-8, 9, shape) / 4, dtype)
        if x.size and not finite and self.rng.random() < 0.3:
            x.flat[self.rng.integers(x.size)] = self.pick(np.nan, np.inf, -np.inf)
        return x

    def operand(self, shape):
        """An array that broadcasts to `shape`, or a Python number."""
        number = self.pick(2, 0.75) if self.smooth else self.pick(True, 0, 2, -3, 0.5, -1.5)
        return number if self.rng.random() < 0.25 else self.array(self.stretchable(shape))

    def axis(self, rank):
        return rank + 1 if self.slip() or not rank else int(self.rng.integers(-rank, rank))

    def axes(self, rank):
        several = self.draw(hnp.valid_tuple_axes(rank))
        return self.pick(None, several, self.axis(rank) if rank else None)

    def indices(self, shape, size):
        beyond = self.slip()
        return np.asarray(self.rng.integers(-size - beyond, max(size, 1) + beyond, shape), self.pick("int64", "int32"))

    def index(self, shape):
        """Any of NumPy's forms: integers, slices, None, an ellipsis, integer arrays, lists and masks."""
        if self.rng.random() < 0.25:
            return self.draw(hnp.basic_indices(shape, allow_newaxis=True))
        items, common, rest = [], self.shape()[:2], list(shape)
        while rest and self.rng.random() < 0.85:
            form = self.pick("array", "array", "array", "list", "int", "slice", "slice", "mask", "new", "ellipsis")
            if form == "new":
                items.append(self.pick(None, None, True))
            elif form == "ellipsis" and all(item is not ... for item in items):
                items.append(...)
                del rest[: self.rng.integers(len(rest))]
                items += [self.indices(common, size) for size in rest]
                rest = []
            elif form == "mask" and not any(isinstance(item, np.ndarray | list | bool) for item in items):
                covered = [rest.pop(0) for _ in range(self.pick(1, min(2, len(rest))))]
                items.append((self.rng.random(covered) < 0.6).view(Fixed))
                common = ()
            elif form in ("array", "list", "int"):
                array = self.indices(() if form == "int" else self.stretchable(common), rest.pop(0))
                items.append(array if form == "array" or not array.size else array.tolist())
            else:
                items.append(self.draw(st.slices(rest.pop(0))))
        return items[0] if len(items) == 1 else tuple(items)
