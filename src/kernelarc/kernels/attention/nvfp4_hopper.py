"""Builds the NVFP4 kernels for Hopper, and packs their `Arguments`."""

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, is_in_units

LARGEST_SIZE = 128
_KEYS = 64
_WARPS = 4
_ROWS_A_WARP = 16
_STAGES = 2
_PANEL_BYTES = 8192
_MEASURED_ROWS = 128
_OPERANDS = 4
_LONGEST_STRIDE = 1 << 26  # of the mask's rows, eight of which are counted in 32 bits
_ARGUMENTS = struct.Struct(4 * "P3q" + "5P5if")


@functools.cache
def _compiled(file: str, name: str, **macros: int) -> Kernel:
    # Each product is rounded before it is added to, as the format has it.
    return Kernel(Path(__file__).with_name(file), name, "-default-device", "-fmad=false", TYPE="bf16", **macros)


@functools.cache
def kernels(size: int, per_head: bool, by_reciprocal: bool, bf16_factor: bool, is_masked: bool) -> list[Kernel]:
    form = {"SIZE": size, "PER_HEAD": per_head, "BY_RECIPROCAL": by_reciprocal, "BF16_FACTOR": bf16_factor}
    passes = [_compiled("nvfp4_hopper.cu", "pass", **form, MASKED=is_masked, IS_SECOND=second) for second in (0, 1)]
    ahead = _compiled("nvfp4_measure.cu", "measure_all", **form), _compiled("nvfp4_lay_out.cu", "lay_out", **form)
    return [*ahead, *passes]


def covers(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """The mask has the scores' shape."""
    takes_mask = mask is None or (mask.dtype == q.dtype and is_in_units(mask) and mask.stride(2) < _LONGEST_STRIDE)
    return has_hopper(q) and q.shape[3] <= LARGEST_SIZE and takes_mask and all(map(is_in_units, (q, k, v)))


def _strided(tensor: Tensor | None) -> list[int]:
    return [0] * 4 if tensor is None else [tensor.data_ptr(), *(2 * stride for stride in tensor.stride()[:3])]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    per_head: bool,
    by_reciprocal: bool,
    bf16_factor: bool,
) -> tuple[Tensor, Tensor]:
    batch, heads, queries, size = q.shape
    kv_heads, keys = k.shape[1:3]
    device = q.get_device()
    panels = -(-size // 64)
    group = heads // kv_heads
    tile_count = batch * kv_heads * -(-keys // _KEYS)
    tiles = q.new_empty(tile_count * 2 * panels * _PANEL_BYTES, dtype=torch.uint8)
    largest = q.new_empty((batch * heads if per_head else 1, _OPERANDS), dtype=torch.float32)
    statistics = q.new_empty((batch, heads, queries, 2), dtype=torch.float32)
    out = q.new_empty(q.shape)
    weights = q.new_empty((batch, heads, queries, keys))
    arguments = _ARGUMENTS.pack(
        *_strided(q),
        *_strided(k),
        *_strided(v),
        *_strided(mask),
        *(tensor.data_ptr() for tensor in (tiles, largest, statistics, out, weights)),
        batch,
        kv_heads,
        group,
        queries,
        keys,
        scale,
    )
    measured = batch * (heads * -(-queries // _MEASURED_ROWS) + 2 * kv_heads * -(-keys // _MEASURED_ROWS))
    blocks = batch * kv_heads * -(-group * -(-queries // _ROWS_A_WARP) // _WARPS)
    stage = panels * _PANEL_BYTES
    launches = [  # blocks, threads, and bytes of shared memory
        (measured, 256, 0),
        (tile_count, 128 * panels, 0),
        (blocks, 32 * _WARPS, _STAGES * (stage + 16)),
        (blocks, 32 * _WARPS, _STAGES * (2 * stage + 16) + _PANEL_BYTES),
    ]
    built = kernels(size, per_head, by_reciprocal, bf16_factor, mask is not None)
    largest.zero_()  # only now, so that the GPU does not wait for the host between launches
    for kernel, launch in zip(built, launches, strict=True):
        kernel.launch_struct(device, *launch, arguments)
    return out, weights
