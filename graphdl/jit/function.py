"""`gd.compile`: trace a function once for each kind of call, and run its program from then on."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from ..base import tree
from ..base.errors import TraceError, located
from ..base.interrupts import report_progress, run_steps
from ..base.wrapper import Wrapper
from ..core import Tensor, modes
from ..devices.discovery import get_backend
from ..devices.profile import Profile
from ..ops.joining import stack
from .arguments import Arguments, Key, SymbolicArgument, as_returned, as_traced, unchanged_containers
from .cache import Cache
from .static import Graph
from .variant import Outdated, Uncompilable, Variant


class Compiled(Wrapper):
    """A function that runs as a static graph. Made by `gd.compile`, and called as the function itself is.

    It keeps one program for each kind of call: the shapes and dtypes of the arrays, the other arguments, and the Python
    values that the function reads. A call that fails changes no Variable. Calls in different threads run at the same
    time, unless one assigns a Variable that the other uses.

    Attributes
    ----------
    backend : str or None
        The one that was named.
    compilations : int
        How many programs it has built.
    """

    def __init__(self, function: Callable[..., Any], backend: str | None, static: Sequence[int | str]) -> None:
        super().__init__(function, backend, tuple(static))
        self.backend = backend
        if backend:
            get_backend(backend)
        self.compilations = 0
        self._static = _positions_and_names(function, static)
        self._cache = Cache(getattr(function, "__name__", type(function).__name__))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.trace or not modes.compiles or modes.stand_ins:
            return self._define_by_run(args, kwargs)
        call = Arguments()
        try:
            key = self._key(call, args, kwargs)
        except SymbolicArgument:
            return self._define_by_run(args, kwargs)
        variant = self._cache.find(key)
        if variant and variant.runs_directly:
            return variant.result(variant.program.run(call.arrays))
        return self._run(key, variant, call, lambda: self._define_by_run(args, kwargs))

    def _run(self, key: Key, variant: Variant | None, call: Arguments, define_by_run: Callable[[], Any]) -> Any:
        while variant := variant or self._variant(key):
            if variant.assigns and call.tracked and modes.differentiating is not None:
                break  # only the ops themselves can tell whether an assignment cuts the gradient that is being taken
            if variant.is_slower_than_eager and variant.is_reusable:
                break
            self._build(variant)
            try:
                return variant.run(call)
            except Outdated:
                variant = None
        return define_by_run()

    def _define_by_run(self, args: tuple[Any, ...], kwargs: dict[str, Any], item: Any = ...) -> Any:
        """Call the Python function with tensors, as tracing does. `item` indexes each of them."""

        def converted(name: int | str, x: Any) -> Any:
            return x if name in self._static else tree.map_leaves(lambda leaf: as_traced(leaf, item), x)

        positional = [converted(i, x) for i, x in enumerate(args)]
        named = {name: converted(name, x) for name, x in kwargs.items()}
        copies = [x for name, x in (*enumerate(positional), *named.items()) if name not in self._static]
        with unchanged_containers(copies):
            result = self.function(*positional, **named)
        return result if modes.trace else as_returned(result, copies)

    def scan(self, *args: Any, **kwargs: Any) -> Any:
        """One call for each item of the leading axis of the array arguments, looping natively; the results stacked.

        Scalars and other arguments are the same at every step. If a step fails, those before it are kept, and the
        exception's `completed_steps` says how many. The results carry no gradient; `gd.scan` is the loop that does.

        Examples
        --------
        >>> total = gd.Variable(0, trainable=False)
        >>> add = gd.compile(lambda x: total.assign(total + x))
        >>> add.scan(np.array([1, 2, 3])).tolist()
        [1, 3, 6]
        """
        if modes.trace:
            raise located(TypeError, "step.scan cannot be traced; inside a compiled function use gd.scan")
        call = Arguments()
        key = self._key(call, args, kwargs)
        stepped = [x.ndim > 0 for x in call.arrays]
        shapes = [x.shape for x in call.arrays if x.ndim]
        if len({shape[0] for shape in shapes}) != 1:
            raise located(ValueError, f"scan: needs arrays that share a leading axis, and got shapes {shapes}")
        steps = shapes[0][0]
        key = (key[0], *map(call.one_step, key[1:]))
        if (not modes.compiles or modes.stand_ins) and steps:
            return _stacked(lambda i: self._define_by_run(args, kwargs, i), steps)
        try:
            variant = self._variant(key) if steps else self._inspected(key)
            if variant:
                variant.check_devices(call)
                self._build(variant)
        except BaseException as error:
            report_progress(error, 0, steps)
            raise
        if variant and (variant.loops_natively or not steps):
            return variant.scan(call, stepped, steps)

        def step(i: int) -> Any:
            """For a function that leaves gradients behind, or whose Python must run every time."""
            item = Arguments()
            item.arrays = [x[i, ...] if moves else x for x, moves in zip(call.arrays, stepped)]
            return self._run(key, None if i else variant, item, lambda: self._define_by_run(args, kwargs, i))

        return _stacked(step, steps)

    def graph(self, *args: Any, **kwargs: Any) -> Graph:
        """The optimised `gd.Graph` for these arguments, to print or draw. Nothing runs."""
        return Graph.around(self._inspected(self._key(Arguments(), args, kwargs)).graph)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """The time of each kernel for these arguments, measured for about a second. No state changes.

        Returns
        -------
        list
            For each kernel, its `description`, `seconds`, `flops`, `bytes` and `sources`. Print the list for a table.
        """
        call = Arguments()
        variant = self._inspected(self._key(call, args, kwargs))
        graph = variant.graph
        pending = [np.zeros(*value.type) for value in graph.inputs[len(call.arrays) :]]  # in place of leftover .grads
        return get_backend(variant.backend).profile(graph, call.arrays + pending, 1.0)

    def code(self, *args: Any, **kwargs: Any) -> str:
        """The source of the kernels for these arguments: LLVM IR, or CUDA C on a GPU. Nothing runs."""
        variant = self._inspected(self._key(Arguments(), args, kwargs))
        return get_backend(variant.backend).code(variant.graph)

    def _key(self, call: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key:
        if not kwargs and not self._static:
            key: list[Any] = [((), modes.recording, modes.device, modes.precision)]
            for x in args:  # faster than map, which leaves the interpreter
                key.append(call.describe(x))
            return tuple(key)
        named = [*enumerate(args), *kwargs.items()]
        parts = [call.describe(x, name in self._static) for name, x in named]
        return ((tuple(kwargs), modes.recording, modes.device, modes.precision), *parts)

    def _variant(self, key: Key) -> Variant | None:
        """A trace that is good for this call, or None if the function must run define-by-run."""
        if variant := self._cache.find(key):
            return variant
        if self._cache.doubt_about(key):
            return None
        try:
            variant = Variant(self.function, key, self.backend)
        except Uncompilable as stop:
            self._cache.give_up(key, stop.doubt)
            return None
        self._cache.add(key, variant)
        return variant

    def _inspected(self, key: Key) -> Variant:
        variant = self._variant(key)
        if variant and not variant.unguarded:
            return variant
        doubt = self._cache.doubt_about(key)
        assert doubt
        raise located(TraceError, f"this function has no graph, because it {doubt.cause}; {doubt.cure}", doubt.source)

    def _build(self, variant: Variant) -> None:
        if not variant.is_built:
            variant.build()
            self._cache.weigh(variant)
            self.compilations += 1

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else BoundCompiled(self, instance)


def _stacked(step: Callable[[int], Any], steps: int) -> Any:
    """`scan` as a Python loop."""
    results: list[Any] = []
    run_steps(lambda i: results.append(step(i)), steps)
    structure = tree.flatten(results[0])[1]
    flattened = [tree.flatten_like(result, structure) for result in results]
    if any(own != structure for _, own in flattened):
        raise located(ValueError, "scan: the steps returned results that are nested differently, so they do not stack")
    columns = zip(*(leaves for leaves, _ in flattened))
    stacked = [stack(x) if isinstance(x[0], Tensor) or len(set(x)) > 1 else x[0] for x in columns]
    return tree.unflatten(structure, stacked)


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

    Its Python runs once for each kind of call, on tensors that have no data, and again only if a Python value that it
    reads has changed. What cannot be guarded in this way runs define-by-run, with a `RetraceWarning`.

    Parameters
    ----------
    function : callable
        It takes and returns tensors, arrays and plain values, also in tuples, lists and dicts. Leave it out to get a
        decorator with these options.
    backend : str, optional
        By default that of the device, "llvm" or "cupy". "numpy" runs node by node.
    static : int, str, or a sequence of them
        The positions or names of arguments whose floats and arrays are built into the program, and not read at run
        time. Each value is then traced by itself, and Python may branch on it.

    Returns
    -------
    Compiled

    Examples
    --------
    >>> w = gd.Variable(4.0)
    >>> @gd.compile
    ... def step(rate):
    ...     (slope,) = gd.gradients(w * w, [w])
    ...     w.assign(w - rate * slope)
    >>> step(0.25), step(0.125)
    (None, None)
    >>> w.item(), step.compilations
    (1.5, 1)
    """
    if function is None:
        return functools.partial(compile, backend=backend, static=static)
    if not callable(function):
        raise located(TypeError, f"compile: needs a function, not {function!r}; pass the backend as backend=")
    return Compiled(function, backend, [static] if isinstance(static, int | str) else static)
