"""A model's own `scaled_dot_product_attention` calls, rid of what keeps the library from its fastest kernel."""

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import (
    argument,
    aten,
    has_fixed_sizes,
    is_size,
    is_symbolic,
    operation,
    tensor_argument,
    value,
)
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.heads import unrepeated_pair
from kernelarc.compiler.patterns.score_masks import constant_band
from kernelarc.compiler.patterns.score_steps import mask_step
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.segments import AS_IT_IS
from kernelarc.problem.recipe import Knobs

_SDPA = aten.scaled_dot_product_attention.default
_FLASH = aten._scaled_dot_product_flash_attention.default
_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_LARGEST_FLASH_SIZE = 256
_OPERANDS = ("query", "key", "value", "attn_mask")
_COPIES = ("contiguous", "clone")
_CUDNN_FILL = -65504.0
_FEW_KEYS = 256
_MASK_STEPS = {"where", "masked_fill", "add", "eq", "logical_not", "to", "contiguous"}
_MASK_STEPS |= {"expand", "permute", "reshape", "slice", "unsqueeze"}
_MOST_MASK_STEPS = 6


def _is_plain_call(node: Node) -> bool:
    if node.target is not _SDPA or argument(node, "dropout_p"):
        return False
    operands = [value(argument(node, name)) for name in ("query", "key", "value")]
    if not all(one.ndim == 4 and one.itemsize == 2 and one.numel() > 0 for one in operands):
        return False
    return len({bool(one.shape[0] == 1) for one in operands}) == 1  # no batch is broadcast


def _can_leave_cudnn(program: Program, node: Node) -> bool:
    """Whether the flash kernel takes this call or, if it has a mask, the memory-efficient one."""
    query, key, values = (value(argument(node, name)) for name in _OPERANDS[:3])
    mask = argument(node, "attn_mask")
    size = query.shape[-1]
    # Their lengths are equal in any valid call, though each may have a symbol of its own.
    are_alike = key.shape[1] == values.shape[1] and values.shape[-1] == size
    if is_symbolic([query.shape[1], key.shape[1], size]) or not are_alike or query.shape[1] % key.shape[1]:
        return False
    if size % 8 or size > _LARGEST_FLASH_SIZE or any(one.stride(-1) != 1 for one in (query, key, values)):
        return False
    backends = torch.backends.cuda
    if not (program.target.has_bf16_cores and backends.flash_sdp_enabled() and backends.mem_efficient_sdp_enabled()):
        return False
    if argument(node, "is_causal"):  # the flash kernel aligns the last query with the last key
        return mask is None and bool(query.shape[2] == key.shape[2])
    return mask is None or value(mask).dtype in (torch.bool, query.dtype)


