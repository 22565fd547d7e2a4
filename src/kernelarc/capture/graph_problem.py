"""Graphs as a problem. Its reference is their source, which holds nothing that they do not use.

If each call is one graph, the reference has the parameters of the user's function, and then the weights. Otherwise it
takes a graph's number, that graph's inputs and its weights.
"""

import textwrap
from collections.abc import Sequence
from typing import Any

from kernelarc.capture import operators, source, templates, variants
from kernelarc.capture.serialize import serialize
from kernelarc.capture.traces import RETURNED, Trace
from kernelarc.capture.variants import Variant
from kernelarc.capture.workloads import Draft, Row, TensorFile, label_of, unlike
from kernelarc.problem.errors import InputError
from kernelarc.problem.reference import GRAPH_CHOOSER
from kernelarc.runtime.flags import DEFAULT_DEVICE
from kernelarc.runtime.graphs import IMPORTS
from kernelarc.runtime.interface import Entry, Interface

_REFUSAL = '    raise ValueError("no graph was traced for such inputs: the user\'s own function takes them")'


class GraphProblem:
    def __init__(self, traces: Sequence[Trace], inputs: Sequence[str], device: str, why_broken: str) -> None:
        """`inputs` are the function's parameters that the reference takes, if it has that signature."""
        self._traces = traces
        self._found = list(variants.variants_of(traces))
        self._trains = any(any(variant.step.gradients) for variant in self._found)
        self.is_whole = variants.have_the_functions_signature(traces, self._found, self._trains)
        if not self.is_whole:
            self._found = [variant._replace(signature=None) for variant in self._found]
        self.variants = self._found if self.is_whole else variants.worth_searching(self._found, self._trains)
        if not self.variants:
            cause = next((variant.step.obstacle for variant in self._found if variant.step.obstacle), why_broken)
            raise InputError(f"the function has no graph that can be optimised: {cause or 'it computes no tensor'}")
        self._inputs = list(inputs) if self.is_whole else ["graph", "inputs"]
        self._numbers: dict[str, int] = {}
        self._kinds: dict[str, int] = {}
        self._device = device
        self.weights = unlike(self._inputs, "weights") if any(map(_weights_of, self.variants)) else ""
        self.parameters = [*self._inputs, self.weights] if self.weights else self._inputs
        self.cotangents = unlike(self.parameters, "cotangents")

    def draft(self, name: str, file: TensorFile, is_generated: bool) -> Draft:
        tail = self.trainer() if self._trains else ""
        if custom := sorted({operator for variant in self.variants for operator in variant.step.graph.operators}):
            tail += f"\nOPERATORS = {serialize(list(map(operators.find, custom)), 'an operator').expression()}\n"
        signature = self.variants[0].signature
        generated = self.variants if is_generated else []
        return Draft(
            head=self._source(name),
            tail=tail,
            rows=self._rows(file, is_generated),
            interface=self._interface(),
            outline=signature.outline if signature else None,
            taken={self._kind(variant): (variant.sample.example, self._taken(variant)) for variant in generated},
        )

    def trainer(self) -> str:
        needs: dict[int, set[str]] = {}
        for variant in self.variants:
            number = 0 if self.is_whole else self._arguments(variant)["graph"]["value"]
            expressions = self._expressions(variant)
            needs.setdefault(number, set()).update(expressions[position] for position in variant.step.needs)
        listed = {number: sorted(paths) for number, paths in needs.items()}
        return source.trainer(self.parameters, self.cotangents, listed, is_numbered=not self.is_whole)

    def calls_of(self, calling: str) -> list[str]:
        """Returns statements that give what the reference does, from a call of a function like the user's.

        `_objects` must hold each variant's objects.
        """
        lines = []
        for number, variant in enumerate(self.variants):
            signature = variant.signature
            assert signature
            if None in signature.stored:
                raise InputError("a callable `start` needs a function that keeps its results in no state of its own")
            lines.append(f"if {' and '.join(self._conditions(variant)) or 'True'}:")
            lines += [f"    {name} = _filled(_objects[{number}][{name!r}], {name})" for name in signature.objects]
            lines.append(f"    {RETURNED} = {calling}")
            listed = ", ".join([f"*_leaves({RETURNED})", *filter(None, signature.stored)])
            lines.append(f"    return {RETURNED if signature.outline is None else f'[{listed}]'}")
        return lines

    def _arguments(self, variant: Variant) -> dict[str, Any]:
        """Returns a template for each of the reference's parameters."""
        weights = _weights_of(variant)
        if variant.signature:
            found = {name: variant.signature.arguments[name] for name in self._inputs}
        else:
            number = self._numbers.setdefault(repr([variant.step.graph.digest, weights]), len(self._numbers))
            others = [{"input": position} for position in range(len(variant.layouts)) if position not in weights]
            found = {"graph": {"value": number}, "inputs": {"list": others}}
        if self.weights:
            found[self.weights] = {"dict": [[name, {"input": position}] for position, name in weights.items()]}
        return found

    def _expressions(self, variant: Variant) -> list[str]:
        """Returns each of the graph's inputs as the reference writes it."""
        found = {
            position: name + _subscripts(path)
            for name, template in self._arguments(variant).items()
            for position, path in templates.paths_in(template)
        }
        return [found[position] for position in range(len(found))]

    def _taken(self, variant: Variant) -> str:
        """Returns the reference's inputs as an expression in `given`, the arguments that `make_inputs` has made."""
        assert variant.signature
        found = variant.signature.arguments
        expressions = {
            position: f"given[{name!r}]{path[0] if name in variant.signature.objects else _subscripts(path)}"
            for name in self._inputs
            for position, path in templates.paths_in(found[name])
        }
        return templates.as_source({"dict": [[name, found[name]] for name in self._inputs]}, expressions)

    def _interface(self) -> Interface:
        entries = [self._entry(variant, workload) for workload, variant in enumerate(self.variants)]
        searched = {variant.key for variant in self.variants}
        left_out = {variant.key: variant for variant in self._found if variant.key not in searched}
        symbolic = any(trace.sample.bucket for trace in self._traces)
        return Interface(
            device=self._device,
            flags=self.variants[0].step.flags,
            updates=any(step.updates for variant in self.variants for _, step in variant.steps),
            trains=self._trains,
            symbolic=symbolic,
            shapes=[] if symbolic else [sorted(map(list, trace.shapes)) for trace in self._traces],
            entries=[*entries, *(variant.entry for variant in left_out.values())],
        )

    def _entry(self, variant: Variant, workload: int) -> Entry:
        paths = dict(templates.paths_in(_results(variant)))
        return variant.entry._replace(
            names=self._expressions(variant),
            arguments={"list": list(self._arguments(variant).values())},
            outputs=[list(paths[position]) for position in range(len(variant.step.graph.outputs))],
            workload=workload,
        )

    def _kind(self, variant: Variant) -> int:
        """Buckets of one kind are warmed up on each other's inputs."""
        look = templates.with_inputs({"list": list(self._arguments(variant).values())}, lambda _: "input")
        return self._kinds.setdefault(repr([variant.sample.example, variant.place, look]), len(self._kinds))

    def _rows(self, file: TensorFile, is_generated: bool) -> list[Row]:
        """The timed ones come first, in the order of their variants."""
        rows = []
        for variant in self.variants:
            arguments = self._arguments(variant)
            weights = _weights_of(variant)
            passed = [position for name in self._inputs for position, _ in templates.paths_in(arguments[name])]
            for sample, step in variant.steps:
                positions = [*weights] if is_generated else [*passed, *weights]
                saved = {position: file.add(step.values[position], weights.get(position)) for position in positions}
                layouts = {
                    name: None if is_generated and name != self.weights else templates.with_inputs(template, saved.get)
                    for name, template in arguments.items()
                }
                label = label_of(sample, [step.values[position] for position in passed])
                if not self.is_whole:
                    label = f"graph {arguments['graph']['value']}, {label}"
                rows.append(Row(sample, self._kind(variant), label, layouts))
        return sorted(rows, key=lambda row: not row.sample.timed)

    def _source(self, name: str) -> str:
        """Returns the graphs, and a function that chooses among them."""
        listed = ", ".join(self.parameters)
        graphs: dict[str, str] = {}
        branches = []
        for variant in self.variants:
            graph = graphs.setdefault(self._body(variant), f"graph_{len(graphs)}")
            tests = "\n        and ".join(self._conditions(variant)) or "True"
            branches.append(f"    if (\n        {tests}\n    ):\n        return {graph}")
        entry = "forward" if self._trains else "run"
        sections = [
            f'"""The graphs that Dynamo found in `{name}`."""\n\n{IMPORTS}'.rstrip(),
            *(f"def {graph}({listed}):\n{body}" for body, graph in graphs.items()),
            "\n".join([f"def {GRAPH_CHOOSER}({listed}):", *dict.fromkeys(branches), _REFUSAL]),
            f"def {entry}({listed}):\n    return {GRAPH_CHOOSER}({listed})({listed})",
        ]
        return "\n\n\n".join(sections) + "\n"

    def _body(self, variant: Variant) -> str:
        step = variant.step
        inputs = self._expressions(variant)
        lines, outputs = step.graph.readable(inputs, self.parameters)
        body = "\n".join([*lines, f"    return {templates.as_source(_results(variant), outputs + inputs)}"])
        if not step.autocast and step.flags[DEFAULT_DEVICE] == "cpu":
            return body
        contexts = source.contexts_of(self._device, step.autocast, step.flags[DEFAULT_DEVICE])
        return f"    with {contexts}:\n{textwrap.indent(body, '    ')}"

    def _conditions(self, variant: Variant) -> list[str]:
        arguments = self._arguments(variant)
        tests = (
            templates.conditions(arguments[name], name, variant.layouts, variant.step.values) for name in self._inputs
        )
        return [test for group in tests for test in group]


def _weights_of(variant: Variant) -> dict[int, str]:
    """A default argument outlives a call too, but is no weight."""
    arguments = variant.signature.arguments.values() if variant.signature else ()
    passed = dict(templates.paths_in({"list": list(arguments)}))
    return {position: name for position, name in variant.step.weights.items() if position not in passed}


def _results(variant: Variant) -> Any:
    if variant.signature:
        return variant.signature.results
    return {"list": [{"input": position} for position in range(len(variant.step.graph.outputs))]}


def _subscripts(path: Sequence[Any]) -> str:
    return "".join(f"[{key!r}]" for key in path)
