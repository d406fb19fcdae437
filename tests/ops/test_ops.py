"""Every array function against NumPy or SciPy, against finite differences, and compiled against eager."""

import contextlib
import copy
import inspect
import itertools
import warnings

import numpy as np
import pytest
import scipy.sparse
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import graphdl as gd
from graphdl.base import dtypes, tree
from graphdl.node import OPS
from support.op_cases import CASES, DTYPES, ELEMENTWISE, FUNCTIONS, SPARSE_FORMATS, Draw

pytestmark = pytest.mark.cuda_host

ERRORS = (IndexError, TypeError, OverflowError, ValueError)
EXAMPLES = settings().max_examples
ONLY_RAISE = {"check", "check_range"}  # test_checks.py and the cases of indexing cover these
SHAPED_BY_DATA = {"nonzero", *(name for name in FUNCTIONS if name.startswith("unique"))}  # see test_array_api.py
WITHOUT_FLOAT_OPERANDS = {
    *(name for name in CASES if name.startswith("bitwise")),
    *("zeros", "ones", "arange", "eye", "empty", "uniform"),
}


class Call:
    """Arguments, of which the plain arrays and sparse matrices can be swapped for others."""

    def __init__(self, case, draw):
        self.case = case
        self.leaves, self.structure = tree.flatten(case.call(draw))
        self.places = [i for i, x in enumerate(self.leaves) if type(x) is np.ndarray or scipy.sparse.issparse(x)]
        self.arrays = [self.leaves[i] for i in self.places]

    def __repr__(self):
        return repr(tree.unflatten(self.structure, self.leaves))

    def apply(self, function, arrays):
        new = dict(zip(self.places, arrays))
        args, kwargs = tree.unflatten(self.structure, [new.get(i, x) for i, x in enumerate(self.leaves)])
        return function(*args, **kwargs)

    def ours(self, *arrays):
        return self.apply(self.case.function, arrays)


def calls(name, smooth=False):
    return st.composite(lambda draw: Call(CASES[name], Draw(draw, smooth)))()