@functools.cache
def fill_for_false(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """Returns what PyTorch adds where a boolean mask is false, which shows in a row that is wholly hidden.

    Up to torch 2.11 at least, cuDNN gets a finite number: github.com/pytorch/pytorch/issues/177842
    """
    ones = torch.ones(1, 1, 64, size, dtype=dtype, device=device)
    hidden = torch.zeros(1, 1, 64, 64, dtype=torch.bool, device=device)
    return _CUDNN_FILL if _SDPA(ones, ones, ones, hidden).any() else -math.inf


def _without_copy(node: Node) -> Node:
    """The kernels read any layout whose rows are dense and aligned."""
    if operation(node) not in _COPIES or len(node.users) > 1:
        return node
    source = tensor_argument(node, 0)
    *outer, inner = value(source).stride()
    is_aligned = value(source).storage_offset() % 8 == 0 and all(stride != 0 and stride % 8 == 0 for stride in outer)
    return source if inner == 1 and is_aligned else node


def _take_out_factor(program: Program, query: Node) -> float:
    """Removes a multiplication by a number that only this query needs, and returns the number.

    Only in FP16, whose products cannot overflow the kernel's FP32 scores.
    """
    node = query
    while operation(node) in ("permute", "reshape", *_COPIES) and len(node.users) == 1:
        node = tensor_argument(node, 0)
    if node is query or node.target is not aten.mul.Tensor or len(node.users) > 1:
        return 1.0
    source = tensor_argument(node, 0)
    factor = node.args[1]
    if not (isinstance(factor, float) and 0 < factor < 1 and value(source).dtype == torch.float16):
        return 1.0
    program.replace(node, source)
    return factor


def is_quicker_on_the_library(mask: torch.Tensor, keys: int) -> bool:
    """Our kernel first reads the mask, to skip what it hides. Neither few keys nor a bias for each head repay that."""
    has_heads = mask.ndim >= 3 and mask.shape[-3] > 1 and mask.stride(-3) != 0
    return bool(keys <= _FEW_KEYS or (has_heads and mask.is_floating_point()))


def formula(node: Node, steps: int = _MOST_MASK_STEPS) -> str:
    """Returns how it is computed. Two nodes with one formula are equal."""
    if is_size(node):
        return f"size {value(node)}"
    if not steps or operation(node) not in _MASK_STEPS:
        return f"%{node.name}"
    operands = map_arg((node.args, node.kwargs), lambda operand: formula(operand, steps - 1))
    return f"{node.target}{operands}"


class _Simplifier:
    """Layers share their mask, or each makes the same one. So each mask is made and looked at once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._additive: dict[tuple[str, torch.dtype, float], Node] = {}
        self._dense: dict[str, Node] = {}
        self._padded: dict[tuple[str, torch.dtype, str], Node] = {}

    def _as_additive(self, mask: Node, query: torch.Tensor) -> Node:
        """PyTorch would convert a boolean mask in every call, with three launches."""
        program = self._program
        fill = fill_for_false(program.target.device, query.dtype, query.shape[-1])
        key = (formula(mask), query.dtype, fill)
        if key not in self._additive:
            zeros = program.call(
                aten.zeros_like.default, mask, dtype=query.dtype, memory_format=torch.contiguous_format
            )
            hidden = program.call(aten.logical_not.default, mask)
            self._additive[key] = program.call(aten.masked_fill.Scalar, zeros, hidden, fill)
        return self._additive[key]

    def _with_dense_rows(self, mask: Node) -> Node:
        """Without them, PyTorch uses none of its fused kernels."""
        key = formula(mask)
        if key not in self._dense:
            is_dense = value(mask).stride(-1) <= 1
            self._dense[key] = mask if is_dense else self._program.call(aten.contiguous.default, mask)
        return self._dense[key]

    def _aligned(self, mask: Node, query: torch.Tensor, keys: int) -> Node:
        """Returns it as the memory-efficient kernel reads it: additive, and with rows that start at multiples of 8."""
        program = self._program
        key = (formula(mask), query.dtype, str(keys))
        if key not in self._padded:
            additive = self._as_additive(mask, query) if value(mask).dtype == torch.bool else mask
            rows = program.call(aten.expand.default, additive, [*value(mask).shape[:-1], keys])
            padded = program.call(aten.constant_pad_nd.default, rows, [0, 8 - keys % 8])
            self._padded[key] = program.call(aten.contiguous.default, padded)
        cut = program.call(aten.narrow.default, self._padded[key], -1, 0, keys)
        return program.call(aten.expand.default, cut, [*query.shape[:3], keys])

    def leave_cudnn(self, node: Node) -> None:
        """PyTorch prefers cuDNN, which builds a kernel for each new size and so would stall a call."""
        program = self._program
        query, key, values = (_without_copy(argument(node, name)) for name in _OPERANDS[:3])
        mask = argument(node, "attn_mask")
        batch, heads, queries, size = value(query).shape
        if mask is None:
            if value(key).shape[1] == heads:
                key, values = unrepeated_pair(program, key, values)
            target = _FLASH
            arguments = [query, key, values, 0.0, argument(node, "is_causal")]
        else:
            if (group := heads // value(key).shape[1]) > 1:
                key, values = (program.call(aten.repeat_interleave.self_int, one, group, 1) for one in (key, values))
            target = _EFFICIENT
            arguments = [query, key, values, self._aligned(mask, value(query), value(key).shape[2]), False]
        like: Any = [value(query).new_empty([batch, queries, heads, size]).transpose(1, 2)]
        call = program.call(target, *arguments, like=like, scale=argument(node, "scale"))
        call.meta[AS_IT_IS] = True
        program.replace(node, program.call(operator.getitem, call, 0))

    def simplify(self, node: Node) -> bool:
        program = self._program
        is_query_apart = all(argument(node, name) is not argument(node, "query") for name in _OPERANDS[1:])
        factor = _take_out_factor(program, argument(node, "query")) if is_query_apart else 1.0
        given = [argument(node, name) for name in _OPERANDS]
        query, key, values = map(_without_copy, given[:3])
        mask = given[3]
        _, heads, queries, size = value(query).shape
        keys = value(key).shape[2]
        is_causal = argument(node, "is_causal")
        is_kept = False  # from our own kernel
        if mask is not None and not is_causal:
            # Libraries build masks that are always clear or always causal when they are traced.
            step = mask_step(mask, (*value(node).shape[:3], keys))
            band = constant_band(program, step, step.number, {})
            if band and band.is_whole(queries, keys):
                mask = None
            elif band and band.is_causal(queries) and band.gap == math.inf and queries == keys:
                mask = None
                is_causal = True
            elif value(mask).dtype == torch.bool:
                mask = self._as_additive(mask, value(query))
            elif value(mask).dtype == value(query).dtype and value(mask).ndim:
                mask = self._with_dense_rows(mask)
                is_kept = is_quicker_on_the_library(value(mask), keys)
        if mask is None and value(key).shape[1] == heads:
            key, values = unrepeated_pair(program, key, values)
        if factor == 1 and [query, key, values, mask] == given and not is_kept:
            return False
        scale = size**-0.5 if argument(node, "scale") is None else argument(node, "scale")
        options = {"is_causal": True} if is_causal else {}
        if argument(node, "enable_gqa") or value(key).shape[1] != value(given[1]).shape[1]:
            options["enable_gqa"] = True
        operands = [query, key, values] if mask is None else [query, key, values, mask]
        is_by_position = value(query).transpose(1, 2).is_contiguous()  # the result is laid out as the query is
        like = value(node).transpose(1, 2).contiguous().transpose(1, 2) if is_by_position else value(node)
        call = program.call(_SDPA, *operands, like=like, scale=scale * factor, **options)
        call.meta[AS_IT_IS] = True  # Inductor would make the copies again
        program.replace(node, call)
        return True


def _simplify_calls(program: Program, _: Knobs) -> bool:
    simplifier = _Simplifier(program)
    changed = False
    for node in list(filter(_is_plain_call, program.nodes)):
        with program.before(node):
            if has_fixed_sizes(node):
                changed |= simplifier.simplify(node)
            elif program.has_guards and _can_leave_cudnn(program, node):
                simplifier.leave_cudnn(node)
                changed = True
    program.prune()
    return changed


PLAIN_ATTENTION = Move(
    "plain_attention",
    "a fused attention call without constant masks, repeated keys or copies of its operands",
    _simplify_calls,
    runs_on=lambda target: target.is_gpu,
    phase=Phase.PREPARATION,
    strategy="library",
)
