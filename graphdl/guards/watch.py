"""Watches the Python that runs during a trace, and says whether the trace can be used again."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ..base.blocks import collector_paused
from ..base.errors import TraceError, located
from ..base.source import phase, user_line
from ..core import Variable, stands_for_a_number
from . import contents, trust
from .guard import MISSING, Guard, Guards, first_failure
from .objects import namespace
from .reach import MOST_GUARDS, Reach
from .usage import GIVEN

_PURE = "wrap the function that does so in gd.pure if its result depends on its arguments alone"


class Doubt(NamedTuple):
    """Why a trace may not stand for later calls."""

    cause: str
    source: str
    cure: str = f"do that outside and pass the result in, or {_PURE}"


class Abandoned(BaseException):
    """Stops a trace that has had no effect yet, so that the function can run define-by-run instead."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.watches: list[Watch] = []  # a loop's cell has its own, inside that of the compiled function
        self.vouched = False


_thread = _Thread()


def pure(function: Callable[..., Any]) -> Callable[..., Any]:
    """Vouch that the result of `function` depends on its arguments alone, so that compiled code may call it.

    It then runs only while tracing, whatever it calls. Its arguments are still guarded, and so are the layers and
    optimisers that it names.

    Examples
    --------
    >>> import zlib
    >>> bucket = gd.pure(lambda word: zlib.crc32(word.encode()) % 4)
    >>> gd.compile(lambda x, word: x[bucket(word)])(np.arange(4), "graph").item() == bucket("graph")
    True
    """

    @functools.wraps(function)
    def vouched(*args: Any, **kwargs: Any) -> Any:
        before, _thread.vouched = _thread.vouched, True
        try:
            return function(*args, **kwargs)
        finally:
            _thread.vouched = before

    return vouched


