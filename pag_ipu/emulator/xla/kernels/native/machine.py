"""The CPU that kernels are compiled for, and LLVM's compiler for it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from ... import disk

_numbers = itertools.count()


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str
    # The floats in one vector register, and the number of such registers.
    lanes: int
    registers: int


def describe(triple: str, cpu: str, features: str) -> Machine:
    present = features.split(",")
    lanes = 16 if "+avx512f" in present else 8 if "+avx" in present else 4
    return Machine(triple, cpu, features, lanes, 16 if triple.startswith("x86") and lanes < 16 else 32)


@functools.cache
def host() -> Machine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def _target(machine: Machine) -> llvm.TargetMachine:
    return llvm.Target.from_triple(machine.triple).create_target_machine(machine.cpu, machine.features, jit=True)


def optimised(source: str, machine: Machine) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    target = _target(machine)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    # Kernels come already vectorised and unrolled, so LLVM need only put their variables into registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return module, target


def _object_code(source: str, machine: Machine) -> bytes:
    key = hashlib.sha256(f"{llvmlite.__version__}{llvm.llvm_version_info}{machine}{source}".encode()).hexdigest()
    code = disk.fetch(key)
    if code is None:
        module, target = optimised(source, machine)
        code = target.emit_object(module)
        disk.keep(key, code)
    return code


@functools.cache
def _linker() -> llvm.LLJIT:
    linker = llvm.create_lljit_compiler()
    # It must outlast every library, in whatever order Python drops them at exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))
    return linker


def load(source: str, functions: Sequence[str], machine: Machine) -> llvm.ResourceTracker:
    """Compile LLVM assembly into this process. `result[function]` is an address, which lasts as long as the result."""
    builder = llvm.JITLibraryBuilder().add_object_img(_object_code(source, machine)).add_current_process()
    for function in functions:
        builder.export_symbol(function)
    return builder.link(_linker(), f"library{next(_numbers)}")
