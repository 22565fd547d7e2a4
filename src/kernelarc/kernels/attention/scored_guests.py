"""Adds what another block of scored_hopper.cu found for a tile's last keys to the tile's own result."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..cuda.hopper import has_hopper
from .scored_operands import room_for

_ROWS = 16


@triton.jit
def _add_guests(
    means: tl.tensor, levels: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr, EARLY: tl.constexpr
) -> None:
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    guest = own + count
    guest_total = tl.load(levels + 2 * guest + 1, own < count, 0.0)
    has_guest = guest_total != 0
    guest_level = tl.load(levels + 2 * guest, has_guest, 0.0)
    level = tl.load(levels + 2 * own, has_guest, 0.0)
    total = tl.load(levels + 2 * own + 1, has_guest, 0.0)
    columns = tl.arange(0, room_for(SIZE))[None, :]
    changes = has_guest & (columns < SIZE)
    mean = tl.load(means + own * SIZE + columns, changes, 0.0).to(tl.float32)
    guest_mean = tl.load(means + guest * SIZE + columns, changes, 0.0).to(tl.float32)
    peak = tl.maximum(level, guest_level)
    weight = total * tl.exp(level - peak)
    guest_weight = guest_total * tl.exp(guest_level - peak)
    mean = tl.where(total == 0, 0.0, mean)
    merged = mean * (weight / (weight + guest_weight)) + guest_mean * (guest_weight / (weight + guest_weight))
    tl.store(means + own * SIZE + columns, merged, changes)


def add_guests(means: Tensor, levels: Tensor) -> None:
    """Both are contiguous, with the tiles' own rows in their first halves. The first half of `means` is overwritten.

    `levels` has each row's level, and its sum of weights at that level. A guest whose sum is zero is not read.
    """
    count = levels.numel() // 4
    is_early = has_hopper(means)
    programs = triton.cdiv(count, _ROWS)
    _add_guests[(programs,)](means, levels, count, _ROWS, means.shape[-1], is_early, launch_pdl=is_early)
