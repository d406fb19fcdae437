"""Checks that any backend can run against eager execution:  python -m graphdl.conformance NAME

From a test suite, call `check(name)` for each `check` in `CHECKS`.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import graphdl as gd

from .base import tree

Check = Callable[[str], None]
CHECKS: list[Check] = []

_UNARY = "negative abs sign floor sqrt exp expm1 log log1p sin cos tanh sigmoid erf log2 log10 lgamma"
_BINARY = "add subtract multiply divide floor_divide remainder maximum minimum logaddexp equal less less_equal"
_BINARY += " atan2 copysign nextafter"


def _products(a: gd.Tensor, b: gd.Tensor) -> Any:
    sparse = gd.SparseMatrix(a[0, :3], np.array([0, 2, 2]), np.array([1, 0, 4]), (3, len(a)))
    return a @ b.T, a.T @ b, a @ b[0], a[0] @ b.T, gd.stack([a, b]) @ gd.stack([b.T, a.T]), sparse @ b


def _loops(a: gd.Tensor, b: gd.Tensor) -> Any:
    def cell(carry: gd.Tensor, x: gd.Tensor) -> Any:
        return gd.tanh(carry * x + b[0]), gd.sum(carry)

    return gd.scan(cell, a[0], b), gd.scan(cell, a[0], b, length=gd.argmax(a[:, 0]), reverse=True)


def _branches(a: gd.Tensor, b: gd.Tensor) -> Any:
    def step(carry: Any) -> Any:
        i, x = carry
        return i + 1, gd.cond(i % 2 == 0, lambda: gd.sin(x * b[i]), lambda: x + gd.dynamic_slice(a[i], [i], [1]))

    def until(end: int) -> Any:
        return gd.while_loop(lambda carry: carry[0] < end, step, (0, a[0]), max_steps=5)

    return until(0), until(3), until(5), gd.cond(a[0, 0] > 100, lambda: b[gd.argmax(a) + 100], lambda: b[1])


def _checks(a: gd.Tensor, b: gd.Tensor) -> Any:
    gd.check(abs(a) < 100, "too large")
    return a * b


def _linear_algebra(a: gd.Tensor, b: gd.Tensor) -> Any:
    square = a @ a.T + 20 * gd.eye(len(a), dtype=a.dtype)
    return gd.linalg.solve(square, b), gd.linalg.cholesky(square), gd.linalg.lstsq(square, b)[0]


def _factorisations(a: gd.Tensor, b: gd.Tensor) -> Any:
    """Squares, since the sign of a vector is up to the library."""
    square = a @ a.T + 20 * gd.eye(len(a), dtype=a.dtype)
    factors = *gd.linalg.eigh(square), *gd.linalg.svd(a, full_matrices=False), *gd.linalg.qr(b)
    return [x**2 for x in factors], gd.linalg.slogdet(square), gd.linalg.solve_triangular(square, b)


def _shifts(a: gd.Tensor, b: gd.Tensor) -> Any:
    whole, counts = gd.astype(a * 100, gd.int32), gd.astype(b * 20, gd.int32)
    return whole << counts, whole >> counts, a + b


PROGRAMS: dict[str, Callable[[gd.Tensor, gd.Tensor], Any]] = {
    "unary": lambda a, b: [getattr(gd, name)(a) for name in _UNARY.split()],
    "binary": lambda a, b: [getattr(gd, name)(a, b[0]) for name in _BINARY.split()] + [abs(a) ** b],
    "logic": lambda a, b: gd.where((a > 0) & (b > 0) | ~(a < b) ^ (b < 1), a, gd.astype(b > 0, a.dtype)),
    "reductions": lambda a, b: [f(a, axis) for f in (gd.sum, gd.max, gd.min, gd.argmax, gd.argmin) for axis in (0, 1)],
    "running sums": lambda a, b: (gd.cumulative_sum(a, 0), gd.cumulative_sum(b, 1), gd.sum(a * b)),
    "views": lambda a, b: (a.T.reshape(-1), a[::-2, 1:], gd.concat([a, b[:2]]), gd.pad(b, 1), a[:0] * 2),
    "rows": lambda a, b: (a[(i := gd.argmax(b, 0))], a.at[i].set(b[i] * 2), a.at[i].add(b[i])),
    "checks": _checks,
    "sorting": lambda a, b: (gd.sort(a), gd.searchsorted(gd.sort(a[0]), b), gd.topk(b, 3)),
    "shifts": _shifts,
    "products": _products,
    "products in bfloat16": gd.matmul_precision("bfloat16")(_products),
    "loops": _loops,
    "branches and loops that stop": _branches,
    "linear algebra": _linear_algebra,
    "factorisations": _factorisations,
    "draws": lambda a, b: a * gd.random.uniform(a.shape, dtype=a.dtype) + gd.random.uniform(dtype=a.dtype),
}
"""Functions of two matrices that between them use every primitive."""


def with_gradients(program: Callable[..., Any]) -> Callable[..., Any]:
    def total(a: gd.Tensor, b: gd.Tensor) -> Any:
        results = tree.flatten(program(a, b))[0]
        return sum(gd.sum(gd.where(gd.isfinite(x), x, 0)) for x in results if x.dtype.kind == "f"), results

    return gd.grad(total, (0, 1), has_aux=True)


def _check(function: Check) -> Check:
    CHECKS.append(function)
    return function


def _assert_equal(actual: Any, expected: Any, tolerance: float = 0) -> None:
    for got, wanted in zip(tree.flatten(actual)[0], tree.flatten(expected)[0], strict=True):
        got, wanted = gd.asarray(got).numpy(), gd.asarray(wanted).numpy()
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)


def _agreement(name: str, program: Callable[..., Any]) -> Check:
    def check(backend: str) -> None:
        for dtype, tolerance in (("float32", 2e-4), ("float64", 1e-10)):
            a, b = np.random.default_rng(0).normal(size=(2, 7, 19)).astype(dtype)
            results = []
            for function in (with_gradients(program), gd.compile(with_gradients(program), backend=backend)):
                gd.random.seed(0)
                results.append(function(a, b))
            _assert_equal(results[1], results[0], tolerance)

    check.__name__ = f"{name.replace(' ', '_')}_and_gradients"
    return check


CHECKS += [_agreement(name, program) for name, program in PROGRAMS.items()]


@_check
def integers_wrap_and_divide_as_in_numpy(backend: str) -> None:
    def program(a: gd.Tensor, b: gd.Tensor) -> Any:
        return a * b - a, a // b, a % b, a & b | ~a ^ b, a < b, a / b, gd.sum(a), a @ b

    for dtype in ("uint8", "int32", "int64", "uint64"):
        a, b = np.array([[-7, 0, 100, np.iinfo("int64").min], [2, 0, -3, -1]]).astype(dtype)
        _assert_equal(gd.compile(program, backend=backend)(a, b), program(gd.tensor(a), gd.tensor(b)), 1e-15)


@_check
def a_zero_cotangent_hides_nan(backend: str) -> None:
    gradient = gd.compile(gd.grad(lambda x: gd.sum(gd.where(x > 0, gd.sqrt(x), 0))), backend=backend)
    _assert_equal(gradient(np.array([-1.0, 0.0, 4.0])), np.array([0, 0, 0.25]))


@_check
def draws_have_the_same_bits(backend: str) -> None:
    generators = gd.random.Generator(1), gd.random.Generator(1)
    draw = gd.compile(lambda: generators[0].uniform(1000), backend=backend)
    _assert_equal([draw(), draw()], [generators[1].uniform(1000), generators[1].uniform(1000)])


@_check
def updates_are_simultaneous(backend: str) -> None:
    first, second = np.arange(8.0).reshape(2, 2, 2)
    a, b = gd.Variable(first), gd.Variable(second)
    gd.Graph([], [], updates={a: b, b: a.T}).compile(backend)()
    _assert_equal([a, b], [second, first.T])


@_check
def results_snapshots_and_inputs_keep_their_values(backend: str) -> None:
    w, x = gd.Variable(np.zeros(3), trainable=False), np.ones(3)
    step = gd.compile(lambda x: (w.assign(w + x) + 0, x), backend=backend)
    first, snapshot = step(x), w.detach()
    x += 1
    second = step(x)
    w.assign(np.zeros(3))
    _assert_equal([first, snapshot, second, step(x), x], [np.full(3, float(v)) for v in (1, 1, 1, 3, 2, 2, 2, 2)])


@_check
def a_failed_call_changes_nothing_and_a_scan_keeps_its_steps(backend: str) -> None:
    count = gd.Variable(0, trainable=False)
    step = gd.compile(lambda i: (count.assign(count + 1) + 0, gd.arange(3)[i]), backend=backend)
    for call, argument, completed in ((step, np.array(3), None), (step.scan, np.array([0, -3, 3, 0]), 2)):
        with np.testing.assert_raises(IndexError) as caught:
            call(argument)
        _assert_equal([count, getattr(caught.exception, "completed_steps", 0)], [completed or 0] * 2)


@_check
def a_failed_check_is_a_value_error_and_changes_nothing(backend: str) -> None:
    total = gd.Variable(np.zeros(40), trainable=False)

    @gd.compile(backend=backend)
    def step(x: gd.Tensor) -> None:
        total.assign(total + x)
        gd.check(x < 39, "too large")

    step(np.ones(40))
    with np.testing.assert_raises_regex(ValueError, "^too large"):
        step(np.arange(40.0))
    _assert_equal(total, np.ones(40))


@_check
def a_branch_assigns_only_if_it_is_taken_and_nothing_fails(backend: str) -> None:
    total = gd.Variable(np.zeros(40), trainable=False)

    def add(x: gd.Tensor) -> None:
        total.assign(total + x)
        gd.check(total < 39, "too large")

    step = gd.compile(lambda x: gd.cond(x[0] >= 0, add, lambda x: None, x), backend=backend)
    step(np.ones(40))
    step(np.arange(40.0) - 1)
    with np.testing.assert_raises_regex(ValueError, "^too large"):
        step(np.arange(40.0))
    _assert_equal(total, np.ones(40))


@_check
def threads_may_share_a_function(backend: str) -> None:
    total = gd.Variable(np.zeros(500), trainable=False)
    step = gd.compile(lambda x: (total.assign(total + x) is None, x * 2)[1], backend=backend)
    inputs = [np.full(500, float(i)) for i in range(100)]
    with ThreadPoolExecutor(4) as pool:
        _assert_equal(list(pool.map(step, inputs)), [2 * x for x in inputs])
    _assert_equal(total, sum(inputs))


def main(backend: str) -> int:
    failed = 0
    for check in CHECKS:
        try:
            check(backend)
        except Exception:
            failed += 1
            print(f"{check.__name__}:\n{traceback.format_exc()}")
    print(f"{len(CHECKS) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
