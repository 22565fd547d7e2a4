"""A program as the source of one shape's plan."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelarc.compiler.codegen.decorators import JIT, compile_settings
from kernelarc.compiler.codegen.functions import Functions, Writer, scheduled
from kernelarc.compiler.codegen.inputs import state_in
from kernelarc.compiler.effects import is_mutation
from kernelarc.compiler.ir import Kernel
from kernelarc.compiler.passes.returns import with_own_bases
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule import segments
from kernelarc.compiler.schedule.dependencies import branches_of
from kernelarc.compiler.schedule.statements import statements_of


@dataclass
class Plan:
    """`source` defines one callable, under the name that was asked for."""

    source: str
    modules: set[str] = field(default_factory=set)  # of the bundle
    files: dict[str, str] = field(default_factory=dict)
    imports: set[str] = field(default_factory=set)  # top-level modules among `files`
    definitions: dict[str, str] = field(default_factory=dict)


def joined(*plans: Plan) -> Plan:
    return Plan(
        "\n\n\n".join(plan.source for plan in plans),
        {module for plan in plans for module in plan.modules},
        {path: text for plan in plans for path, text in plan.files.items()},
        {module for plan in plans for module in plan.imports},
        {name: text for plan in plans for name, text in plan.definitions.items()},
    )


def write_plan(name: str, program: Program, parameters: Sequence[str], checks_overlap: bool = True) -> Plan:
    """If an input that it updates overlaps another, the plan calls the reference. A caller may check that instead."""
    modules = {node.target.module for node in program.nodes if isinstance(node.target, Kernel)}
    modules |= {"runtime.cuda.cuda_graph"} if program.captured else set()
    if program.graph is not None:
        check = overlap_check(program, parameters, f"reference.run({', '.join(parameters)})") if checks_overlap else []
        modules |= {"runtime.dispatch.overlap"} if program.state else set()
        functions = Functions(name, modules=modules)
        rest = f"{name}_rest" if program.floats_on_device else name
        Writer(with_own_bases(program), parameters, functions).write_plan(rest, check)
        if program.floats_on_device:
            functions.define(name, parameters, _sending_floats(rest, program, parameters), [])
        source = "\n\n\n".join(functions.sources)
    else:
        function = f"reference.{program.entry}"
        if program.compile_options is not None:
            modules.add(JIT)
            arguments = [f"entry={program.entry!r}"] if program.entry != "run" else []
            if program.is_bucketed:
                arguments.append("warm_up=WARM_UP")
            elif program.depends_on_data and not program.has_varying_inputs:
                arguments.append("once=True")
            function = f"compiled({', '.join([*arguments, compile_settings(program)])})(reference)"
        source = f"{name} = {program.capturer}({function})" if program.captured else f"{name} = {function}"
    return Plan(
        source, modules, program.files, {file.removesuffix(".py") for file in program.files}, program.definitions
    )


def _sending_floats(rest: str, program: Program, parameters: Sequence[str]) -> list[str]:
    """Lines that put the floats which vary on the device, before a CUDA graph or a compiler could keep their values."""
    listed = ", ".join(parameters)
    floats = [parameters[place] for place in program.floats_on_device]
    types = ", ".join(f"type({name})" for name in floats)
    lines = [f"if {{{types}}} != {{float}}:", f"    return reference.run({listed})"]
    for name in floats:
        lines.append(f"{name} = [torch.full((), {name}, dtype=torch.float64, device={program.target.device.type!r})]")
    return [*lines, f"return {rest}({listed})"]


def overlap_check(program: Program, parameters: Sequence[str], otherwise: str) -> list[str]:
    """Lines that return `otherwise` if an update of one input could show in another, which moves take it not to."""
    if not program.state:
        return []
    state = state_in(program, parameters)
    return [f"if overlap.touches_another({state}, [{', '.join(parameters)}]):", f"    return {otherwise}"]


def has_branches(program: Program) -> bool:
    """Whether any of its calls, or of its compiled runs, could run side by side."""
    if program.graph is None:
        return False
    program, runs = scheduled(dataclasses.replace(program, is_bucketed=False))  # a bucket's graphs have the branches
    writes = any(map(is_mutation, program.nodes))
    *statements, _ = statements_of([*segments.body(program), program.output], runs, writes)
    return bool(branches_of([statement.nodes for statement in statements]))
