"""Ctrl-C at moments when state is whole, and the count of the steps that it leaves done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _HeldBack:
    """Stands in for the handler of SIGINT, and passes the signal on only when asked."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        self._pending: tuple[Any, ...] | None = None

    def __call__(self, *interrupt: Any) -> None:
        self._pending = interrupt

    def hear(self) -> None:
        if self._pending:
            interrupt, self._pending = self._pending, None
            self.handler(*interrupt)


def _handler() -> Any:
    """What Ctrl-C calls in this thread, if anything."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


@contextmanager
def uninterrupted() -> Iterator[Callable[[], None]]:
    """Ctrl-C waits for the end of the block, or for a call of the function that it yields."""
    if not callable(handler := _handler()):
        yield lambda: None
        return
    held_back = _HeldBack(handler)
    signal.signal(signal.SIGINT, held_back)
    try:
        yield held_back.hear
    finally:
        signal.signal(signal.SIGINT, handler)
    held_back.hear()


def interrupt_listener() -> Callable[[], None]:
    """The function that the innermost `uninterrupted` block yielded, for a long loop that has changed nothing yet."""
    handler = _handler()
    return handler.hear if isinstance(handler, _HeldBack) else lambda: None


def run_steps(step: Callable[[int], None], steps: int) -> None:
    """Call `step(0)`, `step(1)`, ... Ctrl-C waits for the end of a step, so that the count reported is exact."""
    done = 0
    try:
        with uninterrupted() as hear:
            while done < steps:
                step(done)
                done += 1
                hear()
    except BaseException as error:
        report_progress(error, done, steps)
        raise


def report_progress(error: BaseException, done: int, steps: int) -> None:
    """Say on an exception how many steps of a `scan` had been applied."""
    error.completed_steps = done  # type: ignore[attr-defined]
    error.add_note(f"{done} of {steps} steps were completed and are kept (error.completed_steps)")
