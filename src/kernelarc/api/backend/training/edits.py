"""Adds calls to Dynamo's graph, each with the example value that later steps expect of a node."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kernelarc.runtime.dispatch.tree import tensors_in
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.checkpoints import has_saved_tensor_hooks
from kernelarc.runtime.torch_compat.tracing import enable_python_dispatcher


def add_call(graph: Graph, function: Callable[..., Any], *args: Any) -> Node:
    examples: Any = map_arg(args, dynamo.example_value)
    first: Any = next(iter(tensors_in(examples)))
    # A checkpoint around the compiled call would count what the example saves.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    hooks = own_hooks if has_saved_tensor_hooks() else contextlib.nullcontext()
    with first.fake_mode, enable_python_dispatcher(), torch.enable_grad(), hooks:
        result = function(*examples)
    node = graph.call_function(function, args)
    dynamo.set_example_value(node, result)
    return node
