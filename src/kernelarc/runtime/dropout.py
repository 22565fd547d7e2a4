"""Dropout as a product with a mask that is drawn outside the graph, which then has one answer and can be checked."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from .torch_compat import dynamo


def dropout_mask(shape: list[int], dtype: torch.dtype, device: torch.device, rate: float) -> Tensor:
    """Returns the elements that eager dropout would keep, and advances the generator as that does."""
    if device.type == "cpu":
        return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - rate)
    return torch.native_dropout(torch.empty(shape, dtype=dtype, device=device), rate, True)[1]


def draw_masks_apart(graph: Graph) -> None:
    """Gives each dropout a call of `dropout_mask`, which reads nothing but the sizes of the graph's inputs."""
    inputs = {node: dynamo.example_value(node) for node in graph.find_nodes(op="placeholder")}
    symbols = {value.node.expr: node for node, value in inputs.items() if isinstance(value, torch.SymInt)}
    for node in graph.find_nodes(op="call_function", target=functional.dropout):
        call = inspect.signature(functional.dropout).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        operand, rate, is_training, is_in_place = call.arguments.values()
        example = dynamo.example_value(operand)
        is_on = is_training is True and is_in_place is False and type(rate) is float and 0 < rate < 1
        if not (is_on and dynamo.is_plain_fake(example) and _is_contiguous(example)):
            continue
        shape = [_size_from(symbols, size) for size in example.shape]
        if None in shape:
            continue
        with graph.inserting_before(node):
            mask = graph.call_function(dropout_mask, (shape, example.dtype, example.device, rate))
            kept = graph.call_function(torch.mul, (operand, mask))
            scaled = graph.call_function(torch.mul, (kept, 1 / (1 - rate)))
        dynamo.set_example_value(mask, torch.empty_like(example, dtype=torch.bool))
        for product in (kept, scaled):
            dynamo.set_example_value(product, dynamo.example_value(node))
        node.replace_all_uses_with(scaled)
        graph.erase_node(node)


def _size_from(symbols: dict[Any, Node], size: Any) -> Node | int | None:
    if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
        return symbols.get(size.node.expr)
    return int(size)


def _is_contiguous(example: Tensor) -> bool:
    """Eager code draws in the order of memory. This adds no guard on a size that varies."""
    expected = 1
    for size, stride in zip(reversed(example.shape), reversed(example.stride()), strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == expected)):
            return False
        expected *= size
    return True
