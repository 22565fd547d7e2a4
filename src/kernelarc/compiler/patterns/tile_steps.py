"""The calls between attention's products, each as steps on tiles."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import RETURNED_VIEW, argument, has_fixed_sizes, is_number, is_tensor, operation, value
from kernelarc.compiler.patterns import constants
from kernelarc.compiler.patterns.products import DTYPES, SETTLED
from kernelarc.compiler.patterns.score_tiles import Tile, device_of, is_cast, is_transposition

Reader = Callable[[Any], Any]  # gives the tile of a node, and a number as it is

_LOADABLE = (*DTYPES, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)
_VIEWS = ("reshape", "flatten", "unsqueeze", "squeeze", "expand", "contiguous", "clone")
_ALONG_ROWS = ("softmax", "_softmax", "_softmax_backward_data")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_LOGIC = {"logical_not": "not", "bitwise_not": "not", "logical_and": "and", "logical_or": "or"}
_LOGIC |= {"bitwise_and": "and", "bitwise_or": "or", "__and__": "and", "__or__": "or"}
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "neg", "exp", "tanh", "square", "where", "masked_fill")
_GRADIENTS = ("tanh_backward", "native_dropout_backward")


def is_free(node: Node) -> bool:
    """Whether a kernel may take it over."""
    is_taken = node.meta.get(SETTLED) or node.meta.get(RETURNED_VIEW)
    return bool(operation(node)) and is_tensor(node) and not is_taken and has_fixed_sizes(node)


def is_view(node: Node) -> bool:
    """Whether it has the same matrices as its source, in the same order, though perhaps transposed."""
    if not is_free(node) or operation(node) not in (*_VIEWS, "permute"):
        return False
    before = value(node.all_input_nodes[0])
    if operation(node) == "permute":
        return is_transposition(node)
    return before.shape[-2:] == value(node).shape[-2:] and before.numel() == value(node).numel()


def is_step(node: Node, is_transposed: bool) -> bool:
    """Whether `as_tile` can read it."""
    if not is_free(node) or value(node).dtype not in (*DTYPES, torch.bool):
        return False
    if not all(_is_loadable(operand, node) for operand in node.all_input_nodes):
        return False
    name = operation(node)
    if name in _LOGIC:
        are_masks = all(value(operand).dtype == torch.bool for operand in node.all_input_nodes)
        return are_masks and all(map(is_tensor, node.args))
    if name in _COMPARISONS:
        compared = value(node.all_input_nodes[0]).dtype
        return compared in DTYPES and is_number(node.args[1]) and _rounded(node.args[1], compared) == node.args[1]
    if value(node).dtype == torch.bool:
        return False
    if name in _ALONG_ROWS:
        return _is_along_rows(node, [argument(node, "dim")], is_transposed)
    if name == "pow":
        return is_number(node.args[1]) and bool(node.args[1] == 2)
    is_plain = argument(node, "alpha") in (None, 1) and argument(node, "rounding_mode") is None
    return is_cast(node) or (name in (*_ARITHMETIC, *_GRADIENTS) and is_plain)


def step_on_a_mask(node: Node) -> str | None:
    """Returns "not" or "cast" if it does only that to a Boolean tensor that is no constant."""
    if not is_free(node) or len(node.all_input_nodes) != 1 or constants.is_constant(node):
        return None
    [source] = node.all_input_nodes
    if not is_tensor(source) or value(source).dtype != torch.bool:
        return None
    if _LOGIC.get(operation(node)) == "not" or (operation(node) == "eq" and node.args[1] == 0):
        return "not"
    return "cast" if is_cast(node) and value(node).dtype in DTYPES else None


def is_row_sum(node: Node, is_transposed: bool) -> bool:
    """Whether it sums a tensor, or the product of two, along the keys."""
    if not is_free(node) or value(node).dtype not in DTYPES:
        return False
    operands = [value(operand) for operand in node.all_input_nodes]
    if any(operand.shape != operands[0].shape or operand.dtype not in DTYPES for operand in operands):
        return False
    name = operation(node)
    if name == "einsum":
        left, *rest = argument(node, "equation").replace(" ", "").replace("->", ",").split(",")
        return rest == [left, left[:-1]] and len(set(left)) == len(left) and not is_transposed
    if name == "linalg_vecdot":
        return _is_along_rows(node, [argument(node, "dim")], is_transposed)
    return name == "sum" and _is_along_rows(node, argument(node, "dim") or [], is_transposed)


def _is_along_rows(node: Node, axes: list[int], is_transposed: bool) -> bool:
    rank = value(node.all_input_nodes[0]).ndim
    return [axis % rank for axis in axes] == [rank - 1 - is_transposed]


def _is_loadable(operand: Node, user: Node) -> bool:
    """A tensor without axes may lie on the host."""
    if not is_tensor(operand) or value(operand).dtype not in _LOADABLE:
        return False
    is_literal = value(operand).dtype in DTYPES and constants.is_constant(operand)
    return value(operand).ndim > 0 or is_literal or device_of(operand) == device_of(user)


def _rounded(number: Any, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def _cast(tile: Any, dtype: torch.dtype) -> Any:
    if not isinstance(tile, Tile):
        return _rounded(tile, dtype)
    return tile if tile.dtype == dtype else Tile("cast", (tile,), dtype)


def _wide(step: str, *arguments: Any) -> Tile:
    return Tile(step, arguments, torch.float32)


def as_row_sum(node: Node, read: Reader) -> Tile:
    dtype = value(node).dtype
    if operation(node) == "sum":
        return Tile("sum", (_cast(read(node.args[0]), dtype),), dtype)
    factors = argument(node, "tensors") if operation(node) == "einsum" else node.args[:2]
    return Tile("sum", (_wide("mul", *map(read, factors)),), dtype)


def as_tile(node: Node, read: Reader) -> Tile:
    name = operation(node)
    dtype = value(node).dtype
    if name in _LOGIC or name in _COMPARISONS:
        return Tile(_LOGIC.get(name, name), tuple(map(read, node.args)), dtype)
    if is_cast(node):
        return Tile("cast", (read(node.args[0]),), dtype)
    if name in ("softmax", "_softmax"):
        scores = _cast(read(node.args[0]), dtype)
        return Tile("softmax", (scores, _wide("peak", scores), _wide("share", scores)), dtype)
    if name == "_softmax_backward_data":
        gradient, weights = map(read, node.args[:2])
        mean = _wide("sum", _wide("mul", gradient, weights))
        return Tile("mul", (weights, _wide("sub", gradient, mean)), dtype)
    if name == "masked_fill":
        kept, mask, fill = map(read, node.args)
        return Tile("where", (mask, _cast(fill, dtype), kept), dtype)
    if name == "where":
        mask, *choices = map(read, node.args)
        return Tile("where", (mask, *(_cast(choice, dtype) for choice in choices)), dtype)
    # A mask or an integer becomes a number first.
    operands = [one if is_number(one) or one.dtype in DTYPES else _cast(one, dtype) for one in map(read, node.args)]
    return _arithmetic(name, operands, dtype)


def _arithmetic(name: str, operands: list[Any], dtype: torch.dtype) -> Tile:
    padded: list[Any] = [*operands, None, None]
    first, second, third = padded[:3]
    if name in ("pow", "square"):
        return Tile("mul", (first, first), dtype)
    if name == "rsub":
        return Tile("sub", (second, first), dtype)
    if name == "div" and is_number(second) and 0 < abs(second) < math.inf:  # as PyTorch's own CUDA kernel does
        return Tile("mul", (first, 1 / second), dtype)
    if name == "tanh_backward":
        return Tile("mul", (first, _wide("sub", 1.0, _wide("mul", second, second))), dtype)
    if name == "native_dropout_backward":
        return Tile("mul", (_wide("mul", first, second), third), dtype)
    return Tile(name, tuple(operands[:2]), dtype)
