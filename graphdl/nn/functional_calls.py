"""Calling a module with other values in place of its Variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base.errors import located
from ..core import Operand, conform, modes, using
from .module import Module, variables_of


def functional_call(module: Module, weights: Mapping[str, Operand], /, *args: Any, **kwargs: Any) -> Any:
    """Call a module as if its Variables held other values, to which the gradient then goes.

    The module does not change, so other threads may use it meanwhile. It may not assign a Variable that is replaced.

    Parameters
    ----------
    module : Module
        What to call.
    weights : dict
        Arrays by the names of `named_parameters()` or `state_dict()`. Variables that are not named act as usual.
    *args, **kwargs
        The arguments of the call.

    Examples
    --------
    >>> layer = nn.Linear(2, 1, bias=False)
    >>> nn.functional_call(layer, {"weight": [[1.0], [10.0]]}, [2.0, 3.0]).tolist()
    [32.0]
    """
    if not isinstance(weights, Mapping):
        cure = "pass dict(module.named_parameters()), or a dict with some of those names"
        raise located(TypeError, f"functional_call: the weights are a {type(weights).__name__}; {cure}")
    variables = variables_of(module)
    if unknown := [name for name in weights if name not in variables]:
        raise located(ValueError, f"functional_call: the module has no {unknown}; its names are {list(variables)}")
    values = {variables[name]: conform(x, variables[name], f"functional_call: {name}") for name, x in weights.items()}
    with using(stand_ins=modes.stand_ins | values):
        return module(*args, **kwargs)
