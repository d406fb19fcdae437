"""All that a backend needs from the engine, and the only module of it that a backend should import."""

from .base import dtypes
from .base.blocks import new_lock
from .base.errors import DeviceError, located, out_of_range
from .base.interrupts import interrupt_listener, report_progress, uninterrupted
from .devices.alignment import aligned_copy, aligned_empty
from .devices.discovery import accelerators, get_backend, optimized
from .devices.interface import Backend, Program
from .devices.profile import KernelTime, Profile
from .devices.threads import get_num_threads, usable_cores
from .ir.graph import Graph, Storage
from .ir.rewrites import scalar_of
from .ir.rewriting import Rule, matches, rewrite
from .ir.rounding import unrounded
from .node import (
    CONSTANT,
    INPUT,
    OPS,
    VARIABLE,
    Node,
    Op,
    Shape,
    Type,
    Value,
    broadcast,
    cast,
    constant,
    leaf,
    make,
)
from .state import clock
from .turns import in_turn, inner_lock

__all__ = [
    "CONSTANT",
    "INPUT",
    "OPS",
    "VARIABLE",
    "Backend",
    "DeviceError",
    "Graph",
    "KernelTime",
    "Node",
    "Op",
    "Profile",
    "Program",
    "Rule",
    "Shape",
    "Storage",
    "Type",
    "Value",
    "accelerators",
    "aligned_copy",
    "aligned_empty",
    "broadcast",
    "cast",
    "clock",
    "constant",
    "dtypes",
    "get_backend",
    "get_num_threads",
    "in_turn",
    "inner_lock",
    "interrupt_listener",
    "leaf",
    "located",
    "make",
    "matches",
    "new_lock",
    "optimized",
    "out_of_range",
    "report_progress",
    "rewrite",
    "scalar_of",
    "uninterrupted",
    "unrounded",
    "usable_cores",
]
