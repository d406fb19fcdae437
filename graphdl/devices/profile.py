"""What `step.profile` returns."""

import os
from typing import NamedTuple


class KernelTime(NamedTuple):
    """One kernel's share of a call. Inside a loop, the figures cover all its steps."""

    description: str
    seconds: float
    flops: float
    bytes: float  # of the operands that it reads and writes
    sources: tuple[str, ...]  # the user's lines, as file:line


class Profile(list[KernelTime]):
    """The kernels of a call, in the order that they run. Print it for a table."""

    @property
    def seconds(self) -> float:
        """The time of all the kernels together."""
        return sum(kernel.seconds for kernel in self)

    def __str__(self) -> str:
        lines = [f"{'us':>9}{'share':>7}{'GFLOP/s':>9}{'KB':>10}  kernel"]
        for kernel in self:
            seconds = max(kernel.seconds, 1e-12)
            where = ", ".join(os.path.basename(source) for source in kernel.sources)
            figures = (
                f"{1e6 * seconds:9.2f}{seconds / max(self.seconds, 1e-12):7.1%}{kernel.flops / seconds / 1e9:9.1f}"
            )
            lines.append(f"{figures}{kernel.bytes / 1024:10.1f}  {kernel.description}  ({where})")
        return "\n".join([*lines, f"{1e6 * self.seconds:9.2f}  in all, in {len(self)} kernels"])
