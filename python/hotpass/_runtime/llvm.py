"""Compiles kernels for this processor, with the LLVM inside llvmlite."""

import functools
import threading

import llvmlite.binding as llvm

from hotpass import _core
from hotpass._runtime.source import Source


class Llvm:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._processor = llvm.get_host_cpu_name()
        self._features = features = llvm.get_host_cpu_features().flatten()
        self._machine = self._new_machine()
        self._lock = threading.Lock()  # LLVM's objects are not for several threads
        self._engines: list[llvm.ExecutionEngine] = []  # they own the loaded code
        vector_bytes = 64 if "+avx512bw" in features else 32 if "+avx2" in features else 16
        self.target = _core.Target(cuda=False, vector_bytes=vector_bytes)
        self.identity = f"{self._processor} {features}"

    def _new_machine(self) -> llvm.TargetMachine:
        return llvm.Target.from_default_triple().create_target_machine(
            cpu=self._processor, features=self._features, opt=2, jit=True
        )

    def compile(self, source: Source) -> bytes:
        with self._lock:
            module = llvm.parse_assembly(source.text, llvm.create_context())
            module.triple = self._machine.triple
            module.data_layout = str(self._machine.target_data)
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            tuning = llvm.create_pipeline_tuning_options()
            passes.run(module, llvm.create_pass_builder(self._machine, tuning))
            return bytes(self._machine.emit_object(module))

    def load(self, source: Source, image: bytes) -> int:
        with self._lock:
            # An engine of its own, since kernels of different graphs may share a name.
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._new_machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(image))
            engine.finalize_object()
            self._engines.append(engine)
            return int(engine.get_function_address(source.name))


@functools.cache
def toolchain() -> Llvm:
    return Llvm()
