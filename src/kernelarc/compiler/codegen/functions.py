"""A traced program as functions: the plan, a helper for each distinct run of calls, and one for each repeated layer."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from kernelarc.compiler.codegen.decorators import Decorator, capturing, compiling
from kernelarc.compiler.codegen.expressions import ExpressionWriter
from kernelarc.compiler.codegen.inputs import is_nested, parameter_of, path_words
from kernelarc.compiler.codegen.loops import LoopWriter
from kernelarc.compiler.codegen.names import Words, origins_of, run_name, short_names
from kernelarc.compiler.codegen.scope import Scope
from kernelarc.compiler.effects import is_mutation
from kernelarc.compiler.ir import STATE, VARIES, returned_nodes
from kernelarc.compiler.passes.returns import endings
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule import segments
from kernelarc.compiler.schedule.arrangement import arranged
from kernelarc.compiler.schedule.dependencies import branches_of
from kernelarc.compiler.schedule.fixed_runs import as_program, with_fixed_runs
from kernelarc.compiler.schedule.lifetimes import large_temporaries, last_reads
from kernelarc.compiler.schedule.repetition import Loop, Step, with_loops
from kernelarc.compiler.schedule.statements import Kind, Statement, of_runs, statements_of
from kernelarc.compiler.schedule.write_back import written_back

_MOST_PASSED_APART = 8  # tensors of one container


@dataclass
class Functions:
    """Those of one plan so far, each after the ones that it calls."""

    prefix: str
    sources: list[str] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)  # of the bundle
    helpers: dict[Hashable, str] = field(default_factory=dict)  # their names, by decorator and outline
    undecorated: dict[Hashable, str] = field(default_factory=dict)  # of those that several helpers compile, by calls
    _counts: collections.Counter[str] = field(default_factory=collections.Counter)  # how often each name was wished for

    def new_name(self, wish: str) -> str:
        name = f"{self.prefix}_{wish}"
        self._counts[name] += 1
        return name if self._counts[name] == 1 else self.new_name(f"{wish}_{self._counts[name] - 1}")

    def define(self, name: str, parameters: Sequence[str], lines: Sequence[str], decorators: Sequence[str]) -> None:
        head = [*(f"@{decorator}" for decorator in decorators), f"def {name}({', '.join(parameters)}):"]
        self.sources.append("\n".join([*head, *(f"    {line}" for line in lines)]))


def scheduled(program: Program) -> tuple[Program, list[Statement]]:
    """Returns it in the order in which it runs, and the runs of its calls that become functions."""
    if program.captured and program.is_bucketed:  # only those runs are compiled, and what lies between them is not
        program, runs = with_fixed_runs(program)
        return program, of_runs(runs, Kind.GRAPHED)
    if program.compile_options is None:
        return written_back(program), []
    program = written_back(arranged(program))
    return program, of_runs(segments.compilable_runs(program), Kind.COMPILED)


def assignment(targets: Iterable[str], expression: str) -> str:
    assigned = ", ".join(targets)
    return f"{assigned} = {expression}" if assigned else expression


class Writer:
    def __init__(self, program: Program, parameters: Sequence[str], functions: Functions) -> None:
        self._program, self._runs = scheduled(program)
        self._parameters = parameters
        self._functions = functions
        self._device = program.target.device
        nodes = self._program.nodes
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._writes = any(map(is_mutation, nodes))
        self._origins = origins_of(nodes)
        self._large = large_temporaries(nodes)
        self._held = collections.Counter(map(parameter_of, self._inputs))  # the tensors in each parameter
        self._unsteady = {parameter_of(node) for node in self._inputs if node.meta.get(VARIES) or node.meta.get(STATE)}
        self._graph_numbers = itertools.count()
        self._equals: dict[Hashable, list[Statement]] = collections.defaultdict(list)  # the runs with the same calls
        for run in self._runs:
            self._equals[run.calls].append(run)

    def write_plan(self, name: str, opening: Sequence[str] = (), may_compile_whole: bool = True) -> None:
        """`opening` is the lines that it begins with."""
        program = self._program
        nodes = segments.body(program)
        hoisted = [node for node in program.nodes if node.meta.get("hoisted")]
        runs = [*of_runs([hoisted] if hoisted else [], Kind.CONSTANTS), *self._runs]
        decorators = [capturing(program, self._parameters)] if program.captured and not program.is_bucketed else []
        is_whole = may_compile_whole and not (program.is_bucketed or opening) and [run.nodes for run in runs] == [nodes]
        if is_whole:
            decorators.append(self._compiling(nodes, []).source)
            runs = []
        *statements, ending = statements_of([*hoisted, *nodes, program.output], runs, self._writes)
        scope = Scope(self._parameters, self._origins, program.nodes)
        scope.reserve(range(len(self._parameters)))
        lines = list(opening)
        if self._needs_device([*statements, ending]):
            lines.append(f"device = {scope[self._inputs[0]]}.device")
        if program.is_branched and not (program.is_bucketed or is_whole):
            lines += self._side_by_side(statements, scope)
        else:
            steps = with_loops(statements, self._device)
            lines += self._in_turn(steps, scope, ending.reads, frees=not is_whole)
        self._functions.define(name, self._parameters, [*lines, *self._return(ending, scope)], decorators)

    def _compiling(self, run: list[Node], parameters: list[Node]) -> Decorator:
        decorator = compiling(self._program, run, parameters, self._writes)
        self._functions.modules.add(decorator.module)
        return decorator

    def _needs_device(self, statements: Iterable[Statement]) -> bool:
        """A CUDA graph is a plan of its own, and finds the device itself."""
        leaves: list[object] = []
        for statement in statements:
            if statement.kind is not Kind.GRAPHED:
                map_aggregate([(node.args, node.kwargs) for node in statement.nodes], leaves.append)
        return any(isinstance(leaf, torch.device) and leaf.type == self._device.type for leaf in leaves)

    def _side_by_side(self, statements: list[Statement], scope: Scope) -> list[str]:
        """Nothing is freed or assigned twice, since a branch on another stream may still be reading it."""
        written = [self._statement(statement, scope) for statement in statements]
        branches = branches_of([statement.nodes for statement in statements])
        if not branches:
            return written
        self._functions.modules.add("runtime.cuda.streams")
        beginnings = {first: (number, after) for number, (first, after) in enumerate(branches)}
        lines = ["with Branches() as branches:"]
        for place, line in enumerate(written):
            if place in beginnings:
                number, after = beginnings[place]
                lines.append(f"    branches.begin({number}{f', after={after}' if after else ''})")
            lines.append(f"    {line}")
        return lines

    def _in_turn(self, steps: Sequence[Step], scope: Scope, kept: Sequence[Node], frees: bool) -> list[str]:
        """`kept` is what the function returns. Compiled code `frees` nothing, since its compiler plans the memory."""
        loops = {step: LoopWriter(step, scope) for step in steps if isinstance(step, Loop)}
        lines = []
        for step, dying in zip(steps, last_reads(steps, kept), strict=True):
            scope.release(dying)
            if isinstance(step, Loop):
                lines += self._loop(loops[step], frees)
            else:
                lines.append(self._statement(step, scope))
            freed = [scope[node] for node in dying if node in self._large and scope.can_free(node)]
            if freed and frees and step is not steps[-1]:
                lines.append(f"del {', '.join(freed)}")
        return lines

    def _loop(self, loop: LoopWriter, frees: bool) -> list[str]:
        nodes = [node for statement in loop.layer for node in (*statement.reads, *statement.nodes)]
        inner = Scope(self._parameters, self._origins, nodes)
        parameters = loop.parameters(inner)
        device = ["device"] if self._needs_device(loop.layer) else []
        lines = self._in_turn(loop.layer, inner, loop.returned, frees)
        if loop.returned:
            lines.append(f"return {', '.join(inner[node] for node in loop.returned)}")
        name = self._functions.new_name("layer")
        self._functions.define(name, [*parameters, *device], lines, [])
        return loop.lines(name, device, inner)

    def _statement(self, statement: Statement, scope: Scope) -> str:
        if statement.kind is Kind.CALL:
            expression = self._expression(statement, scope)
            parts = statement.nodes[statement.nodes.index(statement.call) + 1 :]
            targets = [scope.assign(node) if node.users else "_" for node in parts or statement.results]
            return assignment(targets, expression)
        name, arguments = (self._graphed if statement.kind is Kind.GRAPHED else self._helper)(statement, scope)
        return assignment(map(scope.assign, statement.results), f"{name}({', '.join(arguments)})")

    def _expression(self, statement: Statement, scope: Scope) -> str:
        self._inline_views(statement, scope)
        return ExpressionWriter(scope, self._device).call(statement.call)

    def _inline_views(self, statement: Statement, scope: Scope) -> None:
        for view in statement.nodes[: statement.nodes.index(statement.call)]:
            scope[view] = ExpressionWriter(scope, self._device).call(view)

    def _graphed(self, run: Statement, scope: Scope) -> tuple[str, list[str]]:
        name = self._functions.new_name(f"fixed_{next(self._graph_numbers)}")
        parameters = Scope(self._parameters, self._origins, run.reads).take(run.reads)
        writer = Writer(as_program(self._program, run.nodes), parameters, self._functions)
        writer.write_plan(name, may_compile_whole=False)  # its helpers may serve other graphs too
        return name, [scope[node] for node in run.reads]

    def _containers_for(self, run: Statement) -> list[int]:
        """Returns the parameters, such as the weights, that a helper reads so much of that it takes them whole."""
        if len(self._equals[run.calls]) > 1:
            return []
        mutates = self._writes or self._program.updates_inputs  # then it checks that no two of its tensors overlap
        read = collections.Counter(parameter_of(node) for node in run.reads if is_nested(node))
        return [
            position
            for position, count in sorted(read.items())
            if position not in self._unsteady
            and count > _MOST_PASSED_APART
            and count >= self._held[position] * (1 if mutates else 0.25)
        ]

    def _helper(self, run: Statement, scope: Scope) -> tuple[str, list[str]]:
        """Returns the name of the function for a run, and its arguments."""
        containers = [position for position in self._containers_for(run) if position in scope.containers]
        passed = [node for node in run.reads if not (is_nested(node) and parameter_of(node) in containers)]
        if run.kind is Kind.CONSTANTS:
            name = self._define("constants", run, passed, containers, ["functools.cache"])
        else:
            name = self._compiled(run, passed, containers)
        whole = [self._parameters[position] for position in containers]
        device = ["device"] if self._needs_device([run]) else []
        return name, [*(scope[node] for node in passed), *whole, *device]

    def _compiled(self, run: Statement, passed: list[Node], containers: list[int]) -> str:
        """Runs of one outline are compiled once. Those that differ only in their sizes are written once."""
        functions = self._functions
        decorator = self._compiling(run.nodes, passed)
        key = (decorator, run if containers else run.outline(self._device))
        if key in functions.helpers:
            return functions.helpers[key]
        wish = run_name(run.nodes)
        if decorator.is_dynamo or not self._has_other_sizes(run):
            functions.helpers[key] = self._define(f"fused_{wish}", run, passed, containers, [decorator.source])
            return functions.helpers[key]
        if run.calls not in functions.undecorated:
            functions.undecorated[run.calls] = self._define(wish, run, passed, [], [])
        functions.helpers[key] = functions.new_name(f"fused_{wish}")
        functions.sources.append(f"{functions.helpers[key]} = {decorator.source}({functions.undecorated[run.calls]})")
        return functions.helpers[key]

    def _has_other_sizes(self, run: Statement) -> bool:
        outline = run.outline(self._device)
        return any(other.outline(self._device) != outline for other in self._equals[run.calls])

    def _define(
        self, wish: str, run: Statement, passed: list[Node], containers: list[int], decorators: list[str]
    ) -> str:
        """Writes a run as a function, and returns its name."""
        scope = self._scope_for(run, passed)
        whole = scope.reserve(containers)
        device = ["device"] if self._needs_device([run]) else []
        parameters = [*scope.take(passed), *whole, *device]
        steps = with_loops(statements_of(run.nodes, [], self._writes), self._device)
        lines = self._in_turn(steps, scope, run.results, frees=False)
        if run.results:
            lines.append(f"return {', '.join(scope[node] for node in run.results)}")
        name = self._functions.new_name(wish)
        self._functions.define(name, parameters, lines, decorators)
        return name

    def _scope_for(self, run: Statement, passed: list[Node]) -> Scope:
        """A helper that serves different modules is named after none of them."""
        if len(set(map(self._modules_of, self._equals[run.calls]))) > 1:
            return Scope(self._parameters, {}, [])
        scope = Scope(self._parameters, self._origins, [*passed, *run.nodes])
        paths = {node: path_words(node, self._parameters) for node in passed if is_nested(node)}
        names = short_names(paths.values(), fewest=2)
        scope.wishes |= {node: names[path] for node, path in paths.items()}
        return scope

    def _modules_of(self, run: Statement) -> tuple[Words, ...]:
        return tuple(self._origins[node].module[-1:] for node in [*run.reads, *run.nodes] if node in self._origins)

    def _return(self, ending: Statement, scope: Scope) -> list[str]:
        """The caller owns what it gets, and finds it laid out as the reference's."""
        self._inline_views(ending, scope)
        counts = collections.Counter(returned_nodes(ending.call))
        lines = []
        for node, calls in endings(self._program).items():
            scope[node] += calls
            if counts[node] > 1:  # one tensor, however often it is returned
                name = scope.new_name("result")
                lines.append(f"{name} = {scope[node]}")
                scope[node] = name
        return [*lines, f"return {ExpressionWriter(scope, self._device).value(ending.call.args[0])}"]
