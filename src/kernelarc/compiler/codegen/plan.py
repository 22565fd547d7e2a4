"""A program as the source of one shape's plan."""

import collections
import keyword
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from kernelarc.compiler.codegen.bundle import KERNEL_MODULES
from kernelarc.compiler.codegen.expressions import ExpressionWriter
from kernelarc.compiler.ir import (
    MOVING,
    Kernel,
    Program,
    is_mutation,
    is_tensor,
    is_unknown,
    operation,
    owners_of,
    returned_nodes,
)
from kernelarc.compiler.passes.returns import endings, with_own_bases
from kernelarc.compiler.schedule import segments
from kernelarc.compiler.schedule.arrangement import arranged
from kernelarc.compiler.schedule.dependencies import branches_of
from kernelarc.compiler.schedule.fixed_runs import as_program, with_fixed_runs
from kernelarc.compiler.schedule.lifetimes import freed_after
from kernelarc.compiler.schedule.repetition import outline
from kernelarc.compiler.schedule.write_back import written_back
from kernelarc.runtime.inductor.persistent_reduction import WHOLE_ROWS
from kernelarc.runtime.torch_compat.core import pytree

WIDTH = 120
_RESHAPES = ("reshape", "narrow", "expand", "unsqueeze", "squeeze")
_LONGEST_INLINED = 200  # characters. Python cannot parse a chain of any length
_RESERVED = {"torch", "aten", "F", "functools", "reference", "device", "signature", "graphed", "run", "cublaslt"}
_RESERVED |= {"plan", "outputs", "PLANS", "TUNED_ON", "backward", "forward", "untuned", "differentiable", "overlap"}
_RESERVED |= {"WARM_UP", "WarmUp", "Dispatcher", "Bucket", "key", "substitute", "laid_out", "compiled"}
_RESERVED |= {"compiled_ahead", "graphed_with_updates", "branches", "Branches", *KERNEL_MODULES}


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


def unique_name(wish: str, taken: set[str], number: int = 0) -> str:
    """It tries the suffixes from `number` on."""
    stem = wish if wish.isidentifier() and wish.isascii() and not re.match(r"(plan|epilogue|start)_", wish) else "value"
    name = f"{stem}_{number}" if number else stem
    while name in taken or name in _RESERVED or keyword.iskeyword(name):
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


def write_plan(name: str, program: Program, parameters: Sequence[str], checks_overlap: bool = True) -> Plan:
    """If an input that it updates overlaps another, the plan calls the reference. A caller may check that instead."""
    modules = {node.target.module for node in program.nodes if isinstance(node.target, Kernel)}
    modules |= {"runtime.cuda.cuda_graph"} if program.captured else set()
    if program.graph is not None:
        check = overlap_check(program, parameters, f"reference.run({', '.join(parameters)})") if checks_overlap else []
        modules |= {"runtime.dispatch.overlap"} if program.state else set()
        source = _traced_source(name, with_own_bases(program), parameters, modules, check)
    else:
        function = f"reference.{program.entry}"
        if program.compile_options is not None:
            modules.add("runtime.inductor.jit")
            arguments = [f"entry={program.entry!r}"] if program.entry != "run" else []
            if program.is_bucketed:
                arguments.append("warm_up=WARM_UP")
            elif program.depends_on_data and not program.has_varying_inputs:
                arguments.append("once=True")
            function = f"compiled({', '.join([*arguments, _compile_settings(program)])})(reference)"
        source = f"{name} = {program.capturer}({function})" if program.captured else f"{name} = {function}"
    return Plan(
        source, modules, program.files, {file.removesuffix(".py") for file in program.files}, program.definitions
    )


def overlap_check(program: Program, parameters: Sequence[str], otherwise: str) -> list[str]:
    """Lines that return `otherwise` if an update of one input could show in another, which moves take it not to."""
    state = [_access(node, parameters) for node in program.state]
    if not state:
        return []
    return [f"if overlap.touches_another([{', '.join(state)}], [{', '.join(parameters)}]):", f"    return {otherwise}"]


def _access(placeholder: Node, parameters: Sequence[str]) -> str:
    position, *keys = placeholder.meta["path"]
    return f"{parameters[position.idx]}{pytree.keystr(tuple(keys))}"


def _traced_source(
    name: str, program: Program, parameters: Sequence[str], modules: set[str], check: Sequence[str] = ()
) -> str:
    """Adds to `modules` those of the bundle that the source calls."""
    if program.captured and program.is_bucketed:
        program, runs = with_fixed_runs(program)
        return _Writer(name, program, parameters, modules, check).source_around_graphs(runs)
    return _Writer(name, _scheduled(program), parameters, modules, check).source()


def _scheduled(program: Program) -> Program:
    return written_back(program if program.compile_options is None else arranged(program))


