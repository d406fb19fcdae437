"""Compiled kernels, shared between programs."""

from __future__ import annotations

from typing import Any

import cupy

from .expressions import ARITHMETIC
from .graphs import recording
from .products import TILES
from .scatters import SORTING
from .table import LOOKING_UP

PRELUDE = ARITHMETIC + LOOKING_UP + SORTING + TILES

# Eager ops round after every product, so compiled ones do. Warning 177 is about indices that no operand needs.
OPTIONS = ("--std=c++17", "--fmad=false", "--diag-suppress=177")

_KEPT_FUNCTIONS = 4096
_functions: dict[str, Any] = {}


def functions_for(sources: dict[str, str]) -> dict[str, Any]:
    """The compiled kernels by name. Those that no earlier program has left are compiled together."""
    with recording:  # waiting for the device would spoil a graph that is being recorded
        if len(_functions) > _KEPT_FUNCTIONS:
            # CuPy remembers every module too. Once it forgets, a module lasts only as long as a program uses it.
            cupy.cuda.runtime.deviceSynchronize()
            _functions.clear()
            cupy.clear_memo()
        if missing := {name: text for name, text in sources.items() if name not in _functions}:
            module = cupy.RawModule(code=PRELUDE + "".join(missing.values()), options=OPTIONS)
            _functions.update({name: module.get_function(name) for name in missing})
        return {name: _functions[name] for name in sources}
