"""Builds scored_hopper.cu, and packs its `Arguments`."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import multiprocessors
from ..cuda.tensor_maps import aligned_arguments, tensor_map
from .scored_guests import add_guests
from .scored_operands import prepare
from .scored_spans import Band as Band

FEWEST_ROWS = 64  # queries, over the heads of a group. Fewer leave most of a tile empty
UNIT = 8  # numbers that are copied at once
_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_ROWS = 128
_NARROW = 128  # the largest head that takes 128 keys at a time. Wider ones take 64
_MOST_PACKED = 8  # heads of a tile, which then has a warp for each
_THREADS = 384
_SHARED_BYTES = 7 * (32 << 10) + 1024
_CACHED_BYTES = 16 << 20  # of keys and values that are in use together
_FEWEST_BALANCED = 1 << 18  # numbers in a head of keys. With fewer, balancing saves less than its launch
_FAR = 1 << 29  # an edge of a band that cuts nothing
_ARGUMENTS = struct.Struct("5Q13i4f")


class Form(NamedTuple):
    """Before the mask, the scores are `scale * query @ key.mT`, or `cap` times the tanh of that."""

    scale: float
    cap: float | None = None
    has_rough_cap: bool = False  # the reference's tanh has 16 bits
    fill: float | None = None  # takes a score's place wherever the mask is not zero. None: the mask is added
    rounds: bool = False  # that sum has 16 bits, in which a mask of -10,000 swallows the score
    hidden_row: float = math.nan  # the result of a row that is all `-inf`


@functools.cache
def kernel(dtype: torch.dtype, sizes: tuple[int, int], packed: int, mask_rows: int, **options: int) -> Kernel:
    return Kernel(
        Path(__file__).with_name("scored_hopper.cu"),
        "attend",
        "-default-device",
        TYPE=_TYPES[dtype],
        KEY_SIZE=sizes[0],
        VALUE_SIZE=sizes[1],
        PACKED=packed,
        MASK_ROWS=mask_rows,
        **options,
    )


def _aligned(tensor: Tensor) -> Tensor:
    """The copy engine reads rows that are dense and start at multiples of 16 bytes."""
    strides = [stride for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False) if size > 1]
    if tensor.stride(3) == 1 and tensor.data_ptr() % 16 == 0 and all(one > 0 and one % UNIT == 0 for one in strides):
        return tensor
    *outer, width = tensor.shape
    return tensor.new_empty((*outer, width + -width % UNIT))[..., :width].copy_(tensor)


def _map(tensor: Tensor, rows: int, heads: int = 1) -> bytes:
    strides = tuple(tensor.stride(axis) if tensor.shape[axis] > 1 else UNIT for axis in (2, 1, 0))
    return tensor_map(tensor.data_ptr(), tuple(tensor.shape)[::-1], strides, (64, rows, heads, 1))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    form: Form,
    *,
    band: Band | None = None,
    mask: Tensor | None = None,
    spans: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """As `scored.attention`, for 16-bit heads of up to 256, in multiples of 8. The band's gap is infinite.

    The mask has four axes and the operands' dtype, and may have spare keys. There is one sink for each head.
    """
    batch, heads, queries, key_size = query.shape
    _, key_heads, length, value_size = value.shape
    block = 128 if max(key_size, value_size) <= _NARROW else 64
    query, key, value = map(_aligned, (query, key, value))
    if mask is not None:
        mask = _aligned(mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])])
    packed = math.gcd(heads // key_heads, _MOST_PACKED) if mask is None or mask.shape[1] == 1 else 1
    mask_rows = 0 if mask is None else _ROWS // packed if mask.shape[2] > 1 else 1
    measures_keys = spans is not None and form.cap is None and form.fill != -math.inf and length > block
    keys, _ = prepare(key, value, block, halves_keys=False, halves_values=False, measures_keys=measures_keys)
    sinks = None if sinks is None else sinks.float().contiguous()
    tiles = batch * heads // packed * -(-queries * packed // _ROWS)
    blocks = min(tiles, multiprocessors(query.get_device()))
    may_be_uneven = sinks is None and (band is not None or (spans is not None and spans.shape[2] > 1))
    balances = may_be_uneven and tiles == blocks and min(queries, length) * key_size >= _FEWEST_BALANCED
    out = query.new_empty((2 * batch if balances else batch, queries, heads, value_size))
    levels = out.new_empty((*out.shape[:3], 2), dtype=torch.float32) if balances else None
    span_strides = (0, 0, 0) if spans is None else spans.expand(batch, heads, queries, -1).stride()[:3]
    rest = _ARGUMENTS.pack(
        *(0 if tensor is None else tensor.data_ptr() for tensor in (out, spans, keys.peaks, sinks, levels)),
        *(stride // 4 for stride in span_strides),
        *((1, 1) if mask is None else mask.shape[:2]),
        batch,
        heads,
        key_heads,
        queries,
        length,
        min(max(1, _CACHED_BYTES // (2 * length * (key_size + value_size))), batch * key_heads)
        * (heads // key_heads // packed),
        *((-_FAR, _FAR) if band is None else band[:2]),
        form.scale,
        form.cap or 1.0,
        form.fill or 0.0,
        form.hidden_row,
    )
    maps = [_map(query, _ROWS // packed, packed), _map(key, block), _map(value, block)]
    maps.append(maps[0] if mask is None else _map(mask, mask_rows))
    launch = kernel(
        query.dtype,
        (key_size, value_size),
        packed,
        mask_rows,
        CAP=0 if form.cap is None else 1 if form.has_rough_cap else 2,
        FILLS=form.fill is not None,
        ROUNDS=form.rounds,
        SINKS=sinks is not None,
        BALANCES=balances,
    )
    launch(blocks, _THREADS, aligned_arguments(*maps, rest), shared=_SHARED_BYTES, early=True)
    if levels is not None:
        add_guests(out, levels)
    return out[:batch].transpose(1, 2)
