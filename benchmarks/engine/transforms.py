"""Time the transforms in graphdl and its peers.

python benchmarks/engine/transforms.py                      everything
python benchmarks/engine/transforms.py hessian --seconds 1  one row

"blocks" compares graphdl with itself, with and without `rematerialize`. "trees" is a training step on 32 trees, on one
core.
"""

from collections.abc import Callable
from typing import Any

import contest
import numpy as np
import transform_tasks as tasks

from graphdl.base import tree

CONTENDERS = {
    "clipped_gradients": ["graphdl", "jax", "torch", "torch-compile"],
    "jacobian": ["graphdl", "jax", "jax-forward", "torch", "torch-compile"],
    "hessian": ["graphdl", "jax", "torch", "torch-compile"],
    "hmc": ["graphdl", "jax", "torch", "torch-compile"],
    "blocks": ["graphdl", "graphdl-rematerialize", "graphdl-eager", "graphdl-eager-rematerialize"],
    "trees": ["graphdl", "dynet", "torch"],
}
Run = Callable[[], Any]


def with_graphdl(name: str, form: str) -> Run:
    import graphdl as gd

    def repeat(step: Any, carry: Any, count: int) -> Any:
        return gd.scan(lambda carry, _: (step(carry), None), carry, length=count)[0]

    library = tasks.Library(gd, gd.grad, gd.vmap, gd.jacobian, gd.hessian, repeat, gd.rematerialize)
    function, arguments = (tasks.rematerialized_blocks if "rematerialize" in form else getattr(tasks, name))(library)
    function, arguments = function if "eager" in form else gd.compile(function), tree.map_leaves(gd.tensor, arguments)
    return lambda: function(*arguments)


def with_jax(name: str, form: str) -> Run:
    import jax

    def repeat(step: Any, carry: Any, count: int) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, carry: step(carry), carry)

    jacobian = jax.jacfwd if form == "forward" else jax.jacrev
    library = tasks.Library(jax.numpy, jax.grad, jax.vmap, jacobian, jax.hessian, repeat, jax.checkpoint)
    function, arguments = getattr(tasks, name)(library)
    function, arguments = jax.jit(function), tree.map_leaves(jax.numpy.asarray, arguments)
    return lambda: jax.block_until_ready(function(*arguments))


def with_torch(name: str, form: str) -> Run:
    import torch
    from torch import func

    def repeat(step: Any, carry: Any, count: int) -> Any:
        for _ in range(count):
            carry = step(carry)
        return carry

    library = tasks.Library(torch, func.grad, func.vmap, func.jacrev, func.hessian, repeat, lambda block: block)
    function, arguments = getattr(tasks, name)(library)
    function, arguments = torch.compile(function) if form else function, tree.map_leaves(torch.asarray, arguments)
    return lambda: function(*arguments)


def on_trees(library: str) -> contest.Entry:
    import transform_trees
    from sequence_tasks import sentiment

    batches = np.arange(192).reshape(-1, 32)
    train = getattr(transform_trees, f"in_{library}")(sentiment(batches.size))

    def run() -> None:
        for batch in batches:
            train(batch)  # each library draws its own weights, so there is nothing to compare

    return contest.Entry(run, len(batches))


def prepare(contender: str, name: str) -> contest.Entry:
    library, _, form = contender.partition("-")
    return on_trees(library) if name == "trees" else contest.Entry(LIBRARIES[library](name, form))


LIBRARIES = {"graphdl": with_graphdl, "jax": with_jax, "torch": with_torch}

if __name__ == "__main__":
    contest.main(__doc__, CONTENDERS, CONTENDERS.__getitem__, prepare, on_one_core=["trees"])
