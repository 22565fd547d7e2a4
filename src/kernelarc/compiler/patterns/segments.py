"""The calls that a loop over segments leaves in a graph, and the block-diagonal masks that are made of them."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import Kernel, argument, aten, operation, tensor_argument, value
from kernelarc.compiler.program import Program
from kernelarc.ops.ragged import RAGGED_ATTENTION, RAGGED_SUMS, SAME_SEGMENT

# Each call has its tensors by place, and all else by keyword.
ATTENTION = Kernel("kernels.ragged.forward", "attention", RAGGED_ATTENTION)  # q, k, v, q_offsets, kv_offsets
SUMS = Kernel("kernels.ragged.backward", "weighted_sums", RAGGED_SUMS)  # q, k, x, both offsets, lse, grad, v, delta
BLOCKS = Kernel("kernels.ragged.segments", "same_segment", SAME_SEGMENT, needs_gpu=False)  # both offsets
LOWEST_FILL = torch.finfo(torch.bfloat16).min  # a mask that puts this on a score, or less, hides it
_POINTWISE = {"where", "masked_fill", "to", "logical_not", "bitwise_not", "eq", "ne", "mul", "rsub", "sub"}
_KEEP_THE_MATRIX = {"reshape", "unsqueeze", "squeeze", "expand", "select", "slice", "clone", "contiguous"}
_MOST_STEPS = 12


def kernel_call(program: Program, node: Node) -> Node | None:
    """Returns a traced operator's call as that of its kernel."""
    for kernel in (ATTENTION, SUMS, BLOCKS):
        operator: Any = getattr(torch.ops.kernelarc, kernel.operator.name).default
        if node.target == operator:
            declared = [one for one in operator._schema.arguments if one.name != "settings"]
            tensors = [argument(node, one.name) for one in declared if "Tensor" in str(one.type)]
            others = {one.name: argument(node, one.name) for one in declared[len(tensors) :]}
            return program.call(kernel, *tensors, like=value(node), **others)
    return None


class BlockMask(NamedTuple):
    """It holds one number where a query and a key are in the same segment, and another elsewhere."""

    blocks: Node
    inside: Any
    outside: Any


def _both_numbers(node: Node, blocks: set[Node], steps: int) -> torch.Tensor | None:
    """Returns what it holds inside the blocks and outside them. The calls that place them go into `blocks`."""
    name = operation(node)
    if node.target is BLOCKS:
        blocks.add(node)
        return torch.tensor([True, False])
    if name == "full" and not isinstance(node.args[1], Node):
        return torch.full([2], node.args[1], dtype=value(node).dtype)  # type: ignore[arg-type]
    if steps and name in _KEEP_THE_MATRIX:
        source = tensor_argument(node, 0)
        return _both_numbers(source, blocks, steps - 1) if value(source).shape[-2:] == value(node).shape[-2:] else None
    if not (steps and name in _POINTWISE) or (name == "to" and node.target is not aten.to.dtype):
        return None
    operands = {operand: _both_numbers(operand, blocks, steps - 1) for operand in node.all_input_nodes}
    if any(numbers is None for numbers in operands.values()):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
    result: torch.Tensor = node.target(*args, **kwargs)  # type: ignore[operator]
    return result


def block_mask(node: Node) -> BlockMask | None:
    blocks: set[Node] = set()
    numbers = _both_numbers(node, blocks, _MOST_STEPS)
    if numbers is None or len(blocks) != 1:
        return None
    call = blocks.pop()
    return BlockMask(call, *numbers.tolist()) if value(call).shape == value(node).shape[-2:] else None