def has_branches(program: Program) -> bool:
    """Whether any of its calls, or of its compiled runs, could run side by side."""
    program = _scheduled(program)
    runs = [] if program.compile_options is None else segments.compilable_runs(program)
    return bool(branches_of(_steps(segments.body(program), runs)))


def _steps(nodes: list[Node], runs: list[list[Node]]) -> list[list[Node]]:
    """The runs, and each other node alone."""
    starts = {run[0]: run for run in runs}
    steps = []
    position = 0
    while position < len(nodes):
        steps.append(starts.get(nodes[position], [nodes[position]]))
        position += len(steps[-1])
    return steps


def _compile_settings(program: Program) -> str:
    own = {name: on for name, on in (program.compile_options or {}).items() if name != WHOLE_ROWS}
    options = ", mutates=True" if program.updates_inputs else ""
    if program.is_stock:
        options = ", stock=True"
    if own:
        options += f", options={own!r}"
    if program.is_bucketed:  # a traced plan marks the axes that move
        return f"dynamic={program.graph is None or None}{options}"
    return f"dynamic={None if program.has_varying_inputs else False}{options}"


def _statement(assigned: str, function: str, arguments: list[str]) -> list[str]:
    expression = f"{function}({', '.join(arguments)})" if function else arguments[0]
    if len(line := f"{assigned}{expression}") + 4 <= WIDTH or not function:
        return [line]
    return [f"{assigned}{function}(", *(f"    {argument}," for argument in arguments), ")"]


def _function(name: str, parameters: Sequence[str], lines: list[str], decorators: Sequence[str] = ()) -> str:
    return "\n".join([*decorators, f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in lines)])


def _name_for(node: Node) -> str:
    if isinstance(node.target, Kernel):
        name = node.target.name
    elif is_unknown(node):
        name = str(node.target).split(".")[1]
    else:
        name = operation(node) or "part"
    return name.strip("_").replace("scaled_dot_product_", "")


