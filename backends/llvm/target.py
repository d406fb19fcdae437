"""The processor that code is generated for."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    features: str
    vector_bits: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def machine(self) -> llvm.TargetMachine:
        if self.triple == llvm.get_process_triple():
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        # No CPU name: a virtual machine may report a wrong one, while its feature flags are right.
        return llvm.Target.from_triple(self.triple).create_target_machine(features=self.features, opt=2, jit=True)


@functools.cache
def host_target(most_bits: int | None = None) -> Target:
    """This machine, with vectors of at most `most_bits`, which defaults to the variable GRAPHDL_VECTOR_BITS."""
    most_bits = most_bits or int(os.environ.get("GRAPHDL_VECTOR_BITS", 512))
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return Target(triple, "+neon", 128, 32)
    if not triple.startswith("x86_64"):
        raise RuntimeError(f"the llvm backend serves x86-64 and AArch64, not {triple}; pass backend='numpy'")
    present = llvm.get_host_cpu_features()
    for bits, registers, needed in (
        (512, 32, ["avx512f", "avx512dq", "avx512bw", "avx512vl", "fma", "bmi", "bmi2", "popcnt"]),
        (256, 16, ["avx2", "fma", "bmi", "popcnt"]),
        (128, 16, ["sse4.1"]),
    ):
        if bits <= most_bits and all(present.get(name) for name in needed):
            extras = ["avx512bf16"] if bits == 512 and present.get("avx512bf16") else []
            return Target(triple, ",".join("+" + name for name in needed + extras), bits, registers)
    return Target(triple, "", 128, 16)