def answer(reference, *args):
    """NumPy's results, or the error that it raises."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return [np.asarray(x) for x in tree.flatten(reference(*args))[0]]
        except ERRORS as error:
            return error


def assert_matches(function, args, expected, ulps=32):
    if isinstance(expected, Exception):
        with pytest.raises(tuple(kind for kind in ERRORS if isinstance(expected, kind))):
            function(*args)
        return
    results = tree.flatten(function(*args))[0]
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected):
        assert (result.shape, result.dtype) == (wanted.shape, dtypes.supported(wanted.dtype))
        if wanted.dtype.kind == "f":
            # The absolute part allows for cancellation among the operands, which are of order 1.
            tolerance = ulps * np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(result.numpy(), wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(result.numpy(), wanted)


def examples(name, elementwise_share, share):
    return max(EXAMPLES // (6 if CASES[name].is_brief else elementwise_share if name in ELEMENTWISE else share), 2)


def test_every_function_has_a_case():
    assert not FUNCTIONS.keys() - ONLY_RAISE - SHAPED_BY_DATA - CASES.keys(), "add cases to support/op_cases"


def test_the_cases_reach_every_primitive():
    # Only gradients make `chain`, `check` has no value to compare, and NumPy has no bfloat16.
    gradient = gd.compile(gd.grad(lambda x: gd.sin(gd.exp(x))), backend="numpy").graph(np.array(1.0))
    checked = gd.compile(lambda x: gd.check(x, "zero"), backend="numpy").graph(np.array(1.0))
    narrow = gd.compile(gd.matmul_precision("bfloat16")(gd.matmul), backend="numpy").graph(*np.ones((2, 3), "f4"))
    reached = {node.op.name for node in (*gradient.nodes, *checked.nodes, *narrow.nodes)}
    for count, name in itertools.product((1, 4), CASES):
        if reached >= OPS.keys():
            break

        @settings(max_examples=count, derandomize=True)
        @given(calls(name, smooth="bitwise" not in name))
        def trace(call):
            with contextlib.suppress(*ERRORS):
                graph = gd.compile(call.ours, backend="numpy").graph(*call.arrays)
                reached.update(node.op.name for node in graph.nodes)

        trace()
    assert OPS.keys() - reached == set()


@pytest.mark.parametrize("name", CASES)
def test_values_shapes_dtypes_and_errors(name):
    count = itertools.count()

    @settings(max_examples=examples(name, 4, 1))
    @given(calls(name))
    def check(call):
        originals = copy.deepcopy(call.arrays)
        expected = answer(call.apply, call.case.reference, call.arrays)
        tensors = [gd.tensor(x) if type(x) is np.ndarray else x for x in call.arrays]
        assert_matches(call.ours, tensors, expected, call.case.ulps)
        for backend in ["numpy", "llvm"][: 1 + next(count) % 2]:
            note(backend)
            assert_matches(gd.compile(call.ours, backend=backend), call.arrays, expected, call.case.ulps)
        for original, *used in zip(originals, tensors, call.arrays):
            for x in used:
                np.testing.assert_array_equal(*(y.toarray() if hasattr(y, "nnz") else y for y in (x, original)))

    check()


def assert_slope(function, point, direction, slope):
    """Several steps are tried, since a long one may cross a kink and a short one drowns in rounding."""
    errors = []
    for step in (1e-5, 1e-6, 1e-7, 1e-8):
        ahead, behind = (function([x + s * v for x, v in zip(point, direction)]).item() for s in (step, -step))
        errors.append(abs((ahead - behind) / (2 * step) - slope) / (1 + abs(slope) + abs(ahead)))
        if errors[-1] < 1e-6:
            return
    raise AssertionError(f"the slope {slope} is off by {errors}")


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITHOUT_FLOAT_OPERANDS])
def test_first_and_second_derivatives(name):
    count = itertools.count()

    @settings(max_examples=examples(name, 5, 2))
    @given(calls(name, smooth=True))
    def check(call):
        expected = answer(call.apply, call.case.reference, call.arrays)
        moving = [i for i, x in enumerate(call.arrays) if type(x) is np.ndarray and x.dtype == np.float64]
        assume(moving and not isinstance(expected, Exception))
        assume(all(np.isfinite(y).all() for y in expected))
        rng = np.random.default_rng(0)
        point = [gd.tensor(call.arrays[i]) for i in moving]
        u, v, weights = ([np.asarray(rng.normal(size=x.shape)) for x in group] for group in (point, point, expected))

        def cost(xs):
            new = dict(zip(moving, xs))
            ys = tree.flatten(call.ours(*(new.get(i, x) for i, x in enumerate(call.arrays))))[0]
            # Not linear, so that the rules are differentiated for their cotangents too.
            return sum(gd.sum(w * y * (y + 1.0)) for y, w in zip(ys, weights))

        def along(gradients, direction):
            return sum(gd.sum(g * d) for g, d in zip(gradients, direction))

        def slope(xs):
            return along(gd.grad(cost)(xs), u)

        def both(xs):
            return gd.grad(cost)(xs) + gd.grad(slope)(xs)

        found = both(point)
        assert [(g.shape, g.dtype) for g in found] == [(x.shape, x.dtype) for x in point] * 2
        assert_slope(cost, point, u, along(found[: len(point)], u).item())
        assert_slope(slope, point, v, along(found[len(point) :], v).item())
        if point[0].size > 2 and next(count) % 20 == 0:  # compiling is the slow part
            for backend in ("numpy", "llvm"):
                for actual, wanted in zip(gd.compile(both, backend=backend)(point), found):
                    scale = 1 + max(np.abs(g.numpy()).max(initial=0) for g in found)
                    np.testing.assert_allclose(actual.numpy(), wanted.numpy(), rtol=0, atol=1e-10 * scale)

    check()


def extremes(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "float" in dtype:
        return np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, 7.25, 1e10, -1e30, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, limits.max - 1, limits.max, *[-1, -3, limits.min] * bool(limits.min)], dtype)


def assert_all_match(run, function, reference, operand_lists):
    """Valid calls share one compilation."""
    valid = []
    for operands in operand_lists:
        expected = answer(reference, *operands)
        if isinstance(expected, Exception):
            assert_matches(run(lambda operands=operands: function(*operands)), (), expected)
        else:
            valid.append((operands, expected))

    def all_calls(arrays):
        rest = iter(arrays)
        return [function(*(next(rest) if type(x) is np.ndarray else x for x in operands)) for operands, _ in valid]

    results = run(all_calls)([gd.tensor(x) for operands, _ in valid for x in operands if type(x) is np.ndarray])
    for result, (operands, expected) in zip(results, valid):
        try:
            assert_matches(lambda result=result: result, (), expected)
        except AssertionError as error:
            error.add_note(f"operands: {operands}")
            raise


def narrow_dtypes_widened(ufunc):
    """Where NumPy would compute in float16 or int8, the engine computes in float32 or int32."""

    def reference(*operands):
        result = ufunc(*operands)
        wider = dtypes.supported(result.dtype)
        return result if wider == result.dtype else ufunc(*(np.asarray(x, wider) for x in operands))

    return reference


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_functions_on_the_extremes_of_every_dtype(name, run):
    ufunc, arity = ELEMENTWISE[name]
    groups = [[dtype] * arity for dtype in DTYPES]
    if name == "positive":
        groups.remove(["bool"])  # the standard has no such case, and NumPy's versions disagree on it
    if arity == 2:
        groups += [["int64", "uint64"], ["uint64", "int32"], ["float32", "int32"], ["uint8", "float32"]]
        groups += [["bool", "uint8"], ["uint32", "int32"], ["float32", "float64"]]
    operands = [[x.ravel() for x in np.meshgrid(*map(extremes, group))] for group in groups]
    if name == "pow":  # a negative integer exponent is an error, which would hide the other values
        operands += [[x[p >= 0], p[p >= 0]] for x, p in operands if p.dtype.kind == "i"]
    assert_all_match(run, FUNCTIONS[name], narrow_dtypes_widened(ufunc), operands)


@pytest.mark.parametrize("name", [name for name, (_, arity) in ELEMENTWISE.items() if arity == 2])
@pytest.mark.parametrize("run", ["eager", "numpy"], indirect=True)
def test_python_numbers_are_weakly_typed(name, run):
    numbers = [True, 0, 2, -1, 300, 2**40, 0.5, -2.0]
    pairs = [*itertools.product(map(extremes, DTYPES), numbers), *itertools.product([True, 3, 0.5], numbers[:3])]
    operands = [pair[::step] for pair in pairs for step in (1, -1)]
    assert_all_match(run, FUNCTIONS[name], narrow_dtypes_widened(ELEMENTWISE[name][0]), operands)


@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_every_sparse_format_multiplies_from_either_side(kind, run):
    dense, w = np.float32([[0, 2, 0], [1, 0, 3]]), gd.Variable(np.float32([1, 10, 100]))
    matrices = [getattr(scipy.sparse, f"{name}_{kind}")(dense) for name in SPARSE_FORMATS]

    def products(arguments):
        ys = [y for m in arguments + matrices for y in (m @ w, w @ m.T, (m @ w[:, None])[:, 0])]
        return [(y, *gd.gradients(gd.sum(y), [w])) for y in ys]

    for y, g in run(products)(matrices):
        assert (y.dtype, y.tolist(), g.tolist()) == (gd.float32, [20, 301], [1, 2, 3])


def test_casts_between_all_dtypes(run):
    def defined(x, dtype):
        """C leaves open what a float out of an integer's range becomes."""
        return x[(x >= np.iinfo(dtype).min) & (x < 99)] if x.dtype.kind == "f" and "int" in dtype else x

    operands = [(defined(extremes(source), target), target) for source in DTYPES for target in DTYPES]
    assert_all_match(run, gd.astype, np.astype, operands)


