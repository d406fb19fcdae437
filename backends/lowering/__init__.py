"""Graph -> statements over strided buffers -> fused kernels -> an order and a memory plan. It knows no target."""

from .costs import CYCLES_WORTH_SHARING, cycles_of
from .flat import flat_kernel
from .kernel import Access, HostCall, Instruction, Kernel, Launch, Loop, Parts, Repetition, Step, While
from .plan import Plan, all_steps, lower
from .statements import INDEX
from .views import Buffer, View

__all__ = [
    "CYCLES_WORTH_SHARING",
    "INDEX",
    "Access",
    "Buffer",
    "HostCall",
    "Instruction",
    "Kernel",
    "Launch",
    "Loop",
    "Parts",
    "Plan",
    "Repetition",
    "Step",
    "View",
    "While",
    "all_steps",
    "cycles_of",
    "flat_kernel",
    "lower",
]
