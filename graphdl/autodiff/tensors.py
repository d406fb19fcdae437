"""Gradients of tensors that are already computed: `gradients` returns them, and `backward` stores them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ..base.errors import GradientError, located
from ..core import (
    Operand,
    Record,
    Tensor,
    asarray,
    get_grad,
    is_from_variable,
    is_leaf,
    is_symbolic,
    modes,
    no_grad,
    set_grads,
    slot,
)
from ..devices.discovery import accelerators
from ..ops.cotangents import Cotangent, add_cotangents, dense
from ..ops.creation import ones_like, zeros_like
from .eager_walk import ArrayWalk, as_cotangent
from .walk import Seeds, Tape, needs_no_tensors


def gradients(cost: Tensor, sources: Sequence[Tensor], gradient: Operand | None = None) -> list[Tensor]:
    """The gradient of a tensor that is already computed, as a list with an entry a source. No `.grad` changes.

    Parameters
    ----------
    cost : Tensor
        A scalar, with data or built on placeholders.
    sources : list of Tensor
        Variables, or any tensors on the way to `cost`. One that `cost` does not depend on gets zeros.
    gradient : array in the shape of `cost`, optional
        For a `cost` that is no scalar, the factor of each of its elements.

    Examples
    --------
    >>> w = gd.Variable([1.0, 2.0])
    >>> gd.gradients(gd.sum(w * w), [w])[0].tolist()
    [2.0, 4.0]
    """
    if isinstance(sources, Tensor):
        raise located(TypeError, "gradients: pass a list of tensors, as in gd.gradients(cost, [w])")
    sources = list(sources)
    thawed = [x for x in sources if not getattr(x, "frozen", False)] or sources  # frozen weights among them get zeros
    if not all(isinstance(x, Tensor) and x.requires_grad for x in [cost, *thawed]):
        raise located(
            GradientError,
            "gradients: the cost and every source must carry a gradient, that is, come from a trainable Variable, "
            "a float placeholder or requires_grad=True, outside gd.no_grad()",
        )
    cost = cost._read()
    return gradients_on(Tape([cost]), [(cost, as_seed(cost, gradient, "gradients"))], sources)


def gradients_on(tape: Tape, seeds: list[tuple[Tensor, Tensor]], sources: Sequence[Tensor]) -> list[Tensor]:
    """A whole cotangent for each source: zeros for one that the seeds do not reach."""
    found = tape.pull_back(seeds, {slot(x) for x in sources})
    for output, _ in seeds:
        if type(output._origin) is Record:
            output._origin.is_walked = True
    return [asarray(dense(found[slot(x)])) if slot(x) in found else zeros_like(x) for x in sources]


def backward(output: Tensor, gradient: Operand | None = None, *, inputs: Iterable[Tensor] | None = None) -> None:
    """Add the gradient of this scalar to `.grad` of every Variable, and every other leaf, that it came from.

    Parameters
    ----------
    gradient : array in the shape of this tensor, optional
        For a tensor that is no scalar, the factor of each of its elements.
    inputs : iterable of Tensor, optional
        The only leaves that get a gradient, such as the parameters of one of two networks.
    """
    _check_has_gradient(output)
    output = output._read()
    with no_grad():
        seeds = [(output, as_seed(output, gradient, "backward"))]
        if inputs is None and needs_no_tensors(seeds):  # no tape need be collected first
            found = {x: as_cotangent(g, x) for x, g in ArrayWalk().pull_back(seeds).items()}
        else:
            found = _leaf_cotangents(seeds, inputs)
        totals = [(x, add_cotangents(get_grad(x), g.detach())) for x, g in found.items()]
    # An optimiser can use a gradient in pieces.
    set_grads([(x, total if is_from_variable(x) else dense(total)) for x, total in totals])


def _leaf_cotangents(seeds: Seeds, inputs: Iterable[Tensor] | None) -> dict[Tensor, Cotangent]:
    tape = Tape([output for output, _ in seeds], modes.trace.tape_floor if modes.trace else 0)
    if not all(isinstance(key, Tensor) for key in tape.leaves):
        raise outside_gradient()
    found = tape.pull_back(seeds, set(tape.leaves) if inputs is None else _as_leaves(inputs))
    for entry in tape.records:
        entry.is_walked = True
    return found


def as_seed(output: Tensor, gradient: Operand | None, caller: str) -> Tensor:
    """The cotangent that a walk from `output` starts with: `gradient`, or 1 for a scalar."""
    if output.dtype.kind != "f":
        raise located(TypeError, f"{caller}: only floats have a gradient, and the result is {output.dtype}")
    if gradient is None:
        if output.size != 1:
            raise located(ValueError, f"{caller}: the result must be a scalar, not of shape {output.shape}; sum it")
        return (
            ones_like(output)
            if accelerators
            else Tensor(np.ones(output.shape, output.dtype) if output.shape else output.dtype.type(1))
        )
    seed = asarray(gradient, output.dtype)
    if seed.shape != output.shape:
        raise located(ValueError, f"{caller}: the gradient has shape {seed.shape} but the result {output.shape}")
    return seed.to(output.device)


def outside_gradient() -> GradientError:
    return located(
        GradientError,
        "backward() in traced code reaches a tensor that was computed outside it from something trainable; "
        "pass x.detach(), or move that computation inside",
    )


def _check_has_gradient(output: Tensor) -> None:
    if not output.requires_grad:
        raise located(
            GradientError,
            "backward: this tensor has no gradient; it must be computed, outside gd.no_grad(), "
            "from a Variable or a tensor made with requires_grad=True",
        )
    if is_symbolic(output) and not modes.trace:
        raise located(GradientError, "backward needs data; on placeholders use gd.gradients(cost, variables)")


def _as_leaves(inputs: Tensor | Iterable[Tensor]) -> set[Tensor]:
    given = [inputs] if isinstance(inputs, Tensor) else inputs
    leaves = [x for x in given if not getattr(x, "frozen", False)]  # `parameters()` lists frozen weights too
    if not all(isinstance(x, Tensor) and is_leaf(x) and x.requires_grad for x in leaves):
        raise located(GradientError, "backward: inputs must be trainable Variables, or leaves with requires_grad")
    return set(leaves)
