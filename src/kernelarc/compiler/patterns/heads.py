"""Heads from before they were widened, reshaped, or repeated for each query head of their group."""

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, operation, sole_user, tensor_argument, value
from kernelarc.compiler.program import Program

_COPIES = ("contiguous", "clone")
_REARRANGEMENTS = ("permute", "reshape", "squeeze", "unsqueeze", "expand", "contiguous")
_MOST_STEPS = 16  # between a repeat and its use


def _unrepeated(program: Program, node: Node, axis: int, steps: int = 0) -> Node | None:
    """The tensor whose entry `i // group` along `axis` is entry `i` of `node`."""
    name = operation(node)
    shape = value(node).shape
    if not (name and node.all_input_nodes) or steps > _MOST_STEPS:
        return None
    source = tensor_argument(node, 0) if isinstance(node.args[0], Node) else node
    if name == "permute":
        order = [index % len(shape) for index in argument(node, "dims")]
        found = _unrepeated(program, source, order[axis], steps + 1)
        return found and program.permuted(found, order)
    if name in _COPIES or node.target is aten.to.dtype:
        found = _unrepeated(program, source, axis, steps + 1)
        return found and program.cast(found, value(node).dtype)
    if node.target is aten.repeat_interleave.self_int:
        return source if argument(node, "dim") in (axis, axis - len(shape)) else None
    if name == "expand":
        is_one_head = value(source).shape == (*shape[:axis], 1, *shape[axis + 1 :])
        return source if is_one_head else None
    split = value(source).shape
    if name in ("reshape", "flatten") and split[:axis] == shape[:axis] and split[axis + 2 :] == shape[axis + 1 :]:
        while operation(source) in _COPIES:
            source = tensor_argument(source, 0)
        if len(split) > len(shape) and operation(source) in ("expand", "repeat"):
            single = tensor_argument(source, 0)
            if value(single).shape == (*split[: axis + 1], 1, *split[axis + 2 :]):
                return program.call(aten.squeeze.dim, single, axis + 1)
    return None


def unrepeated_pair(program: Program, keys: Node, values: Node) -> tuple[Node, Node]:
    """Both are [batch, heads, length, size]. They come back as they are, unless they were repeated alike."""
    fewer_keys = _unrepeated(program, keys, 1)
    fewer_values = _unrepeated(program, values, 1)
    if fewer_keys and fewer_values and value(fewer_keys).shape[1] == value(fewer_values).shape[1]:
        return fewer_keys, fewer_values
    return keys, values


def before_widening(program: Program, node: Node, steps: int = _MOST_STEPS) -> Node:
    """Returns a tensor from before it was widened to FP32, which added nothing that the tensor cores could use."""
    if value(node).itemsize == 2 or not (node.target is aten.to.dtype or operation(node) in _REARRANGEMENTS):
        return node
    source = before_widening(program, tensor_argument(node, 0), steps - 1) if steps else node
    if value(source).itemsize != 2:
        return node
    return source if operation(node) in ("to", "contiguous") else program.call(node.target, source, *node.args[1:])


def narrowing_of(node: Node) -> Node | None:
    """Returns the cast of an FP32 tensor to 16 bits, if all that reads it are rearrangements on the way there."""
    for _ in range(_MOST_STEPS // 2):
        if value(node).dtype != torch.float32 or not (user := sole_user(node)):
            break
        if user.target is aten.to.dtype and value(user).itemsize == 2:
            return user
        if operation(user) not in _REARRANGEMENTS:
            break
        node = user
    return None


def _keeps_order(node: Node) -> bool:
    """Whether it has its source's numbers in their order, and its last axis."""
    name = operation(node)
    if name not in ("permute", "reshape", "squeeze", "unsqueeze", "expand", "slice", *_COPIES):
        return False
    source = value(tensor_argument(node, 0))
    if source.shape[-1:] != value(node).shape[-1:] or source.numel() != value(node).numel():
        return False
    if name != "permute":
        return True
    moved = [axis % source.ndim for axis in argument(node, "dims") if source.shape[axis] != 1]
    return moved == sorted(moved)


def before_views(node: Node) -> Node:
    """Returns the earliest tensor that has the same rows in the same order, whatever its shape."""
    while _keeps_order(node):
        node = tensor_argument(node, 0)
    return node
