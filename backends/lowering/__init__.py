"""Graph -> statements over strided buffers -> fused kernels -> an order and a memory plan. It knows no target."""

from .flat import flat_kernel
from .kernel import Access, HostCall, Instruction, Kernel, Launch, Loop, Repetition, Step, While
from .plan import Plan, all_steps, lower
from .views import Buffer, View

__all__ = [
    "Access",
    "Buffer",
    "HostCall",
    "Instruction",
    "Kernel",
    "Launch",
    "Loop",
    "Plan",
    "Repetition",
    "Step",
    "View",
    "While",
    "all_steps",
    "flat_kernel",
    "lower",
]
