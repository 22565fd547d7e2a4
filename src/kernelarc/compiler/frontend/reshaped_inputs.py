"""Inputs that a reference reshapes in place, as with `x.unsqueeze_(0)`.

In the graph these calls are views, and the input keeps its shape. A plan makes them on the caller's tensor at its end.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from kernelarc.compiler.ir import Untraceable, value
from kernelarc.compiler.program import Reshape
from kernelarc.runtime.torch_compat.core import pytree


def layout_of(tensor: torch.Tensor) -> str:
    """As text, since comparing symbolic sizes would be a question about them."""
    return repr((tuple(tensor.shape), tensor.stride(), tensor.storage_offset()))


def reshapes_in(graph: Graph, paths: Sequence[Any], afterwards: Sequence[str]) -> list[Reshape]:
    """Takes a trace, with each input's path and the layout in which the reference left it."""
    found = []
    for latest, path, layout in zip(graph.find_nodes(op="placeholder"), paths, afterwards, strict=True):
        if layout_of(value(latest)) == layout:
            continue
        while step := _next_write(latest):
            if torch.Tag.inplace_view in step.target.tags:  # type: ignore[union-attr]
                if step.all_input_nodes != [latest] or not all(type(item) is int for item in _numbers(step)):
                    raise Untraceable("it reshapes an input in place, by sizes that vary")
                found.append(Reshape(path, step.target, step.args[1:]))
            latest = step
        if layout_of(value(latest)) != layout:
            raise Untraceable("it reshapes an input in place, under another name")
    return found


def _numbers(node: Node) -> list[Any]:
    return pytree.tree_leaves((node.args[1:], node.kwargs))


def _next_write(node: Node) -> Node | None:
    """After an in-place call, a trace refers to the tensor by that call."""
    for user in node.users:
        schema = getattr(user.target, "_schema", None)
        if schema and user.args and user.args[0] is node and schema.arguments[0].is_write and schema.returns:
            return user
    return None