# The parameters of the array API standard or, after the blank line, of NumPy and SciPy.
SIGNATURES = """
add subtract multiply divide floor_divide remainder pow maximum minimum logaddexp matmul linalg.solve: x1 x2
equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor: x1 x2
negative logical_not exp log log1p expm1 sqrt sin cos tanh abs sign floor ceil square matrix_transpose: x
clip: x min=None max=None
where: condition x1 x2
astype: x dtype copy=True device=None
sum prod: x axis=None dtype=None keepdims=False
mean max min argmax argmin any all: x axis=None keepdims=False
var std: x axis=None correction=0 keepdims=False
cumulative_sum: x axis=None dtype=None include_initial=False
tensordot: x1 x2 axes=2
reshape: x shape= copy=None
permute_dims: x axes=
moveaxis: x source destination
concat stack: arrays axis=0
flip: x axis=None
broadcast_to: x shape=
take: x indices axis=None
take_along_axis: x indices axis=-1
sort argsort: x axis=-1 descending=False stable=True
searchsorted: x1 x2 side='left' sorter=None
linalg.cholesky: x upper=False
linalg.vector_norm: x axis=None keepdims=False ord=2
zeros ones: shape= dtype=None device=None
full: shape= fill_value= dtype=None device=None
zeros_like ones_like: x dtype=None device=None
full_like: x fill_value= dtype=None device=None
arange: start stop=None step=1 dtype=None device=None
linspace: start stop num= dtype=None device=None endpoint=True
eye: n_rows n_cols k=0 dtype=None device=None

erf: x
logsumexp: a axis=None keepdims=False
softmax log_softmax: x axis=
einsum: subscripts optimize=
split: ary indices_or_sections axis=0
pad: array pad_width= mode='constant' constant_values=0
linalg.lstsq: a= b= rcond=None
"""


