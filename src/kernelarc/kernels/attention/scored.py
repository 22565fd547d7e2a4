"""Attention with any function of its scores, in 16 bits or at FP32's accuracy on the tensor cores.

The function is a Triton function that a move has written. Blocks of keys that a mask rules out are skipped. A block of
queries that the tensor cores may have got wrong is computed again without them, in the same launch.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import scored_kernel
from .scored_operands import Prepared, prepare, room_for, suits_the_copy_engine
from .scored_products import DIRECT, HALVES, PARTS, PLAIN
from .scored_spans import Band as Band
from .scored_tilings import Tiling as Tiling


class Scoring(NamedTuple):
    scale: float  # of the products, before the function
    slope: float  # no score moves by more than this many times its product
    is_biased: bool = False  # other tensors than the mask reach the scores, so only `-inf` is sure to hide a key
    rounds_weights: bool = False  # to the values' 16 bits
    hidden_row: float = math.nan  # the result of a row that is all `-inf`


def _strided(tensor: Tensor, *shape: int) -> tuple[Tensor | int, ...]:
    """Triton 3.6 loses a stride of 1 in a tuple within a tuple, so a tensor's strides just follow it."""
    return tensor, *(tensor.expand(shape) if shape else tensor).stride()


def _operand(given: Tensor, prepared: Prepared, block: int) -> tuple[Any, ...]:
    """A descriptor is for Hopper's copy engine. On other cards Triton turns that back into pointers."""
    described = None
    if suits_the_copy_engine(prepared.numbers):
        described = TensorDescriptor.from_tensor(prepared.numbers, [1, 1, block, room_for(given.shape[3])])
    return _strided(given), described, prepared.peaks


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    *,
    dtype: torch.dtype,
    tiling: Tiling,
    function: Any = None,
    tensors: Sequence[Tensor] = (),
    band: Band | None = None,
    spans: Tensor | None = None,
    sinks: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Operands are [batch, heads, length, size], with any strides. Several query heads may share a head of keys.

    `function` is called twice for a block: without scores and with `tensors`, each followed by its strides, to fetch
    its biases; and then with the scores and those biases.
    `band` or `spans` says what a mask in it hides: see scored_spans.py.
    `sinks`, which broadcast to [batch, heads, queries], are scores of one more key, whose value is zero.
    The softmax is written to `weights`, which is contiguous, and then the tiling has one share.
    The result is laid out as [batch, length, heads, size], which is how the next projection reads it.
    """
    batch, heads, queries, key_size = query.shape
    _, key_heads, length, value_size = value.shape
    group = heads // key_heads
    in_fp32 = HALVES if tiling.halves else DIRECT
    score_method = PLAIN if query.dtype == key.dtype != torch.float32 else in_fp32
    value_method = in_fp32 if value.dtype == torch.float32 else PLAIN if scoring.rounds_weights else PARTS
    has_finite_gaps = spans is not None or (band is not None and band.gap < math.inf)
    keys, values = prepare(
        key,
        value,
        tiling.block_k,
        halves_keys=score_method is HALVES,
        halves_values=value_method is HALVES,
        measures_keys=has_finite_gaps and not scoring.is_biased,
    )
    shared_keys = tiling.block_k * triton.cdiv(length, tiling.block_k * tiling.shares)
    shares = triton.cdiv(length, shared_keys)
    out = query.new_empty((batch, queries, heads, value_size), dtype=dtype)
    means = out
    levels = None
    if shares > 1:
        means = out.new_empty((batch, queries, heads, shares, value_size), dtype=torch.float32)
        levels = means.new_empty((batch, queries, heads, shares, 2))
    launch = functools.partial(
        scored_kernel.attend[(batch * key_heads * triton.cdiv(queries * group, tiling.block_q), shares)],
        _strided(query),
        *_operand(key, keys, tiling.block_k),
        *_operand(value, values, tiling.block_k),
        means,
        weights,
        levels,
        tuple(item for tensor in tensors for item in _strided(tensor)),
        None if band is None else tuple(band),
        None if spans is None else _strided(spans, batch, heads, queries, -1),
        None if sinks is None else _strided(sinks, batch, heads, queries),
        (scoring.scale, scoring.slope, math.inf if scoring.is_biased else 0.0, scoring.hidden_row),
        key_heads,
        queries,
        length,
        shared_keys,
        group,
        function,
        tiling.block_q,
        tiling.block_k,
        key_size,
        value_size,
        score_method.value,
        value_method.value,
        num_warps=tiling.warps or max(4, tiling.block_q // 16),
        enable_fp_fusion=False,  # or a huge score would not cancel against itself as the peak
    )
    try:
        launch(num_stages=tiling.stages)
    except triton.OutOfResources:  # only Triton knows which of the function's loads it keeps in shared memory
        launch(num_stages=1)
    if shares > 1:
        scored_kernel.merge[(batch * queries * heads,)](
            means,
            levels,
            out,
            shares,
            scoring.hidden_row,
            triton.next_power_of_2(shares),
            value_size,
            num_warps=1,
        )
    return out.transpose(1, 2)


def attention_and_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    *,
    dtype: torch.dtype,
    weights_dtype: torch.dtype,
    tiling: Tiling,
    function: Any = None,
    tensors: Sequence[Tensor] = (),
    band: Band | None = None,
    spans: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Also returns the softmax, which is written once and never read."""
    weights = query.new_empty((*query.shape[:3], key.shape[2]), dtype=weights_dtype)
    options = {"function": function, "tensors": tensors, "band": band, "spans": spans, "sinks": sinks}
    unshared = tiling._replace(shares=1)
    return attention(query, key, value, scoring, dtype=dtype, tiling=unshared, weights=weights, **options), weights
