"""What is taken on trust. All other Python code is watched, and any other native code keeps a function uncompiled."""

import array
import collections
import datetime
import functools
import operator
import re
import sys
import sysconfig
import threading
import types
from typing import Any

import numpy as np

# Python code whose results depend on its arguments alone, or which only shows things.
_TRUSTED_CODE = (
    *("graphdl", "numpy", "scipy.linalg", "scipy.sparse", "scipy.special", "pandas.core"),
    *("abc", "contextlib", "copy", "dataclasses", "decimal", "enum", "functools", "json", "re", "typing"),
    *("logging", "pprint", "reprlib", "warnings", "importlib._bootstrap", "_frozen_importlib"),
)
_TRUSTED_NATIVE_CODE = (
    *_TRUSTED_CODE,
    *("builtins", "array", "cmath", "collections", "itertools", "math", "types", "weakref"),
    *("_abc", "_bisect", "_collections", "_functools", "_heapq", "_operator", "_struct", "_warnings", "_weakref"),
)
_HARMLESS_METHODS = {"write", "flush", "acquire", "release", "__enter__", "__exit__", "sleep", "fspath", "intern"}

READ_THE_WORLD = {
    *("eval", "exec", "globals", "input", "__import__", "_gcd_import"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "load_npz", "memmap.__new__", "open_memmap"),
}
"""The functions of trusted modules that read files, or names that no guard could follow."""

WORDS_FOR_NOW = {spelling(word) for word in ("now", "today") for spelling in (str.lower, str.title, str.upper)}
"""The strings that make NumPy's `datetime64` read the clock."""

READ_EVERY_ATTRIBUTE = ("copy", "dataclasses")
"""The trusted modules that read all attributes of the objects that they are given."""

LIBRARY_FOLDERS = (
    "<frozen",
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    *(folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))),
)

VALUES = (
    *(bool, int, float, complex, str, bytes, type(None), range, slice, np.generic, np.dtype),
    *(datetime.date, datetime.time, datetime.timedelta),
)
"""Immutable objects, which count as the same when they print the same."""

INERT = (
    *(types.CodeType, types.EllipsisType, types.NotImplementedType, types.GenericAlias, types.UnionType, re.Pattern),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(type(threading.Lock()), type(threading.RLock()), type(collections.namedtuple("_", "a").a), np.ufunc),  # type: ignore[attr-defined]
)
"""Objects with no state that could change a trace."""

HOLDERS: tuple[type, ...] = (
    *(types.MethodType, types.MethodWrapperType, types.MappingProxyType, property, staticmethod, classmethod),
    *(functools.partial, operator.attrgetter, operator.itemgetter, operator.methodcaller),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
"""Native objects whose whole state is the objects that they were made from."""

SEQUENCES = (list, tuple, set, frozenset, collections.deque, bytearray, array.array)
_SEEN_THROUGH = {object, dict, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace, threading.local}


def _within(module: str | None, packages: tuple[str, ...]) -> bool:
    return any(module == package or str(module).startswith(package + ".") for package in packages)


def is_engines(module: str | None) -> bool:
    return _within(module, ("graphdl",)) and not is_models(module)


def is_models(module: str | None) -> bool:
    """The models are watched like a user's code, except that nobody edits their globals while they run."""
    return _within(module, ("graphdl.models",))


@functools.cache
def is_trusted(module: str | None) -> bool:
    return _within(module, _TRUSTED_CODE) and not is_models(module)


def is_trusted_native(module: str | None) -> bool:
    return _within(module, _TRUSTED_NATIVE_CODE) and not is_models(module)


def is_harmless_call(function: Any) -> bool:
    """Whether a built-in function or method can be trusted to give the same result at the next call."""
    owner = function.__self__
    if owner is None or isinstance(owner, types.ModuleType):
        module = function.__module__ or "builtins"
    else:
        kind = owner if isinstance(owner, type) else type(owner)
        module = next((base for base in kind.__mro__ if function.__name__ in vars(base)), type).__module__
    if function.__name__ in READ_THE_WORLD:
        return False
    return is_trusted_native(module) or function.__name__ in _HARMLESS_METHODS


def has_hidden_state(kind: type) -> bool:
    """Whether instances of `kind` keep state in native code, where no guard can see it."""
    if issubclass(kind, (*VALUES, *SEQUENCES, BaseException)):
        return False
    return any(_is_native(base) and base not in _SEEN_THROUGH and base.__module__ != "typing" for base in kind.__mro__)


def _is_native(kind: type) -> bool:
    is_immutable = kind.__flags__ & 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class statement sets
    return bool(is_immutable) or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
