"""Compiles every kernel that has run on the stand-in with NVIDIA's compiler, which needs no GPU and no driver."""

import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

from cuda.bindings import nvrtc

from graphdl.backends.cupy.modules import OPTIONS, PRELUDE
from support.cuda.host_launches import BUILD

KERNELS_A_MODULE = 50


def complaints(kernels):
    """The errors in these kernels, compiled to an H100's machine code as CuPy would, but with less optimisation."""
    options = [option.encode() for option in (*OPTIONS, "-ftz=true", "-arch=sm_90", "--Ofast-compile=max")]
    _, program = nvrtc.nvrtcCreateProgram((PRELUDE + "".join(kernels)).encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode().strip("\0 \n") if status != nvrtc.nvrtcResult.NVRTC_SUCCESS else ""


def main():
    sources = [path.read_text().removeprefix(PRELUDE) for path in BUILD.glob("*.cu")]
    kernels = sorted({kernel for source in sources for kernel in re.split('(?=extern "C")', source)[1:]})
    modules = [kernels[i : i + KERNELS_A_MODULE] for i in range(0, len(kernels), KERNELS_A_MODULE)]
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
        failures = [log for log in pool.map(complaints, modules) if log]
    print(*failures, f"NVRTC: {len(kernels)} kernels, {len(failures)} of {len(modules)} modules failed", sep="\n")
    return bool(failures or not kernels)


if __name__ == "__main__":
    sys.exit(main())