class Watch:
    """Watches one run of `function`, which may also read the objects `given`.

    Afterwards, `unguarded` says if it used something that no guard covers, and `misled` if a traced value may have
    given it a wrong answer. With `may_abandon`, the first of those raises `Abandoned` if nothing has happened yet.
    """

    def __init__(self, function: Callable[..., Any], given: Iterable[Any] = (), may_abandon: bool = False) -> None:
        self.unguarded: Doubt | None = None
        self.misled: TraceError | None = None
        self.is_abandoned = False
        self._may_abandon = may_abandon
        self._reach = Reach([(function, "the function"), *((x, type(x).__name__) for x in given)])
        self._reach.on_draws.append(contents.on_draws(np.random.mtrand._rand, "np.random", ["random"]))
        self._lines = {GIVEN: user_line()}  # where code that nobody has vouched for first reads each name
        self._entered: dict[tuple[int, int, bool], Any] = {}
        self._frames: dict[FrameType, set[str]] = {}  # those being watched, with the locals whose type they ask for
        self._is_hooked = False
        self._builds_names = False  # whether such code may use attributes that it does not name

    @collector_paused()  # finalisers would look like the function's own doing
    def run(self, call: Callable[[], Any]) -> Any:
        """The result of `call()`, which should call the function."""
        previous = sys.getprofile()
        refusals = phase.refusals if _thread.watches else []
        count = len(refusals)
        try:
            phase.refusals = refusals
            _thread.watches.append(self)
            sys.setprofile(_hook)
            _probe()
            self._check_opaque()
            result = call()
            if not self._is_hooked or sys.getprofile() is not _hook:
                self.unguarded = self.unguarded or Doubt("runs under a debugger's prompt", user_line())
        finally:
            _restore_profiler(previous)
            _thread.watches.remove(self)
            phase.refusals = refusals if _thread.watches else None
        self.misled = self.misled or next(iter(refusals[count:]), None)
        if drawn := first_failure(self._reach.on_draws):
            self.unguarded = self.unguarded or Doubt(f"draws from `{drawn.path}`", self._line(drawn), "use gd.random")
        return result

    def changed(self, lasting_only: bool = False) -> Doubt | None:
        """Something that the function has both read and changed. Filling a cache is not a lasting change."""
        reach = self._reach
        guards = [guard for guard in (*reach.every_call, *reach.every_epoch) if reach.usage.matters(guard)]
        guards = [x for x in guards if not _only_fills(x)] if lasting_only else guards + reach.on_cache_misses
        if guard := first_failure(guards):
            cure = "keep what changes in a gd.Variable, or change it outside"
            return Doubt(f"changes `{guard.path}`, which it also reads", self._line(guard), cure)
        return None

    def has_had_effects(self) -> bool:
        reach = self._reach
        return first_failure([*reach.every_call, *reach.every_epoch, *reach.on_draws]) is not None

    @property
    def variables(self) -> list[Variable]:
        """Those that the function could have looked at."""
        return self._reach.variables

    def guards(self, more_every_epoch: Iterable[Guard]) -> Guards:
        reach = self._reach
        every_call, every_epoch = (filter(reach.usage.matters, x) for x in (reach.every_call, reach.every_epoch))
        return Guards(list(every_call), [*every_epoch, *more_every_epoch])

    def _line(self, guard: Guard) -> str:
        return next((self._lines[name] for name in sorted(guard.names) if name in self._lines), self._lines[GIVEN])

    def _on_call(self, frame: FrameType, is_trusted: bool) -> None:
        code, reach = frame.f_code, self._reach
        from_watched = frame.f_back in self._frames
        if is_trusted:
            self._is_hooked = True
            if from_watched and frame.f_globals["__name__"] in trust.READ_EVERY_ATTRIBUTE:
                reach.read_every_attribute()
                self._check_opaque()
            if from_watched and code.co_qualname in trust.READ_THE_WORLD:
                self._doubt(f"calls `{code.co_qualname}`", frame.f_back)
            return
        if from_watched and frame.f_back:
            self._follow_imports(frame.f_back)
        if not from_watched and not reach.knows(code):
            return  # the business of trusted code, such as a handler of `logging`

        key = id(code), id(frame.f_globals), _thread.vouched
        is_new = key not in self._entered
        if is_new:
            self._entered[key] = reach.enter(code, frame.f_globals, _thread.vouched), code
        names = self._entered[key][0]
        self._frames[frame] = names.typed
        self._check_types(frame)
        for name in names.opened:
            self._open(frame.f_locals[name] if name in code.co_varnames else frame.f_globals.get(name), frame)
        if is_new and not _thread.vouched:
            self._builds_names |= names.reads_unnamed
            for name, line in names.read.items():
                self._lines.setdefault(name, _users_line(frame, line))
            if not reach.knows(code) and set(code.co_freevars) - {"__class__"}:
                self._doubt(f"calls `{code.co_qualname}`, whose closure cannot be guarded", frame)
            self._check_opaque()

    def _open(self, x: Any, frame: FrameType) -> None:
        """`frame` may read any attribute of `x`, and so advance any iterator there."""
        self._reach.open(x)
        for name, value in () if _thread.vouched else namespace(x).items():
            if isinstance(value, Iterator):
                self._lines.setdefault(name, _users_line(frame))
        self._check_opaque()

    def _on_return(self, frame: FrameType) -> None:
        if frame in self._frames:
            self._check_types(frame)
            del self._frames[frame]
            self._follow_imports(frame)

    def _follow_imports(self, frame: FrameType) -> None:
        generators = len(self._reach.on_draws)
        if self._reach.follow_imports(frame):
            self._may_abandon = False  # it may have used what it imported already
            self._check_opaque()
            for guard in self._reach.on_draws[generators:]:
                self._doubt(f"may draw from `{guard.path}`", frame)

    def _on_native_call(self, frame: FrameType, function: Any) -> None:
        self._follow_imports(frame)
        if frame in self._frames and not trust.is_harmless_call(function):
            module = function.__module__
            self._doubt(f"calls `{module + '.' if module else ''}{function.__qualname__}`", frame)

    def _check_types(self, frame: FrameType) -> None:
        """`isinstance` asks a traced number, which answers as the number would. `type` cannot be told."""
        for name in self._frames[frame]:
            if stands_for_a_number(frame.f_locals.get(name)):
                message = f"`type({name})` is wrong for a traced number; use isinstance, or list it in static="
                self.misled = self.misled or located(TraceError, message, _users_line(frame))

    def _check_opaque(self) -> None:
        if self._reach.is_too_large:
            cause = f"can read more than {MOST_GUARDS:,} Python values, which every call would have to compare"
            self._give_up(Doubt(cause, self._lines[GIVEN], "pass it only what it needs"))
        if (line := self._lines.get("datetime64")) and trust.WORDS_FOR_NOW & self._reach.usage.strings:
            self._give_up(Doubt("may ask `datetime64` for the time", line))  # the call of a class goes unseen
        for value, path, name in self._reach.opaque:
            is_iterator = isinstance(value, Iterator)
            if name in self._lines or (is_iterator and self._builds_names):
                what = "an iterator" if is_iterator else f"a {type(value).__name__} whose state cannot be guarded"
                self._give_up(Doubt(f"uses `{path}`, {what}", self._lines.get(name, self._lines[GIVEN])))

    def _doubt(self, cause: str, frame: FrameType | None) -> None:
        if not _thread.vouched and frame is not None:
            self._give_up(Doubt(cause, _users_line(frame)))

    def _give_up(self, doubt: Doubt) -> None:
        if self.unguarded:
            return
        self.unguarded, self._reach.is_futile = doubt, True
        if self._may_abandon and not self.has_had_effects():
            self.is_abandoned = True
            raise Abandoned


