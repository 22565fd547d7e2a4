"""Calls that take graphs, as `torch.cond` and FlexAttention do. A plan carries each such graph as a file of source."""

import textwrap
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from kernelarc.compiler.effects import owners_of, written_by
from kernelarc.compiler.frontend import launches
from kernelarc.compiler.ir import Code, Foreign, Untraceable
from kernelarc.problem.candidate import content_hash

_CALLS = {
    "cond": Foreign.named("cond", waits=True),
    "while_loop": Foreign.named("while_loop", waits=True),
    "flex_attention": Foreign.named("flex_attention"),
}
_HEAD = '''"""A graph that the reference gives to `torch.cond`, `while_loop` or FlexAttention."""

import math
from math import inf, nan

import torch
from torch import device


'''
_MOST_CONSTANT_ELEMENTS = 4096
# FX always lists the last three.
_GLOBALS = {
    "math",
    "inf",
    "nan",
    "torch",
    "device",
    "NoneType",
    "pytree",
    "fx_pytree",
}


def spell_out(module: GraphModule, files: dict[str, str]) -> None:
    """Turns each such call into the one that a plan makes, and adds its graphs to `files`."""

    def spelled(operand: Node) -> Any:
        if operand.op != "get_attr" or not isinstance(graph := getattr(module, str(operand.target)), GraphModule):
            return operand
        source = f"{_HEAD}{_as_class('Graph', graph)}\n\nrun = Graph().forward\n"
        name = f"subgraph_{content_hash(source)}"
        files[f"{name}.py"] = source
        return Code(f"{name}.run", graph.forward)

    for node in list(module.graph.nodes):
        if getattr(node.target, "namespace", "") == "higher_order" and node.target.name() in _CALLS:
            graphs = [operand for operand in node.all_input_nodes if operand.op == "get_attr"]
            node.target = _CALLS[node.target.name()]
            node.args = map_arg(node.args, spelled)
            for unused in [operand for operand in graphs if not operand.users]:
                module.graph.erase_node(unused)


def _as_class(name: str, module: GraphModule) -> str:
    """Its attributes are the graphs and the constants that it reads."""
    nodes = list(module.graph.nodes)
    owners = owners_of(nodes)
    if any(owner.op != "call_function" for node in nodes for target in written_by(node) for owner in owners[target]):
        raise Untraceable("it updates a tensor from within a branch or a loop")
    members = []
    for node in nodes:
        is_higher_order = getattr(node.target, "namespace", "") == "higher_order"
        if node.target is launches.RECORDED or (is_higher_order and node.target.name() not in ("cond", "while_loop")):
            raise Untraceable(f"it calls {node.target.__name__} from within a branch or a loop")
        node.kwargs = map_aggregate(node.kwargs, _on_the_current_device)
        node.type = None
        node.meta.pop("stack_trace", None)
        if node.op == "get_attr":
            members.append(_as_attribute(node.target, getattr(module, node.target)))
    code = module.graph.python_code("self")
    if unknown := code.globals.keys() - _GLOBALS:
        raise Untraceable(f"it calls {min(unknown)} from within a branch or a loop")
    body = "\n\n".join([*dict.fromkeys(members), code.src.strip()])
    return f"class {name}:\n{textwrap.indent(body, '    ')}\n"


def _as_attribute(name: str, held: Any) -> str:
    if isinstance(held, GraphModule):
        return f"{_as_class(name.title(), held)}\n{name} = {name.title()}().forward"
    if type(held) is not torch.Tensor or not 0 < held.numel() <= _MOST_CONSTANT_ELEMENTS:
        raise Untraceable("it holds a large constant within a branch or a loop")
    return f"{name} = torch.tensor({held.tolist()}, dtype={held.dtype}, device={held.device.type!r})"


def _on_the_current_device(item: Any) -> Any:
    return torch.device(item.type) if isinstance(item, torch.device) else item
