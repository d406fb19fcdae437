"""Which names a function's bytecode uses."""

import dis
import functools
import itertools
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_COUNTING = {"LOAD_CONST", "LOAD_SMALL_INT", "COPY", "SWAP", "BINARY_SUBSCR", "BINARY_OP"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR"}


class Names(NamedTuple):
    globals: set[str]
    imported: set[str]
    used: set[str]  # globals, cells and attributes whose value may matter, and strings that getattr may take
    tallied: set[str]  # those that occur as `calls += 1`, `calls[0] += 1` or `calls.append(x)`


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    """The names in `code` and in the functions and comprehensions defined in it."""
    found = Names(set(), set(), set(), set())
    pending = [code]
    while pending:
        code = pending.pop()
        pending += [x for x in code.co_consts if isinstance(x, CodeType)]
        found.used.update(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
        instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        for i, instruction in enumerate(instructions):
            kind, name = instruction.opname, instruction.argval
            if kind == "IMPORT_NAME":
                found.imported.add(name)
            if kind in _GLOBAL_LOADS:
                found.globals.add(name)
            if kind in _GLOBAL_LOADS or kind in _ATTRIBUTE_LOADS or kind == "LOAD_DEREF":
                (found.tallied if _only_tallies(instructions[i + 1 : i + 12]) else found.used).add(name)
    return found


def _only_tallies(following: list[dis.Instruction]) -> bool:
    if following and following[0].opname in _ATTRIBUTE_LOADS:
        return following[0].argval in ("append", "extend")
    statement: Iterable[dis.Instruction] = itertools.takewhile(lambda x: x.opname in _COUNTING, following)
    operators = [x.argrepr for x in statement]
    return "+=" in operators and len(operators) < len(following) and following[len(operators)].opname in _STORES