class _Writer:
    def __init__(
        self, name: str, program: Program, parameters: Sequence[str], modules: set[str], check: Sequence[str]
    ) -> None:
        self._check = check
        self._name = name
        self._modules = modules
        self._program = program
        self._parameters = parameters
        self._names: dict[Node, str] = {}
        self._expressions = ExpressionWriter(self._names, program.target.device)
        self._helpers: list[str] = []
        self._shared: dict[Hashable, str] = {}  # the name of the helper for each outline
        self._is_compiled_whole = False
        self._results = collections.Counter(returned_nodes(program.output))
        self._writes = any(map(is_mutation, program.nodes))
        taken = set(parameters)
        wished = collections.Counter[str]()
        for node in program.nodes:
            if node.op == "placeholder":
                self._names[node] = _access(node, parameters)
            else:
                wish = _name_for(node)
                self._names[node] = unique_name(wish, taken, wished[wish])
                wished[wish] += 1
        self._taken = taken

    def source(self) -> str:
        program = self._program
        nodes = segments.body(self._program)
        runs = [] if program.compile_options is None else segments.compilable_runs(program)
        lines = self._opening()
        decorators = [f"@{program.capturer}"] if program.captured else []
        has_constants = any(node.meta.get("hoisted") for node in program.nodes)
        if runs == [nodes] and not (program.is_bucketed or self._check or has_constants):
            decorators = [*decorators, self._compiled(nodes)]
            self._is_compiled_whole = True
            runs = []
        return self._written(lines, runs, self._call_compiled, decorators)

    def source_around_graphs(self, runs: list[list[Node]]) -> str:
        """Only those runs are compiled, and what lies between them is not."""
        return self._written(self._opening(), runs, self._call_graphed, [])

    def _call_compiled(self, run: list[Node]) -> list[str]:
        return self._call_helper(run, f"fused_{len(self._helpers)}", self._compiled(run))

    def _call_graphed(self, run: list[Node]) -> list[str]:
        name = f"{self._name}_fixed_{len(self._helpers)}"
        parameters, results = ([self._names[node] for node in side(run)] for side in (segments.reads, segments.results))
        self._helpers.append(_traced_source(name, as_program(self._program, run), parameters, self._modules))
        return _statement(f"{', '.join(results)} = ", name, parameters)

    def _written(
        self, lines: list[str], runs: list[list[Node]], call: Callable[[list[Node]], list[str]], decorators: list[str]
    ) -> str:
        nodes = segments.body(self._program)
        inlined = {node for node in nodes if (not runs or node.meta.get(segments.BETWEEN_RUNS)) and self._inline(node)}
        steps = _steps([node for node in nodes if node not in inlined], runs)
        starts = {run[0] for run in runs}
        written = [call(step) if step[0] in starts else self._lines(step[0]) for step in steps]
        branches = branches_of(steps) if self._program.is_branched and not self._program.is_bucketed else []
        for number, (first, after) in enumerate(branches):
            waits = f", after={after}" if after else ""
            written[first].insert(0, f"branches.begin({number}{waits})")
        if branches:
            self._modules.add("runtime.cuda.streams")
            lines.append("with Branches() as branches:")
        elif not self._is_compiled_whole:  # on another stream, a branch may still be reading
            for step, freed in zip(written, freed_after(steps, inlined, owners_of(self._program.nodes)), strict=True):
                if freed:
                    step.append(f"del {', '.join(self._names[node] for node in freed)}")
        lines += [("    " if branches else "") + line for step in written for line in step]
        lines += self._return()
        if _reads_device(lines):
            lines.insert(0, f"device = {self._first_tensor}.device")
        return "\n\n\n".join([*self._helpers, _function(self._name, self._parameters, lines, decorators)])

    def _compiled(self, run: list[Node]) -> str:
        program = self._program
        reads = segments.reads(run)
        takes_only_tensors = reads and all(map(is_tensor, reads + segments.results(run)))  # a number would be baked in
        moving = {at: node.meta[MOVING] for at, node in enumerate(reads) if node.meta.get(MOVING)}
        options = [f"options={program.compile_options!r}"] if program.compile_options else []
        if program.is_ahead and takes_only_tensors:
            mutates = self._writes or program.updates_inputs
            arguments = [str(moving)] if moving else []
            if mutates:
                arguments.append("mutates=True")
            self._modules.add("runtime.inductor.aoti")
            return f"@compiled_ahead({', '.join(arguments + options)})"
        self._modules.add("runtime.inductor.jit")
        is_direct = (program.is_direct and not program.captured) or WHOLE_ROWS in (program.compile_options or {})
        if is_direct and takes_only_tensors and not program.is_bucketed:
            mutates = program.updates_inputs or any(map(is_mutation, run))
            arguments = ["direct=True", "mutates=True"] if mutates else ["direct=True"]
            return f"@compiled({', '.join(arguments + options)})"
        if not self._program.is_bucketed:
            return f"@compiled({_compile_settings(self._program)})"
        # A warm-up makes no backward pass, which therefore compiles when it first runs.
        warm_up = "WarmUp()" if program.is_backward else "WARM_UP"
        return f"@compiled(moving={moving}, warm_up={warm_up}, {_compile_settings(self._program)})"

    def _opening(self) -> list[str]:
        return [*self._check, *self._unnest(), *self._constants()]

    def _unnest(self) -> list[str]:
        """Tensors inside nested inputs get names, so that helpers can take them."""
        inputs = [node for node in self._program.nodes if node.op == "placeholder"]
        lines = []
        self._first_tensor = self._names[inputs[0]]
        for node in inputs:
            if node.users and not (access := self._names[node]).isidentifier():
                self._names[node] = unique_name(re.sub(r"\W+", "_", access).strip("_"), self._taken)
                lines.append(f"{self._names[node]} = {access}")
        return lines

    def _inline(self, node: Node) -> bool:
        """A view that is used once reads better where it is used."""
        # A reshape may be a copy, which must not be put off until after a write.
        is_view = operation(node) == "permute" or (operation(node) in _RESHAPES and not self._writes)
        if not (is_view and len(node.users) == 1 and self._results[node] < 2):
            return False
        function, arguments = self._expressions.call(node)
        expression = f"{function}({', '.join(arguments)})" if function else arguments[0]
        if len(expression) > _LONGEST_INLINED:
            return False
        self._names[node] = expression
        return True

    def _constants(self) -> list[str]:
        hoisted = [node for node in self._program.nodes if node.meta.get("hoisted")]
        return self._call_helper(hoisted, "constants", "@functools.cache") if hoisted else []

    def _lines(self, node: Node) -> list[str]:
        return _statement(f"{self._names[node]} = " if node.users else "", *self._expressions.call(node))

    def _call_helper(self, run: list[Node], suffix: str, decorator: str) -> list[str]:
        results = ", ".join(self._names[node] for node in segments.results(run))
        lines = [line for node in run for line in self._lines(node)] + ([f"return {results}"] if results else [])
        parameters = [self._names[node] for node in segments.reads(run)]
        if _reads_device(lines):
            parameters.append("device")
        key = (decorator, outline(run, self._program.target.device))
        if key not in self._shared:
            self._shared[key] = f"{self._name}_{suffix}"
            self._helpers.append(_function(self._shared[key], parameters, lines, [decorator]))
        return _statement(results and f"{results} = ", self._shared[key], parameters)

    def _return(self) -> list[str]:
        """The caller owns what it gets, and finds it laid out as the reference's."""
        lines = []
        for node, ending in endings(self._program).items():
            self._names[node] += ending
            if self._results[node] > 1:  # one tensor, however often it is returned
                name = unique_name("result", self._taken)
                lines.append(f"{name} = {self._names[node]}")
                self._names[node] = name
        return [*lines, f"return {self._expressions.value(self._program.output.args[0])}"]


def _reads_device(lines: list[str]) -> bool:
    return any(re.search(r"(?<![.\w])device\b(?![=(])", line) for line in lines)
