"""Oracles for the transforms."""

import numpy as np

import graphdl as gd
from graphdl.base import tree


def looped(function):
    """What `vmap` should equal."""

    def loop(*batches):
        rows = [function(*(gd.asarray(x)[i] for x in batches)) for i in range(len(batches[0]))]
        columns = zip(*(tree.flatten(row)[0] for row in rows))
        return tree.unflatten(tree.flatten(rows[0])[1], [gd.stack(column) for column in columns])

    return loop


def assert_close(actual, expected):
    (ours, structure), (theirs, wanted) = tree.flatten(actual), tree.flatten(expected)
    assert structure == wanted
    for a, b in zip(ours, theirs):
        np.testing.assert_allclose(gd.asarray(a).numpy(), gd.asarray(b).numpy(), atol=1e-10, strict=True)
