"""A Hypothesis strategy for whole programs. They are Python source, so that a failure prints as its reproduction."""

import math
import random
import types

import numpy as np
import scipy.special
from hypothesis import strategies as st

import graphdl as gd

SMALL = [1, 1, 2, 2, 3, 3, 4, 5]
EDGES = [7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 129]  # around vectors and tiles
LONG = [255, 257, 511, 513, 1023, 1025, 1100, 2047, 2049, 4100]  # around blocks of sums, and passes of products
MOST_ELEMENTS = 150_000
OTHER_DTYPES = ["float32", "float64", "float32", "float64", "int32", "int64", "bool", "uint8", "uint32", "uint64"]

UNARY = [
    *(f"gd.{name}({{}})" for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "sigmoid", "erf")),
    *(f"gd.{name}({{}})" for name in ("abs", "sign", "floor", "softplus", "square", "isfinite", "negative")),
    *("{} * 2", "{} + 0.5", "1 - {}", "{} / 4", "{} * 0", "{} * 1", "{} + 0", "{} ** 3", "{} ** 0.5", "{} ** -1.0"),
    *("gd.maximum({}, 0)", "gd.clip({}, -1, 1.5)", "{}.detach()", "{} % 3", "{} // 2", "{} > 0"),
]
BINARY = [
    *("{0} + {1}", "{0} - {1}", "{0} * {1}") * 4,
    *("{0} / {1}", "{0} < {1}", "{0} == {1}", "{0} % {1}", "gd.abs({0}) ** gd.tanh({1})", "gd.logaddexp({0}, {1})"),
    *("gd.maximum({0}, {1})", "gd.minimum({0}, {1})", "gd.where({0} > 0, {0}, {1})", "gd.where({1} > 0, {0}, 0)"),
]
REDUCTIONS = ["sum", "sum", "sum", "mean", "max", "min", "var", "logsumexp", "any", "prod"]
CELLS = [
    "(gd.tanh(c * {u} + x), c)",
    "(c + x * {u}, c * x)",
    "(x, c - x)",
    "(c, gd.sum(x * {u}))",
    "(gd.flip(c) + x, gd.maximum(c, x))",
    "(c * 0.5 + gd.random.uniform(c.shape, dtype=c.dtype), gd.sin(c))",
    "(gd.tanh(c @ {w} + x), c)",
    "(c * 0.5 + x @ {w}.T, c @ {w})",
    "(gd.scan(lambda d, z: (d * 0.5 + z * {u}, None), c, gd.stack([x, c]))[0], x)",
]
# For two carries, which have cotangents at different steps.
PAIR_CELLS = [
    "((c[1], gd.tanh(c[0] @ {w} + x)), c[0])",
    "((c[1] * {u}, gd.sin(c[0]) + x), x)",
    "((c[0] + c[1] @ {w}, x * {u}), c[1])",
]
# Functions of v, which may also use a value u of its shape, for the two sides of a branch and the body of a loop.
BRANCHES = [
    *("v", "{u}", "v * {u}", "gd.tanh(v) + {u}", "gd.sin(v * {u})", "gd.flip(v) * 0.5", "gd.exp(-v * v)"),
    "v + gd.random.uniform(v.shape, dtype=v.dtype)",
]
# A function of p and q, and its rule.
CUSTOM = [
    ("gd.floor(p) + q", "g, g"),
    ("p * q", "g * q, None"),
    ("gd.tanh(p - q)", "g * (1 - out * out), -0.5 * g"),
]
# What NumPy and SciPy have in place of gd.
REFERENCE = types.SimpleNamespace(
    **vars(np),
    **{name: getattr(scipy.special, name) for name in ("erf", "softmax", "log_softmax", "logsumexp")},
    sigmoid=scipy.special.expit,
    softplus=lambda x: np.logaddexp(x, 0),
)


def data(shape, dtype, style, seed):
    """Styles: "coarse" is full of ties and adds up exactly, "wild" also has NaN and infinity, an int bounds indices."""
    rng, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    if isinstance(style, int):
        return np.asarray(rng.integers(-style, style, shape), dtype)
    if kind != "f":
        return np.asarray(rng.integers(-4 if kind == "i" else 0, 2 if kind == "b" else 5, shape), dtype)
    x = np.asarray(rng.normal(size=shape) if style == "smooth" else rng.integers(-4, 5, shape) / 2, dtype)
    if style == "wild" and x.size:
        x.flat[rng.integers(x.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf, -0.0, 1e30], 2)
    return x


