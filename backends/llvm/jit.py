"""Turns kernels into machine code, once: equal kernels share their code for as long as something uses it."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from graphdl.backend import new_lock

from ..lowering import Kernel
from .emitter import Emitter, Work
from .engine import Engine
from .ir import Module
from .loops import emit_elementwise, emit_reduction
from .matmul import emit_matmul
from .target import Target
from .transpose import emit_transpose, is_transpose

_RECENT_PROGRAMS = 32


@dataclass(eq=False)
class Code:
    address: int
    work: Work
    scratch_size: int  # in bytes, for each thread that runs it
    engine: Engine  # owns the memory at `address`


_lock = new_lock()
_alive: weakref.WeakValueDictionary[tuple[Target, Kernel], Code] = weakref.WeakValueDictionary()
_recent: deque[list[Code]] = deque(maxlen=_RECENT_PROGRAMS)  # so that a model's clone finds its kernels
_modules_built = 0

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def modules_built() -> int:
    """How often this process has run LLVM on kernels."""
    return _modules_built


def generate(kernels: Iterable[Kernel], target: Target) -> tuple[Module, list[Work]]:
    """The IR for `kernels`, as functions named kernel0, kernel1, ..."""
    module, works = Module(), []
    for i, kernel in enumerate(kernels):
        if kernel.root is None:
            emit = emit_transpose if is_transpose(kernel, target) else emit_elementwise
        else:
            emit = emit_matmul if kernel.root == "matmul" else emit_reduction
        works.append(emit(Emitter(module, f"kernel{i}", kernel, target)))
    return module, works


def machine_code(kernels: Iterable[Kernel], target: Target) -> dict[Kernel, Code]:
    global _modules_built
    with _lock:
        known = {kernel: _alive.get((target, kernel)) for kernel in kernels}
        found = {kernel: code for kernel, code in known.items() if code}
        if missing := [kernel for kernel in known if kernel not in found]:
            module, works = generate(missing, target)
            engine = Engine(str(module), target)
            _modules_built += 1
            for i, (kernel, work) in enumerate(zip(missing, works)):
                name = f"kernel{i}"
                code = Code(engine.address(name), work, module.functions[name].scratch_size, engine)
                found[kernel] = _alive[target, kernel] = code
            _recent.append(list(found.values()))
        return found