def run_once_for_all(function: Any, call: Callable[[], Any], what: str) -> Any:
    """`call()`, where one trace of `function` is to stand for many runs, as with the cell of a loop.

    Tracing again could not mend a function that would do something else each time, so that is refused. `function`
    may also be a tuple of functions and their operands.
    """
    watch = Watch(function)
    result = watch.run(call)
    if doubt := watch.unguarded or watch.changed(lasting_only=True):
        raise located(TraceError, f"{what} is traced only once, but {doubt.cause}; {doubt.cure}", doubt.source)
    if watch.misled and not _thread.watches:  # else the enclosing watch has heard of it too
        raise watch.misled
    return result


def _hook(frame: FrameType, event: str, argument: Any) -> None:
    is_trusted = trust.is_trusted(frame.f_globals.get("__name__"))
    if event == "call":
        for watch in _thread.watches:
            # Nearly all calls are from one trusted function to another.
            if not is_trusted or frame.f_back in watch._frames or not watch._is_hooked:
                watch._on_call(frame, is_trusted)
    elif is_trusted:
        return
    elif event == "return":
        for watch in _thread.watches:
            watch._on_return(frame)
    elif event == "c_call":
        for watch in _thread.watches:
            watch._on_native_call(frame, argument)


def _probe() -> None:
    """Shows whether the hook is called. At a debugger's prompt it is not."""


def _restore_profiler(previous: Any) -> None:
    if previous is None or callable(previous):
        sys.setprofile(previous)
    else:
        previous.enable()  # cProfile's, before Python 3.12


def _only_fills(guard: Guard) -> bool:
    """Whether it was on a place that held nothing yet, or on the entries of a dict that has only grown."""
    if guard.expected is None or guard.expected is MISSING:
        return True
    if not guard.names and type(guard.expected) is int:
        return True  # the number of an object's attributes
    now = guard.fetch()
    is_view = type(now).__name__.endswith(("dict_keys", "dict_values"))
    return is_view and guard.compare(tuple(now)[: len(guard.expected)], guard.expected)


def _users_line(frame: FrameType, line: int | None = None) -> str:
    """The innermost place outside installed libraries, for a message. `line` is that in `frame`."""
    outer: FrameType | None = frame
    while outer and (
        outer.f_code.co_filename.startswith(trust.LIBRARY_FOLDERS) or trust.is_trusted(outer.f_globals.get("__name__"))
    ):
        outer = outer.f_back
    if outer is None or outer is frame:
        return f"{frame.f_code.co_filename}:{line or frame.f_lineno}"
    return f"{outer.f_code.co_filename}:{outer.f_lineno}"
