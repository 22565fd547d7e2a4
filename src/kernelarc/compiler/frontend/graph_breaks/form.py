"""A reference whose parts have plans of their own, each behind a gate. Its other statements run as they are written."""

import ast
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelarc.compiler.codegen.expressions import ExpressionWriter
from kernelarc.compiler.codegen.names import unique_name
from kernelarc.compiler.codegen.plan import Plan, joined, overlap_check, write_plan
from kernelarc.compiler.forms import Form, Rewrite
from kernelarc.compiler.frontend.graph_breaks.liveness import Block
from kernelarc.compiler.frontend.graph_breaks.parts import Part, find_parts
from kernelarc.compiler.frontend.graph_breaks.statements import Body
from kernelarc.compiler.frontend.graph_breaks.variables import Anatomy, Subject, is_helper, with_blocks
from kernelarc.compiler.program import Program
from kernelarc.problem.gathering import parse
from kernelarc.problem.shapes import Shape

_ON_THE_WHOLE = {"inductor", "cuda_graph"}


class GraphBreakForm(Form):
    """Its programs are the whole, and then the parts."""

    def __init__(self, whole: Program, parts: Sequence[Part], body: Body, anatomy: Anatomy) -> None:
        super().__init__(dataclasses.replace(whole, has_parts=True), *(part.program for part in parts))
        self._parts = parts
        self._body = body
        self._anatomy = anatomy

    def rewritten(self, rewrite: Rewrite) -> tuple[list[Program], set[str]]:
        whole, *parts = (program.copy() for program in self.programs)
        on_whole = rewrite(whole)
        on_parts = list(map(rewrite, parts))
        around = set[str]()
        if not whole.depends_on_data:  # then one graph can hold it all
            around = on_whole & {"cuda_graph"}
            on_parts = [applied - {"cuda_graph"} for applied in on_parts]
        applied = set[str]().union(*on_parts)
        if not applied or ("inductor" in on_whole and applied <= _ON_THE_WHOLE):
            return [whole], on_whole
        whole.captured = bool(around)
        for part, moves in zip(parts, on_parts, strict=True):
            part.graph = part.graph if moves else None
            part.captured = "cuda_graph" in moves
        return [whole, *parts], applied | around

    def write(self, name: str, programs: Sequence[Program], parameters: Sequence[str]) -> Plan:
        if len(programs) == 1:
            return super().write(name, programs, parameters)
        used = {
            f"{name}_part_{index}": part._replace(program=program)
            for index, (part, program) in enumerate(zip(self._parts, programs[1:], strict=True))
            if program.graph is not None
        }
        body = self._body.source(f"{name}_body", list(used), self._with_parts(self._body.statements, used))
        inner = f"substitute({self._anatomy.inner}, {name}_body({', '.join(used)}))"
        function = self._anatomy.around.format(inner)
        modules = {"runtime.dispatch.substitute"}
        if programs[0].captured:
            modules.add("runtime.cuda.cuda_graph")
        last = f"{name} = {programs[0].capturer}({function})" if programs[0].captured else f"{name} = {function}"
        plans = [plan for both in used.items() for plan in self._gated(*both)]
        return joined(*plans, Plan(body), Plan(last, modules))

    def _with_parts(self, block: Block, used: dict[str, Part]) -> Block:
        starts = {part.first: (name, part) for name, part in used.items() if part.block is block}
        statements = list[ast.stmt]()
        at = 0
        while at < len(block):
            if at not in starts:
                statements.append(with_blocks(block[at], lambda inner: self._with_parts(inner, used)))
                at += 1
                continue
            name, part = starts[at]
            run = block[at : part.end]
            at = part.end
            taking = f"{', '.join(part.results)}, = {name}_made" if part.results else "pass"
            choice: Any = parse(f"if ({name}_made := {name}({', '.join(part.inputs)})) is not None: {taking}").body[0]
            choice.orelse = [statement for statement in run if statement not in self._body.definitions.values()]
            statements += [*(statement for statement in run if statement not in choice.orelse), choice]
        return statements

    def _gated(self, name: str, part: Part) -> list[Plan]:
        taken = {"weights", "made"}
        device = part.program.target.device
        names = {variable: unique_name(variable, taken) for variable in part.inputs}
        # A plan takes its device from its tensors.
        gated = {
            names[variable]: seen.described for variable, seen in part.inputs.items() if not _is(seen.value, device)
        }
        for place in part.program.floats_on_device:
            varying = list(names.values())[place]
            gated[f"type({varying})"] = gated.pop(varying)
        helpers = [names[variable] for variable, seen in part.inputs.items() if is_helper(seen.value, device)]
        for helper in helpers:
            gated[f"settings_of({helper})"] = gated.pop(helper)
        lines = []
        if part.weights:
            gated["weights"] = tuple(part.weights.items())
            lines += [
                f"weights = {name}_weights.read()",
                f"weights = {{name: weights[name] for name in {list(part.weights)}}}",
            ]
        parameters = [*names.values(), *(["weights"] if part.weights else [])]
        made = itertools.count()
        results = _as_source(tuple(part.results.values()), made, device)
        lines += [
            f"plan = {name}_plans.plan(signature({', '.join(gated)}))",
            "if not plan:",
            "    return None",
            *overlap_check(part.program, parameters, "None"),
            f"made = plan({', '.join('None' if name in helpers else name for name in parameters)})",
            f"return {results}",
        ]
        expected = tuple(gated.values())
        source = f"{name}_takes = {expected!r}\n{name}_plans = Dispatcher({{{name}_takes: {name}_plan}})"
        source += f"\n\n\ndef {name}({', '.join(names.values())}):"
        if part.weights:  # looked up now, since a kernel puts something else in the place of `reference`
            source = f"{name}_weights = {self._anatomy.weights}\n{source}"
        plan = write_plan(f"{name}_plan", part.program, parameters, checks_overlap=False)
        return [plan, Plan("\n    ".join([source, *lines]))]


def _has_varying_sizes(whole: Program, shape: Shape) -> bool:
    return whole.has_varying_inputs and any(type(shape.seen.inputs[at]) is not float for at in shape.seen.varying)


def with_parts(form: Form, subject: Subject, shape: Shape) -> Form:
    whole = form.programs[0]
    if whole.graph is not None or whole.is_bucketed or whole.fills_the_device or _has_varying_sizes(whole, shape):
        return form
    parts = find_parts(subject, shape, whole.target)
    return GraphBreakForm(whole, parts, subject.body, subject.anatomy) if parts and subject.body else form


def _as_source(value: Any, positions: Iterator[int], device: torch.device) -> str:
    if isinstance(value, torch.Tensor):
        made = f"made[{next(positions)}]"
        return f"{made}.contiguous()" if value.is_contiguous() else f"laid_out({made}, {value.stride()})"
    if _is(value, device):
        return f"torch.empty(0, device={device.type!r}).device"
    if type(value) in (list, tuple):
        items = ", ".join(_as_source(item, positions, device) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_as_source(item, positions, device)}" for key, item in value.items()) + "}"
    return repr(value) if isinstance(value, torch.Size) else ExpressionWriter({}, torch.device("meta")).value(value)


def _is(value: Any, device: torch.device) -> bool:
    return isinstance(value, torch.device) and value == device
