"""Turns a PyTorch state dict into one of ours. Each layer converts its own arrays, in `_from_torch`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base.errors import located
from ..core import Operand, Tensor, Variable, asarray
from ..ops.shapes import moveaxis, reshape

_CALLER = "load_torch_state_dict"
_OPTIONAL = "num_batches_tracked"  # older files lack it


def converted(places: list[tuple[str, Any, Any]], arrays: Mapping[str, Operand]) -> dict[Variable, Tensor]:
    """The new value of each Variable. `places` has each object in a model, with its name and the module it is in."""
    variables = {name: x for name, x, _ in places if isinstance(x, Variable)}
    given = {variables[name] for name in arrays if name in variables}  # a file may hold a tied weight only once
    missing = [name for name, x in variables.items() if x not in given and not name.endswith(_OPTIONAL)]
    extra = [name for name in arrays if name not in variables]
    if missing or extra:
        raise located(ValueError, f"{_CALLER}: missing names {missing}, unexpected names {extra}")
    flattened = _flattened_channels(places)
    values: dict[Variable, Tensor] = {}
    for name, variable, owner in places:
        if not isinstance(variable, Variable) or name not in arrays:
            continue
        theirs = asarray(arrays[name]).detach()
        value = owner._from_torch(name.rpartition(".")[2], theirs)
        if value.shape != variable.shape:
            raise located(
                ValueError,
                f"{_CALLER}: {name} has shape {theirs.shape}, which converts to {value.shape}, and the "
                f"{type(owner).__name__} here needs {variable.shape}",
            )
        if variable in flattened:
            channels = reshape(value, (flattened[variable], -1, *value.shape[1:]))
            value = reshape(moveaxis(channels, 0, 1), value.shape)
        if not np.array_equal(values.setdefault(variable, value).numpy(), value.numpy(), equal_nan=True):
            raise located(ValueError, f"{_CALLER}: {name} is tied to an earlier weight here, but their values differ")
    return values


def _flattened_channels(places: list[tuple[str, Any, Any]]) -> dict[Variable, int]:
    """The weights whose rows stand for a flattened image, with its channels, which PyTorch flattens first.

    Layers are taken to run in the order of their definition. One of the user's own may reorder the axes itself.
    """
    found: dict[Variable, int] = {}
    channels, is_flat = 0, False
    for _, layer, _ in places:
        inside = [x for _, x, owner in places if owner is layer and callable(x)] if channels and callable(layer) else ()
        if not callable(layer) or inside:
            continue
        if not getattr(layer, "__module__", "").startswith("graphdl."):
            channels = 0
        elif hasattr(layer, "out_channels"):
            channels, is_flat = layer.out_channels, False
        elif hasattr(layer, "start_dim"):
            channels, is_flat = channels if (layer.start_dim, layer.end_dim) == (1, -1) else 0, True
        elif channels:
            is_dense = hasattr(layer, "in_features")
            for _, x, owner in places:
                if is_flat and owner is layer and isinstance(x, Variable) and x.ndim == 1 + is_dense:
                    found |= {x: channels} if len(x) % channels == 0 else {}
            channels = 0 if is_dense else channels
    return found
