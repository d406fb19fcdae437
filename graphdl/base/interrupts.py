"""Ctrl-C at moments when state is whole, and the count of the steps that it leaves done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[Callable[[], None]]:
    """Ctrl-C waits for the end of the block, or for a call of the function that it yields."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    interrupts: list[Any] = []

    def hear() -> None:
        if interrupts and callable(handler):
            handler(*interrupts.pop())

    if callable(handler):
        signal.signal(signal.SIGINT, lambda *interrupt: interrupts.append(interrupt))
    try:
        yield hear
    finally:
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
    hear()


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
