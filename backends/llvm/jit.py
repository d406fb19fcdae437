"""Turns kernels into machine code, which they share for as long as something uses it.

Kernels that differ only in their numbers are a family. The first of a family gets code for exactly its numbers. A later
one gets general code, which takes the numbers that were seen to differ at run time, and so serves further ones too.
"""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple

from graphdl.backend import inner_lock

from ..lowering import Kernel
from .emitter import Emitter, Work
from .engine import Engine
from .ir import Module
from .loops import emit_elementwise, emit_reduction
from .matmul import emit_matmul
from .sizes import Derivation, Size, with_numbers
from .target import Target
from .transpose import emit_transpose, is_transpose

_RECENT_PROGRAMS = 32
_MOST_FAMILIES = 2048
_REMEMBERED_MEMBERS = 16
_LONG_LOOP = 32  # a flat loop of this many elements gains nothing from knowing its length

Numbers = tuple[int, ...]
Pattern = tuple[int | None, ...]
"""A kernel's numbers, with None for those that its code takes at run time."""


class Code:
    """The machine code of one function. It has an address once its module is built."""

    address: int
    engine: Engine  # owns the memory at `address`
    nbytes: int  # its share of the engine's memory

    def __init__(self, module: Module, kernel: Kernel, numbers: Numbers, pattern: Pattern, target: Target) -> None:
        self.name, self.pattern = f"kernel{len(module.functions)}", pattern
        self._derivation = derivation = Derivation(numbers)
        given = (Size(derivation, i) if n is None else n for i, n in enumerate(pattern))
        emitter = Emitter(module, self.name, with_numbers(kernel, lambda _: next(given)), target)
        needed = [*_emit(emitter), emitter.function.scratch_size, *emitter.function.sizes]
        self._needed = [derivation.position(number) for number in needed]

    def call_for(self, numbers: Numbers) -> Call | None:
        """How to run it for a kernel of its family, if it can serve that one."""
        values = None if _differences(self.pattern, numbers) else self._derivation.replay(numbers)
        if values is None:
            return None
        units, cycles, scratch_size, *sizes = (values[i] for i in self._needed)
        return Call(self, Work(units, cycles), scratch_size, [(n + 2**63) % 2**64 - 2**63 for n in sizes])


class Call(NamedTuple):
    code: Code
    work: Work
    scratch_size: int  # in bytes, for each thread that runs it
    sizes: list[int]  # the words that follow its operands


class _Family:
    def __init__(self) -> None:
        self.codes: weakref.WeakValueDictionary[int, Code] = weakref.WeakValueDictionary()
        self.members: deque[tuple[Numbers, Pattern]] = deque(maxlen=_REMEMBERED_MEMBERS)  # those that needed new code


_lock = inner_lock()
_families: OrderedDict[tuple[Target, Kernel], _Family] = OrderedDict()  # the most recently used last
_recent: deque[list[Call]] = deque(maxlen=_RECENT_PROGRAMS)  # so that a model's clone finds its kernels
_serial_numbers = itertools.count()
_modules_built = 0


def modules_built() -> int:
    """How often this process has run LLVM on kernels."""
    return _modules_built


def _emit(emitter: Emitter) -> Work:
    kernel = emitter.kernel
    if kernel.root is None:
        return emit_transpose(emitter) if is_transpose(kernel, emitter.target) else emit_elementwise(emitter)
    return emit_matmul(emitter) if kernel.root == "matmul" else emit_reduction(emitter)


def generate(kernels: Iterable[Kernel], target: Target) -> Module:
    """The IR for exactly `kernels`, as functions named kernel0, kernel1, ..."""
    module = Module()
    for i, kernel in enumerate(kernels):
        _emit(Emitter(module, f"kernel{i}", kernel, target))
    return module


def could_be_faster(kernel: Kernel, code: Code) -> bool:
    """Whether code for exactly this kernel might beat `code`."""
    return None in code.pattern and not _is_long_loop(kernel)


def _is_long_loop(kernel: Kernel) -> bool:
    consecutive = all(access.strides in ((0,), (1,)) for access in kernel.accesses)
    return kernel.root is None and len(kernel.shape) == 1 and kernel.shape[0] >= _LONG_LOOP and consecutive


def _differences(pattern: Pattern, numbers: Numbers) -> int:
    return sum(old is not None and old != new for old, new in zip(pattern, numbers))


def _family_of(kernel: Kernel, target: Target) -> tuple[_Family, Numbers]:
    numbers: list[int] = []
    key = target, with_numbers(kernel, numbers.append)
    family = _families[key] = _families.pop(key, _Family())
    if len(_families) > _MOST_FAMILIES:
        _families.popitem(last=False)
    return family, tuple(numbers)


def _pattern_for(numbers: Numbers, relatives: list[tuple[Numbers, Pattern]]) -> Pattern:
    """Leave open what the nearest relative left open, and what differs from it."""
    _, nearest = min(reversed(relatives), key=lambda old: _differences(old[0], numbers), default=(numbers, numbers))
    return tuple(new if old == new else None for old, new in zip(nearest, numbers))


def _served(kernel: Kernel, numbers: Numbers, codes: Iterable[Code], exact: bool) -> Call | None:
    usable = [code for code in codes if not (exact and could_be_faster(kernel, code))]
    usable.sort(key=lambda code: code.pattern.count(None))
    return next(filter(None, (code.call_for(numbers) for code in usable)), None)


def machine_code(kernels: Iterable[Kernel], target: Target, exact: bool = False) -> dict[Kernel, Call]:
    """With `exact`, no kernel gets general code that might be slower than its own."""
    with _lock:
        members = {kernel: _family_of(kernel, target) for kernel in dict.fromkeys(kernels)}
        module, calls = Module(), {}
        new: list[tuple[_Family, Numbers, Code]] = []
        for kernel, (family, numbers) in members.items():
            codes = [*family.codes.values(), *(code for owner, _, code in new if owner is family)]
            call = _served(kernel, numbers, codes, exact)
            if call is None:
                relatives = [] if exact else list(family.members)
                if _is_long_loop(kernel):  # these share within a program too, as the updates of its weights do
                    others = [n for k, (f, n) in members.items() if f is family and k != kernel and _is_long_loop(k)]
                    relatives += zip(others, others)
                code = Code(module, kernel, numbers, _pattern_for(numbers, relatives), target)
                new.append((family, numbers, code))
                call = code.call_for(numbers)
                assert call
            calls[kernel] = call
        if new:
            _build(module, new, target)
            _recent.append(list(calls.values()))
        return calls


def _build(module: Module, new: list[tuple[_Family, Numbers, Code]], target: Target) -> None:
    global _modules_built
    engine = Engine(str(module), target)
    _modules_built += 1
    for family, numbers, code in new:
        code.address, code.engine, code.nbytes = engine.address(code.name), engine, engine.nbytes // len(new)
        family.codes[next(_serial_numbers)] = code
        family.members.append((numbers, code.pattern))
