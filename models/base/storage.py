"""Python values as JSON and arrays, and back, without running code.

None, booleans, integers, finite floats, strings and lists are plain JSON. Everything else is an object with one key,
which names its kind.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_NATIVE = frozenset(map(np.dtype, "?bBhHiIqQefd"))


class Encoder:
    """Turns values into JSON, and collects in `arrays` the numeric arrays that the JSON refers to."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def encode(self, value: Any, path: str) -> Any:
        """`path` is unique to the value. It names the value's arrays, and the value itself in an error."""
        if isinstance(value, np.ndarray):
            return self._encode_array(value, path)
        if isinstance(value, np.datetime64 | np.timedelta64):
            return {"scalar": self._encode_array(np.array(value), path)}
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, datetime.date):
            return {"datetime" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
        if isinstance(value, list | tuple | range):
            items = [self.encode(item, f"{path}/{i}") for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping):
            return {"dict": self.encode([list(item) for item in value.items()], path)}
        if isinstance(value, np.random.RandomState | np.random.Generator):
            return None  # it only gave the seed, and the model's own stream is stored
        if hasattr(value, "_describe"):
            return {"estimator": value._describe(self, path + "/")}
        raise TypeError(f"{path} holds a {type(value).__name__}, which a model file cannot store; use pickle instead")

    def _encode_array(self, array: np.ndarray, path: str) -> Any:
        if array.dtype.kind in "mM":
            return {"times": {"dtype": array.dtype.name, "ticks": self._encode_array(array.astype(np.int64), path)}}
        if (native := array.dtype.newbyteorder("=") if array.dtype.kind in "biuf" else None) in _NATIVE:
            self.arrays[path] = np.asarray(array, native, order="C")
            return {"array": path}
        dtype = array.dtype.str if array.dtype.kind in "US" else "O"
        return {"items": {"dtype": dtype, "shape": array.shape, "values": self.encode(array.ravel().tolist(), path)}}


class Decoder:
    """The inverse of `Encoder`. `rebuild` makes an estimator from its description."""

    def __init__(self, arrays: Mapping[str, np.ndarray], rebuild: Callable[[Any, Decoder], Any]) -> None:
        self.arrays, self._rebuild = arrays, rebuild

    def decode(self, stored: Any) -> Any:
        match stored:
            case list():
                return [self.decode(item) for item in stored]
            case {"array": name}:
                return np.array(self.arrays[name])
            case {"items": {"dtype": dtype, "shape": shape, "values": values}}:
                return np.fromiter(self.decode(values), object, len(values)).astype(dtype).reshape(shape)
            case {"times": {"dtype": dtype, "ticks": ticks}}:
                return self.decode(ticks).astype(dtype)
            case {"scalar": array}:
                return self.decode(array)[()]
            case {"float": text}:
                return float(text)
            case {"bytes": text}:
                return bytes.fromhex(text)
            case {"date": text}:
                return datetime.date.fromisoformat(text)
            case {"datetime": text}:
                return datetime.datetime.fromisoformat(text)
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"estimator": description}:
                return self._rebuild(description, self)
            case dict():
                raise ValueError(f"unknown kind of value {list(stored)}")
        return stored
