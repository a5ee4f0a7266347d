"""From LLVM's text to machine code in this process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding as llvm

from nnkit.backends.native.cpu import Cpu
from nnkit.backends.native.emitter import emit
from nnkit.backends.recent import Recent
from nnkit.loops.statements import Statement


class Code(NamedTuple):
    address: int
    owner: Any  # the code lives as long as this does


_compiled: Recent[Code] = Recent(1024)  # for all programs


def compiled(routines: Iterable[Statement], cpu: Cpu) -> dict[Statement, Code]:
    found = {code: _compiled.get((code, cpu)) for code in routines}
    names = {code: f"kernel_{number}" for number, code in enumerate(found) if not found[code]}
    new = load(module_text(names), list(names.values()), cpu) if names else []
    found.update((code, _compiled.put((code, cpu), made)) for code, made in zip(names, new, strict=True))
    return found  # type: ignore[return-value]


def module_text(names: dict[Statement, str]) -> str:
    definitions, declarations = zip(*(emit(code, name) for code, name in names.items()), strict=True)
    return "\n\n".join([*definitions, "\n".join({line: None for lines in declarations for line in lines})])


def load(text: str, names: Sequence[str], cpu: Cpu) -> list[Code]:
    machine = _machine(cpu)
    engine = llvm.create_mcjit_compiler(optimised(text, machine), machine)
    engine.finalize_object()
    return [Code(engine.get_function_address(name), engine) for name in names]


def source(code: Statement, cpu: Cpu) -> str:
    return str(optimised(module_text({code: "kernel"}), _machine(cpu)))


def assembly(code: Statement, cpu: Cpu) -> str:
    return assembly_of(module_text({code: "kernel"}), cpu)


def assembly_of(text: str, cpu: Cpu) -> str:
    machine = _machine(cpu)
    return str(machine.emit_assembly(optimised(text, machine)))


def optimised(text: str, machine: Any) -> Any:
    """The schedule has done the optimising. What is left is to put the tiles of sums into registers."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # LLVM answers a bad module by ending the process
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return module


def _machine(cpu: Cpu) -> Any:
    return _target(cpu.triple).create_target_machine(cpu.name, cpu.features, opt=2, jit=True)


@cache
def _target(triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)
