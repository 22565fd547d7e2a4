"""PyTorch's fused attention on a chosen backend, and the repair of the rows that a fused kernel may get wrong."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# A step is a decimal digit for its kind and one for its dtype, in one constant that Triton can specialise on.
_KINDS = ("scale", "tanh", "add", "fill", "keep")
_SCALE, _TANH, _ADD, _FILL, _KEEP = (tl.constexpr(index) for index in range(len(_KINDS)))
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_BF16 = tl.constexpr(1)
_FP16 = tl.constexpr(2)
_CHECKED_COLUMNS = tl.constexpr(16)  # a wrong weight shows in every column
_CHECKED_ROWS = tl.constexpr(128)
_BLOCK_Q = tl.constexpr(32)
_BLOCK_K = tl.constexpr(32)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str,
) -> Tensor:
    with sdpa_kernel(_BACKENDS[backend]):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


@triton.jit
def _places(strided: tl.tuple, plane: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    start, strides = strided
    start += plane[0] * strides[0] + plane[1] * strides[1]
    return start + rows[:, None].to(tl.int64) * strides[2] + columns[None, :].to(tl.int64) * strides[3]


@triton.jit
def _is_doubtful(out: tl.tuple, doubt: tl.tuple, plane: tl.tuple, rows: tl.tensor, size: tl.tensor) -> tl.tensor:
    columns = tl.arange(0, _CHECKED_COLUMNS)
    found = tl.load(_places(out, plane, rows, columns), columns[None, :] < size, 0.0).to(tl.float32)
    sums = tl.sum(tl.abs(found), 1)
    is_usual = (sums > 0) & (sums < float("inf"))
    if doubt is not None:
        is_usual &= tl.sum(tl.load(_places(doubt, plane, rows, tl.arange(0, 1))).to(tl.int32), 1) == 0
    return tl.min(is_usual.to(tl.int32)) == 0


@triton.jit
def _stepped(
    scores: tl.tensor,
    number: tl.tensor,
    mask: tl.tuple,
    plane: tl.tuple,
    rows: tl.tensor,
    keys: tl.tensor,
    CODE: tl.constexpr,
) -> tl.tensor:
    if CODE // 10 == _SCALE:
        scores *= number
    elif CODE // 10 == _TANH:
        scores = 1 - 2 / (tl.exp(2 * scores) + 1)
    elif CODE // 10 == _ADD:
        scores += tl.load(_places(mask, plane, rows, keys)).to(tl.float32)
    elif CODE // 10 == _FILL:
        scores = tl.where(tl.load(_places(mask, plane, rows, keys)), number, scores)
    else:
        scores = tl.where(tl.load(_places(mask, plane, rows, keys)), scores, number)
    if CODE % 10 == _BF16:
        scores = scores.to(tl.bfloat16).to(tl.float32)
    elif CODE % 10 == _FP16:
        scores = scores.to(tl.float16).to(tl.float32)
    return scores


@triton.jit
def _attend(
    out: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    numbers: tl.tuple,
    masks: tl.tuple,
    plane: tl.tuple,
    rows: tl.tensor,
    sizes: tl.tuple,
    CODES: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    length, key_size, value_size = sizes
    columns = tl.arange(0, ROOM)
    query = tl.load(_places(q, plane, rows, columns), columns[None, :] < key_size, 0.0)
    peak = tl.full((_BLOCK_Q,), float("-inf"), tl.float32)
    total = tl.zeros((_BLOCK_Q,), tl.float32)
    result = tl.zeros((_BLOCK_Q, ROOM), tl.float32)
    for first in range(0, length, _BLOCK_K):
        exists = first + tl.arange(0, _BLOCK_K) < length
        keys = tl.minimum(first + tl.arange(0, _BLOCK_K), length - 1)
        key = tl.load(_places(k, plane, keys, columns), columns[None, :] < key_size, 0.0)
        scores = tl.dot(query, key.T, input_precision="ieee").to(query.dtype).to(tl.float32)
        for index in tl.static_range(len(numbers)):
            scores = _stepped(scores, numbers[index], masks[index], plane, rows, keys, CODES // 100**index % 100)
        scores = tl.where(exists[None, :], scores, float("-inf"))
        last_peak = peak
        peak = tl.maximum(peak, tl.max(scores, 1))
        level = tl.where(peak == float("-inf"), 0.0, peak)
        weights = tl.exp(scores - level[:, None])
        kept = tl.exp(last_peak - level)
        total = total * kept + tl.sum(weights, 1)
        values = tl.load(_places(v, plane, keys, columns), columns[None, :] < value_size, 0.0)
        result = tl.dot(weights.to(values.dtype), values, result * kept[:, None], input_precision="ieee")
    tl.store(_places(out, plane, rows, columns), result / total[:, None], columns[None, :] < value_size)


@triton.jit
def _repair(
    out: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    doubt: tl.tuple,
    numbers: tl.tuple,
    masks: tl.tuple,
    heads: tl.tensor,
    queries: tl.tensor,
    sizes: tl.tuple,
    CODES: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    down = tl.cdiv(queries, _CHECKED_ROWS)
    index = (tl.program_id(0) // down).to(tl.int64)
    plane = (index // heads, index % heads)
    start = tl.program_id(0) % down * _CHECKED_ROWS
    # Rows past the end repeat the last, and so write what it writes.
    if _is_doubtful(out, doubt, plane, tl.minimum(start + tl.arange(0, _CHECKED_ROWS), queries - 1), sizes[2]):
        for first in range(start, tl.minimum(start + _CHECKED_ROWS, queries), _BLOCK_Q):
            rows = tl.minimum(first + tl.arange(0, _BLOCK_Q), queries - 1)
            if _is_doubtful(out, doubt, plane, rows, sizes[2]):
                _attend(out, q, k, v, numbers, masks, plane, rows, sizes, CODES, ROOM)


def repair(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    steps: Sequence[tuple[str, float, Any, torch.dtype]],
    doubts: Sequence[Tensor],
) -> Tensor:
    """Overwrites the rows of a fused kernel's `out` that are in doubt, are not finite, or are zero.

    A step is what the reference does to the scores: its kind, its number, its mask, and its result's dtype.
    The host never waits.
    """
    batch, heads, queries, value_size = (1, 1, *out.shape)[-4:]
    length, key_size = key.shape[-2:]

    def strided(tensor: Tensor, *last_two: int) -> tuple[Tensor, tuple[int, ...]]:
        spread = tensor.expand(batch, heads, *(last_two or tensor.shape[-2:]))
        return spread, spread.stride()

    doubt = strided(functools.reduce(torch.logical_or, doubts), queries, 1) if doubts else None
    codes = 0
    numbers: list[float] = []
    masks = []
    for kind, number, mask, dtype in steps or [("scale", 1.0, None, torch.float32)]:
        codes += (10 * _KINDS.index(kind) + _DTYPES.index(dtype)) * 100 ** len(numbers)
        numbers.append(number)
        masks.append(strided(out) if mask is None else strided(mask, queries, length))  # the first is never read
    room = max(16, triton.next_power_of_2(max(key_size, value_size)))
    _repair[(batch * heads * triton.cdiv(queries, _CHECKED_ROWS.value),)](
        *map(strided, (out, query, key, value)),
        doubt,
        tuple(numbers),
        tuple(masks),
        heads,
        queries,
        (length, key_size, value_size),
        codes,
        room,
        num_stages=1,
        enable_fp_fusion=False,
    )
    return out
