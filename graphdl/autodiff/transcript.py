"""Transcript: the kernels that some eager code calls, written down once and then run as a plain Python function.

The function calls the same kernels on bare arrays, with no tensors, checks of shapes or tape in between. That is how
gradient rules, written once in ops, cost little more than NumPy does.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import TraceError
from ..core import modes, using
from ..devices.discovery import cpu_kernels, eager_backend
from ..node import OPS

_WORTH_REUSING = 1024  # the fewest elements for which writing over a temporary beats making a new one


class Factors(NamedTuple):
    """The product of two thin matrices, left undone, since many such are added up faster as one product."""

    left: np.ndarray
    right: np.ndarray


class _Call(NamedTuple):
    kernel: Callable[..., Any]
    operands: tuple[Any, ...]
    attrs: dict[str, Any]
    result: np.ndarray


class Transcript:
    """Arrays are known by identity. Those that do not come from an `argument` count as constants."""

    def __init__(self) -> None:
        self._run_kernel = modes.run_kernel
        self._calls: list[_Call] = []
        self._names: dict[int, str] = {}
        self._arguments: list[np.ndarray] = []  # kept, so that no other array gets their ids
        self._constants: list[Any] = []
        self._cores: dict[int, Any] = {}  # what each broadcast was made from

    def active(self) -> Any:
        """The block in which kernels are written down. Reading a tensor's data there is a TraceError."""
        return using(run_kernel=self._write_down, compiles=False, transcribing=True)

    def argument(self, array: Any) -> np.ndarray:
        """The data of `array`, as something that varies from call to call."""
        own = np.asarray(array)[...]
        self._names[id(own)] = f"x{len(self._arguments)}"
        self._arguments.append(own)
        return own

    def _write_down(self, kernel: Callable[..., Any], *operands: Any, **attrs: Any) -> Any:
        result = self._run_kernel(kernel, *operands, **attrs)
        if type(result) is list:
            raise TraceError("an op with several results cannot be transcribed")
        result = np.asarray(result)[...]
        if any(id(x) in self._names for x in operands):
            self._names[id(result)] = f"v{len(self._calls)}"
            self._calls.append(_Call(kernel, self._without_broadcasts(kernel, operands, result), attrs, result))
            if _op_name(kernel) == "broadcast_to":
                self._cores[id(result)] = operands[0]
        return result

    def _without_broadcasts(
        self, kernel: Callable[..., Any], operands: tuple[Any, ...], result: Any
    ) -> tuple[Any, ...]:
        """An element-wise kernel broadcasts by itself, as long as some operand has the whole shape."""
        if self._cores.keys().isdisjoint(map(id, operands)):
            return operands
        cores, name = tuple(self._cores.get(id(x), x) for x in operands), _op_name(kernel)
        is_elementwise = name is not None and OPS[name].signature is not None
        return cores if is_elementwise and result.shape in map(np.shape, cores) else operands

    def mark(self) -> int:
        """The number of calls so far."""
        return len(self._calls)

    def as_rule(self, cotangents: Sequence[Any]) -> Callable[..., tuple[Any, ...]]:
        """A function from the arguments to these arrays, of which some may be None."""
        calls = self._needed(cotangents)
        lines = self._body(calls, cotangents, uses=None)
        return self._compiled([f"def function({self._listed(self._arguments)}):", *_indented(lines)])

    def as_function(self, result: Any, mark: int, cotangents: Sequence[Any] | None) -> Callable[..., tuple[Any, Any]]:
        """A function from the arguments to `result` and a pullback, or None without `cotangents`.

        The calls after `mark` are the pullback's, and so is the last argument. It keeps only the arrays that it needs.
        """
        wanted = [result, *(cotangents or ())]
        calls = self._needed(wanted)
        uses = Counter(id(x) for x in (*wanted, *(x for call in calls for x in call.operands)))
        forward = {id(call.result) for call in self._calls[:mark]}
        lines = self._assignments([call for call in calls if id(call.result) in forward], uses)
        arguments = self._arguments
        if cotangents is not None:
            *arguments, seed = arguments
            body = self._body([call for call in calls if id(call.result) not in forward], cotangents, uses)
            lines += [f"def pullback({self._name(seed)}):", *_indented(body)]
        lines.append(f"return {self._name(result)}, {'None' if cotangents is None else 'pullback'}")
        return self._compiled([f"def function({self._listed(arguments)}):", *_indented(lines)])

    def _needed(self, results: Sequence[Any]) -> list[_Call]:
        """The calls that `results` depend on, and those that can fail."""
        wanted, calls = set(map(id, results)), []
        for call in reversed(self._calls):
            if id(call.result) in wanted or _may_fail(call):
                wanted.update(map(id, call.operands))
                calls.append(call)
        return calls[::-1]

    def _body(self, calls: list[_Call], cotangents: Sequence[Any], uses: Counter[int] | None) -> list[str]:
        operands = {id(x) for call in calls for x in call.operands}
        last = [call for call in calls if id(call.result) not in operands]
        thin = {id(call.result) for call in last if _is_thin_product(call)}
        calls = [call._replace(kernel=Factors, attrs={}) if id(call.result) in thin else call for call in calls]
        return [*self._assignments(calls, uses), f"return ({self._listed(cotangents)})"]

    def _assignments(self, calls: list[_Call], uses: Counter[int] | None) -> list[str]:
        """With `uses`, a result is written over an operand that nothing else needs."""
        lines, spare = [], set()
        for kernel, operands, attrs, result in calls:
            name = _op_name(kernel)
            if name and (prepared := eager_backend("cpu").prepare(name, operands, attrs)):
                kernel, attrs = prepared, {}
            arguments = [*map(self._name, operands), *(f"{key}={self._name(x)}" for key, x in attrs.items())]
            is_ufunc = isinstance(kernel, np.ufunc) and name != "matmul"
            for x in operands if is_ufunc else ():
                if id(x) in spare and (x.shape, x.dtype) == (result.shape, result.dtype):
                    arguments.append(f"out={self._name(x)}")
                    break
            is_new_array = is_ufunc or name == "matmul"
            if is_new_array and uses and uses[id(result)] == 1 and result.size >= _WORTH_REUSING:
                spare.add(id(result))
            lines.append(f"{self._name(result)} = {self._name(kernel)}({', '.join(arguments)})")
        return lines

    def _name(self, x: Any) -> str:
        if id(x) in self._names:
            return self._names[id(x)]
        self._constants.append(x)
        return f"c{len(self._constants) - 1}"

    def _listed(self, items: Sequence[Any]) -> str:
        return "".join(f"{self._name(x)}, " for x in items)

    def _compiled(self, definition: list[str]) -> Any:
        constants = ", ".join(f"c{i}" for i in range(len(self._constants)))
        source = "\n".join([f"def with_constants({constants}):", *_indented([*definition, "return function"])])
        return _defined(source)(*self._constants)


@functools.lru_cache(maxsize=1024)
def _defined(source: str) -> Callable[..., Any]:
    """The source names no size, so new shapes seldom need new code."""
    space: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<transcript>", "exec"), space)
    return space["with_constants"]


@functools.cache
def _op_name(kernel: Callable[..., Any]) -> str | None:
    return next((name for name, known in list(cpu_kernels.items()) if known is kernel), None)


def _may_fail(call: _Call) -> bool:
    name = _op_name(call.kernel)
    return name is not None and OPS[name].may_fail


def _is_thin_product(call: _Call) -> bool:
    if _op_name(call.kernel) != "matmul" or call.result.ndim != 2:
        return False
    return 2 * sum(x.size for x in call.operands) < call.result.size


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]
