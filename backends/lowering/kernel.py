"""What lowering hands to a code generator."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphdl.backend import Node, Shape, located, out_of_range

from .views import Buffer, View


class Access(NamedTuple):
    """How a kernel walks one operand: a stride in elements for each axis of `shape + reduced`."""

    dtype: np.dtype
    strides: tuple[int, ...]


class Instruction(NamedTuple):
    """One step of the computation at a single position. `args` are the positions of earlier instructions.

    `op` is an element-wise primitive, or one of these:

    constant       `attr` is the bit pattern
    load, index    the element of access `attr`, or its offset
    gather         the element of access `attr[0]`, `args[0] * attr[1]` further on
    root           the result of the kernel's root
    store          write `args[0]` to access `attr[0]`, adding if `attr[1]`; `args[1] * attr[2]` further on, if given
    check_range    `attr` is (size, wrap)
    scramble       the key of a draw, from the generator's counter
    uniform        a draw, from a key and an index
    """

    op: str
    dtype: np.dtype
    args: tuple[int, ...] = ()
    attr: Any = None


class Kernel(NamedTuple):
    """For each position of `shape`: compute the root, if any, and then run `body`. It names no buffer.

    A root "sum", "max" or "min" combines the last value of `prologue` over the `reduced` axes. "cumulative_sum" writes
    its running totals to access 0. "matmul" multiplies accesses 0 and 1, and then `shape` ends with rows and columns.
    If it has two reduced axes, accesses 2 and 3 hold offsets that are added to access 0. Only CPUs are given that form.
    """

    shape: Shape
    accesses: tuple[Access, ...]
    body: tuple[Instruction, ...]
    root: str | None = None
    reduced: Shape = ()
    prologue: tuple[Instruction, ...] = ()
    ordered: bool = False  # positions may write to the same place, so they must run in order


@dataclass(eq=False, kw_only=True)
class Step:
    reads: list[Buffer]
    writes: list[Buffer]
    may_fail: bool = False
    # Pairs (read, written) that may be the same memory, since each position reads only what it then writes.
    in_place: set[tuple[Buffer, Buffer]] = field(default_factory=set)


@dataclass(eq=False)
class Launch(Step):
    kernel: Kernel
    operands: list[tuple[Buffer, int] | None]  # each access's buffer and offset; None for an index
    nodes: list[Node]  # where it came from

    def failure(self, bits: int) -> Exception:
        """The error for a failed check. `bits` are those of the index that was out of range."""
        node = next(node for node in self.nodes if node.op.may_fail)
        if node.op.name == "check":
            return located(node.attrs.get("error", ValueError), node.attrs["message"], node.source)
        index = np.array(bits % 2**64, np.uint64).astype(node.inputs[0].dtype).item()
        return located(IndexError, out_of_range(index, node.attrs["size"], node.attrs["what"]), node.source)


@dataclass(eq=False)
class HostCall(Step):
    """An op with no kernel, which the array library runs. Its results go to `writes`."""

    node: Node
    operands: list[View]


@dataclass(eq=False)
class Repetition(Step):
    """Before step i, each moving buffer is pointed at item i of its view's leading axis."""

    body: list[Step]
    length: View
    reverse: bool
    moving: list[tuple[Buffer, View]]
    is_branch: bool  # whether it takes one step at most. It may then write to Variables, so Ctrl-C must wait for it


class Loop(Repetition):
    """Takes `length` steps."""


class While(Repetition):
    """Also ends before any step at which `going` is false."""

    @property
    def going(self) -> View:
        return self.writes[0].view()


@dataclass(eq=False)
class Parts(Repetition):
    """Steps that do not depend on each other, so that threads may take them at once. Only CPUs are given these.

    The body reaches outer buffers through `moving` alone, cannot fail, and has an arena of its own for each thread.
    """

    cycles: float  # a rough measure of all the work
    offsets: dict[Buffer, int] = field(default_factory=dict)
    arena_size: int = 0

    @property
    def count(self) -> int:
        return self.moving[0][1].shape[0]