@pytest.mark.parametrize("line", [*filter(None, SIGNATURES.splitlines())], ids=lambda line: line.split()[0].strip(":"))
def test_signatures_are_the_standard_ones(line):
    names, parameters = (part.split() for part in line.split(":"))
    keywords = dict(parameter.split("=") for parameter in parameters if "=" in parameter)
    for name in names:
        signature = inspect.signature(getattr(gd.linalg if "." in name else gd, name.rpartition(".")[2]))
        signature.bind(*range(len(parameters) - len(keywords)), **keywords)
        for keyword, default in keywords.items():
            assert default in ("", repr(signature.parameters[keyword].default)), (name, keyword)


def test_every_primitive_has_a_batching_rule():
    assert [name for name, op in OPS.items() if op.batch is None] == []


@pytest.mark.parametrize("name", sorted(CASES.keys() - {*ELEMENTWISE, "uniform"} | {"add", "where"}))
def test_vmap_equals_a_loop(name):
    @settings(max_examples=max(EXAMPLES // 8, 2))
    @given(calls(name, smooth=True), st.randoms(use_true_random=True))
    def check(call, rng):
        axes = [
            rng.choice([0, 0, None]) if type(x) is np.ndarray and x.dtype.kind != "b" else None for x in call.arrays
        ]
        if 0 not in axes:
            return
        examples = [call.arrays] + [
            [
                x if axis is None else x * scale if x.dtype.kind == "f" else np.flip(x)
                for x, axis in zip(call.arrays, axes)
            ]
            for scale in (0.9, 1.2)
        ]
        rows = [tree.flatten(call.ours(*example))[0] for example in examples]
        batches = [column[0] if axis is None else np.stack(column) for column, axis in zip(zip(*examples), axes)]
        expected = [gd.stack(column).numpy() for column in zip(*rows)]
        assert_matches(gd.vmap(call.ours, axes), batches, expected, ulps=1e5)

    check()
