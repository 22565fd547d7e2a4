"""`flash_attention`, and the operators of its mask, its forward pass and its backward pass."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from kernelarc.kernels.flash import dropout, masks, members, plain
from kernelarc.kernels.flash.masks import Summary
from kernelarc.kernels.flash.operands import empty_heads
from kernelarc.ops.arguments import FLOATS, Arguments
from kernelarc.ops.dispatch import triton_shared_memory
from kernelarc.ops.operators import Operator

_MOST_KEYS_SAVED = 2048  # dropout's bits for more keys take more room than the operands, and are drawn again


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` with its gradients, which skips the tiles that a boolean mask hides.

    Operands are [batch, heads, length, size], and the keys and values may have fewer heads. All heads share the mask.
    """
    arguments = Arguments("flash_attention")
    arguments.require("query", query, "batch, heads, queries, size", FLOATS)
    kind = query.device.type
    is_cast = torch.is_autocast_enabled(kind) and query.dtype != torch.float64
    dtypes = FLOATS if is_cast else [query.dtype]
    arguments.require("key", key, "batch, kv_heads, keys, size", dtypes)
    arguments.require("value", value, "batch, kv_heads, keys, size", dtypes)
    arguments.require_groups()
    if not query.shape[3]:
        raise ValueError("flash_attention takes heads of at least one number")
    if not 0 <= dropout_p < 1:
        raise ValueError(f"flash_attention takes a dropout_p of at least 0 and under 1, not {dropout_p!r}")
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"flash_attention takes a positive scale, not {scale!r}")
    kinds = bits = None
    if attn_mask is not None:
        arguments.require("attn_mask", attn_mask, None, [torch.bool])
        if is_causal:
            raise ValueError("flash_attention takes attn_mask or is_causal, not both")
        whole = (query.shape[0], 1, query.shape[2], key.shape[2])
        pairs = zip(reversed(attn_mask.shape), reversed(whole), strict=False)
        if attn_mask.ndim > 4 or any(size != 1 and size != full for size, full in pairs):
            raise ValueError(f"flash_attention takes a mask that expands to {list(whole)}, not {list(attn_mask.shape)}")
        kinds, bits = summarised(attn_mask, query, key)
    seed = random_seed(query) if dropout_p else None
    dtype = torch.get_autocast_dtype(kind) if is_cast else query.dtype
    return attended(query, key, value, 0, kinds, bits, seed, dtype, dropout_p, is_causal, scale)


