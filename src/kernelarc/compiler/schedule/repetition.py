"""Finds the parts of a graph that are the same calls on other values, so that each is written once."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import MOVING, is_size
from kernelarc.compiler.schedule import segments


def _type_of(node: Node, device: torch.device) -> Hashable:
    """What is no tensor is equal only to itself, since a compiler may bake it in."""
    tensor = node.meta.get("val")
    if not isinstance(tensor, torch.Tensor):
        return node
    place = (node.meta.get("device") or device).type
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), place, tuple(node.meta.get(MOVING, ()))


def outline(run: list[Node], device: torch.device) -> Hashable:
    """Returns a key that two runs share if they make the same calls on tensors of the same types."""
    reads = segments.reads(run)
    places = {node: place for place, node in enumerate([*reads, *run])}

    def place(node: Node) -> Any:
        return map_arg(node.args, place) if is_size(node) else {"value": places[node]}

    calls = [(node.target, repr(map_arg((node.args, node.kwargs), place))) for node in run]
    types = [_type_of(node, device) for node in reads]
    return tuple(types), tuple(calls), tuple(places[node] for node in segments.results(run))
