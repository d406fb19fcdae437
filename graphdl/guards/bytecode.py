"""Which names a piece of code uses, and how.

Every name counts as read, unless the instructions around it are recognised as something harmless. So a Python whose
bytecode differs can cost a trace, and never a stale result.
"""

import dis
import functools
import itertools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

_READ_EVERY_ATTRIBUTE = {"vars", "dir", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
_WORDS = {"LOAD_CONST": "constant", "LOAD_SMALL_INT": "constant", "BINARY_SUBSCR": "[]"}
_TALLIES = (
    [".append"],  # log.append(x)
    [".extend"],
    ["constant", "+="],  # calls += 1
    ["constant", "COPY", "COPY", "[]", "constant", "+="],  # calls[0] += 1
)


class Names(NamedTuple):
    read: dict[str, int]  # the globals, cells and attributes whose values may matter, each with its first line
    called: set[str]  # the attributes that it only calls, so that a number of the same name is no concern
    written: set[str]  # those that are set, counted up or appended to
    globals: set[str]
    imported: set[tuple[str, str | None]]  # each module, with the local variable that shows that it was imported
    strings: set[str]  # its constants, which may be names too
    typed: set[str]  # the local variables that it passes to `type`
    opened: set[str]  # the globals and parameters of which it may read attributes that it does not name
    reads_unnamed: bool  # whether it may do so to any other object


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """The names in `code`, without those in the functions that it defines."""
    constants = [x for item in code.co_consts for x in (item if isinstance(item, tuple | frozenset) else [item])]
    strings = {x for x in constants if isinstance(x, str)}
    found = Names({}, set(), set(), set(), set(), strings, set(), set(), False)
    reads_unnamed = not _READ_EVERY_ATTRIBUTE.isdisjoint(code.co_names)

    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for i, instruction in enumerate(instructions):
        kind, name, following = instruction.opname, instruction.argval, instructions[i + 1 : i + 12]
        if instruction.opcode not in dis.hasname and name not in code.co_freevars:
            continue
        if kind.startswith(("STORE", "DELETE")) or _is_tally(following):
            found.written.add(name)
        elif "CLOSURE" not in kind:
            found.read.setdefault(name, (instruction.positions and instruction.positions.lineno) or code.co_firstlineno)
        if kind == "IMPORT_NAME":
            found.imported.add((name, _local_bound_by(following)))
        elif "GLOBAL" in kind or kind.endswith("_NAME"):
            found.globals.add(name)
            if name in ("getattr", "hasattr", "setattr") and not _asks_for_a_constant(following):
                is_known = _is_known_at_entry(following, code, instructions)
                found.opened.update([following[0].argval] if is_known else [])
                reads_unnamed |= not is_known
            if name == "type" and isinstance(following[0].argval, str):
                found.typed.add(following[0].argval)
    not_called = {x.argval for x in instructions if x.opcode in dis.hasname and not _loads_a_method(x)}
    found.called.update(x.argval for x in instructions if _loads_a_method(x) and x.argval not in not_called)
    return found._replace(reads_unnamed=reads_unnamed)


def _local_bound_by(following: Sequence[dis.Instruction]) -> str | None:
    store = next((x for x in following if x.opname.startswith("STORE")), None)
    return store.argval if store and store.opname in ("STORE_FAST", "STORE_DEREF") else None


def _loads_a_method(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_METHOD" or (instruction.opname == "LOAD_ATTR" and "NULL" in instruction.argrepr)


def _is_known_at_entry(arguments: Sequence[dis.Instruction], code: CodeType, body: list[dis.Instruction]) -> bool:
    """Whether the first argument of a call is a global, or a parameter that keeps its value."""
    first, following = arguments[0], _word(arguments[1])
    if not (following == "constant" or following.startswith("LOAD_")) or not isinstance(first.argval, str):
        return False
    is_parameter = first.opname.startswith("LOAD_FAST") and first.argval in code.co_varnames[: code.co_argcount]
    is_set = any(x.opname.startswith("STORE") and first.argval in str(x.argval).split("'") for x in body)
    return (first.opname == "LOAD_GLOBAL" or is_parameter) and not is_set


def _is_tally(following: Sequence[dis.Instruction]) -> bool:
    words = [_word(instruction) for instruction in following]
    return any(words[: len(tally)] == tally for tally in _TALLIES)


def _asks_for_a_constant(arguments: Sequence[dis.Instruction]) -> bool:
    """Whether these are the arguments of `getattr(a.b, "name")`, with or without a simple default."""
    if not isinstance(arguments[0].argval, str):  # not one variable
        return False
    words = list(itertools.dropwhile(lambda word: word.startswith("."), map(_word, arguments[1:])))
    if words[1:2] and (words[1] == "constant" or words[1].startswith("LOAD_")):
        del words[1]
    return len(words) > 1 and words[0] == "constant" and "CALL" in words[1]


def _word(instruction: dis.Instruction) -> str:
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return f".{instruction.argval}"
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr
    return _WORDS.get(instruction.opname, instruction.opname)
