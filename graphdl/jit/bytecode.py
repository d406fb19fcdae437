"""Which names a function's bytecode uses."""

import dis
import functools
import re
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_SPELLINGS = {"LOAD_CONST": "const", "LOAD_SMALL_INT": "const", "BINARY_SUBSCR": "[]"}
# What follows the name in `name += 1`, `name[0] += 1` and `name.append(x)`.
_TALLY = re.compile(r"(const COPY COPY \[\] )?const \+= (SWAP )*STORE_(GLOBAL|DEREF|ATTR|SUBSCR)|\.(append|extend) ")


class Names(NamedTuple):
    globals: set[str]
    imported: set[str]  # relative ones keep their leading dots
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
        constants = [x for item in code.co_consts for x in (item if isinstance(item, tuple) else [item])]
        found.used.update(x for x in constants if isinstance(x, str) and x.isidentifier())
        instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        words = [_word(x) for x in instructions]
        for i, instruction in enumerate(instructions):
            kind, name = instruction.opname, instruction.argval
            if kind == "IMPORT_NAME":
                found.imported.add("." * instructions[i - 2].argval + name)
            if kind in _GLOBAL_LOADS:
                found.globals.add(name)
            if kind in _GLOBAL_LOADS or kind in _ATTRIBUTE_LOADS or kind in _CELL_LOADS:
                (found.tallied if _TALLY.match(" ".join(words[i + 1 : i + 12])) else found.used).add(name)
    return found


def _word(instruction: dis.Instruction) -> str:
    if instruction.opname in _ATTRIBUTE_LOADS:
        return f".{instruction.argval}"
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr
    return _SPELLINGS.get(instruction.opname, instruction.opname)