def summarised(mask: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the fields of a Summary, for the first head of a boolean mask."""
    mask = mask[(None,) * (4 - mask.ndim)][:, 0]
    fields: tuple[Tensor, Tensor] = _SUMMARY(mask.expand(-1, query.shape[2], key.shape[2]))
    return fields


def random_seed(like: Tensor) -> Tensor:
    """It comes from PyTorch's generator, so it follows `manual_seed`, and a checkpoint draws the same one again."""
    return torch.randint(1 << 62, (), device=like.device)


def as_heads(packed: Tensor, query: Tensor) -> Tensor:
    """Views a dense projection of the queries, keys and values as all their heads."""
    batch, _, length, size = query.shape
    return packed.view(batch, length, -1, size).transpose(1, 2)


def attended(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    packed_heads: int,
    kinds: Tensor | None,
    bits: Tensor | None,
    seed: Tensor | None,
    dtype: torch.dtype,
    rate: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """Attends in `dtype`, and checks nothing.

    With `packed_heads`, so many heads of keys and then of values follow the queries' in `query`, and the other two are
    None. The gradient of such a projection then takes no concatenation.
    """
    scale = 1 / math.sqrt(int(query.shape[3])) if scale is None else scale
    operands = [None if operand is None else operand.to(dtype) for operand in (query, key, value)]
    keys = (query if key is None else key).shape[2]
    saves_keep = seed is not None and statically_known_true(keys <= _MOST_KEYS_SAVED)
    settings = (packed_heads, float(guard_scalar(rate)), is_causal, float(guard_scalar(scale)))
    out: Tensor = _FORWARD(*operands, kinds, bits, seed, *settings, saves_keep)[0]
    return out


def _apart(operands: Sequence[Any], packed_heads: int) -> Sequence[Tensor]:
    """Returns the queries, the keys and the values."""
    first = operands[0]
    return first.split([first.shape[1] - 2 * packed_heads, packed_heads, packed_heads], 1) if packed_heads else operands


@contextlib.contextmanager
def _choosing(tensor: Tensor, is_covered: bool) -> Iterator[bool]:
    """Yields whether the kernels run, and then makes the tensor's device the current one."""
    has_kernels = is_covered and triton_shared_memory(tensor) > 0
    with torch.cuda.device(tensor.device) if has_kernels else torch.autocast(tensor.device.type, enabled=False):
        yield has_kernels


def _is_covered(query: Tensor, key: Tensor) -> bool:
    return members.covers(query) and query.numel() > 0 and key.numel() > 0


def _summary(mask: Tensor) -> tuple[Tensor, Tensor]:
    with _choosing(mask, mask.numel() > 0) as has_kernels:
        kinds, bits = (masks.summarise if has_kernels else plain.summarise)(mask)
    return kinds, bits


def _forward(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    kinds: Tensor | None,
    bits: Tensor | None,
    seed: Tensor | None,
    packed_heads: int,
    rate: float,
    is_causal: bool,
    scale: float,
    saves_keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the logarithms of its rows' sums, and dropout's bits if it saves them."""
    query, key, value = _apart((query, key, value), packed_heads)
    mask = None if kinds is None or bits is None else Summary(kinds, bits)
    with _choosing(query, _is_covered(query, key)) as has_kernels:
        draw, attend = (dropout.draw_keep, members.attention) if has_kernels else (plain.draw_keep, plain.attention)
        keep = None if seed is None else draw(seed, rate, query, key, is_causal, mask)
        out, log_sums = attend(query, key, value, scale, is_causal, mask, keep, 1 / (1 - rate))
    return out, log_sums, keep if saves_keep and keep is not None else query.new_empty(0, dtype=torch.int32)


def _empty_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *operands, _, _, _, packed_heads, _, _, _, saves_keep = arguments
    query, key, _ = _apart(operands, packed_heads)
    log_sums = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    keep = dropout.empty_keep(query, key) if saves_keep else query.new_empty(0, dtype=torch.int32)
    return empty_heads(query), log_sums, keep


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    kinds: Tensor | None,
    bits: Tensor | None,
    seed: Tensor | None,
    keep: Tensor | None,
    packed_heads: int,
    rate: float,
    is_causal: bool,
    scale: float,
) -> list[Tensor]:
    """Returns a gradient for each operand that there is. With a seed, it draws dropout's bits again."""
    found = _empty_backward(gradient, query, key, value)
    results = _apart(found, packed_heads)
    query, key, value = _apart((query, key, value), packed_heads)
    mask = None if kinds is None or bits is None else Summary(kinds, bits)
    with _choosing(query, _is_covered(query, key)) as has_kernels:
        draw, derive = (dropout.draw_keep, members.gradients) if has_kernels else (plain.draw_keep, plain.gradients)
        keep = keep if seed is None else draw(seed, rate, query, key, is_causal, mask)
        derive(gradient, query, key, value, out, log_sums, scale, is_causal, mask, keep, 1 / (1 - rate), results)
    return found


def _empty_backward(gradient: Tensor, *rest: Any) -> list[Tensor]:
    return [empty_heads(operand) for operand in rest[:3] if operand is not None]


class _Attention(Operator):
    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        query, key, value, kinds, bits, seed, packed_heads, rate, is_causal, scale, saves_keep, *_ = inputs
        out, log_sums, keep = output
        ctx.settings = (packed_heads, rate, is_causal, scale)
        ctx.mark_non_differentiable(log_sums, keep)
        ctx.set_materialize_grads(False)
        drops = (None, keep) if saves_keep else (seed, None)
        ctx.save_for_backward(query, key, value, out, log_sums, kinds, bits, *drops)

    def backward(self, ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("flash_attention has no second derivative: use SDPA's math backend with create_graph")
        found = () if cotangents[0] is None else _BACKWARD(cotangents[0], *ctx.saved_tensors, *ctx.settings)
        return *found, *(None for _ in ctx.needs_input_grad[len(found) :])


_SUMMARY = Operator("attention_mask_summary", _summary, fake=lambda mask: tuple(masks.empty_summary(mask)))
_FORWARD = _Attention("flash_attention", _forward, fake=_empty_forward, usual=_forward)
_BACKWARD = Operator("flash_attention_backward", _backward, fake=_empty_backward, usual=_backward)
