"""Runs a random program eagerly and compiled, and holds the results against each other."""

import functools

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


def tracked_outcome(program):
    """The outcome with nothing compiled, and the bounds on its rounding."""
    with Bounds().tracking() as bounds, gd.no_compile():
        return outcome(program), bounds


def check(program, backends=("numpy", "llvm")):
    expected, bounds = tracked_outcome(program)
    ways = {backend: functools.partial(gd.compile, backend=backend) for backend in backends}
    ways["define-by-run"] = lambda step: step
    for way, wrap in ways.items():
        for i, (actual, value) in enumerate(zip(outcome(program, wrap), expected, strict=True)):
            assert_within(np.asarray(actual), np.asarray(value), bounds.radius(value), f"{way}, result {i}")
