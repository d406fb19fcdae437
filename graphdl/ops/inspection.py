"""What the array API standard lets a library ask about dtypes and devices."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from ..base import dtypes
from ..base.errors import DeviceError
from ..core import default_device
from ..devices.discovery import DEVICES, check_device
from .promotion import result_type

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: np.dtype


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, or of a tensor's, as Python numbers."""
    info = np.finfo(result_type(type))
    return FloatInfo(
        info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), info.dtype
    )


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's."""
    info = np.iinfo(result_type(type))
    return IntegerInfo(info.bits, info.max, info.min, info.dtype)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion may take a dtype, or a tensor's, to the dtype `to`."""
    return np.can_cast(result_type(from_), dtypes.supported(to))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind such as "integral" or "real floating", or of one in a tuple of kinds and dtypes."""
    return np.isdtype(dtype, kind)


class NamespaceInfo:
    """The standard's inspection namespace. Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        """Shapes that depend on data work only eagerly. A library that is told False takes a path that compiles."""
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> str:
        return default_device()

    def devices(self) -> list[str]:
        """The devices that this machine has."""
        found = []
        for name in DEVICES:
            with contextlib.suppress(DeviceError):
                check_device(name)
                found.append(name)
        return found

    def default_dtypes(self, *, device: str | None = None) -> dict[str, np.dtype]:
        check_device(device)
        return {"real floating": dtypes.float64, "integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, np.dtype]:
        check_device(device)
        return {x.name: x for x in sorted(dtypes.SUPPORTED, key=str) if kind is None or isdtype(x, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The capabilities, devices and dtypes of this namespace."""
    return NamespaceInfo()
