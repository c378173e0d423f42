"""The CPU that kernels are compiled for, and LLVM's compiler for it."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import llvmlite.binding as llvm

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


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    """It owns the machine code for good, since XLA has no way to forget a handler."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target.__wrapped__(host()))


def load(source: str, function: str, machine: Machine) -> int:
    """Compile LLVM assembly into this process, and return the address of its one public function."""
    module, target = optimised(source, machine)
    name = module.get_function(function).name = f"{function}{next(_numbers)}"
    _engine().add_object_file(llvm.ObjectFileRef.from_data(target.emit_object(module)))
    _engine().finalize_object()
    return _engine().get_function_address(name)
