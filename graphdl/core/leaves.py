"""Leaves: the tensors where the tape begins, and the gradients that wait on them."""

from typing import Any

import numpy as np

from ..base.errors import GradientError, located
from ..base.interrupts import uninterrupted
from ..devices.discovery import accelerators
from ..node import BROADCAST_TO
from ..state import clock
from .context import modes
from .dispatch import apply, asarray
from .flags import GRAD, PLACED, SYMBOLIC
from .lifting import value_of
from .pieces import Pieces
from .placement import copy_from_library, refuse_sharing, to
from .tensor import Operand, Tensor, awaits_gradient, is_from_variable, is_symbolic, symbolic


def tensor(data: Operand, dtype: Any = None, *, requires_grad: bool = False, device: str | None = None) -> Tensor:
    """A tensor that holds a copy of `data`.

    Parameters
    ----------
    data : array_like
        A number, nested lists, an array or a tensor.
    dtype : dtype, optional
        As in NumPy, by default an array keeps its own, and Python's floats and integers become float64 and int64.
    requires_grad : bool
        Whether it is a new leaf, on whose ``.grad`` a backward pass leaves a gradient.
    device : str, optional
        "cpu" or "cuda". By default a tensor stays where it is, and other data goes to `gd.default_device()`.

    Examples
    --------
    >>> gd.tensor([[1.0, 2.0]], "float32")
    Tensor([[1., 2.]], dtype=float32)
    """
    result = asarray(data, dtype)
    is_new = result is not data and not result._flags
    if device is not None:
        result = to(result, device)
    elif is_new and not modes.trace:
        result._flags = PLACED  # the common case: it lies where it should
    elif not modes.trace and not is_symbolic(result):
        result = to(result, str(result.device))
    if not requires_grad:
        return result
    if result.dtype.kind != "f":
        raise located(TypeError, f"only floats carry a gradient, not {result.dtype}; pass dtype='float32'")
    if modes.differentiating is not None and awaits_gradient(result):
        raise located(GradientError, "a new leaf would cut the gradient that is being taken; pass data.detach()")
    if modes.trace:
        return symbolic(value_of(result), requires_grad=True)  # so that the trace knows the leaf as its own
    return Tensor(result._value, result._flags & (SYMBOLIC | PLACED) | GRAD)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that holds a copy of another library's array, on that array's device unless `device` says otherwise.

    A tensor never changes, so it cannot share that array's memory: `copy` may be True or None, and not False.
    """
    if isinstance(x, Tensor):
        return tensor(x, device=device)
    refuse_sharing(copy)
    return to(copy_from_library(x), device)


def is_leaf(x: Tensor) -> bool:
    """Whether `x` has no history: it is a Variable, or was made from data."""
    return x._origin is None


def conform(value: Operand, like: Tensor, use: str) -> Tensor:
    """`value` in the dtype and on the device of `like`, whose shape it must have unless it is a scalar."""
    new = asarray(value, like.dtype if type(value) is int and like.dtype.kind in "iu" else None)
    if new.dtype != like.dtype and not np.can_cast(new.dtype, like.dtype, "same_kind"):
        raise located(TypeError, f"{use}: {new.dtype} values do not fit dtype {like.dtype}; convert with gd.astype")
    if new.shape not in (like.shape, ()):
        raise located(ValueError, f"{use}: got shape {new.shape} for shape {like.shape}; {_cure(new, like)}")
    if accelerators and not modes.trace and not is_symbolic(new):
        new = to(new, like.device)
    new = asarray(new, like.dtype)
    return new if new.shape == like.shape else apply(BROADCAST_TO, new, shape=like.shape)


def _cure(value: Tensor, like: Tensor) -> str:
    if value.shape == like.shape[::-1]:
        return "transpose the value with .T (PyTorch keeps a weight as (out, in), and graphdl as (in, out))"
    if [size for size in value.shape if size != 1] == [size for size in like.shape if size != 1]:
        return "reshape the value"
    if sorted(value.shape) == sorted(like.shape):
        return "transpose the value's axes with gd.permute_dims"
    return "the shapes must be equal, unless the value is a scalar"


def get_grad(x: Tensor) -> Any:
    """The pending gradient of a leaf: None, a tensor, or `Pieces` that are not yet summed."""
    may_have_one = x.requires_grad or is_from_variable(x)
    return modes.trace.get_grad(x) if modes.trace and may_have_one else x._grad


def set_grads(gradients: list[tuple[Tensor, Any]]) -> None:
    """Set all these pending gradients or, if Ctrl-C comes between, none."""
    before = [] if modes.trace else [(x, x._grad) for x, _ in gradients]
    try:
        for x, gradient in gradients:
            set_grad(x, gradient)
    except BaseException:
        with uninterrupted():
            for x, gradient in before:
                x._grad = gradient
            clock.tick()
        raise


def set_grad(x: Tensor, gradient: Any) -> None:
    if modes.trace:
        modes.trace.set_grad(x, gradient)
        return
    changed = type(gradient) is not type(x._grad) or type(gradient) is Pieces  # programs count the rows
    x._grad = gradient
    if changed:
        clock.tick()
