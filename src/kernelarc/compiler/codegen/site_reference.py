"""A place in a graph as the reference of a problem of its own, with the lines of source that it came from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from kernelarc.compiler.codegen.expressions import ExpressionWriter
from kernelarc.compiler.codegen.names import operator_name, origins_of
from kernelarc.compiler.codegen.scope import Scope
from kernelarc.compiler.frontend.source_lines import SOURCE_LINE
from kernelarc.compiler.ir import Code, is_tensor, value
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites.places import SCALE, Place, spelling
from kernelarc.compiler.sites.site import dtype_name

_HEAD = "import torch\nimport torch.nn.functional as F\n\naten = torch.ops.aten\n\n\n"


class SiteReference(NamedTuple):
    source: str
    parameters: list[str]  # the inputs, and then the sizes


def site_reference(place: Place, program: Program, parameters: Sequence[str]) -> SiteReference:
    """`parameters` are the names of the program's own. The shapes in the comments are those at this place."""
    scope = Scope(parameters, origins_of(program.nodes), place.values)
    inputs = scope.take(place.inputs)
    scope.wishes |= {node: operator_name(node) for node in place.calls}
    writer = ExpressionWriter(scope, program.target.device)
    sizes: dict[int, str] = {}
    quoted: set[str] = set()
    lines = []
    for node, call in zip(place.calls, place.structure.calls, strict=True):
        named = {}
        for name, parameter in zip(spelling(node).sizes, call.sizes, strict=True):
            if parameter not in sizes:
                sizes[parameter] = scope.new_name(SCALE if type(place.sizes[parameter]) is float else name)
            named[name] = Code(sizes[parameter])
        if (origin := node.meta.get(SOURCE_LINE)) and origin not in quoted:
            quoted.add(origin)
            lines.append(f"# {origin}")
        expression = _expression(writer, node, named)
        described = f"  # {dtype_name(node)}{list(value(node).shape)}" if is_tensor(node) else ""
        lines.append(f"{scope.assign(node)} = {expression}{described}")
    if any("device" in call.text for call in place.structure.calls):
        lines.insert(0, f"device = {inputs[0]}.device")
    lines.append(f"return {', '.join(f'{scope[node]}.contiguous()' for node in place.results)}")
    names = [*inputs, *sizes.values()]
    return SiteReference("\n    ".join([f"{_HEAD}def run({', '.join(names)}):", *lines]) + "\n", names)


def _expression(writer: ExpressionWriter, node: Node, named: dict[str, Any]) -> str:
    """Writes the call with these arguments in place of its own."""
    if not named:
        return writer.call(node)
    declared = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    args = tuple(named.pop(name, given) for name, given in zip(declared, node.args, strict=False))
    graph = Graph()
    changed = graph.create_node("call_function", node.target, args, {**node.kwargs, **named})
    expression = writer.call(changed)
    graph.erase_node(changed)  # until then it counts among its operands' users
    return expression
