"""Builds nvfp4_lay_out.cu and nvfp4_hopper.cu, and packs their `Arguments`."""

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from ...gpu.nvrtc import Kernel
from ..cuda.hopper import has_hopper, is_in_units

LARGEST_SIZE = 128
_KEYS, _WARPS, _ROWS_A_WARP, _STAGES, _PANEL_BYTES = 64, 4, 16, 2, 8192
_LONGEST_STRIDE = 1 << 26  # of the mask's rows, eight of which are counted in 32 bits
_ARGUMENTS = struct.Struct(4 * "P3q" + "5P4if4x")


@functools.cache
def _compiled(file: str, name: str, **macros: int) -> Kernel:
    # Each product is rounded before it is added to, as the format has it.
    return Kernel(Path(__file__).with_name(file), name, "-default-device", "-fmad=false", TYPE="bf16", **macros)


def kernels(size: int, per_head: bool, by_reciprocal: bool, is_masked: bool) -> list[Kernel]:
    form = {"SIZE": size, "PER_HEAD": per_head, "BY_RECIPROCAL": by_reciprocal}
    passes = [_compiled("nvfp4_hopper.cu", "pass", **form, MASKED=is_masked, IS_SECOND=second) for second in (0, 1)]
    return [_compiled("nvfp4_lay_out.cu", "lay_out", **form), *passes]


def covers(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """The mask has the scores' shape."""
    takes_mask = mask is None or (mask.dtype == q.dtype and is_in_units(mask) and mask.stride(2) < _LONGEST_STRIDE)
    return has_hopper(q) and q.shape[3] <= LARGEST_SIZE and takes_mask and all(map(is_in_units, (q, k, v)))


def _strided(tensor: Tensor | None) -> list[int]:
    return [0] * 4 if tensor is None else [tensor.data_ptr(), *(2 * stride for stride in tensor.stride()[:3])]


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, largest: Tensor, statistics: Tensor, out: Tensor,
    weights: Tensor, scale: float, per_head: bool, by_reciprocal: bool,
) -> None:  # fmt: skip
    """`largest` has those of q, k and v."""
    (batch, heads, queries, size), (kv_heads, keys), device = q.shape, k.shape[1:3], q.get_device()
    panels, group, tile_count = -(-size // 64), heads // kv_heads, batch * kv_heads * -(-keys // _KEYS)
    tiles = q.new_empty(tile_count * 2 * panels * _PANEL_BYTES, dtype=torch.uint8)
    arguments = _ARGUMENTS.pack(
        *_strided(q), *_strided(k), *_strided(v), *_strided(mask),
        *(tensor.data_ptr() for tensor in (tiles, largest, statistics, out, weights)),
        kv_heads, group, queries, keys, scale,
    )  # fmt: skip
    lay_out, *passes = kernels(size, per_head, by_reciprocal, mask is not None)
    lay_out.launch_struct(device, tile_count, 128 * panels, 0, arguments)
    blocks = batch * kv_heads * -(-group * -(-queries // _ROWS_A_WARP) // _WARPS)
    for is_second, each in enumerate(passes):
        shared = _STAGES * ((1 + is_second) * panels * _PANEL_BYTES + 16) + is_second * _PANEL_BYTES
        each.launch_struct(device, blocks, 32 * _WARPS, shared, arguments)
