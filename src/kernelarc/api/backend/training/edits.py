"""Adds calls to Dynamo's graph, each with the example value that later steps expect of a node."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kernelarc.runtime.dispatch.tree import tensors_in
from kernelarc.runtime.torch_compat import dynamo


def add_call(graph: Graph, function: Callable[..., Any], *args: Any) -> Node:
    examples: Any = map_arg(args, dynamo.example_value)
    first: Any = next(iter(tensors_in(examples)))
    with first.fake_mode, torch.enable_grad():
        result = function(*examples)
    node = graph.call_function(function, args)
    dynamo.set_example_value(node, result)
    return node
