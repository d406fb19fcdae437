"""Runs a random program eagerly and compiled, and holds the results against each other."""

import numpy as np

import graphdl as gd
from support.rounding import Bounds, assert_within


def outcome(program, wrap=lambda f: f):
    """The results of a call, or of two if there is state, and what the Variables then hold."""
    step, arguments, variables = program.instantiate()
    step = wrap(step)
    gd.random.seed(0)
    results = [x for _ in range(2 if variables else 1) for x in step(*arguments)]
    for given_array, original in zip(arguments, program.instantiate()[1]):
        assert given_array.tobytes() == original.tobytes(), "an argument was written to"
    return [gd.asarray(x)._value for x in (*results, *variables)]


def may_multiply_zero_by_infinity_in_a_loop(program, expected, actual):
    """The one documented difference: see "Loops" in docs/graphs.md."""
    source = repr(program)
    if "derivatives(" not in source or not any("gd.scan" in line and " @ " in line for line in source.splitlines()):
        return False
    if np.asarray(actual).dtype.kind != "f" or not (np.isnan(actual) & ~np.isnan(expected)).any():
        return False
    try:
        with gd.stop_at_non_finite():
            return not all(np.isfinite(x).all() for x in (*outcome(program), *program.instantiate()[1]))
    except FloatingPointError:
        return True


def check(program, backends=("numpy", "llvm")):
    with Bounds().tracking() as bounds:
        expected = outcome(program)
    for backend in backends:
        found = outcome(program, lambda step, backend=backend: gd.compile(step, backend=backend))
        assert len(found) == len(expected)
        for i, (actual, value) in enumerate(zip(found, expected)):
            if may_multiply_zero_by_infinity_in_a_loop(program, value, actual):
                actual = np.where(np.isnan(actual), value, actual)
            assert_within(np.asarray(actual), np.asarray(value), bounds.radius(value), f"{backend}, result {i}")