def derivatives(outputs, sources, seed):
    """The gradients of a weighted sum of `outputs`."""
    cost = gd.sum(sources[0][..., None][..., :0])  # nothing, but it carries a gradient
    for i, y in enumerate(outputs):
        if y.dtype.kind == "f":
            cost = cost + gd.sum(y * data(y.shape, y.dtype, "coarse", seed + i) if (seed + i) % 3 else y)
    return gd.gradients(cost, sources)


class Program:
    """Each seed adds one statement. The statements run as they are written, which gives their shapes."""

    def __init__(self, seed, statement_seeds, order):
        self.rng = rng = random.Random(seed)
        self.dtype = rng.choice(["float32", "float32", "float64"])
        self.styles = rng.choice([["coarse"], ["smooth"], ["coarse", "smooth"], ["coarse", "smooth", "wild"]])
        self.setup, self.lines, self.arguments, self.variables, self.values, self.sources = [], [], [], [], [], []
        self.scope = self._new_scope()
        self._leaf(self._shape(), self.dtype, "argument")
        for i, own in enumerate(statement_seeds):
            self.rng = random.Random(f"{seed} {own} {statement_seeds[:i].count(own)}")
            self._add_statement()
        self._finish(rng, order)

    def __repr__(self):
        head = f"def step({', '.join(self.arguments)}):"
        return "\n".join([*self.setup, head, *("    " + line for line in self.lines), ""])

    def instantiate(self):
        """The function, its arguments and its Variables, all new."""
        scope = self._new_scope()
        exec(repr(self), scope)
        return scope["step"], [scope[name] for name in self.arguments], [scope[name] for name in self.variables]

    def _new_scope(self):
        return {"gd": gd, "np": np, "data": data, "derivatives": derivatives}

    def _finish(self, rng, order):
        text = "\n".join(line.partition(" = ")[2] for line in self.lines)
        computed = [name for name in self.values if name[0] == "y"] or self.values
        outputs = [name for name in computed if name not in text or rng.random() < 0.15]
        self.lines.append(f"results = last = [{', '.join(outputs)}]")
        for _ in range(order):
            self.lines.append(f"last = derivatives(last, [{', '.join(self.sources)}], {rng.randrange(99)})")
            # A gradient that only updates its Variable is fused with the update.
            kept = [i for i, name in enumerate(self.sources) if name not in self.variables or rng.random() < 0.3]
            self.lines.append(f"results = results + [last[i] for i in {kept}]")
        for i, name in enumerate(self.sources):
            if order and name in self.variables:
                self.lines.append(f"{name}.assign({name} - 0.5 * last[{i}])")
        self.lines.append("return results")

    def _size(self):
        return self.rng.choice(self.rng.choices([SMALL, EDGES, LONG, [0]], [45, 45, 9, 1])[0])

    def _shape(self, rank=None):
        while True:
            shape = tuple(self._size() for _ in range(self.rng.choice([0, 1, 2, 2, 2, 3, 3]) if rank is None else rank))
            if math.prod(shape) <= MOST_ELEMENTS:
                return shape

    def _leaf(self, shape, dtype=None, kind=None, style=None):
        rng = self.rng
        dtype = dtype or (self.dtype if rng.random() < 0.85 else rng.choice(OTHER_DTYPES))
        kind = kind or rng.choice(["argument", "argument", "argument", "variable", "variable", "constant"])
        if math.prod(shape) > 4 * MOST_ELEMENTS:
            raise _Unsuitable
        name, floats = f"{kind[0]}{len(self.setup):02}", np.dtype(dtype).kind == "f"
        value = f"data({tuple(shape)}, '{dtype}', {style or rng.choice(self.styles)!r}, {rng.randrange(999)})"
        wrapped = {"variable": f"gd.Variable({value}, {floats})", "constant": f"gd.tensor({value})"}.get(kind, value)
        self.setup.append(f"{name} = {wrapped}")
        exec(self.setup[-1], self.scope)
        if kind == "argument":
            self.arguments.append(name)
            self._run(f"{name} = gd.tensor({name}, requires_grad={floats})")
        self.variables += [name] * (kind == "variable")
        self.sources += [name] * (floats and kind != "constant")
        self.values += [name] * (style is None)
        return name

    def _run(self, line):
        exec(line, self.scope)
        self.lines.append(line)

    def _operand(self, shape, dtype=None):
        """A value of this shape: one that exists, or a new one, perhaps seen through a view."""
        rng, shape = self.rng, tuple(shape)
        known = [
            x for x in self.values if self.scope[x].shape == shape and self.scope[x].dtype == (dtype or self.dtype)
        ]
        if known and rng.random() < 0.6:
            return rng.choice(known)
        if len(shape) > 1 and rng.random() < 0.35:
            return self._leaf((*shape[:-2], shape[-1], shape[-2]), dtype) + ".mT"
        if shape and rng.random() < 0.1:
            return self._leaf((*shape[:-1], 2 * shape[-1]), dtype) + rng.choice(["[..., ::2]", "[..., ::-2]"])
        return self._leaf(shape, dtype)

    def _add_statement(self):
        rng = self.rng
        writers = [self._unary, self._binary, self._view, self._reduction, self._product, self._indexing, self._join]
        writers += [self._along_axis, self._loop, self._assign, self._cast, self._draw]
        writers += [self._custom, self._sparse_product, self._compiled]
        x = rng.choice(self.values[-2:] if rng.random() < 0.7 else self.values)
        (write,) = rng.choices(writers, [4, 6, 4, 3, 4, 3, 2, 1.5, 2, 1, 1, 0.5, 1, 1, 1])
        if rng.random() < 0.08:
            write = rng.choice([self._branch, self._while])
        name = f"y{len(self.lines):02}"
        try:
            line = f"{name} = {write(x, self.scope[x].shape)}"
        except _Unsuitable:
            return
        try:
            with gd.no_compile():
                exec(line, self.scope)
        except TypeError:
            if not self._numpy_refuses(line):
                raise
            return  # such as the difference of two booleans
        if self.scope[name].size <= 4 * MOST_ELEMENTS and self.scope[name].ndim <= 5:
            self.lines.append(line)
            self.values.append(name)

    def _numpy_refuses(self, line):
        arrays = {name: x.numpy() for name, x in self.scope.items() if isinstance(x, gd.Tensor)}
        try:
            with np.errstate(all="ignore"):
                exec(line, {**arrays, "gd": REFERENCE})
        except TypeError:
            return True
        return False

    def _axis(self, shape):
        if not shape:
            raise _Unsuitable
        return self.rng.randrange(len(shape))

    def _broadcastable(self, shape):
        rng = self.rng
        return shape if rng.random() < 0.6 else [rng.choice([n, 1]) for n in shape[rng.randint(0, len(shape)) :]]

    def _unary(self, x, shape):
        return self.rng.choice(UNARY).format(x)

    def _binary(self, x, shape):
        grown = [self.rng.choice(SMALL + EDGES[:6]) if n == 1 and self.rng.random() < 0.5 else n for n in shape]
        return self.rng.choice(BINARY).format(*self.rng.sample([x, self._operand(self._broadcastable(grown))], 2))

    def _cast(self, x, shape):
        return f"gd.astype({x}, '{self.rng.choice(OTHER_DTYPES)}')"

    def _draw(self, x, shape):
        return f"{x} * (gd.random.uniform({shape}) < 0.7)"

    def _function(self, source):
        """The name of a new function, defined outside the step."""
        name = f"f{len(self.setup):02}"
        self.setup.append(f"{name} = {source}")
        exec(self.setup[-1], self.scope)
        return name

    def _float_pair(self, x, shape):
        """Arguments for a function of two floats."""
        if self.scope[x].dtype.kind != "f":
            raise _Unsuitable
        return f"{x}, {self._operand(self._broadcastable(shape), str(self.scope[x].dtype))}"

    def _custom(self, x, shape):
        arguments, (body, rule) = self._float_pair(x, shape), self.rng.choice(CUSTOM)
        function = self._function(f"gd.custom_gradient(lambda g, out, p, q: ({rule}))(lambda p, q: {body})")
        return f"{function}({arguments})"

    def _compiled(self, x, shape):
        arguments = self._float_pair(x, shape)
        body = self.rng.choice(BINARY).format(f"({self.rng.choice(UNARY[:-1]).format('p')})", "q")
        function = self._function(f"gd.compile(lambda p, q: ({body}, p))")
        return f"{function}({arguments})[0]"

    def _sparse_product(self, x, shape):
        if len(shape) not in (1, 2) or not all(shape) or max(shape) > 1100:
            raise _Unsuitable
        rng, on_the_left = self.rng, self.rng.random() < 0.6
        other, count = rng.choice(SMALL + EDGES), rng.choice(SMALL + EDGES)
        size = (other, shape[0]) if on_the_left else (shape[-1], other)
        rows, columns = (f"{self._leaf((count,), 'int64', style=n)} % {n}" for n in size)
        matrix = f"gd.SparseMatrix({self._operand((count,), self.dtype)}, {rows}, {columns}, {size})"
        return f"{matrix} @ {x}" if on_the_left else f"gd.matmul({x}, {matrix})"

    def _slices(self, shape):
        def one(n):
            return self.rng.choice([":", ":", "1:", ":-1", "::2", "::-1", "-2::-3", f"{n // 2}:", *["-1"] * (n > 0)])

        return ", ".join([*map(one, shape), "..."])

    def _view(self, x, shape):
        rng, size = self.rng, math.prod(shape)
        rows = rng.choice([n for n in range(1, 70) if size % n == 0])
        return rng.choice(
            [
                f"gd.permute_dims({x}, {rng.sample(range(len(shape)), len(shape))})",
                f"{x}.T",
                f"{x}[{self._slices(shape)}]",
                f"{x}[{self._slices(shape)}]",
                f"{x}.reshape({rows}, {size // rows})",
                f"{x}.reshape({size})",
                f"{x}[..., None]",
                f"gd.broadcast_to({x}, {(rng.choice(SMALL), *shape)})",
            ]
        )

    def _reduction(self, x, shape):
        rng = self.rng
        axes = tuple(rng.sample(range(len(shape)), min(len(shape), rng.choice([1, 1, 1, 2, 3]))))
        count, name = math.prod(shape[axis] for axis in axes), rng.choice(REDUCTIONS)
        name = "sum" if not count or (name == "prod" and count > 20) else name
        return f"gd.{name}({x}, {axes}, keepdims={rng.random() < 0.5})"

    def _along_axis(self, x, shape):
        axis = self._axis(shape)
        names = ["cumulative_sum", "cumulative_sum", "softmax", "log_softmax", "sort"]
        return f"gd.{self.rng.choice(names + ['argmax', 'argmin'] * (shape[axis] > 0))}({x}, {axis})"

    def _product(self, x, shape):
        rng, size = self.rng, self._size()
        self._axis(shape)
        if math.prod(shape) * size > 60 * MOST_ELEMENTS or math.prod(shape) * size > 4 * MOST_ELEMENTS * min(shape):
            size = rng.choice(SMALL)
        batch = self._broadcastable(shape[:-2]) if rng.random() < 0.5 else ()
        if rng.random() < 0.1:
            return f"{x} @ {x}.mT" if len(shape) > 1 and shape[-2] < 130 else f"{x} @ {self._operand(shape[-1:])}"
        if rng.random() < 0.6:
            return f"{x} @ {self._operand((*batch, shape[-1], size))}"
        return f"{self._operand((*batch, size, shape[-2:][0]))} @ {x}"

    def _indexing(self, x, shape):
        rng, axis = self.rng, self._axis(shape)
        if not shape[axis]:
            raise _Unsuitable

        def indices(index_shape, size=shape[axis]):
            return self._leaf(index_shape, rng.choice(["int64", "int32"]), style=size)

        count = rng.choice([(), (rng.choice(SMALL + EDGES),), (rng.choice(SMALL), rng.choice(SMALL))])
        form = rng.choice(["rows", "rows", "pairs", "along", "window"])
        if form == "along":
            return f"gd.take_along_axis({x}, {indices((*shape[:axis], rng.choice(SMALL), *shape[axis + 1 :]))}, {axis})"
        index = self._slices(shape) if form == "window" else ":, " * axis + indices(count)
        if form == "pairs" and axis + 1 < len(shape) and shape[axis + 1]:
            index += ", " + indices(count, shape[axis + 1])
        if form != "window" and rng.random() < 0.5:
            return f"{x}[{index}]"
        values = self._operand(self._broadcastable(eval(f"{x}[{index}]", self.scope).shape), str(self.scope[x].dtype))
        return f"{x}.at[{index}].{rng.choice(['set', 'add'])}({values})"

    def _join(self, x, shape):
        rng, axis = self.rng, self._axis(shape)
        if rng.random() < 0.2:
            return f"gd.pad({x}, {[(rng.randrange(3), rng.randrange(3)) for _ in shape]})"
        if rng.random() < 0.3:
            return f"gd.stack([{x}, {self._operand(shape)}], {rng.choice([axis, -1])})"
        other = self._operand((*shape[:axis], rng.choice([shape[axis], *SMALL]), *shape[axis + 1 :]))
        return f"gd.concat([{', '.join(rng.sample([x, other, rng.choice([x, other])], 3))}], {axis})"

    def _loop(self, x, shape):
        rng, dtype = self.rng, str(self.scope[x].dtype)
        if "float" not in dtype or not shape or shape[0] > 17:
            raise _Unsuitable
        item = shape[1:]
        cell = rng.choice([cell for cell in CELLS + PAIR_CELLS if "{w}" not in cell or (item and item[-1] < 130)])
        u = self._operand(self._broadcastable(item), dtype) if "{u}" in cell else ""
        w = self._operand(item[-1:] * 2, dtype) if "{w}" in cell else ""
        length = None
        if rng.random() < 0.4:
            length = f"abs({self._leaf((), 'int64', 'argument', shape[0])})" if shape[0] else 0
        first = self._operand(item, dtype)
        if cell in PAIR_CELLS:
            first = f"({first}, {self._operand(item, dtype)})"
        options = f"{first}, {x}, {length}, reverse={rng.random() < 0.3}"
        loop = f"gd.scan(lambda c, x: {cell.format(u=u, w=w)}, {options})"
        if cell in PAIR_CELLS:
            loop = f"(lambda c, ys: (c[{rng.randrange(2)}], ys))(*{loop})"
        return rng.choice([f"{loop}[0]", f"{loop}[1]", f"(lambda c, ys: c + gd.sum(ys))(*{loop})"])

    def _side(self, x, shape):
        dtype = str(self.scope[x].dtype)
        if "float" not in dtype:
            raise _Unsuitable
        return self.rng.choice(BRANCHES).format(u=self._operand(shape, dtype))

    def _branch(self, x, shape):
        taken = self._leaf((), "int64", "argument", 2)
        return f"gd.cond({taken} < 0, lambda v: {self._side(x, shape)}, lambda v: {self._side(x, shape)}, {x})"

    def _while(self, x, shape):
        step = f"(lambda v: {self._side(x, shape)})(c[1])"
        if self.rng.random() < 0.4:
            step = f"gd.cond(c[0] % 2, lambda: {step}, lambda: (lambda v: {self._side(x, shape)})(c[1]))"
        end = self._leaf((), "int64", "argument", 5)
        return f"gd.while_loop(lambda c: c[0] < abs({end}) % 5, lambda c: (c[0] + 1, {step}), (0, {x}), 4)[1]"

    def _assign(self, x, shape):
        dtype = self.scope[x].dtype
        known = [w for w in self.variables if w in self.values and self.scope[w].shape == shape]
        known = [w for w in known if self.scope[w].dtype == dtype]
        w = self.rng.choice(known) if known else self._leaf(shape, str(dtype), "variable")
        new = self.rng.choice([x, f"{w} + {x}", f"gd.flip({w})", f"{w}.T.reshape({shape})", f"{w} * gd.flip({x})"])
        return f"(gd.asarray({w}), {w}.assign({new}), gd.asarray({w}))[{self.rng.choice([0, 2])}]"


class _Unsuitable(Exception):
    """The statement does not suit its operand."""


def programs(orders=(0, 1, 2)):
    """Programs that also return their derivatives, up to one of `orders`."""
    seeds = st.integers(0, 2**32)
    return st.builds(Program, seeds, st.lists(seeds, min_size=3, max_size=16), st.sampled_from(orders))
