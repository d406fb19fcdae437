"""The functions under test, and the decorator that gives one a case."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

from graphdl import linalg, ops
from graphdl.ops import indexing, selecting

FUNCTIONS = {name: getattr(module, name) for module in (linalg, ops) for name in module.__all__}
FUNCTIONS |= {f"linalg.{name}": getattr(linalg, name) for name in ("diagonal", "outer", "trace")}
FUNCTIONS |= {"getitem": indexing.getitem, "update_at": indexing.update_at, "extreme_at": selecting.extreme_at}

_SPELLINGS = {"sigmoid": "expit", "log_sigmoid": "log_expit", "lgamma": "gammaln"}


class Case(NamedTuple):
    function: Callable
    reference: Callable
    call: Callable  # Draw -> (args, kwargs)
    ulps: float = 32
    is_brief: bool = False  # a few ops with cases of their own, so that fewer examples do


CASES = {}


def call(*args, **kwargs):
    return args, kwargs


def namesake(name):
    if name.startswith("linalg."):
        return getattr(np.linalg, name.removeprefix("linalg."))
    name = _SPELLINGS.get(name, name)
    return next((getattr(home, name) for home in (np, np.linalg, scipy.special) if hasattr(home, name)), None)


def case(*names, reference=None, function=None, ulps=32, brief=False):
    def register(draw_call):
        for name in names:
            own = function or FUNCTIONS[name]
            CASES[name] = Case(own, reference or namesake(name), draw_call, ulps, brief)
        return draw_call

    return register


def widened(function):
    """SciPy has no loops for integers, and picks a float for them by rules of its own."""
    return lambda x, **kwargs: function(np.asarray(x, None if np.result_type(x).kind == "f" else float), **kwargs)
