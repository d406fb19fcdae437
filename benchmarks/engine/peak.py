"""What bounds the other figures: a core's float32 peak, and the time that a cache line takes between two cores.

python benchmarks/engine/peak.py

On a virtual machine both change when the host moves the cores or gives their siblings to others, so this prints
several samples. Run it with nothing else at work.
"""

import ctypes
import threading
import time

import numpy as np

from graphdl.backends.llvm.engine import Engine
from graphdl.backends.llvm.ir import Function, Module
from graphdl.backends.llvm.target import host_target

SUMS, STEPS, TRIPS = 12, 2_000_000, 20_000

# Each of two threads waits for the count to be its turn, and adds one.
RALLY = """
@count = global i64 0, align 128
define void @rally(i64 %first, i64 %stop) {
entry:
  br label %wait
wait:
  %turn = phi i64 [%first, %entry], [%turn, %wait], [%later, %hit]
  %seen = load atomic i64, ptr @count acquire, align 8
  %mine = icmp eq i64 %seen, %turn
  br i1 %mine, label %hit, label %wait
hit:
  %next = add i64 %turn, 1
  store atomic i64 %next, ptr @count release, align 8
  %later = add i64 %turn, 2
  %more = icmp slt i64 %later, %stop
  br i1 %more, label %wait, label %done
done:
  ret void
}
"""


def multiply_adds(lanes: int) -> Module:
    module, dtype = Module(), np.dtype("float32")
    f = Function(module, "multiply_adds", "ptr %memory")
    places = [f.offset("%memory", dtype, i * lanes) for i in range(SUMS + 1)]
    x, *sums = (f.load(place, dtype, lanes) for place in places)
    sums = f.loop(0, STEPS, 1, lambda _, *sums: [x.intrinsic("fmuladd", x, total) for total in sums], sums)
    for place, total in zip(places, sums):
        f.store(place, total)
    return module


def main() -> None:
    lanes = host_target().vector_bits // 32
    engine, memory = Engine(RALLY + str(multiply_adds(lanes)), host_target()), np.zeros((SUMS + 1, lanes), "float32")
    compute = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.address("multiply_adds"))
    rally = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(engine.address("rally"))
    for first in range(0, 20 * 2 * TRIPS, 2 * TRIPS):
        partner = threading.Thread(target=rally, args=(first + 1, first + 2 * TRIPS))
        start = time.perf_counter()
        compute(memory.ctypes.data)
        peak = 2 * lanes * SUMS * STEPS / (time.perf_counter() - start)
        partner.start()
        start = time.perf_counter()
        rally(first, first + 2 * TRIPS)
        trip = (time.perf_counter() - start) / TRIPS
        partner.join()
        print(f"{peak / 1e9:6.1f} GFLOP/s on one core, {trip * 1e9:6.0f} ns to the other core and back")
        time.sleep(0.1)


if __name__ == "__main__":
    main()
