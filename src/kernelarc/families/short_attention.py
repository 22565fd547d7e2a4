"""A model's `scaled_dot_product_attention` calls over few keys, as one small Triton kernel."""

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, has_fixed_sizes, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.products import SETTLED
from kernelarc.compiler.program import Program
from kernelarc.kernels.attention.short import Config
from kernelarc.ops import softmax_attention
from kernelarc.problem.recipe import Knobs
from kernelarc.runtime.dispatch.tree import reach

_KERNEL = Kernel("kernels.attention.short", "attention", softmax_attention.SHORT_ATTENTION)
_OPERANDS = ("query", "key", "value", "attn_mask")
_KNOBS = {"block_q": [64, 128, 32], "block_k": [64, 128, 32]}
_USUAL = ((64, 64), (128, 64), (64, 128), (32, 64))
_MOST_KEYS = 208  # beyond this, and beyond that head size, cuDNN is quicker
_LARGEST_SIZE = 64
_FEWEST_QUERIES = 8  # fewer are decoding, which wastes the tensor cores
_MOST_BYTES = 1 << 32


def _is_short(node: Node) -> bool:
    if node.target is not aten.scaled_dot_product_attention.default or node.meta.get(SETTLED):
        return False
    if argument(node, "dropout_p") or argument(node, "is_causal") or not has_fixed_sizes(node):
        return False
    tensors = [value(operand) for name in _OPERANDS if (operand := argument(node, name)) is not None]
    query, key, values = tensors[:3]
    if query.dtype not in (torch.float16, torch.bfloat16) or not query.ndim == key.ndim == 4:
        return False
    if not all(one.dtype == query.dtype and one.numel() and reach(one) < _MOST_BYTES for one in tensors):
        return False
    batch, heads, queries, size = query.shape
    agrees = key.shape == values.shape and key.shape[0] == batch and heads % key.shape[1] == 0
    is_dense = all(one.stride(-1) == 1 for one in (query, key, values)) and size % 8 == 0
    return agrees and is_dense and key.shape[2] <= _MOST_KEYS and queries >= _FEWEST_QUERIES and size <= _LARGEST_SIZE


def _use_short(program: Program, knobs: Knobs) -> bool:
    config = Config(*(int(str(knobs[name])) for name in _KNOBS))
    calls = list(filter(_is_short, program.nodes))
    for node in calls:
        scale = argument(node, "scale")
        options = {
            "scale": value(node).shape[-1] ** -0.5 if scale is None else float(scale),
            "config": config,
        }
        like = value(node).transpose(1, 2).contiguous().transpose(1, 2)
        with program.before(node):
            attended = program.call(_KERNEL, *(argument(node, name) for name in _OPERANDS), like=like, **options)
        program.replace(node, attended)
    program.prune()
    return bool(calls)


SHORT_ATTENTION = Move(
    "short_attention",
    "16-bit attention over at most 208 keys, with any bias, as one Triton kernel with little padding",
    _use_short,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _KNOBS,
    priors=lambda _: [dict(zip(_KNOBS, values, strict=True)) for values in _USUAL],
    phase=Phase.ATTENTION,
    strategy="architecture-native",
)
