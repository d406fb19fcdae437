"""Turns a PyTorch state dict into one of ours. Each layer converts its own arrays, in `_from_torch`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import dtypes
from ..base.errors import located
from ..core import Operand, Tensor, Trace, Variable, asarray, parameter
from ..node import Type
from ..ops.shapes import moveaxis, reshape

_CALLER = "load_torch_state_dict"
_OPTIONAL = "num_batches_tracked"  # older files lack it

Places = list[tuple[str, Any, Any]]
"""Each object in a model, with its name and the module that it is in."""


def converted(places: Places, arrays: Mapping[str, Operand], flattened: list["Flattening"]) -> dict[Variable, Tensor]:
    """The new value of each Variable."""
    if not isinstance(arrays, Mapping):
        raise located(
            TypeError,
            f"{_CALLER}: pass a dict of arrays, as safetensors.numpy.load_file gives, not {type(arrays).__name__}",
        )
    variables = {name: x for name, x, _ in places if isinstance(x, Variable)}
    given = {variables[name] for name in arrays if name in variables}  # a file may hold a tied weight only once
    missing = [name for name, x in variables.items() if x not in given and not name.endswith(_OPTIONAL)]
    extra = [name for name in arrays if name not in variables]
    if missing or extra:
        raise located(ValueError, f"{_CALLER}: missing names {missing}, unexpected names {extra}")
    channels = {weight: x.channels for x in flattened for weight in x.weights}
    values: dict[Variable, Tensor] = {}
    for name, variable, owner in places:
        if not isinstance(variable, Variable) or name not in arrays:
            continue
        theirs = _as_tensor(arrays[name])
        value = owner._from_torch(name.rpartition(".")[2], theirs)
        if value.shape != variable.shape:
            raise located(
                ValueError,
                f"{_CALLER}: {name} has shape {theirs.shape}, which converts to {value.shape}, and the "
                f"{type(owner).__name__} here needs {variable.shape}",
            )
        if variable in channels:
            value = reshape(moveaxis(reshape(value, (channels[variable], -1, *value.shape[1:])), 0, 1), value.shape)
        if not np.array_equal(values.setdefault(variable, value).numpy(), value.numpy(), equal_nan=True):
            raise located(ValueError, f"{_CALLER}: {name} is tied to an earlier weight here, but their values differ")
    return values


def _as_tensor(x: Operand) -> Tensor:
    """Many files hold bfloat16, which float32 holds exactly."""
    is_narrow = isinstance(x, np.ndarray) and x.dtype.name == "bfloat16"
    return asarray(np.asarray(x, np.float32) if is_narrow else x).detach()


class Flattening(NamedTuple):
    """Weights whose rows stand for an image that `layer` has flattened. PyTorch flattens its `channels` first."""

    layer: Any
    channels: int
    weights: list[Variable]


def flattenings(places: Places) -> list[Flattening]:
    """Layers are taken to run in the order of their definition, except a `Flatten` that is a plain attribute."""
    holders = {id(owner) for _, x, owner in places if callable(x) and x is not owner}
    layers = [(x, owner) for _, x, owner in places if callable(x) and id(x) not in holders]
    loose = next((x for x, owner in layers if _joins_all_axes(x) and not hasattr(owner, "layers")), None)
    found: list[Flattening] = []
    channels, rank, flatten = 0, 0, None
    for layer, _ in layers:
        own = [x for _, x, owner in places if owner is layer and isinstance(x, Variable)]
        if hasattr(layer, "out_channels") and hasattr(layer, "kernel_size"):
            channels, rank, flatten = layer.out_channels, len(layer.kernel_size), None
        elif not channels:
            continue
        elif hasattr(layer, "start_dim"):
            channels, flatten = channels if _joins_all_axes(layer) else 0, layer
        elif not getattr(layer, "__module__", "").startswith("graphdl."):
            channels = channels if flatten or _keeps_channels_last(layer, channels, rank) else 0
        elif hasattr(layer, "in_features"):
            if flatten or loose:
                found.append(Flattening(flatten or loose, channels, [layer.weight]))
            channels = 0
        elif any(x.ndim > 1 for x in own):  # such as a recurrent layer, whose features PyTorch has last too
            channels = 0
        elif vectors := [x for x in own if x.ndim == 1 and len(x) > 1]:  # a norm, or slopes
            if flatten or (loose and rank == 2 and type(layer).__name__ == "BatchNorm1d"):
                found.append(Flattening(flatten or loose, channels, vectors))
            else:
                channels = len(vectors[0])  # it knows better, as after branches that were joined
    return [x for x in found if 1 < x.channels < len(x.weights[0]) and len(x.weights[0]) % x.channels == 0]


def _joins_all_axes(layer: Any) -> bool:
    return hasattr(layer, "start_dim") and (layer.start_dim, layer.end_dim) in ((1, -1), (1, 3), (-3, -1))


def _keeps_channels_last(layer: Any, channels: int, rank: int) -> bool:
    """A layer of the user's own may be an activation, or may reorder the axes itself. A trace with no data tells."""
    shape = (1, *(4 * channels + 4,) * rank, channels)
    try:
        with Trace(compiling=True).active():
            result = layer(parameter(Type(shape, dtypes.float32)))
        return bool(result.ndim == len(shape) and result.shape[-1] == channels)
    except Exception:  # it may want any other input
        return False
