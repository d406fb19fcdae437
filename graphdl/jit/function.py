"""`gd.compile`: trace a function once for each kind of call, and run its program from then on."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from ..base import tree
from ..base.errors import located, warn
from ..base.interrupts import report_progress, run_steps
from ..core import Tensor, Variable, asarray, modes
from ..devices.discovery import get_backend
from ..devices.profile import Profile
from ..ops.joining import stack
from ..ops.sparse import SparseMatrix, is_sparse
from ..state import clock
from .arguments import Arguments, SymbolicArgument, differences
from .static import Graph
from .variant import Outdated, Variant

CACHE_SIZE = 64
"""The most programs that one compiled function keeps."""

_RETRACES_BEFORE_WARNING = 8
_SHAPES_BEFORE_WARNING = 32
_uses = itertools.count()


class RetraceWarning(UserWarning):
    """A compiled function keeps being traced again, which is slower than not compiling it."""


class Compiled:
    """A function that runs as a static graph. Made by `gd.compile`."""

    def __init__(self, function: Callable[..., Any], backend: str | None, static: Sequence[int | str]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.backend = backend
        if backend:
            get_backend(backend)
        self.compilations = 0
        """How many programs it has built."""
        self._static = _positions_and_names(function, static)
        self._variants: dict[Any, list[Variant]] = {}
        self._retraces: Counter[str] = Counter()
        self._last_key: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.trace or not modes.compiles:
            return self._uncompiled(args, kwargs, ...)
        call = Arguments()
        try:
            key = self._key(call, args, kwargs)
        except SymbolicArgument:
            return self._uncompiled(args, kwargs, ...)
        variant = self._variant(key)
        if variant.program is not None and variant.runs_directly:
            return variant.result(variant.program.run(call.arrays))
        return self._run(key, variant, call)

    def _uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any], item: Any) -> Any:
        """Call the Python function with tensors, as tracing does. `item` indexes each of them."""

        def as_traced(x: Any) -> Any:
            if isinstance(x, SparseMatrix):
                return SparseMatrix(as_traced(x.values), as_traced(x.rows), as_traced(x.columns), x.shape)
            if is_sparse(x) or not hasattr(type(x), "__array__") or isinstance(x, Variable | str):
                return x
            if item is ... or not np.ndim(x):
                return x if isinstance(x, Tensor) else asarray(x)
            return asarray(x[item] if type(x) is np.ndarray else asarray(x)[item])

        def converted(name: int | str, x: Any) -> Any:
            return x if name in self._static else tree.map_leaves(as_traced, x)

        return self.function(
            *map(converted, itertools.count(), args), **{k: converted(k, x) for k, x in kwargs.items()}
        )

    def _run(self, key: tuple[Any, ...], variant: Variant, call: Arguments) -> Any:
        while True:
            if variant.program is None:
                self._build(variant)
            try:
                return variant.run(call)
            except Outdated:
                variant = self._variant(key)

    def scan(self, *args: Any, **kwargs: Any) -> Any:
        """One call for each item of the leading axis of the array arguments, looping natively; the results stacked.

        Scalars and other arguments are the same at every step. If a step fails, those before it are kept, and the
        exception's `completed_steps` says how many.
        """
        if modes.trace:
            raise located(TypeError, "step.scan cannot be traced; inside a compiled function use gd.scan")
        call = Arguments()
        key = self._key(call, args, kwargs)
        stepped = [x.ndim > 0 for x in call.arrays]
        lengths = {x.shape[:1] for x, moves in zip(call.arrays, stepped) if moves}
        if len(lengths) != 1:
            shapes = [x.shape for x, moves in zip(call.arrays, stepped) if moves]
            raise located(ValueError, f"scan: needs arrays that share a leading axis, and got shapes {shapes}")
        ((steps,),) = lengths
        key = (*key[:3], *map(call.one_step, key[3:]))
        if not modes.compiles and steps:
            return _stacked(lambda i: self._uncompiled(args, kwargs, i), steps)
        try:
            variant = self._variant(key)
            variant.check_devices(call)
            self._build(variant)
        except BaseException as error:
            report_progress(error, 0, steps)
            raise
        if variant.loops_natively or not steps:
            return variant.scan(call, stepped, steps)

        def step(i: int) -> Any:
            """For a function that leaves gradients behind or must be traced every time."""
            item = Arguments()
            item.arrays = [x[i, ...] if moves else x for x, moves in zip(call.arrays, stepped)]
            return self._run(key, self._variant(key) if i else variant, item)

        return _stacked(step, steps)

    def graph(self, *args: Any, **kwargs: Any) -> Graph:
        """The optimised graph for these arguments. Nothing runs."""
        return Graph.around(self._variant(self._key(Arguments(), args, kwargs)).graph)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """The time of each kernel for these arguments, measured for about a second. No state changes."""
        call = Arguments()
        variant = self._variant(self._key(call, args, kwargs))
        graph = variant.graph
        pending = [np.zeros(*value.type) for value in graph.inputs[len(call.arrays) :]]  # in place of leftover .grads
        return get_backend(variant.backend).profile(graph, call.arrays + pending, 1.0)

    def code(self, *args: Any, **kwargs: Any) -> str:
        """The source of the kernels for these arguments: LLVM IR, or CUDA C on a GPU. Nothing runs."""
        variant = self._variant(self._key(Arguments(), args, kwargs))
        return get_backend(variant.backend).code(variant.graph)

    def _key(self, call: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if not kwargs and not self._static:
            key: list[Any] = [modes.recording, modes.device, ()]
            for x in args:  # faster than map, which leaves the interpreter
                key.append(call.describe(x))
            return tuple(key)
        named = [*enumerate(args), *kwargs.items()]
        return (
            modes.recording,
            modes.device,
            tuple(kwargs),
            *[call.describe(x, name in self._static) for name, x in named],
        )

    def _variant(self, key: tuple[Any, ...]) -> Variant:
        failed = None
        for variant in self._variants.get(key, ()):
            if (reason := variant.guards.failed()) is None:
                variant.last_use = next(_uses)
                if failed:  # try it first from now on
                    self._remember(key, variant)
                return variant
            failed = failed or reason
        variant = Variant(self.function, key, self.backend)
        variant.last_use = next(_uses)
        self._count_retrace(key, variant.unrepeatable or (failed and f"`{failed}` keeps changing"))
        if not variant.unrepeatable:
            self._remember(key, variant)
        return variant

    def _build(self, variant: Variant) -> None:
        if variant.program is None:
            variant.program = get_backend(variant.backend).compile(variant.graph)
            self.compilations += 1

    def _remember(self, key: tuple[Any, ...], variant: Variant) -> None:
        # The dict is replaced, never changed, so that other threads can read it without a lock.
        with clock.lock:
            entries = {v: k for k, variants in self._variants.items() for v in variants} | {variant: key}
            cache: dict[Any, list[Variant]] = {}
            for v in sorted(entries, key=lambda v: -v.last_use)[:CACHE_SIZE]:
                cache.setdefault(entries[v], []).append(v)
            self._variants = cache

    def _count_retrace(self, key: tuple[Any, ...], reason: str | None) -> None:
        limit = _RETRACES_BEFORE_WARNING
        if not reason and self._last_key:
            for position, plain in differences(self._last_key[3:], key[3:]):
                reason = f"the {'value' if plain else 'shape or dtype'} of argument {position} keeps changing"
                limit = limit if plain else _SHAPES_BEFORE_WARNING
                break
        self._last_key = key
        if reason:
            self._retraces[reason] += 1
            if self._retraces[reason] == limit:
                name = getattr(self, "__name__", "a compiled function")
                advice = "keep changing numbers in a Variable or pass them as floats or arrays, and pad to few shapes"
                warn(f"{name} was traced {limit} more times: {reason}; {advice}", RetraceWarning)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else BoundCompiled(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        module = sys.modules.get(getattr(self, "__module__", ""))
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name
        return Compiled, (self.function, self.backend, tuple(self._static))


def _stacked(step: Callable[[int], Any], steps: int) -> Any:
    """`scan` as a Python loop."""
    results: list[Any] = []
    run_steps(lambda i: results.append(step(i)), steps)
    columns = zip(*(tree.flatten(result)[0] for result in results))
    stacked = [stack(x) if isinstance(x[0], Tensor) or len(set(x)) > 1 else x[0] for x in columns]
    return tree.unflatten(tree.flatten(results[0])[1], stacked)


class BoundCompiled(functools.partial):
    """A compiled method together with its object."""

    func: Compiled

    @property
    def __self__(self) -> Any:
        return self.args[0]

    def scan(self, *args: Any, **kwargs: Any) -> Any:
        return self.func.scan(*self.args, *args, **kwargs)

    def graph(self, *args: Any, **kwargs: Any) -> Graph:
        return self.func.graph(*self.args, *args, **kwargs)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        return self.func.profile(*self.args, *args, **kwargs)

    def code(self, *args: Any, **kwargs: Any) -> str:
        return self.func.code(*self.args, *args, **kwargs)

    @property
    def compilations(self) -> int:
        return self.func.compilations


def _positions_and_names(function: Callable[..., Any], static: Sequence[int | str]) -> frozenset[int | str]:
    if not static:
        return frozenset()
    parameters = inspect.signature(function).parameters
    names = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    open_ended = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())
    for item in static:
        if not open_ended and item not in parameters and item not in range(len(names)):
            raise located(ValueError, f"compile: static={item!r} is not a parameter; there are {list(parameters)}")
    both: list[tuple[int | str, ...]] = [(i, name) for i, name in enumerate(names) if i in static or name in static]
    return frozenset(static).union(*both)


Static = int | str | Sequence[int | str]


@overload
def compile(function: Callable[..., Any], *, backend: str | None = None, static: Static = ()) -> Compiled: ...
@overload
def compile(*, backend: str | None = None, static: Static = ()) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(function: Callable[..., Any] | None = None, *, backend: str | None = None, static: Static = ()) -> Any:
    """Run `function` as one static graph, with its backward passes, updates and random draws.

    `backend` is by default that of the device, "llvm" or "cupy"; "numpy" runs node by node. Float arguments are read
    at run time, unless `static` gives their names or positions: then each value is traced by itself, and Python may
    branch on it.
    """
    if function is None:
        return functools.partial(compile, backend=backend, static=static)
    if not callable(function):
        raise located(TypeError, f"compile: needs a function, not {function!r}; pass the backend as backend=")
    return Compiled(function, backend, [static] if isinstance(static, int | str) else static)
