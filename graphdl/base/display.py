"""Whether a value is being turned into text only to be shown, as by `print` or `logging`.

Text that is shown can neither lose a gradient nor steer a trace, so there a tensor gives answers that it otherwise
refuses. Python does not tell a value why it is being converted, so this reads the calling instruction. Where it does
not recognise one, the answer is no and the refusal stands. tests/base/test_display.py fails if that comes to pass.
"""

import dis
import functools
import itertools
from types import CodeType, FrameType

_SHOWING = {"print", "pprint", "write", "debug", "info", "warning", "warn", "error", "critical", "exception", "log"}
_SHOWING_MODULES = {"logging", "pdb", "bdb", "traceback", "warnings"}
_NOT_LOGGERS = {"math", "np", "numpy", "gd"}  # whose `log` is the logarithm


def is_being_shown(frame: FrameType | None) -> bool:
    """Whether `frame` is working out the arguments of a call that shows them, or is making text for one."""
    while frame is not None:
        if frame.f_globals.get("__name__") in _SHOWING_MODULES or _in_showing_call(frame.f_code, frame.f_lasti):
            return True
        if not _only_makes_text(frame):
            return False
        frame = frame.f_back
    return False


def is_percent_formatting(frame: FrameType) -> bool:
    """Whether `frame` is running `"%.3f" % x`, which asks for float(x)."""
    return _instructions(frame.f_code)[frame.f_lasti].argrepr in ("%", "%=")


def is_users_membership_test(frame: FrameType) -> bool:
    """Whether `frame` is outside graphdl, and running `x in container`."""
    is_ours = frame.f_globals.get("__name__", "").startswith("graphdl.")
    return not is_ours and _instructions(frame.f_code)[frame.f_lasti].opname == "CONTAINS_OP"


def _only_makes_text(frame: FrameType) -> bool:
    is_library = frame.f_globals.get("__name__") in ("dataclasses", "pprint", "reprlib", "collections")
    return is_library or frame.f_code.co_name in ("__repr__", "__str__", "__format__", "<listcomp>", "<genexpr>")


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """The instruction that covers each offset, which may lie in its inline cache."""
    starts = {instruction.offset: instruction for instruction in dis.get_instructions(code)}
    covering, current = {}, starts[0]
    for offset in range(0, len(code.co_code), 2):
        current = covering[offset] = starts.get(offset, current)
    return covering


@functools.lru_cache(maxsize=256)
def _in_showing_call(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    here = _span(_instructions(code)[offset])
    showing = {
        _span(load)[0]
        for before, load in itertools.pairwise(instructions)
        if load.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
        and load.argval in _SHOWING
        and not (isinstance(before.argval, str) and before.argval in _NOT_LOGGERS)
    }
    calls = (_span(x) for x in instructions if x.opname.startswith("CALL"))
    return any(start in showing and start <= here[0] and here[1] <= end for start, end in calls)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """Where in the source its expression starts and ends."""
    line, end_line, column, end_column = (x or 0 for x in instruction.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)
