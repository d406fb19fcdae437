"""Engine: one module of IR as executable memory, given back when the last user lets go."""

import weakref

import llvmlite.binding as llvm

from .target import Target

_BYTES = 500_000  # what LLVM keeps for any module
_BYTES_A_CHARACTER = 10


class Engine:
    def __init__(self, source: str, target: Target) -> None:
        self.nbytes = _BYTES + _BYTES_A_CHARACTER * len(source)  # an estimate
        # A context of its own, since the global one never frees anything. The IR needs no optimisation pipeline.
        context = llvm.create_context()
        module = llvm.parse_assembly(source, context)
        module.triple = target.triple
        module.verify()
        external = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
        self._engine = llvm.create_mcjit_compiler(module, target.machine())
        # Not at exit, when a worker thread may still be running the code.
        weakref.finalize(self, _release, self._engine, context).atexit = False
        # LLVM would link a missing symbol as null, and the first call would crash.
        if missing := [name for name in external if not llvm.address_of_symbol(name)]:
            raise RuntimeError(f"this process lacks the C functions {missing}; pass backend='numpy'")
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_global_value_address(name)


def _release(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()
